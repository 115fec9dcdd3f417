"""Keeps small values that share a tensor with large ones, such as a detector's scores beside its boxes.

One grid for such a tensor rounds its small part away. Where an output suffers from that, the tensor gets a wider format
or none. A quiet channel that no output misses changes nothing.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.core.diagnostics import progress
from tilewright.core.dtypes import Array
from tilewright.graph.nodes import Graph
from tilewright.quantize.errors import Rounded, watched
from tilewright.quantize.noise import noise_by_part

POOR_DB = 25
"""Below this ratio, in the worst part of a tensor or an output, small values may have been lost."""
SAMPLES = 16
_SWAMPED_DB = 20
_ENOUGH_DB = 30
_LEAST_GAIN_DB = 10
_SLACK_DB = 3
_MOST_BYTES = 1 << 28


def lossy_tensors(exact: Graph, tensors: Sequence[Rounded], samples: Sequence[Sequence[Array]]) -> list[Rounded]:
    """The tensors whose own grid is too coarse for one of their parts, the worst first."""
    count = max(4, _MOST_BYTES // (sum(tensor.exact.type.bytes for tensor in tensors) + 1))
    seen = [watched(exact, sample, (x.exact for x in tensors))[1] for sample in samples[: min(count, SAMPLES)]]
    ratios = {}
    for tensor in tensors:
        reals = [np.nan_to_num(x) for sample in seen for x in sample[tensor.exact][:SAMPLES]]
        parts = noise_by_part(reals, list(map(tensor.nearest, reals)))
        # A tensor that is small as a whole is lost on the grid of a larger one that it is joined to.
        if small := parts if parts[0].snr_db < _SWAMPED_DB else parts[1:]:
            ratios[tensor] = min(part.snr_db for part in small)
    return sorted((tensor for tensor, ratio in ratios.items() if ratio < POOR_DB), key=ratios.__getitem__)


def choose_spared(
    candidates: Sequence[Rounded], remedies: Sequence[Callable[[Sequence[Rounded]], float]]
) -> tuple[int, Sequence[Rounded]]:
    """The number of the cheapest remedy that is enough, and the first of `candidates` that need it.

    A remedy gives the outputs' ratio once it has been applied to some tensors. They come cheapest first.
    """
    if not candidates:
        return 0, ()
    progress(f"Trying wider formats for {len(candidates)} tensors that hold both small and large values")
    ratios = [remedy(candidates) for remedy in remedies]
    if max(ratios) < remedies[0](()) + _LEAST_GAIN_DB:
        return 0, ()
    goal = min(max(ratios) - _SLACK_DB, _ENOUGH_DB)
    chosen = next(number for number, ratio in enumerate(ratios) if ratio >= goal)
    counts = range(1, len(candidates))
    too_few = bisect.bisect_left(counts, True, key=lambda count: remedies[chosen](candidates[:count]) >= goal)
    return chosen, candidates[: too_few + 1]
