"""Simplifies subscripts, bounds and guards by the ranges of the loops around them, and tidies the tree's shape.

for n in 0..1:                                   for k in 0..64:
    for k in 0..64:                       =>         y[0, k] = x[0, k]
        y[n, k] = x[n, k % 64] if k >= 0 else 0
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.scalar import Const, Expr, Holds, Load, Position
from tilewright.tree import traversal
from tilewright.tree.nodes import Assign, Block, Function, Loop, Node, Scope, Tile
from tilewright.tree.regions import loop_interval

NOTHING = Scope(())


def simplify_function(function: Function) -> Function:
    return replace(function, body=simplify_tree(function.body, dict(function.symbols)))


def simplify_expression(expr: Expr, ranges: Ranges) -> Expr:
    def decided(constraint: Affine) -> Affine:
        low, high = interval(constraint, ranges)
        return Affine() if low >= 0 else Affine((), -1) if high < 0 else constraint

    def subscript(index: Affine | Expr) -> Affine | Expr:
        if isinstance(index, Affine):
            return simplify(index, ranges)
        return found.index if isinstance(found := visit(index), Position) else found

    def visit(part: Expr) -> Expr:
        match part:
            case Load():
                return Load(part.buffer, tuple(map(subscript, part.indices)), part.dtype)
            case Position():
                return Position(simplify(part.index, ranges), part.dtype)
            case Holds():
                return scalar.holds(*(decided(simplify(x, ranges)) for x in part.constraints))
        return scalar.map_children(part, visit)

    return visit(expr)


def simplify_tree(node: Node, ranges: Ranges, keep_units: bool = False) -> Node:
    """`keep_units` keeps loops of one iteration, for schedule steps that still name them."""
    node = traversal.map_own_expressions(node, lambda expr: simplify_expression(expr, ranges))
    match node:
        case Tile():
            return _simplify_tile(node, ranges, keep_units)
        case Scope(guard=Const(value=False)):
            return NOTHING
        case Scope():
            inside = narrowed(ranges, node.guard)
            return _tidy_scope(node, [simplify_tree(child, inside, keep_units) for child in node.children])
        case Block(body):
            return replace(node, body=simplify_tree(body, ranges, keep_units))
        case Assign(instance=instance) if instance:
            return replace(node, instance=tuple(simplify(index, ranges) for index in instance))
    return node


def narrowed(ranges: Ranges, guard: Expr | None) -> Ranges:
    """The ranges where `guard` holds, as far as its constraints on single variables tell."""
    if not isinstance(guard, Holds):
        return ranges
    inside = dict(ranges)
    for constraint in guard.constraints:
        match constraint.terms:
            case ((str(name), c),) if name in inside:
                low, high = inside[name]
                limit = constraint.offset // abs(c)
                inside[name] = (max(low, -limit), high) if c > 0 else (low, min(high, limit))
    return inside


def _simplify_tile(tile: Tile, ranges: Ranges, keep_units: bool) -> Node:
    inside = dict(ranges)
    loops: list[Loop] = []
    fixed: dict[str, Affine] = {}
    for original in tile.loops:
        start, stop = (simplify(bound.substitute(fixed), inside) for bound in (original.start, original.stop))
        loop = replace(original, start=start, stop=stop)
        if interval((stop - start) * loop.step, inside)[1] <= 0:
            return NOTHING
        if loop.extent == 1 and not keep_units and not tile.instruction:
            fixed[loop.name] = start
        else:
            loops.append(loop)
            inside[loop.name] = loop_interval(loop, inside)
    body = simplify_tree(traversal.substitute(tile.body, fixed) if fixed else tile.body, inside, keep_units)
    if body == NOTHING:
        return NOTHING
    if not loops:
        return Scope((body,), note=tile.note) if tile.note else body
    if isinstance(body, Tile) and body.level == tile.level and not (tile.instruction or body.instruction or body.note):
        return replace(tile, loops=(*loops, *body.loops), body=body.body)
    return replace(tile, loops=tuple(loops), body=body)


def _tidy_scope(scope: Scope, children: list[Node]) -> Node:
    kept: list[Node] = []
    for child in children:
        is_bare = isinstance(child, Scope) and child == Scope(child.children)
        kept += traversal.children(child) if is_bare and (scope.timing == "sequence" or child == NOTHING) else [child]
    guard = None if isinstance(scope.guard, Const) else scope.guard
    tidy = replace(scope, children=tuple(kept), guard=guard, timing=scope.timing if len(kept) > 1 else "sequence")
    if not kept:
        return NOTHING
    return kept[0] if tidy == Scope((kept[0],)) else tidy
