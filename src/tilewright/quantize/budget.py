"""Widens the most sensitive layers until the error budget is met."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.progress import tracked
from tilewright.quantize.precisions import DOCS, Precision

Layer = TypeVar("Layer", bound=Hashable)
SENSITIVITY_SAMPLES = 4
"""Ranking the layers takes a run for each, and needs fewer samples than judging the result."""
_GAIN_DB = 40
"""About what one step to a wider format takes off a layer's noise."""


def widen(
    precisions: Mapping[Layer, Precision],
    snr_alone: Callable[[Layer], float],
    snr_with: Callable[[Mapping[Layer, Precision]], float],
    min_snr_db: float,
) -> dict[Layer, Precision]:
    """The layers to change, and their new precisions.

    `snr_alone` is the outputs' signal-to-noise ratio with only one layer quantized. It orders the steps, and bisection
    on `snr_with`, which measures the whole model with some layers changed, finds how many to take.
    """
    if snr_with({}) >= min_snr_db:
        return {}
    steps = []
    for layer, precision in tracked(precisions.items(), "Measuring each layer's sensitivity"):
        snr_db = snr_alone(layer)
        while precision.rank < Precision.FX32.rank:
            steps.append((snr_db, layer, precision := precision.wider))
            snr_db += _GAIN_DB
    ordered = [(layer, precision) for _, layer, precision in sorted(steps, key=lambda step: step[0])]
    if (best := snr_with(dict(ordered))) < min_snr_db:
        what = f"the error budget of {min_snr_db:g} dB cannot be met: the widest formats give {best:.1f} dB"
        raise TilewrightError(what, remedy="Lower the budget, or keep some layers in float.", docs=DOCS)
    too_few = bisect.bisect_left(range(1, len(ordered)), True, key=lambda n: snr_with(dict(ordered[:n])) >= min_snr_db)
    return dict(ordered[: too_few + 1])
