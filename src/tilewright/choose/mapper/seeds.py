"""Carries what one search has found about a statement into the next search that has it, or one like it.

A statement's tiles at the inner levels hardly depend on what it is fused with or on where its operands are, and
convolutions of different sizes like similar tiles. A search that starts from those needs a few generations.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from tilewright.choose.mapper.fusion import demands
from tilewright.choose.mapper.space import Genes, SearchSpace
from tilewright.kernel.workload import Workload, WorkloadStatement

_REMEMBERED = 4
"""Searches, for each kind of statement."""

_Choices = Mapping[Hashable, Genes]
"""For each choice that a statement's nest has, its value in some good candidates."""


def _family(statement: WorkloadStatement) -> Hashable:
    return tuple(statement.extents), statement.reduced


def _kind(statement: WorkloadStatement) -> Hashable:
    return statement.axes, tuple(load.indices for load in (*statement.loads, statement.target))


def _counterparts(group: Workload) -> dict[str, dict[str, str]]:
    """For each statement, which of its dimensions a loop over one of the last statement's dimensions cuts."""
    *producers, last = group.statements
    found = {last.name: {name: name for name in last.extents}}
    for statement in reversed(producers):
        found[statement.name] = {
            outer: name
            for name, _, read in demands(statement, group)
            for reader, index in read
            for outer, own in found[reader.name].items()
            if own in index.variables
        }
    return found


def _rows(space: SearchSpace, statement: WorkloadStatement) -> Iterator[tuple[Hashable, int, bool]]:
    """Each choice that bears on the statement, outermost first, with its row and whether others share it."""
    own, count = _counterparts(space.workload)[statement.name], len(space.slots)
    tensors = [load.buffer for load in (statement.target, *statement.loads)]
    for part in (part for part in space.parts() if statement.name in part.statements):
        is_shared = len(part.statements) > 1
        for loop in part.slots:
            split = space.slots[loop].split
            if name := own.get(split.dimension) if is_shared else split.dimension:
                yield ("factor", part.level, split.binding, name), loop, is_shared
                if loop in space.ordered:
                    yield ("rank", part.level, name), count + loop, is_shared
        for tensor, row in part.keeps.items():
            if tensor in tensors:
                yield ("keep", part.level, tensors.index(tensor)), row, is_shared


class Seeds:
    """Good nests from earlier searches on one machine, the latest first."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[_Choices]] = {}

    def knows(self, group: Workload) -> bool:
        return all(_family(statement) in self._known for statement in group.statements)

    def remember(self, space: SearchSpace, genes: Genes) -> None:
        for statement in space.workload.statements:
            choices: dict[Hashable, Genes] = {}
            for choice, row, _ in _rows(space, statement):
                # A fused statement has loops of its own at the level of the shared ones.
                is_repeated = choice in choices and 0 <= row < len(space.slots)
                choices[choice] = choices[choice] * genes[row] if is_repeated else genes[row]
            for key in (_kind(statement), _family(statement)) if choices else ():
                self._known[key] = [choices, *self._known.get(key, ())][:_REMEMBERED]

    def plant(self, space: SearchSpace, genes: Genes) -> int:
        """Writes known nests over random candidates. It returns how many come first and differ from each other.

        The statement with the most work sets the shared loops, except in the second half, where they stay random.
        """
        columns, distinct = np.arange(genes.shape[1]), 0
        for position, statement in enumerate(sorted(space.workload.statements, key=lambda x: x.points)):
            known = [*self._known.get(_kind(statement), ()), *self._known.get(_family(statement), ())]
            known = list({id(choices): choices for choices in known}.values())
            if not known:
                continue
            widths = [len(next(iter(choices.values()))) for choices in known]
            distinct, seen = max(distinct, sum(widths)), set()
            # At first all statements take the same candidate, so that one that was found for this group stays whole.
            picks = (columns + position * (columns // sum(widths))) % sum(widths)
            for choice, row, is_shared in _rows(space, statement):
                parts = [x.get(choice, np.ones(width)) for x, width in zip(known, widths, strict=True)]
                values, end = np.concatenate(parts)[picks], len(columns) // 2 if is_shared else None
                if 0 <= row < len(space.slots):
                    values = np.ones_like(values) if choice in seen else np.minimum(values, space.slots[row].most)
                genes[row, :end] = values[:end]
                seen.add(choice)
        return distinct
