"""Folds transposes into the labels of a product.

%t = Transpose<1, 0>(%b)
%y = Contract<mk, kn -> mn>(%a, %t)       ->       %y = Contract<mk, nk -> mn>(%a, %b)
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.index_maps import Transpose
from tilewright.graph.ops.reductions import Contract
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite


@everywhere
def fold_transposes(graph: Graph) -> Graph:
    return rewrite(graph, _of_operands, _of_result)


def _of_operands(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Contract):
        return None
    labels, inputs = [node.op.left, node.op.right], list(node.inputs)
    for side, value in enumerate(node.inputs):
        if (view := rewriter.producer(value)) and isinstance(view.op, Transpose):
            labels[side] = "".join(label for _, label in sorted(zip(view.op.permutation, labels[side], strict=True)))
            inputs[side] = view.inputs[0]
    if tuple(inputs) == node.inputs:
        return None
    return rewriter.add(replace(node.op, left=labels[0], right=labels[1]), *inputs)


def _of_result(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Transpose):
        return None
    product = rewriter.private_producer(node.inputs[0])
    if not product or not isinstance(product.op, Contract):
        return None
    rewriter.absorb(product)
    result = "".join(product.op.result[axis] for axis in node.op.permutation)
    return rewriter.add(replace(product.op, result=result), *product.inputs)
