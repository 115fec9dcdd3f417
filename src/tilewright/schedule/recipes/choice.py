"""Picks the recipe for a group."""

from __future__ import annotations

from tilewright.hardware.target import Target
from tilewright.schedule.group import Group, Scheduled, Variant
from tilewright.schedule.recipes.anatomy import Machine
from tilewright.schedule.recipes.direct import frugal_scratch, schedule_direct
from tilewright.schedule.recipes.sideways import turned_sideways
from tilewright.schedule.recipes.winograd.recipe import schedule_winograd


def least_scratch(group: Group, target: Target, threads: int) -> float:
    """The bytes of working memory of a frugal group. Infinite if its stages cannot be fused."""
    return frugal_scratch(group, Machine(target, threads, 0, group.constants))


def schedule_group(
    group: Group, target: Target, threads: int, weights_bytes: float, variant: Variant | None = None
) -> Scheduled:
    """`weights_bytes` counts those of the whole model."""
    machine = Machine(target, threads, weights_bytes, group.constants, variant)
    direct = schedule_direct(group, machine)
    if target.caches and not group.frugal and (turned := turned_sideways(group, machine)):
        return min(direct, schedule_direct(turned, machine), key=lambda scheduled: scheduled.cycles)
    # Winograd multiplies the weights, which a core without a cache hierarchy has no room for.
    return schedule_winograd(group, machine, direct) if target.caches and not group.frugal else direct
