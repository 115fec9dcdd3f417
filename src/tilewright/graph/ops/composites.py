"""Softmax, normalization and attention: kept whole until planning, which expands each into one fused group."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import apply, cast, select
from tilewright.graph.builder import Builder
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Operation, TensorType, Value, expect, expect_same
from tilewright.graph.ops.elementwise import expect_broadcast


@dataclass(frozen=True)
class Composite(Operation):
    """Stays whole for rewrites and quantization, and is then expanded into a group that is scheduled as one."""

    def expand(self, builder: Builder, *inputs: Value) -> tuple[Value, ...]:
        raise NotImplementedError


@dataclass(frozen=True)
class Group(Composite):
    """The operations that `build` adds for one input, such as the steps of an integer softmax."""

    build: Callable[[Builder, Value], Value] = field(repr=False)
    name: str

    def _graph(self, tensor: TensorType) -> Graph:
        builder, x = Builder(), Value("input", tensor)
        return builder.graph([x], [self.build(builder, x)])

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (self._graph(inputs[0]).outputs[0].type,)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(evaluate(self._graph(TensorType.of(inputs[0])), inputs))

    def expand(self, builder: Builder, *inputs: Value) -> tuple[Value, ...]:
        return (self.build(builder, inputs[0]),)


def _widened(values: Array) -> Array:
    return values.astype(DType.of(values.dtype).arithmetic.numpy, copy=False)


def _same_float(tensor: TensorType, axes: tuple[int, ...]) -> tuple[TensorType, ...]:
    expect(tensor.dtype.is_float, f"the input must be a float, not {tensor.dtype}")
    expect(all(0 <= axis < len(tensor.shape) for axis in axes), f"{tensor} has no axis {max(axes, default=0)}")
    return (tensor,)


@dataclass(frozen=True)
class Softmax(Composite):
    axis: int
    log: bool = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return _same_float(inputs[0], (self.axis,))

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            shifted = _widened(inputs[0]) - inputs[0].max(self.axis, keepdims=True, initial=-np.inf)
            powers = np.exp(shifted)
            if not self.log:
                return ((powers / powers.sum(self.axis, keepdims=True)).astype(inputs[0].dtype),)
            rest = np.where(shifted == 0, 0, powers).sum(self.axis, keepdims=True)
            ties = (shifted == 0).sum(self.axis, dtype=rest.dtype, keepdims=True)
            return ((shifted - np.log1p(rest + (ties - 1))).astype(inputs[0].dtype),)

    def expand(self, builder: Builder, *inputs: Value) -> tuple[Value, ...]:
        x = builder.cast(inputs[0], inputs[0].dtype.arithmetic)
        peak = builder.named(builder.reduce("max", x, [self.axis]), "peak")
        if self.log:
            # The peak's own term of 1 stays out of the sum, where it would round a log-probability near 0 to 0.
            others = builder.map(
                lambda x, peak: select(apply("eq", x - peak, 0), 0, apply("exp_to_one", x - peak)), x, peak
            )
            rest = builder.named(builder.reduce("add", others, [self.axis]), "rest")
            at_peak = builder.map(lambda x, peak: cast(apply("eq", x, peak), x.dtype), x, peak)
            ties = builder.named(builder.reduce("add", at_peak, [self.axis]), "ties")
            shift = builder.named(builder.map(lambda rest, n: apply("log1p", rest + (n - 1)), rest, ties), "log_total")
            result = builder.map(lambda x, peak, shift: x - peak - shift, x, peak, shift)
        else:
            powers = builder.named(builder.map(lambda x, peak: apply("exp_to_one", x - peak), x, peak), "powers")
            total = builder.reduce("add", powers, [self.axis])
            result = builder.apply("mul", powers, builder.named(builder.map(lambda t: 1 / t, total), "scale"))
        return (builder.cast(result, inputs[0].dtype),)


@dataclass(frozen=True)
class Normalize(Composite):
    """`(x - mean) / sqrt(variance + epsilon)` over `axes`. Without `center`, the mean is taken as zero (RMS norm).

    Layer, group and instance normalization are this and an elementwise scale and bias.
    """

    axes: tuple[int, ...]
    epsilon: float
    center: bool = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return _same_float(inputs[0], self.axes)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        x = _widened(inputs[0])
        count = math.prod(x.shape[axis] for axis in self.axes)
        with np.errstate(all="ignore"):
            x = x - x.sum(self.axes, keepdims=True) / count if self.center else x
            variance = (x * x).sum(self.axes, keepdims=True) / count
            return (np.asarray(x / np.sqrt(variance + self.epsilon)).astype(inputs[0].dtype),)

    def expand(self, builder: Builder, *inputs: Value) -> tuple[Value, ...]:
        x = builder.cast(inputs[0], inputs[0].dtype.arithmetic)
        count = math.prod(x.shape[axis] for axis in self.axes)
        mean = builder.constant(0, x.dtype)
        if self.center:
            mean = builder.named(builder.map(lambda total: total / count, builder.reduce("add", x, self.axes)), "mean")
        squares = builder.reduce("add", builder.map(lambda x, mean: (x - mean) * (x - mean), x, mean), self.axes)
        scale = builder.named(builder.map(lambda s: 1 / apply("sqrt", s / count + self.epsilon), squares), "scale")
        return (builder.cast(builder.map(lambda x, mean, scale: (x - mean) * scale, x, mean, scale), inputs[0].dtype),)


@dataclass(frozen=True)
class Attention(Composite):
    """`softmax(scale * queries @ keys^T + bias) @ values`, with the heads among the leading axes.

    Takes queries `[..., m, d]`, keys `[..., n, d]`, values `[..., n, e]` and optionally a bias that broadcasts to
    `[..., m, n]`. Along a leading axis on which the keys and values have one entry, all queries share it. The bias
    of float16 attention may be float32.
    """

    scale: float

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        queries, keys, values = (tensor.shape for tensor in inputs[:3])
        expect(min(len(queries), len(keys), len(values)) >= 2, "attention takes matrices")
        mismatch = f"the queries {inputs[0]}, keys {inputs[1]} and values {inputs[2]} do not fit together"
        expect(len(keys) == len(queries), mismatch)
        heads = (1 if own == 1 else extent for extent, own in zip(queries[:-2], keys, strict=False))
        expect_same((*heads, values[-2], queries[-1]), keys, mismatch)
        expect_same(keys[:-1], values[:-1], mismatch)
        types = {*(x.dtype for x in inputs[:3])}, {x.dtype.arithmetic for x in inputs}
        expect(all(len(x) == 1 for x in types) and inputs[0].dtype.is_float, "attention takes one float type")
        scores = (*queries[:-1], keys[-2])
        expect_broadcast((x.shape for x in inputs[3:]), scores, "the bias does not fit the scores")
        return (TensorType(inputs[0].dtype, (*queries[:-1], values[-1])),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        queries, keys, values, *bias = map(_widened, inputs)
        with np.errstate(all="ignore"):
            scores = sum(bias, queries @ keys.swapaxes(-1, -2) * self.scale)
            return ((Softmax(scores.ndim - 1).evaluate(scores)[0] @ values).astype(inputs[0].dtype),)

    def macs(self, *inputs: TensorType) -> int:
        return (inputs[0].size + self.infer(*inputs)[0].size) * inputs[1].shape[-2]

    def expand(self, builder: Builder, *inputs: Value) -> tuple[Value, ...]:
        # Float16 stays narrow for tensor cores, and the weights are rounded to it.
        wide = inputs[0].dtype.arithmetic
        kind, sums = (DType.F16, wide) if inputs[0].dtype is DType.F16 else (wide, None)
        queries, keys, values = (builder.cast(x, kind) for x in inputs[:3])
        bias = [builder.cast(x, wide) for x in inputs[3:]]
        heads = "abcfghijl"[: queries.rank - 2]
        products = builder.contract(f"{heads}md,{heads}nd->{heads}mn", queries, keys, sums)
        scores = builder.named(builder.map(lambda x, *bias: sum(bias, x * self.scale), products, *bias), "scores")
        last = [scores.rank - 1]
        peak = builder.named(builder.reduce("max", scores, last), "peak")
        powers = builder.named(
            builder.map(lambda x, peak: cast(apply("exp_to_one", x - peak), kind), scores, peak), "powers"
        )
        total = builder.reduce("add", builder.cast(powers, wide), last)
        scale = builder.named(builder.map(lambda total: 1 / total, total), "scale")
        weighted = builder.contract(f"{heads}mn,{heads}ne->{heads}me", powers, values, sums)
        return (builder.cast(builder.apply("mul", weighted, scale), inputs[0].dtype),)
