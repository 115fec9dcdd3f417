"""Brings a graph to the form that is converted to integers: one float operation a node.

    %y = Elementwise<max(x0 + x1, 0)>(%a, @b)    ->    %t = Elementwise<x0 + x1>(%a, @b)
                                                       %y = Elementwise<max(x0, 0)>(%t)

Calibration then sees every intermediate. The optimizer fuses the integer code again afterwards.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from tilewright.core import scalar
from tilewright.core.scalar import Apply, Const, Expr, Operand, Select
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Attention, Softmax
from tilewright.graph.ops.elementwise import Elementwise, broadcast_shapes
from tilewright.graph.ops.packed import Unpack
from tilewright.graph.ops.quantized import Dequantize
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.sizes import Positions, Sizes
from tilewright.optimize.expressions import exchange
from tilewright.optimize.rewriter import Rewriter, rewrite
from tilewright.quantize.masks import function_of
from tilewright.quantize.moves import moved_inputs


def touches_floats(node: Node) -> bool:
    if isinstance(node.op, Elementwise):
        return any(part.dtype.is_float for part in scalar.walk(node.op.expr))
    return any(value.dtype.is_float for value in (*node.inputs, *node.outputs))


def split_operations(graph: Graph, everything: bool = True) -> Graph:
    """Gives each float operation a node. Without `everything`, attention is split only if it is quantized."""
    nodes = (
        replace(node, op=Elementwise(scalar.rewrite(node.op.expr, _narrower)))
        if isinstance(node.op, Elementwise)
        else node
        for node in graph.nodes
    )
    rules = _dequantize_packed, _split_expression, _join_magnitude, _real_sizes
    return rewrite(replace(graph, nodes=tuple(nodes)), functools.partial(_split_attention, everything), *rules)


def _was_quantized(rewriter: Rewriter, value: Value) -> bool:
    while (node := rewriter.producer(value)) and (moved_inputs(node) or isinstance(node.op, Elementwise)):
        if len(varying := [x for x in moved_inputs(node) or node.inputs if x.constant is None]) != 1:
            return False
        value = varying[0]
    return node is not None and isinstance(node.op, Dequantize)


def _dequantize_packed(rewriter: Rewriter, node: Node) -> Value | None:
    """A product of quantized activations takes its weights as plain bytes, and so runs in integers."""
    for side in (0, 1) if isinstance(node.op, Contract) else ():
        source = rewriter.producer(node.inputs[side])
        if not source or not isinstance(source.op, Unpack) or not _was_quantized(rewriter, node.inputs[1 - side]):
            continue
        stored, *parameters = (x.constant for x in source.inputs if x.constant is not None)
        if not parameters or any(zero.dtype != np.int8 for zero in parameters[1:]):
            continue
        scale, *zero = (x.repeat(source.op.block, 0) for x in parameters)
        q = Unpack().evaluate(stored)[0].astype(np.int8)
        parts = q, scale.astype(np.float32), zero[0] if zero else np.zeros((), np.int8)
        weights = rewriter.add(Dequantize(), *(rewriter.constant(x, name=source.inputs[0].name) for x in parts))
        return rewriter.add(node.op, *(weights if p == side else x for p, x in enumerate(node.inputs)))
    return None


def _split_attention(everything: bool, rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Attention):
        return None
    if not everything and not all(_was_quantized(rewriter, x) for x in node.inputs[:2]):
        return None
    queries, keys, values, *bias = node.inputs
    heads, scale = "abcfghijl"[: queries.rank - 2], node.op.scale
    products = rewriter.named(rewriter.contract(f"{heads}md,{heads}nd->{heads}mn", queries, keys), "scores")
    scores = rewriter.map(lambda x, *bias: sum(bias, x * scale), products, *bias)
    weights = rewriter.named(rewriter.add(Softmax(scores.rank - 1), scores), f"{node.output.name}_weights")
    return rewriter.contract(f"{heads}mn,{heads}ne->{heads}me", weights, values)


def _narrower(part: Expr) -> Expr:
    """Returns the same function in a form whose intermediates fixed point can span."""
    match part:
        case Apply("div", (Apply("mul", (Apply("exp", (y,)) as power, _)) as grown, _)):
            # Mish's factor, with the sigmoid in place of the exponential.
            if grown == power * (power + 2) and part == grown / (grown + 2):
                square = (falling := scalar.apply("sigmoid", -y)) * falling
                return (1 - square) / (1 + square)
        case Select(Apply("lt" | "le" | "gt" | "ge" as test, (x, Const() as limit)), then, otherwise) if (
            x.dtype.is_float
        ):
            # ELU's exponential need not cover the inputs for which the other side is chosen.
            picks = ("min", "max") if test in ("lt", "le") else ("max", "min")
            sides = (
                _confined(side, x, scalar.apply(pick, x, limit))
                for side, pick in zip((then, otherwise), picks, strict=True)
            )
            return scalar.select(part.condition, *sides)
    return part


def _confined(expr: Expr, x: Expr, clamped: Expr) -> Expr:
    grows = any(isinstance(part, Apply) and part.function in ("exp", "expm1", "pow") for part in scalar.walk(expr))
    return exchange(expr, x, clamped) if grows else expr


def _split_expression(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Elementwise) or not touches_floats(node):
        return None
    if all(isinstance(child, Operand | Const) for child in scalar.children(node.op.expr)):
        return None
    operands = list(node.inputs)
    built: dict[Expr, Expr] = {}

    def leaf(expr: Expr) -> Expr:
        if not isinstance(expr, Operand | Const) and expr not in built:
            operands.append(
                rewriter.elementwise(flat := scalar.map_children(expr, leaf), operands, _shape_of(flat, operands))
            )
            built[expr] = Operand(len(operands) - 1, expr.dtype)
        return built.get(expr, expr)

    return rewriter.elementwise(scalar.map_children(node.op.expr, leaf), operands, node.output.shape)


def _join_magnitude(rewriter: Rewriter, node: Node) -> Value | None:
    """`sqrt(a * a + b * b)`, as in a spectrum, becomes `hypot(a, b)`, whose integer form keeps all the bits."""
    total = rewriter.producer(node.inputs[0]) if function_of(node) == "sqrt" else None
    if total is None or function_of(total) != "add" or len(total.inputs) != 2:
        return None
    squares = [rewriter.producer(value) for value in total.inputs]
    x = Operand(0, node.output.dtype)
    roots = [square.inputs[0] for square in squares if square and square.op == Elementwise(x * x)]
    return rewriter.apply("hypot", *roots) if len(roots) == 2 else None


def _real_sizes(rewriter: Rewriter, node: Node) -> Value | None:
    """A size that is converted to a float is made as one, so that its bounds are known."""
    source = rewriter.producer(node.inputs[0]) if node.inputs and function_of(node) == "cast" else None
    if source and isinstance(source.op, Sizes | Positions) and node.output.dtype.is_float:
        return rewriter.add(replace(source.op, dtype=node.output.dtype))
    return None


def _shape_of(expr: Expr, operands: list[Value]) -> tuple[int, ...]:
    return broadcast_shapes(operands[x.position].shape for x in scalar.walk(expr) if isinstance(x, Operand))
