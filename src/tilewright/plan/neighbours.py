"""Moves work between neighbouring layers, so that a large tensor is read fewer times."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Operand
from tilewright.core.sizes import is_fixed, usual
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite

LEAST_SAVING = 4
"""A rewrite must trade a pass over one tensor for a pass over another that is this many times smaller."""
NARROW = 32
"""With fewer results for each row than this, a product takes about as long to read its input as to multiply."""


def gate_weights(rewriter: Rewriter, node: Node) -> Value | None:
    """Applies the gate of a squeeze-and-excite block to the next convolution's weights, and not to its image.

    Conv(%x * %gate, @w)      =>      Conv(%x, @w * %gate)
    """
    if not isinstance(node.op, Conv) or node.op.groups > 1 or node.output.dtype is not DType.F32:
        return None
    gating, kernel = rewriter.private_producer(node.inputs[0]), node.inputs[1]
    if not gating or not isinstance(gating.op, Elementwise) or kernel.constant is None or len(gating.inputs) != 2:
        return None
    image, gate = sorted(gating.inputs, key=lambda x: x.shape != gating.output.shape)
    match gating.op.expr:
        case Apply("mul", (Operand() as left, Operand() as right)) if left != right:
            is_pointwise = kernel.shape[1:] == gate.shape[1:] and gate.shape[0] == 1 and set(gate.shape[2:]) == {1}
            # Zero padding stays zero where the gate is not finite, and a weight would not.
            is_pointwise = is_pointwise and not any(map(any, node.op.window.pads))
            if is_pointwise and LEAST_SAVING * kernel.type.size <= math.prod(map(usual, image.shape)):
                rewriter.absorb(gating)
                return rewriter.add(node.op, image, rewriter.named(rewriter.apply("mul", kernel, gate), "gated"))
    return None


@everywhere
def merge_siblings(graph: Graph) -> Graph:
    """Makes one product or convolution of the narrow ones that share an input, as the heads of a detector do.

    %a = Conv(%x, @v);  %b = Conv(%x, @w)      =>      %y = Conv(%x, @vw);  %a = Slice(%y);  %b = Slice(%y)
    """
    siblings = defaultdict[object, list[Node]](list)
    for node in graph.nodes:
        if axes := _own_axes(node):
            shape = node.inputs[1].shape
            siblings[node.op, node.inputs[0], shape[: axes[0]] + shape[axes[0] + 1 :]].append(node)
    groups = {node.output: group for group in siblings.values() if len(group) > 1 for node in group}
    merged: dict[Value, Value] = {}

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        if not (group := groups.pop(node.outputs[0], None)) or not (axes := _own_axes(node)):
            return None
        if (key := group[0].output) not in merged:
            weights = np.concatenate([x.inputs[1].constant for x in group if x.inputs[1].constant is not None], axes[0])
            rewriter.absorb(*group)
            merged[key] = rewriter.add(node.op, node.inputs[0], rewriter.constant(weights, name=node.inputs[1].name))
        widths = [x.output.shape[axes[1]] for x in group]
        place = [x.output for x in group].index(node.output)
        return rewriter.part(merged[key], axes[1], sum(widths[:place]), widths[place])

    return rewrite(graph, rule) if groups else graph


def _own_axes(node: Node) -> tuple[int, int] | None:
    """For a narrow product with constant weights: the axis that only they have, in them and in the result."""
    if type(op := node.op) not in (Conv, Contract) or node.inputs[1].constant is None:
        return None
    if isinstance(op, Contract):
        own = [label for label in op.right if label in op.result]
        axes = (op.right.index(own[0]), op.result.index(own[0])) if len(own) == 1 and own[0] not in op.left else None
    else:
        axes = (0, 1) if isinstance(op, Conv) and op.groups == 1 else None
    if not axes or not is_fixed([width := node.output.shape[axes[1]]]) or node.output.dtype is not DType.F32:
        return None
    is_deep = 0 < LEAST_SAVING * width * width <= node.inputs[1].type.size
    return axes if width < NARROW and is_deep else None
