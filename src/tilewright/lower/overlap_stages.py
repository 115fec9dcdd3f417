"""Runs the children of parallel and pipelined scopes at the same time, each on a thread of its own.

for i in 0..n:                      buffer t[2]
    pipeline, buffer t x2           for i in 0..n + 1:
        t = f(x[i])         =>          for stage in 0..2 on cores:
        y[i] = g(t)                         if stage == 0 and i < n: t[i % 2] = f(x[i])
                                            if stage == 1 and i >= 1: y[i - 1] = g(t[(i - 1) % 2])

Children that share their own loops among the threads keep those, and run in turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from tilewright.core.affine import var
from tilewright.core.intervals import Ranges
from tilewright.core.scalar import holds
from tilewright.steps.independence import carried_by
from tilewright.steps.sharing import shared_buffers
from tilewright.steps.step import fresh_name
from tilewright.tree.nodes import CORES, Buffer, Function, Loop, Node, Scope, Tile
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import declarations, leaves, map_children, map_loads, substitute, walk


def overlap_stages(function: Function, threads: int) -> Function:
    if all(not isinstance(node, Scope) or node.timing == "sequence" for node in walk(function.body)):
        return function
    buffers, stage = declarations(function), fresh_name(function, "stage")

    def at_once(children: list[Node], is_shared_out: bool) -> Node:
        loops = (loop for child in children for _, around in leaves(child) for loop in around)
        if threads == 1 or is_shared_out or any(loop.binding == CORES for loop in loops):
            return Scope(tuple(children))
        guarded = (Scope((x,), guard=holds(var(stage) - p, p - var(stage))) for p, x in enumerate(children))
        return Tile((Loop.over(stage, len(children), CORES),), Scope(tuple(guarded)))

    def visit(node: Node, ranges: Ranges, is_shared_out: bool) -> Node:
        if isinstance(node, Tile):
            *outer, loop = node.loops
            is_shared_out |= any(x.binding == CORES for x in node.loops)
            scope, inside = node.body, ranges_inside(node.loops, ranges)
            if isinstance(scope, Scope) and _can_skew(loop, scope, ranges_inside(outer, ranges), buffers):
                stages = [
                    _delayed(visit(x, inside, is_shared_out), p, loop, scope) for p, x in enumerate(scope.children)
                ]
                longer = replace(loop, stop=loop.stop + len(stages) - 1)
                body = Tile(
                    (longer,), at_once(stages, is_shared_out), note="each stage is one iteration behind the last"
                )
                skewed = Scope((body,), tuple(replace(x, shape=(x.copies, *x.shape), copies=1) for x in scope.buffers))
                return replace(node, loops=tuple(outer), body=skewed) if outer else skewed
            ranges = inside
        node = map_children(node, lambda child: visit(child, ranges, is_shared_out))
        if not isinstance(node, Scope) or node.timing == "sequence":
            return node
        pairs = ((child, Scope(node.children[:p])) for p, child in enumerate(node.children))
        children = node.children
        if not any(shared_buffers(*pair) for pair in pairs):
            children = (at_once(list(children), is_shared_out),)
        return Scope(children, tuple(replace(buffer, copies=1) for buffer in node.buffers), node.guard)

    return replace(function, body=visit(function.body, dict(function.symbols), False))


def _can_skew(loop: Loop, scope: Scope, ranges: Ranges, buffers: Mapping[str, Buffer]) -> bool:
    """Whether the stages pass values only through the scope's own buffers, or else within one iteration."""
    if scope.timing != "pipeline" or scope.guard is not None or loop.binding or loop.step != 1:
        return False
    copies = {buffer.name: buffer.copies for buffer in scope.buffers}
    pairs = itertools.combinations(enumerate(scope.children), 2)
    passed = [(name, later - p) for (p, first), (later, second) in pairs for name in shared_buffers(first, second)]
    if any(x.layout for x in scope.buffers) or any(copies.get(name, delay + 1) <= delay for name, delay in passed):
        return False
    return all(name in copies for name, _ in passed) or not carried_by(loop.name, [loop], scope, ranges, buffers)


def _delayed(stage: Node, delay: int, loop: Loop, scope: Scope) -> Node:
    index, copies = var(loop.name), {buffer.name: buffer.copies for buffer in scope.buffers}
    stage = map_loads(
        stage, lambda x: replace(x, indices=(index % copies[x.buffer], *x.indices)) if x.buffer in copies else x
    )
    return substitute(
        Scope((stage,), guard=holds(index - loop.start, loop.stop - 1 - index)), {loop.name: index - delay}
    )
