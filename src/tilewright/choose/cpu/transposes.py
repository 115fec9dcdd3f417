"""Transposes in vector registers, in place of gathering or scattering elements one by one.

A copy that changes the contiguous axis runs tile by tile. A reduction that would scatter its results writes them as
its vectors hold them, and such a copy follows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.choose.candidate import Candidate
from tilewright.choose.cpu.roles import LoopRoles
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Load
from tilewright.core.sizes import typical
from tilewright.hardware.instructions import INSTRUCTIONS
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Kernel
from tilewright.steps.binding import Parallel, Tensorize
from tilewright.steps.loops import Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.step import Step
from tilewright.tree.regions import stride


@dataclass(frozen=True, slots=True)
class _Transposer:
    instruction: str
    least_side: int
    short_side: int
    long_side: int
    cycles_per_element: float


_BYTES = _Transposer("transpose_i8", 4, 64, 128, 0.1)
_WORDS = _Transposer("transpose_32", 4, 128, 128, 0.6)
SHORT_SUM = 64
"""Scattering the results of a longer sum costs less than a pass that transposes them."""
SHARED_ELEMENTS = 1 << 15
"""A smaller copy is not worth sharing among threads."""


def _transposer(dtype: DType, machine: Machine) -> _Transposer | None:
    """Words are turned only by cores with caches. The others move them with the copy engine or strided loads."""
    unit = machine.target.vector
    chosen = {1: _BYTES, 4: _WORDS if machine.target.caches and machine.lanes(dtype) >= 4 else None}.get(dtype.size)
    return chosen if chosen and INSTRUCTIONS[chosen.instruction].is_among(unit.instructions) else None


def schedule_transpose(roles: LoopRoles, machine: Machine) -> Candidate | None:
    """None unless the stage is such a copy."""
    target, source, extents = roles.store.target, roles.store.value, roles.extents
    if not isinstance(source, Load) or (unit := _transposer(source.dtype, machine)) is None:
        return None
    sides = [next((name for name in extents if roles.stride(x, name) == 1), "") for x in (source, target)]
    if len({"", *sides}) < 3 or min(extents[name] for name in sides) < unit.least_side:
        return None
    fixed = unit is _WORDS or all(loop.extent for loop in roles.loops if loop.name in sides)
    if not fixed or not all(roles.stride(x, name) for x in (source, target) for name in sides):
        return None
    short, long = sorted(sides, key=extents.__getitem__)
    cut = {name: size for name, size in ((short, unit.short_side), (long, unit.long_side)) if extents[name] > size}
    steps: list[Step] = [Split(name, size, f"{name}_tile", name, roles.label) for name, size in cut.items()]
    outer = {name: n for name, n in extents.items() if name not in sides}
    outer |= {f"{name}_tile": -(-extents[name] // size) for name, size in cut.items()}
    steps += [Reorder((*outer, short, long), roles.label), Tensorize(unit.instruction, (short, long), roles.label)]
    elements = math.prod(extents.values())
    cycles = elements * unit.cycles_per_element
    if machine.threads > 1 and unit is _WORDS and outer and roles.repeats == 1 and elements >= SHARED_ELEMENTS:
        shared = max(outer, key=outer.__getitem__)
        steps.append(Parallel(shared, roles.label))
        cycles /= min(machine.threads, outer[shared])
    scheduled = roles.scheduled.attempt(*steps)
    return Candidate(scheduled, cycles) if scheduled else None


def scatters_bytes(kernel: Kernel, along: str, machine: Machine) -> bool:
    """Whether the kernel is one reduction whose vectors along `along` would be stored lane by lane."""
    formula, output = kernel.stages[-1].formula, kernel.buffers[kernel.stages[-1].output]
    if (unit := _transposer(output.dtype, machine)) is None or kernel.low_memory:
        return False
    if unit is _WORDS and math.prod(typical(n) for _, n in formula.all_axes[len(formula.axes) :]) > SHORT_SUM:
        return False
    element, extents = output.at(*formula.indices), formula.extents
    strides = {x: stride(element, output, x, formula.ranges) for x in extents if extents[x] > 1}
    scattered = extents.get(along, 0) >= unit.least_side and (strides[along] or 0) >= unit.least_side
    return scattered and len(kernel.stages) == 1 and None not in strides.values()
