"""The counts of `cost.tally` for many candidates at once, as arrays.

They are the same where the tiles divide their dimensions and have no gaps, and close elsewhere.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.scalar import Load
from tilewright.cost.subscripts import Subscript, distinct, extent, linearized
from tilewright.cost.timing import largest

Values = Any
"""An array with an entry for each candidate, or a number that they share."""


class Stretch(NamedTuple):
    """The part of a dimension that a statement covers inside some loops."""

    length: Values
    mean: Values
    """Less than `length` where the last part is short."""
    moves: Mapping[int, Values]
    """How far each outer loop moves it."""
    overlaps: bool = False
    """Whether it has a halo."""
    last: Values = 0.0
    """The position of the innermost temporal loop that moves it."""


class AccessAxis(NamedTuple):
    subscript: Subscript
    spread: int
    """How far apart the constant offsets of a stencil are."""


AccessAxes = tuple[AccessAxis, ...]
Stretches = Mapping[str, Stretch]


def accesses(loads: Iterable[Load], extents: Mapping[str, int]) -> list[tuple[str, AccessAxes, int]]:
    """The loads that share a tile, as their tensor, its axes and their number."""
    groups: dict[tuple[str, tuple[Subscript, ...]], list[list[int]]] = {}
    for load in loads:
        indices = linearized(load.indices)
        terms = tuple(tuple((str(x), c) for x, c in index.terms if extents[str(x)] > 1) for index in indices)
        groups.setdefault((load.buffer, terms), []).append([index.offset for index in indices])
    found = []
    for (tensor, terms), offsets in groups.items():
        axes = (AccessAxis(axis, max(own) - min(own)) for axis, *own in zip(terms, *offsets, strict=True))
        found.append((tensor, tuple(axis for axis in axes if axis.subscript or axis.spread), len(offsets)))
    return found


def spanned(axis: AccessAxis, stretches: Stretches) -> Stretch:
    """The range of the axis, gaps included."""
    if len(axis.subscript) == 1 and axis.subscript[0][1] == 1 and not axis.spread:
        return stretches[axis.subscript[0][0]]
    moves: dict[int, Values] = {}
    for name, c in axis.subscript:
        for loop, move in stretches[name].moves.items():
            moves[loop] = moves.get(loop, 0) + c * move
    length = extent(axis.subscript, {name: stretches[name].length for name, _ in axis.subscript}) + axis.spread
    mean = extent(axis.subscript, {name: np.maximum(stretches[name].mean, 1) for name, _ in axis.subscript})
    return Stretch(length, mean + axis.spread, moves, True, largest(stretches[x].last for x, _ in axis.subscript))


class TileShape(NamedTuple):
    size: Values
    mean: Values
    axes: list[tuple[Stretch, Values]]
    """Each axis with the distance between its points, which is 1 unless it has gaps."""


def tile_of(access: AccessAxes, stretches: Stretches, boxes: bool) -> TileShape:
    size, mean, axes = 1.0, 1.0, []
    for axis in access:
        span = spanned(axis, stretches)
        points: Values = span.length
        pitch: Values = 1
        if not boxes and (stride := max((abs(c) for _, c in axis.subscript), default=1)) > 1:
            lengths = {name: stretches[name].length for name, _ in axis.subscript}
            points = np.minimum(distinct(axis.subscript, lengths) * (axis.spread + 1), span.length)
            pitch = np.where(points < span.length, stride, 1)
        size, mean = size * points, mean * (span.mean if points is span.length else span.mean * points / span.length)
        axes.append((span, pitch))
    return TileShape(size, mean, axes)


def _running(combine: np.ufunc, rows: Values) -> Values:
    """Accumulates down the rows, in place. NumPy's own accumulation goes column by column, which is slower."""
    for row in range(1, len(rows)):
        combine(rows[row - 1], rows[row], out=rows[row])
    return rows


@dataclass
class Steps:
    """The temporal loops outside a node. A greater `position` is further in."""

    loops: Sequence[int]
    trips: Values
    position: Values
    _rows: dict[int, int] = field(init=False)

    def __post_init__(self) -> None:
        self._rows = {loop: row for row, loop in enumerate(self.loops)}

    @functools.cached_property
    def count(self) -> Values:
        return self.trips.prod(0)

    @functools.cached_property
    def _sorted(self) -> tuple[Values, Values, Values, Values]:
        order = self.position.argsort(0) * self.trips.shape[1] + np.arange(self.trips.shape[1])
        trips = self.trips.take(order)
        advances = np.diff(_running(np.multiply, trips.copy()), axis=0, prepend=1.0)
        return order, trips - 1, self.position.take(order), advances

    def _through(self, position: Values) -> Values:
        return np.where(self.position <= position, self.trips, 1.0).prod(0)

    def reloads(self, tile: TileShape, reset: Values, boxes: bool) -> tuple[Values, Values]:
        """How many whole tiles' worth arrive at one instance, and in how many transfers.

        Nothing is kept when a loop at `reset` or further out advances.
        """
        halos = [
            (span, pitch) for span, pitch in tile.axes if span.overlaps and not self._rows.keys().isdisjoint(span.moves)
        ]
        last = functools.reduce(np.maximum, (x.last for x, _ in tile.axes if x.moves and not x.overlaps), reset)
        transfers = self._through(functools.reduce(np.maximum, (span.last for span, _ in halos), last))
        if not halos:
            return transfers, transfers
        order, rewinds, position, advances = self._sorted
        kept = (position > last) * advances
        if boxes:
            is_innermost = position == (position * (rewinds > 0)).max(0)
        for span, pitch in halos:
            moves = np.zeros_like(self.trips)
            for loop in self._rows.keys() & span.moves.keys():
                moves[self._rows[loop]] = span.moves[loop]
            moves = moves.take(order)
            undone = _running(np.add, moves * rewinds)
            shift = np.abs(moves - undone[-1] + undone)
            shared = np.maximum(0, 1 - shift / span.length)
            if boxes:
                shared *= is_innermost | (shift == 0)
            elif not isinstance(pitch, int):
                shared *= shift % pitch == 0
            kept *= shared
        return self.count - kept.sum(0), transfers


def sharing(tile: TileShape, loops: Sequence[int], trips: Values) -> Values:
    """How many of the instances that `loops` tell apart want each tile."""
    if not loops:
        return 1.0
    tiles: Values = 1.0
    for span, _ in tile.axes:
        own = [loop for loop in loops if loop in span.moves]
        counts = [np.where(span.moves[loop] != 0, trips[loop], 1.0) for loop in own]
        offsets = math.prod(counts)
        if span.overlaps and len(own) > 1:
            # On a diagonal, as under `h + r`, the offsets are fewer than the instances.
            moves = [np.abs(span.moves[loop]).astype(np.int64) for loop in own]
            reach = sum(move * (count - 1) for move, count in zip(moves, counts, strict=True))
            diagonal = np.minimum(offsets, reach / np.maximum(1, functools.reduce(np.gcd, moves)) + 1)
            offsets = np.where(span.mean == span.length, diagonal, offsets)
        tiles = tiles * offsets
    return trips[list(loops)].prod(0) / tiles
