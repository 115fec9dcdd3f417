"""Cuts a workload into groups and chooses the tensors that stay on chip between them, both at once.

It is a shortest path. A state is a place between two statements, with the tensors that are on chip there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilewright.choose.mapper.templates import may_stay
from tilewright.choose.mapper.zeros import whole_bytes
from tilewright.cost.copies import scratchpad_of
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import Constraint
from tilewright.kernel.workload import Workload

_STATES = 10
"""At each place, the search goes on from the cheapest few states, and from the emptiest."""
_AMPLE = 4
"""Tensors that together take no more than one part in so many of the level stay there without question."""


@dataclass(frozen=True, eq=False)
class Piece:
    """Neighbouring statements that could be one group."""

    first: int
    group: Workload
    timing: Literal["sequence", "parallel", "pipeline"]
    kinds: tuple[int, ...]
    """A number for each statement, which those share that differ only in names."""
    shape: int
    """The same for the whole piece. Pieces of one shape share their searches."""

    @property
    def stop(self) -> int:
        return self.first + len(self.group.statements)


class Situation(NamedTuple):
    """A piece as a plan has it."""

    piece: Piece
    kept: frozenset[str]
    """Its operands and results that are on chip."""
    room: float
    """The bytes that it may use there, for those and for its tiles. Tensors for later groups have the rest."""

    @property
    def key(self) -> Hashable:
        """Situations with one key differ only in names and in their room."""
        return self.piece.shape, tuple(name in self.kept for name in self.piece.group.tensors)


class Residence:
    """The level at which tensors can stay between groups, and the tensors that can."""

    def __init__(self, workload: Workload, machine: Machine, constraints: Sequence[Constraint], allowed: bool) -> None:
        self._count, self.level = len(workload.statements), _level(workload, machine) if allowed else 0
        memory, position = machine.levels[self.level], {x: p for p, x in enumerate(workload.statements)}
        self.capacity = memory.size if self.level and memory.size else math.inf
        self._bytes: dict[str, float] = {}
        self._spans: dict[str, range] = {}
        for name, writers in workload.writers.items() if self.level else ():
            users = (*writers, *workload.readers[name])
            can_stay = all(may_stay(name, user, self.level, machine, constraints) for user in users)
            if can_stay and workload.is_internal(name) and workload.readers[name]:
                self._bytes[name] = whole_bytes(name, self.level, workload, machine)
                self._spans[name] = range(position[writers[0]], max(position[user] for user in users) + 1)
        self.obvious, taken = set[str](), [0.0] * self._count
        for name in sorted(self._bytes, key=self._bytes.__getitem__):
            if max(taken[p] for p in self._spans[name]) + self._bytes[name] <= self.capacity / _AMPLE:
                self.obvious.add(name)
                for p in self._spans[name]:
                    taken[p] += self._bytes[name]

    def size(self, tensors: Collection[str]) -> float:
        return math.fsum(self._bytes[name] for name in tensors)

    def _choices(self, piece: Piece, forced: Collection[str]) -> Iterator[frozenset[str]]:
        """The piece's results that might stay. Of several, either all stay or none does."""
        new = frozenset(x for x in piece.group.outputs if x in self._spans and self._spans[x].start >= piece.first)
        return iter(dict.fromkeys((new, new.intersection(forced))))

    def cheapest(
        self, pieces: Mapping[int, Sequence[Piece]], price: Callable[[Situation], float], forced: Collection[str] = ()
    ) -> tuple[float, list[Situation]]:
        """`pieces` are listed by their first statement. The cost is infinite if there is no way."""
        paths: list[dict[frozenset[str], tuple[float, tuple[Situation, ...]]]] = [{} for _ in range(self._count + 1)]
        paths[0][frozenset()] = 0, ()
        for first, states in enumerate(paths[:-1]):
            ranked = sorted(states, key=lambda live: states[live][0])
            for live in dict.fromkeys([*ranked[:_STATES], *sorted(ranked, key=self.size)[:1]]):
                for piece, held in ((x, live | new) for x in pieces[first] for new in self._choices(x, forced)):
                    if self.size(held) >= self.capacity:
                        continue
                    kept = held.intersection(piece.group.tensors)
                    situation = Situation(piece, kept, self.capacity - math.ceil(self.size(held - kept)))
                    cost = states[live][0] + price(situation)
                    after = frozenset(name for name in held if piece.stop in self._spans[name])
                    if cost < paths[piece.stop].get(after, (math.inf,))[0]:
                        paths[piece.stop][after] = cost, (*states[live][1], situation)
        cost, path = paths[-1].get(frozenset(), (math.inf, ()))
        return cost, list(path)


def _level(workload: Workload, machine: Machine) -> int:
    """The outermost level on the chip that has one instance and takes results and operands alike, or else 0.

    A processor's caches decide for themselves, so there it can only be the scratchpad that the code uses.
    """
    for level, memory in enumerate(machine.levels[1:], 1):
        scratchpad = scratchpad_of(machine.target)
        is_managed = not machine.is_processor or (scratchpad is not None and scratchpad.name == memory.name)
        takes = (
            all(machine.can_keep(level, name, role) for role in ("inputs", "outputs")) for name in workload.writers
        )
        if memory.instances == 1 and is_managed and any(takes):
            return level
    return 0
