"""Layouts: where each element of a buffer is stored.

A layout is an index map from a buffer's axes `d0, d1, ...` to those of a dense row-major array. Channels-last is
`(d0, d2, d3, d1)`, blocks of 32 channels are `(d0, d1 // 32, d2, d3, d1 % 32)`, and a line buffer has `d2 % 3`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.affine import Affine, FloorDiv, Mod, total, var
from tilewright.core.dtypes import Array, Shape
from tilewright.core.intervals import interval
from tilewright.core.scalar import Expr, apply
from tilewright.core.sizes import bound, largest_shape

_PACKED_AT_ONCE = 1 << 18


@functools.cache
def axis(position: int) -> Affine:
    return var(f"d{position}")


def _boxes(shape: Shape) -> list[tuple[slice, ...]]:
    """Cuts an array into parts whose addresses, at eight bytes each, fit in a cache."""
    if math.prod(shape) <= _PACKED_AT_ONCE:
        return [(slice(None),) * len(shape)]
    step = max(_PACKED_AT_ONCE // math.prod(shape[1:]), 1)
    inner = _boxes(shape[1:])
    return [(slice(start, start + step), *box) for start in range(0, shape[0], step) for box in inner]


def _digit_of(index: Affine) -> str | None:
    """The axis, if the index is that axis itself, its block, or its place in a block."""
    match index:
        case Affine(((FloorDiv(value) | Mod(value), 1),), 0):
            return value.variable
    return index.variable


def _chosen(index: Affine, subscripts: Mapping[str, Affine | Expr]) -> Expr:
    chosen, ((atom, _),) = subscripts[_digit_of(index) or ""], index.terms
    assert isinstance(chosen, Expr)
    # A subscript is never negative, so division need not round down.
    if isinstance(atom, FloorDiv | Mod):
        return apply("div" if isinstance(atom, FloorDiv) else "fmod", chosen, atom.divisor)
    return chosen


@dataclass(frozen=True, slots=True)
class Layout:
    indices: tuple[Affine, ...]
    shape: Shape
    """The shape of the stored array. It may be larger than the elements need, for whole blocks or to skew cache sets.

    It has room for the largest run-time sizes, so strides are constants.
    """

    @staticmethod
    def of(shape: Shape, indices: Sequence[Affine]) -> Layout:
        """The smallest array that holds a buffer of `shape` under the index map."""
        ranges = {f"d{position}": (0, max(extent, 1) - 1) for position, extent in enumerate(largest_shape(shape))}
        stored = tuple(interval(index, ranges)[1] + 1 if 0 not in shape else 0 for index in indices)
        return Layout(tuple(indices), stored)

    @staticmethod
    def ordered(shape: Shape, order: Sequence[int] | None = None) -> Layout:
        """Dense, with the axes stored in `order`, outermost first. The default is row-major."""
        positions = range(len(shape)) if order is None else order
        return Layout(tuple(map(axis, positions)), tuple(bound(shape[position]) for position in positions))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> Shape:
        return tuple(math.prod(self.shape[position + 1 :]) for position in range(len(self.shape)))

    def locate(self, indices: Sequence[Affine | Expr]) -> tuple[Affine | Expr, ...]:
        """The subscripts in the stored array. One that depends on data needs its axis whole, or in blocks."""
        named = {f"d{position}": index for position, index in enumerate(indices)}
        static = {name: index for name, index in named.items() if isinstance(index, Affine)}
        if len(static) == len(named):
            return tuple(
                named[name] if (name := index.variable) else index.substitute(static) for index in self.indices
            )
        if not self.can_locate(indices):
            raise ValueError("a subscript that depends on data selects from an axis that is mixed with others")
        return tuple(x.substitute(static) if x.variables <= static.keys() else _chosen(x, named) for x in self.indices)

    def can_locate(self, indices: Sequence[Affine | Expr]) -> bool:
        chosen = {f"d{position}" for position, index in enumerate(indices) if not isinstance(index, Affine)}
        return all(_digit_of(stored) or stored.variables.isdisjoint(chosen) for stored in self.indices)

    def address(self, indices: Sequence[Affine | Expr]) -> Affine:
        """The offset in elements, with each data-dependent subscript taken as zero."""
        located = zip(self.locate(indices), self.strides, strict=True)
        return total(index * stride for index, stride in located if isinstance(index, Affine))

    def pack(self, values: Array) -> Array:
        """The stored array for `values`, with zeros where no element falls."""
        if (order := self._digit_order(values.shape)) is not None:
            digits = values.reshape([self.shape[position] for position in order])
            return np.ascontiguousarray(digits.transpose([*np.argsort(order)])).reshape(self.shape)
        stored = np.zeros(self.size, values.dtype)
        for box in _boxes(values.shape):
            stored[self._addresses(values.shape, box)] = values[box]
        return stored.reshape(self.shape)

    def _digit_order(self, shape: Shape) -> list[int] | None:
        """If the layout only splits axes evenly and permutes the parts: the order of the stored axes that undoes it."""
        if self.size != math.prod(shape) or not self.size or any(len(x.variables) != 1 for x in self.indices):
            return None
        grid = {f"d{position}": steps for position, steps in enumerate(np.indices(shape, sparse=True))}
        digits = [index.evaluate(grid) for index in self.indices]
        axes = [int(min(index.variables)[1:]) for index in self.indices]
        # The later that a digit first changes, the more significant it is.
        order = sorted(range(len(digits)), key=lambda p: (axes[p], -np.argmax(digits[p] != 0)))
        for position, steps in enumerate(grid.values()):
            own = [p for p in order if axes[p] == position]
            if np.any(steps != functools.reduce(lambda joined, p: joined * self.shape[p] + digits[p], own, 0)):
                return None
        return order

    def unpack(self, stored: Array, shape: Shape) -> Array:
        return np.asarray(stored.reshape(-1)[self._addresses(shape)])

    def _addresses(self, shape: Shape, box: Sequence[slice] = ()) -> Array:
        ranges = [np.arange(extent)[box[position] if box else slice(None)] for position, extent in enumerate(shape)]
        grid = {f"d{position}": steps for position, steps in enumerate(np.ix_(*ranges))}
        # Summing axis by axis keeps all but the last sum small.
        parts = sorted(zip(self.indices, self.strides, strict=True), key=lambda part: sorted(part[0].variables))
        return np.broadcast_to(
            sum((index.evaluate(grid) * stride for index, stride in parts), 0), tuple(map(len, ranges))
        )

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.indices))})"
