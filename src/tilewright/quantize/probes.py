"""Evaluates a graph while watching its tensors, also those inside branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.core.dtypes import Array
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Node, Operation, Value
from tilewright.graph.ops.control import Control
from tilewright.optimize.rewriter import everywhere

Observer = Callable[[Value, Array], None]


def all_graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for body in node.op.bodies() if isinstance(node.op, Control) else ():
            yield from all_graphs(body)


def all_nodes(graph: Graph) -> Iterator[Node]:
    return (node for part in all_graphs(graph) for node in part.nodes)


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
