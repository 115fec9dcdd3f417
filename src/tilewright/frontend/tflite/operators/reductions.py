"""Pools, and reductions along axes."""

from __future__ import annotations

import math

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, clamp, select
from tilewright.frontend.decompositions import channels_last, place_of_extreme, pooled
from tilewright.frontend.limits import check_table
from tilewright.frontend.tflite.operators.conversions import on_output_grid
from tilewright.frontend.tflite.registry import FLOAT, NUMBERS, REAL, TfliteNode, operator
from tilewright.frontend.tflite.requantization import Destination, Sums, activated, requantized, split_factor
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.frontend.tflite.windows import as_image, window_of
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.windows import Window
from tilewright.quantize.scaled import compact


@operator("AVERAGE_POOL_2D", "MAX_POOL_2D", types=REAL)
@operator("L2_POOL_2D", types=FLOAT)
def pool(b: Builder, node: TfliteNode, x: Tensor) -> Value:
    x = as_image(b, x)
    window = window_of(node, (node.option("filter_height"), node.option("filter_width")), x.shape[2:])
    check_table(math.prod(window.kernel) + math.prod(x.shape[2:]))
    if node.operator == "MAX_POOL_2D":
        result = pooled(b, x.value, window, "max")
    elif node.operator == "AVERAGE_POOL_2D":
        result = _average(b, x.value, window)
    else:
        result = b.apply("sqrt", _average(b, b.map(lambda x: x * x, x.value), window))
    if not x.is_quantized:
        return channels_last(b, activated(b, node, result))
    to = Destination.of(node.output, node.option("fused_activation_function"))
    result = on_output_grid(b, node, x.holding(result))
    expect(result.dtype is to.dtype, f"its result is {result.dtype.value}, not {to.dtype.value} as declared")
    return channels_last(b, b.map(lambda x: clamp(x, to.low, to.high), result))


def _average(b: Builder, x: Value, window: Window) -> Value:
    """Padding is not counted. Integers are rounded with ties away from zero."""
    axes = zip(window.output_shape(x.shape), window.strides, window.pads, window.kernel, x.shape[2:], strict=True)
    counts = [
        compact(np.minimum((starts := np.arange(count) * stride - before) + size, extent) - np.maximum(starts, 0))
        for count, stride, (before, _), size, extent in axes
    ]
    cells = compact(np.maximum(np.outer(*counts), 1))
    if x.dtype.is_float:
        return b.apply("mul", pooled(b, x, window, "add"), b.constant(1 / cells, x.dtype, "scale"))
    # Division has no vector form. A product with the reciprocal is exact while its error stays below 1 / cells.
    is_small = (int(x.dtype.highest) + 2) * int(cells.max()) ** 2 < 1 << 30

    def element(total: Expr, cells: Expr, reciprocal: Expr) -> Expr:
        size = apply("abs", total) + apply("shift_right", cells, 1)
        size = apply("mul_high", size * 4, reciprocal) if is_small else size / cells
        return cast(select(total < 0, -size, size), x.dtype)

    constants = b.constant(cells, DType.I32, "cells"), b.constant(-(-(1 << 30) // cells), DType.I32, "multiplier")
    return b.map(element, pooled(b, x, window, "add", DType.I32), *constants)


def _axes(x: Tensor, axes: Tensor) -> set[int]:
    return {x.axis(axis) for axis in axes.integers("the axes")} if x.rank else set()


@operator("REDUCE_MAX", "REDUCE_MIN", types=NUMBERS)
@operator("REDUCE_ALL", types=(DType.BOOL,))
def extreme(b: Builder, node: TfliteNode, x: Tensor, axes: Tensor) -> Value:
    combiner = "max" if node.operator == "REDUCE_MAX" else "min"
    return on_output_grid(b, node, x.holding(b.reduce(combiner, x.value, _axes(x, axes), node.option("keep_dims"))))


@operator("MEAN", "SUM", types=REAL)
def mean(b: Builder, node: TfliteNode, x: Tensor, axes: Tensor) -> Value:
    summed, keep = _axes(x, axes), node.option("keep_dims")
    count = math.prod(x.shape[axis] for axis in summed)
    expect(count > 0, "it reduces an empty axis")
    if not x.is_quantized:
        total = b.reduce("add", x.value, summed, keep)
        return b.map(lambda total: total / count, total) if node.operator == "MEAN" else total
    multiplier, exponent = map(int, split_factor(x.scale / node.output.scale))
    if node.operator == "MEAN":
        # TFLite Micro divides the multiplier, rounding down, and leaves it as much as a bit short of 31.
        shift = min(count.bit_length() - 1, 31 + exponent)
        multiplier, exponent = (multiplier << shift) // count, exponent - shift
    total = b.reduce("add", x.value, summed, keep, DType.I32)
    sums = Sums(total, count * int(x.dtype.lowest), count * int(x.dtype.highest), np.array(-count * x.zero_point))
    return requantized(b, sums, (multiplier, exponent), Destination.of(node.output), node.rounding)


@operator("ARG_MAX", "ARG_MIN", types=NUMBERS)
def arg_extreme(b: Builder, node: TfliteNode, x: Tensor, axis: Tensor) -> Value:
    expect(node.output.dtype.is_integer, "its result must be an integer")
    along = x.axis_from(axis)
    places = place_of_extreme(b, x.value, along, "max" if node.operator == "ARG_MAX" else "min")
    return b.cast(b.reshape(places, x.shape[:along] + x.shape[along + 1 :]), node.output.dtype)
