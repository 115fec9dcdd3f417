"""Cuts a loop's iterations into ranges in which its tests and clamps are decided.

for x in 0..n:                            out[0] = a[0]
    out[x] = a[max(x - 1, 0)]      =>     for x in 1..n: out[x] = a[x - 1]
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.core import scalar
from tilewright.core.affine import Affine, Max, Min, Mod, affine, atom_variables, total
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, Holds, holds
from tilewright.steps.polyhedral.generate import Leaf
from tilewright.steps.polyhedral.subnest import Direction
from tilewright.steps.polyhedral.units import Unit, typical_symbols
from tilewright.tree import traversal
from tilewright.tree.nodes import Assign, Block, Loop, Node, Tile
from tilewright.tree.polyhedra import IslSet, first_point
from tilewright.tree.regions import span

MAX_PIECES = 4


def has_vector_form(node: Node) -> bool:
    """Whether it is one store that tests no index."""
    return isinstance(node, Assign) and not scalar.guards_in(node.value)


def without_conditions(unit: Unit, domain: IslSet, move: Direction) -> list[Leaf]:
    """Pieces in no particular order, for a loop that carries no dependence. The first is around the middle."""
    moving = {name for name, step in move.items() if step}
    point = typical_symbols(unit.space) | {name: (low + high) // 2 for name, (low, high) in unit.box.items()}
    pieces: list[Leaf] = []
    while len(pieces) < MAX_PIECES and not domain.is_empty():
        assumed: list[Affine] = []
        node = _resolved(unit.node, (), point, moving, assumed)
        if not assumed:
            break
        part = domain & unit.space.where(holds(*assumed)).points(unit.name)
        pieces.append(Leaf(unit, part, node))
        if not (domain := (domain - part).coalesce()).is_empty():
            symbols, values = first_point(domain)
            point = dict(zip(point, (*symbols, *values), strict=True))
    return [*pieces, Leaf(unit, domain, unit.node)]


def _resolved(
    node: Node, loops: tuple[Loop, ...], point: Mapping[str, int], moving: set[str], assumed: list[Affine]
) -> Node:
    """`node` with its tests and clamps decided as they are at `point`. Adds what that takes to `assumed`."""

    def assume(constraints: Sequence[Affine]) -> bool:
        least = [span(constraint, loops).first for constraint in constraints]
        if any(isinstance(atom, Mod) for x in least for atom, _ in x.terms) or any(
            x.evaluate(point) < 0 for x in least
        ):
            return False
        assumed.extend(least)
        return True

    def unclamped(index: Affine) -> Affine:
        terms = []
        for atom, c in index.terms:
            value = affine(atom)
            if isinstance(atom, Min | Max) and atom_variables(atom) & moving:
                sign, parts = 1 if isinstance(atom, Min) else -1, [unclamped(part) for part in atom.values]
                value = next((part for part in parts if assume([(other - part) * sign for other in parts])), value)
            terms.append(value * c)
        return total(terms) + index.offset

    def decided(part: Expr) -> Expr:
        if isinstance(part, Holds) and scalar.variables(part) & moving:
            if assume(part.constraints):
                return Const(True, DType.BOOL)
            if any(assume([-constraint - 1]) for constraint in part.constraints):
                return Const(False, DType.BOOL)
        if isinstance(part, scalar.Apply) and part.dtype is DType.BOOL and all(isinstance(a, Const) for a in part.args):
            return Const(bool(scalar.evaluate(part, lambda leaf: None)), DType.BOOL)
        return part

    if isinstance(node, Block):
        return node
    node = traversal.map_own_expressions(
        node, lambda expr: scalar.rewrite(scalar.map_indices(expr, unclamped), decided)
    )
    inside = loops + node.loops if isinstance(node, Tile) else loops
    return traversal.map_children(node, lambda child: _resolved(child, inside, point, moving, assumed))
