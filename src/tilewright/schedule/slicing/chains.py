"""Slices convolutions together, so that the tensor between them only ever exists a slice at a time.

for h_slice:
    copy the rows of the input that this slice needs, with the halos of both windows
    for k_slice: copy a slice of the first kernel, and compute those channels of the rows between
    for k_slice: copy a slice of the second kernel, and compute those channels of the output
    copy the output's rows
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.core.diagnostics import TilewrightError
from tilewright.cost.copies import aligned_size, scratchpad_of
from tilewright.hardware.target import Target
from tilewright.schedule.group import Group, Scheduled
from tilewright.schedule.recipes.register_tile import block_sizes
from tilewright.schedule.slicing.blocks import image_axes
from tilewright.schedule.slicing.nesting import Cache, Recipe, in_turn, nest_slices, stage_group
from tilewright.schedule.slicing.options import DOCS, Slicing
from tilewright.schedule.slicing.recipe import build, resident_parameters
from tilewright.schedule.slicing.search import Search
from tilewright.schedule.slicing.windows import Slice, Uncuttable, cut_group


def _cut(group: Group, rows: int) -> Slice:
    batch, _, height, _ = image_axes(group) or ("",) * 4
    return cut_group(group, ((batch, 1), (height, rows)))


def is_chain(group: Group) -> bool:
    """Whether its stages are convolutions or pools that can be cut into the same rows."""
    if len(group.stages) < 2 or not all(image_axes(stage_group(group, stage)) for stage in group.stages):
        return False
    try:
        return bool(_cut(group, 1))
    except Uncuttable:
        return False


def schedule_chain(group: Group, target: Target, slicing: Slicing, budget: int, recipe: Recipe) -> Scheduled:
    near, height = scratchpad_of(target), group.buffers[group.stages[-1].output].shape[2]
    assert near

    def by_channels(alone: Group, room: int) -> Scheduled | None:
        _, channels, _, _ = image_axes(alone) or ("",) * 4
        depth = alone.buffers[alone.stages[0].output].shape[1]
        # The rows are held once, so a slice of channels must end where they do.
        size = slicing.k_split and math.gcd(min(32 * slicing.k_split, depth), depth)
        search = Search(alone, target, only=((channels, size),) if size else None)
        choice = search.best(resident_parameters(alone), room)
        return choice and build(alone, choice, target, recipe)

    for rows in [min(8 * slicing.h_split, height)] if slicing.h_split else block_sizes(height):
        piece = _cut(group, rows)
        images = [window for window in piece.windows if window.source.name not in group.constants]
        sizes = (math.prod(x.shape) * x.source.dtype.size for x in (*images, *piece.intermediates))
        room = (budget - sum(aligned_size(size, target) for size in sizes)) // len(group.stages)

        def stages_in_turn(rows_of: Group, room: int = room) -> Scheduled:
            if room < 0 or not (scheduled := in_turn(rows_of, lambda alone: by_channels(alone, room))):
                raise Uncuttable
            return scheduled

        try:
            caches = {window.name: Cache(near.name) for window in images}
            scheduled = nest_slices(group, piece, caches, stages_in_turn, target.vector.bytes, near.name)
        except Uncuttable:
            continue
        return replace(scheduled, description=f"Stages fused for each {rows} rows.\n{scheduled.description}")
    remedy = "Lower h_split or k_split, or leave out fuse."
    raise TilewrightError(
        f"fused slices do not fit the limit of {budget} bytes of scratchpad", remedy=remedy, docs=DOCS
    )
