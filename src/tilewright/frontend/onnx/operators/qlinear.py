"""The QLinear operators of ONNX, and those that ONNX Runtime's static quantizer adds.

With constant scales, each is imported as its float operator between Dequantize and Quantize. That is how a QDQ model
says the same thing, so one pass turns both into integer code.
"""

from __future__ import annotations

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.frontend.onnx.delegation import on_channels_first, standard
from tilewright.frontend.onnx.node import OnnxNode, along, single
from tilewright.frontend.onnx.operators.convolution import add_channel_bias, conv_window
from tilewright.frontend.onnx.operators.quantized import (
    conv_integer,
    dequantize,
    for_each_column,
    for_each_filter,
    for_each_row,
    integer_product,
    quantize,
    real_values,
)
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same
from tilewright.graph.ops.windows import Conv

_BINARY = ("Add", "Mul")
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "ReduceMean", "GlobalAveragePool", "AveragePool")


def _all_constant(*values: Value) -> bool:
    return all(value.constant is not None for value in values)


def quantized_result(b: Builder, y: Value, scale: Value, zero_point: Value) -> Value:
    return quantize(b, y, single(b, b.cast(scale, y.dtype), "the scale"), single(b, zero_point, "the zero point"))


@operator("QLinearMatMul")
def qlinear_matmul(b: Builder, node: OnnxNode, *operands: Value) -> Value:
    left, left_scale, left_zero, right, right_scale, right_zero, y_scale, y_zero = operands
    left_scale, right_scale = b.cast(left_scale, DType.F32), b.cast(right_scale, DType.F32)
    if not _all_constant(left_scale, left_zero, right_scale, right_zero, y_scale, y_zero):
        product = integer_product(b, left, right, left_zero, right_zero, (left_scale, right_scale))
        return quantized_result(b, product, y_scale, y_zero)
    left = dequantize(b, left, *(for_each_row(b, x, left) for x in (left_scale, left_zero)))
    right = dequantize(b, right, *(for_each_column(b, x, right) for x in (right_scale, right_zero)))
    return quantized_result(b, b.matmul(left, right), y_scale, y_zero)


@operator("QLinearConv")
def qlinear_conv(b: Builder, node: OnnxNode, *operands: Value) -> Value:
    x, x_scale, x_zero, kernel, kernel_scale, kernel_zero, y_scale, y_zero, bias = (*operands, None)[:9]
    assert x and x_scale and x_zero and kernel and kernel_scale and kernel_zero and y_scale and y_zero
    x_scale = single(b, x_scale, "the input's scale")
    scale = b.apply("mul", x_scale, for_each_filter(b, kernel_scale, kernel, 1))
    if not _all_constant(x_scale, x_zero, kernel_scale, kernel_zero, y_scale, y_zero):
        total = add_channel_bias(b, conv_integer(b, node, x, kernel, x_zero, kernel_zero), bias)
        return quantized_result(b, dequantize(b, total, scale, None), y_scale, y_zero)
    x = dequantize(b, x, x_scale, single(b, x_zero, "the input's zero point"))
    kernel = dequantize(b, kernel, *(for_each_filter(b, p, kernel, 0) for p in (kernel_scale, kernel_zero)))
    total = b.add(Conv(conv_window(node, x, kernel), node.integer("group")), x, kernel)
    if bias:
        expect_same(bias.shape, kernel.shape[:1], f"the bias {bias.type} does not fit {kernel.shape[0]} channels")
        total = b.apply("add", total, dequantize(b, along(b, bias, 1, total.rank), scale, None))
    return quantized_result(b, total, y_scale, y_zero)


@operator(*(f"com.microsoft::QLinear{name}" for name in _BINARY + _UNARY))
def qlinear(b: Builder, node: OnnxNode, *operands: Value | None) -> Value:
    op_type = node.op_type.removeprefix("QLinear")
    count = 6 if op_type in _BINARY else 3
    source, scale, zero_point = operands[0], *(*operands, None)[count : count + 2]
    assert source and scale

    def layer(first: Value) -> Value:
        inputs = [real_values(b, first, *operands[1:3])]
        if op_type in _BINARY:
            inputs.append(real_values(b, *operands[3:6]))
        y = standard(b, node, op_type, *inputs, opset=node.integer("opset", 13))
        return quantized_result(b, y, scale, zero_point or b.constant(0, first.dtype))

    return on_channels_first(b, node.flag("channels_last"), layer, source)


@operator("com.microsoft::QLinearConv")
def runtime_qlinear_conv(b: Builder, node: OnnxNode, x: Value, *others: Value | None) -> Value:
    return on_channels_first(b, node.flag("channels_last"), lambda x: standard(b, node, "QLinearConv", x, *others), x)


@operator("com.microsoft::QLinearConcat")
def qlinear_concat(b: Builder, node: OnnxNode, scale: Value, zero_point: Value, *operands: Value) -> Value:
    expect(len(operands) % 3 == 0, "it takes a scale, a zero point and then groups of three")
    parts = [real_values(b, *operands[first : first + 3]) for first in range(0, len(operands), 3)]
    return quantized_result(b, b.concat(parts, node.axis(parts[0].rank)), scale, zero_point)


@operator("com.microsoft::QLinearWhere")
def qlinear_where(b: Builder, node: OnnxNode, condition: Value, *operands: Value) -> Value:
    chosen = standard(b, node, "Where", condition, real_values(b, *operands[:3]), real_values(b, *operands[3:6]))
    return quantized_result(b, chosen, *operands[6:])


@operator("com.microsoft::QGemm")
def qgemm(b: Builder, node: OnnxNode, *operands: Value | None) -> Value:
    left, left_scale, left_zero, right, scale, zero_point, bias, y_scale, y_zero = (*operands, *[None] * 3)[:9]
    assert left and left_scale and right and scale and zero_point
    expect(left.rank == right.rank == 2, f"{left.type} and {right.type} must be matrices")
    expect(y_scale is not None or y_zero is None, "the input 'y_zero_point' needs a 'y_scale'")
    left = b.transpose(left, (1, 0)) if node.flag("transA") else left
    right = b.transpose(right, (1, 0)) if node.flag("transB") else right
    scale = for_each_column(b, scale, right)
    weights = dequantize(b, right, scale, for_each_column(b, zero_point, right))
    product = total = b.matmul(real_values(b, left, left_scale, left_zero), weights)
    if bias:
        steps = b.apply("mul", single(b, left_scale, "a scale"), scale)
        shaped = b.broadcast(bias, np.broadcast_shapes(bias.shape, steps.shape))
        total = b.apply("add", product, dequantize(b, shaped, steps, None))
        expect_same(total.shape, product.shape, f"the bias does not broadcast to {product.type}")
    total = b.map(lambda x: x * node.number("alpha"), total)
    return quantized_result(b, total, y_scale, y_zero or b.constant(0, left.dtype)) if y_scale else total
