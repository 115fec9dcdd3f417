"""ONNX Runtime's GroupQueryAttention: causal attention with a cache, whose sequences each have their own length.

The new keys of a sequence follow the ones that it has, which `seqlens_k` counts. A cache either grows by the new
entries, or is a buffer of one size that is partly filled. A single sequence in a cache that grows is a concatenation,
which is appended to in place. Every other cache is written anew.
"""

from __future__ import annotations

import math

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, select
from tilewright.core.sizes import Size, possibly, same, surely
from tilewright.frontend.onnx.delegation import refuse_attributes, refuse_operands
from tilewright.frontend.onnx.measuring import measure, one_extent
from tilewright.frontend.onnx.node import OnnxNode, along, single, unsupported
from tilewright.frontend.onnx.operators.heads import after_past, attend, attend_in_stages, by_head, joined_heads
from tilewright.frontend.onnx.operators.normalization import normalized
from tilewright.frontend.onnx.operators.rotary import angles_at, rotated
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import Check, Gather


def _split(b: Builder, node: OnnxNode, query: Value, key: Value | None, value: Value | None) -> list[Value]:
    """The queries, keys and values by head. Without a key, `query` holds all three side by side."""
    heads, groups = node.integer("num_heads"), node.integer("kv_num_heads")
    expect(bool(key) == bool(value), "key and value go together")
    if not (key and value):
        count = heads + 2 * groups
        expect(
            query.rank == 3 and count > 0 and query.shape[2] % count == 0, f"{query.type} does not hold {count} heads"
        )
        query, key, value = b.split(query, 2, [n * (query.shape[2] // count) for n in (heads, groups, groups)])
    parts = [by_head(b, query, heads), by_head(b, key, groups), by_head(b, value, groups)]
    expect(same(parts[0].shape[2], parts[1].shape[2]), "there must be as many new keys as queries")
    return parts


def _extents(b: Builder, node: OnnxNode, total: Value, past: int, new: int) -> tuple[int, int]:
    """The length of the longest sequence, and that of the present cache, which is no shorter than the past one."""
    if isinstance(past, Size) or past == 0:
        return past + new, past + new
    if total.known is not None:
        longest = one_extent(b, total, "total_sequence_length")
        if not isinstance(longest, Size):
            return longest, max(longest, past)
        is_buffer = surely(longest <= past) or (possibly(longest <= past) and _is_declared_as(node, past))
    else:
        is_buffer = _is_declared_as(node, past)
        longest = measure(b, total, f"{total.name} of the cache", (1, past)) if is_buffer else past + new
    return (longest, past) if is_buffer else (past + new, past + new)


def _is_declared_as(node: OnnxNode, past: int) -> bool:
    """Whether the model gives the present cache the length of the past one."""
    return any(shape and len(shape) == 4 and shape[2] == past for shape in node.declared_shapes[1:3])


def _starts(b: Builder, counts: Value, total: Value, past: int, new: int, longest: int, appends: bool) -> Value:
    """Where the new entries of each sequence go. A first prompt starts at 0, also if it is padded at its end."""

    def start(count: Expr, total: Expr) -> Expr:
        return select(apply("eq", total, new), 0, count - new)

    def fits(start: Expr, count: Expr, total: Expr) -> Expr:
        within = apply("eq", start, past) if appends else (start >= 0) & (start <= past)
        return within & (count > 0) & (count <= total) & apply("eq", total, longest)

    starts = b.map(start, counts, total)
    message = "seqlens_k and total_sequence_length do not fit the lengths of the cache and the new tokens"
    return b.add(Check(message), starts, b.map(fits, starts, counts, total))


def _written(b: Builder, joined: Value, starts: Value, past: int, new: int, capacity: int) -> Value:
    """Moves the new entries of `joined` up to each sequence's start, and leaves zeros after them."""
    places = b.positions(capacity, 2, 4)
    used = b.map(lambda place, start: place < start + new, places, starts)
    sources = b.map(
        lambda place, start, used: select(used, select(place < start, place, place - start + past), 0),
        places,
        starts,
        used,
    )
    moved = b.add(Gather((0, 1, None, 3), (*joined.shape[:2], capacity, joined.shape[3])), joined, sources)
    return b.map(lambda used, x: select(used, x, 0), used, moved)


def _mask(b: Builder, node: OnnxNode, bias: Value, starts: Value, counts: Value, rows: int, columns: int) -> Value:
    window, is_causal = node.integer("local_window_size"), node.flag("causal", True)
    expect(is_causal or window == -1, "local_window_size needs causal attention")

    def masked(bias: Expr, query: Expr, key: Expr, start: Expr, count: Expr) -> Expr:
        place = apply("min", start + query, count - 1)  # Padding sees what the last token does.
        seen = key <= place if is_causal else key < count
        return select(seen & (key > place - window) if window > 0 else seen, bias, -math.inf)

    return b.map(masked, bias, b.positions(rows, 0, 2), b.positions(columns), starts, counts)


def _normalized(b: Builder, node: OnnxNode, x: Value, weight: Value | None, name: str) -> Value:
    epsilon = node.number(f"{name}_norm_epsilon", node.number("qk_norm_epsilon", 1e-6))
    return normalized(b, x, 3, epsilon, weight, center=False) if weight else x


@operator("com.microsoft::GroupQueryAttention")
def group_query_attention(b: Builder, node: OnnxNode, query: Value, *others: Value | None) -> list[Value]:
    operands = [*others, *[None] * (16 - len(others))]
    key, value, past_key, past_value, lengths, total, cosines, sines, places, bias, sinks = operands[:11]
    key_scale, value_scale, query_weight, key_weight, query_lengths = operands[11:]
    refuse_operands(k_scale=key_scale, v_scale=value_scale, query_seqlens=query_lengths)
    refuse_attributes(node, "sliding_window_cache", "qk_output")
    for name in ("k_quant_type", "v_quant_type"):
        if node.text(name, "NONE") != "NONE":
            raise unsupported(f"the attribute {name!r}", "Export the model with a cache of floats.")
    assert lengths and total
    queries, keys, values = _split(b, node, query, key, value)
    queries, keys = _normalized(b, node, queries, query_weight, "q"), _normalized(b, node, keys, key_weight, "k")
    (batch, heads, new, depth), wide = queries.shape, query.dtype.arithmetic
    expect(past_key is None or past_key.rank == 4, "past_key must have four axes")
    past = past_key.shape[2] if past_key else 0
    longest, capacity = _extents(b, node, total, past, new)
    appends = capacity == past + new and (batch == 1 or past == 0)

    expect(same(lengths.type.size, batch), f"seqlens_k {lengths.type} must have one length for each sequence")
    counts = b.map(lambda last: last + 1, along(b, b.cast(lengths, DType.I64), 0, 4))
    total = b.cast(single(b, total, "total_sequence_length"), DType.I64)
    starts = _starts(b, counts, total, past, new, longest, appends)
    if node.flag("do_rotary"):
        expect(bool(cosines and sines), "do_rotary needs cos_cache and sin_cache")
        assert cosines and sines
        cosine, sine = angles_at(b, _places(b, places, starts, total, new), cosines, sines)
        queries, keys = (rotated(b, x, cosine, sine, node.flag("rotary_interleaved")) for x in (queries, keys))
    present = after_past(b, keys, values, past_key, past_value)
    if not appends:
        present = (
            _written(b, present[0], starts, past, new, capacity),
            _written(b, present[1], starts, past, new, capacity),
        )

    expect(longest <= capacity, "total_sequence_length is more than the cache holds")
    keys, values = (b.part(x, 2, 0, longest) for x in present)
    mask = _mask(b, node, b.cast(bias, wide) if bias else b.constant(0, wide), starts, counts, new, longest)
    scale, cap = node.number("scale", 0) or 1 / math.sqrt(depth), node.number("softcap", 0)
    if sinks:
        expect(sinks.shape == (heads,), f"head_sink {sinks.type} must have one entry for each head")
        sinks = along(b, b.cast(sinks, wide), 1, 4)
    elif node.integer("smooth_softmax") == 1:
        sinks = b.constant(0, wide)
    if sinks or cap > 0:
        result = attend_in_stages(b, queries, keys, values, mask, scale, cap, sinks)[-1]
    else:
        result = attend(b, queries, keys, values, mask, scale)
    return [b.cast(joined_heads(b, result), query.dtype), *present]


def _places(b: Builder, given: Value | None, starts: Value, total: Value, new: int) -> Value:
    """The position of each new token. In a first prompt they count up from the first of those that are given."""
    steps = b.reshape(b.positions(new), (1, new))
    if given is None:
        return b.apply("add", b.reshape(starts, (starts.shape[0], 1)), steps)
    expect(given.rank == 2, f"the position_ids {given.type} must be a batch of sequences")
    first = b.part(b.part(given, 0, 0, 1), 1, 0, 1)
    return b.map(
        lambda x, first, step, total: select(apply("eq", total, new), first + step, x), given, first, steps, total
    )
