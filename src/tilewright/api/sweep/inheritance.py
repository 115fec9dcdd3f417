"""Finds the points that did worse than a design with less of some resource, and no more of any.

That design's mapping is legal on theirs too, and costs no more there. Only the luck of the search had missed it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace

import numpy as np

from tilewright.api.studies import needs_search
from tilewright.api.sweep.points import Point, Result
from tilewright.hardware.scaling import Scaling


def _resources(point: Point) -> tuple[Hashable, list[float]]:
    """What two designs must have in common to be compared, and the figures of which more is better."""
    target, levels = point.study.target, []
    amounts: list[float] = [-target.arithmetic.cycles, -target.barrier, -target.startup, target.cores]
    for level in target.memories:
        limits = (level.size, level.read_bandwidth, level.write_bandwidth, level.bandwidth)
        amounts += [*(limit or math.inf for limit in limits), *level.fanout, -level.latency, level.multicast]
        level = replace(level, size=None, read_bandwidth=None, write_bandwidth=None, bandwidth=None, fanout=(1, 1))
        level = replace(level, latency=0, multicast=True, instances=1, area=None, scaling=Scaling())
        if point.goal.objective == "latency":
            level = replace(level, read_energy=None, write_energy=None, update_energy=None, leakage=0)
        levels.append(level)
    arithmetic = replace(target.arithmetic, cycles=1, area=None)
    arithmetic = replace(arithmetic, energy=None) if point.goal.objective == "latency" else arithmetic
    return (point.workload, tuple(levels), arithmetic, target.vector, target.issue), amounts


def donors(
    points: Mapping[str, Point], results: Mapping[str, Result], tried: Collection[tuple[str, str]]
) -> dict[str, str]:
    """For each such point's key, that of the best lesser design whose mapping it has not tried yet."""
    families, found = defaultdict(list), {}
    for key, point in points.items():
        if needs_search(point.study) and key in results and not results[key].get("transient"):
            family, amounts = _resources(point)
            families[family].append((point.value(results[key]), key, amounts))
    for members in map(sorted, families.values()):
        table = np.array([amounts for _, _, amounts in members])
        table = table[:, (table != table[0]).any(0)]
        for position, (value, key, _) in enumerate(members):
            lesser = (members[p] for p in np.flatnonzero((table[:position] <= table[position]).all(1)))
            if donor := next((other for own, other, _ in lesser if own < value and (key, other) not in tried), None):
                found[key] = donor
    return found
