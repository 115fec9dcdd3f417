"""NumPy's functions that flip, join and pad arrays, in terms of subscripts. Parameters have NumPy's names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.affine import affine
from tilewright.frontend.nest import arrays, values
from tilewright.frontend.nest.arithmetic import as_number, as_real, operation
from tilewright.frontend.nest.array_makers import NONE, Handler, as_array, as_axis, as_constant, as_floats, converted
from tilewright.frontend.nest.arrays import Array, axes
from tilewright.frontend.nest.broadcasting import same_extent
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.storage import allocate, fill, materialized
from tilewright.frontend.nest.subscripts import Slice, subscript, subscript_axis
from tilewright.frontend.nest.variables import Meaning, Static

_ZERO, _ONE = values.number(0), values.number(1)
_MOST_COPIED = 16
_BORDERS: dict[str, Callable[[int], tuple[int, int]]] = {
    "edge": lambda _: (0, -1),
    "reflect": lambda distance: (distance, -1 - distance),
    "symmetric": lambda distance: (distance - 1, -distance),
    "wrap": lambda distance: (-distance, distance - 1),
}
"""For each mode of `np.pad`, the entries that it puts at a distance before and after an axis."""


def _entry(emitter: Emitter, array: Array, number: int, index: int) -> Array:
    """One entry of an axis, which is kept with an extent of 1."""
    return subscript_axis(emitter, array, number, values.number(index), NONE)


def _flip(emitter: Emitter, m: Meaning, axis: Meaning = NONE) -> Meaning:
    array, given = as_array(emitter, m), axis if isinstance(axis, tuple) else [axis]
    every = range(len(array.shape))
    chosen = every if axis == NONE else [as_axis(emitter, x, array) for x in given]
    return subscript(emitter, array, [Static(Slice(step=values.number(-1) if x in chosen else None)) for x in every])


def _expand_dims(emitter: Emitter, a: Meaning, axis: Meaning) -> Array:
    array = as_array(emitter, a)
    return subscript_axis(emitter, array, as_axis(emitter, axis, replace(array, shape=(*array.shape, affine(1)))), NONE)


def _pieces(emitter: Emitter, parts: Meaning) -> list[Array]:
    if not isinstance(parts, tuple) or not parts:
        raise emitter.refusal("needs a tuple of arrays")
    return [as_array(emitter, part) for part in parts]


def _joined(emitter: Emitter, pieces: Sequence[Array], axis: Meaning) -> Array:
    if len({len(piece.shape) for piece in pieces}) > 1:
        raise emitter.refusal("needs a tuple of arrays with the same number of axes")
    number, shape = as_axis(emitter, axis, pieces[0]), list(pieces[0].shape)
    for position, other in ((p, x) for p in range(1, len(pieces)) for x in range(len(shape)) if x != number):
        shape[other] = same_extent(emitter, shape[other], pieces[position].shape[other], f"part {position} {other}")
    shape[number] = sum((piece.shape[number] for piece in pieces), affine(0))
    whole, start = allocate(emitter, tuple(shape), np.result_type(*(x.dtype for x in pieces)), "joined"), affine(0)
    for piece in pieces:
        indices, shape[number] = axes(len(shape)), piece.shape[number]
        indices[number], start = indices[number] + start, start + shape[number]
        fill(emitter, whole.at(indices, shape), replace(piece, shape=tuple(shape)))
    return whole


def _stack(emitter: Emitter, arrays: Meaning, axis: Meaning = _ZERO) -> Meaning:
    return _joined(emitter, [_expand_dims(emitter, x, axis) for x in _pieces(emitter, arrays)], axis)


def _with_axes(emitter: Emitter, parts: Meaning, least: int) -> list[Array]:
    return [subscript(emitter, x, [NONE] * (least - len(x.shape))) for x in _pieces(emitter, parts)]


def _hstack(emitter: Emitter, tup: Meaning) -> Meaning:
    pieces = _with_axes(emitter, tup, 1)
    return _joined(emitter, pieces, _ONE if len(pieces[0].shape) > 1 else _ZERO)


def _meshgrid(emitter: Emitter, *xi: Meaning, indexing: Meaning = NONE) -> Meaning:
    vectors = _pieces(emitter, xi)
    if any(len(x.shape) != 1 for x in vectors) or indexing not in (NONE, Static("xy"), Static("ij")):
        raise emitter.refusal("needs vectors, and an indexing of 'xy' or 'ij'")
    order = list(range(len(vectors)))
    if indexing != Static("ij"):
        order[:2] = reversed(order[:2])
    shape = [vectors[number].shape[0] for number in order]
    grids = (x.at([arrays.axis(number)], shape) for x, number in zip(vectors, order, strict=True))
    return tuple(materialized(emitter, replace(grid, is_stored=False)) for grid in grids)


def _widths(emitter: Emitter, given: Meaning, rank: int) -> list[list[int]]:
    def numbers(meaning: Meaning) -> Any:
        return [*map(numbers, meaning)] if isinstance(meaning, tuple) else as_constant(emitter, meaning, "width")

    try:
        widths: list[list[int]] = np.broadcast_to(np.array(numbers(given), np.uint32), (rank, 2)).tolist()
    except (OverflowError, ValueError):
        raise emitter.refusal("needs a width, a pair, or a pair for each axis, none negative") from None
    return widths


def _pad(
    emitter: Emitter, array: Meaning, pad_width: Meaning, mode: Meaning = NONE, *, constant_values: Meaning = _ZERO
) -> Meaning:
    result = as_array(emitter, array)
    widths = _widths(emitter, pad_width, len(result.shape))
    if mode in (NONE, Static("constant")):
        shape = tuple(extent + sum(pair) for extent, pair in zip(result.shape, widths, strict=True))
        whole = allocate(emitter, shape, result.dtype, "padded")
        fill(emitter, whole, as_number(emitter, constant_values))
        places = [place + before for place, (before, _) in zip(axes(len(shape)), widths, strict=True)]
        fill(emitter, whole.at(places, result.shape), result)
        return whole
    border = next((x for name, x in _BORDERS.items() if mode == Static(name)), None)
    if border is None or max(map(max, widths), default=0) > _MOST_COPIED:
        modes = f"Use the mode 'constant', or up to {_MOST_COPIED} entries of {', '.join(map(repr, _BORDERS))}."
        raise emitter.refusal(remedy=modes)
    for number, (before, after) in enumerate(widths):
        first = [_entry(emitter, result, number, border(x)[0]) for x in range(before, 0, -1)]
        last = [_entry(emitter, result, number, border(x)[1]) for x in range(1, after + 1)]
        result = _joined(emitter, [*first, result, *last], values.number(number))
    return result


def _gradient(emitter: Emitter, f: Meaning, *spacings: Meaning, axis: Meaning = NONE) -> Meaning:
    array = as_floats(emitter, f)
    chosen = range(len(array.shape)) if axis == NONE else [as_axis(emitter, axis, array)]
    if len(spacings) not in (0, 1, len(chosen)) or any(isinstance(x, Array | tuple) for x in spacings):
        raise emitter.refusal("needs one number as its spacing, or one for each axis")

    def slope(later: Array, earlier: Array, run: Meaning) -> Array:
        quotient = operation(emitter, "div", operation(emitter, "sub", later, earlier), run)
        return converted(as_array(emitter, quotient), array.dtype)

    results = []
    for position, number in enumerate(chosen):
        step = as_real(emitter, spacings[position % len(spacings)]) if spacings else values.number(1.0)
        ends = Slice(start=values.number(2)), Slice(stop=values.number(-2))
        later, earlier = (subscript_axis(emitter, array, number, Static(end)) for end in ends)
        second, first, last, before = (_entry(emitter, array, number, index) for index in (1, 0, -1, -2))
        inner = slope(later, earlier, operation(emitter, "mul", values.number(2.0), step))
        pieces = [slope(second, first, step), inner, slope(last, before, step)]
        results.append(_joined(emitter, pieces, values.number(number)))
    return results[0] if len(results) == 1 else tuple(results)


FUNCTIONS: dict[Any, Handler] = {
    np.flip: _flip,
    np.flipud: lambda emitter, m: _flip(emitter, m, _ZERO),
    np.fliplr: lambda emitter, m: _flip(emitter, m, _ONE),
    np.expand_dims: _expand_dims,
    np.concatenate: lambda emitter, parts, /, axis=_ZERO: _joined(emitter, _pieces(emitter, parts), axis),
    np.stack: _stack,
    np.vstack: lambda emitter, tup: _joined(emitter, _with_axes(emitter, tup, 2), _ZERO),
    np.hstack: _hstack,
    np.meshgrid: _meshgrid,
    np.pad: _pad,
    np.gradient: _gradient,
}
