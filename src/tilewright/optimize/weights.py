"""Folds the constant scales after a convolution or a product into its weights, and the shifts into one bias.

    %a = Conv(%x, @w)                                                     %a = Conv(%x, @w')
    %y = Elementwise<max((x0 + x1) * x2 + x3, 0)>(%a, @b, @s, @t)   ->    %y = Elementwise<max(x0 + x1, 0)>(%a, @b')

This is batch normalization and every chain like it. Only floats are folded, where rounding may move, and only if no
constant overflows, underflows or cancels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core import scalar
from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Apply, Const, Expr, Operand
from tilewright.graph.builder import FOLDING_ALLOWANCE
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv
from tilewright.optimize.expressions import Operands, exchange, keeps_precision, operand_uses
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite

_CANCELLATION = 1 << 10
"""How many times larger than the final shift one on the way may be."""


@dataclass(frozen=True, slots=True, eq=False)
class _Line:
    """`expr` is `scale * operand + shift`."""

    expr: Expr
    scale: Array
    shift: Array


@everywhere
def fold_scales(graph: Graph) -> Graph:
    return rewrite(graph, _into_layer)


def _into_layer(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Elementwise):
        return None
    for position, value in enumerate(node.inputs):
        layer = rewriter.private_producer(value)
        if not layer or not isinstance(layer.op, Conv | Contract) or value.dtype not in (DType.F32, DType.F64):
            continue
        lines = _lines(node.op.expr, Operand(position, value.dtype), node.inputs) if value.type.size else []
        for line in reversed(lines) if value.shape == node.output.shape else ():
            if not _cancels(lines[: lines.index(line) + 1]) and (result := _fold(rewriter, node, layer, line)):
                return result
    return None


def _lines(expr: Expr, operand: Operand, inputs: Sequence[Value]) -> list[_Line]:
    """The ever larger parts of `expr` that are a line in `operand`, and hold every use of it."""
    lines = [_Line(operand, np.ones(()), np.zeros(()))]
    while True:
        last = lines[-1]
        parents = {part for part in scalar.walk(expr) if last.expr in scalar.children(part)}
        parent = parents.pop() if len(parents) == 1 else None
        if not isinstance(parent, Apply) or len(parent.args) != 2:
            return lines[1:]
        first = parent.args[0] == last.expr
        other = _constant(parent.args[first], inputs)
        if other is None:
            return lines[1:]
        with np.errstate(all="ignore"):
            match parent.function:
                case "add":
                    lines.append(_Line(parent, last.scale, last.shift + other))
                case "sub" if first:
                    lines.append(_Line(parent, last.scale, last.shift - other))
                case "sub":
                    lines.append(_Line(parent, -last.scale, other - last.shift))
                case "mul":
                    lines.append(_Line(parent, last.scale * other, last.shift * other))
                case "div" if first:
                    lines.append(_Line(parent, last.scale / other, last.shift / other))
                case _:
                    return lines[1:]


def _cancels(lines: Sequence[_Line]) -> bool:
    """Whether a huge shift is added and then taken away, which is a way to round: `(x + 12582912) - 12582912`."""
    with np.errstate(all="ignore"):
        offsets = [np.abs(line.shift / line.scale) for line in lines]
    return any((offset > _CANCELLATION * np.maximum(offsets[-1], 1)).any() for offset in offsets[:-1])


def _constant(expr: Expr, inputs: Sequence[Value]) -> Array | None:
    if any(inputs[position].constant is None for position in operand_uses(expr)):
        return None
    return np.asarray(Elementwise(expr).evaluate(*_stand_ins(expr, inputs))[0], np.float64)


def _stand_ins(expr: Expr, inputs: Sequence[Value]) -> list[Array]:
    used = operand_uses(expr)
    return [x.constant if p in used and x.constant is not None else np.zeros(()) for p, x in enumerate(inputs)]


def _fold(rewriter: Rewriter, node: Node, layer: Node, line: _Line) -> Value | None:
    assert isinstance(node.op, Elementwise) and isinstance(line.expr, Apply)
    is_scaled = bool((line.scale != 1).any())
    if not is_scaled and all(isinstance(arg, Operand | Const) for arg in line.expr.args):
        return None  # It is one bias already.
    dtype = layer.output.dtype
    constants = [x for p, x in enumerate(node.inputs) if p in operand_uses(line.expr) and x.constant is not None]
    with np.errstate(over="ignore"):
        shift = np.asarray(line.shift).astype(dtype.numpy)
    if not np.isfinite(shift).all() or shift.size > max(1, sum(value.type.size for value in constants)):
        return None
    result = layer.output
    if is_scaled:
        inputs = _scaled_inputs(rewriter, layer, line.scale)
        if inputs is None:
            return None
        # If nothing is left of the elementwise node, the layer stands for it.
        rewriter.origin = layer.origin + (node.origin if line.expr == node.op.expr and not shift.any() else ())
        result = rewriter.add(layer.op, *inputs)
    operands = Operands(node.inputs)
    folded: Expr = operands(result)
    if shift.any():
        name = next((x.name for x in reversed(constants) if x.name), "bias")
        folded += shift.item() if shift.size == 1 else operands(rewriter.constant(shift, name=name))
    rewriter.origin = node.origin
    return rewriter.elementwise(exchange(node.op.expr, line.expr, folded), operands.values, node.output.shape)


def _in_range(weights: Array, factors: Array, scaled: Array) -> bool:
    """Whether no weight overflows or underflows when it is scaled."""
    if not np.isfinite(scaled).all():
        return False
    tiny = float(np.finfo(scaled.dtype).tiny)
    lost = (np.abs(scaled) < tiny) & (np.abs(factors) < 1) & (factors != 0) & (weights != 0)
    return not lost.any()


def _scaled_inputs(rewriter: Rewriter, layer: Node, scale: Array) -> list[Value] | None:
    """The layer's inputs with `scale` in the weights, if it varies only along axes that they have."""
    scale = np.reshape(scale, (1,) * (layer.output.rank - scale.ndim) + scale.shape)
    varying = [axis for axis, extent in enumerate(scale.shape) if extent > 1]
    for side in (1, 0):
        weights = layer.inputs[side]
        if weights.constant is None or (weights.type.size > FOLDING_ALLOWANCE and not rewriter.is_private(weights)):
            continue  # Weights that another layer shares would be stored twice.
        if isinstance(layer.op, Contract):
            labels = (layer.op.left, layer.op.right)[side]
            places = [labels.find(layer.op.result[axis]) for axis in varying]
        else:
            places = [0 if axis == 1 else -1 for axis in varying] if side == 1 else [-1]
        if -1 in places:
            continue
        factors = np.moveaxis(
            scale.squeeze()[(..., *[None] * (weights.rank - len(places)))], range(len(places)), places
        )
        with np.errstate(all="ignore"):
            scaled = weights.constant * factors.astype(weights.dtype.numpy)
        if keeps_precision(factors, weights.dtype) and _in_range(weights.constant, factors, scaled):
            return [rewriter.constant(scaled, name=x.name) if p == side else x for p, x in enumerate(layer.inputs)]
    return None
