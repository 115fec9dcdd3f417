"""Which loops of a band threads share: one that carries no dependence, or else the tiles on each wavefront."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.choose.polyhedral.inner_loop import WAVE
from tilewright.choose.polyhedral.tile_sizes import even
from tilewright.choose.polyhedral.tiling import BandRow, wavefront_row
from tilewright.core.affine import Affine, var
from tilewright.kernel.directive import MAX_SIZE
from tilewright.steps.polyhedral.subnest import Subnest
from tilewright.steps.polyhedral.units import Row

MIN_PARALLEL_CYCLES = 20_000
"""Less work than this does not pay for waking threads."""
TURNS = 4
"""Where the work is uneven, each thread takes at least this many tiles."""
_LONGEST_TILE = MAX_SIZE // 2
"""Even once it is rounded up, a schedule can then hold the size."""
_STENCIL_ROWS = 16
_LINE_ELEMENTS = 16
"""Threads that share an innermost loop get multiples of this, so that they seldom write the same cache line."""

Sharing = tuple[list[BandRow], dict[str, Row], str]
"""The rows with the tile sizes that sharing needs, the outermost loops by their text, and the loop that is shared."""


def is_worth_sharing(work: Subnest) -> bool:
    return _cycles(work) >= MIN_PARALLEL_CYCLES


def _cycles(work: Subnest, tile: Sequence[BandRow] = ()) -> float:
    """A rough count, as if it were all vector code."""
    main = work.main
    fixed = {name for row in work.outer for name in row[main].variables}
    count = math.prod(main.extent(name) for name in main.space.variables if name not in fixed)
    return count * math.prod(d.trips / d.extent for d in tile) * len(work.units) / 4


def share(work: Subnest, dimensions: list[BandRow], has_wavefront: bool) -> Sharing:
    """With `has_wavefront`, the innermost loops run along diagonals, which need their tiles as they are."""
    for position, dimension in enumerate(dimensions):
        if dimension.extent >= work.threads * dimension.multiple and work.is_parallel(dimension.row):
            cut, is_even = _parallel(work, dimension, position == len(dimensions) - 1)
            rows = [*dimensions[:position], cut, *dimensions[position + 1 :]]
            group = _neighbours(work, cut)
            if is_even and group == 1:
                return rows, {cut.tile_name: cut.tiles}, cut.tile_name
            # A tile always goes to the same thread, and so stays in one core's cache, however the loop's bounds move.
            turns = {unit: value // group % work.threads for unit, value in cut.tiles.items()}
            turn = f"{cut.tile_name} // {group}" if group > 1 else cut.tile_name
            return rows, {f"thread = {turn} % {work.threads}": turns, cut.tile_name: cut.tiles}, "thread"
    return _wavefront(work, dimensions, has_wavefront)


def _neighbours(work: Subnest, cut: BandRow) -> int:
    """How many tiles in a row go to one thread, where their count is known only at run time and is dealt out in turn.

    Neighbouring strips share cache lines, and neighbouring rows of a stencil read the same rows.
    """
    if not cut.name or not work.main.is_open(cut.name):
        return 1
    turn = -(-cut.extent // (TURNS * work.threads))
    if cut.size == WAVE:
        return -(-turn // WAVE)
    reads = {x.element for x in work.main.accesses}
    leading = {(x.buffer, x.indices[0]) for x in reads if len(x.indices) > 1 and isinstance(x.indices[0], Affine)}
    rows = [(name, index - index.offset) for name, index in leading if cut.name in index.variables]
    return min(turn, _STENCIL_ROWS) if cut.size == 1 and len(set(rows)) < len(rows) else 1


def _parallel(work: Subnest, dimension: BandRow, is_last: bool) -> tuple[BandRow, bool]:
    """The row with a tile for each thread or turn, and whether all its tiles hold the same work.

    A row that is moved inside other loops keeps its long tiles if they are dealt out in turn: a processor reads ahead
    past the end of a short one, into lines that another thread is writing.
    """
    main, threads = work.main, work.threads
    is_box = main.count * 1.5 > math.prod(map(main.extent, main.space.variables))
    is_even = is_box and work.domains[main].is_equal(main.domain)
    if dimension.size == 1 or (is_even and dimension.size is None and dimension.multiple == 1 and not is_last):
        dimension = replace(dimension, size=1)
    elif not (dimension.bounds_only and dimension.size and not is_even):
        # A register tile of columns is far narrower than the part of a row that a thread should stream.
        longest = min(dimension.extent if is_last and dimension.multiple > 1 else dimension.trips, _LONGEST_TILE)
        count = threads * max(1 if is_even else TURNS, -(-dimension.extent // (longest * threads)))
        line = _LINE_ELEMENTS if is_last and dimension.extent >= _LINE_ELEMENTS * count else 1
        multiple = max(line, dimension.multiple)
        dimension = replace(dimension, size=even(dimension.extent, -(-dimension.extent // count), multiple) or 1)
    return dimension, is_even


def _speed(work: Subnest, time: BandRow, space: BandRow) -> int:
    """How far the skew moves `space` in each step."""
    return space.row[work.main].coefficient(time.name) or 0


def _mirrored(work: Subnest, time: BandRow, space: BandRow) -> BandRow | None:
    """For a stencil's rows `t` and `2 * t + i`, the row `2 * t - i`, if no dependence goes backwards in it."""
    speed = _speed(work, time, space)
    if speed <= 0 or time.row[work.main] != var(time.name) or not time.size or time.size == 1:
        return None
    for shifts in (2, 1, 0):
        row = {u: time.row[u] * (2 * speed) - x + x.offset * shifts for u, x in space.row.items()}
        if work.reversed_by(row).is_empty():
            return BandRow(row, f"{space.axis}_back", "", space.extent, bounds_only=True)
    return None


def _wavefront(work: Subnest, dimensions: list[BandRow], has_wavefront: bool) -> Sharing:
    moving = [dimension for dimension in dimensions if dimension.extent >= 2 * work.threads][:2]
    sized = {
        d: replace(d, size=d.size or min(_LONGEST_TILE, max(2, -(-d.extent // (2 * TURNS * work.threads)))))
        for d in moving
    }
    cut = [sized.get(dimension, dimension) for dimension in dimensions]
    if len(moving) < 2 or _cycles(work, cut) < MIN_PARALLEL_CYCLES / 4:
        return dimensions, {}, ""
    a, b = sized.values()
    if not has_wavefront and (mirrored := _mirrored(work, a, b)) is not None:
        # Diamonds: every tile of the first front starts at once, where parallelograms start one after the other.
        side = max(a.trips * _speed(work, a, b), 2 * b.trips)
        mirrored, b = replace(mirrored, size=side), replace(b, size=side)
        cut = [replace(a, size=None) if x is a else b if x.row is b.row else x for x in cut]
        front = f"front = {mirrored.tile_name} + {b.tile_name}"
        return [*cut, mirrored], {front: wavefront_row(mirrored.tiles, b.tiles), b.tile_name: b.tiles}, b.tile_name
    return (
        cut,
        {f"front = {a.tile_name} + {b.tile_name}": wavefront_row(a.tiles, b.tiles), a.tile_name: a.tiles},
        a.tile_name,
    )
