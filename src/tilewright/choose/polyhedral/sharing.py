"""Which loops of a band threads share: one that carries no dependence, or else the tiles on each wavefront."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.choose.polyhedral.tile_sizes import even
from tilewright.choose.polyhedral.tiling import BandRow, wavefront_row
from tilewright.core.affine import var
from tilewright.kernel.directive import MAX_SIZE
from tilewright.steps.polyhedral.subnest import Subnest
from tilewright.steps.polyhedral.units import Row
from tilewright.tree.blocks import has_blocks

MIN_PARALLEL_CYCLES = 20_000
"""Less work than this does not pay for waking threads."""
TURNS = 4
"""Where the work is uneven, each thread takes at least this many tiles."""
_PLAIN_TURNS = 32
"""The same for a loop whose tiles serve only to share it."""
_LONGEST_TILE = MAX_SIZE // 2
"""Even once it is rounded up, a schedule can then hold the size."""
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
    free = (x for x in dimensions if x.extent >= work.threads * x.multiple and work.is_parallel(x.row))
    if (chosen := next(free, None)) is None:
        return _wavefront(work, dimensions, has_wavefront)
    cut = _parallel(work, chosen, chosen is dimensions[-1])
    if chosen.multiple > 1 and not _is_even(work, chosen) and cut.trips * 2 <= chosen.trips:
        # Each tile of a product's rows packs the columns anew, so its columns are shared if their tiles are enough.
        for other in (x for x in free if x.multiple > 1 and x.extent >= TURNS * work.threads * x.trips):
            chosen = cut = other
    rows = [cut if x is chosen else x for x in dimensions]
    if _is_even(work, chosen):
        return rows, {cut.tile_name: cut.tiles}, cut.tile_name
    # A tile always goes to the same thread, and so stays in one core's cache, however the loop's bounds move.
    turns, turn, count = cut.tiles, cut.tile_name, work.threads
    if count == 2 and cut.extent > (TURNS - 1) * count * cut.trips:
        # The order 0, 1, 1, 0 evens out work that grows along the loop. For more threads it would take a sum of
        # quotients, on which isl can spend minutes.
        turns, turn = {unit: (tile + 1) // 2 for unit, tile in turns.items()}, f"({turn} + 1) // 2"
    threads = {unit: value % count for unit, value in turns.items()}
    return rows, {f"thread = {turn} % {count}": threads, cut.tile_name: cut.tiles}, "thread"


def _is_even(work: Subnest, dimension: BandRow) -> bool:
    """Whether all the iterations of the row hold the same work."""
    main = work.main
    is_slanted = dimension.row[main].variables & main.slanted
    return not is_slanted and not has_blocks(main.node) and work.domains[main].is_equal(main.domain)


def _parallel(work: Subnest, dimension: BandRow, is_last: bool) -> BandRow:
    """The row with a tile for each thread or turn.

    A row that is moved inside other loops keeps its long tiles if they are dealt out in turn: a processor reads ahead
    past the end of a short one, into lines that another thread is writing.
    """
    threads, is_even = work.threads, _is_even(work, dimension)
    is_plain = dimension.size is None and dimension.multiple == 1 and not is_last
    if dimension.size == 1 or (is_even and is_plain):
        return replace(dimension, size=1)
    if dimension.bounds_only and dimension.size and not is_even:
        return dimension
    # A register tile of columns is far narrower than the part of a row that a thread should stream.
    longest = min(dimension.extent if is_last and dimension.multiple > 1 else dimension.trips, _LONGEST_TILE)
    turns = 1 if is_even else _PLAIN_TURNS if is_plain else TURNS
    count = threads * max(turns, -(-dimension.extent // (longest * threads)))
    line = _LINE_ELEMENTS if is_last and dimension.extent >= _LINE_ELEMENTS * count else 1
    multiple = max(line, dimension.multiple)
    return replace(dimension, size=even(dimension.extent, -(-dimension.extent // count), multiple) or 1)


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
