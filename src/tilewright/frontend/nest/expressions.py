"""Python expressions to values, noting each array access and each doubtful read for `safety` to check."""

from __future__ import annotations

import ast
import builtins
import contextlib
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.diagnostics import Origin, Problem, TilewrightError, suggest
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, Load
from tilewright.frontend.nest import failures, values, variables
from tilewright.frontend.nest.calls import as_taken, call
from tilewright.frontend.nest.module_names import Unknown
from tilewright.frontend.nest.operators import OPERATORS, operate
from tilewright.frontend.nest.pending import PendingChecks
from tilewright.frontend.nest.proofs import CheckName
from tilewright.frontend.nest.source import DOCS, NestSource
from tilewright.frontend.nest.values import Refusal, Value
from tilewright.frontend.nest.variables import Meaning, Scalar, State, Static, Unusable, View
from tilewright.tree.nodes import Loop

MAX_EVALUATIONS = 200_000
MAX_INDEX_CONSTANT = 1 << 31

FUNCTION_OF: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floor_div",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "shift_left",
    ast.RShift: "shift_right",
    ast.USub: "neg",
    ast.Invert: "bit_not",
    ast.BitAnd: "bit_and",
    ast.BitOr: "bit_or",
    ast.BitXor: "bit_xor",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


@dataclass(frozen=True, slots=True)
class Place:
    """Where something happens: inside which loops, under which conditions, and when."""

    loops: tuple[Loop, ...] = ()
    guards: tuple[Expr, ...] = ()
    order: tuple[int, ...] = (0,)
    """The number of each enclosing loop's statement, and then of this one."""
    origin: Origin = field(default_factory=Origin)


@dataclass(slots=True)
class Observations:
    accesses: list[tuple[Place, View, str]] = field(default_factory=list)
    """With the text of each."""
    loops: list[tuple[Place, Loop]] = field(default_factory=list)
    doubtful_reads: list[tuple[Place, str]] = field(default_factory=list)
    assignments: list[tuple[Place, str]] = field(default_factory=list)


class UnsetRead(Refusal):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is read before it is set", "Give it a value on every path that leads here.")


class Evaluator:
    """Evaluates expressions at `place`, with the variables in `state`."""

    def __init__(self, source: NestSource, state: State, wanted: Collection[CheckName] | None) -> None:
        self.pending = PendingChecks(wanted)
        self.source = source
        self.state = state
        self.place = Place()
        self.seen = Observations()
        self.unset_reads: list[Problem] = []
        self._evaluations = 0
        names = (node for statement in source.definition.body for node in ast.walk(statement))
        self._locals = {node.id for node in names if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}

    @contextlib.contextmanager
    def under(self, guard: Expr) -> Iterator[None]:
        outside = self.place.guards
        self.place = replace(self.place, guards=(*outside, guard))
        try:
            yield
        finally:
            self.place = replace(self.place, guards=outside)

    def problem(self, refusal: Refusal) -> Problem:
        where = replace(self.place.origin, line=refusal.line or self.place.origin.line)
        return Problem(refusal.what, str(where), refusal.remedy, DOCS)

    def demand(self, node: ast.AST, demands: Iterable[failures.Demand]) -> None:
        origin = self.source.origin(node) if hasattr(node, "lineno") else self.place.origin
        self.pending.add(node, demands, self.place.guards, origin)

    def operation(self, node: ast.AST, op: ast.AST, *parts: ast.expr) -> Value:
        operator, operands = OPERATORS[FUNCTION_OF[type(op)]], [self.value(part) for part in parts]
        result = operate(operator, *operands)
        self.demand(node, failures.of_operation(operator, operands, result))
        if result.only and result.only.kind == values.INT and isinstance(last := operands[-1].constant, int):
            is_mask = isinstance(op, ast.BitAnd) and last >= 0
            if is_mask or (isinstance(op, ast.Mod) and last > 0 and last.bit_count() == 1):
                self.pending.allow_wrapping(parts[0])
        return result

    def value(self, node: ast.expr) -> Value:
        return self.as_value(self.meaning(node), node)

    def as_value(self, meaning: Meaning, node: ast.expr) -> Value:
        if isinstance(meaning, View) and not meaning.shape:
            return values.typed(meaning.buffer.at(*meaning.indices))
        if isinstance(meaning, View):
            raise Refusal(f"{ast.unparse(node)} is an array, not one element", "Write a loop over its elements.")
        if not isinstance(meaning, Value):
            raise Refusal(f"{ast.unparse(node)} is not a number")
        return meaning

    def index(self, node: ast.expr, role: str) -> Affine:
        value = self.value(node)
        if (index := value.index) is None:
            if not all(case.expr.dtype.is_integer for case in value.cases):
                raise Refusal(f"the {role} {ast.unparse(node)} is not an integer")
            remedy = "Add up loop variables and integer parameters, times constants, with min, max, // and %."
            raise Refusal(f"the {role} {ast.unparse(node)} is not affine", remedy)
        if any(abs(c) >= MAX_INDEX_CONSTANT for c in (index.offset, *(c for _, c in index.terms))):
            raise Refusal(f"the {role} {ast.unparse(node)} is past the limit of {MAX_INDEX_CONSTANT - 1}")
        return index

    def constant_index(self, node: ast.expr, role: str) -> int:
        if (constant := self.index(node, role).constant) is None:
            raise Refusal(
                f"the {role} {ast.unparse(node)} is not a constant", "If it is a parameter, put it in consts."
            )
        return constant

    def condition(self, node: ast.expr) -> Expr:
        match node:
            case ast.BoolOp(op, [first, *rest]):
                head = self.condition(first)
                going_on = head if isinstance(op, ast.And) else values.negation(head)
                if going_on == values.FALSE:
                    return head
                with self.under(going_on):
                    tail = self.condition(ast.BoolOp(op, rest) if len(rest) > 1 else rest[0])
                return _short_circuit(head, tail, isinstance(op, ast.And))
            case ast.UnaryOp(ast.Not(), operand):
                return values.negation(self.condition(operand))
        value = self._unless_unset(node)
        return values.truth(value) if value else Load("unset:", (), DType.BOOL)

    def _unless_unset(self, node: ast.expr) -> Value | None:
        """Goes on past an unset scalar, since what follows may be what sets it for the next iteration."""
        try:
            return self.value(node)
        except UnsetRead as refusal:
            self.unset_reads.append(self.problem(refusal))
            return None

    def element(self, node: ast.Subscript) -> Load:
        view = self._subscript(node)
        if not isinstance(view, View) or view.shape:
            raise Refusal(f"{ast.unparse(node)} is not one element of an array", "Write a loop over the elements.")
        return view.buffer.at(*view.indices)

    def meaning(self, node: ast.expr) -> Meaning:
        self._evaluations += 1
        if self._evaluations > MAX_EVALUATIONS:
            raise TilewrightError(f"the function is past the limit of {MAX_EVALUATIONS} operations", self.place.origin)
        try:
            return self._meaning(node)
        except Refusal as refusal:
            refusal.line = refusal.line or getattr(node, "lineno", 0)
            raise

    def _meaning(self, node: ast.expr) -> Meaning:
        match node:
            case ast.Constant(constant):
                return Static(constant) if isinstance(constant, str) else values.number(constant)
            case ast.Name(name):
                return self._name(name)
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self.meaning, items))
            case ast.Attribute(owner, name):
                return _attribute(self.meaning(owner), name, node)
            case ast.Subscript():
                found = self._subscript(node)
                return self.as_value(found, node) if isinstance(found, View) and not found.shape else found
            case ast.UnaryOp(ast.Not()):
                return values.typed(self.condition(node), True)
            case ast.UnaryOp(ast.UAdd(), operand):
                value = self.value(operand)
                is_bool = value.only and value.only.kind == values.BOOL
                return values.typed(values.convert(value, DType.I64), True) if is_bool else value
            case ast.UnaryOp(op, operand):
                return self.operation(node, op, operand)
            case ast.BinOp(left, op, right) if type(op) in FUNCTION_OF:
                return self.operation(node, op, left, right)
            case ast.Compare(left, [op], [right]) if type(op) in FUNCTION_OF:
                return self.operation(node, op, left, right)
            case ast.Compare(left, [op, *ops], [right, *rest]) if ops:
                return self.value(
                    ast.BoolOp(ast.And(), [ast.Compare(left, [op], [right]), ast.Compare(right, ops, rest)])
                )
            case ast.BoolOp(op, [first, *rest]):
                return self._boolean(first, ast.BoolOp(op, rest) if len(rest) > 1 else rest[0], isinstance(op, ast.And))
            case ast.IfExp(test, then, otherwise):
                return self._choice(self.condition(test), then, otherwise)
            case ast.Call():
                return self._call(node)
        raise Refusal(f"`{ast.unparse(node)}` is not supported in a nest")

    def _boolean(self, first: ast.expr, second: ast.expr, is_and: bool) -> Value:
        head = self.value(first)
        test = values.truth(head)
        result = self._choice(test, second, first) if is_and else self._choice(test, first, second)
        if (only := result.only) and only.expr.dtype is DType.BOOL:
            return values.typed(
                self.condition(ast.BoolOp(ast.And() if is_and else ast.Or(), [first, second])), only.weak
            )
        return result

    def _choice(self, test: Expr, then: ast.expr, otherwise: ast.expr) -> Value:
        if test in (values.TRUE, values.FALSE):
            return self.value(then if test == values.TRUE else otherwise)
        with self.under(test):
            chosen = self._unless_unset(then)
        with self.under(values.negation(test)):
            other = self._unless_unset(otherwise) if chosen else self.value(otherwise)
        sides = [side for side in (chosen, other) if side]
        return values.conditional(test, *sides) if len(sides) == 2 else sides[0]

    def _name(self, name: str) -> Meaning:
        match self.state.get(name):
            case Scalar() as bound:
                if not bound.surely_set:
                    self.seen.doubtful_reads.append((self.place, name))
                return variables.read(name, bound)
            case Unusable(reason):
                raise Refusal(f"{name} {reason}")
            case View() | Static() | tuple() as meaning:
                return meaning
        if name in self._locals:
            raise UnsetRead(name)
        if name not in self.source.outer and not hasattr(builtins, name):
            raise Refusal(f"{name} is not defined", suggest(name, self.state))
        return _outer(self.source.outer[name] if name in self.source.outer else getattr(builtins, name), name)

    def _subscript(self, node: ast.Subscript) -> Meaning:
        owner = self.meaning(node.value)
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if any(isinstance(part, ast.Slice) for part in parts):
            raise Refusal(f"the slice in {ast.unparse(node)} is not supported", "Write a loop over its elements.")
        if isinstance(owner, tuple):
            if not -len(owner) <= (entry := self.constant_index(node.slice, "subscript")) < len(owner):
                raise Refusal(f"{ast.unparse(node.value)} has {len(owner)} entries, and no entry {entry}")
            return owner[entry]
        if not isinstance(owner, View):
            raise Refusal(f"{ast.unparse(node.value)} is not an array")
        if len(parts) > len(owner.shape):
            raise Refusal(f"{ast.unparse(node)} has {len(parts)} subscripts for {len(owner.shape)} axes")
        view = View(owner.buffer, (*owner.indices, *(self.index(part, "subscript") for part in parts)))
        self.seen.accesses.append((replace(self.place, origin=self.source.origin(node)), view, ast.unparse(node)))
        return view

    def _call(self, node: ast.Call) -> Meaning:
        callee, name = self.meaning(node.func), ast.unparse(node.func)
        if not isinstance(callee, Static) or node.keywords:
            raise Refusal(f"`{ast.unparse(node)}` is not supported in a nest")
        arguments = [self.meaning(argument) for argument in node.args]
        match arguments:
            case [View(shape=(extent, *_))] if callee.value is len:
                return values.number(extent)
            case [tuple(items)] if callee.value is len:
                return values.number(len(items))
            case [Static(str(text))] if callee.value is float and text.lstrip("+-").lower() in ("inf", "nan"):
                return values.number(float(text))
            case [tuple(items)] if callee.value is min or callee.value is max:
                return call(callee.value, name, [self.as_value(item, node.args[0]) for item in items])
        operands = [as_taken(callee.value, self.as_value(*x)) for x in zip(arguments, node.args, strict=True)]
        result = call(callee.value, name, operands)
        self.demand(node, failures.of_call(callee.value, operands, result))
        return result


def _short_circuit(head: Expr, tail: Expr, is_and: bool) -> Expr:
    """`and` or `or`. Both sides of those are evaluated, so a read that only `head` keeps in bounds needs a select."""
    if scalar.loads(tail) and any(isinstance(part, scalar.Holds) for part in scalar.walk(head)):
        return scalar.select(head, tail, values.FALSE) if is_and else scalar.select(head, values.TRUE, tail)
    return values.both(head, tail) if is_and else values.either(head, tail)


def _outer(found: object, name: str) -> Meaning:
    if isinstance(found, int | float | np.generic):
        return values.number(found)
    if isinstance(found, tuple):
        return tuple(_outer(item, name) for item in found)
    if isinstance(found, Unknown):
        raise Refusal(f"{name} {found.reason}, and the file is not run", found.remedy)
    if isinstance(found, np.ndarray | list):
        raise Refusal(f"{name} is an array from outside the function", "Pass it as a parameter.")
    return Static(found)


def _attribute(owner: Meaning, name: str, node: ast.expr) -> Meaning:
    match owner, name:
        case View(shape=shape), "shape":
            return tuple(map(values.number, shape))
        case View(shape=shape), "size" | "ndim":
            return values.number(math.prod(shape) if name == "size" else len(shape))
        case View(buffer), "dtype":
            return Static(buffer.dtype.numpy)
        case Static(np.dtype() as dtype), "type":
            return Static(dtype.type)
        case Static(module), _ if (module is math or module is np) and name in vars(module):
            return _outer(vars(module)[name], name)
    raise Refusal(f"`{ast.unparse(node)}` is not supported in a nest")
