"""Steps that take the tests for padding out of inner loops."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine
from tilewright.core.intervals import interval
from tilewright.core.scalar import Apply, Expr, Holds, Select, holds
from tilewright.kernel.directive import Name, ScheduleError
from tilewright.steps.step import Site, Step, change_loops
from tilewright.tree.formula import identity
from tilewright.tree.nodes import Assign, Function, Node, Scope, Tile, may_reorder, nest
from tilewright.tree.regions import ranges_inside, span
from tilewright.tree.traversal import rewrite


@dataclass(frozen=True)
class SkipPadding(Step):
    """Where padding adds nothing to a reduction, moves the tests that do not involve the loops `inner` out of it.

    for r: for s: sum += (x[h + r - 1, s] if h + r >= 1 else 0) * w[r, s]
    =>  for r: if h + r >= 1: for s: sum += x[h + r - 1, s] * w[r, s]
    """

    inner: tuple[Name, ...]
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        return replace(function, body=rewrite(function.body, self._hoist))

    def _hoist(self, node: Node) -> Node:
        if not isinstance(node, Tile) or not isinstance(update := node.body, Assign):
            return node
        padded = _neutral_padding(update) if update.label == self.of and update.combiner else None
        if padded is None:
            return node
        assert isinstance(padded.condition, Holds)
        moved = [c for c in padded.condition.constraints if c.variables.isdisjoint(self.inner)]
        kept = holds(*(c for c in padded.condition.constraints if c not in moved))
        if not moved:
            return node
        remaining = scalar.select(kept, padded.then, padded.otherwise)
        value = scalar.rewrite(update.value, lambda part: remaining if part == padded else part)
        tested = frozenset().union(*(c.variables for c in moved))
        depth = max((p + 1 for p, loop in enumerate(node.loops) if loop.name in tested), default=0)
        guarded = Scope((nest(node.loops[depth:], replace(update, value=value)),), guard=holds(*moved))
        return nest(node.loops[:depth], guarded)


@dataclass(frozen=True)
class Unswitch(Step):
    """Gives `loop` a second version without the tests on its variable, for when it has all its iterations and all pass.

    for i in 0..8: y[i] = x[o + i] if o + i < n else 0      =>      if o + 7 < n: for i in 0..8: y[i] = x[o + i]
                                                                    else: (the loop as it was)
    """

    loop: Name
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._unswitch)

    def _unswitch(self, site: Site) -> Node:
        loop, body = site.loop, site.tile.body
        if site.after or not isinstance(body, Assign) or loop.start != Affine() or loop.step != 1:
            raise ScheduleError(f"{loop.name} must count from 0, and hold one statement")
        most = interval(loop.stop, ranges_inside(site.before, site.ranges))[1]
        whole, guards = replace(loop, stop=affine(most)), (x for x in scalar.walk(body.value) if isinstance(x, Holds))
        tests = [x for guard in guards for x in guard.constraints if loop.name in x.variables]

        def passed(part: Expr) -> Expr:
            return holds(*(x for x in part.constraints if x not in tests)) if isinstance(part, Holds) else part

        condition = holds(loop.stop - most, *(span(test, [whole]).first for test in tests))
        inside = Scope((nest([whole], replace(body, value=scalar.rewrite(body.value, passed))),), guard=condition)
        if not isinstance(condition, Holds):
            return site.tile
        return site.around(site.before, Scope((inside, Scope((nest([loop], body),), guard=~condition))))


def _neutral_padding(update: Assign) -> Select | None:
    factors: tuple[Expr, ...] = (update.value,)
    # Zero times an infinite weight is NaN, which only `fast` may drop.
    may_drop = may_reorder(update.float_mode) or not update.value.dtype.is_float
    if isinstance(update.value, Apply) and (update.value.function, update.combiner) == ("mul", "add") and may_drop:
        factors = update.value.args
    for factor in factors:
        part = factor.value if isinstance(factor, scalar.Cast) else factor
        match part:
            case Select(Holds(), _, fill) if scalar.cast(fill, factor.dtype) == identity(update.combiner, factor.dtype):
                return part
    return None
