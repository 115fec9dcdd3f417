"""Gives the copy engine the loop nests by which a user's schedule stages an array in the scratchpad.

    buffer staged in SRAM                            buffer staged in SRAM x2
    for j in 0..64: staged[j] = a[i, j]      =>      copy staged <- a[i]

If the schedule asks for `copies`, only those nests are taken. Otherwise, the buffers are doubled if all then fit. A
nest stays with the core if it runs on several threads, or if how often it runs is not known at compile time, so that
the bytes copied always are.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.intervals import Ranges, interval
from tilewright.core.scalar import Holds, Load
from tilewright.hardware.target import Memory
from tilewright.tree.copies import has_transfers, is_transfer
from tilewright.tree.nodes import COPY, Assign, Buffer, Function, Node, Require, Scope, Tile
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import free_variables, local_buffers, map_children, rewrite, walk

MAX_STARTS = 1 << 16
"""A nest that runs more often moves too little each time to be worth a descriptor."""


def find_transfers(function: Function, scratchpad: Memory | None) -> Function:
    staged = {x.name: x for x in local_buffers(function.body) if scratchpad and x.level == scratchpad.name}
    asked, outside = has_transfers(function.body), {buffer.name for buffer in function.parameters}
    # A failed check would end the run with copies under way.
    can_copy = bool(staged) and not any(isinstance(node, Require) for node in walk(function.body))

    def is_wanted(tile: Tile) -> bool:
        return can_copy and (is_transfer(tile) if asked else _only_moves(tile, staged, outside))

    body = _visit(function.body, is_wanted, {}, 1) if staged or asked else function.body
    if asked or not has_transfers(body):
        return replace(function, body=body)
    assert scratchpad
    copies = 1 if scratchpad.size and 2 * sum(buffer.bytes for buffer in staged.values()) > scratchpad.size else 2

    def doubled(node: Node) -> Node:
        if not isinstance(node, Scope):
            return node
        return replace(node, buffers=tuple(replace(x, copies=copies) if x.name in staged else x for x in node.buffers))

    return replace(function, body=rewrite(body, doubled))


def _visit(node: Node, is_wanted: Callable[[Tile], bool], ranges: Ranges, starts: int) -> Node:
    """`ranges` has the loops around the node, and no symbols."""
    if isinstance(node, Scope) and node.guard is not None:
        if not isinstance(node.guard, Holds) or not scalar.variables(node.guard) <= ranges.keys():
            return _by_the_core(node)
    elif isinstance(node, Tile):
        if is_wanted(node) and _is_box(node) and free_variables(node) <= ranges.keys():
            return replace(node, instruction=COPY)
        for loop in node.loops:
            if loop.binding or node.instruction or not (loop.start.variables | loop.stop.variables) <= ranges.keys():
                return _by_the_core(node)
            starts *= -(-max(map(abs, interval(loop.stop - loop.start, ranges))) // abs(loop.step))
            ranges = ranges_inside([loop], ranges)
        if starts > MAX_STARTS:
            return _by_the_core(node)
    return map_children(node, lambda child: _visit(child, is_wanted, ranges, starts))


def _by_the_core(node: Node) -> Node:
    if not has_transfers(node):
        return node
    return rewrite(node, lambda x: replace(x, instruction="") if isinstance(x, Tile) and is_transfer(x) else x)


def _is_box(tile: Tile) -> bool:
    """Whether it only moves elements, in loops that do not depend on each other."""
    move, names = tile.body, {loop.name for loop in tile.loops}
    if not isinstance(move, Assign) or move.combiner or not isinstance(move.value, Load):
        return False
    return not (scalar.children(move.target) or scalar.children(move.value)) and all(
        x.step == 1 and not x.binding and names.isdisjoint(x.start.variables | x.stop.variables) for x in tile.loops
    )


def _only_moves(tile: Tile, staged: Mapping[str, Buffer], outside: set[str]) -> bool:
    """Whether it copies between a parameter and a staged buffer, each loop along one axis of that."""
    move, names = tile.body, {loop.name for loop in tile.loops}
    if not isinstance(move, Assign) or not isinstance(move.value, Load) or tile.instruction:
        return False
    near, far = sorted((move.target, move.value), key=lambda end: end.buffer not in staged)
    return (
        near.buffer in staged
        and far.buffer in outside
        and names <= scalar.variables(near) & scalar.variables(far)
        and all(_is_along_one(index, names) for index in scalar.indices_of(move.target))
    )


def _is_along_one(index: Affine, names: set[str]) -> bool:
    moving = index.variables & names
    return len(moving) <= 1 and all(index.coefficient(name) for name in moving)
