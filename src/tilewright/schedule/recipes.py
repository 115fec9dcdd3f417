from __future__ import annotations

from tilewright.hardware.target import Target
from tilewright.schedule.group import Group, Scheduled


def schedule_group(group: Group, target: Target, threads: int, weights_level: str) -> Scheduled:
    return Scheduled(group.plain())
