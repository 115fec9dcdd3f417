"""The state of one pass over a function: the variables, the place, and the nodes that have been written so far."""

from __future__ import annotations

import ast
import contextlib
import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, Symbol, var
from tilewright.core.checks import has_checks
from tilewright.core.diagnostics import Origin, Problem
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.intervals import Interval
from tilewright.core.scalar import Apply, Checked, Expr, Holds, Load
from tilewright.core.sizes import Dimension
from tilewright.frontend.nest import values, variables
from tilewright.frontend.nest.arguments import Arguments
from tilewright.frontend.nest.arrays import Array
from tilewright.frontend.nest.calls import cheaper
from tilewright.frontend.nest.facts import Assumption, Facts, Observations, Place, Site
from tilewright.frontend.nest.failures import Demand
from tilewright.frontend.nest.pending import PendingChecks
from tilewright.frontend.nest.source import DOCS, NestSource
from tilewright.frontend.nest.values import Refusal
from tilewright.frontend.nest.variables import Meaning, State
from tilewright.frontend.nest.wide_indices import MAX_INDEX
from tilewright.tree.nodes import Assign, Block, Buffer, DataIndex, FloatMode, Loop, Node, Scope, Tile
from tilewright.tree.regions import bounds

MAX_LOOP_DEPTH = 16
MAX_EXPRESSION_SIZE = 20_000
_QUOTED = 60
"""The most characters of an expression that a message repeats."""


@dataclass(slots=True)
class Frame:
    """A function whose body is being translated: the nest itself, or a helper that it calls."""

    source: NestSource
    suffix: str = ""
    """What its variables have after their names in the state."""
    path: Site = ()
    stands_for: tuple[Origin, str] | None = None
    """In our own version of a NumPy function: the line and the text of the user's call."""
    direct: Mapping[str, Meaning] = field(default_factory=dict)
    """The parameters that stand for their arguments, without a variable."""
    enclosing: Frame | None = None


@dataclass(slots=True)
class Opening:
    """An index from data, whose block starts at a position in the nodes and has not ended yet."""

    start: int
    index: DataIndex
    is_bounded: bool
    """Whether the size of some array limits it."""
    buffers: list[Buffer] = field(default_factory=list)


class Emitter:
    def __init__(self, source: NestSource, arguments: Arguments, facts: Facts, mode: FloatMode) -> None:
        self.arguments, self.facts, self.mode = arguments, facts, mode
        self.frame = Frame(source)
        self.node: ast.AST = source.definition
        """The statement or expression that is being translated."""
        self.state: State = {}
        self.place = Place(origin=source.origin(source.definition))
        self.nodes: list[Node] = []
        self.openings: list[Opening] = []
        self.pending = PendingChecks(facts.wanted)
        self.seen = Observations()
        self.problems: list[Problem] = []
        self.unset_reads: list[Problem] = []
        self.target_name = "values"
        """The name for a local array that the statement makes."""
        self.in_flight: set[str] = set()
        """The local arrays that the statements under way have made."""
        self.outputs: dict[Buffer, str] = {}
        """The buffers that hold what is returned, with the names that they get as parameters."""
        self._visits: Counter[Site] = Counter()
        self._numbers = itertools.count()

    def inline(self, function: object, arguments: Sequence[Meaning], keywords: Mapping[str, Meaning] = {}) -> Meaning:
        """Translates the body of a helper in place, and gives what it returns."""
        raise NotImplementedError

    def is_irregular(self) -> bool:
        return bool(self.openings)

    def site(self, hint: str) -> Site:
        span = (getattr(self.node, name, 0) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"))
        return self.frame.path, type(self.node).__name__, tuple(span), hint

    def number(self, hint: str) -> int:
        """A number that this visit of the site has in every pass."""
        self._visits[site := self.site(hint)] += 1
        return self.facts.number((site, self._visits[site]))

    def fresh(self, hint: str) -> str:
        """The name for a variable that the source does not have."""
        return f"{hint}@{self.number(hint)}"

    @property
    def origin(self) -> Origin:
        return self.frame.stands_for[0] if self.frame.stands_for else self.frame.source.origin(self.node)

    @property
    def text(self) -> str:
        """The source of what is being translated, for messages."""
        if self.frame.stands_for:
            return self.frame.stands_for[1]
        return textwrap.shorten(ast.unparse(self.node).splitlines()[0], _QUOTED, placeholder=" ...")

    def refusal(self, what: str = "is not supported in a nest", remedy: str = "") -> Refusal:
        """The error that says this of what is being translated."""
        return Refusal(f"`{self.text}` {what}", remedy)

    def problem(self, refusal: Refusal) -> Problem:
        return Problem(refusal.what, str(refusal.origin or self.origin), refusal.remedy, DOCS)

    def now(self) -> Place:
        order = (*self.place.order[:-1], next(self._numbers))
        return replace(self.place, order=order, origin=self.origin, is_irregular=self.is_irregular())

    @contextlib.contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        outside, self.node = self.node, node
        try:
            yield
        except Refusal as refusal:
            refusal.origin = refusal.origin or self.origin
            raise
        finally:
            self.node = outside

    @contextlib.contextmanager
    def under(self, guard: Expr) -> Iterator[None]:
        outside = self.place.guards
        self.place = replace(self.place, guards=(*outside, guard))
        try:
            yield
        finally:
            self.place = replace(self.place, guards=outside)

    def bounds(self, index: Affine) -> Interval:
        return bounds(index, self.place.loops, self.arguments.symbols)

    def assume(
        self,
        hint: str,
        condition: Expr,
        what: str = "",
        remedy: str = "",
        index: Affine | None = None,
        is_error: bool = False,
    ) -> bool:
        """Whether this site may take its simple form, which needs `condition`. The rest describe an `Assumption`."""
        if isinstance(condition, Holds):
            condition = scalar.holds(*(x for x in condition.constraints if self.bounds(x)[0] < 0))
        if condition == values.TRUE:
            return True
        if self.site(hint) in self.facts.general or (condition == values.FALSE and not (what or is_error)):
            return False
        self.seen.assumptions.append(Assumption(self.site(hint), self.now(), condition, what, remedy, index, is_error))
        return True

    def demand(self, demands: Iterable[Demand]) -> None:
        """Asks for checks of arithmetic ahead of the statement. Those that ranges prove are left out later."""
        if not self.frame.stands_for:
            for demand in demands:
                self.pending.add(self.node, f"`{self.text}` {demand.otherwise}", demand, self.place.guards, self.origin)

    def checked(self, valid: Expr, value: Expr, otherwise: str) -> Expr:
        """`value` with a check that keeps accesses within their arrays, and which therefore goes wherever it goes."""
        message = f"`{self.text}` {otherwise}"
        return value if valid == values.TRUE else Checked(valid, value, value.dtype, message, self.origin)

    def emit(self, *nodes: Node) -> None:
        """Adds nodes. The pending checks go into the first if it is an assignment, and else into one of their own."""
        if self.pending.entries:
            if not nodes or not isinstance(nodes[0], Assign):
                unread = Load(f"checked:{next(self._numbers)}", (), DType.BOOL)
                origin = (self.pending.entries[0].origin,)
                nodes = (Assign(unread, values.TRUE, label="check", float_mode=self.mode, origin=origin), *nodes)
            first = nodes[0]
            assert isinstance(first, Assign)
            nodes = (replace(first, value=self.finished(self.pending.around(first.value))), *nodes[1:])
        self.nodes += nodes

    def finished(self, expr: Expr) -> Expr:
        if not values.is_smaller(expr, MAX_EXPRESSION_SIZE):
            remedy = "Break it up with scalars, and give the operands of min and max one type."
            raise Refusal(f"the expression grows past the limit of {MAX_EXPRESSION_SIZE} operations", remedy)
        return scalar.rewrite(expr, lambda part: cheaper(part, self.mode))

    def assignment(self, target: Load, expr: Expr) -> Assign:
        value, combiner = self.finished(expr), ""
        match value:
            case Apply("add" | "mul" | "min" | "max" as function, (left, right)) if left == target:
                value, combiner = right, function
        return Assign(target, value, combiner, float_mode=self.mode, origin=(self.place.origin,))

    def hold(self, name: str, expr: Expr) -> Load:
        """Computes `expr` now, into a new scalar."""
        held = Load(f"{name}:{self.number(name)}", (), expr.dtype)
        self.emit(self.assignment(held, expr))
        return held

    def store(self, stores: Sequence[tuple[Load, Expr]]) -> None:
        """All the values are computed before any of the targets changes."""
        ready = list(stores)
        for position, (element, expr) in enumerate(ready[1:], 1):
            is_changed = {x.buffer for x in scalar.loads(self.finished(expr))} & {x.buffer for x, _ in ready[:position]}
            # The scalar also keeps a schedule from parting two stores that share a slow function, as complex ones do.
            if is_changed or (_slow_parts(expr) & _slow_parts(stores[position - 1][1])):
                ready[position] = element, self.hold(f"next_{element.buffer.partition(':')[0]}", expr)
        if ready:
            self.emit(*(self.assignment(*pair) for pair in ready))

    def tested(self, condition: Expr) -> Expr:
        """The condition as a guard, which cannot hold checks."""
        condition = self.finished(condition)
        return self.hold("condition", condition) if has_checks(condition) else condition

    def data_index(self, hint: str, value: Expr, low: Affine, high: Affine, is_bounded: bool = True) -> Affine:
        """An affine variable for a value from `low` to `high`. It lasts for the statement, or its arrays."""
        self.emit()
        least, most = max(self.bounds(low)[0], -MAX_INDEX), min(self.bounds(high)[1], MAX_INDEX)
        typical = max(least, min(0 if hint.endswith("start") else 256, most))
        name = Dimension(f"{hint}_{self.number(hint)}", least, max(least, most), typical, measured=True)
        self.openings.append(Opening(len(self.nodes), DataIndex(name, self.finished(value)), is_bounded))
        self._enter(Loop(name, low, high + 1))
        return var(name)

    def close(self, count: int, forces: bool = False) -> None:
        """Ends the blocks of all indices from data but the first `count`, as far as no array depends on them."""
        while len(self.openings) > count:
            last = self.openings[-1]
            if not forces and any(last.index.name in variables.dependencies(x) for x in self.named_arrays()):
                return
            self.openings.pop()
            body = self.nodes[last.start :]
            block = Block(Scope(tuple(body), tuple(last.buffers)), indices=(last.index,))
            if len(body) == 1 and isinstance(inner := body[0], Block) and inner.indices and not last.buffers:
                block = replace(inner, indices=(last.index, *inner.indices))
            self.nodes[last.start :] = [block]
            self.place = replace(self.place, loops=self.place.loops[:-1], order=self.place.order[:-1])
            self.state = self.in_scope(self.state)

    def named_arrays(self) -> Iterator[Array]:
        return variables.arrays_in(self.state.values())

    def in_scope(self, state: State) -> State:
        """The state without the indices that this place does not have."""
        visible = {*self.arguments.symbols, *(loop.name for loop in self.place.loops)}

        def is_gone(name: str) -> bool:
            is_index = isinstance(name, Symbol) or (name.isidentifier() and name not in self.arguments.buffers)
            return is_index and name not in visible

        return variables.forget(state, is_gone)

    def collect(self, write: Callable[[], object], guard: Expr | None = None, loops: Sequence[Loop] = ()) -> list[Node]:
        """The nodes that `write` emits inside a guard or loops, for the caller to put there."""
        outside, count = (self.nodes, self.pending, self.place), len(self.openings)
        if guard is not None:
            self.place = replace(self.place, guards=(*self.place.guards, guard))
        if len(self.place.loops) - count + len(loops) > MAX_LOOP_DEPTH:
            raise Refusal(f"loops nest deeper than the limit of {MAX_LOOP_DEPTH}")
        for loop in loops:
            self._enter(loop)
        self.nodes, self.pending = [], PendingChecks(self.facts.wanted, len(self.place.guards))
        try:
            write()
            self.emit()
            self.close(count, forces=True)
            return self.nodes
        finally:
            del self.openings[count:]
            self.nodes, self.pending, self.place = outside
            self.state = self.in_scope(self.state) if loops else self.state

    def _enter(self, loop: Loop) -> None:
        self.place = replace(self.place, loops=(*self.place.loops, loop), order=(*self.now().order, 0))

    def loop_names(self, wanted: Iterable[str]) -> list[str]:
        taken = {*self.arguments.buffers, *self.arguments.meanings, *(loop.name for loop in self.place.loops)}
        names: list[str] = []
        for name in wanted:
            names.append(next(x for n in itertools.count() if (x := name + "_" * n) not in (*taken, *names)))
        return names

    def for_each(self, stops: Sequence[Affine], write: Callable[[list[Affine]], object], label: str = "") -> None:
        """Emits loops from zero around what `write` emits for their variables."""
        names = self.loop_names(itertools.islice(itertools.cycle("ijklmpqr"), len(stops)))
        loops = tuple(Loop.over(name, stop) for name, stop in zip(names, stops, strict=True))
        body = self.collect(lambda: write([var(name) for name in names]), loops=loops)
        body = [replace(node, label=label) if label and isinstance(node, Assign) else node for node in body]
        if all(loop.extent != 0 for loop in loops):
            self.emit(*([Tile(loops, Scope(tuple(body)))] if loops else body))


def _slow_parts(expr: Expr) -> set[Expr]:
    return {part for part in scalar.walk(expr) if isinstance(part, Apply) and FUNCTIONS[part.function].cost > 4}
