"""Branches and loops, whose bodies are nested graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.sizes import at_sizes, typical
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Node, Operation, TensorType, Value, expect
from tilewright.graph.ops.sizes import actual_sizes

FLAG = TensorType(DType.BOOL, ())
COUNTER = TensorType(DType.I64, ())


def _types(values: tuple[Value, ...]) -> tuple[TensorType, ...]:
    return tuple(value.type for value in values)


def count_macs(nodes: Iterable[Node]) -> int:
    """At the typical sizes."""
    return sum(typical(node.op.macs(*_types(node.inputs))) for node in nodes)


@dataclass(frozen=True)
class Control(Operation):
    """An operation that holds graphs."""

    def bodies(self) -> tuple[Graph, ...]:
        raise NotImplementedError

    def map_bodies(self, change: Callable[[Graph], Graph]) -> Control:
        raise NotImplementedError


@dataclass(frozen=True)
class Branch(Control):
    """Takes a bool scalar, and then the inputs that both graphs take."""

    then: Graph
    otherwise: Graph

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(inputs[0] == FLAG, f"the condition is {inputs[0]}, not a bool scalar")
        expect(all(_types(body.inputs) == inputs[1:] for body in self.bodies()), "a branch takes other inputs")
        first, second = _types(self.then.outputs), _types(self.otherwise.outputs)
        expect(
            first == second, f"one branch gives {', '.join(map(str, first))}, the other {', '.join(map(str, second))}"
        )
        return first

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(evaluate(self.then if inputs[0] else self.otherwise, inputs[1:]))

    def macs(self, *inputs: TensorType) -> int:
        return max(count_macs(body.nodes) for body in self.bodies())

    def bodies(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def map_bodies(self, change: Callable[[Graph], Graph]) -> Control:
        return Branch(change(self.then), change(self.otherwise))


@dataclass(frozen=True)
class Repeat(Control):
    """Runs `body` at most `bound` times, while a flag is true.

    inputs:        flag, carried..., invariant...
    body inputs:   iteration, carried..., invariant...
    body outputs:  flag, carried..., stacked...
    outputs:       the iterations that ran, carried..., stacked... (`bound` rows, zero past the last that ran)

    Without stacked results, `bound` may be None for no limit.
    """

    body: Graph
    carried: int
    bound: int | None

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        taken, given = _types(self.body.inputs), _types(self.body.outputs)
        state = slice(1, 1 + self.carried)
        expect(inputs[0] == FLAG and given[0] == FLAG, "a loop's condition must be a bool scalar")
        expect(taken == (COUNTER, *inputs[1:]), "the loop's body takes other inputs")
        expect(given[state] == inputs[state], "a value that the loop carries changes its shape or type")
        stacked = given[1 + self.carried :]
        expect(self.bound is not None or not stacked, "a loop that stacks results needs a bound on its iterations")
        return COUNTER, *inputs[state], *(TensorType(row.dtype, (self.bound or 0, *row.shape)) for row in stacked)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        flag, state, invariant = inputs[0], inputs[1 : 1 + self.carried], inputs[1 + self.carried :]
        rows, sizes = self.body.outputs[1 + self.carried :], actual_sizes.get({})
        stacks = [np.zeros((self.bound or 0, *at_sizes(x.shape, sizes)), x.dtype.numpy) for x in rows]
        count = 0
        while flag and (self.bound is None or count < self.bound):
            flag, *results = evaluate(self.body, [np.array(count, np.int64), *state, *invariant])
            state = tuple(results[: self.carried])
            for stack, row in zip(stacks, results[self.carried :], strict=True):
                stack[count] = row
            count += 1
        return np.array(count, np.int64), *state, *stacks

    def macs(self, *inputs: TensorType) -> int:
        return count_macs(self.body.nodes) * (1 if self.bound is None else self.bound)

    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def map_bodies(self, change: Callable[[Graph], Graph]) -> Control:
        return replace(self, body=change(self.body))


def all_graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for body in node.op.bodies() if isinstance(node.op, Control) else ():
            yield from all_graphs(body)


def all_nodes(graph: Graph) -> Iterator[Node]:
    return (node for part in all_graphs(graph) for node in part.nodes)
