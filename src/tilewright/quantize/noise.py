"""Signal-to-noise ratios, of a whole tensor and of each of its parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.core.parts import part_scales, probability_floor

EXACT_DB = 200.0
"""Stands for no noise at all, since JSON has no infinity."""
_PART_RATIO = 16
"""Values form another part where their scale is this many times smaller."""
_FEW_ELEMENTS = 64
_SLICES = 16


@dataclass(slots=True)
class Noise:
    """Holds sums of squares over samples."""

    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0
    elements: int = 0
    """How many there are in one sample."""

    def add(self, exact: Array, approximate: Array) -> None:
        reference = np.asarray(exact, np.float64)
        finite = np.isfinite(reference)
        if not finite.all():
            reference, approximate = reference[finite], np.broadcast_to(approximate, finite.shape)[finite]
        self.largest = max(self.largest, float(np.abs(reference).max(initial=0)))
        self.elements = finite.size
        error = reference - approximate
        self.signal += float(np.vdot(reference, reference))
        self.noise += float(np.vdot(error, error))

    @property
    def snr_db(self) -> float:
        if self.noise == 0:
            return EXACT_DB
        if self.signal == 0 or not math.isfinite(self.noise):
            return -EXACT_DB
        return min(max(10 * math.log10(self.signal / self.noise), -EXACT_DB), EXACT_DB)


def noise_by_part(exact: Sequence[Array], approximate: Sequence[Array]) -> list[Noise]:
    """Takes a tensor's values for each sample, and gives the noise of each part, the one of the largest scale first.

    Most tensors are one part. One with boxes up to 640 and scores up to 1 is two.
    """
    slices = _of_one_shape(exact)
    parts = _part_numbers(slices) if slices and slices[0].dtype.kind == "f" else np.zeros((), int)
    noises = []
    for number in np.unique(parts):
        noises.append(noise := Noise())
        for real, result in zip(exact, approximate, strict=True):
            inside = np.broadcast_to(parts == number, real.shape)
            noise.add(real[inside], np.broadcast_to(result, real.shape)[inside])
    return noises or [Noise()]


def _of_one_shape(samples: Sequence[Array]) -> Sequence[Array]:
    """Where the samples differ in an extent, each of a few entries along that axis stands for a sample."""
    axes = [axis for axis, extents in enumerate(zip(*(x.shape for x in samples), strict=True)) if len(set(extents)) > 1]
    if not axes:
        return samples
    generator, slices = np.random.default_rng(0), []
    for sample in (x for x in samples if x.size):
        for _ in range(_SLICES):
            picked = {axis: slice(at := generator.integers(sample.shape[axis]), at + 1) for axis in axes}
            slices.append(sample[tuple(picked.get(axis, slice(None)) for axis in range(sample.ndim))])
    return slices


def _part_numbers(samples: Sequence[Array]) -> Array:
    # Among many slices, some are small in a few samples by chance.
    scales = probability_floor(samples, part_scales(samples, 4 if samples[0].size <= _FEW_ELEMENTS else 8, 1))
    numbers, left, number = np.zeros(scales.shape, int), scales > 0, 0
    while left.any():
        numbers[left] = number
        left, number = left & (scales < scales[left].max() / _PART_RATIO), number + 1
    return numbers
