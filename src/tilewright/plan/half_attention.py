"""Gives attention its operands in float16 where it reads and writes that type, so that tensor cores can multiply them.

%y = Cast<f16>(Attention(Cast<f32>(%q), Cast<f32>(%k), Cast<f32>(%v), %bias))   =>   %y = Attention(%q, %k, %v, %bias)

The scores and the sums stay in float32. The weights are rounded to float16, which `exact` and `fused` do not allow.
"""

from __future__ import annotations

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Cast, Const, Operand, Select, select
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Attention
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Reshape, Transpose
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite


@everywhere
def narrow_attention(graph: Graph) -> Graph:
    return rewrite(graph, _at_rounding)


def _at_rounding(rewriter: Rewriter, node: Node) -> Value | None:
    match node.op:
        case Elementwise(Cast(Operand(dtype=DType.F32), DType.F16)):
            return _result(rewriter, node.inputs[0])
    return None


def _result(rewriter: Rewriter, value: Value) -> Value | None:
    """The value in float16, if it only rearranges the result of such an attention, or clears rows of it."""
    if not (node := rewriter.private_producer(value)):
        return None
    match node.op:
        case Attention() if len(operands := [y for x in node.inputs[:3] if (y := _operand(rewriter, x))]) == 3:
            rewriter.absorb(node)
            return rewriter.add(node.op, *operands, *node.inputs[3:])
        case Reshape() | Transpose() if inner := _result(rewriter, node.inputs[0]):
            return rewriter.add(node.op, inner)
        case Elementwise(Select(Operand(0), Const(0), Operand(1))) if inner := _result(rewriter, node.inputs[1]):
            return rewriter.map(lambda is_cleared, x: select(is_cleared, 0, x), node.inputs[0], inner)
    return None


def _operand(rewriter: Rewriter, value: Value) -> Value | None:
    """The same numbers in float16, if they have come from that."""
    if value.constant is not None:
        with np.errstate(over="ignore"):
            halves = value.constant.astype(np.float16)
        return rewriter.constant(halves, name=value.name) if np.array_equal(halves, value.constant) else None
    if not (node := rewriter.producer(value)):
        return None
    match node.op:
        case Elementwise(Cast(Operand(dtype=DType.F16))):
            return node.inputs[0]
        case Reshape() | Transpose() if inner := _operand(rewriter, node.inputs[0]):
            return rewriter.add(node.op, inner)
    return None
