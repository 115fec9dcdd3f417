"""Turns a plan, which gives each new loop as a function of the old ones, into a tree. isl finds the bounds.

isl's loops count in skewed coordinates. Each is shifted back so that its variable is the user's own, and the skew is
left in its bounds:

    for c in 2 * t + 1..: v[c - 2 * t] = ...     becomes     for i in 1..: v[i] = ...
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import islpy as isl

from tilewright.core.affine import Affine, affine, maximum, minimum, var
from tilewright.core.dtypes import DType
from tilewright.core.names import Namer
from tilewright.core.scalar import Const, Expr, Holds, holds
from tilewright.steps.polyhedral.fronts import with_fronts
from tilewright.steps.polyhedral.steady_state import in_vectors, negated, unrolled_when_full, with_steady_state
from tilewright.steps.polyhedral.units import Row, Unit
from tilewright.tree import traversal
from tilewright.tree.nodes import LANES, Assign, Loop, Node, Scope, Tile, sequence
from tilewright.tree.polyhedra import IslSet, Space


@dataclass(frozen=True, slots=True)
class Leaf:
    """Runs `node` at each point of `domain`, which is some of the unit's iterations."""

    unit: Unit
    domain: IslSet
    node: Node
    tiles: Space | None = None
    """If this is set, `node` runs a whole tile, and `domain` holds values of the new loops around it."""


@dataclass(frozen=True, slots=True)
class NewLoop:
    row: Row
    inner: LoopPlan
    name: str = ""
    """It is empty for a loop that stands for one of the user's, and takes its name."""
    binding: str = ""
    lanes: int = 1
    """An innermost loop that carries nothing runs this many iterations as one vector."""
    unroll: int = 0
    """The loop is unrolled wherever it has this many iterations."""
    fronts: bool = False
    """Whether each iteration is a wavefront that runs as one vector."""
    separate: bool = False
    """Whether the loop is cut into ranges in which each statement always runs or never does."""


LoopPlan = NewLoop | Leaf | tuple["LoopPlan", ...]

_OP = isl.ast_expr_op_type
_TRUE: Expr = Const(True, DType.BOOL)
_ARITHMETIC: dict[Any, Callable[..., Affine]] = {
    _OP.add: lambda a, b: a + b,
    _OP.sub: lambda a, b: a - b,
    _OP.minus: lambda a: -a,
    _OP.mul: lambda a, b: b * a.offset if b.terms else a * b.offset,
    _OP.min: minimum,
    _OP.max: maximum,
    **dict.fromkeys((_OP.div, _OP.fdiv_q, _OP.pdiv_q), lambda a, b: a // b.offset),
    **dict.fromkeys((_OP.pdiv_r, _OP.zdiv_r), lambda a, b: a % b.offset),
}
_COMPARISONS: dict[Any, Callable[[Affine], Expr]] = {
    _OP.eq: lambda d: holds(d, -d),
    _OP.ge: lambda d: holds(d),
    _OP.gt: lambda d: holds(d - 1),
    _OP.le: lambda d: holds(-d),
    _OP.lt: lambda d: holds(-d - 1),
}


def generate(plan: LoopPlan, outside: Space, reserved: Sequence[str]) -> Node:
    """`reserved` has the names that a loop may not take."""
    generator = _Generator(outside, reserved)
    if (schedule := generator.schedule(plan, ())) is None:
        return Scope(())
    return generator.node(isl.AstBuild.from_context(outside.context()).node_from_schedule(schedule), None)


class _Generator:
    def __init__(self, outside: Space, reserved: Sequence[str]) -> None:
        self.symbols = {f"p{position}": name for position, (name, _) in enumerate(outside.symbols)}
        self.reserved = reserved
        self.leaves: dict[str, tuple[Space, Node]] = {}
        self.rows: dict[str, list[Affine]] = {}
        self.levels: list[NewLoop] = []
        self.loops_of: dict[str, tuple[str, ...]] = {}

    def schedule(self, plan: LoopPlan, outer: tuple[Row, ...]) -> Any:
        match plan:
            case tuple():
                parts = [part for child in plan if (part := self.schedule(child, outer)) is not None]
                return functools.reduce(lambda a, b: a.sequence(b), parts) if parts else None
            case NewLoop():
                return self._band(plan, outer)
        if plan.domain.is_empty():
            return None
        name = f"L{len(self.leaves)}"
        if plan.tiles is None:
            self.leaves[name], self.rows[name] = (plan.unit.space, plan.node), [row[plan.unit] for row in outer]
        else:
            self.leaves[name], self.rows[name] = (plan.tiles, plan.node), list(map(var, plan.tiles.variables))
        statements = (node for node in traversal.walk(plan.unit.node) if isinstance(node, Assign))
        self.loops_of |= {node.label: plan.unit.space.variables for node in statements}
        return isl.Schedule.from_domain(isl.UnionSet.from_set(plan.domain.set_tuple_name(name)))

    def _band(self, level: NewLoop, outer: tuple[Row, ...]) -> Any:
        before = len(self.leaves)
        if (inner := self.schedule(level.inner, (*outer, level.row))) is None:
            return None
        names = list(self.leaves)[before:]
        maps = (self.leaves[name][0].mapping([self.rows[name][len(outer)]], name) for name in names)
        values = functools.reduce(lambda a, b: a.union(b), map(isl.UnionMap.from_map, maps))
        band = inner.insert_partial_schedule(isl.MultiUnionPwAff.from_union_map(values)).get_root().child(0)
        # One copy of an outer loop keeps the code short. An inner loop is cut up instead, so that it holds no test.
        if _has_loops(level.inner):
            band = band.band_member_set_ast_loop_type(0, isl.ast_loop_type.atomic)
        if level.separate:
            band = band.band_member_set_ast_loop_type(0, isl.ast_loop_type.separate)
        self.levels.append(level)
        return band.insert_mark(isl.Id(str(len(self.levels) - 1))).get_schedule()

    def node(self, node: Any, level: NewLoop | None) -> Node:
        kind = isl.ast_node_type
        if node.get_type() == kind.mark:
            return self.node(node.mark_get_node(), self.levels[int(node.mark_get_id().get_name())])
        if node.get_type() == kind.block:
            parts = node.block_get_children()
            return Scope(tuple(self.node(parts.get_at(n), level) for n in range(parts.n_ast_node())))
        if node.get_type() == kind.if_:
            guard = self._condition(node.if_get_cond())
            then = Scope((self.node(node.if_get_then_node(), level),), guard=guard)
            if not node.if_has_else_node():
                return then
            return Scope((then, Scope((self.node(node.if_get_else_node(), level),), guard=negated(guard))))
        if node.get_type() == kind.for_:
            assert level is not None
            return self._for(node, level)
        call = node.user_get_expr()
        space, body = self.leaves[call.get_op_arg(0).get_id().get_name()]
        arguments = [call.get_op_arg(n) for n in range(1, call.get_op_n_arg())]
        return self._cases(
            arguments, lambda *xs: traversal.substitute(body, dict(zip(space.variables, xs, strict=True)))
        )

    def _for(self, node: Any, level: NewLoop) -> Node:
        name, body = self._variable(node.for_get_iterator()), self.node(node.for_get_body(), level)
        if node.for_is_degenerate():
            return self._cases([node.for_get_init()], lambda value: traversal.substitute(body, {name: value}))
        test, step = node.for_get_cond(), node.for_get_inc().get_val().to_python()
        beyond = 1 if test.get_op_type() == _OP.le else 0

        def build(start: Affine, bound: Affine) -> Node:
            return self._named(Loop(name, start, bound + beyond, step, level.binding), body, level)

        return self._cases([node.for_get_init(), test.get_op_arg(1)], build)

    def _named(self, loop: Loop, body: Node, level: NewLoop) -> Node:
        inner = {x.name for part in traversal.walk(body) if isinstance(part, Tile) for x in part.loops}
        wanted, sign, rest = level.name or "step", 1, affine(0)
        statements = (node for node in traversal.walk(body) if isinstance(node, Assign) and not level.name)
        choices = [
            (name, c, index - var(loop.name) * c)
            for statement in statements
            for name, index in zip(self.loops_of.get(statement.label, ()), statement.instance, strict=False)
            if (c := index.coefficient(loop.name)) in (1, -1) and c is not None
            if all(isinstance(atom, str) and atom not in inner for atom, _ in index.terms)
        ]
        if choices:
            wanted, sign, rest = min(choices, key=lambda choice: (choice[0] in inner, choice[1] < 0))
        local = (buffer.name for buffer in traversal.local_buffers(body))
        name = Namer([*self.reserved, *inner, *local])(wanted)
        moved = Loop(name, loop.start * sign + rest, loop.stop * sign + rest, loop.step * sign, loop.binding)
        body = traversal.substitute(body, {loop.name: (var(name) - rest) * sign})
        lane = Loop.over(Namer([*self.reserved, name])("lane"), level.lanes, LANES)
        if level.unroll and not level.unroll % level.lanes:
            return unrolled_when_full(moved, body, level.unroll, lane)
        if level.lanes > 1 and moved.step == 1:
            return in_vectors(moved, body, level.lanes, lane.name)
        fresh = Namer([*self.reserved, *inner, name])
        return with_steady_state(moved, body, functools.partial(with_fronts, fresh=fresh) if level.fronts else None)

    def _variable(self, expr: Any) -> str:
        name = expr.get_id().get_name()
        return self.symbols.get(name, f"#{name}")

    def _cases(self, exprs: Sequence[Any], build: Callable[..., Node]) -> Node:
        """An index has no conditional form, so a node that needs one is built once for each outcome."""
        parts = []
        for choice in itertools.product(*map(self._indices, exprs)):
            guard = functools.reduce(_both, (when for when, _ in choice), _TRUE)
            built = build(*(index for _, index in choice))
            parts.append(built if guard == _TRUE else Scope((built,), guard=guard))
        return sequence(*parts)

    def _indices(self, expr: Any) -> list[tuple[Expr, Affine]]:
        if expr.get_type() == isl.ast_expr_type.id:
            return [(_TRUE, var(self._variable(expr)))]
        if expr.get_type() == isl.ast_expr_type.int:
            return [(_TRUE, affine(expr.get_val().to_python()))]
        op, args = expr.get_op_type(), [expr.get_op_arg(n) for n in range(expr.get_op_n_arg())]
        if op in (_OP.select, _OP.cond):
            test = self._condition(args[0])
            sides = ((test, args[1]), (negated(test), args[2]))
            return [(_both(when, also), index) for when, side in sides for also, index in self._indices(side)]
        return [
            (functools.reduce(_both, (when for when, _ in choice)), _ARITHMETIC[op](*(index for _, index in choice)))
            for choice in itertools.product(*map(self._indices, args))
        ]

    def _condition(self, expr: Any) -> Expr:
        if expr.get_type() == isl.ast_expr_type.int:
            return Const(bool(expr.get_val().to_python()), DType.BOOL)
        op, left, right = expr.get_op_type(), expr.get_op_arg(0), expr.get_op_arg(1)
        if op in (_OP.and_, _OP.and_then):
            return _both(self._condition(left), self._condition(right))
        if op in (_OP.or_, _OP.or_else):
            return self._condition(left) | self._condition(right)
        outcomes = itertools.product(self._indices(left), self._indices(right))
        tests = (_both(_both(p, q), _COMPARISONS[op](a - b)) for (p, a), (q, b) in outcomes)
        return functools.reduce(lambda a, b: a | b, tests)


def _has_loops(plan: LoopPlan) -> bool:
    return any(map(_has_loops, plan)) if isinstance(plan, tuple) else isinstance(plan, NewLoop) or bool(plan.tiles)


def _both(a: Expr, b: Expr) -> Expr:
    if isinstance(a, Holds) and isinstance(b, Holds):
        return holds(*a.constraints, *b.constraints)
    return b if a == _TRUE else a if b == _TRUE else a & b
