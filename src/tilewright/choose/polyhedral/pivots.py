"""Splits a loop around the one iteration that all the others depend on."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.steps.polyhedral.rebuild import meeting
from tilewright.steps.polyhedral.subnest import Subnest
from tilewright.steps.polyhedral.units import Row
from tilewright.tree.nodes import Assign


def around_pivot(work: Subnest, row: Row) -> dict[str, Subnest]:
    """If one iteration of `row` writes what all the others read: those before it, that one, and those after it.

    In `d[i, j] = min(d[i, j], d[i, k] + d[k, j])` the loop over `j` carries dependences only to and from `j == k`.
    Each part is given by its condition.
    """
    if not isinstance(statement := work.main.node, Assign):
        return {}
    loads = (load for load in scalar.loads(statement.value) if load.buffer == statement.target.buffer)
    for written, read in (pair for load in loads for pair in zip(statement.target.indices, load.indices, strict=True)):
        if not isinstance(written, Affine) or not isinstance(read, Affine) or not (written - read).terms:
            continue
        for signs in (("<", "==", ">"), (">", "==", "<")):
            conditions = [f"{written} {sign} {read}" for sign in signs]
            before, pivot, after = parts = [meeting(work, condition) for condition in conditions]
            backwards = (
                work.dependences.intersect_domain(late.points).intersect_range(early.points)
                for early, late in itertools.combinations(parts, 2)
            )
            if all(pairs.is_empty() for pairs in backwards) and all(part.is_parallel(row) for part in parts):
                found = zip(conditions, (before, replace(pivot, threads=1), after), strict=True)
                return {condition: part for condition, part in found if part.domains}
    return {}
