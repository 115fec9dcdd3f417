"""The routines that make random numbers, on int32. `random.h` has the same steps in C++."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.core.fixed_point import log2, mul_high, on_int32, polynomial, square_root

_WORD = (1 << 32) - 1
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_SINE = (24617063, -189127857, 805978453, -1633299391, 992927361)
"""`sqrt(2 ln 2) sin(pi t) / t` in Q28, as a polynomial in `t * t`."""


def _threefry(counter: Array, stream: Array, low_key: Array, high_key: Array) -> Any:
    keys = low_key, high_key, low_key ^ high_key ^ _KEY_PARITY
    first, second = counter + keys[0], stream + keys[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            first, second = (first + second) & _WORD, second & _WORD
            second = (second << rotation | second >> 32 - rotation) ^ first
        first, second = first + keys[group % 3], second + keys[(group + 1) % 3] + group
    return np.asarray(first).astype(np.int32)


def _box_muller(radius_bits: Array, angle: Array) -> Any:
    radius = square_root((31 << 26) - log2((radius_bits & 0x7FFFFFFF) | 1), np.array(15))
    return mul_high(radius, mul_high(polynomial(mul_high(angle, angle), _SINE), angle) * 4)


ROUTINES: tuple[tuple[str, int, Callable[..., Any], int], ...] = (
    ("threefry", 4, on_int32(_threefry), 115),  # the first word of Threefry-2x32 with 20 rounds
    ("box_muller", 2, on_int32(_box_muller), 205),  # two random words -> a standard normal number in Q26
)
"""The name, arity, evaluation and cost of each, for the table of scalar functions."""
