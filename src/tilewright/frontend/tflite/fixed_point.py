"""TFLite Micro's nonlinear functions of integers, as nodes of the graph. "Qn" is a number with n fraction bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.fixed_point import HIGHEST
from tilewright.core.scalar import Expr, apply, cast, select
from tilewright.frontend.tflite.tables import BYTES, q31, sigmoid_table
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.quantized import flipped
from tilewright.quantize.requantize import shifted


def product(a: Expr, b: Expr | int) -> Expr:
    """Returns `a * b / 2**31`, rounded."""
    return apply("rescale_ties_up", a, b, 0)


def rounded_shift(x: Expr, shift: int) -> Expr:
    """Returns `x / 2**shift` with ties away from zero, for an `x` that is not near the highest value."""
    return shifted(x + shifted(x, 1 - x.dtype.bits) + (1 << shift - 1), -shift)


def saturating_shift(x: Expr, shift: Expr | int) -> Expr:
    """Shifts an `x` that is not negative to the left."""
    return select(apply("sign_bits", x) < shift, HIGHEST, apply("shift_left", x, shift))


def rescaled(x: Expr, multiplier: Expr | int, shift: Expr) -> Expr:
    """Applies `rescale` with a shift to the right of any size, which may be negative."""
    result = apply("rescale", apply("shift_left", x, apply("max", -shift, 0)), multiplier, apply("max", shift, 0))
    return select(shift > 31, 0, result)


def normalized(x: Expr) -> Expr:
    """Returns the bits of a positive `x` after its leading one, as a fraction in Q31."""
    return apply("shift_left", x, apply("sign_bits", x) + 1) & HIGHEST


def looked_up(b: Builder, x: Value, table: Array) -> Value:
    """Returns the entry for each int8, from a table that starts at -128."""
    return b.take(b.constant(np.clip(table, -128, 127), DType.I8, "table"), b.map(flipped, x), 0)


def tabulated(b: Builder, x: Value, function: Callable[[Value], Value]) -> Value:
    """Applies an elementwise function to int16, or else at compile time to every int8."""
    if x.dtype is not DType.I8:
        return function(x)
    table = function(b.constant(BYTES, DType.I8)).constant
    assert table is not None
    return looked_up(b, x, table)


def interpolated(
    b: Builder, table: Array, position: Value, bits: int, finish: Callable[..., Expr], *more: Value
) -> Value:
    """Returns `finish(entry, rise, *more)`, where `rise` is towards the next entry and has `bits` fraction bits."""
    index = b.map(lambda x: cast(shifted(x, -bits), DType.I16), position)
    entries = b.take(b.constant(table, DType.I16 if table.max() < 1 << 15 else DType.U16, "table"), index, 0)
    slopes = b.take(b.constant(np.diff(table, append=table[-1]), DType.I16, "slopes"), index, 0)

    def element(entry: Expr, slope: Expr, position: Expr, *others: Expr) -> Expr:
        return finish(cast(entry, DType.I32), cast(slope, DType.I32) * (position & (1 << bits) - 1), *others)

    return b.map(element, entries, slopes, position, *more)


def sigmoid_of_halves(b: Builder, x: Value, multiplier: int, shift: int, is_tanh: bool) -> Value:
    """Returns the sigmoid or tanh of int16 in Q15. `x * multiplier >> shift` counts steps of `1 / (3 * 4096)`."""
    bits, table = 8 if is_tanh else 9, sigmoid_table()
    scaled = b.map(lambda x: shifted(cast(x, DType.I32) * multiplier + (1 << shift >> 1), -shift), x)
    position = b.map(lambda x: apply("min", apply("abs", x), 255 << bits), scaled)

    def finish(entry: Expr, rise: Expr, x: Expr) -> Expr:
        upper = shifted(entry, bits) + rise
        if is_tanh:
            return cast(shifted(select(x >= 0, upper - (1 << 23), (1 << 23) - 1 - upper) + (1 << 7), -8), DType.I16)
        upper = apply("min", upper, 0x7FFF << 10)
        return cast(shifted(select(x >= 0, upper, (1 << 25) - 1 - upper) + (1 << 9), -10), DType.I16)

    return interpolated(b, table, position, bits, finish, scaled)


def inverse_root(b: Builder, x: Value) -> tuple[Value, Value]:
    """Returns a multiplier and a shift to the right that stand for `1 / sqrt(x)`. An `x` below 1 counts as 1."""
    pairs = b.map(lambda x: shifted(apply("sign_bits", apply("max", x, 2)), -1) - 1, x)

    def halved(x: Expr, pairs: Expr) -> Expr:
        within = select(pairs < 0, shifted(x, -2), apply("shift_left", apply("max", x, 2), 2 * pairs))
        return shifted(shifted(within, -1) + 1, -1)

    half, estimate = b.map(halved, x, pairs), b.constant(1 << 28, DType.I32)
    for _ in range(5):  # Newton's iteration, in Q28.
        cube = b.map(lambda x: saturating_shift(product(product(x, x), x), 6), estimate)
        estimate = b.map(lambda x, cube, half: (product(x, 3 << 27) - product(half, cube)) * 8, estimate, cube, half)

    def multiplier(x: Expr, estimate: Expr, pairs: Expr) -> Expr:
        root = apply("shift_left", product(estimate, q31(math.sqrt(0.5))), apply("max", pairs - 11, 0))
        return select(x > 1, root, HIGHEST)

    return b.map(multiplier, x, estimate, pairs), b.map(lambda pairs: apply("max", 11 - pairs, 0), pairs)


def logarithm(b: Builder, x: Value) -> Value:
    """Returns `log(x)` in Q26 for `x >= 1` in Q19: a rational function of the mantissa, near `2**-0.25`."""
    root, fourth = q31(math.sqrt(0.5)), 2**0.25
    centre = q31(1 / fourth)
    first, second = b.apply("sign_bits", x), b.map(lambda x: apply("sign_bits", product(x, root)), x)

    def mantissa(x: Expr, first: Expr, second: Expr) -> Expr:
        lowered = saturating_shift(product(apply("shift_left", x, first), root), 1)
        return apply("min", lowered, saturating_shift(x, second))

    def fraction(r: Expr, q: Expr, square: Expr) -> Expr:
        return product(q, r) + product(product(q, square), q31(11 / 240 * fourth))

    def denominator(r: Expr, q: Expr, square: Expr) -> Expr:
        mean = shifted(r, -1) + (centre + 1) // 2
        inner = q + product(square, q31(fourth / 20)) + q31(2 / fourth - fourth)
        return apply("reciprocal_of_one_plus", product(mean, inner) + product(q, q31(fourth / 4)))

    def total(first: Expr, second: Expr, above: Expr, below: Expr) -> Expr:
        exponent = apply("max", (11 - first) * (1 << 25) + (1 << 23), (12 - second) * (1 << 25) - (1 << 23))
        return (product(exponent, q31(math.log(2))) + product(rounded_shift(above, 6), below)) * 2

    r = b.map(mantissa, x, first, second)
    q = b.map(lambda r: (r - centre) * 2, r)
    parts: Any = r, q, b.map(lambda q: product(q, q), q)
    return b.map(total, first, second, b.map(fraction, *parts), b.map(denominator, *parts))
