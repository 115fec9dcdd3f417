"""Makes one operation of a clamp between constants. GCC for Arm does not find `ssat` by itself.

min(max(x, -128), 127)      =>      clamp(x, -128, 127)
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Const, Expr
from tilewright.tree.nodes import Function
from tilewright.tree.traversal import map_own_expressions, rewrite


def join_clamps(function: Function) -> Function:
    body = rewrite(function.body, lambda node: map_own_expressions(node, lambda x: scalar.rewrite(x, _joined)))
    return replace(function, body=body)


def _joined(part: Expr) -> Expr:
    match part:
        case Apply("min", (Apply("max", (x, Const() as low)), Const() as high), DType.I32):
            return scalar.apply("clamp", x, low, high)
    return part
