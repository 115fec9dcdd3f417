"""Maps a whole workload: chooses which statements to fuse, and searches the mapping of each group.

Groups are runs of neighbouring statements. Each starts with an optimistic cost; the cheapest way to cut the workload
into groups is found, its groups are searched, and that repeats until the cheapest way holds no more guesses.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.choose.mapper.bounds import lower_bound
from tilewright.choose.mapper.build import Built, build, joined, simulate_mapping
from tilewright.choose.mapper.fusion import respelled
from tilewright.choose.mapper.search import Found, Goal, Outcome, search, settle
from tilewright.choose.mapper.space import SearchSpace
from tilewright.choose.mapper.templates import checked_constraints, is_fusable, templates
from tilewright.core import scalar
from tilewright.core.diagnostics import Problem, TilewrightError, progress
from tilewright.cost.simulate import Simulation
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import Constraint, OpSpec, Spec
from tilewright.kernel.workload import Workload
from tilewright.tree.nodes import Function

MAX_GROUP = 8
MAX_PRODUCTS = 2
"""In one group: statements that reduce over two tensors or more."""
_WORTHWHILE = 0.002
"""A fusion is searched only if it might save this share of the whole workload's cost."""
_WIDER_FUSIONS = 30_000
"""In a model, the candidates to spend on fusions other than that of a statement with its elementwise followers."""
DOCS = "docs/search.md"

Run = tuple[int, int]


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
        planner = _Planner(workload, machine, goal, constraints)
        built, candidates = joined(workload, planner.groups(fuse)), planner.candidates
    else:
        space = SearchSpace(workload, respelled(template, workload), machine, constraints, open_ended=False)
        outcome = search(space, goal)
        found = settle(space, outcome.finalists, goal)
        if not isinstance(found, Found):
            raise _nothing_fits("with any values of its unknowns", template.where, found)
        built, candidates = found.built, outcome.candidates
    return replace(_costed(workload, built, machine, goal), candidates=candidates)


def _nothing_fits(what: str, where: object, problems: Sequence[Problem]) -> TilewrightError:
    head = Problem(f"no legal mapping was found {what}. The nearest one fails as follows", str(where), docs=DOCS)
    return TilewrightError([head, *(replace(problem, remedy="", docs="") for problem in problems)])


class _Planner:
    def __init__(self, workload: Workload, machine: Machine, goal: Goal, constraints: Sequence[Constraint]) -> None:
        self._workload, self._machine, self._goal, self._constraints = workload, machine, goal, constraints
        self._outcomes: dict[tuple[object, int], Outcome] = {}
        self._found: dict[Run, Found | tuple[Problem, ...]] = {}
        self._prices = 1.0, 0.0
        self._least_cycles = max(1, lower_bound(workload, machine).cycles)
        self.candidates = 0

    def _group(self, run: Run) -> Workload:
        return self._workload.part(self._workload.statements[run[0] : run[1]])

    def _cost(self, cycles: float, energy: float | None) -> float:
        return self._prices[0] * cycles + self._prices[1] * (energy or 0)

    def groups(self, fuse: bool) -> list[Built]:
        count, singles = len(self._workload.statements), []
        for position, statement in enumerate(self._workload.statements):
            if not isinstance(found := self._search((position, position + 1)), Found):
                raise _nothing_fits(f"for {statement.name}", statement.origin[0] if statement.origin else "", found)
            singles.append(found.simulation)
        # A product is not a sum over the groups, but near the unfused totals it changes as this sum does.
        cycles, energy = sum(x.cycles for x in singles), sum(x.energy or 0 for x in singles)
        self._prices = {"latency": (1.0, 0.0), "energy": (0.0, 1.0), "edp": (energy, cycles)}[self._goal.objective]
        startup = self._machine.target.startup
        costs = {(p, p + 1): self._cost(x.cycles - startup, x.energy) for p, x in enumerate(singles)}
        margin, hopes, wider = _WORTHWHILE * sum(costs.values()), dict[Run, float](), dict[Run, float]()
        runs = ((first, last) for first in range(count) for last in range(first + 2, min(first + MAX_GROUP, count) + 1))
        for run in runs if fuse else ():
            group = self._group(run)
            products = sum(bool(x.reduced) and len(x.loads) > 1 for x in group.statements)
            if products <= MAX_PRODUCTS and is_fusable(group):
                is_wider = count > MAX_GROUP and any(x.reduced for x in group.statements[1:])
                (wider if is_wider else hopes)[run] = self._hope(group, singles[run[0] : run[1]]) + margin
        self._try(costs, hopes, math.inf)
        self._try(costs, wider, self.candidates + _WIDER_FUSIONS * self._goal.effort)
        return [x.built for run in _cheapest(costs, count) if isinstance(x := self._found[run], Found)]

    def _try(self, costs: dict[Run, float], hopes: dict[Run, float], budget: float) -> None:
        """Adds to `costs` the true cost of each run in `hopes` that could be part of the best plan."""
        count = len(self._workload.statements)

        def gain(run: Run) -> float:
            inside = {(a - run[0], b - run[0]): cost for (a, b), cost in costs.items() if run[0] <= a < b <= run[1]}
            return sum(inside[part] for part in _cheapest(inside, run[1] - run[0])) - hopes[run]

        while guesses := [run for run in _cheapest(costs | hopes, count) if run in hopes]:
            for run in sorted(guesses, key=gain, reverse=True):
                del hopes[run]
                is_known = (self._shape(self._group(run)), 0) in self._outcomes
                if (is_known or self.candidates < budget) and isinstance(found := self._search(run), Found):
                    costs[run] = self._cost(
                        found.simulation.cycles - self._machine.target.startup, found.simulation.energy
                    )

    def _hope(self, group: Workload, singles: Sequence[Simulation]) -> float:
        """The cost if fusing took away all the traffic of the inner tensors to main memory, and cost nothing."""
        cycles = energy = 0.0
        for statement, single in zip(group.statements, singles, strict=True):
            main, own = single.levels[0], single.cycles - self._machine.target.startup
            inner = [cost for name, cost in main.tensors.items() if group.is_internal(name)]
            share = sum(x.reads + x.updates for x in inner) / max(
                1, sum(x.reads + x.updates for x in main.tensors.values())
            )
            is_bound = main.cycles > 0.8 * own
            floor = (
                lower_bound(group.part((statement,)), self._machine).arithmetic
                if is_bound
                else single.arithmetic_cycles
            )
            cycles += max(
                floor, own - main.cycles * (share if len(inner) < len(main.tensors) and not is_bound else bool(inner))
            )
            energy += (single.energy or 0) - sum(x.energy or 0 for x in inner)
        return self._cost(max(cycles, lower_bound(group, self._machine).cycles), energy)

    def _search(self, run: Run) -> Found | tuple[Problem, ...]:
        group, machine, goal = self._group(run), self._machine, self._goal
        if group.statements[0].fixed is not None:
            mapped = cost_mapping(group, OpSpec(group.statements[0].name), machine, goal)
            self._found[run] = Found(Built(mapped.function, mapped.mapping), mapped.simulation)
            return self._found[run]
        tried = []
        for position, template in enumerate(templates(group, machine, self._constraints)):
            space, key = (
                SearchSpace(group, template, machine, self._constraints, open_ended=True),
                (self._shape(group), position),
            )
            if key not in self._outcomes:
                progress(f"Mapping {', '.join(statement.name for statement in group.statements)}")
                self._outcomes[key] = search(space, replace(goal, effort=goal.effort * self._attention(group)))
                self.candidates += self._outcomes[key].candidates
            tried.append((self._outcomes[key], space))
            # What does not fit in one level will not fit in the smaller ones inside it.
            if self._outcomes[key].estimate > min(outcome.estimate for outcome, _ in tried) or math.isinf(
                tried[-1][0].estimate
            ):
                break
        result: Found | tuple[Problem, ...] = ()
        for outcome, space in sorted(tried, key=lambda pair: pair[0].estimate):
            if isinstance(result := settle(space, outcome.finalists, goal), Found):
                break
        self._found[run] = result
        return result

    def _attention(self, group: Workload) -> float:
        """The share of the full effort that a group gets: less, the less of the whole it is."""
        share = lower_bound(group, self._machine).cycles / self._least_cycles
        return min(1, max(0.25, 2 * math.sqrt(share)))

    def _shape(self, group: Workload) -> object:
        """Equal for groups that differ only in names that neither the machine nor a constraint mentions."""
        named = {name for level in self._machine.levels for name in level.keeps or ()}
        named |= {name for constraint in self._constraints for name in (*constraint.keep, *constraint.bypass)}
        numbers: dict[str, int] = {}
        return tuple(
            (
                statement.axes,
                bool(statement.combiner),
                self._machine.cycles_of(
                    x.function for x in scalar.walk(statement.value) if isinstance(x, scalar.Apply)
                ),
                tuple(
                    (
                        x.buffer
                        if {x.buffer, x.buffer.lower()} & named
                        else numbers.setdefault(x.buffer, len(numbers)),
                        x.indices,
                        x.dtype,
                    )
                    for x in (*statement.loads, statement.target)
                ),
            )
            for statement in group.statements
        )


def _cheapest(costs: dict[Run, float], count: int) -> list[Run]:
    best: list[tuple[float, int]] = [(0, 0)]
    for last in range(1, count + 1):
        starts = (first for first in range(max(0, last - MAX_GROUP), last) if (first, last) in costs)
        best.append(
            min(((best[first][0] + costs[first, last], first) for first in starts), key=lambda x: (x[0], -x[1]))
        )
    runs = []
    while count:
        runs.append((best[count][1], count))
        count = best[count][1]
    return runs[::-1]
