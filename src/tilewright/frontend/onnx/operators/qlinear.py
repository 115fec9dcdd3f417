"""The operators that ONNX Runtime's static quantizer writes where ONNX has no QLinear form.

Each is imported as its float operator between Dequantize and Quantize, as the standard ones are.
"""

from __future__ import annotations

import numpy as np

from tilewright.frontend.onnx.delegation import on_channels_first, standard
from tilewright.frontend.onnx.node import OnnxNode, single
from tilewright.frontend.onnx.operators.quantized import dequantize, for_each_column, quantized_result, real_values
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same

_BINARY = ("Add", "Mul")
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "ReduceMean", "GlobalAveragePool", "AveragePool")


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
def qlinear_conv(b: Builder, node: OnnxNode, x: Value, *others: Value | None) -> Value:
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
