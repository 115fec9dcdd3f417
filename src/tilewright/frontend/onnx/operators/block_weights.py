"""ONNX Runtime's operators on weights that are quantized in blocks, which stay as small as the file has them."""

from __future__ import annotations

import numpy as np
import onnx

from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import cast, select
from tilewright.frontend.onnx.delegation import refuse_attributes, refuse_operands
from tilewright.frontend.onnx.node import OnnxNode, known, normal_axis
from tilewright.frontend.onnx.operators.fused_layers import add_bias
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.rounded import BLOCK, RoundBlocks
from tilewright.graph.packed_matrix import packed_matrix

_INT8_ACCURACY = 4


def _unpacked(values: Array, bits: int) -> Array:
    """Each byte as the numbers that it holds along the last axis, from its lowest bits up."""
    expect(bits in (2, 4, 8), f"the attribute 'bits' is {bits}, not 2, 4 or 8")
    parts: Array = (values[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8((1 << bits) - 1)
    return parts.reshape(*values.shape[:-1], values.shape[-1] * (8 // bits))


@operator("com.microsoft::MatMulNBits")
def matmul_n_bits(b: Builder, node: OnnxNode, x: Value, weights: Value, scales: Value, *others: Value | None) -> Value:
    zeros, groups, bias = (*others, None, None, None)[:3]
    refuse_operands(g_idx=groups)
    refuse_attributes(node, "weight_prepacked")
    depth, width, bits, block = (node.integer(name) for name in ("K", "N", "bits", "block_size"))
    expect(min(depth, width, block) > 0, "K, N and block_size must be positive")
    blocks = -(-depth // block)
    fits = weights.type.size * 8 == width * blocks * block * bits and scales.type.size == width * blocks
    expect(fits, f"the weights and the scales do not hold {width} columns of {blocks} blocks")
    q = _unpacked(known(weights, "the weights").reshape(width, -1), bits)[:, :depth]
    zero = np.full((width, blocks), 1 << (bits - 1), np.uint8)
    if zeros:
        given = known(zeros, "the zero points").reshape(width, -1)
        zero = (_unpacked(given, bits) if zeros.dtype is DType.U8 else given)[:, :blocks]
        expect(zero.shape[1] == blocks, f"the zero points {zeros.type} do not fit {blocks} blocks")
    scale = known(scales, "the scales").reshape(width, blocks)
    matrix = packed_matrix(b, q.T, scale.T, zero.T, block, weights.name)
    rows = b.cast(x, DType.F32)
    if node.integer("accuracy_level") == _INT8_ACCURACY and depth % BLOCK == block % BLOCK == 0:
        rows = b.add(RoundBlocks(), rows)
    return b.cast(add_bias(b, b.matmul(rows, matrix), bias and b.cast(bias, DType.F32)), x.dtype)


@operator("com.microsoft::GatherBlockQuantized", widened=True)
def gather_block_quantized(
    b: Builder, node: OnnxNode, data: Value, indices: Value, scales: Value, zeros: Value | None = None
) -> Value:
    q, scale = known(data, "the table"), known(scales, "the scales")
    zero = known(zeros, "the zero points") if zeros else None
    axis, along = (normal_axis(node.integer(name), data.rank) for name in ("gather_axis", "quantize_axis"))
    if node.element_types[0] == onnx.TensorProto.UINT8:
        bits = node.integer("bits")
        q = _unpacked(q, bits)
        zero = np.full(scale.shape, 1 << (bits - 1)) if zero is None else _unpacked(zero, bits)[..., : scale.shape[-1]]
    block = node.integer("block_size")
    blocks = (*q.shape[:along], -(-q.shape[along] // block), *q.shape[along + 1 :])
    zero = np.zeros(blocks, np.int8) if zero is None else zero
    expect(
        scale.shape == zero.shape == blocks,
        f"blocks of {block} need scales and zero points of the shape {list(blocks)}",
    )
    if (q.ndim, axis, along) == (2, 0, 1):
        table = b.transpose(packed_matrix(b, q.T, scale.T, zero.T, block, data.name), (1, 0))
    else:
        places = np.arange(q.shape[along]) // block
        table = b.constant((q - zero.astype(np.float32).take(places, along)) * scale.take(places, along), DType.F32)
    # An index that is out of range gives zeros.
    count, wide = q.shape[axis], b.cast(indices, DType.I64)
    rows = b.take(
        table,
        b.map(lambda i: select((i >= 0) & (i < count), i, select((i < 0) & (i >= -count), i + count, 0)), wide),
        axis,
    )
    spaced = b.reshape(wide, (*indices.shape, *[1] * (q.ndim - axis - 1)))
    return b.map(lambda x, i: cast(select((i >= -count) & (i < count), x, 0), scales.dtype), rows, spaced)
