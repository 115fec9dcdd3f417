"""Activation functions, each as one scalar expression."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, clamp, select
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect_same


def softplus(x: Expr) -> Expr:
    """`log(1 + exp(x))`, in a form that does not overflow."""
    return apply("max", x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


def mish(x: Expr) -> Expr:
    """`x * tanh(softplus(x))` with one exponential. Past 20 the factor is 1 in any float type."""
    power = apply("exp", apply("min", x, 20))
    grown = power * (power + 2)
    return x * (grown / (grown + 2))


def elu(x: Expr, alpha: float) -> Expr:
    return select(x < 0, alpha * apply("expm1", x), x)


ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "Relu": lambda x: apply("max", x, 0),
    "LeakyRelu": lambda x, alpha: select(x < 0, x * alpha, x),
    "ThresholdedRelu": lambda x, alpha: select(x > alpha, x, 0),
    "Elu": elu,
    "Selu": lambda x, alpha, gamma: gamma * elu(x, alpha),
    "Celu": lambda x, alpha: select(x < 0, alpha * apply("expm1", x / alpha), x),
    "HardSigmoid": lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1),
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + apply("abs", x)),
    "Mish": mish,
    "Swish": lambda x, alpha: apply("silu", x) if alpha == 1 else x * apply("sigmoid", x * alpha),
}
"""Their parameters have the names of the operators' attributes."""


@operator(*ACTIVATIONS)
def activation(b: Builder, node: OnnxNode, x: Value) -> Value:
    given = {name: node.number(name) for name in ("alpha", "beta", "gamma") if name in node.attributes}
    return b.map(lambda x: cast(ACTIVATIONS[node.op_type](cast(x, x.dtype.arithmetic), **given), x.dtype), x)


@operator("Gelu")
def gelu(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.apply(node.lookup("approximate", {"none": "gelu", "tanh": "gelu_tanh"}), x)


@operator("Shrink")
def shrink(b: Builder, node: OnnxNode, x: Value) -> Value:
    width, bias = node.number("lambd"), node.number("bias")

    def shrunk(value: Expr) -> Expr:
        real = cast(value, x.dtype.arithmetic if x.dtype.is_float else DType.F64)
        return cast(select(real < -width, real + bias, select(real > width, real - bias, 0)), x.dtype)

    return b.map(shrunk, x)


@operator("PRelu")
def prelu(b: Builder, node: OnnxNode, x: Value, slope: Value) -> Value:
    result = b.map(lambda x, slope: select(x < 0, x * slope, x), x, slope)
    expect_same(result.shape, x.shape, "the slope does not broadcast to the input")
    return result
