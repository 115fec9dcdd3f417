"""Runs a graph with NumPy. For integer graphs this is the bit-exact simulator of the generated code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.core.sizes import Dimension, Size, at_sizes
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.sizes import actual_sizes


def evaluate_node(node: Node, inputs: Sequence[Array]) -> list[Array]:
    try:
        op = at_sizes(node.op, sizes) if (sizes := actual_sizes.get(None)) else node.op
        return [np.asarray(result) for result in op.evaluate(*inputs)]
    except TilewrightError as error:
        problem = error.problems[0]
        if problem.where or not node.origin:
            raise
        raise TilewrightError(problem.what, node.origin[0], problem.remedy, problem.docs) from None


def evaluate(
    graph: Graph,
    inputs: Sequence[Array],
    observe: Callable[[Value, Array], None] | None = None,
    sizes: Mapping[str, int] | None = None,
) -> list[Array]:
    """The outputs, in order. `observe` sees each result of a node. Arrays may be read-only views.

    `sizes` has the dimensions that the shapes of the inputs do not give.
    """
    actual = actual_sizes.get({}) if sizes is None else dict(sizes)
    for value, array in zip(graph.inputs, inputs, strict=True):
        for extent, given in zip(value.shape, np.shape(array), strict=False):
            if isinstance(extent, Size) and isinstance(name := extent.affine.variable, Dimension):
                actual[name] = given
    token = actual_sizes.set(actual)
    try:
        return _run(graph, inputs, observe)
    finally:
        actual_sizes.reset(token)


def _run(graph: Graph, inputs: Sequence[Array], observe: Callable[[Value, Array], None] | None) -> list[Array]:
    known: dict[Value, Array] = dict(zip(graph.inputs, inputs, strict=True))
    last_use: dict[Value, Node | None] = {value: node for node in graph.nodes for value in node.inputs}
    last_use.update(dict.fromkeys(graph.outputs))

    def read(value: Value) -> Array:
        return known[value] if value.constant is None else value.constant

    for node in graph.nodes:
        for value, result in zip(node.outputs, evaluate_node(node, [read(x) for x in node.inputs]), strict=True):
            known[value] = result
            if observe:
                observe(value, result)
        for value in node.inputs:
            if last_use[value] is node:
                known.pop(value, None)
    return [read(value) for value in graph.outputs]
