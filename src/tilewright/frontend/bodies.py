"""Builds the nested graphs of branches and loops. What a body reads from outside becomes an input of it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.sizes import sizes_in
from tilewright.frontend.builder import BoundedBuilder
from tilewright.frontend.limits import MAX_RANK
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Graph, Node, Value, expect_same, live_nodes
from tilewright.graph.ops.control import COUNTER, Branch, Control, Repeat
from tilewright.graph.ops.random import Seed


def nested(outer: Builder) -> Builder:
    inner = copy.copy(outer)
    inner.nodes = []
    return inner


def adopt(outer: Builder, inner: Builder) -> None:
    """Makes the nodes of a nested builder the outer one's own, with what it has checked and measured."""
    vars(outer).update(vars(inner), nodes=outer.nodes)
    outer.nodes += inner.nodes


@dataclass(frozen=True, slots=True)
class OpenBody:
    """Nodes that may still read the values of outer graphs."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @staticmethod
    def of(builder: Builder, inputs: Sequence[Value], outputs: Sequence[Value]) -> OpenBody:
        return OpenBody(tuple(inputs), live_nodes(builder.nodes, outputs), tuple(outputs))

    def captured(self) -> list[Value]:
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        read = dict.fromkeys([*(value for node in self.nodes for value in node.inputs), *self.outputs])
        return [value for value in read if value.constant is None and value not in own]

    def closed(self, captured: Sequence[Value]) -> Graph:
        inner = {value: replace(value) for value in captured}
        nodes = tuple(replace(node, inputs=tuple(inner.get(x, x) for x in node.inputs)) for node in self.nodes)
        return Graph((*self.inputs, *inner.values()), nodes, tuple(inner.get(x, x) for x in self.outputs))


def add_branch(b: Builder, condition: Value, then: OpenBody, otherwise: OpenBody) -> tuple[Value, ...]:
    captured = list(dict.fromkeys(then.captured() + otherwise.captured()))
    return b.add_many(Branch(then.closed(captured), otherwise.closed(captured)), condition, *captured)


def loop_body(outer: Builder, carried: Sequence[Value]) -> tuple[Builder, tuple[Value, ...]]:
    """A builder for a loop's body, and the iteration and the state as the body sees them."""
    inner, iteration = nested(outer), Value("iteration", COUNTER)
    if isinstance(inner, BoundedBuilder):
        inner.iterations = (*inner.iterations, iteration)
    return inner, (iteration, *(Value(value.name, value.type) for value in carried))


def add_repeat(
    b: Builder, flag: Value, carried: Sequence[Value], body: OpenBody, bound: int | None
) -> tuple[Value, ...]:
    captured = body.captured()
    return b.add_many(Repeat(body.closed(captured), len(carried), bound), flag, *carried, *captured)


def static_trips(body: OpenBody, carried: Sequence[Value], most: int) -> int | None:
    """How often a loop runs, if that is at most `most` and follows from constants alone, as with a counter."""
    slots: list[int] = []
    while True:
        wanted = [body.outputs[0], *(body.outputs[1 + slot] for slot in slots)]
        inputs = (body.inputs[0], *(body.inputs[1 + slot] for slot in slots))
        control = OpenBody(inputs, live_nodes([x for x in body.nodes if not x.op.has_effect], wanted), tuple(wanted))
        if not (missing := control.captured()):
            break
        if any(x not in body.inputs or carried[body.inputs.index(x) - 1].constant is None for x in missing):
            return None
        slots += [body.inputs.index(x) - 1 for x in missing]
    if any(
        isinstance(x.op, Control | Seed) or any(sizes_in(x.op)) or x.outputs[0].type.capacity > MAX_RANK
        for x in control.nodes
    ):
        return None
    start = [x for slot in slots if (x := carried[slot].constant) is not None]
    trips = int(Repeat(control.closed([]), len(slots), most + 1).evaluate(np.array(True), *start)[0])
    return trips if trips <= most else None


def for_each(
    b: Builder, count: int, carried: Sequence[Value], step: Callable[[Builder, Value, Sequence[Value]], Sequence[Value]]
) -> Sequence[Value]:
    """The last state, and then the stacked rows. `step(builder, iteration, state)` gives a state and then rows."""
    if count == 1:
        results = step(b, b.constant(0, COUNTER.dtype), carried)
        return [*results[: len(carried)], *(b.reshape(row, (1, *row.shape)) for row in results[len(carried) :])]
    (inner, inputs), always = loop_body(b, carried), b.constant(True)
    results = list(step(inner, inputs[0], inputs[1:]))
    for slot, before in enumerate(carried[: len(results)]):
        # The state may start with a number where the step gives a run-time size that must equal it.
        expect_same(results[slot].shape, before.shape, "a value that the loop carries changes its shape")
        results[slot] = inner.reshape(results[slot], before.shape)
    body = OpenBody.of(inner, inputs, [always, *results])
    if count == 0:
        return [*carried, *(b.full((0, *x.shape), 0, x.dtype) for x in body.outputs[len(inputs) :])]
    return add_repeat(b, always, carried, body, count)[1:]


def row_at(b: Builder, x: Value, index: Value, axis: int = 0) -> Value:
    """The part of `x` at a scalar `index` along `axis`, which is known to be in range."""
    if index.constant is None:
        return b.take(x, index, axis)
    part = b.slice(x, axis, int(index.constant), int(index.constant) + 1)
    return b.reshape(part, x.shape[:axis] + x.shape[axis + 1 :])
