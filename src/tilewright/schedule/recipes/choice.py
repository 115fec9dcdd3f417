"""Picks the recipe for a group."""

from __future__ import annotations

from tilewright.hardware.target import Target
from tilewright.schedule.group import Group, Scheduled
from tilewright.schedule.recipes.anatomy import Machine
from tilewright.schedule.recipes.direct import schedule_direct
from tilewright.schedule.recipes.winograd import schedule_winograd


def schedule_group(group: Group, target: Target, threads: int, weights_level: str) -> Scheduled:
    """`weights_level` is where the model's weights are when a layer starts."""
    machine = Machine(target, threads, weights_level, group.constants)
    direct = schedule_direct(group, machine)
    # Winograd multiplies the weights, which a core without a cache hierarchy has no room for.
    return (target.caches and schedule_winograd(group, machine, direct.cycles)) or direct
