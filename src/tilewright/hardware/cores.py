"""How many cores this process may keep busy."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that it may run on, or fewer under a container's CPU quota. `root` is where /proc and /sys are."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cpu_quota(root) or allowed)


def cpu_quota(root: Path = Path("/")) -> int | None:
    return min(_quotas(root), default=None)


def _quotas(root: Path) -> Iterator[int]:
    """In whole cores, for the process's control group and each one above it. `tilewright/system.h` reads the same."""
    groups = {PurePosixPath("/")}
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups |= {PurePosixPath(path), *PurePosixPath(path).parents}
    for group in (str(group).lstrip("/") for group in groups):
        version_2, version_1 = root / "sys/fs/cgroup" / group, root / "sys/fs/cgroup/cpu" / group
        for files in ([version_2 / "cpu.max"], [version_1 / "cpu.cfs_quota_us", version_1 / "cpu.cfs_period_us"]):
            # Without a limit, the quota reads `max` or -1.
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in file.read_bytes().split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)
