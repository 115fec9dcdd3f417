"""Arrays as formulas for their elements, so that slices, transposes and arithmetic cost nothing until they are stored.

With `#0` and `#1` for the positions along its axes, `A[1:, j].T * 2` is `A[#0 + 1, j] * 2`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, Max, affine, maximum, var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, Holds, Load, Position
from tilewright.frontend.nest import values
from tilewright.frontend.nest.complexes import Complex, Number
from tilewright.frontend.nest.wide_indices import in_64_bits
from tilewright.tree.nodes import Buffer

Index = Affine | Expr
"""A subscript. One that is not affine is an int64."""
Extents = tuple[Affine, ...]


def axis(number: int) -> Affine:
    """The position along an axis, in the formula of an element."""
    return var(f"#{number}")


def axes(count: int) -> list[Affine]:
    return [axis(number) for number in range(count)]


def moves(index: Index) -> bool:
    """Whether it differs from one element to another."""
    return any(name[0] == "#" for name in (index.variables if isinstance(index, Affine) else scalar.variables(index)))


def as_expression(index: Index) -> Expr:
    return values.position(index).cases[0].expr if isinstance(index, Affine) else index


@dataclass(frozen=True, slots=True)
class Array:
    parts: tuple[Expr, ...]
    """The formula of an element, or those of its real and imaginary parts."""
    shape: Extents
    """No extent is negative."""
    is_stored: bool = False
    """Whether it is memory of which writes are seen, as a view is. Each part is then a load."""
    is_read_only: bool = False
    base: tuple[tuple[Index, Affine], ...] = field(default=(), compare=False)
    """For each axis of the contiguous array that it is a view of: the subscript of an element, and the extent."""

    @staticmethod
    def of(buffer: Buffer, shape: Sequence[Affine | int], is_complex: bool = False) -> Array:
        """The start of a buffer. The parts of complex numbers are its last axis."""
        parts = (buffer.at(*axes(len(shape)), *end) for end in (((0,), (1,)) if is_complex else ((),)))
        return Array(tuple(parts), tuple(map(affine, shape)), True).as_contiguous()

    @staticmethod
    def computing(element: Number, shape: Extents) -> Array:
        parts = (element.real, element.imag) if isinstance(element, Complex) else (values.single(element).expr,)
        return Array(parts, shape)

    @property
    def is_complex(self) -> bool:
        return len(self.parts) == 2

    @property
    def dtype(self) -> np.dtype[Any]:
        part = self.parts[0].dtype
        return np.dtype(f"c{2 * part.size}") if self.is_complex else part.numpy

    @property
    def element(self) -> Number:
        return Complex(self.parts[0], self.parts[1]) if self.is_complex else values.typed(self.parts[0])

    @property
    def loads(self) -> list[Load]:
        return [load for part in self.parts for load in scalar.loads(part)]

    @property
    def buffer(self) -> str:
        """Where a stored array is."""
        first = self.parts[0]
        assert isinstance(first, Load)
        return first.buffer

    def at(self, indices: Sequence[Index], shape: Sequence[Affine] = ()) -> Array:
        """The array of `shape` whose elements are those at `indices`, which are written in its own axes."""
        places = {f"#{number}": index for number, index in enumerate(indices)}
        base = tuple((_substituted_index(index, places), extent) for index, extent in self.base if shape)
        return replace(self, parts=tuple(_substituted(x, places) for x in self.parts), shape=tuple(shape), base=base)

    def as_contiguous(self) -> Array:
        """The array as its own base."""
        return replace(self, base=tuple(zip(axes(len(self.shape)), self.shape, strict=True)))

    def row(self, index: Index) -> Array:
        return self.at([index, *axes(len(self.shape) - 1)], self.shape[1:])

    def transposed(self, order: Sequence[int]) -> Array:
        return self.at([axis(order.index(n)) for n in range(len(order))], [self.shape[n] for n in order])


def trips(extent: Affine) -> Affine:
    """The extent as the end of a loop from zero, which may as well be negative."""
    match extent.terms:
        case ((Max(parts), 1),) if not extent.offset and affine(0) in parts:
            return maximum(*(part for part in parts if part != affine(0)))
    return extent


def _substituted_index(index: Index, places: Mapping[str, Index]) -> Index:
    if isinstance(index, Expr):
        return _substituted(index, places)
    affines = {name: x for name, x in places.items() if isinstance(x, Affine)}
    others = {name: x for name, x in places.items() if isinstance(x, Expr)}

    def leaf(part: Expr) -> Expr:
        if not isinstance(part, Position):
            return part
        return others.get(part.index.variable or "") or as_expression(part.index.substitute(affines))

    return index.substitute(affines) if index.variables.isdisjoint(others) else scalar.rewrite(in_64_bits(index), leaf)


def _substituted(expr: Expr, places: Mapping[str, Index]) -> Expr:
    match expr:
        case Load(buffer, indices, dtype):
            return Load(buffer, tuple(_substituted_index(x, places) for x in indices), dtype)
        case Position(index, dtype):
            return scalar.cast(as_expression(_substituted_index(index, places)), dtype)
        case Holds(constraints):
            moved = (_substituted_index(x, places) for x in constraints)
            return functools.reduce(values.both, (scalar.holds(x) if isinstance(x, Affine) else x >= 0 for x in moved))
    return scalar.map_children(expr, lambda part: _substituted(part, places))


def product(extents: Sequence[Index]) -> Index:
    return functools.reduce(times, extents[1:], extents[0]) if extents else affine(1)


def times(a: Index, b: Index) -> Index:
    for factor, other in ((a, b), (b, a)):
        if isinstance(factor, Affine) and not factor.terms and (isinstance(other, Affine) or factor.offset == 1):
            return other * factor.offset if isinstance(other, Affine) else other
    return as_expression(a) * as_expression(b)


def plus(a: Index, b: Index) -> Index:
    if isinstance(a, Affine) and isinstance(b, Affine):
        return a + b
    return b if a == affine(0) else a if b == affine(0) else as_expression(a) + as_expression(b)


def as_value(index: Index) -> values.Value:
    """The Python integer."""
    return values.position(index) if isinstance(index, Affine) else values.typed(index, True)


def as_index(value: values.Value) -> Index:
    return values.convert(value, DType.I64) if value.index is None else value.index
