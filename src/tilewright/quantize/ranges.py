"""Chooses the grid of an activation from its calibration."""

from __future__ import annotations

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.quantize.precisions import Precision
from tilewright.quantize.scaled import Grid, Range, binary_grid, reach_of
from tilewright.quantize.statistics import Histogram, Statistics

METHODS = ("least-error", "percentile", "min-max")
"""The first is the default."""
PERCENTILE = 99.999
_STEPS = 255
_CLIPPING_COST = 4
"""Inputs that calibration did not see reach further, and clipping errors add up where rounding errors cancel."""
_CAUTION = 4
"""A channel's peak is less sure than the tensor's, so following the peaks in full must promise this much less noise."""
_QUIET = 1 / 16
"""A channel that calibration hardly woke may be louder later, so none counts as quieter than this share of the peak."""


def fixed_point_grid(seen: Range, precision: Precision, bits: int | None = None) -> Grid:
    """The most fraction bits that leave the precision's headroom above `seen`, in at most `bits` bits."""
    magnitude = min(bits or precision.dtype.bits, precision.dtype.bits) - 1
    return binary_grid(reach_of(seen), magnitude - precision.headroom, precision.dtype)


def affine_grid(low: float, high: float) -> Grid:
    """int8 that spans the range and has a point at exactly zero. A tensor of zeros gets -1 to 1."""
    low, high = min(low, 0), max(high, 0)
    low, high = (low, high) if high > low else (-1, 1)
    scale = float(np.float32(max((high - low) / _STEPS, 1e-30)))
    return Grid.of(DType.I8, scale, min(round(-low / scale), _STEPS) - 128)


class _Distribution:
    """The values of a histogram, each channel's divided by its factor, and the cost of an error in each."""

    def __init__(self, histogram: Histogram, factors: Array, costs: Array) -> None:
        filled = histogram.counts > 0
        centers = np.clip(histogram.centers(), histogram.low[:, None], histogram.high[:, None]) / factors[:, None]
        self.low, self.high = float((histogram.low / factors).min()), float((histogram.high / factors).max())
        order = np.argsort(centers[filled])
        self.values, self.counts = centers[filled][order], histogram.counts[filled][order]
        weights = (histogram.counts * (costs * factors**2)[:, None])[filled][order]
        self._moments = [np.concatenate([[0], np.cumsum(weights * self.values**power)]) for power in range(3)]

    def error(self, low: Array | float, high: Array | float, step: Array | float) -> Array:
        """The squared error from clipping to a range and from rounding within it."""
        first, last = np.searchsorted(self.values, low), np.searchsorted(self.values, high, "right")
        below = [moment[first] for moment in self._moments]
        above = [moment[-1] - moment[last] for moment in self._moments]
        clipping = sum(m[2] - 2 * end * m[1] + end**2 * m[0] for m, end in ((below, low), (above, high)))
        return np.asarray(_CLIPPING_COST * clipping + (self._moments[0][last] - below[0]) * step**2 / 12)

    def choose(self, method: str) -> Range:
        if method == "min-max" or not self.values.size:
            return self.low, self.high
        if method == "percentile":
            shares, tail = np.cumsum(self.counts) / self.counts.sum(), 1 - PERCENTILE / 100
            first, last = np.minimum(np.searchsorted(shares, [tail, 1 - tail]), len(shares) - 1)
            return min(float(self.values[first]), 0), max(float(self.values[last]), 0)
        shrink = np.geomspace(1, 1 / 16, 65)
        lows, highs = np.meshgrid(self.low * shrink, self.high * shrink)
        best = self.error(lows, highs, (highs - lows) / _STEPS).argmin()
        return float(lows.flat[best]), float(highs.flat[best])


def _byte_fixed_point(distribution: _Distribution, method: str) -> Grid:
    if method != "least-error":
        return fixed_point_grid(distribution.choose(method), Precision.FX8)
    steps = fixed_point_grid((distribution.low, distribution.high), Precision.FX8).scale / 2.0 ** np.arange(4)
    return Grid.of(DType.I8, steps[distribution.error(-128 * steps, 127 * steps, steps).argmin()])


def activation_grid(statistics: Statistics, precision: Precision, method: str) -> Grid:
    """One scale for the whole tensor."""
    assert statistics.range
    histogram = statistics.histogram
    if precision.dtype.bits > 8 or histogram is None:
        seen = statistics.range
        return affine_grid(*seen) if precision is Precision.INT8 else fixed_point_grid(seen, precision)
    ones = np.ones(len(histogram.limit))
    distribution = _Distribution(histogram, ones, ones)
    if precision is Precision.INT8:
        return affine_grid(*distribution.choose(method))
    return _byte_fixed_point(distribution, method)


def balanced_grid(statistics: Statistics, rank: int, weights: list[Array], method: str) -> Grid:
    """int8 with a scale for each channel, which the layers that read the tensor take into their weights.

    A few loud channels would leave the rest few steps. Dividing each channel by its peak cures that, but makes the
    weights as uneven instead, so this takes the power of the peaks with the least predicted noise from both. Each of
    `weights` is `[groups, outputs, channels, taps]`.
    """
    histogram = statistics.histogram
    assert histogram and statistics.axis is not None
    peaks = np.maximum(-histogram.low, histogram.high)
    if not peaks.any():
        return affine_grid(0, 0)
    peaks = np.maximum(peaks / peaks.max(), _QUIET)
    energies = (histogram.counts * histogram.centers() ** 2).sum(1)
    costs = sum((np.square(w).sum((1, 3), np.float64).reshape(-1) for w in weights), np.zeros(len(peaks)))
    largest = [(np.abs(w).max(3), w.shape[3]) for w in weights]

    def candidate(power: float) -> tuple[float, Array, Range]:
        factors = peaks**power
        distribution = _Distribution(histogram, factors, costs)
        low, high = distribution.choose(method)
        noise = float(distribution.error(low, high, (high - low) / _STEPS))
        for w, taps in largest:
            steps = (w * factors.reshape(len(w), 1, -1)).max(2) / 127
            noise += taps / 12 * (steps**2).sum(1) @ (energies / factors**2).reshape(len(w), -1).sum(1)
        return noise * _CAUTION**power, factors, (low, high)

    _, factors, chosen = min(map(candidate, (0, 0.25, 0.5, 0.75, 1)), key=lambda found: found[0])
    grid = affine_grid(*chosen)
    return Grid.of(DType.I8, grid.scale * factors.reshape(-1, *[1] * (rank - statistics.axis - 1)), grid.zero_point)
