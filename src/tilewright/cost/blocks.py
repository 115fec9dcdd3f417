"""Cuts a function into blocks, and counts how often each of its operations runs.

A block is the body of a loop that stays a loop in the machine code. Unrolled loops, vector loops and micro-kernels
belong to the block around them.

The count keeps a set of points: the values of those outer loops on which an inner bound or a guard depends. It is
exact while there are few of them, and uses an even sample when there are many. So its time does not grow with the
extents. A branch on data counts as taken, and a loop without a bound as one iteration. A run-time size of a model has
its typical value, and one of a loop nest is 1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, Max, Min, affine, linear
from tilewright.core.intervals import Interval
from tilewright.core.scalar import Apply, Expr, Holds, Load, Position
from tilewright.core.sizes import typical, typical_value
from tilewright.tree.blocks import nominal
from tilewright.tree.nodes import CORES, LANES, Assign, Buffer, Function, Loop, Node, Prefetch, Scope, StartCopy, Tile
from tilewright.tree.regions import loop_interval
from tilewright.tree.traversal import children, expressions, size_symbols, walk

MOST_POINTS = 4096
UNBOUNDED_TRIPS = 2**31 - 1
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Trips(NamedTuple):
    """A loop as it runs around one operation."""

    loop: Loop
    mean: float
    """The iterations for each time that it is entered, without those in which a guard skips the operation."""
    most: int
    short: float
    """The share of its runs that have fewer iterations than `most`."""
    values: Interval
    kind: str
    """`rolled`, `unrolled`, `lanes`, or `group` for a loop that a micro-kernel takes at once."""


class Element:
    """An element of a buffer, with the facts about its subscripts that every part of the cost needs."""

    def __init__(self, load: Load, buffer: Buffer) -> None:
        self.load, self.buffer = load, buffer
        self.indirect = frozenset[str]().union(*map(scalar.variables, scalar.children(load)))
        """The loops that move a subscript that depends on data."""
        self.names = self.indirect.union(*(x.variables for x in load.indices if isinstance(x, Affine)))

    @functools.cached_property
    def address(self) -> Affine:
        """The offset in elements, with each subscript that depends on data taken as zero."""
        if self.buffer.layout:
            return self.buffer.layout.address(self.load.indices)
        shape = self.buffer.shape
        axes = [(x, math.prod(shape[p + 1 :])) for p, x in enumerate(self.load.indices) if isinstance(x, Affine)]
        terms = ((atom, c * step) for index, step in axes for atom, c in index.terms)
        return linear(terms, sum(index.offset * step for index, step in axes))

    def stride(self, name: str) -> int | None:
        """The elements that it moves when the loop `name` advances, or None if that is not constant."""
        return 0 if name not in self.names else None if name in self.indirect else self.address.coefficient(name)

    def distance(self, other: Element) -> int | None:
        """How many elements it lies after `other`, or None if that is not constant."""
        return self.address.offset - other.address.offset if self.address.terms == other.address.terms else None


class Executed:
    """An operation, or a scope for the test of its guard."""

    def __init__(self, node: Node, loops: tuple[Trips, ...], buffers: Mapping[str, Buffer], instruction: str) -> None:
        self.node, self.loops, self.buffers, self.instruction = node, loops, buffers, instruction
        self.count = math.prod([x.mean for x in loops])
        held = [] if isinstance(node, Prefetch | StartCopy) else expressions(node)
        self.parts = [part for expr in held for part in scalar.walk(expr)]
        self.elements = {id(x): Element(x, buffers[x.buffer]) for x in self.parts if isinstance(x, Load)}

    def element(self, load: Load) -> Element:
        return self.elements[id(load)]

    @property
    def issued(self) -> float:
        """How often it runs, if a whole vector or micro-kernel counts as once."""
        return math.prod(x.mean if x.kind in ("rolled", "unrolled") else min(1, x.mean) for x in self.loops)


@dataclass(slots=True, eq=False)
class CodeBlock:
    loops: tuple[Trips, ...]
    """Those around it, of which the last is its own. The function's own block has none."""
    parts: list[CodeBlock | Executed] = field(default_factory=list)
    threads: int = 1
    """How many threads share its loop. The counts are then those of the busiest."""

    @property
    def entries(self) -> float:
        return math.prod(x.mean for x in self.loops[:-1])

    @property
    def iterations(self) -> float:
        return math.prod(x.mean for x in self.loops)

    @property
    def operations(self) -> list[Executed]:
        return [part for part in self.parts if isinstance(part, Executed)]

    def walk(self) -> Iterator[CodeBlock]:
        yield self
        for part in self.parts:
            if isinstance(part, CodeBlock):
                yield from part.walk()

    def all_operations(self) -> Iterator[Executed]:
        return (operation for block in self.walk() for operation in block.operations)


class _Points(NamedTuple):
    points: Mapping[str, Any]
    weights: Any
    """The share of the executions that each point stands for."""
    ranges: Mapping[str, Interval]
    buffers: Mapping[str, Buffer]
    threads: int
    loops: tuple[Trips, ...] = ()
    instruction: str = ""

    def at(self, chosen: Any, weights: Any) -> _Points:
        points = {name: values[chosen] for name, values in self.points.items()}
        return self._replace(points=points, weights=weights / weights.sum())


def blocks_of(function: Function, threads: int = 1) -> CodeBlock:
    """With `threads`, only the busiest thread's share of each loop that is bound to cores is counted."""
    points = {name: np.array([min(max(1, low), high)]) for name, (low, high) in function.symbols}
    points |= {name: np.array([typical_value(affine(name))]) for name in size_symbols(function.body)}
    buffers = {x.name: replace(x, shape=tuple(map(typical, x.shape))) for x in function.parameters}
    root = CodeBlock(())
    _Walk(function.body).add(function.body, _Points(points, np.ones(1), dict(function.symbols), buffers, threads), root)
    return root


class _Walk:
    def __init__(self, body: Node) -> None:
        self.steering: set[tuple[int, str]] = set()
        self._find_steering(body)

    def _find_steering(self, node: Node) -> set[str]:
        """The variables on which the counts inside `node` depend."""
        names = set[str]().union(*map(self._find_steering, children(node)))
        if isinstance(node, Scope) and node.guard is not None and not scalar.loads(node.guard):
            names |= scalar.variables(node.guard)
        for loop in reversed(node.loops) if isinstance(node, Tile) else ():
            if loop.name in names:
                self.steering.add((id(node), loop.name))
                names = names - {loop.name} | loop.start.variables
            names |= _span(loop).variables
        return names

    def add(self, node: Node, place: _Points, block: CodeBlock) -> None:
        if isinstance(node, Tile):
            inside = place._replace(instruction=node.instruction) if node.instruction else place
            self._add_loops(node, node.loops, inside, block)
            return
        if not isinstance(node, Scope) or node.guard is not None:
            block.parts.append(Executed(node, place.loops, place.buffers, place.instruction))
        if isinstance(node, Scope) and (guarded := _under_guard(node, place)):
            if node.buffers:
                guarded = guarded._replace(buffers={**place.buffers, **{x.name: x for x in node.buffers}})
            for child in node.children:
                self.add(child, guarded, block)

    def _add_loops(self, tile: Tile, loops: Sequence[Loop], place: _Points, block: CodeBlock) -> None:
        if not loops:
            return self.add(tile.body, place, block)
        loop, span = loops[0], _span(loops[0])
        trips = -(-span.evaluate(place.points) // loop.step)
        if (most := int(np.max(trips)) if span.terms else trips) <= 0:
            return None
        if most == UNBOUNDED_TRIPS:
            trips = most = 1
        threads = min(place.threads, most) if loop.binding == CORES else 1
        steers, most = (id(tile), loop.name) in self.steering, -(-most // threads)
        own = Trips(loop, most, most, 0, _values(loop, place), _kind(tile, loops, place, most))
        variants = [place]
        if span.terms or steers:
            trips = np.maximum(0, trips) + np.zeros(len(place.weights), np.int64)
            share = -(-trips // threads)
            own = own._replace(mean=float(share @ place.weights), short=float((share < most) @ place.weights))
            if steers:
                # In a triangular nest, the first thread or the last has the most work.
                firsts = [0 * trips, trips - share] if threads > 1 else [0 * trips]
                variants = [_iterations(loop, first, share, place) for first in firsts]
            elif own.short:
                variants = [place.at(share > 0, (share * place.weights)[share > 0])]
        around, ranges = (*place.loops, own), {**place.ranges, loop.name: own.values}
        bodies = [CodeBlock(around, threads=threads) if own.kind == "rolled" else block for _ in variants]
        for variant, body in zip(variants, bodies, strict=True):
            inside = variant._replace(loops=around, ranges=ranges, threads=1 if threads > 1 else place.threads)
            self._add_loops(tile, loops[1:], inside, body)
        if own.kind == "rolled":
            block.parts.append(max(bodies, key=_work) if threads > 1 else bodies[0])
        return None


def _values(loop: Loop, place: _Points) -> Interval:
    is_plain = not (loop.start.terms or loop.stop.terms) and loop.step == 1
    return (loop.start.offset, loop.stop.offset - 1) if is_plain else loop_interval(loop, place.ranges)


def _span(loop: Loop) -> Affine:
    return loop.stop - loop.start if loop.start.terms or loop.start.offset else loop.stop


def _work(block: CodeBlock) -> float:
    return sum(operation.issued for operation in block.all_operations())


def _kind(tile: Tile, loops: Sequence[Loop], place: _Points, most: int) -> str:
    loop = loops[0]
    if loop.binding == LANES and (tile.instruction or (len(loops) == 1 and _is_uniform(tile.body, loop.name))):
        return "lanes"
    if place.instruction:
        return "group"
    # The compiler sees that a loop has one iteration at most, unless both of its bounds are clamped.
    is_clamped = all(any(isinstance(atom, Min | Max) for atom, _ in x.terms) for x in (loop.start, loop.stop))
    return "unrolled" if (loop.unroll or (most == 1 and not is_clamped)) and loop.binding != CORES else "rolled"


def _is_uniform(body: Node, lane: str) -> bool:
    """Whether all lanes run the same statements, as they must in vector code."""
    if isinstance(body, Assign):
        return True
    guards = (x.guard for x in walk(body) if isinstance(x, Scope) and x.guard is not None)
    return all(isinstance(x, Scope | Assign) for x in walk(body)) and not any(
        lane in scalar.variables(guard) for guard in guards
    )


def _iterations(loop: Loop, first: Any, trips: Any, place: _Points) -> _Points:
    """The points inside a loop that runs `trips` iterations at each point outside it, from number `first` on."""
    if trips.sum(dtype=float) <= MOST_POINTS:
        parents = np.repeat(np.arange(len(trips)), trips)
        numbers = np.arange(len(parents)) - (np.cumsum(trips) - trips)[parents]
        inside = place.at(parents, place.weights[parents])
    else:
        # Each sample lies at another place in its stretch, so that they do not fall in step with the tiles.
        steps, sizes = np.arange(MOST_POINTS), trips * place.weights
        ends = np.cumsum(sizes)
        positions = (steps + (steps * GOLDEN_RATIO + 0.5) % 1) * (ends[-1] / MOST_POINTS)
        parents = np.minimum(np.searchsorted(ends, positions, "right"), len(trips) - 1)
        numbers = ((positions - (ends - sizes)[parents]) / place.weights[parents]).astype(np.int64)
        inside = place.at(parents, np.ones(MOST_POINTS))
    values = loop.start.evaluate(inside.points) + (first[parents] + numbers) * loop.step
    return inside._replace(points={**inside.points, loop.name: values})


def _under_guard(scope: Scope, place: _Points) -> _Points | None:
    """None if the guard never holds."""
    if scope.guard is None or scalar.loads(scope.guard):
        return place

    def leaf(expr: Expr) -> Any:
        if isinstance(expr, Position):
            return expr.index.evaluate(place.points)
        assert isinstance(expr, Holds)
        return functools.reduce(np.logical_and, (x.evaluate(place.points) >= 0 for x in expr.constraints))

    holds = np.broadcast_to(scalar.evaluate(scope.guard, leaf), place.weights.shape)
    if holds.all() or not holds.any():
        return place if holds.any() else None
    loops, tested = list(place.loops), scalar.variables(scope.guard)
    last = max(position for position, x in enumerate(loops) if x.loop.name in tested)
    loops[last] = loops[last]._replace(mean=loops[last].mean * float(holds @ place.weights))
    return place.at(holds, place.weights[holds])._replace(loops=tuple(loops))


def count_macs(function: Function) -> int:
    """The products that the statements of a function add to something."""
    total = 0.0
    for executed in blocks_of(replace(function, body=nominal(function.body))).all_operations():
        if isinstance(op := executed.node, Assign):
            sums = [x for x in scalar.walk(op.value) if isinstance(x, Apply) and x.function in ("add", "sub")]
            terms = [arg for part in sums for arg in part.args] + ([op.value] if op.combiner == "add" else [])
            total += executed.count * sum(isinstance(term, Apply) and term.function == "mul" for term in terms)
    return round(total)
