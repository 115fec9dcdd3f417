"""Operators that change the height and width of an image."""

from __future__ import annotations

import itertools

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Expr, cast
from tilewright.frontend.limits import check_table
from tilewright.frontend.tflite.fixed_point import rounded_shift
from tilewright.frontend.tflite.registry import REAL, TfliteNode, operator
from tilewright.frontend.tflite.requantization import f32, nearest
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import Gather

_BITS = 10
"""The fraction bits of a coordinate in an image of integers."""


def _extents(x: Tensor, size: Tensor) -> list[tuple[int, int]]:
    """Returns the old and the new extent of the height, and of the width."""
    x.expect_rank(4)
    pairs = list(zip(x.shape[1:3], size.integers("the size", 2), strict=True))
    expect(min(map(min, pairs)) > 0, "the image or its new size is empty")
    check_table(max(map(max, pairs)))
    return pairs


def _ratio(node: TfliteNode, old: int, new: int) -> tuple[int, int]:
    return (old - 1, new - 1) if node.option("align_corners") and new > 1 else (old, new)


def _pixels(b: Builder, x: Tensor, rows: Array, columns: Array) -> Value:
    places = b.constant(rows[:, None, None], DType.I32, "rows"), b.constant(columns[:, None], DType.I32, "columns")
    return b.add(Gather((0, None, None, 3), (x.shape[0], len(rows), len(columns), x.shape[3])), x.value, *places)


@operator("RESIZE_NEAREST_NEIGHBOR", types=REAL)
def resize_nearest(b: Builder, node: TfliteNode, x: Tensor, size: Tensor) -> Value:
    def sources(old: int, new: int) -> Array:
        above, below = _ratio(node, old, new)
        at = (np.arange(new, dtype=f32) + f32(0.5 if node.option("half_pixel_centers") else 0)) * (
            f32(above) / f32(below)
        )
        return np.asarray(np.minimum(nearest(at) if node.option("align_corners") else np.floor(at), old - 1))

    return _pixels(b, x, *itertools.starmap(sources, _extents(x, size)))


@operator("RESIZE_BILINEAR", types=REAL)
def resize_bilinear(b: Builder, node: TfliteNode, x: Tensor, size: Tensor) -> Value:
    working = {DType.I8: DType.I32, DType.I16: DType.I64}.get(x.dtype, x.dtype)
    one, is_centred = 1 << _BITS if x.is_quantized else 1, node.option("half_pixel_centers")

    def neighbours(old: int, new: int) -> tuple[Array, Array, Array]:
        """Returns the pixel before each new one, the pixel after it, and the weight of the latter."""
        above, below = _ratio(node, old, new)
        if x.is_quantized:
            step = (one * above + below // 2) // below
            at: Array = np.arange(new) * step + (step // 2 - one // 2 if is_centred else 0)
        else:
            half = f32(0.5 if is_centred else 0)
            at = (np.arange(new, dtype=f32) + half) * (f32(above) / f32(below)) - half
        before = np.clip(at // one, 0, old - 1)
        return before, np.clip(-(-at // one), 0, old - 1), at - before * one

    (*rows, down), (*columns, across) = itertools.starmap(neighbours, _extents(x, size))
    corners = [_pixels(b, x, *pair) for pair in itertools.product(rows, columns)]

    def element(down: Expr, across: Expr, *corners: Expr) -> Expr:
        a, b, c, d = (cast(corner, working) for corner in corners)
        total = (a * (one - across) + b * across) * (one - down) + (c * (one - across) + d * across) * down
        return cast(rounded_shift(total, 2 * _BITS), x.dtype) if x.is_quantized else total

    weights = b.constant(down[:, None, None], working, "down"), b.constant(across[:, None], working, "across")
    return b.map(element, *weights, *corners)
