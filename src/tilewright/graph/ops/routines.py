"""The base of the operations whose algorithm depends on data, and which call a routine of the compute library."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import number
from tilewright.core.sizes import whole
from tilewright.graph.nodes import Operation, Procedural, TensorType, expect
from tilewright.tree.nodes import Buffer, Extern, Node, Routine, Scope


@dataclass(frozen=True, slots=True)
class RoutineCall:
    """`symbol(inputs..., outputs..., scratch..., numbers...)`, with a pointer to the first element of each tensor."""

    symbol: str
    header: str
    numbers: tuple[int, ...]
    scratch: tuple[TensorType, ...] = ()
    instructions: float = 0
    """An estimate for the cost model, for a routine that does more than pass over its tensors."""
    takes_context: bool = False


def on_flat_arrays(op: Operation, inputs: Sequence[Buffer | TensorType], *flat: Array) -> None:
    """Does for the tree's interpreter what a routine does with its pointers to the inputs and the outputs."""
    given = [array[: math.prod(x.shape)].reshape(x.shape) for x, array in zip(inputs, flat, strict=False)]
    for result, array in zip(op.evaluate(*given), flat[len(inputs) :], strict=False):
        array[: result.size] = result.reshape(-1)


@dataclass(frozen=True)
class LibraryOperation(Procedural):
    def call(self, *inputs: TensorType) -> RoutineCall:
        raise NotImplementedError

    def needs_row_major(self) -> bool:
        return True

    def statements(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Node:
        call = self.call(*(TensorType(buffer.dtype, buffer.shape) for buffer in inputs))
        scratch = tuple(Buffer(f"scratch{p}", tensor.dtype, tensor.shape) for p, tensor in enumerate(call.scratch))

        reads, writes = (tuple(x.at(*[0] * len(x.shape)) for x in group) for group in (inputs, (*outputs, *scratch)))
        numbers = tuple(number(whole(extent), DType.I32) for extent in call.numbers)
        reference = functools.partial(on_flat_arrays, self, inputs)
        routine = Routine(call.symbol, call.header, "", reference, round(call.instructions), call.takes_context)
        return Scope((Extern(routine, reads, writes, numbers),), scratch)


@dataclass(frozen=True)
class Reinterpret(LibraryOperation):
    """Reads the same bits as another type of the same size."""

    dtype: DType

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(inputs[0].dtype.size == self.dtype.size, f"{inputs[0].dtype} and {self.dtype} differ in size")
        expect(self.dtype is not DType.BOOL, "not every byte is a bool")
        return (TensorType(self.dtype, inputs[0].shape),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return (np.array(inputs[0]).view(self.dtype.numpy),)

    def call(self, *inputs: TensorType) -> RoutineCall:
        return RoutineCall("tw::reinterpret", "reinterpret.h", (inputs[0].size,))


@dataclass(frozen=True)
class Determinant(LibraryOperation):
    """The determinant of each matrix in the last two axes."""

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        dtype, shape = inputs[0].dtype, inputs[0].shape
        expect(
            len(shape) >= 2 and shape[-1] == shape[-2] and dtype in (DType.F32, DType.F64), "it takes square matrices"
        )
        return (TensorType(dtype, shape[:-2]),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            return (np.asarray(np.linalg.det(inputs[0].astype(np.float64))).astype(inputs[0].dtype),)

    def call(self, *inputs: TensorType) -> RoutineCall:
        shape = inputs[0].shape
        scratch = TensorType(DType.F64, shape[-2:])
        return RoutineCall("tw::determinant", "determinant.h", (math.prod(shape[:-2]), shape[-1]), (scratch,))
