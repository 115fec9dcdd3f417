"""Typed scalar expressions: the bodies of elementwise operations and the right-hand sides of statements.

Nothing converts implicitly. Build expressions with `apply`, `cast`, `select` and the operators, which check types and
give a Python number the type of the other operand.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.core.affine import Affine, Symbolic
from tilewright.core.diagnostics import Origin, TilewrightError
from tilewright.core.dtypes import DType, Number, convert
from tilewright.core.functions import FUNCTIONS


class Expr:
    """The base of all expressions. `==` compares structure; the comparison of values is `apply("eq", a, b)`."""

    __slots__ = ()
    dtype: DType

    def __add__(self, other: Expr | Number) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Number) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Expr | Number) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Expr | Number) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Number) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __lt__(self, other: Expr | Number) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Expr | Number) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Expr | Number) -> Expr:
        return apply("gt", self, other)

    def __ge__(self, other: Expr | Number) -> Expr:
        return apply("ge", self, other)

    def __and__(self, other: Expr | Number) -> Expr:
        return apply("and" if self.dtype is DType.BOOL else "bit_and", self, other)

    def __or__(self, other: Expr | Number) -> Expr:
        return apply("or" if self.dtype is DType.BOOL else "bit_or", self, other)

    def __invert__(self) -> Expr:
        return apply("not" if self.dtype is DType.BOOL else "bit_not", self)

    def __str__(self) -> str:
        return _format(self)


@dataclass(frozen=True, slots=True)
class Const(Expr):
    value: Number = field(compare=False)
    dtype: DType
    # Compared as text, so that NaN equals itself and 0.0 differs from -0.0.
    _key: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            object.__setattr__(self, "value", self.dtype.numpy.type(self.value).item())
        object.__setattr__(self, "_key", repr(self.value))


@dataclass(frozen=True, slots=True)
class Operand(Expr):
    """In the graph: the element of an elementwise operation's input number `position`."""

    position: int
    dtype: DType


@dataclass(frozen=True, slots=True)
class Load(Expr):
    """In the tree: an element of a buffer. A subscript that is an `Expr` depends on data."""

    buffer: str
    indices: tuple[Affine | Expr, ...]
    dtype: DType


@dataclass(frozen=True, slots=True)
class Position(Expr):
    """In the tree: the value of an index."""

    index: Affine
    dtype: DType = DType.I64


@dataclass(frozen=True, slots=True)
class Holds(Expr):
    """In the tree: whether every one of `constraints` is at least zero."""

    constraints: tuple[Affine, ...]
    dtype: DType = DType.BOOL


@dataclass(frozen=True)
class Apply(Expr):
    function: str
    args: tuple[Expr, ...]
    dtype: DType

    def __hash__(self) -> int:
        """It is kept, or hashing every part of a long expression would take quadratic time."""
        if (known := self.__dict__.get("_hash")) is None:
            known = self.__dict__["_hash"] = hash((self.function, self.args, self.dtype))
        return known

    def __reduce__(self) -> tuple[Any, ...]:
        return Apply, (self.function, self.args, self.dtype)


@dataclass(frozen=True, slots=True)
class Cast(Expr):
    """Converts as `dtypes.convert` does."""

    value: Expr
    dtype: DType


@dataclass(frozen=True, slots=True)
class Select(Expr):
    """`then if condition else otherwise`. The side that is not chosen may be out of bounds."""

    condition: Expr
    then: Expr
    otherwise: Expr
    dtype: DType


@dataclass(frozen=True, slots=True)
class Checked(Expr):
    """In the tree: `value`, and the run fails with `message` unless `valid` holds.

    It orders no iterations, so loops around it can be scheduled freely. A pass may not drop it, nor compute it for an
    iteration that the nest does not have.
    """

    valid: Expr
    value: Expr
    dtype: DType
    message: str
    origin: Origin


def _typed(values: tuple[Expr | Number, ...], what: str) -> tuple[Expr, ...]:
    dtypes = {value.dtype for value in values if isinstance(value, Expr)}
    if len(dtypes) != 1:
        raise TypeError(f"{what} needs operands of one type, not {' and '.join(sorted(map(str, dtypes))) or 'numbers'}")
    (dtype,) = dtypes
    return tuple(value if isinstance(value, Expr) else number(value, dtype) for value in values)


def number(value: Number, dtype: DType) -> Expr:
    """A constant, or the value of a run-time size."""
    return cast(Position(value.affine), dtype) if isinstance(value, Symbolic) else Const(value, dtype)


def apply(name: str, *values: Expr | Number) -> Expr:
    """Applies a row of `FUNCTIONS`. float16 is computed in float32 and rounded back."""
    function, args = FUNCTIONS[name], _typed(values, name)
    dtype = args[0].dtype
    if len(args) != function.arity or dtype.kind not in function.kinds:
        raise TypeError(f"{name} does not take {len(args)} operand(s) of type {dtype}")
    args = tuple(cast(arg, dtype.arithmetic) for arg in args)
    return Apply(name, args, DType.BOOL) if function.predicate else cast(Apply(name, args, dtype.arithmetic), dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const):
        return Const(convert(value.dtype.numpy.type(value.value), dtype).item(), dtype)
    return Cast(value, dtype)


def select(condition: Expr, then: Expr | Number, otherwise: Expr | Number) -> Expr:
    if condition.dtype is not DType.BOOL:
        raise TypeError(f"a condition must be bool, not {condition.dtype}")
    chosen, other = _typed((then, otherwise), "select")
    if isinstance(condition, Const):
        return chosen if condition.value else other
    return Select(condition, chosen, other, chosen.dtype)


def clamp(value: Expr, low: Expr | Number, high: Expr | Number) -> Expr:
    return apply("min", apply("max", value, low), high)


def holds(*constraints: Affine) -> Expr:
    if any(not c.terms and c.offset < 0 for c in constraints):
        return Const(False, DType.BOOL)
    open_ones = tuple(dict.fromkeys(c for c in constraints if c.terms))
    return Holds(open_ones) if open_ones else Const(True, DType.BOOL)


def children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Load():
            for index in expr.indices:
                if not isinstance(index, Affine):
                    return tuple(index for index in expr.indices if isinstance(index, Expr))
        case Apply():
            return expr.args
        case Cast():
            return (expr.value,)
        case Select():
            return expr.condition, expr.then, expr.otherwise
        case Checked():
            return expr.valid, expr.value
    return ()


def walk(expr: Expr) -> Iterator[Expr]:
    """Every subexpression, parents first."""
    pending = [expr]
    while pending:
        yield (current := pending.pop())
        pending += children(current)[::-1]


def loads(expr: Expr) -> list[Load]:
    return [part for part in walk(expr) if isinstance(part, Load)]


def guards_in(expr: Expr) -> list[Expr]:
    """The conditions that may keep an access within its array, so that nothing under them may be loaded ahead."""
    return [x for x in walk(expr) if isinstance(x, Holds) or (isinstance(x, Apply) and x.function == "protects")]


def map_children(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """If no child changes, the result is `expr` itself, which keeps its hash and compares quickly."""
    if not (old := children(expr)):
        return expr
    new = tuple(map(change, old))
    match expr:
        case Cast():
            return cast(new[0], expr.dtype)
        case Select():
            return select(*new)
        case _ if all(map(operator.is_, old, new)):
            return expr
        case Apply():
            return Apply(expr.function, new, expr.dtype)
        case Checked():
            return replace(expr, valid=new[0], value=new[1])
    assert isinstance(expr, Load)
    changed = iter(new)
    return Load(expr.buffer, tuple(next(changed) if isinstance(i, Expr) else i for i in expr.indices), expr.dtype)


def rewrite(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Applies `rule` to every subexpression, children first."""

    def visit(part: Expr) -> Expr:
        return rule(map_children(part, visit))

    return visit(expr)


def map_indices(expr: Expr, change: Callable[[Affine], Affine]) -> Expr:
    """Applies `change` to every affine expression in `expr`."""

    def visit(part: Expr) -> Expr:
        match part:
            case Load():
                indices = [change(i) if isinstance(i, Affine) else visit(i) for i in part.indices]
                return Load(part.buffer, tuple(indices), part.dtype)
            case Position():
                return Position(change(part.index), part.dtype)
            case Holds():
                return holds(*map(change, part.constraints))
        return map_children(part, visit)

    return visit(expr)


def indices_of(expr: Expr) -> Iterator[Affine]:
    """Every affine expression in `expr`."""
    for part in walk(expr):
        match part:
            case Load():
                yield from [index for index in part.indices if isinstance(index, Affine)]
            case Position():
                yield part.index
            case Holds():
                yield from part.constraints


def variables(expr: Expr) -> frozenset[str]:
    return frozenset().union(*[index.variables for index in indices_of(expr)])


def substitute(expr: Expr, values: Mapping[str, Affine]) -> Expr:
    return map_indices(expr, lambda index: index.substitute(values))


def instruction_count(expr: Expr) -> int:
    """Roughly, the instructions that computing `expr` takes, without its loads."""
    parts = {part for part in walk(expr) if isinstance(part, Apply | Cast | Select)}
    return sum(FUNCTIONS[part.function].cost if isinstance(part, Apply) else 1 for part in parts)


def evaluate(expr: Expr, leaf: Callable[[Expr], Any]) -> Any:
    """The value, for scalars or arrays alike. `leaf` gives that of an `Operand`, `Load`, `Position` or `Holds`."""
    match expr:
        case Const(value, dtype):
            return dtype.numpy.type(value)
        case Apply(function, args, dtype):
            values = [evaluate(arg, leaf) for arg in args]
            with np.errstate(all="ignore"):
                return np.asarray(FUNCTIONS[function].evaluate(*values)).astype(dtype.numpy, copy=False)
        case Cast(value, dtype):
            return convert(evaluate(value, leaf), dtype)
        case Select(condition, then, otherwise):
            chosen = evaluate(condition, leaf)
            if np.ndim(chosen) == 0:
                return evaluate(then if chosen else otherwise, leaf)
            return np.where(chosen, evaluate(then, leaf), evaluate(otherwise, leaf))
        case Checked(valid, value):
            if not np.all(evaluate(valid, leaf)):
                raise TilewrightError(expr.message, expr.origin)
            return evaluate(value, leaf)
    return leaf(expr)


def _format(expr: Expr, nested: bool = False) -> str:
    match expr:
        case Const(value, dtype):
            return str(dtype.numpy.type(value))
        case Operand(position):
            return f"x{position}"
        case Load(buffer, indices):
            return f"{buffer}[{', '.join(map(str, indices))}]" if indices else buffer
        case Position(index, dtype):
            return f"{dtype}({index})"
        case Cast(value, dtype):
            return f"{dtype}({_format(value)})"
        case Checked(valid, value):
            return f"checked({_format(valid)}, {_format(value)})"
        case Holds(constraints):
            text = " && ".join(f"{constraint} >= 0" for constraint in constraints)
        case Select(condition, then, otherwise):
            text = f"{_format(then, True)} if {_format(condition, True)} else {_format(otherwise, True)}"
        case Apply(function, (left, right)) if FUNCTIONS[function].symbol:
            text = f"{_format(left, True)} {FUNCTIONS[function].symbol} {_format(right, True)}"
        case Apply(function, args):
            return f"{function}({', '.join(map(_format, args))})"
        case _:
            raise TypeError(f"not an expression: {expr!r}")
    return f"({text})" if nested else text
