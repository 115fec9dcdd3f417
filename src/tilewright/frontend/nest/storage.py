"""Puts values where they last: in variables, in the elements of arrays, and in new local arrays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, Symbol, affine, maximum
from tilewright.core.dtypes import DType
from tilewright.core.intervals import UNBOUNDED
from tilewright.core.scalar import Const, Expr, Load, Position
from tilewright.core.sizes import size
from tilewright.frontend.nest import complexes, failures, values, variables
from tilewright.frontend.nest.arguments import check_shape
from tilewright.frontend.nest.arrays import Array, Extents, Index, moves, trips
from tilewright.frontend.nest.broadcasting import broadcast_onto
from tilewright.frontend.nest.calls import converted
from tilewright.frontend.nest.complexes import Complex, Number
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.operators import fits
from tilewright.frontend.nest.values import Refusal, Value, typed
from tilewright.frontend.nest.variables import IMAG, Choice, Meaning, Pack, Scalar, Static, Unusable
from tilewright.tree.nodes import Buffer
from tilewright.tree.regions import bounds, span

_ZERO = values.number(0.0)
Stores = list[tuple[Load, Expr]]


def bind(emitter: Emitter, name: str, meaning: Meaning) -> Stores:
    """Makes the variable stand for `meaning` from here on, and gives the stores that this takes."""
    meaning = meaning if emitter.frame.stands_for else materialized(emitter, meaning, name)
    emitter.state = variables.without(emitter.state, name)
    emitter.seen.assignments.append((emitter.now(), name))
    flag = variables.set_flag(name)
    return _bind_parts(emitter, name, meaning) + ([(flag, values.TRUE)] if flag.buffer in emitter.facts.slots else [])


def _bind_parts(emitter: Emitter, name: str, meaning: Meaning) -> Stores:
    state, slots = emitter.state, emitter.facts.slots
    if isinstance(meaning, Value | Complex):
        parts = {name: meaning} if isinstance(meaning, Value) else _parts(name, meaning)
        state |= {key: variables.binding(part, emitter.arguments.scalars) for key, part in parts.items()}
        parts.setdefault(name + IMAG, _ZERO)
        return [store for key, part in parts.items() for store in variables.stores(key, part, slots)]
    if isinstance(meaning, tuple):
        state[name] = Pack(type(meaning), len(meaning))
        return [store for n, part in enumerate(meaning) for store in _bind_parts(emitter, f"{name}.{n}", part)]
    state[name], tag = meaning, variables.array_tag(name)
    is_tagged = isinstance(meaning, Array) and tag.buffer in slots
    return [(tag, Const(emitter.facts.number(meaning), tag.dtype))] if is_tagged else []


def _parts(name: str, number: Complex) -> dict[str, Value]:
    return {name: typed(number.real, number.weak), name + IMAG: typed(number.imag, number.weak)}


def read(emitter: Emitter, name: str) -> Meaning:
    match emitter.state[name]:
        case Scalar() as bound:
            value, imag = variables.read(name, bound), emitter.state.get(name + IMAG)
            if value.only and value.only.expr == (slot := variables.slot(name, value.only.expr.dtype)):
                emitter.facts.slots.add(slot.buffer)  # This saves a pass for each link in a chain of scalars.
            return complexes.from_parts(value, variables.read(name + IMAG, imag)) if isinstance(imag, Scalar) else value
        case Pack(kind, length):
            return tuple.__new__(kind, [read(emitter, f"{name}.{n}") for n in range(length)])
        case Unusable(reason):
            raise Refusal(f"{name.partition('@')[0]} {reason}")
        case Choice():
            raise emitter.refusal("may be one of several arrays", "Assign it to a variable first.")
        case Array() | Static() as meaning:
            return meaning


def settled(emitter: Emitter, meaning: Meaning, hint: str = "value") -> Meaning:
    """The meaning as it is now, whatever is stored later. A view still sees later stores."""
    if isinstance(meaning, tuple):
        return tuple.__new__(type(meaning), [settled(emitter, part, hint) for part in meaning])
    if isinstance(meaning, Array):
        return with_held_subscripts(emitter, meaning) if meaning.is_stored else copied(emitter, meaning)
    if isinstance(meaning, Static) or not any(map(scalar.loads, expressions_of(meaning))):
        return meaning
    emitter.store(bind(emitter, name := emitter.fresh(hint), meaning))
    held = read(emitter, name)
    emitter.state = variables.without(emitter.state, name)
    return held


def simple(emitter: Emitter, number: Number, most: int = 2) -> Number:
    """The number in a scalar, unless it has fewer than `most` operations, and reads no array."""
    exprs = expressions_of(number)
    if all(values.is_smaller(x, most) and not any(load.indices for load in scalar.loads(x)) for x in exprs):
        return number
    held = settled(emitter, number)
    assert isinstance(held, Value | Complex)
    return held


def expressions_of(meaning: Meaning) -> list[Expr]:
    """The expressions that a later store could change."""
    match meaning:
        case Value(cases):
            return [case.expr for case in cases] + [case.when for case in cases if len(cases) > 1]
        case Complex(real, imag):
            return [real, imag]
        case Array(parts, _, is_stored):
            return [index for part in parts for index in scalar.children(part)] if is_stored else list(parts)
        case tuple():
            return [expr for part in meaning for expr in expressions_of(part)]
    return []


def with_held_subscripts(emitter: Emitter, view: Array) -> Array:
    """The view, with each subscript from data that all its elements share in a scalar of its own."""
    held: dict[Expr, Expr] = {}

    def visit(part: Expr) -> Expr:
        if moves(part):
            return scalar.map_children(part, visit)
        if isinstance(part, Const | Position) or all(x.buffer in emitter.arguments.scalars for x in scalar.loads(part)):
            return part
        if part not in held:
            is_held = isinstance(part, Load) and part.buffer.startswith("row:")
            held[part] = part if is_held else emitter.hold("row", part)
        return held[part]

    return replace(view, parts=tuple(scalar.map_children(part, visit) for part in view.parts))


def materialized(emitter: Emitter, meaning: Meaning, name: str = "values") -> Meaning:
    """The meaning with each of its arrays in memory."""
    if isinstance(meaning, tuple):
        return tuple.__new__(type(meaning), [materialized(emitter, part, name) for part in meaning])
    return copied(emitter, meaning, name) if isinstance(meaning, Array) and not meaning.is_stored else meaning


def in_place_of(emitter: Emitter, name: str, meaning: Meaning) -> Meaning:
    """For `x = x + y`: stores the new array where the old one is, if nothing else can see that."""
    old = emitter.state.get(name)
    if not isinstance(meaning, Array) or meaning.is_stored or not isinstance(old, Array) or not old.is_stored:
        return meaning
    others = variables.arrays_in(variables.without(emitter.state, name).values())
    busy = emitter.in_flight | {load.buffer for array in others for load in array.loads}
    buffer = whole_buffer(emitter, old)
    if buffer is None or buffer.name in busy or buffer.name in emitter.arguments.buffers:
        return meaning
    if (old.shape, old.dtype) != (meaning.shape, meaning.dtype) or _overlaps(old, meaning):
        return meaning
    fill(emitter, old, meaning)
    return old


def whole_buffer(emitter: Emitter, array: Array) -> Buffer | None:
    """The buffer of which `array` is the start, if it is one."""
    buffers = (*emitter.arguments.buffers.values(), *emitter.facts.buffers.values())
    buffer = next((x for x in buffers if array.is_stored and x.name == array.buffer), None)
    return buffer if buffer and Array.of(buffer, array.shape, array.is_complex) == array else None


def copied(emitter: Emitter, array: Array, name: str = "values") -> Array:
    fill(emitter, copy := allocate(emitter, array.shape, array.dtype, name), array)
    return copy


def allocate(emitter: Emitter, shape: Extents, dtype: np.dtype[Any], name: str) -> Array:
    """A local array with undefined contents. A site reuses its buffer, unless a variable still names that."""
    name, is_complex = name.partition("@")[0], dtype.kind == "c"
    room = (*(_capacity(emitter, extent, name) for extent in shape), *([2] if is_complex else []))
    if all(isinstance(extent, int) for extent in room):
        check_shape(name, room)
    busy = emitter.in_flight | {load.buffer for array in emitter.named_arrays() for load in array.loads}
    for copy in itertools.count():
        key = emitter.site("array"), room, dtype, copy
        buffer = Buffer(f"{name}:{emitter.facts.number(key)}", complexes.part_type(dtype), room)
        if (buffer := emitter.facts.buffers.setdefault(key, buffer)).name not in busy:
            break
    emitter.in_flight.add(buffer.name)
    if buffer.is_on_heap:
        names = frozenset[str]().union(*(affine(extent).variables for extent in room))
        owner = next(x for x in reversed(emitter.openings) if x.index.name in names)
        owner.buffers += [] if buffer in owner.buffers else [buffer]
    return Array.of(buffer, shape, is_complex)


def _capacity(emitter: Emitter, extent: Affine, name: str) -> int:
    """The most that an extent can be, in terms of the sizes that are known where its memory is set aside."""
    unbounded = {opening.index.name for opening in emitter.openings if not opening.is_bounded}
    loops = [loop for loop in emitter.place.loops if loop.name not in unbounded]
    if emitter.arguments.is_open:
        return size(maximum(0, span(extent, loops).last))
    most = bounds(extent, loops, dict.fromkeys([*emitter.arguments.symbols, *unbounded], (-UNBOUNDED, UNBOUNDED)))[1]
    names = span(extent, loops).last.variables
    if most >= 1 << 40 and any(isinstance(x, Symbol) or x in emitter.arguments.symbols for x in names):
        remedy = "Put its parameters in consts, or use tw.jit."
        raise Refusal(f"the shape of {name} is not made of constant sizes", remedy)
    return max(most, 0)


def element_stores(emitter: Emitter, target: Array, number: Number, is_cast: bool = False) -> Stores:
    """The stores of one element. With `is_cast` the number comes from an array, and is converted without a check."""
    places = [part for part in target.parts if isinstance(part, Load)]
    if target.buffer in emitter.arguments.tables:
        raise Refusal("an array from outside the function is written", "Pass it as a parameter.")
    if target.is_read_only:
        raise Refusal("a diagonal is written, which NumPy refuses", "Write its .copy(), or the matrix at [i, i].")
    if isinstance(number, Complex) and not target.is_complex:
        raise Refusal(f"a complex number is stored in an array of {target.dtype}", "Store its .real, or its abs().")
    dtype = places[0].dtype
    if isinstance(number, Complex):
        return [(x, scalar.cast(part, dtype)) for x, part in zip(places, (number.real, number.imag), strict=True)]
    for case in number.cases:
        if dtype.is_integer and case.kind == values.INT and isinstance(case.expr, Const) and not fits(case.expr, dtype):
            raise Refusal(f"{case.expr} does not fit in {dtype.value}")
    if not is_cast:
        demands = failures.of_conversion(number, dtype, is_store=True)
        emitter.demand(replace(x, otherwise=f"is given a value that {x.otherwise}") for x in demands)
    return [*zip(places, (converted(number, dtype, is_store=not is_cast), Const(0, dtype)), strict=False)]


def fill(emitter: Emitter, target: Array, source: Array | Number, label: str = "") -> None:
    """`target[...] = source`. As in NumPy, all of the source is read before any of the target changes."""
    if not isinstance(source, Array):
        stores = element_stores(emitter, target, simple(emitter, source))
        source = Array(tuple(value for _, value in stores), ())
    target, source = broadcast_onto(emitter, target, source)
    if _overlaps(target, source):
        source = copied(emitter, source)
    if not target.is_stored and any(x.buffer == target.buffer for x in scalar.loads(target.parts[0])[1:]):
        raise Refusal("an array is written at subscripts that it holds itself", "Copy the subscripts first.")

    def write(indices: Sequence[Affine]) -> None:
        assert isinstance(source, Array)
        emitter.store(element_stores(emitter, target.at(indices), source.at(indices).element, is_cast=True))

    emitter.for_each([trips(extent) for extent in target.shape], write, label)


def _overlaps(target: Array, source: Array) -> bool:
    """Whether storing one element of the target may change another of the source."""
    written = target.parts[0]
    assert isinstance(written, Load)

    def is_harmless(read: Load) -> bool:
        pairs = list(zip(written.indices, read.indices, strict=True))
        shared = [(a, b) for a, b in pairs if not moves(a) and not moves(b)]
        is_elsewhere = any(_differ(a, b) for a, b in shared[: -1 if target.is_complex else None])
        is_same = target.is_stored and not is_shared and all(a == b or (a, b) in shared for a, b in pairs)
        return is_elsewhere or is_same

    # In memory that arguments share, one subscript may stand for the same element twice.
    is_shared = written.buffer.startswith("shared_")
    return bool(target.shape) and not all(is_harmless(x) for x in source.loads if x.buffer == written.buffer)


def _differ(a: Index, b: Index) -> bool:
    return isinstance(a, Affine) and isinstance(b, Affine) and bool((a - b).constant)


def as_extent(emitter: Emitter, value: Meaning) -> Affine:
    """The extent of a new array."""
    if not isinstance(value, Value) or not all(case.expr.dtype.is_integer for case in value.cases):
        raise Refusal(f"the shape in `{emitter.text}` is not made of integers")
    number, limit = values.convert(value, DType.I64), 1 << 30
    index = value.index or emitter.arguments.derived(number)
    if index and emitter.assume("extent", scalar.holds(index), is_error=True):
        return index
    is_fixed = all(load.buffer in emitter.arguments.scalars for load in scalar.loads(number))
    for opening in emitter.openings if is_fixed else ():
        if not opening.is_bounded and getattr(opening.index.value, "value", None) == number:
            return affine(opening.index.name)
    valid = values.both(number >= 0, number <= limit)
    checked = emitter.checked(valid, number, f"has an extent that is negative, or past the limit of {limit}")
    extent = emitter.data_index("count", checked, affine(0), affine(limit), is_bounded=False)
    # The variable that held the number is that index from here on, so that loops up to it need no checks.
    for name, bound in emitter.state.items():
        if isinstance(bound, Scalar) and (known := variables.read(name, bound)) == value:
            cases = (values.Case(scalar.cast(Position(extent), x.expr.dtype), x.weak, extent) for x in known.cases)
            emitter.state = emitter.state | {name: Scalar({case.kind: case for case in cases})}
    return extent
