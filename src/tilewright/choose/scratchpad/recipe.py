"""The recipe for a target with a scratchpad: cut a kernel into slices, and hand one slice to the other recipes."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import replace

from tilewright.choose.cpu.register_tile import block_sizes
from tilewright.choose.scratchpad.options import Slicing
from tilewright.choose.scratchpad.search import Search
from tilewright.core.diagnostics import TilewrightError
from tilewright.cost.copies import aligned_size, scratchpad_of
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel
from tilewright.steps.schedule import DOCS
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.slices import InRows, InSlices, InTurn, StageOperands
from tilewright.steps.slicing.nesting import Recipe
from tilewright.steps.slicing.windows import SMALLEST_CACHED, Uncuttable
from tilewright.tree.nodes import REGISTERS
from tilewright.tree.traversal import local_buffers


def inside_scratchpad(target: Target) -> Target:
    """The machine as the computation of one slice sees it."""
    near = scratchpad_of(target)
    assert near
    return replace(target, memories=(replace(near, kind="main"),))


def resident_parameters(kernel: Kernel) -> frozenset[str]:
    return frozenset(buffer.name for buffer in kernel.parameters if buffer.level)


def schedule_sliced(kernel: Kernel, search: Search, budget: int, recipe: Recipe) -> Scheduled:
    """Raises `Uncuttable` if no slice fits in `budget` bytes. `recipe` schedules a kernel inside the scratchpad."""
    target = search.target
    near = scratchpad_of(target)
    assert near
    if choice := search.best(resident_parameters(kernel), budget):
        loops, sizes = tuple(name for name, _ in choice.cuts), tuple(size for _, size in choice.cuts)
        step = InSlices(loops, sizes, near.name, choice.doubled, choice.blocked)
        return step.chosen(kernel, target, recipe)
    if len(kernel.stages) == 1:
        raise Uncuttable
    # The caches of all stages are arguments of one call, so each stage gets only its share.
    share = budget // len(kernel.stages)
    return InTurn().chosen(kernel, target, lambda alone: schedule_sliced(alone, Search(alone, target), share, recipe))


def is_chain(kernel: Kernel) -> bool:
    """Whether it is two convolutions or pools that can be cut into the same rows."""
    try:
        return bool(InRows(1, "").cut(kernel))
    except Uncuttable:
        return False


def schedule_chain(kernel: Kernel, target: Target, slicing: Slicing, budget: int, recipe: Recipe) -> Scheduled:
    near, height = scratchpad_of(target), kernel.buffers[kernel.stages[-1].output].shape[2]
    assert near
    for rows in [min(8 * slicing.h_split, height)] if slicing.h_split else block_sizes(height):
        step = InRows(rows, near.name)
        piece, caches = step.cut(kernel)
        held = (*piece.intermediates, *(x for x in piece.windows if x.name in caches and not caches[x.name].over))
        room = budget - sum(aligned_size(math.prod(x.shape) * x.source.dtype.size, target) for x in held)
        inner = functools.partial(_stage_by_stage, target=target, k_split=slicing.k_split, room=room, recipe=recipe)
        with contextlib.suppress(Uncuttable):
            return step.chosen(kernel, target, inner)
    what = f"fused slices do not fit the limit of {budget} bytes of scratchpad"
    raise TilewrightError(what, remedy="Lower h_split or k_split, or leave out fuse.", docs=DOCS)


def _stage_by_stage(kernel: Kernel, target: Target, k_split: int | None, room: int, recipe: Recipe) -> Scheduled:
    """Each stage has its own caches of weights in `room` bytes. If that is too tight, equal ones are shared."""

    def by_channels(alone: Kernel, share: int) -> Scheduled:
        (stage,) = alone.stages
        channels, depth = stage.formula.indices[1].variable, alone.buffers[stage.output].shape[1]
        # The rows are held once, so a slice of channels must end where they do.
        only = ((channels, math.gcd(min(32 * k_split, depth), depth)),) if channels and k_split else None
        return schedule_sliced(alone, Search(alone, target, only=only), share, recipe)

    with contextlib.suppress(Uncuttable):
        return InTurn().chosen(kernel, target, lambda alone: by_channels(alone, room // len(kernel.stages)))
    together = InTurn(shared=True).chosen(kernel, target, lambda alone: by_channels(alone, room))
    caches = {x for x in local_buffers(together.function.body) if x.level not in ("", REGISTERS)}
    if sum(aligned_size(buffer.bytes, target) for buffer in caches - set(kernel.intermediates)) > room:
        raise Uncuttable
    return together


def schedule_routine(kernel: Kernel, target: Target, budget: int) -> Scheduled:
    """Stages the operands of a custom operator as far as they fit, the small ones first."""
    near = scratchpad_of(target)
    assert near
    staged = []
    for buffer in sorted(kernel.parameters, key=lambda buffer: buffer.bytes):
        if not buffer.level and buffer.bytes >= SMALLEST_CACHED and aligned_size(buffer.bytes, target) <= budget:
            budget -= aligned_size(buffer.bytes, target)
            staged.append(buffer.name)
    start = Scheduled(kernel, target)
    return start.then(StageOperands(tuple(staged), near.name)) if staged else start
