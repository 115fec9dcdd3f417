"""The activations, convolutions and products that ONNX Runtime fuses, taken apart again."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence

from tilewright.core.scalar import Expr, apply, cast, clamp
from tilewright.frontend.decompositions import channels_first
from tilewright.frontend.onnx.delegation import on_channels_first, standard
from tilewright.frontend.onnx.node import OnnxNode, unsupported
from tilewright.frontend.onnx.operators.activations import ACTIVATIONS, softplus
from tilewright.frontend.onnx.operators.products import accumulator_before
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same

_FUSED: dict[str, Callable[..., Expr]] = {
    **ACTIVATIONS,
    "": lambda x: x,
    "Tanh": lambda x: apply("tanh", x),
    "Sigmoid": lambda x: apply("sigmoid", x),
    "HardSwish": lambda x: apply("hard_swish", x),
    "Clip": lambda x, low, high: clamp(x, low, high),
    "ScaledTanh": lambda x, alpha, beta: alpha * apply("tanh", x * beta),
    "ParametricSoftplus": lambda x, alpha, beta: alpha * softplus(x * beta),
    "QuickGelu": ACTIVATIONS["Swish"],
}
"""The activations that a fused node can name."""


def _parameter_names(activation: str) -> list[str]:
    if activation not in _FUSED:
        raise unsupported(f"the activation {activation!r}", "Use the model from before ONNX Runtime optimized it.")
    return list(inspect.signature(_FUSED[activation]).parameters)[1:]


def _activated(b: Builder, x: Value, activation: str, parameters: Sequence[float]) -> Value:
    count = len(_parameter_names(activation))
    expect(len(parameters) == count, f"the activation {activation!r} takes {count} parameters, not {len(parameters)}")
    return b.map(lambda x: cast(_FUSED[activation](cast(x, x.dtype.arithmetic), *parameters), x.dtype), x)


def add_bias(b: Builder, x: Value, bias: Value | None) -> Value:
    """Adds a vector along the last axis."""
    if bias is None:
        return x
    expect(x.rank > 0 and bias.shape == x.shape[-1:], f"the bias {bias.type} does not fit the last axis of {x.type}")
    return b.apply("add", x, bias)


@operator("com.microsoft::Gelu", "com.microsoft::BiasGelu", "com.microsoft::FastGelu")
def gelu(b: Builder, node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return b.apply("gelu_tanh" if node.op_type == "FastGelu" else "gelu", add_bias(b, x, bias))


@operator("com.microsoft::QuickGelu")
def quick_gelu(b: Builder, node: OnnxNode, x: Value) -> Value:
    return _activated(b, x, "QuickGelu", [node.number("alpha")])


@operator("com.microsoft::BiasSplitGelu")
def bias_split_gelu(b: Builder, node: OnnxNode, x: Value, bias: Value) -> Value:
    x = add_bias(b, x, bias)
    half, odd = divmod(x.shape[-1], 2)
    expect(not odd, f"the last axis of {x.type} cannot be halved")
    return b.map(lambda x, gate: x * apply("gelu", gate), *b.split(x, x.rank - 1, [half, half]))


@operator("com.microsoft::BiasAdd")
def bias_add(b: Builder, node: OnnxNode, x: Value, bias: Value, skip: Value) -> Value:
    expect_same(skip.shape, x.shape, f"the skip {skip.type} does not fit {x.type}")
    return b.apply("add", add_bias(b, x, bias), skip)


@operator("com.microsoft::BiasSoftmax")
def bias_softmax(b: Builder, node: OnnxNode, x: Value, bias: Value) -> Value:
    """The rows of the bias repeat one by one if `is_inner_broadcast`, and otherwise as a whole."""
    width = math.prod(x.shape[node.axis(x.rank) :])
    if not x.type.size:
        return x
    fits = bias.type.size and not bias.type.size % width and not x.type.size % bias.type.size
    expect(bool(fits), f"the bias {bias.type} does not fit {x.type}")
    rows, repeats = bias.type.size // width, x.type.size // bias.type.size
    outer, inner = (1, repeats) if node.flag("is_inner_broadcast") else (repeats, 1)
    scores = b.apply("add", b.reshape(x, (outer, rows, inner, width)), b.reshape(bias, (rows, 1, width)))
    return b.reshape(standard(b, node, "Softmax", scores, axis=-1), x.shape)


@operator("com.microsoft::FusedConv", "com.microsoft::NhwcFusedConv", "com.microsoft::NhwcConv")
def fused_conv(
    b: Builder, node: OnnxNode, x: Value, kernel: Value, bias: Value | None = None, residual: Value | None = None
) -> Value:
    if node.op_type == "NhwcConv":  # Only this one also has the channels of its kernel last.
        kernel = channels_first(b, kernel)

    def layer(x: Value, *residuals: Value) -> Value:
        y = standard(b, node, "Conv", x, kernel, bias)
        for other in residuals:
            expect_same(other.shape, y.shape, f"the input 'Z' does not have the shape of the result, {y.type}")
            y = b.apply("add", y, other)
        return _activated(b, y, node.text("activation", ""), node.attributes.get("activation_params", ()))

    return on_channels_first(b, node.op_type != "FusedConv", layer, x, *([residual] if residual else []))


@operator("com.microsoft::NhwcMaxPool")
def nhwc_max_pool(b: Builder, node: OnnxNode, x: Value) -> Value:
    return on_channels_first(b, True, lambda x: standard(b, node, "MaxPool", x), x)


@operator("com.microsoft::FusedGemm")
def fused_gemm(b: Builder, node: OnnxNode, *operands: Value | None) -> Value:
    activation = node.text("activation", "")
    wanted = [f"activation_{name}" for name in _parameter_names(activation)]
    for name in node.attributes:
        expect(name in wanted or not name.startswith("activation_"), f"{activation!r} takes no {name!r}")
    return _activated(b, standard(b, node, "Gemm", *operands), activation, [node.number(name) for name in wanted])


@operator("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def fused_matmul(b: Builder, node: OnnxNode, left: Value, right: Value) -> Value:
    def arranged(x: Value, side: str) -> Value:
        order = list(range(x.rank))
        if node.flag(f"transBatch{side}"):
            expect(left.rank == right.rank >= 3, f"transBatch{side} needs two operands of one rank, at least 3")
            order.insert(-1, order.pop(0))
        if node.flag(f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        return b.transpose(x, order)

    alpha = node.number("alpha")
    product = b.matmul(arranged(left, "A"), arranged(right, "B"), accumulator_before(alpha, left.dtype))
    return product if alpha == 1 else b.map(lambda x: cast(x * alpha, left.dtype), product)


@operator("com.microsoft::GemmFastGelu")
def gemm_fast_gelu(b: Builder, node: OnnxNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return b.apply("gelu_tanh", add_bias(b, b.matmul(x, weights), bias))
