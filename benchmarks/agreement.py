"""How far one runtime's results are from another's."""

from collections.abc import Iterable

import numpy as np

FLOAT_TOLERANCE = 1e-3
# The reference computes a QDQ model in floating point. Where that rounds one value to the other side of a step,
# every later layer inherits the difference, so exactness is a matter for tests against integer arithmetic.
QUANTIZED_TOLERANCE = 5e-2


def tolerance(quantized: bool) -> float:
    return QUANTIZED_TOLERANCE if quantized else FLOAT_TOLERANCE


def relative_error(results: Iterable[np.ndarray], expected: Iterable[np.ndarray]) -> float:
    """The largest difference in any output, as a share of that output's largest magnitude.

    It is infinite where a shape or a type differs, or a result is not a number.
    """
    worst = 0.0
    for result, wanted in zip(results, expected, strict=True):
        if result.shape != wanted.shape or result.dtype != wanted.dtype or not np.isfinite(result).all():
            return float("inf")
        exact = wanted.astype(np.float64)
        worst = max(worst, float(np.abs(result - exact).max() / (np.abs(exact).max() or 1.0)))
    return worst
