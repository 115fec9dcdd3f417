"""Operators that change the type or the scale of a tensor."""

from __future__ import annotations

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.frontend.tflite.registry import REAL, TfliteNode, operator
from tilewright.frontend.tflite.requantization import Destination, Sums, requantized
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.quantized import Dequantize, Quantize


@operator("CAST")
def cast_elements(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    return b.cast(x.as_stored(b), DType.U8 if node.output.is_flipped else node.output.dtype)


@operator("QUANTIZE", types=(*REAL, DType.I32))
def quantize(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    result, to = node.output, Destination.of(node.output)
    if x.dtype is DType.F32:
        scale, zero_point = (
            b.constant(result.scale, x.dtype, "scale"),
            b.constant(to.zero_point, to.dtype, "zero_point"),
        )
        return b.add(Quantize(ties_away=True), x.value, scale, zero_point)
    if (x.dtype, x.scale, x.zero_point) == (result.dtype, result.scale, result.zero_point):
        return x.value
    return requantized(b, Sums.of(x), x.scale / result.scale, to, node.rounding)


def on_output_grid(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    """Returns the operand of an operator that does not rescale. TFLite Micro refuses one that is on another grid."""
    result = node.output
    if not (x.is_quantized and x.quantization and result.quantization):
        return x.value
    is_same = abs(x.scale - result.scale) <= 1e-6 and x.zero_point == result.zero_point
    return x.value if is_same else quantize(b, node, x)


@operator("DEQUANTIZE", types=(DType.F16, DType.I8, DType.I16))
def dequantize(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    return b.cast(x.value, DType.F32) if x.dtype is DType.F16 else dequantized(b, x)


def dequantized(b: Builder, x: Tensor) -> Value:
    axis = (x.quantization and x.quantization.axis) or 0
    expect(axis == 0 or 0 < axis < x.rank, f"the scales of {x.value.name!r} are along an axis that it lacks")
    scales = x.scales(axis) if x.rank else np.array(x.scale)
    scale = b.constant(scales.reshape((-1, *[1] * (x.rank - axis - 1)) if scales.size > 1 else ()), DType.F32, "scale")
    operands = x.value, scale, b.constant(x.zero_point, x.dtype, "zero_point")
    return b.add(Dequantize(), *operands) if x.value.constant is None else b.map(Dequantize().element, *operands)
