"""Loop bounds for a set of points, by projection. Unlike isl's generator, this gives exactly one loop for each axis.

{ [j, i] : 0 <= j <= i < 8 }     becomes     for j in 0..8: for i in j..8
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import islpy as isl

from tilewright.core.affine import Affine, affine, maximum, minimum, var
from tilewright.core.intervals import Ranges
from tilewright.core.scalar import Expr
from tilewright.tree.nodes import Loop, Node, Scope, nest
from tilewright.tree.polyhedra import IslSet, Space, is_affine


def shadow(points: IslSet, kept: Sequence[int]) -> IslSet:
    """`points` with every axis that is not in `kept` left free."""
    for axis in range(points.dim(isl.dim_type.set)):
        if axis not in kept:
            points = points.project_out(isl.dim_type.set, axis, 1).insert_dims(isl.dim_type.set, axis, 1)
    return points


def limits(constraints: Sequence[Affine], name: str) -> tuple[list[Affine], list[Affine]]:
    """The least and the greatest values that each of `constraints`, being at least zero, allows `name`."""
    lows, highs = [], []
    for constraint in constraints:
        c = constraint.coefficient(name) or 0
        rest = constraint - var(name) * c
        if c > 0:
            lows.append((-rest).ceil_div(c))
        elif c < 0:
            highs.append(rest // -c)
    return lows, highs


def extent(space: Space, points: IslSet, name: str, context: IslSet) -> tuple[Affine, Affine] | None:
    """Bounds on `name`, both included, in terms of the other axes that `points` constrains. None if there are none."""
    hull = isl.Set.from_basic_set(points.remove_divs().coalesce().simple_hull())
    known = isl.Set.from_basic_set(context.remove_divs().simple_hull())
    pieces = hull.gist(known).remove_divs().get_basic_sets()
    lows, highs = limits(space.inequalities(pieces[0]) if pieces else [], name)
    axis = space.variables.index(name)
    for found, value in ((lows, points.dim_min_val(axis)), (highs, points.dim_max_val(axis))):
        if not found and value.is_int():
            found.append(affine(value.to_python()))
    return (maximum(*lows), minimum(*highs)) if lows and highs else None


def rescan(ranges: Ranges, loops: Sequence[Loop], guards: Sequence[Expr], order: Sequence[Loop], body: Node) -> Node:
    """The iterations of `loops` under `guards`, with the loops in another order. `ranges` has the outer variables."""
    outside = Space(tuple((name, (low, max(low, high))) for name, (low, high) in ranges.items()))
    old, everything = outside.inside(*loops), replace(outside, variables=tuple(loop.name for loop in order))
    for guard in reversed(guards):
        old, body = (old.where(guard), body) if is_affine(guard) else (old, Scope((body,), guard=guard))
    points = old.points().apply(old.mapping(map(var, everything.variables)))
    if points.is_empty():
        return nest([Loop.over(loop.name, 0) for loop in order], body)
    space, bounded = outside, []
    for level, loop in enumerate(order):
        context = replace(space, variables=everything.variables).points()
        found = extent(everything, shadow(points, range(level + 1)), loop.name, context)
        assert found, "every loop and symbol has bounds"
        sign = 1 if loop.step > 0 else -1
        start, last = found[::sign]
        # A step is kept if what it counts from is known here. Otherwise it is left to the guard.
        step = loop.step if loop.start.variables <= {*ranges, *space.variables} else sign
        start += (loop.start - start) * sign % abs(step) * sign
        bounded.append(replace(loop, start=start, stop=last + sign, step=step))
        space = space.inside(bounded[-1])
    if not space.points().is_subset(points):
        body = Scope((body,), guard=everything.guard(points.gist(space.points())))
    return nest(bounded, body)
