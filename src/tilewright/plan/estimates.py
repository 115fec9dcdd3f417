"""Multiply-adds and cycles for the functions that no recipe has costed: loop nests, and procedures such as scatters.

A triangular loop counts at its length halfway through the loops around it, and a run-time count as 1. The cycles are
those of the arithmetic and the loads alone, as if all data were in the first cache.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.core import scalar
from tilewright.core.scalar import Apply
from tilewright.steps.loops import trip_count
from tilewright.tree.nodes import Assign, Function
from tilewright.tree.traversal import leaves


def _executions(function: Function) -> Iterator[tuple[Assign, int]]:
    for op, loops in leaves(function.body):
        if isinstance(op, Assign):
            point, count = {name: float(min(max(1, low), high)) for name, (low, high) in function.symbols}, 1.0
            for loop in loops:
                trips = max(0.0, float(trip_count(loop).evaluate(point)))
                point[loop.name] = loop.start.evaluate(point) + loop.step * max(0.0, trips - 1) / 2
                count *= trips
            yield op, round(count)


def count_macs(function: Function) -> int:
    total = 0
    for op, count in _executions(function):
        sums = [part for part in scalar.walk(op.value) if isinstance(part, Apply) and part.function in ("add", "sub")]
        terms = [*(arg for part in sums for arg in part.args), *[op.value] * (op.combiner == "add")]
        total += count * sum(isinstance(term, Apply) and term.function == "mul" for term in terms)
    return total
