"""Operators that rearrange elements, or that make a tensor from a shape."""

from __future__ import annotations

import math

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply, select
from tilewright.frontend.decompositions import padded
from tilewright.frontend.limits import check_shape, check_table
from tilewright.frontend.tflite.operators.conversions import on_output_grid
from tilewright.frontend.tflite.registry import TfliteNode, operator
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect


def _shape(tensor: Tensor) -> list[int]:
    check_shape(shape := tensor.integers("the shape"))
    return shape


@operator("RESHAPE")
def reshape(b: Builder, node: TfliteNode, x: Tensor, shape: Tensor | None = None) -> Value:
    """TFLite Micro takes the declared shape, which also serves if the operand is computed at run time."""
    size, wanted = x.value.type.size, list(node.output.shape)
    if math.prod(wanted) != size:
        wanted = shape.integers("the shape") if shape and shape.rank == 1 else list(node.option("new_shape", wanted))
    if wanted.count(-1) == 1 and (others := -math.prod(wanted)) > 0:
        wanted[wanted.index(-1)] = size // others
    check_shape(wanted)
    return b.reshape(x.value, wanted)


@operator("SQUEEZE")
def squeeze(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    axes = [x.axis(axis) for axis in node.option("squeeze_dims", ())] or [p for p, n in enumerate(x.shape) if n == 1]
    return b.reshape(x.value, (extent for axis, extent in enumerate(x.shape) if axis not in axes))


def _with_axis(b: Builder, x: Tensor, axis: int) -> Value:
    check_shape(shape := (*x.shape[:axis], 1, *x.shape[axis:]))
    return b.reshape(x.value, shape)


@operator("EXPAND_DIMS")
def expand_dims(b: Builder, node: TfliteNode, x: Tensor, axis: Tensor) -> Value:
    return _with_axis(b, x, x.axis_from(axis, 1))


@operator("TRANSPOSE")
def transpose(b: Builder, node: TfliteNode, x: Tensor, order: Tensor) -> Value:
    return b.transpose(x.value, map(x.axis, order.integers("the permutation", x.rank)))


@operator("SHAPE")
def shape_of(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    return b.cast(b.constant(x.shape, DType.I64), node.output.dtype)


@operator("BROADCAST_ARGS", types=(DType.I32, DType.I64))
def broadcast_arguments(b: Builder, node: TfliteNode, first: Tensor, second: Tensor) -> Value:
    first.expect_rank(1)
    second.expect_rank(1)
    extended = (b.pad(x.value, [(max(first.shape + second.shape) - x.shape[0], 0)], 1) for x in (first, second))
    return b.map(lambda x, y: select(apply("eq", x, 1), y, x), *extended)


@operator("BROADCAST_TO")
def broadcast_to(b: Builder, node: TfliteNode, x: Tensor, shape: Tensor) -> Value:
    return b.broadcast(x.value, _shape(shape))


@operator("FILL", data=1)
def fill(b: Builder, node: TfliteNode, shape: Tensor, x: Tensor) -> Value:
    return b.broadcast(b.reshape(x.value, ()), _shape(shape))


@operator("ZEROS_LIKE")
def zeros_like(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    return b.full(x.shape, 0, x.dtype)


@operator("CONCATENATION")
def concatenation(b: Builder, node: TfliteNode, x: Tensor, *others: Tensor) -> Value:
    expect(not node.option("fused_activation_function"), "it cannot have a fused activation")
    return b.concat([on_output_grid(b, node, part) for part in (x, *others)], x.axis(node.option("axis")))


@operator("PACK")
def pack(b: Builder, node: TfliteNode, x: Tensor, *others: Tensor) -> Value:
    axis = x.axis(node.option("axis"), 1)
    return b.concat([_with_axis(b, part, axis) for part in (x, *others)], axis)


def _pads(amounts: Tensor, rank: int) -> list[tuple[int, int]]:
    listed = amounts.integers("the padding", 2 * rank)
    expect(min(listed, default=0) >= 0, "a pad is negative")
    return list(zip(listed[::2], listed[1::2], strict=True))


@operator("PAD", "PADV2")
def pad(b: Builder, node: TfliteNode, x: Tensor, amounts: Tensor, filler: Tensor | None = None) -> Value:
    pads = _pads(amounts, x.rank)
    if filler is None:
        expect(node.output.dtype is x.dtype, "its input and its output differ in type")
        return b.pad(x.value, pads, node.output.zero_point if x.is_quantized else 0)
    expect(filler.dtype is x.dtype, "its input and its constant differ in type")
    return padded(b, x.value, pads, b.reshape(filler.value, ()))


@operator("MIRROR_PAD")
def mirror_pad(b: Builder, node: TfliteNode, x: Tensor, amounts: Tensor) -> Value:
    result, repeats_edge = x.value, node.option("mode") == 1
    for axis, (pair, extent) in enumerate(zip(_pads(amounts, x.rank), x.shape, strict=True)):
        if any(pair):
            expect(max(pair) <= (extent if repeats_edge else extent - 1), f"a pad is too long for {extent} entries")
            check_table(extent)
            places = np.pad(np.arange(extent), pair, "symmetric" if repeats_edge else "reflect")
            result = b.take(result, b.constant(places, DType.I32, "places"), axis)
    return result


@operator("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def shuffle_pixels(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    x.expect_rank(4)
    (batch, height, width, channels), block = x.shape, node.option("block_size")
    expect(block > 0, "the block size must be positive")
    if node.operator == "SPACE_TO_DEPTH":
        split = batch, height // block, block, width // block, block, channels
        joined = batch, height // block, width // block, block * block * channels
    else:
        split = batch, height, width, block, block, channels // block**2
        joined = batch, height * block, width * block, channels // block**2
    return b.reshape(b.transpose(b.reshape(x.value, split), (0, 1, 3, 2, 4, 5)), joined)


def _blocks(x: Tensor, blocks: Tensor) -> list[int]:
    x.expect_rank(3, 4)
    sizes = blocks.integers("the block shape", x.rank - 2)
    expect(min(sizes) > 0, "the block shape must be positive")
    return sizes


@operator("SPACE_TO_BATCH_ND")
def space_to_batch(b: Builder, node: TfliteNode, x: Tensor, blocks: Tensor, amounts: Tensor) -> Value:
    sizes, count = _blocks(x, blocks), x.rank - 2
    extended = b.pad(x.value, [(0, 0), *_pads(amounts, count), (0, 0)], x.zero_point)
    coarse = [extent // size for extent, size in zip(extended.shape[1:-1], sizes, strict=True)]
    split = b.reshape(
        extended, (x.shape[0], *(n for pair in zip(coarse, sizes, strict=True) for n in pair), x.shape[-1])
    )
    moved = b.transpose(split, (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)))
    return b.reshape(moved, (x.shape[0] * math.prod(sizes), *coarse, x.shape[-1]))


@operator("BATCH_TO_SPACE_ND")
def batch_to_space(b: Builder, node: TfliteNode, x: Tensor, blocks: Tensor, crops: Tensor) -> Value:
    sizes, count = _blocks(x, blocks), x.rank - 2
    batch = x.shape[0] // math.prod(sizes)
    order = (count, *(axis for p in range(count) for axis in (count + 1 + p, p)), 2 * count + 1)
    moved = b.transpose(b.reshape(x.value, (*sizes, batch, *x.shape[1:])), order)
    result = b.reshape(moved, (batch, *(n * size for n, size in zip(x.shape[1:-1], sizes, strict=True)), x.shape[-1]))
    for axis, (before, after) in enumerate(_pads(crops, count), 1):
        expect(before + after <= result.shape[axis], "it crops more than there is")
        result = b.slice(result, axis, before, result.shape[axis] - after)
    return result
