"""The steps for a target with a scratchpad: cut the loops, stage each array's window, and tile what is inside.

    for k_slice:
        copy kernel_cache <- kernel[k_slice]
        for h_slice:
            copy input_cache <- input[8 * h_slice - 1 ...]
            ... register tiles, as on any processor ...
            copy output[8 * h_slice ..., 32 * k_slice ...] <- output_cache

Every copy is finished where it stands. Lowering overlaps those of double buffers with the computation.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewright.choose.candidate import Candidate
from tilewright.choose.cpu.direct import Vectors, schedule_stages
from tilewright.choose.scratchpad import blocks
from tilewright.choose.scratchpad.operands import (
    SMALLEST_CACHED,
    inside_scratchpad,
    near_memory,
    rewritten,
    stays_in_place,
)
from tilewright.choose.scratchpad.search import Cuts, Search, SliceChoice, slice_windows
from tilewright.core.affine import Affine
from tilewright.core.names import Namer
from tilewright.cost.copies import aligned_size
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Memory
from tilewright.kernel.directive import ScheduleError
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.kernel.window import Window
from tilewright.steps.hoist_sum import HoistSum
from tilewright.steps.layouts import Relayout, format_layout
from tilewright.steps.levels import StoreIn
from tilewright.steps.loops import Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.step import Simplify, Step
from tilewright.steps.storage import ComputeAt, Stage
from tilewright.tree.layout import Layout, axis
from tilewright.tree.traversal import declarations

Staged = dict[str, Window]
"""The window that each cache holds, by the name of the cache."""


def schedule_sliced(kernel: Kernel, search: Search, budget: int) -> Scheduled | None:
    """None if no slice fits in `budget` bytes. `search` is for this kernel, wherever its parameters are."""
    machine, resident = search.machine, frozenset(buffer.name for buffer in kernel.parameters if buffer.level)
    start, vectors = rewritten(kernel, machine, bool(search.images))
    parts = [(start.kernel, search.best(resident, budget))]
    if parts[0][1] is None:
        # Each stage runs by itself. The caches of all are arguments of one call, so each gets only its share.
        alone = [stage_kernel(start.kernel, stage) for stage in start.kernel.stages]
        parts = [(x, Search(x, machine).best(resident, budget // len(alone))) for x in alone if len(alone) > 1]
    if not parts or not all(choice for _, choice in parts):
        return None
    scheduled, staged, fixed = start, Staged(), tuple[str, ...]()
    try:
        for part, choice in parts:
            assert choice
            steps, caches = _slicing_steps(part, choice, near_memory(machine), scheduled, len(parts) > 1)
            scheduled, staged = scheduled.then(*steps), staged | caches
            if choice.blocked:
                sizes = dict(part.stages[-1].formula.axes) | dict(choice.cuts)
                steps, fixed = blocks.block_steps(scheduled, sizes, near_memory(machine))
                scheduled = scheduled.then(*steps)
        return with_tiles(scheduled, machine, vectors, staged, fixed if choice and choice.blocked else None)
    except ScheduleError:
        return None


def stage_kernel(kernel: Kernel, stage: KernelStage) -> Kernel:
    """One stage by itself, with the intermediates that it uses as parameters."""
    read = dict.fromkeys(load.buffer for load in stage.loads() if load.buffer != stage.output)
    return Kernel(tuple(kernel.buffers[name] for name in (*read, stage.output)), (stage,), (), kernel.float_mode)


def cutting_steps(stage: KernelStage, cuts: Cuts) -> list[Step]:
    """Splits these axes of the stage's output, and puts the loops over their slices outermost."""
    steps: list[Step] = [Split(name, size, f"{name}_slice", name, stage.label) for name, size in cuts]
    own = [name for name, extent in stage.formula.axes if extent > 1]
    is_in_order = [name for name, _ in cuts] == own[:1] or not cuts
    return steps if is_in_order else [*steps, Reorder((*(f"{x}_slice" for x, _ in cuts), *own), stage.label)]


def _slicing_steps(
    kernel: Kernel, choice: SliceChoice, memory: Memory, scheduled: Scheduled, in_turn: bool
) -> tuple[list[Step], Staged]:
    stage, namer = kernel.stages[-1], Namer(declarations(scheduled.function))
    results, extents = dict(stage.formula.axes), dict(stage.formula.all_axes)
    cuts = tuple((name, size) for name, size in choice.cuts if size < extents[name])
    loops, windows = [f"{name}_slice" for name, _ in cuts], slice_windows(kernel, cuts, not choice.blocked)
    assert windows
    outer = tuple(cut for cut in cuts if cut[0] in results)
    # A loop of one slice keeps the caches of a stage that runs by itself away from the other stages.
    outer = outer or tuple((name, extent) for name, extent in results.items() if in_turn and extent > 1)[:1]
    steps, labels = cutting_steps(stage, outer), {f"{name}_slice": stage.label for name, _ in outer}
    if summed := [cut for cut in cuts if cut[0] not in results]:
        ((name, size),), partial = summed, namer("partial")
        order = (stage.formula.indices[p].variables for p in kernel.buffers[stage.output].order)
        axes = dict.fromkeys(x for names in order for x in sorted(names) if results[x] > 1)
        steps.append(Split(name, size, f"{name}_slice", name, stage.label))
        steps += [HoistSum(f"{name}_slice", tuple(axes), partial, stage.label), StoreIn(partial, memory.name)]
        labels[f"{name}_slice"] = partial
    doubled, staged = loops[len(loops) - choice.doubled :], Staged()

    def place(part: Window) -> tuple[str, str]:
        loop = next((x for x in reversed(loops) if x in part.loops), next(iter(labels), "") if in_turn else "")
        return loop, labels.get(loop, "")

    for buffer in (kernel.buffers[x.output] for x in reversed(kernel.stages[:-1])):
        steps += [ComputeAt(buffer.name, *place(windows[buffer.name]))] if windows[buffer.name].loops else []
        steps.append(StoreIn(buffer.name, memory.name))
    # Padded arrays are staged last, and so come first. The copies after their padding then share one wait.
    for part in sorted((windows[x.name] for x in kernel.parameters if x.name in windows), key=lambda x: bool(x.padded)):
        source, (loop, label) = part.source, place(part)
        layout = blocks.activation_layout(part.shape, memory) if _is_blocked(part, choice, memory) else None
        is_there = source.level and part.fill is None and (not layout or source.stored.indices == layout.indices)
        if not is_there and not stays_in_place(part, kernel) and (loop or not in_turn):
            staged[name := namer(f"{source.name}_{stage.label}_cache" if in_turn else f"{source.name}_cache")] = part
            text, copies = format_layout(layout) if layout else "", 2 if loop in doubled else 1
            steps.append(Stage(source.name, loop, label, memory.name, text, name, part.fill is not None, copies))
    return steps, staged


def _is_blocked(part: Window, choice: SliceChoice, memory: Memory) -> bool:
    return choice.blocked and blocks.is_activation(part.source, memory)


def with_tiles(
    scheduled: Scheduled,
    machine: Machine,
    vectors: Mapping[str, Vectors],
    staged: Staged,
    block_loops: tuple[str, ...] | None = None,
) -> Scheduled:
    """Schedules what is inside the slices like any small layer, and stores the weights as their caches want them."""
    inside, kernel = inside_scratchpad(machine), scheduled.kernel
    stages, vectors = list(kernel.stages), dict(vectors)
    for step in (step for step in scheduled.steps if isinstance(step, HoistSum)):
        stages[:0] = (replace(stages[0], label=label) for label in (f"{step.name}_start", step.name))
        vectors[step.name] = vectors.pop(step.of)
    slices = tuple(f"{name}_slice" for stage in stages for name, _ in stage.formula.all_axes)
    start = replace(scheduled.then(Simplify()), kernel=replace(kernel, stages=tuple(stages)))
    scheduled = schedule_stages(Candidate(start), inside, vectors, fixed=slices + (block_loops or ())).scheduled
    scheduled = replace(scheduled, kernel=kernel)
    if block_loops is not None:
        scheduled = scheduled.then(*blocks.finishing_steps(scheduled, near_memory(machine)))
    return scheduled.then(*_constants_by_slices(scheduled, staged))


def _constants_by_slices(scheduled: Scheduled, staged: Staged) -> Iterator[Step]:
    """Stores each constant slice by slice, so that one copy fetches one slice."""
    buffers = declarations(scheduled.function)
    for name, part in staged.items():
        source = part.source
        if not source.constant or name not in buffers or sum(x.source == source for x in staged.values()) > 1:
            continue
        cut = [p for p in range(len(part.shape)) if not part.is_whole(p)]
        if set(part.steps) <= {1} and all(part.origin[p] % part.shape[p] == Affine() for p in cut):
            stored, within = buffers[name].stored, {f"d{p}": axis(p) % part.shape[p] for p in cut}
            indices = (*(axis(p) // part.shape[p] for p in cut), *(x.substitute(within) for x in stored.indices))
            layout = Layout(indices, (*(math.ceil(source.shape[p] / part.shape[p]) for p in cut), *stored.shape))
            if cut[1:] or cut[:1] not in ([], [0]) or stored != Layout.ordered(part.shape, source.order):
                yield Relayout.to(source, layout)


def schedule_routine(kernel: Kernel, machine: Machine, budget: int) -> Scheduled:
    """Stages the operands of a custom operator as far as they fit, the small ones first."""
    steps, target = [], machine.target
    for buffer in sorted(kernel.parameters, key=lambda buffer: buffer.bytes):
        if not buffer.level and buffer.bytes >= SMALLEST_CACHED and aligned_size(buffer.bytes, target) <= budget:
            budget -= aligned_size(buffer.bytes, target)
            steps.append(Stage(buffer.name, memory=near_memory(machine).name, copies=1))
    return Scheduled(kernel, target).then(*steps)
