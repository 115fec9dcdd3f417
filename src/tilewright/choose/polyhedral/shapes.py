"""Bands that isl does not find by itself, which are made from the loops as they were written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.choose.polyhedral.inner_loop import WAVE
from tilewright.choose.polyhedral.tile_sizes import Caches
from tilewright.core.affine import Affine, var
from tilewright.steps.polyhedral.subnest import Subnest, slope
from tilewright.steps.polyhedral.units import Band, Row, Unit, original_order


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


def streamed_rows(pair: Sequence[Unit], caches: Caches) -> Row | None:
    """For each unit, the strip of rows of a large matrix that both go through once, as they sum along it."""
    if all(len(x.element.indices) > 1 for unit in pair for x in unit.accesses if x.is_write):
        return None
    for array in sorted(arrays_of(pair[:1]) & arrays_of(pair[1:])):
        rows = {}
        for unit in pair:
            element, *others = {access.element for access in unit.accesses if access.element.buffer == array}
            names = [index.variable or "" if isinstance(index, Affine) else "" for index in element.indices]
            if not others and len(names) == 2 and sorted(names) == sorted(unit.space.variables):
                row_bytes = unit.extent(names[1]) * element.dtype.size
                if 2 * WAVE * row_bytes < caches.far < unit.extent(names[0]) * row_bytes // 2:
                    rows[unit] = var(names[0]) // WAVE
        if len(rows) == len(pair):
            return rows
    return None
