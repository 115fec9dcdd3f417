"""Python expressions to meanings. An expression that needs statements, such as a helper's call, emits them first."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tilewright.core import scalar
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, Load
from tilewright.frontend.nest import (
    array_calls,
    array_makers,
    complexes,
    objects,
    reductions,
    storage,
    values,
    variables,
)
from tilewright.frontend.nest.arithmetic import as_number, operation
from tilewright.frontend.nest.arrays import Array
from tilewright.frontend.nest.complexes import Complex
from tilewright.frontend.nest.emitter import Emitter, Frame
from tilewright.frontend.nest.facts import Site
from tilewright.frontend.nest.failures import Demand
from tilewright.frontend.nest.operators import BY_SYNTAX
from tilewright.frontend.nest.source import NestSource, as_definition
from tilewright.frontend.nest.subscripts import Slice, integer, subscript
from tilewright.frontend.nest.values import Refusal, Value
from tilewright.frontend.nest.variables import DOUBT, Choice, Meaning, Static
from tilewright.tree.nodes import Scope
from tilewright.tree.traversal import written_buffers

MAX_EVALUATIONS = 200_000


class UnsetRead(Refusal):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is read before it is set", "Give it a value on every path that leads here.")


@dataclass(frozen=True, slots=True)
class Undecided:
    """The variable that holds a result which may be one of several arrays. Only an assignment can take it."""

    name: str


@dataclass(frozen=True, slots=True)
class InnerFunction:
    site: Site
    source: NestSource = field(compare=False)
    enclosing: Frame = field(compare=False)


class Evaluator(Emitter):
    _evaluations = 0

    def branch(self, condition: Expr, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """Emits an `if` with an `else`."""
        raise NotImplementedError

    def meaning(self, node: ast.expr, may_be_undecided: bool = False) -> Meaning:
        self._evaluations += 1
        if self._evaluations > MAX_EVALUATIONS:
            raise TilewrightError(f"the function is past the limit of {MAX_EVALUATIONS} operations", self.origin)
        with self.at(node):
            found = self._meaning(node)
            if isinstance(found, Static) and isinstance(found.value, Undecided) and not may_be_undecided:
                raise self.refusal("may be one of several arrays", "Assign it to a variable first.")
            return found

    def in_order(self, steps: Sequence[Callable[[], Meaning]]) -> list[Meaning]:
        """What each step gives. One that reads what a later step changes is kept in a scalar first."""
        found, marks = [], []
        for number, step in enumerate(steps):
            meaning = step()
            is_disturbed = self.facts.marked and self.site(f"operand {number}") in self.facts.marked
            found.append(storage.settled(self, meaning) if is_disturbed else meaning)
            marks.append(len(self.nodes))
        for number, (meaning, mark) in enumerate(zip(found, marks, strict=True)):
            if self.is_changed_since(mark, meaning):
                self.facts.marked.add(self.site(f"operand {number}"))
        return found

    def is_changed_since(self, mark: int, meaning: Meaning) -> bool:
        written = written_buffers(Scope(tuple(self.nodes[mark:])))
        exprs = storage.expressions_of(meaning) if written else []
        return any(load.buffer in written for expr in exprs for load in scalar.loads(expr))

    def meanings(self, nodes: Sequence[ast.expr]) -> list[Meaning]:
        return self.in_order([functools.partial(self.meaning, node) for node in nodes])

    def _meaning(self, node: ast.expr) -> Meaning:
        match node:
            case ast.Constant(constant):
                return objects.from_python(self, constant, "a constant")
            case ast.Name(name):
                return self._name(name)
            case ast.Tuple(items) | ast.List(items):
                return tuple(self._spread(items))
            case ast.Attribute(owner, name):
                return objects.attribute(self, self.meaning(owner), name)
            case ast.Slice(start, stop, step):
                ends = [self.meaning(x) if x else Static(None) for x in (start, stop, step)]
                return Static(Slice(*(None if x == Static(None) else integer(self, x, "bound") for x in ends)))
            case ast.Subscript():
                found = self.subscripted(node)
                if not isinstance(found, Array):
                    return found
                if found.shape and found.is_stored:
                    return storage.with_held_subscripts(self, found)
                return found if found.shape else found.element
            case ast.UnaryOp(ast.Not()) | ast.Compare(comparators=[_, _, *_]):
                return values.typed(self.condition(node), True)
            case ast.UnaryOp(ast.UAdd(), operand):
                value = self.meaning(operand)
                if isinstance(value, Array):
                    return replace(value, is_stored=False)
                is_bool = isinstance(value, Value) and value.only and value.only.kind == values.BOOL
                return operation(self, "add", value, values.number(0)) if is_bool else value
            case ast.UnaryOp(op, operand):
                return operation(self, BY_SYNTAX[type(op)], self.meaning(operand))
            case ast.BinOp(left, op, right):
                return self.binary(op, left, *self.meanings([left, right]))
            case ast.Compare(left, [op], [right]):
                return objects.compare(self, op, *self.meanings([left, right]))
            case ast.BoolOp(op, operands):
                return self._boolean(operands, isinstance(op, ast.And))
            case ast.IfExp(test, then, otherwise):
                sides = (functools.partial(self.meaning, side) for side in (then, otherwise))
                return self._choice("", self.condition(test), *sides)
            case ast.Lambda():
                return self.inner_function(as_definition(node))
            case ast.Call():
                return self._call(node)
        is_list = isinstance(node, ast.ListComp | ast.GeneratorExp)
        raise self.refusal(remedy="Write a loop that fills an array." if is_list else "")

    def inner_function(self, definition: ast.FunctionDef) -> Static:
        source = NestSource(definition, self.frame.source.file, self.frame.source.outer)
        return Static(InnerFunction(self.site("function"), source, self.frame))

    def binary(self, op: ast.operator, left: ast.expr, first: Meaning, second: Meaning) -> Meaning:
        if isinstance(op, ast.MatMult):
            return reductions.product(self, first, second)
        if isinstance(first, tuple) and isinstance(second, tuple) and isinstance(op, ast.Add):
            return (*first, *second)
        result = operation(self, BY_SYNTAX[type(op)], first, second)
        is_integer = isinstance(result, Value) and any(case.kind == values.INT for case in result.cases)
        if is_integer and isinstance(second, Value) and isinstance(last := second.constant, int):
            is_mask = isinstance(op, ast.BitAnd) and last >= 0
            if is_mask or (isinstance(op, ast.Mod) and last > 0 and last.bit_count() == 1):
                self.pending.allow_wrapping(left)
        return result

    def _spread(self, nodes: Sequence[ast.expr]) -> list[Meaning]:
        """The meanings of a tuple's entries or of a call's arguments, with each `*t` taken apart."""
        found = self.meanings([node.value if isinstance(node, ast.Starred) else node for node in nodes])
        spread: list[Meaning] = []
        for node, meaning in zip(nodes, found, strict=True):
            if isinstance(node, ast.Starred) and not isinstance(meaning, tuple):
                raise Refusal(f"{ast.unparse(node.value)} is not a tuple")
            spread += meaning if isinstance(node, ast.Starred) and isinstance(meaning, tuple) else [meaning]
        return spread

    def subscripted(self, node: ast.Subscript) -> Meaning:
        """What the subscripts select. An element of an array is an array without axes."""
        owner, parts = self.operands_of(node)
        if not isinstance(owner, Array):
            return objects.entry(self, owner, parts)
        if mask := array_calls.mask_among(parts):
            return array_calls.compress(self, owner, mask)
        return subscript(self, owner, parts)

    def operands_of(self, node: ast.Subscript) -> tuple[Meaning, tuple[Meaning, ...]]:
        def owner() -> Meaning:
            if not isinstance(node.value, ast.Subscript):
                return self.meaning(node.value)
            with self.at(node.value):
                return self.subscripted(node.value)

        first, given = self.in_order([owner, lambda: self.meaning(node.slice)])
        if isinstance(node.slice, ast.List):
            given = array_makers.from_entries(self, given)
        return first, given if isinstance(given, tuple) else (given,)

    def condition(self, node: ast.expr) -> Expr:
        with self.at(node):
            match node:
                case ast.BoolOp(op, operands):
                    tests = [functools.partial(self.condition, operand) for operand in operands]
                    return self._every(tests, isinstance(op, ast.And))
                case ast.UnaryOp(ast.Not(), operand):
                    return values.negation(self.condition(operand))
                case ast.Compare(left, [_, _, *_] as ops, rights):
                    last = [self.meaning(left)]

                    def test(op: ast.cmpop, right: ast.expr) -> Expr:
                        last.append(self.meaning(right))
                        return self._truth(objects.compare(self, op, *last[-2:]))

                    return self._every([functools.partial(test, *pair) for pair in zip(ops, rights, strict=True)], True)
            meaning = self._unless_unset(lambda: self.meaning(node))
            return Load("unset:", (), DType.BOOL) if meaning is None else self._truth(meaning)

    def _truth(self, meaning: Meaning) -> Expr:
        if isinstance(meaning, Static | tuple):
            return Const(bool(meaning.value if isinstance(meaning, Static) else meaning), DType.BOOL)
        return complexes.truth(as_number(self, meaning))

    def _every(self, tests: Sequence[Callable[[], Expr]], is_and: bool) -> Expr:
        """The tests joined by `and`, or by `or`. Each is made only if those before it do not decide."""
        head = tests[0]()
        going_on = head if is_and else values.negation(head)
        if len(tests) == 1 or going_on == values.FALSE:
            return head
        hint, mark = f"{len(tests)}", self._mark()
        if self.site(f"branches {hint}") in self.facts.marked:
            rest = lambda: values.typed(self._every(tests[1:], is_and), True)  # noqa: E731
            return self._truth(self._choice(hint, going_on, rest, lambda: values.number(not is_and)))
        with self.under(going_on):
            tail = self._every(tests[1:], is_and)
        if self._mark() != mark:
            self.facts.marked.add(self.site(f"branches {hint}"))
        return values.and_then(head, tail) if is_and else values.or_else(head, tail)

    def _mark(self) -> tuple[int, int]:
        """It changes when a statement is emitted."""
        return len(self.nodes), len(self.openings)

    def _boolean(self, operands: Sequence[ast.expr], is_and: bool) -> Meaning:
        head = self.meaning(operands[0])
        if len(operands) == 1:
            return head
        test, rest = self._truth(head), functools.partial(self._boolean, operands[1:], is_and)
        result = self._choice(f"{len(operands)}", test if is_and else values.negation(test), rest, lambda: head)
        match result:
            case Value((values.Case(scalar.Select(_, tail, other, DType.BOOL), weak),)) if other == test:
                return values.typed(values.and_then(test, tail) if is_and else values.or_else(test, tail), weak)
        return result

    def _choice(self, hint: str, test: Expr, then: Callable[[], Meaning], otherwise: Callable[[], Meaning]) -> Meaning:
        if isinstance(test, Const):
            return then() if test.value else otherwise()
        site, mark = self.site(f"branches {hint}"), self._mark()
        if site in self.facts.marked:
            name = self.fresh("chosen")
            sides = (lambda side=side: self.store(storage.bind(self, name, side())) for side in (then, otherwise))
            self.branch(test, *sides)
            return self.taken(name)
        with self.under(test):
            chosen = self._unless_unset(then)
        with self.under(values.negation(test)):
            other = otherwise() if chosen is None else self._unless_unset(otherwise)
        found = [side for side in (chosen, other) if side is not None]
        numbers = [side for side in found if isinstance(side, Value | Complex)]
        if self._mark() != mark or len(numbers) < len(found):
            self.facts.marked.add(site)
        return complexes.conditional(test, *numbers) if len(numbers) == 2 else found[0]

    def _unless_unset(self, evaluate: Callable[[], Meaning]) -> Meaning | None:
        """Goes on past an unset scalar, since what follows may be what sets it for the next iteration."""
        try:
            return evaluate()
        except UnsetRead as refusal:
            self.unset_reads.append(self.problem(refusal))
            return None

    def taken(self, name: str) -> Meaning:
        """What a variable that the source does not have holds. The variable is then gone."""
        if any(isinstance(x, Choice) and variables.root(key) == name for key, x in self.state.items()):
            return Static(Undecided(name))
        try:
            return storage.read(self, name)
        finally:
            self.state = variables.without(self.state, name)

    def _name(self, name: str) -> Meaning:
        frame: Frame | None = self.frame
        while frame:
            if name in frame.direct:
                return frame.direct[name]
            if (key := name + frame.suffix) in self.state:
                if key + DOUBT in self.state:
                    self._doubt(key)
                return storage.read(self, key)
            if name in _assigned(frame.source.definition):
                raise UnsetRead(name)
            frame = frame.enclosing
        outer = self.frame.source.outer
        if name not in outer and not hasattr(builtins, name):
            raise Refusal(f"{name} is not defined", suggest(name, filter(str.isidentifier, self.state)))
        return objects.from_python(self, outer[name] if name in outer else getattr(builtins, name), name)

    def _doubt(self, name: str) -> None:
        if self.site("set") in self.facts.general:
            self.demand([Demand(variables.set_flag(name), "is read before it is set")])
        elif not self.frame.stands_for:
            self.seen.doubtful_reads.append((self.site("set"), self.now(), name))

    def _call(self, node: ast.Call) -> Meaning:
        callee, names = self.meaning(node.func), [keyword.arg for keyword in node.keywords if keyword.arg]
        if not isinstance(callee, Static) or len(names) < len(node.keywords):
            raise self.refusal()
        arguments = self._spread([*node.args, *(keyword.value for keyword in node.keywords)])
        count = len(arguments) - len(names)
        keywords = dict(zip(names, arguments[count:], strict=True))
        if isinstance(callee.value, InnerFunction):
            return self.inline(callee.value, arguments[:count], keywords)
        return objects.call(self, callee.value, ast.unparse(node.func), arguments[:count], keywords)


@functools.lru_cache(maxsize=64)
def _assigned(definition: ast.FunctionDef) -> frozenset[str]:
    return frozenset(stored_names(definition.body))


def stored_names(nodes: Sequence[ast.AST]) -> set[str]:
    """The variables that the statements assign, without those of the functions inside them."""
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        found |= {node.name} if isinstance(node, ast.FunctionDef) else stored_names(list(ast.iter_child_nodes(node)))
    return found
