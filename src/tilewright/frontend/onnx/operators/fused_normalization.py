"""The normalizations that ONNX Runtime fuses with the sum or the embeddings before them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply, cast
from tilewright.frontend.onnx.delegation import on_channels_first, standard
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.operators.fused_layers import add_bias
from tilewright.frontend.onnx.operators.normalization import normalized, statistics
from tilewright.frontend.onnx.operators.quantized import real_values
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.tensors import dtype_of
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(b: Builder, node: OnnxNode, x: Value, scale: Value) -> list[Value]:
    axis, epsilon = node.axis(x.rank), node.number("epsilon")
    results = [normalized(b, x, axis, epsilon, scale, center=False)]
    if node.wants(1):
        results.append(statistics(b, b.cast(x, dtype_of(node.integer("stash_type"))), axis, epsilon, center=False)[1])
    return results


def _over_features(
    b: Builder, node: OnnxNode, x: Value, gamma: Value, beta: Value | None, center: bool = True
) -> Value:
    fits = x.rank > 0 and all(vector.shape == x.shape[-1:] for vector in (gamma, beta) if vector)
    expect(fits, f"gamma or beta does not fit the last axis of {x.type}")
    return normalized(b, x, x.rank - 1, node.number("epsilon"), gamma, beta, center)


@operator("com.microsoft::SkipLayerNormalization", "com.microsoft::SkipSimplifiedLayerNormalization")
def skip_layer_normalization(
    b: Builder, node: OnnxNode, x: Value, skip: Value, gamma: Value, *vectors: Value | None
) -> list[Value | None]:
    center = node.op_type == "SkipLayerNormalization"
    beta, bias = (*vectors, None, None)[:2] if center else (None, *vectors, None)[:2]
    # The sum is not rounded to float16, which it may outgrow although the result does not.
    wide = x.dtype.arithmetic
    total = b.apply("add", add_bias(b, b.cast(x, wide), bias and b.cast(bias, wide)), b.cast(skip, wide))
    expect(total.type.size == x.type.size, f"the skip {skip.type} does not broadcast to {x.type}")
    total = b.reshape(total, x.shape)
    moments: tuple[Value | None, ...] = (None, None)
    if node.wants(1) or node.wants(2):
        moments = statistics(b, b.cast(total, DType.F32), x.rank - 1, node.number("epsilon"), center)
    return [_over_features(b, node, total, gamma, beta, center), *moments, b.cast(total, x.dtype)]


@operator("com.microsoft::GroupNorm", "com.microsoft::SkipGroupNorm")
def group_norm(
    b: Builder,
    node: OnnxNode,
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value | None = None,
    bias: Value | None = None,
) -> list[Value]:
    is_last, activation = node.flag("channels_last"), node.integer("activation")
    expect(x.rank == 4, f"{x.type} is not a batch of images")
    expect(activation in (0, 1), f"the attribute 'activation' is {activation}, not 0 for none or 1 for SiLU")
    batch, channels = x.shape[0], x.shape[3 if is_last else 1]
    per_channel = (1, 1, channels) if is_last else (channels, 1, 1)
    expect_same(gamma.shape, (channels,), f"gamma does not fit {channels} channels")
    if bias:
        expect_same(bias.shape, (channels,), f"the bias does not fit {channels} channels")
        x = b.apply("add", x, b.reshape(bias, per_channel))
    if skip:
        skip = b.reshape(skip, (batch, *per_channel)) if skip.shape == (batch, channels) else skip
        expect(skip.shape in (x.shape, (batch, *per_channel)), f"the skip {skip.type} does not fit {x.type}")
        x = b.apply("add", x, skip)

    def layer(x: Value) -> Value:
        y = standard(b, node, "GroupNormalization", x, gamma, beta, opset=21, num_groups=node.integer("groups"))
        return b.apply("silu", y) if activation else y

    return [on_channels_first(b, is_last, layer, x), x]


Table = tuple[Value, Callable[[Value], Value]]
"""An embedding table, and what turns the rows that are taken from it into real numbers."""


def _embedded(
    b: Builder,
    ids: Value,
    segment_ids: Value | None,
    position_ids: Value | None,
    words: Table,
    places: Table,
    segments: Table | None,
) -> Value:
    expect(ids.rank == 2, f"the input_ids {ids.type} must be a batch of sequences")
    expect((segment_ids is None) == (segments is None), "segment_ids and segment_embedding go together")
    shape = (*ids.shape, *words[0].shape[1:])

    def rows(table: Table, indices: Value | None) -> Value:
        entries, to_real = table
        expect(entries.rank == 2 and entries.shape[1:] == shape[2:], "the embeddings must be matrices of one width")
        if indices is None:
            what = f"the sequences have {shape[1]} tokens, but position_embedding has {entries.shape[0]} rows"
            expect(shape[1] <= entries.shape[0], what)
            return to_real(b.slice(entries, 0, 0, shape[1]))
        expect(indices.shape in (ids.shape, (1, shape[1])), f"{indices.type} does not fit the input_ids {ids.type}")
        return to_real(b.take(entries, b.checked_indices(indices, entries.shape[0]), 0))

    total = b.apply("add", rows(words, ids), rows(places, position_ids))
    return b.apply("add", total, rows(segments, segment_ids)) if segments else total


def _mask_index(b: Builder, ids: Value, mask: Value | None) -> Value:
    """The number of tokens in each sequence, which is how Attention takes a mask whose padding is at the end."""
    if mask is None:
        return b.constant(np.zeros(ids.shape[:1]), DType.I32)
    expect_same(mask.shape, ids.shape, f"the mask {mask.type} does not fit the input_ids {ids.type}")
    return b.reduce("add", b.map(lambda x: cast(apply("eq", x, 1), DType.I32), mask), [1], keep=False)


@operator("com.microsoft::EmbedLayerNormalization")
def embed_layer_normalization(b: Builder, node: OnnxNode, *operands: Value | None) -> list[Value]:
    ids, segment_ids, words, places, segments, gamma, beta, mask, position_ids = (*operands, None, None)[:9]
    assert ids and words and places and gamma
    expect(node.integer("mask_index_type", 1) in (0, 1), "the attribute 'mask_index_type' must be 0 or 1")

    def table(entries: Value) -> Table:
        return entries, lambda rows: b.cast(rows, rows.dtype.arithmetic)

    total = _embedded(
        b, ids, segment_ids, position_ids, table(words), table(places), table(segments) if segments else None
    )
    return [_over_features(b, node, total, gamma, beta), _mask_index(b, ids, mask), b.cast(total, words.dtype)]


@operator("com.microsoft::QEmbedLayerNormalization")
def quantized_embed_layer_normalization(b: Builder, node: OnnxNode, *operands: Value | None) -> list[Value]:
    ids, segment_ids, mask = operands[0], operands[1], operands[7]

    def table(entries: Value | None, scale: Value | None, zero_point: Value | None) -> Table | None:
        return (entries, lambda rows: real_values(b, rows, scale, zero_point)) if entries else None

    words, places, segments = map(table, operands[2:5], operands[8:11], operands[13:16])
    gamma, beta = (real_values(b, operands[p], operands[p + 6], operands[p + 11]) for p in (5, 6))
    assert ids and words and places
    total = _embedded(b, ids, segment_ids, None, words, places, segments)
    return [_over_features(b, node, total, gamma, beta), _mask_index(b, ids, mask)]
