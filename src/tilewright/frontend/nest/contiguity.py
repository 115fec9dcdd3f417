"""Tells whether NumPy would give a view or a copy from `ravel`, `reshape` and `ascontiguousarray`.

Only a view sees later stores, so the two give different results. An axis whose extent is not a constant is taken to be
longer than one, and a slice to be shorter than its axis unless it has the same extent for all sizes.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewright.core.affine import Affine, affine
from tilewright.frontend.nest.arrays import Array, moves, product


def _long_axes(shape: Sequence[Affine]) -> list[int]:
    return [number for number, extent in enumerate(shape) if extent != affine(1)]


def _stride(array: Array, number: int) -> tuple[int, int] | None:
    """If an axis moves steadily along one axis of the base: how many long axes lie inside that one, and the step."""
    inward = [index for index, extent in reversed(array.base) if extent != affine(1)]
    steps = [x.coefficient(f"#{number}") if isinstance(x, Affine) else None if moves(x) else 0 for x in inward]
    match [(depth, step) for depth, step in enumerate(steps) if step != 0]:
        case [(depth, int(step))]:
            return depth, step
    return None


def _gaps(array: Array) -> list[int]:
    """The axes that cannot be joined with the axis before them without a copy."""
    extents = [extent for _, extent in reversed(array.base) if extent != affine(1)]

    def continues(outer: int, inner: int) -> bool:
        first, second = _stride(array, outer), _stride(array, inner)
        if first is None or second is None or first[0] - second[0] not in (0, 1):
            return False
        unit = extents[second[0]] if first[0] > second[0] else affine(1)
        return unit * first[1] == array.shape[inner] * second[1]

    return [inner for outer, inner in itertools.pairwise(_long_axes(array.shape)) if not continues(outer, inner)]


def is_contiguous(array: Array) -> bool:
    """An array without a base, such as one of several arguments that share memory, is taken to be."""
    innermost = _long_axes(array.shape)[-1:]
    return not array.base or (not _gaps(array) and all(_stride(array, number) == (0, 1) for number in innermost))


def can_view_as(array: Array, shape: Sequence[Affine]) -> bool:
    """Whether each gap of the array lies between two axes of the new shape."""
    return not array.base or all(
        any(
            product(array.shape[:gap]) == product(shape[:cut]) or product(array.shape[gap:]) == product(shape[cut:])
            for cut in range(len(shape) + 1)
        )
        for gap in _gaps(array)
    )
