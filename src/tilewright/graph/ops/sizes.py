"""Operations that pass between run-time sizes and tensors."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tilewright.core.affine import var
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, DType, Shape
from tilewright.core.scalar import Position, cast, holds, number, select
from tilewright.core.sizes import Condition, Dimension, dimensions_of
from tilewright.graph.nodes import Formulaic, Operation, TensorType, expect
from tilewright.tree.formula import Formula, axes_for, subscripts
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer

actual_sizes: ContextVar[dict[str, int]] = ContextVar("actual_sizes")
"""The value of each dimension while a graph is evaluated."""

_DONE = TensorType(DType.BOOL, ())


@dataclass(frozen=True)
class Sizes(Formulaic):
    """A small tensor whose `entries` are numbers and run-time sizes."""

    entries: tuple[int, ...]
    shape: Shape
    dtype: DType = DType.I64

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.dtype, self.shape),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return (np.array(self.entries).astype(self.dtype.numpy).reshape(self.shape),)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        axes = axes_for(self.shape)
        place, value = Layout.ordered(self.shape).address(subscripts(axes)), number(self.entries[-1], self.dtype)
        for position, entry in reversed(list(enumerate(self.entries[:-1]))):
            value = select(holds(position - place), number(entry, self.dtype), value)
        return Formula.of(axes, value)


@dataclass(frozen=True)
class Positions(Formulaic):
    """0, 1, 2 and so on along `axis`. The other axes have one entry."""

    shape: Shape
    axis: int = 0
    dtype: DType = DType.I64

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.dtype, self.shape),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return (np.arange(self.shape[self.axis]).astype(self.dtype.numpy).reshape(self.shape),)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        axes = axes_for(self.shape)
        return Formula.of(axes, cast(Position(var(axes[self.axis][0])), self.dtype))


@dataclass(frozen=True)
class Expect(Operation):
    """Ends the run with `message` unless the sizes meet a condition. Later nodes rely on that."""

    has_effect: ClassVar[bool] = True
    condition: Condition
    message: str

    @property
    def is_known_at_entry(self) -> bool:
        return not any(x.measured for x in dimensions_of([self.condition.value]))

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (_DONE,)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        if not self.condition.holds(sizes := actual_sizes.get()):
            given = " and ".join(f"{x.label} is {sizes[x]}" for x in dimensions_of([self.condition.value]))
            raise TilewrightError(f"{self.message} when {given}", remedy=f"The model needs {self.condition}.")
        return (np.array(True),)


@dataclass(frozen=True)
class Measure(Operation):
    """Gives `dimension` the value of an int64 scalar, or ends the run if that is outside its range."""

    has_effect: ClassVar[bool] = True
    folds: ClassVar[bool] = False
    dimension: Dimension

    @property
    def message(self) -> str:
        name = self.dimension
        return f"the size {name.label!r}, which depends on data, is outside its range of {name.low} to {name.high}"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(inputs[0] == TensorType(DType.I64, ()), f"a size must be an int64 scalar, not {inputs[0]}")
        return (_DONE,)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        if not self.dimension.low <= int(inputs[0]) <= self.dimension.high:
            raise TilewrightError(self.message, remedy=f"It is {int(inputs[0])}.")
        actual_sizes.get()[self.dimension] = int(inputs[0])
        return (np.array(True),)
