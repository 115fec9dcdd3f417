"""Counts the iterations of loops that meet conditions: exactly, or by a sample where they are too many to list."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.intervals import Interval, interval
from tilewright.core.scalar import Const, Expr, Holds, holds
from tilewright.tree.nodes import Loop
from tilewright.tree.regions import trip_count

MOST_LISTED = 1 << 20
"""The most combinations of the loops that conditions tie together which are tried one by one."""
SAMPLES = 1 << 15


def count_iterations(loops: Sequence[Loop], conditions: Sequence[Expr], symbols: Mapping[str, int]) -> float:
    """A condition that reads memory counts as true. `symbols` has the value of every other variable."""
    values, ranges, tests = {name: affine(x) for name, x in symbols.items()}, dict[str, Interval](), list[Expr]()
    for loop in loops:
        start, trips = loop.start.substitute(values), trip_count(loop).substitute(values)
        if (most := interval(trips, ranges)[1]) <= 0:
            return 0
        values[loop.name] = start if most == 1 else start + var(loop.name) * loop.step
        ranges[loop.name] = (0, most - 1)
        tests.append(holds(trips - 1 - (var(loop.name) if most > 1 else 0)) if trips.terms else holds())
    for condition in (x for x in conditions if not scalar.loads(x)):
        parts = map(holds, condition.constraints) if isinstance(condition, Holds) else [condition]
        tests += (scalar.substitute(part, values) for part in parts)
    groups: list[tuple[frozenset[str], tuple[Expr, ...]]] = []
    for test in (x for x in tests if not (isinstance(x, Const) and x.value)):
        names = frozenset(scalar.variables(test) & ranges.keys())
        tied = [group for group in groups if group[0] & names]
        groups = [group for group in groups if group not in tied]
        groups.append((names.union(*(x for x, _ in tied)), (test, *(x for _, own in tied for x in own))))
    count: float = math.prod(high + 1 for name, (_, high) in ranges.items() if all(name not in x for x, _ in groups))
    for names, own in groups:
        count *= _meeting(own, tuple((x, ranges[x][1] + 1) for x in sorted(names)), tuple(symbols.items()))
    return count


@functools.lru_cache(maxsize=4096)
def _meeting(tests: tuple[Expr, ...], box: tuple[tuple[str, int], ...], symbols: tuple[tuple[str, int], ...]) -> float:
    extents = [extent for _, extent in box]
    if math.prod(extents) <= MOST_LISTED:
        points = np.ix_(*map(np.arange, extents))
    else:
        points = tuple(np.random.default_rng(0).integers(0, extents, (SAMPLES, len(box))).T)
    values: dict[str, Any] = {**dict(symbols), **{name: x for (name, _), x in zip(box, points, strict=True)}}

    def leaf(part: Expr) -> Any:
        indices: list[Affine] = list(scalar.indices_of(part))
        if isinstance(part, Holds):
            return functools.reduce(np.logical_and, (x.evaluate(values) >= 0 for x in indices))
        return np.asarray(indices[0].evaluate(values), part.dtype.numpy)

    met = np.asarray(functools.reduce(np.logical_and, (scalar.evaluate(test, leaf) for test in tests)))
    return int(np.count_nonzero(met)) * math.prod(extents) / met.size
