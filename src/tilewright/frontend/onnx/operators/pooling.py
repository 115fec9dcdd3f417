"""Pooling over windows and over whole images."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from tilewright.core.dtypes import DType, Shape
from tilewright.core.scalar import Expr, apply, cast, clamp, select
from tilewright.core.sizes import larger, possibly, smaller, surely
from tilewright.frontend.decompositions import pooled
from tilewright.frontend.limits import check_table
from tilewright.frontend.onnx.measuring import extents
from tilewright.frontend.onnx.node import OnnxNode, along, unsupported
from tilewright.frontend.onnx.operators.convolution import auto_pad, window_of, written_window
from tilewright.frontend.onnx.operators.reductions import mean_over
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same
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
        last = larger(smaller(last, (before + extent - 1) // step), last - 1)  # No window starts past the input.
        pads.append((before, larger(last * step + reach - before - extent, 0)))
    return written, replace(written, pads=tuple(pads))


@operator("MaxPool")
def max_pool(b: Builder, node: OnnxNode, x: Value) -> list[Value]:
    _, window = _windows(node, x)
    largest = b.add(Pool(window, "max"), x)
    return [largest, _places(b, node, x, window, largest)] if node.wants(1) else [largest]


def axis_cells(b: Builder, window: Window, shape: Shape, axis: int) -> Value:
    """The coordinate that each tap of each window reads along a spatial axis: `[windows, taps]`."""
    starts, taps = b.positions(window.output_shape(shape)[axis], 0, 2), b.positions(window.kernel[axis])
    check_table(starts.shape[0] * window.kernel[axis])
    step, dilation, before = window.strides[axis], window.dilations[axis], window.pads[axis][0]
    return b.map(lambda start, tap: start * step + tap * dilation - before, starts, taps)


def _places(b: Builder, node: OnnxNode, x: Value, window: Window, largest: Value) -> Value:
    """The flat index of the first cell in each window that holds its largest value."""
    rank, spatial = x.rank - 2, x.shape[2:]

    def coordinate(axis: int, extent: int) -> Value:
        cells, shape = axis_cells(b, window, x.shape, axis), [1] * 2 * rank
        shape[axis], shape[rank + axis] = cells.shape
        # A tap in the padding reads its nearest neighbour in the window instead.
        low = b.reduce("min", b.map(lambda i: select((i >= 0) & (i < extent), i, extent - 1), cells), [1])
        high = b.reduce("max", b.map(lambda i: select((i >= 0) & (i < extent), i, 0), cells), [1])
        return b.reshape(b.map(clamp, cells, low, high), shape)

    coordinates = list(map(coordinate, range(rank), spatial))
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

    return b.map(in_storage_order, first, b.reshape(b.positions(math.prod(x.shape[:2])), x.shape[:2] + (1,) * rank))


@operator("AveragePool")
def average_pool(b: Builder, node: OnnxNode, x: Value) -> Value:
    written, window = _windows(node, x)
    overhang = any(possibly(new[1] > old[1]) for old, new in zip(written.pads, window.pads, strict=True))
    if overhang and node.flag("count_include_pad") and max(window.dilations) > 1:
        what = "count_include_pad with dilated windows that pass the padding, where runtimes disagree on the divisor,"
        raise unsupported(what, "Write the padding out in `pads`, and drop ceil_mode.")
    wide = x.dtype.arithmetic
    totals = pooled(b, b.cast(x, wide), window, "add")
    counted = written.pads if node.flag("count_include_pad") else [(0, 0)] * len(written.pads)

    def count(axis: int, before: int, after: int) -> Value:
        """The cells of each window that are counted, along one axis."""
        extent, cells = x.shape[2 + axis], axis_cells(b, window, x.shape, axis)
        if all(surely(a <= z) for a, z in zip(window.pads[axis], (before, after), strict=True)):
            return b.constant(window.kernel[axis], DType.I64)
        counts = b.reduce("add", b.map(lambda i: cast((i >= -before) & (i < extent + after), i.dtype), cells), [1])
        if counts.constant is not None and len(np.unique(counts.constant)) == 1:
            return b.constant(counts.constant.flat[0], DType.I64)
        return along(b, counts, axis, x.rank - 2)

    def reciprocal(*counts: Expr) -> Expr:
        return cast(1 / cast(apply("max", functools.reduce(Expr.__mul__, counts), 1), DType.F64), wide)

    scale = b.map(reciprocal, *(count(axis, *pair) for axis, pair in enumerate(counted)))
    return b.map(lambda total, scale: cast(total * scale, x.dtype), totals, scale)


@operator("LpPool", "GlobalLpPool")
def lp_pool(b: Builder, node: OnnxNode, x: Value) -> Value:
    p = node.integer("p")
    expect(p > 0, "p must be positive")
    powers = b.map(lambda x: x * x if p == 2 else apply("pow", apply("abs", x), p), b.cast(x, x.dtype.arithmetic))
    if node.op_type == "LpPool":
        totals = pooled(b, powers, _windows(node, x)[1], "add")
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
    expect(x.rank == len(window.kernel) + 2, "the input and the kernel do not fit")
    expect_same(x.shape, indices.shape, "the input and the indices differ in shape")
    axes = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    natural = (*x.shape[:2], *((n - 1) * step + taps - sum(pad) for n, step, taps, pad in axes))
    shape = extents(b, output_shape, "the output shape") if output_shape else natural
    size = math.prod(shape)
    zeros = b.full([size], 0, x.dtype)
    return b.reshape(b.add(Scatter((None,)), zeros, x, b.checked_indices(indices, size)), shape)
