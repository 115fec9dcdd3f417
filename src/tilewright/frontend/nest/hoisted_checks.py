"""Checks an affine subscript once for a whole loop, where the loop's bounds come from data.

                                             if start >= 0 and stop <= n:
for k in start..stop:                            for k in start..stop: s += v[k]
    s += v[checked(k)]             =>        else:
                                                 for k in start..stop: s += v[checked(k)]
"""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.scalar import Apply, Checked, Const, Expr, Load, Position
from tilewright.core.sizes import Dimension
from tilewright.frontend.nest.values import negation
from tilewright.tree import traversal
from tilewright.tree.blocks import exits
from tilewright.tree.nodes import Block, Node, Scope, Tile
from tilewright.tree.regions import accesses, span


def hoist_checks(node: Node) -> Node:
    found = dict(_hoistable(node)) if isinstance(node, Tile) else {}
    guard = scalar.holds(*(constraint for _, limits in found.values() for constraint in limits))
    if isinstance(guard, Const):
        return traversal.map_children(node, hoist_checks)

    def plain(element: Load) -> Load:
        return Load(element.buffer, tuple(found.get(x, (x,))[0] for x in element.indices), element.dtype)

    # In blocks, the two versions are scheduled apart.
    fast, slow = (x if exits(x) else Block(x) for x in (hoist_checks(traversal.map_loads(node, plain)), node))
    return Scope((Scope((fast,), guard=guard), Scope((slow,), guard=negation(guard))))


def _hoistable(tile: Tile) -> Iterator[tuple[Affine | Expr, tuple[Affine, list[Affine]]]]:
    """Each checked subscript with its plain form, and with what is at least zero if it needs no check."""
    inner = {index.name for node in traversal.walk(tile) if isinstance(node, Block) for index in node.indices}
    limits: dict[Expr, tuple[Affine, list[Affine]] | None] = {}
    for access in accesses(tile):
        for subscript in scalar.children(access.element):
            match subscript:
                case Checked(Apply("is_subscript", (Position(index), Position() | Const() as size))):
                    extent = size.index if isinstance(size, Position) else Affine((), int(size.value))
                    values = span(index, access.loops)
                    names = values.first.variables | values.last.variables | extent.variables
                    is_usable = not names & inner and any(isinstance(x, Dimension) and x.measured for x in names)
                    earlier = limits.get(subscript, (index, []))
                    own = [values.first, extent - 1 - values.last]
                    limits[subscript] = (index, earlier[1] + own) if earlier and is_usable else None
    yield from ((subscript, found) for subscript, found in limits.items() if found)
