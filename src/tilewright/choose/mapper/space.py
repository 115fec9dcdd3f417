"""The choices that a template leaves open, as the rows of a matrix whose columns are candidates.

There is a row for the factor of each loop, one for its rank within its tile, and one for each yes-or-no choice.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tilewright.choose.mapper.constraints import dimensions_of, innermost_of, is_role, lists_tensor
from tilewright.choose.mapper.fusion import declared_tensors, home_level, leaders_of
from tilewright.cost.timing import word_bytes
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import FREE, Constraint, LoopSpec, OpSpec, ScopeSpec, Spec, operations
from tilewright.kernel.workload import Workload

Genes = npt.NDArray[np.float64]
RANKS = 64


@dataclass(slots=True)
class Slot:
    """One loop of the template."""

    split: LoopSpec
    level: int
    tile: int
    extent: int
    statements: tuple[str, ...]
    """The statements that it cuts."""
    fixed: int | None = None
    most: int = 0
    later: tuple[int, ...] | None = None
    """If it takes whatever the other loops over its dimension leave: those of them that are inside it."""
    step: int | None = None
    """The size of its parts, if the template settles that."""
    multiple: int = 1
    """What the size of its parts is rounded up to: the size that the template gives the next loop inside it."""
    arrays: tuple[int, ...] = ()
    """The spatial loops further in over the same dimension, for which it leaves enough."""

    @property
    def is_open(self) -> bool:
        """Whether the template gives it neither a factor nor a size."""
        return self.fixed is None and self.split.size is None


class Limit(NamedTuple):
    """A constraint's bounds on the product of some loops' factors."""

    loops: list[int]
    low: int
    high: int
    rule: str
    where: str


@dataclass(slots=True)
class TemplateNode:
    """A node of the template."""

    spec: Spec
    level: int
    statements: tuple[str, ...]
    children: list[TemplateNode] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    keeps: dict[str, int] = field(default_factory=dict)
    """The row that says whether a tile's level holds each tensor."""
    bypass: tuple[str, ...] = ()
    handed: int | None = None
    """The row that says whether a scope's children use the memory in turn."""
    homes: dict[str, int] = field(default_factory=dict)
    leaders: frozenset[str] = frozenset()
    """The statements that a tile's loops can cut. The others follow their readers."""


class SearchSpace:
    """With `open_ended`, the order of the loops, the bypassing and the storage of scopes are searched too.

    A `lenient` space also has the candidates whose factors break a constraint.
    """

    def __init__(
        self,
        workload: Workload,
        template: Spec,
        machine: Machine,
        constraints: Sequence[Constraint],
        open_ended: bool,
        lenient: bool = False,
    ) -> None:
        self.workload, self.machine, self.lenient = workload, machine, lenient
        self.resident = {name: machine.level(x.level) for name, x in workload.tensors.items() if x.level}
        """The level of each tensor that stays on chip between this group and another."""
        self._constraints, self.open_ended = constraints, open_ended
        self.slots: list[Slot] = []
        self.flags = 0
        self.chains: dict[tuple[str, str], list[int]] = {}
        """For each statement and dimension, the loops that cut it."""
        self._ranks: dict[int, int] = {}
        self._tiles = 0
        self.ordered: list[int] = []
        """The loops whose rank is free."""
        self.root = self._part(template, None, leaders_of(workload), self.resident, set())
        self.limits: list[Limit] = []
        self._constrain()
        self.ties: dict[str, list[int]] = {}
        for position, slot in enumerate(self.slots):
            if isinstance(slot.split.factor, str) and slot.split.factor != FREE:
                self.ties.setdefault(slot.split.factor, []).append(position)
        self._choose_remainders()
        self.free = [p for p, x in enumerate(self.slots) if x.is_open and x.later is None and x.most > 1]
        self.is_concurrent = any(isinstance(x.spec, ScopeSpec) and x.spec.timing != "sequence" for x in self.parts())
        self.rows = 2 * len(self.slots) + self.flags

    def _part(
        self, spec: Spec, outer: int | None, leading: frozenset[str], homes: Mapping[str, int], entered: set[int]
    ) -> TemplateNode:
        workload, inside = self.workload, tuple(operations(spec))
        if isinstance(spec, OpSpec):
            for name in workload.by_name[spec.name].extents:
                self.chains.setdefault((spec.name, name), [])
            return TemplateNode(spec, len(self.machine.levels), inside)
        if isinstance(spec, ScopeSpec):
            part = TemplateNode(spec, outer or 0, inside)
            part.handed = self._flag() if self.open_ended and spec.timing == "sequence" else None
            part.homes = {
                x: home_level(spec, x, outer, workload, self.machine) for x in declared_tensors(spec, workload)
            }
            leading = leading | {workload.writers[tensor][0].name for tensor in part.homes}
            part.children = [self._part(x, outer, leading, {**homes, **part.homes}, entered) for x in spec.children]
            return part
        level = self.machine.level(spec.level, spec.where)
        part, memory = TemplateNode(spec, level, inside), self.machine.levels[level]
        part.leaders, last = leading.intersection(inside), workload.by_name[inside[-1]]
        own = [constraint for constraint in self._constraints if constraint.level == memory.name]
        pinned = [name for constraint in own for name in innermost_of(constraint, last)] if not spec.spatial else []
        self._tiles += 1
        for rank, split in enumerate(spec.splits):
            cut = tuple(x for x in inside if x in leading and split.dimension in workload.by_name[x].extents)
            everywhere = len(cut) == len(leading.intersection(inside))
            extent = workload.by_name[cut[-1]].extents[split.dimension] if everywhere else 1
            most = min(extent, self.machine.arrays[level].get(split.binding, 1)) if split.binding else extent
            position, fixed = len(self.slots), split.factor if isinstance(split.factor, int) else None
            self.slots.append(Slot(split, level, self._tiles, extent, cut if everywhere else (), fixed, most))
            part.slots.append(position)
            for name in self.slots[position].statements:
                self.chains.setdefault((name, split.dimension), []).append(position)
            is_pinned = self.open_ended and split.dimension in pinned
            self._ranks[position] = RANKS + pinned.index(split.dimension) if is_pinned else rank
            # Nothing is held inside the last level, so the order of its loops changes no count.
            if self.open_ended and not spec.spatial and not is_pinned and level < len(self.machine.levels) - 1:
                self.ordered.append(position)
        users = [workload.by_name[name] for name in inside]
        touched = {load.buffer: user for user in users for load in (*user.loads, user.target)}
        deeper = [x for x in touched if homes.get(x, 0) < level and (x in homes or not workload.is_internal(x))]
        barred = [x for x in deeper if level not in entered and any(lists_tensor(y.bypass, x, touched[x]) for y in own)]
        part.bypass = tuple(dict.fromkeys((*spec.bypass, *barred)))
        # A processor's core would wait for each element that it read from main memory.
        may_bypass = memory.kind == "registers" if self.machine.is_processor else memory.kind != "cache"
        if self.open_ended and level not in entered and not spec.spatial and may_bypass:
            roles = {tensor: touched[tensor].role(tensor) for tensor in deeper}
            for tensor, role in roles.items():
                # A level that is built for one kind of tensor holds it, unless several compete or it is too wide.
                is_dedicated = memory.keeps is not None and list(roles.values()).count(role) == 1
                element = word_bytes(memory, workload.tensors[tensor]) * (2 if memory.double_buffered else 1)
                is_dedicated = is_dedicated and element <= (memory.size or element)
                is_kept = any(lists_tensor(x.keep, tensor, touched[tensor]) for x in own)
                is_settled = is_dedicated or is_kept or tensor in part.bypass
                if not is_settled and self.machine.can_keep(level, tensor, role):
                    part.keeps[tensor] = self._flag()
        part.children = [self._part(spec.body, level, leading, homes, entered | {level})]
        return part

    def _flag(self) -> int:
        """Flags are counted back from the last row."""
        self.flags += 1
        return -self.flags

    def _constrain(self) -> None:
        for constraint, statement in itertools.product(self._constraints, self.workload.statements):
            level = self.machine.level(constraint.level)
            for kind, table in (("temporal", constraint.temporal), ("spatial", constraint.spatial)):
                for name, bounds in table.items():
                    dimensions = dimensions_of([name], statement)
                    extent = math.prod(statement.extents[x] for x in dimensions)
                    low, high = (bound or extent for bound in bounds)
                    # A role is for a whole model, whose smaller layers give it all that they have.
                    low, place = min(low, extent) if is_role(name) else low, (level, kind == "spatial")
                    chains = (p for x in dimensions for p in self.chains[statement.name, x])
                    own = [p for p in chains if (self.slots[p].level, bool(self.slots[p].split.binding)) == place]
                    if extent > 1 and (own or low > 1):
                        asked = f"{low}" if low == high else f"at least {low}" if low > 1 else f"at most {high}"
                        rule = f"the constraint that {name} has a {kind} factor of {asked} at {constraint.level}"
                        self.limits.append(Limit(own, low, high, rule, constraint.where))
                    for slot in (self.slots[position] for position in own if not self.lenient):
                        slot.most = min(slot.most, high)
                        slot.fixed = low if low == high and len(own) == 1 and slot.fixed is None else slot.fixed

    def _choose_remainders(self) -> None:
        """In each chain, the least shared and then the outermost free loop takes what is left, as it has most room."""
        tied = {position for positions in self.ties.values() if len(positions) > 1 for position in positions}
        below = {p: len(part.statements) for part in self.parts() for p in part.slots}
        for chain in self.chains.values():
            slots = [self.slots[position] for position in chain]
            for index, slot in enumerate(slots):
                later = [x.fixed or 0 for x in slots[index + 1 :]]
                implied = math.prod(later) if later and slot.fixed is None else 0
                slot.step = slot.split.size or slot.step or implied or None
                inner = (p for p in chain[index + 1 :] if self.slots[p].split.binding)
                slot.arrays = tuple(inner) if self.open_ended and below[chain[index]] == 1 else ()
            free = [p for p, slot in zip(chain, slots, strict=True) if slot.is_open]
            sized = [slot.split.size for slot in slots[chain.index(free[-1]) + 1 :]] if free else []
            if sized and all(sized) and sized[-1] == 1:
                # Loops with sizes take whatever the others leave.
                for position in free:
                    self.slots[position].multiple = sized[0] or 1
            elif free:
                chosen = min(free, key=lambda p: (self.slots[p].most < self.slots[p].extent, below[p], p in tied))
                self.slots[chosen].later = tuple(chain[chain.index(chosen) + 1 :])

    def parts(self) -> list[TemplateNode]:
        found = [self.root]
        for part in found:
            found += part.children
        return found

    def plainest(self, count: int) -> Genes:
        """Candidates with the smallest tiles, every tensor kept, and the loops in the template's order."""
        genes = np.ones((self.rows, count))
        for position, slot in enumerate(self.slots):
            genes[position], genes[len(self.slots) + position] = slot.fixed or 1, self._ranks[position]
        return genes

    def mapping(self, genes: Genes, steps: Genes) -> Spec:
        """One candidate, given the size of each loop's parts."""

        def spec_of(part: TemplateNode) -> Spec:
            spec = part.spec
            if isinstance(spec, ScopeSpec):
                storage = spec.storage if part.handed is None else "handed" if genes[part.handed] else "shared"
                return replace(spec, children=tuple(map(spec_of, part.children)), storage=storage)
            if isinstance(spec, OpSpec):
                return spec
            order = sorted(part.slots, key=lambda position: genes[len(self.slots) + position])
            splits = tuple(replace(self.slots[p].split, factor=None, size=int(steps[p])) for p in order)
            bypass = (*part.bypass, *(tensor for tensor, row in part.keeps.items() if not genes[row]))
            return replace(spec, splits=splits, body=spec_of(part.children[0]), bypass=bypass)

        return spec_of(self.root)
