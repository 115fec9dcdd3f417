"""From isl's bands to a plan that pays: tiles, threads, register tiles and the order of the loops within a tile.

Within a tile the data is in cache, so statements are given loops of their own wherever the dependences allow, and each
gets the innermost loop that is cheapest for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.choose.polyhedral.contraction import find_contraction, find_product
from tilewright.choose.polyhedral.generate import Block, Leaf, Level, Plan
from tilewright.choose.polyhedral.inner_loop import WAVE, Estimator, null_space, slope
from tilewright.choose.polyhedral.matrix_product import matrix_product
from tilewright.choose.polyhedral.register_tile import register_tile
from tilewright.choose.polyhedral.running_sums import column_sums, row_sums
from tilewright.choose.polyhedral.sharing import is_worth_sharing, share, tile_level
from tilewright.choose.polyhedral.solver import Band
from tilewright.choose.polyhedral.splitting import around_pivot, without_conditions
from tilewright.choose.polyhedral.tiling import (
    Dimension,
    Tiling,
    choose_tiling,
    dimensions_of,
    lag_for,
    ordered,
    sinkable,
    wavefront_pays,
    wavefront_row,
)
from tilewright.choose.polyhedral.units import Unit
from tilewright.choose.polyhedral.work import Work
from tilewright.core.names import Namer


class Planner:
    """Plans one group of units, and keeps what it predicts for each.

    With `sinks`, a loop that carries no dependence is moved inside the deeper bands, to be their vector loop.
    """

    def __init__(self, estimator: Estimator, reserved: Sequence[str], sinks: bool) -> None:
        self.estimator = estimator
        self.reserved = reserved
        self.sinks = sinks
        self.compute: dict[Unit, float] = {}
        """Cycles an iteration."""
        self.streamed: dict[Unit, float] = {}
        """Bytes an iteration, before tiling."""
        self.traffic: dict[Unit, float] = {}
        self.threaded: set[Unit] = set()
        self.notes: list[str] = []

    def bands(self, work: Work, bands: Sequence[Band]) -> Plan:
        parts = [(work.only({u: x for u, x in work.domains.items() if u in band.units}), band) for band in bands]
        return tuple(self._band(part, band) for part, band in parts if part.domains)

    def _band(self, work: Work, band: Band) -> Plan:
        if not band.rows:
            return tuple(self._leaf(part) for part in work.components())
        sunk = None
        if band.goes_deeper(work.main):
            outer = [replace(dimension, size=1) for dimension in dimensions_of(work, band.rows)]
            sunk = sinkable(work, outer, self.estimator) if self.sinks else None
            tiling = Tiling((*(d for d in outer if d.row is not sunk.row), sunk) if sunk else tuple(outer))
        else:
            tiling = choose_tiling(work, band.rows, self.estimator)
        self.traffic |= dict.fromkeys(work.units, tiling.traffic)
        dimensions, levels = list(tiling.dimensions), list[Level]()
        if work.threads > 1 and is_worth_sharing(work):
            main, first = work.main, dimensions[0].row
            may_pivot = len(work.units) == 1 and len(dimensions) > 1 and not work.is_parallel(first)
            if may_pivot and (parts := around_pivot(main, work.domains[main], first, work.dependences)):
                before, pivot, after = (work.only({main: part}) for part in parts)
                return tuple(self._band(x, band) for x in (before, replace(pivot, threads=1), after) if x.domains)
            dimensions, levels, note = share(work, dimensions)
            self.notes += [note] * bool(note)
        if levels:
            self.threaded |= set(work.units)
            work = replace(work, threads=1)
        placed = [level.row for level in levels]
        levels += [tile_level(d) for d in dimensions if d.size and d.tiles not in placed]
        self._describe(work, dimensions, band)
        inside = work.inside(*(level.row for level in levels))
        points = [dimension for dimension in dimensions if dimension.size != 1]
        if sunk:
            points = [dimension for dimension in points if dimension.row is not sunk.row]
            band = band.with_innermost(sunk.row)
        plan: Plan = tuple(self._tile(part, points, band) for part in inside.components())
        for level in reversed(levels):
            plan = replace(level, inner=plan)
        return plan

    def _describe(self, work: Work, dimensions: Sequence[Dimension], band: Band) -> None:
        """The units whose innermost band this is, with the loops outside it."""
        labels: dict[str, list[str]] = {}
        for unit in (unit for unit in work.units if not band.goes_deeper(unit)):
            outer = [
                row[unit]
                for row in work.outer
                if row[unit].terms and all(isinstance(x, str) for x, _ in row[unit].terms)
            ]
            labels.setdefault(", ".join(map(str, (*outer, *(d.row[unit] for d in dimensions)))), []).append(unit.label)
        lines = [f"{', '.join(names)} in the order ({order})" for order, names in labels.items()]
        if lines and any((dimension.size or 1) > 1 for dimension in dimensions):
            lines[-1] += f", in tiles of {' x '.join(str(dimension.size or 'all') for dimension in dimensions)}"
        self.notes += lines

    def _tile(self, work: Work, dimensions: Sequence[Dimension], band: Band) -> Plan:
        """One cycle of dependences within a tile: its products, and ordinary loops for the rest."""
        before: list[Plan] = []
        after: list[Plan] = []
        for unit in work.units:
            contraction = find_contraction(unit, work.outer) if dimensions and not band.goes_deeper(unit) else None
            if contraction is None or not work.domains[unit].is_equal(unit.domain):
                continue
            if (product := find_product(contraction, work.outer, work.dependences)) is None:
                continue
            shape, namer = register_tile(contraction, self.estimator.target), Namer(self.reserved)
            loops = matrix_product if contraction.is_matrix else row_sums if contraction.rows else column_sums
            block = Block(unit, product.space, product.tiles, loops(product, shape, namer))
            before, after = ([*before, block], after) if product.is_first else (before, [block, *after])
            self.compute[unit] = (
                (1 if contraction.is_matrix else 2) / shape.lanes / self.estimator.target.vector.multiply_adds
            )
            self.streamed[unit] = unit.accesses[0].element.dtype.size
            work = work.only({**work.domains, unit: (unit.domain - product.iterations).coalesce()})
        return (*before, self._loops(work, dimensions, band), *after)

    def _loops(self, work: Work, dimensions: Sequence[Dimension], band: Band) -> Plan:
        return tuple(self._cycle(part, dimensions, band) for part in work.components())

    def _cycle(self, work: Work, dimensions: Sequence[Dimension], band: Band) -> Plan:
        main = work.main
        if len(work.units) == 1:
            moves = null_space([row[main] for row in work.outer], main.space.variables)
            dimensions = [d for d in dimensions if any(slope(d.row[main], move) != 0 for move in moves)]
        if not dimensions:
            return self.bands(work, band.inner)
        if not any(map(band.goes_deeper, work.units)):
            if len(dimensions) == 1:
                return self._innermost(work, dimensions[0], band)
            renamed = dimensions_of(work, [dimension.row for dimension in dimensions])
            dimensions = [replace(new, size=old.size) for new, old in zip(renamed, dimensions, strict=True)]
            dimensions = ordered(work, dimensions, self.estimator)
            if len(dimensions) == 2 and wavefront_pays(work, dimensions, self.estimator):
                outer, inner = dimensions
                self.notes.append(f"innermost, a wavefront over {outer.name} and {inner.name}")
                fronts = len(work.units) == 1 and self.estimator.has_vector_fronts(main)
                lag = 1 if fronts else lag_for(work, outer.row, inner.row, self.estimator)
                wave = wavefront_row(outer.row, inner.row, lag)
                return Level(wave, self._loops(work.inside(wave), [outer], band), "wave", fronts=fronts)
        first, *rest = dimensions
        return Level(first.row, self._loops(work.inside(first.row), rest, band))

    def _innermost(self, work: Work, dimension: Dimension, band: Band) -> Plan:
        row, unit = dimension.row, work.main
        is_alone, is_parallel = len(work.units) == 1, work.is_parallel(row)
        domains = [work.domains[unit]] if is_alone and is_parallel else None
        if is_alone and not is_parallel:
            domains = around_pivot(unit, work.domains[unit], row, work.dependences)
        for member in work.units:
            move = work.direction(member, row)
            self.compute.setdefault(member, self.estimator.cycles(member, move, domains is None, dimension.trips))
            self.streamed.setdefault(member, self.estimator.streamed(member, move, dimension.size is not None))
        if domains is None or (move := work.direction(unit, row)) is None:
            return Level(row, self.bands(work.inside(row), band.inner))
        leaves = [leaf for domain in domains for leaf in without_conditions(unit, domain, move)]
        unroll = WAVE if dimension.size == WAVE else 0
        widths = (self.estimator.own_lanes(leaf.node, move, dimension.trips) for leaf in leaves)
        return tuple(Level(row, leaf, lanes=lanes, unroll=unroll) for leaf, lanes in zip(leaves, widths, strict=True))

    def _leaf(self, work: Work) -> Plan:
        assert work.dependences.is_empty(), "the plan leaves a dependence to no loop"
        return Leaf(work.main, work.domains[work.main], work.main.node)
