"""A second version of a graph for one value of a dimension, such as a decoder's step of one token."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilewright.core.affine import affine
from tilewright.core.sizes import Condition, Dimension, Size, same, size, with_values
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.control import Control
from tilewright.graph.ops.sizes import Expect
from tilewright.graph.state import growths


def step_dimension(graph: Graph) -> Dimension | None:
    """The number of entries that a run adds to the state, if that can be 1 or more.

    A run of one entry streams each weight once, and a longer run reuses it, so they want different schedules.
    """
    added = {growth.after - size(growth.length) for growth in growths(graph)}
    name = next((x.affine.variable for x in added if isinstance(x, Size) and x.low <= 1), None)
    return name if len(added) == 1 and isinstance(name, Dimension) else None


def specialized(graph: Graph, values: Mapping[str, int]) -> Graph:
    """The graph where these dimensions have these values. It shares its constants with the original."""
    changed: dict[Value, Value] = {}

    def value_for(value: Value) -> Value:
        if value.constant is None and value not in changed:
            changed[value] = Value(value.name, replace(value.type, shape=with_values(value.shape, values)))
        return changed.get(value, value)

    nodes = []
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Expect):
            left = with_values(size(op.condition.value), values)
            condition = same(left, 0) if op.condition.is_equality else left >= 0
            if condition is True:
                continue
            op = replace(op, condition=Condition(affine(-1)) if condition is False else condition)
        elif isinstance(op, Control):
            op = op.map_bodies(lambda body: specialized(body, values))
        inputs, outputs = (tuple(map(value_for, group)) for group in (node.inputs, node.outputs))
        nodes.append(Node(with_values(op, values), inputs, outputs, node.origin))
    inputs, outputs = (tuple(map(value_for, group)) for group in (graph.inputs, graph.outputs))
    return replace(graph, inputs=inputs, nodes=tuple(nodes), outputs=outputs)
