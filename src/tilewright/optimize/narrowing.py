"""Computes only the part of a result that is used, by moving slices towards the inputs.

    %h = Contract<mk, kn -> mn>(%x, @w)               %r = Slice<row 0>(%x)
    %y = Slice<row 0>(%h)                     ->      %y = Contract<mk, kn -> mn>(%r, @w)

A classifier reads one token of a transformer's last block, so most of that block is dead code of this kind.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import Shape
from tilewright.core.sizes import dimensions_of, largest_shape, sizes_in, surely
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Attention, Normalize, Softmax
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Reshape, Slice, Transpose, reshape_groups
from tilewright.graph.ops.reductions import Contract, Reduce
from tilewright.optimize.rewriter import everywhere


class Taken(NamedTuple):
    """The positions that are read along one axis. Unlike those of a `range`, its numbers may be run-time sizes."""

    start: int
    step: int
    length: int


Region = tuple[Taken, ...]


def last_rows(graph: Graph, names: Collection[str]) -> Graph:
    """The graph in which these outputs keep only the last entry of their last axis but one."""
    builder, outputs = Builder(), list(graph.outputs)
    for name in names:
        if name not in (results := graph.output_names[: len(graph.outputs) - graph.state - len(graph.counts)]):
            raise TilewrightError(f"the model has no output {name!r}", "--last-row", suggest(name, results))
        value = graph.outputs[position := results.index(name)]
        if value.rank < 2 or not surely(value.shape[-2] > 0) or any(x.output == position for x in graph.counts):
            what = f"the output {name!r} is {value.type}, which does not always have a last row"
            raise TilewrightError(what, "--last-row", "Name an output such as the logits of a decoder.")
        builder.name = f"{name}_last"
        outputs[position] = builder.part(value, value.rank - 2, value.shape[-2] - 1, 1)
    return replace(graph, nodes=(*graph.nodes, *builder.nodes), outputs=tuple(outputs))


@everywhere
def narrow_to_slices(graph: Graph) -> Graph:
    plans = _plans(graph)
    narrowed: dict[Value, Value] = {}
    builder = Builder()

    def part(value: Value, region: Region) -> Value:
        if value in narrowed or region == _whole(value):
            return narrowed.get(value, value)
        return builder.add(Slice(*zip(*region, strict=True)), value)

    for node in graph.nodes:
        if node in plans:
            region, regions = plans[node]
            builder.origin, builder.name = node.origin, f"{node.output.name}'"
            op = Reshape(_shape(region)) if isinstance(node.op, Reshape) else node.op
            inputs = (part(value, own) for value, own in zip(node.inputs, regions, strict=True))
            narrowed[node.output] = builder.add(op, *inputs)
        elif isinstance(node.op, Slice) and node.inputs[0] in narrowed:
            # What is left of the slice is an idle reshape, which goes when views are merged.
            builder.nodes.append(replace(node, op=Reshape(node.op.shape), inputs=(narrowed[node.inputs[0]],)))
        else:
            builder.nodes.append(node)
    return replace(graph, nodes=tuple(builder.nodes))


def _whole(value: Value) -> Region:
    return tuple(Taken(0, 1, extent) for extent in value.shape)


def _shape(region: Region) -> Shape:
    return tuple(taken.length for taken in region)


def _plans(graph: Graph) -> dict[Node, tuple[Region, Sequence[Region]]]:
    """The nodes whose users all read one and the same part of the result: that part, and those of the operands."""
    demands = {value: _whole(value) for value in graph.outputs}
    plans: dict[Node, tuple[Region, Sequence[Region]]] = {}
    for node in reversed(graph.nodes):
        regions: Sequence[Region] | None = None
        region = demands.get(node.outputs[0])
        if isinstance(node.op, Slice):
            # A slice cannot move ahead of the node that measures one of its sizes, or checks it.
            if not any(x.measured for x in dimensions_of(size.affine for size in sizes_in(node.op))):
                regions = [tuple(map(Taken, node.op.starts, node.op.steps, node.op.shape))]
        elif region and 0 < math.prod(largest_shape(_shape(region))) < node.outputs[0].type.capacity:
            regions = _operand_regions(node, region)
            plans.update({node: (region, regions)} if regions else {})
        for value, read in zip(node.inputs, regions or map(_whole, node.inputs), strict=True):
            if demands.setdefault(value, read) != read:
                demands[value] = _whole(value)
    return plans


def _operand_regions(node: Node, region: Region) -> list[Region] | None:
    cut: dict[int | None, Taken] = {
        axis: taken for axis, taken in enumerate(region) if taken != _whole(node.outputs[0])[axis]
    }

    def along(value: Value, sources: Sequence[int | None]) -> Region:
        """`sources` has the axis of the result that runs along each axis of `value`."""
        return tuple(cut.get(axis, whole) for axis, whole in zip(sources, _whole(value), strict=True))

    def broadcast(value: Value) -> Region:
        return along(value, [axis if n != 1 else None for axis, n in enumerate(value.shape, len(region) - value.rank)])

    last = len(region) - 1
    match node.op:
        case Elementwise():
            return list(map(broadcast, node.inputs))
        case Softmax(axis) if axis not in cut:
            return [region]
        case Normalize(axes) | Reduce(_, axes) if cut.keys().isdisjoint(axes):
            return [along(node.inputs[0], range(len(region)))]
        case Transpose(order):
            return [along(node.inputs[0], [order.index(axis) for axis in range(len(order))])]
        case Reshape(shape):
            groups = reshape_groups(node.inputs[0].shape, shape)
            kept = {old[0]: new[0] for old, new in groups if len(old) == len(new) == 1}
            if cut.keys() <= set(kept.values()):
                return [along(node.inputs[0], list(map(kept.get, range(node.inputs[0].rank))))]
        case Contract(left, right, result):
            places = {label: axis for axis, label in enumerate(result)}
            return [along(x, list(map(places.get, own))) for x, own in zip(node.inputs, (left, right), strict=True)]
        case Attention() if last not in cut:
            queries, keys, values, *bias = node.inputs
            heads = [axis if keys.shape[axis] == queries.shape[axis] else None for axis in range(last - 1)]
            per_head = [along(x, [*heads, None, None]) for x in (keys, values)]
            return [along(queries, [*range(last), None]), *per_head, *map(broadcast, bias)]
    return None
