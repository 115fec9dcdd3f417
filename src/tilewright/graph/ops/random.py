"""Random numbers. Each is a function of the run's seed and its own position, so any schedule gives the same ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tilewright.core import scalar
from tilewright.core.dtypes import Array, DType, Shape
from tilewright.core.scalar import Const, Expr, Operand, Position, apply, cast, clamp, number
from tilewright.core.sizes import is_fixed
from tilewright.graph.nodes import Formulaic, TensorType, expect
from tilewright.graph.ops.routines import LibraryOperation, RoutineCall
from tilewright.tree.formula import Formula, axes_for, subscripts
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer

KEY = TensorType(DType.I32, (2,))
UNIFORM_BITS = 24
_NORMAL_BITS = 26

_seed: ContextVar[int] = ContextVar("seed", default=0)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Gives the evaluator and the interpreter what `tw_context.seed` gives the generated code."""
    token = _seed.set(seed)
    try:
        yield
    finally:
        _seed.reset(token)


@dataclass(frozen=True)
class Seed(LibraryOperation):
    """The seed of the run, as a key."""

    folds: ClassVar[bool] = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (KEY,)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return (np.array(divmod(_seed.get(), 1 << 32)[::-1], np.uint32).view(np.int32),)

    def call(self, *inputs: TensorType) -> RoutineCall:
        return RoutineCall("tw::read_seed", "random.h", (), takes_context=True)


@dataclass(frozen=True)
class Noise(Formulaic):
    """Random words, from a key. Each `stream` has its own, and each element is drawn by its row-major position."""

    shape: Shape
    stream: int
    input_names = ("key",)

    def element(self, position: Expr, key: Sequence[Expr]) -> Expr:
        return apply("threefry", position, self.stream, *key)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(inputs[0] == KEY, f"a key must be {KEY}, not {inputs[0]}")
        word = Operand(0, DType.I32)
        return (TensorType(self.element(word, (word, word)).dtype, self.shape),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        positions = np.arange(np.prod(self.shape, dtype=int), dtype=np.int32).reshape(self.shape)
        value = self.element(Operand(0, DType.I32), [Const(int(word), DType.I32) for word in inputs[0]])
        return (np.asarray(scalar.evaluate(value, lambda _: positions)),)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        axes = axes_for(self.shape)
        index = subscripts(axes)
        if is_fixed(self.shape[1:]):
            position = cast(Position(Layout.ordered(self.shape).address(index)), DType.I32)
        else:
            position = cast(Position(index[0]), DType.I32)
            for subscript, extent in zip(index[1:], self.shape[1:], strict=True):
                position = position * number(extent, DType.I32) + cast(Position(subscript), DType.I32)
        return Formula.of(axes, self.element(position, (inputs[0].at(0), inputs[0].at(1))))


@dataclass(frozen=True)
class Uniform(Noise):
    """Floats from `low` up to but without `high`."""

    dtype: DType = DType.F32
    low: float = 0
    high: float = 1

    def element(self, position: Expr, key: Sequence[Expr]) -> Expr:
        steps = super().element(position, key) & ((1 << UNIFORM_BITS) - 1)
        value = _scaled(steps, UNIFORM_BITS, self.low, self.high - self.low, self.dtype.arithmetic)
        with np.errstate(over="ignore"):
            low, high = np.array([self.low, self.high], self.dtype.numpy)
        return cast(clamp(value, *sorted([float(low), float(np.nextafter(high, low))])), self.dtype)


@dataclass(frozen=True)
class Normal(Noise):
    dtype: DType = DType.F32
    mean: float = 0
    deviation: float = 1

    def element(self, position: Expr, key: Sequence[Expr]) -> Expr:
        steps = apply("box_muller", super().element(position, key), super().element(~position, key))
        return cast(_scaled(steps, _NORMAL_BITS, self.mean, self.deviation, self.dtype.arithmetic), self.dtype)


def _scaled(steps: Expr, fraction_bits: int, offset: float, scale: float, dtype: DType) -> Expr:
    """`offset + scale * steps / 2**fraction_bits`. The only product before a sum is exact, so fusing changes no bit."""
    if abs(scale) <= abs(offset) * 2.0**-64:
        return Const(offset, dtype)
    value = cast(steps, dtype) * 2.0**-fraction_bits
    if offset:
        value += offset / scale
    # Half of a span fits the type even where the span does not.
    if abs(scale) > float(np.finfo(dtype.numpy).max):
        value, scale = value * 2, scale / 2
    return value if scale == 1 else value * scale
