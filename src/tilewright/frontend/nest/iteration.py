"""What a `for` can run over: ranges, arrays and tuples, and `enumerate`, `zip` and `reversed` of those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.affine import Affine, affine, minimum, range_length
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, select
from tilewright.frontend.nest import complexes, values
from tilewright.frontend.nest.arithmetic import as_number, operation
from tilewright.frontend.nest.arrays import Array, Index, as_expression, as_index, as_value, plus, times, trips
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.failures import Demand
from tilewright.frontend.nest.storage import as_extent, materialized, settled, with_held_subscripts
from tilewright.frontend.nest.subscripts import integer
from tilewright.frontend.nest.values import Refusal, Value
from tilewright.frontend.nest.variables import Meaning, Static, spread


@dataclass(frozen=True, slots=True)
class Range:
    """A bound that is not affine is in a scalar that nothing changes."""

    start: Index
    stop: Index
    step: Index

    @property
    def constant_step(self) -> int | None:
        return self.step.constant if isinstance(self.step, Affine) else None

    @property
    def count(self) -> Index:
        """It may be negative for an empty range."""
        if (step := self.constant_step) and isinstance(self.start, Affine) and isinstance(self.stop, Affine):
            return range_length(self.start, self.stop, step)
        start, stop, stride = map(as_expression, (self.start, self.stop, self.step))
        return stop - start if step == 1 else -apply("floor_div", start - stop, stride)

    def at(self, number: Index) -> Index:
        return plus(self.start, times(number, self.step))


@dataclass(frozen=True, slots=True)
class Iteration:
    """Nested loops, and the item for the values of their variables."""

    ranges: tuple[Range, ...]
    item: Callable[..., Meaning]

    def counted(self, emitter: Emitter) -> tuple[Index, Callable[[Index], Meaning]]:
        """The number of items, and the item at each position."""
        if len(self.ranges) != 1:
            raise emitter.refusal(remedy="Write a loop for each axis.")
        return self.ranges[0].count, lambda number: self.item(self.ranges[0].at(number))


def _up_to(count: Index, item: Callable[[Index], Meaning]) -> Iteration:
    return Iteration((Range(affine(0), count, affine(1)),), item)


def as_iteration(emitter: Emitter, meaning: Meaning) -> Iteration:
    if isinstance(meaning, Static) and isinstance(meaning.value, Iteration):
        return meaning.value
    if isinstance(meaning, tuple):
        held = settled(emitter, meaning)
        assert isinstance(held, tuple)
        return _up_to(affine(len(held)), lambda number: picked(emitter, held, as_expression(number)))
    if not isinstance(meaning, Array) or not meaning.shape:
        raise emitter.refusal("runs over something that is not a range, an array or a tuple")
    array = meaning if emitter.frame.stands_for else materialized(emitter, meaning)
    assert isinstance(array, Array)
    emitter.in_flight |= {load.buffer for load in array.loads}

    def item(number: Index) -> Meaning:
        row = array.row(number)
        return with_held_subscripts(emitter, row) if row.shape else row.element

    return _up_to(trips(array.shape[0]), item)


def picked(emitter: Emitter, entries: Sequence[Meaning], position: Expr) -> Meaning:
    """The entry of a tuple at a position that only the run knows."""
    tuples = [entry for entry in entries if isinstance(entry, tuple)]
    if len(tuples) == len(entries) and len({len(entry) for entry in tuples}) == 1:
        return tuple(picked(emitter, column, position) for column in zip(*tuples, strict=True))
    *others, result = (as_number(emitter, entry) for entry in entries)
    for number, entry in reversed(list(enumerate(others))):
        result = complexes.conditional(apply("eq", position, number), entry, result)
    return result


def _bound(emitter: Emitter, meaning: Meaning, role: str) -> Index:
    value = integer(emitter, meaning, role)
    number = values.convert(value, DType.I64)
    if index := value.index or emitter.arguments.derived(number):
        return index
    held = settled(emitter, values.typed(number), role)
    assert isinstance(held, Value)
    return as_index(held)


def _range(emitter: Emitter, start: Meaning, stop: Meaning | None = None, step: Meaning | None = None, /) -> Meaning:
    first, last = (values.number(0), start) if stop is None else (start, stop)
    stride = affine(1) if step is None else _bound(emitter, step, "step")
    if stride == affine(0):
        raise Refusal("the step of a range is zero")
    if not isinstance(stride, Affine) or stride.terms:
        emitter.demand([Demand(apply("ne", as_expression(stride), 0), "has a step of zero")])
    return Static(Iteration((Range(_bound(emitter, first, "start"), _bound(emitter, last, "stop"), stride),), as_value))


def _enumerate(emitter: Emitter, iterable: Meaning, start: Meaning | None = None) -> Meaning:
    first = values.number(0) if start is None else as_value(_bound(emitter, start, "start"))
    if isinstance(iterable, tuple):
        return tuple((operation(emitter, "add", first, values.number(n)), item) for n, item in enumerate(iterable))
    count, item = as_iteration(emitter, iterable).counted(emitter)
    return Static(_up_to(count, lambda number: (as_value(plus(number, as_index(first))), item(number))))


def _zip(emitter: Emitter, *iterables: Meaning) -> Meaning:
    tuples = [iterable for iterable in iterables if isinstance(iterable, tuple)]
    if len(tuples) == len(iterables):
        return tuple(zip(*tuples, strict=False))
    counts, items = zip(*(as_iteration(emitter, iterable).counted(emitter) for iterable in iterables), strict=True)

    def lesser(a: Index, b: Index) -> Index:
        if isinstance(a, Affine) and isinstance(b, Affine):
            return minimum(a, b)
        return apply("min", as_expression(a), as_expression(b))

    return Static(_up_to(functools.reduce(lesser, counts), lambda number: tuple(item(number) for item in items)))


def _reversed(emitter: Emitter, sequence: Meaning, /) -> Meaning:
    if isinstance(sequence, tuple):
        return sequence[::-1]
    forward = as_iteration(emitter, sequence)
    count, _ = forward.counted(emitter)
    (own,) = forward.ranges
    last, back = own.at(plus(count, affine(-1))), -own.step
    if step := own.constant_step:
        return Static(Iteration((Range(last, plus(own.start, affine(-1 if step > 0 else 1)), back),), forward.item))
    start = as_expression(own.start)
    stop = select(as_expression(own.step) > 0, start - 1, start + 1)
    return Static(Iteration((Range(last, stop, back),), forward.item))


def _grid(ranges: tuple[Range, ...], item: Callable[..., Meaning]) -> Meaning:
    """With no axes there is one item, and no loop."""
    return Static(Iteration(ranges, item)) if ranges else (item(),)


def _ndindex(emitter: Emitter, *shape: Meaning) -> Meaning:
    ranges = tuple(Range(affine(0), as_extent(emitter, extent), affine(1)) for extent in spread(shape))
    return _grid(ranges, lambda *indices: tuple(map(as_value, indices)))


def _ndenumerate(emitter: Emitter, arr: Meaning) -> Meaning:
    if not isinstance(array := materialized(emitter, arr), Array):
        raise emitter.refusal("needs an array")
    ranges = tuple(Range(affine(0), trips(extent), affine(1)) for extent in array.shape)
    return _grid(ranges, lambda *indices: (tuple(map(as_value, indices)), array.at(indices).element))


FUNCTIONS: dict[Any, Callable[..., Meaning]] = {
    range: _range,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    np.ndindex: _ndindex,
    np.ndenumerate: _ndenumerate,
}
