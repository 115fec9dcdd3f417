"""Slices two convolutions together, so that the tensor between them exists only a few rows at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from tilewright.choose.cpu.register_tile import block_sizes
from tilewright.choose.scratchpad.blocks import image_axes
from tilewright.choose.scratchpad.operands import near_memory, rewritten, stays_in_place
from tilewright.choose.scratchpad.options import DOCS, Slicing
from tilewright.choose.scratchpad.recipe import Staged, cutting_steps, stage_kernel, with_tiles
from tilewright.choose.scratchpad.search import slice_windows
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.names import Namer
from tilewright.cost.copies import aligned_size
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Memory
from tilewright.kernel.kernel import Kernel
from tilewright.kernel.reads import reads_of
from tilewright.steps.levels import StoreIn
from tilewright.steps.overlay import Overlay
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.step import Step
from tilewright.steps.storage import ComputeAt, Stage
from tilewright.tree.nodes import REGISTERS
from tilewright.tree.traversal import local_buffers


def is_pair(kernel: Kernel) -> bool:
    """Whether it is two convolutions or pools, of which the second has no padding."""
    if len(kernel.stages) != 2 or len(kernel.intermediates) != 1 or not all(map(image_axes, kernel.stages)):
        return False
    reduction = kernel.stages[-1].formula.reduction
    return reduction is not None and not any(read.guard for read in reads_of(reduction.term))


def schedule_pair(kernel: Kernel, machine: Machine, slicing: Slicing, budget: int) -> Scheduled:
    """Takes the most rows, and then the most channels, that fit. Caches share their bytes only where they must."""
    (start, vectors), memory = rewritten(kernel, machine), near_memory(machine)
    _, depth, height, _ = kernel.buffers[kernel.stages[-1].output].shape
    row_counts = [min(memory.block[0] * slicing.h_split, height)] if slicing.h_split else block_sizes(height)
    depths = [memory.block[2] * slicing.k_split] if slicing.k_split else block_sizes(depth, memory.block[2])

    def fits(scheduled: Scheduled) -> bool:
        held = {x for x in local_buffers(scheduled.function.body) if x.level != REGISTERS}
        return sum(aligned_size(x.bytes, machine.target) for x in held) <= budget

    for rows, channels in itertools.product(row_counts, depths):
        staged = Staged()
        if not (sliced := start.attempt(*_steps(start.kernel, rows, channels, memory, staged))):
            continue
        shared, overlays = sliced, list[Step]()
        for step in _overlays(staged):
            if not fits(shared) and (longer := shared.attempt(step)):
                shared, overlays = longer, [*overlays, step]
        if fits(shared):
            return with_tiles(sliced, machine, vectors, staged).then(*overlays)
    what = f"fused slices do not fit the limit of {budget} bytes of scratchpad"
    raise TilewrightError(what, remedy="Lower h_split or k_split, or leave out fuse.", docs=DOCS)


def _steps(kernel: Kernel, rows: int, channels: int, memory: Memory, staged: Staged) -> Iterator[Step]:
    """Yields the steps that slice the pair, and records each cache in `staged`."""
    last, namer = kernel.stages[-1], Namer(kernel.buffers)
    (batch, _, height, _), extents = image_axes(last) or (), dict(last.formula.axes)
    cuts = tuple((name, size) for name, size in ((batch, 1), (height, rows)) if size < extents[name])
    loop, of = (f"{cuts[-1][0]}_slice", last.label) if cuts else ("", "")
    yield from cutting_steps(last, cuts)
    for stage in reversed(kernel.stages[:-1]):
        yield from [ComputeAt(stage.output, loop, of)] if loop else []
        yield StoreIn(stage.output, memory.name)
    windows = slice_windows(kernel, cuts) or {}
    for part in (windows[x.name] for x in kernel.parameters if x.name in windows and not x.constant):
        staged[name := namer(f"{part.source.name}_cache")] = part
        yield Stage(part.source.name, loop, of, memory.name, "", name, part.fill is not None, 1)
    for stage in (stage for stage in kernel.stages if not stage.feeds):
        alone, (_, along, *_) = stage_kernel(kernel, stage), image_axes(stage) or ()
        depth = dict(stage.formula.axes)[along]
        if depth == 1 or not alone.constants:
            continue
        # The rows are held once, so a slice of channels must end where they do.
        size = math.gcd(min(channels, depth), depth)
        yield from cutting_steps(stage, ((along, size),))
        for part in (slice_windows(alone, ((along, size),)) or {}).values():
            if part.source.constant and not stays_in_place(part, alone):
                staged[name := namer(f"{part.source.name}_{stage.label}_cache")] = part
                yield Stage(part.source.name, f"{along}_slice", stage.label, memory.name, name=name, copies=1)


def _overlays(staged: Staged) -> Iterator[Overlay]:
    """The results over an input, and then the second stage's weights over the first one's."""
    tensors = [name for name, part in staged.items() if not part.source.constant]
    yield from (Overlay(tensors[-1], name) for name in tensors[:-1])
    weights = [name for name, part in staged.items() if part.source.constant]
    largest = sorted(weights, key=lambda name: -math.prod(staged[name].shape))[:2]
    if len(largest) == 2:
        yield Overlay(*sorted(largest, key=weights.index, reverse=True))
