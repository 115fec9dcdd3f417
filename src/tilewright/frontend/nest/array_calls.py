"""NumPy's functions that make arrays, view them, or work on each element. Parameters have NumPy's names."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.affine import Affine, affine, maximum, minimum
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, apply, cast, holds, select
from tilewright.frontend.nest import arrays, complexes, library, values
from tilewright.frontend.nest.arithmetic import as_number, as_real, cast_element, elementwise, operation, part_of
from tilewright.frontend.nest.arrays import Array, Index, as_expression, as_value, axes, axis, plus, times
from tilewright.frontend.nest.broadcasting import same_extent
from tilewright.frontend.nest.calls import operator_of
from tilewright.frontend.nest.complexes import Complex, Number
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.storage import allocate, as_extent, copied, element_stores, fill, materialized, simple
from tilewright.frontend.nest.subscripts import Slice, integer, subscript
from tilewright.frontend.nest.values import Refusal, Value, typed
from tilewright.frontend.nest.variables import Meaning, Static

Handler = Callable[..., Meaning]
NONE = Static(None)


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
    return (
        from_entries(emitter, meaning)
        if isinstance(meaning, tuple)
        else Array.computing(as_number(emitter, meaning), ())
    )


def as_constant(emitter: Emitter, meaning: Meaning, role: str) -> int:
    if not isinstance(meaning, Value) or not isinstance(meaning.constant, int):
        raise Refusal(f"the {role} in `{emitter.text}` is not a constant integer")
    return meaning.constant


def as_axis(emitter: Emitter, meaning: Meaning, array: Array) -> int:
    if not -len(array.shape) <= (number := as_constant(emitter, meaning, "axis")) < len(array.shape):
        raise Refusal(f"`{emitter.text}` names axis {number} of an array with {len(array.shape)}")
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


def _maker_like(value: int | None) -> Handler:
    def make(emitter: Emitter, a: Meaning, dtype: Meaning = NONE) -> Meaning:
        array = as_array(emitter, a)
        return _maker(value)(
            emitter, tuple(map(as_value, array.shape)), Static(array.dtype) if dtype == NONE else dtype
        )

    return make


def _full_like(emitter: Emitter, a: Meaning, fill_value: Meaning, dtype: Meaning = NONE) -> Meaning:
    array = as_array(emitter, a)
    return _full(
        emitter, tuple(map(as_value, array.shape)), fill_value, Static(array.dtype) if dtype == NONE else dtype
    )


def from_entries(emitter: Emitter, entries: Meaning, dtype: Meaning = NONE) -> Array:
    """`np.array` of nested tuples or lists."""

    def leaves(meaning: Meaning, place: tuple[int, ...]) -> list[tuple[tuple[int, ...], Meaning]]:
        if not isinstance(meaning, tuple):
            return [(place, meaning)]
        return [leaf for number, item in enumerate(meaning) for leaf in leaves(item, (*place, number))]

    found = leaves(entries, ())
    outer = [1 + max(column) for column in zip(*(place for place, _ in found), strict=False)] or [0]
    items = [as_array(emitter, item) for _, item in found]
    if (
        len(found) != math.prod(outer)
        or len({(len(x), len(y.shape)) for (x, _), y in zip(found, items, strict=True)}) > 1
    ):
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
        count = maximum(((last.index - first.index) * (1 if size > 0 else -1)).ceil_div(abs(size)), 0)
        count = arrays.trips(count) if emitter.bounds(arrays.trips(count))[0] >= 0 else count
        return _asarray(emitter, Array((as_expression(first.index + axis(0) * size),), (count,)), dtype)
    is_whole = all(case.expr.dtype.is_integer for value in (first, last, stride) for case in value.cases)
    held = (as_real(emitter, simple(emitter, value)) for value in (first, last, stride))
    a, b, c = (values.convert(value, DType.I64 if is_whole else DType.F64) for value in held)
    length = -apply("floor_div", a - b, c) if is_whole else cast(apply("ceil", (b - a) / c), DType.I64)
    count = as_extent(emitter, typed(emitter.checked(apply("ne", c, 0), apply("max", length, 0), "divides by zero")))
    return _asarray(emitter, Array((a + cast(as_expression(axis(0)), a.dtype) * (a + c - a),), (count,)), dtype)


def _linspace(
    emitter: Emitter, start: Meaning, stop: Meaning, num: Meaning = NONE, endpoint: Meaning = NONE
) -> Meaning:
    count = as_value(as_extent(emitter, values.number(50) if num == NONE else num))
    given = [
        as_real(emitter, start),
        as_real(emitter, stop),
        count,
        values.number(True) if endpoint == NONE else endpoint,
    ]
    return emitter.inline(library.evenly_spaced, given, {})


def _eye(emitter: Emitter, N: Meaning, M: Meaning = NONE, *, dtype: Meaning = NONE) -> Meaning:
    rows = as_extent(emitter, N)
    ones = Array((holds(axis(0) - axis(1), axis(1) - axis(0)),), (rows, rows if M == NONE else as_extent(emitter, M)))
    return converted(ones, np.dtype(float) if dtype == NONE else as_dtype(dtype))


def _transpose(emitter: Emitter, a: Meaning, *order: Meaning) -> Meaning:
    array, given = as_array(emitter, a), order[0] if len(order) == 1 and isinstance(order[0], tuple) else order
    numbers = [as_axis(emitter, number, array) for number in given] or list(range(len(array.shape)))[::-1]
    if sorted(numbers) != list(range(len(array.shape))):
        raise Refusal(f"`{emitter.text}` does not name each axis once")
    return array.transposed(numbers)


def raveled(emitter: Emitter, a: Meaning) -> Array:
    array = as_array(emitter, a)
    return (
        array
        if len(array.shape) == 1
        else _reshaped(array, [as_extent(emitter, as_value(arrays.product(array.shape)))])
    )


def _reshape(emitter: Emitter, a: Meaning, *shape: Meaning) -> Meaning:
    array, given = as_array(emitter, a), shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    wanted = [None if x == values.number(-1) else as_extent(emitter, x) for x in given]
    size, known = arrays.product(array.shape), arrays.product([x for x in wanted if x is not None])
    if wanted.count(None) > 1:
        raise Refusal(f"`{emitter.text}` leaves more than one extent open")
    rest = _divided(size, known, "floor_div")
    extents = [as_extent(emitter, as_value(rest)) if extent is None else extent for extent in wanted]
    if isinstance(size, Affine) and isinstance(new := arrays.product(extents), Affine):
        same_extent(emitter, size, new)
    elif extents:
        valid, first = apply("eq", as_expression(size), as_expression(arrays.product(extents))), extents[0]
        checked = emitter.checked(valid, as_expression(first), "changes the number of elements")
        extents[0] = emitter.data_index("count", checked, first, first)
    return _reshaped(array, extents)


def _divided(a: Index, b: Index, function: str) -> Index:
    if isinstance(b, Affine) and not b.terms and b.offset > 0 and isinstance(a, Affine):
        return a % b.offset if function == "mod" else a // b.offset
    return apply(function, as_expression(a), as_expression(b))


def _reshaped(array: Array, shape: Sequence[Affine]) -> Array:
    flat: Index = affine(0)
    for number, extent in enumerate(shape):
        flat = plus(times(flat, extent), axis(number))
    indices: list[Index] = []
    for extent in reversed(array.shape[1:]):
        indices, flat = [_divided(flat, extent, "mod"), *indices], _divided(flat, extent, "floor_div")
    return array.at([flat, *indices], shape)


def _roll(emitter: Emitter, a: Meaning, shift: Meaning, axis: Meaning = NONE) -> Meaning:
    array = as_array(emitter, a)
    if axis == NONE and len(array.shape) != 1:
        raise Refusal(f"`{emitter.text}` needs an axis")
    number = 0 if axis == NONE else as_axis(emitter, axis, array)
    indices: list[Index] = [*axes(len(array.shape))]
    extent, given = array.shape[number], as_real(emitter, simple(emitter, integer(emitter, shift, "shift")))
    if (
        given.index is not None
        and not given.index.terms
        and emitter.assume("roll", holds(extent - abs(given.index.offset)))
    ):
        place = arrays.axis(number) - (given.index if given.index.offset >= 0 else given.index + extent)
        indices[number] = select(holds(place), as_expression(place), as_expression(place + extent))
    else:
        moved = as_expression(indices[number]) - apply("mod", values.convert(given, DType.I64), as_expression(extent))
        indices[number] = select(moved >= 0, moved, moved + as_expression(extent))
    return replace(array.at(indices, array.shape), is_stored=False)


def _diff(emitter: Emitter, a: Meaning, *, axis: Meaning = NONE) -> Meaning:
    array = as_array(emitter, a)
    before = [Static(Slice())] * as_axis(emitter, values.number(-1) if axis == NONE else axis, array)
    ends = Slice(start=values.number(1)), Slice(stop=values.number(-1))
    later, earlier = (subscript(emitter, array, [*before, Static(end)]) for end in ends)
    return operation(emitter, "ne" if array.dtype == bool else "sub", later, earlier)


def _concatenate(emitter: Emitter, parts: Meaning, /, axis: Meaning = NONE) -> Meaning:
    if not isinstance(parts, tuple) or not parts or len({len(as_array(emitter, x).shape) for x in parts}) > 1:
        raise Refusal(f"`{emitter.text}` needs a tuple of arrays with the same number of axes")
    pieces = [as_array(emitter, part) for part in parts]
    number, shape = as_axis(emitter, values.number(0) if axis == NONE else axis, pieces[0]), list(pieces[0].shape)
    shape[number] = sum((piece.shape[number] for piece in pieces), affine(0))
    whole, start = allocate(emitter, tuple(shape), np.result_type(*(x.dtype for x in pieces)), "joined"), affine(0)
    for piece in pieces:
        indices, shape[number] = axes(len(shape)), piece.shape[number]
        indices[number], start = indices[number] + start, start + shape[number]
        fill(emitter, whole.at(indices, shape), piece)
    return whole


def diagonal(emitter: Emitter, a: Meaning) -> Array:
    if len((array := as_array(emitter, a)).shape) != 2:
        raise Refusal(f"`{emitter.text}` needs a matrix")
    return replace(array.at([axis(0), axis(0)], [minimum(*array.shape)]), is_stored=False)


def _outer(emitter: Emitter, a: Meaning, b: Meaning) -> Meaning:
    column = raveled(emitter, a)
    return operation(emitter, "mul", column.at([axis(0)], [column.shape[0], affine(1)]), raveled(emitter, b))


def _where(emitter: Emitter, condition: Meaning, x: Meaning = NONE, y: Meaning = NONE, /) -> Meaning:
    if x == y == NONE:
        if len((mask := as_array(emitter, condition)).shape) != 1:
            raise Refusal(f"`{emitter.text}` needs an array with one axis")
        return (compress(emitter, Array((as_expression(axis(0)),), mask.shape), mask),)

    def choose(test: Number, then: Number, otherwise: Number) -> Number:
        chosen = complexes.conditional(complexes.truth(test), then, otherwise)
        return Array.computing(chosen, ()).element

    return elementwise(emitter, choose, [condition, x, y])


def mask_among(parts: Sequence[Meaning]) -> Array | None:
    """The array of bools, if that is the only subscript."""
    first = parts[0] if len(parts) == 1 else None
    return first if isinstance(first, Array) and first.shape and first.dtype == bool else None


def masked(emitter: Emitter, array: Array, mask: Array) -> tuple[Array, Array]:
    """An array and a mask for its first axes, both with those axes as one."""
    if len(mask.shape) not in (1, len(array.shape)):
        raise Refusal(f"the mask in `{emitter.text}` has neither one axis nor all of the array's")
    if len(mask.shape) > 1:
        shape = tuple(same_extent(emitter, *pair) for pair in zip(array.shape, mask.shape, strict=True))
        return raveled(emitter, replace(array, shape=shape)), raveled(emitter, replace(mask, shape=shape))
    extent = same_extent(emitter, array.shape[0], mask.shape[0])
    return replace(array, shape=(extent, *array.shape[1:])), replace(mask, shape=(extent,))


def compress(emitter: Emitter, array: Array, mask: Array) -> Array:
    match emitter.inline(library.chosen_elements, masked(emitter, array, mask), {}):
        case (Array() as room, Value() as count):
            extent = emitter.data_index("count", values.convert(count, DType.I64), affine(0), room.shape[0])
            return replace(room, shape=(extent, *room.shape[1:]))
    raise Refusal(f"`{emitter.text}` is not supported in a nest")


def _clip(emitter: Emitter, a: Meaning, a_min: Meaning, a_max: Meaning) -> Meaning:
    raised = a if a_min == NONE else ufunc(emitter, np.maximum, a, a_min)
    return raised if a_max == NONE else ufunc(emitter, np.minimum, raised, a_max)


def _each(build: Callable[..., Expr], of: Callable[[Number], Expr]) -> Handler:
    """A function whose formula `build` takes `of` each operand."""
    return lambda emitter, *x: elementwise(emitter, lambda *numbers: typed(build(*map(of, numbers))), x)


def _real(number: Number) -> Expr:
    if isinstance(number, Complex):
        raise Refusal("this function is not supported on complex numbers", "Apply it to the .real and the .imag.")
    return values.single(number).expr


def _as_float(number: Number) -> Expr:
    return x if (x := _real(number)).dtype.is_float else cast(x, DType.F64)


def _sign(x: Expr) -> Expr:
    below = (
        select(x < 0, Const(-1, x.dtype), select(apply("eq", x, 0), Const(0, x.dtype), x)) if x.dtype.is_signed else x
    )
    return select(x > 0, Const(1, x.dtype), below)


def _conjugate(emitter: Emitter, x: Meaning) -> Meaning:
    return elementwise(emitter, lambda z: replace(z, imag=-z.imag) if isinstance(z, Complex) else z, [x])


_copy: Handler = lambda emitter, a: _array(emitter, a)  # noqa: E731
METHODS: dict[str, Handler] = {
    "astype": _astype,
    "clip": _clip,
    "conj": _conjugate,
    "conjugate": _conjugate,
    "copy": _copy,
    "diagonal": diagonal,
    "ravel": raveled,
    "reshape": _reshape,
    "transpose": _transpose,
}
FUNCTIONS: dict[Any, Handler] = {
    **{getattr(np, name): handler for name, handler in METHODS.items()},
    **{getattr(np, name): _maker(value) for name, value in (("empty", None), ("zeros", 0), ("ones", 1))},
    **{getattr(np, f"{name}_like"): _maker_like(x) for name, x in (("empty", None), ("zeros", 0), ("ones", 1))},
    **dict.fromkeys((np.asarray, np.ascontiguousarray), _asarray),
    **dict.fromkeys((np.eye, np.identity), _eye),
    np.full: _full,
    np.full_like: _full_like,
    np.array: _array,
    np.arange: _arange,
    np.linspace: _linspace,
    np.roll: _roll,
    np.diff: _diff,
    np.concatenate: _concatenate,
    np.diag: diagonal,
    np.outer: _outer,
    np.where: _where,
    np.nonzero: lambda emitter, a: _where(emitter, a),
    np.shape: lambda emitter, a: tuple(map(as_value, as_array(emitter, a).shape)),
    np.real: lambda emitter, val: part_of(emitter, val, "real"),
    np.imag: lambda emitter, val: part_of(emitter, val, "imag"),
    np.angle: lambda emitter, z: elementwise(emitter, lambda x: complexes.operate("phase", [x]), [z]),
    np.square: lambda emitter, x: ufunc(emitter, np.multiply, x, x),
    np.round: lambda emitter, a: a if as_array(emitter, a).dtype.kind in "iu" else ufunc(emitter, np.rint, a),
    np.sign: _each(_sign, _real),
    np.isnan: _each(lambda x: apply("ne", x, x), _as_float),
    np.isinf: _each(lambda x: apply("eq", apply("abs", x), math.inf), _as_float),
    np.isfinite: _each(lambda x: apply("abs", x) < math.inf, _as_float),
    **dict.fromkeys((np.deg2rad, np.radians), _each(lambda x: x * (math.pi / 180), _as_float)),
    **dict.fromkeys((np.rad2deg, np.degrees), _each(lambda x: x * (180 / math.pi), _as_float)),
    np.logical_and: _each(values.both, complexes.truth),
    np.logical_or: _each(values.either, complexes.truth),
    np.logical_not: _each(values.negation, complexes.truth),
}
METHODS |= {
    "fill": _fill,
    "flatten": lambda emitter, a: materialized(emitter, replace(raveled(emitter, a), is_stored=False)),
}
