"""The marks of a tree for a GPU, and the questions that steps, passes and the printer all ask of one.

A lowered function is code for the host around launches. It still gives the right result when it runs in order.

    tile block in 0..32 on blocks as launch:
      buffer tile in shared memory
      tile thread in 0..128 on threads: tile[thread] = ...
      barrier
      tile thread in 0..128 on threads: ... tile[127 - thread]
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, Min, affine, var
from tilewright.core.checks import has_checks
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.scalar import Const, Expr, Holds, holds
from tilewright.core.sizes import dimensions_of
from tilewright.tree.nodes import (
    BLOCKS,
    SHARED,
    THREADS,
    WARPS,
    Assign,
    Barrier,
    Buffer,
    Call,
    Loop,
    Node,
    Program,
    Scope,
    Tile,
    nest,
)
from tilewright.tree.regions import ranges_inside, span, trip_count
from tilewright.tree.traversal import local_buffers, substitute, walk

DOCS = "docs/gpu.md"
WARP = 32
MAX_THREADS = 1024
VECTOR_BYTES = 16
"""The most that a thread moves in one instruction. Every tensor starts at a multiple of it."""
REDUCTION_BYTES = 8 * MAX_THREADS // WARP
"""The shared memory through which the warps of a block pass their sums."""
GPU_BINDINGS = (BLOCKS, WARPS, THREADS)

LAUNCH = "launch"
"""The instruction of a tile that is one kernel. Its loops are its blocks."""
NAMED = "named"
"""The instruction of a tile whose loops run once each, and only give a value a name."""
ACROSS_THREADS = "across_threads"
"""The instruction of a tile that combines one value of each thread, by shuffles."""
ASYNC_COPY = "async_copy"
"""The instruction of a tile that moves neighbouring elements into shared memory while its thread goes on."""
TENSOR_CORES = {"mma_f16": 16, "mma_tf32": 8}
"""The instructions of tiles that a warp multiplies on tensor cores, each with the depth of one product."""


def is_thread_loop(loop: Loop) -> bool:
    return loop.binding in (WARPS, THREADS)


def is_thread_nest(node: Node) -> bool:
    return isinstance(node, Tile) and bool(node.loops) and is_thread_loop(node.loops[0])


def is_launch(node: Node) -> bool:
    return isinstance(node, Tile) and node.instruction == LAUNCH


def has_bindings(node: Node) -> bool:
    """Whether any loop of the subtree is bound to blocks, warps or threads."""
    return any(loop.binding in GPU_BINDINGS for x in walk(node) if isinstance(x, Tile) for loop in x.loops)


def launches_in(node: Node) -> Iterator[Tile]:
    return (x for x in walk(node) if isinstance(x, Tile) and is_launch(x))


def most_trips(loop: Loop, ranges: Ranges) -> int:
    return max(interval(trip_count(loop), ranges)[1], 0)


def early_ends(loop: Loop, trips: int, ranges: Ranges) -> list[Affine]:
    """The constraints that keep the loop's variable within its bounds, if it is run for `trips` iterations."""
    sign, limits = 1 if loop.step > 0 else -1, [loop.stop]
    match loop.stop.terms:
        case ((Min(values), 1),) if sign > 0:
            limits = [value + loop.stop.offset for value in values]
    last = loop.start + (trips - 1) * loop.step
    return [(x - var(loop.name)) * sign - 1 for x in limits if interval((x - last) * sign, ranges)[0] < 1]


def cooperates(launch: Tile) -> bool:
    """Whether its threads wait for each other anywhere."""
    together = (ACROSS_THREADS, *TENSOR_CORES)
    return any(isinstance(x, Barrier) or (isinstance(x, Tile) and x.instruction in together) for x in walk(launch))


def threads_of(launch: Tile) -> int:
    """The threads in each block of a lowered launch."""
    tiles = (x for x in walk(launch) if isinstance(x, Tile))
    return max((loop.extent or 1 for tile in tiles for loop in tile.loops if is_thread_loop(loop)), default=1)


def shared_offsets(launch: Tile) -> tuple[dict[str, int], int]:
    """Where each buffer of a lowered launch starts in shared memory, and the bytes that a block needs."""
    reduces = any(isinstance(x, Tile) and x.instruction == ACROSS_THREADS for x in walk(launch))
    offsets, end = {}, REDUCTION_BYTES if reduces and threads_of(launch) > WARP else 0
    for buffer in (x for x in local_buffers(launch) if x.level == SHARED):
        offsets[buffer.name] = end
        end += -(-buffer.bytes // VECTOR_BYTES) * VECTOR_BYTES
    return offsets, end


def is_measured(index: Affine) -> bool:
    """Whether it has a size that depends on data, which only the device knows."""
    return any(x.measured for x in dimensions_of([index]))


def host_inputs(program: Program) -> set[str]:
    """The integers of a nest that bound its loops. The host needs them to launch kernels, so they are in its memory."""
    functions = {function.name: function for function in program.functions}
    calls = ((functions[x.function], x.arguments) for x in walk(program.entry.body) if isinstance(x, Call))
    return {x for f, given in calls for own, x in zip(f.parameters, given, strict=True) if own.name in dict(f.symbols)}


def is_known_on_host(expr: Expr, symbols: Collection[str]) -> bool:
    """Whether it reads no device memory. The integer parameters `symbols` are passed by the host."""
    reads_memory = any(load.buffer not in symbols for load in scalar.loads(expr))
    return not (reads_memory or has_checks(expr) or any(map(is_measured, scalar.indices_of(expr))))


def guarded(guard: Expr, body: Node) -> Node:
    return body if guard == Const(True, guard.dtype) else Scope((body,), guard=guard)


def constraints_of(guard: Expr | None) -> tuple[Affine, ...]:
    return guard.constraints if isinstance(guard, Holds) else ()


def is_plain(node: Node) -> bool:
    """Whether it is a scope that only lists its children."""
    return isinstance(node, Scope) and node.guard is None and not node.buffers


def band_of(node: Node) -> tuple[list[Loop], Node]:
    """The loops that lie directly inside one another from `node` on, and what they hold."""
    loops: list[Loop] = []
    while True:
        if isinstance(node, Tile) and not node.instruction:
            loops, node = [*loops, *node.loops], node.body
        elif isinstance(node, Scope) and is_plain(node) and len(node.children) == 1:
            node = node.children[0]
        else:
            return loops, node


def on_blocks(node: Node) -> tuple[list[Loop], Node]:
    """The outermost loops of `node` that are bound to blocks, and what one block does."""
    loops, body = band_of(node)
    blocks = list(itertools.takewhile(lambda loop: loop.binding == BLOCKS, loops))
    return blocks, nest(loops[len(blocks) :], body)


@dataclass(frozen=True, slots=True)
class BoundingBox:
    """Loops that count from 0, and whose bounds depend neither on each other nor on data."""

    loops: tuple[Loop, ...]
    values: dict[str, Affine]
    """The old variables in terms of the new ones, which have the same names."""
    guard: Expr
    """It holds at the iterations that the old loops had."""

    def inside(self, body: Node) -> Node:
        """What the new loops hold, if the old ones held `body`."""
        return guarded(self.guard, substitute(body, self.values))


def bounding_box(loops: Sequence[Loop], ranges: Ranges) -> BoundingBox:
    box, values, tests = list[Loop](), dict[str, Affine](), list[Affine]()
    for loop in loops:
        inside = ranges_inside(box, ranges)
        count = simplify(trip_count(loop).substitute(values), inside)
        most = simplify(span(count, box).last, ranges)
        most = affine(interval(most, ranges)[1]) if is_measured(most) else most
        if most != count:
            tests.append(count - 1 - var(loop.name))
        values[loop.name] = loop.start.substitute(values) + var(loop.name) * loop.step
        box.append(replace(loop, start=Affine(), stop=most, step=1))
    return BoundingBox(tuple(box), values, holds(*tests))


def digits(index: Affine, extents: Sequence[int]) -> list[Affine]:
    """The position in a box of these extents that a row-major index stands for. The first digit is not wrapped."""
    quotients = [index // math.prod(extents[position + 1 :]) for position in range(len(extents))]
    return [x % extent if position else x for position, (x, extent) in enumerate(zip(quotients, extents, strict=True))]


def address_of(element: scalar.Load, buffer: Buffer, ranges: Ranges) -> Affine | None:
    """The offset of an element in its stored array, or None if that depends on data."""
    return None if scalar.children(element) else simplify(buffer.stored.address(element.indices), ranges)


def spacing(element: scalar.Load, buffer: Buffer, name: str, ranges: Ranges) -> int:
    """How many elements lie between the accesses of the first two iterations of `name`, in the middle of the others."""
    if any(name in scalar.variables(index) for index in scalar.children(element)):
        return buffer.stored.size
    address = buffer.stored.address(element.indices)
    if name not in address.variables:
        return 0
    point = {x: sum(interval(var(x), ranges)) // 2 for x in address.variables}
    first = ranges[name][0]
    return int(abs(address.evaluate({**point, name: first + 1}) - address.evaluate({**point, name: first})))


def only_statement(node: Node) -> tuple[tuple[Affine, ...], Assign] | None:
    """The constraints around the one assignment that `node` is, with it."""
    match node:
        case Assign():
            return (), node
        case Scope((child,), (), None | Holds() as guard) if found := only_statement(child):
            return (*constraints_of(guard), *found[0]), found[1]
    return None
