"""Convolutions and products of matrices."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.frontend.decompositions import channels_last
from tilewright.frontend.limits import check_shape
from tilewright.frontend.tflite.linear import Linear, by_channel, weight_scales
from tilewright.frontend.tflite.operators.conversions import dequantized
from tilewright.frontend.tflite.registry import REAL, TfliteNode, operator
from tilewright.frontend.tflite.requantization import Destination, activated, requantized
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.frontend.tflite.windows import as_image, window_of
from tilewright.frontend.transposed import Cells, by_phases, for_each_phase
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.elementwise import broadcast_shapes
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv, Window

_INT32 = 2
"""The number of that element type in the schema."""


def _finished(b: Builder, node: TfliteNode, layer: Linear, is_asymmetric: bool = False) -> Value:
    """Returns the layer's result after its activation."""
    x, result = layer.x, node.output
    if not x.is_quantized and layer.weights.is_quantized and node.is_requantized:
        return activated(b, node, layer.dequantized(b))
    if not x.is_quantized:
        return activated(b, node, layer.in_float(b, is_asymmetric))
    has_narrow_bias = layer.bias.dtype is DType.I32 if layer.bias else node.option("quantized_bias_type") == _INT32
    is_wide = x.dtype is DType.I16 and not (has_narrow_bias and node.operator in ("CONV_2D", "FULLY_CONNECTED"))
    sums = layer.sums(b, is_wide)
    assert layer.scales is not None
    to = Destination.of(result, node.option("fused_activation_function"))
    return requantized(b, sums, x.scale * layer.scales / result.scale, to, node.rounding, is_wide)


def _kernel(node: TfliteNode, weights: Tensor) -> Tensor:
    weights.expect_rank(4)
    if weights.is_flipped or not weights.quantization or not any(weights.quantization.zero_point):
        return weights
    node.note_departure("ignores the zero point of the kernel")
    return replace(weights, quantization=replace(weights.quantization, zero_point=(0,)))


@operator("CONV_2D", "DEPTHWISE_CONV_2D", types=REAL)
def convolution(b: Builder, node: TfliteNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    x, is_depthwise = as_image(b, x), node.operator != "CONV_2D"
    weights = _kernel(node, weights)
    kernel = weights.holding(b.transpose(weights.value, (3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2)))
    expect(kernel.value.type.size > 0, "its kernel is empty")
    op = Conv(window_of(node, kernel.shape[2:], x.shape[2:]), x.shape[1] // kernel.shape[1])
    scales = weight_scales(weights, 3 if is_depthwise else 0, 2)
    layer = Linear(op, x, kernel, by_channel(b, bias, kernel.shape[0], 2), scales)
    return channels_last(b, _finished(b, node, layer, is_depthwise or (scales is not None and np.ptp(scales) > 0)))


@operator("TRANSPOSE_CONV", types=REAL, data=2)
def transposed_convolution(
    b: Builder, node: TfliteNode, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None = None
) -> Value:
    x = as_image(b, x)
    weights = _kernel(node, weights)
    if weights.is_quantized and not x.is_quantized:
        weights = Tensor(dequantized(b, weights))
    is_declared = shape.value.constant is None and node.output.rank == 4  # TFLite Micro never reads the operand.
    extents = node.output.shape[1:3] if is_declared else tuple(shape.integers("the output's shape", 4)[1:3])
    channels, kernel = weights.shape[0], weights.holding(b.transpose(weights.value, (3, 0, 1, 2)))
    expect(min(*extents, *kernel.shape, *x.shape) > 0, "its input, its kernel or its output is empty")
    expect(kernel.shape[0] == x.shape[1], f"the kernel {weights.value.type} does not fit {x.shape[1]} channels")
    window = window_of(node, kernel.shape[2:], extents)
    check_shape([x.shape[0], channels, *(n + stride for n, stride in zip(extents, window.strides, strict=True))])
    offsets, scales = by_channel(b, bias, channels), weight_scales(weights, 0)

    def layer(op: Conv, part: Value, taps: Value, phases: int) -> Value:
        spread = None if scales is None else np.repeat(np.broadcast_to(scales, channels), phases).reshape(-1, 1, 1)
        added = offsets and for_each_phase(b, offsets, phases, 2)
        return _finished(b, node, Linear(op, x.holding(part), weights.holding(taps), added, spread))

    point = Conv(Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0))))
    nothing = (
        b.constant(np.full((1, 1, 1, 1), x.zero_point), x.dtype),
        b.constant(np.zeros((channels, 1, 1, 1)), kernel.dtype),
    )
    wanted = [Cells(before, before + n) for (before, _), n in zip(window.pads, extents, strict=True)]
    return channels_last(b, by_phases(b, x.value, kernel.value, Conv(window), wanted, layer, layer(point, *nothing, 1)))


@operator("FULLY_CONNECTED", types=REAL)
def fully_connected(b: Builder, node: TfliteNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    weights.expect_rank(2)
    expect(not node.option("weights_format"), "its weights are shuffled for another runtime")
    units, depth = weights.shape
    expect(depth > 0 and x.value.type.size % depth == 0, f"the input {x.value.type} does not have rows of {depth}")
    rows = x.holding(b.reshape(x.value, (x.value.type.size // depth, depth)))
    layer = Linear(Contract("mk", "nk", "mn"), rows, weights, by_channel(b, bias, units), weight_scales(weights, 0))
    result = _finished(b, node, layer, node.option("asymmetric_quantize_inputs"))
    return b.reshape(result, (*x.shape[:-1], units)) if node.option("keep_num_dims") else result


@operator("BATCH_MATMUL", types=REAL)
def batch_matmul(b: Builder, node: TfliteNode, x: Tensor, y: Tensor) -> Value:
    expect(min(x.rank, y.rank) >= 2, "it takes matrices")
    batch = broadcast_shapes([x.shape[:-2], y.shape[:-2]])

    def matrices(tensor: Tensor, labels: str) -> tuple[str, Tensor]:
        """An operand that is the same for the whole batch has no axis for it."""
        last = tensor.shape[-2:]
        if math.prod(tensor.shape[:-2]) == 1:
            return labels, tensor.holding(b.reshape(tensor.value, last))
        return f"b{labels}", tensor.holding(
            b.reshape(b.broadcast(tensor.value, batch + last), (math.prod(batch), *last))
        )

    left, rows = matrices(x, "km" if node.option("adj_x") else "mk")
    right, columns = matrices(y, "nk" if node.option("adj_y") else "kn")
    op = Contract(left, right, "bmn" if "b" in left + right else "mn")
    layer = Linear(op, rows, columns, None, weight_scales(y, y.rank - (2 if node.option("adj_y") else 1)))
    result = _finished(b, node, layer, node.option("asymmetric_quantize_inputs"))
    return b.reshape(result, batch + result.shape[-2:])
