"""Finds the one body of which several guarded versions are instances, so that it is printed once.

    if o < 2: for i in 0..4: y[4 * o + i] = 0            tile(i_count): for i in 0..i_count: y[4 * o + i] = 0
    else:     for i in 0..2: y[i + 8] = 0         =>     if o < 2: tile(4)  else: tile(2)

Versions may differ in the ends of loops and in the offsets of subscripts. One of them may have lost a loop of one
iteration, with the axis that its buffers had for that loop.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tilewright.core import scalar
from tilewright.core.affine import Affine, Min, Symbol, affine, minimum, var
from tilewright.core.intervals import Interval, Ranges, interval, simplify
from tilewright.core.scalar import Apply, Cast, Expr, Holds, Load, Position, Select
from tilewright.tree.nodes import LANES, Assign, Buffer, Loop, Node, Prefetch, Scope, Tile
from tilewright.tree.regions import loop_interval
from tilewright.tree.simplify import narrowed
from tilewright.tree.traversal import local_buffers, rewrite, walk

Kind = Literal["extent", "lanes", "shift"]


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    values: tuple[Affine, ...]
    """Its value in each version."""
    range: Interval
    kind: Kind


@dataclass(frozen=True, slots=True)
class Template:
    parameters: tuple[Parameter, ...]
    body: Scope


@dataclass(frozen=True, slots=True, eq=False)
class Version:
    """Code that may become a call: all that is under a guard, or under a loop over the pieces of a remainder."""

    holder: Scope | Tile
    body: Scope
    ranges: Ranges
    """What is known where it runs."""

    @staticmethod
    def under(holder: Scope | Tile, ranges: Ranges) -> Version:
        if isinstance(holder, Scope):
            return Version(holder, Scope(holder.children, holder.buffers), narrowed(ranges, holder.guard))
        piece, *rest = holder.loops
        # Inside the loop, at least one piece is left.
        at_least_one = minimum(1, piece.stop - var(piece.name))

        def rule(node: Node) -> Node:
            if not isinstance(node, Tile):
                return node
            loops = (replace(x, stop=affine(1)) if x.stop == at_least_one else x for x in node.loops)
            return replace(node, loops=tuple(loops))

        body = rewrite(replace(holder, loops=tuple(rest)) if rest else holder.body, rule)
        return Version(holder, Scope((body,)), {**ranges, piece.name: loop_interval(piece, ranges)})

    def parts(self) -> Iterator[Version]:
        """The versions inside a guarded one that only chooses among them."""
        if isinstance(self.holder, Scope) and not self.holder.buffers:
            for child in self.holder.children:
                if is_guarded(child) or (isinstance(child, Tile) and _is_plain(child)):
                    assert isinstance(child, Scope | Tile)
                    yield Version.under(child, self.ranges)

    def holding(self, call: Node) -> Node:
        if isinstance(self.holder, Scope):
            return replace(self.holder, children=(call,), buffers=())
        return Tile(self.holder.loops[:1], call)


def is_guarded(node: Node) -> bool:
    return isinstance(node, Scope) and isinstance(node.guard, Holds)


def _is_plain(tile: Tile) -> bool:
    return not (tile.instruction or tile.loops[0].binding or tile.loops[0].unroll) and tile.loops[0].step == 1


class _DifferentError(Exception):
    """The versions are not instances of one body."""


@dataclass(frozen=True, slots=True)
class _Place:
    """How far one version has been compared."""

    pending: deque[Node]
    ranges: Ranges
    axes: dict[str, list[tuple[int, ...]]] = field(default_factory=dict)
    """For each local buffer, the choices of the template's axes that can be the ones that this version has kept."""

    def take(self, kind: type[Node]) -> Any:
        _require(bool(self.pending) and isinstance(self.pending[0], kind))
        return self.pending.popleft()


def _require(condition: bool) -> None:
    if not condition:
        raise _DifferentError


def _statements(*nodes: Node) -> deque[Node]:
    """The nodes, without the scopes that only group them."""
    found = deque[Node]()
    for node in nodes:
        is_group = isinstance(node, Scope) and not node.buffers and node.guard is None
        found += _statements(*node.children) if isinstance(node, Scope) and is_group else [node]
    return found


def _same(first: Affine, second: Affine, ranges: Ranges) -> bool:
    return first == second or simplify(simplify(first, ranges) - simplify(second, ranges), ranges) == Affine()


def generality(version: Version) -> tuple[int, int]:
    """Is greatest for the version that has all the loops and the largest buffers."""
    loops = sum(len(node.loops) for node in walk(version.body) if isinstance(node, Tile))
    return loops, sum(buffer.bytes for buffer in local_buffers(version.body))


def common_template(versions: Sequence[Version], ranges: Ranges) -> Template | None:
    """The first version must be the most general one. None if they differ in more than extents and offsets."""
    places = [_Place(_statements(version.body), version.ranges) for version in versions]
    unifier = _Unifier(ranges, {name for version in versions for name in version.ranges} - ranges.keys())
    try:
        body = unifier.node(versions[0].body, places)
        _require(not any(place.pending for place in places))
    except _DifferentError:
        return None
    assert isinstance(body, Scope)
    return Template(tuple(unifier.parameters), body)


class _Unifier:
    """Walks the first version, takes the matching nodes from every version, and gives the node that covers them."""

    def __init__(self, outside: Ranges, pieces: Set[str]) -> None:
        """The loops `pieces` are around some of the versions, so only arguments can use them."""
        self.outside, self.pieces = outside, pieces
        self.parameters: list[Parameter] = []

    def _is_argument(self, value: Affine) -> bool:
        """Whether it is known where the body is called."""
        return all(x in self.outside or x in self.pieces or isinstance(x, Symbol) for x in value.variables)

    def _shared(self, values: Sequence[Affine], places: Sequence[_Place]) -> Affine | None:
        """The first of the values that is right for every version."""
        for candidate in (x for x in dict.fromkeys(values) if x.variables.isdisjoint(self.pieces)):
            if all(_same(candidate, value, place.ranges) for value, place in zip(values, places, strict=True)):
                return candidate
        return None

    def node(self, node: Node, places: Sequence[_Place]) -> Node:
        match node:
            case Tile():
                loops, body = self._loops(node, node.loops, places)
                return replace(node, loops=loops, body=body)
            case Scope() if not node.buffers and node.guard is None:
                return replace(node, children=tuple(self.node(child, places) for child in node.children))
            case Scope():
                return self._scope(node, places)
            case Assign():
                steps = [place.take(Assign) for place in places]
                _require(all(step.combiner == node.combiner for step in steps))
                target = self._element([step.target for step in steps], places)
                return replace(node, target=target, value=self._expression([step.value for step in steps], places))
            case Prefetch():
                hints = [place.take(Prefetch) for place in places]
                element = self._element([hint.element for hint in hints], places)
                return Prefetch(element, self._index([hint.ahead for hint in hints], places))
        raise _DifferentError

    def _loops(self, tile: Tile, loops: Sequence[Loop], places: Sequence[_Place]) -> tuple[tuple[Loop, ...], Node]:
        if not loops:
            return (), self.node(tile.body, places)
        loop, found, inside = loops[0], [], []
        for place in places:
            head, pending = next(iter(place.pending), None), place.pending
            if isinstance(head, Tile) and replace(head.loops[0], start=loop.start, stop=loop.stop) == loop:
                _require(head.instruction == tile.instruction)
                rest = replace(head, loops=head.loops[1:]) if head.loops[1:] else head.body
                place.pending.popleft()
                own, pending = head.loops[0], _statements(rest)
            else:
                _require(loop.start == Affine() and loop.step == 1 and not tile.instruction)
                own = replace(loop, stop=affine(1))
            found.append(own)
            inside.append(_Place(pending, {**place.ranges, loop.name: loop_interval(own, place.ranges)}, place.axes))
        start, stop = self._index([x.start for x in found], places), self._stop(loop, [x.stop for x in found], places)
        inner, body = self._loops(tile, loops[1:], inside)
        _require(all(x.pending is y.pending or not x.pending for x, y in zip(inside, places, strict=True)))
        return (replace(loop, start=start, stop=stop), *inner), body

    def _scope(self, scope: Scope, places: Sequence[_Place]) -> Scope:
        scopes = [place.take(Scope) for place in places]
        guard = self._expression([x.guard for x in scopes], places) if scope.guard is not None else None
        inside = []
        for own, place in zip(scopes, places, strict=True):
            _require((own.guard is None) == (guard is None) and len(own.buffers) == len(scope.buffers))
            axes = {x.name: _kept_axes(x, y) for x, y in zip(scope.buffers, own.buffers, strict=True)}
            inside.append(_Place(_statements(*own.children), narrowed(place.ranges, own.guard), place.axes | axes))
        children = tuple(self.node(child, inside) for child in scope.children)
        _require(not any(place.pending for place in inside))
        return replace(scope, children=children, guard=guard)

    def _expression(self, parts: Sequence[Any], places: Sequence[_Place]) -> Expr:
        first: Expr = parts[0]
        _require(all(type(part) is type(first) and part.dtype is first.dtype for part in parts))
        match first:
            case Load():
                return self._element(parts, places)
            case Position():
                return replace(first, index=self._index([part.index for part in parts], places))
            case Holds(constraints):
                _require(all(len(part.constraints) == len(constraints) for part in parts))
                columns = zip(*(part.constraints for part in parts), strict=True)
                return Holds(tuple(self._index(column, places) for column in columns))
            case Apply() | Cast() | Select():
                _require(not isinstance(first, Apply) or all(part.function == first.function for part in parts))
                operands = zip(*map(scalar.children, parts), strict=True)
                return scalar.map_children(first, lambda _: self._expression(next(operands), places))
        _require(not scalar.children(first) and all(part == first for part in parts))
        return first

    def _element(self, loads: Sequence[Load], places: Sequence[_Place]) -> Load:
        first = loads[0]
        _require(all(load.buffer == first.buffer for load in loads))
        if first.buffer in places[0].axes:
            for load, place in zip(loads, places, strict=True):
                choices = place.axes[first.buffer]
                choices[:] = [kept for kept in choices if _is_element(first, load, kept, place.ranges)]
                _require(bool(choices))
            return first
        indices: list[Affine | Expr] = []
        for column in zip(*(load.indices for load in loads), strict=True):
            static = [index for index in column if isinstance(index, Affine)]
            _require(len(static) in (0, len(column)))
            indices.append(self._index(static, places) if static else self._expression(column, places))
        return replace(first, indices=tuple(indices))

    def _index(self, values: Sequence[Affine], places: Sequence[_Place]) -> Affine:
        if (shared := self._shared(values, places)) is not None:
            return shared
        shifts = [simplify(value - values[0], place.ranges) for value, place in zip(values, places, strict=True)]
        _require(bool(numbers := _numbers(shifts)))
        for known in self.parameters:
            factor = numbers[0] // _numbers(known.values)[0]
            if [value * factor for value in known.values] == shifts:
                return values[0] + var(known.name) * factor
        # The shift counts the steps of a loop, such as rows, where it can.
        steps = (abs(c) for atom, c in values[0].terms if not self._is_argument(affine(atom)))
        factor = max((step for step in steps if math.gcd(*numbers) % step == 0), default=1)
        return values[0] + self._parameter("shift", [shift // factor for shift in shifts], places, "shift") * factor

    def _stop(self, loop: Loop, stops: Sequence[Affine], places: Sequence[_Place]) -> Affine:
        if (shared := self._shared(stops, places)) is not None:
            return shared
        if all(map(self._is_argument, stops)):
            if loop.binding == LANES:
                return self._parameter("lanes", stops, places, "lanes")
            _require(not loop.unroll or len({stop.constant is None for stop in stops}) == 1)
            return self._parameter(f"{loop.name}_count", stops, places, "extent")
        # The last of several vectors is partial in some versions: `min(width, columns - width * k)`.
        for stop in stops:
            match stop.terms:
                case ((Min((Affine((), width), left)), 1),) if not stop.offset:
                    passed = Affine(tuple(x for x in left.terms if not self._is_argument(affine(x[0]))))
                    totals = [_total(x, passed, place.ranges) for x, place in zip(stops, places, strict=True)]
                    for total, own, place in zip(totals, stops, places, strict=True):
                        _require(_same(minimum(width, total + passed), own, place.ranges))
                    return minimum(width, self._parameter("columns", totals, places, "extent") + passed)
        return self._index(stops, places)

    def _parameter(self, wanted: str, values: Sequence[Affine], places: Sequence[_Place], kind: Kind) -> Affine:
        _require(all(map(self._is_argument, values)))
        for known in self.parameters:
            if (known.values, known.kind) == (tuple(values), kind):
                return var(known.name)
        name = f"{wanted} "  # No variable of a tree has a space in its name.
        while name in self.outside or any(known.name == name for known in self.parameters):
            name += " "
        lows, highs = zip(*(interval(x, place.ranges) for x, place in zip(values, places, strict=True)), strict=True)
        self.parameters.append(Parameter(name, tuple(values), (min(lows), max(highs)), kind))
        return var(name)


def _numbers(values: Sequence[Affine]) -> list[int]:
    return [n for value in values for n in (value.offset, *(c for _, c in value.terms)) if n]


def _total(stop: Affine, passed: Affine, ranges: Ranges) -> Affine:
    """The lanes of all vectors together, where one has `stop` of them and `-passed` come before it."""
    match stop.terms:
        case ((Min((Affine((), _), left)), 1),) if not stop.offset:
            return simplify(left - passed, ranges)
    return stop - interval(passed, ranges)[0]


def _kept_axes(general: Buffer, own: Buffer) -> list[tuple[int, ...]]:
    _require((general.name, general.dtype) == (own.name, own.dtype))
    choices = itertools.combinations(range(len(general.shape)), len(own.shape))
    return [kept for kept in choices if all(general.shape[p] >= n for p, n in zip(kept, own.shape, strict=True))]


def _is_element(general: Load, own: Load, kept: Sequence[int], ranges: Ranges) -> bool:
    """Whether `general` has the subscripts of `own` on the axes `kept`, and zero on the others."""
    indices = dict(zip(kept, own.indices, strict=True))
    pairs = ((index, indices.get(position, Affine())) for position, index in enumerate(general.indices))
    return all(isinstance(x, Affine) and isinstance(y, Affine) and _same(x, y, ranges) for x, y in pairs)
