"""When each buffer of the entry function is live, counted in operations."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.tree.nodes import Call, Node, Scope, Tile
from tilewright.tree.traversal import children, reads, writes


@dataclass(frozen=True, slots=True)
class Lifetime:
    first: int
    last: int

    def overlaps(self, other: Lifetime) -> bool:
        return self.first <= other.last and other.first <= self.last


def lifetimes(body: Node) -> dict[str, Lifetime]:
    """A buffer lives from its first use to its last, and through all of any loop that uses it without declaring it."""
    spans: dict[str, Lifetime] = {}
    clock = 0

    def touch(name: str, first: int, last: int) -> None:
        known = spans.get(name, Lifetime(first, last))
        spans[name] = Lifetime(min(known.first, first), max(known.last, last))

    def visit(node: Node) -> set[str]:
        nonlocal clock
        start = clock
        used = {load.buffer for load in (*reads(node), *writes(node))}
        used.update(node.arguments if isinstance(node, Call) else ())
        for name in used:
            touch(name, clock, clock)
        if not isinstance(node, Tile | Scope):
            clock += 1
        for child in children(node):
            used |= visit(child)
        if isinstance(node, Scope):
            used -= {buffer.name for buffer in node.buffers}
        if isinstance(node, Tile):
            for name in used:
                touch(name, start, max(start, clock - 1))
        return used

    visit(body)
    return spans
