"""Judges the values of one tensor against those of a reference."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.core.parts import element_scales, part_scales, probability_floor

_LEAST_VALUES = 8
_MOST_SAMPLES = 32
"""The scales of a tensor's parts are taken from at most this many of the samples."""
_UNTOLD_SHARE = 0.01
"""In float32, the share of the tensor's scale that a part gets when its own values do not tell."""
_TAIL = 1e-3
"""Runtimes approximate sigmoid, tanh and erf to about 1e-7 however small the result, so no scale is less than this."""


class Rounding(enum.Enum):
    """How a tensor was rounded on its way. The value is the default tolerance."""

    NONE = 0.0
    FLOAT = 1e-3
    HALF = 1e-2
    QUANTIZED = 0.1


@dataclass(frozen=True, slots=True)
class Comparison:
    name: str
    error: float
    """The largest difference as a share of its part's scale. It is infinite if shapes or NaNs differ."""
    largest_difference: float
    tolerance: float
    compared: int
    """How many of the reference's values are numbers, and neither NaN nor infinite."""
    values: int
    where: tuple[int, ...] | None = None
    """The subscripts of the element with that error."""
    sample: int | None = None
    """The number of the sample that has it."""

    @property
    def is_void(self) -> bool:
        """Whether it has values, but none that could show a difference."""
        return self.values > 0 and self.compared == 0 and self.error == 0

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance and not self.is_void


def compare(
    name: str,
    pairs: Sequence[tuple[Array, Array]],
    rounding: Rounding,
    tolerance: float | None,
    survey: Callable[[], Sequence[Array]] = tuple,
) -> Comparison:
    """Each of `pairs` has our values and the reference's for one sample.

    `survey` gives the reference's values for inputs near the samples, which show the scale of each part better.
    """
    limit = rounding.value if tolerance is None or rounding is Rounding.NONE else tolerance
    scales: dict[tuple[int, ...], Array] = {}
    error, largest, compared, where, worst = 0.0, 0.0, 0, None, None
    for sample, (got, wanted) in enumerate(pairs):
        compared += int(np.isfinite(wanted).sum()) if wanted.dtype.kind == "f" else wanted.size
        if got.shape != wanted.shape:
            error, largest, where, worst = np.inf, np.inf, None, sample
            continue
        if not (differences := _differences(got, wanted)).any():
            continue
        magnitudes = np.nan_to_num(np.abs(wanted.astype(np.float64)), posinf=0) if _is_real(wanted) else np.ones(())
        if rounding is Rounding.NONE:
            scale = np.maximum(magnitudes, 1)
        else:
            if wanted.shape not in scales:
                seen = [*(x for _, x in pairs[:_MOST_SAMPLES]), *survey()]
                scales[wanted.shape] = _scales([x for x in seen if x.shape == wanted.shape] or [wanted], rounding)
            scale = np.clip(np.maximum(scales[wanted.shape], magnitudes), None, magnitudes.max())
        with np.errstate(over="ignore"):
            shares = differences / np.maximum(scale, 1e-30)
        largest = max(largest, float(differences.max()))
        if shares.max() > error:
            error, where = float(shares.max()), tuple(map(int, np.unravel_index(shares.argmax(), shares.shape)))
            worst = sample
    return Comparison(name, error, largest, limit, compared, sum(wanted.size for _, wanted in pairs), where, worst)


def _is_real(array: Array) -> bool:
    return array.dtype.kind in "biuf"


def _differences(got: Array, wanted: Array) -> Array:
    """Infinite where only one side is a number. Integers past 2^53 that differ still give a difference."""
    if not _is_real(got) or not _is_real(wanted):
        return np.asarray(got.astype(str) != wanted.astype(str), np.float64)
    with np.errstate(all="ignore"):
        differences = np.abs(got.astype(np.float64) - wanted.astype(np.float64))
    if got.dtype.kind != "f" and wanted.dtype.kind != "f":
        return np.where(got == wanted, 0.0, np.maximum(differences, 1))
    same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    return np.where(same, 0.0, np.where(np.isnan(differences), np.inf, differences))


def _scales(samples: Sequence[Array], rounding: Rounding) -> Array:
    if samples[0].dtype.kind != "f":
        # Quantized integers share one grid, so each is as exact as any other.
        return np.asarray(np.inf)
    if rounding is not Rounding.FLOAT:
        scales = probability_floor(samples, part_scales(samples, _LEAST_VALUES, 1))
        return np.asarray(np.maximum(scales, _TAIL * min(scales.max(), 1)))
    scales, own = (find(samples, _LEAST_VALUES, _UNTOLD_SHARE) for find in (part_scales, element_scales))
    largest = float(scales.max())
    return np.asarray(np.maximum(np.minimum(scales, np.maximum(own, _UNTOLD_SHARE * largest)), _TAIL * min(largest, 1)))
