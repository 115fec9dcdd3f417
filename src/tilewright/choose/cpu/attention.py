"""The recipe for attention over many keys, or under a mask that may hide many: one pass over blocks of the keys."""

from __future__ import annotations

import math

from tilewright.core import scalar
from tilewright.core.intervals import interval
from tilewright.core.scalar import Apply, Load
from tilewright.hardware.machine import Machine
from tilewright.kernel.directive import ScheduleError
from tilewright.steps.preload import Preload
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.softmax import StreamSoftmax, softmax_in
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
    step = StreamSoftmax(softmax.powers.array, block, fresh_name(function, "keys"), keys.name in used)
    scheduled, buffers = scheduled.attempt(step) or scheduled, declarations(function)
    if by_query and isinstance(bias, Load):
        along = (
            x.name for x in scores.loops if stride(scores.store.target, buffers[scores.array], x.name, ranges) == 1
        )
        if any(stride(bias, buffers[bias.buffer], name, ranges) != 1 for name in along):
            return scheduled.attempt(Preload(bias.buffer, "bias_transposed", scores.label)) or scheduled
    return scheduled
