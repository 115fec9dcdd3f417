"""For targets whose vectors transpose tiles of bytes, and are too long to gather or scatter them one by one.

A copy that changes the contiguous axis runs tile by tile. A reduction that would scatter its results writes them as
its vectors hold them, and such a copy follows.
"""

from __future__ import annotations

import math

from tilewright.choose.candidate import Candidate
from tilewright.choose.cpu.roles import LoopRoles
from tilewright.core.scalar import Load
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Kernel
from tilewright.steps.binding import Tensorize
from tilewright.steps.loops import Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.step import Step
from tilewright.tree.regions import stride

TRANSPOSE = "transpose_i8"
LEAST_SIDE, SHORT_SIDE, LONG_SIDE = 8, 64, 128
CYCLES_PER_BYTE = 0.1


def schedule_transpose(roles: LoopRoles, machine: Machine) -> Candidate | None:
    """None unless the stage is such a copy."""
    target, source, extents = roles.store.target, roles.store.value, roles.extents
    if TRANSPOSE not in machine.target.vector.instructions or not isinstance(source, Load) or source.dtype.size > 1:
        return None
    sides = [next((name for name in extents if roles.stride(x, name) == 1), "") for x in (source, target)]
    if len({"", *sides}) < 3 or min(extents[name] for name in sides) < LEAST_SIDE:
        return None
    fixed = all(loop.extent for loop in roles.loops if loop.name in sides)
    if not fixed or not all(roles.stride(x, name) for x in (source, target) for name in sides):
        return None
    short, long = sorted(sides, key=extents.__getitem__)
    cut = {name: size for name, size in ((short, SHORT_SIDE), (long, LONG_SIDE)) if extents[name] > size}
    steps: list[Step] = [Split(name, size, f"{name}_tile", name, roles.label) for name, size in cut.items()]
    order = (*(name for name in extents if name not in sides), *(f"{name}_tile" for name in cut), short, long)
    steps += [Reorder(order, roles.label), Tensorize(TRANSPOSE, (short, long), roles.label)]
    scheduled = roles.scheduled.attempt(*steps)
    return Candidate(scheduled, math.prod(extents.values()) * CYCLES_PER_BYTE) if scheduled else None


def scatters_bytes(kernel: Kernel, along: str, machine: Machine) -> bool:
    """Whether the kernel is one reduction whose vectors along `along` would be stored byte by byte."""
    formula, output = kernel.stages[-1].formula, kernel.buffers[kernel.stages[-1].output]
    if TRANSPOSE not in machine.target.vector.instructions or output.dtype.size > 1 or kernel.low_memory:
        return False
    element, extents = output.at(*formula.indices), formula.extents
    strides = {x: stride(element, output, x, formula.ranges) for x in extents if extents[x] > 1}
    scattered = extents.get(along, 0) >= LEAST_SIDE and (strides[along] or 0) >= LEAST_SIDE
    return scattered and len(kernel.stages) == 1 and None not in strides.values()
