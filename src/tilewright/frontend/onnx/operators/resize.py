"""Resize, one axis at a time: a repeat for whole factors of `nearest`, and otherwise weighted gathers.

The tables of sources and weights are built from graph operations, so they fold unless the region is a run-time input.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, clamp, number, select
from tilewright.core.sizes import Size, bound, is_fixed, typical, whole
from tilewright.frontend.limits import check_shape, check_table
from tilewright.frontend.onnx.measuring import extents, measure
from tilewright.frontend.onnx.node import OnnxNode, along, known, normal_axes
from tilewright.frontend.onnx.operators.gathers import take
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect

_TRANSFORMS = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
_LARGEST_DENOMINATOR = 1024
_SEPARATE_TAPS = 4
"""Up to this many taps are each a gather in one sum. More are an axis that is reduced."""


@dataclass(frozen=True, slots=True)
class Stretch:
    """How one axis changes. The scale is kept as a fraction, so that coordinates that should be whole are."""

    axis: int
    old: int
    new: int
    numerator: float
    denominator: float

    @property
    def grows(self) -> bool:
        return typical(self.new) > typical(self.old)


def linear_weight(distance: Expr) -> Expr:
    return apply("max", 1 - apply("abs", distance), 0)


def cubic_weight(distance: Expr, a: float) -> Expr:
    """Keys' cubic convolution kernel."""
    x = apply("abs", distance)
    return select(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, select(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0))


def _scale(new: int, old: int) -> tuple[float, float]:
    """As a numerator and a denominator. They are numbers wherever the scale is the same at all sizes."""
    if not is_fixed([old]) and is_fixed([factor := new // old]) and factor * old == new != 0:
        return factor, 1
    return new or 1, old or 1


def _scaled(b: Builder, extent: int, factor: float, name: str) -> int:
    """The extent times a scale, rounded as in float32."""
    if not isinstance(extent, Size):
        return int(np.float32(extent) * np.float32(factor))
    every = np.arange(max(extent.low, 0), extent.high + 1)
    results = (every.astype(np.float32) * np.float32(factor)).astype(np.int64)
    simple = Fraction(factor).limit_denominator(_LARGEST_DENOMINATOR)
    if np.array_equal(results, every * simple.numerator // simple.denominator):
        return whole(extent * simple.numerator // simple.denominator)
    product = b.map(lambda n: cast(cast(n, DType.F32) * factor, DType.I64), b.constant(extent))
    return measure(b, product, name, (int(results[0]), int(results[-1])))


def _stretches(b: Builder, node: OnnxNode, x: Value, scales: Value | None, sizes: Value | None) -> list[Stretch]:
    axes = normal_axes(node.integers("axes", range(x.rank)), x.rank)
    old = [x.shape[axis] for axis in axes]
    if sizes and sizes.type.size:
        new = extents(b, sizes, "the sizes")
        expect(len(new) == len(axes) and not (scales and scales.type.size), "it takes a size or a scale for each axis")
        fractions: list[tuple[float, float]] = list(map(_scale, new, old))
        if choose := node.lookup("keep_aspect_ratio_policy", {"stretch": None, "not_larger": min, "not_smaller": max}):
            fractions = [choose(fractions, key=lambda pair: pair[0] / pair[1])] * len(axes)
            new = tuple(int(extent * fractions[0][0] / fractions[0][1] + 0.5) for extent in old)
    else:
        factors = np.array(known(scales, "the scales") if scales else node.attributes.get("scales", ()), np.float32)
        expect(factors.shape == (len(axes),), "it takes a size or a scale for each axis")
        expect(bool(((factors > 0) & np.isfinite(factors)).all()), "the scales must be positive")
        fractions = [(float(factor), 1) for factor in factors]
        new = tuple(
            _scaled(b, extent, float(factor), node.outputs[0]) for extent, factor in zip(old, factors, strict=True)
        )
    return [Stretch(axis, a, z, *fraction) for axis, a, z, fraction in zip(axes, old, new, fractions, strict=True)]


def _coordinates(b: Builder, transform: str, stretch: Stretch, region: list[Value]) -> Value:
    """Where each new cell lies on the old axis."""
    numbers = stretch.old, stretch.new, stretch.numerator, stretch.denominator
    old, new, numerator, denominator = (number(n, DType.F64) for n in numbers)

    def source(i: Expr, *ends: Expr) -> Expr:
        centre = (i + 0.5) * denominator / numerator
        match transform:
            case "asymmetric":
                return i * denominator / numerator
            case "align_corners":
                return i * (old - 1) / apply("max", new - 1, 1)
            case "pytorch_half_pixel":
                return select(new > 1, centre - 0.5, i)
            case "half_pixel_symmetric":
                return centre + (old - new * denominator / numerator - 1) / 2
            case "tf_half_pixel_for_nn":
                return centre
            case "tf_crop_and_resize":
                start, stop = (cast(end, DType.F64) for end in ends)
                return (start + select(new > 1, (stop - start) * i / (new - 1), (stop - start) / 2)) * (old - 1)
        return centre - 0.5

    index = b.positions(stretch.new, dtype=DType.F64)
    # The scales are float32, and so is the precision that their author had in mind: 3 / 0.6 is 5.
    return b.map(lambda *x: cast(cast(source(*x), DType.F32), DType.F64), index, *region)


def _cell(position: Expr, extent: int) -> Expr:
    return clamp(cast(position, DType.I32), 0, extent - 1)


def _nearest_cells(b: Builder, node: OnnxNode, stretch: Stretch, at: Value) -> Value:
    modes = {"round_prefer_floor": ("ceil", -0.5), "round_prefer_ceil": ("floor", 0.5), "floor": ("floor", 0.0)}
    function, shift = node.lookup("nearest_mode", modes | {"ceil": ("ceil", 0.0)})
    if node.opset < 11:
        function, shift = "ceil" if stretch.numerator < stretch.denominator else "floor", 0.0
    return b.map(lambda at: _cell(apply(function, at + shift), stretch.old), at)


def _repeats(b: Builder, node: OnnxNode, transform: str, stretch: Stretch) -> int:
    """How often `nearest` takes each cell, if that is the same for all of them at every size, or else 0."""
    factor = stretch.new // stretch.old
    is_whole = is_fixed([factor]) and factor * stretch.old == stretch.new
    if (
        not is_whole
        or transform == "tf_crop_and_resize"
        or (transform == "align_corners" and not is_fixed([stretch.old]))
    ):
        return 0
    old = bound(stretch.old)
    longest = replace(stretch, old=old, new=old * factor)
    cells = _nearest_cells(b, node, longest, _coordinates(b, transform, longest, [])).constant
    return factor if cells is not None and np.array_equal(cells, np.arange(longest.new) // factor) else 0


def _nearest(b: Builder, node: OnnxNode, x: Value, transform: str, stretch: Stretch, at: Value) -> Value:
    axis, factor = stretch.axis, _repeats(b, node, transform, stretch)
    if not factor:
        cells = _nearest_cells(b, node, stretch, at)
        return b.take(x, cells, axis) if cells.constant is None else take(b, x, cells, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    repeated = b.broadcast(b.reshape(x, (*before, stretch.old, 1, *after)), (*before, stretch.old, factor, *after))
    return b.reshape(repeated, (*before, stretch.new, *after))


def _interpolated(b: Builder, node: OnnxNode, x: Value, stretch: Stretch, at: Value, cubic: bool) -> Value:
    scale = min(stretch.numerator / stretch.denominator, 1) if node.flag("antialias") else 1
    radius, axis = math.ceil((2 if cubic else 1) / scale), stretch.axis
    check_table(2 * radius * stretch.new)
    offsets = b.constant(np.arange(1 - radius, 1 + radius).reshape(-1, 1), DType.F64)
    taps = b.map(lambda at, offset: apply("floor", at) + offset, at, offsets)

    def weight(tap: Expr, at: Expr) -> Expr:
        distance = (tap - at) * scale
        value = cubic_weight(distance, node.number("cubic_coeff_a")) if cubic else linear_weight(distance)
        return select((tap >= 0) & (tap < stretch.old), value, 0) if node.flag("exclude_outside") else value

    raw = b.map(weight, taps, at)
    weights = b.map(lambda weight, total: cast(weight / total, x.dtype), raw, b.reduce("add", raw, [0]))
    # A tap without weight reads the nearest cell, which counts anyway. Its own cell could hold a NaN.
    cells = b.map(
        lambda tap, at, weight: _cell(select(apply("eq", weight, 0), at + 0.5, tap), stretch.old), taps, at, weights
    )
    if 2 * radius > _SEPARATE_TAPS:
        spread = b.reshape(weights, (*weights.shape, *[1] * (x.rank - axis - 1)))
        return b.reduce("add", b.apply("mul", b.take(x, cells, axis), spread), [axis], keep=False)
    operands = []
    for tap in range(2 * radius):
        operands.append(b.take(x, b.reshape(b.slice(cells, 0, tap, tap + 1), [stretch.new]), axis))
        operands.append(along(b, b.slice(weights, 0, tap, tap + 1), axis, x.rank))
    return b.map(lambda *v: sum((v[p] * v[p + 1] for p in range(2, len(v), 2)), v[0] * v[1]), *operands)


@operator("Resize", "Upsample")
def resize(b: Builder, node: OnnxNode, x: Value, *operands: Value | None) -> Value:
    roi, scales, sizes = [*([None] if node.opset < 11 else []), *operands, None, None, None][:3]
    mode, dtype = node.choice("mode", "nearest", "linear", "cubic", "bilinear"), x.dtype
    choices = *_TRANSFORMS.split(), "tf_half_pixel_for_nn", "tf_crop_and_resize"
    transform = node.choice("coordinate_transformation_mode", *choices) if node.opset >= 11 else "asymmetric"
    stretches = _stretches(b, node, x, scales, sizes)
    shape = tuple(({s.axis: s.new for s in stretches}).get(axis, extent) for axis, extent in enumerate(x.shape))
    check_shape(shape)
    if 0 in shape:
        return b.full(shape, 0, dtype)
    expect(x.type.size > 0, "an empty tensor cannot be resized")
    regions: dict[int, list[Value]] = {}
    if transform == "tf_crop_and_resize":
        expect(roi is not None and roi.shape == (2 * len(stretches),), "it takes a start and an end for each axis")
        assert roi
        regions = {
            s.axis: [b.slice(roi, 0, q, q + 1) for q in (p, p + len(stretches))] for p, s in enumerate(stretches)
        }
    if mode != "nearest":
        x = b.cast(x, dtype.arithmetic if dtype.is_float else DType.F32 if dtype.size <= 2 else DType.F64)
    inside = []
    # Gathers along the last axis do not run as vectors, so they are done while the tensor is smallest.
    for stretch in sorted(stretches, key=lambda s: (s.grows, -s.axis if s.grows else s.axis)):
        if stretch.new == stretch.old and stretch.numerator == stretch.denominator and transform in _TRANSFORMS.split():
            continue
        at = _coordinates(b, transform, stretch, regions.get(stretch.axis, []))
        if at.constant is not None and stretch.new == stretch.old and (at.constant == np.arange(stretch.old)).all():
            continue
        x = (
            _nearest(b, node, x, transform, stretch, at)
            if mode == "nearest"
            else _interpolated(b, node, x, stretch, at, mode == "cubic")
        )
        if regions:
            last = b.constant(stretch.old - 1, DType.F64)
            inside.append(along(b, b.map(lambda at, last: (at >= 0) & (at <= last), at, last), stretch.axis, x.rank))
    for mask in inside:
        x = b.map(select, mask, x, b.cast(b.constant(node.number("extrapolation_value")), x.dtype))
    return b.map(lambda x: cast(apply("round", x) if x.dtype.is_float and not dtype.is_float else x, dtype), x)
