"""Cuts a function into launches, and lowers each.

    for t in 0..steps:                         for t in 0..steps:                  (on the host)
        for i in 0..8 on blocks: ...     =>        launch i in 0..8: ...
        total += x[0]                              launch of one thread: total += x[0]

What passes from one launch to another is kept in global memory.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.intervals import Ranges
from tilewright.core.names import Namer
from tilewright.core.scalar import Expr, holds
from tilewright.hardware.target import Gpu
from tilewright.tree.blocks import has_data_subscripts
from tilewright.tree.flatten_layouts import flatten_layouts
from tilewright.tree.launches.barriers import insert_barriers
from tilewright.tree.launches.copies import double_buffer
from tilewright.tree.launches.forms import (
    DOCS,
    LAUNCH,
    band_of,
    bounding_box,
    constraints_of,
    cooperates,
    guarded,
    has_bindings,
    is_known_on_host,
    is_measured,
    is_thread_loop,
    launches_in,
    on_blocks,
    shared_offsets,
    threads_of,
)
from tilewright.tree.launches.threads import assign_threads, sequential
from tilewright.tree.nodes import (
    BLOCKS,
    REGISTERS,
    Buffer,
    Function,
    Loop,
    Node,
    Require,
    Scope,
    Tile,
    nest,
    sequence,
)
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import can_fail, declarations, rewrite, walk, written_buffers


def lower_launches(function: Function, gpu: Gpu) -> Function:
    """A function that is already lowered is returned as it is."""
    if any(launches_in(function.body)):
        return function
    body = _Launcher(function).on_host(
        function.body, dict(function.symbols), (), {x.name: x for x in function.parameters}
    )
    lowered = flatten_layouts(replace(function, body=body))
    for launch in launches_in(lowered.body):
        _check(launch, function, gpu)
    return replace(lowered, body=rewrite(lowered.body, _hoist_guard))


def _check(launch: Tile, function: Function, gpu: Gpu) -> None:
    if (needed := shared_offsets(launch)[1]) > gpu.block_shared_bytes:
        what = f"a block needs {needed:,} bytes of shared memory, over the device's limit of {gpu.block_shared_bytes:,}"
        raise TilewrightError(what, f"the layer {function.name}", "Make its tiles smaller.", DOCS)
    must_stop = any(isinstance(node, Require) for node in walk(launch)) or (
        can_fail(launch) and has_data_subscripts(launch)
    )
    if must_stop and cooperates(launch):
        what = f"a check would end one of {threads_of(launch)} threads that wait for each other"
        raise TilewrightError(what, f"the layer {function.name}", "Bind its loops to blocks alone.", DOCS)


class _Launcher:
    def __init__(self, function: Function) -> None:
        self.function, self.symbols = function, dict(function.symbols)
        loops = (loop.name for node in walk(function.body) if isinstance(node, Tile) for loop in node.loops)
        self.taken = [*loops, *declarations(function)]
        self.namer = Namer(self.taken)
        self.block, self.thread, self.turn = self.namer("block"), self.namer("thread"), self.namer("turn")

    def on_host(self, node: Node, ranges: Ranges, guards: tuple[Expr, ...], buffers: dict[str, Buffer]) -> Node:
        """`guards` are the conditions around `node` that only the device can test."""
        loops, body = band_of(node)
        if not self._needs_host(node):
            return self._serial(node, guards)
        if isinstance(body, Require) and not loops:
            return self._serial(body, guards) if guards else body
        if loops:
            first = loops[0]
            if first.binding == BLOCKS or is_thread_loop(first):
                return self._launch(*on_blocks(node), ranges, guards, buffers)
            if is_measured(first.start) or is_measured(first.stop):
                return self._serial(node, guards)
            inner = self.on_host(nest(loops[1:], body), ranges_inside([first], ranges), guards, buffers)
            return Tile((replace(first, binding="", unroll=False),), inner)
        if not isinstance(body, Scope):
            return self._serial(node, guards)
        guard = body.guard
        if guard is not None and not is_known_on_host(guard, self.symbols):
            if written_buffers(body) & {load.buffer for load in scalar.loads(guard)}:
                return self._serial(node, guards)
            guards = (*guards, guard)
            guard = None
        declared = tuple(replace(buffer, level="", copies=1) for buffer in body.buffers)
        buffers = buffers | {buffer.name: buffer for buffer in declared}
        children: list[Node] = []
        for needs_host, run in itertools.groupby(body.children, self._needs_host):
            nodes = list(run)
            parts = nodes if needs_host else [sequence(*nodes)]
            children += [self.on_host(part, ranges, guards, buffers) for part in parts]
        return Scope(tuple(children), declared, guard)

    def _needs_host(self, node: Node) -> bool:
        if isinstance(node, Require):
            return is_known_on_host(node.condition, self.symbols)
        is_list = isinstance(node, Scope) and any(isinstance(x, Require) and self._needs_host(x) for x in node.children)
        return is_list or has_bindings(node)

    def _serial(self, node: Node, guards: tuple[Expr, ...]) -> Node:
        def in_memory(part: Node) -> Node:
            if not isinstance(part, Scope):
                return part
            moved = (replace(x, level=x.level if x.level == REGISTERS else "", copies=1) for x in part.buffers)
            return replace(part, buffers=tuple(moved))

        body = _under(guards, rewrite(sequential(node), in_memory))
        return Tile((Loop.over(self.block, 1, BLOCKS),), body, instruction=LAUNCH)

    def _launch(
        self, blocks: list[Loop], body: Node, ranges: Ranges, guards: tuple[Expr, ...], buffers: dict[str, Buffer]
    ) -> Node:
        box = bounding_box(blocks or [Loop.over(self.block, 1, BLOCKS)], ranges)
        body = _under(guards, box.inside(body))
        try:
            names, inside = (self.thread, self.turn), ranges_inside(box.loops, ranges)
            body = assign_threads(double_buffer(body), names, inside, buffers, Namer(self.taken))
        except TilewrightError as error:
            where = f"the layer {self.function.name}"
            raise TilewrightError([replace(x, where=x.where or where, docs=DOCS) for x in error.problems]) from None
        return Tile(box.loops, insert_barriers(body, buffers), instruction=LAUNCH)


def _under(guards: tuple[Expr, ...], body: Node) -> Node:
    for guard in reversed(guards):
        body = guarded(guard, body)
    return body


def _hoist_guard(node: Node) -> Node:
    """Tests each constraint of the guard around a thread's loops outside those that it does not name."""
    if not isinstance(node, Tile) or node.instruction or not isinstance(scope := node.body, Scope):
        return node
    left, body = constraints_of(scope.guard), replace(scope, guard=None)
    if not left or any(loop.binding for loop in node.loops):
        return node
    inner: Node = body.children[0] if len(body.children) == 1 and not body.buffers else body
    for loop in reversed(node.loops):
        own = [x for x in left if loop.name in x.variables]
        inner, left = Tile((loop,), guarded(holds(*own), inner)), tuple(x for x in left if x not in own)
    return guarded(holds(*left), inner)
