"""Rounds a matrix of weights to few bits, in blocks down its rows, with the scales that lose least."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.core.dtypes import Array

_SHARES = {4: (1.0, 0.94, 0.88), 8: (1.0, 1.006, 1.012, 1.018, 0.996)}
"""The parts of a block's range that its steps may span. A few weights are clipped, or all fall nearer to a step."""
_CHUNK = 1 << 16
"""Weights that are rounded at once, so that the trials stay in cache."""


class RoundedMatrix(NamedTuple):
    q: Array
    scale: Array
    zero: Array
    noise: float
    """The sum of the squared errors."""


def round_in_blocks(matrix: Array, bits: int, block: int) -> RoundedMatrix:
    """Rounds to unsigned numbers with a zero point. Each scale is a float16 number where one is close enough."""
    blocks, columns = len(matrix) // block, matrix.shape[1]
    q = np.empty((blocks, block, columns), np.uint8)
    scale, zero, noise = np.empty((blocks, 1, columns), np.float32), np.empty((blocks, 1, columns), np.uint8), 0.0
    step = max(_CHUNK // len(matrix), 64)
    for part in (slice(start, start + step) for start in range(0, columns, step)):
        values = np.ascontiguousarray(matrix[:, part]).reshape(blocks, block, -1)
        best, offset = _best_grid(values, bits)
        steps = _steps(values, best, offset, bits)
        q[..., part], scale[..., part], zero[..., part] = steps + offset, best, offset
        errors = steps * best - values
        noise += float(np.vdot(errors, errors))
    return RoundedMatrix(q.reshape(matrix.shape), scale[:, 0], zero[:, 0], noise)


def _best_grid(values: Array, bits: int) -> tuple[Array, Array]:
    """The scale and the zero point of each block."""
    low, high = np.minimum(values.min(1, keepdims=True), 0), np.maximum(values.max(1, keepdims=True), 0)
    most = (1 << bits) - 1
    scales = np.stack([_storable((high - low) * np.float32(share / most)) for share in _SHARES[bits]])
    zeros = np.clip(np.rint(most / 2 - (low + high) / 2 / scales), 0, most)
    errors = [_steps(values, scale, zero, bits) * scale - values for scale, zero in zip(scales, zeros, strict=True)]
    best = np.argmin([np.einsum("bkn,bkn->bn", x, x)[:, None] for x in errors], 0)[None]
    return np.take_along_axis(scales, best, 0)[0], np.take_along_axis(zeros, best, 0)[0]


def _steps(values: Array, scale: Array, zero: Array, bits: int) -> Array:
    """Returns the nearest steps, counted from the zero point."""
    steps: Array = np.rint(values / scale)
    np.maximum(steps, -zero, out=steps)
    np.minimum(steps, (1 << bits) - 1 - zero, out=steps)
    return steps


def _storable(scale: Array) -> Array:
    """Rounded up to a float16 that is close. A block of zeros gets a scale of 1."""
    with np.errstate(over="ignore"):
        half = (scale * np.float32(1 + 2**-11)).astype(np.float16).astype(np.float32)
    is_close = (half >= scale * 0.99) & (half <= scale * 1.05)
    return np.where(scale > 0, np.where(is_close, half, scale), 1).astype(np.float32)
