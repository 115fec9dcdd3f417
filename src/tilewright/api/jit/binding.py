"""Gives the translation a call's arguments with every extent and integer left open, and says where each comes from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.api.jit.calls import DOCS, Call, Leaf, Sharing, Spacing
from tilewright.codegen.spelling import cpp_type
from tilewright.core.affine import Affine, affine, var
from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.core.dtypes import DType
from tilewright.core.names import Namer, identifier
from tilewright.core.scalar import Load, Position, cast
from tilewright.core.sizes import Dimension, size
from tilewright.frontend.nest import arrays, complexes
from tilewright.frontend.nest.arguments import OPEN_LIMIT, Arguments, names_in_indices
from tilewright.frontend.nest.arrays import Array
from tilewright.frontend.nest.complexes import Complex
from tilewright.frontend.nest.source import NestSource
from tilewright.frontend.nest.values import Case, Refusal, Value
from tilewright.frontend.nest.variables import Meaning, Static
from tilewright.frontend.nest.wide_indices import MAX_INDEX

_TRIAL_ELEMENTS = 20_000
"""A first call with smaller arrays than this is taken as a trial, and the code is planned for larger ones."""
_PLANNED_ELEMENTS = 1_000_000
_SHORT_AXIS = 4


@dataclass(frozen=True, slots=True)
class SizeSource:
    """Where a size comes from, as the entry in C++ and its caller in Python write it."""

    cpp: str
    python: str
    is_extent: bool


@dataclass(slots=True)
class Binding:
    call: Call
    arguments: Arguments = field(default_factory=lambda: Arguments(is_open=True))
    sizes: dict[str, SizeSource] = field(default_factory=dict)
    arrays: dict[str, list[int]] = field(default_factory=dict)
    """For each buffer that is an argument's memory, the leaves that are in it."""
    shared: set[str] = field(default_factory=set)
    """The buffers that hold several arrays, or one that overlaps itself. They are not made dense."""
    scalars: dict[str, str] = field(default_factory=dict)
    """The C++ that initializes each other buffer."""
    wholes: dict[Array, int] = field(default_factory=dict)
    """The leaf that each array is."""


def bind(source: NestSource, call: Call, sharing: Sharing) -> Binding:
    binder = _Binder(Binding(call), sharing)
    in_indices, problems = names_in_indices(source), []
    for name, given in call.arguments.items():
        try:
            binder.binding.arguments.meanings[name] = binder.meaning(given, name in in_indices)
        except Refusal as refusal:
            where = str(source.origin(source.definition))
            problems.append(Problem(f"parameter {name}: {refusal.what}", where, refusal.remedy, DOCS))
    if problems:
        raise TilewrightError(problems)
    for leaf in call.outer:
        binder.binding.arguments.outer_arrays[id(leaf.value)] = binder.array(leaf)
    return binder.binding


def _spaced_base(array: Array, spacing: Spacing) -> tuple[tuple[arrays.Index, Affine], ...]:
    """A contiguous array of which one with this spacing could be a view: with a longer row before each gap."""
    step, base = 2 if spacing[-1][1] else 1, []
    for depth, (number, _) in reversed(list(enumerate(spacing))):
        has_gap = depth > 0 and spacing[depth - 1][1]
        base.append((arrays.axis(number) * step, array.shape[number] * step + int(has_gap)))
        step = 1
    return tuple(reversed(base))


class _Binder:
    def __init__(self, binding: Binding, sharing: Sharing) -> None:
        self.binding, self.arguments, self.labels = binding, binding.arguments, Namer()
        self.groups = {number: group for group in sharing for number in group[0]}
        self.bound: dict[int, Array] = {}
        shapes = [value.shape for value in binding.call.values if isinstance(value, np.ndarray)]
        largest = max(shapes, key=math.prod, default=())
        self.is_trial = math.prod(largest) < _TRIAL_ELEMENTS
        self.longest, self.rank = (
            max((extent for shape in shapes for extent in shape), default=0),
            max(map(len, shapes), default=1),
        )

    def number(self, leaf: Leaf) -> int:
        return next(number for number, other in enumerate(self.binding.call.leaves) if other is leaf)

    def meaning(self, given: Any, in_indices: bool) -> Meaning:
        if isinstance(given, tuple):
            return tuple.__new__(type(given), [self.meaning(item, in_indices) for item in given])
        if not isinstance(given, Leaf):
            return Static(given)
        return self.array(given) if isinstance(given.value, np.ndarray) else self._scalar(given, in_indices)

    def _typical(self, value: int, is_extent: bool) -> int:
        """The size that the schedule is planned for. A short axis beside a long one, as of coordinates, stays short."""
        if not self.is_trial or (is_extent and value <= _SHORT_AXIS < self.longest):
            return max(value, 1) if is_extent or value > _SHORT_AXIS else 32
        planned = round(_PLANNED_ELEMENTS ** (1 / max(self.rank, 1)))
        return max(value, planned * max(value, 1) // max(self.longest, 1) if is_extent else min(planned, 1000))

    def _size(self, label: str, value: int, source: SizeSource) -> Dimension:
        if value > MAX_INDEX:
            raise Refusal(f"it has an axis longer than the limit of {MAX_INDEX} elements")
        high = OPEN_LIMIT if value <= OPEN_LIMIT else MAX_INDEX
        low, typical = 0 if source.is_extent else -high, min(self._typical(value, source.is_extent), high)
        name = Dimension(self.labels(identifier(label)), low, high, typical)
        self.arguments.symbols[name], self.arguments.examples[name], self.binding.sizes[name] = (
            (low, high),
            value,
            source,
        )
        return name

    def array(self, leaf: Leaf) -> Array:
        number = self.number(leaf)
        members, is_same = self.groups.get(number, ((number,), True))
        if is_same and (first := next((self.bound[n] for n in members if n in self.bound), None)):
            return first
        shape = tuple(
            size(
                self._size(
                    f"{leaf.name}_{axis}",
                    extent,
                    SizeSource(f"x{number}->shape[{axis}]", f"x{number}.shape[{axis}]", True),
                )
            )
            for axis, extent in enumerate(leaf.value.shape)
        )
        array = (
            self.arguments.add_array(leaf.name, leaf.value.dtype, shape)
            if is_same
            else self._in_shared(leaf, shape, members)
        )
        if spacing := self.binding.call.spacings.get(leaf.path):
            array = replace(array, base=_spaced_base(array, spacing))
        self.bound[number], self.binding.wholes[array], self.binding.arrays[array.buffer] = array, number, list(members)
        return array

    def _in_shared(self, leaf: Leaf, shape: Sequence[int], members: Sequence[int]) -> Array:
        """An array as a place in memory that starts at the first of its group, with strides that only the run knows."""
        number, name, part = self.number(leaf), f"shared_{members[0]}", complexes.part_type(leaf.value.dtype)
        if name not in self.binding.shared:
            name = self.arguments.add(name, part, (size(Dimension("shared", 2, MAX_INDEX)),)).name
            self.binding.shared.add(name)

        def given(label: str, bytes_: str) -> arrays.Index:
            return self._buffer(f"{leaf.name}_{label}", DType.I64, f"({bytes_}) / {part.size}")

        place = given("offset", f"x{number}->data - x{members[0]}->data")
        for axis in range(len(shape)):
            stride = given(f"stride_{axis}", f"x{number}->strides[{axis}]")
            place = arrays.plus(place, arrays.times(arrays.axis(axis), stride))
        ends = range(2 if leaf.value.dtype.kind == "c" else 1)
        parts = (self.arguments.buffers[name].at(arrays.plus(place, affine(end))) for end in ends)
        return Array(tuple(parts), tuple(map(affine, shape)), True)

    def _buffer(self, name: str, dtype: DType, cpp: str) -> Load:
        buffer = self.arguments.add(name, dtype, ())
        self.arguments.scalars.add(buffer.name)
        self.binding.scalars[buffer.name] = f"{cpp_type(dtype)}({cpp})"
        return buffer.at()

    def _scalar(self, leaf: Leaf, in_indices: bool) -> Meaning:
        example, name = complexes.number(leaf.value), f"x{self.number(leaf)}"
        if isinstance(example, Complex):
            real, imag = (self._buffer(f"{leaf.name}_{x}", example.real.dtype, f"{name}_{x}") for x in ("real", "imag"))
            return Complex(real, imag, example.weak)
        kind = example.cases[0].kind
        if in_indices and kind.dtype.is_integer and abs(int(leaf.value)) <= OPEN_LIMIT:
            index = var(self._size(leaf.name, int(leaf.value), SizeSource(name, f"int({name})", False)))
            return Value((Case(cast(Position(index), kind.dtype), kind.weak, index),))
        return Value((Case(self._buffer(leaf.name, kind.dtype, name), kind.weak),))
