"""Reductions along axes, running reductions and products of two tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.affine import affine, var
from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import cast
from tilewright.core.sizes import same
from tilewright.graph.nodes import Formulaic, Procedural, TensorType, expect
from tilewright.tree.formula import Formula, Reduction, axes_for, identity, loops_over, subscripts
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Node, Scope, nest

COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def product_type(left: TensorType, right: TensorType, accumulator: DType | None) -> DType:
    """The result of a sum of products: the operands' type, or the integer `accumulator` that both widen to."""
    if accumulator is None:
        expect(left.dtype is right.dtype, f"{left} and {right} differ in type")
    return accumulator or left.dtype


def sum_of_products(equation: str, left: Array, right: Array, dtype: DType) -> Array:
    """`einsum` in `dtype`. Integers go through float64 where that is exact, since only floats have fast products."""
    working = dtype.arithmetic.numpy
    if dtype.is_integer and left.size and right.size:
        largest = math.prod(max(-int(x.min()), int(x.max())) for x in (left, right))
        if largest * min(left.size, right.size) < 2**53:
            working = np.dtype(np.float64)
    with np.errstate(all="ignore"):
        result = np.asarray(np.einsum(equation, left.astype(working), right.astype(working), optimize=True))
        return (result.astype(np.int64) if dtype.is_integer and working.kind == "f" else result).astype(dtype.numpy)


@dataclass(frozen=True)
class Reduce(Formulaic):
    """Combines along `axes`, which stay in the result with an extent of one."""

    combiner: str
    axes: tuple[int, ...]
    accumulator: DType | None = None
    """A wider integer type for the result."""

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        shape = inputs[0].shape
        expect(all(0 <= axis < len(shape) for axis in self.axes), f"{inputs[0]} has no axes {list(self.axes)}")
        expect(inputs[0].dtype is not DType.BOOL or self.combiner in ("min", "max"), "bool has no sum or product")
        kept = tuple(1 if p in self.axes else n for p, n in enumerate(shape))
        return (TensorType(self.accumulator or inputs[0].dtype, kept),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        dtype = self.accumulator or DType.of(inputs[0].dtype)
        start = identity(self.combiner, dtype).value
        with np.errstate(all="ignore"):
            result = COMBINERS[self.combiner].reduce(
                inputs[0], self.axes, dtype.arithmetic.numpy, keepdims=True, initial=start
            )
            return (np.asarray(result).astype(dtype.numpy),)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        axes = axes_for(inputs[0].shape)
        term = cast(inputs[0].at(*subscripts(axes)), output.dtype.arithmetic)
        reduction = Reduction(self.combiner, tuple(axes[p] for p in sorted(self.axes)), term)
        kept = tuple(axis for p, axis in enumerate(axes) if p not in self.axes)
        indices = tuple(affine(0) if p in self.axes else i for p, i in enumerate(subscripts(axes)))
        return Formula(kept, indices, cast(reduction.result, output.dtype), reduction)


@dataclass(frozen=True)
class Accumulate(Procedural):
    """The running reduction along `axis`, each entry included."""

    combiner: str
    axis: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(0 <= self.axis < len(inputs[0].shape), f"{inputs[0]} has no axis {self.axis}")
        return (inputs[0],)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        working = DType.of(inputs[0].dtype).arithmetic.numpy
        with np.errstate(all="ignore"):
            return (COMBINERS[self.combiner].accumulate(inputs[0], self.axis, working).astype(inputs[0].dtype),)

    def statements(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Node:
        axes, dtype = axes_for(inputs[0].shape), inputs[0].dtype
        index, loops = subscripts(axes), list(loops_over(axes))
        running = Buffer("running", dtype.arithmetic, (), level=REGISTERS)
        step = Assign(running.at(), cast(inputs[0].at(*index), running.dtype), self.combiner, float_mode="exact")
        along = nest([loops.pop(self.axis)], Scope((step, Assign(outputs[0].at(*index), cast(running.at(), dtype)))))
        return nest(loops, Scope((Assign(running.at(), identity(self.combiner, running.dtype)), along), (running,)))


@dataclass(frozen=True)
class Contract(Formulaic):
    """`einsum("left,right->result")`, with one letter for each axis and no broadcasting."""

    left: str
    right: str
    result: str
    accumulator: DType | None = None
    input_names = "left", "right"

    def extents(self, *shapes: tuple[int, ...]) -> dict[str, int]:
        found: dict[str, int] = {}
        for labels, shape in zip((self.left, self.right), shapes, strict=True):
            expect(len(labels) == len(shape), f"{labels!r} does not name the {len(shape)} axes of its operand")
            for label, extent in zip(labels, shape, strict=True):
                agrees = same(found.setdefault(label, extent), extent)
                expect(agrees, f"the shapes {list(shapes[0])} and {list(shapes[1])} cannot be multiplied")
        return found

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        extents = self.extents(inputs[0].shape, inputs[1].shape)
        valid = set(self.result) <= extents.keys() and len(set(self.result)) == len(self.result)
        expect(valid, f"the result {self.result!r} repeats an axis or has an unknown one")
        dtype = product_type(inputs[0], inputs[1], self.accumulator)
        return (TensorType(dtype, tuple(extents[label] for label in self.result)),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        dtype = self.accumulator or DType.of(inputs[0].dtype)
        return (sum_of_products(f"{self.left},{self.right}->{self.result}", inputs[0], inputs[1], dtype),)

    def macs(self, *inputs: TensorType) -> int:
        return math.prod(self.extents(inputs[0].shape, inputs[1].shape).values())

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        extents = self.extents(inputs[0].shape, inputs[1].shape)
        left, right = (
            cast(buffer.at(*map(var, labels)), output.dtype.arithmetic)
            for buffer, labels in zip(inputs, (self.left, self.right), strict=True)
        )
        reduction = Reduction(
            "add", tuple(axis for axis in extents.items() if axis[0] not in self.result), left * right
        )
        return Formula.of([(x, extents[x]) for x in self.result], cast(reduction.result, output.dtype), reduction)
