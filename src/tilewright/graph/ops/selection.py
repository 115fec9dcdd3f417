"""Operations that find where elements are: in sorted order, or where a mask is true."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.affine import var
from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Const, Position
from tilewright.core.sizes import typical
from tilewright.graph.nodes import Procedural, TensorType, expect
from tilewright.graph.ops.routines import LibraryOperation, RoutineCall
from tilewright.tree.nodes import Assign, Buffer, Loop, Node, Scope, nest


@dataclass(frozen=True)
class Rank(LibraryOperation):
    """For keys `[lists, items, width]`, the indices `[lists, count]` of the first items in sorted order.

    Items compare by their `width` keys in turn. NaN is the greatest key, and equal items keep their order.
    """

    count: int
    descending: bool = False
    input_names = ("keys",)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        shape = inputs[0].shape
        expect(len(shape) == 3 and inputs[0].dtype not in (DType.F16, DType.BOOL), f"{inputs[0]} cannot be sorted")
        for fits in (self.count >= 0, self.count <= shape[1]):
            expect(fits, f"{self.count} entries cannot be taken from {shape[1]}")
        return (TensorType(DType.I64, (shape[0], self.count)),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        # Keys are replaced by their ranks, which unlike unsigned integers and NaN can be negated.
        ranks = np.unique(inputs[0], return_inverse=True)[1].reshape(inputs[0].shape)
        keys = np.moveaxis(-ranks if self.descending else ranks, 2, 0)[::-1]
        return (np.lexsort(keys)[:, : self.count].astype(np.int64),)

    def call(self, *inputs: TensorType) -> RoutineCall:
        symbol = "tw::rank_descending" if self.descending else "tw::rank_ascending"
        (lists, items, _), count = map(typical, inputs[0].shape), max(typical(self.count), 1)
        # An item that enters the heap sinks through it, and each comparison is a branch on data.
        entering = count * (1 + math.log(max(items / count, 1)))
        selects = inputs[0].shape[2] == 1 and inputs[0].dtype.size <= 4  # It then tests a vector of items at once.
        test, step = (1, 50) if selects else (16, 120)
        instructions = lists * (test * items + step * entering * math.log2(count + 1))
        return RoutineCall(symbol, "sort.h", (*inputs[0].shape, self.count), instructions=instructions)


@dataclass(frozen=True)
class Compact(Procedural):
    """The indices at which a vector of bool is true, followed by zeros, and how many there are."""

    input_names = ("mask",)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(inputs[0].dtype is DType.BOOL and len(inputs[0].shape) == 1, "a mask must be a vector of bool")
        return TensorType(DType.I64, inputs[0].shape), TensorType(DType.I64, ())

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        found = np.flatnonzero(inputs[0]).astype(np.int64)
        return np.pad(found, (0, inputs[0].size - found.size)), np.array(found.size, np.int64)

    def statements(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Node:
        (mask,), (places, count), i, zero = inputs, outputs, var("i"), Const(0, DType.I64)
        append = Assign(places.at(count.at()), Position(i)), Assign(count.at(), count.at() + 1)
        step = Scope((Assign(places.at(i), zero), Scope(append, guard=mask.at(i))))
        return Scope((Assign(count.at(), zero), nest([Loop.over("i", mask.shape[0])], step)))
