"""Evaluates a graph while watching its tensors, also those inside branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.core.dtypes import Array
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Node, Operation, Value
from tilewright.optimize.rewriter import everywhere

Observer = Callable[[Value, Array], None]


@dataclass(frozen=True)
class _Probe(Operation):
    values: tuple[Value, ...]
    observe: Observer

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        for value, array in zip(self.values, inputs, strict=True):
            self.observe(value, array)
        return ()


def evaluate_watched(graph: Graph, inputs: Sequence[Array], observe: Observer) -> list[Array]:
    """The outputs. `observe` sees each input and each result, every time that it is computed."""

    @everywhere
    def probed(part: Graph) -> Graph:
        nodes = [Node(_Probe(part.inputs, observe), part.inputs, ())]
        for node in part.nodes:
            nodes += node, Node(_Probe(node.outputs, observe), node.outputs, ())
        return replace(part, nodes=tuple(nodes))

    return evaluate(probed(graph), inputs)
