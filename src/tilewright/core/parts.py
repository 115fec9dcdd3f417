"""Finds the scale of each part of a tensor, such as the boxes and the scores that share a detector's output.

A slice has a small scale only if its values are small and also vary little. A logit that happens to lie near zero
varies like its neighbours, and so do its errors.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.core.dtypes import Array

_STEPS = 32
"""Values that lie on a grid have a scale of at least this many of its steps."""
_SPACING_SAMPLE = 256


def part_scales(samples: Sequence[Array], least_values: int, otherwise: float) -> Array:
    """For each element, the least scale among the slices through it: its row, its column, its channel and so on.

    `samples` are values of one tensor. A slice says nothing if it has fewer than `least_values` values in all of them,
    or if most are one number, as after a ReLU. It then has at least the share `otherwise` of the tensor's scale.
    """
    stack = _finite(samples)
    scales = np.full((1,) * (stack.ndim - 1), np.abs(stack).max(initial=0))
    for axis in range(1, stack.ndim) if stack.size else ():
        if stack.shape[axis] > 1:
            rows = np.moveaxis(stack, axis, 0).reshape(stack.shape[axis], -1)
            along = [-1 if other == axis else 1 for other in range(1, stack.ndim)]
            scales = np.minimum(scales, _of_rows(rows, least_values, otherwise).reshape(along))
    return scales


def element_scales(samples: Sequence[Array], least_values: int, otherwise: float) -> Array:
    """As `part_scales`, with each element as a slice of its own."""
    stack = _finite(samples)
    return _of_rows(stack.reshape(len(stack), -1).T, least_values, otherwise).reshape(stack.shape[1:])


def probability_floor(samples: Sequence[Array], scales: Array) -> Array:
    """Gives all parts that could be probabilities about the scale of the largest: a rare class needs no digits."""
    stack = _finite(samples)
    is_share = ((stack >= 0) & (stack <= 1)).all(0) & (scales <= 1)
    floor = min(2 * stack[:, is_share].max(initial=0), np.abs(stack).max(initial=0), 1)
    return np.where(is_share, np.maximum(scales, floor), scales)


def _finite(samples: Sequence[Array]) -> Array:
    return np.nan_to_num(np.stack(samples).astype(np.float64), copy=False, posinf=0, neginf=0)


def _of_rows(rows: Array, least_values: int, otherwise: float) -> Array:
    peaks, spreads = np.abs(rows).max(1), rows.max(1) / 2 - rows.min(1) / 2
    largest = peaks.max()
    scales = np.maximum(peaks, spreads / (spreads.max() or 1) * largest)
    picked = np.random.default_rng(0).permutation(rows.shape[1])[:_SPACING_SAMPLE]
    ordered = np.sort(rows[:, picked], 1)
    gaps = np.diff(ordered, axis=1)
    step = np.where(gaps > 0, gaps, np.inf).min(1, initial=np.inf)
    scales = np.maximum(scales, np.where(np.isfinite(step), _STEPS * step, 0))
    repeats = (ordered == ordered[:, [len(picked) // 2]]).sum(1)
    is_telling = (2 * repeats <= len(picked)) & (rows.shape[1] >= least_values)
    return np.asarray(np.minimum(np.where(is_telling, scales, np.maximum(scales, otherwise * largest)), largest))
