"""Bands that isl does not find by itself, which are made from the loops as they were written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.choose.polyhedral.inner_loop import WAVE
from tilewright.choose.polyhedral.sharing import TURNS
from tilewright.choose.polyhedral.tile_sizes import Caches, even, register_tile
from tilewright.choose.polyhedral.tiling import BandRow, rows_of
from tilewright.core.affine import Affine, var
from tilewright.hardware.target import Target
from tilewright.steps.polyhedral.contraction import find_contraction
from tilewright.steps.polyhedral.subnest import Subnest, slope
from tilewright.steps.polyhedral.units import Band, Row, Unit, original_order

_BLOCK_ROWS = 8 * WAVE
"""The rows that a thread streams between two waits for its neighbour."""
_BLOCK_COLUMNS = 128
"""A block's width is a multiple of this, and so of any register tile's."""
_TABLE_TILES = 4
"""The register tiles side by side in a square of a table, below which the start of each row shows."""


def arrays_of(units: Sequence[Unit]) -> set[str]:
    return {access.element.buffer for unit in units for access in unit.accesses}


def outer_row(work: Subnest) -> Row | None:
    """The outermost loop as it was written, if all the units share it."""
    first, *others = original_order(work.units)
    return first.rows[0] if first.rows and not others else None


def undecided(work: Subnest, bands: Sequence[Band]) -> Iterator[Band]:
    """The bands without the rows that the loops outside have already decided."""
    for band in bands:
        rows = (row for row in band.rows if any(slope(row[u], move) for u in band.units for move in work.moves(u)))
        kept, inner = tuple(rows), tuple(undecided(work, band.inner))
        yield from inner if band.rows and not kept else [replace(band, rows=kept, inner=inner)]


def _cuts(work: Subnest, rows: Sequence[Row], sizes: Sequence[int]) -> list[BandRow]:
    named = zip(rows_of(work, rows), sizes, strict=True)
    return [replace(x, axis=f"{x.axis}_outer", size=size, multiple=min(size, _BLOCK_COLUMNS)) for x, size in named]


def table_blocks(work: Subnest, target: Target) -> list[BandRow]:
    """Squares of a table in which each element is reduced from others, as in a dynamic program over intervals.

    Threads share the squares on a diagonal, which do not depend on each other.
    """
    outer, *others = original_order(work.units)
    if work.threads == 1 or others or len(outer.inner) != 1 or not outer.inner[0].rows:
        return []
    rows, contraction = [outer.rows[0], outer.inner[0].rows[0]], find_contraction(work.inside(outer.rows[0]), work.main)
    if not contraction or not contraction.columns or any(map(work.is_parallel, rows)):
        return []
    tile = register_tile(contraction, target)
    tiles = work.main.extent(contraction.columns) // (tile.vectors * tile.lanes * TURNS * work.threads)
    side = tile.vectors * tile.lanes * min(max(tiles, 1), _TABLE_TILES)
    return _cuts(work, rows, [max(2, side)] * 2) if work.reversed_by(rows[1]).is_empty() else []


def streamed_matrix(pair: Sequence[Unit], caches: Caches) -> tuple[Row, Row] | None:
    """For each unit, the row and the column of a large matrix that both go through once, as they sum along it."""
    if all(len(x.element.indices) > 1 for unit in pair for x in unit.accesses if x.is_write):
        return None
    for array in sorted(arrays_of(pair[:1]) & arrays_of(pair[1:])):
        rows, columns = {}, {}
        for unit in pair:
            element, *others = {access.element for access in unit.accesses if access.element.buffer == array}
            names = [index.variable or "" if isinstance(index, Affine) else "" for index in element.indices]
            if not others and len(names) == 2 and sorted(names) == sorted(unit.space.variables):
                row_bytes = unit.extent(names[1]) * element.dtype.size
                if 2 * WAVE * row_bytes < caches.far < unit.extent(names[0]) * row_bytes // 2:
                    rows[unit], columns[unit] = map(var, names)
        if len(rows) == len(pair):
            return rows, columns
    return None


def stream_blocks(work: Subnest, rows: Row, columns: Row) -> list[BandRow]:
    """A part of each row for each thread. Where sums run along the rows, a thread follows its neighbour by a block."""
    extent = work.main.extent(columns[work.main].variable or "")
    width = even(extent, -(-extent // work.threads), _BLOCK_COLUMNS)
    if work.threads == 1 or not width or not work.reversed_by(columns).is_empty():
        return []
    return _cuts(work, [rows, columns], [_BLOCK_ROWS, width])
