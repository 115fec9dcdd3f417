"""Which loops of a band threads share: one that carries no dependence, or else the tiles on each wavefront."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.choose.polyhedral.generate import Level
from tilewright.choose.polyhedral.tile_sizes import even
from tilewright.choose.polyhedral.tiling import Dimension, wavefront_row
from tilewright.choose.polyhedral.work import Work
from tilewright.tree.nodes import CORES

MIN_PARALLEL_CYCLES = 20_000
"""Less work than this does not pay for waking threads."""
TURNS = 4
"""Where the work is uneven, each thread takes at least this many tiles."""
_LINE_ELEMENTS = 16
"""Threads that share an innermost loop get multiples of this, so that they seldom write the same cache line."""

Sharing = tuple[list[Dimension], list[Level], str]
"""The dimensions with the tile sizes that sharing needs, the outermost loops, and what to say of them."""


def tile_level(dimension: Dimension) -> Level:
    return Level(dimension.tiles, (), f"{dimension.name or 'step'}_tile" if dimension.size != 1 else "")


def is_worth_sharing(work: Work) -> bool:
    return _cycles(work) >= MIN_PARALLEL_CYCLES


def _cycles(work: Work, tile: Sequence[Dimension] = ()) -> float:
    """Roughly, and if it is all vector code."""
    main = work.main
    fixed = {name for row in work.outer for name in row[main].variables}
    count = math.prod(main.extent(name) for name in main.space.variables if name not in fixed)
    return count * math.prod(d.trips / d.extent for d in tile) * len(work.units) / 4


def share(work: Work, dimensions: list[Dimension]) -> Sharing:
    for position, dimension in enumerate(dimensions):
        if dimension.extent >= work.threads * dimension.multiple and work.is_parallel(dimension.row):
            cut, levels = _parallel(work, dimension, position == len(dimensions) - 1)
            return [*dimensions[:position], cut, *dimensions[position + 1 :]], levels, ""
    return _wavefront(work, dimensions)


def _parallel(work: Work, dimension: Dimension, is_last: bool) -> tuple[Dimension, list[Level]]:
    main, threads = work.main, work.threads
    is_box = main.count * 1.5 > math.prod(map(main.extent, main.space.variables))
    is_even = is_box and work.domains[main].is_equal(main.domain)
    if dimension.size == 1 or (is_even and dimension.size is None and dimension.multiple == 1 and not is_last):
        dimension = replace(dimension, size=1)
    else:
        count = threads * max(1 if is_even else TURNS, -(-dimension.extent // (dimension.trips * threads)))
        multiple = _LINE_ELEMENTS if is_last and dimension.extent >= _LINE_ELEMENTS * count else dimension.multiple
        dimension = replace(dimension, size=even(dimension.extent, -(-dimension.extent // count), multiple) or 1)
    return dimension, [replace(tile_level(dimension), binding=CORES)] if is_even else _in_turn(dimension, threads)


def _in_turn(dimension: Dimension, threads: int) -> list[Level]:
    """A tile always goes to the same thread, and so stays in one core's cache, however the loop's bounds move."""
    turns = {unit: value % threads for unit, value in dimension.tiles.items()}
    return [Level(turns, (), "thread", CORES), tile_level(dimension)]


def _wavefront(work: Work, dimensions: list[Dimension]) -> Sharing:
    moving = [dimension for dimension in dimensions if dimension.extent >= 2 * work.threads][:2]
    sized = {d: replace(d, size=d.size or max(2, -(-d.extent // (2 * TURNS * work.threads)))) for d in moving}
    cut = [sized.get(dimension, dimension) for dimension in dimensions]
    if len(moving) < 2 or _cycles(work, cut) < MIN_PARALLEL_CYCLES / 4:
        return dimensions, [], ""
    a, b = sized.values()
    levels = [Level(wavefront_row(a.tiles, b.tiles), (), "front"), replace(tile_level(a), binding=CORES)]
    return cut, levels, f"threads share each wavefront of {a.name} and {b.name} tiles"
