"""Picks the recipe for a group."""

from __future__ import annotations

from tilewright.hardware.target import Target
from tilewright.schedule.group import Group, Scheduled, Variant
from tilewright.schedule.recipes.anatomy import Machine
from tilewright.schedule.recipes.direct import frugal_scratch, schedule_direct
from tilewright.schedule.recipes.winograd import schedule_winograd


def least_scratch(group: Group, target: Target, threads: int) -> float:
    """The bytes of working memory of a frugal group. Infinite if its stages cannot be fused."""
    return frugal_scratch(group, Machine(target, threads, "", group.constants))


def schedule_group(
    group: Group, target: Target, threads: int, weights_level: str, variant: Variant | None = None
) -> Scheduled:
    """`weights_level` is where the model's weights are when a layer starts."""
    machine = Machine(target, threads, weights_level, group.constants, variant)
    direct = schedule_direct(group, machine)
    # Winograd multiplies the weights, which a core without a cache hierarchy has no room for.
    return schedule_winograd(group, machine, direct) if target.caches and not group.frugal else direct
