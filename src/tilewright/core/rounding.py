"""The rounding steps of TensorFlow Lite's integer kernels, on int32. `rounding.h` has the same steps in C++.

"Qn" is a number with n fraction bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.core.fixed_point import HIGHEST, on_int32


def rounded_product(a: Any, b: Any) -> Any:
    """Returns `a * b / 2**31`, rounded to nearest with ties upward."""
    return a * b + (1 << 30) >> 31


def rounded_shift(x: Any, shift: Any) -> Any:
    """Returns `x / 2**shift`, rounded to nearest with ties away from zero."""
    return x + (1 << shift >> 1) - ((x < 0) & (shift > 0)) >> shift


def rescale(x: Array, multiplier: Any, shift: Any) -> Any:
    return rounded_shift(rounded_product(x, multiplier), shift & 31)


def _rescale_ties_up(x: Array, multiplier: Array, shift: Array) -> Any:
    return rounded_product(x, multiplier) + (1 << (shift & 31) >> 1) >> (shift & 31)


def _sign_bits(x: Array) -> Any:
    return 31 - np.frexp(x ^ (x >> 31))[1]


def doubled_reciprocal(x: Array) -> Any:
    """Returns `2 / (1 + x)` in Q29 for `x` from 0 to 1 in Q31, by three steps of Newton's iteration."""
    half = (x >> 1) + (1 << 30)
    estimate = 1515870810 + rounded_product(half, -1010580540)
    for _ in range(3):
        estimate = estimate + 4 * rounded_product(estimate, (1 << 29) - rounded_product(half, estimate))
    return estimate


def reciprocal_of_one_plus(x: Array) -> Any:
    return np.minimum(2 * doubled_reciprocal(x & HIGHEST), HIGHEST)


ROUTINES: tuple[tuple[str, int, Callable[..., Any], int], ...] = (
    ("rescale", 3, on_int32(rescale), 12),  # x * multiplier / 2**31, rounded, and then / 2**shift, rounded
    ("rescale_ties_up", 3, on_int32(_rescale_ties_up), 10),  # the same for x >= 0, and never above 0 for x < 0
    ("sign_bits", 1, on_int32(_sign_bits), 20),  # how far x can be shifted left without overflow
    ("reciprocal_of_one_plus", 1, on_int32(reciprocal_of_one_plus), 60),  # Q31, from 0 to 1 -> Q31
)
"""The name, arity, evaluation and cost of each, for the table of scalar functions."""
