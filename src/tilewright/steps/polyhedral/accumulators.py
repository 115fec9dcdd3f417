"""Keeps the element that an inner loop updates in a scalar, where a C++ compiler cannot tell that it may.

for j in 0..i:                           sum = x[i]
    x[i] -= L[i, j] * x[j]       =>      for j in 0..i: sum -= L[i, j] * x[j]
                                         x[i] = sum
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.names import Namer
from tilewright.core.scalar import Load, holds
from tilewright.steps.polyhedral.steady_state import copy_for
from tilewright.tree import traversal
from tilewright.tree.nodes import REGISTERS, Assign, Block, Buffer, Function, Loop, Node, Scope, Tile
from tilewright.tree.polyhedra import Space


def hold_accumulators(function: Function) -> Function:
    loops = {loop.name for _, around in traversal.leaves(function.body) for loop in around}
    fresh = Namer([*loops, *traversal.declarations(function)])

    def visit(node: Node, space: Space | None) -> Node:
        """Inside a block, the iterations are not known."""
        if isinstance(node, Block):
            space = None
        if space and isinstance(node, Scope) and node.guard is not None:
            space = space.where(node.guard)
        if isinstance(node, Tile):
            *outer, last = node.loops
            space = space and space.inside(*outer)
            is_hidden = space and isinstance(node.body, Assign) and _is_hidden(last, node.body, space)
            if (
                statement := node.body
                if is_hidden and isinstance(node.body, Assign)
                else _before_exits(last, node.body)
            ):
                held = _held(last, node.body, statement, space, fresh("sum"))
                return replace(node, loops=tuple(outer), body=held) if outer else held
            space = space and space.inside(last)
        return traversal.map_children(node, lambda child: visit(child, space))

    return replace(function, body=visit(function.body, Space(function.symbols)))


def _is_hidden(loop: Loop, statement: Assign, space: Space) -> bool:
    """Whether the loop stays on one element, and reads others of its array that are never that one."""
    target = statement.target
    others = [load for load in scalar.loads(statement.value) if load.buffer == target.buffer and load != target]
    if not others or scalar.children(target) or loop.binding or loop.unroll or loop.name in scalar.variables(target):
        return False

    def may_be_target(load: Load) -> bool:
        pairs = zip(load.indices, target.indices, strict=True)
        gaps = [a - b for a, b in pairs if isinstance(a, Affine) and isinstance(b, Affine)]
        return not space.inside(loop).where(holds(*gaps, *(-gap for gap in gaps))).points().is_empty()

    return not any(map(may_be_target, others))


def _before_exits(loop: Loop, body: Node) -> Assign | None:
    """The update of one element in a loop with checks, whose exits make a compiler store it in every iteration."""
    nodes = list(traversal.walk(body))
    is_straight = all(isinstance(x, Assign) or (isinstance(x, Scope) and x.guard is None) for x in nodes)
    if loop.binding or loop.unroll or not is_straight or not traversal.can_fail(body):
        return None
    touched = {load for node in nodes for load in traversal.reads(node) + list(traversal.writes(node))}
    for node in (node for node in nodes if isinstance(node, Assign) and node.target in traversal.reads(node)):
        target = node.target
        is_fixed = target.indices and not scalar.children(target) and loop.name not in scalar.variables(target)
        if is_fixed and all(load == target or load.buffer != target.buffer for load in touched):
            return None if any(x.name == target.buffer for x in traversal.local_buffers(body)) else node
    return None


def _held(loop: Loop, body: Node, statement: Assign, space: Space | None, name: str) -> Node:
    target = statement.target
    buffer = Buffer(name, target.dtype, (), level=REGISTERS)
    copy = copy_for(statement, buffer.at(), target)
    update = traversal.map_loads(body, lambda load: buffer.at() if load == target else load)
    # Without an iteration, the element may not exist.
    runs = holds((loop.stop - loop.start) * (1 if loop.step > 0 else -1) - 1)
    guard = None if space and space.points().is_subset(space.where(runs).points()) else runs
    return Scope((copy, Tile((loop,), update), replace(copy, target=target, value=buffer.at())), (buffer,), guard)
