"""Elementwise arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, apply, cast, select
from tilewright.frontend.onnx.node import OnnxNode, single
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.tensors import dtype_of
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.routines import Reinterpret

_SAME_NAME = "Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Exp Expm1 Floor Log Log1p Mul Neg Not Or"
FUNCTIONS = {name: name.lower() for name in f"{_SAME_NAME} Round Sigmoid Sin Sinh Sqrt Sub Tan Tanh".split()} | {
    "BitwiseAnd": "bit_and",
    "BitwiseNot": "bit_not",
    "BitwiseOr": "bit_or",
    "BitwiseXor": "bit_xor",
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "HardSwish": "hard_swish",
    "Less": "lt",
    "LessOrEqual": "le",
    "Xor": "ne",
}


@operator(*FUNCTIONS)
def scalar_function(b: Builder, node: OnnxNode, *operands: Value) -> Value:
    return b.apply(FUNCTIONS[node.op_type], *operands)


@operator("Sum", "Max", "Min")
def variadic(b: Builder, node: OnnxNode, *operands: Value) -> Value:
    function = {"Sum": "add", "Max": "max", "Min": "min"}[node.op_type]
    return functools.reduce(lambda left, right: b.apply(function, left, right), operands)


@operator("Mean")
def mean(b: Builder, node: OnnxNode, *operands: Value) -> Value:
    dtype = operands[0].dtype
    total = functools.reduce(lambda x, y: b.apply("add", x, y), (b.cast(x, dtype.arithmetic) for x in operands))
    return b.map(lambda x: cast(x / len(operands), dtype), total)


@operator("Erf")
def erf(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.map(lambda x: cast(apply("erf", x if x.dtype.is_float else cast(x, DType.F64)), x.dtype), x)


@operator("Reciprocal")
def reciprocal(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.map(lambda x: 1 / x, x)


@operator("Sign")
def sign(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.map(lambda x: select(x > 0, 1, select(x < 0, -1, x) if x.dtype.is_signed else x), x)


@operator("Mod")
def mod(b: Builder, node: OnnxNode, x: Value, y: Value) -> Value:
    return b.apply("fmod" if node.flag("fmod") else "mod", x, y)


@operator("Pow")
def power(b: Builder, node: OnnxNode, base: Value, exponent: Value) -> Value:
    def raised(x: Expr, y: Expr) -> Expr:
        if isinstance(y, Const) and y.value in (1, 2, 3):
            return cast(functools.reduce(Expr.__mul__, [cast(x, x.dtype.arithmetic)] * int(y.value)), x.dtype)
        if x.dtype is y.dtype:
            return apply("pow", x, y)
        common = DType.F64 if x.dtype.is_float or y.dtype.is_float else DType.I64
        return cast(apply("pow", cast(x, common), cast(y, common)), x.dtype)

    return b.map(raised, base, exponent)


@operator("BitShift")
def bit_shift(b: Builder, node: OnnxNode, x: Value, y: Value) -> Value:
    return b.apply(node.lookup("direction", {"LEFT": "shift_left", "RIGHT": "shift_right"}), x, y)


@operator("IsNaN")
def is_nan(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.apply("ne", x, x)


@operator("IsInf")
def is_inf(b: Builder, node: OnnxNode, x: Value) -> Value:
    positive, negative = node.flag("detect_positive"), node.flag("detect_negative")
    if positive and negative:
        return b.map(lambda x: apply("eq", apply("abs", x), math.inf), x)
    return b.map(lambda x: apply("eq", x, math.inf if positive else -math.inf if negative else math.nan), x)


@operator("Where")
def where(b: Builder, node: OnnxNode, condition: Value, then: Value, otherwise: Value) -> Value:
    return b.map(select, condition, then, otherwise)


@operator("Clip")
def clip(b: Builder, node: OnnxNode, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if node.opset < 11:
        low, high = (b.constant(node.number(name), DType.F32) for name in ("min", "max"))
    given = {name: b.cast(single(b, v, "a bound"), x.dtype) for name, v in (("max", low), ("min", high)) if v}

    def clipped(x: Expr, *bounds: Expr) -> Expr:
        for function, bound in zip(given, bounds, strict=True):
            x = apply(function, x, bound)
        return x

    return b.map(clipped, x, *given.values())


@operator("Cast", widened=True)
def cast_to(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.cast(x, dtype_of(node.integer("to")))


@operator("BitCast")
def bit_cast(b: Builder, node: OnnxNode, x: Value) -> Value:
    dtype = dtype_of(node.integer("to"))
    return b.cast(b.add(Reinterpret(DType.U8 if dtype is DType.BOOL else dtype), x), dtype)


@operator("CastLike", widened=True)
def cast_like(b: Builder, node: OnnxNode, x: Value, like: Value) -> Value:
    return b.cast(x, dtype_of(node.element_types[1]))
