"""NumPy's reductions, products, scans and sorts. Parameters have NumPy's names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.affine import Affine, affine
from tilewright.core.dtypes import DType
from tilewright.core.scalar import cast
from tilewright.frontend.nest import arrays, complexes, library, values
from tilewright.frontend.nest.arithmetic import as_number, as_real, cast_element, operation, part_of
from tilewright.frontend.nest.array_calls import diagonal, raveled
from tilewright.frontend.nest.array_makers import NONE, Handler, as_array, as_axis, as_dtype, converted, ufunc
from tilewright.frontend.nest.arrays import Array, as_expression, axes, trips
from tilewright.frontend.nest.broadcasting import nonempty, same_extent
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.storage import allocate, element_stores, fill, materialized
from tilewright.frontend.nest.values import Refusal, typed
from tilewright.frontend.nest.variables import Meaning, Static

_Line = Callable[[Array, bool], Meaning]
"""Reduces an array with one axis. It is told whether that was the last axis."""
_BLOCK = 8
"""NumPy adds fewer numbers than this one after the other."""


def _along(emitter: Emitter, array: Array, axis: Meaning, dtype: np.dtype[Any], line: _Line) -> Meaning:
    """Reduces one axis, or all of them from the last to the first."""
    if not array.shape:
        return line(array.at([], [affine(1)]), True)
    number, rank = as_axis(emitter, values.number(-1) if axis == NONE else axis, array), len(array.shape)
    if rank == 1:
        return line(array, True)
    moved = array.transposed([*(n for n in range(rank) if n != number), number])
    result = allocate(emitter, moved.shape[:-1], dtype, "reduced")

    def write(indices: Sequence[Affine]) -> None:
        found = line(moved.at([*indices, arrays.axis(0)], moved.shape[-1:]), number == rank - 1)
        emitter.store(element_stores(emitter, result.at(indices), as_number(emitter, found), is_cast=True))

    emitter.for_each([trips(extent) for extent in result.shape], write)
    return _along(emitter, result, axis, dtype, line) if axis == NONE else result


def _widened(emitter: Emitter, a: Meaning, dtype: Meaning = NONE) -> Array:
    """The array in the type of its sum."""
    array = as_array(emitter, a)
    return converted(array, np.zeros(1, array.dtype).sum().dtype if dtype == NONE else as_dtype(dtype))


def _sum(emitter: Emitter, a: Meaning, axis: Meaning = NONE, dtype: Meaning = NONE) -> Meaning:
    array = _widened(emitter, a, dtype)
    wide = np.result_type(array.dtype, np.float32) if array.dtype.kind == "f" else array.dtype

    def line(row: Array, is_last: bool) -> Meaning:
        is_short = emitter.bounds(row.shape[0])[1] < _BLOCK
        is_ordered = is_last and wide.kind in "fc" and not is_short
        function = library.pairwise_sum if is_ordered else library.running_sum
        total = emitter.inline(function, [converted(row, wide), complexes.number(wide.type(0))], {})
        return cast_element(as_number(emitter, total), array.dtype)

    if axis == NONE and len(array.shape) > 1 and all(not extent.terms for extent in array.shape):
        array = raveled(emitter, array)
    return _along(emitter, array, axis, array.dtype, line)


def _prod(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
    array = _widened(emitter, a)
    one = complexes.number(array.dtype.type(1))
    return _along(
        emitter, array, axis, array.dtype, lambda row, _: emitter.inline(library.running_product, [row, one], {})
    )


def _floats(emitter: Emitter, a: Meaning) -> Array:
    array = as_array(emitter, a)
    return array if array.dtype.kind in "fc" else converted(array, np.dtype(float))


def _count(emitter: Emitter, array: Array, axis: Meaning) -> Meaning:
    extents = array.shape if axis == NONE else [array.shape[as_axis(emitter, axis, array)]]
    return typed(cast(as_expression(arrays.product(extents)), DType.F64), True)


def _mean(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
    array = _floats(emitter, a)
    return operation(emitter, "div", _sum(emitter, array, axis), _count(emitter, array, axis))


def _squares(emitter: Emitter, array: Meaning) -> Meaning:
    parts = [part_of(emitter, array, name) for name in ("real", "imag")[: len(as_array(emitter, array).parts)]]
    first, *others = (operation(emitter, "mul", part, part) for part in parts)
    return operation(emitter, "add", first, *others) if others else first


def _var(emitter: Emitter, a: Meaning, axis: Meaning = NONE, *, ddof: Meaning = NONE) -> Meaning:
    mean = _mean(emitter, array := _floats(emitter, a), axis)
    if isinstance(mean, Array):
        number, rank = as_axis(emitter, axis, array), len(array.shape)
        mean = mean.at([x for n, x in enumerate(axes(rank)) if n != number], array.shape)
    total, count = (
        _sum(emitter, _squares(emitter, operation(emitter, "sub", array, mean)), axis),
        _count(emitter, array, axis),
    )
    return operation(emitter, "div", total, count if ddof == NONE else operation(emitter, "sub", count, ddof))


def _std(emitter: Emitter, a: Meaning, axis: Meaning = NONE, *, ddof: Meaning = NONE) -> Meaning:
    return ufunc(emitter, np.sqrt, _var(emitter, a, axis, ddof=ddof))


def _norm(emitter: Emitter, x: Meaning, *, axis: Meaning = NONE) -> Meaning:
    squares = as_array(emitter, _squares(emitter, _floats(emitter, x)))
    is_vector = len(squares.shape) == 1 and axis == NONE
    return ufunc(emitter, np.sqrt, _any_order(emitter, squares) if is_vector else _sum(emitter, squares, axis))


def _filled(emitter: Emitter, a: Meaning, axis: Meaning) -> Array:
    """The array, once it is certain that the axes to reduce have elements."""
    array = as_array(emitter, a)
    reduced = range(len(array.shape)) if axis == NONE else [as_axis(emitter, axis, array)]
    shape = (
        nonempty(emitter, extent, f"filled {n}") if n in reduced else extent for n, extent in enumerate(array.shape)
    )
    return replace(array, shape=tuple(shape))


def _extreme(pick: object) -> Handler:
    def reduce(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
        array = _filled(emitter, a, axis)
        return _along(
            emitter, array, axis, array.dtype, lambda row, _: emitter.inline(library.extreme, [row, Static(pick)], {})
        )

    return reduce


def python_extreme(emitter: Emitter, function: object, array: Array) -> Meaning:
    """Python's own `min` or `max` of an array."""
    return _extreme(function)(emitter, array)


def _position(is_better: object) -> Handler:
    def reduce(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
        array = _filled(emitter, raveled(emitter, a) if axis == NONE else a, axis)
        search = library.position_of_extreme
        return _along(
            emitter,
            array,
            axis,
            np.dtype(np.int64),
            lambda row, _: emitter.inline(search, [row, Static(is_better)], {}),
        )

    return reduce


def _quantifier(is_all: bool) -> Handler:
    def reduce(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
        def line(row: Array, _: bool) -> Meaning:
            found = values.truth(
                as_real(emitter, emitter.inline(library.has_truth, [row, values.number(not is_all)], {}))
            )
            return typed(values.negation(found) if is_all else found)

        return _along(emitter, as_array(emitter, a), axis, np.dtype(bool), line)

    return reduce


def count_nonzero(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
    array = as_array(emitter, a)
    return _sum(emitter, Array((complexes.truth(array.element),), array.shape), axis)


def _python_sum(emitter: Emitter, iterable: Meaning, /, start: Meaning = NONE) -> Meaning:
    return emitter.inline(library.running_sum, [iterable, values.number(0) if start == NONE else start], {})


def _scan(combine: object) -> Handler:
    def scan(emitter: Emitter, a: Meaning) -> Meaning:
        return emitter.inline(library.partial_results, [raveled(emitter, _widened(emitter, a)), Static(combine)], {})

    return scan


def product(emitter: Emitter, a: Meaning, b: Meaning) -> Meaning:
    """`a @ b` of vectors and matrices."""
    left, right = as_array(emitter, a), as_array(emitter, b)
    if not {len(left.shape), len(right.shape)} <= {1, 2}:
        raise Refusal(f"`{emitter.text}` needs vectors or matrices")
    inner, dtype = same_extent(emitter, left.shape[-1], right.shape[0]), np.result_type(left.dtype, right.dtype)
    left, right = replace(left, shape=(*left.shape[:-1], inner)), replace(right, shape=(inner, *right.shape[1:]))
    if len(left.shape) == len(right.shape) == 1:
        return _any_order(emitter, as_array(emitter, operation(emitter, "mul", left, right)))
    function = library.matrix_product if len(left.shape) == len(right.shape) else library.matrix_times_vector
    operands = (right.transposed([1, 0]), left) if len(left.shape) == 1 else (left, right)
    return emitter.inline(function, [*(materialized(emitter, x) for x in operands), Static(dtype)], {})


def _any_order(emitter: Emitter, vector: Array) -> Meaning:
    """The sum, where NumPy does not fix its order."""
    function = library.interleaved_sum if vector.dtype.kind in "fc" else library.running_sum
    return emitter.inline(function, [vector, complexes.number(vector.dtype.type(0))], {})


def _vector(emitter: Emitter, a: Meaning) -> Array:
    if len((array := as_array(emitter, a)).shape) != 1:
        raise Refusal(f"`{emitter.text}` needs an array with one axis")
    return array


def _argsort(emitter: Emitter, a: Meaning, *, kind: Meaning = NONE) -> Meaning:
    return emitter.inline(library.sorted_order, [materialized(emitter, _vector(emitter, a))], {})


def _sort(emitter: Emitter, a: Meaning) -> Array:
    array = as_array(emitter, materialized(emitter, _vector(emitter, a)))
    return replace(array.at(as_array(emitter, _argsort(emitter, array)).parts, array.shape), is_stored=False)


def _sort_in_place(emitter: Emitter, a: Meaning) -> Meaning:
    if (array := _vector(emitter, a)).is_stored:
        fill(emitter, array, _sort(emitter, array))
    return NONE


def _median(emitter: Emitter, a: Meaning) -> Meaning:
    ordered = _sort(emitter, _filled(emitter, raveled(emitter, _floats(emitter, a)), NONE))
    low, high, last = (
        ordered.row(x).element for x in ((ordered.shape[0] - 1) // 2, ordered.shape[0] // 2, ordered.shape[0] - 1)
    )
    middle = as_number(emitter, operation(emitter, "div", operation(emitter, "add", low, high), values.number(2)))
    return complexes.conditional(values.truth(as_real(emitter, operation(emitter, "eq", last, last))), middle, last)


def _searchsorted(emitter: Emitter, a: Meaning, v: Meaning, side: Meaning = NONE) -> Meaning:
    array, is_right = _vector(emitter, a), values.number(side == Static("right"))
    wanted = as_array(emitter, v)
    lines = wanted.at(axes(len(wanted.shape)), [*wanted.shape, affine(1)])

    def line(row: Array, _: bool) -> Meaning:
        return emitter.inline(library.insertion_point, [array, row.row(affine(0)).element, is_right], {})

    return _along(emitter, lines, values.number(-1), np.dtype(np.int64), line)


METHODS: dict[str, Handler] = {
    "all": _quantifier(True),
    "any": _quantifier(False),
    "argmax": _position(np.greater),
    "argmin": _position(np.less),
    "argsort": _argsort,
    "cumprod": _scan(np.multiply),
    "cumsum": _scan(np.add),
    "dot": product,
    "max": _extreme(np.maximum),
    "mean": _mean,
    "min": _extreme(np.minimum),
    "prod": _prod,
    "searchsorted": _searchsorted,
    "std": _std,
    "sum": _sum,
    "trace": lambda emitter, a: _sum(emitter, diagonal(emitter, a)),
    "var": _var,
}
FUNCTIONS: dict[Any, Handler] = {
    **{getattr(np, name): handler for name, handler in METHODS.items()},
    np.amax: METHODS["max"],
    np.amin: METHODS["min"],
    np.count_nonzero: count_nonzero,
    np.linalg.norm: _norm,
    np.matmul: product,
    np.median: _median,
    np.sort: _sort,
    all: METHODS["all"],
    any: METHODS["any"],
    sum: _python_sum,
}
METHODS["sort"] = _sort_in_place
