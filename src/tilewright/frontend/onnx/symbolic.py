"""What is known about a short list of integers that is not constant: a shape with one open extent, or `i + 1`."""

from __future__ import annotations

import numpy as np

from tilewright.core.affine import Affine, affine, var
from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Apply, Cast, Const, Expr, Operand
from tilewright.frontend.onnx.limits import MAX_RANK, BoundedBuilder
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Broadcast, Concat, Reshape, Slice

_DEPTH = 8
"""How many nodes back to look. Shape arithmetic is short, and the cost for each node must stay bounded."""


def is_short_list(value: Value) -> bool:
    return value.dtype in (DType.I32, DType.I64) and value.type.size <= 2 * MAX_RANK


def entries(b: Builder, value: Value) -> list[Affine]:
    """Each element, as a sum over variables that stand for elements about which nothing is known."""
    producers = b.producers if isinstance(b, BoundedBuilder) else {}
    found: dict[Value, Array] = {}

    def traced(value: Value, depth: int) -> list[Affine] | None:
        node = producers.get(value)
        if value.constant is not None:
            return [affine(int(number)) for number in value.constant.flat]
        if node is None or depth == 0 or not all(map(is_short_list, node.inputs)):
            return None
        if isinstance(node.op, Reshape | Slice | Concat | Broadcast):
            return list(np.asarray(node.op.evaluate(*(array(x, depth - 1) for x in node.inputs))[0]).flat)
        if not isinstance(node.op, Elementwise):
            return None
        columns = [np.broadcast_to(array(x, depth - 1), value.shape).flat for x in node.inputs]
        sums = [_linear(node.op.expr, operands) for operands in zip(*columns, strict=True)]
        return None if None in sums else [entry for entry in sums if entry]

    def array(value: Value, depth: int) -> Array:
        if value not in found:
            listed = traced(value, depth) or [var(f"{id(value)}.{p}") for p in range(value.type.size)]
            found[value] = np.array(listed, object).reshape(value.shape)
        return found[value]

    return list(array(value, _DEPTH).flat)


def _linear(expr: Expr, operands: tuple[Affine, ...]) -> Affine | None:
    match expr:
        case Operand(position):
            return operands[position]
        case Const(number, dtype) if dtype.is_integer:
            return affine(int(number))
        case Cast(Operand(position), DType.I64):
            return operands[position]
        case Apply("add" | "sub" | "mul" as function, (first, second)):
            left, right = _linear(first, operands), _linear(second, operands)
            if left is None or right is None:
                return None
            if function != "mul":
                return left + right if function == "add" else left - right
            if not left.terms or not right.terms:
                return left * right.offset if left.terms else right * left.offset
    return None


def constant_entries(b: Builder, value: Value) -> Array | None:
    """The contents, if the elements that are only known at run time have all been sliced or cancelled away."""
    if not is_short_list(value):
        return None
    numbers = [entry.constant for entry in entries(b, value)]
    if any(number is None or not value.dtype.lowest <= number <= value.dtype.highest for number in numbers):
        return None
    return np.array(numbers, value.dtype.numpy).reshape(value.shape)
