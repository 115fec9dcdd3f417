"""Chooses a kernel's schedule for a processor."""

from __future__ import annotations

from dataclasses import replace

from tilewright.choose.candidate import Candidate, Variant
from tilewright.choose.cpu.direct import schedule_direct
from tilewright.choose.cpu.finalists import LEAST_CYCLES, cheapest
from tilewright.choose.cpu.fusion import reaches_of
from tilewright.choose.cpu.operands import rival_axes
from tilewright.choose.cpu.winograd import schedule_winograd
from tilewright.graph.ops.reductions import Contract
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Kernel
from tilewright.rewrite.operands import StoreAlong
from tilewright.steps.scheduled import Scheduled

LEAST_SHARED = 8 << 10
"""With fewer bytes of weights, a library's target may store them its own way, for the axis that is fastest on it."""


def choose_for_cpu(
    kernel: Kernel, machine: Machine, variant: Variant | None = None, lead: Candidate | None = None
) -> Candidate:
    """The tuned `variant` is taken if it is among the candidates. `lead` is what the machine's lead has chosen."""
    start = Scheduled(kernel, machine.target)
    follows = lead and sum(x.bytes for x in kernel.parameters if x.constant) >= LEAST_SHARED
    direct = schedule_direct(start, machine, variant, lead.axis if lead and follows else "")
    # Winograd multiplies the weights, which a core without a cache hierarchy has no room for.
    if not machine.target.caches or kernel.low_memory:
        return direct
    if not follows and direct.cycles >= LEAST_CYCLES and (rivals := rival_axes(kernel, machine)):
        others = (replace(schedule_direct(start, machine, variant, axis), axis=axis) for axis in rivals)
        direct = cheapest([direct, *others], machine)
    if steps := _along_shared_rows(kernel, machine):
        return min(direct, schedule_direct(start.then(*steps), machine, variant), key=lambda found: found.cycles)
    return schedule_winograd(start, machine, direct, variant, lead)


def _along_shared_rows(kernel: Kernel, machine: Machine) -> list[StoreAlong]:
    """For a chain of products, as in attention: stores the intermediates along the rows that the stages share.

    Each lane then has a row to itself. No reduction crosses lanes, the keys need no transposed copy, and the width of a
    head need not be a multiple of the vector's.
    """
    last = kernel.stages[-1]
    dtype, products = kernel.buffers[last.output].dtype, sum(isinstance(x.op, Contract) for x in kernel.stages)
    if products < 2 or not isinstance(last.op, Contract) or not dtype.is_float or machine.lanes(dtype) == 1:
        return []
    for name, extent in reversed(last.formula.extents.items()):
        reaches = reaches_of(kernel, name)
        if extent >= machine.lanes(dtype) and reaches and len(reaches) == len(kernel.intermediates):
            return [StoreAlong(buffer.name, reaches[buffer.name].axis) for buffer in kernel.intermediates]
    return []
