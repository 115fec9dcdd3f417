"""Reductions along axes, the places of extremes, running sums and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, select
from tilewright.core.sizes import bound, larger
from tilewright.frontend.decompositions import cumulative, place_of_extreme
from tilewright.frontend.onnx.node import OnnxNode, listed, normal_axis, single
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.composites import Softmax

_LARGEST_HALF = 65504


def _real(dtype: DType) -> DType:
    return dtype.arithmetic if dtype.is_float else DType.F64


def mean_over(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    if not x.dtype.is_float:
        return _integer_mean(b, x, axes, larger(count, 1))
    total = b.reduce("add", b.cast(x, x.dtype.arithmetic), axes)
    return b.map(lambda total: cast(total / count, x.dtype), total)


def _integer_mean(b: Builder, x: Value, axes: Sequence[int], count: int) -> Value:
    """The exact mean, rounded toward zero. It always fits the type, although the sum may not."""
    if x.dtype.size < 8:
        return b.map(lambda total: cast(total / count, x.dtype), b.reduce("add", b.cast(x, DType.I64), axes))
    wholes = b.reduce("add", b.map(lambda x: apply("floor_div", x, count), x), axes)
    rests = b.reduce("add", b.map(lambda x: apply("mod", x, count), x), axes)

    def mean(wholes: Expr, rests: Expr) -> Expr:
        floor = wholes + rests / count
        return select((floor < 0) & (apply("mod", rests, count) > 0), floor + 1, floor) if x.dtype.is_signed else floor

    return b.map(mean, wholes, rests)


def _sum_of(term: Callable[[Expr], Expr], finish: str = "") -> Callable[[Builder, Value, Sequence[int]], Value]:
    def reduce(b: Builder, x: Value, axes: Sequence[int]) -> Value:
        total = b.reduce(
            "add", b.map(lambda x: term(cast(x, _real(x.dtype) if finish else x.dtype.arithmetic)), x), axes
        )
        return b.map(lambda total: cast(apply(finish, total) if finish else total, x.dtype), total)

    return reduce


def _log_sum_exp(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    real = b.cast(x, _real(x.dtype))
    shift = b.map(lambda peak: select(apply("abs", peak) < math.inf, peak, 0), b.reduce("max", real, axes))
    total = b.reduce("add", b.map(lambda x, shift: apply("exp", x - shift), real, shift), axes)
    return b.map(lambda total, shift: cast(apply("log", total) + shift, x.dtype), total, shift)


REDUCTIONS: dict[str, Callable[[Builder, Value, Sequence[int]], Value]] = {
    "ReduceSum": lambda b, x, axes: b.reduce("add", x, axes),
    "ReduceProd": lambda b, x, axes: b.reduce("mul", x, axes),
    "ReduceMax": lambda b, x, axes: b.reduce("max", x, axes),
    "ReduceMin": lambda b, x, axes: b.reduce("min", x, axes),
    "ReduceMean": mean_over,
    "ReduceL1": _sum_of(lambda x: apply("abs", x)),
    "ReduceL2": _sum_of(lambda x: x * x, "sqrt"),
    "ReduceSumSquare": _sum_of(lambda x: x * x),
    "ReduceLogSum": _sum_of(lambda x: x, "log"),
    "ReduceLogSumExp": _log_sum_exp,
}


def reduced_axes(node: OnnxNode, rank: int, axes: Value | None) -> list[int]:
    given = listed(node, "axes", axes) or (() if node.flag("noop_with_empty_axes") else range(rank))
    return sorted({normal_axis(axis, rank) for axis in given})


def _kept(b: Builder, node: OnnxNode, result: Value, axes: Sequence[int]) -> Value:
    return (
        result if node.flag("keepdims") else b.reshape(result, (n for p, n in enumerate(result.shape) if p not in axes))
    )


@operator(*REDUCTIONS)
def reduction(b: Builder, node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    which = reduced_axes(node, x.rank, axes)
    return _kept(b, node, REDUCTIONS[node.op_type](b, x, which), which)


@operator("ArgMax", "ArgMin")
def arg_extreme(b: Builder, node: OnnxNode, x: Value) -> Value:
    axis = node.axis(x.rank)
    return _kept(
        b, node, place_of_extreme(b, x, axis, node.op_type[3:].lower(), node.flag("select_last_index")), [axis]
    )


@operator("Softmax", "LogSoftmax", "Hardmax")
def softmax(b: Builder, node: OnnxNode, x: Value) -> Value:
    axis, rows = node.axis(x.rank, 1 if node.opset < 13 else -1), x
    if node.opset < 13 and math.prod(x.shape[axis + 1 :]) != 1:
        rows = b.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    if node.op_type == "Hardmax" and x.type.size:
        indices = b.positions(rows.shape[axis], axis, rows.rank)
        result = b.map(lambda i, j: cast(apply("eq", i, j), x.dtype), place_of_extreme(b, rows, axis, "max"), indices)
    elif node.op_type == "Softmax" and x.dtype is DType.F16 and bound(rows.shape[axis]) <= _LARGEST_HALF:
        # ONNX defines it by steps that each round to float16, and its test data shows that in the last bit.
        powers = b.map(lambda x, peak: apply("exp", x - peak), rows, b.reduce("max", rows, [axis]))
        result = b.apply("div", powers, b.reduce("add", powers, [axis]))
    else:
        result = b.add(Softmax(axis, log=node.op_type == "LogSoftmax"), rows)
    return b.reshape(result, x.shape)


@operator("CumSum", "CumProd")
def running_total(b: Builder, node: OnnxNode, x: Value, axis: Value) -> Value:
    def running(axis: int) -> Value:
        combiner = "add" if node.op_type == "CumSum" else "mul"
        return cumulative(b, combiner, x, axis, node.flag("exclusive"), node.flag("reverse"))

    axis = single(b, axis, "the axis")
    if axis.constant is not None:
        return running(normal_axis(int(axis.constant), x.rank))
    # The axis does not change the result's shape, so it can be chosen at run time.
    expect(x.rank > 0, "a scalar has no axis")
    return b.take(b.stack(map(running, range(x.rank)), 0), b.checked_indices(axis, x.rank), 0)
