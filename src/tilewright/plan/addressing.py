"""Lets tensors share storage, so that joining, cutting and reshaping them moves nothing.

    %a = Conv(%x, @v);  %b = Conv(%x, @w);  %c = Concat<1>(%a, %b)

Each convolution writes its own channels of `c`: `b` has the layout `(d0, d2, d3, d1 + 64)` in the array of `c`. A slice
that a window reads is such a box too, and an image that is enlarged by repeating its pixels has a layout like
`(d0, d2 // 2, d3 // 2, d1)`. Where a result is only a view of a tensor, that tensor is written there.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.core.affine import Affine
from tilewright.core.dtypes import Shape
from tilewright.core.intervals import simplify
from tilewright.core.scalar import Load
from tilewright.core.sizes import bound, is_fixed, largest_shape, usual
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Concat, Pad, Reshape, Slice, Transpose
from tilewright.graph.ops.reductions import Contract, Reduce
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.plan import layouts
from tilewright.plan.layers import View
from tilewright.plan.layouts import Order
from tilewright.tree.formula import Formula
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import Buffer

LEAST_RUN = 8
"""A box with fewer contiguous elements would waste most of each vector and cache line."""
_READERS = Conv | Pool | Contract | Reduce | Elementwise | Concat | Slice | Pad
"""The operations that read a box as well as they read a whole array."""


class Part(NamedTuple):
    """Where a value lies in the result of a concatenation."""

    whole: Value
    starts: Shape


def parts_of(node: Node) -> list[tuple[Value, Part]]:
    assert isinstance(node.op, Concat)
    found, start = [], 0
    for value in node.inputs:
        found.append((value, Part(node.output, tuple(start if p == node.op.axis else 0 for p in range(value.rank)))))
        start += value.shape[node.op.axis]
    return found


def find_parts(graph: Graph, consumers: Mapping[Value, Sequence[Node]]) -> dict[Value, Part]:
    """The values that can be written straight into a concatenation. Of several, it is the first."""
    found: dict[Value, Part] = {}
    for node in graph.nodes:
        if (
            not isinstance(node.op, Concat)
            or not node.output.type.size
            or not is_fixed([node.output.shape[node.op.axis]])
        ):
            continue
        for value, part in parts_of(node):
            # Extents that are written differently are equal in any run that gets this far, but their bounds may differ.
            fits = all(bound(own) <= bound(n) for own, n in zip(value.shape, node.output.shape, strict=True))
            if value not in found and value.constant is None and fits and reads_boxes(consumers[value]):
                found[value] = part
    return found


def reads_boxes(readers: Sequence[Node]) -> bool:
    return all(isinstance(node.op, _READERS) for node in readers)


def box_of(whole: Buffer, starts: Shape, shape: Shape) -> Buffer | None:
    """The box as a buffer over the same array. None if its contiguous runs would be too short."""
    stored = whole.stored
    run = 1
    for position, extent in reversed(list(zip(layouts.order_of(whole), stored.shape, strict=True))):
        run *= usual(shape[position])
        if shape[position] != extent:
            break
    if run < LEAST_RUN:
        return None
    moved = {f"d{position}": axis(position) + start for position, start in enumerate(starts)}
    return replace(
        whole, shape=shape, layout=replace(stored, indices=tuple(x.substitute(moved) for x in stored.indices))
    )


def repeated(source: Buffer, formula: Formula, readers: Sequence[Node]) -> Buffer | None:
    """The image that an index map enlarges from `source`, as a buffer over the same array.

    Only convolutions that pad it may read it. They copy or transform their input first, outside their inner loops.
    """
    load, shape = formula.value, tuple(extent for _, extent in formula.axes)
    assert isinstance(load, Load)
    convolves = all(
        isinstance(x.op, Conv)
        and x.op.groups == 1
        and any(map(any, x.op.window.pads))
        and x.inputs[1].constant is not None
        for x in readers
    )
    if not convolves or not is_fixed(shape + source.shape) or not source.dtype.is_float or len(shape) < 3:
        return None
    if math.prod(shape) <= math.prod(source.shape) or shape[1] <= layouts.FEW_CHANNELS:
        return None
    names = {name: axis(position) for position, (name, _) in enumerate(formula.axes)}
    located = zip(source.stored.locate(load.indices), source.stored.shape, strict=True)
    long = [(simplify(i, formula.ranges).substitute(names), n) for i, n in located if isinstance(i, Affine) and n != 1]
    indices, extents = zip(*([(axis(0), 1)] if shape[0] == 1 else []), *long, strict=True)
    is_channels_last = [x.variables for x in indices] == [axis(p).variables for p in layouts.channels_last(len(shape))]
    if not is_channels_last or indices[-1].coefficient("d1") != 1:
        return None
    return replace(source, shape=shape, layout=Layout(indices, extents))


def is_whole(buffer: Buffer) -> bool:
    return sorted(buffer.stored.shape) == sorted(largest_shape(buffer.shape))


def find_homes(
    graph: Graph, consumers: Mapping[Value, Sequence[Node]], results: Mapping[Value, View]
) -> dict[Value, tuple[str, Order]]:
    """For each value that a result is a view of: the result's storage, and the order that the value has there."""
    homes = {value: (view.storage, layouts.order_of(view.buffer)) for value, view in results.items()}
    for node in reversed(graph.nodes):
        if (
            isinstance(node.op, Reshape | Transpose)
            and node.output in homes
            and is_fixed(node.inputs[0].shape + node.output.shape)
        ):
            storage, after = homes[node.output]
            if (before := layouts.order_before(node, after)) and list(consumers[node.inputs[0]]) == [node]:
                homes.setdefault(node.inputs[0], (storage, before))
    return homes
