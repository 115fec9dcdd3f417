"""Slices two convolutions together, so that the tensor between them only ever exists a slice at a time.

for h_slice:
    copy the rows of the input that this slice needs, with the halos of both windows
    for k_slice: copy a slice of the first kernel, and compute those channels of the rows between
    for k_slice: copy a slice of the second kernel, and compute those channels of the output
    copy the output's rows
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from tilewright.choose.cpu.register_tile import block_sizes
from tilewright.choose.scratchpad.blocks import image_axes
from tilewright.choose.scratchpad.nesting import Cache, Recipe, in_turn, nest_slices, stage_group
from tilewright.choose.scratchpad.options import DOCS, Slicing
from tilewright.choose.scratchpad.recipe import build, resident_parameters
from tilewright.choose.scratchpad.search import Search
from tilewright.choose.scratchpad.windows import Slice, Uncuttable, Window, cut_group, stored_order
from tilewright.core.diagnostics import TilewrightError
from tilewright.cost.copies import aligned_size, scratchpad_of
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel, Scheduled
from tilewright.tree.nodes import REGISTERS, Function, Scope
from tilewright.tree.traversal import local_buffers, rename_buffers


def _cut(group: Kernel, rows: int) -> Slice:
    batch, _, height, _ = image_axes(group) or ("",) * 4
    return cut_group(group, ((batch, 1), (height, rows)))


def is_chain(group: Kernel) -> bool:
    """Whether it is two convolutions or pools that can be cut into the same rows."""
    if len(group.stages) != 2 or not all(image_axes(stage_group(group, stage)) for stage in group.stages):
        return False
    try:
        return bool(_cut(group, 1))
    except Uncuttable:
        return False


def schedule_chain(group: Kernel, target: Target, slicing: Slicing, budget: int, recipe: Recipe) -> Scheduled:
    near, height = scratchpad_of(target), group.buffers[group.stages[-1].output].shape[2]
    assert near
    for rows in [min(8 * slicing.h_split, height)] if slicing.h_split else block_sizes(height):
        piece = _cut(group, rows)
        *sources, result = (window for window in piece.windows if window.source.name not in group.constants)
        caches = {window.name: Cache(near.name) for window in sources}
        caches[result.name] = Cache(near.name, over=_dead_cache(piece, sources, result))
        held = (*sources, *piece.intermediates, *[result] * (not caches[result.name].over))
        room = budget - sum(aligned_size(math.prod(x.shape) * x.source.dtype.size, target) for x in held)
        inner = functools.partial(_stage_by_stage, target=target, k_split=slicing.k_split, room=room, recipe=recipe)
        with contextlib.suppress(Uncuttable):
            scheduled = nest_slices(group, piece, caches, inner, target.vector.bytes, near.name)
            return replace(scheduled, description=f"Stages fused for each {rows} rows.\n{scheduled.description}")
    what = f"fused slices do not fit the limit of {budget} bytes of scratchpad"
    raise TilewrightError(what, remedy="Lower h_split or k_split, or leave out fuse.", docs=DOCS)


def _dead_cache(piece: Slice, sources: Sequence[Window], result: Window) -> str:
    """A window that the last stage does not read, and in which its results fit."""
    needed = {load.buffer for load in piece.stages[-1].loads()}
    for window in sources:
        alike = window.source.dtype is result.source.dtype and stored_order(window.source) == stored_order(
            result.source
        )
        if window.name not in needed and alike and all(map(operator.ge, window.shape, result.shape)):
            return window.name
    return ""


def _stage_by_stage(group: Kernel, target: Target, k_split: int | None, room: int, recipe: Recipe) -> Scheduled:
    """Each stage has its own caches of weights in `room` bytes. If that is too tight, equal ones are shared."""

    def by_channels(alone: Kernel, share: int) -> Scheduled | None:
        (stage,) = alone.stages
        channels, depth = stage.formula.indices[1].variable, alone.buffers[stage.output].shape[1]
        # The rows are held once, so a slice of channels must end where they do.
        only = ((channels, math.gcd(min(32 * k_split, depth), depth)),) if channels and k_split else None
        choice = Search(alone, target, only=only).best(resident_parameters(alone), share)
        return build(alone, choice, target, recipe) if choice else None

    if apart := in_turn(group, lambda alone: by_channels(alone, room // len(group.stages))):
        return apart
    if together := in_turn(group, lambda alone: by_channels(alone, room)):
        function = _sharing_caches(together.function)
        caches = {x for x in local_buffers(function.body) if x.level != REGISTERS} - set(group.intermediates)
        if sum(aligned_size(buffer.bytes, target) for buffer in caches if buffer.level) <= room:
            return replace(together, function=function)
    raise Uncuttable


def _sharing_caches(function: Function) -> Function:
    """Gives the equal caches of the two stages one name, and so one place."""
    assert isinstance(function.body, Scope)
    first, second = function.body.children
    own = {buffer.name for buffer in local_buffers(second)}
    free = [buffer for buffer in local_buffers(first) if buffer.level != REGISTERS and buffer.name not in own]
    names = {}
    for buffer in local_buffers(second):
        if twin := next((x for x in free if replace(x, name=buffer.name) == buffer), None):
            names[buffer.name] = twin.name
            free.remove(twin)
    return replace(function, body=replace(function.body, children=(first, rename_buffers(second, names))))
