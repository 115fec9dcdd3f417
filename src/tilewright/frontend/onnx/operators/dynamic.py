"""What ONNX Runtime makes of a dynamically quantized model: integer products whose scales are found at run time."""

from __future__ import annotations

from tilewright.core.scalar import select
from tilewright.frontend.bodies import row_at
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.operators.fused_layers import add_bias
from tilewright.frontend.onnx.operators.quantized import quantize_dynamically, scaled_product
from tilewright.frontend.onnx.operators.recurrent import Product, recurrent_layer
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect


@operator("com.microsoft::MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: Builder, node: OnnxNode, left: Value, right: Value, left_scale: Value, right_scale: Value, *others: Value | None
) -> Value:
    left_zero, right_zero, bias = (*others, None, None, None)[:3]
    return add_bias(b, scaled_product(b, left, left_scale, left_zero, right, right_scale, right_zero), bias)


@operator("com.microsoft::DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: Builder,
    node: OnnxNode,
    x: Value,
    weights: Value,
    scale: Value,
    zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    return add_bias(b, scaled_product(b, *quantize_dynamically(b, x), weights, scale, zero_point), bias)


def _dynamic_product(scale: Value, zero_point: Value) -> Product:
    def product(b: Builder, x: Value, weights: Value) -> Value:
        return scaled_product(b, *quantize_dynamically(b, x), b.transpose(weights, (1, 0)), scale, zero_point)

    return product


@operator("com.microsoft::DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    b: Builder, node: OnnxNode, x: Value, weights: Value, recurrence: Value, *others: Value | None
) -> list[Value]:
    """The input is quantized once over all its steps, and the hidden state anew at each step."""
    expect(x.rank == weights.rank == recurrence.rank == 3, "the input and the weights must have 3 axes")
    lengths, parameters = others[1], [parameter for parameter in others[5:] if parameter]
    fits = all(parameter.shape in (weights.shape[:1], weights.shape[::2]) for parameter in parameters)
    expect(fits, "a scale or zero point must have one entry for each direction, or for each column of each")
    if lengths:
        # Steps past the longest sequence are not read, so they must not widen the range.
        longest = b.reduce("max", lengths, range(lengths.rank), keep=False)
        steps = b.positions(x.shape[0], 0, 3, lengths.dtype)
        x = b.map(lambda step, longest, x: select(step < longest, x, 0), steps, longest, x)

    def products(direction: Value) -> tuple[Product, Product]:
        own = [row_at(b, parameter, direction) for parameter in parameters]
        return _dynamic_product(*own[:2]), _dynamic_product(*own[2:])

    transposed = [b.transpose(matrices, (0, 2, 1)) for matrices in (weights, recurrence)]
    return recurrent_layer(b, node, "LSTM", [x, *transposed, *others[:5]], products)
