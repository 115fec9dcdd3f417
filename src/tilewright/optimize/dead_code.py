"""Dead code: nodes that no output depends on, and operands that an expression or a branch does not use.

%a = Elementwise<exp(x0)>(%x)
%y = Elementwise<x1 + 1>(%a, %z)       ->       %y = Elementwise<x0 + 1>(%z)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.control import Branch
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.optimize.expressions import operand_uses
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite


@everywhere
def remove_dead_code(graph: Graph) -> Graph:
    return rewrite(graph, drop_unused_operands, _drop_unused_captures)


def drop_unused_operands(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Elementwise):
        return None
    if len({node.inputs[position] for position in operand_uses(node.op.expr)}) == len(node.inputs):
        return None
    return rewriter.elementwise(node.op.expr, node.inputs, node.output.shape)


def _drop_unused_captures(rewriter: Rewriter, node: Node) -> Sequence[Value] | None:
    if not isinstance(node.op, Branch):
        return None
    used = [False] * (len(node.inputs) - 1)
    for body in node.op.bodies():
        read = {*body.outputs, *(value for inner in body.nodes for value in inner.inputs)}
        used = [before or value in read for before, value in zip(used, body.inputs, strict=True)]
    if all(used):
        return None
    op = node.op.map_bodies(lambda body: replace(body, inputs=tuple(compress(body.inputs, used))))
    rewriter.nodes.append(replace(node, op=op, inputs=(node.inputs[0], *compress(node.inputs[1:], used))))
    return node.outputs
