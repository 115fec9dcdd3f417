"""The part of a dimension that a statement covers in one iteration of the loops around it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.core.affine import Affine, affine, maximum, minimum, total, var
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.tree.nodes import Loop


@dataclass(frozen=True, slots=True)
class Window:
    """The `length` values from `base`, less those under one of `lows` and those from one of `highs` on."""

    base: Affine
    length: int
    lows: tuple[Affine, ...] = ()
    highs: tuple[Affine, ...] = ()

    @staticmethod
    def whole(extent: int) -> Window:
        return Window(affine(0), extent)

    def cut(self, name: str, size: int, ranges: Ranges, binding: str = "") -> tuple[Loop, Window]:
        """The loop over parts of `size`, and the window inside it."""
        trips = -(-self.length // size)
        start = maximum(0, *((low - self.base) // size for low in self.lows))
        stop = minimum(trips, *((high - self.base).ceil_div(size) for high in self.highs))
        loop = Loop(name, simplify(start, ranges), simplify(stop, ranges), binding=binding)
        base = self.base + var(name) * size
        if size == 1:
            return loop, Window(base, 1)
        inside = Window(base, size, self.lows, (*self.highs, self.base + self.length))
        return loop, inside.tightened({**ranges, name: (0, trips - 1)})

    def tightened(self, ranges: Ranges) -> Window:
        """Without the limits that never cut it."""
        lows = [low for low in self.lows if interval(low - self.base, ranges)[1] > 0]
        highs = [high for high in self.highs if interval(high - self.base, ranges)[0] < self.length]
        return Window(self.base, self.length, tuple(dict.fromkeys(lows)), tuple(dict.fromkeys(highs)))

    def contains(self, other: Window, ranges: Ranges) -> bool:
        least, most = interval(other.base - self.base, ranges)
        return least >= 0 and most + other.length <= self.length


def image(index: Affine, windows: Mapping[str, Window]) -> Window:
    """The values of a linear subscript while each of its variables runs over its window."""
    terms = [(windows[str(name)], c) for name, c in index.terms]
    firsts = [(x.base if c > 0 else x.base + x.length - 1) * c for x, c in terms]
    base, length = total(firsts) + index.offset, sum(abs(c) * (x.length - 1) for x, c in terms) + 1
    lows, highs = [], []
    for window, c in terms:
        before = [(low - window.base) * abs(c) for low in window.lows]
        after = [(window.base + window.length - high) * abs(c) for high in window.highs]
        lows += [base + lost for lost in (before if c > 0 else after)]
        highs += [base + length - lost for lost in (after if c > 0 else before)]
    return Window(base, length, tuple(lows), tuple(highs))


def enclosing(parts: Sequence[Window], extent: int, ranges: Ranges) -> Window:
    """One window around all of `parts`, within an axis of `extent`."""
    if not parts or not parts[0].base.terms or any(part.base.terms != parts[0].base.terms for part in parts):
        return Window.whole(extent)
    first = min(part.base.offset for part in parts)
    length = max(part.base.offset + part.length for part in parts) - first
    if length >= extent:
        return Window.whole(extent)
    lows = _shared([part.lows for part in parts], loosest=-1)
    highs = _shared([part.highs for part in parts], loosest=1)
    window = Window(Affine(parts[0].base.terms, first), length, (*lows, affine(0)), (*highs, affine(extent)))
    return window.tightened(ranges)


def _shared(limits: Sequence[Sequence[Affine]], loosest: int) -> list[Affine]:
    """The limits that every part has but for a constant, each at its loosest."""
    shared = []
    for terms in dict.fromkeys(limit.terms for limit in limits[0]):
        offsets = [[limit.offset * loosest for limit in own if limit.terms == terms] for own in limits]
        if all(offsets):
            shared.append(Affine(terms, max(map(min, offsets)) * loosest))
    return shared
