"""Says what each thread of a block does, and where each of the block's buffers is kept.

    buffer sum[4, 32]                              buffer sum[32, 4] in private registers
    for j in 0..32 on threads:            =>       for thread in 0..32 on threads:
        for i in 0..4: sum[i, j] = 0                   for i in 0..4: sum[thread, i] = 0

| A buffer that                                    | Is kept                              |
| only statements outside the threads' loops write | in every thread, which all run those |
| every nest shares among its threads in one way   | in each thread, for its own elements |
| is used in any other way                         | in shared memory                     |
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.core.affine import Affine, total, var
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.intervals import Ranges
from tilewright.core.names import Namer
from tilewright.core.scalar import holds
from tilewright.tree.launches.copies import cooperative_copy
from tilewright.tree.launches.forms import (
    ACROSS_THREADS,
    MAX_THREADS,
    NAMED,
    TENSOR_CORES,
    WARP,
    band_of,
    digits,
    early_ends,
    guarded,
    is_thread_loop,
    is_thread_nest,
    most_trips,
)
from tilewright.tree.launches.fragments import on_tensor_cores
from tilewright.tree.nodes import (
    PRIVATE,
    REGISTERS,
    SHARED,
    THREADS,
    WARPS,
    Assign,
    Buffer,
    Loop,
    Node,
    Prefetch,
    Scope,
    Tile,
    nest,
)
from tilewright.tree.regions import accesses, ranges_inside
from tilewright.tree.traversal import (
    children,
    local_buffers,
    map_children,
    map_loads,
    rename_buffers,
    rewrite,
    substitute,
    walk,
    written_buffers,
)

THREAD_BYTES = 4096
"""The largest array that a thread may have to itself."""
REPEATED_BYTES = 256
"""The largest buffer of a block that every thread computes for itself."""


def sequential(node: Node, keeps: Sequence[str] = ()) -> Node:
    """The subtree as one thread runs it: without bindings, hints, and instructions other than `keeps`."""

    def rule(part: Node) -> Node:
        if not isinstance(part, Tile):
            return Scope(()) if isinstance(part, Prefetch) else part
        loops = tuple(replace(loop, binding="") for loop in part.loops)
        kept = part.instruction if part.instruction in keeps else ""
        return Tile(loops, part.body, instruction=kept) if loops else part.body

    return rewrite(node, rule)


def assign_threads(
    body: Node, names: tuple[str, str], ranges: Ranges, buffers: Mapping[str, Buffer], namer: Namer
) -> Scope:
    """`names` are free for the thread's number and a copy's turns. Shared buffers move to the outermost scope."""
    body = _separated(body)
    threads = max(_thread_counts(body, ranges), default=1)
    if threads > MAX_THREADS:
        what = f"a block would have {threads:,} threads, over the limit of {MAX_THREADS:,}"
        raise TilewrightError(what, remedy="Split the loop before you bind it, or use spread.")
    body = _with_shuffles(body, threads) if threads > 1 else sequential(body)
    block = _ThreadBlock(Loop.over(names[0], threads, THREADS), names[1], dict(buffers), written_buffers(body), namer)
    return Scope((block.visit(body, ranges),), tuple(block.shared.values()))


def _separated(node: Node) -> Node:
    """Gives each run of loops that are bound to warps and threads a tile of its own, and unbinds all others."""
    if isinstance(node, Tile) and node.instruction:
        return node if node.instruction == ACROSS_THREADS else sequential(node)
    loops, body = band_of(node)
    outer = [replace(x, binding="") for x in itertools.takewhile(lambda loop: not is_thread_loop(loop), loops)]
    run = list(itertools.takewhile(is_thread_loop, loops[len(outer) :]))
    if run:
        inside = sequential(nest(loops[len(outer) + len(run) :], body), tuple(TENSOR_CORES))
        return nest(outer, Tile(tuple(run), inside))
    if isinstance(body, Scope):
        return nest(outer, Scope(tuple(map(_separated, body.children)), body.buffers, body.guard))
    return nest(outer, _separated(body) if isinstance(body, Tile) else sequential(body))


def _extents(tile: Tile, ranges: Ranges) -> list[int]:
    inside = ranges_inside(tile.loops, ranges)
    extents = [max(most_trips(loop, inside), 1) for loop in tile.loops]
    warps = [loop.binding == WARPS for loop in tile.loops]
    if any(warps) and (warps != sorted(warps, reverse=True) or math.prod(extents[sum(warps) :]) != WARP):
        what = f"the loops that are bound to threads directly inside {tile.loops[0].name} do not make one warp"
        raise TilewrightError(what, remedy=f"Give them {WARP} iterations together, or bind it to threads.")
    return extents


def _thread_counts(node: Node, ranges: Ranges) -> list[int]:
    if isinstance(node, Tile) and is_thread_nest(node):
        return [math.prod(_extents(node, ranges))]
    inside = ranges_inside(node.loops, ranges) if isinstance(node, Tile) else ranges
    return [count for child in children(node) for count in _thread_counts(child, inside)]


def _written_by_threads(node: Node) -> set[str]:
    nests = (x for x in walk(node) if isinstance(x, Tile) and is_thread_nest(x) and x.instruction != ACROSS_THREADS)
    return set().union(*map(written_buffers, nests))


def _is_repeated(buffer: Buffer, by_threads: set[str], limit: int = REPEATED_BYTES) -> bool:
    return buffer.level in ("", REGISTERS) and buffer.name not in by_threads and buffer.bytes <= limit


def _with_shuffles(body: Node, threads: int) -> Node:
    """Binds each sum across threads that shuffles can compute. Any other stays a loop over shared memory."""
    by_threads = _written_by_threads(body)
    repeated = {x.name for x in local_buffers(body) if _is_repeated(x, by_threads)}

    def rule(node: Node) -> Node:
        if not isinstance(node, Tile) or node.instruction != ACROSS_THREADS:
            return node
        loop, update = node.loops[0], node.body
        is_whole = len(node.loops) == 1 and loop == Loop.over(loop.name, threads) and threads % WARP == 0
        if is_whole and isinstance(update, Assign) and update.target.buffer in repeated:
            return replace(node, loops=(replace(loop, binding=THREADS),))
        return sequential(node)

    return rewrite(body, rule)


class _ThreadBlock:
    def __init__(self, every: Loop, turn: str, buffers: dict[str, Buffer], written: set[str], namer: Namer) -> None:
        self.every, self.turn, self.buffers, self.written, self.namer = every, turn, buffers, written, namer
        self.thread, self.threads = var(every.name), every.stop.offset
        self.shared: dict[str, Buffer] = {}

    def visit(self, node: Node, ranges: Ranges) -> Node:
        if isinstance(node, Tile) and is_thread_nest(node):
            return self._nest(node, ranges)
        if self.threads > 1 and not any(map(is_thread_nest, walk(node))):
            outer = written_buffers(node) - {buffer.name for buffer in local_buffers(node)}
            if outer and all(self.buffers[name].level != REGISTERS for name in outer):
                return self._without_threads(node, ranges)
        if isinstance(node, Scope):
            node = self._placed(node, ranges)
        inside = ranges_inside(node.loops, ranges) if isinstance(node, Tile) else ranges
        return map_children(node, lambda child: self.visit(child, inside))

    def _without_threads(self, node: Node, ranges: Ranges) -> Node:
        """All threads share a copy. The first alone runs anything else that writes memory."""
        if copy := cooperative_copy(node, self.every, self.turn, ranges, self.buffers, self.written):
            return copy
        if isinstance(node, Scope) and not node.buffers:
            return map_children(node, lambda child: self.visit(child, ranges))
        return Tile((self.every,), guarded(holds(-self.thread), _in_one_thread(node)))

    def _nest(self, tile: Tile, ranges: Ranges) -> Node:
        extents, loops, body = _extents(tile, ranges), list(tile.loops), _in_one_thread(tile.body)
        values = {x.name: x.start + n * x.step for x, n in zip(loops, digits(self.thread, extents), strict=True)}
        if any(isinstance(x, Tile) and x.instruction in TENSOR_CORES for x in walk(body)):
            body = on_tensor_cores(body, loops, values, self.buffers)
        inside = ranges_inside(loops, ranges)
        ends = (x for loop, extent in zip(loops, extents, strict=True) for x in early_ends(loop, extent, inside))
        body = guarded(holds(*ends), body)
        if list(values.values()) == [self.thread]:
            body = substitute(body, values)
        else:
            body = Tile(tuple(Loop(name, x, x + 1) for name, x in values.items()), body, instruction=NAMED)
        if (count := math.prod(extents)) < self.threads:
            body = guarded(holds(count - 1 - self.thread), body)
        return Tile((self.every,), body, instruction=tile.instruction)

    def _placed(self, scope: Scope, ranges: Ranges) -> Scope:
        by_threads, kept = _written_by_threads(scope), []
        for buffer in (replace(x, copies=1) for x in scope.buffers):
            changed: Node = scope
            if _is_repeated(buffer, by_threads, REPEATED_BYTES if self.threads > 1 else THREAD_BYTES):
                kept.append(buffer := replace(buffer, level=REGISTERS))
            elif buffer.level in ("", REGISTERS) and (own := _own_elements(buffer, scope, ranges)):
                shape, indices = (self.threads, *own[0]), (self.thread, *own[1])
                kept.append(buffer := Buffer(buffer.name, buffer.dtype, shape, level=PRIVATE))
                changed = _with_subscripts(scope, buffer.name, indices)
            else:
                name = self.namer(buffer.name) if buffer.name in self.shared else buffer.name
                changed = rename_buffers(scope, {buffer.name: name}) if name != buffer.name else scope
                buffer = self.shared[name] = replace(buffer, name=name, level=SHARED)
            assert isinstance(changed, Scope)
            scope, self.buffers[buffer.name] = changed, buffer
        return replace(scope, buffers=tuple(kept))


def _with_subscripts(node: Node, name: str, indices: tuple[Affine, ...]) -> Node:
    return map_loads(node, lambda x: replace(x, indices=indices) if x.buffer == name else x)


def _in_one_thread(node: Node) -> Node:
    def rule(part: Node) -> Node:
        if not isinstance(part, Scope):
            return part
        for buffer in (x for x in part.buffers if x.bytes > THREAD_BYTES):
            what = (
                f"each thread would have {buffer.bytes:,} bytes for {buffer.name}, over the limit of {THREAD_BYTES:,}"
            )
            raise TilewrightError(what, remedy="Bind an inner loop to the threads instead.")
        return replace(part, buffers=tuple(replace(x, level=REGISTERS, copies=1) for x in part.buffers))

    return rewrite(node, rule)


def _own_elements(buffer: Buffer, scope: Scope, ranges: Ranges) -> tuple[list[int], list[Affine]] | None:
    """The shape and the subscripts of one thread's part, if no other thread ever touches that."""
    uses = [x for x in accesses(scope) if x.element.buffer == buffer.name]
    ways = {(x.element.indices, tuple(filter(is_thread_loop, x.loops))) for x in uses}
    if len(ways) != 1:
        return None
    ((indices, run),) = ways
    if not run or any(loop.start != Affine() or loop.step != 1 for loop in run):
        return None
    most: dict[str, int] = {}
    for use in uses:
        inside = ranges_inside(use.loops, ranges)
        for name in (loop.name for loop in use.loops):
            most[name] = max(most.get(name, 0), inside[name][1] + 1 if inside[name][0] >= 0 else buffer.stored.size + 2)
    shape, subscripts, seen = list[int](), list[Affine](), set[str]()
    for index in indices:
        if not isinstance(index, Affine) or not all(isinstance(atom, str) and c > 0 for atom, c in index.terms):
            return None
        reach, extent, terms = 0, 1, []
        for name, c in sorted(((str(x), c) for x, c in index.terms if x in most), key=lambda term: term[1]):
            if most[name] > 1 and (name in seen or c <= reach):
                return None
            reach += c * (most[name] - 1)
            seen.add(name)
            if all(loop.name != name for loop in run):
                terms.append(var(name) * extent)
                extent *= most[name]
        shape.append(extent)
        subscripts.append(total(terms))
    is_apart = all(loop.name in seen or most[loop.name] == 1 for loop in run)
    return (shape, subscripts) if is_apart and math.prod(shape) * buffer.dtype.size <= THREAD_BYTES // 4 else None
