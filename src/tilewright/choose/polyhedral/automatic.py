"""Automatic scheduling of a loop nest.

The statements are gathered into groups that may gain from sharing loops. isl finds an affine schedule for each group,
the planner tiles it, and the plan replaces the loops as written only if it is predicted to be faster.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.choose.polyhedral.accumulators import hold_accumulators
from tilewright.choose.polyhedral.expansion import hoist_buffers
from tilewright.choose.polyhedral.generate import Leaf, Level, Plan, generate
from tilewright.choose.polyhedral.inner_loop import Estimator, has_conditions
from tilewright.choose.polyhedral.planner import Planner
from tilewright.choose.polyhedral.solver import Band, original_order, solve
from tilewright.choose.polyhedral.tile_sizes import Caches, footprint
from tilewright.choose.polyhedral.units import Unit, components, units_of
from tilewright.choose.polyhedral.work import Work
from tilewright.core.diagnostics import notice
from tilewright.hardware.target import Target
from tilewright.steps.polyhedral.tighten import tighten
from tilewright.tree import traversal
from tilewright.tree.nodes import Assign, Function, Node, Require, Scope
from tilewright.tree.polyhedra import Space

MIN_GAIN = 1.1
"""A smaller predicted gain is within the error of the estimate, and the user's own loops are easier to read."""
_SINKING_GAIN = 1.3
MIN_CYCLES = 2000
MAX_STATEMENTS = 100
MAX_FUSED = 12

Group = tuple[Unit, ...]


@dataclass(frozen=True, slots=True)
class Candidate:
    plan: Plan
    cycles: float
    note: str = ""
    """Empty for the loops as they were written."""


def schedule_automatically(
    function: Function, target: Target, threads: int = 1, feautrier: bool = False, parallelism: bool = False
) -> Function:
    """With `feautrier` or `parallelism`, the schedule that was asked for is used whatever is predicted for it."""
    if sum(isinstance(node, Assign) for node in traversal.walk(function.body)) > MAX_STATEMENTS:
        notice(
            f"{function.name} keeps its loops' order: it is past the scheduler's limit of {MAX_STATEMENTS} statements"
        )
        return function
    body, hoisted = hoist_buffers(function)
    opened = replace(function, body=Scope((body,), tuple(hoisted)))
    units, dependences = units_of(replace(function, parameters=(*function.parameters, *hoisted), body=body))
    everything = Work({unit: unit.domain for unit in units}, dependences, threads=threads)
    estimator = Estimator(target, traversal.declarations(opened))
    reserved = list(estimator.buffers)
    insists = feautrier or parallelism

    def work_of(group: Group) -> Work:
        return everything.only({unit: unit.domain for unit in group})

    cycles = [tuple(group) for group in components(units, dependences)]
    runs = list(_runs(cycles, Caches.of(target)))
    best = {group: _as_written(work_of(group), estimator) for group in cycles}
    wanted = [group for group in cycles if any(unit.loops for unit in group)]
    wanted = [group for group in wanted if insists or best[group].cycles >= MIN_CYCLES]
    wanted += [_joined(run) for run in runs if len(run) > 1]
    schedules = solve(wanted, dependences, feautrier, parallelism) if wanted else []
    for group, bands in zip(wanted, schedules, strict=True):
        if bands is not None:
            found = _planned(Planner(estimator, reserved, sinks=False), work_of(group), bands)
            found = found if insists else _sunk_if_faster(found, work_of(group), bands, estimator, reserved)
            if insists or group not in best or found.cycles * MIN_GAIN < best[group].cycles:
                best[group] = found
    chosen: list[Candidate] = []
    for run in runs:
        apart, fused = [best[group] for group in run], best.get(_joined(run))
        chosen += [fused] if fused and fused.cycles * MIN_GAIN < sum(part.cycles for part in apart) else apart
    written = _predicted_as_written(everything, estimator)
    if not insists and (not any(part.note for part in chosen) or sum(x.cycles for x in chosen) * MIN_GAIN >= written):
        note = "The loops are in their original order: no schedule is predicted to be faster."
        return replace(hold_accumulators(function), note=note)
    nodes: list[Node] = [node for node in traversal.walk(function.body) if isinstance(node, Require)]
    nodes += [Scope((generate(part.plan, Space(function.symbols), reserved),), note=part.note) for part in chosen]
    return hold_accumulators(tighten(replace(function, body=Scope(tuple(nodes), tuple(hoisted)))))


def _joined(run: Sequence[Group]) -> Group:
    return run[0] if len(run) == 1 else tuple(unit for group in run for unit in group)


def _bytes(units: Sequence[Unit]) -> int:
    return footprint(units, [], [])


def _runs(cycles: Sequence[Group], caches: Caches | None) -> Iterator[list[Group]]:
    """Neighbours that might be fused: each sweeps its data once, and shares some that the cache cannot hold."""

    def sweeps(group: Group) -> bool:
        return all(unit.loops and unit.count <= _bytes([unit]) for unit in group)

    def arrays(units: Sequence[Unit]) -> set[str]:
        return {access.element.buffer for unit in units for access in unit.accesses}

    run: list[Group] = []
    for group in (*cycles, ()):
        joined = _joined(run) if run else ()
        if run and not (sweeps(joined) and sweeps(group) and arrays(joined) & arrays(group) and len(run) < MAX_FUSED):
            yield from [run] if caches and _bytes(joined) > caches.far // 2 else ([single] for single in run)
            run = []
        run.append(group)


def _memory_cycles(units: Sequence[Unit], estimator: Estimator) -> float:
    """For each byte that is streamed."""
    caches = Caches.of(estimator.target)
    return 1 / caches.bandwidth if caches and _bytes(units) > caches.far // 2 else 0


def _sunk_if_faster(
    plain: Candidate, work: Work, bands: Sequence[Band], estimator: Estimator, reserved: Sequence[str]
) -> Candidate:
    if any(band.goes_deeper(work.main) for band in bands):
        # isl may tie a loop that carries nothing, as it was written, to statements that it then has to wait for.
        for shape in (bands, original_order(work.units)):
            sunk = _planned(Planner(estimator, reserved, sinks=True), work, shape)
            if sunk.cycles * _SINKING_GAIN < plain.cycles:
                return sunk
    return plain


def _planned(planner: Planner, work: Work, bands: Sequence[Band]) -> Candidate:
    plan, estimator = planner.bands(work, bands), planner.estimator
    memory, total = _memory_cycles(work.units, estimator), 0.0
    for unit in work.units:
        compute = planner.compute.get(unit) or estimator.cycles(unit, None, False, 1)
        each = compute + memory * planner.streamed.get(unit, 0) * planner.traffic.get(unit, 1)
        total += unit.count * each / (work.threads if unit in planner.threaded else 1)
    return Candidate(plan, total, "\n".join(dict.fromkeys(planner.notes)))


def _as_written(work: Work, estimator: Estimator) -> Candidate:
    def plan(band: Band) -> Plan:
        if not band.rows:
            return tuple(Leaf(unit, unit.domain, unit.node) for unit in band.units)
        return Level(band.rows[0], tuple(map(plan, band.inner)))

    return Candidate(tuple(map(plan, original_order(work.units))), _predicted_as_written(work, estimator))


def _predicted_as_written(work: Work, estimator: Estimator) -> float:
    memory = _memory_cycles(work.units, estimator)

    def cycles(work: Work, band: Band) -> float:
        work = work.only({unit: unit.domain for unit in band.units})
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
