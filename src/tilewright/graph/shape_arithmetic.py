"""Folds the arithmetic that exporters do on shapes, when some extents are run-time sizes.

    Shape(x)[2] * 2      Floor(Cast<float>(Shape(x)[2]) * 0.5)      Where(Shape(x) == -1, 1, Shape(x))

are each known as sizes, and so can be the shape of another tensor.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Apply, Cast, Const, Expr, Operand, Select
from tilewright.core.sizes import Size, Undecided, larger, same, sizes_in, smaller, surely
from tilewright.graph.nodes import Node
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from tilewright.graph.ops.indexing import Gather
from tilewright.graph.ops.reductions import Reduce

MAX_ENTRIES = 64
_EXACT_FLOAT = 1 << 24
"""Up to here, float32 holds every whole number."""


class _UnknownError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Ratio:
    """A float that is exactly `numerator / denominator`, or, without `is_exact`, that rounded once."""

    holds_sizes: ClassVar[bool] = True
    numerator: int
    denominator: int = 1
    is_exact: bool = True

    def __post_init__(self) -> None:
        if not surely(abs(self.numerator) < _EXACT_FLOAT):
            raise _UnknownError

    @property
    def floor(self) -> int:
        return self.numerator // self.denominator


def _ratio(value: Any) -> Ratio:
    if isinstance(value, Ratio) and value.is_exact:
        return value
    if isinstance(value, Ratio) or not math.isfinite(value):
        raise _UnknownError
    return Ratio(*Fraction(float(value)).as_integer_ratio())


def _truncated(value: int, divisor: int) -> int:
    if divisor == 0:
        raise _UnknownError
    return value // divisor if (value >= 0) == bool(divisor > 0) else -(-value // divisor)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda a, b: a // b if surely(a >= 0) and surely(b >= 0) and b != 0 else _truncated(a, b),
    "floor_div": operator.floordiv,
    "mod": operator.mod,
    "neg": operator.neg,
    "abs": abs,
    "min": smaller,
    "max": larger,
    "eq": lambda a, b: bool(same(a, b)),
    "ne": lambda a, b: not same(a, b),
    "lt": lambda a, b: bool(a < b),
    "le": lambda a, b: bool(a <= b),
    "gt": lambda a, b: bool(a > b),
    "ge": lambda a, b: bool(a >= b),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
}


def _on_floats(function: str, args: Sequence[Any]) -> Any:
    if function in ("floor", "ceil") and isinstance(x := args[0], Ratio):
        return Ratio(x.floor if function == "floor" else -(-x.numerator // x.denominator))
    if len(args) != 2:
        raise _UnknownError
    a, b = map(_ratio, args)
    if function == "mul":
        return Ratio(a.numerator * b.numerator, a.denominator * b.denominator)
    if function == "div" and not isinstance(b.numerator, Size) and b.numerator > 0:
        divisor = a.denominator * b.numerator
        return Ratio(a.numerator * b.denominator, divisor, is_exact=divisor.bit_count() == 1)
    common = math.lcm(a.denominator, b.denominator)
    left, right = (x.numerator * (common // x.denominator) for x in (a, b))
    if function not in ("add", "sub", "min", "max", "eq", "ne", "lt", "le", "gt", "ge"):
        raise _UnknownError
    result = _ON_INTEGERS[function](left, right)
    return result if isinstance(result, bool) else Ratio(result, common)


def _converted(value: Any, dtype: DType) -> Any:
    if dtype is DType.F16 or (dtype is DType.BOOL and isinstance(value, Ratio | float)):
        raise _UnknownError
    if dtype.is_float:
        return value if isinstance(value, Ratio) else _ratio(value) if isinstance(value, float) else Ratio(value + 0)
    if isinstance(value, Ratio | float):
        exact = value if isinstance(value, Ratio) else _ratio(value)
        value = _truncated(exact.numerator, exact.denominator)
    return not same(value, 0) if dtype is DType.BOOL else value + 0


def _value(expr: Expr, operands: Sequence[Any]) -> Any:
    match expr:
        case Const(value):
            return value
        case Operand(position):
            return operands[position]
        case Select(Apply("lt" | "le" | "gt" | "ge" as test, (a, b)), then, other) if {then, other} == {a, b}:
            takes_less = (then == a) == (test in ("lt", "le"))
            return _value(Apply("min" if takes_less else "max", (a, b), a.dtype), operands)
        case Select(condition, then, otherwise):
            return _value(then if _value(condition, operands) else otherwise, operands)
        case Cast(inner, dtype):
            result = _converted(_value(inner, operands), dtype)
        case Apply(function, args) if args[0].dtype.is_float:
            return _on_floats(function, [_value(arg, operands) for arg in args])
        case Apply(function, args) if function in _ON_INTEGERS:
            result = _ON_INTEGERS[function](*(_value(arg, operands) for arg in args))
        case _:
            raise _UnknownError
    if expr.dtype.is_integer and not (result >= expr.dtype.lowest and result <= expr.dtype.highest):
        raise _UnknownError  # It would wrap around.
    return result


def known_result(node: Node) -> Array | None:
    """The result as an array of numbers, sizes and ratios, if the node only computes with those."""
    op, arrays = node.op, [x.known for x in node.inputs]
    shapes = tuple(x.shape for x in (*node.inputs, *node.outputs))
    if any(array is None for array in arrays) or any(sizes_in((op, shapes))):
        return None
    if any(math.prod(shape) > MAX_ENTRIES for shape in shapes):
        return None
    objects = [np.asarray(array).astype(object) for array in arrays]
    try:
        match op:
            case Reshape() | Transpose() | Slice() | Broadcast() | Concat() | Pad():
                return np.asarray(op.evaluate(*objects)[0], object)
            case Gather() if all(x.constant is not None for x in node.inputs[1:]):
                return np.asarray(op.evaluate(objects[0], *map(np.asarray, arrays[1:]))[0], object)
            case Elementwise(expr):
                each = np.frompyfunc(lambda *operands: _value(expr, operands), len(objects), 1)
                return np.asarray(each(*objects), object)
            case Reduce(combiner, axes) if node.output.dtype is DType.I64 and objects[0].size:
                combine = np.frompyfunc(_ON_INTEGERS[combiner], 2, 1)
                return functools.reduce(lambda x, axis: combine.reduce(x, axis, keepdims=True), axes, objects[0])
    except (_UnknownError, Undecided, ZeroDivisionError):
        pass
    return None


def as_numbers(known: Array, dtype: DType) -> Array | None:
    """The plain array, if no size is left in it."""
    numerators = (x.numerator if isinstance(x, Ratio) else x for x in known.flat)
    if any(isinstance(x, Size) for x in numerators):
        return None
    numbers = [x.numerator / x.denominator if isinstance(x, Ratio) else x for x in known.flat]
    return np.array(numbers, dtype.numpy).reshape(known.shape)
