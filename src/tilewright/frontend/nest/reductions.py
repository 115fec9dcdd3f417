"""NumPy's reductions, products, scans and sorts. Parameters have NumPy's names."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.affine import Affine, affine
from tilewright.core.dtypes import DType
from tilewright.core.scalar import cast
from tilewright.frontend.nest import arrays, complexes, library, values
from tilewright.frontend.nest.arithmetic import as_number, as_real, cast_element, operation, part_of, scalar_call
from tilewright.frontend.nest.array_calls import diagonal, raveled
from tilewright.frontend.nest.array_makers import (
    NONE,
    Handler,
    as_array,
    as_axis,
    as_constant,
    as_dtype,
    as_floats,
    converted,
    ufunc,
)
from tilewright.frontend.nest.arrays import Array, as_expression, axes, trips
from tilewright.frontend.nest.broadcasting import nonempty, same_extent
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.storage import allocate, element_stores, materialized
from tilewright.frontend.nest.values import typed
from tilewright.frontend.nest.variables import Meaning, Static

_Line = Callable[[Array, bool], Meaning]
"""Reduces an array with one axis. It is told whether that was the last axis."""
_BLOCK = 8
"""NumPy adds fewer numbers than this one after the other."""


def along(emitter: Emitter, array: Array, axis: Meaning, dtype: np.dtype[Any], line: _Line) -> Meaning:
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
    return along(emitter, result, axis, dtype, line) if axis == NONE else result


def _by_library(emitter: Emitter, array: Array, axis: Meaning, dtype: Any, function: object, last: Meaning) -> Meaning:
    """Reduces each line with `function(line, last)`."""
    return along(emitter, array, axis, np.dtype(dtype), lambda row, _: emitter.inline(function, [row, last]))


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
        total = emitter.inline(function, [converted(row, wide), complexes.number(wide.type(0))])
        return cast_element(as_number(emitter, total), array.dtype)

    if axis == NONE and len(array.shape) > 1 and all(not extent.terms for extent in array.shape):
        array = raveled(emitter, array)
    return along(emitter, array, axis, array.dtype, line)


def _prod(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
    dtype = (array := _widened(emitter, a)).dtype
    return _by_library(emitter, array, axis, dtype, library.running_product, complexes.number(dtype.type(1)))


def _count(emitter: Emitter, array: Array, axis: Meaning) -> Meaning:
    extents = array.shape if axis == NONE else [array.shape[as_axis(emitter, axis, array)]]
    return typed(cast(as_expression(arrays.product(extents)), DType.F64), True)


def _mean(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
    array = as_floats(emitter, a)
    # As in NumPy, float16 is summed and divided in float32.
    wide = converted(array, np.result_type(array.dtype, np.float32))
    mean = operation(emitter, "div", _sum(emitter, wide, axis), _count(emitter, array, axis))
    return mean if wide is array else scalar_call(emitter, np.float16, "float16", [mean])


def _squares(emitter: Emitter, array: Meaning) -> Meaning:
    parts = [part_of(emitter, array, name) for name in ("real", "imag")[: len(as_array(emitter, array).parts)]]
    first, *others = (operation(emitter, "mul", part, part) for part in parts)
    return operation(emitter, "add", first, *others) if others else first


def _var(emitter: Emitter, a: Meaning, axis: Meaning = NONE, *, ddof: Meaning = NONE) -> Meaning:
    mean = _mean(emitter, array := as_floats(emitter, a), axis)
    if isinstance(mean, Array):
        number, rank = as_axis(emitter, axis, array), len(array.shape)
        mean = mean.at([x for n, x in enumerate(axes(rank)) if n != number], array.shape)
    total = _sum(emitter, _squares(emitter, operation(emitter, "sub", array, mean)), axis)
    count = _count(emitter, array, axis)
    if ddof != NONE:
        count = scalar_call(emitter, max, "max", [operation(emitter, "sub", count, ddof), values.number(0.0)])
    return operation(emitter, "div", total, count)


def _std(emitter: Emitter, a: Meaning, axis: Meaning = NONE, *, ddof: Meaning = NONE) -> Meaning:
    return ufunc(emitter, np.sqrt, _var(emitter, a, axis, ddof=ddof))


def _norm(emitter: Emitter, x: Meaning, *, axis: Meaning = NONE) -> Meaning:
    squares = as_array(emitter, _squares(emitter, as_floats(emitter, x)))
    is_vector = len(squares.shape) == 1 and axis == NONE
    return ufunc(emitter, np.sqrt, _any_order(emitter, squares) if is_vector else _sum(emitter, squares, axis))


def filled(emitter: Emitter, a: Meaning, axis: Meaning) -> Array:
    """The array, once it is certain that the axes to reduce have elements."""
    array = as_array(emitter, a)
    reduced = range(len(array.shape)) if axis == NONE else [as_axis(emitter, axis, array)]
    shape = (nonempty(emitter, x, f"filled {n}") if n in reduced else x for n, x in enumerate(array.shape))
    return replace(array, shape=tuple(shape))


def extreme(pick: object) -> Handler:
    """The reduction by a minimum or a maximum, which may be Python's own or NumPy's."""

    def reduce(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
        array = filled(emitter, a, axis)
        return _by_library(emitter, array, axis, array.dtype, library.extreme, Static(pick))

    return reduce


def _position(is_better: object) -> Handler:
    def reduce(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
        array = filled(emitter, raveled(emitter, a) if axis == NONE else a, axis)
        return _by_library(emitter, array, axis, np.int64, library.position_of_extreme, Static(is_better))

    return reduce


def _quantifier(is_all: bool) -> Handler:
    def reduce(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
        def line(row: Array, _: bool) -> Meaning:
            found = values.truth(as_real(emitter, emitter.inline(library.has_truth, [row, values.number(not is_all)])))
            return typed(values.negation(found) if is_all else found)

        return along(emitter, as_array(emitter, a), axis, np.dtype(bool), line)

    return reduce


def count_nonzero(emitter: Emitter, a: Meaning, axis: Meaning = NONE) -> Meaning:
    array = as_array(emitter, a)
    return _sum(emitter, Array((complexes.truth(array.element),), array.shape), axis)


def _python_sum(emitter: Emitter, iterable: Meaning, /, start: Meaning = NONE) -> Meaning:
    return emitter.inline(library.running_sum, [iterable, values.number(0) if start == NONE else start])


def _scan(combine: object) -> Handler:
    def scan(emitter: Emitter, a: Meaning) -> Meaning:
        return emitter.inline(library.partial_results, [raveled(emitter, _widened(emitter, a)), Static(combine)])

    return scan


def product(emitter: Emitter, a: Meaning, b: Meaning) -> Meaning:
    """`a @ b` of vectors and matrices."""
    left, right = as_array(emitter, a), as_array(emitter, b)
    if not {len(left.shape), len(right.shape)} <= {1, 2}:
        raise emitter.refusal("needs vectors or matrices")
    inner, dtype = same_extent(emitter, left.shape[-1], right.shape[0]), np.result_type(left.dtype, right.dtype)
    left, right = replace(left, shape=(*left.shape[:-1], inner)), replace(right, shape=(inner, *right.shape[1:]))
    if len(left.shape) == len(right.shape) == 1:
        return _any_order(emitter, as_array(emitter, operation(emitter, "mul", left, right)))
    function = library.matrix_product if len(left.shape) == len(right.shape) else library.matrix_times_vector
    operands = (right.transposed([1, 0]), left) if len(left.shape) == 1 else (left, right)
    return emitter.inline(function, [*(materialized(emitter, x) for x in operands), Static(dtype)])


def _any_order(emitter: Emitter, vector: Array) -> Meaning:
    """The sum, where NumPy does not fix its order."""
    function = library.interleaved_sum if vector.dtype.kind in "fc" else library.running_sum
    return emitter.inline(function, [vector, complexes.number(vector.dtype.type(0))])


def _keeping_axes(reduce: Handler) -> Handler:
    """The reduction with a further parameter `keepdims`."""

    @functools.wraps(reduce)
    def wrapped(emitter: Emitter, a: Meaning, *given: Meaning, keepdims: Meaning = NONE, **named: Meaning) -> Meaning:
        result = reduce(emitter, a, *given, **named)
        if keepdims == NONE or not as_constant(emitter, keepdims, "keepdims"):
            return result
        array, found = as_array(emitter, a), as_array(emitter, result)
        axis = given[0] if given else named.get("axis", NONE)
        kept = [n for n in range(len(array.shape)) if axis != NONE and n != as_axis(emitter, axis, array)]
        shape = [found.shape[kept.index(n)] if n in kept else affine(1) for n in range(len(array.shape))]
        return found.at([arrays.axis(n) for n in kept], shape)

    own = inspect.signature(reduce)
    keepdims = inspect.Parameter("keepdims", inspect.Parameter.KEYWORD_ONLY, default=NONE)
    wrapped.__signature__ = own.replace(parameters=[*own.parameters.values(), keepdims])  # type: ignore[attr-defined]
    return wrapped


METHODS: dict[str, Handler] = {
    "all": _quantifier(True),
    "any": _quantifier(False),
    "argmax": _position(np.greater),
    "argmin": _position(np.less),
    "cumprod": _scan(np.multiply),
    "cumsum": _scan(np.add),
    "dot": product,
    "max": extreme(np.maximum),
    "mean": _mean,
    "min": extreme(np.minimum),
    "prod": _prod,
    "std": _std,
    "sum": _sum,
    "trace": lambda emitter, a: _sum(emitter, diagonal(emitter, a)),
    "var": _var,
}
METHODS |= {
    name: _keeping_axes(METHODS[name]) for name in ("all", "any", "max", "mean", "min", "prod", "std", "sum", "var")
}
FUNCTIONS: dict[Any, Handler] = {
    **{getattr(np, name): handler for name, handler in METHODS.items()},
    np.amax: METHODS["max"],
    np.amin: METHODS["min"],
    np.count_nonzero: count_nonzero,
    np.linalg.norm: _keeping_axes(_norm),
    np.matmul: product,
    all: METHODS["all"],
    any: METHODS["any"],
    sum: _python_sum,
}
