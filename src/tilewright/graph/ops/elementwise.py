"""Elementwise operations: any scalar expression, with NumPy's broadcasting."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine
from tilewright.core.dtypes import Array, Shape, format_shape
from tilewright.core.scalar import Expr, Load, Operand
from tilewright.core.sizes import Size, same
from tilewright.graph.nodes import Formulaic, TensorType, expect, expect_same
from tilewright.tree.formula import Formula, axes_for, subscripts
from tilewright.tree.nodes import Buffer


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    listed = list(shapes)
    result = [1] * max(map(len, listed), default=0)
    for shape in listed:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                # The importer has stretched any run-time size that is to be broadcast, so the two must be equal.
                mismatch = f"the shapes {' and '.join(map(format_shape, listed))} do not broadcast"
                expect(same(extent, result[axis]), mismatch)
                result[axis] = result[axis] if isinstance(extent, Size) else extent
    return tuple(result)


def expect_broadcast(shapes: Iterable[Shape], shape: Shape, message: str) -> None:
    """Checks that each of `shapes` broadcasts to `shape`."""
    expect_same(broadcast_shapes([shape, *shapes]), shape, message)


def broadcast_load(buffer: Buffer, index: Sequence[Affine]) -> Load:
    trailing = index[len(index) - len(buffer.shape) :]
    return buffer.at(*(affine(0) if extent == 1 else i for i, extent in zip(trailing, buffer.shape, strict=True)))


@dataclass(frozen=True)
class Elementwise(Formulaic):
    expr: Expr

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        for part in scalar.walk(self.expr):
            if isinstance(part, Operand):
                given = inputs[part.position].dtype
                expect(given is part.dtype, f"operand {part.position} is {given}, not {part.dtype}")
        return (TensorType(self.expr.dtype, broadcast_shapes(tensor.shape for tensor in inputs)),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        def leaf(operand: Expr) -> Array:
            assert isinstance(operand, Operand)
            return inputs[operand.position]

        return (np.broadcast_to(scalar.evaluate(self.expr, leaf), broadcast_shapes(x.shape for x in inputs)),)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        axes = axes_for(output.shape)
        elements = [broadcast_load(buffer, subscripts(axes)) for buffer in inputs]
        value = scalar.rewrite(self.expr, lambda part: elements[part.position] if isinstance(part, Operand) else part)
        return Formula.of(axes, value)
