"""Makes bounds and guards as plain as the loops around them allow, and moves guards into bounds.

for i in max(0, 8 * o)..8 * o + 8:                for i in 8 * o..min(8 * o + 8, n):
    if i < n and o >= 0: ...             =>           ...
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from tilewright.core import scalar
from tilewright.core.affine import Affine, FloorDiv, Max, Min, affine, maximum, minimum
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, Holds, holds
from tilewright.steps.polyhedral.scan import limits
from tilewright.tree.nodes import LANES, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.polyhedra import IslSet, Space, is_affine
from tilewright.tree.simplify import NOTHING, simplify_tree


def tighten(function: Function) -> Function:
    outside = Space(function.symbols)
    body = _tighten(function.body, _Place(outside, outside.points()))
    return replace(function, body=simplify_tree(body, dict(function.symbols), keep_units=True))


def flatten_extremes(value: Affine) -> Affine:
    """Moves what is added to a minimum or maximum into it, where terms can cancel."""
    extremes = [(atom, c) for atom, c in value.terms if isinstance(atom, Min | Max)]
    if len(extremes) != 1:
        return value
    ((atom, c),) = extremes
    rest = value - affine(atom) * c
    pick = minimum if isinstance(atom, Min) == (c > 0) else maximum
    return pick(*(flatten_extremes(part * c + rest) for part in atom.values))


def parts_of(bound: Affine, kind: type[Min] | type[Max]) -> tuple[Affine, ...]:
    """What a bound is the least or the greatest of."""
    match flatten_extremes(bound).terms:
        case ((Min(values) | Max(values) as atom, 1),) if isinstance(atom, kind):
            return values
    return (bound,)


@dataclass(frozen=True, slots=True)
class _Place:
    """A space with its points, which are narrowed step by step, since isl is slow to read a long list of bounds."""

    space: Space
    points: IslSet

    def _narrowed(self, inner: Space) -> _Place:
        added = replace(inner, constraints=inner.constraints[len(self.space.constraints) :]).points()
        points = self.points.add_dims(isl.dim_type.set, len(inner.variables) - len(self.space.variables))
        return _Place(inner, points & added)

    def inside(self, loop: Loop) -> _Place:
        place = self._narrowed(self.space.inside(loop))
        return replace(place, points=place.points.coalesce())

    def where(self, guard: Expr) -> _Place:
        return self._narrowed(self.space.where(guard))


def _tighten(node: Node, space: _Place) -> Node:
    if isinstance(node, Tile):
        loop, body = _absorbed(node.loops[0], _sunk(nest(node.loops[1:], node.body)))
        implied = _implied_in(space)
        loop = replace(loop, start=_plain(loop.start, implied), stop=_plain(loop.stop, implied))
        inside = space.inside(loop)
        return NOTHING if inside.points.is_empty() else replace(node, loops=(loop,), body=_tighten(body, inside))
    if not isinstance(node, Scope):
        return node
    if node.guard is not None:
        implied = _implied_in(space)

        def rule(part: Expr) -> Expr:
            return holds(*(c for c in part.constraints if not implied(c))) if isinstance(part, Holds) else part

        guard, inside = scalar.rewrite(node.guard, rule), space.where(node.guard)
        if inside.points.is_empty():
            return NOTHING
        always = is_affine(guard) and space.points.is_subset(inside.points)
        node, space = replace(node, guard=Const(True, DType.BOOL) if always else guard), inside
    return replace(node, children=tuple(_tighten(child, space) for child in node.children))


def _sunk(node: Node) -> Node:
    """Lifts the constraints of a guard out of the loops that they do not mention."""
    if not isinstance(node, Tile) or node.note:
        return node
    inner = _sunk(node.body)
    if not isinstance(inner, Scope) or not isinstance(inner.guard, Holds):
        return node
    names = {loop.name for loop in node.loops}
    own = holds(*(c for c in inner.guard.constraints if c.variables & names))
    outer = holds(*(c for c in inner.guard.constraints if not c.variables & names))
    if isinstance(outer, Const):
        return replace(node, body=inner)
    return Scope((replace(node, body=replace(inner, guard=None if isinstance(own, Const) else own)),), guard=outer)


def _absorbed(loop: Loop, body: Node) -> tuple[Loop, Node]:
    while isinstance(body, Scope) and body == Scope(body.children) and len(body.children) == 1:
        body = _sunk(body.children[0])
    if not isinstance(body, Scope) or not isinstance(body.guard, Holds) or abs(loop.step) > 1 or loop.binding == LANES:
        return loop, body
    bounding = [c for c in body.guard.constraints if c.coefficient(loop.name)]
    if not bounding:
        return loop, body
    lows, highs = limits(bounding, loop.name)
    if loop.step > 0:
        loop = replace(loop, start=maximum(loop.start, *lows), stop=minimum(loop.stop, *(x + 1 for x in highs)))
    else:
        loop = replace(loop, start=minimum(loop.start, *highs), stop=maximum(loop.stop, *(x - 1 for x in lows)))
    rest = holds(*(c for c in body.guard.constraints if c not in bounding))
    return _absorbed(loop, replace(body, guard=None if isinstance(rest, Const) else rest))


def _implied_in(space: _Place) -> Callable[[Affine], bool]:
    """A test of whether something is at least zero throughout."""
    return lambda value: bool(space.where(holds(-value - 1)).points.is_empty())


def _plain(value: Affine, implied: Callable[[Affine], bool]) -> Affine:
    value = flatten_extremes(value)
    terms = []
    for atom, c in value.terms:
        if isinstance(atom, Min | Max):
            parts = _needed([_plain(part, implied) for part in atom.values], isinstance(atom, Min), implied)
            terms.append((minimum if isinstance(atom, Min) else maximum)(*parts) * c)
        elif isinstance(atom, FloorDiv):
            terms.append(_plain(atom.value, implied) // atom.divisor * c)
        else:
            terms.append(affine(atom) * c)
    return sum(terms, affine(value.offset))


def _needed(parts: Sequence[Affine], least: bool, implied: Callable[[Affine], bool]) -> list[Affine]:
    kept, (pick, sign) = list(parts), (minimum, 1) if least else (maximum, -1)
    for part in sorted(parts, key=lambda part: -len(str(part))):
        others = list(kept)
        others.remove(part)
        if others and implied((part - pick(*others)) * sign):
            kept = others
    return kept
