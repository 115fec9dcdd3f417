"""Softmax and the other operators that scale the last axis by a sum over it."""

from __future__ import annotations

import functools

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.rounding import rounded_shift as shifted_array
from tilewright.core.scalar import Expr, apply, cast, clamp, select
from tilewright.frontend.tflite.fixed_point import (
    interpolated,
    inverse_root,
    logarithm,
    normalized,
    rescaled,
    rounded_shift,
)
from tilewright.frontend.tflite.registry import FLOAT, REAL, TfliteNode, operator
from tilewright.frontend.tflite.requantization import Destination, multiplied, steps
from tilewright.frontend.tflite.tables import exponential, interpolation_table, widened
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.composites import Group, Softmax
from tilewright.quantize.requantize import shifted

_SUM_BITS = 12
"""The integer bits of a sum of exponentials."""


def _gaps(b: Builder, x: Value, most: int, dtype: DType) -> Value:
    """Returns how far each element is below the largest of its row, up to `most`."""
    peak = b.named(b.reduce("max", x, [x.rank - 1]), "peak")
    return b.map(lambda x, peak: cast(apply("min", cast(peak, DType.I32) - cast(x, DType.I32), most), dtype), x, peak)


def _exponents(scale: float) -> tuple[Array, Array]:
    """Returns each gap of int8 in Q26, and its exponential in Q31, which is 0 if Q26 might not hold the gap."""
    expect(scale * 2**26 > 1, "its beta times the scale of its input is not positive, or is too small")
    exponents, radius = widened(-np.arange(256), scale, 5)
    return exponents, np.where(np.arange(256) <= radius, exponential(exponents, 26), 0)


def _sum_of_powers(b: Builder, powers: Value) -> Value:
    terms = b.map(lambda x: shifted(shifted(x, 1 - _SUM_BITS) + 1, -1), powers)
    return b.named(b.reduce("add", terms, [powers.rank - 1]), "total")


@operator("SOFTMAX", types=REAL)
def softmax(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    beta = node.option("beta")
    if not x.is_quantized:
        return b.add(Softmax(x.axis(-1)), b.map(lambda x: x * beta, x.value))
    expect(node.output.is_quantized, f"its result cannot be {node.output.dtype.value}")
    kernel = functools.partial(_softmax_of_bytes, node.output.dtype) if x.dtype is DType.I8 else _softmax_of_halves
    return b.add(Group(functools.partial(kernel, x.scale * beta), "softmax"), x.value)


def _softmax_of_bytes(dtype: DType, scale: float, b: Builder, x: Value) -> Value:
    table = _exponents(scale)[1]
    # The entries that are too small to change the sum or a result become one zero.
    table = np.append(table[shifted_array(table, _SUM_BITS) > 0], 0)[:256]
    powers = b.named(b.take(b.constant(table, DType.I32, "powers"), _gaps(b, x, len(table) - 1, DType.U8), 0), "powers")
    total, to = _sum_of_powers(b, powers), Destination.whole(dtype, int(dtype.lowest))

    def shift(total: Expr) -> Expr:
        return _SUM_BITS + 30 - dtype.bits - apply("sign_bits", total)

    def inverse(total: Expr) -> Expr:
        return select(shift(total) > 31, 0, apply("reciprocal_of_one_plus", normalized(total)))

    parts = powers, b.named(b.map(inverse, total), "inverse"), b.named(b.map(shift, total), "shift")
    return b.map(lambda *args: to.finish(apply("rescale_ties_up", *args)), *parts)


def _softmax_of_halves(scale: float, b: Builder, x: Value) -> Value:
    def read(table: Array, position: Value) -> Value:
        within = b.map(lambda x: clamp(x, 0, 65535), position)
        return interpolated(b, table, within, 7, lambda entry, rise: entry + shifted(rise + 64, -7))

    factor, exponentials = scale / (10 / 65535), interpolation_table(np.exp, 10 / 65535, 32767)
    powers = read(exponentials, b.map(lambda gap: multiplied(-gap, factor) + 65535, _gaps(b, x, 65535, DType.I32)))
    total = b.reduce("add", powers, [x.rank - 1])
    spare = b.apply("sign_bits", total)
    fraction = b.map(
        lambda x, spare: shifted(shifted(apply("shift_left", x, spare), -13) + 1, -1) - 65536, total, spare
    )
    inverse = read(interpolation_table(lambda x: 1 / (1 + x), 1 / 65535, -32768), fraction)

    def element(power: Expr, inverse: Expr, spare: Expr) -> Expr:
        return cast(clamp(shifted(apply("shift_right", power * inverse, 29 - spare) + 1, -1), 0, 32767), DType.I16)

    return b.map(element, powers, inverse, spare)


@operator("LOG_SOFTMAX", types=(*FLOAT, DType.I8))
def log_softmax(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    if not x.is_quantized:
        return b.add(Softmax(x.axis(-1), log=True), x.value)
    (exponents, powers), gaps = _exponents(x.scale), _gaps(b, x.value, 255, DType.U8)
    total = logarithm(b, _sum_of_powers(b, b.take(b.constant(powers, DType.I32, "powers"), gaps, 0)))
    # Every result below -16 saturates.
    table = b.constant(np.where(powers > 0, np.maximum(exponents, -17 << 26), -17 << 26), DType.I32, "exponents")
    to = Destination.whole(DType.I8, 127)
    return b.map(lambda x, total: to.finish(rounded_shift(x - total, 22)), b.take(table, gaps, 0), total)


@operator("L2_NORMALIZATION", types=(*FLOAT, DType.I8))
def l2_normalization(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    expect(not node.option("fused_activation_function"), "it cannot have a fused activation")
    values = b.map(lambda p: steps(p, x), x.value) if x.is_quantized else x.value
    total = b.reduce("add", b.map(lambda x: x * x, values), [x.axis(-1)])
    if not x.is_quantized:
        return b.apply("div", values, b.map(lambda total: apply("max", apply("sqrt", total), 1e-6), total))
    to = Destination.whole(DType.I8)
    return b.map(
        lambda x, multiplier, shift: to.finish(rescaled(x, multiplier, shift - 7)), values, *inverse_root(b, total)
    )
