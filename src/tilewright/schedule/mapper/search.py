"""Searches one template: exhaustively if it is small, and otherwise by evolution from a fixed seed.

Budgets are counts of candidates and never seconds, so the result is the same on every machine. The best few are then
built as trees, and the simulator has the last word on them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.cost.simulate import Simulation, simulate
from tilewright.cost.traffic import Rules
from tilewright.frontend.mapping.build import build
from tilewright.frontend.mapping.nodes import Spec
from tilewright.schedule.mapper.batch import Costs, evaluate
from tilewright.schedule.mapper.costing import enforced
from tilewright.schedule.mapper.space import Genes, Space
from tilewright.schedule.mapper.tiles import Values
from tilewright.schedule.mapper.variation import Breeder, enumerated, size_of

Objective = Literal["latency", "energy", "edp"]

EXHAUSTIVE = 60_000
"""A space of up to this many candidates is searched whole."""
_BATCH = 768
_PARENTS = 24
_GUIDES = (1e-9, 1e-9, 0.03, 0.1)
"""For each island, the weight of the tie-breaker. Many mappings take the same time, and it gives that plain a slope."""
_FINALISTS = 3
_ILLEGAL = 1e3


@dataclass(frozen=True, slots=True)
class Goal:
    objective: Objective = "latency"
    rules: Rules = field(default_factory=Rules)
    effort: float = 1
    """Scales the number of candidates."""
    unchecked: frozenset[str] = frozenset()

    def value(self, cycles: Values, energy: Values) -> Values:
        return cycles if self.objective == "latency" else energy if self.objective == "energy" else cycles * energy

    def rank(self, simulation: Simulation) -> tuple[float, ...]:
        moved = (level.moved_bytes for level in simulation.levels)
        return self.value(simulation.cycles, simulation.energy), simulation.cycles, simulation.energy or 0, *moved


@dataclass(frozen=True, slots=True)
class Found:
    mapping: Spec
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

    def best(self, count: int, guide: float = _GUIDES[0]) -> _Scored:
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
    waived = ("the capacity",) * ("mem" in goal.unchecked)
    return ((what, ratio) for what, ratio in costs.faults.items() if not what.startswith(waived))


def _score(space: Space, genes: Genes, goal: Goal) -> _Scored:
    costs = evaluate(space, genes, goal.rules)
    excess = sum((np.log(ratio) for _, ratio in _enforced_faults(costs, goal)), np.zeros(genes.shape[1]))
    main = np.log(np.maximum(goal.value(costs.cycles, costs.energy), 1e-9))
    minor = (
        costs.cycles if goal.objective != "latency" else costs.energy + 1 if space.machine.has_energy else costs.traffic
    )
    # Rounding hides the last bits of the logarithm, which differ between processors.
    main = np.where(excess > 1e-12, _ILLEGAL * (1 + excess) + main, main).round(11)
    return _Scored(genes, main, np.log(minor).round(6), costs.even)


def _finalists(scored: _Scored) -> _Scored:
    """The estimates are exact only for tiles that divide, so the best of those is always kept."""
    return scored.best(_FINALISTS) + scored.take(scored.even).best(1)


def search(space: Space, goal: Goal, exhaustive: int = EXHAUSTIVE) -> Outcome:
    best = _score(space, space.plainest(1), goal)
    if (candidates := size_of(space)) <= max(exhaustive, 1):
        for genes in enumerated(space, 4096):
            best = _finalists(best + _score(space, genes, goal))
    else:
        breeder, islands = Breeder(space, 0), len(_GUIDES)
        start = _score(space, breeder.random(2 * _BATCH), goal)
        pools = [start.take(slice(island, None, islands)).best(_PARENTS, guide) for island, guide in enumerate(_GUIDES)]
        best, candidates, stale, record = _finalists(start), 2 * _BATCH, 0, np.inf
        patience = goal.effort * (4 + len(space.free) / 4)
        while stale < patience and candidates < 12 * patience * _BATCH:
            parents = np.concatenate([pool.genes[:, np.arange(_PARENTS) % len(pool.main)] for pool in pools], 1)
            brood = _score(space, breeder.offspring(parents, islands, _BATCH), goal)
            for island, guide in enumerate(_GUIDES):
                own = brood.take(slice(island * _BATCH // islands, (island + 1) * _BATCH // islands))
                pools[island] = (own + pools[island]).best(_PARENTS, guide)
            best, candidates = _finalists(best + brood), candidates + _BATCH
            reached = best.main[0] + 0.02 * best.minor[0]
            stale, record = (0, reached) if reached < record - 2e-3 else (stale + 1, record)
    return Outcome(best.genes, float(np.exp(best.main[0])) if best.main[0] < _ILLEGAL else np.inf, candidates)


def settle(space: Space, finalists: Genes, goal: Goal) -> Found | tuple[Problem, ...]:
    """The finalist that the simulator likes best, or what is wrong with the first."""
    genes = finalists.copy()
    costs, legal, reasons = evaluate(space, genes, goal.rules), [], []
    faults = [(what, np.broadcast_to(ratio, genes.shape[1])) for what, ratio in _enforced_faults(costs, goal)]
    for mapping, column in {space.mapping(genes[:, x], costs.steps[:, x]): x for x in range(genes.shape[1])}.items():
        # The simulator finds faults of capacity and of arrays again, with the figures.
        broken = [what for what, ratio in faults if ratio[column] > 1 + 1e-12]
        asked = [what for what in broken if what.startswith(("the constraint", "the factor", "the single"))]
        try:
            built = build(space.workload, mapping, space.machine)
        except TilewrightError as error:
            reasons.append(error.problems)
            continue
        simulation = simulate(built.function, space.machine, goal.rules)
        if problems := (*enforced(simulation, goal.unchecked), *(Problem(f"{what} cannot be met") for what in asked)):
            reasons.append(problems)
        else:
            legal.append(Found(built.mapping, simulation))
    return min(legal, key=lambda found: goal.rank(found.simulation)) if legal else reasons[0]
