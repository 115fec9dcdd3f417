"""Costs a matrix of candidates in one walk over their template, with the timing rules of the simulator.

The walk also settles each candidate's factors: every loop cuts what the outer ones left into nearly equal parts.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.choose.mapper.fusion import leaders_of
from tilewright.choose.mapper.places import TILE_POSITIONS, Around, Holding, accesses_of, stretches_at, whole_stretches
from tilewright.choose.mapper.space import RANKS, Genes, SearchSpace, TemplateNode
from tilewright.choose.mapper.tiles import AccessAxes, Steps, Stretch, Stretches, TileShape, Values, sharing, tile_of
from tilewright.choose.mapper.zeros import shares_of, whole_bytes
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
    level_cycles,
    time_phases,
    word_bytes,
)
from tilewright.cost.traffic import Rules
from tilewright.kernel.mapping import ScopeSpec, TileSpec
from tilewright.kernel.workload import WorkloadStatement
from tilewright.tree.nodes import CORES, LANES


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
    held: list[Values]
    """Bytes in one instance, by level."""
    spent: Mapping[tuple[int, str], Values]
    """Energy, by level and tensor."""
    busy: Values
    """The cycles of the busiest resource on the chip."""
    unit_cycles: Values
    """The cycles of the arithmetic, times the units that it takes of the outermost array."""


def evaluate(space: SearchSpace, genes: Genes, rules: Rules) -> Costs:
    """Costs the candidates, and rewrites the factors in `genes` to those that they really have."""
    return _Batch(space, genes, rules).costs()


class _Batch:
    def __init__(self, space: SearchSpace, genes: Genes, rules: Rules) -> None:
        self._space, self._machine, self._workload, self._rules = space, space.machine, space.workload, rules
        self._genes, self._boxes, count = genes, rules.counting == "timeloop", len(space.slots)
        self._steps = np.ones((count, genes.shape[1]))
        fixed = [slot.tile * TILE_POSITIONS + position % RANKS for position, slot in enumerate(space.slots)]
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
        leading: dict[str, Stretches] = {x: whole_stretches(workload.by_name[x]) for x in leaders_of(workload)}
        stage, held, units = self._visit(space.root, Around(leading))
        for tensor, home in space.resident.items():
            held[home] = held[home] + whole_bytes(tensor, home, workload, machine)
        for memory, needed in zip(machine.levels[1:], held[1:], strict=True):
            if memory.size is not None:
                self._fault(f"the capacity of {memory.name}", needed / memory.size)
        for name, (first, *others) in space.ties.items():
            for other in others:
                self._fault(f"the single value of {name}", _ratio(genes[first], genes[other]))
        for limit in space.limits:
            product = genes[limit.loops].prod(0)
            self._fault(limit.rule, np.maximum(limit.low / product, product / limit.high))
        is_phased = isinstance(space.root.spec, ScopeSpec) and space.root.spec.timing == "sequence"
        phases = stage.children if is_phased and isinstance(stage, Group) else [stage]
        timed, startup = time_phases(phases, machine, self._rules.roofline), machine.target.startup
        cycles = sum(np.ceil(part.cycles * (1 - 1e-12)) for part in timed) + np.full(genes.shape[1], startup)
        energy = self._computes * (machine.target.arithmetic.energy or 0) + leakage(machine, cycles)
        traffic, spent = np.zeros((len(machine.levels), genes.shape[1])), dict[tuple[int, str], Values]()
        for (level, tensor, name), (reads, fills, updates, instances) in self._counts.items():
            memory, buffer = machine.levels[level], workload.tensors[tensor]
            packing = shares_of(workload.by_name[name], workload, machine).packing(tensor, level)
            own = instances * packing.energy * access_energy(memory, buffer, reads, fills, updates)
            energy, spent[level, tensor] = energy + own, spent.get((level, tensor), 0) + own
            traffic[level] += (reads + fills + updates) * instances * (packing.moved * word_bytes(memory, buffer))
        inner = {port: amount for port, amount in timed[0].loads.items() if port[0]}
        busy = largest([timed[0].arithmetic, *level_cycles(machine, inner).values()])
        unit_cycles = timed[0].arithmetic * units.get(next((p for p, x in enumerate(machine.arrays) if x), 0), 1)
        return Costs(cycles, energy, traffic, self._faults, self._steps, self._even, held, spent, busy, unit_cycles)

    def _fault(self, what: str, ratio: Values) -> None:
        self._faults[what] = np.maximum(self._faults.get(what, 1.0), ratio)

    def _stretches(self, statement: WorkloadStatement, place: Around) -> Stretches:
        return stretches_at(statement, self._workload, place.stretches)

    def _product(self, loops: tuple[int, ...], below: int | None = None) -> Values:
        """Multiplies the factors of loops that the walk has already settled."""
        chosen = tuple(loop for loop in loops if below is None or self._space.slots[loop].level < below)
        if chosen not in self._products:
            self._products[chosen] = self._genes[list(chosen)].prod(0)
        return self._products[chosen]

    def _visit(self, part: TemplateNode, place: Around) -> tuple[Stage, list[Values], dict[int, Values]]:
        """The stage, the bytes held at each level, and the units taken of each array."""
        levels, entered = range(place.level + 1, min(part.level + 1, len(self._machine.levels))), {}
        if levels:
            loops = list(place.temporal)
            steps = Steps(loops, self._genes[loops], self._position[loops])
            entered = {level: Holding(place, steps) for level in levels}
        inside = place._replace(level=part.level, holders={**place.holders, **entered})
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
            if holder.streams:
                stage = Holder(level, holder.streams, holder.steps.count, stage, holder.restarts)
        return stage, held, units

    def _cut(self, part: TemplateNode, place: Around) -> Around:
        assert isinstance(part.spec, TileSpec)
        genes, stretches = self._genes, {name: dict(x) for name, x in place.stretches.items() if name in part.leaders}
        for loop in part.slots:
            slot = self._space.slots[loop]
            name = slot.split.dimension
            length = stretches[slot.statements[-1]][name].length if slot.statements else 1.0
            if slot.later is not None:
                genes[loop] = np.ceil(length / genes[list(slot.later)].prod(0))
            elif slot.fixed:
                genes[loop] = slot.fixed
            elif slot.arrays:
                genes[loop] = np.minimum(genes[loop], np.ceil(length / genes[list(slot.arrays)].prod(0)))
            step = np.minimum(length, slot.step) if slot.step else np.ceil(length / genes[loop])
            step = np.minimum(length, np.ceil(step / slot.multiple) * slot.multiple) if slot.multiple > 1 else step
            self._steps[loop] = step if slot.statements else 2**62
            genes[loop] = trips = np.ceil(length / step)
            self._even &= trips * step == length
            if slot.fixed:
                rule = f"the factor {name}={slot.fixed} at {part.spec.where or part.spec.level}"
                self._fault(rule, slot.fixed / trips)
            moves = trips > 1
            for statement in slot.statements:
                old = stretches[statement][name]
                last = old.last if part.spec.spatial else np.maximum(old.last, self._position[loop] * moves)
                stretches[statement][name] = Stretch(
                    step, old.mean / trips, {**old.moves, loop: step * moves}, old.overlaps, last
                )
        kept = {(part.level, tensor): genes[row] for tensor, row in part.keeps.items()}
        kept |= {(part.level, tensor): 0 for tensor in part.bypass}
        place = place._replace(stretches={**stretches}, kept={**place.kept, **kept})
        if not part.spec.spatial:
            return place._replace(temporal=(*place.temporal, *part.slots))
        spatial, slots = (*place.spatial, *part.slots), self._space.slots
        for axis in dict.fromkeys(slots[loop].split.binding for loop in part.slots):
            own = tuple(x for x in spatial if (slots[x].level, slots[x].split.binding) == (part.level, axis))
            available = self._machine.arrays[part.level].get(axis, 1)
            self._fault(f"the {axis} axis under {part.spec.level}", self._product(own) / available)
            if axis in (CORES, LANES) and own:
                self._fault(f"the one loop on {axis}", (genes[list(own)] > 1).sum(0))
        shares = part.spec.multicast and self._machine.levels[part.level].multicast
        return place._replace(spatial=spatial, unshared=place.unshared.union(() if shares else part.slots))

    def _scope(
        self, part: TemplateNode, spec: ScopeSpec, place: Around
    ) -> tuple[Stage, list[Values], dict[int, Values]]:
        workload, depth = self._workload, len(self._machine.levels)
        for tensor in reversed(part.homes):
            self._stretches(workload.writers[tensor][0], place)
        handed = (spec.storage == "handed") if part.handed is None else self._genes[part.handed] > 0
        reset = np.where(handed & (len(part.children) > 1), place.innermost(self._space), place.reset)
        declared = {tensor: (home, place) for tensor, home in part.homes.items()}
        inside = place._replace(reset=reset, declared={**place.declared, **declared})
        stages, parts, taken = zip(*(self._visit(child, inside) for child in part.children), strict=True)
        units = {level: largest(x.get(level, 1.0) for x in taken) for level in set().union(*taken)}
        divided, in_turn = depth, handed & (spec.timing == "sequence")
        if spec.timing != "sequence" and len(stages) > 1:
            arrays = [level for level in range(part.level, depth) if self._machine.arrays[level]]
            level = min(units or arrays, default=part.level)
            if self._space.open_ended and len(units) > 1:
                # The simulator divides the outermost array that a child uses, so that must be this one.
                self._fault("the use of the array that is divided", 1 + (units[level] == 1))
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

    def _work(self, part: TemplateNode, place: Around) -> Computation:
        statement = self._workload.by_name[part.statements[0]]
        stretches = place.stretches[statement.name]
        for name, stretch in stretches.items():
            self._fault(f"the coverage of {name} in {statement.name}", stretch.length)
        steps = self._product(place.temporal)
        computes = steps * self._product(place.spatial) * math.prod(x.mean for x in stretches.values())
        done, busy = shares_of(statement, self._workload, self._machine).work(place.kept)
        self._computes = self._computes + computes * done
        outer = {level: self._stretches(statement, holder.place) for level, holder in place.holders.items()}
        *read, written = accesses_of(statement)
        streams = [self._follow(statement, *access, False, computes, outer, place) for access in read]
        streams.append(self._follow(statement, *written, True, computes, outer, place))
        functions = (x.function for x in scalar.walk(statement.value) if isinstance(x, Apply))
        return Computation(steps * (busy * self._machine.cycles_of(functions)), streams)

    def _follow(
        self,
        statement: WorkloadStatement,
        tensor: str,
        access: AccessAxes,
        loads: int,
        written: bool,
        computes: Values,
        outer: Mapping[int, Stretches],
        place: Around,
    ) -> Stream:
        """Counts one access at every level, from the arithmetic outward. Gives the arithmetic's own stream."""
        machine, slots, buffer = self._machine, self._space.slots, self._workload.tensors[tensor]
        outside = self._space.resident.get(tensor, 0), Around({statement.name: whole_stretches(statement)})
        home, scope = place.declared.get(tensor, outside)
        point, summed = tile_of(access, place.stretches[statement.name], False), written and bool(statement.combiner)
        spatial = place.spatial[len(scope.spatial) :]
        arrays = {level: [x for x in spatial if slots[x].level == level] for level in range(len(machine.levels))}
        alike = {level: sharing(point, loops, self._genes) if loops else 1.0 for level, loops in arrays.items()}
        shares = shares_of(statement, self._workload, machine)
        whole: TileShape | None = None
        if summed or tensor in place.declared:
            whole = tile_of(access, self._stretches(statement, scope), False)
        if whole and tensor in place.declared:
            split = self._product(spatial, home) / math.prod(alike[level] for level in range(home))
            copies = self._product(scope.spatial) / self._product(scope.spatial, home)
            occupied = np.ceil(whole.size / split * shares.packing(tensor, home).occupied)
            size = occupied * copies * word_bytes(machine.levels[home], buffer)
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
            instances, packing = self._product(place.spatial, level), shares.packing(tensor, level)
            word = word_bytes(memory, buffer) * packing.moved
            fresh = lives * whole.mean * math.prod(alike[x] for x in range(level)) if summed and whole else 0.0
            counts = self._counts[level, tensor, statement.name]
            counts[3] = instances
            for ports, words, mask in waiting:
                left = shares.unskipped.get((tensor, level), 1) if ports is first.loads else 1
                share = mask * left * keeps / instances
                if summed or not written:
                    reads = np.maximum(0, words - fresh) * share
                    ports[level, False], counts[0] = reads * word, counts[0] + reads
                if written:
                    ports[level, True], counts[2] = words * share * word, counts[2] + words * share
            if level == home:
                break
            holder = place.holders[level]
            tile = tile_of(access, outer[level], self._boxes)
            reset = np.maximum(holder.place.reset, scope.innermost(self._space))
            reloads, transfers = holder.steps.reloads(tile, reset, self._boxes)
            arrivals = reloads * tile.mean * instances
            is_filled = not written or (summed and self._rules.fills_zeros)
            fills = arrivals if is_filled else np.maximum(0, arrivals - fresh) * summed
            counts[1] = counts[1] + fills * keeps / instances
            latency = self._latency(statement, tensor, level, home, place) * keeps
            stream = Stream({(level, True): fills * keeps / instances * word}, transfers, latency)
            holder.streams.append(stream)
            occupied = tile.size if packing.occupied == 1 else np.ceil(tile.size * packing.occupied)
            holder.bytes = holder.bytes + occupied * keeps * word_bytes(memory, buffer)
            if packing.crowding:
                self._fault(f"the metadata in {memory.name}", (tile.size > 1) * tile.size * keeps * packing.crowding)
            if not written and scope.temporal:
                holder.restarts = np.maximum(holder.restarts, self._product(scope.temporal) * keeps)
            passed = [] if isinstance(keeps, int) else [(x, words, mask * (1 - keeps)) for x, words, mask in waiting]
            waiting = [*passed, (stream.loads, arrivals, keeps)]
        return first

    def _latency(self, statement: WorkloadStatement, tensor: str, level: int, home: int, place: Around) -> Values:
        """The latency of the next level out that holds the tensor."""
        latency: Values = self._machine.levels[home].latency
        for outer in range(home + 1, level):
            if self._machine.can_keep(outer, tensor, statement.role(tensor)):
                latency = latency + (self._machine.levels[outer].latency - latency) * place.kept.get((outer, tensor), 1)
        return latency


def _ratio(first: Values, second: Values) -> Values:
    return np.maximum(first / second, second / first)
