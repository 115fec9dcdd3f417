"""Fuses chains of convolutions and pools whose tensors would otherwise leave the core's own cache."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from tilewright.core.sizes import usual
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.plan.groups import join, storage_users
from tilewright.plan.layers import Item, Layer, Plan, map_blocks
from tilewright.plan.partition import Run, partition
from tilewright.plan.scheduler import Scheduler

MAX_STAGES = 4
CYCLES_PER_BYTE, SLOWDOWN = 1 / 64, 1.03
"""Layers that run apart pay about this much more for their shared tensors than their own estimates see."""


def fuse_chains(plan: Plan, scheduler: Scheduler) -> Plan:
    """A run's price is the estimated change in cycles from running its layers apart."""
    if scheduler.plain or not scheduler.machine.target.caches:
        return plan
    users, cache = storage_users(plan), scheduler.machine.private_cache()

    def in_block(items: tuple[Item, ...]) -> tuple[Item, ...]:
        sizes = [_bytes_between(*pair) for pair in itertools.pairwise(items)]
        paying = {(start, start + 1) for start in range(len(items))}

        def offer(start: int, stop: int, _: float) -> Run | None:
            if stop - start == 1:
                return Run(items[start], 0)
            # To schedule a run takes time, so it is tried only if it has a part that paid at each end.
            if sizes[start] <= cache or not {(start, stop - 1), (start + 1, stop)} <= paying:
                return None
            layers = [item for item in items[start:stop] if isinstance(item, Layer)]
            if not (joined := join(layers, users)) or len(joined.stages) > MAX_STAGES:
                return None
            # Every row reads all the weights again.
            if sum(view.buffer.bytes for view in joined.views.values() if view.constant is not None) > cache // 4:
                return None
            apart = SLOWDOWN * sum(scheduler.layer(x).cycles for x in layers)
            apart += CYCLES_PER_BYTE * sum(sizes[start : stop - 1])
            price = scheduler.layer(joined).cycles - apart
            if price < 0:
                paying.add((start, stop))
            return Run(joined, price)

        return tuple(run.item for run in partition(len(items), MAX_STAGES, offer) or ())

    return replace(plan, items=map_blocks(plan.items, in_block))


def _bytes_between(first: Item, second: Item) -> int:
    """At the usual sizes. Zero unless both are convolutions or pools."""
    if isinstance(first, Layer) and isinstance(second, Layer) and _is_window(first) and _is_window(second):
        buffer = first.views[first.outputs[0]].buffer
        return math.prod(map(usual, buffer.shape)) * buffer.dtype.size
    return 0


def _is_window(layer: Layer) -> bool:
    return bool(layer.stages) and all(isinstance(stage.op, Conv | Pool) for stage in layer.stages)
