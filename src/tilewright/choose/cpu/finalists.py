"""Compares a few schedules that have been built, where their quick estimates leave out what tells them apart."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.choose.candidate import Candidate
from tilewright.cost.model import cost
from tilewright.hardware.machine import Machine
from tilewright.tree.flatten_layouts import flatten_layouts

MARGIN = 1.1
LEAST_CYCLES = 2000
"""A layer that is estimated at fewer cycles is not worth the time to schedule it several times."""


def tree_cycles(found: Candidate, machine: Machine) -> int:
    """Unlike the quick estimate, this sees gathers, scattered stores, guards and rows that share cache sets."""
    return cost(flatten_layouts(found.scheduled.function), machine, found.scheduled.kernel.constants).cycles


def cheapest(finalists: Sequence[Candidate], machine: Machine) -> Candidate:
    """The first is the usual choice. Another must beat it by more than the cost model's usual error."""
    first, *rivals = finalists
    if not rivals:
        return first
    return min(finalists, key=lambda found: tree_cycles(found, machine) * (1 if found is first else MARGIN))
