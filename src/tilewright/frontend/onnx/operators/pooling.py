"""Pooling over windows and over whole images."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from tilewright.core.dtypes import Array, DType, Shape
from tilewright.core.scalar import Expr, apply, cast, select
from tilewright.frontend.onnx.limits import check_table
from tilewright.frontend.onnx.node import OnnxNode, known_integers, unsupported
from tilewright.frontend.onnx.operators.convolution import auto_pad, window_of, written_window
from tilewright.frontend.onnx.operators.generators import positions
from tilewright.frontend.onnx.operators.reductions import mean_over
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import Gather, Scatter
from tilewright.graph.ops.windows import Pool, Window


def _windows(node: OnnxNode, x: Value) -> tuple[Window, Window]:
    """The window as written, and with the cells that `ceil_mode` adds at the end as more padding."""
    written = window_of(node, x.shape, node.integers("kernel_shape"))
    if not node.flag("ceil_mode") or auto_pad(node).startswith("SAME"):
        return written, written
    pads = []
    for extent, (before, after), step, reach in zip(
        x.shape[2:], written.pads, written.strides, written.reach(), strict=True
    ):
        last = -(-(before + extent + after - reach) // step)
        if last * step >= before + extent:  # No window starts past the input.
            last -= 1
        pads.append((before, max(last * step + reach - before - extent, 0)))
    return written, replace(written, pads=tuple(pads))


def window_cells(window: Window, shape: Shape) -> list[Array]:
    """For each spatial axis, the coordinate that each tap of each window reads: `[windows, taps]`."""
    counts = window.output_shape(shape)
    check_table(max(count * taps for count, taps in zip(counts, window.kernel, strict=True)))
    return [
        np.add.outer(np.arange(count) * step - before, np.arange(taps) * dilation)
        for count, taps, step, dilation, (before, _) in zip(
            counts, window.kernel, window.strides, window.dilations, window.pads, strict=True
        )
    ]


def _pool(b: Builder, x: Value, window: Window, combiner: str) -> Value:
    if window.kernel == window.reach() == x.shape[2:] and not any(map(any, window.pads)):
        return b.reduce(combiner, x, range(2, x.rank))
    return b.add(Pool(window, combiner), x)


@operator("MaxPool")
def max_pool(b: Builder, node: OnnxNode, x: Value) -> list[Value]:
    _, window = _windows(node, x)
    largest = b.add(Pool(window, "max"), x)
    return [largest, _places(b, node, x, window, largest)] if node.wants(1) else [largest]


def _places(b: Builder, node: OnnxNode, x: Value, window: Window, largest: Value) -> Value:
    """The flat index of the first cell in each window that holds its largest value."""
    rank, spatial = x.rank - 2, x.shape[2:]
    coordinates = []
    for axis, cells in enumerate(window_cells(window, x.shape)):
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = cells.shape
        # A tap in the padding reads its nearest neighbour in the window instead.
        inside = (cells >= 0) & (cells < spatial[axis])
        low = np.where(inside, cells, spatial[axis] - 1).min(1, keepdims=True)
        high = np.where(inside, cells, 0).max(1, keepdims=True)
        coordinates.append(b.constant(np.clip(cells, low, high).reshape(shape), DType.I64))
    patches = b.add(Gather((0, 1, *[None] * rank), largest.shape + window.kernel), x, *coordinates)
    plane = math.prod(spatial)
    strides = [math.prod(spatial[axis + 1 :]) for axis in range(rank)]

    def place(value: Expr, peak: Expr, *at: Expr) -> Expr:
        flat = functools.reduce(Expr.__add__, (i * stride for i, stride in zip(at, strides, strict=True)))
        return select(value < peak, plane, flat)

    candidates = b.map(place, patches, b.reshape(largest, largest.shape + (1,) * rank), *coordinates)
    first = b.reduce("min", candidates, range(x.rank, x.rank + rank), keep=False)

    def in_storage_order(flat: Expr, image: Expr) -> Expr:
        if node.flag("storage_order"):
            digits = (apply("mod", flat / strides[p], spatial[p]) * math.prod(spatial[:p]) for p in range(rank))
            flat = functools.reduce(Expr.__add__, digits)
        return image * plane + flat

    return b.map(in_storage_order, first, b.reshape(positions(b, math.prod(x.shape[:2])), x.shape[:2] + (1,) * rank))


@operator("AveragePool", note="Not with dilations, count_include_pad and an overhang from ceil_mode all at once.")
def average_pool(b: Builder, node: OnnxNode, x: Value) -> Value:
    written, window = _windows(node, x)
    overhang = any(new[1] > old[1] for old, new in zip(written.pads, window.pads, strict=True))
    if overhang and node.flag("count_include_pad") and max(window.dilations) > 1:
        what = "count_include_pad with dilated windows that pass the padding, where runtimes disagree on the divisor,"
        raise unsupported(what, "Write the padding out in `pads`, and drop ceil_mode.")
    wide = x.dtype.arithmetic
    totals = _pool(b, b.cast(x, wide), window, "add")
    counted = written.pads if node.flag("count_include_pad") else [(0, 0)] * len(written.pads)
    divisor = np.ones(())
    for cells, extent, (before, after) in zip(window_cells(window, x.shape), x.shape[2:], counted, strict=True):
        counts = ((cells >= -before) & (cells < extent + after)).sum(1)
        divisor = np.multiply.outer(divisor, counts[:1] if (counts == counts[0]).all() else counts)
    scale = b.constant(1 / np.maximum(divisor, 1), wide, "window_scale")
    return b.map(lambda total, scale: cast(total * scale, x.dtype), totals, scale)


@operator("LpPool", "GlobalLpPool")
def lp_pool(b: Builder, node: OnnxNode, x: Value) -> Value:
    p = node.integer("p")
    expect(p > 0, "p must be positive")
    powers = b.map(lambda x: x * x if p == 2 else apply("pow", apply("abs", x), p), b.cast(x, x.dtype.arithmetic))
    if node.op_type == "LpPool":
        totals = _pool(b, powers, _windows(node, x)[1], "add")
    else:
        totals = b.reduce("add", powers, range(2, x.rank))
    return b.map(lambda total: cast(apply("sqrt", total) if p == 2 else apply("pow", total, 1 / p), x.dtype), totals)


@operator("GlobalAveragePool")
def global_average_pool(b: Builder, node: OnnxNode, x: Value) -> Value:
    return mean_over(b, x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.reduce("max", x, range(2, x.rank))


@operator("MaxUnpool")
def max_unpool(b: Builder, node: OnnxNode, x: Value, indices: Value, output_shape: Value | None = None) -> Value:
    window = written_window(node, node.integers("kernel_shape"))
    expect(x.shape == indices.shape and x.rank == len(window.kernel) + 2, "the input, indices and kernel do not fit")
    axes = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    natural = (*x.shape[:2], *((n - 1) * step + taps - sum(pad) for n, step, taps, pad in axes))
    shape = known_integers(output_shape, "the output shape") if output_shape else natural
    size = math.prod(shape)
    zeros = b.broadcast(b.constant(0, x.dtype), [size])
    return b.reshape(b.add(Scatter((None,)), zeros, x, b.checked_indices(indices, size)), shape)
