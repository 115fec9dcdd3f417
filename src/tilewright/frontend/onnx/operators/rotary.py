"""Rotary position embeddings, in ONNX's form and in ONNX Runtime's."""

from __future__ import annotations

from tilewright.frontend.onnx.delegation import refuse_attributes
from tilewright.frontend.onnx.node import OnnxNode, single
from tilewright.frontend.onnx.operators.heads import by_head, joined_heads
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.elementwise import expect_broadcast


def rotated(b: Builder, x: Value, cosine: Value, sine: Value, interleaved: bool) -> Value:
    """Turns pairs of entries in each head of `[batch, heads, tokens, depth]`. Entries without an angle stay.

    `cosine` and `sine` are `[batch, tokens, pairs]`, where a batch of one stands for all.
    """
    (batch, heads, tokens, depth), half = x.shape, cosine.shape[-1]
    fits = cosine.rank == sine.rank == 3 and 0 < 2 * half <= depth and sine.shape[2] == half
    expect(fits, f"the caches do not fit heads of {depth}")
    expect_broadcast([cosine.shape, sine.shape], (batch, tokens, half), f"the positions do not fit {x.type}")
    spans = ((0, 2 * half, 2), (1, 2 * half, 2)) if interleaved else ((0, half), (half, 2 * half))
    angles = (b.reshape(y, (y.shape[0], 1, *y.shape[1:])) for y in (cosine, sine))
    operands = [b.cast(y, x.dtype.arithmetic) for y in (*(b.slice(x, 3, *span) for span in spans), *angles)]
    pair = [b.map(lambda u, v, c, s: u * c - v * s, *operands), b.map(lambda u, v, c, s: v * c + u * s, *operands)]
    if interleaved:
        pair = [b.reshape(b.stack(pair, 4), (batch, heads, tokens, 2 * half))]
    return b.concat([*(b.cast(y, x.dtype) for y in pair), b.slice(x, 3, 2 * half, None)], 3)


def angles_at(b: Builder, places: Value, cosines: Value, sines: Value, half: int = 0) -> tuple[Value, Value]:
    """The rows of both caches for positions `[batch, tokens]`: whole, or their first `half` entries."""
    expect(cosines.rank == 2 and cosines.shape == sines.shape, "cos_cache and sin_cache must be matrices of one shape")
    expect(half <= cosines.shape[1], f"the caches {cosines.type} do not cover rotary_embedding_dim")
    expect(places.rank == 2, f"the position_ids {places.type} must be a batch of sequences")
    indices = b.checked_indices(places, cosines.shape[0])
    cosine, sine = (b.take(b.slice(table, 1, 0, half or None), indices, 0) for table in (cosines, sines))
    return cosine, sine


def _embedded(b: Builder, node: OnnxNode, x: Value, heads: int, cosine: Value, sine: Value) -> Value:
    split = x if x.rank == 4 else by_head(b, x, heads)
    turned = node.integer("rotary_embedding_dim", 0) or split.shape[3]
    expect(cosine.shape[-1:] == (turned // 2,), f"the caches do not have {turned // 2} angles for each position")
    result = rotated(b, split, cosine, sine, node.flag("interleaved"))
    return result if x.rank == 4 else joined_heads(b, result)


@operator("RotaryEmbedding")
def rotary_embedding(
    b: Builder, node: OnnxNode, x: Value, cosines: Value, sines: Value, places: Value | None = None
) -> Value:
    cosine, sine = angles_at(b, places, cosines, sines) if places else (cosines, sines)
    return _embedded(b, node, x, node.integer("num_heads", 0), cosine, sine)


@operator("com.microsoft::RotaryEmbedding")
def runtime_rotary_embedding(
    b: Builder, node: OnnxNode, x: Value, places: Value, cosines: Value, sines: Value
) -> Value:
    refuse_attributes(node, "is_packed_batching", *(["scale"] if node.number("scale", 1) != 1 else []))
    expect(x.rank in (3, 4), f"{x.type} must have 3 or 4 axes")
    if places.rank <= 1:
        steps = b.reshape(b.positions(x.shape[-2]), (1, x.shape[-2]))
        places = b.apply("add", single(b, places, "the first position"), steps)
    cosine, sine = angles_at(b, places, cosines, sines, node.integer("rotary_embedding_dim", 0) // 2)
    return _embedded(b, node, x, node.integer("num_heads", 0) or x.shape[-1] // (2 * cosines.shape[1]), cosine, sine)
