"""Identities of scalar expressions.

    (x * 1 - 0) / 4       ->       x * 0.25

All but the small powers give the same bits for every input. So in floating point `x * 0`, `x - x` and `x / x` stay,
since they are NaN for an infinite `x`, and so does `x + 0`, which turns -0 into 0.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Cast, Const, Expr, Select, apply, cast, select
from tilewright.optimize.expressions import keeps_precision, size

_COMMUTATIVE = frozenset({"add", "mul", "min", "max", "and", "or", "bit_and", "bit_or", "bit_xor"})
_REPEATED_SIZE = 8
"""The largest base that a power repeats."""


@functools.lru_cache(maxsize=4096)
def simplify_expression(expr: Expr) -> Expr:
    return scalar.rewrite(expr, _simplify)


def _simplify(expr: Expr) -> Expr:
    match expr:
        case Apply(_, args, dtype) if all(isinstance(arg, Const) for arg in args):
            return Const(scalar.evaluate(expr, lambda leaf: None).item(), dtype)
        case Apply(function, (Const() as constant, other)) if function in _COMMUTATIVE:
            return _with_constant(function, other, constant) or expr
        case Apply(function, (other, Const() as constant)):
            return _with_constant(function, other, constant) or expr
        case Apply("min" | "max" | "and" | "or" | "bit_and" | "bit_or", (left, right)) if left == right:
            return left
        case Apply("sub" | "bit_xor", (left, right), dtype) if dtype.is_integer and left == right:
            return Const(0, dtype)
        case Apply("neg" | "not" | "bit_not" as outer, (Apply(inner, (value,)),)) if inner == outer:
            return value
        case Apply("abs", (Apply("abs" | "neg", (value,)),)):
            return apply("abs", value)
        case Select(_, then, otherwise) if then == otherwise:
            return then
        case Select(Apply("not", (condition,)), then, otherwise):
            return select(condition, otherwise, then)
        case Cast(Cast(value, middle), dtype) if _is_transparent(value.dtype, middle, dtype):
            return cast(value, dtype)
    return expr


def _with_constant(function: str, x: Expr, constant: Const) -> Expr | None:
    """A simpler form of `function(x, constant)`, if there is one."""
    dtype, number = constant.dtype, constant.value
    match function, x:
        case "mul" | "div" | "floor_div" | "pow", _ if number == 1:
            return x
        case "add", _ if number == 0 and (dtype.is_integer or math.copysign(1, number) < 0):
            return x
        case "sub" | "bit_or" | "bit_xor" | "shift_left" | "shift_right", _ if repr(number) in ("0", "0.0"):
            return x
        case "mul" | "bit_and", _ if number == 0 and dtype.is_integer:
            return constant
        case "div", _ if dtype.is_float and abs(math.frexp(number)[0]) == 0.5 and _has_reciprocal(number, dtype):
            return x * (1 / number)
        case "pow", _ if number in (2, 3) and size(x) <= _REPEATED_SIZE:
            return x * x if number == 2 else x * x * x
        case "pow", _ if number == -1 and dtype.is_float:
            return 1 / x
        case "max" | "or", _ if number == dtype.lowest:
            return x
        case "min" | "and", _ if number == dtype.highest:
            return x
        case "and" | "or", _:
            return constant
        case "min" | "max", Apply(inner, (value, Const() as bound)) if inner == function:
            return apply(function, value, _simplify(apply(function, bound, constant)))
        case "add" | "mul", Apply(inner, (value, Const() as other)) if inner == function and dtype.is_integer:
            return _simplify(apply(function, value, _simplify(apply(function, other, constant))))
    return None


def _has_reciprocal(number: float, dtype: DType) -> bool:
    return math.isfinite(1 / number) and keeps_precision(1 / number, dtype)


def _is_transparent(source: DType, middle: DType, target: DType) -> bool:
    """Whether converting by way of `middle` is the same as converting directly."""
    # NumPy counts int64 to float64 as safe, although it rounds.
    exact = np.can_cast(source.numpy, middle.numpy) and middle.size > source.size
    # An integer wraps into a narrower one, where a float saturates.
    saturates = source.is_integer and middle.is_float and target.is_integer and target is not source
    return source is DType.BOOL or (exact and not saturates)
