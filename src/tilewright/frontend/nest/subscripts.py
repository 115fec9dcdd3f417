"""Subscripts and slices by Python's rules.

Each is first assumed to be plain: not negative, and within its axis. Where `safety` cannot confirm that, the next pass
writes the general form, which counts from the end or checks the subscript when the code runs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, maximum, minimum, range_length
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, Position, Select, apply, holds, select
from tilewright.frontend.nest import values
from tilewright.frontend.nest.arrays import Array, Index, as_expression, as_index, axes, axis, plus, times
from tilewright.frontend.nest.broadcasting import broadcast
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.flat_arrays import flat_position
from tilewright.frontend.nest.values import BOOL, Refusal, Value
from tilewright.frontend.nest.variables import Meaning, Static
from tilewright.frontend.nest.wide_indices import MAX_INDEX


@dataclass(frozen=True, slots=True)
class Slice:
    start: Value | None = None
    stop: Value | None = None
    step: Value | None = None


def integer(emitter: Emitter, meaning: Meaning, role: str) -> Value:
    if isinstance(meaning, Array) and not meaning.shape:
        meaning = meaning.element
    if not (isinstance(meaning, Value) and all(x.expr.dtype.is_integer or x.kind == BOOL for x in meaning.cases)):
        raise Refusal(f"a {role} in `{emitter.text}` is not an integer")
    index = meaning.index
    is_large = index is not None and any(abs(c) > MAX_INDEX for c in (index.offset, *(c for _, c in index.terms)))
    if any(case.expr.dtype is DType.U64 for case in meaning.cases) and (index is None or is_large):
        return values.typed(scalar.cast(apply("min", values.convert(meaning, DType.U64), 1 << 62), DType.I64))
    return Value((values.Case(values.convert(meaning, DType.I64), True),)) if is_large else meaning


def subscript(emitter: Emitter, array: Array, parts: Sequence[Meaning]) -> Array:
    """`array[parts]`, where a slice is a `Static` that holds a `Slice`."""
    given = [part.value if isinstance(part, Static) else part for part in parts]
    used = sum(part is not None and part is not Ellipsis for part in given)
    if used > len(array.shape):
        remedy = "" if array.shape else "A parameter is a number unless it has an example in `inputs`, or a --shape."
        raise Refusal(f"{emitter.text} has {used} subscripts for {len(array.shape)} axes", remedy)
    gap = next((n for n, part in enumerate(given) if part is Ellipsis), len(given))
    given[gap : gap + 1] = [Slice()] * (len(array.shape) - used)
    tables = [part for part in given if isinstance(part, Array) and part.shape]
    tables = broadcast(emitter, tables) if tables else []
    picked = [n for n, part in enumerate(given) if part is not None and not isinstance(part, Slice)]
    # As in NumPy, the axes of arrays of subscripts come first unless those subscripts are neighbours.
    first = picked[0] if tables and picked[-1] - picked[0] == len(picked) - 1 else 0
    indices: list[Index] = []
    shape: list[Affine] = []
    lookups: Iterator[Array] = iter(())
    for position, part in enumerate(given):
        if tables and position == first:
            own = axes(len(shape) + len(tables[0].shape))[len(shape) :]
            lookups, shape = iter([table.at(own) for table in tables]), [*shape, *tables[0].shape]
        if part is None:
            shape.append(affine(1))
        elif isinstance(part, Slice):
            index, extent = _slice(emitter, part, array.shape[len(indices)], len(indices), axis(len(shape)))
            indices, shape = [*indices, index], [*shape, extent]
        elif isinstance(part, Array) and part.shape:
            value = integer(emitter, next(lookups), "subscript")
            indices.append(_checked(emitter, value, array.shape[len(indices)], len(indices)))
        elif isinstance(part, Value) and any(case.expr.dtype is DType.BOOL for case in part.cases):
            raise Refusal(f"a subscript in `{emitter.text}` is a bool", "Convert it with int().")
        else:
            value = integer(emitter, part if isinstance(part, Value | Array) else Static(part), "subscript")
            indices.append(position_in(emitter, value, array.shape[len(indices)], len(indices)))
    return replace(array.at(indices, shape), is_stored=array.is_stored and not tables)


def subscript_axis(emitter: Emitter, array: Array, number: int, *parts: Meaning) -> Array:
    """`array[:, :, parts]`, where the parts start at axis `number`."""
    return subscript(emitter, array, [*[Static(Slice())] * number, *parts])


def position_in(emitter: Emitter, value: Value, extent: Affine, number: int = 0) -> Index:
    """Where a subscript leads on axis `number`."""
    if emitter.frame.stands_for:
        return as_index(value)
    if value.index is not None:
        found = _affine_position(emitter, value.index, extent, number)
        return _checked(emitter, value, extent, number) if found is None else found
    expr = values.convert(value, DType.I64)
    if pieces := _pieces(expr):
        inside = (values.either(values.negation(when), holds(index, extent - 1 - index)) for when, index in pieces)
        if all(emitter.assume(f"pieces {number}", condition) for condition in inside):
            return expr
    return flat_position(emitter, expr, extent) or _checked(emitter, value, extent, number)


def _affine_position(emitter: Emitter, given: Affine, extent: Affine, number: int) -> Index | None:
    def is_within(condition: Expr) -> bool:
        size = f"axis {number} has size {extent}" if not extent.terms else f"on axis {number}"
        what, remedy = f"{emitter.text} is out of bounds ({size})", "Narrow the loop, or guard the access with `if`."
        return emitter.assume(f"range {number}", condition, what=what, remedy=remedy, index=given, is_error=True)

    if emitter.bounds(given)[1] < 0:
        return given + extent if is_within(holds(given + extent)) else None
    what = f"{emitter.text} is out of bounds (a negative subscript)"
    remedy = "Write `% len(...)` to go round the end, narrow the loop, or guard it with `if`."
    is_forward = emitter.assume(f"sign {number}", holds(given), what=what, remedy=remedy, index=given)
    if not is_within(holds(extent - 1 - given, *([] if is_forward else [given + extent]))):
        return None
    return given if is_forward else select(holds(given), as_expression(given), as_expression(given + extent))


def _pieces(expr: Expr, when: Expr = values.TRUE) -> list[tuple[Expr, Affine]]:
    """A subscript that is affine in each of several ranges, such as `i - 1 if i else n - 1`. Otherwise nothing."""
    match expr:
        case Const(value):
            return [(when, affine(int(value)))]
        case Position(index):
            return [(when, index)]
        case Select(condition, then, otherwise) if not scalar.loads(condition):
            first = _pieces(then, values.both(when, condition))
            second = _pieces(otherwise, values.both(when, values.negation(condition)))
            return first + second if first and second else []
    return []


def _checked(emitter: Emitter, value: Value, extent: Affine, number: int) -> Expr:
    given, size = values.convert(value, DType.I64), as_expression(extent)
    is_signed = any(case.expr.dtype.is_signed for case in value.cases)
    place = apply("from_either_end", given, size) if is_signed else given
    return emitter.checked(apply("is_subscript", given, size), place, f"is out of bounds on axis {number}")


def _slice(emitter: Emitter, part: Slice, extent: Affine, number: int, position: Affine) -> tuple[Index, Affine]:
    """The subscript of the element at `position` of the slice, and how many elements there are."""
    step = 1 if part.step is None else part.step.constant
    if step is None:
        assert part.step
        return _stepped(emitter, part, part.step, extent, number, position)
    if not (step := int(step)):
        raise Refusal(f"the step in `{emitter.text}` is zero")
    # An end that is not limited lies beyond the other end, so the slice is empty either way.
    first, last = (affine(0), extent) if step > 0 else (extent - 1, affine(-1))
    start = _end(emitter, part.start, extent, f"start {number}", first, step > 0)
    stop = _end(emitter, part.stop, extent, f"stop {number}", last, step < 0)
    count = range_length(start, stop, step)
    is_whole = count == extent or emitter.bounds(count)[0] >= 0
    return start + position * step, count if is_whole else maximum(count, 0)


def _end(emitter: Emitter, value: Value | None, extent: Affine, hint: str, limit: Affine, is_lower: bool) -> Affine:
    """One end of a slice, which `limit` bounds from below or from above."""
    if value is None:
        return limit
    index = value.index
    if index is not None and emitter.frame.stands_for:
        return index
    if index is not None and emitter.bounds(index)[1] < 0:
        index += extent
    elif index is not None and not emitter.assume(f"sign {hint}", holds(index)):
        index = None
    if index is not None:
        if emitter.assume(f"range {hint}", holds(index - limit if is_lower else limit - index)):
            return index
        return maximum(index, limit) if is_lower else minimum(index, limit)
    low, high = (limit, extent) if is_lower else (affine(-1), limit)
    given = values.convert(value, DType.I64)
    place = select(given < 0, given + as_expression(extent), given)
    return emitter.data_index(hint.split()[0], scalar.clamp(place, as_expression(low), as_expression(high)), low, high)


def _stepped(
    emitter: Emitter, part: Slice, step: Value, extent: Affine, number: int, position: Affine
) -> tuple[Index, Affine]:
    """A slice whose step only the run knows."""
    size = emitter.hold("row", values.convert(step, DType.I64))
    start = _end(emitter, part.start, extent, f"start {number}", affine(0), True)
    length = as_expression(_end(emitter, part.stop, extent, f"stop {number}", extent, False) - start)
    count = apply("max", apply("floor_div", length - 1, size) + 1, 0)
    checked = emitter.checked(size > 0, count, "has a step that is not constant and not positive")
    return plus(start, times(position, size)), emitter.data_index("count", checked, affine(0), extent)
