"""Arithmetic on `Scaled` tensors: sums, products, quotients, choices and comparisons."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, select
from tilewright.core.sizes import Size
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.elementwise import broadcast_shapes
from tilewright.quantize.requantize import centered, fine, integers, requantize, settled, shifted, together
from tilewright.quantize.scaled import (
    EVERYTHING,
    Grid,
    NoIntegerForm,
    Range,
    Scaled,
    Term,
    overlap,
    reach_of,
    working_range,
)

_MAX_TERMS = 6
"""A longer sum is computed in parts, which keeps expressions small."""


def _unclamped(builder: Builder, x: Scaled) -> Scaled:
    return x if x.clamp == EVERYTHING else settled(builder, x)


def _takes_constant(builder: Builder, x: Scaled, constant: Scaled) -> Scaled:
    """`x` in a form that absorbs `constant` without its own constants growing to their outer product."""
    values = constant.values()
    if not np.isfinite(values).all():
        raise NoIntegerForm("one of its constants is not finite")
    if values.ndim == 0:
        return x
    own = np.broadcast_shapes(x.offset.shape, *(term.scale.shape for term in x.terms))
    grows = math.prod(np.broadcast_shapes(own, values.shape)) > max(math.prod(own), values.size, 4096)
    return fine(builder, x) if grows and x.terms else _unclamped(builder, x)


def add(builder: Builder, a: Scaled, b: Scaled) -> Scaled:
    shape = broadcast_shapes([a.shape, b.shape])
    if a.is_constant or b.is_constant:
        x, constant = (b, a) if a.is_constant else (a, b)
        return replace(_takes_constant(builder, x, constant).plus(constant.values()), shape=shape)
    # A small operand is finished once, and not again for each element that it is broadcast to.
    a, b = (
        settled(builder, x) if x.shape != shape or 2 * len(x.terms) > _MAX_TERMS else _unclamped(builder, x)
        for x in (a, b)
    )
    return Scaled(shape, a.terms + b.terms, a.offset).plus(b.offset)


def subtract(builder: Builder, a: Scaled, b: Scaled) -> Scaled:
    return add(builder, a, b.times(-1))


def _corners(a: Term, b: Term) -> list[int]:
    products = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    return [max(x, 0) for x in products] if a is b else products


def multiply(builder: Builder, a: Scaled, b: Scaled) -> Scaled:
    if a.is_constant or b.is_constant:
        x, constant = (b, a) if a.is_constant else (a, b)
        product = _takes_constant(builder, x, constant).times(constant.values())
        return replace(product, shape=broadcast_shapes([a.shape, b.shape]))
    left = centered(builder, a)
    right = left if b is a else centered(builder, b)
    corners, scale = _corners(left, right), left.scale * right.scale
    if left.reach * right.reach < 2**31:
        return Scaled.of(builder.apply("mul", left.value, right.value), scale, min(corners), max(corners))
    first, second = (31 - term.reach.bit_length() for term in (left, right))
    value = builder.map(lambda x, y: apply("mul_high", shifted(x, first), shifted(y, second)), left.value, right.value)
    lift = first + second
    return Scaled.of(value, scale * 2.0 ** (32 - lift), min(corners) << lift >> 32, max(corners) << lift >> 32)


def divide(builder: Builder, a: Scaled, b: Scaled, expected: Range = EVERYTHING) -> Scaled:
    """Saturates beyond `expected`."""
    if b.is_constant:
        with np.errstate(divide="ignore"):
            return multiply(builder, a, replace(Scaled.constant(1 / b.values()), shape=b.shape))
    low, high = b.bounds()
    proven = EVERYTHING
    if low > 0 or high < 0:
        corners = [x / y for x in working_range(a) for y in (low, high)]
        proven = min(corners), max(corners)
    limit = reach_of(overlap(proven, expected))
    if not math.isfinite(limit):
        raise NoIntegerForm("its divisor may be zero")
    dividend, divisor = centered(builder, a), centered(builder, b)
    scale = float(dividend.scale / divisor.scale)
    bits = min(max(math.floor(math.log2(2.0**30 * scale / (limit or 1.0))), -128), 128)
    value = builder.map(lambda x, y: apply("fixed_divide", x, y, bits), dividend.value, divisor.value)
    return Scaled.of(value, scale / 2.0**bits, 0 if dividend.low >= 0 <= divisor.low else 1 - 2**31, 2**31 - 1)


def extreme(builder: Builder, function: str, a: Scaled, b: Scaled) -> Scaled:
    """`min` or `max`."""
    x, other = (b, a) if a.is_constant else (a, b)
    if other.is_constant and other.values().ndim == 0:
        limit = float(other.values())
        result = x.clamped(limit, math.inf) if function == "max" else x.clamped(-math.inf, limit)
        return replace(result, shape=broadcast_shapes([a.shape, b.shape]))
    parts, grid = together(builder, [a, b])
    pick = max if function == "max" else min
    lows, highs = zip(*(part.limits for part in parts), strict=True)
    return Scaled.on(grid, builder.apply(function, *map(integers, parts)), (pick(lows), pick(highs)))


def absolute(builder: Builder, x: Scaled) -> Scaled:
    term = centered(builder, x)
    return Scaled.of(builder.apply("abs", term.value), term.scale, max(term.low, -term.high, 0), term.reach)


def choose(builder: Builder, condition: Value, a: Scaled, b: Scaled) -> Scaled:
    parts, grid = together(builder, [a, b])
    lows, highs = zip(*(part.limits for part in parts), strict=True)
    return Scaled.on(grid, builder.map(select, condition, *map(integers, parts)), (min(lows), max(highs)))


def compare(builder: Builder, function: str, a: Scaled, b: Scaled) -> Value:
    return builder.apply(function, *map(integers, together(builder, [a, b])[0]))


def to_whole(builder: Builder, x: Scaled, direction: str) -> Scaled:
    """Rounds to a whole number by `floor`, `ceil`, `round` (ties to even) or `trunc`."""
    limit = reach_of(working_range(x))
    if not limit < 2**29:
        raise NoIntegerForm("it rounds numbers beyond 2**29")
    # Stopping short of the precision of `x` absorbs its error, so that a whole number stays one.
    bits = min(max(20 - math.ceil(math.log2(limit + 1)), 1), 16)
    bound = 2.0 ** (30 - bits)
    (term,) = requantize(builder, x.clamped(-bound, bound), Grid.of(DType.I32, 2.0**-bits)).terms
    almost_one = (1 << bits) - 1

    def rounded(q: Expr) -> Expr:
        nudges = {
            "floor": q,
            "ceil": q + almost_one,
            "round": q + (almost_one >> 1) + (shifted(q, -bits) & 1),
            "trunc": select(q < 0, q + almost_one, q),
        }
        return shifted(nudges[direction], -bits)

    return Scaled.of(builder.map(rounded, term.value), 1, term.low >> bits, (term.high >> bits) + 1)


def from_size(builder: Builder, extent: int) -> Scaled:
    """A number or a run-time size as a real scalar."""
    if not isinstance(extent, Size):
        return Scaled.constant(float(extent))
    return Scaled.of(builder.constant(extent, DType.I32), 1, extent.low, extent.high)


def from_whole(builder: Builder, value: Value, expected: Range) -> Scaled:
    """An integer or bool tensor as a real one. A wide one saturates beyond `expected`."""
    if value.dtype is DType.BOOL:
        return Scaled.of(builder.cast(value, DType.I8), 1, 0, 1)
    low, high = int(value.dtype.lowest), int(value.dtype.highest)
    if value.dtype.bits <= 16:
        return Scaled.of(value, 1, low, high)
    if not reach_of(expected) < 2**31 - 1:
        raise NoIntegerForm("the range of its integers is not known to fit 32 bits")
    low, high = max(low, math.floor(expected[0])), math.ceil(expected[1])
    return Scaled.of(
        builder.map(lambda x: cast(apply("min", apply("max", x, low), high), DType.I32), value), 1, low, high
    )
