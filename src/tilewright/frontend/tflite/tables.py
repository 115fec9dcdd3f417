"""Computes, at compile time, the tables that give TFLite Micro's results for its nonlinear functions.

Its kernels use gemmlowp's fixed-point arithmetic, whose steps are repeated here. "Qn" has n fraction bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.core.fixed_point import HIGHEST
from tilewright.core.rounding import doubled_reciprocal, reciprocal_of_one_plus, rounded_product, rounded_shift
from tilewright.frontend.tflite.requantization import f32, nearest, split_factor

BYTES = np.arange(-128, 128)


def q31(real: float) -> int:
    return round(real * 2**31)


def exponential(x: Array, fraction_bits: int) -> Any:
    """Returns `exp(x)` in Q31 for `x <= 0`: a Taylor series within a quarter, times a factor for each higher bit."""
    quarter = 1 << fraction_bits - 2
    within = (x & quarter - 1) - quarter
    t = (within << 31 - fraction_bits) + (1 << 28)  # The series is around -1/8.
    square = rounded_product(t, t)
    higher = rounded_shift(rounded_product(square, square), 2) + rounded_product(square, t)
    series = t + rounded_shift(rounded_product(higher, q31(1 / 3)) + square, 1)
    result = q31(math.exp(-1 / 8)) + rounded_product(q31(math.exp(-1 / 8)), series)
    for power in range(-2, 31 - fraction_bits):
        is_set = within - x & 1 << fraction_bits + power
        result = np.where(is_set, rounded_product(result, q31(math.exp(-(2.0**power)))), result)
    return np.where(x == 0, HIGHEST, result)


def widened(steps: Array, scale: float, integer_bits: int) -> tuple[Array, int]:
    """Returns the real values of `steps` with so many integer bits, and the most steps that those are sure to hold."""
    multiplier, exponent = map(int, split_factor(min(scale * 2.0 ** (31 - integer_bits), 2.0**31 - 1) / 4))
    exponent += 2
    radius = math.floor((2**integer_bits - 1) * 2.0 ** (31 - integer_bits - exponent))
    product = rounded_product(np.clip(steps, -radius, radius) << max(exponent, 0), multiplier)
    return rounded_shift(product, max(-exponent, 0)), radius


def logistic_bytes(steps: Array, scale: float) -> Array:
    x, radius = widened(steps, scale, 4)
    upper = reciprocal_of_one_plus(exponential(-np.abs(x), 27))
    result = rounded_shift(np.select([x > 0, x < 0], [upper, HIGHEST - upper], 1 << 30), 23) - 128
    return np.select([steps <= -radius, steps >= radius], [-128, 127], result)


def tanh_bytes(steps: Array, scale: float) -> Array:
    x, radius = widened(steps, scale, 4)
    size = np.minimum(4 * (doubled_reciprocal(exponential(-np.abs(x), 26)) - (1 << 29)), HIGHEST)
    return np.select([steps <= -radius, steps >= radius], [-128, 127], rounded_shift(np.sign(x) * size, 24))


def hard_swish_bytes(steps: Array, scale: float, output_scale: float) -> Array:
    """Returns the steps of the result, from arithmetic on int16."""

    def saturated(x: Array) -> Array:
        return np.clip(x, -(1 << 15), (1 << 15) - 1)

    def split(factor: Any) -> tuple[int, int]:
        multiplier, exponent = map(int, split_factor(factor))
        return min(multiplier + (1 << 15) >> 16, 0x7FFF), exponent

    x, fine = steps << 7, f32(scale) / f32(128)
    (multiplier, exponent), (gate_multiplier, gate_exponent) = (
        split(fine / f32(output_scale)),
        split(fine / f32(3 / 32768)),
    )
    gate = saturated(x << max(gate_exponent - 1, 0)) * gate_multiplier + (1 << 14) >> 15
    gate = saturated(2 * gate) if gate_exponent > 0 else rounded_shift(gate, -gate_exponent)
    product = (gate + (1 << 15) >> 1) * (x * multiplier + (1 << 14) >> 15)
    return np.asarray(rounded_shift(np.sign(product) * (np.abs(product) >> 15) << max(exponent, 0), max(-exponent, 0)))


def interpolation_table(function: Callable[[Array], Array], scale: float, zero_point: int) -> Array:
    """Returns 513 values in Q15 over the range of an int16, each moved by half the error at the next midpoint."""
    first, last = (f32(scale) * f32(end - zero_point) for end in (-32768, 32767))
    step, gain = (last - first) / f32(512), f32(65536) / (f32(2 / 65535) * f32(32767) - f32(2 / 65535) * f32(-32768))
    points = first + np.arange(513, dtype=f32) * step

    def scaled(x: Array) -> Array:
        return np.asarray(function(x).astype(f32) * gain)

    values = nearest(scaled(points[:-1])).astype(f32)
    error = nearest((scaled(points[1:]) + values) / f32(2)) - nearest(scaled(points[:-1] + step / f32(2)))
    table = np.append(values - nearest(error / 2), nearest(scaled(np.array(last))))
    return np.asarray(np.clip(table, -32768, 32767), int)


def sigmoid_table() -> Array:
    """Returns the sigmoid of `i / 24` in Q16 for `i` below 256, each moved by half the error at the next midpoint."""
    exact = 65536 / (1 + np.exp(-np.arange(511) / 48))
    error = exact[1::2] - (exact[:-1:2] + exact[2::2]) / 2
    return np.append(np.rint(exact[:-1:2] + error / 2), 65535).astype(int)
