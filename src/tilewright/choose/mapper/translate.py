"""Writes a mapping as steps, and checks on the way that it covers every iteration and keeps every dependence.

    temporal DRAM {m: by 4}             split('m', 4, 'm1', 'm');  compute_at('T', 'm1');  level('DRAM', ('m1',))
      scope                             store_in('T', 'L1');  scope('sequence', of=('T', 'O'), storage='handed')
        temporal L1 {p: 6}, op T        level('L1', ('p',), of=('T',))
        temporal L1 {m: 4, r: 3}, op O  distribute('m', of='O');  level('L1', ('m', 'r'), of=('O',))

A loop above a scope cuts the statements whose results leave it. The others compute what those need, halo included.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.choose.mapper.fusion import DOCS, declared_tensors, demands, held_tensors, leaders_of
from tilewright.core import scalar
from tilewright.core.diagnostics import TilewrightError
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.kernel.directive import ScheduleError
from tilewright.kernel.mapping import LoopSpec, OpSpec, ScopeSpec, Spec, TileSpec, operations, tiles_to, walk
from tilewright.kernel.workload import Workload
from tilewright.steps.binding import Bind
from tilewright.steps.levels import AtLevel, Enclose, StoreIn
from tilewright.steps.loops import Distribute, Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.sharing import ShareLoops
from tilewright.steps.step import Step, declared
from tilewright.steps.storage import ComputeAt


class Placed(NamedTuple):
    """A loop of the mapping. It cuts `length` iterations into parts of `size`."""

    name: str
    dimension: str
    size: int
    length: int
    binding: str

    @property
    def plain(self) -> LoopSpec:
        factor, left = divmod(self.length, self.size)
        return LoopSpec(self.dimension, None if left else factor, self.size if left else None, self.binding)


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What lies around a node of the mapping."""

    leaders: frozenset[str]
    """The statements that the loops here cut. The others follow their readers."""
    level: int | None = None
    outer: tuple[Placed, ...] = ()
    """The loops outside the nearest scope."""
    own: tuple[Placed, ...] = ()
    """The loops since that scope."""


class Translator:
    """`visit` adds a mapping's steps to `scheduled`. Without a machine, they name no levels and bind no loops."""

    def __init__(self, workload: Workload, target: Target, machine: Machine | None) -> None:
        self.workload, self.scheduled, self.machine = workload, Scheduled(workload.kernel, target), machine
        self.lengths = {x.name: dict(x.axes) for x in workload.statements}
        """For each statement, how much of each dimension is left inside the loops that have been placed."""
        self.pending = {x.name: [name for name, n in x.axes if n > 1] for x in workload.statements}
        """For each statement, the dimensions that still have a loop of their own."""
        self.started: set[str] = set()
        """The statements whose sums start in a nest of their own."""

    def translate(self, mapping: Spec) -> Spec:
        """Returns the mapping in its plainest form: no loop of one iteration, and a factor wherever parts are equal."""
        return self.visit(mapping, Surroundings(leaders_of(self.workload)))

    def note(self, spec: Spec) -> str:
        """What the cost model cites if the node does not fit the machine. Code that is to be printed has none."""
        return spec.where if self.machine else ""

    def visit(self, spec: Spec, around: Surroundings) -> Spec:
        if isinstance(spec, TileSpec):
            return self.tile(spec, around)
        return self.scope(spec, around) if isinstance(spec, ScopeSpec) else self.operation(spec, around)

    def apply(self, spec: Spec, *steps: Step) -> None:
        try:
            self.scheduled = self.scheduled.then(*steps)
        except ScheduleError as error:
            problems = (replace(x, where=spec.where, what=f"{x.where} {x.what}", docs=DOCS) for x in error.problems)
            raise TilewrightError(list(problems)) from None

    def loops_of(self, statement: str, reduced: bool) -> list[str]:
        """The statement's own loops over its result, or over its reduction."""
        summed = self.workload.by_name[statement].reduced
        return [self.workload.loop_names[name] for name in self.pending[statement] if (name in summed) == reduced]

    def operation(self, spec: OpSpec, around: Surroundings) -> Spec:
        for name, length in self.lengths[spec.name].items():
            if length > 1:
                raise _coverage(spec.name, name, 1, length, spec.where)
        return spec

    def tile(self, spec: TileSpec, around: Surroundings) -> Spec:
        level, inside = self.level_of(spec, around), operations(spec)
        leaders, loops = [name for name in inside if name in around.leaders], list[Placed]()
        for index in range(len(spec.splits)):
            if loop := self.cut(spec, index, leaders, (*around.outer, *around.own, *loops)):
                loops.append(loop)
        for name in leaders if loops else ():
            self._shape(spec, name, loops)
        for name in reversed(inside[:-1]) if loops else ():
            if name in leaders:
                self._share(spec, name, inside[-1], loops)
            else:
                self._compute_at(spec, name, inside[-1], loops[-1].name)
        name = self.machine.levels[level].name if self.machine else spec.level
        matters = loops or spec.bypass or (not spec.spatial and any(isinstance(x, ScopeSpec) for x in walk(spec)))
        if self.machine and (matters or self.note(spec)):
            names, of = tuple(loop.name for loop in loops), tuple(inside[-1:] if loops else inside)
            self.apply(spec, AtLevel(name, names, of, spec.bypass, spec.multicast, self.note(spec)))
        body = self.visit(spec.body, replace(around, level=level, own=(*around.own, *loops)))
        return replace(spec, level=name, splits=tuple(loop.plain for loop in loops), body=body) if matters else body

    def level_of(self, spec: TileSpec, around: Surroundings) -> int:
        level = self.machine.level(spec.level, spec.where) if self.machine else 0
        if self.machine and level < (around.level or 0):
            outer = self.machine.levels[around.level or 0].name
            raise TilewrightError(f"this tile of {spec.level} is inside one of {outer}, a deeper level", spec.where)
        return level

    def cut(self, spec: TileSpec, index: int, leaders: Sequence[str], around: Sequence[Placed]) -> Placed | None:
        """Works out one of the tile's loops. None if it has one iteration."""
        split, dimension = spec.splits[index], spec.splits[index].dimension
        cut = [name for name in leaders if dimension in self.lengths[name]]
        if not cut:
            _check_whole(split, spec, self.workload)
            return None
        length = self.lengths[cut[-1]][dimension]
        if (size := _size(spec, index, length, cut[-1])) >= length:
            return None
        for name in leaders:
            if self.lengths[name].get(dimension) != length:
                why = "covers another range of it" if name in cut else "has no such dimension"
                remedy = f"Move the loop below the scope, or {name} out of it."
                raise TilewrightError(f"the loop over {dimension} is around {name}, which {why}", spec.where, remedy)
            self.lengths[name][dimension] = size
        stem = self.workload.loop_names[dimension]
        taken = {*self.workload.tensors, *self.workload.loop_names.values(), *(loop.name for loop in around)}
        numbered = (f"{stem}{'_' if stem[-1].isdigit() else ''}{count}" for count in itertools.count(1))
        # A statement's own loop serves as its last. Above a scope, the other statements have loops of that name too.
        is_last = size == 1 and len(operations(spec)) == 1
        name = stem if is_last else next(name for name in numbered if name not in taken)
        return Placed(name, dimension, size, length, split.binding)

    def _shape(self, spec: TileSpec, statement: str, loops: Sequence[Placed]) -> None:
        """Cuts the loops off the statement's own, and puts them outside those."""
        steps, source = list[Step](), self.workload.by_name[statement]
        order = self.loops_of(statement, reduced=False)
        # Where two dimensions meet in one axis of a sum, the quick test accepts more orders without the sum's start.
        is_mixed = source.combiner and any(len(index.terms) > 1 for index in scalar.indices_of(source.target))
        if statement not in self.started and (is_mixed or any(loop.dimension in source.reduced for loop in loops)):
            self.started.add(statement)
            steps += [Distribute(name, statement) for name in order[:1]]
        if statement in self.started:
            order += self.loops_of(statement, reduced=True)
        for index, loop in enumerate(loops):
            own = self.workload.loop_names[loop.dimension]
            if loop.name == own:
                self.pending[statement].remove(loop.dimension)
            else:
                steps.append(Split(own, loop.size, loop.name, own, statement))
                order.insert(order.index(own), loop.name)
            if loop.binding and self.machine:
                steps.append(Bind(loop.name, loop.binding, statement))
            # The quick test of a new order can tell the parts of one split apart, but not those of two at once.
            unordered = {x.dimension for x in loops[: index + 1] if x.name in order}
            if index + 1 == len(loops) or loops[index + 1].dimension in unordered:
                placed = [x.name for x in loops[: index + 1] if x.name in order]
                rest = [name for name in order if name not in placed]
                steps += [Reorder((*placed, *rest), statement)] if order != placed + rest else []
                order = rest
        self.apply(spec, *steps)

    def _share(self, spec: TileSpec, statement: str, last: str, loops: Sequence[Placed]) -> None:
        try:
            self.apply(spec, ShareLoops(tuple(loop.name for loop in loops), statement, last))
        except TilewrightError:
            tensor, inside = self.workload.by_name[statement].target.buffer, operations(spec)
            over = ", ".join(dict.fromkeys(loop.dimension for loop in loops))
            reader = next((x.name for x in self.workload.readers[tensor] if x.name in inside), None)
            what = (
                f"the loops over {over} break the dependence of {reader} on {tensor}: it needs more of that than "
                f"{statement} has written in the same iteration"
                if reader
                else f"the loops over {over} are around {statement} and {last}, which cover other ranges of them"
            )
            raise TilewrightError(what, spec.where, f"Move the loops over {over} below the scope.", DOCS) from None

    def _compute_at(self, spec: TileSpec, name: str, last: str, loop: str) -> None:
        statement = self.workload.by_name[name]
        axes = {
            axis: dimension
            for dimension, axis, read in demands(statement, self.workload)
            if all(any(self.lengths[x.name][y] < x.extents[y] for y in index.variables) for x, index in read)
        }
        self.apply(spec, ComputeAt(statement.target.buffer, loop, last, tuple(axes)))
        shape = declared(self.scheduled.function, statement.target.buffer).shape
        self.lengths[name] |= {x: min(shape[axis], statement.extents[x]) for axis, x in axes.items()}

    def scope(self, spec: ScopeSpec, around: Surroundings) -> Spec:
        workload, machine, tensors = self.workload, self.machine, declared_tensors(spec, self.workload)
        holds = held_tensors(spec, around.level, workload, machine) if machine else dict(spec.holds)
        if machine:
            self.apply(spec, *(StoreIn(x, memory) for x, memory in holds.items()))
        if len(spec.children) > 1:
            parts = [tuple(operations(child)) for child in spec.children]
            whole = Enclose(spec.timing, sum(parts, ()), spec.storage, spec.synchronized, self.note(spec))
            self.apply(spec, *(Enclose(of=part) for part in parts if len(part) > 1), whole)
        leaders = around.leaders.union(workload.writers[tensor][0].name for tensor in tensors)
        inside = Surroundings(leaders, around.level, (*around.outer, *around.own))
        return replace(spec, children=tuple(self.visit(x, inside) for x in spec.children), holds=tuple(holds.items()))


def _check_whole(split: LoopSpec, spec: TileSpec, workload: Workload) -> None:
    """A loop over a dimension that only a fused producer has must leave it in one piece."""
    owner = next(x for name in operations(spec) if split.dimension in (x := workload.by_name[name]).extents)
    parts = -(-owner.extents[split.dimension] // split.size) if split.size else split.factor
    if parts != 1:
        reader = workload.readers[owner.target.buffer][0].name
        raise TilewrightError(
            f"the loop over {split.dimension} breaks the dependence of {reader} on {owner.target.buffer}: it "
            f"would run after each of {parts} parts of {owner.name}, and not after all of them",
            spec.where,
            f"Move the loop below the scope, into the tiles of {owner.name}.",
            DOCS,
        )


def _size(spec: TileSpec, index: int, length: int, statement: str) -> int:
    """A factor's parts are as long as the product of the factors inside it, as in Timeloop."""
    split = spec.splits[index]
    if split.size is not None:
        return split.size
    if not isinstance(split.factor, int):
        raise TilewrightError(f"the factor of {split.dimension} is unknown", spec.where, "Run 'map' to find it.")
    later = [*spec.splits[index + 1 :], *(x for tile in tiles_to(spec.body, statement) for x in tile.splits)]
    inner = [x.factor for x in later if x.dimension == split.dimension]
    known = [factor for factor in inner if isinstance(factor, int)]
    size = math.prod(known) if len(known) == len(inner) else -(-length // split.factor)
    if -(-length // size) != split.factor:
        raise _coverage(statement, split.dimension, size * split.factor, length, spec.where)
    return size


def _coverage(statement: str, dimension: str, covered: int, length: int, where: str) -> TilewrightError:
    gap = f"{length - covered:,} too few" if covered < length else f"{covered - length:,} too many"
    return TilewrightError(
        f"from here inward, the loops over {dimension} cover {covered:,} iterations and {statement} has "
        f"{length:,}: {gap}",
        where,
        "Change a factor. Only the last part of a dimension may be short.",
        DOCS,
    )
