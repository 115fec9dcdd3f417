"""The recipe for attention over many keys, or under a mask that may hide many: one pass over blocks of the keys."""

from __future__ import annotations

import math

from tilewright.core import scalar
from tilewright.core.intervals import Ranges, interval
from tilewright.core.scalar import Apply, Load
from tilewright.hardware.machine import Machine
from tilewright.kernel.directive import ScheduleError
from tilewright.steps.preload import Preload
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.softmax import SoftmaxNests, StreamSoftmax, softmax_in
from tilewright.steps.stage_nests import find_scope
from tilewright.steps.step import fresh_name
from tilewright.tree.regions import ranges_inside, stride
from tilewright.tree.traversal import declarations

BLOCK, MASKED_BLOCK = 96, 48
"""Keys. Tiles of most heights and widths divide these. Smaller blocks follow the edge of a mask more closely."""
LEAST_BLOCKS = 2


def in_one_pass(scheduled: Scheduled, machine: Machine) -> Scheduled:
    """Leaves other kernels as they are, and also attention for a few queries, whose time goes to fetching the keys."""
    function, kernel = scheduled.function, scheduled.kernel
    powers = [x for x in kernel.stages if isinstance(y := x.formula.value, Apply) and y.function == "exp_to_one"]
    if len(powers) != 1 or not machine.target.caches or kernel.low_memory:
        return scheduled
    scope, ranges = find_scope(function, powers[0].output)
    try:
        softmax = softmax_in(scope, powers[0].output)
    except ScheduleError:
        return scheduled
    scores, bias, keys = softmax.scores, softmax.bias, softmax.keys_of(softmax.scores)
    assert keys
    ranges, rows = ranges_inside(scores.loops, ranges), [x for x in scores.loops if x != keys]
    used = scalar.variables(bias) if bias is not None else frozenset()
    by_query = keys.name in used and any(x.name in used for x in rows)
    block = MASKED_BLOCK if by_query else BLOCK
    queries = math.prod(interval(x.stop, ranges)[1] for x in rows)
    if queries < machine.lanes(scores.store.target.dtype) or interval(keys.stop, ranges)[1] <= LEAST_BLOCKS * block:
        return scheduled
    # Without a mask there is nothing to skip, and rows that stay in cache are a little faster whole.
    if keys.name not in used and _bytes_along_keys(softmax, ranges) <= machine.private_cache() // 2:
        return scheduled
    step = StreamSoftmax(softmax.powers.array, block, fresh_name(function, "keys"), keys.name in used)
    scheduled, buffers = scheduled.attempt(step) or scheduled, declarations(function)
    if by_query and isinstance(bias, Load):
        along = (
            x.name for x in scores.loops if stride(scores.store.target, buffers[scores.array], x.name, ranges) == 1
        )
        if any(stride(bias, buffers[bias.buffer], name, ranges) != 1 for name in along):
            return scheduled.attempt(Preload(bias.buffer, "bias_transposed", scores.label)) or scheduled
    return scheduled


def _bytes_along_keys(softmax: SoftmaxNests, ranges: Ranges) -> int:
    """What one block of queries reads that grows with the keys: those, the values, the scores and their powers."""
    sizes: dict[str, int] = {}
    for stage in (softmax.scores, softmax.powers, *softmax.sums):
        keys, loops = softmax.keys_of(stage), (*stage.loops, *stage.steps)
        for load in scalar.loads(stage.update.value if stage.update else stage.store.value):
            if keys and keys.name in (used := scalar.variables(load)):
                extents = (interval(x.stop, ranges)[1] for x in loops if x.name in used)
                sizes[load.buffer] = math.prod(extents) * load.dtype.size
    return sum(sizes.values())
