"""The recipe for a target with a scratchpad: cut a group into slices, and hand one slice to the other recipes."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from tilewright.choose.scratchpad import blocks
from tilewright.choose.scratchpad.nesting import Cache, Recipe, in_turn, nest_slices
from tilewright.choose.scratchpad.search import Choice, Search, windows_in_place
from tilewright.choose.scratchpad.windows import Slice, all_axes, cut_group
from tilewright.cost.copies import scratchpad_of
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel, Scheduled


def inside_scratchpad(target: Target) -> Target:
    """The machine as the computation of one slice sees it."""
    near = scratchpad_of(target)
    assert near
    return replace(target, memories=(replace(near, kind="main"),))


def resident_parameters(group: Kernel) -> frozenset[str]:
    return frozenset(buffer.name for buffer in group.parameters if buffer.level)


def schedule_sliced(group: Kernel, search: Search, budget: int, recipe: Recipe) -> Scheduled | None:
    """None if no slice fits in `budget` bytes. `recipe` schedules a group whose operands are all in the scratchpad."""
    if choice := search.best(resident_parameters(group), budget):
        return build(group, choice, search.target, recipe)
    if len(group.stages) == 1:
        return None
    # The caches of all stages are arguments of one call, so each stage gets only its share.
    share = budget // len(group.stages)
    return in_turn(group, lambda alone: schedule_sliced(alone, Search(alone, search.target), share, recipe))


def build(group: Kernel, choice: Choice, target: Target, recipe: Recipe) -> Scheduled:
    near = scratchpad_of(target)
    assert near
    piece = cut_group(group, choice.cuts, compact=not choice.blocked)
    caches = _caches(group, piece, choice, near.name)
    formula = group.stages[-1].formula
    reduced = dict(all_axes(formula)[len(formula.axes) :])
    parts = sum(size < reduced.get(name, 0) for name, size in choice.cuts)
    if choice.blocked:
        names = blocks.image_axes(group) or ()
        recipe = functools.partial(blocks.block_by_block, names=names, vector=target.vector, recipe=recipe)
    scheduled = nest_slices(group, piece, caches, recipe, target.vector.bytes, near.name, parts)
    return replace(
        scheduled,
        description="\n".join(filter(None, [_describe(group, piece, choice, near.name), scheduled.description])),
        cycles=choice.exposed + max(scheduled.cycles, choice.hidden),
        bottleneck="copies" if choice.exposed + choice.hidden > scheduled.cycles else scheduled.bottleneck,
    )


def _caches(group: Kernel, piece: Slice, choice: Choice, level: str) -> dict[str, Cache]:
    in_place, caches = windows_in_place(group, piece), {}
    doubled = {loop.name for loop in piece.loops[len(piece.loops) - choice.doubled :]}
    needed = (
        {x.name: x.shape for x in cut_group(group, choice.cuts[:-1], compact=False).windows} if choice.blocked else {}
    )
    for window in piece.windows:
        constant = window.source.name in group.constants
        blocked = choice.blocked and not constant and blocks.is_activation(window.source)
        usable = not (blocked and blocks.must_be_blocked(window.source))
        if (window.name in in_place or (window.source.level and usable)) and (
            constant or not window.leaves_source(piece.ranges)
        ):
            continue
        layout, filled = blocks.cache_layout(window.shape, needed[window.name]) if blocked else (None, None)
        caches[window.name] = Cache(level, 2 if window.loops & doubled else 1, layout, filled)
    return caches


def _describe(group: Kernel, piece: Slice, choice: Choice, level: str) -> str:
    extents = dict(all_axes(group.stages[-1].formula))
    sizes = " x ".join(f"{size} {name}" for name, size in choice.cuts if size < extents[name])
    count = math.prod(loop.extent or 0 for loop in piece.loops)
    parts = [f"{count} slices of {sizes} in {level}" if count > 1 else f"One slice in {level}"]
    parts += ["in blocks of 8 x 8 x 32"] * choice.blocked + ["with double buffers"] * bool(choice.doubled)
    return f"{', '.join(parts)}."
