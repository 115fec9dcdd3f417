"""Runs a graph with NumPy. For integer graphs this is the bit-exact simulator of the generated code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import replace

import numpy as np

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.core.sizes import at_sizes
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.sizes import actual_sizes

Observer = Callable[[Value, Array], None]
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def evaluate_node(node: Node, inputs: Sequence[Array]) -> list[Array]:
    try:
        op = at_sizes(node.op, sizes) if (sizes := actual_sizes.get(None)) else node.op
        return [np.asarray(result) for result in op.evaluate(*inputs)]
    except TilewrightError as error:
        if error.problems[0].where or not node.origin:
            raise
        raise TilewrightError([replace(error.problems[0], where=str(node.origin[0]))]) from None


def evaluate(
    graph: Graph, inputs: Sequence[Array], observe: Observer | None = None, sizes: Mapping[str, int] | None = None
) -> list[Array]:
    """Returns the outputs, which may be read-only views.

    `observe` sees each input and each result whenever it is computed, also inside branches and loops. `sizes` has the
    dimensions that the shapes of the inputs do not give.
    """
    actual = actual_sizes.get({}) if sizes is None else dict(sizes)
    actual.update(graph.sizes_of(inputs))
    context = copy_context()
    context.run(actual_sizes.set, actual)
    context.run(_observer.set, observe or _observer.get())
    return context.run(_run, graph, inputs)


def _run(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    known, observe = dict[Value, Array](), _observer.get()
    last_use: dict[Value, Node | None] = {value: node for node in graph.nodes for value in node.inputs}
    last_use.update(dict.fromkeys(graph.outputs))

    def read(value: Value) -> Array:
        return known[value] if value.constant is None else value.constant

    def define(values: Sequence[Value], arrays: Sequence[Array]) -> None:
        for value, array in zip(values, arrays, strict=True):
            known[value] = array
            if observe:
                observe(value, array)

    define(graph.inputs, inputs)
    for node in graph.nodes:
        define(node.outputs, evaluate_node(node, [read(x) for x in node.inputs]))
        for value in node.inputs:
            if last_use[value] is node:
                known.pop(value, None)
    return [read(value) for value in graph.outputs]
