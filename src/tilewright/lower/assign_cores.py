"""Gives each thread one contiguous share of a parallel loop, and its own copy of the buffers inside it.

for h in 0..56 on cores:              buffer rows[2, 3, 58]
    buffer rows[3, 58]        =>      for worker in 0..2 on cores:
    ...                                   for h in 28 * worker..28 * worker + 28: ...
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.core.affine import var
from tilewright.core.names import Namer
from tilewright.core.scalar import Load
from tilewright.core.sizes import is_fixed
from tilewright.lower.hoist_scratch import lives_in_registers
from tilewright.tree.nodes import CORES, Buffer, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.traversal import declarations, local_buffers, map_children, map_loads, rewrite, substitute, walk


def assign_cores(function: Function, threads: int) -> Function:
    loops = {loop.name for node in walk(function.body) if isinstance(node, Tile) for loop in node.loops}
    worker = Namer({*loops, *declarations(function)})("worker")

    def visit(node: Node) -> Node:
        if not isinstance(node, Tile) or not any(loop.binding == CORES for loop in node.loops):
            return map_children(node, visit)
        position = next(p for p, loop in enumerate(node.loops) if loop.binding == CORES)
        shared = node.loops[position]
        workers = min(threads, threads if shared.extent is None else shared.extent)
        if workers <= 1:
            return visit(replace(node, loops=tuple(_serial(x) if x is shared else x for x in node.loops)))
        inner = node.loops[position + 1 :]
        if shared.extent == workers:
            body = substitute(nest(inner, node.body), {shared.name: shared.start + var(worker) * shared.step})
        else:
            body = Tile((_share(shared, worker, workers), *inner), node.body)
        body = rewrite(body, _serial_tile)
        loops = (*node.loops[:position], Loop.over(worker, workers, CORES))
        return replace(node, loops=loops, body=_privatize(body, worker, workers))

    return replace(function, body=visit(function.body))


def _serial(loop: Loop) -> Loop:
    return replace(loop, binding="") if loop.binding == CORES else loop


def _serial_tile(node: Node) -> Node:
    return replace(node, loops=tuple(map(_serial, node.loops))) if isinstance(node, Tile) else node


def _share(loop: Loop, worker: str, workers: int) -> Loop:
    if loop.extent is not None:
        start, stop = (loop.start + (var(worker) + n) * loop.extent // workers * loop.step for n in (0, 1))
        return replace(loop, start=start, stop=stop)
    # A product of two variables is not affine, so a run-time count is dealt out in turn instead.
    return replace(loop, start=loop.start + var(worker) * loop.step, step=loop.step * workers)


def _privatize(body: Node, worker: str, workers: int) -> Node:
    private = {x.name for x in local_buffers(body) if not lives_in_registers(x) and not x.is_on_heap}

    def widened(buffer: Buffer) -> Buffer:
        if buffer.name not in private:
            return buffer
        if not is_fixed(buffer.shape):
            return replace(buffer, shape=(workers, *buffer.shape))
        return buffer.stacked(workers)

    def declare(node: Node) -> Node:
        return replace(node, buffers=tuple(map(widened, node.buffers))) if isinstance(node, Scope) else node

    def own(load: Load) -> Load:
        return replace(load, indices=(var(worker), *load.indices)) if load.buffer in private else load

    return rewrite(map_loads(body, own), declare) if private else body
