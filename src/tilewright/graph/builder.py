"""Builds graphs. Types are checked, and operations on constants folded, as each node is added."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tilewright.core import scalar
from tilewright.core.diagnostics import Origins
from tilewright.core.dtypes import DType, Number, format_shape
from tilewright.core.scalar import Const, Expr, Operand
from tilewright.graph.evaluator import evaluate_node
from tilewright.graph.nodes import Graph, Node, OperandError, Operation, TensorType, Value, expect
from tilewright.graph.ops.elementwise import Elementwise, broadcast_shapes
from tilewright.graph.ops.index_maps import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from tilewright.graph.ops.indexing import Check, Gather
from tilewright.graph.ops.reductions import Contract, Reduce

FOLDING_ALLOWANCE = 1 << 16
"""A result of up to this many elements is always folded. A larger one is only if it is no larger than its inputs."""


def worth_folding(inputs: Iterable[TensorType], outputs: Iterable[TensorType]) -> bool:
    return sum(x.size for x in outputs) <= max(FOLDING_ALLOWANCE, sum(x.size for x in inputs))


class Builder:
    """Set `origin` and `name` before adding the nodes for a part of the user's model."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origin: Origins = ()
        self.name = ""

    def constant(self, values: Any, dtype: DType | None = None, name: str = "") -> Value:
        array = np.asarray(values, dtype.numpy if dtype else None)
        return Value(name or self.name, TensorType.of(array), array)

    def add_many(self, op: Operation, *inputs: Value) -> tuple[Value, ...]:
        types = op.infer(*(value.type for value in inputs))
        if all(result.size == 0 for result in types):
            return tuple(self.constant(np.zeros(result.shape), result.dtype) for result in types)
        node = Node(op, inputs, tuple(Value(self.name, result) for result in types), self.origin)
        constants = [value.constant for value in inputs if value.constant is not None]
        if op.folds and len(constants) == len(inputs) and worth_folding((x.type for x in inputs), types):
            largest = max(inputs, key=lambda value: value.type.size).name if inputs else ""
            return tuple(self.constant(result, name=largest) for result in evaluate_node(node, constants))
        self.nodes.append(node)
        return node.outputs

    def add(self, op: Operation, *inputs: Value) -> Value:
        (result,) = self.add_many(op, *inputs)
        return result

    def named(self, value: Value, name: str) -> Value:
        """Names the result of the node that was added last. Any other value is returned as it is."""
        if self.nodes and value in self.nodes[-1].outputs:
            # Values are known by identity, and the caller may hold this one under another variable too.
            object.__setattr__(value, "name", name)
        return value

    def graph(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
        return Graph(tuple(inputs), tuple(self.nodes), tuple(outputs))

    def map(self, function: Callable[..., Expr], *inputs: Value) -> Value:
        """The elementwise operation that `function` builds from one expression for each input."""
        shape = broadcast_shapes(value.shape for value in inputs)
        rank = max((value.rank for value in inputs if value.constant is None or value.type.size != 1), default=-1)
        kept: list[Value] = []
        operands: list[Expr] = []
        for value in inputs:
            if value.constant is not None and value.type.size == 1 and value.rank <= rank:
                operands.append(Const(value.constant.item(), value.dtype))
                continue
            if value not in kept:
                kept.append(value)
            operands.append(Operand(kept.index(value), value.dtype))
        try:
            expr = function(*operands)
        except TypeError as error:
            raise OperandError(str(error)) from error
        if isinstance(expr, Operand):
            return self.broadcast(kept[expr.position], shape)
        return self.add(Elementwise(expr), *kept)

    def apply(self, function: str, *inputs: Value) -> Value:
        return self.map(lambda *operands: scalar.apply(function, *operands), *inputs)

    def cast(self, value: Value, dtype: DType) -> Value:
        return self.map(lambda x: scalar.cast(x, dtype), value)

    def reshape(self, value: Value, shape: Iterable[int]) -> Value:
        wanted = tuple(map(int, shape))
        return value if wanted == value.shape else self.add(Reshape(wanted), value)

    def transpose(self, value: Value, permutation: Iterable[int]) -> Value:
        order = tuple(map(int, permutation))
        return value if order == tuple(range(value.rank)) else self.add(Transpose(order), value)

    def broadcast(self, value: Value, shape: Iterable[int]) -> Value:
        wanted = tuple(map(int, shape))
        return value if wanted == value.shape else self.add(Broadcast(wanted), value)

    def slice(self, value: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        """`value[..., start:stop:step]` on one axis, with Python's meaning."""
        taken = range(value.shape[axis])[start:stop:step]
        if taken == range(value.shape[axis]):
            return value
        starts, steps, shape = [0] * value.rank, [1] * value.rank, list(value.shape)
        starts[axis], steps[axis], shape[axis] = taken.start, taken.step if len(taken) > 1 else 1, len(taken)
        return self.add(Slice(tuple(starts), tuple(steps), tuple(shape)), value)

    def pad(self, value: Value, pads: Iterable[tuple[int, int]], fill: Number = 0) -> Value:
        pairs = tuple((int(before), int(after)) for before, after in pads)
        return self.add(Pad(pairs, fill), value) if any(map(any, pairs)) else value

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        Concat(axis).infer(*(value.type for value in values))
        filled = [value for value in values if value.shape[axis]] or values[:1]
        return filled[0] if len(filled) == 1 else self.add(Concat(axis), *filled)

    def reduce(self, combiner: str, value: Value, axes: Iterable[int], keep: bool = True) -> Value:
        ordered = tuple(sorted(set(axes)))
        op = Reduce(combiner, ordered)
        result = value if op.infer(value.type)[0].shape == value.shape else self.add(op, value)
        return result if keep else self.reshape(result, (n for p, n in enumerate(value.shape) if p not in ordered))

    def contract(self, equation: str, left: Value, right: Value, accumulator: DType | None = None) -> Value:
        """`einsum` of two operands, such as `mk,kn->mn`. An axis of one broadcasts against the other operand's."""
        operands, result = equation.split("->")
        labels, values = operands.split(","), [left, right]
        for side in (0, 1):
            other = dict(zip(labels[1 - side], values[1 - side].shape, strict=True))
            own = zip(labels[side], values[side].shape, strict=True)
            kept = [(label, n) for label, n in own if n != 1 or other.get(label, 1) == 1]
            labels[side] = "".join(label for label, _ in kept)
            values[side] = self.reshape(values[side], (n for _, n in kept))
        return self.add(Contract(labels[0], labels[1], result, accumulator), *values)

    def matmul(self, left: Value, right: Value, accumulator: DType | None = None) -> Value:
        """As `numpy.matmul`."""
        expect(left.rank > 0 and right.rank > 0, "a scalar cannot be multiplied as a matrix")
        depth = right.shape[max(right.rank - 2, 0)]
        shapes = f"{format_shape(left.shape)} and {format_shape(right.shape)}"
        expect(left.shape[-1] == depth, f"the shapes {shapes} cannot be multiplied: {left.shape[-1]} is not {depth}")
        batch = "bdefghijlpqrstuvwxyz"[: max(left.rank, right.rank, 2) - 2]
        rows, columns = "m" * (left.rank > 1), "n" * (right.rank > 1)
        first, second = (batch[len(batch) - max(value.rank - 2, 0) :] for value in (left, right))
        return self.contract(f"{first}{rows}k,{second}k{columns}->{batch}{rows}{columns}", left, right, accumulator)

    def checked_indices(self, indices: Value, extent: int) -> Value:
        """Counts negative indices from the end, and ends the run if one is out of range."""
        wide = self.cast(indices, DType.I64)
        valid = self.map(lambda i: (i >= -extent) & (i < extent), wide)
        wrapped = self.map(lambda i: scalar.select(i < 0, i + extent, i), wide)
        return self.add(Check(f"an index is outside the range {-extent} to {extent - 1}"), wrapped, valid)

    def take(self, data: Value, indices: Value, axis: int) -> Value:
        """As `numpy.take`, for indices that are known to be in range."""
        after = data.rank - axis - 1
        shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
        axes = (*range(axis), None, *range(len(shape) - after, len(shape)))
        return self.add(Gather(axes, shape), data, self.reshape(indices, (*indices.shape, *[1] * after)))
