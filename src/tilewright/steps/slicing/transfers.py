"""Cache reads and writes: the loop nests that move a window between its operand and a buffer in the scratchpad."""

from __future__ import annotations

from tilewright.core.affine import Affine, affine, maximum, minimum, var
from tilewright.core.dtypes import DType
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.scalar import Const, Load
from tilewright.steps.slicing.windows import Window, stored_order
from tilewright.tree.formula import axes_for, loops_over
from tilewright.tree.nodes import COPY, LANES, Assign, Buffer, Loop, Node, Tile


def _loops(cache: Buffer) -> list[Loop]:
    return list(loops_over(axes_for(cache.shape)))


def _inside_source(window: Window, cache: Buffer, ranges: Ranges) -> list[Loop]:
    """For each axis, a loop over the part of the window that lies within the operand."""
    loops = []
    for loop, first, count, step, extent in zip(
        _loops(cache), window.origin, window.shape, window.steps, window.source.shape, strict=True
    ):
        start, stop = maximum(0, (-first).ceil_div(step)), minimum(count, (extent - first).ceil_div(step))
        loops.append(Loop(loop.name, simplify(start, ranges), simplify(stop, ranges)))
    return loops


def copy_nest(loops: list[Loop], target: Load, source: Load, label: str) -> Tile:
    statement = Assign(target, source, label=label, injective=True)
    return Tile(tuple(loops) or (Loop.over("i", 1),), statement, instruction=COPY)


def transfer(window: Window, cache: Buffer, ranges: Ranges) -> Tile:
    """The cache write if the window is written, and otherwise the cache read."""
    loops = _inside_source(window, cache, ranges)
    indices = tuple(var(loop.name) for loop in loops)
    near, far = cache.at(*indices), window.in_source(indices)
    ordered = [loops[position] for position in stored_order(cache)]
    return copy_nest(ordered, far, near, cache.name) if window.written else copy_nest(ordered, near, far, cache.name)


def whole_transfer(source: Buffer, first: tuple[Affine, ...], cache: Buffer) -> Tile:
    """Reads `source[first]`, which has the shape of the cache."""
    loops = _loops(cache)
    indices = [var(loop.name) for loop in loops]
    return copy_nest(loops, cache.at(*indices), source.at(*first, *indices), cache.name)


def fills(window: Window, cache: Buffer, ranges: Ranges, lanes: int) -> list[Node]:
    """Sets the part of a window that lies outside its operand, on each side of each axis. No copy touches that."""
    inside, order = _inside_source(window, cache, ranges), stored_order(cache)
    loops = [Loop.over(loop.name, count) for loop, count in zip(inside, window.shape, strict=True)]
    value, nests = window.fill or Const(0, cache.dtype), list[Node]()
    for position in order:
        name, count, kept = inside[position].name, window.shape[position], inside[position]
        sides = (affine(0), minimum(kept.start, count)), (maximum(kept.stop, 0), affine(count))
        for start, stop in sides:
            if interval(stop - start, ranges)[1] > 0:
                loops[position] = Loop(name, simplify(start, ranges), simplify(stop, ranges))
                nests.append(_fill([loops[p] for p in order], cache.at(*(var(x.name) for x in loops)), value, lanes))
        loops[position] = kept
    return nests


def _fill(loops: list[Loop], target: Load, value: Const, lanes: int) -> Node:
    *outer, inner = loops
    count, lane = inner.stop - inner.start, "lane"
    if lanes > 1 and target.dtype not in (DType.BOOL, DType.F16):
        element = inner.start + var(inner.name) * lanes + var(lane)
        loops = [*outer, Loop.over(inner.name, count.ceil_div(lanes))]
        loops.append(Loop.over(lane, minimum(lanes, count - var(inner.name) * lanes), LANES))
        indices = tuple(element if index == var(inner.name) else index for index in target.indices)
        target = Load(target.buffer, indices, target.dtype)
    return Tile(tuple(loops), Assign(target, value, label=f"{target.buffer}_padding", injective=True))
