"""What no mapping can beat: every unit busy all the time, and each input and output crossing main memory once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.choose.mapper.fusion import demands, follows_readers
from tilewright.choose.mapper.tiles import accesses
from tilewright.choose.mapper.zeros import shares_of
from tilewright.core import scalar
from tilewright.core.scalar import Apply
from tilewright.cost.subscripts import distinct, linear_subscripts
from tilewright.cost.timing import access_energy, largest, leakage, level_cycles, word_bytes
from tilewright.hardware.machine import Machine
from tilewright.kernel.workload import Workload, WorkloadStatement


@dataclass(frozen=True, slots=True)
class Bound:
    """The cycles of the arithmetic and those of main memory, and the energy."""

    arithmetic: float
    main_memory: float
    energy: float

    @property
    def cycles(self) -> float:
        return max(self.arithmetic, self.main_memory)


def lower_bound(workload: Workload, machine: Machine) -> Bound:
    needed: dict[WorkloadStatement, dict[str, int]] = {}
    words: dict[tuple[str, bool], float] = {}
    work = computes = 0.0
    for statement in (x for x in reversed(workload.statements) if x.fixed is None):
        # A fused producer can skip what a strided reader never touches.
        sizes = needed[statement] = dict(statement.axes)
        for name, _, read in demands(statement, workload) if follows_readers(statement, workload) else ():
            touched = (distinct(linear_subscripts([at])[0], needed[reader]) for reader, at in read)
            sizes[name] = min(sizes[name], max(touched))
        functions = (part.function for part in scalar.walk(statement.value) if isinstance(part, Apply))
        shares = shares_of(statement, workload, machine)
        computes += math.prod(sizes.values()) * shares.computes
        work += math.prod(sizes.values()) * shares.cycles * machine.cycles_of(functions)
        for tensor, access, _ in accesses([*statement.loads, statement.target], statement.extents):
            written = tensor == statement.target.buffer
            if tensor in workload.outputs if written else tensor not in workload.writers:
                size = math.prod(distinct(axis.subscript, sizes) for axis in access)
                size = min(size, math.prod(workload.tensors[tensor].shape))
                size *= shares.packing(tensor, 0).moved * shares.needed.get(tensor, 1)
                words[tensor, written] = max(words.get((tensor, written), 0), size)
    main, loads = machine.levels[0], {(0, False): 0.0, (0, True): 0.0}
    energy = computes * (machine.target.arithmetic.energy or 0)
    for (tensor, written), size in words.items():
        buffer = workload.tensors[tensor]
        loads[0, written] += size * word_bytes(main, buffer)
        energy += float(access_energy(main, buffer, 0 if written else size, 0, size if written else 0))
    arithmetic, transfer = work / machine.units, float(largest(level_cycles(machine, loads).values()))
    return Bound(arithmetic, transfer, energy + leakage(machine, max(arithmetic, transfer)))
