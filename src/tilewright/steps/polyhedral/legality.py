"""Decides whether one tree is a legal schedule of another, whatever steps made it.

Each statement is marked with its number and the original iteration that it executes. The new tree must run every
original iteration once, keep every dependence in order, carry none across a spatial loop, and pass the same values
through buffers that are declared inside loops.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.steps.polyhedral.dependences import (
    Dependence,
    all_dependences,
    conflicts,
    direct_dependences,
    is_free_reduction,
)
from tilewright.steps.polyhedral.model import (
    Statement,
    carried_by,
    earlier,
    maps_of,
    pairs_where,
    shared_loops,
    statements_of,
    union,
)
from tilewright.tree.blocks import first_statement
from tilewright.tree.nodes import CONCURRENT, LANES, Assign, Block, Function, Node, Scope, Tile
from tilewright.tree.polyhedra import IslMap, IslSet, first_point, format_point
from tilewright.tree.traversal import leaves, map_children, rewrite, walk

MANY_PIECES = 16
"""Bounds with `min` and `max` split a dependence into pieces. Past this many, it is quicker to ask first whether the
schedule changes the order of its two statements at all."""

_VERBS = {"flow": ("writes", "reads"), "anti": ("reads", "overwrites"), "output": ("writes", "overwrites")}


@dataclass(frozen=True, slots=True)
class Iteration:
    label: str
    loops: tuple[str, ...]
    values: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.label}({format_point(self.loops, self.values)})"


@dataclass(frozen=True, slots=True)
class Violation:
    what: str
    source: Iteration
    sink: Iteration | None = None
    """A broken dependence has a sink and an array."""
    array: str = ""
    symbols: tuple[int, ...] = ()


class Original:
    """The original tree, analysed once for any number of schedules. Steps must start from its `marked` tree.

    A mark is added to the end of a statement's `instance`. Labels are not used, since copies of a statement share one.
    """

    def __init__(self, function: Function) -> None:
        numbers = itertools.count()

        def mark(node: Node, loops: tuple[Affine, ...]) -> Node:
            if isinstance(node, Assign | Block):
                own = (*loops, affine(next(numbers))) if first_statement(node) else ()
                return rewrite(node, lambda x: replace(x, instance=x.instance + own) if isinstance(x, Assign) else x)
            inside = (*loops, *(var(loop.name) for loop in node.loops)) if isinstance(node, Tile) else loops
            return map_children(node, lambda child: mark(child, inside))

        self.marked = replace(function, body=mark(function.body, ()))
        self.statements = statements_of(self.marked)

    def unmarked(self, scheduled: Function) -> Function:
        def rule(node: Node) -> Node:
            if not isinstance(node, Assign):
                return node
            return replace(node, instance=node.instance[: -1 - len(self.statements[_number(node)].loops)])

        return replace(scheduled, body=rewrite(scheduled.body, rule))

    @functools.cached_property
    def dependences(self) -> list[Dependence]:
        return [d for d in all_dependences(self.statements) if not is_free_reduction(d)]

    def violation(self, scheduled: Function) -> Violation | None:
        """The first thing that is wrong with `scheduled`, if anything is."""
        statements = statements_of(scheduled, "T")
        traced = {statement: self._trace(statement) for statement in statements}
        checks = (
            self._coverage(traced),
            self._order(traced),
            self._races(statements, traced),
            self._storage(traced),
            _guards(scheduled),
        )
        return next(itertools.chain(*checks), None)

    def race(self) -> Violation | None:
        """A dependence that one of the original's own spatial loops carries, if there is one."""
        return next(self._races(self.statements, {}), None)

    def moved(self, scheduled: Function) -> Iterator[Dependence]:
        """The dependences, between the statements and in the loops of `scheduled`."""
        traced = {s: self._trace(s) for s in statements_of(scheduled, "T")}
        return (moved for dependence in self.dependences for moved in _moved(dependence, traced))

    def _trace(self, statement: Statement) -> IslMap:
        return self._origin(statement).intersect_domain(statement.domain)

    def _origin(self, statement: Statement) -> IslMap:
        """Maps the values of a scheduled statement's loops, within their bounds or not, to the original's."""
        original = self.statements[_number(statement.node)]
        return statement.space.mapping(
            statement.node.instance[-1 - len(original.loops) : -1], statement.name, original.name
        )

    def _coverage(self, traced: dict[Statement, IslMap]) -> Iterator[Violation]:
        for number, original in enumerate(self.statements):
            covered = isl.Set.empty(original.domain.get_space())
            for trace in (trace for statement, trace in traced.items() if _number(statement.node) == number):
                reached = trace.range()
                if not trace.is_injective():
                    inverse = trace.reverse()
                    yield from _uncovered(original, (inverse - inverse.lexmin()).domain(), "more than once")
                yield from _uncovered(original, reached & covered, "more than once")
                yield from _uncovered(original, reached - original.domain, "although the original does not")
                covered = (covered | reached).coalesce()
            yield from _uncovered(original, original.domain - covered, "in the original, but not in this schedule")

    def _order(self, traced: dict[Statement, IslMap]) -> Iterator[Violation]:
        for dependence in self.dependences:
            if dependence.pairs.n_basic_map() > MANY_PIECES:
                every_pair = replace(dependence, pairs=earlier(dependence.source, dependence.sink))
                if next(_reversed(every_pair, traced), None) is None:
                    continue
            for pairs in _reversed(dependence, traced):
                yield broken(dependence, pairs, "the schedule runs them the other way round")

    def _races(self, statements: Sequence[Statement], traced: dict[Statement, IslMap]) -> Iterator[Violation]:
        for a, b in itertools.product(statements, repeat=2):
            spatial = [level for level in range(shared_loops(a, b)) if a.loops[level].binding]
            for conflict, level in itertools.product(conflicts(a, b) if spatial else (), spatial):
                loop = a.loops[level]
                # Lanes can add into one element, and so can an array's units. Threads cannot.
                sums = loop.binding != LANES or loop.name not in scalar.variables(a.node.target)
                if loop.binding not in CONCURRENT and sums and is_free_reduction(conflict):
                    continue
                if (pairs := conflict.pairs & carried_by(a, b, level)).is_empty():
                    continue
                if traced:
                    pairs = pairs.apply_domain(traced[a]).apply_range(traced[b])
                    ends = self.statements[_number(a.node)], self.statements[_number(b.node)]
                    conflict = Dependence(conflict.kind, *ends, conflict.array, pairs)
                yield broken(conflict, pairs, f"loop {loop.name} runs them at the same time, on {loop.binding}")

    def _storage(self, traced: dict[Statement, IslMap]) -> Iterator[Violation]:
        """A value in a buffer that is declared inside loops must still be there when it is read."""
        before, after = self.statements, list(traced)
        private = {r.element.buffer for s in (*before, *after) for r in s.references if r.private}
        private &= {name for s in before for name in s.written} & {name for s in after for name in s.written}

        def flows(dependences: Iterable[Dependence], array: str) -> IslMap:
            return union(d.pairs for d in dependences if d.kind == "flow" and d.array == array)

        def shares_as_before(a: Statement, b: Statement, array: str) -> bool:
            first, second = self.statements[_number(a.node)], self.statements[_number(b.node)]
            was = _same_copy(first, second, array).apply_domain(self._origin(a).reverse())
            was, now = was.apply_range(self._origin(b).reverse()), _same_copy(a, b, array)
            if ((was - now) | (now - was)).intersect_domain(a.domain).intersect_range(b.domain).is_empty():
                return True
            was = flows(conflicts(first, second), array)
            moved = was.apply_domain(traced[a].reverse()).apply_range(traced[b].reverse())
            return bool(moved.is_equal(flows(conflicts(a, b), array)))

        for array in sorted(private):
            writers = [statement for statement in after if array in statement.written]
            if all(shares_as_before(a, b, array) for a in writers for b in after):
                continue
            back = union(traced.values())
            kept = flows(direct_dependences(after, [array]), array).apply_domain(back).apply_range(back)
            for dependence in direct_dependences(before, [array]):
                for _, _, lost in maps_of(flows([dependence], array).subtract(kept)):
                    yield broken(dependence, lost, "under the schedule the value is gone by then")


def _number(statement: Assign) -> int:
    return statement.instance[-1].offset


def _same_copy(a: Statement, b: Statement, array: str) -> IslMap:
    """The pairs of iterations that use one copy of a buffer that is declared inside loops, whichever its elements."""
    ours, theirs = ([r for r in s.references if r.element.buffer == array] for s in (a, b))
    if not ours or not theirs or ours[0].array != theirs[0].array:
        return pairs_where(a, b, "false")
    return pairs_where(a, b, " and ".join(["true", *(f"x{level} = y{level}" for level in range(ours[0].private))]))


def _moved(dependence: Dependence, traced: dict[Statement, IslMap]) -> Iterator[Dependence]:
    ends = ([s for s in traced if _number(s.node) == _number(end.node)] for end in (dependence.source, dependence.sink))
    for a, b in itertools.product(*ends):
        pairs = traced[a].apply_range(dependence.pairs).apply_range(traced[b].reverse())
        yield Dependence(dependence.kind, a, b, dependence.array, pairs)


def _reversed(dependence: Dependence, traced: dict[Statement, IslMap]) -> Iterator[IslMap]:
    """The pairs of the original's iterations that the schedule runs the other way round."""
    for moved in _moved(dependence, traced):
        a, b = moved.source, moved.sink
        if not (pairs := moved.pairs & earlier(b, a).reverse()).is_empty():
            yield pairs.apply_domain(traced[a]).apply_range(traced[b])


def _guards(function: Function) -> Iterator[Violation]:
    """The model tests a guard anew for each statement. The tree tests it once, so it must not change meanwhile."""
    for scope in walk(function.body):
        if not isinstance(scope, Scope) or scope.guard is None or [*map(type, scope.children)] == [Assign]:
            continue
        read = {load.buffer for load in scalar.loads(scope.guard)}
        for node, loops in leaves(scope):
            if isinstance(node, Assign) and loops and (array := node.target.buffer) in read:
                what = (
                    f"it tests `{scope.guard}` once for all of loop {loops[0].name}, where {node.label} writes {array}"
                )
                yield Violation(what, Iteration(node.label, (), ()), array=array)


def _iteration(statement: Statement, values: Sequence[int]) -> Iteration:
    return Iteration(statement.node.label, tuple(loop.name for loop in statement.loops), tuple(values))


def _with_symbols(statement: Statement, symbols: Sequence[int]) -> str:
    return f" (with {format_point([name for name, _ in statement.space.symbols], symbols)})" if symbols else ""


def _uncovered(statement: Statement, points: IslSet, how: str) -> Iterator[Violation]:
    if not points.is_empty():
        symbols, values = first_point(points)
        at = _iteration(statement, values)
        yield Violation(f"{at} runs {how}{_with_symbols(statement, symbols)}\n  {statement}", at, symbols=symbols)


def broken(dependence: Dependence, pairs: IslMap, how: str) -> Violation:
    a, b = dependence.source, dependence.sink
    symbols, values = first_point(pairs.wrap())
    source, sink = _iteration(a, values[: len(a.loops)]), _iteration(b, values[len(a.loops) :])
    writer, at = (b, sink) if dependence.kind == "anti" else (a, source)
    known = dict(zip((*(name for name, _ in a.space.symbols), *at.loops), (*symbols, *at.values), strict=True))
    subscripts = [str(i.evaluate(known)) if isinstance(i, Affine) else "..." for i in writer.node.target.indices]
    element = f"{dependence.array}[{', '.join(subscripts)}]" if subscripts else dependence.array
    first, second = _VERBS[dependence.kind]
    lines = [
        f"it breaks {'a' if dependence.kind == 'flow' else 'an'} {dependence.kind} dependence on {dependence.array}",
        f"{source} {first} {element}, which {sink} then {second}{_with_symbols(a, symbols)}; {how}",
        *map(str, dict.fromkeys((a, b))),
    ]
    return Violation("\n  ".join(lines), source, sink, dependence.array, symbols)
