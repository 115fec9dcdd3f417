"""Forms of inner loops in which the common case, away from the edges, has constant bounds and no test."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, FloorDiv, Max, Min, affine, maximum, minimum, var
from tilewright.core.scalar import Const, Expr, Holds, Load, holds
from tilewright.steps.polyhedral.scan import limits
from tilewright.steps.polyhedral.tighten import flatten_extremes, parts_of
from tilewright.tree import traversal
from tilewright.tree.nodes import LANES, Assign, Loop, Node, Scope, Tile, sequence


def in_vectors(loop: Loop, body: Node, lanes: int, lane: str) -> Node:
    """A vector of iterations at a time, of which the last may be short."""
    within = Loop.over(lane, minimum(lanes, flatten_extremes(loop.stop - var(loop.name))), LANES)
    return Tile(
        (replace(loop, step=lanes), within), traversal.substitute(body, {loop.name: var(loop.name) + var(lane)})
    )


def unrolled_when_full(loop: Loop, body: Node, trips: int, lanes: Loop) -> Node:
    """Two versions of a loop that is cut short only at the edges of its tile: unrolled, and as it was.

    The unrolled one runs in vectors if `lanes` has more than one iteration.
    """
    starts, stops = parts_of(loop.start, Max), parts_of(loop.stop, Min)
    for start, stop in itertools.product(starts, stops):
        if loop.step == 1 and (stop - start).constant == trips:
            full = holds(*map(_undivided, (*(start - x for x in starts), *(x - stop for x in stops))))
            steps = replace(loop, start=start, stop=stop, step=lanes.stop.offset, unroll=True)
            moved = traversal.substitute(body, {loop.name: var(loop.name) + var(lanes.name)})
            unrolled = Tile((steps, lanes), moved) if steps.step > 1 else Tile((steps,), body)
            return _versions(full, unrolled, Tile((loop,), body))
    return Tile((loop,), body)


def _versions(full: Expr, unrolled: Node, ragged: Node) -> Scope:
    return Scope((Scope((unrolled,), guard=full), Scope((ragged,), guard=negated(full))))


def _as_versions(node: Node) -> tuple[Expr, Node, Node] | None:
    """The test and the two versions of code whose every part has the same two."""
    match node:
        case Scope((Scope((full,), (), Holds() as test), Scope((ragged,), (), other)), (), None) if other == negated(
            test
        ):
            is_unrolled = any(x.unroll for _, loops in traversal.leaves(full) for x in loops)
            return (test, full, ragged) if is_unrolled else None
        case Scope(children, (), None) if children:
            parts = [part for child in children if (part := _as_versions(child))]
            if len(parts) == len(children) and len({part[0] for part in parts}) == 1:
                return parts[0][0], sequence(*(part[1] for part in parts)), sequence(*(part[2] for part in parts))
    return None


def _undivided(constraint: Affine) -> Affine:
    """The same condition, multiplied out of a division."""
    for atom, c in constraint.terms:
        if isinstance(atom, FloorDiv) and abs(c) == 1:
            rest = (constraint - affine(atom) * c) * atom.divisor
            return rest + atom.value if c > 0 else rest + (atom.divisor - 1) - atom.value
    return constraint


def with_steady_state(loop: Loop, body: Node, steady: Callable[[Loop, Node], Node] | None) -> Node:
    """If `body` is from `unrolled_when_full`, cuts the loop around it into a ramp up, the full part and a ramp down.

    `steady` builds the full part, in place of a plain loop. A test that the loop does not change moves out of it.
    """
    if versions := _as_versions(body):
        test, whole, short = versions
        if loop.name not in scalar.variables(test) and not loop.binding:
            return _versions(test, Tile((loop,), whole), Tile((loop,), short))
        body = _versions(*versions)
    match body:
        case Scope((Scope((Tile((inner,)) as full,), guard=Holds(constraints)), Scope((ragged,), guard=other))) if (
            inner.unroll and other == negated(Holds(constraints))
        ):
            own = [constraint for constraint in constraints if loop.name in constraint.variables]
        case _:
            own = []
    if not own or not all(constraint.coefficient(loop.name) for constraint in own) or loop.step != 1 or loop.binding:
        return Tile((loop,), body)
    lows, highs = limits(own, loop.name)
    start = minimum(loop.stop, maximum(loop.start, *lows))
    stop = minimum(loop.stop, *(high + 1 for high in highs))
    middle = replace(loop, start=start, stop=stop)
    parts = (
        Tile((replace(loop, stop=start),), ragged),
        steady(middle, full) if steady else Tile((middle,), full),
        Tile((replace(loop, start=maximum(start, stop)),), ragged),
    )
    inside = holds(*(constraint for constraint in constraints if constraint not in own))
    return Scope((Scope(parts, guard=inside), Scope((Tile((loop,), ragged),), guard=negated(inside))))


def copy_for(statement: Assign, target: Load, value: Expr) -> Assign:
    """A copy to or from a buffer that serves the statement. The copies for `S1` are labelled `S1_copy`."""
    return Assign(target, value, "", f"{statement.label}_copy", (), statement.float_mode, statement.origin)


def negated(guard: Expr) -> Expr:
    if isinstance(guard, Const):
        return replace(guard, value=not guard.value)
    return holds(-guard.constraints[0] - 1) if isinstance(guard, Holds) and len(guard.constraints) == 1 else ~guard
