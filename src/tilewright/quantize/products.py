"""Convolutions and products of `Scaled` tensors, as exact sums of integer products.

    sum((a - za) * (b - zb))   =   sum(a * b) - zb * sum(a) - za * sum(b) + count * za * zb

The kernel computes the first sum. The others are constants when `b` is weights without a zero point.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from tilewright.core.dtypes import Array, DType, Shape
from tilewright.core.sizes import bound, is_fixed
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import TensorType, Value
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv
from tilewright.quantize.arithmetic import from_size
from tilewright.quantize.precisions import Precision
from tilewright.quantize.requantize import integers, narrowed
from tilewright.quantize.scaled import Grid, NoIntegerForm, Scaled, compact, power_of_two_above, ranked

T = TypeVar("T")


def by_side(side: int, own: T, other: T) -> tuple[T, T]:
    """Returns both in the order of the operands, with `own` on `side`."""
    return (other, own) if side else (own, other)


@dataclass(frozen=True, slots=True)
class Product:
    """What is common to a `Conv` and a `Contract`. A side is 0 or 1, for the operand."""

    op: Conv | Contract
    shapes: tuple[Shape, Shape]

    @property
    def shape(self) -> Shape:
        return self.op.infer(*(TensorType(DType.F32, shape) for shape in self.shapes))[0].shape

    @property
    def count(self) -> int:
        """The products in each sum, which may be a run-time size."""
        if isinstance(self.op, Conv):
            return math.prod(self.shapes[1][1:])
        return math.prod(n for label, n in self.op.extents(*self.shapes).items() if label not in self.op.result)

    @property
    def depth(self) -> int:
        """The most products in a sum."""
        return bound(self.count)

    def places(self, side: int) -> tuple[int | None, ...]:
        """For each axis of an operand, the axis of the result that runs along it."""
        if isinstance(self.op, Contract):
            labels = (self.op.left, self.op.right)[side]
            return tuple(
                self.op.result.index(x) if x in self.op.result and labels.count(x) == 1 else None for x in labels
            )
        return (side, *[None] * (len(self.shapes[side]) - 1))

    def summed_axes(self, side: int) -> tuple[int, ...]:
        return tuple(axis for axis, place in enumerate(self.places(side)) if place is None)

    def factors_out(self, side: int, array: Array) -> bool:
        """Whether `array`, which broadcasts to an operand, is the same all through each sum."""
        return all(ranked(array, len(self.shapes[side])).shape[axis] == 1 for axis in self.summed_axes(side))

    def in_result(self, side: int, array: Array) -> Array:
        """Lays out an array that factors out so that it broadcasts to the result."""
        array, shape = ranked(array, len(self.shapes[side])), [1] * len(self.shape)
        places = self.places(side)
        for extent, place in zip(array.shape, places, strict=True):
            if place is not None:
                shape[place] = extent
        return array.transpose(np.argsort([-1 if place is None else place for place in places])).reshape(shape)

    def channel_axis(self, side: int) -> int | None:
        """The axis of an operand that may have a scale for each entry, if the other operand is a constant."""
        if isinstance(self.op, Conv):
            return None if side else 1
        own, other = by_side(side, self.op.left, self.op.right)
        shared = [axis for axis in self.summed_axes(side) if other.count(own[axis]) == 1 == own.count(own[axis])]
        return max(
            (x for x in shared if is_fixed([self.shapes[side][x]])), key=self.shapes[side].__getitem__, default=None
        )

    def across(self, side: int, array: Array) -> Array | None:
        """An array along the `channel_axis` of `side`, laid out to broadcast to the other operand."""
        axis, other = self.channel_axis(side), self.shapes[1 - side]
        if array.size == 1:
            return array.reshape(())
        if axis is None or ranked(array, len(self.shapes[side])).shape[axis] != array.size:
            return None
        if isinstance(self.op, Conv):
            by_filter = np.repeat(array.reshape(self.op.groups, -1), other[0] // self.op.groups, axis=0)
            return by_filter.reshape(by_filter.shape + (1,) * (len(other) - 2))
        labels = self.op.left, self.op.right
        return array.reshape([-1 if label == labels[side][axis] else 1 for label in labels[1 - side]])

    def takes(self, side: int, grid: Grid) -> bool:
        """Whether an operand on `grid` can be used as it is."""
        one_padding = side == 1 or isinstance(self.op, Contract) or grid.zero_point.ndim == 0
        return one_padding and self.factors_out(side, grid.scale) and self.factors_out(side, grid.zero_point)


def weight_grid(weights: Array, summed_axes: tuple[int, ...], precision: Precision, largest: int) -> Grid:
    """A symmetric grid for each output channel, whose integers stay within `largest`."""
    peaks = np.abs(weights).max(summed_axes, keepdims=True).astype(np.float64)
    if not np.isfinite(peaks).all():
        raise NoIntegerForm("its weights are not all finite")
    scale = np.where(peaks > 0, peaks, peaks.max() or 1.0) / min(largest, int(precision.dtype.highest))
    return Grid.of(precision.dtype, scale if precision is Precision.INT8 else power_of_two_above(scale))


def rounding_bias(product: Product, side: int, error: Array, mean: Array) -> Array:
    """What an `error` in the weights of `side` adds to each channel on average, given the other operand's `mean`."""
    op = product.op
    if isinstance(op, Conv) and not is_fixed(product.shapes[0][2:]):
        # The mean has one value along an axis whose extent changes, so a window there sees no edge.
        if side == 0:
            return np.zeros(())
        axes = list(zip(product.shapes[0][2:], op.window.reach(), op.window.pads, strict=True))
        mean = np.broadcast_to(mean, (*mean.shape[:2], *(n if is_fixed([n]) else reach for n, reach, _ in axes)))
        op = replace(op, window=replace(op.window, pads=tuple(pad if is_fixed([n]) else (0, 0) for n, _, pad in axes)))
    (shift,) = op.evaluate(*by_side(side, error.astype(np.float32), mean.astype(np.float32)))
    others = tuple(axis for axis in range(shift.ndim) if axis not in product.places(side))
    return np.asarray(shift.mean(others, np.float64, keepdims=True))


def with_weights(
    builder: Builder,
    product: Product,
    side: int,
    weights: Array,
    x: Scaled,
    precision: Precision,
    mean: Array | None,
    needed: float,
) -> Scaled:
    """The product of `x` and real `weights` on `side`, which take in any scale for each channel that `x` has."""
    grid = x.own_grid
    factor = np.ones(()) if product.factors_out(1 - side, grid.scale) else product.across(1 - side, grid.scale)
    assert factor is not None
    if factor.ndim:
        x = Scaled.on(Grid.of(grid.dtype, 1.0, grid.zero_point), integers(x), x.limits)
    largest = 2**62 // (product.depth * (x.terms[0].reach + 1 + int(np.abs(grid.zero_point).max())))
    scaled = weights * factor
    steps = weight_grid(scaled, product.summed_axes(side), precision, largest)
    rounded = steps.nearest(scaled)
    stored = Scaled.on(steps, builder.constant(rounded, name=f"{builder.name}_weights"))
    result = multiply_accumulate(builder, product, by_side(side, stored, x), needed)
    if mean is None or precision.dtype.bits > 8:
        return result
    return result.plus(-rounding_bias(product, side, steps.reals(rounded) / factor - weights, mean))


def _without_zero_point(builder: Builder, product: Product, x: Scaled) -> Scaled:
    """Subtracts the zero point of weights at compile time, unless they would outgrow a type that they can keep."""
    grid, value = x.own_grid, integers(x)
    if value.constant is None or not grid.zero_point.any() or value.dtype.bits > 16:
        return x
    moved = value.constant - grid.zero_point
    dtype = next(t for t in (DType.I8, DType.I16, DType.I32) if t.lowest <= moved.min() and moved.max() <= t.highest)
    if dtype.bits > value.dtype.bits and not (isinstance(product.op, Conv) and product.op.groups > 1):
        return x
    return Scaled.on(Grid.of(dtype, grid.scale), builder.constant(moved, dtype, value.name))


def _sum_bound(product: Product, side: int, value: Value, reach: int) -> int:
    """The largest sum of the magnitudes of one operand over the products of one result."""
    if value.constant is None or (isinstance(product.op, Conv) and side == 0):
        return reach * product.depth
    axes = product.summed_axes(side)
    repeats = -(-product.depth // math.prod(value.shape[axis] for axis in axes))
    return int(np.abs(value.constant.astype(np.int64)).sum(axes).max()) * repeats


def _operand_sums(builder: Builder, product: Product, op: Conv | Contract, side: int, value: Value) -> Value:
    """The sum of one operand over the products of each result, in a shape that broadcasts to the result."""
    if isinstance(op, Contract):
        labels = [op.left, op.right]
        extents = op.extents(*product.shapes)
        labels[1 - side] = "".join(x for x in dict.fromkeys(labels[1 - side]) if x not in op.result)
        kept = "".join(x for x in op.result if x in labels[side])
        ones = builder.ones(tuple(extents[x] for x in labels[1 - side]), value.dtype)
        sums = builder.add(Contract(labels[0], labels[1], kept, op.accumulator), *by_side(side, value, ones))
        return builder.reshape(sums, (extents[x] if x in kept else 1 for x in op.result))
    if side == 1:
        assert op.accumulator
        sums = builder.reduce("add", builder.cast(value, op.accumulator), range(1, value.rank))
        return builder.reshape(sums, (value.shape[0], *[1] * (value.rank - 2)))
    filters = 1 if op.groups == 1 else product.shapes[1][0]
    return builder.add(op, value, builder.ones((filters, *product.shapes[1][1:]), value.dtype))


def multiply_accumulate(builder: Builder, product: Product, pair: Sequence[Scaled], needed: float = math.inf) -> Scaled:
    """The product of operands on grids that `product.takes`. A 64-bit sum saturates beyond `needed`."""
    operands = [_without_zero_point(builder, product, x) for x in pair]
    grids = [x.own_grid for x in operands]
    values = [integers(x) for x in operands]
    zeros = [compact(product.in_result(side, grid.zero_point)) for side, grid in enumerate(grids)]
    reaches = [max(x.terms[0].reach, int(np.abs(zero).max()), 1) for x, zero in zip(operands, zeros, strict=True)]
    sums = [_sum_bound(product, side, values[side], reaches[side]) for side in (0, 1)]
    reach = max(min(sums[0] * reaches[1], sums[1] * reaches[0]), 1)
    if reach >= 2**63 - 2**33:
        raise NoIntegerForm("its sums could overflow 64 bits")
    op = replace(product.op, accumulator=DType.I32 if max(reach, *sums) < 2**31 else DType.I64)
    if isinstance(op, Conv):
        op = replace(op, pad_value=int(zeros[0]))
    scale = compact(product.in_result(0, grids[0].scale) * product.in_result(1, grids[1].scale))
    total = builder.add(op, *values)
    terms = narrowed(builder, total, scale, reach, math.inf if any(map(np.any, zeros)) else needed).terms
    offset = scale * zeros[0] * zeros[1]
    if is_fixed([product.count]):
        offset = offset * product.count
    elif offset.any():
        terms += from_size(builder, product.count).times(offset).terms
        offset = np.zeros(())
    for side in (0, 1):
        if zeros[1 - side].any():
            own = _operand_sums(builder, product, op, side, values[side])
            if own.constant is None:
                terms += narrowed(builder, own, -scale * zeros[1 - side], sums[side]).terms
            else:
                offset = offset - scale * zeros[1 - side] * own.constant
    return Scaled(total.shape, terms).plus(offset)
