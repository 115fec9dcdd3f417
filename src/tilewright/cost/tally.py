"""Sums the sizes of a sequence of tiles, and what each shares with the one before, without visiting them.

Two facts make this closed-form. Loops that meet in no bound and no subscript are independent, so each such group is
summed alone and the sums are multiplied. And the iterations of a loop differ only where a `min` or `max` in an inner
bound changes sides, which is near its ends, so a loop falls into a few runs of like iterations.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.affine import Affine, affine, minimum, var
from tilewright.core.intervals import Interval, interval, simplify
from tilewright.cost.points import Points


class UnitLoop(NamedTuple):
    """A loop with a step of one. A spatial one has a binding, and feeds an array from `level`."""

    name: str
    start: Affine
    stop: Affine
    level: int = 0
    binding: str = ""


UnitLoops = tuple[UnitLoop, ...]


class Swept(NamedTuple):
    """Subscripts, with the loops that sweep them over one tile."""

    subscripts: tuple[Affine, ...]
    loops: UnitLoops


@dataclass(frozen=True, slots=True)
class Tally:
    """Sums over all instances, in elements."""

    total: int
    """Of every tile."""
    kept: tuple[int, ...]
    """For each stepping loop: when it advances, of what the previous tile also held."""
    largest: int
    instances: int


def tally(
    outer: UnitLoops,
    reaches: Sequence[Swept],
    spread: Collection[str] = (),
    merged: Collection[str] = (),
    boxes: bool = False,
    whole: bool = False,
) -> Tally:
    """The tiles that `reaches` touch together in each iteration of `outer`. They must move alike with those loops.

    A loop named in `spread` tells instances apart, each with its own sequence of tiles; the rest of `outer` are the
    stepping loops. Instances that differ only in loops named in `merged`, and want the same tiles, count as one.
    With `boxes`, a tile includes its gaps. With `whole`, a tile is kept only if it is unchanged.
    """
    steps = [loop.name for loop in outer if loop.name not in spread]
    total, kept, largest, instances = 1, [1] * len(steps), 1, 1
    for loops, parts in _independent(outer, tuple(reaches)):
        names = {loop.name for loop in (*loops, *(loop for part in parts for loop in part.loops))}
        own = [name for name in steps if name in names]
        sums = _sum_group(
            loops, parts, frozenset(names.intersection(spread)), frozenset(names.intersection(merged)), boxes, whole
        )
        if sums is None:
            return Tally(0, (0,) * len(steps), 0, 0)
        passed = 0
        for position, name in enumerate(steps):
            kept[position] *= sums.advances[passed] if name in own else sums.wraps[passed]
            passed += name in own
        total, largest, instances = total * sums.wraps[-1], largest * sums.largest, instances * sums.instances
    return Tally(total, tuple(kept), largest, instances)


@functools.lru_cache(maxsize=4096)
def iterations(loops: UnitLoops, lockstep: bool = False) -> Tally:
    """`total` is how often the body of `loops` runs, or with `lockstep`, at how many steps any instance runs it."""
    spatial = {loop.name for loop in loops if loop.binding}
    return tally(loops, [Swept((), ())], spatial, spatial if lockstep else ())


def extents(loops: Iterable[UnitLoop]) -> dict[str, Interval]:
    ranges: dict[str, Interval] = {}
    for loop in loops:
        ranges[loop.name] = interval(loop.start, ranges)[0], interval(loop.stop, ranges)[1] - 1
    return ranges


@functools.lru_cache(maxsize=1024)
def _independent(outer: UnitLoops, reaches: tuple[Swept, ...]) -> list[tuple[UnitLoops, tuple[Swept, ...]]]:
    """Splits the loops and the axes into groups that share no variable."""
    links: list[set[str | int]] = [
        {loop.name, *loop.start.variables, *loop.stop.variables}
        for loop in (*outer, *(loop for reach in reaches for loop in reach.loops))
    ]
    links += [{axis, *index.variables} for reach in reaches for axis, index in enumerate(reach.subscripts)]
    groups: list[set[str | int]] = []
    for link in links:
        joined = link.union(*(group for group in groups if not group.isdisjoint(link)))
        groups = [*(group for group in groups if group.isdisjoint(link)), joined]
    return [
        (
            tuple(loop for loop in outer if loop.name in group),
            tuple(
                Swept(
                    tuple(index for axis, index in enumerate(reach.subscripts) if axis in group),
                    tuple(loop for loop in reach.loops if loop.name in group),
                )
                for reach in reaches
            ),
        )
        for group in groups
    ]


_Tile = tuple[Points, ...]


class _Sums(NamedTuple):
    """For the stepping loops from some depth inward. The tiles are relative to the values of the outer loops."""

    first: _Tile
    last: _Tile
    wraps: tuple[int, ...]
    """For each loop, and then for none: what is kept when it and those inside it start again."""
    advances: tuple[int, ...]
    largest: int
    instances: int = 1


@functools.lru_cache(maxsize=4096)
def _sum_group(
    outer: UnitLoops,
    reaches: tuple[Swept, ...],
    spread: frozenset[str],
    merged: frozenset[str],
    boxes: bool,
    whole: bool,
) -> _Sums | None:
    every = tuple(dict.fromkeys((*outer, *(loop for reach in reaches for loop in reach.loops))))
    ranges = extents(every)
    if not reaches[0].subscripts:
        # No tile depends on these loops, so merged instances act as one that is busy whenever any of them is.
        spread, outer = spread - merged, tuple(loop for loop in outer if loop.name not in merged)
    # Instances outlive steps, and steps outlive what sweeps a tile. A loop that must move out for that leaves a guard.
    hoisted, steps, inner, guards = list[UnitLoop](), list[UnitLoop](), list[UnitLoop](), set[str]()
    for loop in every:
        place = hoisted if loop.name in spread else steps if loop in outer else inner
        passed = [*steps, *inner] if place is hoisted else inner if place is steps else []
        if any(_bounds_use([loop], other.name) for other in [*passed, *(hoisted if place is hoisted else ())]):
            low, high = ranges[loop.name]
            active = minimum(1, loop.stop - var(loop.name), var(loop.name) - loop.start + 1)
            inner.append(UnitLoop(f"{loop.name}?", affine(0), active))
            guards.add(f"{loop.name}?")
            loop = loop._replace(start=affine(low), stop=affine(high + 1))
        place.append(loop)
        if place is inner and loop.name in merged:
            guards.add(loop.name)
    group = _Coupled(reaches, len(steps), len(inner), guards, boxes, whole)
    return group.instances((*hoisted, *steps, *inner), merged)


class _Coupled:
    def __init__(
        self, reaches: tuple[Swept, ...], steps: int, inner: int, guards: set[str], boxes: bool, whole: bool
    ) -> None:
        self._reaches, self._steps, self._inner = reaches, steps, inner
        self._guards, self._boxes, self._whole = guards, boxes, whole
        self._sequences: dict[UnitLoops, _Sums | None] = {}
        self._tiles: dict[tuple[int, UnitLoops], _Tile | None] = {}

    def instances(self, loops: UnitLoops, merged: frozenset[str]) -> _Sums | None:
        spatial = len(loops) - self._steps - self._inner
        if not spatial:
            return self._sequence(loops)
        axes = self._reaches[0].subscripts
        array = [loop for loop in loops[:spatial] if loop.name in merged and loop.level == loops[0].level]
        if len(axes) == 1 and len(array) > 1 and not any(_bounds_use(loops, loop.name) for loop in array):
            # Instances on a diagonal of one array, as under `h + r`, want the same tile.
            offsets = Points.at(0)
            for loop in array:
                offsets = offsets.swept(axes[0].coefficient(loop.name) or 0, loop.stop.offset - loop.start.offset)
            parts = [(offsets.size, self.instances(tuple(loop for loop in loops if loop not in array), merged))]
        else:
            parts = [(count, self.instances(rest, merged)) for _, count, rest in _runs(loops)]
        active = [(count, sums) for count, sums in parts if sums]
        if not active:
            return None
        return _added(active)._replace(instances=sum(count * sums.instances for count, sums in active))

    def _sequence(self, loops: UnitLoops) -> _Sums | None:
        if loops not in self._sequences:
            self._sequences[loops] = self._single(loops) if len(loops) == self._inner else self._stepped(loops)
        return self._sequences[loops]

    def _stepped(self, loops: UnitLoops) -> _Sums | None:
        strides = [index.coefficient(loops[0].name) or 0 for index in self._reaches[0].subscripts]

        def moved(tile: _Tile, iteration: int) -> _Tile:
            return tuple(points.shifted(stride * iteration) for points, stride in zip(tile, strides, strict=True))

        active = [(start, count, sums) for start, count, rest in _runs(loops) if (sums := self._sequence(rest))]
        if not active:
            return None
        advance, last = 0, None
        for start, count, sums in active:
            if count > 1:
                advance += (count - 1) * self._kept(sums.last, moved(sums.first, 1))
            if last is not None:
                advance += self._kept(last, moved(sums.first, start))
            last = moved(sums.last, start + count - 1)
        assert last is not None
        first, inside = moved(active[0][2].first, active[0][0]), _added([(count, sums) for _, count, sums in active])
        return _Sums(first, last, (self._kept(last, first), *inside.wraps), (advance, *inside.advances), inside.largest)

    def _kept(self, before: _Tile, after: _Tile) -> int:
        common = math.prod(old.common(new) for old, new in zip(before, after, strict=True))
        return common if not self._whole or common == _size(before) == _size(after) else 0

    def _single(self, loops: UnitLoops) -> _Sums | None:
        tile = None
        for position, reach in enumerate(self._reaches):
            names = self._guards.union(loop.name for loop in reach.loops)
            tile = _union(tile, self._tile(position, tuple(loop for loop in loops if loop.name in names)))
        if tile is None:
            return None
        tile = tuple(points.hull() for points in tile) if self._boxes else tile
        return _Sums(tile, tile, (_size(tile),), (), _size(tile))

    def _tile(self, position: int, loops: UnitLoops) -> _Tile | None:
        subscripts = self._reaches[position].subscripts
        if not loops:
            return tuple(Points.at(index.offset) for index in subscripts)
        if (position, loops) not in self._tiles:
            strides, tile = [index.coefficient(loops[0].name) or 0 for index in subscripts], None
            for start, count, rest in _runs(loops):
                if (part := self._tile(position, rest)) is not None:
                    axes = zip(part, strides, strict=True)
                    tile = _union(tile, tuple(x.shifted(stride * start).swept(stride, count) for x, stride in axes))
            self._tiles[position, loops] = tile
        return self._tiles[position, loops]


def _size(tile: _Tile) -> int:
    return math.prod(points.size for points in tile)


def _union(left: _Tile | None, right: _Tile | None) -> _Tile | None:
    if left is None or right is None:
        return right if left is None else left
    return tuple(a.union(b) for a, b in zip(left, right, strict=True))


def _added(parts: Sequence[tuple[int, _Sums]]) -> _Sums:
    first = parts[0][1]
    return first._replace(
        wraps=tuple(sum(count * sums.wraps[p] for count, sums in parts) for p in range(len(first.wraps))),
        advances=tuple(sum(count * sums.advances[p] for count, sums in parts) for p in range(len(first.advances))),
        largest=max(sums.largest for _, sums in parts),
    )


def _bounds_use(loops: Iterable[UnitLoop], name: str) -> bool:
    return any(name in bound.variables for loop in loops for bound in (loop.start, loop.stop) if bound.terms)


@functools.lru_cache(maxsize=16384)
def _runs(loops: UnitLoops) -> list[tuple[int, int, UnitLoops]]:
    """The first loop's iterations as `(start, count, inner loops)`, where all of a run have the same inner bounds."""
    loop, rest = loops[0], loops[1:]
    start, stop = loop.start.offset, loop.stop.offset
    if stop <= start:
        return []
    if not _bounds_use(rest, loop.name):
        return [(start, stop - start, rest)]

    def split(first: int, last: int) -> list[tuple[int, int, UnitLoops]]:
        if not _bounds_use(inside := _narrowed(rest, loop.name, (first, last)), loop.name):
            return [(first, last - first + 1, inside)]
        # It is nearly always the last iteration that differs, and then the first.
        middle = last - 1 if last == stop - 1 else first if first == start else (first + last) // 2
        return [*split(first, middle), *split(middle + 1, last)]

    return split(start, stop - 1)


def _narrowed(loops: UnitLoops, name: str, values: Interval) -> UnitLoops:
    """The loops while `name` is within `values`, with every bound that can no longer bind dropped."""
    ranges, narrowed = {name: values}, []
    for loop in loops:
        start, stop = (simplify(x, ranges) if x.terms else x for x in (loop.start, loop.stop))
        low, high = interval(start, ranges)[0], interval(stop, ranges)[1] - 1
        if high < low:
            start, stop, low, high = affine(0), affine(0), 0, 0
        ranges[loop.name] = low, high
        narrowed.append(loop._replace(start=start, stop=stop))
    return tuple(narrowed)
