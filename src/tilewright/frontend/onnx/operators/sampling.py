"""GridSample and DeformConv, which read images at coordinates that are data, and AffineGrid, which makes those."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, clamp, number, select
from tilewright.core.sizes import is_fixed, surely
from tilewright.frontend.limits import check_shape, check_table
from tilewright.frontend.onnx.measuring import extents
from tilewright.frontend.onnx.node import OnnxNode, along
from tilewright.frontend.onnx.operators.convolution import add_channel_bias, conv_window
from tilewright.frontend.onnx.operators.pooling import axis_cells
from tilewright.frontend.onnx.operators.resize import cubic_weight, linear_weight
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same
from tilewright.graph.ops.indexing import Gather

_OFFSETS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}
FEW_TAPS = 8
"""Up to this many are added in one expression, which finishes each plane while it is in the cache."""


def _last_cell(extent: int, dtype: DType) -> Any:
    """A number, or an expression if the extent is a run-time size."""
    return extent - 1 if is_fixed([extent]) else number(extent - 1, dtype)


def _reflected(x: Expr, extent: int, margin: float) -> Expr:
    if extent == 1 and not margin:
        return x * 0
    period = 2 * (_last_cell(extent, x.dtype) + 2 * margin)
    phase = x + margin - apply("floor", (x + margin) / period) * period
    folded = apply("min", phase, period - phase) - margin
    return folded if margin or surely(extent > 1) else select(period > 0, folded, x * 0)


def _axis_taps(
    b: Builder, at: Value, offsets: Value, extent: int, mode: str, padding: str, margin: float
) -> tuple[Value, Value]:
    """The cells that are read along one axis, and their weights. The image ends `margin` past its outer cells."""
    taps = b.map(lambda at, offset: apply("round" if mode == "nearest" else "floor", at) + offset, at, offsets)

    def cell(tap: Expr) -> Expr:
        folded = apply("round", _reflected(tap, extent, margin)) if padding == "reflection" else tap
        return clamp(cast(folded, DType.I32), 0, extent - 1)

    def weight(tap: Expr, at: Expr) -> Expr:
        value = (
            1.0 if mode == "nearest" else linear_weight(tap - at) if mode == "linear" else cubic_weight(tap - at, -0.75)
        )
        inside = (tap >= 0) & (tap <= extent - 1) if padding == "zeros" else apply("eq", tap, tap)
        return select(inside, value, cast(inside, at.dtype))

    return b.map(cell, taps), b.map(weight, taps, at)


def _term(value: Expr, weight: Expr) -> Expr:
    """A cell that stands in for one outside the image may be infinite."""
    return select(apply("eq", weight, 0), 0, value * weight)


def sample(b: Builder, x: Value, coordinates: Sequence[Value], mode: str, padding: str, margin: float = 0) -> Value:
    """`x` is `[n, c, *spatial]`, each coordinate `[n, *points]` in cells, and the result `[n, c, *points]`.

    The cells and weights of each point are found once, and all channels then read them.
    """
    rank, (batch, *points), count = len(coordinates), coordinates[0].shape, len(_OFFSETS[mode])
    for extent in x.shape[2:]:
        expect(extent > 0, "an empty image cannot be sampled")
    cells, weights = [], []
    for axis, at in enumerate(coordinates):
        offsets = np.reshape(_OFFSETS[mode], (count, *[1] * (rank - axis)))
        spread = b.reshape(at, (batch, 1, *[1] * rank, math.prod(points)))
        cell, weight = _axis_taps(
            b, spread, b.constant(offsets, at.dtype, "taps"), x.shape[2 + axis], mode, padding, margin
        )
        cells.append(cell)
        weights.append(weight)
    strides, taps = [math.prod(x.shape[3 + axis :]) for axis in range(rank)], count**rank
    flat = b.map(lambda *cells: functools.reduce(Expr.__add__, map(Expr.__mul__, cells, strides)), *cells)
    product = b.map(lambda *weights: cast(functools.reduce(Expr.__mul__, weights), x.dtype), *weights)
    flat, product = (b.reshape(value, (batch, taps, *points)) for value in (flat, product))
    planes, read = b.reshape(x, (*x.shape[:2], math.prod(x.shape[2:]))), (0, 1, None)
    if taps > FEW_TAPS:
        flat, product = (b.reshape(value, (batch, 1, taps, *points)) for value in (flat, product))
        values = b.add(Gather(read, (*x.shape[:2], taps, *points)), planes, flat)
        return b.reduce("add", b.map(_term, values, product), [2], keep=False)
    terms = []
    for tap in range(taps):
        values = b.add(Gather(read, (*x.shape[:2], *points)), planes, b.slice(flat, 1, tap, tap + 1))
        terms.append(b.map(_term, values, b.slice(product, 1, tap, tap + 1)))
    return b.map(lambda *terms: functools.reduce(Expr.__add__, terms), *terms)


@operator("GridSample")
def grid_sample(b: Builder, node: OnnxNode, x: Value, grid: Value) -> Value:
    rank, aligned = x.rank - 2, node.flag("align_corners")
    expect(rank > 0 and grid.rank == x.rank, "the grid does not fit the input")
    expect_same((grid.shape[0], grid.shape[-1]), (x.shape[0], rank), "the grid does not fit the input")
    mode = node.choice("mode", *_OFFSETS, "bilinear", "bicubic").removeprefix("bi")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    points = b.cast(b.reshape(grid, (x.shape[0], math.prod(grid.shape[1:-1]), rank)), grid.dtype.arithmetic)

    def coordinate(axis: int) -> Value:
        extent = x.shape[2 + axis]
        column = b.reshape(b.slice(points, 2, rank - 1 - axis, rank - axis), grid.shape[:-1])

        def in_cells(u: Expr) -> Expr:
            at = (u + 1) / 2 * (extent - 1) if aligned else ((u + 1) * extent - 1) / 2
            if padding == "zeros" or mode == "cubic":
                return at
            margin = 0 if aligned else 0.5
            return clamp(_reflected(at, extent, margin) if padding == "reflection" else at, 0, extent - 1)

        return b.map(in_cells, column)

    image = b.cast(x, x.dtype.arithmetic if x.dtype.is_float else DType.F64)
    sampled = sample(b, image, [coordinate(axis) for axis in range(rank)], mode, padding, 0 if aligned else 0.5)
    return b.cast(sampled, x.dtype)


@operator("AffineGrid")
def affine_grid(b: Builder, node: OnnxNode, theta: Value, size: Value) -> Value:
    """ONNX's own definition loses the axis of a batch of one, and counts cells with a rounded step."""
    shape = extents(b, size, "the size")
    rank, wide = len(shape) - 2, theta.dtype.arithmetic
    expect(rank in (2, 3), f"theta does not fit the size {list(shape)}")
    expect_same(theta.shape, (shape[0], rank, rank + 1), f"theta does not fit the size {list(shape)}")
    check_shape(shape)

    def column(p: int) -> Value:
        return b.reshape(b.slice(b.cast(theta, wide), 2, p, p + 1), (shape[0], *[1] * rank, rank))

    operands = [column(rank)]
    for axis, extent in enumerate(shape[2:]):
        span = extent - 1 if node.flag("align_corners") else extent
        # A single cell is at both corners. ONNX Runtime takes the last one.
        steps, spans = b.positions(extent, dtype=DType.F64), b.constant(span, DType.F64)
        centres = b.map(
            lambda i, n, span: cast(select(span > 0, (2 * i + 1 - n) / span, 1), wide),
            steps,
            b.constant(extent, DType.F64),
            spans,
        )
        operands += [column(rank - 1 - axis), along(b, b.named(centres, "centres"), 1 + axis, rank + 2)]
    return b.map(lambda shift, *v: cast(sum(map(Expr.__mul__, v[::2], v[1::2]), shift), theta.dtype), *operands)


@operator("DeformConv")
def deform_conv(
    b: Builder,
    node: OnnxNode,
    x: Value,
    kernel: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    window, groups, sets = conv_window(node, x, kernel), node.integer("group"), node.integer("offset_group")
    (batch, channels), rank, spatial = x.shape[:2], x.rank - 2, window.output_shape(x.shape)
    taps, places, wide = math.prod(window.kernel), math.prod(spatial), x.dtype.arithmetic
    fits = min(groups, sets) > 0 and channels == kernel.shape[1] * groups and channels % sets == 0
    expect(fits, "the kernel or the offsets do not fit")
    expect_same(offset.shape, (batch, sets * taps * rank, *spatial), "the kernel or the offsets do not fit")
    check_table(taps * places)
    shifts, coordinates = b.reshape(b.cast(offset, wide), (batch * sets, taps, rank, places)), []
    for axis in range(rank):
        cells, spread = b.cast(axis_cells(b, window, x.shape, axis), wide), [1] * 2 * rank
        spread[rank + axis], spread[axis] = cells.shape
        regular = b.broadcast(b.reshape(b.transpose(cells, (1, 0)), spread), window.kernel + spatial)
        shifted = b.apply("add", b.slice(shifts, 2, axis, axis + 1), b.reshape(regular, (taps, 1, places)))
        coordinates.append(b.reshape(shifted, (batch * sets, taps * places)))
    images = b.reshape(b.cast(x, wide), (batch * sets, channels // sets, *x.shape[2:]))
    columns = sample(b, images, coordinates, "linear", "zeros")
    if mask:
        columns = b.apply("mul", columns, b.reshape(b.cast(mask, wide), (batch * sets, 1, taps * places)))
    depth = kernel.shape[1] * taps
    filters = b.reshape(b.cast(kernel, wide), (groups, kernel.shape[0] // groups, depth))
    products = b.contract("gkc,ngcp->ngkp", filters, b.reshape(columns, (batch, groups, depth, places)))
    return add_channel_bias(b, b.cast(b.reshape(products, (batch, kernel.shape[0], *spatial)), x.dtype), bias)
