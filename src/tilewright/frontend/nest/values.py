"""Scalars with Python's types: which are NumPy's, and which are Python's own and so give way in promotion.

A value's type can depend on the path taken. After `s = 0.0` and a loop of `s += a[i]`, or in `max(a[i], 0.0)`, it is a
Python float or a float32, and `s * 0.1` rounds differently for the two. So a value has a case for each type. Nearly
every use converts all the cases to one type, and then nothing of them is left in the tree.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine
from tilewright.core.checks import has_checks
from tilewright.core.diagnostics import Origin
from tilewright.core.dtypes import DType, Number
from tilewright.core.scalar import Apply, Const, Expr, Holds, Position, Select, apply, cast, holds, select

TRUE: Expr = Const(True, DType.BOOL)
FALSE: Expr = Const(False, DType.BOOL)


class Refusal(Exception):
    """Something that a nest may not hold. It is reported at the line that is being translated."""

    def __init__(self, what: str, remedy: str = "") -> None:
        super().__init__(what)
        self.what, self.remedy = what, remedy
        self.origin: Origin | None = None


@dataclass(frozen=True, slots=True)
class Kind:
    dtype: DType
    weak: bool = False
    """Python's bool, int or float, which is held as bool, int64 or float64."""


INT, FLOAT, BOOL = Kind(DType.I64, True), Kind(DType.F64, True), Kind(DType.BOOL, True)


@dataclass(frozen=True, slots=True)
class Case:
    expr: Expr
    weak: bool = False
    index: Affine | None = None
    """The same integer as an affine expression, if it is one."""
    when: Expr = field(default=TRUE, compare=False)

    @property
    def kind(self) -> Kind:
        return Kind(self.expr.dtype, self.weak)


@dataclass(frozen=True, slots=True)
class Value:
    cases: tuple[Case, ...]
    """One for each type that it can have. Exactly one of their conditions holds."""
    merged: Expr | None = None
    """If just one of several cases is NumPy's: the whole value, converted to that case's type."""

    @property
    def only(self) -> Case | None:
        return self.cases[0] if len(self.cases) == 1 else None

    @property
    def index(self) -> Affine | None:
        first = self.cases[0].index
        return first if all(case.index == first for case in self.cases) else None

    @property
    def constant(self) -> Number | None:
        return self.only.expr.value if self.only and isinstance(self.only.expr, Const) else None


def typed(expr: Expr, weak: bool = False, index: Affine | None = None) -> Value:
    if isinstance(expr, Const) and expr.dtype.is_integer:
        index = affine(int(expr.value))
    return Value((Case(expr, weak, index),))


def position(index: Affine) -> Value:
    return typed(Position(index), True, index) if index.terms else number(index.offset)


def number(value: object) -> Value:
    if isinstance(value, np.generic):
        return typed(Const(value.item(), element_type(value.dtype)))
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise Refusal("an integer is past the limit of 64 bits", "Write it as a float, or as np.uint64.")
    if not isinstance(value, int | float):
        raise Refusal(f"a {type(value).__name__} is not a number")
    kind = BOOL if isinstance(value, bool) else INT if isinstance(value, int) else FLOAT
    return typed(Const(value, kind.dtype), True)


def element_type(dtype: np.dtype[np.generic]) -> DType:
    try:
        return DType.of(dtype)
    except ValueError:
        raise Refusal(
            f"the type {dtype} is not supported", "Use bool, an integer, a float or a complex type."
        ) from None


def single(value: Value) -> Case:
    """The value in one type, whichever path was taken: the type in which its cases would meet."""
    if value.only:
        return value.only
    examples = [case.expr.dtype.numpy.type(0).item() if case.weak else case.expr.dtype.numpy for case in value.cases]
    return Case(convert(value, DType.of(np.result_type(*examples))), all(case.weak for case in value.cases))


def is_smaller(expr: Expr, size: int) -> bool:
    """Whether it has at most `size` parts. It does not walk all of a large one."""
    return next(itertools.islice(scalar.walk(expr), size, None), None) is None


def python_value(case: Case) -> object:
    """The object that Python would hold for a constant."""
    assert isinstance(case.expr, Const)
    return case.expr.value if case.weak else case.expr.dtype.numpy.type(case.expr.value)


def convert(value: Value, dtype: DType) -> Expr:
    """The value as `dtype`, whichever type it has."""
    if (merged := value.merged) is not None and value.index is None:
        others = [case.expr for case in value.cases if case.expr.dtype is not merged.dtype]
        if merged.dtype is dtype or all(_survives(other, merged.dtype, dtype) for other in others):
            return _cast(merged, dtype)
    result = _cast(value.cases[-1].expr, dtype)
    for case in reversed(value.cases[:-1]):
        result = choose(case.when, _cast(case.expr, dtype), result)
    return result


def _survives(expr: Expr, through: DType, dtype: DType) -> bool:
    return isinstance(expr, Const) and cast(cast(expr, through), dtype) == cast(expr, dtype)


def _cast(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype is dtype:
        return expr
    if isinstance(expr, Select) and isinstance(expr.then, Const) and isinstance(expr.otherwise, Const):
        return choose(expr.condition, cast(expr.then, dtype), cast(expr.otherwise, dtype))
    if dtype is DType.BOOL and not isinstance(expr, Const):
        return apply("ne", expr, 0)
    return cast(expr, dtype)


def truth(value: Value) -> Expr:
    if value.index is not None:
        return negation(holds(value.index, -value.index))
    return convert(value, DType.BOOL)


def negation(condition: Expr) -> Expr:
    match condition:
        case Const(value):
            return FALSE if value else TRUE
        case Apply("not", (inner,)):
            return inner
        case Holds((constraint,)):
            return holds(-constraint - 1)
    return apply("not", condition)


def both(a: Expr, b: Expr) -> Expr:
    if isinstance(a, Holds) and isinstance(b, Holds):
        return holds(*a.constraints, *b.constraints)
    if isinstance(a, Const):
        return b if a.value else a
    return (a if b.value else b) if isinstance(b, Const) else apply("and", a, b)


def either(a: Expr, b: Expr) -> Expr:
    if isinstance(a, Const):
        return a if a.value else b
    return (b if b.value else a) if isinstance(b, Const) else apply("or", a, b)


def and_then(head: Expr, tail: Expr) -> Expr:
    """`head and tail`. `both` evaluates both sides, so a read that only `head` keeps in bounds needs a select."""
    return select(head, tail, FALSE) if _depends(tail, head) else both(head, tail)


def or_else(head: Expr, tail: Expr) -> Expr:
    return select(head, TRUE, tail) if _depends(tail, head) else either(head, tail)


def _depends(tail: Expr, head: Expr) -> bool:
    loads = [load for load in scalar.loads(tail) if load.indices]
    return any(map(scalar.children, loads)) or has_checks(tail) or bool(loads and scalar.guards_in(head))


def choose(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if then == otherwise:
        return then
    if then is TRUE and otherwise is FALSE:
        return condition
    return select(condition, then, otherwise)


def gather(cases: Iterable[Case]) -> tuple[Case, ...]:
    """Joins the cases that have one type."""
    found: dict[Kind, Case] = {}
    listed = list(cases)
    for case in listed:
        if (earlier := found.get(case.kind)) is not None:
            index = case.index if case.index == earlier.index else None
            case = Case(
                choose(earlier.when, earlier.expr, case.expr), case.weak, index, either(earlier.when, case.when)
            )
        found[case.kind] = case
    # The commonest type is the one that is left, or else the conditions would multiply with every operation.
    kinds = [case.kind for case in listed]
    if kinds.count(commonest := max(found, key=kinds.count)) > 1 or len(found) == 1:
        others = functools.reduce(either, (case.when for kind, case in found.items() if kind != commonest), FALSE)
        found[commonest] = replace(found[commonest], when=negation(others))
    return tuple(found.values())


def merged_type(kinds: Iterable[Kind]) -> DType | None:
    """The type of `Value.merged` for cases of these kinds."""
    listed = list(kinds)
    strong = [kind.dtype for kind in listed if not kind.weak]
    return strong[0] if len(strong) == 1 and len(listed) > 1 else None


def conditional(condition: Expr, then: Value, otherwise: Value) -> Value:
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    sides = ((condition, then), (negation(condition), otherwise))
    cases = gather(replace(case, when=and_then(when, case.when)) for when, side in sides for case in side.cases)
    dtype = merged_type(case.kind for case in cases)
    return Value(cases, choose(condition, convert(then, dtype), convert(otherwise, dtype)) if dtype else None)
