"""Hides powers of two from the C++ compiler, where it would turn them into Helium's fixed-point conversions.

    float(x[i]) * 0.0625   =>   float(x[i]) * opaque(0.0625)

Clang makes one `vcvt` of a conversion and such a product. If the loop also uses the count of fraction bits as a number,
such as a stride of 4, it encodes a register's number in place of the count, and the results are wrong.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Const, Expr
from tilewright.hardware.target import Target
from tilewright.tree.nodes import Function
from tilewright.tree.traversal import map_own_expressions, rewrite


def hide_powers(function: Function, target: Target) -> Function:
    if not target.toolchain or target.toolchain.architecture != "arm" or not target.vector.bytes > 4:
        return function
    body = rewrite(function.body, lambda node: map_own_expressions(node, lambda expr: scalar.rewrite(expr, _hidden)))
    return replace(function, body=body)


def _is_power(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value != 1 and math.frexp(expr.value)[0] == 0.5


def _hidden(expr: Expr) -> Expr:
    if not isinstance(expr, Apply) or expr.dtype is not DType.F32:
        return expr
    match expr:
        case Apply("add", (x, y)) if x == y:
            return _hidden(x * 2)
        case Apply("div", (x, Const(divisor) as y)) if _is_power(y) and 2.0**-32 <= divisor <= 2.0**32:
            return _hidden(x * (1 / divisor))
        case Apply("mul", args):
            return replace(expr, args=tuple(scalar.apply("opaque", x) if _is_power(x) else x for x in args))
    return expr
