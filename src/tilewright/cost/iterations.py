"""Counts the iterations of loops that meet conditions: exactly, or by a sample where they are too many to list."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.intervals import Interval, interval
from tilewright.core.scalar import Const, Expr, Holds, holds
from tilewright.core.sizes import dimensions_of, typical_value
from tilewright.cost.processor import Accuracy
from tilewright.tree.launches.forms import is_measured
from tilewright.tree.nodes import Block, Function, Loop
from tilewright.tree.regions import trip_count
from tilewright.tree.traversal import size_symbols, walk

MOST_LISTED = 1 << 24
"""The most combinations of the loops that conditions tie together which are tried one by one."""
AT_ONCE = 1 << 16


@dataclass(frozen=True, slots=True)
class Iterations:
    """Counts at the typical run-time sizes. A condition on data holds, and a size from data is at its largest."""

    values: Mapping[str, int]
    """A value for each variable that is not a loop's."""
    guessed: frozenset[str]
    """A nest's integer parameters, taken as 1 or the nearest that they can be, and its indices from data."""

    @staticmethod
    def of(function: Function) -> Iterations:
        values = {name: min(max(1, low), high) for name, (low, high) in function.symbols}
        sizes = size_symbols(function.body)
        indices = [x.name for block in walk(function.body) if isinstance(block, Block) for x in block.indices]
        guessed = frozenset([*(values.keys() - set(sizes)), *indices])
        return Iterations(values | {x: typical_value(affine(x)) for x in (*sizes, *indices)}, guessed)

    def count(self, loops: Sequence[Loop], conditions: Sequence[Expr]) -> tuple[float, Accuracy]:
        known = (x for x in self.values if self._is_guessed(affine(x)) or not is_measured(affine(x)))
        values, fixed = {x: affine(self.values[x]) for x in known}, [x for x in conditions if not scalar.loads(x)]
        deciding = [*map(trip_count, loops), *(index for x in fixed for index in scalar.indices_of(x))]
        starts = [x.start for x in loops if any(x.name in index.variables for index in deciding)]
        accuracy = Accuracy.ESTIMATE if any(map(self._is_guessed, deciding + starts)) else Accuracy.EXACT
        ranges, tests = dict[str, Interval](), list[Expr]()
        for loop in loops:
            start, trips = loop.start.substitute(values), trip_count(loop).substitute(values)
            if (most := interval(trips, ranges)[1]) <= 0:
                return 0, accuracy
            values[loop.name] = start if most == 1 else start + var(loop.name) * loop.step
            ranges[loop.name] = (0, most - 1)
            tests.append(holds(trips - 1 - (var(loop.name) if most > 1 else 0)) if trips.terms else holds())
        for condition in conditions:
            parts = map(holds, condition.constraints) if isinstance(condition, Holds) else [condition]
            tests += (scalar.substitute(part, values) for part in parts)
        groups: list[tuple[frozenset[str], tuple[Expr, ...]]] = []
        for test in (x for x in tests if not (isinstance(x, Const) and x.value)):
            if scalar.loads(test) or any(map(is_measured, scalar.indices_of(test))):
                accuracy = max(accuracy, Accuracy.BOUND)
                continue
            names = frozenset(scalar.variables(test) & ranges.keys())
            tied = [group for group in groups if group[0] & names]
            groups = [group for group in groups if group not in tied]
            groups.append((names.union(*(x for x, _ in tied)), (test, *(x for _, own in tied for x in own))))
        count: float = math.prod(n + 1 for name, (_, n) in ranges.items() if all(name not in x for x, _ in groups))
        for names, own in groups:
            box = tuple((x, ranges[x][1] + 1) for x in sorted(names))
            count *= _meeting(own, box, tuple(self.values.items()))
            accuracy = Accuracy.ESTIMATE if math.prod(n for _, n in box) > MOST_LISTED else accuracy
        return count, accuracy

    def _is_guessed(self, index: Affine) -> bool:
        return not self.guessed.isdisjoint([*index.variables, *dimensions_of([index])])


@functools.lru_cache(maxsize=4096)
def _meeting(tests: tuple[Expr, ...], box: tuple[tuple[str, int], ...], symbols: tuple[tuple[str, int], ...]) -> float:
    def share(points: Sequence[Any]) -> tuple[int, int]:
        values: dict[str, Any] = {**dict(symbols), **{name: x for (name, _), x in zip(box, points, strict=True)}}

        def leaf(part: Expr) -> Any:
            indices: list[Affine] = list(scalar.indices_of(part))
            if isinstance(part, Holds):
                return functools.reduce(np.logical_and, (x.evaluate(values) >= 0 for x in indices))
            return np.asarray(indices[0].evaluate(values), part.dtype.numpy)

        met = np.asarray(functools.reduce(np.logical_and, (scalar.evaluate(test, leaf) for test in tests)))
        return int(np.count_nonzero(met)), met.size

    extents = [extent for _, extent in box]
    if (whole := math.prod(extents)) > MOST_LISTED:
        parts = [share(tuple(np.random.default_rng(0).integers(0, extents, (AT_ONCE // 2, len(box))).T))]
    elif whole <= AT_ONCE:
        parts = [share(np.ix_(*map(np.arange, extents)))]
    else:
        axes, longest = [np.arange(n) for n in extents], extents.index(max(extents))
        pieces = np.array_split(axes[longest], min(whole // AT_ONCE, max(extents)))
        parts = [share(np.ix_(*axes[:longest], piece, *axes[longest + 1 :])) for piece in pieces]
    return sum(met for met, _ in parts) * whole / sum(size for _, size in parts)
