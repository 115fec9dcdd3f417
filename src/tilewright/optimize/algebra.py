"""Algebraic simplification: the scalar identities, and operations that undo or repeat each other.

%b = Broadcast<8x16>(%s)
%y = Elementwise<x0 * x1 * 1>(%x, %b)       ->       %y = Elementwise<x0 * x1>(%x, %s)
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.core.scalar import Apply, Cast, Const, Operand, Select
from tilewright.graph.nodes import Graph, Node, TensorType, Value
from tilewright.graph.ops.elementwise import Elementwise, broadcast_shapes
from tilewright.graph.ops.index_maps import Broadcast, Concat, Pad, Slice
from tilewright.graph.ops.indexing import Check
from tilewright.graph.ops.reductions import Accumulate, Reduce
from tilewright.graph.ops.windows import Pool
from tilewright.optimize.dead_code import drop_unused_operands
from tilewright.optimize.expressions import map_operands
from tilewright.optimize.identities import simplify_expression
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite

_MAX_PARTS = 64
"""A concatenation of more parts is not looked into, which would take quadratic time if it has as many users."""


@everywhere
def simplify_algebra(graph: Graph) -> Graph:
    return rewrite(graph, drop_unused_operands, _narrow_operands, _apply_identities, _drop_copy, _compose, _join)


def _narrow_operands(rewriter: Rewriter, node: Node) -> Value | None:
    """Leaves all repeating to the broadcasting that an elementwise operation does by itself."""
    if not isinstance(node.op, Elementwise):
        return None
    inputs = list(node.inputs)
    for position, value in enumerate(inputs):
        if (producer := rewriter.producer(value)) and isinstance(producer.op, Broadcast):
            inputs[position] = producer.inputs[0]
        elif value.constant is not None and (narrow := _without_repeats(value.constant)).size < value.type.size:
            narrowed = Value(value.name, TensorType.of(narrow), narrow)
            shapes = (narrowed.shape if p == position else x.shape for p, x in enumerate(inputs))
            if broadcast_shapes(shapes) == node.output.shape:
                inputs[position] = narrowed
    numbers = {
        position: Const(value.constant.item(), value.dtype)
        for position, value in enumerate(inputs)
        if value.constant is not None and value.type.size == 1
    }
    if not numbers and tuple(inputs) == node.inputs:
        return None
    expr = map_operands(node.op.expr, lambda p: numbers.get(p) or Operand(p, inputs[p].dtype))
    return rewriter.elementwise(expr, inputs, node.output.shape)


def _without_repeats(values: Array) -> Array:
    # Comparing bits tells the two zeros apart, and finds a NaN equal to itself.
    bits = values.view(f"u{values.itemsize}")
    for axis in range(values.ndim):
        if bits.shape[axis] > 1 and (bits == (first := np.take(bits, [0], axis))).all():
            bits = first
    return bits.view(values.dtype)


def _apply_identities(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Elementwise):
        return None
    expr = simplify_expression(node.op.expr)
    if expr == node.op.expr and isinstance(expr, Apply | Cast | Select):
        return None
    return rewriter.elementwise(expr, node.inputs, node.output.shape)


def _drop_copy(_: Rewriter, node: Node) -> Value | None:
    if not node.inputs or node.inputs[0].type != node.outputs[0].type:
        return None
    source = node.inputs[0]
    match node.op:
        case Broadcast() | Pad() | Concat():
            copies = True
        case Slice(starts):
            copies = not any(starts)
        case Reduce(_, axes):
            copies = all(source.shape[axis] == 1 for axis in axes)
        case Accumulate(_, axis):
            copies = source.shape[axis] == 1
        case Pool(window):
            copies = max(window.kernel) == 1 and not any(map(any, window.pads))
        case Check():
            copies = (valid := node.inputs[1].constant) is not None and bool(valid.all())
        case _:
            copies = False
    return source if copies else None


def _compose(rewriter: Rewriter, node: Node) -> Value | None:
    """Two index maps in a row become one."""
    inner = rewriter.producer(node.inputs[0]) if node.inputs else None
    if inner is None or not node.outputs[0].type.size:
        return None
    match node.op, inner.op:
        case Broadcast(), Broadcast():
            return rewriter.add(node.op, *inner.inputs)
        case Slice(starts, steps, shape), Slice(bases, strides):
            firsts = tuple(base + stride * start for base, stride, start in zip(bases, strides, starts, strict=True))
            rewriter.absorb(inner)
            products = tuple(a * b for a, b in zip(steps, strides, strict=True))
            return rewriter.add(Slice(firsts, products, shape), *inner.inputs)
        case Slice(starts, steps, shape) as taken, Concat(axis) if len(inner.inputs) <= _MAX_PARTS:
            first = starts[axis]
            for part in inner.inputs:
                if all(0 <= end < part.shape[axis] for end in (first, first + steps[axis] * (shape[axis] - 1))):
                    return rewriter.add(replace(taken, starts=(*starts[:axis], first, *starts[axis + 1 :])), part)
                first -= part.shape[axis]
        case Pad(outer_pads, fill), Pad(inner_pads, inner_fill):
            if Const(fill, node.output.dtype) == Const(inner_fill, node.output.dtype):
                rewriter.absorb(inner)
                pads = ((a + c, b + d) for (a, b), (c, d) in zip(outer_pads, inner_pads, strict=True))
                return rewriter.pad(inner.inputs[0], pads, fill)
    return None


def _join(rewriter: Rewriter, node: Node) -> Value | None:
    """A concatenation of concatenations copies each part once."""
    if not isinstance(node.op, Concat):
        return None
    parts: list[Value] = []
    for value in node.inputs:
        inner = rewriter.private_producer(value)
        if inner and inner.op == node.op and len(inner.inputs) + len(node.inputs) <= _MAX_PARTS:
            rewriter.absorb(inner)
            parts += inner.inputs
        else:
            parts.append(value)
    return None if tuple(parts) == node.inputs else rewriter.concat(parts, node.op.axis)
