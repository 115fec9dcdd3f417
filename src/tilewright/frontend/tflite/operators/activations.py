"""Elementwise functions of one operand."""

from __future__ import annotations

import math

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, clamp, select
from tilewright.frontend.tflite import tables
from tilewright.frontend.tflite.fixed_point import inverse_root, looked_up, rescaled, sigmoid_of_halves, tabulated
from tilewright.frontend.tflite.registry import FLOAT, REAL, TfliteNode, operator
from tilewright.frontend.tflite.requantization import Destination, f32, multiplied, nearest, steps
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import Check


@operator("CEIL", "COS", "EXP", "FLOOR", "LOG", "NEG", "ROUND", "SIN", "SQRT", types=FLOAT)
def of_floats(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    return b.apply(node.operator.lower(), x.value)


@operator("SQUARE", types=FLOAT)
def square(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    return b.map(lambda x: x * x, x.value)


@operator("LOGICAL_NOT", types=(DType.BOOL,))
def logical_not(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    return b.apply("not", x.value)


@operator("ABS", types=REAL)
def absolute(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    if not x.quantization:
        return b.apply("abs", x.value)
    to, factor = Destination.of(node.output), x.scale / node.output.scale
    return b.map(lambda p: to.finish(multiplied(apply("abs", steps(p, x)), factor)), x.value)


@operator("RELU", types=REAL)
def relu(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    if not x.is_quantized:
        return b.map(lambda x: apply("max", x, 0), x.value)
    to, factor = Destination.of(node.output, 1), x.scale / node.output.scale
    return b.map(lambda p: to.finish(multiplied(steps(p, x), factor)), x.value)


@operator("RELU6", types=REAL)
def relu6(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    """TFLite Micro clamps on the grid of the input, whatever that of the output is."""
    low, high = ((to := Destination.of(x, 3)).low, to.high) if x.is_quantized else (0, 6)
    return b.map(lambda x: clamp(x, low, high), x.value)


@operator("LEAKY_RELU", types=REAL)
def leaky_relu(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    alpha = node.option("alpha")
    if not x.is_quantized:
        return b.map(lambda x: select(x > 0, x, x * alpha), x.value)
    to, scale, output_scale = Destination.of(node.output), x.scale, node.output.scale

    def element(p: Expr) -> Expr:
        above, below = (multiplied(steps(p, x), gain / output_scale) for gain in (scale, scale * alpha))
        return to.finish(select(steps(p, x) >= 0, above, below))

    return b.map(element, x.value)


@operator("PRELU", types=REAL)
def parametric_relu(b: Builder, node: TfliteNode, x: Tensor, alpha: Tensor) -> Value:
    if not x.is_quantized:
        return b.map(lambda x, alpha: select(x >= 0, x, x * alpha), x.value, alpha.value)
    to, output_scale = Destination.of(node.output), node.output.scale

    def element(p: Expr, slope: Expr) -> Expr:
        below = multiplied(steps(p, x) * steps(slope, alpha), x.scale * alpha.scale / output_scale)
        return to.finish(select(steps(p, x) >= 0, multiplied(steps(p, x), x.scale / output_scale), below))

    return b.map(element, x.value, alpha.value)


@operator("ELU", types=(*FLOAT, DType.I8))
def elu(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    if not x.is_quantized:
        return b.map(lambda x: select(x < 0, apply("expm1", x), x), x.value)
    reals = f32(x.scale) * (tables.BYTES - x.zero_point).astype(f32)
    results = np.where(reals < 0, np.exp(np.minimum(reals, 0), dtype=np.float64).astype(f32) - f32(1), reals)
    return looked_up(b, x.value, nearest(results * (f32(1) / f32(node.output.scale))) + node.output.zero_point)


@operator("HARD_SWISH", types=(*FLOAT, DType.I8))
def hard_swish(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    if not x.is_quantized:
        return b.apply("hard_swish", x.value)
    results = tables.hard_swish_bytes(tables.BYTES - x.zero_point, x.scale, node.output.scale)
    return looked_up(b, x.value, results + node.output.zero_point)


@operator("LOGISTIC", "TANH", types=REAL)
def sigmoid(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    is_tanh = node.operator == "TANH"
    if not x.is_quantized:
        return b.apply("tanh" if is_tanh else "sigmoid", x.value)
    if x.dtype is DType.I8:
        function = tables.tanh_bytes if is_tanh else tables.logistic_bytes
        return looked_up(b, x.value, function(tables.BYTES - x.zero_point, x.scale))
    expect(not x.zero_point and x.scale < 2, "an int16 input needs a zero point of 0, and a scale below 2")
    power = math.log2(x.scale) + 12
    if abs(power - round(power)) < 1e-3 and round(power) in ((0, 1) if is_tanh else (0,)):
        return sigmoid_of_halves(b, x.value, 3 << round(power), 0, is_tanh)
    shift = next((shift for shift in range(31) if x.scale * 3 * 2 ** (12 + shift) > 32767 / 2), 30)
    return sigmoid_of_halves(b, x.value, int(x.scale * 3 * 2 ** (12 + shift)), shift, is_tanh)


@operator("RSQRT", types=REAL)
def reciprocal_root(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    if not x.is_quantized:
        return b.map(lambda x: 1 / apply("sqrt", x), x.value)
    to, factor = Destination.of(node.output), 1 / (math.sqrt(x.scale) * node.output.scale)

    def element(size: Expr, multiplier: Expr, shift: Expr) -> Expr:
        root = rescaled(cast(size > 0, DType.I32), multiplier, shift - 20)
        return select(size > 0, to.finish(multiplied(root, factor / 2**20)), to.high)

    def function(values: Value) -> Value:
        sizes = b.map(lambda p: steps(p, x), values)
        return b.map(element, sizes, *inverse_root(b, sizes))

    valid = b.map(lambda p: p >= x.zero_point, x.value)
    checked = (
        x.value if x.zero_point == x.dtype.lowest else b.add(Check("the input of RSQRT is negative"), x.value, valid)
    )
    return tabulated(b, checked, function)
