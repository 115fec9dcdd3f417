"""Chooses the steps for a loop nest.

The statements are gathered into groups that may gain from sharing loops. isl finds an affine schedule for each group,
the planner tiles it, and the plan replaces the loops as written only if it is predicted to be faster.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.choose.polyhedral.inner_loop import Estimator, has_conditions
from tilewright.choose.polyhedral.planner import Lines, Planner, loops_of
from tilewright.choose.polyhedral.solver import solve
from tilewright.choose.polyhedral.tile_sizes import Caches, tile_bytes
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
_SINKING_GAIN = 1.3
MIN_CYCLES = 2000
MAX_STATEMENTS = 100
MAX_FUSED = 12

Units = tuple[Unit, ...]


@dataclass(frozen=True, slots=True)
class _Ranked:
    lines: Lines
    cycles: float
    """A quick estimate, which only ranks."""
    is_as_written: bool = False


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
    for work, bands in zip(wanted, solve(wanted, how) if wanted else [], strict=True):
        if bands is not None:
            found, group = _planned(Planner(estimator, sinks=False), work, bands), tuple(work.units)
            found = found if insists else _sunk_if_faster(found, work, bands, estimator)
            if insists or group not in best or found.cycles * MIN_GAIN < best[group].cycles:
                best[group] = found
    chosen: list[_Ranked] = []
    for run in runs:
        apart, fused = [best[group] for group in run], best.get(sum(run, ()))
        chosen += [fused] if fused and fused.cycles * MIN_GAIN < sum(part.cycles for part in apart) else apart
    if not insists and (
        all(part.is_as_written for part in chosen)
        or sum(part.cycles for part in chosen) * MIN_GAIN >= _cycles_as_written(everything, estimator)
    ):
        return [HoldSums()]
    return [Reschedule(tuple(line for part in chosen for line in part.lines)), HoldSums()]


def _runs(cycles: Sequence[Units], caches: Caches | None) -> Iterator[list[Units]]:
    """Neighbours that might be fused: each sweeps its data once, and shares some that the cache cannot hold."""

    def sweeps(group: Units) -> bool:
        return all(unit.loops and unit.count <= tile_bytes([unit]) for unit in group)

    def arrays(units: Sequence[Unit]) -> set[str]:
        return {access.element.buffer for unit in units for access in unit.accesses}

    run: list[Units] = []
    for group in (*cycles, ()):
        joined = sum(run, ())
        if run and not (sweeps(joined) and sweeps(group) and arrays(joined) & arrays(group) and len(run) < MAX_FUSED):
            yield from [run] if caches and tile_bytes(joined) > caches.far // 2 else ([single] for single in run)
            run = []
        run.append(group)


def _cycles_per_byte(units: Sequence[Unit], estimator: Estimator) -> float:
    caches = Caches.of(estimator.target)
    return 1 / caches.bandwidth if caches and tile_bytes(units) > caches.far // 2 else 0


def _sunk_if_faster(plain: _Ranked, work: Subnest, bands: Sequence[Band], estimator: Estimator) -> _Ranked:
    if any(band.goes_deeper(work.main) for band in bands):
        # isl may tie a loop that carries nothing, as it was written, to statements that it then has to wait for.
        for shape in (bands, original_order(work.units)):
            sunk = _planned(Planner(estimator, sinks=True), work, shape)
            if sunk.cycles * _SINKING_GAIN < plain.cycles:
                return sunk
    return plain


def _planned(planner: Planner, work: Subnest, bands: Sequence[Band]) -> _Ranked:
    lines, estimator = planner.bands(work, bands), planner.estimator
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
        for unit in band.units:
            last = unit.loops[-1]
            move = {last.name: last.step}
            compute = estimator.cycles(unit, move, carried, unit.extent(last.name), not has_conditions(unit, move))
            total += unit.count * (compute + memory * estimator.streamed(unit, move))
        return total

    return sum(cycles(work, band) for band in original_order(work.units))
