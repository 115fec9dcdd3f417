"""Reads and writes at subscripts that are data, and the run-time check that keeps them in bounds.

`Gather` and `Scatter` share one description. For each axis of the data, `axes` has either the axis of the result (or
of the updates) that runs along it, or None, which takes its subscripts from the next index tensor. Index tensors
broadcast to the result (or the updates), and must be within bounds: see `Builder.checked_indices`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, DType, Shape
from tilewright.core.scalar import Load
from tilewright.graph.nodes import Formulaic, Procedural, TensorType, expect
from tilewright.graph.ops.elementwise import broadcast_load, expect_broadcast
from tilewright.graph.ops.reductions import COMBINERS
from tilewright.tree.formula import Formula, axes_for, loops_over, subscripts
from tilewright.tree.nodes import Assign, Buffer, Node, Require, Scope, nest

AxisSources = tuple[int | None, ...]


def _check(axes: AxisSources, shape: Shape, data: TensorType, indices: Sequence[TensorType]) -> None:
    expect(len(axes) == len(data.shape) and axes.count(None) == len(indices), f"the subscripts do not fit {data}")
    expect(all(index.dtype.is_integer for index in indices), "indices must be integers")
    expect_broadcast((x.shape for x in indices), shape, f"the indices do not fit {list(shape)}")
    for axis, extent in zip(axes, data.shape, strict=True):
        expect(axis is None or shape[axis] <= extent, f"{list(shape)} reaches beyond {data}")


def _numpy_subscripts(axes: AxisSources, shape: Shape, indices: Sequence[Array]) -> tuple[Array, ...]:
    grid, pending = np.indices(shape, sparse=True), iter(indices)
    return tuple(np.broadcast_to(next(pending) if axis is None else grid[axis], shape) for axis in axes)


def _element(axes: AxisSources, shape: Shape, data: Buffer, indices: Sequence[Buffer]) -> Load:
    index, pending = subscripts(axes_for(shape)), iter(indices)
    return data.at(*(broadcast_load(next(pending), index) if axis is None else index[axis] for axis in axes))


def _copy(source: Buffer, target: Buffer) -> Node:
    axes = axes_for(source.shape)
    return Formula.of(axes, source.at(*subscripts(axes))).nest(target)


@dataclass(frozen=True)
class Gather(Formulaic):
    """Takes the data and then the index tensors."""

    axes: AxisSources
    shape: Shape
    input_names = ("table", "indices")

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        _check(self.axes, self.shape, inputs[0], inputs[1:])
        return (TensorType(inputs[0].dtype, self.shape),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return (np.broadcast_to(inputs[0][_numpy_subscripts(self.axes, self.shape, inputs[1:])], self.shape),)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        return Formula.of(axes_for(self.shape), _element(self.axes, self.shape, inputs[0], inputs[1:]))


@dataclass(frozen=True)
class Scatter(Procedural):
    """Takes the data, the updates and then the index tensors. Updates apply in row-major order."""

    axes: AxisSources
    combiner: str = ""
    input_names = ("input", "updates", "indices")

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(inputs[0].dtype is inputs[1].dtype, f"{inputs[0]} cannot be updated with {inputs[1]}")
        _check(self.axes, inputs[1].shape, inputs[0], inputs[2:])
        return (inputs[0],)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        result, updates = np.array(inputs[0]), inputs[1].reshape(-1)
        where = tuple(index.reshape(-1) for index in _numpy_subscripts(self.axes, inputs[1].shape, inputs[2:]))
        if self.combiner:
            with np.errstate(all="ignore"):
                COMBINERS[self.combiner].at(result, where, updates)
        else:
            result[where] = updates
        return (result,)

    def statements(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Node:
        updates, axes = inputs[1], axes_for(inputs[1].shape)
        target = _element(self.axes, updates.shape, outputs[0], inputs[2:])
        update = Assign(target, updates.at(*subscripts(axes)), self.combiner, float_mode="exact")
        return Scope((_copy(inputs[0], outputs[0]), nest(loops_over(axes), update)))


@dataclass(frozen=True)
class Check(Procedural):
    """Passes on its first input if all of its second is true, and otherwise ends the run with `message`."""

    message: str
    input_names = "input", "valid"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(inputs[1].dtype is DType.BOOL, "the condition must be bool")
        return (inputs[0],)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        if not inputs[1].all():
            raise TilewrightError(self.message)
        return (inputs[0],)

    def statements(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Node:
        axes = axes_for(inputs[1].shape)
        checks = nest(loops_over(axes), Require(inputs[1].at(*subscripts(axes)), self.message))
        return Scope((checks, _copy(inputs[0], outputs[0])))
