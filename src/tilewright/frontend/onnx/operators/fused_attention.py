"""ONNX Runtime's attention operators: projections, heads and masks are settled here, around the core operation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, select
from tilewright.frontend.onnx.delegation import refuse_attributes, refuse_operands
from tilewright.frontend.onnx.node import OnnxNode, along, single, unsupported
from tilewright.frontend.onnx.operators.fused_layers import add_bias
from tilewright.frontend.onnx.operators.generators import positions
from tilewright.frontend.onnx.operators.quantized import scaled_product
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.composites import Attention
from tilewright.graph.ops.elementwise import broadcast_shapes

_NO_CACHE = "Use the model from before ONNX Runtime optimized it, or export it without a cache."
_FILTER = -10000.0
"""What is added to the score of a masked key, unless `mask_filter_value` says otherwise."""


def _by_head(b: Builder, x: Value, heads: int) -> Value:
    """`[batch, tokens, heads * depth]` as `[batch, heads, tokens, depth]`."""
    expect(x.rank == 3 and heads > 0 and x.shape[2] % heads == 0, f"{x.type} does not hold {heads} heads")
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _joined_heads(b: Builder, x: Value) -> Value:
    batch, heads, tokens, depth = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * depth))


def _visible(b: Builder, mask: Value, batch: int, rows: int, columns: int) -> Value:
    """Whether each query sees each key, from flags for the keys or from where they end and start."""
    if mask.shape in ((batch,), (2 * batch,)):
        keys, end = positions(b, columns, dtype=DType.I32), along(b, b.slice(mask, 0, 0, batch), 0, 4)
        if mask.shape == (batch,):
            return b.apply("lt", keys, end)
        start = along(b, b.slice(mask, 0, batch, None), 0, 4)
        return b.map(lambda key, start, end: (key >= start) & (key < end), keys, start, end)
    if mask.shape not in ((batch, columns), (batch, rows, columns), (batch, 1), (1, 1)):
        shapes = f"[{batch}], [{2 * batch}], [{batch}, {columns}] or [{batch}, {rows}, {columns}]"
        raise unsupported(f"a mask of {mask.type}", f"Give the mask the shape {shapes}.")
    flags = b.reshape(mask, (mask.shape[0], 1, rows if mask.rank == 3 else 1, mask.shape[-1]))
    return b.map(lambda flag: flag > 0, flags)


def _attend(
    b: Builder, node: OnnxNode, queries: Value, keys: Value, values: Value, mask: Value | None, bias: Value | None
) -> Value:
    """Attention over operands that are split by head, with the heads of the result joined."""
    (batch, heads, rows, depth), columns, wide = queries.shape, keys.shape[2], queries.dtype.arithmetic
    added: Value | None = None
    if mask:
        hidden = node.number("mask_filter_value", _FILTER)
        added = b.map(lambda seen: select(seen, Const(0, wide), hidden), _visible(b, mask, batch, rows, columns))
    if node.flag("unidirectional") and rows > 1:
        if rows != columns:  # ONNX Runtime then hides later keys from every query but the last.
            raise unsupported(f"the attribute 'unidirectional' with {rows} queries and {columns} keys", _NO_CACHE)
        lowest = float(np.finfo(wide.numpy).min)
        places = positions(b, rows, 0, 2), positions(b, columns)
        added = b.map(lambda query, key, x: select(key > query, lowest, x), *places, added or b.constant(0, wide))
    if bias:
        shape = batch, heads, rows, columns
        expect(
            broadcast_shapes([shape, bias.shape]) == shape, f"the attention_bias {bias.type} does not fit the scores"
        )
        added = b.apply("add", added, b.cast(bias, wide)) if added else b.cast(bias, wide)
    scale = node.number("scale", 0) or 1 / math.sqrt(depth)
    operands = [b.cast(x, wide) for x in (queries, keys, values, added) if x]
    return b.cast(_joined_heads(b, b.add(Attention(scale), *operands)), queries.dtype)


def _parts(b: Builder, x: Value | None, widths: Sequence[int]) -> list[Value | None]:
    """The columns of the queries, of the keys and of the values. One number stands for all three."""
    if x is None or x.type.size == 1:
        return [x] * 3
    expect(x.shape[-1] == sum(widths), f"{x.type} does not have {sum(widths)} columns for the queries, keys and values")
    ends = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [b.slice(x, x.rank - 1, start, stop) for start, stop in ends]


def _self_attention(
    b: Builder,
    node: OnnxNode,
    project: Callable[..., Value],
    parameters: Sequence[Value | None],
    bias: Value | None,
    mask: Value | None,
    attention_bias: Value | None = None,
) -> Value:
    """`parameters` are the merged weights and what else has their columns. `project` is given a part of each."""
    refuse_attributes(node, "do_rotary", "rotary_embedding_dim", "past_present_share_buffer")
    if node.wants(1):
        raise unsupported("the output 'present'", _NO_CACHE)
    weights = parameters[0]
    assert weights
    expect(weights.rank == 2, f"the weights {weights.type} must be a matrix")
    widths = node.integers("qkv_hidden_sizes", ()) or (weights.shape[1] // 3,) * 3
    expect(len(widths) == 3 and min(widths) > 0, "qkv_hidden_sizes must be three positive numbers")
    queries, keys, values = (
        _by_head(b, add_bias(b, project(*own), shift), node.integer("num_heads"))
        for shift, *own in zip(*(_parts(b, x, widths) for x in (bias, *parameters)), strict=True)
    )
    return _attend(b, node, queries, keys, values, mask, attention_bias)


@operator("com.microsoft::Attention", note="No cache (`past`, `present`), `do_rotary` or mask of four axes.")
def attention(b: Builder, node: OnnxNode, x: Value, weights: Value, *others: Value | None) -> Value:
    bias, mask, past, attention_bias, past_length = (*others, *[None] * 5)[:5]
    refuse_operands(past=past, past_sequence_length=past_length)
    return _self_attention(b, node, lambda part: b.matmul(x, part), [weights], bias, mask, attention_bias)


@operator("com.microsoft::QAttention", note="No cache (`past`, `present`), `do_rotary` or mask of four axes.")
def quantized_attention(
    b: Builder, node: OnnxNode, x: Value, weights: Value, bias: Value, x_scale: Value, *others: Value | None
) -> Value:
    weight_scale, mask, x_zero, weight_zero, past = (*others, *[None] * 4)[:5]
    refuse_operands(past=past)
    x_scale, x_zero = single(b, x_scale, "the input's scale"), x_zero and single(b, x_zero, "the input's zero point")

    def project(part: Value, scale: Value, zero_point: Value | None) -> Value:
        return scaled_product(b, x, x_scale, x_zero, part, scale, zero_point)

    return _self_attention(b, node, project, [weights, weight_scale, weight_zero], bias, mask)


def _unpacked(b: Builder, x: Value, count: int) -> list[Value]:
    """The tensors in `[batch, tokens, heads, count, depth]`, each as `[batch, tokens, heads * depth]`."""
    expect(x.rank == 5 and x.shape[3] == count, f"{x.type} does not hold {count} packed tensors")
    return [b.reshape(b.slice(x, 3, p, p + 1), (*x.shape[:2], x.shape[2] * x.shape[4])) for p in range(count)]


@operator("com.microsoft::MultiHeadAttention", note="No cache (`past_key`, `present_key`, ...) or `qk` output.")
def multi_head_attention(b: Builder, node: OnnxNode, query: Value, *others: Value | None) -> Value:
    key, value, bias, mask, attention_bias, past_key, past_value, past_length, beams = (*others, *[None] * 9)[:9]
    refuse_operands(past_key=past_key, past_value=past_value, past_sequence_length=past_length, cache_indirection=beams)
    for position, name in enumerate(("present_key", "present_value", "qk"), 1):
        if node.wants(position):
            raise unsupported(f"the output {name!r}", _NO_CACHE)
    if key is None:
        expect(value is None, "a value needs a key")
        query, key, value = _unpacked(b, query, 3)
    elif value is None:
        key, value = _unpacked(b, key, 2)
    heads = node.integer("num_heads")
    widths = [x.shape[-1] * (heads if x.rank == 4 else 1) for x in (query, key, value)]
    shifts = _parts(b, bias, widths)
    queries = _by_head(b, add_bias(b, query, shifts[0]), heads)
    # Keys and values that come split by head were projected with their bias already.
    keys, values = (
        x if x.rank == 4 else _by_head(b, add_bias(b, x, shift), heads)
        for x, shift in zip((key, value), shifts[1:], strict=True)
    )
    return _attend(b, node, queries, keys, values, mask, attention_bias)


@operator("com.microsoft::RotaryEmbedding", note="No `is_packed_batching`, and no `scale` other than 1.")
def rotary_embedding(b: Builder, node: OnnxNode, x: Value, places: Value, cosines: Value, sines: Value) -> Value:
    refuse_attributes(node, "is_packed_batching", *(["scale"] if node.number("scale", 1) != 1 else []))
    expect(x.rank in (3, 4), f"{x.type} must have 3 or 4 axes")
    expect(cosines.rank == 2 and cosines.shape == sines.shape, "cos_cache and sin_cache must be matrices of one shape")
    half = node.integer("rotary_embedding_dim", 0) // 2 or cosines.shape[1]
    expect(0 < half <= cosines.shape[1], f"the caches {cosines.type} do not cover rotary_embedding_dim")
    heads = node.integer("num_heads", 0) or x.shape[-1] // (2 * cosines.shape[1])
    split = x if x.rank == 4 else _by_head(b, x, heads)
    batch, heads, tokens, depth = split.shape
    whole = node.integer("rotary_embedding_dim", 0) > 0 or depth == 2 * half
    expect(whole and 2 * half <= depth, f"the caches {cosines.type} do not fit heads of {depth}")
    if places.rank <= 1:
        places = b.apply("add", single(b, places, "the first position"), b.reshape(positions(b, tokens), (1, tokens)))
    expect(places.shape in ((batch, tokens), (1, tokens)), f"the position_ids {places.type} do not fit {x.type}")
    indices = b.checked_indices(b.reshape(places, (places.shape[0], 1, tokens)), cosines.shape[0])
    cosine, sine = (b.take(b.slice(table, 1, 0, half), indices, 0) for table in (cosines, sines))
    interleaved = node.flag("interleaved")
    spans = ((0, 2 * half, 2), (1, 2 * half, 2)) if interleaved else ((0, half), (half, 2 * half))
    operands = [*(b.slice(split, 3, *span) for span in spans), cosine, sine]
    operands = [b.cast(operand, x.dtype.arithmetic) for operand in operands]
    pair = [b.map(lambda u, v, c, s: u * c - v * s, *operands), b.map(lambda u, v, c, s: v * c + u * s, *operands)]
    if interleaved:
        pair = [b.reshape(b.concat([b.reshape(y, (*y.shape, 1)) for y in pair], 4), (batch, heads, tokens, 2 * half))]
    result = b.concat([*(b.cast(y, x.dtype) for y in pair), b.slice(split, 3, 2 * half, None)], 3)
    return result if x.rank == 4 else _joined_heads(b, result)
