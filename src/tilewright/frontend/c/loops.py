"""Translates C's loops. One that counts between affine bounds is a loop of the tree, and any other a block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.affine import Affine, maximum, minimum, var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Const, Expr, Holds, Load, Position, holds
from tilewright.frontend.c.clang import Syntax, Unsupported, bare, descendants, named, parts
from tilewright.frontend.c.regions import LOOPS, assigned
from tilewright.frontend.c.statements import Statements
from tilewright.frontend.c.values import Polynomial, Value, converted
from tilewright.frontend.c.variables import Need, Variable
from tilewright.frontend.nest.values import negation
from tilewright.steps.polyhedral.scan import limits
from tilewright.tree.nodes import Block, Leave, Loop, Node, Scope, Tile

MAX_DEPTH = 16

_COUNTED = "Write `for (i = first; i < last; i += step)`, with a constant step and bounds that are affine."
_UNKNOWN = Load("", (), DType.BOOL)
"""The condition of a place that may not be reached, depending on data."""


class Translator(Statements):
    counters: frozenset[str] = frozenset()
    """The ids of the variables that count loops."""
    uncounted: Unsupported | None = None
    """Why the first loop that does not count does not."""
    _exits: tuple[tuple[str, str], ...] = ()
    """For each loop around this place, the label that `break` leaves, and the id of its counter if it has one."""

    def loop(self, node: Syntax) -> list[Node]:
        if len(self._exits) >= MAX_DEPTH:
            raise Unsupported(node, f"the loops pass the limit of {MAX_DEPTH} inside each other")
        first, test, advance, body = _clauses(node)
        nodes = self.block([first] if first else [])
        known, place, noted, touched = dict(self.known), self.place, len(self.needs), len(self.touches)
        try:
            key, loop, guard = self._header(node, test, advance, body)
        except Unsupported as reason:
            self.known, self.place, self.uncounted = known, place, self.uncounted or reason
            del self.needs[noted:], self.touches[touched:]
            return [*nodes, self._repeated(node, test, advance, body)]
        return [*nodes, *self._counted(node, key, loop, guard, body)]

    def leave(self, node: Syntax) -> list[Node]:
        if not self._exits:
            raise Unsupported(node, "this break leaves the region", "Put its loop in the region too.")
        label, key = self._exits[-1]
        counter = self.known.get(key)
        return [*([self.store(self.slot(key), counter.expr, node)] if isinstance(counter, Value) else []), Leave(label)]

    @contextlib.contextmanager
    def _inside(self, node: Syntax, key: str, may_end: bool) -> Iterator[str]:
        """Gives the loop's label. What is known before the loop holds again after it."""
        known, outer = dict(self.known), self._exits
        self._exits = (*outer, (f"loop{len(outer)}", key))
        with self.under(_UNKNOWN, node) if may_end else contextlib.nullcontext():
            yield self._exits[-1][0]
        self.known, self._exits = known, outer

    def _forget(self, *changing: Syntax) -> None:
        changed = assigned(*changing)
        self.known = {key: value for key, value in self.known.items() if key not in changed}

    def _repeated(self, node: Syntax, test: Syntax, advance: Syntax, body: list[Syntax]) -> Node:
        def tested(label: str) -> list[Node]:
            return [Scope((Leave(label),), guard=negation(self.condition(test)))] if test else []

        self._forget(test, advance, *body)
        if node["kind"] == "WhileStmt" and advance:
            body, advance = [*body, advance], {}
        with self._inside(node, "", may_end=True) as label:
            head = [] if node["kind"] == "DoStmt" else tested(label)
            nodes = [*head, *self.block(body, is_loop_body=True), *self.block([advance] if advance else [])]
            nodes += tested(label) if node["kind"] == "DoStmt" else []
        return Block(Scope(tuple(nodes)), label, repeats=True)

    def _header(self, node: Syntax, test: Syntax, advance: Syntax, body: list[Syntax]) -> tuple[str, Loop, Expr]:
        """The id of the counter, its loop, and the part of the condition that does not change."""
        key = named(next(iter(parts(bare(advance))), {}))
        if not test or assigned(advance) != {key} or self.type(self.source.declarations[key]).extents:
            raise Unsupported(node, "this loop does not count one integer", _COUNTED)
        counter, start = self.variable(key), self.known.get(key)
        if key in assigned(*body):
            raise Unsupported(node, f"{counter.text} is changed inside its loop", _COUNTED)
        if not isinstance(start, Value) or start.index is None or (begin := self.as_affine(start.index)) is None:
            raise Unsupported(node, f"the first value of {counter.text} is not an affine integer", _COUNTED)
        self.rely_on(start.needs, node)
        name = counter.name if key in self.labels else self.loop_name(counter.text)
        self._forget(*body)
        self.known[key] = inner = Value(Position(var(name), counter.type.dtype), Polynomial.of(var(name)))
        return key, *self._bounded(Loop(name, begin, begin, self._step(advance, key, inner)), test, counter)

    def _counted(self, node: Syntax, key: str, loop: Loop, guard: Expr, body: list[Syntax]) -> list[Node]:
        outer, dtype, may_end = self.place, self.variable(key).type.dtype, any(map(_breaks, body))
        self.counters |= {key}
        self.place = replace(outer, loops=(*outer.loops, loop), guards=(*outer.guards, guard))
        with self._inside(node, key, may_end) as label:
            tile = Tile((loop,), Scope(tuple(self.block(body, is_loop_body=True))))
        self.place = outer
        sign, size = (1, loop.step) if loop.step > 0 else (-1, -loop.step)
        last = loop.start + maximum(((loop.stop - loop.start) * sign).ceil_div(size), 0) * loop.step
        if dtype.kind == "u" or dtype.size < 4:
            self.rely_on(converted(Value(Position(last), Polynomial.of(last)), dtype).needs, node)
        nodes = [tile, *self.set(key, Value(Position(last, dtype), Polynomial.of(last)), node)]
        if guard == Const(True, DType.BOOL) and not may_end:
            return nodes
        self.known.pop(key)
        whole = Scope(tuple(nodes), guard=None if guard == Const(True, DType.BOOL) else guard)
        return [Block(whole, label) if may_end else whole]

    def _step(self, advance: Syntax, key: str, inner: Value) -> int:
        self.block([advance])
        after = self.known.get(key)
        self.known[key] = inner
        if isinstance(after, Value) and after.index is not None and inner.index is not None:
            if step := (after.index - inner.index).constant:
                return step
            self.want_constant(after.index)
        raise Unsupported(advance, "the step of this loop is not a constant", _COUNTED)

    def _bounded(self, loop: Loop, test: Syntax, counter: Variable) -> tuple[Loop, Expr]:
        """The loop with its end, and the part of its condition that does not change."""
        outer, noted, sign = self.place, len(self.needs), 1 if loop.step > 0 else -1
        self.place = replace(outer, loops=(*outer.loops, replace(loop, stop=loop.start + sign)))
        condition = self.condition(test)
        self.place = outer
        match condition:
            case Apply("not", (Holds((gap, _)),)) if abs(loop.step) == 1 and gap.coefficient(loop.name) in (1, -1):
                left = gap * (-sign * (gap.coefficient(loop.name) or 0))
                what = f"{counter.text} starts past its end"
                self.needs.append(Need(left.substitute({loop.name: loop.start}), outer, test, what))
                condition = holds(left - 1)
        constraints = condition.constraints if isinstance(condition, Holds) else ()
        moving = [x for x in constraints if loop.name in x.variables]
        if not moving or any((x.coefficient(loop.name) or 0) * sign >= 0 for x in moving):
            raise Unsupported(test, f"the condition is not an affine bound on {counter.text}", _COUNTED)
        lows, highs = limits(moving, loop.name)
        loop = replace(loop, stop=minimum(*highs) + 1 if sign > 0 else maximum(*lows) - 1)
        self.bounds += [loop.start, loop.stop, *constraints]
        # The condition is also tested where it ends the loop.
        end: Affine = (maximum if sign > 0 else minimum)(loop.start + sign, loop.stop + loop.step)
        for number, need in enumerate(self.needs[noted:], noted):
            tested = replace(need.place, loops=(*outer.loops, replace(loop, stop=end)))
            is_fixed = loop.name not in need.value.variables
            self.needs[number] = replace(need, place=outer if is_fixed else tested)
        return loop, holds(*(x for x in constraints if x not in moving))


def _clauses(node: Syntax) -> tuple[Syntax, Syntax, Syntax, list[Syntax]]:
    """The start, the test, the step and the body of a loop. A `while` may have its step as its last statement."""
    children = parts(node)
    body = children[0 if node["kind"] == "DoStmt" else -1]
    statements = parts(body) if body["kind"] == "CompoundStmt" else [body]
    if node["kind"] == "ForStmt":
        return children[0], children[2], children[3], statements
    if node["kind"] == "DoStmt":
        return {}, children[1], {}, statements
    skips = any(x.get("kind") == "ContinueStmt" for x in descendants(body))
    if skips or not statements or "opcode" not in statements[-1]:
        return {}, children[0], {}, statements
    return {}, children[0], statements[-1], statements[:-1]


def _breaks(node: Syntax) -> bool:
    """Whether the statement has a `break` for the loop around it."""
    return node.get("kind") == "BreakStmt" or (node.get("kind") not in LOOPS and any(map(_breaks, parts(node))))
