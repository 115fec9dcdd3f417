"""A formula gives each element of one tensor. Fusion composes formulas, and `nest` gives one its plain loops.

for n, k, h, w:
    sum = 0
    for c, r, s:
        sum += input[n, c, h + r, w + s] * kernel[k, c, r, s]
    output[n, k, h, w] = max(sum + bias[k], 0)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.core.affine import Affine, var
from tilewright.core.diagnostics import Origins
from tilewright.core.dtypes import DType, Shape
from tilewright.core.intervals import Interval, interval
from tilewright.core.scalar import Const, Expr, Load
from tilewright.core.sizes import bound, is_fixed, size, symbols_of
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, FloatMode, Loop, Node, Scope, nest
from tilewright.tree.regions import span

Axes = tuple[tuple[str, int], ...]
"""Loop names with their extents, which may be run-time sizes."""

_ACCUMULATORS = {"add": "sum", "mul": "product", "max": "largest", "min": "least"}


def identity(combiner: str, dtype: DType) -> Const:
    return Const({"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest}[combiner], dtype)


def axes_for(shape: Shape) -> Axes:
    letters = "ijklmnpq"
    return tuple((letters[p] if len(shape) <= len(letters) else f"i{p}", extent) for p, extent in enumerate(shape))


def subscripts(axes: Axes) -> tuple[Affine, ...]:
    return tuple(var(name) for name, _ in axes)


def ranges_of(axes: Axes) -> dict[str, Interval]:
    return {name: (0, bound(extent) - 1) for name, extent in axes}


def loops_over(axes: Axes) -> tuple[Loop, ...]:
    return tuple(Loop.over(name, extent) for name, extent in axes)


@dataclass(frozen=True, slots=True)
class Reduction:
    combiner: str
    """`add`, `mul`, `max` or `min`."""
    axes: Axes
    term: Expr

    @property
    def result(self) -> Load:
        """How a formula's value refers to the finished reduction."""
        return Load(_ACCUMULATORS[self.combiner], (), self.term.dtype)


@dataclass(frozen=True, slots=True)
class Formula:
    """`output[indices] = value` for every point of `axes`. Each element is written once."""

    axes: Axes
    indices: tuple[Affine, ...]
    value: Expr
    reduction: Reduction | None = None

    @staticmethod
    def of(axes: Sequence[tuple[str, int]], value: Expr, reduction: Reduction | None = None) -> Formula:
        """The usual case, with one loop for each axis of the output."""
        return Formula(tuple(axes), subscripts(tuple(axes)), value, reduction)

    @property
    def all_axes(self) -> Axes:
        """The loops over the output, and then those of the reduction."""
        return self.axes + (self.reduction.axes if self.reduction else ())

    @property
    def ranges(self) -> dict[str, Interval]:
        return ranges_of(self.all_axes)

    @property
    def extents(self) -> dict[str, int]:
        """The extents of the loops over the output, at the largest sizes."""
        return {name: bound(extent) for name, extent in self.axes}

    def reach(self, index: Affine) -> Interval:
        """The least and the greatest value of a subscript. Unlike with `ranges`, they follow run-time sizes."""
        moving = tuple(axis for axis in self.all_axes if axis[0] in index.variables)
        if is_fixed(extent for _, extent in moving) and not symbols_of([index]):
            return interval(index, self.ranges)
        ends = span(index, loops_over(moving))
        return size(ends.first), size(ends.last)

    def nest(self, output: Buffer, label: str = "", mode: FloatMode = "fast", origin: Origins = ()) -> Node:
        def assign(target: Load, value: Expr, combiner: str = "") -> Assign:
            return Assign(target, value, combiner, label or output.name, float_mode=mode, origin=origin)

        body: Node = replace(assign(output.at(*self.indices), self.value), injective=True)
        if reduction := self.reduction:
            result = reduction.result
            start = assign(result, identity(reduction.combiner, result.dtype))
            steps = nest(loops_over(reduction.axes), assign(result, reduction.term, reduction.combiner))
            body = Scope((start, steps, body), (Buffer(result.buffer, result.dtype, (), level=REGISTERS),))
        return nest(loops_over(self.axes), body)
