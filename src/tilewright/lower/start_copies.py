"""Gives the remaining transfers to the copy engine. Neighbours that do not depend on each other share one wait.

copy a <- x[i]              start a <- x[i]
copy b <- y[i]      =>      start b <- y[i]
                            wait
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilewright.core.intervals import Ranges
from tilewright.lower.descriptors import started
from tilewright.tree.copies import WAITED_CHANNEL, has_transfers, is_transfer
from tilewright.tree.nodes import Buffer, Function, Node, Scope, Tile, WaitForCopies
from tilewright.tree.regions import ranges_inside
from tilewright.tree.simplify import narrowed, simplify_function
from tilewright.tree.traversal import read_buffers, written_buffers


def start_copies(function: Function) -> Function:
    if not has_transfers(function.body):
        return function
    body = _visit(function.body, {buffer.name: buffer for buffer in function.parameters}, dict(function.symbols))
    return simplify_function(replace(function, body=body))


def _visit(node: Node, buffers: Mapping[str, Buffer], ranges: Ranges) -> Node:
    if is_transfer(node):
        return _visit(Scope((node,)), buffers, ranges)
    if isinstance(node, Tile):
        return replace(node, body=_visit(node.body, buffers, ranges_inside(node.loops, ranges)))
    if not isinstance(node, Scope):
        return node
    buffers, ranges = {**buffers, **{buffer.name: buffer for buffer in node.buffers}}, narrowed(ranges, node.guard)
    children: list[Node] = []
    running: list[Node] = []
    for child in node.children:
        if running and not (is_transfer(child) and _independent(child, Scope(tuple(running)))):
            children.append(WaitForCopies(WAITED_CHANNEL))
            running = []
        if is_transfer(child):
            assert isinstance(child, Tile)
            running.append(child)
            children.append(started(child, WAITED_CHANNEL, buffers, ranges))
        else:
            children.append(_visit(child, buffers, ranges))
    return replace(node, children=(*children, *([WaitForCopies(WAITED_CHANNEL)] if running else [])))


def _independent(first: Node, second: Node) -> bool:
    written = written_buffers(first), written_buffers(second)
    return written[0].isdisjoint(written[1] | read_buffers(second)) and written[1].isdisjoint(read_buffers(first))
