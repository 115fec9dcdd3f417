"""Writes the steps that carry a mapping's levels out on a GPU."""

from __future__ import annotations

from tilewright.steps.binding import Bind
from tilewright.steps.gpu_threads import Grid
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.step import labels
from tilewright.steps.storage import Stage
from tilewright.tree.nodes import BLOCKS, THREADS, Assign, Tile
from tilewright.tree.traversal import read_buffers, walk, written_buffers


def bind_mapping(scheduled: Scheduled) -> Scheduled:
    """Loops across multiprocessors become blocks, loops within one become threads, and shared memory gets its tiles.

    A loop that shares a sum among them stays a loop, and a nest that the mapping does not spread gets a grid.
    """
    target, function = scheduled.target, scheduled.function
    shared = next(x for x in target.memories if x.kind == "scratchpad")
    inner = {x.name for x in target.memories[target.memories.index(shared) :]}
    parameters = {buffer.name for buffer in function.parameters} - written_buffers(function.body)
    for tile in (x for x in walk(function.body) if isinstance(x, Tile) and labels(x)):
        of, last = [op.label for op in walk(tile) if isinstance(op, Assign)][-1], ""
        for loop in (x for x in tile.loops if x.binding in ("x", "y")):
            if bound := scheduled.attempt(Bind(loop.name, THREADS if tile.level in inner else BLOCKS, of)):
                scheduled, last = bound, loop.name
        below = [x for x in walk(tile.body) if isinstance(x, Tile) and x.level == shared.name]
        bypassed = {name for x in below for name in x.bypass}
        if last and below and tile.level not in inner and last == tile.loops[-1].name:
            for name in sorted((read_buffers(tile) & parameters) - bypassed):
                scheduled = scheduled.attempt(Stage(name, last, of, shared.name)) or scheduled
    return scheduled.then(Grid())
