"""Convolutions and products: in float, in integers, or hybrid, which quantizes a float input in each run."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Expr, apply, cast, clamp, select
from tilewright.frontend.tflite.requantization import INT32, Sums
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.quantized import rounded_away
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv
from tilewright.quantize.products import Product, multiply_accumulate
from tilewright.quantize.scaled import Grid, Scaled, compact


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    """`op(x, weights) + bias`. The bias and the scales of the weights broadcast to the result."""

    op: Conv | Contract
    x: Tensor
    weights: Tensor
    bias: Value | None = None
    scales: Array | None = None

    @property
    def product(self) -> Product:
        return Product(self.op, (self.x.shape, self.weights.shape))

    def in_float(self, b: Builder, is_asymmetric: bool = False) -> Value:
        """`is_asymmetric` says whether a hybrid layer gives its input a zero point."""
        if self.weights.dtype is DType.I8:
            result = self._hybrid(b, is_asymmetric)
        else:
            result = b.add(self.op, self.x.value, self.weights.value)
        return b.apply("add", result, self.bias) if self.bias else result

    def dequantized(self, b: Builder) -> Value:
        """A hybrid layer as a float layer, whose input is not quantized in each run."""
        sums = b.add(self.op, self.x.value, b.cast(self.weights.value, DType.F32))
        result = b.apply("mul", sums, b.constant(compact(self.scales), DType.F32, "scale"))
        return b.apply("add", result, self.bias) if self.bias else result

    def _hybrid(self, b: Builder, is_asymmetric: bool) -> Value:
        x = self.x.value
        rows = self.product.summed_axes(0)
        if is_asymmetric:
            low = b.map(lambda x: apply("min", x, 0), b.reduce("min", x, rows))
            span = b.map(lambda low, high: (apply("max", high, 0) - low) / 255, low, b.reduce("max", x, rows))
        else:
            span = b.map(lambda peak: peak / 127, b.reduce("max", b.apply("abs", x), rows))
        inverse = b.map(lambda span: select(span > 0, 1 / span, 1), span)

        def above_zero_point(x: Expr, inverse: Expr, lowest: Expr) -> Expr:
            return cast(clamp(rounded_away(x * inverse), lowest, lowest + 255), DType.I16)

        if is_asymmetric:
            lowest = b.map(lambda low, inverse: apply("round", low * inverse), low, inverse)
            quantized = b.map(above_zero_point, x, inverse, lowest)
        else:
            quantized = b.map(lambda x, inverse: cast(rounded_away(x * inverse), DType.I8), x, inverse)
        sums = b.add(replace(self.op, accumulator=DType.I32), quantized, self.weights.value)
        scales, places = b.constant(compact(self.scales), DType.F32, "scale"), self.product.places(0)
        span = b.reshape(span, (extent if axis in places else 1 for axis, extent in enumerate(sums.shape)))
        return b.map(lambda total, span, scale: cast(total, DType.F32) * (span * scale), sums, span, scales)

    def sums(self, b: Builder, is_wide: bool = False) -> Sums:
        """Returns the sums with the zero points taken out. Unless `is_wide`, they wrap at 32 bits."""
        x, weights = self.x, self.weights
        expect(weights.is_quantized, f"the weights are {weights.dtype.value}, but the input is {x.dtype.value}")
        expect(not self.bias or self.bias.dtype.is_integer, "the bias is not of integers, but the input is")
        if weights.value.constant is not None and not weights.zero_point:
            sums = self._with_symmetric_constants(b, weights.value.constant.astype(np.int64), is_wide)
        elif x.dtype is weights.dtype is DType.I8:
            sums = self._of_bytes(b)
        else:
            expect(not x.zero_point and not weights.zero_point, "an int16 operand needs zero points of 0")
            sums = Sums(
                b.add(replace(self.op, accumulator=DType.I64 if is_wide else DType.I32), x.value, weights.value)
            )
        if self.bias is None:
            return sums
        if self.bias.constant is not None:
            return replace(sums, bias=sums.bias + self.bias.constant.astype(np.int64))
        dtype = DType.I64 if is_wide else DType.I32
        return Sums(b.map(lambda x, y: cast(x, dtype) + cast(y, dtype), sums.value, self.bias), bias=sums.bias)

    def _with_symmetric_constants(self, b: Builder, weights: Array, is_wide: bool) -> Sums:
        x, product = self.x, self.product
        above, below = (
            product.in_result(1, part(weights, 0).sum(product.summed_axes(1), keepdims=True))
            for part in (np.maximum, np.minimum)
        )
        least, most = int(x.dtype.lowest), int(x.dtype.highest)
        low, high = above * least + below * most, above * most + below * least
        fits = low.min(initial=0) >= INT32[0] and high.max(initial=0) <= INT32[1]
        op = replace(self.op, accumulator=DType.I64 if is_wide and not fits else DType.I32)
        op = replace(op, pad_value=x.zero_point) if isinstance(op, Conv) else op
        return Sums(b.add(op, x.value, self.weights.value), low, high, -x.zero_point * (above + below))

    def _of_bytes(self, b: Builder) -> Sums:
        reach = 4 * 128 * 128 * self.product.depth
        expect(reach <= INT32[1], f"a sum of {self.product.depth:,} products could overflow 32 bits")
        pair = [Scaled.on(Grid.of(DType.I8, 1.0, x.zero_point), x.value) for x in (self.x, self.weights)]
        total = multiply_accumulate(b, self.product, pair)

        def combined(*parts: Expr) -> Expr:
            first, *others = (x * int(term.scale) for x, term in zip(parts, total.terms, strict=True))
            return sum(others, first)

        value = b.map(combined, *(term.value for term in total.terms))
        return Sums(value, -reach, reach, np.rint(total.offset).astype(np.int64))


def by_channel(b: Builder, bias: Tensor | None, channels: int, trailing: int = 0) -> Value | None:
    """Returns the bias, laid out for a result that has `trailing` axes after its channels."""
    if bias is None:
        return None
    expect(bias.value.type.size == channels, f"the bias {bias.value.type} does not fit {channels} channels")
    return b.reshape(bias.value, (channels, *[1] * trailing))


def weight_scales(weights: Tensor, axis: int, trailing: int = 0) -> Array | None:
    """Returns the scales of quantized weights, laid out as `by_channel` does."""
    return weights.scales(axis).reshape(-1, *[1] * trailing) if weights.is_quantized else None
