"""Cuts the huge numbers that hide scores from a softmax down to a size that fixed point can span."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilewright.core import scalar
from tilewright.core.dtypes import Array
from tilewright.core.scalar import Apply, Cast, Const, Expr, Operand
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Attention, Softmax
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.optimize.rewriter import everywhere
from tilewright.quantize.moves import moved_inputs

MASK = 1e4
"""A mask of this size hides a score from a softmax as well as an infinite one does."""


def function_of(node: Node) -> str:
    """What a split node computes."""
    if not isinstance(node.op, Elementwise):
        return "move" if moved_inputs(node) else ""
    return node.op.expr.function if isinstance(node.op.expr, Apply) else type(node.op.expr).__name__.lower()


@everywhere
def shrink_masks(graph: Graph) -> Graph:
    """Cuts the constants that hide scores from a softmax, such as -3e38, to `MASK`, which fixed point can span."""
    consumers = graph.consumers()
    # A constant factor is a mask only if the other one is made of whole numbers or of inputs, by moves and sums alone.
    computed: set[Value] = set()
    for node in graph.nodes:
        if function_of(node) not in ("move", "cast", "add", "sub", "neg") or not computed.isdisjoint(node.inputs):
            computed.update(value for value in node.outputs if value.dtype.is_float)
    masking: set[Node] = set()

    def only_masks(value: Value) -> bool:
        users = consumers[value]
        return value not in graph.outputs and all(
            isinstance(user.op, Softmax) or (user in masking and function_of(user) != "mul") for user in users
        )

    for node in reversed(graph.nodes):
        function = function_of(node)
        passes = function in ("move", "cast", "add", "sub", "select") or (
            function == "mul" and computed.isdisjoint(node.inputs)
        )
        if passes and node.output.dtype.is_float and only_masks(node.output):
            masking.add(node)
    return replace(
        graph, nodes=tuple(_cut(node, function_of(node)) if node in masking else node for node in graph.nodes)
    )


def _cut(node: Node, function: str) -> Node:
    highest = MASK if function in ("mul", "sub") else np.inf

    def part(expr: Expr) -> Expr:
        if isinstance(expr, Const) and expr.dtype.is_float:
            return Const(float(np.clip(expr.value, -MASK, highest)), expr.dtype)
        return expr

    def operand(value: Value) -> Value:
        if value.constant is None or not value.dtype.is_float:
            return value
        return replace(value, constant=np.asarray(np.clip(value.constant, -MASK, highest), value.dtype.numpy))

    op = Elementwise(scalar.rewrite(node.op.expr, part)) if isinstance(node.op, Elementwise) else node.op
    return replace(node, op=op, inputs=tuple(map(operand, node.inputs)))


def mask_inputs(graph: Graph) -> set[Value]:
    """The float inputs that reach nothing but the scores of a softmax, by moves and sums alone."""
    masks, others = set[Value](), set(graph.outputs)
    for node in reversed(graph.nodes):
        passes = all(x in masks and x not in others for x in node.outputs)
        for position, value in enumerate(node.inputs):
            match node.op:
                case Softmax(log=False):
                    is_mask = True
                case Attention():
                    is_mask = position == 3
                case Elementwise(expr):
                    is_mask = passes and _only_adds(expr, position)
                case _:
                    is_mask = passes and value in moved_inputs(node)
            (masks if is_mask else others).add(value)
    return {x for x in graph.inputs if x.dtype.is_float and x in masks - others}


def _only_adds(expr: Expr, position: int) -> bool:
    match expr:
        case Apply("add", terms):
            return all(_only_adds(term, position) for term in terms)
        case Cast(value, dtype) if dtype.is_float:
            return _only_adds(value, position)
        case Operand():
            return True
    return not any(isinstance(x, Operand) and x.position == position for x in scalar.walk(expr))


def cut_sample(mask: Array) -> Array:
    """Scores that are all far below zero are left alone, since their differences count."""
    return np.maximum(mask, -MASK).astype(mask.dtype) if mask.max(initial=-np.inf) > -MASK / 10 else mask
