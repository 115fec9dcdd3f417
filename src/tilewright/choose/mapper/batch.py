"""Costs a matrix of candidates in one walk over their template, with the timing rules of the simulator.

The walk also settles each candidate's factors: every loop cuts what the outer ones left into nearly equal parts.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.choose.mapper.fusion import demands, follows_readers
from tilewright.choose.mapper.space import RANKS, Genes, SearchSpace, TemplateNode
from tilewright.choose.mapper.tiles import (
    AccessAxes,
    AccessAxis,
    Steps,
    Stretch,
    Stretches,
    TileShape,
    Values,
    accesses,
    sharing,
    spanned,
    tile_of,
)
from tilewright.core import scalar
from tilewright.core.scalar import Apply
from tilewright.cost.timing import (
    Computation,
    Group,
    Holder,
    Loads,
    Stage,
    Stream,
    access_energy,
    largest,
    leakage,
    time_phases,
    word_bytes,
)
from tilewright.cost.traffic import Rules
from tilewright.kernel.mapping import ScopeSpec, TileSpec
from tilewright.kernel.workload import Workload, WorkloadStatement
from tilewright.tree.nodes import CORES, LANES

_TILE_POSITIONS = 4 * RANKS * RANKS


@dataclass(frozen=True, slots=True)
class Costs:
    cycles: Values
    energy: Values
    traffic: Values
    """Bytes, by level."""
    faults: Mapping[str, Values]
    """For each rule, how many times over its limit the candidate is: 1 if it is within it."""
    steps: Genes
    even: Values
    """Whether every tile divides its dimension."""


@dataclass(frozen=True, slots=True)
class _Around:
    stretches: Mapping[str, Stretches]
    temporal: tuple[int, ...] = ()
    spatial: tuple[int, ...] = ()
    level: int = 0
    holders: Mapping[int, _Holder] = field(default_factory=dict)
    kept: Mapping[tuple[int, str], Values] = field(default_factory=dict)
    declared: Mapping[str, tuple[int, _Around]] = field(default_factory=dict)
    """Each local tensor's home, and the place of its scope."""
    reset: Values = 0.0
    """The position of the innermost loop outside a scope that hands the memory on."""
    unshared: frozenset[int] = frozenset()


@dataclass(slots=True)
class _Holder:
    place: _Around
    steps: Steps
    streams: list[Stream] = field(default_factory=list)
    bytes: Values = 0.0
    restarts: Values = 1.0


@functools.lru_cache(maxsize=256)
def _accesses(statement: WorkloadStatement) -> list[tuple[str, AccessAxes, int]]:
    return accesses(statement.loads, statement.extents) + accesses([statement.target], statement.extents)


@functools.lru_cache(maxsize=256)
def _links(
    statement: WorkloadStatement, workload: Workload
) -> list[tuple[str, list[tuple[WorkloadStatement, AccessAxis]]]]:
    links = []
    for name, _, read in demands(statement, workload):
        offsets = [index.offset for _, index in read]
        terms = dict.fromkeys((reader, tuple((str(x), c) for x, c in index.terms)) for reader, index in read)
        links.append((name, [(reader, AccessAxis(own, max(offsets) - min(offsets))) for reader, own in terms]))
    return links


def evaluate(space: SearchSpace, genes: Genes, rules: Rules) -> Costs:
    """Also rewrites the factors in `genes` to those that the candidates really have."""
    return _Batch(space, genes, rules).costs()


class _Batch:
    def __init__(self, space: SearchSpace, genes: Genes, rules: Rules) -> None:
        self._space, self._machine, self._workload, self._rules = space, space.machine, space.workload, rules
        self._genes, self._boxes, count = genes, rules.counting == "timeloop", len(space.slots)
        self._steps = np.ones((count, genes.shape[1]))
        fixed = [slot.tile * _TILE_POSITIONS + position % RANKS for position, slot in enumerate(space.slots)]
        self._position = genes[count : 2 * count] * RANKS + np.array(fixed).reshape(-1, 1)
        self._faults: dict[str, Values] = {}
        self._counts: dict[tuple[int, str, str], list[Values]] = defaultdict(lambda: [0.0, 0.0, 0.0, 1.0])
        self._local: dict[str, Values] = {}
        self._products: dict[tuple[int, ...], Values] = {(): 1.0}
        self._computes: Values = 0.0
        self._even = np.ones(genes.shape[1], bool)

    def costs(self) -> Costs:
        space, machine, workload, genes = self._space, self._machine, self._workload, self._genes
        for first, *others in space.ties.values():
            genes[others] = genes[first]
        leading = {x.name: _whole(x) for x in workload.statements if not follows_readers(x, workload)}
        stage, held, _ = self._visit(space.root, _Around(leading))
        for memory, needed in zip(machine.levels[1:], held[1:], strict=True):
            if memory.size is not None:
                self._fault(f"the capacity of {memory.name}", needed / memory.size)
        for name, (first, *others) in space.ties.items():
            for other in others:
                self._fault(f"the single value of {name}", _ratio(genes[first], genes[other]))
        for slots, low, high, what in space.limits:
            product = genes[slots].prod(0)
            self._fault(what, np.maximum(low / product, product / high))
        is_phased = isinstance(space.root.spec, ScopeSpec) and space.root.spec.timing == "sequence"
        timed = time_phases(
            stage.children if is_phased and isinstance(stage, Group) else [stage], machine, self._rules.roofline
        )
        cycles = sum(np.ceil(part.cycles * (1 - 1e-12)) for part in timed) + np.full(
            genes.shape[1], machine.target.startup
        )
        energy = self._computes * (machine.target.arithmetic.energy or 0) + leakage(machine, cycles)
        traffic = np.zeros((len(machine.levels), genes.shape[1]))
        for (level, tensor, _), (reads, fills, updates, instances) in self._counts.items():
            memory, buffer = machine.levels[level], workload.tensors[tensor]
            energy = energy + instances * access_energy(memory, buffer, reads, fills, updates)
            traffic[level] += (reads + fills + updates) * instances * word_bytes(memory, buffer)
        return Costs(cycles, energy, traffic, self._faults, self._steps, self._even)

    def _fault(self, what: str, ratio: Values) -> None:
        self._faults[what] = np.maximum(self._faults.get(what, 1.0), ratio)

    def _stretches(self, statement: WorkloadStatement, place: _Around) -> Stretches:
        if statement.name in place.stretches:
            return place.stretches[statement.name]
        stretches = _whole(statement)
        theirs = {reader: self._stretches(reader, place) for reader in self._workload.readers[statement.target.buffer]}
        for name, read in _links(statement, self._workload):
            spans, full = [spanned(axis, theirs[reader]) for reader, axis in read], statement.extents[name]
            if spans[0].moves and all(span.moves.keys() == spans[0].moves.keys() for span in spans):
                length, mean = largest(x.length for x in spans), largest(x.mean for x in spans)
                moving = (length < full) & functools.reduce(np.logical_or, (x != 0 for x in spans[0].moves.values()))
                moves = {loop: move * moving for loop, move in spans[0].moves.items()}
                overlaps = any(span.overlaps for span in spans)
                stretches[name] = Stretch(np.where(moving, length, full), np.where(moving, mean, full), moves, overlaps)
        return stretches

    def _product(self, loops: tuple[int, ...], below: int | None = None) -> Values:
        """Multiplies the factors of loops that the walk has already settled."""
        chosen = tuple(loop for loop in loops if below is None or self._space.slots[loop].level < below)
        if chosen not in self._products:
            self._products[chosen] = self._genes[list(chosen)].prod(0)
        return self._products[chosen]

    def _visit(self, part: TemplateNode, place: _Around) -> tuple[Stage, list[Values], dict[int, Values]]:
        """The stage, the bytes held at each level, and the units taken of each array."""
        levels, entered = range(place.level + 1, min(part.level + 1, len(self._machine.levels))), {}
        if levels:
            loops = list(place.temporal)
            steps = Steps(loops, self._genes[loops], self._position[loops])
            entered = {level: _Holder(place, steps) for level in levels}
        inside = replace(place, level=part.level, holders={**place.holders, **entered})
        if isinstance(part.spec, TileSpec):
            stage, held, units = self._visit(part.children[0], self._cut(part, inside))
            if part.spec.spatial:
                units[part.level] = units.get(part.level, 1.0) * self._product(tuple(part.slots))
        elif isinstance(part.spec, ScopeSpec):
            stage, held, units = self._scope(part, part.spec, inside)
        else:
            stage, held, units = self._work(part, inside), [0.0] * len(self._machine.levels), {}
        for level, holder in reversed(entered.items()):
            held[level] = held[level] + holder.bytes * (2 if self._machine.levels[level].double_buffered else 1)
            stage = (
                Holder(level, holder.streams, holder.steps.count, stage, holder.restarts) if holder.streams else stage
            )
        return stage, held, units

    def _cut(self, part: TemplateNode, place: _Around) -> _Around:
        assert isinstance(part.spec, TileSpec)
        genes, stretches = (
            self._genes,
            {name: dict(x) for name, x in place.stretches.items() if name in part.statements},
        )
        for loop in part.slots:
            slot = self._space.slots[loop]
            name = slot.split.dimension
            length = stretches[slot.statements[-1]][name].length if slot.statements else 1.0
            if slot.later is not None:
                genes[loop] = np.ceil(length / genes[list(slot.later)].prod(0))
            elif slot.fixed:
                genes[loop] = slot.fixed
            step = np.minimum(length, slot.step) if slot.step else np.ceil(length / genes[loop])
            step = np.minimum(length, np.ceil(step / slot.multiple) * slot.multiple) if slot.multiple > 1 else step
            self._steps[loop] = step if slot.statements else 2**62
            genes[loop] = trips = np.ceil(length / step)
            self._even &= trips * step == length
            if slot.fixed:
                self._fault(
                    f"the factor {name}={slot.fixed} at {part.spec.where or part.spec.level}", slot.fixed / trips
                )
            for statement in slot.statements:
                old = stretches[statement][name]
                stretches[statement][name] = Stretch(
                    step, old.mean / trips, {**old.moves, loop: step * (trips > 1)}, old.overlaps
                )
        kept = {(part.level, tensor): genes[row] for tensor, row in part.keeps.items()}
        kept |= {(part.level, tensor): 0 for tensor in part.bypass}
        place = replace(place, stretches=stretches, kept={**place.kept, **kept})
        if not part.spec.spatial:
            return replace(place, temporal=(*place.temporal, *part.slots))
        spatial, slots = (*place.spatial, *part.slots), self._space.slots
        for axis in dict.fromkeys(slots[loop].split.binding for loop in part.slots):
            own = tuple(x for x in spatial if (slots[x].level, slots[x].split.binding) == (part.level, axis))
            available = self._machine.arrays[part.level].get(axis, 1)
            self._fault(f"the {axis} axis under {part.spec.level}", self._product(own) / available)
            if axis in (CORES, LANES) and own:
                self._fault(f"the one loop on {axis}", (genes[list(own)] > 1).sum(0))
        shares = part.spec.multicast and self._machine.levels[part.level].multicast
        return replace(place, spatial=spatial, unshared=place.unshared.union(() if shares else part.slots))

    def _innermost(self, place: _Around) -> float:
        """A position inside every loop around the place, and outside all others."""
        return (self._space.slots[place.temporal[-1]].tile + 1) * _TILE_POSITIONS - 1 if place.temporal else 0

    def _scope(
        self, part: TemplateNode, spec: ScopeSpec, place: _Around
    ) -> tuple[Stage, list[Values], dict[int, Values]]:
        workload, depth = self._workload, len(self._machine.levels)
        for tensor in reversed(part.homes):
            writer = workload.writers[tensor][0]
            place = replace(place, stretches={**place.stretches, writer.name: self._stretches(writer, place)})
        handed = (spec.storage == "handed") if part.handed is None else self._genes[part.handed] > 0
        reset = np.where(handed & (len(part.children) > 1), self._innermost(place), place.reset)
        declared = {tensor: (home, place) for tensor, home in part.homes.items()}
        inside = replace(place, reset=reset, declared={**place.declared, **declared})
        stages, parts, taken = zip(*(self._visit(child, inside) for child in part.children), strict=True)
        units = {level: largest(x.get(level, 1.0) for x in taken) for level in set().union(*taken)}
        divided, in_turn = depth, handed & (spec.timing == "sequence")
        if spec.timing != "sequence" and len(stages) > 1:
            arrays = [level for level in range(part.level, depth) if self._machine.arrays[level]]
            level = min(units or arrays, default=part.level)
            divided, units[level] = level + 1, sum(x.get(level, 1.0) for x in taken)
            copies = self._product(place.spatial, divided) / self._product(place.spatial, level)
            available = math.prod(self._machine.arrays[level].values())
            self._fault(f"the array under {self._machine.levels[level].name}", units[level] * copies / available)
        together = [0.0] * depth
        for tensor, home in part.homes.items():
            users = {x.name for x in (*workload.writers[tensor], *workload.readers[tensor])}
            first, *_, last = (p for p, child in enumerate(part.children) if users.intersection(child.statements))
            size = self._local[tensor] * (last - first + 1 if spec.timing == "pipeline" else 1)
            together[home] = together[home] + size * (last - first if home < divided else 0)
            for position in range(first if home < divided else last, last + 1):
                parts[position][home] = parts[position][home] + size
        held = [
            np.where(
                in_turn | (level >= divided),
                largest(x[level] for x in parts),
                sum(x[level] for x in parts) - together[level],
            )
            for level in range(depth)
        ]
        return Group(spec.timing, stages, self._product(place.temporal), spec.synchronized, divided), held, units

    def _work(self, part: TemplateNode, place: _Around) -> Computation:
        statement = self._workload.by_name[part.statements[0]]
        stretches = place.stretches[statement.name]
        for name, stretch in stretches.items():
            self._fault(f"the coverage of {name} in {statement.name}", stretch.length)
        steps = self._product(place.temporal)
        computes = steps * self._product(place.spatial) * math.prod(x.mean for x in stretches.values())
        self._computes = self._computes + computes
        outer = {level: self._stretches(statement, holder.place) for level, holder in place.holders.items()}
        *read, written = _accesses(statement)
        streams = [self._follow(statement, *access, False, computes, outer, place) for access in read]
        streams.append(self._follow(statement, *written, True, computes, outer, place))
        functions = (x.function for x in scalar.walk(statement.value) if isinstance(x, Apply))
        return Computation(steps * self._machine.cycles_of(functions), streams)

    def _follow(
        self,
        statement: WorkloadStatement,
        tensor: str,
        access: AccessAxes,
        loads: int,
        written: bool,
        computes: Values,
        outer: Mapping[int, Stretches],
        place: _Around,
    ) -> Stream:
        """Counts one access at every level, from the arithmetic outward. Gives the arithmetic's own stream."""
        machine, slots, buffer = self._machine, self._space.slots, self._workload.tensors[tensor]
        home, scope = place.declared.get(tensor, (0, _Around({statement.name: _whole(statement)})))
        point, summed = tile_of(access, place.stretches[statement.name], False), written and bool(statement.combiner)
        spatial = place.spatial[len(scope.spatial) :]
        arrays = {level: [x for x in spatial if slots[x].level == level] for level in range(len(machine.levels))}
        alike = {level: sharing(point, loops, self._genes) for level, loops in arrays.items()}
        whole: TileShape | None = None
        if summed or tensor in place.declared:
            whole = tile_of(access, self._stretches(statement, scope), False)
        if whole and tensor in place.declared:
            split = self._product(spatial, home) / math.prod(alike[level] for level in range(home))
            copies = self._product(scope.spatial) / self._product(scope.spatial, home)
            size = np.ceil(whole.size / split) * copies * word_bytes(machine.levels[home], buffer)
            self._local[tensor] = np.maximum(self._local.get(tensor, 0), size)
        lives = self._product(scope.temporal) * self._product(scope.spatial)
        # Each entry is a stream that no level has served yet, with its words for the candidates where that is so.
        first = Stream({})
        waiting: list[tuple[Loads, Values, Values]] = [(first.loads, computes * loads, 1.0)]
        for level in reversed(range(home, len(machine.levels))):
            memory, array = machine.levels[level], arrays[level]
            if array:
                merged = [x for x in array if x not in place.unshared]
                factor = alike[level] if merged == array else sharing(point, merged, self._genes)
                waiting = [(ports, words / factor, mask) for ports, words, mask in waiting]
            keeps = place.kept.get((level, tensor), 1) if machine.can_keep(level, tensor, statement.role(tensor)) else 0
            keeps = 1 if level == home else keeps
            if isinstance(keeps, int) and not keeps:
                continue
            instances, word = self._product(place.spatial, level), word_bytes(memory, buffer)
            fresh = lives * whole.mean * math.prod(alike[x] for x in range(level)) if summed and whole else 0.0
            counts = self._counts[level, tensor, statement.name]
            counts[3] = instances
            for ports, words, mask in waiting:
                share = mask * keeps / instances
                if summed or not written:
                    reads = np.maximum(0, words - fresh) * share
                    ports[level, False], counts[0] = reads * word, counts[0] + reads
                if written:
                    ports[level, True], counts[2] = words * share * word, counts[2] + words * share
            if level == home:
                break
            holder = place.holders[level]
            tile = tile_of(access, outer[level], self._boxes)
            reset = np.maximum(holder.place.reset, self._innermost(scope))
            reloads, transfers = holder.steps.reloads(tile, reset, self._boxes)
            arrivals = reloads * tile.mean * instances
            fills = (
                arrivals
                if not written or (summed and self._rules.fills_zeros)
                else np.maximum(0, arrivals - fresh) * summed
            )
            counts[1] = counts[1] + fills * keeps / instances
            latency = self._latency(statement, tensor, level, home, place) * keeps
            stream = Stream({(level, True): fills * keeps / instances * word}, transfers, latency)
            holder.streams.append(stream)
            holder.bytes = holder.bytes + tile.size * keeps * word
            if not written and scope.temporal:
                holder.restarts = np.maximum(holder.restarts, self._product(scope.temporal) * keeps)
            passed = [] if isinstance(keeps, int) else [(x, words, mask * (1 - keeps)) for x, words, mask in waiting]
            waiting = [*passed, (stream.loads, arrivals, keeps)]
        return first

    def _latency(self, statement: WorkloadStatement, tensor: str, level: int, home: int, place: _Around) -> Values:
        """That of the next level out that holds the tensor."""
        latency: Values = self._machine.levels[home].latency
        for outer in range(home + 1, level):
            if self._machine.can_keep(outer, tensor, statement.role(tensor)):
                latency = latency + (self._machine.levels[outer].latency - latency) * place.kept.get((outer, tensor), 1)
        return latency


def _whole(statement: WorkloadStatement) -> dict[str, Stretch]:
    return {name: Stretch(float(extent), float(extent), {}) for name, extent in statement.axes}


def _ratio(first: Values, second: Values) -> Values:
    return np.maximum(first / second, second / first)
