"""Rounds a matrix of weights to few bits, in blocks down its rows, with the scales that lose least."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.core.dtypes import Array

_SHRINKINGS = (1.0, 0.94, 0.88)
"""A scale that clips a block's extremes makes its other weights finer. Each of these is tried at four bits."""
_CHUNK = 1 << 16
"""Weights that are rounded at once, so that the trials stay in cache."""


class Rounded(NamedTuple):
    q: Array
    scale: Array
    zero: Array | None
    noise: float
    """The sum of the squared errors."""


def round_in_blocks(matrix: Array, bits: int, block: int) -> Rounded:
    """To int8 without a zero point, or to 0 to 15 with one. Scales are those of float16 wherever that holds them."""
    blocks, columns = len(matrix) // block, matrix.shape[1]
    q = np.empty((blocks, block, columns), np.int8 if bits == 8 else np.uint8)
    scale, zero, noise = np.empty((blocks, 1, columns), np.float32), np.empty((blocks, 1, columns), np.uint8), 0.0
    step = max(_CHUNK // len(matrix), 64)
    for part in (slice(start, start + step) for start in range(0, columns, step)):
        values = np.ascontiguousarray(matrix[:, part]).reshape(blocks, block, -1)
        low, high = np.minimum(values.min(1, keepdims=True), 0), np.maximum(values.max(1, keepdims=True), 0)
        if bits == 8:
            best, offset = _storable(np.maximum(high, -low) / 127), np.zeros_like(low)
        else:
            best, offset = _best_grid(values, low, high)
        steps = _steps(values, best, offset, (-127, 127) if bits == 8 else (0, 15))
        q[..., part], scale[..., part], zero[..., part] = steps + offset, best, offset
        errors = steps * best - values
        noise += float(np.vdot(errors, errors))
    return Rounded(q.reshape(matrix.shape), scale[:, 0], None if bits == 8 else zero[:, 0], noise)


def _best_grid(values: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The scale and the zero point of each block."""
    scales = np.stack([_storable((high - low) * np.float32(share / 15)) for share in _SHRINKINGS])
    zeros = np.clip(np.rint(7.5 - (low + high) / 2 / scales), 0, 15)
    errors = [_steps(values, scale, zero, (0, 15)) * scale - values for scale, zero in zip(scales, zeros, strict=True)]
    best = np.argmin([np.einsum("bkn,bkn->bn", x, x)[:, None] for x in errors], 0)[None]
    return np.take_along_axis(scales, best, 0)[0], np.take_along_axis(zeros, best, 0)[0]


def _steps(values: Array, scale: Array, zero: Array, limits: tuple[int, int]) -> Array:
    """From the zero point."""
    steps: Array = np.rint(values / scale)
    np.maximum(steps, limits[0] - zero, out=steps)
    np.minimum(steps, limits[1] - zero, out=steps)
    return steps


def _storable(scale: Array) -> Array:
    """Rounded up to a float16 that is close. A block of zeros gets a scale of 1."""
    with np.errstate(over="ignore"):
        half = (scale * np.float32(1 + 2**-11)).astype(np.float16).astype(np.float32)
    is_close = (half >= scale * 0.99) & (half <= scale * 1.05)
    return np.where(scale > 0, np.where(is_close, half, scale), 1).astype(np.float32)
