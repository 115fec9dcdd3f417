"""Chooses the steps for a loop nest.

The statements are gathered into groups that may gain from sharing loops. isl finds an affine schedule for each group,
the planner tiles it, and the plan replaces the loops as written only if it is predicted to be faster.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.choose.polyhedral.inner_loop import WAVE, Estimator, has_conditions, is_stencil
from tilewright.choose.polyhedral.overlap import overlapped
from tilewright.choose.polyhedral.planner import Lines, Planner, joined, loops_of
from tilewright.choose.polyhedral.shapes import (
    arrays_of,
    outer_row,
    stream_blocks,
    streamed_matrix,
    table_blocks,
    undecided,
)
from tilewright.choose.polyhedral.solver import solve
from tilewright.choose.polyhedral.tile_sizes import Caches, tile_bytes
from tilewright.choose.polyhedral.tiling import BandRow
from tilewright.core.diagnostics import notice
from tilewright.core.sizes import typical
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Directive
from tilewright.steps.polyhedral.subnest import Subnest
from tilewright.steps.polyhedral.units import Band, Unit, open_nest, original_order
from tilewright.steps.reschedule import HoldSums, Reschedule
from tilewright.steps.schedule import Automatic
from tilewright.tree.blocks import statements_in
from tilewright.tree.nodes import Function

MIN_GAIN = 1.1
"""A smaller predicted gain is within the error of the estimate, and the user's own loops are easier to read."""
_SINKING_GAIN = 1.1
_SHARED_STREAM = 0.7
"""The share of their time that two sweeps take when they read their matrix once."""
_FEW_THREADS = 2
"""Up to so many threads take longer to read a matrix twice than one takes to read it once."""
_UNALIGNED = 1.25
"""How much longer a stencil takes with the stores that a compiler gives it, which cross cache lines."""
MIN_CYCLES = 2000
MAX_STATEMENTS = 100
MAX_FUSED = 12

Units = tuple[Unit, ...]
Bands = Sequence[Band]


@dataclass(frozen=True, slots=True)
class _Ranked:
    lines: Lines
    cycles: float
    """A quick estimate, which only ranks."""
    is_as_written: bool = False
    is_sure: bool = False
    """Whether it only takes work away from the loops as written, so that its gain is no error of the estimate."""


def choose_steps(function: Function, target: Target, threads: int, how: Automatic) -> list[Directive]:
    """With any choice in `how` but the default, the schedule is used whatever is predicted for it."""
    if len(statements_in(function.body)) > MAX_STATEMENTS:
        notice(
            f"{function.name} keeps its loops' order: it is past the scheduler's limit of {MAX_STATEMENTS} statements"
        )
        return []
    nest, insists = open_nest(function), how != Automatic()
    buffers = {name: replace(x, shape=tuple(map(typical, x.shape))) for name, x in nest.buffers.items()}
    everything, estimator = replace(Subnest.of(nest), threads=threads), Estimator(target, buffers)
    cycles = {tuple(part.units): part for part in everything.components()}
    runs = list(_runs(list(cycles), Caches.of(target)))
    best = {x: _Ranked([loops_of(part)], _cycles_as_written(part, estimator), True) for x, part in cycles.items()}
    wanted = [
        part for x, part in cycles.items() if any(u.loops for u in x) and (insists or best[x].cycles >= MIN_CYCLES)
    ]
    wanted += [everything.only(sum(run, ())) for run in runs if len(run) > 1]
    shapes = _shapes(wanted, () if insists else nest.freed, how) if wanted else []
    solved: dict[Units, Bands] = {}
    for work, bands in shapes:
        if bands is not None:
            group = tuple(work.units)
            found = _planned(work, bands, estimator) if insists else _fastest(work, bands, estimator)
            if insists or group not in best or found.cycles * MIN_GAIN < best[group].cycles:
                best[group], solved[group] = found, bands
    for group, part in cycles.items():
        if best[group].is_as_written and best[group].cycles >= MIN_CYCLES and (saving := overlapped(part, estimator)):
            best[group] = _Ranked(saving[0], best[group].cycles - saving[1], is_sure=True)
    chosen: list[_Ranked] = []
    for run in _with_shared_streams(runs, everything, best, solved, estimator):
        apart, fused = [best[group] for group in run], best.get(sum(run, ()))
        chosen += [fused] if fused and fused.cycles * MIN_GAIN < sum(part.cycles for part in apart) else apart
    needed = 1 if any(part.is_sure for part in chosen) else MIN_GAIN
    if not insists and (
        all(part.is_as_written for part in chosen)
        or sum(part.cycles for part in chosen) * needed >= _cycles_as_written(everything, estimator)
    ):
        return [HoldSums()]
    return [Reschedule(tuple(joined([line for part in chosen for line in part.lines]))), HoldSums()]


def _shapes(wanted: Sequence[Subnest], freed: Sequence[str], how: Automatic) -> list[tuple[Subnest, Bands | None]]:
    """The bands that isl finds for each group.

    isl fuses what it can under a loop that carries a dependence. For a group with a `freed` array, it is also asked for
    each cycle inside the outermost loop by itself.
    """
    rows = {x: row for x in wanted if arrays_of(x.units) & set(freed) and (row := outer_row(x))}
    cycles = {work: work.inside(row).components() for work, row in rows.items()}
    problems = [*wanted, *(part for parts in cycles.values() for part in parts)]
    found = dict(zip(problems, solve(problems, how), strict=True))
    shapes: list[tuple[Subnest, Bands | None]] = [(work, found[work]) for work in wanted]
    for work, parts in cycles.items():
        if all(found[part] for part in parts):
            inner = tuple(band for part in parts for band in undecided(part, found[part] or ()))
            shapes.append((work, (Band(tuple(work.units), (rows[work],), inner),)))
    return shapes


def _with_shared_streams(
    runs: Sequence[list[Units]],
    everything: Subnest,
    best: dict[Units, _Ranked],
    solved: Mapping[Units, Bands],
    estimator: Estimator,
) -> Iterator[list[Units]]:
    """Two neighbours that each stream one large matrix take it a few rows at a time, as in `A.T @ (A @ x)`.

    Their plan is added to `best`.
    """
    caches = Caches.of(estimator.target)
    for run in runs:
        position = 0
        while caches and position + 1 < len(run):
            pair = run[position] + run[position + 1]
            axes = streamed_matrix(pair, caches) if len(pair) == 2 else None
            if axes and (work := everything.only(pair)).reversed_by(axes[0]).is_empty():
                inner = tuple(band for unit in pair for band in solved.get((unit,)) or original_order([unit]))
                strips = [Band(pair, ({unit: row // WAVE for unit, row in axes[0].items()},), inner)]
                if (cuts := stream_blocks(work, *axes)) or work.threads <= _FEW_THREADS:
                    lines = _planned(work if cuts else replace(work, threads=1), strips, estimator, cuts=cuts).lines
                    best[pair] = _Ranked(lines, _SHARED_STREAM * (best[pair[:1]].cycles + best[pair[1:]].cycles))
                    run = [*run[:position], pair, *run[position + 2 :]]
            position += 1
        yield run


def _runs(cycles: Sequence[Units], caches: Caches | None) -> Iterator[list[Units]]:
    """Neighbours that might be fused: each sweeps its data once, and shares some that the cache cannot hold."""

    def sweeps(group: Units) -> bool:
        return all(unit.loops and unit.count <= tile_bytes([unit]) for unit in group)

    run: list[Units] = []
    for group in (*cycles, ()):
        both = sum(run, ())
        if run and not (sweeps(both) and sweeps(group) and arrays_of(both) & arrays_of(group) and len(run) < MAX_FUSED):
            yield from [run] if caches and tile_bytes(both) > caches.far // 2 else ([single] for single in run)
            run = []
        run.append(group)


def _cycles_per_byte(units: Sequence[Unit], estimator: Estimator) -> float:
    caches = Caches.of(estimator.target)
    return 1 / caches.bandwidth if caches and tile_bytes(units) > caches.far // 2 else 0


def _fastest(work: Subnest, bands: Bands, estimator: Estimator) -> _Ranked:
    plain = _planned(work, bands, estimator)
    if not any(band.goes_deeper(work.main) for band in bands):
        return plain
    if cuts := table_blocks(work, estimator.target):
        plain = _planned(work, bands, estimator, cuts=cuts)
    # isl may tie a loop that carries nothing, as it was written, to statements that it then has to wait for. It also
    # parts loops that would have found each other's data in the cache.
    sunk = (_planned(work, shape, estimator, sinks=True) for shape in (original_order(work.units), bands))
    best = min(sunk, key=lambda plan: plan.cycles)
    return best if best.cycles * _SINKING_GAIN < plain.cycles else plain


def _planned(
    work: Subnest, bands: Bands, estimator: Estimator, sinks: bool = False, cuts: Sequence[BandRow] = ()
) -> _Ranked:
    planner = Planner(estimator, sinks)
    lines = planner.blocks(work, cuts, bands) if cuts else planner.bands(work, bands)
    memory, total = _cycles_per_byte(work.units, estimator), 0.0
    for unit in work.units:
        compute = planner.compute.get(unit) or estimator.cycles(unit, None, False, 1)
        each = compute + memory * planner.streamed.get(unit, 0) * planner.traffic.get(unit, 1)
        total += unit.count * each / (work.threads if unit in planner.threaded else 1)
    return _Ranked(lines, total)


def _cycles_as_written(work: Subnest, estimator: Estimator) -> float:
    memory = _cycles_per_byte(work.units, estimator)

    def cycles(work: Subnest, band: Band) -> float:
        work = work.only(band.units)
        if not band.rows:
            return sum(unit.count * estimator.cycles(unit, None, False, 1) for unit in band.units)
        (row,) = band.rows
        if any(inner.rows for inner in band.inner):
            inside = work.inside(row)
            return sum(cycles(inside, inner) for inner in band.inner)
        total, carried = 0.0, not work.is_parallel(row)
        waits = estimator.round_trip if carried and len(work.components()) < len(band.units) else 0
        for unit in band.units:
            last = unit.loops[-1]
            move = {last.name: last.step}
            compute = estimator.cycles(unit, move, carried, unit.extent(last.name), not has_conditions(unit, move))
            if (
                not carried
                and is_stencil(unit.node)
                and estimator.own_lanes(unit.node, move, unit.extent(last.name)) > 1
            ):
                compute *= _UNALIGNED
            total += unit.count * (compute + waits / len(band.units) + memory * estimator.streamed(unit, move))
        return total

    return sum(cycles(work, band) for band in original_order(work.units))
