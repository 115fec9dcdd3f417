"""Fits a model into a budget of RAM by fusing runs of layers, so that the tensors between them are never whole.

A fused run slides down its image through line buffers, which computes nothing twice. The fewest layers are fused
such that every run fits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from tilewright.core.diagnostics import TilewrightError
from tilewright.cost.copies import scratchpad_of
from tilewright.hardware.target import MAX_ALIGNMENT, Target
from tilewright.hardware.units import format_size
from tilewright.plan import naming
from tilewright.plan.groups import join, storage_users
from tilewright.plan.layers import Layer, Plan, all_layers, storage_used
from tilewright.plan.partition import Run, partition
from tilewright.plan.scheduler import Scheduler
from tilewright.plan.scratchpad import Room

MAX_RUN = 24
ATTEMPTS = 4

Result = TypeVar("Result")


class _Cutter:
    def __init__(self, plan: Plan, scratch: Callable[[Layer], float], level: int) -> None:
        self.level = level
        self.plan, self.scratch, self.users = plan, scratch, storage_users(plan)
        outside = {view.storage for view in plan.callers}
        views = (view for layer in all_layers(plan.items) for view in layer.views.values())
        sizes = {
            view.storage: view.buffer.bytes for view in views if view.constant is None and view.storage not in outside
        }
        first: dict[str, int] = {}
        last: dict[str, int] = {}
        for position, item in enumerate(plan.items):
            for storage in storage_used(item) & sizes.keys():
                first.setdefault(storage, position)
                last[storage] = position
        self.live: list[dict[str, int]] = [{} for _ in plan.items]
        for storage, start in first.items():
            for position in range(start, last[storage] + 1):
                self.live[position][storage] = sizes[storage]
        self.first, self.last = first, last
        self.run = functools.cache(self._run)

    def tensors(self, start: int, stop: int) -> int:
        """The bytes that stay whole while items `start` to `stop - 1` run as one."""
        live = {**self.live[start], **self.live[stop - 1]}
        return sum(n for x, n in live.items() if stop - start == 1 or self.first[x] < start or self.last[x] >= stop)

    def _run(self, start: int, stop: int, low_memory: bool) -> Run | None:
        """Its price counts the joins, and one more for saving memory at a cost in time."""
        items = self.plan.items[start:stop]
        layers = [item for item in items if isinstance(item, Layer) and item.stages]
        if len(items) == 1 and not layers:
            return Run(items[0], 0, self.tensors(start, stop))
        if len(layers) < len(items) or not (layer := join(layers, self.users)):
            return None
        layer = replace(layer, low_memory=self.level if low_memory else 0)
        return Run(layer, stop - start - 1 + low_memory, self.tensors(start, stop) + self.scratch(layer))

    def cut(self, budget: float) -> list[Run] | None:
        """The runs with the fewest joins within `budget`."""

        def offer(start: int, stop: int, most: float) -> Run | None:
            if stop - start >= most or self.tensors(start, stop) > budget:
                return None
            runs = (
                self.run(start, stop, low_memory) for low_memory in ((True,) if stop - start > 1 else (False, True))
            )
            return next((run for run in runs if run and run.bytes <= budget), None)

        return partition(len(self.plan.items), MAX_RUN, offer)

    def least(self) -> list[Run]:
        """The runs with the least peak, by bisection."""
        runs = self.cut(math.inf) or []
        impossible = -1.0
        while impossible + 1 < (peak := max(run.bytes for run in runs)):
            middle = (impossible + peak) // 2
            found = self.cut(middle)
            runs, impossible = (found, impossible) if found else (runs, middle)
        return runs


def fit_in_ram(plan: Plan, limit: int, scheduler: Scheduler, build: Callable[[Plan], tuple[Result, int]]) -> Result:
    """What `build` makes of a plan that fits. It also gives the RAM that its result takes."""

    def built(runs: Sequence[Run]) -> tuple[Result, int]:
        return build(replace(plan, items=tuple(run.item for run in runs)))

    # Only on a VLIW core do fused layers spend memory on speed, which they can give up.
    for level in (1, 2) if scheduler.machine.is_vliw else (1,):
        cutter, budget = _Cutter(plan, scheduler.scratch, level), limit
        for _ in range(ATTEMPTS):
            if (runs := cutter.cut(budget)) is None:
                break
            result, needed = built(runs)
            if needed <= limit:
                return result
            # Packing left gaps, so the runs must be smaller by as much.
            budget = min(budget - (needed - limit), int(max(run.bytes for run in runs)) - 1)
    runs = cutter.least()
    peak = max(run.bytes for run in runs)
    result, needed = built(runs)
    if needed <= limit:
        return result
    worst = [layer for run in runs if run.bytes >= 0.95 * peak for layer in all_layers([run.item])]
    names = list(dict.fromkeys(name for layer in worst for name in naming.part_names(layer)))
    listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
    floats = any(x.buffer.dtype.is_float for layer in worst for x in layer.views.values())
    raise TilewrightError(
        f"the model does not fit the limit of {format_size(limit)} of RAM. The least that would is {needed} bytes, "
        f"which is set by {listed}",
        remedy=f"Pass --max-ram {needed}, {'quantize the model, ' if floats else ''}or give the model a smaller input.",
        docs="docs/memory.md",
    )


def share_ram(
    plan: Plan, target: Target, limit: int, build: Callable[[Plan, Room], tuple[Result, int]]
) -> tuple[Result, int]:
    """The scratchpad counts as RAM. It holds all of the model if it can, or else gets what the workspace leaves.

    `build` takes the room in the scratchpad, and gives its result with the RAM that it needs.
    """
    memory = scratchpad_of(target)
    if memory and limit <= (memory.size or limit):
        # Packing may leave gaps, which smaller slices make up for.
        for share in (1, 0.5):
            if (found := build(plan, Room(limit, holds_all=True, share=share)))[1] <= limit:
                return found
    result, needed = build(plan, Room(0))
    if memory is None or limit - needed <= MAX_ALIGNMENT:
        return result, needed
    sliced, together = build(plan, Room(limit - needed - MAX_ALIGNMENT))
    return (sliced, together) if together <= limit else (result, needed)
