"""The recipe for a target with a scratchpad: cut a group into slices, and hand one slice to the other recipes."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from tilewright.core.names import Namer
from tilewright.cost.copies import scratchpad_of
from tilewright.hardware.target import Target
from tilewright.schedule.group import Derived, Group, Scheduled, Stage
from tilewright.schedule.slicing import blocks
from tilewright.schedule.slicing.nesting import Cache, Recipe, combined, nest_slices
from tilewright.schedule.slicing.options import Slicing
from tilewright.schedule.slicing.search import Choice, Search, windows_in_place
from tilewright.schedule.slicing.windows import Slice, all_axes, cut_group
from tilewright.tree.nodes import Buffer, Function, Node, Scope
from tilewright.tree.traversal import declarations, rename_buffers


def inside_scratchpad(target: Target) -> Target:
    """The machine as the computation of one slice sees it."""
    near = scratchpad_of(target)
    assert near
    return replace(target, memories=(replace(near, kind="main"),))


def resident_parameters(group: Group) -> frozenset[str]:
    return frozenset(buffer.name for buffer in group.parameters if buffer.level)


def schedule_sliced(group: Group, search: Search, budget: int, recipe: Recipe) -> Scheduled | None:
    """None if no slice fits in `budget` bytes. `recipe` schedules a group whose operands are all in the scratchpad."""
    if choice := search.best(resident_parameters(group), budget):
        return build(group, choice, search.target, recipe)
    return in_turn(group, search.target, budget, recipe) if len(group.stages) > 1 else None


def build(group: Group, choice: Choice, target: Target, recipe: Recipe) -> Scheduled:
    near = scratchpad_of(target)
    assert near
    piece = cut_group(group, choice.cuts, compact=not choice.blocked)
    caches = _caches(group, piece, choice, near.name)
    formula = group.stages[-1].formula
    reduced = dict(all_axes(formula)[len(formula.axes) :])
    parts = sum(size < reduced.get(name, 0) for name, size in choice.cuts)
    if choice.blocked:
        recipe = functools.partial(blocks.block_by_block, names=blocks.image_axes(group) or (), recipe=recipe)
    scheduled = nest_slices(group, piece, caches, recipe, target.vector.bytes, near.name, parts)
    return replace(
        scheduled,
        description="\n".join(filter(None, [_describe(group, piece, choice, near.name), scheduled.description])),
        cycles=choice.exposed + max(scheduled.cycles, choice.hidden),
        bottleneck="copies" if choice.exposed + choice.hidden > scheduled.cycles else scheduled.bottleneck,
    )


def _caches(group: Group, piece: Slice, choice: Choice, level: str) -> dict[str, Cache]:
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


def _describe(group: Group, piece: Slice, choice: Choice, level: str) -> str:
    extents = dict(all_axes(group.stages[-1].formula))
    sizes = " x ".join(f"{size} {name}" for name, size in choice.cuts if size < extents[name])
    count = math.prod(loop.extent or 0 for loop in piece.loops)
    parts = [f"{count} slices of {sizes} in {level}" if count > 1 else f"One slice in {level}"]
    parts += ["in blocks of 8 x 8 x 32"] * choice.blocked + ["with double buffers"] * bool(choice.doubled)
    return f"{', '.join(parts)}."


def stage_group(group: Group, stage: Stage) -> Group:
    """One stage by itself, with the intermediates that it uses as parameters."""
    read = dict.fromkeys(load.buffer for load in stage.loads() if load.buffer != stage.output)
    parameters = tuple(group.buffers[name] for name in (*read, stage.output))
    return Group(parameters, (stage,), group.constants & read.keys(), (), group.float_mode)


def in_turn(
    group: Group, target: Target, budget: int, recipe: Recipe, slicing: Slicing | None = None
) -> Scheduled | None:
    """Slices each stage by itself."""
    parts, nodes, constants = [], list[Node](), dict[Buffer, Derived]()
    namer = Namer(buffer.name for buffer in group.buffers.values() if buffer.name not in group.constants)
    for stage in group.stages:
        alone = stage_group(group, stage)
        scheduled = schedule_sliced(alone, Search(alone, target, slicing), budget, recipe)
        if scheduled is None:
            return None
        function = scheduled.function
        own = declarations(function).keys() - ({x.name for x in function.parameters} - scheduled.derived.keys())
        names = {name: namer(name) for name in sorted(own)}
        for buffer in function.parameters:
            if buffer.name in scheduled.derived:
                constants[replace(buffer, name=names[buffer.name])] = scheduled.derived[buffer.name]
        parts.append((scheduled, 1))
        nodes.append(rename_buffers(function.body, names))
    tensors = [buffer for buffer in group.parameters if buffer.name not in group.constants]
    function = Function("layer", (*tensors[:-1], *constants, *tensors[-1:]), Scope(tuple(nodes), group.intermediates))
    return replace(combined(parts), function=function, derived={x.name: how for x, how in constants.items()})
