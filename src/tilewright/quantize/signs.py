"""Turns uint8 and uint16 activations and weights into the signed types, which are all that the kernels take.

    %q = Quantize(%x, 0.1, u8 3)             %q = Quantize(%x, 0.1, i8 -125)
    %r = Reshape(%q)                   ->    %r = Reshape(%q)
    %y = Dequantize(%r, 0.1, u8 3)           %y = Dequantize(%r, 0.1, i8 -125)

A flip of the top bit stays only where something else reads the unsigned integers, such as an output of the model.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Operand
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Pad
from tilewright.graph.ops.quantized import Dequantize, Quantize, flipped, signed
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite
from tilewright.quantize.moves import moved_inputs

_UNSIGNED = (DType.U8, DType.U16)


@everywhere
def make_signed(graph: Graph) -> Graph:
    return rewrite(graph, _flip)


def _flipped_from(rewriter: Rewriter, value: Value) -> Value | None:
    node = rewriter.producer(value)
    if node and len(node.inputs) == 1 and node.inputs[0].dtype in (DType.I8, DType.I16):
        return node.inputs[0] if node.op == Elementwise(flipped(Operand(0, node.inputs[0].dtype))) else None
    return None


def _flip(rewriter: Rewriter, node: Node) -> Value | None:
    def as_signed(value: Value) -> Value:
        return _flipped_from(rewriter, value) or signed(rewriter, value)

    rewriter.name, op = node.outputs[0].name, node.op
    if isinstance(op, Dequantize) and node.inputs[0].dtype in _UNSIGNED:
        return rewriter.add(op, as_signed(node.inputs[0]), node.inputs[1], as_signed(node.inputs[2]))
    if isinstance(op, Elementwise) and len(node.inputs) == 1 and node.inputs[0].dtype in _UNSIGNED:
        undoes = op.expr == flipped(Operand(0, node.inputs[0].dtype))
        return _flipped_from(rewriter, node.inputs[0]) if undoes else None
    if node.outputs[0].dtype not in _UNSIGNED:
        return None
    if isinstance(op, Quantize):
        return rewriter.map(flipped, rewriter.add(op, *node.inputs[:2], as_signed(node.inputs[2])))
    moved = moved_inputs(node)
    if any(_flipped_from(rewriter, value) for value in moved):
        op = replace(op, value=op.value - (1 << node.output.dtype.bits - 1)) if isinstance(op, Pad) else op
        return rewriter.map(flipped, rewriter.add(op, *map(as_signed, moved), *node.inputs[len(moved) :]))
    return None
