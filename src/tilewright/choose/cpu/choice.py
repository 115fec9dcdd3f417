"""Picks the recipe for a group."""

from __future__ import annotations

from tilewright.choose.cpu.direct import frugal_scratch, schedule_direct
from tilewright.choose.cpu.sideways import turned_sideways
from tilewright.choose.cpu.winograd.recipe import schedule_winograd
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel, Scheduled, Variant


def least_scratch(group: Kernel, target: Target, threads: int) -> float:
    """The bytes of working memory of a frugal group. Infinite if its stages cannot be fused."""
    return frugal_scratch(group, Machine(target, threads))


def schedule_group(
    group: Kernel, target: Target, threads: int, weights_bytes: float, variant: Variant | None = None
) -> Scheduled:
    """`weights_bytes` counts those of the whole model."""
    machine = Machine(target, threads, weights_bytes)
    direct = schedule_direct(group, machine, variant)
    if target.caches and not group.frugal and (turned := turned_sideways(group, machine)):
        return min(direct, schedule_direct(turned, machine, variant), key=lambda scheduled: scheduled.cycles)
    # Winograd multiplies the weights, which a core without a cache hierarchy has no room for.
    return schedule_winograd(group, machine, direct, variant) if target.caches and not group.frugal else direct
