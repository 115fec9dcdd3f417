"""Maps a whole workload: which statements form groups, which tensors stay on chip between those, and each one's loops.

Every statement is first mapped alone. A group in any other situation starts with a guess at its cost. The cheapest
plan is found, its guesses are replaced by searches, and that repeats for a few rounds, each less hopeful than the last.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from tilewright.choose.mapper.batch import evaluate
from tilewright.choose.mapper.bounds import lower_bound
from tilewright.choose.mapper.build import Built, build, joined, simulate_mapping
from tilewright.choose.mapper.floors import demand_of
from tilewright.choose.mapper.nearest import nothing_fits
from tilewright.choose.mapper.search import EXHAUSTIVE, Found, Goal, Outcome, search, settle, with_near_ties
from tilewright.choose.mapper.seeds import Seeds
from tilewright.choose.mapper.space import SearchSpace
from tilewright.choose.mapper.templates import Arrangement, template
from tilewright.core.diagnostics import Problem
from tilewright.core.progress import tracked
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import Constraint, OpSpec
from tilewright.kernel.workload import Workload
from tilewright.plan.guesses import Figures, Guesses, Prices, Reach, has_halo
from tilewright.plan.pieces import pieces_of
from tilewright.plan.residence import Piece, Residence, Situation

_ROUNDS: Sequence[tuple[float, Reach]] = ((0.5, "in turn"), (0.6, "any"), (0.7, "any"), (0.8, "any"), (0.9, "any"))
"""Each round's doubt and reach. A guess is its floor plus that share of what searches have found above the floors."""
_COMPILED_ROUNDS: Sequence[tuple[float, Reach]] = ((0.9, "alone"), (1, "any"), (1, "any"))
"""A processor's finalists are compiled, which takes long, and its estimates for fused statements are poor."""
_WORTHWHILE = 0.002
"""After the first round, a search must promise this share of the whole cost."""


@dataclass(slots=True, eq=False)
class _Trial:
    """The result of one search."""

    room: float
    arrangement: Arrangement
    outcome: Outcome | None = None
    """It stays None for a statement with fixed loops."""
    figures: Figures | None = None
    """It is None if nothing legal was found."""
    needed: float = 0
    """The bytes that its mapping takes at the level where tensors stay."""
    found: Found | None = None
    """Once the simulator has confirmed it, for the group `owner`."""
    owner: Piece | None = None


class NetworkMapper:
    def __init__(
        self, workload: Workload, machine: Machine, goal: Goal, constraints: Sequence[Constraint], fuse: bool
    ) -> None:
        self._workload, self._machine, self._constraints = workload, machine, constraints
        self._goal = with_near_ties(goal, workload, machine)
        self._residence = Residence(workload, machine, constraints, fuse)
        self._pieces = pieces_of(workload, machine, constraints, fuse)
        self._alone = [Situation(pieces[0], frozenset(), self._residence.capacity) for pieces in self._pieces.values()]
        self._repeats = Counter(piece.shape for pieces in self._pieces.values() for piece in pieces)
        self._trials: dict[Hashable, list[_Trial]] = defaultdict(list)
        self._weights = {x.piece.kinds[0]: lower_bound(x.piece.group, machine).cycles + 1e-9 for x in self._alone}
        """For each kind of statement, its cost alone. Until that is known, it is the bound on its cycles."""
        self._seeds, self._prices = Seeds(), Prices(1, 0, 0)
        self.candidates = self._work = 0
        """The work counts each candidate once for each of its statements."""

    def run(self) -> Built:
        guesses, limit = self._map_alone(), math.inf
        margin = _WORTHWHILE / max(self._goal.effort, 0.5)
        for number, (doubt, reach) in enumerate(_COMPILED_ROUNDS if self._machine.is_processor else _ROUNDS):
            has_searched = self._improve(guesses, doubt, margin if number else 0, reach)
            limit = min(limit, (3 if reach == "alone" else 1.5) * self._work)
            if (number and not has_searched) or self._work > limit:
                break
        plan: list[tuple[Situation, _Trial]] = []
        for attempt in itertools.count():
            # A search or the simulator may have disappointed, and left the plan with a gap that is simple to fill.
            if attempt < 2:
                self._improve(guesses, 1, 5 * margin, "outermost")
            plan = self._best_plan()
            waiting = {trial: x for x, trial in sorted(plan, key=lambda pair: -pair[0].room) if not trial.found}
            if not sum(not self._confirm(situation, trial) for trial, situation in waiting.items()):
                break
        level = self._machine.levels[self._residence.level].name
        workload = self._workload.holding({name: level for situation, _ in plan for name in situation.kept})
        return joined(workload, [self._built(*pair) for pair in plan])

    def _map_alone(self) -> Guesses:
        """Gives each kind of statement a mapping through main memory, the largest first, and sets the prices."""
        kinds, demands = {x.piece.kinds[0]: x for x in reversed(self._alone)}, {}
        order = sorted(kinds, key=lambda x: (-self._weights[x] * self._repeats[kinds[x].piece.shape], x))
        for kind in tracked(order, "Mapping statements"):
            trial = self._attempt(situation := kinds[kind], Arrangement(), None)
            if not trial.found and (not trial.figures or self._machine.is_processor):
                self._confirm(situation, trial)
            self._trials[situation.key].append(trial)
            if trial.outcome:
                costs = evaluate(
                    self._space(situation, Arrangement()), trial.outcome.finalists.copy(), self._goal.rules
                )
                demands[kind] = demand_of(situation.piece.group, self._machine, costs)
        every = (self._trials[x.key][0].figures or () for x in self._alone)
        cycles, energy, moved = map(sum, zip(*every, strict=True))
        self._prices = Prices.near((cycles, energy, moved), self._goal, self._machine)
        self._weights = {kind: self._known(situation) + 1e-12 for kind, situation in kinds.items()}
        guesses = Guesses(self._machine, self._constraints, self._residence, self._prices, demands, self._weights)
        for situation in kinds.values():
            guesses.learn(situation, Arrangement(), self._known(situation))
        return guesses

    def _cost(self, trial: _Trial | None) -> float:
        return self._prices.cost(trial.figures) if trial and trial.figures else math.inf

    def _trial(self, situation: Situation) -> _Trial | None:
        fitting = (x for x in self._trials.get(situation.key, ()) if x.needed <= situation.room)
        return min(fitting, key=self._cost, default=None)

    def _known(self, situation: Situation) -> float:
        return self._cost(self._trial(situation))

    def _is_searched(self, situation: Situation) -> bool:
        """Whether another search, with this situation's room, would hardly find anything new."""
        room, trials = situation.room, self._trials.get(situation.key, ())
        return any(x.room == room or (1.5 * x.room >= room and x.needed <= room) for x in trials)

    def _best_plan(self) -> list[tuple[Situation, _Trial]]:
        cost, plan = self._residence.cheapest(self._pieces, self._known, self._residence.obvious)
        other_cost, other = self._residence.cheapest(self._pieces, self._known)
        return [(x, trial) for x in (other if other_cost < 0.98 * cost else plan) if (trial := self._trial(x))]

    def _improve(self, guesses: Guesses, doubt: float, margin: float, reach: Reach) -> bool:
        """Searches the guesses in the plan that looks cheapest, and says whether there were any."""

        @functools.cache
        def price(situation: Situation) -> float:
            known, repeats = self._known(situation), self._repeats[situation.piece.shape]
            if self._is_searched(situation):
                return known
            return min(known, guesses.cost(situation, doubt, reach) + margin / repeats)

        plan = self._residence.cheapest(self._pieces, price, self._residence.obvious)[1]
        waiting = [x for x in plan or self._residence.cheapest(self._pieces, price)[1] if price(x) < self._known(x)]
        for situation in tracked(waiting, "Mapping groups"):
            if not self._is_searched(situation):
                self._search(guesses, situation)
        return bool(waiting)

    def _search(self, guesses: Guesses, situation: Situation) -> None:
        """Tries the arrangements from the outermost level inward, while they promise enough."""
        floors, goal, tried = guesses.floors(situation), self._goal, list[_Trial]()
        margin = _WORTHWHILE / max(goal.effort, 0.5) / self._repeats[situation.piece.shape]
        hopes = {x: self._prices.cost(floors[x]) + (margin / 4 if x.is_staged else 0) for x in floors}
        for arrangement in sorted(floors, key=lambda x: (x.home, hopes[x])):
            best = min(tried, key=self._cost, default=None)
            # What does not fit or pay at one level will not in the smaller ones inside it.
            is_deeper = tried and arrangement.home > tried[-1].arrangement.home
            if best and is_deeper and (not best.figures or best.arrangement.home < tried[-1].arrangement.home):
                break
            if hopes[arrangement] + margin < self._cost(best):
                cycles, energy, moved = floors[arrangement]
                tried.append(self._attempt(situation, arrangement, goal.value(cycles + goal.toll * moved, energy)))
        # The estimates are poor for a processor's code, and for work that is repeated under a window.
        if self._machine.is_processor or has_halo(situation.piece.group):
            tried = [min(tried, key=self._cost)]
            if tried[0].figures and not tried[0].found:
                self._confirm(situation, tried[0])
        for trial in tried:
            self._trials[situation.key].append(trial)
            guesses.learn(situation, trial.arrangement, self._cost(trial))

    def _surroundings(self, situation: Situation) -> tuple[Workload, Machine]:
        """The group with its tensors in their places, and the machine without the room that other tensors take."""
        level, target = self._residence.level, self._machine.target
        group = situation.piece.group.holding(dict.fromkeys(situation.kept, self._machine.levels[level].name))
        if situation.room == self._residence.capacity:
            return group, self._machine
        memories = (replace(x, size=int(situation.room)) if p == level else x for p, x in enumerate(target.memories))
        return group, replace(self._machine, target=replace(target, memories=tuple(memories)))

    def _space(self, situation: Situation, arrangement: Arrangement) -> SearchSpace:
        group, machine = self._surroundings(situation)
        spec = template(group, arrangement, machine, self._constraints)
        return SearchSpace(group, spec, machine, self._constraints, open_ended=True)

    def _attempt(self, situation: Situation, arrangement: Arrangement, least: float | None) -> _Trial:
        """A group's effort follows its share of the whole, whatever the others have taken."""
        piece, trial = situation.piece, _Trial(situation.room, arrangement)
        if piece.group.statements[0].fixed is not None:
            self._settle(situation, trial)
            return trial
        whole = sum(self._weights[x.piece.kinds[0]] for x in self._alone)
        share = min(1, sum(self._weights[kind] for kind in piece.kinds) * self._repeats[piece.shape] / whole)
        attention = min(1, max(0.1, 1.2 * math.sqrt(share))) / math.sqrt(len(piece.kinds))
        attention *= 0.5 + share / 2 if self._seeds.knows(piece.group) else 1
        tolerance = min(0.03, max(self._goal.tolerance, 5e-4 / (share * self._goal.effort + 1e-9)))
        goal = replace(self._goal, effort=self._goal.effort * attention, tolerance=tolerance)
        exhaustive = int(EXHAUSTIVE * min(1, max(0.03, 2 * share)))
        trial.outcome = outcome = search(self._space(situation, arrangement), goal, exhaustive, self._seeds, least)
        self.candidates += outcome.candidates
        self._work += outcome.candidates * len(piece.kinds)
        if math.isfinite(outcome.estimate):
            trial.figures = outcome.cycles - self._machine.target.startup, outcome.energy, outcome.main_memory_bytes
            trial.needed = min(outcome.held[self._residence.level], situation.room)
        return trial

    def _settle(self, situation: Situation, trial: _Trial) -> tuple[Problem, ...] | None:
        """Puts the simulator's figures in place of the trial's estimates, or gives what is wrong with it."""
        found: Found | tuple[Problem, ...]
        if trial.outcome:
            found = settle(self._space(situation, trial.arrangement), trial.outcome.finalists, self._goal)
        else:
            group, machine = self._surroundings(situation)
            built = build(group, OpSpec(group.statements[0].name), machine)
            result = simulate_mapping(group, built, machine, self._goal.rules, self._goal.code_costs)
            found = result.enforced(self._goal.unchecked) or Found(built, result)
        if not isinstance(found, Found):
            return found
        trial.found, trial.owner, result = found, situation.piece, found.simulation
        trial.figures = result.cycles - self._machine.target.startup, result.energy or 0, result.levels[0].moved_bytes
        trial.needed = min(result.levels[self._residence.level].occupied_bytes, situation.room)
        return None

    def _confirm(self, situation: Situation, trial: _Trial) -> bool:
        """Whether the trial is legal, and about as good as it was estimated to be."""
        estimate, failures = self._cost(trial), self._settle(situation, trial)
        if failures is None:
            return self._cost(trial) <= 1.02 * estimate
        if trial.room > situation.room:
            trial.needed = situation.room + 1
        elif situation == self._alone[situation.piece.first]:
            raise nothing_fits(situation.piece.group, None, self._machine, self._goal, self._constraints, failures)
        else:
            trial.figures = None
        return False

    def _built(self, situation: Situation, trial: _Trial) -> Built:
        assert trial.found
        if trial.owner is situation.piece:
            return trial.found.built
        space = self._space(situation, trial.arrangement)
        return build(space.workload, space.mapping(trial.found.genes, trial.found.steps), space.machine)
