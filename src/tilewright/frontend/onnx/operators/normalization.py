"""Normalizations: `Normalize` or folded statistics, and then an elementwise scale and bias."""

from __future__ import annotations

import math

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, select
from tilewright.frontend.onnx.node import OnnxNode, along, normal_axes, unsupported
from tilewright.frontend.onnx.operators.reductions import mean_over
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.tensors import dtype_of
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same
from tilewright.graph.ops.composites import Normalize
from tilewright.graph.ops.windows import Pool, Window


def _scaled(b: Builder, x: Value, scale: Value, bias: Value | None, dtype: DType) -> Value:
    def affine(x: Expr, scale: Expr, *bias: Expr) -> Expr:
        wide = dtype.arithmetic
        return cast(sum((cast(term, wide) for term in bias), cast(x, wide) * cast(scale, wide)), dtype)

    result = b.map(affine, x, scale, *([bias] if bias else []))
    expect_same(result.shape, x.shape, f"the scale or the bias does not broadcast to {x.type}")
    return result


def _moments(b: Builder, x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    mean = mean_over(b, x, axes)
    return mean, mean_over(b, b.map(lambda x, mean: (x - mean) * (x - mean), x, mean), axes)


def _per_channel(b: Builder, x: Value, *vectors: Value) -> list[Value]:
    channels = x.shape[1:2] or (1,)
    for vector in vectors:
        expect_same(vector.shape, channels, f"the parameters do not fit {channels[0]} channels")
    return [along(b, vector, 1, x.rank) for vector in vectors]


@operator("BatchNormalization")
def batch_normalization(b: Builder, node: OnnxNode, x: Value, *parameters: Value) -> list[Value]:
    if node.opset < 14 and any(node.outputs[1:]):
        raise unsupported("training mode before opset 14", "Export the model for inference.")
    wide = x.dtype.arithmetic
    shaped = _per_channel(b, x, *parameters) if node.flag("spatial", True) else parameters
    scale, bias, mean, variance = (b.cast(parameter, wide) for parameter in shaped)
    running = []
    if node.flag("training_mode"):
        momentum, stored = node.number("momentum"), (mean, variance)
        mean, variance = _moments(b, b.cast(x, wide), (0, *range(2, x.rank)))
        for old, new in zip(stored, (mean, variance), strict=True):
            blend = b.map(lambda old, new: old * momentum + new * (1 - momentum), old, new)
            running.append(b.cast(b.reshape(blend, parameters[2].shape), parameters[2].dtype))
    factor = b.map(lambda scale, variance: scale / apply("sqrt", variance + node.number("epsilon")), scale, variance)
    # The mean is taken off first. Merged into the bias, it would cancel the digits of an input that lies close to it.
    centered = b.map(lambda x, mean: cast(x, wide) - mean, x, mean)
    expect_same(centered.shape, x.shape, f"the mean does not broadcast to {x.type}")
    return [_scaled(b, centered, factor, bias, x.dtype), *running]


def normalized(
    b: Builder, x: Value, axis: int, epsilon: float, scale: Value, bias: Value | None = None, center: bool = True
) -> Value:
    """Layer normalization over the axes from `axis` on, or without `center` RMS normalization, in the scale's type."""
    x = b.cast(x, scale.dtype) if scale.dtype.bits > x.dtype.bits else x
    return _scaled(b, b.add(Normalize(tuple(range(axis, x.rank)), epsilon, center), x), scale, bias, scale.dtype)


def statistics(b: Builder, x: Value, axis: int, epsilon: float, center: bool = True) -> tuple[Value, Value]:
    """The mean and the reciprocal of the deviation that `normalized` uses."""
    axes = tuple(range(axis, x.rank))
    if center:
        mean, variance = _moments(b, x, axes)
    else:
        variance = mean_over(b, b.apply("mul", x, x), axes)
        mean = b.full(variance.shape, 0, x.dtype)
    return mean, b.map(lambda variance: 1 / apply("sqrt", variance + epsilon), variance)


@operator("LayerNormalization")
def layer_normalization(b: Builder, node: OnnxNode, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    axis, epsilon = node.axis(x.rank), node.number("epsilon")
    result = normalized(b, x, axis, epsilon, scale, bias)
    if not any(node.outputs[1:]):
        return [result]
    return [result, *statistics(b, b.cast(x, dtype_of(node.integer("stash_type"))), axis, epsilon)]


@operator("RMSNormalization")
def rms_normalization(b: Builder, node: OnnxNode, x: Value, scale: Value) -> Value:
    return normalized(b, x, node.axis(x.rank), node.number("epsilon"), scale, center=False)


@operator("InstanceNormalization")
def instance_normalization(b: Builder, node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    scale, bias = _per_channel(b, x, scale, bias)
    return _scaled(b, b.add(Normalize(tuple(range(2, x.rank)), node.number("epsilon")), x), scale, bias, x.dtype)


@operator("GroupNormalization")
def group_normalization(b: Builder, node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    groups = node.integer("num_groups")
    expect(x.rank >= 2 and groups > 0 and x.shape[1] % groups == 0, f"the channels do not form {groups} groups")
    rows = b.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    y = b.add(Normalize((2,), node.number("epsilon")), rows)
    # Opset 18 has a scale and a bias for each group, and opset 21 for each channel.
    if scale.shape != (groups,):
        y = b.reshape(y, x.shape)
    scale, bias = _per_channel(b, y, scale, bias)
    return b.reshape(_scaled(b, y, scale, bias, x.dtype), x.shape)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(b: Builder, node: OnnxNode, x: Value) -> Value:
    wide = b.cast(x, x.dtype.arithmetic)
    mean, variance = _moments(b, wide, normal_axes(node.integers("axes"), x.rank))
    scale = b.map(lambda variance: 1 / (apply("sqrt", variance) + node.number("epsilon", 1e-9)), variance)
    return b.map(lambda wide, mean, scale: cast((wide - mean) * scale, x.dtype), wide, mean, scale)


@operator("LpNormalization")
def lp_normalization(b: Builder, node: OnnxNode, x: Value) -> Value:
    p, wide = node.integer("p"), b.cast(x, x.dtype.arithmetic)
    expect(p in (1, 2), "p must be 1 or 2")
    total = b.reduce("add", b.map(lambda x: x * x if p == 2 else apply("abs", x), wide), [node.axis(x.rank)])
    norm = b.map(lambda total: select(apply("eq", total, 0), 1, apply("sqrt", total) if p == 2 else total), total)
    return b.cast(b.apply("div", wide, norm), x.dtype)


@operator("LRN")
def local_response_normalization(b: Builder, node: OnnxNode, x: Value) -> Value:
    size, beta, wide = node.integer("size"), node.number("beta"), b.cast(x, x.dtype.arithmetic)
    expect(x.rank >= 2 and size > 0, "it takes a tensor with channels and a positive size")
    if x.type.size == 0:
        return x
    squares = b.reshape(b.apply("mul", wide, wide), (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    window = Window((size, 1), (1, 1), (1, 1), (((size - 1) // 2, size // 2), (0, 0)))

    def damped(value: Expr, total: Expr) -> Expr:
        base = total * (node.number("alpha") / size) + node.number("bias")
        # The usual exponent has a form that runs as vectors.
        root = apply("sqrt", base)
        power = root * apply("sqrt", root) if beta == 0.75 else apply("pow", base, beta)
        return cast(value / power, x.dtype)

    return b.map(damped, wide, b.reshape(b.add(Pool(window, "add"), squares), x.shape))
