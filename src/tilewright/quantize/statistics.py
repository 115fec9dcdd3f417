"""What calibration learns about a tensor. It takes samples one at a time, in memory that does not grow with them."""

from __future__ import annotations

import math

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.quantize.scaled import Range, power_of_two_above

_CHANNEL_BINS, _TENSOR_BINS = 512, 8192


class Histogram:
    """For each channel, the exact range and the distribution of the values other than zero.

    A channel's bins span `-limit` to `limit`, a power of two, so they merge exactly when a larger value arrives.
    """

    def __init__(self, channels: int) -> None:
        self.bins = _CHANNEL_BINS if channels > 1 else _TENSOR_BINS
        self.low, self.high = np.zeros(channels), np.zeros(channels)
        self.limit = np.full(channels, 2.0**-120)
        self.counts = np.zeros((channels, self.bins))

    def add(self, rows: Array) -> None:
        """Takes finite values, with a row for each channel."""
        self.low, self.high = np.minimum(self.low, rows.min(1)), np.maximum(self.high, rows.max(1))
        limit = power_of_two_above(np.maximum(self.limit, np.maximum(-self.low, self.high)))
        if (limit > self.limit).any():
            self.counts = self._counted(self.centers(), limit, self.counts)
        self.limit = limit
        self.counts += self._counted(rows, limit, rows != 0)

    def _counted(self, rows: Array, limit: Array, weights: Array) -> Array:
        places = np.minimum(((rows / limit[:, None] + 1) * (self.bins / 2)).astype(np.int64), self.bins - 1)
        places += np.arange(len(limit))[:, None] * self.bins
        return np.bincount(places.reshape(-1), weights.reshape(-1), self.counts.size).reshape(self.counts.shape)

    def centers(self) -> Array:
        return np.asarray(((np.arange(self.bins) + 0.5) * (2 / self.bins) - 1) * self.limit[:, None])


class Statistics:
    """The range of a tensor's finite values. With `detailed`, also its mean and a histogram along `axis`, if any."""

    def __init__(self, detailed: bool = False, axis: int | None = None, open_axes: tuple[int, ...] = ()) -> None:
        """The extents of `open_axes` change from sample to sample."""
        self.detailed, self.axis, self.open_axes = detailed, axis, open_axes
        self.low, self.high = math.inf, -math.inf
        self.histogram: Histogram | None = None
        self._mean: Array = np.zeros((), np.float32)
        self._count = 0

    def add(self, values: Array, in_histogram: bool = True, in_mean: bool = True) -> None:
        if not values.size:
            return
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(low - high):
            # A model may compute what it then discards, as in where(x > 0, log(x), 0).
            values = np.where(np.isfinite(values), values, 0)
            low, high = float(values.min()), float(values.max())
        self.low, self.high = min(self.low, low), max(self.high, high)
        if self.detailed and in_histogram:
            rows = values.reshape(1, -1) if self.axis is None else np.moveaxis(values, self.axis, 0)
            self.histogram = self.histogram or Histogram(len(rows))
            self.histogram.add(rows.reshape(len(rows), -1))
        if self.detailed and in_mean:
            self._count += 1
            if self.open_axes:
                values = values.mean(self.open_axes, np.float64, keepdims=True).astype(values.dtype)
            # A running mean, since a sum of attention masks near the least float would overflow.
            self._mean = self._mean * np.float32(1 - 1 / self._count) + values / np.float32(self._count)

    @property
    def range(self) -> Range | None:
        """The least and the greatest value, or None for a tensor that no sample reached."""
        return (self.low, self.high) if self.low <= self.high else None

    @property
    def mean(self) -> Array | None:
        """The mean of each element, with one entry along each open axis."""
        return self._mean if self._count else None
