"""Fourier transforms as matrix products. A long one is split by Cooley and Tukey's rule, to keep its tables small."""

from __future__ import annotations

import math

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Expr, apply, cast, select
from tilewright.core.sizes import larger, smaller
from tilewright.frontend.limits import check_size, check_table
from tilewright.frontend.onnx.node import OnnxNode, along, known_integer, normal_axis, single
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.tensors import dtype_of
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect

_LONGEST_DIRECT = 256
_LONGEST_IN_DOUBLE = 32
"""A plain sum cancels worse than the butterflies of an FFT. Up to this length, float64 makes up for that cheaply."""


def _working(dtype: DType, length: int) -> DType:
    return DType.F64 if length <= _LONGEST_IN_DOUBLE else dtype.arithmetic


def _rotations(rows: int, columns: int, length: int, sign: int) -> Array:
    """`[rows, 2, columns, 2]`: for each j and k, the matrix that multiplies by `exp(sign * 2 pi i j k / length)`."""
    check_table(4 * rows * columns)
    angles = sign * 2 * np.pi / length * (np.outer(np.arange(rows), np.arange(columns)) % length)
    cos, sin = (np.where(np.abs(wave) < 1e-15, 0, wave) for wave in (np.cos(angles), np.sin(angles)))
    return np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)], 1)


def _transform(b: Builder, x: Value, bins: int, sign: int) -> Value:
    """`[rows, length, 1 or 2]` to the first `bins` of its spectrum, `[rows, bins, 2]`."""
    rows, length, parts = x.shape
    inner = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if length <= _LONGEST_DIRECT or inner == 1:
        basis = _rotations(length, bins, length, sign)[:, :parts].reshape(length * parts, bins * 2)
        product = b.matmul(b.reshape(x, (rows, length * parts)), b.constant(basis, x.dtype, "fourier_basis"))
        return b.reshape(product, (rows, bins, 2))
    outer, kept = length // inner, -(-bins // (length // inner))
    strided = b.transpose(b.reshape(x, (rows, outer, inner, parts)), (0, 2, 1, 3))
    first = b.reshape(
        _transform(b, b.reshape(strided, (rows * inner, outer, parts)), outer, sign), (rows, inner, outer, 2)
    )
    twiddles = b.constant(_rotations(inner, outer, length, sign), x.dtype, "twiddles")
    turned = b.reshape(b.contract("rjkc,jckz->rkjz", first, twiddles), (rows * outer, inner, 2))
    second = b.transpose(b.reshape(_transform(b, turned, kept, sign), (rows, outer, kept, 2)), (0, 2, 1, 3))
    return b.slice(b.reshape(second, (rows, kept * outer, 2)), 1, 0, bins)


def _fitted(b: Builder, x: Value, length: int) -> Value:
    return b.pad(b.part(x, 1, 0, smaller(length, x.shape[1])), [(0, 0), (0, larger(length - x.shape[1], 0)), (0, 0)])


@operator("DFT")
def dft(
    b: Builder, node: OnnxNode, x: Value, dft_length: Value | None = None, axis_input: Value | None = None
) -> Value:
    expect(x.rank >= 2 and x.shape[-1] in (1, 2), "the last axis must hold a real or a complex number")
    axis = normal_axis(known_integer(axis_input, "the axis") if axis_input else node.integer("axis", -2), x.rank)
    inverse, half, extent = node.flag("inverse"), node.flag("onesided"), x.shape[axis]
    length = known_integer(dft_length, "the length") if dft_length else 2 * (extent - 1) if inverse and half else extent
    expect(axis < x.rank - 1 and length > 0, "the axis or the length is not valid")
    check_table(length)
    order = [*(p for p in range(x.rank - 1) if p != axis), axis, x.rank - 1]
    moved = b.transpose(b.cast(x, _working(x.dtype, length)), order)
    rows = b.reshape(moved, (math.prod(moved.shape[:-2]), *moved.shape[-2:]))
    bins = length // 2 + 1
    if inverse and half:
        # The missing half mirrors the given one, so each bin with a mirror image counts twice in the real part.
        twice = b.constant([[1 if 2 * k % length == 0 else 2] for k in range(bins)], rows.dtype)
        rows = b.apply("mul", _fitted(b, rows, bins), twice)
    result = _transform(b, _fitted(b, rows, length), bins if half and not inverse else length, 1 if inverse else -1)
    if inverse:
        result = b.map(lambda x: x / length, b.slice(result, 2, 0, 1 if half else 2))
    shaped = b.reshape(b.cast(result, x.dtype), (*moved.shape[:-2], *result.shape[1:]))
    return b.transpose(shaped, map(order.index, range(x.rank)))


@operator("STFT")
def stft(
    b: Builder,
    node: OnnxNode,
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
) -> Value:
    x = b.reshape(x, (*x.shape, 1)) if x.rank == 2 else x
    expect(x.rank == 3 and x.shape[2] in (1, 2), "the signal must have the shape [batch, length, 1 or 2]")
    (batch, samples, parts), step = x.shape, known_integer(frame_step, "the frame step")
    length = (
        window.type.size if window else known_integer(frame_length, "the frame length") if frame_length else samples
    )
    for fits in (length > 0, length <= samples, step > 0):
        expect(fits, "the frame length or step does not fit the signal")
    if frame_length and frame_length.constant is not None:
        expect(known_integer(frame_length, "the frame length") == length, "the window is not as long as a frame")
    count, hop, spans = (samples - length) // step + 1, min(step, length), -(-length // step)
    check_size([batch, count + spans, step, parts])
    # Frames overlap by whole steps, so they are read from the signal cut into steps, with no index for each sample.
    steps = b.reshape(
        _fitted(b, b.cast(x, _working(x.dtype, length)), (count + spans - 1) * step),
        (batch, count + spans - 1, step, parts),
    )
    sources = b.apply("add", b.positions(count, 0, 2, DType.I32), b.positions(spans, dtype=DType.I32))
    frames = b.reshape(b.take(b.slice(steps, 2, 0, hop), sources, 1), (batch * count, spans * hop, parts))
    frames = b.slice(frames, 1, 0, length)
    if window:
        frames = b.apply("mul", frames, along(b, b.cast(window, frames.dtype), 1, 3))
    bins = length // 2 + 1 if node.flag("onesided") else length
    return b.reshape(b.cast(_transform(b, frames, bins, -1), x.dtype), (batch, count, bins, 2))


@operator("MelWeightMatrix")
def mel_weight_matrix(b: Builder, node: OnnxNode, bands: Value, dft_length: Value, *frequencies: Value) -> Value:
    count, length = known_integer(bands, "the number of bands"), known_integer(dft_length, "the length")
    expect(count > 0 and length > 0, "the number of bands and the length must be positive")

    def edge(i: Expr, rate: Expr, lowest: Expr, highest: Expr) -> Expr:
        low, high = (apply("log10", 1 + hertz / 700) for hertz in (lowest, highest))
        hertz = 700 * (apply("pow", 10, low + i * (high - low) / (count + 2)) - 1)
        return apply("floor", (length + 1) * hertz / rate)

    def triangle(j: Expr, low: Expr, centre: Expr, high: Expr) -> Expr:
        slope = select(j < centre, (j - low) / (centre - low), (high - j) / (high - centre))
        weight = select(apply("eq", j, centre), 1, select((j > low) & (j < high), slope, 0))
        return cast(weight, dtype_of(node.integer("output_datatype")))

    given = (b.cast(single(b, value, "a frequency"), DType.F64) for value in frequencies)
    edges = b.map(edge, b.positions(count + 2, dtype=DType.F64), *given)
    corners = (b.slice(edges, 0, p, p + count) for p in range(3))
    return b.map(triangle, b.positions(length // 2 + 1, 0, 2, DType.F64), *corners)
