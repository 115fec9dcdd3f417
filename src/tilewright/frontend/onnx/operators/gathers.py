"""Reads and writes at indices that are data, and masks made from positions."""

from __future__ import annotations

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, select
from tilewright.core.sizes import is_fixed, possibly, surely, whole
from tilewright.frontend.decompositions import coordinates
from tilewright.frontend.onnx.measuring import one_extent
from tilewright.frontend.onnx.node import OnnxNode, along, normal_axis, single
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same
from tilewright.graph.ops.indexing import AxisSources, Check, Gather, Scatter

_COMBINERS = {"none": "", "add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "mean"}


def take(b: Builder, data: Value, indices: Value, axis: int) -> Value:
    """As `numpy.take`, with the indices checked. Evenly spaced constant indices are a slice."""
    extent = data.shape[axis]
    if not is_fixed([extent]) and indices.known is not None and indices.type.size == 1:
        index = whole(indices.known.item())
        if surely(index < 0) or surely(index >= 0):
            place = index + extent if index < 0 else index
            for fits in (place >= 0, place < extent):
                expect(fits, f"the index {index} is outside an axis of {extent}")
            return b.reshape(
                b.part(data, axis, place, 1), (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
            )
    # Only a lookup in a table names its indices, since checks with different messages share no code.
    is_lookup = data.constant is not None and indices.name
    checked = b.checked_indices(indices, extent, f"an index in {indices.name!r}" if is_lookup else "an index")
    if checked.constant is not None and checked.type.size:
        flat = checked.constant.reshape(-1)
        step = int(flat[1] - flat[0]) if flat.size > 1 else 1
        if step > 0 and (np.diff(flat) == step).all():
            part = b.slice(data, axis, int(flat[0]), int(flat[-1]) + 1, step)
            return b.reshape(part, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))
    return b.take(data, checked, axis)


@operator("Gather")
def gather(b: Builder, node: OnnxNode, data: Value, indices: Value) -> Value:
    return take(b, data, indices, node.axis(data.rank))


def all_but(axis: int, rank: int) -> AxisSources:
    """The `axes` of a gather or scatter that takes its subscripts along one axis from an index tensor."""
    return tuple(None if p == axis else p for p in range(rank))


@operator("GatherElements")
def gather_elements(b: Builder, node: OnnxNode, data: Value, indices: Value) -> Value:
    axis = node.axis(data.rank)
    expect(indices.rank == data.rank, "the data and the indices differ in rank")
    return b.add(Gather(all_but(axis, data.rank), indices.shape), data, b.checked_indices(indices, data.shape[axis]))


@operator("GatherND")
def gather_nd(b: Builder, node: OnnxNode, data: Value, indices: Value) -> Value:
    batch = node.integer("batch_dims", 0)
    expect_same(data.shape[:batch], indices.shape[:batch], "the data and the indices differ in their batch axes")
    axes, shape, columns = coordinates(b, data, indices, batch)
    return b.add(Gather(axes, shape), data, *columns)


def _scatter(b: Builder, node: OnnxNode, axes: AxisSources, data: Value, updates: Value, *indices: Value) -> Value:
    combiner = node.lookup("reduction", _COMBINERS)
    if not updates.type.size:
        return data
    if data.dtype is DType.BOOL:
        combiner = {"add": "max", "mul": "min"}.get(combiner, combiner)
    if combiner != "mean":
        return b.add(Scatter(axes, combiner), data, updates, *indices)
    wide = DType.F64 if data.dtype.is_float else DType.I64 if data.dtype.is_signed else DType.U64
    totals = b.add(Scatter(axes, "add"), b.cast(data, wide), b.cast(updates, wide), *indices)
    counts = b.add(Scatter(axes, "add"), *(b.full(x.shape, 1, wide) for x in (data, updates)), *indices)
    return b.cast(b.apply("div" if wide.is_float else "floor_div", totals, counts), data.dtype)


@operator("ScatterElements", "Scatter")
def scatter_elements(b: Builder, node: OnnxNode, data: Value, indices: Value, updates: Value) -> Value:
    axis = node.axis(data.rank)
    expect(indices.rank == data.rank, "the indices do not fit the data")
    expect_same(indices.shape, updates.shape, "the indices and updates differ in shape")
    return _scatter(b, node, all_but(axis, data.rank), data, updates, b.checked_indices(indices, data.shape[axis]))


@operator("ScatterND")
def scatter_nd(b: Builder, node: OnnxNode, data: Value, indices: Value, updates: Value) -> Value:
    axes, shape, columns = coordinates(b, data, indices, 0)
    expect_same(updates.shape, shape, f"the updates must have the shape {list(shape)}")
    return _scatter(b, node, axes, data, updates, *columns)


@operator("TensorScatter")
def tensor_scatter(b: Builder, node: OnnxNode, cache: Value, update: Value, starts: Value | None = None) -> Value:
    axis = node.axis(cache.rank)
    extent, others = cache.shape[axis], [(*x.shape[:axis], *x.shape[axis + 1 :]) for x in (cache, update)]
    expect(axis > 0 and update.rank == cache.rank, "the update does not fit the cache")
    expect_same(others[0], others[1], "the update does not fit the cache")
    offsets = along(b, starts or b.constant(0, DType.I64), 0, cache.rank)
    places = b.apply("add", offsets, b.positions(update.shape[axis], axis, cache.rank))
    if node.choice("mode", "linear", "circular") == "circular":
        places = b.map(lambda i: apply("mod", i, extent), places)
    return b.add(Scatter(all_but(axis, cache.rank)), cache, update, b.checked_indices(places, extent))


@operator("OneHot")
def one_hot(b: Builder, node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    axis, count = node.axis(indices.rank + 1), one_extent(b, depth, "the depth")
    expect(values.shape == (2,) and possibly(count >= 0), "it takes two values and a depth that is not negative")

    def chosen(index: Expr, position: Expr, off: Expr, on: Expr) -> Expr:
        index = cast(index, DType.I64)
        return select(apply("eq", select(index < 0, index + count, index), position), on, off)

    spaced = b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    off, on = b.slice(values, 0, 0, 1), b.slice(values, 0, 1, 2)
    return b.map(chosen, spaced, b.positions(count, axis, spaced.rank), off, on)


@operator("Trilu")
def trilu(b: Builder, node: OnnxNode, x: Value, k: Value | None = None) -> Value:
    expect(x.rank >= 2, "it takes matrices")
    comparison, diagonal = "ge" if node.flag("upper") else "le", single(b, k or b.constant(0, DType.I64), "k")
    rows, columns = b.positions(x.shape[-2], 0, 2), b.positions(x.shape[-1])
    return b.map(lambda x, i, j, k: select(apply(comparison, j - i, k), x, 0), x, rows, columns, diagonal)


def reverse_prefixes(b: Builder, x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Reverses the first `lengths` entries along the time axis, for each entry of the batch."""
    steps = b.positions(x.shape[time_axis], time_axis, x.rank)
    ends = along(b, b.cast(lengths, DType.I64), batch_axis, x.rank)
    sources = b.map(lambda t, end: select(t < end, end - 1 - t, t), steps, ends)
    return b.add(Gather(all_but(time_axis, x.rank), x.shape), x, sources)


def checked_lengths(b: Builder, lengths: Value, batch: int, steps: int) -> Value:
    expect_same(lengths.shape, (batch,), f"there must be {batch} sequence lengths")
    valid = b.map(lambda n: (n >= 0) & (n <= steps), lengths)
    return b.add(Check(f"a sequence length is outside the range 0 to {steps}"), lengths, valid)


@operator("ReverseSequence")
def reverse_sequence(b: Builder, node: OnnxNode, x: Value, lengths: Value) -> Value:
    time_axis, batch_axis = (normal_axis(node.integer(name), x.rank) for name in ("time_axis", "batch_axis"))
    expect(time_axis != batch_axis, "the time axis is the batch axis")
    lengths = checked_lengths(b, lengths, x.shape[batch_axis], x.shape[time_axis])
    return reverse_prefixes(b, x, lengths, time_axis, batch_axis)
