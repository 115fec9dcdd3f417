"""Chooses the order in which each tensor's axes are stored.

Convolutions and pools work along channels, so they read and write channels last, and that order spreads to the
elementwise work around them. A transpose is then only another order, and a reshape is free unless it joins axes
that are stored apart.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.dtypes import Shape
from tilewright.core.intervals import simplify
from tilewright.core.sizes import bound, is_fixed, largest_shape
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Concat, Pad, Reshape, Slice, Transpose, reshape_groups
from tilewright.graph.ops.indexing import Gather
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.tree.formula import Formula, axes_for, ranges_of, subscripts
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer

Order = tuple[int, ...]
"""Axes from outermost to contiguous."""

FEW_CHANNELS = 8
"""A dense convolution reads so few channels as fast from planes, so an image is not transposed first."""
COLOURS = 3
MOST_PLANES = 32
LEAST_ROW = 28


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def order_of(buffer: Buffer) -> Order:
    return tuple(int(min(index.variables)[1:]) for index in buffer.stored.indices)


def has_order(buffer: Buffer, order: Order) -> bool:
    return layout_for(buffer.shape, order_of(buffer)) == layout_for(buffer.shape, order)


def layout_for(shape: Shape, order: Order) -> Layout | None:
    """Axes of one go first, wherever `order` has them, so that equal storage has equal layouts."""
    long = [axis for axis in order if shape[axis] != 1]
    return None if long == sorted(long) else Layout.ordered(shape, [p for p, n in enumerate(shape) if n == 1] + long)


def reshaped_order(old: Shape, order: Order, new: Shape) -> Order | None:
    """The order under which a reshape moves nothing, if there is one."""
    if 0 in old:
        return row_major(len(new))
    stored = [axis for axis in order if old[axis] != 1]
    runs = []
    if not stored and any(extent != 1 for extent in new):
        return None  # A run-time size that must be 1.
    for sources, targets in reshape_groups(old, new):
        start = stored.index(sources[0])
        if stored[start : start + len(sources)] != sources:
            return None
        if not is_fixed(old + new):
            before, after = tuple(old[p] for p in sources), tuple(new[p] for p in targets)
            has_same_room = math.prod(largest_shape(before)) == math.prod(largest_shape(after))
            if not (is_fixed(before[1:] + after[1:]) and has_same_room):
                return None
        runs.append((start, targets))
    return (*(p for p, n in enumerate(new) if n == 1), *(axis for _, targets in sorted(runs) for axis in targets))


def order_before(view: Node, after: Order) -> Order | None:
    """The order of its input under which a transpose or a reshape gives the order `after`, and moves nothing."""
    if isinstance(view.op, Transpose):
        return tuple(view.op.permutation[axis] for axis in after)
    return reshaped_order(view.output.shape, after, view.inputs[0].shape)


def wanted_by(node: Node, value: Value) -> Order | None:
    """The order that `node` needs for this input in order to run at speed."""
    if not isinstance(node.op, Conv | Pool):
        return None
    if value is not node.inputs[0]:
        # Vectors run along the filters of a kernel that is computed in the run.
        is_dense = isinstance(node.op, Conv) and node.op.groups == 1 and value.dtype.is_float
        return (*range(2, value.rank), 1, 0) if is_dense and value.constant is None else None
    planar = isinstance(node.op, Conv) and node.op.groups == 1 and value.shape[1] <= FEW_CHANNELS
    return None if planar or is_planar(value) else channels_last(value.rank)


def is_planar(image: Value) -> bool:
    """Whether it has too few channels to fill a vector, so that windows over it run along its rows."""
    return image.dtype.is_float and bound(image.shape[1]) <= COLOURS


def is_worth_a_copy(node: Node) -> bool:
    """Whether `node` gains more from the order that it wants than it takes to copy its input into that order.

    A convolution with few filters reads each input only a few times. One without a window is a product of matrices,
    which reads planes well while a prefetcher can follow them all.
    """
    if not isinstance(node.op, Conv) or node.op.groups > 1 or not node.output.dtype.is_float:
        return True
    window, (filters, channels) = node.op.window, map(bound, node.inputs[1].shape[:2])
    is_product = max(window.kernel) == 1 and channels <= MOST_PLANES
    return max(window.strides) > 1 or (filters >= FEW_CHANNELS and not is_product)


def stays_in_planes(node: Node, wanted: Order | None) -> bool:
    """Whether it is a grouped convolution between planes, which would spend more on two transposes than on itself."""
    if not isinstance(node.op, Conv) or not node.output.dtype.is_float or wanted != row_major(node.output.rank):
        return False
    has_few_filters = node.op.groups > 1 and bound(node.inputs[1].shape[0]) < FEW_CHANNELS * node.op.groups
    return has_few_filters and max(node.op.window.strides) == 1 and bound(node.output.shape[-1]) >= LEAST_ROW


def demands(graph: Graph) -> dict[Value, Order]:
    """The order in which each value is best stored for its readers, where they care."""
    wanted = {value: row_major(value.rank) for value in graph.outputs}
    for node in reversed(graph.nodes):
        after = wanted.get(node.outputs[0]) if node.outputs else None
        for value in node.inputs:
            before = None
            match node.op:
                case Conv() | Pool():
                    before = wanted_by(node, value)
                case Transpose() if after:
                    before = order_before(node, after)
                case Reshape(shape):
                    before = order_before(node, after or row_major(len(shape)))
                case Elementwise() | Slice() | Pad() | Concat() | Gather() if value.rank == node.output.rank:
                    before = after
            if before:
                wanted[value] = before
    return wanted


def following(formula: Formula, shape: Shape, buffers: Mapping[str, Buffer], constants: frozenset[str]) -> Order | None:
    """The order of the output that walks the formula's largest operand as that is stored."""
    term = formula.reduction.term if formula.reduction else formula.value
    ranges = ranges_of(formula.axes)
    candidates = [load for load in scalar.loads(term) if load.buffer in buffers and load.buffer not in constants]
    if not candidates:
        return None
    largest = max(candidates, key=lambda load: len(scalar.variables(load) & {n for n, e in formula.axes if e != 1}))
    buffer = buffers[largest.buffer]
    stored = buffer.stored.locate(largest.indices)
    depth: dict[str, int] = {}
    for position, index in enumerate(stored):
        names = simplify(index, ranges).variables if isinstance(index, Affine) else scalar.variables(index)
        depth.update(dict.fromkeys(names, position))
    return tuple(
        sorted(
            range(len(shape)), key=lambda p: max((depth.get(n, -1) for n in formula.indices[p].variables), default=-1)
        )
    )


def same_storage_order(first: Buffer, second: Buffer) -> bool:
    """Whether each element is at the same offset in both."""
    index = subscripts(axes_for(first.shape))
    ranges = ranges_of(axes_for(first.shape))
    return (
        first.shape == second.shape
        and simplify(first.stored.address(index) - second.stored.address(index), ranges) == Affine()
    )
