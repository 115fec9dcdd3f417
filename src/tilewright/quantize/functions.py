"""Nonlinear functions of `Scaled` tensors: by the routines of `fixed_point.h`, or else from an interpolated table.

To give a function an integer form, add a case to `unary`, and its bound to `tests/quantize/test_post_training.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import apply
from tilewright.graph.builder import Builder
from tilewright.quantize.arithmetic import absolute, divide, multiply, to_whole
from tilewright.quantize.requantize import FINE_BITS, centered, integers, requantize, shifted, together
from tilewright.quantize.scaled import (
    EVERYTHING,
    Grid,
    NoIntegerForm,
    Range,
    Scaled,
    binary_grid,
    overlap,
    with_headroom,
    working_range,
)

_Q26 = Grid.of(DType.I32, 2.0**-26)
_LOG2_OF_E = math.log2(math.e)
TABLE_ERROR = 2.0**-14
"""The error of an interpolated table, as a share of its largest entry."""
_TABLE_SEGMENTS = (64, 256, 1024, 4096)


def _unit_routine(builder: Builder, name: str, x: Scaled) -> Scaled:
    """Applies one of the routines that take Q26 to a Q30 number from 0 to 1."""
    argument = integers(requantize(builder, x.clamped(-31, 31), _Q26))
    return Scaled.of(builder.apply(name, argument), 2.0**-30, 0, 1 << 30)


def exp(builder: Builder, x: Scaled, expected: Range = EVERYTHING) -> Scaled:
    """Saturates beyond `expected`."""
    top = math.ceil(min(working_range(x)[1] * _LOG2_OF_E, math.log2(expected[1])) - 1e-9)
    if top > 128:
        raise NoIntegerForm("its range is not known")
    top = max(top, -128)
    return _unit_routine(builder, "fixed_exp2", x.times(_LOG2_OF_E).plus(-top)).times(2.0**top)


def log(builder: Builder, x: Scaled) -> Scaled:
    term = centered(builder, x)
    low, high = (round(math.log2(max(end, 1)) * 2**26) for end in (term.low, term.high))
    result = Scaled.of(builder.apply("fixed_log2", term.value), math.log(2) / 2**26, low - 8, high + 8)
    return result.plus(math.log(term.scale))


def sqrt(builder: Builder, x: Scaled) -> Scaled:
    term = centered(builder, x)
    bits = 30 - (max(term.high, 1).bit_length() + 1) // 2
    low, high = (math.isqrt(max(end, 0) << 2 * bits) for end in (term.low, term.high))
    value = builder.map(lambda q: apply("fixed_sqrt", q, bits), term.value)
    return Scaled.of(value, math.sqrt(term.scale) / 2**bits, max(low - 64, 0), high + 64)


def sigmoid(builder: Builder, x: Scaled) -> Scaled:
    return _unit_routine(builder, "fixed_sigmoid", x)


def _gelu_tanh(builder: Builder, x: Scaled) -> Scaled:
    near = x.clamped(-6, 6)
    inner = multiply(builder, near, multiply(builder, near, near).times(0.044715).plus(1))
    return multiply(builder, x, sigmoid(builder, inner.times(2 * math.sqrt(2 / math.pi))))


def power(builder: Builder, x: Scaled, exponent: Scaled, expected: Range) -> Scaled:
    if exponent.is_constant and exponent.values().ndim == 0:
        n = float(exponent.values())
        if n < 0:
            return divide(builder, Scaled.constant(1.0), power(builder, x, Scaled.constant(-n), EVERYTHING), expected)
        if n == 0.5:
            return sqrt(builder, x)
        if n in (1, 2, 3, 4):
            return x if n == 1 else multiply(builder, x, power(builder, x, Scaled.constant(n - 1), EVERYTHING))
        if n.is_integer():
            return interpolate(builder, x, lambda values: values**n)
    if (x.seen or x.bounds())[0] < 0:
        raise NoIntegerForm("its base may be negative")
    logarithm = Scaled.constant(np.log(x.values())) if x.is_constant else log(builder, x)
    return exp(builder, multiply(builder, logarithm, exponent), expected)


def unary(builder: Builder, name: str, x: Scaled, expected: Range) -> Scaled:
    """The scalar function `name`. Where its result has no bound, it saturates beyond `expected`."""
    match name:
        case "neg":
            return x.times(-1)
        case "abs":
            return absolute(builder, x)
        case "floor" | "ceil" | "round":
            return to_whole(builder, x, name)
        case "exp":
            return exp(builder, x, expected)
        case "expm1":
            return exp(builder, x, (0, expected[1] + 1)).plus(-1)
        case "log" | "log2" | "log10":
            return log(builder, x).times(1 / math.log({"log": math.e, "log2": 2, "log10": 10}[name]))
        case "log1p":
            return log(builder, x.plus(1))
        case "sqrt":
            return sqrt(builder, x)
        case "sigmoid":
            return sigmoid(builder, x)
        case "tanh":
            return sigmoid(builder, x.times(2)).times(2).plus(-1)
        case "erf":
            return _unit_routine(builder, "fixed_normal_cdf", x.times(math.sqrt(2))).times(2).plus(-1)
        case "silu":
            return multiply(builder, x, sigmoid(builder, x))
        case "gelu":
            return multiply(builder, x, _unit_routine(builder, "fixed_normal_cdf", x))
        case "gelu_tanh":
            return _gelu_tanh(builder, x)
        case "hard_swish":
            return multiply(builder, x, x.times(1 / 6).plus(0.5).clamped(0, 1))
    return interpolate(builder, x, FUNCTIONS[name].evaluate)


def _fits(function: Callable[[Array], Array], low: float, high: float, segments: int) -> bool:
    points = np.linspace(low, high, 8 * segments + 1)
    with np.errstate(all="ignore"):
        exact = function(points)
        error = np.abs(np.interp(points, points[::8], exact[::8]) - exact).max()
    return bool(np.isfinite(exact).all() and error <= 0.9 * TABLE_ERROR * np.abs(exact).max())


def interpolate(builder: Builder, x: Scaled, function: Callable[[Array], Array]) -> Scaled:
    """Straight lines between the entries of the smallest table that meets `TABLE_ERROR`. It saturates at its ends."""
    ranges = [overlap(x.bounds(), with_headroom(x.seen, 2)), *([x.seen] if x.seen else [])]
    choices = ((low, high, n) for low, high in ranges if low < high for n in _TABLE_SEGMENTS)
    found = next((choice for choice in choices if _fits(function, *choice)), None)
    if found is None:
        raise NoIntegerForm(f"no table of {_TABLE_SEGMENTS[-1]} entries follows it over its range")
    low, high, segments = found
    exact = function(np.linspace(low, high, segments + 1))
    grid = binary_grid(float(np.abs(exact).max()), FINE_BITS)
    entries = grid.nearest(exact)
    position = x.plus(-low).times(segments / (high - low)).clamped(0, segments - 2.0**-16)
    place = integers(requantize(builder, position, Grid.of(DType.I32, 2.0**-16)))
    index = builder.map(lambda q: shifted(q, -16), place)
    start = builder.take(builder.constant(entries[:-1], name="table"), index, 0)
    rise = builder.take(builder.constant(2 * np.diff(entries), name="slopes"), index, 0)
    value = builder.map(
        lambda q, start, rise: start + apply("mul_high", shifted(q & 0xFFFF, 15), rise), place, start, rise
    )
    return Scaled.on(grid, value, (int(entries.min()) - 1, int(entries.max())))


def hypot(builder: Builder, a: Scaled, b: Scaled) -> Scaled:
    """`large * sqrt(1 + (small / large) ** 2)`, since the squares themselves would need twice the bits."""
    (first, second), grid = together(builder, [absolute(builder, a), absolute(builder, b)])
    large, small = (builder.apply(pick, integers(first), integers(second)) for pick in ("max", "min"))
    ratio = Scaled.of(builder.map(lambda x, y: apply("fixed_divide", x, y, 30), small, large), 2.0**-30, 0, 2**30 + 64)
    limits = 0, max(first.terms[0].high, second.terms[0].high)
    return multiply(builder, Scaled.on(grid, large, limits), sqrt(builder, multiply(builder, ratio, ratio).plus(1)))
