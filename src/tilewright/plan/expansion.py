"""Replaces softmax, normalization and attention by their parts, which `groups.py` joins again."""

from __future__ import annotations

from dataclasses import replace

from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Composite


def expand_in_groups(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """Without composite operations, and with the composite that each new node came from."""
    nodes: list[Node] = []
    groups: dict[Node, Node] = {}
    same: dict[Value, Value] = {}
    pending: list[tuple[Node, Node | None]] = [(node, None) for node in reversed(graph.nodes)]
    while pending:
        node, group = pending.pop()
        if any(value in same for value in node.inputs):
            node = replace(node, inputs=tuple(same.get(value, value) for value in node.inputs))
        if not isinstance(node.op, Composite):
            nodes.append(node)
            groups.update({node: group} if group else {})
            continue
        builder = Builder()
        builder.origin, builder.name = node.origin, "part"
        for old, new in zip(node.outputs, node.op.expand(builder, *node.inputs), strict=True):
            same[old] = builder.named(new, old.name) if new not in node.inputs else new
        pending += [(part, group or node) for part in reversed(builder.nodes)]
    return replace(graph, nodes=tuple(nodes), outputs=tuple(same.get(x, x) for x in graph.outputs)), groups
