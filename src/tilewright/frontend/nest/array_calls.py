"""NumPy's functions that view an array or work on each element. Parameters have NumPy's names."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.affine import Affine, affine, minimum
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, apply, cast, holds, select
from tilewright.frontend.nest import arrays, complexes, library, values
from tilewright.frontend.nest.arithmetic import as_real, elementwise, operation, part_of
from tilewright.frontend.nest.array_makers import NONE, Handler, as_array, as_axis, as_constant, ufunc
from tilewright.frontend.nest.arrays import Array, Index, as_expression, as_value, axes, axis, plus, times
from tilewright.frontend.nest.broadcasting import same_extent
from tilewright.frontend.nest.complexes import Complex, Number
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.storage import as_extent, materialized, simple
from tilewright.frontend.nest.subscripts import Slice, integer, subscript
from tilewright.frontend.nest.values import Refusal, Value, typed
from tilewright.frontend.nest.variables import Meaning, Static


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
        shape = tuple(
            same_extent(emitter, *pair, f"{n}") for n, pair in enumerate(zip(array.shape, mask.shape, strict=True))
        )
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


def _round(emitter: Emitter, a: Meaning, decimals: Meaning = NONE) -> Meaning:
    if (digits := 0 if decimals == NONE else as_constant(emitter, decimals, "number of decimals")) < 0:
        raise Refusal(f"`{emitter.text}` rounds to a negative number of decimals")
    if as_array(emitter, a).dtype.kind in "iu":
        return operation(emitter, "add", a, values.number(0))
    scale = values.number(10.0**digits)
    return operation(emitter, "div", ufunc(emitter, np.rint, operation(emitter, "mul", a, scale)), scale)


def _cross(emitter: Emitter, a: Meaning, b: Meaning) -> Meaning:
    vectors = as_array(emitter, a), as_array(emitter, b)
    for number, vector in enumerate(vectors):
        if len(vector.shape) != 1:
            raise Refusal(f"`{emitter.text}` needs two vectors")
        same_extent(emitter, vector.shape[0], affine(3), f"vector {number}")
    x, y = ([vector.at([(axis(0) + n) % 3], [affine(3)]) for n in (1, 2)] for vector in vectors)
    return operation(emitter, "sub", operation(emitter, "mul", x[0], y[1]), operation(emitter, "mul", x[1], y[0]))


def _conjugate(emitter: Emitter, x: Meaning) -> Meaning:
    return elementwise(emitter, lambda z: replace(z, imag=-z.imag) if isinstance(z, Complex) else z, [x])


METHODS: dict[str, Handler] = {
    "clip": _clip,
    "conj": _conjugate,
    "conjugate": _conjugate,
    "diagonal": diagonal,
    "ravel": raveled,
    "reshape": _reshape,
    "transpose": _transpose,
}
FUNCTIONS: dict[Any, Handler] = {
    **{getattr(np, name): handler for name, handler in METHODS.items()},
    np.roll: _roll,
    np.diff: _diff,
    np.diag: diagonal,
    np.outer: _outer,
    np.where: _where,
    np.nonzero: lambda emitter, a: _where(emitter, a),
    np.shape: lambda emitter, a: tuple(map(as_value, as_array(emitter, a).shape)),
    np.real: lambda emitter, val: part_of(emitter, val, "real"),
    np.imag: lambda emitter, val: part_of(emitter, val, "imag"),
    np.angle: lambda emitter, z: elementwise(emitter, lambda x: complexes.operate("phase", [x]), [z]),
    np.square: lambda emitter, x: ufunc(emitter, np.multiply, x, x),
    **dict.fromkeys((np.round, np.around), _round),
    np.trunc: _each(lambda x: select(x < 0, apply("ceil", x), apply("floor", x)) if x.dtype.is_float else x, _real),
    np.cross: _cross,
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
    "flatten": lambda emitter, a: materialized(emitter, replace(raveled(emitter, a), is_stored=False)),
}
