"""Cuts a sequence of layers into the runs that are fused, at the least total price.

This is the only place that chooses what to fuse. The price says what for: `plan/chains.py` asks for time,
`plan/ram.py` for few joins within a budget of RAM, and `plan/scratchpad.py` for the pairs that a `Slicing` wants.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tilewright.plan.layers import Item


class Run(NamedTuple):
    item: Item
    """The run's layers, joined."""
    price: float
    bytes: float = 0
    """The RAM in use while it runs, where the price depends on that."""


Offer = Callable[[int, int, float], Run | None]
"""Gives the items from `start` to `stop - 1` as one run. It need not, unless the price is under the third argument."""


def partition(count: int, longest: int, offer: Offer) -> list[Run] | None:
    """None if the offers do not cover all `count` items. At equal prices, the last run is the shortest."""
    totals = [0.0]
    lasts: dict[int, tuple[int, Run]] = {}
    for stop in range(1, count + 1):
        totals.append(math.inf)
        for start in reversed(range(max(0, stop - longest), stop)):
            run = offer(start, stop, totals[stop] - totals[start]) if totals[start] < math.inf else None
            if run and totals[start] + run.price < totals[stop]:
                totals[stop], lasts[stop] = totals[start] + run.price, (start, run)
    if totals[-1] == math.inf:
        return None
    runs = []
    while count:
        count, run = lasts[count]
        runs.append(run)
    return runs[::-1]
