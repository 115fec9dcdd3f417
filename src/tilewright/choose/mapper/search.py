"""Searches one template: exhaustively if it is small, and otherwise by evolution from a fixed seed.

Budgets are counts of candidates and never seconds, so the result is the same on every machine. The best few are then
built as trees, and the simulator has the last word on them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tilewright.choose.mapper.batch import Costs, evaluate
from tilewright.choose.mapper.bounds import lower_bound
from tilewright.choose.mapper.build import Built, CodeCosts, build, simulate_mapping
from tilewright.choose.mapper.space import Genes, SearchSpace
from tilewright.choose.mapper.tiles import Values
from tilewright.choose.mapper.variation import Breeder, enumerated, size_of
from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.cost.simulate import Simulation
from tilewright.cost.traffic import Rules
from tilewright.hardware.machine import Machine

Objective = Literal["latency", "energy", "edp"]

EXHAUSTIVE = 60_000
"""A space of up to this many candidates is searched whole."""
_BATCH = 768
_PARENTS = 6
_SLOPES = (0, 0, 0.03, 0.1) * 3
"""For each island, more weight for the tie-breaker. Many mappings take the same time, and it tilts that plain."""
_LONG_RUN = 100_000
_NEAR_TIE = 0.02
"""In a long run of our own template, halving the tie-breaker is worth 1.4% of the objective."""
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

    def value(self, cycles: Values, energy: Values) -> Values:
        return cycles if self.objective == "latency" else energy if self.objective == "energy" else cycles * energy


@dataclass(frozen=True, slots=True)
class Found:
    built: Built
    simulation: Simulation


@dataclass(frozen=True, slots=True)
class Outcome:
    finalists: Genes
    """Best first. If none is legal, they are the nearest to it."""
    estimate: float
    """The objective's value for the first, or infinity if it is not legal."""
    candidates: int


@dataclass(frozen=True, slots=True)
class _Scored:
    genes: Genes
    main: Values
    """The logarithm of the objective, or for an illegal candidate, a great value that says how far off it is."""
    minor: Values
    even: Values

    def take(self, columns: Values) -> _Scored:
        return _Scored(self.genes[:, columns], self.main[columns], self.minor[columns], self.even[columns])

    def best(self, count: int, guide: float) -> _Scored:
        """Of candidates with the same score, only the first."""
        return self.take(np.unique(self.main + guide * self.minor, return_index=True)[1][:count])

    def __add__(self, other: _Scored) -> _Scored:
        parts = zip(
            (self.genes, self.main, self.minor, self.even),
            (other.genes, other.main, other.minor, other.even),
            strict=True,
        )
        return _Scored(*(np.concatenate(pair, -1) for pair in parts))


def _enforced_faults(costs: Costs, goal: Goal) -> Iterator[tuple[str, Values]]:
    waived = ("the capacity",) if "mem" in goal.unchecked else ()
    return ((what, ratio) for what, ratio in costs.faults.items() if not what.startswith(waived))


def _tie_breaker(goal: Goal, machine: Machine, cycles: Values, energy: Values, traffic: Iterable[Values]) -> Values:
    """As a logarithm. Without energy figures it is the traffic, of which main memory's counts most."""
    if goal.objective != "latency" or machine.has_energy:
        return np.log1p(energy if goal.objective == "latency" else cycles)
    return sum(np.log1p(moved) / 4**level for level, moved in enumerate(traffic))


def _score(space: SearchSpace, genes: Genes, goal: Goal) -> _Scored:
    costs = evaluate(space, genes, goal.rules)
    excess = sum((np.log(ratio) for _, ratio in _enforced_faults(costs, goal)), np.zeros(genes.shape[1]))
    main = np.log(np.maximum(goal.value(costs.cycles, costs.energy), 1e-9))
    minor = _tie_breaker(goal, space.machine, costs.cycles, costs.energy, costs.traffic)
    # Rounding hides the last bits of the logarithm, which differ between processors.
    main = np.where(excess > 1e-12, _ILLEGAL * (1 + excess) + main, main).round(11)
    return _Scored(genes, main, minor.round(6), costs.even)


def _guide(space: SearchSpace) -> float:
    """The weight of the tie-breaker."""
    steps = sum(statement.points for statement in space.workload.statements) / space.machine.units
    return _NEAR_TIE if space.open_ended and steps >= _LONG_RUN else 1e-9


def _finalists(scored: _Scored, guide: float) -> _Scored:
    """The estimates are exact only for tiles that divide, so the best of those is always kept."""
    return scored.best(_FINALISTS, guide) + scored.take(scored.even).best(1, guide)


def search(space: SearchSpace, goal: Goal, exhaustive: int = EXHAUSTIVE) -> Outcome:
    guide = _guide(space)
    if (candidates := size_of(space)) <= max(exhaustive, 1):
        batches = (_finalists(_score(space, genes, goal), guide) for genes in enumerated(space, 4096))
        best = _finalists(functools.reduce(operator.add, batches), guide)
    else:
        best, candidates = _evolve(space, goal, guide)
    return Outcome(best.genes, float(np.exp(best.main[0])) if best.main[0] < _ILLEGAL else np.inf, candidates)


def _evolve(space: SearchSpace, goal: Goal, guide: float) -> tuple[_Scored, int]:
    breeder, islands, share = Breeder(space, 0), len(_SLOPES), _BATCH // len(_SLOPES)
    start = _score(space, breeder.random(2 * _BATCH), goal)
    pools = [start.take(slice(p, None, islands)).best(_PARENTS, guide + slope) for p, slope in enumerate(_SLOPES)]
    best, generations, stale, record = _finalists(start, guide), 2, 0, np.inf
    patience = goal.effort * (4 + len(space.free) / 4)
    bound = lower_bound(space.workload, space.machine)
    near = math.log(1.005 * goal.value(bound.cycles + space.machine.target.startup, bound.energy) + 1e-9)
    # Next to the lower bound, only the tie-breaker is left to improve.
    while stale < patience / (3 if best.main[0] < near else 1) and generations < 8 * patience:
        parents = np.concatenate([pool.genes[:, np.arange(_PARENTS) % len(pool.main)] for pool in pools], 1)
        brood = _score(space, breeder.offspring(parents, islands, _BATCH), goal)
        for p, slope in enumerate(_SLOPES):
            pools[p] = (brood.take(slice(p * share, (p + 1) * share)) + pools[p]).best(_PARENTS, guide + slope)
        best, generations = _finalists(best + brood, guide), generations + 1
        reached = best.main[0] + 0.02 * best.minor[0]
        stale, record = (0, reached) if reached < record - 3e-3 else (stale + 1, record)
    return best, generations * _BATCH


def _rank(simulation: Simulation, goal: Goal, guide: float) -> float:
    traffic = (level.moved_bytes for level in simulation.levels)
    minor = _tie_breaker(goal, simulation.machine, simulation.cycles, simulation.energy, traffic)
    return math.log(max(goal.value(simulation.cycles, simulation.energy), 1e-9)) + guide * float(minor)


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
            legal.append(Found(built, simulation))
            # The finalists come best first, so one that lives up to its estimate will not be beaten by much.
            is_as_good = goal.value(simulation.cycles, simulation.energy) <= estimates[column] * (1 + 1e-9)
            if is_as_good or (space.machine.is_processor and len(legal) == _COMPILED_FINALISTS):
                break
    return min(legal, key=lambda found: _rank(found.simulation, goal, _guide(space))) if legal else reasons[0]
