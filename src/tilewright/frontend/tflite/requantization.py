"""Brings integer sums to the scale of the next tensor, with TFLite Micro's roundings.

    relu(0.0004 * (sum + bias[c]))   on an int8 grid with the zero point -128, becomes
    i8(min(max(rescale_ties_up(sum + bias[c], multiplier[c], shift[c]) - 128, -128), 127))

A real factor is a multiplier from 2**30 to 2**31 and a power of two. The product is rounded, and then the shift is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Expr, apply, cast, clamp
from tilewright.frontend.tflite.registry import Rounding, TfliteNode
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.frontend.tflite.thresholds import Staircase, fit_line
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import OperandError, Value, expect
from tilewright.quantize.requantize import integers, requantize, shifted
from tilewright.quantize.scaled import Grid, Scaled, Term, compact

ACTIVATIONS = {0: (-math.inf, math.inf), 1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
"""The fused activations by their numbers in the schema: none, RELU, RELU_N1_TO_1 and RELU6."""
INT32 = int(DType.I32.lowest), int(DType.I32.highest)
MOST_CHANNELS = 1 << 14
"""A line is fitted for no more channels than this, since each takes a few hundred tests."""
f32 = np.float32
"""TFLite Micro computes factors in float64, but limits and tables in float32, and its bits depend on that."""


@dataclass(frozen=True, slots=True)
class Destination:
    """The integers that a result is rounded to. `low` and `high` include the fused activation."""

    dtype: DType
    zero_point: int
    low: int
    high: int

    @staticmethod
    def whole(dtype: DType, zero_point: int = 0) -> Destination:
        return Destination(dtype, zero_point, int(dtype.lowest), int(dtype.highest))

    @staticmethod
    def of(tensor: Tensor, activation: int = 0) -> Destination:
        expect(tensor.dtype.is_integer and tensor.dtype.bits <= 32, f"its result cannot be {tensor.dtype.value}")
        dtype, zero = tensor.dtype, tensor.zero_point
        ends = (end if math.isinf(end) else nearest(f32(end) / f32(tensor.scale)) for end in limits_of(activation))
        return Destination(dtype, zero, *(int(np.clip(end + zero, dtype.lowest, dtype.highest)) for end in ends))

    def finish(self, steps: Expr) -> Expr:
        """Adds the zero point to a rounded result, and saturates."""
        return cast(clamp(steps + self.zero_point, self.low, self.high), self.dtype)


@dataclass(frozen=True, slots=True, eq=False)
class Sums:
    """The integers `value + bias`. The arrays broadcast to the value."""

    value: Value
    low: Array | int = INT32[0]
    """A proven bound on `value`, without the bias. So is `high`."""
    high: Array | int = INT32[1]
    bias: Array = field(default_factory=lambda: np.zeros((), np.int64))

    @staticmethod
    def of(x: Tensor) -> Sums:
        """Returns the steps of a tensor above its zero point."""
        return Sums(x.value, int(x.dtype.lowest), int(x.dtype.highest), np.array(-x.zero_point))


def limits_of(activation: int) -> tuple[float, float]:
    if activation not in ACTIVATIONS:
        raise OperandError(f"the fused activation number {activation} is not a ReLU, which is all that can be fused")
    return ACTIVATIONS[activation]


def activated(b: Builder, node: TfliteNode, x: Value) -> Value:
    """Applies the node's fused activation to floats, or to integers that have no scale."""
    low, high = limits_of(node.option("fused_activation_function"))
    x = b.map(lambda x: apply("max", x, low), x) if low > -math.inf else x
    return b.map(lambda x: apply("min", x, high), x) if high < math.inf else x


def nearest(x: Any) -> Any:
    """Rounds as C's `round` does, with ties away from zero."""
    wide = np.asarray(x, np.float64)
    return np.trunc(wide + np.copysign(0.5, wide))


def split_factor(factor: Any) -> tuple[Array, Array]:
    """Returns the multiplier and the exponent for which `factor = multiplier * 2**(exponent - 31)`."""
    factor = np.asarray(factor, np.float64)
    expect(bool((np.abs(factor) < 2.0**30).all()), "the scales of its tensors are too far apart")
    fraction, exponent = np.frexp(factor)
    multiplier = nearest(fraction * 2.0**31).astype(np.int64)
    carries = multiplier == 1 << 31
    multiplier, exponent = np.where(carries, 1 << 30, multiplier), exponent.astype(np.int64) + carries
    return np.where(exponent < -31, 0, multiplier), np.where(exponent < -31, 0, exponent)


def steps(x: Expr, tensor: Tensor) -> Expr:
    """Returns an element of `tensor` as int32, less its zero point."""
    return cast(x, DType.I32) - tensor.zero_point if tensor.zero_point else cast(x, DType.I32)


def multiplied(x: Expr, factor: Any) -> Expr:
    """Returns the int32 `x` times one real factor, rounded twice."""
    multiplier, exponent = map(int, split_factor(factor))
    if (multiplier, exponent) == (1 << 30, 1):
        return x
    return apply("rescale", shifted(x, max(exponent, 0)), multiplier, max(-exponent, 0))


def requantized(
    b: Builder, sums: Sums, factor: Any, to: Destination, rounding: Rounding, is_wide: bool = False
) -> Value:
    """Returns `sums * factor` at the destination. `is_wide` says that TFLite Micro takes these sums in 64 bits.

    The factor is real, or a pair of a multiplier and an exponent.
    """
    multiplier, exponent = map(np.asarray, factor if isinstance(factor, tuple) else split_factor(factor))
    expect(np.broadcast(sums.low, sums.bias, multiplier).size > 0, "its result has no channels")
    if is_wide:
        return _from_64_bits(b, sums, multiplier, exponent, to)
    if rounding == "single" and to.dtype.bits < 32:
        low, high = max(int(np.min(sums.low)), INT32[0] + 1), min(int(np.max(sums.high)), INT32[1])
        term = Term(sums.value, compact(multiplier * 2.0 ** (exponent - 31)), low, high)
        return rounded_once(b, [term], sums.bias * term.scale, to)
    # A clamp at the zero point hides which way the ties of negative results go.
    is_rectified = to.low >= to.zero_point or bool((sums.low + sums.bias >= 0).all())
    if is_rectified and (fitted := _by_one_line(b, sums, multiplier, exponent, to)):
        return fitted

    def element(x: Expr, bias: Expr, lift: Expr, multiplier: Expr, shift: Expr) -> Expr:
        lifted = apply("shift_left", cast(x, DType.I32) + bias, cast(lift, DType.I32))
        function = "rescale_ties_up" if is_rectified else "rescale"
        return to.finish(apply(function, lifted, multiplier, cast(shift, DType.I32)))

    return b.map(
        element,
        sums.value,
        _constant(b, sums.bias, DType.I32, "bias"),
        _constant(b, np.maximum(exponent, 0), DType.I8, "lift"),
        _constant(b, multiplier, DType.I32, "multiplier"),
        _constant(b, np.maximum(-exponent, 0), DType.I8, "shift"),
    )


def _by_one_line(b: Builder, sums: Sums, multiplier: Array, exponent: Array, to: Destination) -> Value | None:
    """Returns the same bytes by one `requantize`, if a line with the same steps is found."""
    arrays = np.broadcast_arrays(sums.low, sums.high, sums.bias, multiplier, -exponent)
    if to.dtype.bits > 8 or exponent.max() > 0 or multiplier.min() < 0 or arrays[0].size > MOST_CHANNELS:
        return None
    low, high, bias, factor, shift = (x.astype(np.int64).reshape(-1, 1) for x in arrays)
    if not (line := fit_line(Staircase(low, high, bias, factor, shift, to.zero_point, (to.low, to.high)))):
        return None

    def element(x: Expr, slope: Expr, offset: Expr) -> Expr:
        total = apply("requantize", cast(x, DType.I32), line.lift, slope, offset, line.shift)
        return cast(clamp(total, to.low, to.high), to.dtype)

    slope, offset = (x.reshape(arrays[0].shape) for x in (line.slope, line.offset))
    return b.map(
        element, sums.value, _constant(b, slope, DType.I32, "multiplier"), _constant(b, offset, DType.I32, "offset")
    )


def rounded_once(b: Builder, terms: Sequence[Term], offset: Any, to: Destination) -> Value:
    """Returns the sum of the terms and the offset, which count steps of the destination, as ONNX models get it."""
    shape = np.broadcast_shapes(*(term.value.shape for term in terms))
    total = Scaled(shape, tuple(terms)).plus(offset).clamped(to.low - to.zero_point, to.high - to.zero_point)
    return integers(requantize(b, total, Grid.of(to.dtype, 1.0, to.zero_point)))


def _from_64_bits(b: Builder, sums: Sums, multiplier: Array, exponent: Array, to: Destination) -> Value:
    """TFLite Micro cuts the multiplier to 16 bits here, and rounds once."""
    expect(bool((exponent < 15).all()), "the scales of its tensors are too far apart")

    def element(x: Expr, bias: Expr, multiplier: Expr, shift: Expr) -> Expr:
        product = (cast(x, DType.I64) + cast(bias, DType.I64)) * cast(multiplier, DType.I64)
        return to.finish(cast(shifted(apply("shift_right", product, cast(shift, DType.I64)) + 1, -1), DType.I32))

    is_small = bool((np.abs(sums.bias) < INT32[1]).all())
    return b.map(
        element,
        sums.value,
        _constant(b, sums.bias, DType.I32 if is_small else DType.I64, "bias"),
        _constant(b, np.minimum(multiplier + (1 << 15) >> 16, 0x7FFF), DType.I16, "multiplier"),
        _constant(b, 14 - exponent, DType.I8, "shift"),
    )


def _constant(b: Builder, values: Any, dtype: DType, role: str) -> Value:
    return b.constant(np.array(compact(np.asarray(values).astype(dtype.numpy))), name=role)
