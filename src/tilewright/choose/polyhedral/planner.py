"""Turns isl's bands into the lines of `reschedule`: tiles, threads, register tiles and the order within a tile.

Within a tile the data is in cache, so statements are given loops of their own wherever the dependences allow, and each
gets the innermost loop that is cheapest for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.choose.polyhedral.inner_loop import WAVE, Estimator, has_conditions
from tilewright.choose.polyhedral.pivots import around_pivot
from tilewright.choose.polyhedral.sharing import is_worth_sharing, share
from tilewright.choose.polyhedral.tile_sizes import register_tile
from tilewright.choose.polyhedral.tiling import (
    BandRow,
    around_inner_bands,
    choose_tiling,
    lag_for,
    ordered,
    rows_of,
    wavefront_pays,
    wavefront_row,
)
from tilewright.core.affine import Symbol, var
from tilewright.kernel.directive import Directive
from tilewright.steps.affine_loops import Loops, Transform
from tilewright.steps.ordering import TileLoops
from tilewright.steps.polyhedral.contraction import find_contraction, find_product
from tilewright.steps.polyhedral.peeling import has_vector_form
from tilewright.steps.polyhedral.subnest import Subnest, slope
from tilewright.steps.polyhedral.units import Band, Row, Unit

Lines = list[Directive]


def loops_of(work: Subnest, loops: str = "") -> Loops:
    return Loops(loops, ", ".join(unit.label for unit in work.units))


def around(line: Loops, body: Sequence[Directive]) -> Loops:
    """The line with its body, written as briefly as can be."""
    if all(isinstance(x, Loops) and x == Loops(of=x.of) for x in body):
        return line
    match body:
        case [Loops(when="") as only] if not line.fronts and not (line.threads and only.threads):
            loops = ", ".join(filter(None, (line.loops, only.loops)))
            return replace(only, loops=loops, of=line.of, when=line.when, threads=line.threads or only.threads)
    own = (replace(x, of="") if isinstance(x, Loops | Transform) and x.of == line.of else x for x in body)
    return replace(line, body=tuple(own))


def joined(lines: Lines) -> Lines:
    """Neighbouring lines that only run statements as they were written become one."""
    kept: Lines = []
    for line in lines:
        if kept and all(isinstance(x, Loops) and x == Loops(of=x.of) and x.of for x in (kept[-1], line)):
            line = Loops(of=", ".join(x.of for x in (kept.pop(), line) if isinstance(x, Loops)))
        kept.append(line)
    return kept


class Planner:
    """Plans one group of units, and keeps what it predicts for each.

    With `sinks`, a loop that carries no dependence is moved inside the deeper bands, to be their vector loop.
    """

    def __init__(self, estimator: Estimator, sinks: bool) -> None:
        self.estimator = estimator
        self.sinks = sinks
        self.compute: dict[Unit, float] = {}
        """The cycles of an iteration."""
        self.streamed: dict[Unit, float] = {}
        """The bytes that an iteration brings into the cache, before tiling."""
        self.traffic: dict[Unit, float] = {}
        self.threaded: set[Unit] = set()

    def bands(self, work: Subnest, bands: Sequence[Band]) -> Lines:
        parts = ((work.only(unit for unit in work.units if unit in band.units), band) for band in bands)
        return joined([line for part, band in parts if part.domains for line in self._band(part, band)])

    def blocks(self, work: Subnest, cuts: Sequence[BandRow], bands: Sequence[Band]) -> Lines:
        """Plans the bands within each of the blocks that the tiles of `cuts` make."""
        rows, loops, shared = share(work, list(cuts), True) if work.threads > 1 else (list(cuts), {}, "")
        loops |= {x.tile_name: x.tiles for x in rows}
        work, lines = defined(self._sharing(work) if shared else work, rows)
        body = self.bands(work.inside(*loops.values()), bands)
        return [*lines, around(replace(loops_of(work, ", ".join(loops)), threads=shared), body)]

    def _sharing(self, work: Subnest) -> Subnest:
        """The work of one thread."""
        self.threaded |= set(work.units)
        return replace(work, threads=1)

    def _band(self, work: Subnest, band: Band) -> Lines:
        if not band.rows:
            return [loops_of(part) for part in work.components()]
        if band.goes_deeper(work.main):
            tiling, band = around_inner_bands(work, band, self.estimator, self.sinks)
        else:
            tiling = choose_tiling(work, band.rows, self.estimator)
        self.traffic |= {unit: min(tiling.traffic, self.traffic.get(unit, 1)) for unit in work.units}
        rows, loops, shared = list(tiling.rows), dict[str, Row](), ""
        if work.threads > 1 and is_worth_sharing(work):
            may_pivot = len(work.units) == 1 and len(rows) > 1 and not work.is_parallel(rows[0].row)
            if may_pivot and (parts := around_pivot(work, rows[0].row)):
                return [around(replace(loops_of(x), when=when), self._band(x, band)) for when, x in parts.items()]
            rows, loops, shared = share(work, rows, tiling.has_wavefront)
        work = self._sharing(work) if shared else work
        loops |= {x.tile_name: x.tiles for x in rows if x.size and not x.is_cut}
        work, lines = defined(work, rows)
        points = [x for x in rows if x.size != 1 and not x.bounds_only]
        work = replace(work, sizes={**work.sizes, **{x.axis: x.size for x in rows if x.bounds_only and x.size}})
        body = self._tiles(work.inside(*loops.values()), points, band)
        return (
            [*lines, around(replace(loops_of(work, ", ".join(loops)), threads=shared), body)] if loops else lines + body
        )

    def _tiles(self, work: Subnest, rows: Sequence[BandRow], band: Band) -> Lines:
        if self.sinks and not rows:
            return self.bands(work, band.inner)
        return [line for part in work.components() for line in self._tile(part, rows, band)]

    def _tile(self, work: Subnest, rows: Sequence[BandRow], band: Band) -> Lines:
        """One cycle of dependences within a tile: its products, and ordinary loops for the rest."""
        for unit in (unit for unit in work.units if rows and not band.goes_deeper(unit)):
            if (contraction := find_contraction(work, unit)) and (product := find_product(contraction, work)):
                line, vector = register_tile(contraction, self.estimator.target), self.estimator.target.vector
                self.compute[unit] = (1 if contraction.is_matrix else 2) / line.lanes / vector.multiply_adds
                self.streamed[unit] = unit.accesses[0].element.dtype.size
                return [replace(line, body=tuple(self._tiles(work.without({unit: product.iterations}), rows, band)))]
        return self._cycle(work, rows, band)

    def _loop(self, line: Loops, inside: Subnest, rows: Sequence[BandRow], band: Band) -> Lines:
        parts = [inside] if self.sinks and not rows else inside.components()
        return [around(line, [x for part in parts for x in self._cycle(part, rows, band)])]

    def _cycle(self, work: Subnest, rows: Sequence[BandRow], band: Band) -> Lines:
        main = work.main
        if len(work.units) == 1:
            rows = [x for x in rows if any(slope(x.row[main], move) != 0 for move in work.moves(main))]
        if not rows:
            return self.bands(work, band.inner)
        if not any(map(band.goes_deeper, work.units)):
            if len(rows) == 1:
                return self._innermost(work, rows[0], band)
            renamed = zip(rows, rows_of(work, [x.row for x in rows]), strict=True)
            rows = ordered(work, [replace(x, name=new.name, extent=new.extent) for x, new in renamed], self.estimator)
            if len(rows) == 2 and wavefront_pays(work, rows, self.estimator):
                outer, inner = rows
                fronts = len(work.units) == 1 and self.estimator.has_vector_fronts(main)
                lag = 1 if fronts else lag_for(work, outer.row, inner.row, self.estimator)
                inside = work.inside(wavefront_row(outer.row, inner.row, lag))
                line = loops_of(work, f"wave = {var(outer.axis) * lag + var(inner.axis)}")
                line = replace(line, fronts=fronts and inside.dependences.is_empty())
                return self._loop(line, inside, [outer], band)
        first, *rest = rows
        return self._loop(loops_of(work, first.axis), work.inside(first.row), rest, band)

    def _innermost(self, work: Subnest, last: BandRow, band: Band) -> Lines:
        row, unit, line = last.row, work.main, loops_of(work, last.axis)
        parts = {} if len(work.units) > 1 else {"": work} if work.is_parallel(row) else around_pivot(work, row)
        for member in work.units:
            move = work.direction(member, row)
            self.compute.setdefault(member, self.estimator.cycles(member, move, not parts, last.trips))
            self.streamed.setdefault(member, self.estimator.streamed(member, move, last.size is not None))
        if not parts or (move := work.direction(unit, row)) is None:
            return [around(line, self.bands(work.inside(row), band.inner))]
        peel = has_conditions(unit, move)
        lanes = self.estimator.own_lanes(unit.node, move, last.trips) if peel or has_vector_form(unit.node) else 1
        return [replace(line, when=when, lanes=lanes, unroll=last.size == WAVE, peel=peel) for when in parts]


def defined(work: Subnest, rows: Sequence[BandRow]) -> tuple[Subnest, Lines]:
    """The lines that give a band's rows their names and their tiles, and the subnest below those lines."""
    owners: dict[str, list[str]] = {}
    for unit in work.units:
        known = work.names(unit)
        if text := ", ".join(
            f"{x.axis} = {x.row[unit]}".replace(Symbol.MARK, "") for x in rows if known.get(x.axis) != x.row[unit]
        ):
            owners.setdefault(text, []).append(unit.label)
    lines: Lines = [Transform(text, ", ".join(labels)) for text, labels in owners.items()]
    if sizes := {x.axis: x.size for x in rows if x.size and x.size > 1 and not x.is_cut}:
        lines.append(TileLoops(tuple(sizes), tuple(sizes.values())))
    return replace(work, axes={**work.axes, **{(u, x.axis): x.row[u] for x in rows for u in work.units}}), lines
