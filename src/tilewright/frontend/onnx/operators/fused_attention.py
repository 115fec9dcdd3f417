"""ONNX Runtime's attention operators: projections, heads and masks are settled here, around the core operation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, select
from tilewright.core.sizes import possibly, same
from tilewright.frontend.onnx.delegation import refuse_attributes, refuse_operands
from tilewright.frontend.onnx.node import OnnxNode, along, single, unsupported
from tilewright.frontend.onnx.operators.fused_layers import add_bias
from tilewright.frontend.onnx.operators.heads import after_past, attend, by_head, joined_heads
from tilewright.frontend.onnx.operators.quantized import scaled_product
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect

_UNFUSED = "Use the model from before ONNX Runtime optimized it."
_FILTER = -10000.0
"""What is added to the score of a masked key, unless `mask_filter_value` says otherwise."""


def _visible(b: Builder, mask: Value, batch: int, rows: int, columns: int) -> Value:
    """Whether each query sees each key, from flags for the keys or from where they end and start."""
    if mask.shape in ((batch,), (2 * batch,)):
        keys, end = b.positions(columns, dtype=DType.I32), along(b, b.slice(mask, 0, 0, batch), 0, 4)
        if mask.shape == (batch,):
            return b.apply("lt", keys, end)
        start = along(b, b.slice(mask, 0, batch, None), 0, 4)
        return b.map(lambda key, start, end: (key >= start) & (key < end), keys, start, end)
    extents = {2: (batch, columns), 3: (batch, rows, columns)}.get(mask.rank, ())
    is_single = mask.shape in ((batch, 1), (1, 1))
    if not is_single and not (extents and all(map(possibly, map(same, mask.shape, extents)))):
        shapes = f"[{batch}], [{2 * batch}], [{batch}, {columns}] or [{batch}, {rows}, {columns}]"
        raise unsupported(f"a mask of {mask.type}", f"Give the mask the shape {shapes}.")
    flags = b.reshape(mask, (mask.shape[0], 1, mask.shape[1] if mask.rank == 3 else 1, mask.shape[-1]))
    return b.map(lambda flag: flag > 0, flags)


def _attend(
    b: Builder,
    node: OnnxNode,
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None,
    bias: Value | None,
    past: int,
) -> Value:
    """Attention over operands that are split by head, with the heads of the result joined. `past` keys are old."""
    (batch, _, rows, depth), columns, wide = queries.shape, keys.shape[2], queries.dtype.arithmetic
    added: Value | None = None
    if mask:
        hidden = node.number("mask_filter_value", _FILTER)
        added = b.map(lambda seen: select(seen, Const(0, wide), hidden), _visible(b, mask, batch, rows, columns))
    if node.flag("unidirectional") and possibly(rows > 1):
        # With other numbers, ONNX Runtime hides later keys from every query but the last.
        what = f"the attribute 'unidirectional' with {rows} queries and {columns - past} keys"
        if not possibly(is_square := same(rows, columns - past)):
            raise unsupported(what, _UNFUSED)
        expect(is_square, f"{what} is not supported")
        lowest = float(np.finfo(wide.numpy).min)
        places = b.positions(rows, 0, 2), b.positions(columns)
        added = b.map(
            lambda query, key, x: select(key > query + past, lowest, x), *places, added or b.constant(0, wide)
        )
    if bias:
        added = b.apply("add", added, b.cast(bias, wide)) if added else b.cast(bias, wide)
    scale = node.number("scale", 0) or 1 / math.sqrt(depth)
    return b.cast(joined_heads(b, attend(b, queries, keys, values, added, scale)), queries.dtype)


def _parts(b: Builder, x: Value | None, widths: Sequence[int]) -> list[Value | None]:
    """The columns of the queries, of the keys and of the values. One number stands for all three."""
    if x is None or x.type.size == 1:
        return [x] * 3
    expect(x.shape[-1] == sum(widths), f"{x.type} does not have {sum(widths)} columns for the queries, keys and values")
    return [*b.split(x, x.rank - 1, widths)]


def _self_attention(
    b: Builder,
    node: OnnxNode,
    project: Callable[..., Value],
    parameters: Sequence[Value | None],
    bias: Value | None,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None = None,
) -> list[Value | None]:
    """`parameters` are the merged weights and what else has their columns. `project` is given a part of each."""
    refuse_attributes(node, "do_rotary", "rotary_embedding_dim", "past_present_share_buffer")
    weights = parameters[0]
    assert weights
    expect(weights.rank == 2, f"the weights {weights.type} must be a matrix")
    widths = node.integers("qkv_hidden_sizes", ()) or (weights.shape[1] // 3,) * 3
    expect(len(widths) == 3 and min(widths) > 0, "qkv_hidden_sizes must be three positive numbers")
    queries, keys, values = (
        by_head(b, add_bias(b, project(*own), shift), node.integer("num_heads"))
        for shift, *own in zip(*(_parts(b, x, widths) for x in (bias, *parameters)), strict=True)
    )
    present = None
    if past or node.wants(1):
        # One tensor holds the keys and then the values.
        present = b.stack([keys, values], 0)
        present = b.concat([past, present], 3) if past else present
        keys, values = (b.reshape(b.slice(present, 0, p, p + 1), present.shape[1:]) for p in (0, 1))
    return [_attend(b, node, queries, keys, values, mask, attention_bias, past.shape[3] if past else 0), present]


@operator("com.microsoft::Attention")
def attention(b: Builder, node: OnnxNode, x: Value, weights: Value, *others: Value | None) -> list[Value | None]:
    bias, mask, past, attention_bias, past_length = (*others, *[None] * 5)[:5]
    refuse_operands(past_sequence_length=past_length)
    return _self_attention(b, node, lambda part: b.matmul(x, part), [weights], bias, mask, past, attention_bias)


@operator("com.microsoft::QAttention")
def quantized_attention(
    b: Builder, node: OnnxNode, x: Value, weights: Value, bias: Value, x_scale: Value, *others: Value | None
) -> list[Value | None]:
    weight_scale, mask, x_zero, weight_zero, past = (*others, *[None] * 4)[:5]
    x_scale, x_zero = single(b, x_scale, "the input's scale"), x_zero and single(b, x_zero, "the input's zero point")

    def project(part: Value, scale: Value, zero_point: Value | None) -> Value:
        return scaled_product(b, x, x_scale, x_zero, part, scale, zero_point)

    return _self_attention(b, node, project, [weights, weight_scale, weight_zero], bias, mask, past)


def _unpacked(b: Builder, x: Value, count: int) -> list[Value]:
    """The tensors in `[batch, tokens, heads, count, depth]`, each as `[batch, tokens, heads * depth]`."""
    expect(x.rank == 5 and x.shape[3] == count, f"{x.type} does not hold {count} packed tensors")
    return [b.reshape(b.slice(x, 3, p, p + 1), (*x.shape[:2], x.shape[2] * x.shape[4])) for p in range(count)]


@operator("com.microsoft::MultiHeadAttention")
def multi_head_attention(b: Builder, node: OnnxNode, query: Value, *others: Value | None) -> list[Value]:
    key, value, bias, mask, attention_bias, past_key, past_value, past_length, beams = (*others, *[None] * 9)[:9]
    refuse_operands(past_sequence_length=past_length, cache_indirection=beams)
    if node.wants(3):
        raise unsupported("the output 'qk'", _UNFUSED)
    if key is None:
        expect(value is None, "a value needs a key")
        query, key, value = _unpacked(b, query, 3)
    elif value is None:
        key, value = _unpacked(b, key, 2)
    heads = node.integer("num_heads")
    widths = [x.shape[-1] * (heads if x.rank == 4 else 1) for x in (query, key, value)]
    shifts = _parts(b, bias, widths)
    queries = by_head(b, add_bias(b, query, shifts[0]), heads)
    # Keys and values that come split by head were projected with their bias already.
    keys, values = (
        x if x.rank == 4 else by_head(b, add_bias(b, x, shift), heads)
        for x, shift in zip((key, value), shifts[1:], strict=True)
    )
    expect(not past_key or key.rank == 3, "keys that are split by head cannot follow past_key")
    keys, values = after_past(b, keys, values, past_key, past_value)
    past = past_key.shape[2] if past_key else 0
    return [_attend(b, node, queries, keys, values, mask, attention_bias, past), keys, values]
