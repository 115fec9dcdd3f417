"""Conversions to and from quantized tensors, and their products in integers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.core.dtypes import DType, format_shape
from tilewright.core.scalar import apply, cast, select
from tilewright.frontend.onnx.node import OnnxNode, along, single
from tilewright.frontend.onnx.operators.convolution import conv_window
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.tensors import dtype_of
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same
from tilewright.graph.ops.quantized import Dequantize, Quantize, signed
from tilewright.graph.ops.windows import Conv
from tilewright.graph.packed_matrix import packed_matrix


def _spread(b: Builder, node: OnnxNode, x: Value, parameter: Value) -> Value:
    """A scale or zero point for the tensor, for each entry of an axis, or for each block, shaped to broadcast."""
    block = node.integer("block_size", 0)
    if parameter.type.size == 1:
        return b.reshape(parameter, ())
    axis = node.axis(x.rank, 1)
    if block <= 0:
        what = f"{parameter.type} does not have one entry for each of the {x.shape[axis]} along axis {axis}"
        expect_same(parameter.shape, (x.shape[axis],), what)
        return along(b, parameter, axis, x.rank)
    blocks = (*x.shape[:axis], -(-x.shape[axis] // block), *x.shape[axis + 1 :])
    expect_same(parameter.shape, blocks, f"blocks of {block} need {format_shape(blocks)} scales, not {parameter.type}")
    if parameter.constant is not None:
        return b.constant(parameter.constant.take(np.arange(x.shape[axis]) // block, axis), name=parameter.name)
    return b.take(parameter, b.constant(np.arange(x.shape[axis]) // block), axis)


def _in_blocks(b: Builder, node: OnnxNode, x: Value, scale: Value, zero_point: Value | None) -> Value | None:
    """A constant matrix of bytes or less, which stays packed. Its blocks run down the rows of the packed form."""
    zero = zero_point.constant if zero_point else np.zeros(scale.shape, np.int8)
    if x.constant is None or scale.constant is None or zero is None or x.rank != 2 or x.dtype.size != 1:
        return None
    axis, block = node.axis(2, 1), node.integer("block_size")
    order = (axis, 1 - axis)
    blocks = tuple(-(-extent // block) if p == axis else extent for p, extent in enumerate(x.shape))
    if not x.type.size or not scale.shape == zero.shape == blocks or not np.isfinite(scale.constant).all():
        return None
    q, scales, zeros = (array.transpose(order) for array in (x.constant, scale.constant, zero))
    return b.transpose(packed_matrix(b, q, scales, zeros, block, x.name), order)


def _check_scale(scale: Value) -> Value:
    expect(scale.constant is None or bool(np.isfinite(scale.constant).all()), "a scale is NaN or infinite")
    return scale


def quantize(b: Builder, x: Value, scale: Value, zero_point: Value) -> Value:
    expect(scale.constant is None or bool(scale.constant.all()), "the scale is zero")
    return b.add(Quantize(), x, _check_scale(scale), zero_point)


def dequantize(b: Builder, x: Value, scale: Value, zero_point: Value | None) -> Value:
    return b.add(Dequantize(), x, _check_scale(scale), zero_point or b.constant(0, x.dtype))


@operator("QuantizeLinear", "com.microsoft::QuantizeLinear")
def quantize_linear(b: Builder, node: OnnxNode, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    wanted = dtype_of(code) if (code := node.integer("output_dtype", 0)) else None
    zero_point = zero_point or b.constant(0, wanted or DType.U8)
    expect(wanted in (None, zero_point.dtype), f"output_dtype is {wanted}, but the zero point is {zero_point.dtype}")
    if precision := node.integer("precision", 0):
        scale = b.cast(scale, dtype_of(precision))
    scale = scale if scale.dtype.is_float else b.cast(scale, DType.F64)
    return quantize(b, x, _spread(b, node, x, scale), _spread(b, node, x, zero_point))


@operator("DequantizeLinear", "com.microsoft::DequantizeLinear", widened=True)
def dequantize_linear(b: Builder, node: OnnxNode, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    result = dtype_of(node.integer("output_dtype", 0) or node.element_types[1])
    if node.integer("block_size", 0) > 0 and result.size <= 4 and (matrix := _in_blocks(b, node, x, scale, zero_point)):
        return b.cast(matrix, result)
    scale = _spread(b, node, x, b.cast(scale, result if result.bits > scale.dtype.bits else scale.dtype))
    zero_point = zero_point and _spread(b, node, x, zero_point)
    if x.dtype.is_float:
        moved = b.apply("sub", x, zero_point) if zero_point else x
        return b.cast(b.apply("mul", moved, b.cast(scale, x.dtype)), result)
    return b.cast(dequantize(b, x, scale, zero_point), result)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(b: Builder, node: OnnxNode, x: Value) -> tuple[Value, Value, Value]:
    return quantize_dynamically(b, x)


def quantize_dynamically(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    """The uint8 tensor, with the scale and the zero point that span `x` and zero."""
    low = b.map(lambda x: apply("min", x, 0), b.reduce("min", x, range(x.rank), keep=False))
    high = b.map(lambda x: apply("max", x, 0), b.reduce("max", x, range(x.rank), keep=False))
    scale = b.map(lambda low, high: select(apply("eq", low, high), 1.0, (high - low) / 255), low, high)
    zero_point = b.map(lambda low, scale: cast(apply("round", -low / scale), DType.U8), low, scale)
    return b.add(Quantize(), x, scale, zero_point), scale, zero_point


def _signed_pair(b: Builder, x: Value, zero_point: Value | None) -> tuple[Value, Value]:
    """An operand and its zero point as int8, which is all that the kernels take."""
    return signed(b, x), signed(b, zero_point or b.constant(0, x.dtype))


def _less_product(b: Builder, total: Value, zero_point: Value, sums: Callable[[], Value]) -> Value:
    if zero_point.constant is not None and not zero_point.constant.any():
        return total
    return b.apply("sub", total, b.apply("mul", b.cast(zero_point, DType.I32), sums()))


def for_each_filter(b: Builder, parameter: Value, kernel: Value, axis: int) -> Value:
    if parameter.type.size == 1:
        return b.reshape(parameter, ())
    expect_same(parameter.shape, kernel.shape[:1], f"{parameter.type} does not fit {kernel.shape[0]} output channels")
    return along(b, parameter, axis, kernel.rank)


@operator("ConvInteger")
def conv_integer(
    b: Builder, node: OnnxNode, x: Value, kernel: Value, x_zero: Value | None = None, kernel_zero: Value | None = None
) -> Value:
    (x, x_zero), (kernel, kernel_zero) = _signed_pair(b, x, x_zero), _signed_pair(b, kernel, kernel_zero)
    x_zero, kernel_zero = single(b, x_zero, "the input's zero point"), for_each_filter(b, kernel_zero, kernel, 1)
    op = Conv(conv_window(node, x, kernel), node.integer("group"), DType.I32)
    op.infer(x.type, kernel.type)
    if x_zero.constant is not None:
        op = replace(op, pad_value=int(x_zero.constant))
    elif any(map(any, op.window.pads)):
        # The padding is a zero point that is known only at run time.
        pads = ((0, 0), (0, 0), *op.window.pads)
        inside = b.pad(b.ones((1, 1, *x.shape[2:]), DType.BOOL), pads, False)
        x = b.map(select, inside, b.pad(x, pads), x_zero)
        op = replace(op, window=replace(op.window, pads=((0, 0),) * (x.rank - 2)))

    def kernel_sums() -> Value:
        sums = along(b, b.reduce("add", b.cast(kernel, DType.I32), range(1, kernel.rank)), 1, x.rank)
        return _less_product(b, sums, kernel_zero, lambda: b.constant(math.prod(kernel.shape[1:]), DType.I32))

    window = (1 if op.groups == 1 else kernel.shape[0], *kernel.shape[1:])
    total = _less_product(b, b.add(op, x, kernel), x_zero, kernel_sums)
    return _less_product(b, total, kernel_zero, lambda: b.add(op, x, b.ones(window, DType.I8)))


def for_each_row(b: Builder, parameter: Value, matrix: Value) -> Value:
    """A scale or zero point of a left operand, where a vector runs down the rows."""
    if parameter.type.size == 1:
        return b.reshape(parameter, ())
    shaped = b.reshape(parameter, (*parameter.shape, 1)) if parameter.rank == 1 else parameter
    fits = 2 <= shaped.rank <= matrix.rank and shaped.shape[-2:] == (matrix.shape[-2], 1)
    expect(fits, f"{parameter.type} does not fit the rows of {matrix.type}")
    return shaped


def for_each_column(b: Builder, parameter: Value, matrix: Value) -> Value:
    if parameter.type.size == 1:
        return b.reshape(parameter, ())
    fits = max(parameter.rank, 2) <= matrix.rank and (1, *parameter.shape)[-2:] == (1, matrix.shape[-1])
    expect(fits, f"{parameter.type} does not fit the columns of {matrix.type}")
    return parameter


def integer_product(
    b: Builder,
    left: Value,
    right: Value,
    left_zero: Value | None,
    right_zero: Value | None,
    scales: Sequence[Value] = (),
) -> Value:
    """The int32 product, or with a scale for each operand the real one."""
    (left, left_zero), (right, right_zero) = _signed_pair(b, left, left_zero), _signed_pair(b, right, right_zero)
    shape = Builder().matmul(Value("", left.type), Value("", right.type), DType.I32).shape
    left = b.reshape(left, (1, *left.shape)) if left.rank == 1 else left
    right = b.reshape(right, (*right.shape, 1)) if right.rank == 1 else right
    left_zero, right_zero = for_each_row(b, left_zero, left), for_each_column(b, right_zero, right)
    depth = left.shape[-1]

    def column_sums() -> Value:
        sums = b.matmul(b.ones((1, depth), DType.I8), right, DType.I32)
        return _less_product(b, sums, right_zero, lambda: b.constant(depth, DType.I32))

    def row_sums() -> Value:
        return b.matmul(left, b.ones((depth, 1), DType.I8), DType.I32)

    total = _less_product(b, b.matmul(left, right, DType.I32), left_zero, column_sums)
    total = _less_product(b, total, right_zero, row_sums)
    if scales:
        by_row, by_column = for_each_row(b, scales[0], left), for_each_column(b, scales[1], right)
        total = dequantize(b, total, b.apply("mul", by_row, by_column), None)
    return b.reshape(total, shape)


def scaled_product(
    b: Builder,
    left: Value,
    left_scale: Value,
    left_zero: Value | None,
    right: Value,
    right_scale: Value,
    right_zero: Value | None,
) -> Value:
    """The integer product times both scales, which broadcast to it."""
    product = integer_product(b, left, right, left_zero, right_zero)
    wide = left_scale.dtype.arithmetic
    scales = [b.reshape(x, ()) if x.type.size == 1 else x for x in (left_scale, right_scale)]
    scale = b.map(lambda x, y: cast(x, wide) * cast(y, wide), *scales)
    result = b.map(lambda total, scale: cast(cast(total, wide) * scale, left_scale.dtype), product, scale)
    expect_same(result.shape, product.shape, f"the scales do not broadcast to {product.type}")
    return result


@operator("MatMulInteger")
def matmul_integer(
    b: Builder,
    node: OnnxNode,
    left: Value,
    right: Value,
    left_zero: Value | None = None,
    right_zero: Value | None = None,
) -> Value:
    return integer_product(b, left, right, left_zero, right_zero)


def real_values(b: Builder, x: Value | None, scale: Value | None, zero_point: Value | None) -> Value:
    """Dequantizes a tensor that has one scale."""
    expect(x is not None and scale is not None, "an input or its scale is missing")
    assert x and scale
    return dequantize(b, x, single(b, scale, "a scale"), zero_point and single(b, zero_point, "a zero point"))
