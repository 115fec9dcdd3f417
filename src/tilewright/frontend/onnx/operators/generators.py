"""Operators that make tensors from attributes and shapes."""

from __future__ import annotations

import math

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply, cast
from tilewright.core.sizes import larger
from tilewright.frontend.limits import check_shape, check_table
from tilewright.frontend.onnx.measuring import extents, measure
from tilewright.frontend.onnx.node import OnnxNode, known, single
from tilewright.frontend.onnx.operands import Operand, Text, Widened
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.tensors import dtype_of, text_constant, unsupported_type
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import Check


@operator("Constant")
def constant(b: Builder, node: OnnxNode) -> Operand:
    given = [(name, value) for name, value in node.attributes.items() if "value" in name]
    expect(len(given) == 1, "it takes exactly one value")
    ((name, value),) = given
    if isinstance(value, Value | Widened | Text):
        return value
    if "string" in name:
        return text_constant(node.outputs[0], [value], ()) if isinstance(value, str) else text_constant(name, value)
    return b.constant(value, DType.F32 if "float" in name else DType.I64, node.outputs[0])


@operator("ConstantOfShape")
def constant_of_shape(b: Builder, node: OnnxNode, shape: Value) -> Value:
    wanted, fill = extents(b, shape, "the shape"), node.attributes.get("value") or b.constant(0, DType.F32)
    check_shape(wanted)
    if isinstance(fill, Widened):
        raise unsupported_type(fill.element_type)
    expect(isinstance(fill, Value), "its value must be a number")
    return b.broadcast(single(b, fill, "the value"), wanted)


def _run_time_range(b: Builder, node: OnnxNode, start: Value, limit: Value, delta: Value) -> Value:
    if start.dtype.is_float:
        steps = b.map(lambda a, z, step: cast(apply("ceil", (z - a) / step), DType.I64), start, limit, delta)
        count = measure(b, steps, node.outputs[0], role="the length of the range")
    elif delta.constant is not None and delta.constant != 0:
        from_zero = start.constant is not None and start.constant == 0
        span = limit if from_zero else b.apply("sub", limit, start)
        name = limit.name if from_zero else node.outputs[0]
        count = -(-measure(b, span, name, role="the length of the range") // int(delta.constant))
    else:
        delta = b.add(Check("the step of a range is 0"), delta, b.map(lambda step: apply("ne", step, 0), delta))
        steps = b.map(lambda a, z, step: -apply("floor_div", a - z, step), start, limit, delta)
        count = measure(b, steps, node.outputs[0], role="the length of the range")
    index = b.positions(larger(count, 0), dtype=start.dtype)
    return b.map(lambda i, first, step: first + i * step, index, start, delta)


@operator("Range")
def arange(b: Builder, node: OnnxNode, start: Value, limit: Value, delta: Value) -> Value:
    ends = [single(b, x, "a bound") for x in (start, limit, delta)]
    if any(x.constant is None for x in ends):
        return _run_time_range(b, node, *ends)
    first, last, step = (known(x, "the range").item() for x in ends)
    expect(step != 0 and math.isfinite((last - first) / step), f"there is no range from {first} to {last} by {step}")
    count = max(math.ceil((last - first) / step), 0) if start.dtype.is_float else max(-((first - last) // step), 0)
    check_table(count)
    return b.constant(first + np.arange(count) * step, start.dtype, node.outputs[0])


@operator("EyeLike")
def eye_like(b: Builder, node: OnnxNode, x: Value) -> Value:
    expect(x.rank == 2, "it takes a matrix")
    dtype = dtype_of(node.integer("dtype", node.element_types[0]))
    rows, columns = (b.positions(extent, axis, 2) for axis, extent in enumerate(x.shape))
    return b.map(lambda i, j: cast(apply("eq", j - i, node.integer("k")), dtype), rows, columns)
