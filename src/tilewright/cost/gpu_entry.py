"""What the entry adds to the costs of its calls on a GPU: a kernel of one thread for each check, size and branch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.core import scalar
from tilewright.cost.blocks import UNBOUNDED_TRIPS
from tilewright.cost.gpu import OTHER_REGISTERS, LaunchWork, launch_cost
from tilewright.cost.iterations import Iterations
from tilewright.cost.processor import Accuracy, Cost
from tilewright.hardware.target import Target
from tilewright.tree.launches.forms import host_inputs, is_known_on_host
from tilewright.tree.nodes import Call, Node, Program, Require, Scope, SetSize, Tile
from tilewright.tree.traversal import children, expressions


def with_steering(costs: Sequence[Cost], program: Program, target: Target) -> list[Cost]:
    """Each such kernel counts toward the next call, or else the last. A call that data may skip gives a bound."""
    symbols, iterations = host_inputs(program), Iterations.of(program.entry)

    def visit(node: Node, times: float, accuracy: Accuracy) -> Iterator[tuple[Cost, bool]]:
        """Each cost comes with whether it is a call's."""
        own = expressions(node) if isinstance(node, Scope | Require | SetSize) else ()
        if isinstance(node, SetSize) or not all(is_known_on_host(x, symbols) for x in own):
            read = sum(load.dtype.size for x in own for load in scalar.loads(x) if load.buffer not in symbols)
            work = LaunchWork(1, 1, OTHER_REGISTERS, 0, global_bytes=read, accuracy=accuracy, times=times)
            yield launch_cost(work, target), False
            accuracy = max(accuracy, Accuracy.BOUND)
        elif isinstance(node, Scope) and own:
            times *= iterations.count((), own)[0]
        if isinstance(node, Tile):
            trips, known = iterations.count(node.loops, ())
            times, accuracy = (
                (times * trips, max(accuracy, known)) if trips < UNBOUNDED_TRIPS else (times, Accuracy.ESTIMATE)
            )
        if isinstance(node, Call):
            yield Cost(accuracy=accuracy), True
        for child in children(node):
            yield from visit(child, times, accuracy if times else Accuracy.EXACT)

    result, position = list(costs), 0
    for cost, is_call in visit(program.entry.body, 1, Accuracy.EXACT) if result else ():
        result[min(position, len(result) - 1)] += cost
        position += is_call
    return result
