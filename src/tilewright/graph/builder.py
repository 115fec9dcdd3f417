"""Builds graphs. Types are checked, and operations on constants folded, as each node is added."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.core import scalar
from tilewright.core.diagnostics import Origins
from tilewright.core.dtypes import Array, DType, Number, Shape, format_shape
from tilewright.core.scalar import Const, Expr, Operand, Position
from tilewright.core.sizes import (
    Condition,
    Size,
    fixed_part,
    is_fixed,
    larger,
    possibly,
    same,
    size,
    sizes_in,
    smaller,
    whole,
)
from tilewright.graph.evaluator import evaluate_node
from tilewright.graph.nodes import Graph, Node, OperandError, Operation, TensorType, Value, expect
from tilewright.graph.ops.elementwise import Elementwise, broadcast_shapes
from tilewright.graph.ops.index_maps import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from tilewright.graph.ops.indexing import Check, Gather
from tilewright.graph.ops.reductions import Contract, Reduce
from tilewright.graph.ops.sizes import Expect, Positions, Sizes
from tilewright.graph.shape_arithmetic import as_numbers, known_result

FOLDING_ALLOWANCE = 1 << 16
"""A result of up to this many elements is always folded. A larger one is only if it is no larger than its inputs."""


def worth_folding(node: Node) -> bool:
    """Whether a node whose inputs are all constants is evaluated at compile time."""
    if not node.op.folds or node.op.has_effect or any(sizes_in((node.op, *(x.shape for x in node.outputs)))):
        return False
    return sum(x.type.size for x in node.outputs) <= max(FOLDING_ALLOWANCE, sum(x.type.size for x in node.inputs))


def is_empty(tensor: TensorType) -> bool:
    """Whether the tensor has no elements and a fixed shape, so that a constant can stand for it."""
    return 0 in tensor.shape and is_fixed(tensor.shape)


def sliced(extent: int, start: int | None, stop: int | None, step: int) -> tuple[int, int]:
    """The first entry and the length of `range(extent)[start:stop:step]`."""
    lowest, highest = (0, extent) if step > 0 else (-1, extent - 1)

    def place(end: int | None, default: int) -> int:
        return default if end is None else smaller(larger(end + extent if end < 0 else end, lowest), highest)

    first, last = (place(start, lowest), place(stop, highest)) if step > 0 else (place(start, highest), place(stop, -1))
    return first, larger(-((first - last) // step), 0)


class Builder:
    """Set `origin` and `name` before adding the nodes for a part of the user's model."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origin: Origins = ()
        self.name = ""
        self.required: frozenset[Condition] = frozenset()

    def constant(self, values: Any, dtype: DType | None = None, name: str = "") -> Value:
        """A tensor that is known when the model starts: of numbers, or of run-time sizes."""
        if isinstance(values, Size | tuple | list) and any(sizes_in(tuple(values) if type(values) is list else values)):
            return self._of_sizes(np.array(values, object), dtype or DType.I64)
        array = np.asarray(values, dtype.numpy if dtype else None)
        return Value(name or self.name, TensorType.of(array), array)

    def _of_sizes(self, entries: Array, dtype: DType) -> Value:
        value = self.add(Sizes(tuple(entries.flat), entries.shape, dtype))
        object.__setattr__(value, "sizes", entries if dtype.is_integer else None)
        return value

    def positions(self, extent: int, axis: int = 0, rank: int = 1, dtype: DType = DType.I64) -> Value:
        """0, 1, 2, ... along `axis` of a tensor with `rank` axes."""
        shape = (extent, *[1] * (rank - axis - 1))
        if isinstance(extent, Size):
            return self.add(Positions(shape, 0, dtype))
        return self.constant(np.arange(extent).reshape(shape), dtype, "positions")

    def full(self, shape: Iterable[int], fill: Number, dtype: DType) -> Value:
        return self.broadcast(self.constant(fill, dtype), shape)

    def ones(self, shape: Shape, dtype: DType) -> Value:
        return self.broadcast(self.constant(np.ones(fixed_part(shape)), dtype, "ones"), shape)

    def add_many(self, op: Operation, *inputs: Value) -> tuple[Value, ...]:
        return self.add_typed(op, inputs, op.infer(*(value.type for value in inputs)))

    def add_typed(self, op: Operation, inputs: tuple[Value, ...], types: Sequence[TensorType]) -> tuple[Value, ...]:
        if all(map(is_empty, types)):
            return tuple(self.constant(np.zeros(result.shape), result.dtype) for result in types)
        node = Node(op, inputs, tuple(Value(self.name, result) for result in types), self.origin)
        constants = [value.constant for value in inputs if value.constant is not None]
        if len(constants) == len(inputs) and worth_folding(node):
            largest = max(inputs, key=lambda value: value.type.size).name if inputs else ""
            return tuple(self.constant(result, name=largest) for result in evaluate_node(node, constants))
        if any(value.sizes is not None for value in inputs) and (known := known_result(node)) is not None:
            if (numbers := as_numbers(known, node.output.dtype)) is not None:
                return (self.constant(numbers),)
            if node.output.dtype.is_integer:
                return (self._of_sizes(known, node.output.dtype),)
            object.__setattr__(node.output, "sizes", known)
        self.nodes.append(node)
        return node.outputs

    def add(self, op: Operation, *inputs: Value) -> Value:
        (result,) = self.add_many(op, *inputs)
        return result

    def require(self, condition: Condition, message: str) -> None:
        """Ends a run whose sizes do not meet the condition."""
        if condition not in self.required:
            self.required = self.required | {condition}
            self.add(Expect(condition, message))

    @contextlib.contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """Gives this name to the results of the nodes that are added meanwhile."""
        before, self.name = self.name, name
        yield
        self.name = before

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
        sizes = {part: size(part.index) for part in scalar.walk(expr) if isinstance(part, Position)}
        if sizes:
            # A size that the function computes with becomes an operand, so that expressions hold only numbers.
            places = {part: Operand(len(kept) + p, part.dtype) for p, part in enumerate(sizes)}
            kept += [self.constant(extent, DType.I64) for extent in sizes.values()]
            expr = scalar.rewrite(expr, lambda part: places.get(part, part) if isinstance(part, Position) else part)
        if isinstance(expr, Operand):
            return self.broadcast(kept[expr.position], shape)
        return self.add(Elementwise(expr), *kept)

    def apply(self, function: str, *inputs: Value) -> Value:
        return self.map(lambda *operands: scalar.apply(function, *operands), *inputs)

    def cast(self, value: Value, dtype: DType) -> Value:
        return self.map(lambda x: scalar.cast(x, dtype), value)

    def reshape(self, value: Value, shape: Iterable[int]) -> Value:
        wanted = tuple(map(whole, shape))
        return value if wanted == value.shape else self.add(Reshape(wanted), value)

    def transpose(self, value: Value, permutation: Iterable[int]) -> Value:
        order = tuple(map(int, permutation))
        return value if order == tuple(range(value.rank)) else self.add(Transpose(order), value)

    def broadcast(self, value: Value, shape: Iterable[int]) -> Value:
        wanted = tuple(map(whole, shape))
        return value if wanted == value.shape else self.add(Broadcast(wanted), value)

    def slice(self, value: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        """`value[..., start:stop:step]` on one axis, with Python's meaning."""
        first, count = sliced(value.shape[axis], start, stop, step)
        return self.part(value, axis, first, count, step)

    def part(self, value: Value, axis: int, first: int, count: int, step: int = 1) -> Value:
        """`count` entries along an axis from `first` on, which are known to be within it."""
        step = step if possibly(count > 1) else 1
        if (count, step) == (value.shape[axis], 1) and (first == 0 or count == 0):
            return value
        starts, steps, shape = [0] * value.rank, [1] * value.rank, list(value.shape)
        starts[axis], steps[axis], shape[axis] = first, step, count
        return self.add(Slice(tuple(starts), tuple(steps), tuple(shape)), value)

    def split(self, value: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
        for fits in (same(sum(sizes), value.shape[axis]), *(part >= 0 for part in sizes)):
            expect(fits, f"the parts {list(sizes)} do not add up to {value.shape[axis]}")
        starts = itertools.accumulate(sizes, initial=0)
        return [self.part(value, axis, first, count) for first, count in zip(starts, sizes, strict=False)]

    def stack(self, values: Iterable[Value], axis: int) -> Value:
        """Joins the values along a new axis."""
        return self.concat([self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in values], axis)

    def pad(self, value: Value, pads: Iterable[tuple[int, int]], fill: Number = 0) -> Value:
        pairs = tuple((whole(before), whole(after)) for before, after in pads)
        return self.add(Pad(pairs, fill), value) if any(map(any, pairs)) else value

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        Concat(axis).infer(*(value.type for value in values))
        filled = [value for value in values if value.shape[axis]] or values[:1]
        return filled[0] if len(filled) == 1 else self.add(Concat(axis), *filled)

    def reduce(
        self, combiner: str, value: Value, axes: Iterable[int], keep: bool = True, accumulator: DType | None = None
    ) -> Value:
        ordered = tuple(sorted(set(axes)))
        op = Reduce(combiner, ordered, accumulator)
        (reduced,) = op.infer(value.type)
        result = self.cast(value, reduced.dtype) if reduced.shape == value.shape else self.add(op, value)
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
        mismatch = f"the shapes {shapes} cannot be multiplied: {left.shape[-1]} is not {depth}"
        expect(same(left.shape[-1], depth), mismatch)
        batch = "bdefghijlpqrstuvwxyz"[: max(left.rank, right.rank, 2) - 2]
        rows, columns = "m" if left.rank > 1 else "", "n" if right.rank > 1 else ""
        first, second = (batch[len(batch) - max(value.rank - 2, 0) :] for value in (left, right))
        return self.contract(f"{first}{rows}k,{second}k{columns}->{batch}{rows}{columns}", left, right, accumulator)

    def checked_indices(self, indices: Value, extent: int, what: str = "an index") -> Value:
        """Counts negative indices from the end, and ends the run if one is out of range."""
        wide = self.cast(indices, DType.I64)
        valid = self.map(lambda i: (i >= -extent) & (i < extent), wide)
        wrapped = self.map(lambda i: scalar.select(i < 0, i + extent, i), wide)
        return self.add(Check(f"{what} is outside the range {-extent} to {extent - 1}"), wrapped, valid)

    def take(self, data: Value, indices: Value, axis: int) -> Value:
        """As `numpy.take`, for indices that are known to be in range."""
        after = data.rank - axis - 1
        shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
        axes = (*range(axis), None, *range(len(shape) - after, len(shape)))
        return self.add(Gather(axes, shape), data, self.reshape(indices, (*indices.shape, *[1] * after)))
