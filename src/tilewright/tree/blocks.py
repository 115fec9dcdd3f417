"""What the analyses of affine loops see of a block, whose control depends on data."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, Load
from tilewright.tree import traversal
from tilewright.tree.nodes import Assign, Block, Leave, Loop, Node, Scope, Tile
from tilewright.tree.regions import Access, accesses

_ANYWHERE = Const(0, DType.I64)
"""As a subscript, an expression stands for its whole axis."""


def outline(node: Node) -> Iterator[Node]:
    """Every node in program order, without what is inside blocks."""
    yield node
    for child in () if isinstance(node, Block) else traversal.children(node):
        yield from outline(child)


def has_blocks(node: Node) -> bool:
    return any(isinstance(part, Block) for part in traversal.walk(node))


def first_statement(node: Node) -> Assign | None:
    return next((part for part in traversal.walk(node) if isinstance(part, Assign)), None)


def statements_in(node: Node) -> list[Assign]:
    """The statements that a schedule orders. A block is one, which its first assignment stands for."""
    found = (first_statement(part) for part in outline(node) if isinstance(part, Assign | Block))
    return [statement for statement in found if statement]


def exits(node: Node) -> set[str]:
    """The labels of the blocks around `node` that it may leave."""
    if isinstance(node, Leave):
        return {node.label}
    found = set[str]().union(*map(exits, traversal.children(node)))
    return found - {node.label} if isinstance(node, Block) else found


def outer_accesses(node: Node, loops: tuple[Loop, ...] = ()) -> Iterator[Access]:
    """Like `accesses`, but a block touches a whole axis wherever a subscript changes inside it."""
    if not isinstance(node, Block):
        yield from (Access(element, False, node, loops) for element in traversal.reads(node))
        yield from (Access(element, True, node, loops) for element in traversal.writes(node))
        for child in traversal.children(node):
            yield from outer_accesses(child, loops + node.loops if isinstance(node, Tile) else loops)
        return
    parts = list(traversal.walk(node))
    hidden = {loop.name for part in parts if isinstance(part, Tile) for loop in part.loops}
    hidden |= {index.name for part in parts if isinstance(part, Block) for index in part.indices}
    local = {buffer.name for buffer in traversal.local_buffers(node)}

    def seen(index: Affine | Expr) -> Affine | Expr:
        return index if isinstance(index, Affine) and not index.variables & hidden else _ANYWHERE

    touched = (
        (Load(x.element.buffer, tuple(map(seen, x.element.indices)), x.element.dtype), x.is_write)
        for x in accesses(node)
        if x.element.buffer not in local
    )
    yield from (Access(element, is_write, node, loops) for element, is_write in dict.fromkeys(touched))


def has_data_subscripts(node: Node) -> bool:
    loads = (x for part in traversal.walk(node) for expr in traversal.expressions(part) for x in scalar.loads(expr))
    return any(map(scalar.children, loads))


def nominal(node: Node) -> Node:
    """The tree as it is costed: the body of each block runs once, with a typical value for each index from data."""

    def rule(part: Node) -> Node:
        if isinstance(part, Block):
            return traversal.substitute(part.body, {x.name: affine(x.name.typical) for x in part.indices})
        return Scope(()) if isinstance(part, Leave) else part

    return traversal.rewrite(node, rule) if has_blocks(node) else node
