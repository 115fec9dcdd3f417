"""Elementwise operators of several operands."""

from __future__ import annotations

import functools

from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply, select
from tilewright.frontend.decompositions import cumulative
from tilewright.frontend.tflite.fixed_point import normalized, product, rescaled
from tilewright.frontend.tflite.registry import FLOAT, NUMBERS, REAL, TfliteNode, operator
from tilewright.frontend.tflite.requantization import (
    Destination,
    Sums,
    activated,
    multiplied,
    requantized,
    split_factor,
    steps,
)
from tilewright.frontend.tflite.sums import aligned, quantized_sum
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.quantize.requantize import shifted

_COMPARISONS = {
    "EQUAL": "eq",
    "NOT_EQUAL": "ne",
    "LESS": "lt",
    "LESS_EQUAL": "le",
    "GREATER": "gt",
    "GREATER_EQUAL": "ge",
}
_PLAIN = {"MAXIMUM": "max", "MINIMUM": "min", "LOGICAL_AND": "and", "LOGICAL_OR": "or", "FLOOR_MOD": "mod"}


def _destination(node: TfliteNode, *operands: Tensor) -> Destination:
    expect(all(x.dtype is node.output.dtype for x in operands), "its inputs and its output differ in type")
    return Destination.of(node.output, node.option("fused_activation_function"))


@operator("ADD", "SUB", types=NUMBERS)
def add(b: Builder, node: TfliteNode, x: Tensor, y: Tensor) -> Value:
    if not x.is_quantized:
        total = b.apply(node.operator.lower(), x.value, y.value)
        if (node.operator, x.dtype) == ("ADD", DType.I32) and node.option("fused_activation_function"):
            node.note_departure("ignores the fused activation of an int32 sum")
            return total
        return activated(b, node, total)
    sign = 1 if node.operator == "ADD" else -1
    return quantized_sum(b, (x, y), sign, node.output.scale, _destination(node, x, y), node.rounding)


@operator("MUL", types=NUMBERS)
def multiply(b: Builder, node: TfliteNode, x: Tensor, y: Tensor) -> Value:
    if not x.is_quantized:
        return activated(b, node, b.apply("mul", x.value, y.value))
    to, reach = _destination(node, x, y), 255**2 if x.dtype is DType.I8 else 1 << 30
    products = Sums(b.map(lambda p, q: steps(p, x) * steps(q, y), x.value, y.value), -reach, reach)
    return requantized(b, products, x.scale * y.scale / node.output.scale, to, node.rounding)


@operator("DIV", types=NUMBERS)
def divide(b: Builder, node: TfliteNode, x: Tensor, y: Tensor) -> Value:
    if not x.is_quantized:
        return activated(b, node, b.apply("div", x.value, y.value))
    to = _destination(node, x, y)
    multiplier, exponent = map(int, split_factor(x.scale / (y.scale * node.output.scale)))
    dividend = b.map(lambda p: steps(p, x), x.value)
    size = b.map(lambda q: apply("max", apply("abs", steps(q, y)), 1), y.value)
    inverse = b.map(lambda size: apply("reciprocal_of_one_plus", normalized(size)), size)
    inverse = b.map(lambda inverse, q: select(q < y.zero_point, -inverse, inverse), inverse, y.value)
    quotient = b.map(
        lambda p, inverse: product(apply("shift_left", p, apply("sign_bits", p)), inverse), dividend, inverse
    )
    shift = b.map(lambda p, size: apply("sign_bits", p) - apply("sign_bits", size) + (30 - exponent), dividend, size)
    return b.map(lambda x, shift: to.finish(rescaled(x, multiplier, shift)), quotient, shift)


@operator("SQUARED_DIFFERENCE", types=(*REAL, DType.I32))
def squared_difference(b: Builder, node: TfliteNode, x: Tensor, y: Tensor) -> Value:
    if not x.is_quantized:
        return b.map(lambda d: d * d, b.apply("sub", x.value, y.value))
    to, bits, common = _destination(node, x, y), 7 if x.dtype is DType.I8 else 0, 2 * max(x.scale, y.scale)
    difference = b.map(lambda p, q: aligned(p, x, common, bits) - aligned(q, y, common, bits), x.value, y.value)
    squares = Sums(b.map(lambda d: d * d, difference), 0, 1 << 30)
    return requantized(b, squares, common * common / (node.output.scale * 4**bits), to, node.rounding)


def _total_of_bytes(b: Builder, node: TfliteNode, x: Tensor, total: Value) -> Value:
    """Brings a sum of the steps of tensors like `x` to the node's result."""
    if x.zero_point:
        node.note_departure("subtracts the zero point once too often")
    to, factor = _destination(node, x), 2 * x.scale / (node.output.scale * 2**20)
    return b.map(lambda total: to.finish(multiplied(shifted(total - x.zero_point, 19), factor)), total)


@operator("ADD_N", types=(*FLOAT, DType.I8))
def add_many(b: Builder, node: TfliteNode, x: Tensor, *others: Tensor) -> Value:
    parts = [b.map(functools.partial(steps, tensor=x), y.value) if x.is_quantized else y.value for y in (x, *others)]
    total = functools.reduce(functools.partial(b.apply, "add"), parts)
    return _total_of_bytes(b, node, x, total) if x.is_quantized else total


@operator("CUMSUM", types=(*FLOAT, DType.I8))
def cumulative_sum(b: Builder, node: TfliteNode, x: Tensor, axis: Tensor) -> Value:
    terms = b.map(lambda p: steps(p, x), x.value) if x.is_quantized else x.value
    total = cumulative(b, "add", terms, x.axis_from(axis), node.option("exclusive"), node.option("reverse"))
    return _total_of_bytes(b, node, x, total) if x.is_quantized else total


@operator("MAXIMUM", "MINIMUM", types=NUMBERS)
@operator("LOGICAL_AND", "LOGICAL_OR", types=(DType.BOOL,))
@operator("FLOOR_MOD", types=(*FLOAT, DType.I32))
def of_stored_values(b: Builder, node: TfliteNode, x: Tensor, y: Tensor) -> Value:
    return b.apply(_PLAIN[node.operator], x.value, y.value)


@operator("FLOOR_DIV", types=(*FLOAT, DType.I32))
def floor_divide(b: Builder, node: TfliteNode, x: Tensor, y: Tensor) -> Value:
    return b.map(lambda x, y: apply("floor", x / y) if x.dtype.is_float else apply("floor_div", x, y), x.value, y.value)


@operator(*_COMPARISONS, types=(*NUMBERS, DType.BOOL))
def compare(b: Builder, node: TfliteNode, x: Tensor, y: Tensor) -> Value:
    function = _COMPARISONS[node.operator]
    if not (x.is_quantized and x.quantization):
        return b.apply(function, x.value, y.value)
    expect(x.dtype is y.dtype, "its inputs differ in type")
    return b.map(lambda p, q: apply(function, aligned(p, x, 1, 8), aligned(q, y, 1, 8)), x.value, y.value)


@operator("SELECT_V2", data=1)
def choose(b: Builder, node: TfliteNode, condition: Tensor, x: Tensor, y: Tensor) -> Value:
    return b.map(select, condition.value, x.value, y.value)
