"""Fuses chains of convolutions and pools whose tensors would otherwise leave the core's own cache."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilewright.graph.ops.windows import Conv, Pool
from tilewright.plan.groups import join, storage_users
from tilewright.plan.layers import Item, Layer, Plan, map_blocks
from tilewright.plan.scheduler import Scheduler

MAX_STAGES = 4
WORTHWHILE = 1.03
"""Layers that run apart also pay for their shared tensor in ways that their own estimates cannot see."""


def fuse_chains(plan: Plan, scheduler: Scheduler) -> Plan:
    """Chains grow while that is predicted to be faster: over the largest tensors first, so as to end at small ones."""
    if scheduler.plain or not scheduler.machine.target.caches:
        return plan
    users, cache, schedule = storage_users(plan), scheduler.machine.private_cache(), scheduler.layer

    def fused(first: Item, second: Item) -> Layer | None:
        assert isinstance(first, Layer) and isinstance(second, Layer)
        if len(first.stages + second.stages) > MAX_STAGES or not (both := join([first, second], users)):
            return None
        # Every row reads all the weights again.
        if sum(view.buffer.bytes for view in both.views.values() if view.constant is not None) > cache // 4:
            return None
        apart = schedule(first).cycles + schedule(second).cycles
        return both if schedule(both).cycles < apart * WORTHWHILE else None

    def in_block(items: tuple[Item, ...]) -> tuple[Item, ...]:
        sizes = [_bytes_between(*pair) for pair in itertools.pairwise(items)]
        chains = dict(enumerate(items))  # by the position of their last layer
        for last in sorted((p for p, size in enumerate(sizes) if size > cache), key=lambda p: -sizes[p]):
            following = next(p for p in itertools.count(last + 1) if p in chains)
            if both := fused(chains[last], chains[following]):
                chains[following] = both
                del chains[last]
        return tuple(chains.values())

    return replace(plan, items=map_blocks(plan.items, in_block))


def _bytes_between(first: Item, second: Item) -> int:
    """Zero unless both are convolutions or pools."""
    if isinstance(first, Layer) and isinstance(second, Layer) and _is_window(first) and _is_window(second):
        return first.views[first.outputs[0]].buffer.bytes
    return 0


def _is_window(layer: Layer) -> bool:
    return bool(layer.stages) and all(isinstance(stage.op, Conv | Pool) for stage in layer.stages)
