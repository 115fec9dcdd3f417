"""NumPy's functions that view an array or work on each element. Parameters have NumPy's names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.affine import Affine, affine, minimum
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, Load, apply, cast, holds, select
from tilewright.frontend.nest import arrays, complexes, library, values
from tilewright.frontend.nest.arithmetic import as_real, elementwise, operation, part_of
from tilewright.frontend.nest.array_makers import (
    NONE,
    Handler,
    as_array,
    as_axis,
    as_constant,
    as_vector,
    converted,
    ufunc,
)
from tilewright.frontend.nest.arrays import Array, Index, as_expression, as_value, axes, axis, plus, times
from tilewright.frontend.nest.broadcasting import same_extent
from tilewright.frontend.nest.calls import FORMULAS
from tilewright.frontend.nest.complexes import Complex, Number
from tilewright.frontend.nest.contiguity import can_view_as, is_contiguous
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.storage import as_extent, copied, simple
from tilewright.frontend.nest.subscripts import Slice, integer, subscript_axis
from tilewright.frontend.nest.values import Refusal, Value, typed
from tilewright.frontend.nest.variables import Meaning, Static, spread


def _transpose(emitter: Emitter, a: Meaning, *order: Meaning) -> Meaning:
    array, given = as_array(emitter, a), spread(order)
    numbers = [as_axis(emitter, number, array) for number in given] or list(range(len(array.shape)))[::-1]
    if sorted(numbers) != list(range(len(array.shape))):
        raise emitter.refusal("does not name each axis once")
    return array.transposed(numbers)


def raveled(emitter: Emitter, a: Meaning) -> Array:
    """The elements along one axis. It is a view even where NumPy would copy."""
    if len((array := as_array(emitter, a)).shape) == 1:
        return array
    return _reshaped(array, [as_extent(emitter, as_value(arrays.product(array.shape)))])


def _ravel(emitter: Emitter, a: Meaning) -> Meaning:
    array = as_array(emitter, a)
    return replace(raveled(emitter, array), is_stored=array.is_stored and is_contiguous(array))


def _reshape(emitter: Emitter, a: Meaning, *shape: Meaning) -> Meaning:
    array, given = as_array(emitter, a), spread(shape)
    wanted = [None if x == values.number(-1) else as_extent(emitter, x) for x in given]
    size, known = arrays.product(array.shape), arrays.product([x for x in wanted if x is not None])
    if wanted.count(None) > 1:
        raise emitter.refusal("leaves more than one extent open")
    rest = _divided(size, known, "floor_div")
    extents = [as_extent(emitter, as_value(rest)) if extent is None else extent for extent in wanted]
    if isinstance(size, Affine) and isinstance(new := arrays.product(extents), Affine):
        same_extent(emitter, size, new)
    elif extents:
        valid, first = apply("eq", as_expression(size), as_expression(arrays.product(extents))), extents[0]
        checked = emitter.checked(valid, as_expression(first), "changes the number of elements")
        extents[0] = emitter.data_index("count", checked, first, first)
    return replace(_reshaped(array, extents), is_stored=array.is_stored and can_view_as(array, extents))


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
    view = array.at([flat, *indices], shape)
    return view.as_contiguous() if is_contiguous(array) else view


def _roll(emitter: Emitter, a: Meaning, shift: Meaning, axis: Meaning = NONE) -> Meaning:
    array = as_array(emitter, a)
    if axis == NONE and len(array.shape) != 1:
        raise emitter.refusal("needs an axis")
    number = 0 if axis == NONE else as_axis(emitter, axis, array)
    indices: list[Index] = [*axes(len(array.shape))]
    extent, given = array.shape[number], as_real(emitter, simple(emitter, integer(emitter, shift, "shift")))
    steps = None if given.index is None else given.index.constant
    if steps is not None and emitter.assume("roll", holds(extent - abs(steps))):
        place = arrays.axis(number) - (steps if steps >= 0 else extent + steps)
        indices[number] = select(holds(place), as_expression(place), as_expression(place + extent))
    else:
        moved = as_expression(indices[number]) - apply("mod", values.convert(given, DType.I64), as_expression(extent))
        indices[number] = select(moved >= 0, moved, moved + as_expression(extent))
    return replace(array.at(indices, array.shape), is_stored=False)


def _diff(emitter: Emitter, a: Meaning, *, axis: Meaning = NONE) -> Meaning:
    array = as_array(emitter, a)
    number = as_axis(emitter, values.number(-1) if axis == NONE else axis, array)
    ends = Slice(start=values.number(1)), Slice(stop=values.number(-1))
    later, earlier = (subscript_axis(emitter, array, number, Static(end)) for end in ends)
    return operation(emitter, "ne" if array.dtype == bool else "sub", later, earlier)


def diagonal(emitter: Emitter, a: Meaning) -> Array:
    if len((array := as_array(emitter, a)).shape) != 2:
        raise emitter.refusal("needs a matrix")
    return replace(array.at([axis(0), axis(0)], [minimum(*array.shape)]), is_read_only=True)


def _outer(emitter: Emitter, a: Meaning, b: Meaning) -> Meaning:
    column = raveled(emitter, a)
    return operation(emitter, "mul", column.at([axis(0)], [column.shape[0], affine(1)]), raveled(emitter, b))


def _where(emitter: Emitter, condition: Meaning, x: Meaning = NONE, y: Meaning = NONE, /) -> Meaning:
    if x == y == NONE:
        mask = as_vector(emitter, condition)
        return (compress(emitter, Array((as_expression(axis(0)),), mask.shape), mask),)

    def choose(test: Number, then: Number, otherwise: Number) -> Number:
        # Both sides set the type, even if the test is a constant.
        dtype = Array.computing(complexes.conditional(Load("", (), DType.BOOL), then, otherwise), ()).dtype
        chosen = complexes.conditional(complexes.truth(test), then, otherwise)
        return converted(Array.computing(chosen, ()), dtype).element

    return elementwise(emitter, choose, [condition, x, y])


def mask_among(parts: Sequence[Meaning]) -> Array | None:
    """The array of bools, if that is the only subscript."""
    first = parts[0] if len(parts) == 1 else None
    return first if isinstance(first, Array) and first.shape and first.dtype == bool else None


def masked(emitter: Emitter, array: Array, mask: Array) -> tuple[Array, Array]:
    """An array and a mask for its first axes, both with those axes as one."""
    if not array.shape:
        raise Refusal(f"`{emitter.text}` applies a mask to a single number")
    if len(mask.shape) not in (1, len(array.shape)):
        raise Refusal(f"the mask in `{emitter.text}` has neither one axis nor all of the array's")
    if len(mask.shape) > 1:
        pairs = enumerate(zip(array.shape, mask.shape, strict=True))
        shape = tuple(same_extent(emitter, *pair, f"{n}") for n, pair in pairs)
        return raveled(emitter, replace(array, shape=shape)), raveled(emitter, replace(mask, shape=shape))
    extent = same_extent(emitter, array.shape[0], mask.shape[0])
    return replace(array, shape=(extent, *array.shape[1:])), replace(mask, shape=(extent,))


def compress(emitter: Emitter, array: Array, mask: Array) -> Array:
    match emitter.inline(library.chosen_elements, masked(emitter, array, mask)):
        case (Array() as room, Value() as count):
            extent = emitter.data_index("count", values.convert(count, DType.I64), affine(0), room.shape[0])
            return replace(room, shape=(extent, *room.shape[1:]))
    raise emitter.refusal()


def _clip(emitter: Emitter, a: Meaning, a_min: Meaning, a_max: Meaning) -> Meaning:
    if a_min == a_max == NONE:
        return elementwise(emitter, lambda x: x, [a])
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
    return cast(x := _real(number), DType.of(np.result_type(x.dtype.numpy, np.float16)))


def _sign(x: Expr) -> Expr:
    zero_or_nan = select(apply("eq", x, 0), Const(0, x.dtype), x)
    below = select(x < 0, Const(-1, x.dtype), zero_or_nan) if x.dtype.is_signed else x
    return select(x > 0, Const(1, x.dtype), below)


def _round(emitter: Emitter, a: Meaning, decimals: Meaning = NONE) -> Meaning:
    if (digits := 0 if decimals == NONE else as_constant(emitter, decimals, "number of decimals")) < 0:
        raise emitter.refusal("rounds to a negative number of decimals")
    if as_array(emitter, a).dtype.kind in "iu":
        return operation(emitter, "add", a, values.number(0))
    if not digits:
        return ufunc(emitter, np.rint, a)
    scale = values.number(10.0**digits)
    return operation(emitter, "div", ufunc(emitter, np.rint, operation(emitter, "mul", a, scale)), scale)


def _cross(emitter: Emitter, a: Meaning, b: Meaning) -> Meaning:
    vectors = as_array(emitter, a), as_array(emitter, b)
    for number, vector in enumerate(vectors):
        if len(vector.shape) != 1:
            raise emitter.refusal("needs two vectors")
        same_extent(emitter, vector.shape[0], affine(3), f"vector {number}")
    x, y = ([vector.at([(axis(0) + n) % 3], [affine(3)]) for n in (1, 2)] for vector in vectors)
    return operation(emitter, "sub", operation(emitter, "mul", x[0], y[1]), operation(emitter, "mul", x[1], y[0]))


def _conjugate(emitter: Emitter, x: Meaning) -> Meaning:
    return elementwise(emitter, lambda z: replace(z, imag=-z.imag) if isinstance(z, Complex) else z, [x])


def _square(emitter: Emitter, x: Meaning) -> Meaning:
    return ufunc(emitter, np.multiply, x, values.number(np.int8(1)) if as_array(emitter, x).dtype == bool else x)


METHODS: dict[str, Handler] = {
    "clip": _clip,
    "diagonal": diagonal,
    "ravel": _ravel,
    "reshape": _reshape,
    "transpose": _transpose,
}
FUNCTIONS: dict[Any, Handler] = {
    **{getattr(np, name): handler for name, handler in METHODS.items()},
    np.conjugate: _conjugate,
    np.roll: _roll,
    np.diff: _diff,
    np.diag: diagonal,
    np.outer: _outer,
    np.where: _where,
    np.nonzero: lambda emitter, a: _where(emitter, a),
    np.shape: lambda emitter, a: tuple(map(as_value, as_array(emitter, a).shape)),
    np.real: lambda emitter, val: part_of(emitter, val, "real"),
    np.imag: lambda emitter, val: part_of(emitter, val, "imag"),
    np.angle: lambda emitter, z: ufunc(emitter, np.arctan2, part_of(emitter, z, "imag"), part_of(emitter, z, "real")),
    np.square: _square,
    **dict.fromkeys((np.round, np.around), _round),
    np.trunc: _each(lambda x: select(x < 0, apply("ceil", x), apply("floor", x)) if x.dtype.is_float else x, _real),
    np.cross: _cross,
    np.sign: _each(_sign, _real),
    **{getattr(np, name): _each(formula, _as_float) for name, formula in FORMULAS.items()},
    np.deg2rad: _each(FORMULAS["radians"], _as_float),
    np.rad2deg: _each(FORMULAS["degrees"], _as_float),
    np.logical_and: _each(values.both, complexes.truth),
    np.logical_or: _each(values.either, complexes.truth),
    np.logical_not: _each(values.negation, complexes.truth),
}
METHODS["flatten"] = lambda emitter, a: copied(emitter, raveled(emitter, a))
METHODS["conj"] = METHODS["conjugate"] = lambda emitter, a: (
    _conjugate(emitter, a) if as_array(emitter, a).is_complex else a
)
