"""Brings arrays to one shape by NumPy's rules, also where only the run knows their extents."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, maximum, minimum
from tilewright.core.scalar import Expr
from tilewright.frontend.nest.arrays import Array, as_expression, axes, axis, trips
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.values import either

_ONE = affine(1)
_MISMATCH = "has arrays whose shapes do not match"


def broadcast(emitter: Emitter, arrays: Sequence[Array]) -> list[Array]:
    rank = max(len(array.shape) for array in arrays)
    shapes = [[_ONE] * (rank - len(array.shape)) + list(array.shape) for array in arrays]
    common = []
    for number, column in enumerate(zip(*shapes, strict=True)):
        extent, indices = column[0], [axis(number)]
        for position, other in enumerate(column[1:]):
            extent, ours, theirs = _meet(emitter, f"{position} {number}", extent, other, axis(number))
            indices = [*(index.substitute({f"#{number}": ours}) for index in indices), theirs]
        common.append((extent, indices))
    shape = [extent for extent, _ in common]
    return [x.at([indices[n] for _, indices in common[rank - len(x.shape) :]], shape) for n, x in enumerate(arrays)]


def broadcast_onto(emitter: Emitter, target: Array, source: Array) -> tuple[Array, Array]:
    """The target and the source of an assignment, in the target's shape."""
    rank, extra = len(target.shape), len(source.shape) - len(target.shape)
    shape, indices = list(target.shape), []
    for position, extent in enumerate(source.shape):
        number = position - extra
        own = _ONE if number < 0 else shape[number]
        common, _, index = _meet(emitter, f"onto {position}", own, extent, axis(number), is_target=True)
        indices.append(affine(0) if number < 0 else index)
        if number >= 0:
            shape[number] = common
    return target.at(axes(rank), shape), source.at(indices, shape)


def same_extent(emitter: Emitter, a: Affine, b: Affine, hint: str = "") -> Affine:
    """The extent of two axes that must be alike, such as those that a product sums over."""
    _refuse_if_known(emitter, a, b)
    if a == b or emitter.assume(f"same {hint}", _equal(a, b), is_error=True):
        return _either(emitter, a, b)
    return _checked_extent(emitter, _equal(a, b), as_expression(a), a)


def nonempty(emitter: Emitter, extent: Affine, hint: str) -> Affine:
    if emitter.assume(hint, scalar.holds(trips(extent) - 1), is_error=True):
        return extent
    value = emitter.checked(scalar.holds(extent - 1), as_expression(extent), "is given an empty array")
    return emitter.data_index("count", value, _ONE, extent)


def _meet(
    emitter: Emitter, hint: str, a: Affine, b: Affine, index: Affine, is_target: bool = False
) -> tuple[Affine, Affine, Affine]:
    """The common extent of two axes, and the subscript of each at position `index` of it."""
    zero = affine(0)
    if a == b:
        return a, index, index
    if b == _ONE:
        return a, index, zero
    if a == _ONE and not is_target:
        return b, zero, index
    _refuse_if_known(emitter, a, b)
    if emitter.assume(f"alike {hint}", _equal(a, b)):
        return _either(emitter, a, b), index, index
    if emitter.assume(f"second {hint}", _equal(b, _ONE), is_error=is_target):
        return a, index, zero
    if not is_target and emitter.assume(f"first {hint}", _equal(a, _ONE), is_error=True):
        return b, zero, index
    valid = either(_equal(a, b), _equal(b, _ONE))
    if is_target:
        return _checked_extent(emitter, valid, as_expression(a), a), index, minimum(index, b - 1)
    value = scalar.select(_equal(a, _ONE), as_expression(b), as_expression(a))
    extent = _checked_extent(emitter, either(valid, _equal(a, _ONE)), value, maximum(a, b))
    return extent, minimum(index, a - 1), minimum(index, b - 1)


def _equal(a: Affine, b: Affine) -> Expr:
    return scalar.holds(a - b, b - a)


def _either(emitter: Emitter, a: Affine, b: Affine) -> Affine:
    """The simpler of two extents that are equal."""
    emitter.seen.alike.append((trips(a), trips(b)))
    return min(a, b, key=lambda extent: len(extent.variables))


def _refuse_if_known(emitter: Emitter, a: Affine, b: Affine) -> None:
    if not a.terms and not b.terms and a != b:
        raise emitter.refusal(f"{_MISMATCH}: an axis of {a} meets one of {b}")


def _checked_extent(emitter: Emitter, valid: Expr, value: Expr, most: Affine) -> Affine:
    return emitter.data_index("count", emitter.checked(valid, value, _MISMATCH), affine(0), most)
