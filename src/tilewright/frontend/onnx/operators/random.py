"""The operators that draw random numbers."""

from __future__ import annotations

import math
import zlib

from tilewright.core.dtypes import DType, Shape
from tilewright.core.scalar import apply, cast
from tilewright.frontend.builder import BoundedBuilder
from tilewright.frontend.limits import check_shape
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.tensors import dtype_of
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.random import UNIFORM_BITS, Noise, Normal, Seed, Uniform
from tilewright.graph.ops.reductions import Accumulate


def _key(b: Builder) -> Value:
    """The run's key, mixed with the iteration of each loop around the node."""
    assert isinstance(b, BoundedBuilder)
    key = b.add(Seed())
    for iteration in b.iterations:
        words = b.slice(key, 0, 0, 1), b.slice(key, 0, 1, 2)
        key = b.apply("threefry", b.cast(iteration, DType.I32), b.constant([0, 1], DType.I32), *words)
    return key


def _stream(b: Builder, node: OnnxNode) -> int:
    """Nodes with the same `seed` attribute draw the same numbers. Copies of a node in an unrolled loop do not."""
    assert isinstance(b, BoundedBuilder)
    name = node.outputs[0]
    b.draws[name] += 1
    return zlib.crc32(repr((node.attributes.get("seed", name), b.draws[name])).encode()) - (1 << 31)


def _draw(b: Builder, node: OnnxNode, shape: Shape, element_type: int) -> Value:
    check_shape(shape)
    dtype, is_normal = dtype_of(node.integer("dtype", element_type)), "Normal" in node.op_type
    expect(dtype.is_float, f"its result must be a float, not {dtype}: give it the attribute 'dtype'")
    first, second = map(node.number, ("mean", "scale") if is_normal else ("low", "high"))
    expect(math.isfinite(first) and math.isfinite(second), f"it cannot draw from {first} and {second}")
    return b.add((Normal if is_normal else Uniform)(shape, _stream(b, node), dtype, first, second), _key(b))


@operator("RandomNormal", "RandomUniform")
def random(b: Builder, node: OnnxNode) -> Value:
    return _draw(b, node, node.integers("shape"), 0)


@operator("RandomNormalLike", "RandomUniformLike")
def random_like(b: Builder, node: OnnxNode, x: Value) -> Value:
    return _draw(b, node, x.shape, node.element_types[0])


@operator("Bernoulli")
def bernoulli(b: Builder, node: OnnxNode, probability: Value) -> Value:
    dtype, wide = dtype_of(node.integer("dtype", node.element_types[0])), probability.dtype.arithmetic
    drawn = b.add(Uniform(probability.shape, _stream(b, node), wide), _key(b))
    return b.map(lambda drawn, p: cast(drawn < cast(p, wide), dtype), drawn, probability)


@operator("Multinomial")
def multinomial(b: Builder, node: OnnxNode, logits: Value) -> Value:
    """The weights of the classes are integers, so that every target picks the same class."""
    count, dtype = node.integer("sample_size"), dtype_of(node.integer("dtype"))
    expect(logits.rank == 2 and logits.shape[1] > 0, "it takes a matrix with a column for each class")
    expect(count >= 0 and dtype in (DType.I32, DType.I64), "it gives zero or more samples of int32 or int64")
    rows, classes = logits.shape
    logits = b.cast(logits, logits.dtype.arithmetic)

    exponents = b.map(
        lambda x, most: cast((x - most) * (2**26 / math.log(2)), DType.I32), logits, b.reduce("max", logits, [1])
    )
    weights = b.map(lambda x: cast(apply("fixed_exp2", x), DType.I64), exponents)
    sums = b.reshape(b.add(Accumulate("add", 1), weights), (rows, 1, classes))
    words = b.add(Noise((rows, count, 1), _stream(b, node)), _key(b))
    mask = (1 << UNIFORM_BITS) - 1
    shares = b.map(lambda word: cast(word & mask, DType.I64), words)
    # The total is multiplied in two parts, since it may take 61 bits.
    targets = b.map(
        lambda share, total: (
            apply("shift_right", total, UNIFORM_BITS) * share
            + apply("shift_right", (total & mask) * share, UNIFORM_BITS)
        ),
        shares,
        b.part(sums, 2, classes - 1, 1),
    )
    return b.reduce("add", b.map(lambda total, target: cast(total <= target, dtype), sums, targets), [2], keep=False)
