"""Sets of subscripts along one axis, held as strided runs so that a long one costs no more than a short one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Run = tuple[int, int, int]
"""`(residue, start, stop)`: the integers `residue + period * q` for `q in range(start, stop)`."""


class Points(NamedTuple):
    period: int
    runs: tuple[Run, ...]
    """Sorted, and neither overlapping nor adjacent."""

    @staticmethod
    def at(value: int) -> Points:
        return Points(1, ((0, value, value + 1),))

    @property
    def size(self) -> int:
        return sum(stop - start for _, start, stop in self.runs)

    def hull(self) -> Points:
        """With the gaps filled."""
        first = min(residue + self.period * start for residue, start, _ in self.runs)
        last = max(residue + self.period * (stop - 1) for residue, _, stop in self.runs)
        return Points(1, ((0, first, last + 1),))

    def shifted(self, distance: int) -> Points:
        return Points(self.period, tuple(sorted(self._shifted(distance)))) if distance else self

    def union(self, other: Points) -> Points:
        period = math.lcm(self.period, other.period)
        return _merged(period, [*self._refined(period), *other._refined(period)])

    def common(self, other: Points) -> int:
        """How many points are in both."""
        return self.size + other.size - self.union(other).size

    def swept(self, stride: int, count: int) -> Points:
        """The union of this, shifted by `stride * i` for every `i in range(count)`."""
        if count == 1 or not stride:
            return self
        if stride < 0:
            return self.shifted(stride * (count - 1)).swept(-stride, count)
        phases = self.period // math.gcd(self.period, stride)
        step = stride * phases // self.period
        if any(stop - start < step for _, start, stop in self.runs):
            # The copies leave gaps. Either list the copies, or list the points of one under a longer period.
            if count <= max(self.size, phases):
                return _merged(self.period, (run for i in range(count) for run in self._shifted(stride * i)))
            return Points(self.period * step, tuple(sorted(self._refined(self.period * step)))).swept(stride, count)
        runs = (
            (residue, start, stop + step * ((count - phase - 1) // phases))
            for phase in range(min(phases, count))
            for residue, start, stop in self._shifted(stride * phase)
        )
        return _merged(self.period, runs)

    def _shifted(self, distance: int) -> Iterator[Run]:
        for residue, start, stop in self.runs:
            carry, moved = divmod(residue + distance, self.period)
            yield moved, start + carry, stop + carry

    def _refined(self, period: int) -> Iterator[Run]:
        factor = period // self.period
        for residue, start, stop in self.runs:
            for first in range(start, min(stop, start + factor)):
                quotient, digit = divmod(first, factor)
                yield residue + self.period * digit, quotient, quotient + -(-(stop - first) // factor)


def _merged(period: int, runs: Iterable[Run]) -> Points:
    merged: list[Run] = []
    for residue, start, stop in sorted(runs):
        if merged and merged[-1][0] == residue and start <= merged[-1][2]:
            merged[-1] = residue, merged[-1][1], max(stop, merged[-1][2])
        else:
            merged.append((residue, start, stop))
    points = Points(period, tuple(merged))
    return hull if period > 1 and (hull := points.hull()).size == points.size else points
