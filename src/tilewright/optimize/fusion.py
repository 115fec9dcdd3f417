"""Fuses elementwise nodes into one expression, so that a layer is followed by one node with all its finishing work.

    %a = Elementwise<x0 + x1>(%conv, @bias)
    %b = Elementwise<x0 + x1>(%a, %skip)     ->     %y = Elementwise<max((x0 + x1) + x2, 0)>(%conv, @bias, %skip)
    %y = Elementwise<max(x0, 0)>(%b)

A node joins a group when nothing outside the group reads it, so no work is done twice. A group finishes one layer
only: where two layers meet in a sum, the earlier keeps its own bias and activation.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tilewright.core.diagnostics import merge_origins
from tilewright.core.scalar import Expr, instruction_count
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Attention, Normalize, Softmax
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.reductions import Contract, Reduce
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.optimize.expressions import MAX_EXPRESSION_SIZE, Operands, map_operands, operand_uses, size
from tilewright.optimize.rewriter import everywhere

_CHEAP = 1
"""The instructions that may be repeated for each element of a larger result, to save a small tensor."""


@dataclass(slots=True)
class _Group:
    members: list[Node] = field(default_factory=list)
    """The last node first."""
    size: int = 1
    uses: Counter[Value] = field(default_factory=Counter)
    """How often the fused expression holds each value."""
    layer: Node | None = None


def takes_epilogue(node: Node) -> bool:
    """Whether elementwise work on the node's result is best done before that is stored."""
    return isinstance(node.op, Conv | Contract | Pool | Reduce | Softmax | Normalize | Attention)


@everywhere
def fuse_elementwise(graph: Graph) -> Graph:
    consumers, outputs = graph.consumers(), set(graph.outputs)
    places = {node: place for place, node in enumerate(graph.nodes)}
    layers = _layers_finished(graph, consumers, places)
    groups: dict[Node, _Group] = {}
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Elementwise):
            continue
        value, layer = node.output, layers.get(node.output)
        first, *others = [groups.get(consumer) for consumer in consumers[value]] or [None]
        if first and value not in outputs and all(x is first for x in others) and _may_join(node, layer, first):
            group, repeats = first, first.uses[value]
            group.layer = group.layer or layer
        else:
            group, repeats = _Group(layer=_latest_layer(node, layers, places)), 1
        group.members.append(node)
        group.size += repeats * (size(node.op.expr) - 1)
        for position, count in operand_uses(node.op.expr).items():
            group.uses[node.inputs[position]] += repeats * count
        groups[node] = group
    kept = (node for node in graph.nodes if node not in groups or groups[node].members[0] is node)
    return replace(graph, nodes=tuple(_fused(groups[node]) if node in groups else node for node in kept))


def _layers_finished(
    graph: Graph, consumers: Mapping[Value, list[Node]], places: Mapping[Node, int]
) -> dict[Value, Node]:
    """For each value that only elementwise nodes read, the latest layer whose result it is on the way from."""
    layers: dict[Value, Node] = {}
    for node in graph.nodes:
        if not all(isinstance(consumer.op, Elementwise) for consumer in consumers[node.outputs[0]]):
            continue
        if takes_epilogue(node):
            layers[node.output] = node
        elif isinstance(node.op, Elementwise) and (layer := _latest_layer(node, layers, places)):
            layers[node.output] = layer
    return layers


def _latest_layer(node: Node, layers: Mapping[Value, Node], places: Mapping[Node, int]) -> Node | None:
    before = (layers[x] for x in node.inputs if x in layers and x.shape == node.output.shape)
    return max(before, key=places.__getitem__, default=None)


def _may_join(node: Node, layer: Node | None, group: _Group) -> bool:
    assert isinstance(node.op, Elementwise)
    if group.size + group.uses[node.output] * (size(node.op.expr) - 1) > MAX_EXPRESSION_SIZE:
        return False
    if node.output.type.capacity < group.members[0].output.type.capacity:
        return layer is None and instruction_count(node.op.expr) <= _CHEAP
    return layer is None or group.layer in (None, layer)


def _fused(group: _Group) -> Node:
    last = group.members[0]
    if len(group.members) == 1:
        return last
    operands = Operands()
    exprs: dict[Value, Expr] = {}
    for member in reversed(group.members):
        assert isinstance(member.op, Elementwise)
        parts = [exprs.get(value) or operands(value) for value in member.inputs]
        exprs[member.output] = map_operands(member.op.expr, parts.__getitem__)
    origin = merge_origins(*(member.origin for member in reversed(group.members)))
    return Node(Elementwise(exprs[last.output]), tuple(operands.values), last.outputs, origin)
