"""Checks the names in a target's `keeps` and `sparsity`, which can be done only once the workload is known."""

from __future__ import annotations

from collections.abc import Collection

from tilewright.core.diagnostics import Problem, TilewrightError, suggest
from tilewright.hardware.machine import ROLES
from tilewright.hardware.target import Target


def check_keeps(target: Target, tensors: Collection[str], file: str = "") -> None:
    """A name that matches nothing would make the tensor that was meant bypass the level."""
    problems = [
        Problem(
            f"the level {memory.name} {verb} {name!r}, which is neither a tensor of the workload nor a role",
            file or target.name,
            suggest(name, [*ROLES, *tensors]),
            "docs/targets.md#a-level",
        )
        for memory in target.memories
        for verb, names in (("keeps", memory.keeps), ("has sparsity for", memory.sparsity and memory.sparsity.tensors))
        for name in names or ()
        if name not in tensors and name.lower() not in ROLES
    ]
    if problems:
        raise TilewrightError(problems)
