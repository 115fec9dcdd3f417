"""The integer routines of quantized code, on int32. `fixed_point.h` has the same steps in C++.

"Qn" is a number with n fraction bits. The routines use no division, table or 64-bit addition. `mul_high` and
`requantize` are exact, and round down. The largest errors of the others, which `tests/quantize/test_routines.py`
checks, are 5e-9 for `fixed_exp2`, 6e-8 for `fixed_log2`, 2e-8 for `fixed_sigmoid` and 2e-7 for `fixed_normal_cdf`.
`fixed_divide`, `fixed_sqrt` and `fixed_rsqrt` are within 0.5 plus 2e-8 of the result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.core.dtypes import Array

ONE = 1 << 30
"""The number 1 in Q30."""
HIGHEST = (1 << 31) - 1

# Minimax polynomials, highest power first.
_EXP2 = (164856, 1438694, 10327718, 59596241, 257941218, 744261142, ONE)
_LOG2 = (-9759197, 15868755, -22096238, 40225433, -76557524, 153036535, -344238224, 1032720561, 628098689)
_LOG2_OF_TAIL = (84346918, -172302097, 31895753, -75866388, -721056250, -635769340, -159936010)
_LOG2_OF_E = 1549082005


def mul_high(a: Any, b: Any) -> Any:
    return a * b >> 32


def _wrapped(x: Array) -> Any:
    return np.asarray(x).astype(np.int32).astype(np.int64)


def _requantize(x: Array, lift: Array, multiplier: Array, offset: Array, shift: Array) -> Any:
    return _wrapped(mul_high(_wrapped(x << (lift & 31)), multiplier) + offset) >> (shift & 31)


def polynomial(t: Array, coefficients: Sequence[int]) -> Any:
    """`t` is Q32, so the result has the format of the coefficients."""
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = mul_high(total, t) + coefficient
    return total


def _magnitude(x: Array) -> Any:
    return np.abs(np.maximum(x, -HIGHEST))


def _headroom(x: Array) -> Any:
    """The left shift that brings a positive `x` to at least 2**30."""
    return 31 - np.frexp(x)[1].astype(np.int64)


def _scale(x: Array, exponent: Array) -> Any:
    """`x * 2**exponent` for `0 <= x < 2**30`, rounded and saturated."""
    down = np.clip(-exponent, 0, 31)
    return np.minimum((2 * x >> down) + 1 >> 1 << np.clip(exponent, 0, 31), HIGHEST)


def _reciprocal(m: Array) -> Any:
    """The reciprocal of a Q30 number from 1 to 2, by Newton's iteration."""
    estimate = 1515870810 - mul_high(m, 2021161080)
    for _ in range(3):
        estimate = estimate + mul_high(estimate, ((1 << 28) - mul_high(m, estimate)) * 16)
    return estimate


def _inverse_root(m: Array) -> Any:
    """`1 / sqrt(m)` for a Q30 number from 1/2 to 2, by Newton's iteration."""
    estimate = 1619416950 - mul_high(m, 1850848416)
    for _ in range(4):
        error = (1 << 28) - mul_high(mul_high(m, estimate) * 4, estimate)
        estimate = estimate + mul_high(estimate, error * 8)
    return estimate


def _exp2(x: Array) -> Any:
    x = np.clip(x, -31 << 26, 0)
    whole = x + (1 << 25) >> 26
    return polynomial((x - (whole << 26)) * 64, _EXP2) >> -whole


def log2(x: Array) -> Any:
    x = np.maximum(x, 1)
    shift = _headroom(x)
    return (30 - shift << 26) + (polynomial(((x << shift) - (3 << 29)) * 4, _LOG2) + 8 >> 4)


def _sigmoid(x: Array) -> Any:
    power = _exp2(mul_high(np.minimum(_magnitude(x), 21 << 26), _LOG2_OF_E) * -4)
    upper = np.minimum(_reciprocal(ONE + np.minimum(power, ONE - 1)), ONE)
    return np.where(x < 0, ONE - upper, upper)


def _normal_cdf(x: Array) -> Any:
    exponent = polynomial((np.minimum(_magnitude(x), 6 << 26) - (3 << 26)) * 8, _LOG2_OF_TAIL)
    tail = _exp2(np.maximum(exponent, -31 << 24) * 4)
    return np.where(x < 0, tail, ONE - tail)


def _divide(a: Array, b: Array, bits: Array) -> Any:
    dividend, divisor = _magnitude(a), np.maximum(_magnitude(b), 1)
    above, below = _headroom(np.maximum(dividend, 1)), _headroom(divisor)
    quotient = mul_high(dividend << above, _reciprocal(divisor << below))
    size = _scale(quotient, np.clip(bits, -128, 128) + below - above - 28)
    return np.where((a < 0) != (b < 0), -size, size)


def _rsqrt(x: Array, bits: Array) -> Any:
    x = np.maximum(x, 1)
    half = _headroom(x) >> 1
    return _scale(_inverse_root(x << 2 * half) >> 1, np.clip(bits, -128, 128) + half - 44)


def square_root(x: Array, bits: Array) -> Any:
    positive = np.maximum(x, 1)
    half = _headroom(positive) >> 1
    root = mul_high(np.maximum(x, 0) << 2 * half, _inverse_root(positive << 2 * half))
    return _scale(root, np.clip(bits, -128, 128) - half - 13)


def on_int32(function: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate(*args: Any) -> Any:
        assert all(np.asarray(arg).dtype == np.int32 for arg in args), "fixed-point routines take int32"
        return function(*(np.asarray(arg, np.int64) for arg in args))

    return evaluate


ROUTINES: tuple[tuple[str, int, Callable[..., Any], int], ...] = (
    ("mul_high", 2, on_int32(mul_high), 4),  # floor(a * b / 2**32)
    ("requantize", 5, on_int32(_requantize), 7),  # (mul_high(x << lift, multiplier) + offset) >> shift
    ("fixed_exp2", 1, on_int32(_exp2), 36),  # Q26, at most 0 -> Q30
    ("fixed_log2", 1, on_int32(log2), 65),  # an integer, at least 1 -> Q26
    ("fixed_sigmoid", 1, on_int32(_sigmoid), 85),  # Q26 -> Q30
    ("fixed_normal_cdf", 1, on_int32(_normal_cdf), 75),  # Q26 -> Q30
    ("fixed_divide", 3, on_int32(_divide), 100),  # a / b * 2**bits
    ("fixed_rsqrt", 2, on_int32(_rsqrt), 100),  # 2**bits / sqrt(x)
    ("fixed_sqrt", 2, on_int32(square_root), 105),  # sqrt(x) * 2**bits
)
"""The name, arity, evaluation and cost of each, for the table of scalar functions."""
