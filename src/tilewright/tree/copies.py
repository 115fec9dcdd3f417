"""Finds the copies in a tree, and counts what they move, exactly, by running through only the loops around them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.core.scalar import Holds
from tilewright.tree.nodes import COPY, COPY_CHANNELS, Loop, Node, Scope, StartCopy, Tile, WaitForCopies
from tilewright.tree.traversal import walk

WAITED_CHANNEL = 0
"""The channel of copies that are waited for at once."""
PREFETCH_CHANNEL = 1
"""The channel of the next layer's weights."""


def pipeline_channels(depth: int) -> tuple[int, int]:
    """The channels for the reads and writes of a loop inside `depth` pipelined ones. Sharing one only waits longer."""
    reads = min(2 + 2 * depth, COPY_CHANNELS - 2)
    return reads, reads + 1


def is_transfer(node: Node) -> bool:
    """Whether it is a loop nest that lowering will give to the copy engine."""
    return isinstance(node, Tile) and node.instruction == COPY


def has_transfers(node: Node) -> bool:
    return any(map(is_transfer, walk(node)))


@dataclass(frozen=True, slots=True)
class Traffic:
    bytes: int = 0
    copies: int = 0
    runs: int = 0
    """How many runs of contiguous bytes the copies move."""

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(self.bytes + other.bytes, self.copies + other.copies, self.runs + other.runs)


def uses_copies(node: Node) -> bool:
    return any(isinstance(part, StartCopy | WaitForCopies) for part in walk(node))


def _starts_only(node: Node) -> Node | None:
    """The tree without the subtrees that start no copy."""
    match node:
        case Tile(loops, body) if inner := _starts_only(body):
            return Tile(loops, inner)
        case Scope(parts, _, guard) if kept := tuple(filter(None, map(_starts_only, parts))):
            return Scope(kept, guard=guard)
    return node if isinstance(node, StartCopy) else None


def count_copies(node: Node) -> Traffic:
    """The bounds and guards around a copy must not depend on data or on symbols."""
    pruned = _starts_only(node)
    return _count(pruned, {}) if pruned else Traffic()


def _count(node: Node, values: Mapping[str, int]) -> Traffic:
    match node:
        case StartCopy(target, _, run, strides):
            runs = math.prod(stride.count.evaluate(values) for stride in strides)
            return Traffic(runs * run.evaluate(values) * target.dtype.size, 1, runs)
        case Tile(loops, body):
            return _count_loops(loops, body, values)
    assert isinstance(node, Scope) and isinstance(node.guard, Holds | None)
    if node.guard and any(constraint.evaluate(values) < 0 for constraint in node.guard.constraints):
        return Traffic()
    return sum((_count(child, values) for child in node.children), Traffic())


def _count_loops(loops: Sequence[Loop], body: Node, values: Mapping[str, int]) -> Traffic:
    if not loops:
        return _count(body, values)
    loop = loops[0]
    iterations = range(loop.start.evaluate(values), loop.stop.evaluate(values), loop.step)
    return sum((_count_loops(loops[1:], body, {**values, loop.name: value}) for value in iterations), Traffic())
