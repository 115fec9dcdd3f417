"""Says in a sentence what a schedule has made of a kernel, for the report and the comment above its function."""

from __future__ import annotations

import math

from tilewright.core import scalar
from tilewright.core.intervals import interval
from tilewright.kernel.directive import Rewrite
from tilewright.steps.binding import SplitAccumulator, Tensorize
from tilewright.steps.gpu_threads import describe_bindings
from tilewright.steps.loops import Split, trip_count
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.sliding import Slide
from tilewright.steps.storage import ComputeAt, Stage
from tilewright.tree.nodes import CORES, LANES, Assign, Tile
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import declarations, leaves, walk


def describe_schedule(scheduled: Scheduled) -> str:
    """It is read from the tree and the steps, so it stays true when a user edits them."""
    steps, notes = scheduled.steps, list(scheduled.kernel.notes)
    notes[:0] = _slices(scheduled)
    for step in (step for step in steps if isinstance(step, Slide)):
        axis = next((x.loop for x in steps if isinstance(x, Split) and x.outer == step.at), step.at)
        notes.append(f"the stages slide along {axis} through line buffers")
    moved: dict[str, list[str]] = {}
    for move in (step for step in steps if isinstance(step, ComputeAt)):
        moved.setdefault(move.loop, []).insert(0, move.array)
    notes += [f"{', '.join(arrays)} computed for each {loop}" for loop, arrays in moved.items()]
    if scheduled.tree and not all(isinstance(step, Rewrite) for step in steps):
        notes += _register_tiles(scheduled)
        loops = (loop for node in walk(scheduled.tree.body) if isinstance(node, Tile) for loop in node.loops)
        if shared := dict.fromkeys(loop.name for loop in loops if loop.binding == CORES):
            notes.append(f"{', '.join(shared)} on threads")
        notes += describe_bindings(scheduled.tree)
    return "; ".join(notes)


def _slices(scheduled: Scheduled) -> list[str]:
    """Tells of the loops around the most frequent copy to or from a scratchpad."""
    stages = [step for step in scheduled.steps if isinstance(step, Stage) and step.copies]
    if not stages:
        return []
    function, splits = scheduled.function, {x.outer: x for x in scheduled.steps if isinstance(x, Split)}
    names = {label for step in stages for label in (step.name, f"{step.name}_back")}
    copies = (loops for op, loops in leaves(function.body) if isinstance(op, Assign) and op.label in names)
    nests = ([loop for loop in loops if loop.name in splits and loop.extent] for loops in copies)
    around = max(nests, key=lambda loops: math.prod(loop.extent or 1 for loop in loops), default=[])
    sizes = " x ".join(f"{splits[loop.name].factor} {splits[loop.name].loop}" for loop in around)
    count = math.prod(loop.extent or 1 for loop in around)
    notes = [f"{f'{count} slices of {sizes}' if count > 1 else 'one slice'} in {stages[0].memory}"]
    images = (x.stored.shape for x in declarations(function).values() if len(x.shape) == 4 and not x.constant)
    notes += [f"in blocks of {' x '.join(map(str, shape[4:]))}" for shape in images if len(shape) == 7][:1]
    return [", ".join(notes + (["with double buffers"] if any(x.copies == 2 for x in stages) else []))]


def _register_tiles(scheduled: Scheduled) -> list[str]:
    steps, function = scheduled.steps, scheduled.function
    split_from = {(x.of, x.inner): x.loop for x in steps if isinstance(x, Split)}
    instructions = {x.of: f" by {x.instruction}" for x in steps if isinstance(x, Tensorize)}
    horizontal = {x.of for x in steps if isinstance(x, SplitAccumulator)}
    tiles: dict[str, dict[str, int]] = {}
    for op, loops in leaves(function.body):
        if isinstance(op, Assign) and op.combiner and op.label not in horizontal:
            ranges, own = ranges_inside(loops, dict(function.symbols)), scalar.variables(op.target)
            sizes: dict[str, int] = {}
            for loop in (x for x in loops if x.name in own and (x.unroll or x.binding == LANES)):
                axis = split_from.get((op.label, loop.name), loop.name) if loop.binding else loop.name
                sizes[axis] = sizes.get(axis, 1) * interval(trip_count(loop), ranges)[1]
            tiles[op.label] = max(tiles.get(op.label, {}), sizes, key=lambda x: math.prod(x.values()))
    last = scheduled.kernel.stages[-1].label if scheduled.kernel.stages else ""
    notes = []
    for label, sizes in tiles.items():
        if shape := " x ".join(f"{size} {axis}" for axis, size in sizes.items() if size > 1):
            stage = "" if list(tiles) == [last] else f"{label} in "
            notes.append(f"{stage}tiles of {shape} in registers{instructions.get(label, '')}")
    return notes
