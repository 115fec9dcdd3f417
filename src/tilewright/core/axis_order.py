"""Recognizes an array whose axes are in another order than the one that a model takes."""

from __future__ import annotations

import math
from collections.abc import Sequence

Pattern = Sequence[int | str | None]
"""A shape in which anything but a number is a free extent."""

_SPATIAL = {4: "HW", 5: "DHW"}


def matches(shape: Sequence[int], pattern: Pattern) -> bool:
    return len(shape) == len(pattern) and all(
        not isinstance(wanted, int) or wanted == extent for extent, wanted in zip(shape, pattern, strict=True)
    )


def axis_order_remedy(shape: Sequence[int], pattern: Pattern) -> str:
    """Says how to transpose the array, if that would help. The array may lack its batch axis, or be a stack."""
    rank, each = len(pattern) - 1, pattern[1:]
    if rank < 1 or not rank <= len(shape) <= rank + 2 or matches(shape[-rank:], each):
        return ""
    lead, axes = list(range(len(shape) - rank)), list(range(len(shape) - rank, len(shape)))
    if spatial := _SPATIAL.get(len(pattern)):
        last, first = f"N{spatial}C (channels last)", f"NC{spatial} (channels first)"
        for order, given, wanted in (([axes[-1], *axes[:-1]], last, first), ([*axes[1:], axes[0]], first, last)):
            if matches([shape[axis] for axis in order], each):
                call = f"array.transpose({', '.join(map(str, lead + order))})"
                return f"It seems to be in {given}, and the model takes {wanted}. Pass {call}."
    fixed = [extent for extent in each if isinstance(extent, int)]
    is_same_size = len(fixed) == rank and math.prod(shape[-rank:]) == math.prod(fixed)
    return "Check the order of the axes." if is_same_size else ""
