"""Ways to spread a statement over the machine's arrays that leave few units idle.

Evolution rarely gets from one such way to another, since several factors must change at once. So it draws them whole.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from tilewright.choose.mapper.space import Genes

_DRAWN, _KEPT = 2048, 128


class SpatialLoop(NamedTuple):
    dimension: int
    axis: int
    most: int


def uniform(bits: np.random.PCG64, *shape: int) -> Genes:
    """NumPy keeps a generator's raw stream the same between releases, but not its distributions."""
    return (bits.random_raw(math.prod(shape)) >> np.uint64(11)).reshape(shape) * 2.0**-53


@functools.lru_cache(maxsize=256)
def full_arrays(loops: tuple[SpatialLoop, ...], extents: tuple[int, ...], axes: tuple[int, ...]) -> Genes:
    """The loops' factors, with a column for each way. Those that leave the fewest temporal steps come first."""
    bits, columns, table = np.random.PCG64(0), np.arange(_DRAWN), np.array(loops)
    factors = np.ones((len(loops), _DRAWN))
    left, free = (np.repeat(np.array(sizes, float)[:, None], _DRAWN, 1) for sizes in (extents, axes))
    for chance in (0.5, 0.6, 1):
        for axis in reversed(range(len(axes))):
            (own,), (pick, fills, part) = np.nonzero(table[:, 1] == axis), uniform(bits, 3, _DRAWN)
            rows = own[(pick * len(own)).astype(np.int64)]
            length = left[table[rows, 0], columns]
            most = np.minimum(free[axis], table[rows, 2] // factors[rows, columns])
            steps = np.ceil(length / np.where(fills < chance, most, 1 + np.floor(part * part * most)))
            factor = np.ceil(length / steps)
            factors[rows, columns] *= factor
            left[table[rows, 0], columns], free[axis] = steps, free[axis] // factor
    distinct = np.unique((factors * uniform(bits, len(loops), 1)).sum(0).round(9), return_index=True)[1]
    distinct.sort()
    ways: Genes = factors.take(distinct[left.prod(0)[distinct].argsort(kind="stable")[:_KEPT]], 1)
    return ways
