"""Conversions between floats and the integers that stand for them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tilewright.core import scalar
from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Expr, Operand, apply, cast
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import TensorType, Value, expect, expect_same
from tilewright.graph.ops.composites import Composite
from tilewright.graph.ops.elementwise import Elementwise, broadcast_shapes


@dataclass(frozen=True)
class Conversion(Composite):
    """Takes the data, and a scale and a zero point that broadcast to it."""

    input_names = "input", "scale", "zero_point"

    def element(self, x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        raise NotImplementedError

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        data, scale, zero_point = inputs
        expect(scale.dtype.is_float, f"the scale must be a float, not {scale.dtype}")
        expect(zero_point.dtype.is_integer, f"the zero point must be an integer, not {zero_point.dtype}")
        expect_same(broadcast_shapes(x.shape for x in inputs), data.shape, f"the scale {scale} does not fit {data}")
        result = self.element(*(Operand(position, x.dtype) for position, x in enumerate(inputs)))
        return (TensorType(result.dtype, data.shape),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        operands = (Operand(position, DType.of(x.dtype)) for position, x in enumerate(inputs))
        return Elementwise(self.element(*operands)).evaluate(*inputs)

    def expand(self, builder: Builder, *inputs: Value) -> tuple[Value, ...]:
        return (builder.map(self.element, *inputs),)


@dataclass(frozen=True)
class Quantize(Conversion):
    """`saturate(round(x / scale) + zero_point)` in the zero point's type. Ties go to even, and NaN gives 0."""

    ties_away: bool = False
    """Whether ties go away from zero instead, as in TensorFlow Lite. NaN then gives the zero point."""

    def element(self, x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        quotient = cast(x, scale.dtype) / scale
        steps = cast(rounded_away(quotient) if self.ties_away else apply("round", quotient), scale.dtype.arithmetic)
        return cast(_shifted(steps, "add", zero_point), zero_point.dtype)


def rounded_away(x: Expr) -> Expr:
    """Returns the float32 `x` rounded with ties away from zero, and saturated to the range of int32."""
    # With a whole half, the sum for the largest float below 0.5 would round up to 1.
    half = 0.5 - 2.0**-25
    return cast(cast(x + scalar.select(x < 0, scalar.Const(-half, x.dtype), half), DType.I32), x.dtype)


@dataclass(frozen=True)
class Dequantize(Conversion):
    """`(q - zero_point) * scale` in the scale's type. Not folded, so that quantized weights stay integers."""

    folds: ClassVar[bool] = False

    def element(self, x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        expect(x.dtype is zero_point.dtype, f"the zero point is {zero_point.dtype}, but the input is {x.dtype}")
        working = scale.dtype.arithmetic
        return cast(_shifted(cast(x, working), "sub", zero_point) * cast(scale, working), scale.dtype)


def _shifted(x: Expr, function: str, zero_point: Expr) -> Expr:
    if isinstance(zero_point, scalar.Const) and zero_point.value == 0:
        return x
    return apply(function, x, cast(zero_point, x.dtype))


_OTHER_SIGN = {DType.U8: DType.I8, DType.I8: DType.U8, DType.U16: DType.I16, DType.I16: DType.U16}


def flipped(x: Expr) -> Expr:
    """Converts to the type of the other sign, keeping the order: 0 to 255 become -128 to 127, and back."""
    top = x.dtype.lowest or 1 << (x.dtype.bits - 1)
    return cast(apply("bit_xor", x, top), _OTHER_SIGN[x.dtype])


def signed(builder: Builder, value: Value) -> Value:
    """Kernels take only signed operands. Flipping a tensor and its zero point together keeps their difference."""
    return builder.map(flipped, value) if value.dtype in (DType.U8, DType.U16) else value
