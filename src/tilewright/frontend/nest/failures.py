"""The conditions under which Python would raise an error, or 64 bits would not give Python's result.

NumPy's scalars wrap and divide by zero without an error, so most conditions are about Python's own numbers.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, apply, cast
from tilewright.frontend.nest import values
from tilewright.frontend.nest.calls import FORMULAS, integer_route, operator_of, scalar_type
from tilewright.frontend.nest.operators import Operator, signature
from tilewright.frontend.nest.values import Case, Value, both, either, negation

OVERFLOW = "outgrows 64 bits"
_EXACT_IN_DOUBLE = 1 << 53
_is_finite = FORMULAS["isfinite"]


@dataclass(frozen=True, slots=True)
class Demand:
    valid: Expr
    otherwise: str
    """What the message says of the operation if `valid` is false."""


_ERRORS: dict[str, tuple[type[Exception], ...]] = {
    "divides by zero": (ZeroDivisionError,),
    "raises zero to a negative power": (ZeroDivisionError,),
    "is out of bounds": (IndexError,),
    "is NaN": (ValueError, OverflowError),
    "does not fit": (OverflowError, ValueError),
    OVERFLOW: (OverflowError,),
    "too large for a float": (OverflowError,),
    "before it is set": (UnboundLocalError,),
    "not enough memory": (MemoryError,),
}


def python_errors(message: str) -> tuple[type[Exception], ...]:
    """What Python raises where the check with this message fails. It is one of two where that depends on the value."""
    return next((kinds for words, kinds in _ERRORS.items() if words in message.rpartition("`")[2]), (ValueError,))


def of_operation(op: Operator, operands: Sequence[Value], result: Value) -> Iterator[Demand]:
    if result.constant is None:
        for cases in itertools.product(*(operand.cases for operand in operands)):
            yield from _where(cases, _of_operation(op, cases, result.index is not None))


def of_call(function: object, operands: Sequence[Value], result: Value) -> Iterator[Demand]:
    if op := operator_of(function):
        yield from of_operation(op, operands, result)
    elif dtype := scalar_type(function):
        yield from of_conversion(operands[0], dtype, is_store=False)
    elif any(function is known for known in (int, round, math.floor, math.ceil, math.trunc)):
        for case in operands[0].cases:
            yield from _where([case], _fits(case.expr, DType.I64, f"is NaN, or {OVERFLOW}"))
    elif function in _DOMAINS or function in _OVERFLOWS:
        doubles = [values.convert(operand, DType.F64) for operand in operands]
        if function in _DOMAINS:
            yield Demand(negation(_DOMAINS[function](*doubles)), "is outside the function's domain")
        if function in _OVERFLOWS:
            yield Demand(negation(_OVERFLOWS[function](*doubles)), "is too large for a float")


def of_conversion(value: Value, dtype: DType, is_store: bool) -> Iterator[Demand]:
    """The demands of a store into an array of `dtype`, or else of a call such as `np.int8(value)`."""
    for case in value.cases:
        if route := integer_route(case, dtype, is_store):
            yield from _where([case], _fits(case.expr, route, f"does not fit in {dtype.value}"))


def _where(cases: Sequence[Case], demands: Iterable[Demand]) -> Iterator[Demand]:
    """The demands, made only where the operands have the types of `cases`."""
    when = functools.reduce(both, (case.when for case in cases))
    for demand in demands:
        if (valid := values.choose(when, demand.valid, values.TRUE)) != values.TRUE:
            yield replace(demand, valid=valid)


def _fits(x: Expr, dtype: DType, otherwise: str) -> Iterator[Demand]:
    """Demands that `x`, without its fraction, is in the range of the integer type."""
    low, high = int(dtype.lowest), int(dtype.highest)
    if isinstance(x, Const):
        yield Demand(Const(low - 1 < x.value < high + 1, DType.BOOL), otherwise)
    elif x.dtype.is_float:
        x = cast(x, x.dtype.arithmetic)
        # Where no float lies at `low - 1`, none lies between it and `low` either.
        above = x > low - 1 if Const(low - 1, x.dtype).value == low - 1 else x >= low
        yield Demand(both(above, x < high + 1), otherwise)
    else:
        above = x >= low if x.dtype.lowest < low else values.TRUE
        yield Demand(both(above, x <= high if x.dtype.highest > high else values.TRUE), otherwise)


def _of_operation(op: Operator, cases: Sequence[Case], is_index: bool) -> Iterator[Demand]:
    dtype, kind = signature(op, cases)
    operands = [values.convert(values.typed(case.expr), dtype) for case in cases]
    integers = [case.expr for case in cases if case.kind == values.INT]
    if dtype.is_integer:
        for integer in integers:
            yield from _fits(integer, dtype, f"has a Python integer that does not fit in {dtype.value}")
    elif kind.dtype is DType.BOOL and (all(case.weak for case in cases) or _has_type(cases, DType.U64)):
        # Python compares integers exactly, but rounding them changes the answer only where it makes a tie.
        for integer in integers:
            valid = either(apply("ne", *operands), _is_small(integer))
            yield Demand(valid, "compares an integer that is too large for a float to hold exactly")
    if op.function == "pow" and dtype.is_integer and dtype.is_signed:
        yield Demand(operands[1] >= 0, "raises an integer to a negative power")
    if not kind.weak or is_index:
        return
    if op.function in ("div", "floor_div", "mod"):
        yield Demand(values.truth(Value((cases[1],))), "divides by zero")
    if op.function == "div" and not _has_type(cases, DType.F64):
        for x in integers:
            valid = either(_is_small(x), apply("eq", cast(cast(x, DType.F64), DType.I64), x))
            yield Demand(valid, "divides integers that a float cannot hold exactly; convert one with float()")
    if kind == values.INT:
        yield from _of_integers(op.function, *operands)
    elif op.function == "pow":
        yield Demand(negation(_is_pole(*operands)), "raises zero to a negative power")
        yield Demand(negation(_is_complex(*operands)), "is a complex number")
        yield Demand(negation(_overflows(apply("python_pow", *operands), *operands)), "is too large for a float")


def _has_type(cases: Sequence[Case], dtype: DType) -> bool:
    return any(case.expr.dtype is dtype for case in cases)


def _is_small(integer: Expr) -> Expr:
    return both(integer > -_EXACT_IN_DOUBLE, integer < _EXACT_IN_DOUBLE)


def _of_integers(function: str, *operands: Expr) -> Iterator[Demand]:
    if function in ("shift_left", "shift_right"):
        yield Demand(operands[1] >= 0, "shifts by a negative count")
    if function in ("add", "sub", "mul", "pow", "shift_left"):
        yield Demand(apply(f"{function}_fits", *operands), OVERFLOW)
    elif function in ("neg", "abs"):
        yield Demand(operands[0] > DType.I64.lowest, OVERFLOW)
    elif function == "floor_div":
        yield Demand(either(operands[0] > DType.I64.lowest, apply("ne", operands[1], -1)), OVERFLOW)


def _is_infinite(x: Expr) -> Expr:
    return apply("abs", x) > sys.float_info.max


def _overflows(result: Expr, *operands: Expr) -> Expr:
    return functools.reduce(both, map(_is_finite, operands), _is_infinite(result))


def _is_pole(base: Expr, exponent: Expr) -> Expr:
    return both(apply("eq", base, 0), both(exponent < 0, _is_finite(exponent)))


def _is_complex(base: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const) and float(exponent.value).is_integer():
        return values.FALSE
    return both(both(base < 0, _is_finite(base)), apply("floor", exponent) < exponent)


def _outside_log(x: Expr, base: Expr | None = None) -> Expr:
    return x <= 0 if base is None else either(x <= 0, either(base <= 0, apply("eq", base, 1)))


def _outside_fmod(a: Expr, b: Expr) -> Expr:
    return either(both(apply("eq", b, 0), apply("eq", a, a)), both(_is_infinite(a), apply("eq", b, b)))


_DOMAINS: dict[object, Callable[..., Expr]] = {
    math.sqrt: lambda x: x < 0,
    **dict.fromkeys((math.log, math.log2, math.log10), _outside_log),
    math.log1p: lambda x: x <= -1,
    **dict.fromkeys((math.sin, math.cos, math.tan), _is_infinite),
    **dict.fromkeys((math.asin, math.acos), lambda x: apply("abs", x) > 1),
    math.acosh: lambda x: x < 1,
    math.atanh: lambda x: apply("abs", x) >= 1,
    math.fmod: _outside_fmod,
    math.gamma: lambda x: both(x <= 0, apply("eq", apply("floor", x), x)),
    math.lgamma: lambda x: both(both(x <= 0, _is_finite(x)), apply("eq", apply("floor", x), x)),
    math.pow: lambda base, exponent: either(_is_pole(base, exponent), _is_complex(base, exponent)),
}
"""For each function of `math`, the arguments that it refuses. NaN passes through all of them."""

_LARGEST_LOG = math.log(sys.float_info.max)
_OVERFLOWS: dict[object, Callable[..., Expr]] = {
    **dict.fromkeys((math.exp, math.expm1), lambda x: both(x > _LARGEST_LOG, x < math.inf)),
    math.exp2: lambda x: both(x >= np.finfo(np.float64).maxexp, x < math.inf),
    math.sinh: lambda x: _overflows(apply("sinh", x), x),
    math.gamma: lambda x: _overflows(apply("tgamma", x), x),
    math.lgamma: lambda x: _overflows(apply("lgamma", x), x),
    math.cosh: lambda x: _overflows(apply("cosh", x), x),
    math.pow: lambda base, exponent: _overflows(apply("python_pow", base, exponent), base, exponent),
}
"""For each function of `math`, the finite arguments whose result is infinite."""
