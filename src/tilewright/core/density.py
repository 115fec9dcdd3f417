"""How many of a tensor's elements are not zero, and how they are spread over its tiles."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

Distribution = Literal["uniform", "structured", "banded"]
Sides = tuple[int, ...]
Chances = tuple[tuple[float, float], ...]
"""Each number of nonzeros that a tile may have, with its probability."""

_MOST_TERMS = 4096
_MOST_BLOCKS = 1024
"""A banded matrix with more rows or columns of tiles than this is sampled."""


@dataclass(frozen=True, slots=True)
class Density:
    """The nonzeros are anywhere (`uniform`), evenly spaced (`structured`), or near the diagonal (`banded`)."""

    fraction: float
    distribution: Distribution = "uniform"
    band: int = 0
    """How many diagonals on each side of the main one are not zero."""

    @staticmethod
    def banded(band: int, rows: int, columns: int) -> Density:
        return Density(float(_in_band(band, 0, rows, columns)) / (rows * columns), "banded", band)

    def chances(self, tensor: Sides, tile: Sides) -> Chances:
        size = math.prod(tile)
        if self.distribution == "structured":
            low = math.floor(exact := size * self.fraction)
            return ((low, 1 - (exact - low)), (low + 1, exact - low)) if exact > low else ((low, 1.0),)
        if self.distribution == "banded" and len(tensor) == len(tile) == 2:
            return _banded(self.band, tensor, tile)
        whole = max(math.prod(tensor), size)
        return _hypergeometric(whole, self._nonzeros(whole), size)

    def empty(self, tensor: Sides, tile: Sides) -> float:
        """The probability that a tile has only zeros."""
        return sum(chance for count, chance in self.chances(tensor, tile) if not count)

    def most(self, tensor: Sides, tile: Sides) -> int:
        """The nonzeros of the fullest tile that there can be."""
        if self.distribution == "uniform":
            return min(math.prod(tile), self._nonzeros(max(math.prod(tensor), math.prod(tile))))
        return math.ceil(max(count for count, _ in self.chances(tensor, tile)))

    def _nonzeros(self, size: int) -> int:
        return math.ceil(size * self.fraction * (1 - 1e-12))


DENSE = Density(1.0, "structured")


@functools.lru_cache(maxsize=4096)
def _hypergeometric(whole: int, nonzeros: int, size: int) -> Chances:
    """Counts that are more than eight deviations from the mean are left out."""
    mean = size * nonzeros / whole
    reach = 8 * math.sqrt(mean * (1 - nonzeros / whole)) + 8
    low, high = max(0, size + nonzeros - whole, math.ceil(mean - reach)), min(size, nonzeros, math.floor(mean + reach))
    if not 0 < high - low <= _MOST_TERMS:
        return ((mean, 1.0),)
    below = np.arange(high - low, dtype=float)
    ratios = (float(nonzeros - low) - below) * (float(size - low) - below)
    ratios /= (float(low + 1) + below) * (float(whole - nonzeros - size + low + 1) + below)
    logarithms = np.concatenate([[0.0], np.cumsum(np.log(ratios))])
    weights = np.exp(logarithms - logarithms.max())
    return tuple(zip(range(low, high + 1), (weights / weights.sum()).tolist(), strict=True))


def _in_band(band: int, offset: int | np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The nonzeros of a tile whose first column is `offset` to the right of its first row."""

    def triangle(side: np.ndarray) -> np.ndarray:
        return np.asarray(np.maximum(side, 0) * (side + 1) / 2)

    def up_to(diagonal: np.ndarray) -> np.ndarray:
        above = triangle(diagonal + rows) - triangle(diagonal + rows - columns)
        return np.asarray(above - triangle(diagonal) + triangle(diagonal - columns))

    shift = np.asarray(offset, float)
    return np.asarray(up_to(band - shift) - up_to(-band - 1 - shift))


@functools.lru_cache(maxsize=1024)
def _banded(band: int, matrix: Sides, tile: Sides) -> Chances:
    (height, width), (rows, columns) = tile, (-(-whole // side) for whole, side in zip(matrix, tile, strict=True))
    near = min(columns, (height + 2 * band) // width + 2)
    tops = np.linspace(0, rows - 1, min(rows, _MOST_BLOCKS)).round()[:, None] * height
    firsts = np.clip((tops - band) // width, 0, columns - near)
    lefts = (firsts + np.linspace(0, near - 1, min(near, _MOST_BLOCKS)).round()) * width
    counts, times = np.unique(_in_band(band, lefts - tops, height, width), return_counts=True)
    chances = times / times.sum() * near / columns
    far = ((0.0, 1 - near / columns),) if near < columns else ()
    return (*far, *zip(counts.tolist(), chances.tolist(), strict=True))
