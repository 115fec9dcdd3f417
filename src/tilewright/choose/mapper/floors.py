"""What a group of statements might cost at best, judging from the mapping that each of them has alone.

These guesses only decide which groups are worth a search.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.choose.mapper.batch import Costs
from tilewright.choose.mapper.bounds import lower_bound
from tilewright.choose.mapper.fusion import demands
from tilewright.choose.mapper.places import accesses_of
from tilewright.choose.mapper.templates import Arrangement
from tilewright.choose.mapper.tiles import Values
from tilewright.cost.subscripts import distinct, extent, linear_subscripts
from tilewright.cost.timing import Loads, access_energy, level_cycles, word_bytes
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Memory
from tilewright.kernel.workload import Workload


@dataclass(frozen=True, slots=True)
class Touch:
    """One of a statement's accesses. The lists have an entry for each level that might be the tensor's home."""

    written: bool
    bytes: Sequence[float]
    """The bytes of one pass over the elements that it touches."""
    energy: Sequence[float]
    """How the statement's energy changes."""


@dataclass(frozen=True, slots=True)
class Demand:
    """What one statement asks of the machine."""

    cycles: float
    """If main memory never held it up."""
    unit_cycles: float
    """The cycles of the arithmetic, times the units that it takes of the outermost array."""
    energy: float
    is_reduction: bool
    touches: Sequence[Touch]


def demand_of(single: Workload, machine: Machine, costs: Costs) -> Demand:
    """`costs` has the statement's best mapping in its first column."""

    def first(values: Values) -> float:
        return float(np.ravel(values)[0])

    (statement,), touches, seen = single.statements, [], set()
    for position, (tensor, access, _) in enumerate(every := accesses_of(statement), 1):
        buffer, written = single.tensors[tensor], position == len(every)
        size = min(math.prod(distinct(x.subscript, statement.extents) for x in access), math.prod(buffer.shape))
        energy, saved = [], 0.0
        for level, memory in enumerate(machine.levels):
            saved += 0 if tensor in seen else first(costs.spent.get((level, tensor), 0))
            needed = access_energy(memory, buffer, 0 if written else size, 0, size if written else 0)
            energy.append(float(needed) - saved if level else 0)
        seen.add(tensor)
        touches.append(Touch(written, [size * word_bytes(memory, buffer) for memory in machine.levels], energy))
    # A nest that waits for main memory had no reason to use the chip well.
    bound = lower_bound(single, machine)
    cycles = bound.arithmetic if bound.main_memory > bound.arithmetic else first(costs.busy)
    return Demand(cycles, first(costs.unit_cycles), first(costs.energy), bool(statement.reduced), touches)


def floor(
    needs: Sequence[Demand],
    tensors: Sequence[Sequence[str]],
    homes: Mapping[str, int],
    arrangement: Arrangement,
    machine: Machine,
) -> tuple[float, float, float]:
    """Cycles, energy and bytes of main memory. `tensors` names each statement's touches, and `homes` those on chip."""

    def ports(loads: Loads) -> dict[int, float]:
        return {level: float(x) / machine.levels[level].instances for level, x in level_cycles(machine, loads).items()}

    energy, inner, fetched = sum(x.energy for x in needs), [], set()
    overlaps = arrangement.is_staged or arrangement.home > 1
    # The work of a reduction can hide the transfers of the elementwise statements after it.
    parts: list[tuple[float, float]] = []
    total: Loads = {}
    for demand, names in zip(needs, tensors, strict=True):
        loads: Loads = {}
        for touch, name in zip(demand.touches, names, strict=True):
            port = (home := homes.get(name, 0)), touch.written
            energy += touch.energy[home]
            loads[port] = loads.get(port, 0) + touch.bytes[home]
            total[port] = total.get(port, 0) + (0 if not home and name in fetched else touch.bytes[home])
            fetched.add(name)
        busy = ports(loads)
        inner.append(max([demand.cycles, *(cycles for level, cycles in busy.items() if level)]))
        work, transfers = parts.pop() if parts and overlaps and not demand.is_reduction else (0, 0)
        parts.append((work + inner[-1], transfers + busy.get(0, 0)))
    if arrangement.timing != "sequence":
        # A nest fills a rectangle of the array, so it gives up whole rows.
        array = next(list(array.values()) for array in machine.arrays if array)
        cycles = max(*inner, _side_by_side([x.unit_cycles * max(array) / math.prod(array) for x in needs], max(array)))
    else:
        cycles = sum(map(max, parts))
    moved = total.get((0, False), 0) + total.get((0, True), 0)
    return max([cycles, *ports(total).values()]) + (machine.levels[0].latency if moved else 0), energy, moved


def least_fused_bytes(group: Workload, memory: Memory) -> float:
    """What the tensors between fused statements take in `memory` when the shared loops cut them finest."""
    *producers, last = statements = group.statements
    lengths, live = {last: dict.fromkeys(last.extents, 1)}, [0.0] * len(statements)
    for position, statement in reversed(list(enumerate(producers))):
        own = lengths[statement] = dict(statement.extents)
        for name, _, read in demands(statement, group):
            spans = (extent(linear_subscripts([index])[0], lengths[reader]) for reader, index in read)
            own[name] = min(own[name], max(spans))
        tensor = group.tensors[statement.target.buffer]
        size = math.prod(n for name, n in own.items() if name not in statement.reduced) * word_bytes(memory, tensor)
        for during in range(position, statements.index(group.readers[tensor.name][-1]) + 1):
            live[during] += size
    return max(live)


def _side_by_side(work: Sequence[float], units: int) -> float:
    """The time of the slowest job, when the units are shared out as well as they can be."""
    if len(work) > units:
        return math.inf
    shares = [max(1, int(x / sum(work) * (units - len(work)))) for x in work]
    for _ in range(units - sum(shares)):
        shares[max(range(len(work)), key=lambda job: work[job] / shares[job])] += 1
    return max(x / share for x, share in zip(work, shares, strict=True))
