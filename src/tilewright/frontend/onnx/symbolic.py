"""What is known about a short list of integers that is not constant: a shape with one open extent, or `i + 1`.

`entries` gives each element as a linear form, and `bounds` gives its range.
"""

from __future__ import annotations

import functools
from dataclasses import astuple

import numpy as np

from tilewright.core.affine import Affine, Symbol, affine, var
from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Apply, Cast, Const, Expr, Operand, Select
from tilewright.core.sizes import Size, is_fixed, size, sizes_in, surely
from tilewright.core.value_ranges import Range, of_function
from tilewright.frontend.builder import BoundedBuilder
from tilewright.frontend.limits import MAX_RANK
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Broadcast, Concat, Reshape, Slice, Transpose
from tilewright.graph.ops.indexing import Check
from tilewright.graph.ops.reductions import Reduce

_DEPTH = 32
"""How many nodes back to look."""
_QUICK_DEPTH = 6
"""How many nodes `known_entries` looks back. It is called after every node, so it must be cheap."""

_MOVES = (Reshape, Slice, Concat, Broadcast, Transpose)
_ANY = Range.of(DType.I64)


def is_short_list(value: Value) -> bool:
    return value.dtype in (DType.I32, DType.I64) and is_fixed(value.shape) and value.type.size <= 2 * MAX_RANK


def entries(b: Builder, value: Value, depth: int = _DEPTH) -> list[Affine]:
    """Each element, as a sum over variables that stand for elements about which nothing is known."""
    producers = b.producers if isinstance(b, BoundedBuilder) else {}
    found: dict[Value, Array] = {}

    def traced(value: Value, depth: int) -> list[Affine] | None:
        node = producers.get(value)
        if value.known is not None:
            return [affine(number) for number in value.known.flat]
        if node and depth and isinstance(node.op, Check):
            return list(array(node.inputs[0], depth - 1).flat)
        if node is None or depth == 0 or not all(map(is_short_list, node.inputs)) or any(sizes_in(node.op)):
            return None
        if isinstance(node.op, _MOVES):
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

    return list(array(value, depth).flat)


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


def known_entry(entry: Affine) -> int | None:
    """The number or the run-time size, unless it depends on data."""
    return size(entry) if all(isinstance(name, Symbol) for name in entry.variables) else None


def known_entries(b: Builder, value: Value) -> list[int] | None:
    """The contents, if the elements that depend on data have all been sliced or cancelled away."""
    if not is_short_list(value):
        return None
    numbers = [number for entry in entries(b, value, _QUICK_DEPTH) if (number := known_entry(entry)) is not None]
    fit = all(surely(number >= value.dtype.lowest) and surely(number <= value.dtype.highest) for number in numbers)
    return numbers if fit and len(numbers) == value.type.size else None


def bounds(b: Builder, value: Value) -> tuple[Array, Array]:
    """The least and the most that each element can be, as arrays of Python integers."""
    producers = b.producers if isinstance(b, BoundedBuilder) else {}

    def everywhere(value: Value, limits: Range = _ANY) -> tuple[Array, Array]:
        return np.full(value.shape, limits.low, object), np.full(value.shape, limits.high, object)

    @functools.cache
    def of(value: Value, depth: int) -> tuple[Array, Array]:
        if value.known is not None and value.dtype.is_integer:
            ends = np.frompyfunc(lambda n: (n.low, n.high) if isinstance(n, Size) else (int(n), int(n)), 1, 2)
            low, high = (np.asarray(side, object) for side in ends(value.known))
            return low, high
        node = producers.get(value)
        if node is None or depth == 0:
            return everywhere(value)
        op, short = node.op, all(map(is_short_list, node.inputs)) and not any(sizes_in(node.op))
        match op:
            case Reduce("add") if is_mask(node.inputs[0]):
                return everywhere(value, Range(0, node.inputs[0].type.capacity // value.type.size))
            case Check():
                return of(node.inputs[0], depth - 1)
            case Reduce("min" | "max" as combiner, axes) if short:
                low, high = (getattr(side, combiner)(axes, keepdims=True) for side in of(node.inputs[0], depth - 1))
                return low, high
            case Elementwise(expr) if short:
                sides = [[np.broadcast_to(side, value.shape) for side in of(x, depth - 1)] for x in node.inputs]
                operands = ([Range(int(low[p]), int(high[p])) for low, high in sides] for p in np.ndindex(value.shape))
                limits = np.array([astuple(_range(expr, x))[:2] for x in operands], object).reshape(*value.shape, 2)
                return limits[..., 0], limits[..., 1]
            case _ if short and isinstance(op, _MOVES):
                sources = zip(*(of(x, depth - 1) for x in node.inputs), strict=True)
                low, high = (np.asarray(op.evaluate(*side)[0], object) for side in sources)
                return low, high
        return everywhere(value)

    def is_mask(value: Value) -> bool:
        node = producers.get(value)
        return node is not None and node.op == Elementwise(Cast(Operand(0, DType.BOOL), value.dtype))

    return of(value, _DEPTH)


def _range(expr: Expr, operands: list[Range]) -> Range:
    found: Range | None = None
    match expr:
        case Operand(position):
            found = operands[position]
        case Const(number, dtype) if dtype.is_integer:
            found = Range(int(number), int(number))
        case Cast(inner) if inner.dtype.is_integer:
            found = _range(inner, operands)
        case Select(_, then, otherwise):
            found = _range(then, operands) | _range(otherwise, operands)
        case Apply("add" | "sub" | "mul" | "min" | "max" as function, args, dtype) if dtype.is_integer:
            found = of_function(function, dtype, *(_range(x, operands) for x in args))
    # A result that may have wrapped around can be anything.
    return found if found and found.fits(expr.dtype) else _ANY
