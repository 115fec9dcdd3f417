"""Matrices of weights that are stored in fewer bits than they are computed with, and the products that read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

import numpy as np

from tilewright.core.affine import Affine, var
from tilewright.core.dtypes import Array, DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Expr, Position, apply, cast, holds, select
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Formulaic, TensorType, Value, expect
from tilewright.graph.ops.composites import Composite
from tilewright.graph.ops.reductions import Contract
from tilewright.tree.formula import Formula, Reduction, subscripts
from tilewright.tree.nodes import Buffer

NIBBLES = 8
"""How many nibbles a word holds."""
_NIBBLES_IN_PLACE = 4
T = TypeVar("T")
_ROWS_IN_A_WORD = {DType.I32: NIBBLES, DType.F32: 2}


def pack_nibbles(values: Array) -> Array:
    """Packs `[rows, columns]` of 0 to 15 into `[rows / 8, columns]` of int32, with the first row in the lowest bits."""
    rows = values.astype(np.uint8, copy=False).reshape(-1, NIBBLES // 2, 2, values.shape[1])
    pairs = np.ascontiguousarray(np.moveaxis(rows[:, :, 0] | (rows[:, :, 1] << 4), 1, 2))
    return pairs.view("<i4")[..., 0].astype(np.int32, copy=False)


def unpack_nibbles(words: Array) -> Array:
    shifts = np.arange(0, 32, 4, dtype=np.int32)[:, None]
    return ((words[:, None] >> shifts).astype(np.int8) & 15).reshape(len(words) * NIBBLES, words.shape[1])


def pack_halves(values: Array) -> Array:
    """Packs finite float32 values that bfloat16 holds, two rows to a word, with the first row in the low bits."""
    bits = values.view(np.uint32)
    words: Array = np.right_shift(bits[0::2], 16, order="C")
    words |= bits[1::2]
    return words.view(np.float32)


@dataclass(frozen=True)
class Unpack(Formulaic):
    """The float32 matrix `[rows, columns]` that its inputs stand for.

    It takes one matrix of float16, or of float32 words that each hold two rows of bfloat16. Or else it takes `q`, a
    scale and optionally a zero point, for `(q - zero) * scale`. Those two have a row for each `block` rows. `q` is
    int8, or int32 words that each hold eight rows of 0 to 15.
    """

    folds: ClassVar[bool] = False
    block: int = 0
    input_names = ("weight", "weight_scale", "weight_zero")

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(all(len(x.shape) == 2 for x in inputs), "packed weights are matrices")
        rows, columns = inputs[0].shape[0] * _ROWS_IN_A_WORD.get(inputs[0].dtype, 1), inputs[0].shape[1]
        fits = all(x.shape[0] * self.block == rows and x.shape[1] == columns for x in inputs[1:])
        expect(fits, f"the scales do not fit {rows} rows in blocks of {self.block}")
        return (TensorType(DType.F32, (rows, columns)),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        values, *parameters = inputs
        if values.dtype == np.int32:
            values = unpack_nibbles(values)
        if values.dtype == np.float32:
            halves = [FUNCTIONS[name].evaluate(values) for name in ("low_half", "high_half")]
            return (np.stack(halves, 1).reshape(2 * len(values), values.shape[1]),)
        if not parameters:
            return (values.astype(np.float32),)
        scale, *zero = (x.astype(np.float32)[:, None] for x in parameters)
        blocks = values.astype(np.float32).reshape(len(scale), self.block, scale.shape[-1])
        return (((blocks - zero[0] if zero else blocks) * scale).reshape(len(scale) * self.block, scale.shape[-1]),)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        (stored, *parameters), k, n = inputs, var("k"), var("n")
        value = _stored_element(stored, k, n)
        if parameters:
            scale, *zero = (cast(x.at(k // self.block, n), DType.F32) for x in parameters)
            value = (value - zero[0] if zero else value) * scale
        return Formula.of(tuple(zip("kn", output.shape, strict=True)), value)


def _stored_element(stored: Buffer, row: Affine, column: Affine) -> Expr:
    if stored.dtype is DType.F32:
        pair = stored.at(row // 2, column)
        return select(holds(row % 2 - 1), apply("high_half", pair), apply("low_half", pair))
    if stored.dtype is not DType.I32:
        return cast(stored.at(row, column), DType.F32)
    word: Expr = stored.at(row // NIBBLES, column)
    shift = row % NIBBLES * 4
    if shift.terms or shift.offset:
        word = apply("shift_right", word, cast(Position(shift), DType.I32) if shift.terms else shift.offset)
    return cast(word & 15, DType.F32)


def _product_type(rows: TensorType, unpack: Unpack, packed: Sequence[TensorType]) -> tuple[TensorType, ...]:
    return (TensorType(DType.F32, (*rows.shape[:-1], unpack.infer(*packed)[0].shape[1])),)


def _group(unpack: Unpack, stored: DType, depth: int, parameters: int) -> int:
    """How many products are summed as they are stored, before that sum is scaled."""
    if parameters and (unpack.block < depth or parameters > 1):
        return math.gcd(unpack.block, NIBBLES)
    return _ROWS_IN_A_WORD.get(stored, 1)


def _nibble_weights(depth: int) -> Array:
    return np.float32(16) ** -(np.arange(depth, dtype=np.float32) % _NIBBLES_IN_PLACE)


def packed_operands(builder: Builder, rows: Value, unpack: Unpack, parts: Sequence[Value]) -> tuple[Value, ...]:
    """What `PackedProduct` takes for these rows: themselves, and for weights with a zero point, each group's sum."""
    depth, operands = rows.shape[-1], [rows]
    if parts[0].dtype is DType.I32:
        operands = [builder.named(builder.apply("mul", rows, builder.constant(_nibble_weights(depth))), "scaled")]
    if len(parts) == 3:
        group = _group(unpack, parts[0].dtype, depth, 2)
        groups = builder.reshape(rows, (*rows.shape[:-1], depth // group, group))
        operands.append(builder.named(builder.reduce("add", groups, [rows.rank], keep=False), "total"))
    return tuple(operands)


@dataclass(frozen=True)
class PackedProduct(Contract):
    """`rows @ Unpack(...)`, which widens each weight where it is used. That suits few rows, and reorders the sum.

    It takes `packed_operands`, and then the stored parts. A nibble is masked where it lies in its half of a word,
    which multiplies it by a power of 16, and the rows have been divided by the same.
    """

    unpack: Unpack = field(default_factory=Unpack)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return _product_type(inputs[0], self.unpack, _stored_parts(inputs))

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        rows, parts = inputs[0], _stored_parts(inputs)
        rows = rows / _nibble_weights(rows.shape[-1]) if parts[0].dtype == np.int32 else rows
        return super().evaluate(rows, *self.unpack.evaluate(*parts))

    def macs(self, *inputs: TensorType) -> int:
        return inputs[0].size * inputs[-1].shape[1]

    def roles(self, count: int) -> tuple[str, ...]:
        parts = _stored_parts(range(count))
        return *("left", "total")[: parts[0]], *self.unpack.roles(len(parts))

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        data, (stored, *parameters), n = inputs[0], _stored_parts(inputs), var("n")
        axes, depth = tuple(zip(self.result, output.shape, strict=True)), data.shape[-1]
        group, block = _group(self.unpack, stored.dtype, depth, len(parameters)), self.unpack.block or depth
        steps = (("block", depth // block), ("k", block // group)) if block < depth else (("k", depth // group),)
        first, row = var("k") * group + (var("block") * block if block < depth else 0), subscripts(axes[:-1])

        def weight(j: int) -> Expr:
            if stored.dtype is not DType.I32:
                return _stored_element(stored, first + j, n)
            half, place = divmod(j, _NIBBLES_IN_PLACE)
            word: Expr = stored.at(first // NIBBLES, n)
            return cast((apply("shift_right", word, 16) if half else word) & 15 << 4 * place, DType.F32)

        term = _sum([data.at(*row, first + j) * weight(j) for j in range(group)])
        factors = [cast(x.at(var("block") if block < depth else 0, n), DType.F32) for x in parameters]
        scale = factors[0] if factors else None
        term = term - factors[1] * inputs[1].at(*row, first // group) if factors[1:] else term
        reduction = Reduction("add", steps, term * scale if scale and block < depth else term)
        return Formula.of(axes, reduction.result * scale if scale and block == depth else reduction.result, reduction)


def _stored_parts(inputs: Sequence[T]) -> Sequence[T]:
    """Only a product with a zero point has five inputs, of which the second has the sums."""
    return inputs[2:] if len(inputs) == 5 else inputs[1:]


def _sum(terms: Sequence[Expr]) -> Expr:
    return sum(terms[1:], terms[0])


@dataclass(frozen=True)
class StagedProduct(Composite):
    """`rows @ Unpack(...)`, which widens a few columns at a time into the cache, for all the rows to use."""

    product: Contract
    unpack: Unpack

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return _product_type(inputs[0], self.unpack, inputs[1:])

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return self.product.evaluate(inputs[0], *self.unpack.evaluate(*inputs[1:]))

    def macs(self, *inputs: TensorType) -> int:
        return inputs[0].size * inputs[1].shape[1]

    def expand(self, builder: Builder, *inputs: Value) -> tuple[Value, ...]:
        return (builder.add(self.product, inputs[0], builder.named(builder.add(self.unpack, *inputs[1:]), "widened")),)
