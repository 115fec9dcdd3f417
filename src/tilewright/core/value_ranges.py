"""Bounds on the value of a scalar function, from bounds on its arguments."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.dtypes import DType, convert


@dataclass(frozen=True, slots=True)
class Range:
    """The numbers from `low` to `high`, and perhaps NaN. False is 0 and true is 1."""

    low: Any
    high: Any
    nan: bool = False

    @staticmethod
    def of(dtype: DType) -> Range:
        return Range(dtype.lowest, dtype.highest, dtype.is_float)

    def __or__(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high), self.nan or other.nan)

    def holds(self, value: float) -> bool:
        return bool(self.low <= value <= self.high)

    def fits(self, dtype: DType) -> bool:
        return bool(dtype.lowest <= self.low and self.high <= dtype.highest)

    @property
    def is_finite(self) -> bool:
        return bool(-math.inf < self.low and self.high < math.inf)


TRUE, FALSE, EITHER = Range(1, 1), Range(0, 0), Range(0, 1)
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_INCREASING: dict[str, Callable[[Any], Any]] = {"floor": np.floor, "ceil": np.ceil, "round": np.rint}
_MARGIN = 1e-6
"""The relative error that is allowed to a function of the C library."""


def truth(surely: bool, possibly: bool) -> Range:
    return TRUE if surely else EITHER if possibly else FALSE


def _span(numbers: Iterable[Any], nan: bool = False) -> Range:
    listed = list(numbers)
    return Range(min(listed), max(listed), nan)


def _corners(function: Callable[[Any, Any], Any], a: Range, b: Range) -> list[Any]:
    return [function(x, y) for x, y in itertools.product((a.low, a.high), (b.low, b.high))]


def of_cast(x: Range, source: DType, dtype: DType) -> Range:
    if dtype is DType.BOOL:
        return truth(not x.holds(0), x != FALSE)
    if dtype.is_integer and not source.is_float:
        return x if x.fits(dtype) else Range.of(dtype)
    ends = _span(convert(np.array([x.low, x.high], source.numpy), dtype).tolist(), x.nan and dtype.is_float)
    return ends | FALSE if x.nan and dtype.is_integer else ends


def of_function(name: str, dtype: DType, a: Range, b: Range = FALSE) -> Range | None:
    """`dtype` is that of the arguments. The result is None where nothing is known."""
    nan = a.nan or b.nan
    match name:
        case "lt":
            return truth(a.high < b.low and not nan, a.low < b.high)
        case "le":
            return truth(a.high <= b.low and not nan, a.low <= b.high)
        case "gt" | "ge":
            return of_function(name.replace("g", "l"), dtype, b, a)
        case "eq" | "ne":
            equal = truth(a.low == a.high == b.low == b.high and not nan, a.low <= b.high and b.low <= a.high)
            return equal if name == "eq" else of_function("not", DType.BOOL, equal)
        case "not":
            return Range(1 - a.high, 1 - a.low)
        case "min" | "and" | "lesser" | "max" | "or" | "greater":
            pick = min if name in ("min", "and", "lesser") else max
            picked = Range(pick(a.low, b.low), pick(a.high, b.high), nan)
            if name in ("lesser", "greater") and b.nan:
                # Python's min and max keep their first operand if the second is NaN.
                return Range(picked.low, picked.high) | a
            return picked
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return _of_floats(name, dtype, a, b)
    exact = of_integers(name.removesuffix("_fits"), a, b)
    if name.endswith("_fits"):
        return truth(exact is not None and exact.fits(dtype), True)
    return exact if exact and exact.fits(dtype) else None


def of_integers(name: str, a: Range, b: Range = FALSE) -> Range | None:
    """Bounds on the true result, which may be outside the range of its type."""
    reach = max(-a.low, a.high)
    match name:
        case "add" | "sub" | "mul":
            return _span(_corners(_ARITHMETIC[name], a, b))
        case "neg":
            return Range(-a.high, -a.low)
        case "bit_not" if a.low < 0:
            return Range(~a.high, ~a.low)
        case "abs":
            return Range(max(a.low, -a.high, 0), reach)
        case "floor_div":
            return Range(-reach, reach) if b.holds(0) else _span(_corners(operator.floordiv, a, b))
        case "mod":
            return Range(min(b.low + 1, 0), max(b.high - 1, 0))
        case "shift_right" if b.low >= 0:
            return _span(_corners(lambda x, n: x >> min(n, 64), a, b))
        case "shift_left" if b.low >= 0 and b.high < 64:
            return _span(_corners(operator.lshift, a, b))
        case "pow" if b.low >= 0 and (reach <= 1 or b.high < 64):
            most = max(reach, 1) ** min(b.high, 64)
            return Range(-most if a.low < 0 else min(a.low, 1), most)
        case "bit_and" if a.low >= 0 or b.low >= 0:
            return Range(0, min(x.high for x in (a, b) if x.low >= 0))
        case "bit_and" | "bit_or" | "bit_xor":
            top = 1 << int(max(reach, -b.low, b.high)).bit_length()
            return Range(0 if min(a.low, b.low) >= 0 else -top, top - 1)
    return None


def _of_floats(name: str, dtype: DType, a: Range, b: Range) -> Range | None:
    """Rounding keeps the order of numbers, so the ends are computed as the code computes them."""
    real, reach = dtype.numpy.type, max(-a.low, a.high)
    match name:
        case "add" | "sub" | "mul" | "div" if name != "div" or not b.holds(0):
            function = _ARITHMETIC.get(name, operator.truediv)
            ends = _corners(lambda x, y: float(function(real(x), real(y))), a, b)
            numbers = [0.0 if math.isnan(end) else end for end in ends]
            return _span(numbers, a.nan or b.nan or not (a.is_finite and b.is_finite))
        case "neg":
            return Range(-a.high, -a.low, a.nan)
        case "abs":
            return Range(max(a.low, -a.high, 0.0), reach, a.nan)
        case "floor" | "ceil" | "round":
            return _span((float(_INCREASING[name](end)) for end in (a.low, a.high)), a.nan)
        case "sqrt":
            return _span((float(np.sqrt(real(max(end, 0)))) for end in (a.low, a.high)), a.nan or a.low < 0)
        case "exp":
            return Range(0.0, float(real(np.exp(np.float64(a.high)) * (1 + _MARGIN) + _MARGIN)), a.nan)
        case "sin" | "cos" | "tanh" | "erf":
            return Range(-1 - _MARGIN, 1 + _MARGIN, a.nan or not a.is_finite)
        case "pow" | "python_pow" if b == Range(2, 2):
            return Range(0.0, float(real(np.float64(reach) ** 2 * (1 + _MARGIN) + _MARGIN)), a.nan)
    return None
