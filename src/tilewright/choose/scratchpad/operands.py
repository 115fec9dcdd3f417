"""The rewrites of a kernel that is to be sliced, and which of its arrays are copied into the scratchpad."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from tilewright.choose.cpu.direct import Vectors, with_operands
from tilewright.choose.cpu.transposes import scatters_bytes
from tilewright.choose.scratchpad import blocks
from tilewright.core import scalar
from tilewright.cost.copies import scratchpad_of
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Memory
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.kernel.reads import reads_of
from tilewright.kernel.window import SHORTEST_PADDED_RUN, Window
from tilewright.rewrite.operands import CopyOperand, Inline, TransposeOutput
from tilewright.steps.scheduled import Scheduled

SMALLEST_CACHED = 16
"""Bytes. A copy of a smaller operand costs more than reading it where it is."""


def near_memory(machine: Machine) -> Memory:
    memory = scratchpad_of(machine.target)
    assert memory
    return memory


def inside_scratchpad(machine: Machine) -> Machine:
    """The machine as the computation of one slice sees it."""
    target = replace(machine.target, memories=(replace(near_memory(machine), kind="main"),))
    return replace(machine, target=target, weights_bytes=math.inf)


def rewritten(kernel: Kernel, machine: Machine, blocked: bool = False) -> tuple[Scheduled, Mapping[str, Vectors]]:
    """The processor's own rewrites, without the copies of operands that the copy engine makes anyway."""
    memory, inside, label = near_memory(machine), inside_scratchpad(machine), kernel.stages[-1].label
    start = Scheduled(blocks.with_channels_last(kernel, memory) if blocked else kernel, machine.target)
    scheduled, vectors = with_operands(start, inside)
    if blocked:
        scheduled = Scheduled(kernel, machine.target).then(*scheduled.steps)
    elif label in vectors and scatters_bytes(kernel, vectors[label].along, inside):
        scheduled, vectors = with_operands(start.then(TransposeOutput(vectors[label].along, label)), inside)
    copies = [x.output for x in scheduled.kernel.stages if _engine_can_make(x, scheduled.kernel, memory, blocked)]
    # A copy that is all that a step adds is not made in the first place, unless a later step counts the reads.
    if any(isinstance(x, CopyOperand) and x.name in copies for x in scheduled.steps[-1:]):
        copies.remove(getattr(scheduled.steps[-1], "name", ""))
        scheduled = Scheduled(kernel, machine.target).then(*scheduled.steps[:-1])
    return scheduled.then(*map(Inline, copies)), vectors


def _engine_can_make(stage: KernelStage, kernel: Kernel, memory: Memory, blocked: bool) -> bool:
    """Whether the stage only copies an operand with its padding, and keeps its contiguous axis."""
    reads = reads_of(stage.formula.value)
    if not stage.feeds or stage.formula.reduction or [x.whole for x in reads] != [stage.formula.value]:
        return False
    source, copy = kernel.buffers[reads[0].load.buffer], kernel.buffers[stage.output]
    if source.bytes < SMALLEST_CACHED or (reads[0].guard and source in kernel.intermediates):
        return False
    if blocked and blocks.is_activation(source, memory):
        return True
    orders = [[p for p in x.order if copy.shape[p] > 1] for x in (source, copy)]
    is_short = any(source.shape[p] * source.dtype.size < SHORTEST_PADDED_RUN for p in source.order[-1:])
    is_widened = any(source.shape[p] < copy.shape[p] for p in source.order[-1:])
    return orders[0] == orders[1] and len(copy.stored.shape) == len(copy.shape) and not (is_short and is_widened)


def stays_in_place(part: Window, kernel: Kernel) -> bool:
    """Whether an array is not worth a copy: it is tiny, written with gaps, or a table that is read in few places."""
    if part.fill is not None:
        return False
    loads = (load for stage in kernel.stages for load in stage.loads() if load.buffer == part.source.name)
    points = max(math.prod(extent for _, extent in stage.formula.all_axes) for stage in kernel.stages)
    is_sparse = math.prod(part.source.shape) > points and any(map(scalar.children, loads))
    return is_sparse or part.source.bytes < SMALLEST_CACHED or (part.written and not part.overwritten)
