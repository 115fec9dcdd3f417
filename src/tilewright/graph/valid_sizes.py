"""Finds run-time sizes that meet a model's conditions, such as a side that is a multiple of 32."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tilewright.core.sizes import Condition, dimensions_of
from tilewright.graph.nodes import Graph
from tilewright.graph.ops.sizes import Expect

_REACH = 1 << 16


def conditions_on(graph: Graph, dimensions: Collection[str]) -> list[Condition]:
    """The conditions that the graph checks and that name only these dimensions."""
    conditions = (node.op.condition for node in graph.nodes if isinstance(node.op, Expect))
    return [x for x in conditions if all(name in dimensions for name in dimensions_of([x.value]))]


def nearest_valid(
    conditions: Sequence[Condition], wanted: Mapping[str, int], fixed: Sequence[str] = ()
) -> dict[str, int] | None:
    """Sizes near `wanted` that the model takes. Each condition that fails is met by moving one dimension."""
    sizes = dict(wanted)
    for _ in range(4 * len(conditions) + 1):
        failing = [condition for condition in conditions if not condition.holds(sizes)]
        if not failing:
            return sizes
        best: tuple[int, int, str, int] | None = None
        for name in (x for x in dimensions_of([failing[0].value]) if x not in fixed):
            values = np.arange(max(name.low, sizes[name] - _REACH), min(name.high, sizes[name] + _REACH) + 1)
            met = [
                np.broadcast_to(condition.holds_for({**sizes, name: values}), values.shape) for condition in conditions
            ]
            broken = np.where(failing[0].holds_for({**sizes, name: values}), len(met) - np.sum(met, 0), len(met) + 1)
            place = np.lexsort((np.abs(values - sizes[name]), broken))[0]
            move = int(broken[place]), abs(int(values[place]) - sizes[name]), str(name), int(values[place])
            best = move if best is None else min(best, move)
        if best is None or best[0] > len(conditions):
            return None
        sizes[best[2]] = best[3]
    return None
