"""Real tensors that are held as integers.

A `Scaled` is `clamp(sum of scale * integers + offset)`. Scales and offsets are known at compile time, so sums, biases,
batch normalization and ReLU only change this description. Code is built once, when the tensor is put on a `Grid`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.core.dtypes import Array, DType, Shape
from tilewright.graph.nodes import Node, Value
from tilewright.graph.ops.elementwise import broadcast_shapes
from tilewright.graph.ops.quantized import Dequantize, Quantize

Range = tuple[float, float]
EVERYTHING: Range = (-math.inf, math.inf)


class NoIntegerForm(Exception):
    """An operation has to stay in floating point, for the reason given."""


def compact(values: Any) -> Array:
    """Cuts to one entry each axis along which the values do not change. Broadcasting restores them."""
    array = np.asarray(values)
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.shape[axis] > 1 and (array.strides[axis] == 0 or (array == first).all()):
            array = first
    return array.reshape(()) if array.size == 1 else array


def ranked(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _reals(values: Any) -> Array:
    return compact(values).astype(np.float64)


@dataclass(frozen=True, slots=True, eq=False)
class Grid:
    """An integer `q` stands for `(q - zero_point) * scale`. Both broadcast to the tensor."""

    dtype: DType
    scale: Array
    zero_point: Array

    @staticmethod
    def of(dtype: DType, scale: Any, zero_point: Any = 0) -> Grid:
        return Grid(dtype, _reals(scale), compact(zero_point).astype(np.int64))

    @property
    def is_uniform(self) -> bool:
        return self.scale.ndim == 0 and self.zero_point.ndim == 0

    @property
    def limits(self) -> tuple[int, int]:
        """int32 leaves out its lowest value, so that every value can be negated."""
        return int(self.dtype.lowest) + (self.dtype is DType.I32), int(self.dtype.highest)

    def same_as(self, other: Grid) -> bool:
        pairs = (self.scale, other.scale), (self.zero_point, other.zero_point)
        return self.dtype is other.dtype and all(np.array_equal(a, b) for a, b in pairs)

    def nearest(self, reals: Any) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(np.clip(np.rint(reals / self.scale) + self.zero_point, *self.limits), self.dtype.numpy)

    def reals(self, integers: Array) -> Array:
        return np.asarray((integers - self.zero_point) * self.scale)


def constant_grid(node: Node) -> Grid | None:
    """Returns the grid of a Quantize or a Dequantize whose scale and zero point are known."""
    if not isinstance(node.op, Quantize | Dequantize):
        return None
    _, scale, zero_point = node.inputs
    if scale.constant is None or zero_point.constant is None:
        return None
    return Grid.of(zero_point.dtype, scale.constant, zero_point.constant)


def power_of_two_above(x: Any) -> Array:
    return np.asarray(np.exp2(np.ceil(np.log2(x))))


def binary_grid(reach: float, bits: int, dtype: DType = DType.I32) -> Grid:
    """The finest fixed-point format in which `reach` is at most `2 ** bits`."""
    if not math.isfinite(reach):
        raise NoIntegerForm("its range is not known")
    return Grid.of(dtype, power_of_two_above(reach or 1.0) / 2.0**bits)


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """`scale * value`. The integers are proven to lie from `low` to `high`, whatever the model's input."""

    value: Value
    scale: Array
    low: int
    high: int

    @property
    def reach(self) -> int:
        return max(-self.low, self.high)


@dataclass(frozen=True, slots=True, eq=False)
class Scaled:
    """The real tensor `clamp(sum(terms) + offset)`. One without terms is a constant."""

    shape: Shape
    terms: tuple[Term, ...] = ()
    offset: Array = field(default_factory=lambda: np.zeros(()))
    clamp: Range = EVERYTHING
    seen: Range | None = None
    """The range during calibration."""

    @staticmethod
    def constant(values: Any) -> Scaled:
        return Scaled(np.shape(values), offset=_reals(values))

    @staticmethod
    def of(value: Value, scale: Any, low: int, high: int) -> Scaled:
        return Scaled(value.shape, (Term(value, _reals(scale), low, high),))

    @staticmethod
    def on(grid: Grid, value: Value, limits: tuple[int, int] | None = None) -> Scaled:
        if value.constant is not None and value.type.size:
            limits = int(value.constant.min()), int(value.constant.max())
        low, high = limits or (int(value.dtype.lowest), int(value.dtype.highest))
        return Scaled.of(value, grid.scale, low, high).plus(-grid.zero_point * grid.scale)

    @property
    def is_constant(self) -> bool:
        return all(term.value.constant is not None for term in self.terms)

    def values(self) -> Array:
        """Returns the values of a constant, which broadcast to its shape."""
        total = sum((term.value.constant * term.scale for term in self.terms), self.offset)
        return np.asarray(np.clip(total, *self.clamp))

    def bounds(self) -> Range:
        """A proven range."""
        low = high = self.offset
        for term in self.terms:
            ends = term.scale * term.low, term.scale * term.high
            low, high = low + np.minimum(*ends), high + np.maximum(*ends)
        least, greatest = np.clip([np.min(low), np.max(high)], *self.clamp)
        return float(least), float(greatest)

    def grid(self) -> Grid | None:
        """The grid, if this is just one tensor of integers with a whole zero point."""
        if len(self.terms) != 1 or self.clamp != EVERYTHING or self.terms[0].value.shape != self.shape:
            return None
        (term,) = self.terms
        with np.errstate(all="ignore"):
            zero_point = np.where(self.offset == 0, 0, -self.offset / term.scale)
            whole = np.rint(zero_point)
            fits = (whole >= term.value.dtype.lowest) & (whole <= term.value.dtype.highest)
            if not (fits & (np.abs(zero_point - whole) < 1e-6)).all():
                return None
        return Grid.of(term.value.dtype, term.scale, whole)

    def is_on(self, grid: Grid) -> bool:
        return (own := self.grid()) is not None and own.same_as(grid)

    @property
    def own_grid(self) -> Grid:
        """The grid of a tensor that is known to be on one."""
        grid = self.grid()
        assert grid
        return grid

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest integer of a tensor that is on a grid."""
        return self.terms[0].low, self.terms[0].high

    def plus(self, constant: Any) -> Scaled:
        """A clamped tensor takes only a scalar."""
        shape = broadcast_shapes([self.shape, np.shape(constant)])
        clamp = self.clamp
        if clamp != EVERYTHING:
            clamp = clamp[0] + float(constant), clamp[1] + float(constant)
        return Scaled(shape, self.terms, _reals(self.offset + constant), clamp)

    def times(self, constant: Any) -> Scaled:
        """A clamped tensor takes only a scalar."""
        shape = broadcast_shapes([self.shape, np.shape(constant)])
        if not np.any(constant):
            return Scaled(shape)
        clamp = self.clamp
        if clamp != EVERYTHING:
            ends = clamp[0] * float(constant), clamp[1] * float(constant)
            clamp = min(ends), max(ends)
        terms = tuple(replace(term, scale=_reals(term.scale * constant)) for term in self.terms)
        return Scaled(shape, terms, _reals(self.offset * constant), clamp)

    def clamped(self, low: float, high: float) -> Scaled:
        least, greatest = self.bounds()
        if low <= least and greatest <= high:
            return self
        floor, ceiling = (min(max(end, low), high) for end in self.clamp)
        return Scaled(self.shape, self.terms, self.offset, (floor, ceiling))


HEADROOM = 16
"""32-bit intermediates saturate only beyond this many times the range that calibration saw."""


def with_headroom(seen: Range | None, factor: float = HEADROOM) -> Range:
    reach = factor * max(map(abs, seen)) if seen else 0
    return (-reach, reach) if reach else EVERYTHING


def overlap(first: Range, second: Range) -> Range:
    low, high = np.clip(first, *second)
    return float(low), float(high)


def working_range(x: Scaled) -> Range:
    return overlap(x.bounds(), with_headroom(x.seen))


def reach_of(values: Range) -> float:
    return max(abs(values[0]), abs(values[1]))


@dataclass(frozen=True, slots=True, eq=False)
class Lookup:
    """A function of one 8-bit tensor, as its value for each of the 256 integers from the lowest up."""

    source: Value
    table: Array
