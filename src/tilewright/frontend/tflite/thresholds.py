"""Finds one rounding that gives exactly the results of TFLite Micro's two, which saves instructions and a shift array.

    clamp(rescale_ties_up(sum + bias[c], multiplier[c], shift[c]) + zero_point)
    =>  clamp(requantize(sum, lift, slope[c], offset[c], shift))

Both are staircases that never fall. So they are equal for every sum if they are equal at the two ends of its range and
on both sides of each step, and that is checked.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.core.functions import FUNCTIONS

LIMIT = 1 << 31
NUDGES = (0, *(sign * round(1.2**power) for power in range(2, 45) for sign in (1, -1)))
"""What is added to a channel's slope, in turn, until some offset fits."""


class Line(NamedTuple):
    """The operands of `requantize`. The arrays have an entry for each channel."""

    lift: int
    slope: Array
    offset: Array
    shift: int


class Staircase(NamedTuple):
    """Each array is a column with an entry for each channel."""

    low: Array
    """The least sum."""
    high: Array
    bias: Array
    multiplier: Array
    shift: Array
    zero_point: int
    ends: tuple[int, int]
    """The least result and the greatest."""

    @property
    def factor(self) -> Array:
        return np.asarray(self.multiplier * 2.0 ** (-31 - self.shift))

    def __call__(self, sums: Array) -> Array:
        operands = (
            np.broadcast_to(x, sums.shape).astype(np.int32) for x in (sums + self.bias, self.multiplier, self.shift)
        )
        steps = FUNCTIONS["rescale_ties_up"].evaluate(*operands)
        return np.asarray(np.clip(steps.astype(np.int64) + self.zero_point, *self.ends))


def fit_line(stairs: Staircase) -> Line | None:
    """Returns the line with the same steps, or None if some channel has none."""
    if max((stairs.high + stairs.bias).max(), -(stairs.low + stairs.bias).min()) >= LIMIT or not stairs.factor.any():
        return None
    sums = _beside_steps(stairs)
    results = stairs(sums)
    if ((np.diff(results) != 0) & (np.diff(sums) > 1)).any():
        return None
    return next(filter(None, (_fit(stairs, sums, results, *scaling) for scaling in _scalings(stairs))), None)


def _beside_steps(stairs: Staircase) -> Array:
    """For each channel in rising order: its least sum, those on both sides of each step, and its greatest."""
    levels = np.arange(stairs.ends[0] + 1, stairs.ends[1] + 1)
    half = np.where(stairs.shift > 0, 0.5, 0) + 2.0 ** (-1 - stairs.shift)
    steps = np.ceil((levels - stairs.zero_point - half) / np.maximum(stairs.factor, 2.0**-80)) - stairs.bias
    first = np.clip(steps, stairs.low, stairs.high).astype(np.int64)
    first += stairs(first) < levels  # The quotient was rounded.
    sums = np.concatenate([stairs.low, first - 1, first, stairs.high], 1)
    return np.sort(np.clip(sums, stairs.low, stairs.high))


def _scalings(stairs: Staircase) -> Iterator[tuple[int, int]]:
    """Pairs of a lift and a shift. Coarse ones come first, so that like layers get the same and share their code."""
    lift = 31 - int(max(stairs.high.max(), -stairs.low.min(), 1)).bit_length()
    gain = -1 - int(np.frexp(stairs.factor.max() * (1 + 2.0**-16))[1])
    reach = float(np.abs(stairs.factor * (np.hstack([stairs.low, stairs.high]) + stairs.bias)).max()) + 257
    shift = min(lift + gain, 31 - int(np.frexp(reach)[1]))
    pairs = [(lift // 2 * 2, shift // 4 * 4), (lift, shift), (lift, shift - 1)]
    yield from dict.fromkeys((a, b) for a, b in pairs if 0 <= a <= lift and 0 < b <= min(a + gain, 30))


def _fit(stairs: Staircase, sums: Array, results: Array, lift: int, shift: int) -> Line | None:
    exact = np.rint(stairs.factor * 2.0 ** (32 + shift - lift)).astype(np.int64)[:, 0]
    nominal = np.rint((stairs.bias * stairs.factor + stairs.zero_point + 0.5) * 2.0**shift).astype(np.int64)[:, 0]
    # Beyond the clamp, a line may take any value that does not overflow.
    floors = np.where(results > stairs.ends[0], results << shift, -LIMIT)
    ceilings = np.where(results < stairs.ends[1], results + 1 << shift, LIMIT) - 1
    slopes, offsets, left = exact.copy(), nominal.copy(), np.arange(len(exact))
    for nudge in NUDGES:
        slopes[left] = np.clip(exact[left] + nudge, 0, LIMIT - 1)
        products = (sums[left] << lift) * slopes[left, None] >> 32
        least = np.maximum((floors[left] - products).max(1), -LIMIT)
        most = np.minimum((ceilings[left] - products).min(1), LIMIT - 1)
        offsets[left] = np.clip(nominal[left], least, most)
        if not len(left := left[least > most]):
            return Line(lift, slopes, offsets, shift)
    return None
