"""Which loops of a band threads share: one that carries no dependence, or else the tiles on each wavefront."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.choose.polyhedral.tile_sizes import even
from tilewright.choose.polyhedral.tiling import BandRow, wavefront_row
from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.kernel.directive import MAX_SIZE
from tilewright.steps.polyhedral.rebuild import meeting
from tilewright.steps.polyhedral.subnest import Subnest
from tilewright.steps.polyhedral.units import Row
from tilewright.tree.nodes import Assign

MIN_PARALLEL_CYCLES = 20_000
"""Less work than this does not pay for waking threads."""
TURNS = 4
"""Where the work is uneven, each thread takes at least this many tiles."""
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


def share(work: Subnest, dimensions: list[BandRow]) -> Sharing:
    for position, dimension in enumerate(dimensions):
        if dimension.extent >= work.threads * dimension.multiple and work.is_parallel(dimension.row):
            cut, is_even = _parallel(work, dimension, position == len(dimensions) - 1)
            rows = [*dimensions[:position], cut, *dimensions[position + 1 :]]
            if is_even:
                return rows, {cut.tile_name: cut.tiles}, cut.tile_name
            # A tile always goes to the same thread, and so stays in one core's cache, however the loop's bounds move.
            turns = {unit: value % work.threads for unit, value in cut.tiles.items()}
            return rows, {f"thread = {cut.tile_name} % {work.threads}": turns, cut.tile_name: cut.tiles}, "thread"
    return _wavefront(work, dimensions)


def _parallel(work: Subnest, dimension: BandRow, is_last: bool) -> tuple[BandRow, bool]:
    """The row with a tile for each thread or turn, and whether all its tiles hold the same work."""
    main, threads = work.main, work.threads
    is_box = main.count * 1.5 > math.prod(map(main.extent, main.space.variables))
    is_even = is_box and work.domains[main].is_equal(main.domain)
    if dimension.size == 1 or (is_even and dimension.size is None and dimension.multiple == 1 and not is_last):
        dimension = replace(dimension, size=1)
    else:
        count = threads * max(
            1 if is_even else TURNS, -(-dimension.extent // (min(dimension.trips, _LONGEST_TILE) * threads))
        )
        multiple = _LINE_ELEMENTS if is_last and dimension.extent >= _LINE_ELEMENTS * count else dimension.multiple
        dimension = replace(dimension, size=even(dimension.extent, -(-dimension.extent // count), multiple) or 1)
    return dimension, is_even


def _wavefront(work: Subnest, dimensions: list[BandRow]) -> Sharing:
    moving = [dimension for dimension in dimensions if dimension.extent >= 2 * work.threads][:2]
    sized = {
        d: replace(d, size=d.size or min(_LONGEST_TILE, max(2, -(-d.extent // (2 * TURNS * work.threads)))))
        for d in moving
    }
    cut = [sized.get(dimension, dimension) for dimension in dimensions]
    if len(moving) < 2 or _cycles(work, cut) < MIN_PARALLEL_CYCLES / 4:
        return dimensions, {}, ""
    a, b = sized.values()
    return (
        cut,
        {f"front = {a.tile_name} + {b.tile_name}": wavefront_row(a.tiles, b.tiles), a.tile_name: a.tiles},
        a.tile_name,
    )


def around_pivot(work: Subnest, row: Row) -> dict[str, Subnest]:
    """If one iteration of `row` writes what all the others read: those before it, that one, and those after it.

    In `d[i, j] = min(d[i, j], d[i, k] + d[k, j])` the loop over `j` carries dependences only to and from `j == k`.
    Each part is given by its condition.
    """
    if not isinstance(statement := work.main.node, Assign):
        return {}
    loads = (load for load in scalar.loads(statement.value) if load.buffer == statement.target.buffer)
    for written, read in (pair for load in loads for pair in zip(statement.target.indices, load.indices, strict=True)):
        if not isinstance(written, Affine) or not isinstance(read, Affine) or not (written - read).terms:
            continue
        for signs in (("<", "==", ">"), (">", "==", "<")):
            conditions = [f"{written} {sign} {read}" for sign in signs]
            before, pivot, after = parts = [meeting(work, condition) for condition in conditions]
            backwards = (
                work.dependences.intersect_domain(late.points).intersect_range(early.points)
                for early, late in itertools.combinations(parts, 2)
            )
            if all(pairs.is_empty() for pairs in backwards) and all(part.is_parallel(row) for part in parts):
                found = zip(conditions, (before, replace(pivot, threads=1), after), strict=True)
                return {condition: part for condition, part in found if part.domains}
    return {}
