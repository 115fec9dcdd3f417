"""The functions that a nest may call on scalars: some of Python's own, of `math` and of NumPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.dtypes import PORT_TYPES, DType
from tilewright.core.scalar import Apply, Cast, Const, Expr, apply, cast
from tilewright.frontend.nest import values
from tilewright.frontend.nest.operators import OPERATORS, Operator, extreme, operate
from tilewright.frontend.nest.values import Case, Refusal, Value, convert, typed
from tilewright.tree.nodes import FloatMode

_BINARY = ("pow", "fmod", "hypot", "copysign", "atan2")
_IN_MATH = (
    *("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma", *_BINARY),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
FORMULAS: dict[str, Callable[[Expr], Expr]] = {
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
    "isfinite": lambda x: apply("abs", x) < math.inf,
}
"""Functions of a float that `math` and NumPy both have under these names."""
_TYPES = {dtype.value: dtype for dtype in PORT_TYPES}

_UFUNCS = {
    **{row.ufunc: row.function for row in OPERATORS.values()},
    **{getattr(np, name): name for name in (*_IN_MATH, "floor", "ceil") if hasattr(np, name)},
    np.minimum: "min",
    np.maximum: "max",
    np.fabs: "abs",
    np.rint: "round",
}


def _double(build: Callable[..., Expr]) -> Callable[..., Value]:
    """A function of `math`, which takes doubles and gives a Python number."""
    return lambda *operands: typed(build(*(convert(operand, DType.F64) for operand in operands)), True)


def _to_integer(rounding: str) -> Callable[[Value], Value]:
    def build(value: Value) -> Value:
        if value.index is not None:
            return values.position(value.index)
        if not rounding or not any(case.expr.dtype.is_float for case in value.cases):
            return typed(convert(value, DType.I64), True)
        cases = (
            replace(case, expr=apply(rounding, cast(case.expr, DType.F64))) if case.expr.dtype.is_float else case
            for case in value.cases
        )
        return typed(convert(Value(tuple(cases)), DType.I64), True)

    return build


def _log(x: Expr, base: Expr | None = None) -> Expr:
    return apply("log", x) if base is None else apply("log", x) / apply("log", base)


_Rule = tuple[range, Callable[..., Value]]
"""How many arguments a function takes, and what it gives for them."""

_ONE, _TWO, _SEVERAL = range(1, 2), range(2, 3), range(2, 65)
_RULES: dict[Any, _Rule] = {
    **{
        getattr(math, name): (_TWO if name in _BINARY else _ONE, _double(functools.partial(apply, name)))
        for name in _IN_MATH
    },
    math.log: (range(1, 3), _double(_log)),
    math.pow: (_TWO, _double(functools.partial(apply, "python_pow"))),
    math.gamma: (_ONE, _double(functools.partial(apply, "tgamma"))),
    math.fabs: (_ONE, _double(lambda x: apply("abs", x))),
    math.exp2: (_ONE, _double(lambda x: apply("pow", 2.0, x))),
    math.cbrt: (_ONE, _double(functools.partial(apply, "c_cbrt"))),
    **{getattr(math, name): (_ONE, _double(formula)) for name, formula in FORMULAS.items()},
    math.floor: (_ONE, _to_integer("floor")),
    math.ceil: (_ONE, _to_integer("ceil")),
    math.trunc: (_ONE, _to_integer("")),
    round: (_ONE, _to_integer("round")),
    int: (_ONE, _to_integer("")),
    float: (_ONE, _double(lambda x: x)),
    bool: (_ONE, lambda value: typed(values.truth(value), True)),
    min: (_SEVERAL, lambda *operands: functools.reduce(functools.partial(extreme, "min"), operands)),
    max: (_SEVERAL, lambda *operands: functools.reduce(functools.partial(extreme, "max"), operands)),
}


def call(function: object, name: str, operands: Sequence[Value]) -> Value:
    counts, build = rule_for(function, name)
    if len(operands) not in counts:
        taken = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
        raise Refusal(f"{name} is given {len(operands)} argument(s), and a nest may give it {taken}")
    if callable(function) and all(operand.constant is not None for operand in operands):
        try:
            with np.errstate(all="ignore"):
                return values.number(function(*(values.python_value(operand.cases[0]) for operand in operands)))
        except (ArithmeticError, TypeError, ValueError):
            pass  # Python fails only if it gets here, which may never happen.
    return build(*operands)


def as_taken(function: object, operand: Value) -> Value:
    """NumPy's integers have no floor or ceiling of their own, so `math` first makes them floats."""
    if (function is not math.floor and function is not math.ceil) or operand.index is not None:
        return operand

    def taken(case: Case) -> Case:
        is_rounded = not case.weak and case.expr.dtype in (DType.I64, DType.U64) and not hasattr(np.int64, "__floor__")
        return Case(cast(case.expr, DType.F64), when=case.when) if is_rounded else case

    cases = tuple(map(taken, operand.cases))
    return operand if cases == operand.cases else Value(cases)


def scalar_type(function: object) -> DType | None:
    """The type that `function` converts to, if it is one of NumPy's."""
    is_type = isinstance(function, type) and issubclass(function, np.number | np.bool_)
    return _TYPES.get(getattr(function, "__name__", "")) if is_type else None


def operator_of(function: object) -> Operator | None:
    """The operator that `function` applies, if it is a ufunc, `abs` or `pow`."""
    if isinstance(function, np.ufunc) and function in _UFUNCS:
        return Operator(_UFUNCS[function], function)
    return OPERATORS["abs"] if function is abs else OPERATORS["pow"] if function is pow else None


def integer_route(case: Case, dtype: DType, is_store: bool) -> DType | None:
    """The integer type that a number must fit in to become a `dtype`. None means that any number will do.

    NumPy refuses a Python number that is out of range, and any such number that is stored in a signed array. Otherwise
    it casts as C does: integers wrap, and a float does so by way of a wider integer, beyond which it is undefined.
    """
    if not dtype.is_integer:
        return None
    if case.weak or (is_store and dtype.is_signed):
        return dtype
    if not case.expr.dtype.is_float:
        return None
    return DType.I32 if dtype.bits < 32 else DType.I64 if dtype is DType.U32 else dtype


def converted(value: Value, dtype: DType, is_store: bool) -> Expr:
    """The value as an element of an array of `dtype`, or else as the result of a call such as `np.int8(value)`."""
    routes = [integer_route(case, dtype, is_store) or dtype for case in value.cases]
    if all(route is dtype for route in routes):
        return convert(value, dtype)
    cases = (replace(case, expr=cast(case.expr, route)) for case, route in zip(value.cases, routes, strict=True))
    return convert(Value(tuple(cases)), dtype)


def rule_for(function: object, name: str) -> _Rule:
    if dtype := scalar_type(function):
        return _ONE, lambda value: typed(converted(value, dtype, is_store=False))
    if op := operator_of(function):
        return range(op.ufunc.nin, op.ufunc.nin + 1), functools.partial(operate, op)
    for known, rule in _RULES.items():
        if known is function:
            return rule
    raise Refusal(f"{name} cannot be called in a nest", "Write it as a helper function, or call it outside.")


def cheaper(expr: Expr, mode: FloatMode) -> Expr:
    """A faster form of one operation, where the mode allows it."""
    match expr:
        case Apply("python_pow", (base, exponent)) if mode != "exact":
            return base * base if exponent == Const(2, base.dtype) else apply("pow", base, exponent)
        case Apply("lt" | "le" | "gt" | "ge", (Apply("hypot", parts) as length, Const(limit) as bound)) if (
            1e-9 < limit < 1e9
        ):
            return replace(expr, args=(apply("hypot_against", *parts, Const(limit, length.dtype)), bound))
        case Apply("floor_div" | "mod" as name, (x, Const(int(divisor)))) if divisor > 1 and divisor.bit_count() == 1:
            bits = divisor.bit_length() - 1
            return apply("bit_and", x, divisor - 1) if name == "mod" else apply("shift_right", x, bits)
        # A double has enough digits that rounding a root twice does no harm.
        case Cast(Apply("sqrt", (Cast(value, DType.F64),)), DType.F32) if value.dtype is DType.F32:
            return apply("sqrt", value)
    return expr
