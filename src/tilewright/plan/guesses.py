"""Guesses what a group will cost before it is searched: its floor, and some of what others have cost above theirs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

from tilewright.choose.mapper.floors import Demand, floor, least_fused_bytes
from tilewright.choose.mapper.places import accesses_of
from tilewright.choose.mapper.search import Goal
from tilewright.choose.mapper.templates import Arrangement, arrangements
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import Constraint
from tilewright.kernel.workload import Workload
from tilewright.plan.residence import Residence, Situation

Figures = tuple[float, float, float]
"""Cycles, energy, and bytes of main memory."""
Reach = Literal["alone", "outermost", "in turn", "any"]
"""What a guess counts on: no fusion, fusion at the outermost level, fusion at any level, or concurrency as well."""


class Prices(NamedTuple):
    """The objective is no sum over the groups, but near a workload's totals it changes as this weighted sum does."""

    cycle: float
    energy: float
    byte: float

    @staticmethod
    def near(totals: Figures, goal: Goal, machine: Machine) -> Prices:
        """The totals cost about 1."""
        tie = max(goal.guide, 1e-4)
        latency = (1, tie, 0) if machine.has_energy else (1, 0, tie)
        weights = {"latency": latency, "energy": (tie, 1, 0), "edp": (0.5, 0.5, 0)}[goal.objective]
        cycle, energy, byte = (weight / max(total, 1e-9) for weight, total in zip(weights, totals, strict=True))
        return Prices(cycle, energy, byte + cycle * goal.toll)

    def cost(self, figures: Figures) -> float:
        return self.cycle * figures[0] + self.energy * figures[1] + self.byte * figures[2]


class Guesses:
    """`demands` and `weights` are by kind of statement. A weight is the cost of that statement alone."""

    def __init__(
        self,
        machine: Machine,
        constraints: Sequence[Constraint],
        residence: Residence,
        prices: Prices,
        demands: Mapping[int, Demand],
        weights: Mapping[int, float],
    ) -> None:
        self._machine, self._constraints, self._residence = machine, constraints, residence
        self._prices, self._demands, self._weights = prices, demands, weights
        self._floors: dict[Hashable, list[tuple[Arrangement, Figures, float]]] = {}
        self._excess: dict[int, float] = {}

    def floors(self, situation: Situation) -> dict[Arrangement, Figures]:
        """The best figures to hope for, in each arrangement that might fit."""
        piece, group, level = situation.piece, situation.piece.group, self._residence.level
        if group.statements[0].fixed is not None:
            return {Arrangement(): (0, 0, 0)}
        if situation.key not in self._floors:
            known = self._floors[situation.key] = []
            tensors = [[name for name, _, _ in accesses_of(x)] for x in group.statements]
            for each in arrangements(group, piece.timing, self._machine, self._constraints):
                memory, homes = self._machine.levels[each.home], dict.fromkeys(situation.kept, level)
                homes |= {x.target.buffer: each.home for x in group.statements[:-1] if each.home}
                fused = least_fused_bytes(group, memory) if each.home else 0
                if fused <= (memory.size or math.inf):
                    figures = floor([self._demands[x] for x in piece.kinds], tensors, homes, each, self._machine)
                    needed = self._residence.size(situation.kept) + (fused if each.home == level else 0)
                    known.append((each, figures, needed))
        return {each: figures for each, figures, needed in self._floors[situation.key] if needed <= situation.room}

    def learn(self, situation: Situation, arrangement: Arrangement, cost: float) -> None:
        """Shares out among a group's statements what it costs above its floor."""
        kinds, floors = situation.piece.kinds, self.floors(situation)
        if math.isfinite(cost) and situation.piece.group.statements[0].fixed is None and arrangement in floors:
            excess = max(0, cost - self._prices.cost(floors[arrangement])) / sum(self._weights[x] for x in kinds)
            for kind in kinds:
                self._excess[kind] = min(self._excess.get(kind, math.inf), excess * self._weights[kind])

    def cost(self, situation: Situation, doubt: float, reach: Reach) -> float:
        """`doubt` is the share of the excess that is expected to remain."""
        piece = situation.piece
        floors = self.floors(situation) if reach != "alone" or len(piece.kinds) == 1 else {}
        outermost = min((x.home for x in floors), default=0)
        usable = [x for x in floors if reach == "any" or x.timing == "sequence"]
        usable = [x for x in usable if reach != "outermost" or x.home == outermost]
        if not usable:
            return math.inf
        least = min(self._prices.cost(floors[x]) for x in usable)
        risk = 0.003 * (len(piece.kinds) - 1) + (0.1 if has_halo(piece.group) else 0)
        return (least + doubt * sum(self._excess.get(kind, 0) for kind in piece.kinds)) * (1 + risk)


def has_halo(group: Workload) -> bool:
    """Whether a window slides over a fused tensor, whose producer then repeats work."""
    fused = (axes for x in group.statements[1:] for name, axes, _ in accesses_of(x)[:-1] if name in group.writers)
    return any(len(axis.subscript) > 1 or axis.spread for axes in fused for axis in axes)
