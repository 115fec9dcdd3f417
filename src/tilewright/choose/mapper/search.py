"""Searches one template: exhaustively if it is small, and otherwise by evolution from a fixed seed.

Budgets are counts of candidates and never seconds, so the result is the same on every machine. The best few are then
built as trees, and the simulator has the last word on them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from tilewright.choose.mapper.batch import Costs, evaluate
from tilewright.choose.mapper.bounds import lower_bound
from tilewright.choose.mapper.build import Built, CodeCosts, build, simulate_mapping
from tilewright.choose.mapper.seeds import Seeds
from tilewright.choose.mapper.space import Genes, SearchSpace
from tilewright.choose.mapper.tiles import Values
from tilewright.choose.mapper.variation import Breeder, enumerated, size_of
from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.cost.simulate import Simulation
from tilewright.cost.timing import level_cycles
from tilewright.cost.traffic import Rules
from tilewright.hardware.machine import Machine
from tilewright.kernel.workload import Workload

Objective = Literal["latency", "energy", "edp"]

EXHAUSTIVE = 60_000
"""A space of up to this many candidates is searched whole."""
_BATCH = 768
_PARENTS = 6
_SLOPES = (0, 0, 0.03, 0.1) * 3
"""The extra weight of the tie-breaker on each island. Many mappings take the same time, and it steers among those."""
_LONG_RUN = 100_000
_NEAR_TIE = 0.02
"""In a long run of our own template, halving the tie-breaker is worth 1.4% of the objective."""
_TOLL = 0.1
"""In a long run of several statements, a cycle of main memory's port is worth this share of a cycle of latency."""
_TIE = 1e-9
_FINALISTS = 3
_COMPILED_FINALISTS = 2
"""On a processor each finalist is compiled, which takes far longer than to simulate it."""
_ILLEGAL = 1e3


@dataclass(frozen=True, slots=True)
class Goal:
    objective: Objective = "latency"
    rules: Rules = field(default_factory=Rules)
    effort: float = 1
    """Scales the number of candidates."""
    unchecked: frozenset[str] = frozenset()
    code_costs: CodeCosts | None = None
    guide: float = _TIE
    """The weight of the tie-breaker."""
    toll: float = 0
    """The cycles that the search adds for each byte that crosses main memory."""
    tolerance: float = 3e-3
    """A search does not go on for gains that are smaller than this share of the objective."""

    def value(self, cycles: Values, energy: Values) -> Values:
        return cycles if self.objective == "latency" else energy if self.objective == "energy" else cycles * energy


@dataclass(frozen=True, slots=True)
class Found:
    built: Built
    simulation: Simulation
    genes: Genes = field(default_factory=lambda: np.ones(0))
    steps: Genes = field(default_factory=lambda: np.ones(0))
    """The genes and the steps give the same mapping in any other space of the same shape."""


@dataclass(frozen=True, slots=True)
class Outcome:
    finalists: Genes
    """Best first. If none is legal, they are the nearest to it."""
    estimate: float
    """The objective's value for the first, or infinity if it is not legal."""
    candidates: int
    cycles: float
    energy: float
    main_memory_bytes: float
    held: Sequence[float]
    """The bytes in each level. Like the three figures above, they are estimates for the first finalist."""


_MAIN, _MINOR, _EVEN = range(3)
_Scored = Genes
"""A column for each candidate. Its rows are the score, the tie-breaker, whether its tiles divide, its cycles, energy
and bytes of main memory, the bytes that it holds in each level, and then its genes.

`_MAIN` is the logarithm of the objective, or for an illegal candidate, a great value that says how far off it is.
"""


def _best(scored: _Scored, count: int, guide: float) -> _Scored:
    """The best `count` candidates. One that has the score of an earlier one is left out."""
    return scored.take(np.unique(scored[_MAIN] + guide * scored[_MINOR], return_index=True)[1][:count], 1)


def _genes(scored: _Scored, space: SearchSpace) -> Genes:
    return scored[len(scored) - space.rows :]


def _enforced_faults(costs: Costs, goal: Goal) -> Iterator[tuple[str, Values]]:
    waived = ("the capacity",) if "mem" in goal.unchecked else ()
    return ((what, ratio) for what, ratio in costs.faults.items() if not what.startswith(waived))


def _tie_breaker(goal: Goal, machine: Machine, cycles: Values, energy: Values, traffic: Iterable[Values]) -> Values:
    """The logarithm of the second objective. Without energy figures that is traffic, above all main memory's."""
    if goal.objective != "latency" or machine.has_energy:
        return np.log1p(energy if goal.objective == "latency" else cycles)
    return sum(np.log1p(moved) / 4**level for level, moved in enumerate(traffic))


def _score(space: SearchSpace, genes: Genes, goal: Goal) -> _Scored:
    costs, count = evaluate(space, genes, goal.rules), genes.shape[1]
    hard, soft = np.ones(count), np.ones(count)
    for what, ratio in _enforced_faults(costs, goal):
        product = soft if space.lenient and what.startswith("the constraint") else hard
        product *= ratio
    excess = np.log(hard) + np.log(soft) + 1e3 * (space.lenient & (hard > 1 + 1e-12))
    cycles = costs.cycles + goal.toll * costs.traffic[0]
    if space.machine.is_processor and space.open_ended:
        # Whatever the ports allow, each load and store is an instruction. So sums should stay in their registers.
        cycles = cycles + costs.traffic[-2] / max(space.machine.target.vector.bytes, 8) / space.machine.issue.slots
    main = np.log(np.maximum(goal.value(cycles, costs.energy), 1e-9))
    # A nest that has time to spare while it waits for main memory is the better start for the next search.
    minor = _tie_breaker(goal, space.machine, costs.cycles, costs.energy, costs.traffic) + 0.02 * np.log1p(costs.busy)
    # Rounding hides the last bits of the logarithm, which differ between processors.
    main = np.where(excess > 1e-12, _ILLEGAL * (1 + excess.round(9)) + main, main).round(11)
    figures = main, minor.round(6), costs.even, costs.cycles, costs.energy, costs.traffic[0], *costs.held
    scored = np.empty((len(figures) + len(genes), count))
    for row, values in enumerate(figures):
        scored[row] = values
    scored[len(figures) :] = genes
    return scored


def with_near_ties(goal: Goal, workload: Workload, machine: Machine) -> Goal:
    """The goal for a search of our own templates, which does not pay dearly for the last cycles of a long run."""
    if sum(statement.points for statement in workload.statements) / machine.units < _LONG_RUN:
        return goal
    byte_cycles = float(level_cycles(machine, {(0, False): 1.0}).get(0, 0))
    has_toll = goal.objective == "latency" and len(workload.statements) > 1 and not machine.is_processor
    return replace(goal, guide=_NEAR_TIE, toll=_TOLL * byte_cycles if has_toll else 0)


def _finalists(scored: _Scored, guide: float) -> _Scored:
    """The estimates are exact only for tiles that divide, so the best of those is always kept."""
    even = np.where(scored[_EVEN], scored[_MAIN] + guide * scored[_MINOR], np.inf)
    return np.hstack([_best(scored, _FINALISTS, guide), scored[:, [even.argmin()]][:, : int(scored[_EVEN].any())]])


def search(
    space: SearchSpace, goal: Goal, exhaustive: int = EXHAUSTIVE, seeds: Seeds | None = None, floor: float | None = None
) -> Outcome:
    """It starts from `seeds`, and adds its results to them. It stops soon once the objective is near `floor`."""
    if (candidates := size_of(space)) <= max(exhaustive, 1):
        batches = (_finalists(_score(space, genes, goal), goal.guide) for genes in enumerated(space, 4096))
        best = survivors = _finalists(np.hstack(list(batches)), goal.guide)
    else:
        if floor is None:
            bound = lower_bound(space.workload, space.machine)
            floor = goal.value(bound.cycles + space.machine.target.startup, bound.energy)
        slack = 1 + 0.005 * math.sqrt(len(space.workload.statements))
        best, pools, candidates = _evolve(space, goal, seeds, math.log(slack * floor + 1e-9))
        survivors = np.hstack([best, pools[:, ::_PARENTS]])
    main, _, _, cycles, energy, moved, *held = best[: len(best) - space.rows, 0].tolist()
    if seeds and main < _ILLEGAL:
        seeds.remember(space, _genes(survivors, space))
    estimate = math.exp(main) if main < _ILLEGAL else math.inf
    return Outcome(_genes(best, space), estimate, candidates, cycles, energy, moved, held)


def _selected(pools: _Scored | None, brood: _Scored, guide: float) -> _Scored:
    """For each island in turn, the best of its parents and its part of the brood. Equal scores count once."""
    islands, scored = len(_SLOPES), brood if pools is None else np.hstack([brood, pools])
    columns = np.arange(scored.shape[1])
    columns = np.hstack([part.reshape(islands, -1) for part in np.split(columns, [brood.shape[1]])])
    scores = scored[_MAIN, columns] + (guide + np.array(_SLOPES))[:, None] * scored[_MINOR, columns]
    order = scores.argsort(1, kind="stable")
    is_repeated = np.diff(np.take_along_axis(scores, order, 1), prepend=-np.inf) == 0
    order = np.take_along_axis(order, is_repeated.argsort(1, kind="stable")[:, :_PARENTS], 1)
    return scored.take(np.take_along_axis(columns, order, 1).ravel(), 1)


def _evolve(space: SearchSpace, goal: Goal, seeds: Seeds | None, near: float) -> tuple[_Scored, _Scored, int]:
    """Gives the finalists, the last parents and the number of candidates."""
    breeder, islands = Breeder(space, 0), len(_SLOPES)
    is_seeded = seeds is not None and seeds.knows(space.workload)
    genes = breeder.random(_BATCH if is_seeded else 2 * _BATCH)
    if seeds:
        planted = genes[:, 1 : _BATCH * 7 // 8]
        if distinct := seeds.plant(space, planted):
            is_repeated = np.arange(planted.shape[1]) >= distinct
            odds = np.where(is_repeated, 0.4 / len(space.workload.statements), 0)
            breeder.respread(planted, 0.9 if space.is_concurrent else odds)
            breeder.mutate(planted, np.where(is_repeated, 0.7, 0))
    # Each island gets candidates of every kind.
    start = _score(space, genes.take(np.arange(genes.shape[1]).reshape(-1, islands).T.ravel(), 1), goal)
    pools, best, candidates = _selected(None, start, goal.guide), _finalists(start, goal.guide), genes.shape[1]
    patience, stale = goal.effort * (4 + len(space.free) / 4), 0
    record = best[_MAIN, 0] + 0.02 * best[_MINOR, 0]
    for generation in range(math.ceil((4 if is_seeded else 8) * max(patience, 1.5))):
        # Next to the floor, only the tie-breaker is left to improve.
        allowed = patience / 3 if best[_MAIN, 0] < near else patience if best[_MAIN, 0] < _ILLEGAL else max(patience, 4)
        is_hopeless = is_seeded and len(space.workload.statements) > 1 and best[_MAIN, 0] >= _ILLEGAL
        if stale >= allowed or (is_hopeless and generation >= allowed):
            break
        brood = _score(space, breeder.offspring(_genes(pools, space), islands, _BATCH), goal)
        pools, candidates = _selected(pools, brood, goal.guide), candidates + _BATCH
        best = _finalists(np.hstack([best, _finalists(brood, goal.guide)]), goal.guide)
        reached = best[_MAIN, 0] + 0.02 * best[_MINOR, 0]
        stale, record = (0, reached) if reached < record - goal.tolerance else (stale + 1, record)
    return best, pools, candidates


def _rank(simulation: Simulation, goal: Goal) -> float:
    traffic = (level.moved_bytes for level in simulation.levels)
    minor = _tie_breaker(goal, simulation.machine, simulation.cycles, simulation.energy, traffic)
    cycles = simulation.cycles + goal.toll * simulation.levels[0].moved_bytes
    return math.log(max(goal.value(cycles, simulation.energy), 1e-9)) + goal.guide * float(minor)


def settle(space: SearchSpace, finalists: Genes, goal: Goal) -> Found | tuple[Problem, ...]:
    """The finalist that the simulator likes best, or what is wrong with the first."""
    genes = finalists.copy()
    costs, legal, reasons = evaluate(space, genes, goal.rules), [], []
    faults = [(what, np.broadcast_to(ratio, genes.shape[1])) for what, ratio in _enforced_faults(costs, goal)]
    estimates = goal.value(costs.cycles, costs.energy)
    for mapping, column in {space.mapping(genes[:, x], costs.steps[:, x]): x for x in range(genes.shape[1])}.items():
        # The simulator finds faults of capacity and of arrays again, with the figures.
        broken = [what for what, ratio in faults if ratio[column] > 1 + 1e-12]
        asked = [what for what in broken if what.startswith(("the constraint", "the factor", "the single"))]
        try:
            built = build(space.workload, mapping, space.machine)
        except TilewrightError as error:
            reasons.append(error.problems)
            continue
        simulation = simulate_mapping(space.workload, built, space.machine, goal.rules, goal.code_costs)
        if problems := (*simulation.enforced(goal.unchecked), *(Problem(f"{what} cannot be met") for what in asked)):
            reasons.append(problems)
        else:
            legal.append(Found(built, simulation, genes[:, column], costs.steps[:, column]))
            # The finalists come best first, so one that lives up to its estimate will not be beaten by much.
            is_as_good = goal.value(simulation.cycles, simulation.energy) <= estimates[column] * (1 + goal.tolerance)
            if is_as_good or (space.machine.is_processor and len(legal) == _COMPILED_FINALISTS):
                break
    return min(legal, key=lambda found: _rank(found.simulation, goal)) if legal else reasons[0]
