"""Constant folding: operations on constants run now, and a branch on a constant becomes the side that is taken.

    %a = Transpose(@w)                 %y = Contract(%x, @w')
    %y = Contract(%x, %a)       ->

A result that would be much larger than its inputs, such as a wide broadcast, is left to run time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.core.diagnostics import TilewrightError
from tilewright.graph.builder import is_empty, worth_folding
from tilewright.graph.evaluator import evaluate_node
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.control import Branch, Control
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite


@everywhere
def fold_constants(graph: Graph) -> Graph:
    return rewrite(graph, _evaluate, _take_branch)


def _evaluate(_: Rewriter, node: Node) -> Sequence[Value] | None:
    if all(is_empty(value.type) for value in node.outputs):
        return [replace(value, constant=np.zeros(value.shape, value.dtype.numpy)) for value in node.outputs]
    constants = [value.constant for value in node.inputs if value.constant is not None]
    # A loop may never end, and a body may hold what must not be folded.
    if len(constants) < len(node.inputs) or isinstance(node.op, Control):
        return None
    if not worth_folding(node):
        return None
    try:
        results = evaluate_node(node, constants)
    except TilewrightError:
        return None  # A check that fails is an error only if it is reached, and this may be a branch that is not.
    return [replace(value, constant=result) for value, result in zip(node.outputs, results, strict=True)]


def _take_branch(rewriter: Rewriter, node: Node) -> Sequence[Value] | None:
    if not isinstance(node.op, Branch) or node.inputs[0].constant is None:
        return None
    body = node.op.then if node.inputs[0].constant else node.op.otherwise
    outer = dict(zip(body.inputs, node.inputs[1:], strict=True))
    for inner in body.nodes:
        # The results are copied because two branches may hold one body.
        outer.update({value: replace(value) for value in inner.outputs})
        inputs, outputs = (tuple(outer.get(x, x) for x in values) for values in (inner.inputs, inner.outputs))
        rewriter.nodes.append(Node(inner.op, inputs, outputs, inner.origin))
    return [outer.get(value, value) for value in body.outputs]
