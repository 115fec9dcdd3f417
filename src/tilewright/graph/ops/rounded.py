"""Activations that are rounded to 8 bits as a model runs, and their products with weights of 4 or 8 bits.

Both operands are cut into blocks of 32 along the sum, each with a scale. A block is stored in 32-bit words, of which
word `i` of `count` holds the entries `i`, `i + count`, `i + 2 * count` and so on. Vectors can then pack them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tilewright.core.affine import var
from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Const, Expr, Position, apply, cast
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Formulaic, TensorType, Value, expect
from tilewright.graph.ops.composites import Composite
from tilewright.graph.ops.packed import Unpack
from tilewright.graph.ops.reductions import Contract
from tilewright.tree.formula import Formula, Reduction, subscripts
from tilewright.tree.nodes import Buffer

BLOCK = 32
_WORDS = BLOCK // 4
_LARGEST = np.float32(127)
_LEAST_PEAK = np.float32(2.0**-100)
"""A block of smaller values gets this one's scale, whose inverse is finite."""


@dataclass(frozen=True)
class RoundBlocks(Composite):
    """Rounds each block along the last axis to whole multiples of its largest magnitude over 127."""

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(inputs[0].dtype is DType.F32 and inputs[0].shape[-1] % BLOCK == 0, "it takes whole blocks of float32")
        return (inputs[0],)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        blocks = inputs[0].reshape(-1, BLOCK)
        peak = np.maximum(np.abs(blocks).max(-1, keepdims=True), _LEAST_PEAK)
        with np.errstate(all="ignore"):
            return ((np.rint(blocks * (_LARGEST / peak)) * (peak / _LARGEST)).reshape(inputs[0].shape),)

    def expand(self, builder: Builder, *inputs: Value) -> tuple[Value, ...]:
        steps, peak = _steps(builder, inputs[0])
        return (builder.reshape(builder.map(lambda q, peak: q * (peak / 127), steps, peak), inputs[0].shape),)


def _steps(builder: Builder, x: Value) -> tuple[Value, Value]:
    """`[..., blocks, 32]` of whole numbers, and each block's largest magnitude."""
    blocks = builder.reshape(x, (*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK))
    largest = builder.reduce("max", builder.apply("abs", blocks), [blocks.rank - 1])
    peak = builder.named(builder.map(lambda most: apply("max", most, float(_LEAST_PEAK)), largest), "peak")
    return builder.map(lambda x, peak: apply("round", x * (127 / peak)), blocks, peak), peak


def rounded_operands(builder: Builder, x: Value) -> tuple[Value, Value, Value]:
    """What `RoundedProduct` takes for `RoundBlocks(x)`: the words, and each block's peak and sum."""
    steps, peak = _steps(builder, x)
    last = steps.rank - 1
    steps = builder.named(builder.cast(steps, DType.I32), "steps")

    def word(*parts: Expr) -> Expr:
        moved = (apply("shift_left", part & 255, 8 * place) for place, part in enumerate(parts[1:], 1))
        return sum(moved, parts[0] & 255)

    parts = (builder.part(steps, last, first, _WORDS) for first in range(0, BLOCK, _WORDS))
    words = builder.named(builder.map(word, *parts), "bytes")
    total = builder.map(lambda n, peak: cast(n, DType.F32) * peak, builder.reduce("add", steps, [last]), peak)
    return words, peak, builder.named(total, "total")


def interleave(values: Array, bits: int) -> Array:
    """Packs `[rows, columns]` of bytes or nibbles into the words of `UnpackWords`."""
    fields = values.view(np.uint8).reshape(-1, BLOCK // bits, bits, values.shape[1])
    words = np.zeros((len(fields), *fields.shape[2:]), np.uint32)
    for place in range(BLOCK // bits):
        words |= fields[:, place].astype(np.uint32) << np.uint32(bits * place)
    return words.view(np.int32).reshape(-1, values.shape[1])


@dataclass(frozen=True)
class UnpackWords(Formulaic):
    """As `Unpack`, from blocks of words that hold signed bytes, or nibbles of 0 to 15."""

    folds: ClassVar[bool] = False
    block: int
    """The rows that share a scale."""
    bits: int
    input_names = Unpack.input_names

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(DType.F32, (inputs[0].shape[0] * BLOCK // self.bits, inputs[0].shape[1])),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        words, columns = inputs[0], inputs[0].shape[1]
        shifts = np.arange(0, 32, self.bits, dtype=np.int32)[:, None, None]
        fields = words.reshape(len(words) // self.bits, 1, self.bits, columns) >> shifts & (1 << self.bits) - 1
        return Unpack(self.block).evaluate(fields.astype(np.int8).reshape(-1 if columns else 0, columns), *inputs[1:])

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        (words, *parameters), k, n = inputs, var("k"), var("n")
        shift = cast(Position(k % BLOCK // self.bits * self.bits), DType.I32)
        field = apply("shift_right", words.at(k // BLOCK * self.bits + k % self.bits, n), shift)
        value = cast(field & 15 if self.bits == 4 else cast(field, DType.I8), DType.F32)
        scale, *zero = (cast(x.at(k // self.block, n), DType.F32) for x in parameters)
        return Formula.of(tuple(zip("kn", output.shape, strict=True)), (value - zero[0] if zero else value) * scale)


@dataclass(frozen=True)
class RoundedProduct(Contract):
    """`RoundBlocks(rows) @ UnpackWords(...)`, with each block's sum in integers. It takes `rounded_operands`."""

    unpack: UnpackWords = UnpackWords(BLOCK, 8)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(DType.F32, (*inputs[0].shape[:-2], inputs[3].shape[1])),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        words, peak = inputs[:2]
        steps = np.concatenate([(words >> shift).astype(np.int8) for shift in range(0, 32, 8)], -1)
        rows = (steps * (peak / _LARGEST)).reshape(*words.shape[:-2], words.shape[-2] * BLOCK)
        return super().evaluate(rows, *self.unpack.evaluate(*inputs[3:]))

    def macs(self, *inputs: TensorType) -> int:
        return inputs[0].size * 4 * inputs[3].shape[1]

    def roles(self, count: int) -> tuple[str, ...]:
        return "bytes", "peak", "total", *self.unpack.roles(count - 3)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        (words, peak, total, stored, *parameters), block, n = inputs, var("block"), var("n")
        axes, bits = tuple(zip(self.result, output.shape, strict=True)), self.unpack.bits
        place = (*subscripts(axes[:-1]), block)
        dot: Expr = Const(0, DType.I32)
        for i in range(bits):
            given = (words.at(*place, j) for j in range(i, _WORDS, bits))
            dot = apply("dot_bytes" if bits == 8 else "dot_nibbles", dot, stored.at(block * bits + i, n), *given)
        scale, *zero = (cast(x.at(block * BLOCK // self.unpack.block, n), DType.F32) for x in parameters)
        term = cast(dot if bits == 8 else apply("nibble_total", dot), DType.F32) * peak.at(*place, 0)
        term = term - zero[0] * total.at(*place, 0) if zero else term
        reduction = Reduction("add", (("block", words.shape[-2]),), term * scale)
        return Formula.of(axes, reduction.result * (1 / 127), reduction)
