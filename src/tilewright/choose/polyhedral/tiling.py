"""Decides how a band is tiled, and the order of its loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.choose.polyhedral.inner_loop import WAVE, Estimator, stride
from tilewright.choose.polyhedral.pivots import around_pivot
from tilewright.choose.polyhedral.tile_sizes import TIME_STEPS, Caches, even, for_product, register_tile, tile_bytes
from tilewright.core.names import Namer
from tilewright.steps.polyhedral.contraction import Contraction, find_contraction
from tilewright.steps.polyhedral.products import CACHE_LINE
from tilewright.steps.polyhedral.subnest import Subnest
from tilewright.steps.polyhedral.units import Band, Row, Unit

_TILE_ROWS = 16
"""The rows in a tile of a stencil, below which its edges show."""
_FEWEST_ROWS = 4
_LONG_ROW = 512
"""Iterations of an inner loop, above which its start and its scalar remainder no longer show."""


@dataclass(frozen=True, slots=True, eq=False)
class BandRow:
    """A row of a band."""

    row: Row
    axis: str
    """Its name in the schedule."""
    name: str
    """The main unit's loop that it stands for. It is empty if there is none."""
    extent: int
    size: int | None = None
    """The length of a tile. 1 leaves the loop outside the tiles, and None leaves it whole."""
    multiple: int = 1
    bounds_only: bool = False
    """Whether it only shapes the tiles, so that the band has no loop over it inside them."""
    is_cut: bool = False
    """Whether a band further out has already made its tiles."""

    @property
    def trips(self) -> int:
        return min(self.size or self.extent, self.extent)

    @property
    def tile_name(self) -> str:
        return self.axis if self.size == 1 else f"{self.axis}_tile"

    @property
    def tiles(self) -> Row:
        return {unit: value // (self.size or 1) for unit, value in self.row.items()}


@dataclass(frozen=True, slots=True)
class BandTiling:
    rows: tuple[BandRow, ...]
    """The outermost comes first."""
    traffic: float = 1
    """The share of the traffic from beyond the caches that is left."""
    has_wavefront: bool = False


def _loops_for(unit: Unit, rows: Sequence[Row]) -> list[str]:
    """The unit's loop that each row stands for: the innermost that it brings in. A tile's row stands for none."""
    names: list[str] = []
    for row in rows:
        new = [name for name in unit.space.variables if row[unit].coefficient(name) and name not in names]
        names.append(new[-1] if new else "")
    return names


def rows_of(work: Subnest, rows: Sequence[Row]) -> list[BandRow]:
    names, fresh = _loops_for(work.main, [*work.outer, *rows])[len(work.outer) :], Namer()
    axes = [fresh(f"{name}s" if name.endswith("_tile") else name or "step") for name in names]
    found = []
    for row, axis, name in zip(rows, axes, names, strict=True):
        extent, strip = work.main.extent(name) if name else 1, work.sizes.get(axis)
        found.append(BandRow(row, axis, name, min(extent, strip or extent), is_cut=strip == WAVE))
    return found


def cost_inside(work: Subnest, dimensions: Sequence[BandRow], last: BandRow, estimator: Estimator) -> float:
    """Cycles for an iteration of the main unit, with `last` innermost."""
    main, inner = work.main, work.inside(*(other.row for other in dimensions if other is not last))
    if (move := inner.direction(main, last.row)) is None:
        return math.inf
    cycle = next(part for part in inner.components() if main in part.domains)
    is_free = cycle.is_parallel(last.row) or (len(cycle.units) == 1 and around_pivot(cycle, last.row))
    return estimator.cycles(main, move, not is_free, last.trips) + (estimator.round_trip if len(cycle.units) > 1 else 0)


def ordered(work: Subnest, dimensions: Sequence[BandRow], estimator: Estimator) -> list[BandRow]:
    """The cheapest loop innermost. Outside it, first those that repeat a write, then by the strides of the write."""
    if len(dimensions) < 2:
        return list(dimensions)
    written = [access.element for access in work.main.accesses if access.is_write]

    def step(dimension: BandRow) -> float:
        steps = (abs(stride(x, estimator.buffers[x.buffer], {dimension.name: 1})) for x in written)
        return max(steps, default=0) or math.inf

    by_step = sorted(dimensions, key=step, reverse=True)
    costs = {dimension: cost_inside(work, dimensions, dimension, estimator) for dimension in reversed(by_step)}
    last = min(costs, key=costs.__getitem__)
    # A skewed outer loop may be a wavefront by itself, but one that is cut to a few rows stays in the cache.
    skews = any(last.name in other.row[work.main].variables for other in by_step if other is not last)
    if skews and _wavefront_cost(work, by_step, estimator) < 1.2 * costs[last]:
        return by_step
    return [*(dimension for dimension in by_step if dimension is not last), last]


def sinkable(work: Subnest, dimensions: Sequence[BandRow], estimator: Estimator) -> BandRow | None:
    """The row that is best moved into the loops inside its band. It must carry no dependence."""
    free = [
        d
        for d in dimensions
        if d.extent >= WAVE and work.inside(*(other.row for other in dimensions if other is not d)).is_parallel(d.row)
    ]
    costs = {d: estimator.cycles(work.main, {d.name: 1}, False, d.extent) for d in reversed(free)}
    if not costs:
        return None
    best = min(costs, key=costs.__getitem__)
    written = (
        access.element
        for unit in work.units
        for access in unit.accesses
        if access.is_write and unit.count * 2 > work.main.count
    )
    if any(abs(stride(x, estimator.buffers[x.buffer], {best.name: 1})) * x.dtype.size >= CACHE_LINE for x in written):
        return replace(best, size=WAVE)
    return replace(best, size=_LONG_ROW if best.extent > 2 * _LONG_ROW else None)


def around_inner_bands(work: Subnest, band: Band, estimator: Estimator, sinks: bool) -> tuple[BandTiling, Band]:
    """The tiling of a band that has others inside it, and the band with the row that moves into those, if one does."""
    outer = [replace(x, size=1) for x in rows_of(work, band.rows)]
    if not sinks or (sunk := sinkable(work, outer, estimator)) is None:
        return BandTiling(tuple(outer)), band
    # The statements then take a strip in turn, while it is in the cache.
    shared = tile_bytes(work.units) / max(sum(tile_bytes([x]) for x in work.units), 1) if sunk.size == WAVE else 1
    rows = (*(x for x in outer if x.row is not sunk.row), replace(sunk, bounds_only=True))
    return BandTiling(rows, shared), band.with_innermost(sunk.row)


def wavefront_row(outer: Row, inner: Row, lag: int = 1) -> Row:
    """Each iteration of `outer` runs `lag` iterations of `inner` behind the one before it."""
    return {unit: outer[unit] * lag + inner[unit] for unit in outer if unit in inner}


def lag_for(work: Subnest, outer: Row, inner: Row, estimator: Estimator) -> int:
    """The least at which the rows of a wavefront do not compete for one set of the cache."""
    for lag in (1, 3, 5, 9, 17, 33):
        move = work.inside(wavefront_row(outer, inner, lag)).direction(work.main, outer)
        if move is None or not estimator.crowds_a_set(work.main, move):
            return lag
    return 1


def wavefront_pays(work: Subnest, dimensions: Sequence[BandRow], estimator: Estimator) -> bool:
    """Whether the last two loops run faster along diagonals, whose iterations do not wait for each other."""
    if len(dimensions) < 2:
        return False
    return 1.3 * _wavefront_cost(work, dimensions, estimator) < cost_inside(work, dimensions, dimensions[-1], estimator)


def _wavefront_cost(work: Subnest, dimensions: Sequence[BandRow], estimator: Estimator) -> float:
    *others, outer, inner = dimensions
    wave = [*others, replace(inner, row=wavefront_row(outer.row, inner.row)), replace(outer, size=WAVE)]
    return cost_inside(work, wave, wave[-1], estimator)


def choose_tiling(work: Subnest, rows: Sequence[Row], estimator: Estimator) -> BandTiling:
    """The band must hold all the remaining loops of the main unit."""
    dimensions = rows_of(work, rows)
    caches = Caches.of(estimator.target)
    strip = next((d for d in dimensions if d.is_cut), None)
    if strip and work.inside(*(d.row for d in dimensions if d is not strip)).is_parallel(strip.row):
        return BandTiling((*(replace(d, size=1) for d in dimensions if d is not strip), replace(strip, size=WAVE)))
    if contraction := find_contraction(work, work.main):
        return _for_contraction(work, dimensions, contraction, estimator, caches)
    dimensions = ordered(work, dimensions, estimator)
    if _interleaves(work, dimensions, estimator):
        *others, along, across = dimensions
        return BandTiling((*(replace(other, size=1) for other in others), along, replace(across, size=WAVE)))
    tiling = _for_locality(work, dimensions, estimator, caches) if caches else BandTiling(tuple(dimensions))
    if wavefront_pays(work, dimensions, estimator):
        *others, outer, inner = tiling.rows
        others = [replace(other, size=other.size or 1) for other in others]
        tiling = replace(tiling, rows=(*others, replace(outer, size=WAVE), inner), has_wavefront=True)
    return tiling


def _interleaves(work: Subnest, dimensions: Sequence[BandRow], estimator: Estimator) -> bool:
    """Whether the last loop is there only to run several recurrences side by side, each along a row of its own."""
    if len(dimensions) < 2 or not work.is_parallel(dimensions[-1].row):
        return False
    elements = [(access.element, estimator.buffers[access.element.buffer]) for access in work.main.accesses]
    steps = [[abs(stride(x, buffer, {d.name: 1})) for d in dimensions[-2:]] for x, buffer in elements]
    # What each row keeps from step to step does not move along it.
    along, across = ({pair[n] for pair in steps if pair[0]} for n in (0, 1))
    return 1 in along - across and not estimator.crowds_a_set(work.main, {dimensions[-1].name: 1})


def _for_contraction(
    work: Subnest, dimensions: list[BandRow], contraction: Contraction, estimator: Estimator, caches: Caches | None
) -> BandTiling:
    shape = register_tile(contraction, estimator.target)
    ragged = {d.name for d in dimensions if d.name in contraction.axes and not work.is_parallel(d.row)}
    for loop in contraction.unit.loops:
        if contraction.depth in (tied := {loop.name, *loop.start.variables, *loop.stop.variables}):
            ragged |= tied
    sizes = for_product(contraction, shape, caches, ragged, work.threads)
    multiples = {contraction.rows: shape.rows, contraction.columns: shape.vectors * shape.lanes}
    sized = [replace(d, size=sizes.get(d.name), multiple=multiples.get(d.name, 1) if d.name else 1) for d in dimensions]
    order = [*contraction.axes, contraction.depth] if contraction.rows else [contraction.depth, contraction.columns]
    sized.sort(key=lambda d: order.index(d.name) if d.name and d.name in order else -1)
    return BandTiling(tuple(sized), 1 / TIME_STEPS if contraction.is_matrix else 1)


def _for_locality(work: Subnest, dimensions: list[BandRow], estimator: Estimator, caches: Caches) -> BandTiling:
    *outer, inner = dimensions
    rows = [*work.outer, *(dimension.row for dimension in dimensions)]

    def touched(sizes: Sequence[int | None], without: int | None = None, units: Sequence[Unit] = work.units) -> int:
        def lengths(unit: Unit) -> dict[str, int | None]:
            return dict(zip(_loops_for(unit, rows), [*(1 for _ in work.outer), *sizes], strict=True))

        def still(unit: Unit) -> str:
            return "" if without is None else _loops_for(unit, rows)[len(work.outer) + without]

        return tile_bytes(units, lengths, still)

    def sized(sizes: Sequence[int | None], traffic: float) -> BandTiling:
        pairs = zip(dimensions, sizes, strict=True)
        tiles = (
            replace(d, size=n if n and (n < d.extent or (d.name and work.main.is_open(d.name))) else None)
            for d, n in pairs
        )
        return BandTiling(tuple(tiles), traffic)

    whole: list[int | None] = [None] * len(dimensions)
    budget = caches.far // 2
    # A loop that comes back to more data than the cache holds, as a stencil's time loop does.
    returning = [n for n, d in enumerate(outer) if d.extent > 1 and touched([*[1] * n, *whole[n:]], n) > budget]
    if returning:
        spaces = [n for n in range(len(outer)) if n not in returning]
        steps = TIME_STEPS if work.threads == 1 else TIME_STEPS // 2

        def sizes(side: int, length: int | None) -> list[int | None]:
            return [*(steps if n in returning else side for n in range(len(outer))), length]

        length = inner.extent
        # Short rows cost more than thin tiles, so a row is cut only if it is long, or too large for the thinnest.
        while length > 16 and touched(sizes(_TILE_ROWS if length > _LONG_ROW else _FEWEST_ROWS, length)) > (
            budget if spaces else caches.near // 2
        ):
            length = 1 << (length - 1).bit_length() - 1
        side = _TILE_ROWS
        while side > _FEWEST_ROWS and touched(sizes(side, length)) > budget:
            side //= 2
        while side < 4 * _TILE_ROWS and touched(sizes(2 * side, length)) <= budget // 2:
            side *= 2
        return sized(sizes(side, length if length < inner.extent else None), 1 / steps)
    if touched(whole) <= caches.near:
        return BandTiling(tuple(dimensions))
    # An array that the inner loop crosses, and another loop runs along: a transposition.
    for position, dimension in enumerate(outer):
        for element in (access.element for access in work.main.accesses):
            buffer = estimator.buffers[element.buffer]
            across, along = (abs(stride(element, buffer, {d.name: 1})) * buffer.dtype.size for d in (inner, dimension))
            if across >= CACHE_LINE > along > 0:
                side = CACHE_LINE // along
                # Short runs of stores are not fetched ahead, so a strip of whole rows is written side by side.
                if side == WAVE and len(work.units) == 1 and not estimator.crowds_a_set(work.main, {inner.name: 1}):
                    others = (replace(other, size=1) for other in outer if other is not dimension)
                    return BandTiling((*others, inner, replace(dimension, size=WAVE)))
                is_crowded = estimator.crowds_a_set(work.main, {inner.name: 1})
                height, length = (2 * side, caches.near // 512) if is_crowded else (8 * side, caches.far // 512)
                return sized([*(height if n == position else 1 for n in range(len(outer))), max(side, length)], 1)
    separate = sum(touched(whole, units=[unit]) for unit in work.units)
    if len(work.components()) > 1 and touched(whole) > budget:
        length = inner.extent
        while length > 16 and touched([*[1] * len(outer), length]) > caches.near // 2:
            length = -(-length // 2)
        return sized([*[1] * len(outer), even(inner.extent, length, 16)], touched(whole) / separate)
    return BandTiling(tuple(dimensions))
