"""How a memory's energy and area follow its size, when a sweep changes that size."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass

Law = float | tuple[tuple[int, float], ...]
"""An exponent of the size, or figures at two or more sizes in rising order. Only the ratios of those figures matter."""


@dataclass(frozen=True, slots=True)
class Scaling:
    """The default exponents of energy and area are fitted to CACTI's SRAMs of 128 KiB to 32 MiB, at 32 nm."""

    energy: Law = 0.54
    area: Law = 0.96
    leakage: Law = 1


def growth(law: Law, old: int, new: int) -> float:
    """How many times larger a figure is at the size `new` than at the size `old`."""
    if not isinstance(law, tuple):
        return math.pow(new / old, law)

    def figure(size: int) -> float:
        """A power law joins each two neighbouring sizes, and the first and last of them go on beyond the table."""
        position = min(max(bisect.bisect([known for known, _ in law], size), 1), len(law) - 1)
        (small, low), (large, high) = law[position - 1 : position + 1]
        return math.log(low) + math.log(high / low) * math.log(size / small) / math.log(large / small)

    return math.exp(min(figure(new) - figure(old), 700))
