"""Common subexpressions: equal operations on equal inputs are computed once.

%a = Elementwise<exp(x0)>(%x)              %a = Elementwise<exp(x0)>(%x)
%b = Elementwise<exp(x0)>(%x)      ->      %y = Concat(%a, %a)
%y = Concat(%a, %b)
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from tilewright.core.diagnostics import Origin, merge_origins
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.control import Control
from tilewright.optimize.rewriter import MAX_ORIGINS, everywhere

_COMPARED_BYTES = 1 << 16
"""Constants up to this size are equal if their bytes are. Larger ones are weights, which seldom repeat."""


@everywhere
def share_common_subexpressions(graph: Graph) -> Graph:
    first: dict[Hashable, Node] = {}
    origins: dict[Node, list[Origin]] = {}
    same: dict[Value, Value] = {}
    for node in graph.nodes:
        node = replace(node, inputs=tuple(same.get(value, value) for value in node.inputs))
        earlier = first.setdefault(_key(node), node)
        origins.setdefault(earlier, []).extend(node.origin)
        same.update(zip(node.outputs, earlier.outputs, strict=True))
    nodes = tuple(replace(node, origin=merge_origins(sources)[:MAX_ORIGINS]) for node, sources in origins.items())
    return replace(graph, nodes=nodes, outputs=tuple(same.get(value, value) for value in graph.outputs))


def _key(node: Node) -> Hashable:
    if not node.op.folds or isinstance(node.op, Control):
        return node
    inputs = tuple(
        (x.type, x.constant.tobytes()) if x.constant is not None and x.type.bytes <= _COMPARED_BYTES else x
        for x in node.inputs
    )
    # The text of the fields tells 0.0 from -0.0, which compare equal.
    numbers = tuple(repr(field) for field in vars(node.op).values() if isinstance(field, float))
    return node.op, numbers, inputs
