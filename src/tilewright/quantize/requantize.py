"""Builds the one integer expression that puts a `Scaled` on a grid.

    relu(0.0004 * sum[c] + bias[c] + 0.05 * (skip + 128))   on an int8 grid, becomes
    i8(clamp(requantize(sum, 9, multiplier[c], i32(skip) * 20133 + offset[c], 14), -128, 127))

The shifts come from the proven bounds of the integers, so that nothing overflows for any input. Biases and zero points
are added at the scale of the result, where they are small even if the scale of the sum is tiny.

Before the final rounding, each term is off by less than 2 units of `2^-shift` steps, or by half a unit times the
integer's magnitude after a plain multiply. `shift` is typically 14 to 20 for an int8 convolution.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Apply, Const, Expr, apply, cast
from tilewright.core.sizes import fixed_part
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.quantized import flipped
from tilewright.optimize.expressions import Operands
from tilewright.quantize.scaled import (
    EVERYTHING,
    Grid,
    Lookup,
    NoIntegerForm,
    Scaled,
    Term,
    binary_grid,
    compact,
    reach_of,
    working_range,
)

FINE_BITS = 28
"""The size of a 32-bit intermediate: with it, a sum of high multiplies needs no shift."""
_GUARD_BITS = 3
"""With fewer bits than this below a step of an 8- or 16-bit result, the sum is taken in 64 bits."""


class _Expression:
    """An elementwise expression under construction."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.operands = builder, Operands()

    def constant(self, values: Any, dtype: DType, role: str) -> Expr:
        array = compact(np.asarray(values).astype(dtype.numpy))
        if array.ndim == 0:
            return Const(array.item(), dtype)
        return self.operands(self.builder.constant(np.ascontiguousarray(array), name=role))

    def product(self, term: Term, gain: Array, working: DType) -> Expr:
        """`term.value * gain`, for a result below 2**29 (or 2**61) or a whole gain."""
        x = cast(self.operands(term.value), working)
        if gain.ndim == 0 and gain > 0 and (power := math.log2(gain)).is_integer():
            return shifted(x, int(power))
        if working is DType.I64 or term.reach < 512 or _is_whole(gain):
            return x * self.constant(np.rint(gain), working, "multiplier")
        lift = max(31 - term.reach.bit_length(), 0)
        return apply(
            "mul_high", shifted(x, lift), self.constant(np.rint(gain * 2.0 ** (32 - lift)), working, "multiplier")
        )

    def finish(self, expr: Expr) -> Value:
        if expr == self.operands(self.operands.values[0]):
            return self.operands.values[0]
        return self.builder.add(Elementwise(expr), *self.operands.values)


def shifted(x: Expr, power: int) -> Expr:
    """`floor(x * 2 ** power)`."""
    if power == 0:
        return x
    return apply("shift_left" if power > 0 else "shift_right", x, min(abs(power), x.dtype.bits - 1))


def _sum(parts: Sequence[Expr], shift: int) -> Expr:
    """`sum(parts) >> shift`. The usual case has a routine of its own, so that a layer's code names it."""
    for position, part in enumerate(parts):
        others = [*parts[:position], *parts[position + 1 :]]
        if isinstance(part, Apply) and part.function == "mul_high" and others and 0 < shift < 32:
            x, multiplier = part.args
            lifted = x.args if isinstance(x, Apply) and x.function == "shift_left" else (x, 0)
            return apply("requantize", *lifted, multiplier, sum(others[1:], others[0]), shift)
    return shifted(sum(parts[1:], parts[0]), -shift)


def _is_whole(values: Array) -> bool:
    return bool((np.abs(values - np.rint(values)) <= 1e-12 * np.abs(values)).all())


def _choose_shift(gains: Sequence[Array], reach: float, result: DType) -> tuple[int, DType]:
    """The fraction bits and the type of the sum, which is at most `reach` steps of the result."""
    shift = math.floor(math.log2(2.0**29 / reach) - 1e-9)
    for exact in range(shift + 3):
        if all(_is_whole(gain * 2.0**exact) for gain in gains) and (reach + 1) * 2.0**exact < 2**31:
            return exact, DType.I32
    if shift < _GUARD_BITS and (result.bits < 32 or shift < -16):
        return shift + 32, DType.I64
    return shift, DType.I32


def requantize(builder: Builder, x: Scaled, grid: Grid) -> Scaled:
    """`x` rounded to the nearest point of `grid`, ties upward, and saturated."""
    if np.isnan(x.offset).any():
        raise NoIntegerForm("one of its constants is NaN")
    if x.is_on(grid):
        return x
    if x.is_constant:
        held = Scaled.on(grid, builder.constant(np.broadcast_to(grid.nearest(x.values()), fixed_part(x.shape)).copy()))
        return Scaled.on(grid, builder.broadcast(integers(held), x.shape), held.limits)
    ends = grid.nearest(x.clamp[0]).astype(np.int64), grid.nearest(x.clamp[1]).astype(np.int64)
    lowest, highest = np.minimum(*ends), np.maximum(*ends)
    gains = [compact(term.scale / grid.scale) for term in x.terms]
    swing = sum(float(np.abs(gain).max()) * max(term.reach, 1) for term, gain in zip(x.terms, gains, strict=True))
    # An offset that saturates the result whatever the terms are need not be held in full.
    base = np.clip(x.offset / grid.scale + grid.zero_point, lowest - swing - 1, highest + swing + 1) + 0.5
    shift, working = _choose_shift(gains, swing + float(np.abs(base).max()) + 1, grid.dtype)

    expression = _Expression(builder)
    parts = [expression.product(t, gain * 2.0**shift, working) for t, gain in zip(x.terms, gains, strict=True)]
    offset = np.floor(base * 2.0**shift + 1e-6)
    if offset.any():
        parts.append(expression.constant(offset, working, "offset"))

    # The bounds allow for the rounding of each multiplier.
    unclamped = Scaled(x.shape, tuple(replace(t, scale=gain) for t, gain in zip(x.terms, gains, strict=True)), base)
    exact = all(_is_whole(gain * 2.0**shift) for gain in gains) and shift >= 0
    error = 0 if exact else sum(2 + (t.reach if working is DType.I64 or t.reach < 512 else 0) for t in x.terms)
    low, high = (
        math.floor(end + side * (error * 2.0**-shift + 1e-6))
        for side, end in zip((-1, 1), unclamped.bounds(), strict=True)
    )

    # A negative shift is made after the clamp, which keeps it from overflowing.
    up = min(max(-shift, 0), 31)
    floor, ceiling = -(-lowest >> up), highest >> up
    total = _sum(parts, max(shift, 0))
    if low < lowest.max():
        total = apply("max", total, expression.constant(floor, working, "lowest"))
    if high > highest.min():
        total = apply("min", total, expression.constant(ceiling, working, "highest"))
    value = builder.broadcast(expression.finish(cast(shifted(total, up), grid.dtype)), x.shape)
    least, greatest = int((floor << up).min()), int((ceiling << up).max())
    limits = max(min(low, int((ceiling << up).min())), least), min(max(high, int((floor << up).max())), greatest)
    if not up:
        limits = min(limits), max(limits)
    return replace(Scaled.on(grid, value, limits), seen=x.seen)


def integers(x: Scaled) -> Value:
    """Returns the integers of a tensor that is on a grid."""
    (term,) = x.terms
    return term.value


def fine(builder: Builder, x: Scaled, bits: int = FINE_BITS) -> Scaled:
    """`x` in the finest fixed-point format that keeps its integers within `2 ** bits`."""
    limit = reach_of(working_range(x))
    grid = binary_grid(limit, bits)
    span = float(grid.scale) * 2.0**bits
    return requantize(builder, x.clamped(-span, span), grid)


def settled(builder: Builder, x: Scaled) -> Scaled:
    """`x` on a grid: its own where that is exact, or else a fine one."""
    if x.grid():
        return x
    own = replace(x, clamp=EVERYTHING).grid()
    if own and own.scale.all() and all(math.isinf(end) or _is_whole(end / own.scale) for end in x.clamp):
        return requantize(builder, x, own)
    return fine(builder, x)


def ordered(builder: Builder, x: Scaled) -> Scaled:
    """`x` on a grid with one positive scale, so that its integers compare as it does."""
    x = settled(builder, x)
    grid = x.own_grid
    if grid.is_uniform and grid.scale > 0:
        return x
    if grid.is_uniform and grid.scale < 0 and grid.dtype.bits < 32:
        return requantize(builder, x, Grid.of(DType.I16 if grid.dtype.bits == 8 else DType.I32, -grid.scale))
    return fine(builder, x)


def centered(builder: Builder, x: Scaled) -> Term:
    """`x` as int32 with one positive scale and no zero point."""
    x = ordered(builder, x)
    (term,) = x.terms
    if term.reach + abs(x.offset / term.scale) >= 2**31:
        return fine(builder, x).terms[0]
    return requantize(builder, x, Grid.of(DType.I32, term.scale)).terms[0]


def together(builder: Builder, parts: Sequence[Scaled], wanted: Grid | None = None) -> tuple[list[Scaled], Grid]:
    """The parts on one grid with a positive scale: the one that they share, or `wanted`, or a fine one."""
    varying = [part for part in parts if part.terms]
    shared = varying[0].grid() if varying else None
    if shared and shared.is_uniform and shared.scale > 0 and all(part.is_on(shared) for part in varying):
        constants = [part.offset for part in parts if not part.terms]
        if all(np.allclose(shared.reals(shared.nearest(values)), values, 1e-6, 0) for values in constants):
            return [part if part.terms else requantize(builder, part, shared) for part in parts], shared
    if wanted is None:
        ends = [abs(end) for part in varying for end in working_range(part)]
        ends += [np.abs(part.offset[np.isfinite(part.offset)]).max(initial=0) for part in parts if not part.terms]
        wanted = binary_grid(max(ends), FINE_BITS)
    return [requantize(builder, part, wanted) for part in parts], wanted


def narrowed(builder: Builder, value: Value, scale: Array, reach: int, needed: Array | float = math.inf) -> Scaled:
    """A sum of at most `reach` as int32. A 64-bit one loses its low bits, and saturates beyond `needed`."""
    if value.dtype is DType.I32:
        return Scaled.of(value, scale, -reach, reach)
    with np.errstate(all="ignore"):
        largest = np.fmin(float(reach), needed / np.abs(scale))
    drop = compact(np.maximum(np.frexp(largest)[1] - 30, 0).astype(np.int64))
    expression = _Expression(builder)
    result = apply("shift_right", expression.operands(value), expression.constant(drop, DType.I64, "shift"))
    limit = min((reach >> int(drop.min())) + 1, 2**31 - 1)
    if limit == 2**31 - 1:
        result = apply("min", apply("max", result, -limit), limit)
    return Scaled.of(expression.finish(cast(result, DType.I32)), scale * 2.0**drop, -limit, limit)


def look_up(builder: Builder, x: Lookup, grid: Grid | None = None) -> Scaled:
    """Reads the function from a table of integers on `grid`, or on a fine one."""
    if grid is None or not grid.is_uniform:
        exact = look_up(builder, x, binary_grid(float(np.abs(x.table[np.isfinite(x.table)]).max(initial=0)), FINE_BITS))
        return exact if grid is None else requantize(builder, exact, grid)
    entries = np.where(np.isnan(x.table), 0, grid.nearest(np.nan_to_num(x.table, posinf=1e300, neginf=-1e300)))
    index = builder.map(flipped, x.source) if x.source.dtype.is_signed else x.source
    value = builder.take(builder.constant(entries, grid.dtype, "table"), index, 0)
    return Scaled.on(grid, value, (int(entries.min()), int(entries.max())))
