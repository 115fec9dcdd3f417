"""Operators that sort, or whose result has a size that depends on data."""

from __future__ import annotations

import math

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply, cast, select
from tilewright.core.sizes import smaller
from tilewright.frontend.onnx.measuring import one_extent, trimmed
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.operators.gathers import all_but
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import Check, Gather, Scatter
from tilewright.graph.ops.reductions import Accumulate
from tilewright.graph.ops.selection import Compact, Rank


def _keys(b: Builder, x: Value, shape: tuple[int, int, int]) -> Value:
    return b.reshape(b.cast(x, DType.U8 if x.dtype is DType.BOOL else x.dtype.arithmetic), shape)


def _true_places(b: Builder, mask: Value, name: str) -> Value:
    if mask.constant is not None:
        return b.constant(np.flatnonzero(mask.constant), DType.I64)
    # Two results of one mask have one size.
    earlier = (x.outputs for x in reversed(b.nodes) if isinstance(x.op, Compact) and x.inputs == (mask,))
    places, count = next(earlier, None) or b.add_many(Compact(), b.reshape(mask, [mask.type.size]))
    return trimmed(b, places, 0, count, name)


@operator("TopK")
def top_k(b: Builder, node: OnnxNode, x: Value, k: Value | None = None) -> list[Value]:
    axis, count = node.axis(x.rank), one_extent(b, k, "k") if k else node.integer("k")
    order = [*(p for p in range(x.rank) if p != axis), axis]
    lists = b.transpose(x, order)
    keys = _keys(b, lists, (math.prod(lists.shape[:-1]), x.shape[axis], 1))
    ranked = b.reshape(b.add(Rank(count, node.flag("largest", True)), keys), (*lists.shape[:-1], count))
    indices = b.transpose(ranked, map(order.index, range(x.rank)))
    return [b.add(Gather(all_but(axis, x.rank), indices.shape), x, indices), indices]


@operator("NonZero")
def non_zero(b: Builder, node: OnnxNode, x: Value) -> Value:
    places = _true_places(b, b.cast(x, DType.BOOL), node.outputs[0])
    if x.rank <= 1:
        return b.broadcast(b.reshape(places, (1, *places.shape)), (x.rank, *places.shape))
    columns = ([math.prod(x.shape[p + 1 :]) for p in range(x.rank)], x.shape)
    strides, extents = (b.reshape(b.constant(numbers, DType.I64), (x.rank, 1)) for numbers in columns)
    return b.map(lambda i, stride, n: apply("fmod", i / stride, n), places, strides, extents)


@operator("Compress")
def compress(b: Builder, node: OnnxNode, x: Value, condition: Value) -> Value:
    expect(condition.rank == 1, "the condition must be a vector")
    x = x if "axis" in node.attributes else b.reshape(x, [x.type.size])
    axis = node.axis(x.rank, 0)
    mask = b.slice(condition, 0, 0, x.shape[axis])
    if mask is not condition:
        unset = b.apply("not", b.slice(condition, 0, x.shape[axis], None))
        mask = b.add(Check("the condition selects an entry past the end"), mask, unset)
    return b.take(x, _true_places(b, mask, node.outputs[0]), axis)


@operator("Unique")
def unique(b: Builder, node: OnnxNode, x: Value) -> list[Value]:
    x = x if "axis" in node.attributes else b.reshape(x, [x.type.size])
    axis = node.axis(x.rank, 0)
    extent, zeros = x.shape[axis], b.full([x.shape[axis]], 0, DType.I64)
    if extent == 0:
        return [x, zeros, zeros, zeros]
    expect(x.type.size != 0, "the entries along the axis are empty")
    rows = _keys(
        b, b.transpose(x, [axis, *(p for p in range(x.rank) if p != axis)]), (1, extent, x.type.size // extent)
    )
    order = b.reshape(b.add(Rank(extent), rows), [extent])
    ordered = b.take(rows, order, 1)
    # Each run of equal rows in sorted order is a group, and its first row is the one that comes first in `x`.
    differs = b.map(
        lambda x, y: apply("ne", x, y) & (apply("eq", x, x) | apply("eq", y, y)),
        b.slice(ordered, 1, 1, None),
        b.slice(ordered, 1, 0, -1),
    )
    starts = b.pad(b.reduce("max", differs, [0, 2], keep=False), [(smaller(extent, 1), 0)], True)
    places, count = b.add_many(Compact(), b.part(starts, 0, 0, extent))
    firsts = b.take(order, places, 0)
    groups = b.map(lambda seen: seen - 1, b.add(Accumulate("add", 0), b.cast(starts, DType.I64)))
    if not node.flag("sorted"):
        index = b.positions(extent)
        keys = b.map(lambda first, i, count: select(i < count, first, extent), firsts, index, count)
        by_arrival = b.reshape(b.add(Rank(extent), b.reshape(keys, (1, extent, 1))), [extent])
        firsts = b.take(firsts, by_arrival, 0)
        groups = b.take(b.add(Scatter((None,)), zeros, index, by_arrival), groups, 0)
    inverse = b.add(Scatter((None,)), zeros, groups, order)
    sizes = b.add(Scatter((None,), "add"), zeros, b.full([extent], 1, DType.I64), groups)
    firsts = trimmed(b, firsts, 0, count, node.outputs[0])
    return [b.take(x, firsts, axis), firsts, inverse, b.part(sizes, 0, 0, firsts.shape[0])]


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(b: Builder, node: OnnxNode, x: Value) -> Value:
    expect(x.rank in (1, 2), "it takes a list of tokens, or a batch of lists")
    pool, starts, slots = (node.integers(name) for name in ("pool_int64s", "ngram_counts", "ngram_indexes"))
    expect(min(slots) >= 0, "an n-gram's index is negative")
    tokens = b.reshape(b.cast(x, DType.I64), (math.prod(x.shape[:-1]), x.shape[-1], 1))
    totals = []
    for size, (start, stop) in enumerate(zip(starts, (*starts[1:], len(pool)), strict=True), 1):
        grams = np.array(pool[start:stop], np.int64).reshape(-1, size)
        total = b.full((tokens.shape[0], len(grams)), 0, DType.F32)
        wanted = node.integer("min_gram_length") <= size <= node.integer("max_gram_length") and len(grams) > 0
        widest = min(node.integer("max_skip_count") + 1, (x.shape[-1] - 1) // (size - 1)) if size > 1 else 1
        for stride in range(1, widest + 1) if wanted else ():
            room = x.shape[-1] - stride * (size - 1)
            windows = b.constant(np.add.outer(np.arange(room), np.arange(size) * stride), DType.I32)
            same = b.apply("eq", b.take(tokens, windows, 1), b.constant(grams.T))
            found = b.cast(b.reduce("min", same, [2], keep=False), DType.F32)
            total = b.apply("add", total, b.reduce("add", found, [1], keep=False))
        totals.append(total)
    zeros = b.full((tokens.shape[0], max(slots) + 1), 0, DType.F32)
    counts = b.add(Scatter((0, None), "add"), zeros, b.concat(totals, 1), b.constant(slots, DType.I64))
    mode = node.choice("mode", "TF", "IDF", "TFIDF")
    weights = b.constant(1 if mode == "TF" else node.attributes.get("weights", 1), DType.F32)
    result = b.map(lambda n, weight: (cast(n > 0, n.dtype) if mode == "IDF" else n) * weight, counts, weights)
    return b.reshape(result, (*x.shape[:-1], max(slots) + 1))
