"""Copies into shared memory: all threads of a block share each, and a double buffer's runs one iteration ahead."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.scalar import Const, Expr, Holds, Load, Select, holds
from tilewright.tree.launches.forms import (
    ASYNC_COPY,
    VECTOR_BYTES,
    address_of,
    band_of,
    bounding_box,
    digits,
    guarded,
    is_thread_loop,
)
from tilewright.tree.nodes import SHARED, Assign, Buffer, Loop, Node, Scope, Tile, nest
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import map_children, map_loads, read_buffers, substitute, written_buffers

UNROLLED_TURNS = 8
LEAST_ASYNC_BYTES = 4


def double_buffer(node: Node) -> Node:
    """Fills each buffer that has two copies for the next iteration, while this one reads the other copy.

    for k in 0..n:                     tile[0] = x[0]
        tile = x[k]          =>        for k in 0..n:
        ... tile                           if k + 1 < n: tile[(k + 1) % 2] = x[k + 1]
                                           ... tile[k % 2]
    """
    if isinstance(node, Tile) and any(map(is_thread_loop, node.loops)):
        return node
    match node:
        case Tile(loops=(*outer, last), body=Scope() as body) if last.step == 1:
            if ahead := _one_ahead(last, _opened(body)):
                return nest(outer, ahead)
    return map_children(node, double_buffer)


def _opened(scope: Scope) -> Scope:
    """With the children of the scopes that later stages have put around each other."""
    parts, buffers = list[Node](), list(scope.buffers)
    for child in scope.children:
        if isinstance(child, Scope) and child.guard is None and any(x.copies == 2 for x in child.buffers):
            inner = _opened(child)
            if {x.name for x in inner.buffers}.isdisjoint(x.name for x in buffers):
                parts, buffers = [*parts, *inner.children], [*buffers, *inner.buffers]
                continue
        parts.append(child)
    return Scope(tuple(parts), tuple(buffers), scope.guard)


def _one_ahead(loop: Loop, scope: Scope) -> Node | None:
    doubled, changing = {x.name for x in scope.buffers if x.copies == 2}, written_buffers(scope)

    def is_fill(node: Node) -> bool:
        return written_buffers(node) <= doubled and not read_buffers(node) & changing

    fills = Scope(tuple(itertools.takewhile(is_fill, scope.children)))
    rest, filled = scope.children[len(fills.children) :], written_buffers(fills)
    if not filled or scope.guard is not None or filled & written_buffers(Scope(rest)):
        return None

    def in_copy(node: Node) -> Node:
        copy = (var(loop.name) - loop.start) % 2
        return map_loads(node, lambda x: replace(x, indices=(copy, *x.indices)) if x.buffer in filled else x)

    first = guarded(holds(loop.stop - loop.start - 1), substitute(in_copy(fills), {loop.name: loop.start}))
    following = substitute(in_copy(fills), {loop.name: var(loop.name) + 1})
    parts = (guarded(holds(loop.stop - var(loop.name) - 2), following), *(double_buffer(in_copy(x)) for x in rest))
    body = Scope(parts, tuple(x for x in scope.buffers if x.name not in filled))
    return Scope((first, Tile((loop,), body)), tuple(_twice(x) for x in scope.buffers if x.name in filled))


def _twice(buffer: Buffer) -> Buffer:
    return replace(buffer.stacked(2), copies=1)


def copied(value: Expr) -> tuple[Expr, Load] | None:
    """The condition and the element, if the value is an element where the condition holds and else has no bit set."""
    match value:
        case Load():
            return holds(), value
        case Select(Holds() as guard, Load() as source, fill) if fill == Const(0, value.dtype):
            return guard, source
    return None


def cooperative_copy(
    node: Node, every: Loop, turn: str, ranges: Ranges, buffers: Mapping[str, Buffer], written: Collection[str]
) -> Node | None:
    """Deals the elements of a nest that only moves them out to the threads `every`, neighbours to neighbours.

    A thread takes as many elements at a time as one instruction moves, where they are contiguous and aligned.
    """
    loops, move = band_of(node)
    if not loops or not isinstance(move, Assign) or not _writes_apart(move, loops):
        return None
    box = bounding_box(loops, ranges)
    extents = [max(interval(loop.stop, ranges)[1], 1) for loop in box.loops]
    ragged = (x.stop - 1 - var(x.name) for x in box.loops if x.stop.terms)
    guard = holds(*ragged, *(box.guard.constraints if isinstance(box.guard, Holds) else ()))
    statement = substitute(move, box.values)
    assert isinstance(statement, Assign)
    whole = [Loop.over(loop.name, extent) for loop, extent in zip(box.loops, extents, strict=True)]
    width = _async_width(statement, guard, whole, ranges, buffers, written)
    last, run = whole[-1].name, max(width, 1)
    extents[-1] //= run
    threads, count = every.stop.offset, math.prod(extents)
    index = var(turn) * threads + var(every.name)
    values = {loop.name: digit for loop, digit in zip(whole, digits(index, extents), strict=True)}
    first = {**values, last: values[last] * run}
    body = substitute(statement, {**first, last: first[last] + var(last)} if width else first)
    body = Tile((Loop.over(last, run),), body, instruction=ASYNC_COPY) if width else body
    body = guarded(holds(count - 1 - index), guarded(scalar.substitute(guard, first), body))
    turns = -(-count // threads)
    return Tile((every,), Tile((replace(Loop.over(turn, turns), unroll=turns <= UNROLLED_TURNS),), body))


def _writes_apart(move: Assign, loops: Sequence[Loop]) -> bool:
    """Whether no iteration touches an element that another writes."""
    names = {loop.name for loop in loops}
    subscripts = (x for x in move.target.indices if isinstance(x, Affine))
    alone = {name for x in subscripts for name in names if x.variables & names == {name} and x.coefficient(name)}
    return alone == names and move.target.buffer not in read_buffers(move)


def _async_width(
    move: Assign,
    guard: Expr,
    loops: Sequence[Loop],
    ranges: Ranges,
    buffers: Mapping[str, Buffer],
    written: Collection[str],
) -> int:
    """The elements that one asynchronous copy can move, or 0 if none can."""
    target, size, last = buffers[move.target.buffer], move.target.dtype.size, loops[-1]
    if not (found := copied(move.value)) or target.level != SHARED:
        return 0
    source = buffers[found[1].buffer]
    if source.level or source.name in written or scalar.children(found[1]):
        return 0
    tests = [x for condition in (found[0], guard) if isinstance(condition, Holds) for x in condition.constraints]
    for width in (VECTOR_BYTES // size, VECTOR_BYTES // 2 // size, LEAST_ASYNC_BYTES // size):
        if width == 1:
            return 1
        if not width or last.stop.offset % width or source.bytes % (width * size):
            continue
        lane, runs = f"{last.name} lane", Loop.over(last.name, last.stop.offset // width)
        inside = ranges_inside([*loops[:-1], runs, Loop.over(lane, width)], ranges)
        cut = {last.name: var(last.name) * width + var(lane)}
        addresses = []
        for element, buffer in ((move.target, target), (found[1], source)):
            moved = scalar.substitute(element, cut)
            assert isinstance(moved, Load)
            addresses.append(address_of(moved, buffer, inside))
        are_runs = all(x is not None and _is_aligned_run(x, lane, width) for x in addresses)
        # A test has the sign of its quotient, so it is the same for a whole run if that is.
        if are_runs and all(lane not in simplify(x.substitute(cut) // width, inside).variables for x in tests):
            return width
    return 0


def _is_aligned_run(address: Affine, lane: str, width: int) -> bool:
    return address.coefficient(lane) == 1 and (address - var(lane)) % width == Affine()
