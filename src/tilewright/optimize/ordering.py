"""Orders the nodes so that few bytes are alive at once.

    a = wide(x);  b = wide(x);  c = narrow(a);  d = narrow(b)    ->    a, c, b, d

The best order is NP-hard to find. This tries a depth-first and a greedy one, and keeps the order that it was given
unless one of them has a lower peak. A layer stays directly before the elementwise node that finishes it.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.sizes import Expect
from tilewright.optimize.fusion import takes_epilogue
from tilewright.optimize.rewriter import everywhere


@dataclass(frozen=True, slots=True, eq=False)
class _Step:
    """Nodes that run as one. The caller holds the graph's inputs and outputs, so those take no bytes here."""

    nodes: tuple[Node, ...]
    needs: tuple[_Step, ...]
    bytes: int


@everywhere
def order_for_memory(graph: Graph) -> Graph:
    checks = tuple(node for node in graph.nodes if node.op.has_effect)
    if not all(isinstance(node.op, Expect) and node.op.is_known_at_entry for node in checks):
        return graph  # What uses a measured size must stay after the node that measures it.
    steps = _steps(replace(graph, nodes=tuple(node for node in graph.nodes if not node.op.has_effect)))
    best = min((steps, _depth_first(steps), _greedy(steps)), key=_peak)
    return replace(graph, nodes=(*checks, *(node for step in best for node in step.nodes)))


def _steps(graph: Graph) -> list[_Step]:
    consumers, outputs = graph.consumers(), set(graph.outputs)
    layers: dict[Node, Node] = {}
    for node in filter(takes_epilogue, graph.nodes):
        match consumers[node.output]:
            case [Node(Elementwise()) as user] if user.output.shape == node.output.shape and node.output not in outputs:
                layers[user] = node
    finished = set(layers.values())
    makers: dict[Value, _Step] = {}
    steps = []
    for node in graph.nodes:
        if node not in finished:
            nodes = (layers[node], node) if node in layers else (node,)
            needs = dict.fromkeys(makers[value] for member in nodes for value in member.inputs if value in makers)
            steps.append(_Step(nodes, tuple(needs), sum(x.type.bytes for x in node.outputs if x not in outputs)))
            makers.update(dict.fromkeys(node.outputs, steps[-1]))
    return steps


def _user_counts(steps: Iterable[_Step]) -> Counter[_Step]:
    return Counter(need for step in steps for need in step.needs)


def _peak(steps: Sequence[_Step]) -> int:
    waiting, alive, peak = _user_counts(steps), 0, 0
    for step in steps:
        alive += step.bytes
        peak = max(peak, alive)
        waiting.subtract(step.needs)
        alive -= sum(done.bytes for done in (step, *step.needs) if not waiting[done])
    return peak


def _depth_first(steps: Sequence[_Step]) -> list[_Step]:
    """Sethi and Ullman's order, which is best for a tree: first the operand that needs most beyond its result."""
    demand: dict[_Step, int] = {}
    ranked: dict[_Step, list[_Step]] = {}
    for step in steps:
        ranked[step] = sorted(step.needs, key=lambda need: need.bytes - demand[need])
        held = peak = 0
        for need in ranked[step]:
            peak, held = max(peak, held + demand[need]), held + need.bytes
        demand[step] = max(peak, held + step.bytes)
    used = _user_counts(steps)
    order: dict[_Step, None] = {}
    pending = [(step, False) for step in reversed(steps) if not used[step]]
    while pending:
        step, is_ready = pending.pop()
        if is_ready:
            order[step] = None
        elif step not in order:
            pending += [(step, True), *((need, False) for need in reversed(ranked[step]))]
    return list(order)


def _greedy(steps: Sequence[_Step]) -> list[_Step]:
    """Always the step that adds the fewest bytes, net of those that it frees."""
    places = {step: place for place, step in enumerate(steps)}
    missing = {step: len(step.needs) for step in steps}
    users: dict[_Step, set[_Step]] = {step: set() for step in steps}
    for step in steps:
        for need in step.needs:
            users[need].add(step)
    ready: list[tuple[int, int]] = []

    def offer(candidates: Iterable[_Step]) -> None:
        for step in candidates:
            if not missing[step]:
                freed = sum(need.bytes for need in step.needs if len(users[need]) == 1)
                heapq.heappush(ready, (step.bytes - freed, places[step]))

    order: dict[_Step, None] = {}
    offer(steps)
    while ready:
        step = steps[heapq.heappop(ready)[1]]
        if step in order:
            continue  # It was offered again when it became the last user of an operand.
        order[step] = None
        for need in step.needs:
            users[need].remove(step)
            offer(users[need] if len(users[need]) == 1 else ())
        for user in users[step]:
            missing[user] -= 1
        offer(users[step])
    return list(order)
