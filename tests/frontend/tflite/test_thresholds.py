"""A fitted line gives the bytes of TFLite Micro's two roundings for every sum."""

import numpy as np
import pytest

from tilewright.frontend.tflite.thresholds import Staircase, fit_line


@pytest.mark.parametrize("seed", range(6))
def test_a_line_has_every_step_of_the_staircase(seed):
    rng, reach = np.random.default_rng(seed), 1 << 16
    column = lambda low, high: rng.integers(low, high, (8, 1))  # noqa: E731
    bias, multiplier, shift = column(-9000, 9000), column(1 << 30, 1 << 31), column(seed, seed + 4)
    multiplier[0], shift[1], zero_point = 0, 28, int(rng.choice([-128, -5]))
    stairs = Staircase(
        column(-reach, -1000), column(1000, reach), bias, multiplier, shift, zero_point, (zero_point, 127)
    )
    line = fit_line(stairs)
    sums = np.clip(np.arange(-reach, reach), stairs.low, stairs.high)
    product = (sums + bias) * multiplier + (1 << 30) >> 31
    expected = np.sign(product) * (np.abs(product) + (1 << shift >> 1) >> shift) + zero_point
    total = ((sums << line.lift) * line.slope[:, None] >> 32) + line.offset[:, None]
    assert max(np.abs(sums << line.lift).max(), np.abs(total).max()) <= 1 << 31
    np.testing.assert_array_equal(np.clip(total >> line.shift, zero_point, 127), np.clip(expected, zero_point, 127))


def test_sums_that_could_overflow_get_no_line():
    one = np.ones((1, 1), np.int64)
    assert fit_line(Staircase(-one << 31, (one << 31) - 1, one, one << 30, one * 8, -128, (-128, 127))) is None
