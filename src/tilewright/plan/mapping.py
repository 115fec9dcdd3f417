"""Costs a workload's mapping, or finds one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.choose.mapper.build import Built, build, simulate_mapping
from tilewright.choose.mapper.constraints import checked_constraints
from tilewright.choose.mapper.fusion import respelled
from tilewright.choose.mapper.nearest import DOCS, nothing_fits
from tilewright.choose.mapper.search import Found, Goal, search, settle
from tilewright.choose.mapper.space import SearchSpace
from tilewright.core.diagnostics import TilewrightError
from tilewright.cost.simulate import Simulation
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import Constraint, Spec
from tilewright.kernel.workload import Workload
from tilewright.plan.network import NetworkMapper
from tilewright.tree.nodes import Function


@dataclass(frozen=True, slots=True)
class CostedMapping:
    mapping: Spec
    function: Function
    simulation: Simulation
    candidates: int = 0


def cost_mapping(workload: Workload, mapping: Spec, machine: Machine, goal: Goal) -> CostedMapping:
    """Raises if the mapping is not legal."""
    return _costed(workload, build(workload, mapping, machine), machine, goal)


def _costed(workload: Workload, built: Built, machine: Machine, goal: Goal) -> CostedMapping:
    simulation = simulate_mapping(workload, built, machine, goal.rules, goal.code_costs)
    if problems := simulation.enforced(goal.unchecked):
        raise TilewrightError(problems)
    return CostedMapping(built.mapping, built.function, simulation)


def find_mapping(
    workload: Workload,
    machine: Machine,
    goal: Goal,
    template: Spec | None = None,
    constraints: Sequence[Constraint] = (),
    fuse: bool = True,
) -> CostedMapping:
    """With a `template`, only its unknown factors are searched."""
    if goal.objective != "latency" and not machine.has_energy:
        remedy = "Add read_energy to its levels, or give Timeloop's ERT file."
        raise TilewrightError(f"{machine.target.name} has no energy figures to minimize", remedy=remedy, docs=DOCS)
    constraints = checked_constraints(constraints, workload, machine)
    if template is None:
        mapper = NetworkMapper(workload, machine, goal, constraints, fuse)
        built, candidates = mapper.run(), mapper.candidates
    else:
        template = respelled(template, workload)
        space = SearchSpace(workload, template, machine, constraints, open_ended=False)
        outcome = search(space, goal)
        found = settle(space, outcome.finalists, goal)
        if not isinstance(found, Found):
            raise nothing_fits(workload, template, machine, goal, constraints, found)
        built, candidates = found.built, outcome.candidates
    return replace(_costed(workload, built, machine, goal), candidates=candidates)
