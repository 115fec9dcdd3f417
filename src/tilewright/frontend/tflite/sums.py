"""Adds two quantized tensors with TFLite Micro's bits.

It brings each operand to a common scale, and the sum to the result's, with two roundings each. An int8 sum has only
65,536 cases, so a far cheaper `(a * A + b * B + C) >> S` is used wherever it gives the same result in all of them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tilewright.core import scalar
from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Expr, Operand, cast, clamp
from tilewright.frontend.tflite.registry import Rounding
from tilewright.frontend.tflite.requantization import Destination, multiplied, rounded_once, steps
from tilewright.frontend.tflite.tables import BYTES
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.quantize.requantize import shifted
from tilewright.quantize.scaled import Term

_NUDGES = sorted(itertools.product(range(-2, 3), repeat=2), key=lambda pair: abs(pair[0]) + abs(pair[1]))


def aligned(x: Expr, tensor: Tensor, common_scale: float, bits: int) -> Expr:
    """Returns an element at the common scale, with `bits` fraction bits."""
    if tensor.scale * 2 == common_scale and bits:
        return shifted(steps(x, tensor), bits - 1)
    return multiplied(shifted(steps(x, tensor), bits), tensor.scale / common_scale)


def quantized_sum(
    b: Builder, pair: tuple[Tensor, Tensor], sign: int, scale: float, to: Destination, rounding: Rounding
) -> Value:
    """Returns the first tensor plus `sign` times the second, on a grid with this scale."""
    (left, right), bits = pair, 20 if to.dtype is DType.I8 else 15
    gains, common = (left.scale / scale, sign * right.scale / scale), 2 * max(left.scale, right.scale)
    if rounding == "single":
        ends = int(left.dtype.lowest), int(left.dtype.highest)
        terms = [Term(x.value, np.array(gain), *ends) for x, gain in zip(pair, gains, strict=True)]
        return rounded_once(b, terms, -gains[0] * left.zero_point - gains[1] * right.zero_point, to)

    def element(x: Expr, y: Expr) -> Expr:
        total = scalar.apply(
            "add" if sign > 0 else "sub", aligned(x, left, common, bits), aligned(y, right, common, bits)
        )
        return to.finish(multiplied(total, common / (scale * 2**bits)))

    exact = Elementwise(element(Operand(0, left.dtype), Operand(1, right.dtype)))
    every = BYTES.astype(np.int8)
    if to.dtype is not DType.I8 or not (plane := _plane(exact.evaluate(every[:, None], every)[0], gains, to)):
        return b.map(element, left.value, right.value)
    first, second, offset, shift = plane

    def shortcut(x: Expr, y: Expr) -> Expr:
        total = cast(x, DType.I32) * first + cast(y, DType.I32) * second + offset
        return cast(clamp(shifted(total, -shift), to.low, to.high), to.dtype)

    return b.map(shortcut, left.value, right.value)


def _plane(results: Array, gains: Sequence[float], to: Destination) -> tuple[int, int, int, int] | None:
    """Returns `A`, `B`, `C` and `S` if some give `results`, which has a row for each `a` and a column for each `b`."""
    shift = 31 - int(128 + 256 * sum(map(abs, gains))).bit_length()
    if shift < 1:
        return None
    floors = results.astype(np.int64) << shift
    # A saturated result bounds the sum on one side only.
    least = np.where(results > to.low, floors, -(1 << 40))
    most = np.where(results < to.high, floors + (1 << shift) - 1, 1 << 40)
    for nudges in _NUDGES:
        first, second = (round(gain * 2**shift) + nudge for gain, nudge in zip(gains, nudges, strict=True))
        totals = BYTES[:, None] * first + BYTES * second
        low, high = int((least - totals).max()), int((most - totals).min())
        offset = min(max(low, 0), high)
        if low <= high and abs(offset) + int(np.abs(totals).max()) < 1 << 31:
            return first, second, offset, shift
    return None
