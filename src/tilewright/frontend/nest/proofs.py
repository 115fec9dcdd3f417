"""Finds the checks that can fail, by following the range of every scalar through the nest.

    total = 0
    for i in 0..1000:
        total += int(a[i])        # int32, so `total` stays within 1000 * 2^31 and needs no check

Within one iteration the ranges follow assignments and conditions. Across iterations a scalar has one range, which
holds every value that it is set to, widened by the most that its increments can add up to.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.core import scalar, value_ranges
from tilewright.core.affine import Affine
from tilewright.core.checks import without_checks
from tilewright.core.diagnostics import Origin
from tilewright.core.dtypes import DType
from tilewright.core.intervals import Ranges, interval
from tilewright.core.scalar import Apply, Cast, Checked, Const, Expr, Holds, Load, Position, Select
from tilewright.core.value_ranges import FALSE, TRUE, Range
from tilewright.frontend.nest.values import negation
from tilewright.tree.nodes import Assign, Block, Leave, Loop, Node, Scope, Tile
from tilewright.tree.regions import bounds, loop_interval
from tilewright.tree.simplify import narrowed
from tilewright.tree.traversal import children as children_of
from tilewright.tree.traversal import written_buffers

CheckName = tuple[Origin, str]
"""A check's line and message."""

_PATIENCE = 3
"""After this many passes, a range that still grows is taken to its type's end."""
_MOST_RUNS = 1 << 56
"""No statement runs more often than this, which would take years."""
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_MIRRORS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


@dataclass(frozen=True, slots=True)
class _Point:
    """What is known at one point of the nest."""

    indices: Ranges
    loops: tuple[Loop, ...] = ()
    known: dict[Expr, Range] = field(default_factory=dict)
    repeats: bool = False
    """Whether it is inside a `while`."""

    def without(self, buffers: set[str]) -> _Point:
        kept = {x: found for x, found in self.known.items() if buffers.isdisjoint(_buffers(x))}
        return replace(self, known=kept)


def doubtful_checks(body: Node, parameters: set[str], symbols: Ranges) -> set[CheckName]:
    analysis = _Analysis(parameters, symbols)
    for number in itertools.count():
        before = dict(analysis.lifelong)
        analysis.doubtful, analysis.widens = set(), number >= _PATIENCE
        analysis.in_sequence([body], _Point(symbols))
        if analysis.lifelong == before:
            break
    return analysis.doubtful


class _Analysis:
    def __init__(self, parameters: set[str], symbols: Ranges) -> None:
        self.parameters, self.symbols, self.widens = parameters, symbols, False
        self.doubtful: set[CheckName] = set()
        self.lifelong: dict[Load, Range] = {}
        self._settings: dict[Load, Range] = {}
        self._increments: dict[Load, dict[int, Range]] = {}
        """For each scalar, the most that each of its increments takes off and adds in a whole run."""

    def _visit(self, node: Node, point: _Point) -> _Point:
        match node:
            case Tile(loops, body):
                inside = point = point.without(written_buffers(body))
                for loop in loops:
                    indices = {**inside.indices, loop.name: loop_interval(loop, inside.indices)}
                    inside = replace(inside, indices=indices, loops=(*inside.loops, loop))
                if all(low <= high for low, high in inside.indices.values()):
                    self.in_sequence([body], inside)
            case Scope(children):
                point = self.in_sequence(children, point)
            case Block(body, _, repeats, indices):
                changed = point.without(written_buffers(body))
                inside = replace(changed, repeats=True) if repeats else point
                for index in indices:
                    self.range(index.value, point)
                self.in_sequence([body], inside)
                point = changed
            case Assign():
                point = self._assign(node, point)
        return point

    def in_sequence(self, nodes: Sequence[Node], point: _Point) -> _Point:
        pending, previous = list(reversed(nodes)), None
        while pending:
            node = pending.pop()
            if not isinstance(node, Scope) or node.guard is None:
                point, previous = self._visit(node, point), node
                continue
            otherwise = pending.pop() if pending and _is_else(node, pending[-1]) else Scope(())
            # A condition that its branches change is held in a scalar just before them.
            condition = node.guard
            if isinstance(previous, Assign) and previous.target == condition and not previous.combiner:
                held = without_checks(previous.value)
                condition = condition if previous.target.buffer in _buffers(held) else held
            taken, skipped = (
                self.in_sequence(children_of(side), self._assume(condition, is_true, point)).known
                for side, is_true in ((node, True), (otherwise, False))
            )
            taken = skipped if isinstance(node.children[-1], Leave) else taken
            point, previous = replace(point, known={x: taken[x] | skipped[x] for x in taken if x in skipped}), None
        return point

    def _assign(self, node: Assign, point: _Point) -> _Point:
        target, whole = node.target, node.result
        found, after = self.range(whole, point), point.without({target.buffer})
        self.range(target, point)
        if target.indices or target.buffer in self.parameters:
            return after
        if target.dtype.is_integer and (step := self._step(without_checks(whole), target, point)):
            runs = math.prod(high - low + 1 for low, high in (point.indices[loop.name] for loop in point.loops))
            runs = _MOST_RUNS if point.repeats else min(runs, _MOST_RUNS)
            self._increments.setdefault(target, {})[id(node)] = Range(runs * min(step.low, 0), runs * max(step.high, 0))
        else:
            self._settings[target] = self._settings.get(target, found) | found
        start, steps = self._settings.get(target, FALSE), self._increments.get(target, {}).values()
        reach = Range(start.low + sum(x.low for x in steps), start.high + sum(x.high for x in steps), start.nan)
        reach = reach if reach.fits(target.dtype) else Range.of(target.dtype)
        earlier = self.lifelong.get(target, reach)
        if self.widens:
            low = target.dtype.lowest if reach.low < earlier.low else reach.low
            reach = Range(low, target.dtype.highest if reach.high > earlier.high else reach.high, reach.nan)
        self.lifelong[target] = earlier | reach
        return replace(after, known={**after.known, target: found})

    def _step(self, expr: Expr, target: Load, point: _Point) -> Range | None:
        """What `expr` adds to the target, if it is the target plus or minus something."""
        match expr:
            case Apply("add" | "sub" as function, (first, second)):
                if step := self._step(first, target, point):
                    return value_ranges.of_integers(function, step, self.range(second, point))
                if function == "add" and (step := self._step(second, target, point)):
                    return value_ranges.of_integers(function, step, self.range(first, point))
            case Select(_, then, otherwise):
                a, b = (self._step(side, target, point) for side in (then, otherwise))
                return a | b if a and b else None
        return FALSE if expr == target else None

    def range(self, expr: Expr, point: _Point) -> Range:
        """Returns bounds on `expr`, and notes each check in it that cannot be proven."""
        found = self._computed(expr, point)
        return point.known.get(expr, found) if point.known else found

    def _computed(self, expr: Expr, point: _Point) -> Range:
        match expr:
            case Const(value) if not math.isnan(value):
                return Range(value, value)
            case Load(buffer) if buffer in self.symbols:
                return Range(*point.indices[buffer])
            case Load(buffer, ()) if buffer not in self.parameters:
                return self.lifelong.get(expr, FALSE)
            case Load():
                for subscript in scalar.children(expr):
                    self.range(subscript, point)
            case Position(index):
                return self._index(index, point)
            case Holds(constraints):
                spans = [self._index(constraint, point) for constraint in constraints]
                return value_ranges.truth(all(x.low >= 0 for x in spans), all(x.high >= 0 for x in spans))
            case Cast(value, dtype):
                return value_ranges.of_cast(self.range(value, point), value.dtype, dtype)
            case Select(condition, then, otherwise):
                chosen = self.range(condition, point)
                sides = [
                    self.range(side, self._assume(condition, taken, point))
                    for side, taken in ((then, True), (otherwise, False))
                    if chosen.holds(taken)
                ]
                return sides[0] | sides[-1]
            case Checked(valid, value):
                if self.range(valid, point) != TRUE:
                    self.doubtful.add((expr.origin, expr.message))
                return self.range(value, point)
            case Apply(function, args):
                operands = [self.range(arg, point) for arg in args]
                if function == "mul" and args[0] == args[1]:
                    operands = [value_ranges.of_function("abs", expr.dtype, operands[0]) or operands[0]] * 2
                return value_ranges.of_function(function, args[0].dtype, *operands[:2]) or Range.of(expr.dtype)
        return Range.of(expr.dtype)

    def _index(self, index: Affine, point: _Point) -> Range:
        (a, b), (c, d) = interval(index, point.indices), bounds(index, point.loops, self.symbols)
        low, high = max(a, c), min(b, d)
        return Range(min(low, high), high)

    def _assume(self, condition: Expr, is_true: bool, point: _Point) -> _Point:
        """What is known where the condition has this value."""
        match condition:
            case Apply("not", (inner,)):
                point = self._assume(inner, not is_true, point)
            case Apply("and" | "or" as function, parts) if (function == "and") == is_true:
                for part in parts:
                    point = self._assume(part, is_true, point)
            case Apply(function, (a, b)) if function in _OPPOSITES:
                holding = function if is_true else _OPPOSITES[function]
                # A comparison that fails may have met NaN, and then says nothing about its other side.
                ordered = is_true != (function == "ne")
                point = self._bounded(a, holding, b, ordered, point)
                point = self._bounded(b, _MIRRORS[holding], a, ordered, point)
                if holding == "ne":
                    point = replace(point, known={**point.known, Apply("ne", (a, b), DType.BOOL): TRUE})
            case Holds(constraints) if is_true or len(constraints) == 1:
                indices = narrowed(point.indices, condition if is_true else scalar.holds(-constraints[0] - 1))
                if all(low <= high for low, high in indices.values()):
                    point = replace(point, indices=indices)
        return replace(point, known={**point.known, condition: TRUE if is_true else FALSE})

    def _bounded(self, x: Expr, relation: str, other: Expr, ordered: bool, point: _Point) -> _Point:
        own, limit = self.range(x, point), self.range(other, point)
        if relation == "ne" or (limit.nan and not ordered):
            return point
        low, high = own.low, own.high
        if relation in ("gt", "ge", "eq"):
            low = max(low, _next(limit.low, 1, x.dtype) if relation == "gt" else limit.low)
        if relation in ("lt", "le", "eq"):
            high = min(high, _next(limit.high, -1, x.dtype) if relation == "lt" else limit.high)
        if low > high:
            return point
        return replace(point, known={**point.known, x: Range(low, high, own.nan and not ordered)})


def _buffers(expr: Expr) -> set[str]:
    return {load.buffer for load in scalar.loads(expr)}


def _is_else(first: Scope, second: Node) -> bool:
    assert first.guard is not None
    is_opposite = isinstance(second, Scope) and second.guard == negation(first.guard)
    return is_opposite and _buffers(first.guard).isdisjoint(written_buffers(first))


def _next(number: float, direction: int, dtype: DType) -> float:
    if not dtype.is_float:
        return number + direction
    with np.errstate(all="ignore"):
        return float(np.nextafter(dtype.numpy.type(number), dtype.numpy.type(direction * math.inf)))
