"""NumPy's functions that make arrays, and what all its functions need to read their arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.affine import affine, maximum, range_length
from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply, cast, holds
from tilewright.frontend.nest import arrays, complexes, library, values
from tilewright.frontend.nest.arithmetic import as_number, as_real, cast_element, operation
from tilewright.frontend.nest.arrays import Array, as_expression, as_value, axis
from tilewright.frontend.nest.calls import operator_of
from tilewright.frontend.nest.contiguity import is_contiguous
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.storage import allocate, as_extent, copied, element_stores, fill, simple
from tilewright.frontend.nest.values import Refusal, Value, typed
from tilewright.frontend.nest.variables import Meaning, Static

Handler = Callable[..., Meaning]
NONE = Static(None)
_POINTS, _YES = values.number(50), values.number(True)


def as_dtype(meaning: Meaning) -> np.dtype[Any]:
    if isinstance(meaning, Static) and isinstance(meaning.value, type | str | np.dtype):
        try:
            complexes.part_type(dtype := np.dtype(meaning.value))
            return dtype
        except (SyntaxError, TypeError, ValueError):
            pass
    raise Refusal("a dtype is not an element type that is known at compile time")


def as_array(emitter: Emitter, meaning: Meaning) -> Array:
    if isinstance(meaning, Array):
        return meaning
    if isinstance(meaning, tuple):
        return from_entries(emitter, meaning)
    return Array.computing(as_number(emitter, meaning), ())


def as_vector(emitter: Emitter, meaning: Meaning) -> Array:
    if len((array := as_array(emitter, meaning)).shape) != 1:
        raise emitter.refusal("needs an array with one axis")
    return array


def as_floats(emitter: Emitter, meaning: Meaning) -> Array:
    array = as_array(emitter, meaning)
    return array if array.dtype.kind in "fc" else converted(array, np.dtype(float))


def as_constant(emitter: Emitter, meaning: Meaning, role: str) -> int:
    if not isinstance(meaning, Value) or not isinstance(meaning.constant, int):
        raise Refusal(f"the {role} in `{emitter.text}` is not a constant integer")
    return meaning.constant


def as_axis(emitter: Emitter, meaning: Meaning, array: Array) -> int:
    if not -len(array.shape) <= (number := as_constant(emitter, meaning, "axis")) < len(array.shape):
        raise emitter.refusal(f"names axis {number} of an array with {len(array.shape)}")
    return number % len(array.shape)


def converted(array: Array, dtype: np.dtype[Any]) -> Array:
    return array if array.dtype == dtype else Array.computing(cast_element(array.element, dtype), array.shape)


def ufunc(emitter: Emitter, function: np.ufunc, *operands: Meaning) -> Meaning:
    operator = operator_of(function)
    assert operator
    return operation(emitter, operator, *operands)


def _maker(value: int | None) -> Handler:
    def make(emitter: Emitter, shape: Meaning, dtype: Meaning = NONE) -> Meaning:
        # A compiled model clears an empty array too, so that no result depends on its workspace.
        start = values.number(value or 0) if value is not None or not emitter.arguments.is_open else NONE
        return _full(emitter, shape, start, Static(float) if dtype == NONE else dtype)

    return make


def _full(emitter: Emitter, shape: Meaning, fill_value: Meaning, dtype: Meaning = NONE) -> Meaning:
    extents = tuple(as_extent(emitter, extent) for extent in (shape if isinstance(shape, tuple) else (shape,)))
    kind = as_array(emitter, fill_value).dtype if dtype == NONE else as_dtype(dtype)
    array = allocate(emitter, extents, kind, name := emitter.target_name)
    if fill_value != NONE:
        source = fill_value if isinstance(fill_value, Array) else as_number(emitter, fill_value)
        fill(emitter, array, source, f"clear_{name}")
    return array


def _like(make: Handler) -> Handler:
    """From a function such as `np.zeros`, the one that takes an array in place of a shape, as `np.zeros_like` does."""

    def make_like(emitter: Emitter, a: Meaning, dtype: Meaning = NONE) -> Meaning:
        array = as_array(emitter, a)
        return make(emitter, tuple(map(as_value, array.shape)), dtype=Static(array.dtype) if dtype == NONE else dtype)

    return make_like


def _full_like(emitter: Emitter, a: Meaning, fill_value: Meaning, dtype: Meaning = NONE) -> Meaning:
    return _like(functools.partial(_full, fill_value=fill_value))(emitter, a, dtype)


def from_entries(emitter: Emitter, entries: Meaning, dtype: Meaning = NONE) -> Array:
    """`np.array` of nested tuples or lists."""

    def leaves(meaning: Meaning, place: tuple[int, ...]) -> list[tuple[tuple[int, ...], Meaning]]:
        if not isinstance(meaning, tuple):
            return [(place, meaning)]
        return [leaf for number, item in enumerate(meaning) for leaf in leaves(item, (*place, number))]

    found = leaves(entries, ())
    outer = [1 + max(column) for column in zip(*(place for place, _ in found), strict=False)] or [0]
    items = [as_array(emitter, item) for _, item in found]
    depths = {(len(place), len(item.shape)) for (place, _), item in zip(found, items, strict=True)}
    if len(found) != math.prod(outer) or len(depths) > 1:
        raise Refusal(f"the entries in `{emitter.text}` do not have one shape")
    kind = np.result_type(*(x.dtype for x in items), *([] if items else [float])) if dtype == NONE else as_dtype(dtype)
    array = allocate(emitter, (*map(affine, outer), *(items[0].shape if items else ())), kind, emitter.target_name)
    for (place, given), item in zip(found, items, strict=True):
        target = functools.reduce(Array.row, map(affine, place), array)
        if item.shape:
            fill(emitter, target, item)
        else:
            emitter.store(element_stores(emitter, target, as_number(emitter, given)))
    return array


def _array(emitter: Emitter, object: Meaning, dtype: Meaning = NONE) -> Meaning:
    if isinstance(object, tuple):
        return from_entries(emitter, object, dtype)
    array = as_array(emitter, object)
    return copied(emitter, array if dtype == NONE else converted(array, as_dtype(dtype)), emitter.target_name)


def _asarray(emitter: Emitter, a: Meaning, dtype: Meaning = NONE) -> Meaning:
    array = as_array(emitter, a)
    return array if dtype == NONE else converted(array, as_dtype(dtype))


def _ascontiguousarray(emitter: Emitter, a: Meaning, dtype: Meaning = NONE) -> Meaning:
    array = given if (given := as_array(emitter, a)).shape else given.at([], [affine(1)])
    return _asarray(emitter, array if is_contiguous(array) else replace(array, is_stored=False), dtype)


def _astype(emitter: Emitter, a: Meaning, dtype: Meaning) -> Meaning:
    result = replace(converted(as_array(emitter, a), as_dtype(dtype)), is_stored=False)
    return result if result.shape else result.element


def _fill(emitter: Emitter, a: Meaning, value: Meaning) -> Meaning:
    if (array := as_array(emitter, a)).is_stored:
        fill(emitter, array, as_number(emitter, value))
    return NONE


def _arange(
    emitter: Emitter, start: Meaning, stop: Meaning = NONE, step: Meaning = NONE, dtype: Meaning = NONE
) -> Meaning:
    given = (values.number(0), start) if stop == NONE else (start, stop)
    first, last, stride = (as_real(emitter, x) for x in (*given, values.number(1) if step == NONE else step))
    if first.index is not None and last.index is not None and stride.constant and stride.index is not None:
        size = stride.index.offset
        count = maximum(range_length(first.index, last.index, size), 0)
        count = arrays.trips(count) if emitter.bounds(arrays.trips(count))[0] >= 0 else count
        return _asarray(emitter, Array((as_expression(first.index + axis(0) * size),), (count,)), dtype)
    is_whole = all(case.expr.dtype.is_integer for value in (first, last, stride) for case in value.cases)
    held = (as_real(emitter, simple(emitter, value)) for value in (first, last, stride))
    a, b, c = (values.convert(value, DType.I64 if is_whole else DType.F64) for value in held)
    length = -apply("floor_div", a - b, c) if is_whole else cast(apply("ceil", (b - a) / c), DType.I64)
    count = as_extent(emitter, typed(emitter.checked(apply("ne", c, 0), apply("max", length, 0), "divides by zero")))
    return _asarray(emitter, Array((a + cast(as_expression(axis(0)), a.dtype) * (a + c - a),), (count,)), dtype)


def _linspace(
    emitter: Emitter, start: Meaning, stop: Meaning, num: Meaning = _POINTS, endpoint: Meaning = _YES
) -> Meaning:
    count = as_value(as_extent(emitter, num))
    first, last = (z.real for z in complexes.in_one_type([as_real(emitter, start), as_real(emitter, stop)]))
    given = [typed(first), typed(last), count, endpoint, Static(first.dtype.numpy)]
    return emitter.inline(library.evenly_spaced, given)


def _eye(emitter: Emitter, N: Meaning, M: Meaning = NONE, *, dtype: Meaning = NONE) -> Meaning:
    rows = as_extent(emitter, N)
    ones = Array((holds(axis(0) - axis(1), axis(1) - axis(0)),), (rows, rows if M == NONE else as_extent(emitter, M)))
    return converted(ones, np.dtype(float) if dtype == NONE else as_dtype(dtype))


def copy_to(emitter: Emitter, dst: Meaning, src: Meaning) -> Meaning:
    target, source = as_array(emitter, dst), as_array(emitter, src)
    if not target.is_stored or not np.can_cast(source.dtype, target.dtype, "same_kind"):
        raise emitter.refusal(f"does not write an array that can take {source.dtype}")
    fill(emitter, target, source)
    return target


_FILL_VALUES = {"empty": None, "zeros": 0, "ones": 1}
METHODS: dict[str, Handler] = {"astype": _astype, "copy": lambda emitter, a: _array(emitter, a), "fill": _fill}
FUNCTIONS: dict[Any, Handler] = {
    np.copy: METHODS["copy"],
    np.copyto: copy_to,
    **{getattr(np, name): _maker(value) for name, value in _FILL_VALUES.items()},
    **{getattr(np, f"{name}_like"): _like(_maker(value)) for name, value in _FILL_VALUES.items()},
    np.asarray: _asarray,
    np.ascontiguousarray: _ascontiguousarray,
    **dict.fromkeys((np.eye, np.identity), _eye),
    np.full: _full,
    np.full_like: _full_like,
    np.array: _array,
    np.arange: _arange,
    np.linspace: _linspace,
}
