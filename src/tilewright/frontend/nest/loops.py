"""`for` and `while`. A `for` is a tile where it can be, so that the scheduler sees it, and otherwise a block."""

from __future__ import annotations

import ast
import functools
from collections import Counter
from collections.abc import Callable, Sequence

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, maximum, var
from tilewright.core.scalar import holds
from tilewright.frontend.nest import storage, values, variables
from tilewright.frontend.nest.arguments import names_in_indices
from tilewright.frontend.nest.arrays import Array, Index, as_expression
from tilewright.frontend.nest.assignments import mentioned
from tilewright.frontend.nest.expressions import stored_names
from tilewright.frontend.nest.iteration import Iteration, Range, as_iteration
from tilewright.frontend.nest.statements import StatementTranslator
from tilewright.frontend.nest.variables import ENDED, Meaning, Scalar, State, Static
from tilewright.frontend.nest.wide_indices import MAX_INDEX, parts_beyond
from tilewright.tree.nodes import Block, Loop, Node, Scope, Tile
from tilewright.tree.traversal import written_buffers

MAX_DATA_BOUND = (1 << 30) - 1
MAX_UNROLLED_ENTRIES = 16
MAX_PERIOD = 4


class Finish(ast.Break):
    """Ends a loop whose condition has failed, which unlike `break` goes on to its `else`."""


class Translator(StatementTranslator):
    def loop_statement(self, statement: ast.For | ast.While) -> None:
        items: Meaning = Static(None)
        if isinstance(statement, ast.For):
            items = self.meaning(statement.iter)
            if not isinstance(items, tuple) or len(items) > MAX_UNROLLED_ENTRIES:
                with self.at(statement.iter):
                    items = Static(as_iteration(self, items))
        self.emit()
        ends_early = isinstance(statement, ast.While) or _has_jump(statement.body, (ast.Break, ast.Return))
        with self.exit(ast.Break, "loop", is_expected=ends_early) as breaking:
            if isinstance(statement, ast.While):
                leave = Finish() if statement.orelse else ast.Break()
                test = ast.If(ast.UnaryOp(ast.Not(), statement.test), [leave], [])
                first = ast.fix_missing_locations(ast.copy_location(test, statement.test))
                self._repeat(statement, lambda: self._iteration(statement, [first, *statement.body]))
            elif isinstance(items, tuple):
                self._unrolled(statement, items)
            elif isinstance(items, Static) and isinstance(items.value, Iteration):
                self._for(statement, items.value)
            # A `break` in the `else` belongs to the loop outside.
            breaking.kind = ast.Pass
            self.block(statement.orelse)

    def _iteration(
        self, loop: ast.For | ast.While, body: Sequence[ast.stmt], item: Callable[[], Meaning] | None = None
    ) -> None:
        def write() -> None:
            with self.exit(ast.Continue, "iteration"):
                if item and isinstance(loop, ast.For):
                    self.assign([loop.target], item())
                self.block(body, ast.Continue)

        for name in self.keys(_temporaries(self.frame.source.definition, loop)):
            if not isinstance(self.state.get(name), Scalar | None):
                self.state = variables.without(self.state, name)
        self.split(self.undecided(body), write)

    def _unrolled(self, statement: ast.For, items: tuple[Meaning, ...]) -> None:
        held = storage.settled(self, items)
        assert isinstance(held, tuple)
        for item in held:
            if self.state is not ENDED:
                self._iteration(statement, statement.body, lambda item=item: item)  # type: ignore[misc]

    def _carried(
        self, statement: ast.For | ast.While, write: Callable[[], object], loops: Sequence[Loop] = ()
    ) -> list[Node]:
        """The nodes of a loop's body, which starts from what is known at the start of every iteration."""
        before, assigned = self.state, self.keys(stored_names([statement]))
        key = self.number("head"), tuple(before.keys()), tuple(self.named_arrays())
        remembered = variables.join(before, self.facts.loop_heads.get(key, before))
        self.state = head = remembered | {
            name: bound
            for name, bound in before.items()
            if isinstance(bound, Scalar) and variables.root(name) not in assigned
        }
        nodes = self.collect(write, loops=loops)
        if any(not isinstance(bound, Scalar) for name, bound in self.state.items() if variables.root(name) in assigned):
            rows = {name for name in written_buffers(Scope(tuple(nodes))) if name.startswith("row:")}
            self.state = variables.forget(self.state, rows.__contains__)
        self.facts.loop_heads[key] = variables.join(head, self.state)
        return nodes

    def _repeat(self, statement: ast.For | ast.While, write: Callable[[], object]) -> None:
        def loop() -> None:
            self.emit(Block(Scope(tuple(self._carried(statement, write))), repeats=True))
            self.state = ENDED

        if not statement.orelse:
            return loop()
        with self.exit(Finish, "test"):
            return loop()

    def _for(self, statement: ast.For, iteration: Iteration) -> None:
        targets = [node.id for node in ast.walk(statement.target) if isinstance(node, ast.Name)]
        names = self.loop_names((targets * len(iteration.ranges))[: len(iteration.ranges)] or ["i"])
        if len(names) == 1 and not self._has_tile(targets, *iteration.ranges):
            return self._counted(statement, iteration)
        loops = [self._loop(name, own) for name, own in zip(names, iteration.ranges, strict=True)]
        if len(loops) == 1 and (period := self._period(statement)) > 1:
            return self._in_turns(statement, loops[0], iteration, period)
        item = functools.partial(iteration.item, *map(var, names))
        return self._tile(statement, loops, lambda: self._iteration(statement, statement.body, item))

    def _tile(self, statement: ast.For, loops: Sequence[Loop], write: Callable[[], object]) -> None:
        before, body = self.state, self._carried(statement, write, loops)
        always_runs = all(self.bounds((x.stop - x.start) * (1 if x.step > 0 else -1))[0] > 0 for x in loops)
        self.state = self.state if always_runs else variables.join(before, self.state)
        self.emit(Tile(tuple(loops), Scope(tuple(body))))

    def _has_tile(self, targets: Sequence[str], own: Range) -> bool:
        """Whether the loop gets a variable of 32 bits that affine subscripts can use."""
        if not (step := own.constant_step) or abs(step) > MAX_DATA_BOUND:
            return False
        ends = [end for end in (own.start, own.stop) if isinstance(end, Affine)]
        limit = MAX_INDEX + 1 - abs(step)
        wide = [part for end in ends for part in parts_beyond(end, self.arguments.symbols, self.place.loops, limit)]
        fits = holds(*(limit - part * sign for part in wide for sign in (1, -1)))
        if fits == values.FALSE or not self.assume("bounds", fits, what=f"a loop's bound is past the limit of {limit}"):
            return False
        return len(ends) == 2 or bool(self.frame.stands_for or self._in_subscripts() & {*targets}) or len(targets) > 1

    def _in_subscripts(self) -> set[str]:
        source, known = self.frame.source, self.facts.in_subscripts
        if source.definition not in known:
            known[source.definition] = names_in_indices(source, with_loops=False)
        return known[source.definition]

    def _loop(self, name: str, own: Range) -> Loop:
        step = own.constant_step
        assert step

        def bound(end: Index, hint: str) -> Affine:
            if isinstance(end, Affine):
                return end
            start, stop = as_expression(own.start), as_expression(own.stop)
            fits = scalar.apply("is_subscript", end, MAX_DATA_BOUND)
            valid = values.either(fits, start >= stop if step > 0 else start <= stop)
            value = scalar.apply("within", end, MAX_DATA_BOUND)
            checked = self.checked(valid, value, f"has a bound past the limit of {MAX_DATA_BOUND}")
            return self.data_index(f"{name}_{hint}", checked, affine(-MAX_DATA_BOUND), affine(MAX_DATA_BOUND), False)

        return Loop(name, bound(own.start, "start"), bound(own.stop, "stop"), step)

    def _counted(self, statement: ast.For, iteration: Iteration) -> None:
        """A `for` as a `while` that counts in 64 bits, for any bounds and any step."""
        (own,) = iteration.ranges
        left, following = self.hold("left", as_expression(own.count)), self.hold("following", as_expression(own.start))

        def write() -> None:
            self.branch(left <= 0, lambda: self.jump(Finish if statement.orelse else ast.Break), lambda: None)
            current = self.hold("row", following)
            self.store([(left, left - 1), (following, following + as_expression(own.step))])
            self._iteration(statement, statement.body, lambda: iteration.item(current))

        self.exits[-1].is_expected = True
        self._repeat(statement, write)

    def _swaps(self, statement: ast.For) -> list[tuple[ast.Assign, dict[str, str]]]:
        """The statements of the body that only give arrays other names, each with where its targets come from."""
        found, names = [], {name for name, bound in self.state.items() if isinstance(bound, Array)}
        for node in statement.body:
            match node:
                case ast.Assign([target], value):
                    sides = [x.elts if isinstance(x, ast.Tuple) else [x] for x in (target, value)]
                    new, old = ([x.id + self.frame.suffix for x in side if isinstance(x, ast.Name)] for side in sides)
                    if len(new) == len(old) == len(sides[0]) == len(sides[1]) and names.issuperset(old):
                        found.append((node, dict(zip(new, old, strict=True))))
                        names.update(new)
        return found

    def _period(self, statement: ast.For) -> int:
        """After how many iterations the arrays that the loop swaps have their first names again, or else 0."""
        swaps = self._swaps(statement)
        moved = {name for _, sources in swaps for pair in sources.items() for name in pair}
        others = [node for node in statement.body if all(node is not swap for swap, _ in swaps)]
        has_jumps = _has_jump(statement.body, (ast.Break, ast.Continue, ast.Return))
        if not swaps or self.keys(stored_names(others)) & moved or has_jumps:
            return 0
        if not self.keys(_temporaries(self.frame.source.definition, statement)).issuperset(moved - self.state.keys()):
            return 0
        names = first = {name: self.state[name] for name in moved if name in self.state}
        for period in range(1, MAX_PERIOD + 1):
            for _, sources in swaps:
                names = names | {new: names[old] for new, old in sources.items()}
            if all(names[name] == array for name, array in first.items()):
                return period
        return 0

    def _in_turns(self, statement: ast.For, loop: Loop, iteration: Iteration, period: int) -> None:
        """A loop that swaps arrays, with a copy of its body for each turn, so that it stays affine.

        for t in 0..n:                       for t in 0..(n + 1) // 2:
            b = f(a); a, b = b, a     =>         b = f(a)
                                                 if 2 * t + 1 < n: a = f(b)
        """
        swaps, own = self._swaps(statement), Range(loop.start, loop.stop, affine(loop.step))
        count, moved = own.count, {name for _, sources in swaps for name in sources}
        first: State = {name: self.state[name] for name in sorted(moved) if name in self.state}
        assert isinstance(count, Affine)

        def turn(number: int) -> None:
            done = var(loop.name) * period + number
            self._iteration(statement, statement.body, lambda: iteration.item(own.at(done)))
            if number + 1 < period and self.state is not ENDED:
                self.branch(holds(count - done - 2), lambda: turn(number + 1), lambda: None)

        def write() -> None:
            turn(0)
            if self.state is not ENDED:
                self.state = functools.reduce(variables.without, moved, self.state) | first

        def swapped(times: int) -> None:
            self.block([swap for swap, _ in swaps])
            if times + 1 < period:
                self.branch(holds(maximum(count, 0) % period - times - 1), lambda: swapped(times + 1), lambda: None)

        self._tile(statement, [Loop.over(loop.name, count.ceil_div(period))], write)
        self.store([x for name, own in first.items() if isinstance(own, Array) for x in storage.bind(self, name, own)])
        self.branch(holds(maximum(count, 0) % period - 1), lambda: swapped(1), lambda: None)


@functools.lru_cache(maxsize=256)
def _mentions(node: ast.AST) -> Counter[str]:
    return Counter(x.id for x in ast.walk(node) if isinstance(x, ast.Name))


@functools.lru_cache(maxsize=256)
def _temporaries(function: ast.FunctionDef, loop: ast.For | ast.While) -> frozenset[str]:
    """The variables that each iteration sets before it reads them, and that nothing else uses."""
    everywhere, inside = _mentions(function), sum(map(_mentions, loop.body), Counter[str]())
    found, seen = set[str](), {name for name, count in inside.items() if everywhere[name] > count}
    for statement in loop.body:
        if isinstance(statement, ast.Assign):
            found |= stored_names(statement.targets) - seen - mentioned([statement.value])
        seen |= mentioned([statement])
    return frozenset(found)


def _has_jump(statements: Sequence[ast.AST], kinds: tuple[type, ...]) -> bool:
    """Whether a jump of one of these kinds leaves the statements."""

    def leaves(node: ast.AST) -> bool:
        if isinstance(node, ast.For | ast.While):
            return _has_jump(node.body, (ast.Return,) if ast.Return in kinds else ()) or _has_jump(node.orelse, kinds)
        return _has_jump([*node.body, *node.orelse], kinds) if isinstance(node, ast.If) else isinstance(node, kinds)

    return any(map(leaves, statements))
