"""The exact test of whether one loop's iterations are independent."""

from __future__ import annotations

import itertools

from tilewright.steps.polyhedral.dependences import conflicts
from tilewright.steps.polyhedral.model import carried_by, statements_of
from tilewright.tree.nodes import Function
from tilewright.tree.polyhedra import TooIntricate, limited_effort

OPERATIONS = 3_000_000


def is_parallel(function: Function, level: int) -> bool:
    """For the loop at this depth of a function that is one nest. Where isl gives up, the answer is no."""
    try:
        with limited_effort("testing a loop", OPERATIONS):
            pairs = itertools.product(statements_of(function), repeat=2)
            return all((x.pairs & carried_by(a, b, level)).is_empty() for a, b in pairs for x in conflicts(a, b))
    except TooIntricate:
        return False
