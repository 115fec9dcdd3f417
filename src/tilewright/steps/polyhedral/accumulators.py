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

    def visit(node: Node, space: Space) -> Node:
        if isinstance(node, Block):
            return node
        if isinstance(node, Scope) and node.guard is not None:
            space = space.where(node.guard)
        if isinstance(node, Tile):
            *outer, last = node.loops
            space = space.inside(*outer)
            if isinstance(node.body, Assign) and _is_hidden(last, node.body, space):
                held = _held(last, node.body, space, fresh("sum"))
                return replace(node, loops=tuple(outer), body=held) if outer else held
            space = space.inside(last)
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


def _held(loop: Loop, statement: Assign, space: Space, name: str) -> Node:
    target = statement.target
    buffer = Buffer(name, target.dtype, (), level=REGISTERS)
    copy = copy_for(statement, buffer.at(), target)
    update = traversal.map_loads(statement, lambda load: buffer.at() if load == target else load)
    # Without an iteration, the element may not exist.
    runs = holds((loop.stop - loop.start) * (1 if loop.step > 0 else -1) - 1)
    guard = None if space.points().is_subset(space.where(runs).points()) else runs
    return Scope((copy, Tile((loop,), update), replace(copy, target=target, value=buffer.at())), (buffer,), guard)
