"""Lets products and lookups read packed weights directly, so that the whole matrix is never widened.

%w = Unpack(@q, @scale);  %y = Contract<mk, kn -> mn>(%x, %w)       ->       %y = PackedProduct(%x, @q, @scale)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tilewright.core.sizes import usual
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.control import all_nodes
from tilewright.graph.ops.indexing import Gather
from tilewright.graph.ops.packed import PackedProduct, StagedProduct, Unpack
from tilewright.graph.ops.reductions import Contract
from tilewright.optimize.constants import fold_constants
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite
from tilewright.optimize.views import merge_views
from tilewright.quantize.weights import widen_weights
from tilewright.tree.nodes import FloatMode, may_reorder

FEW_ROWS = 4
"""Up to here one register tile takes all rows, so each weight is widened once either way."""
_LABELS = "abcdefghijlm"


def read_packed_weights(graph: Graph, float_mode: FloatMode) -> Graph:
    if not any(isinstance(node.op, Unpack) for node in all_nodes(graph)):
        return graph
    product = functools.partial(_product, may_reorder(float_mode))
    # A reader that has no packed form gets a matrix of float32, rather than one that is widened in every run.
    return fold_constants(widen_weights(merge_views(everywhere(lambda part: rewrite(part, product, _lookup))(graph))))


def _packed(rewriter: Rewriter, value: Value) -> tuple[Unpack, Sequence[Value]] | None:
    node = rewriter.producer(value)
    return (
        (node.op, node.inputs) if node and isinstance(node.op, Unpack) and node.inputs[0].constant is not None else None
    )


def _product(may_reorder: bool, rewriter: Rewriter, node: Node) -> Value | None:
    if type(op := node.op) is not Contract:
        return None
    for side, (own, other) in enumerate([(op.left, op.right), (op.right, op.left)]):
        if not (packed := _packed(rewriter, node.inputs[side])):
            continue
        depth, column, rows = own[0], own[1], other.replace(own[0], "")
        if sorted(rows + column) != sorted(op.result) or other.count(depth) != 1 or len(rows) > len(_LABELS):
            return None
        data = rewriter.transpose(node.inputs[1 - side], map(other.index, rows + depth))
        leading = _LABELS[len(_LABELS) - len(rows) :]
        labels = leading + "k", "kn", leading + "n"
        is_few = may_reorder and math.prod(map(usual, data.shape[:-1])) <= FEW_ROWS
        form = PackedProduct(*labels, unpack=packed[0]) if is_few else StagedProduct(Contract(*labels), packed[0])
        return rewriter.transpose(rewriter.add(form, data, *packed[1]), map((rows + column).index, op.result))
    return None


def _lookup(rewriter: Rewriter, node: Node) -> Value | None:
    """Whole columns are taken as they are stored, and only those are widened."""
    if not isinstance(op := node.op, Gather) or not (packed := _packed(rewriter, node.inputs[0])):
        return None
    indices, last = node.inputs[-1], len(op.shape) - 1
    if op.axes != (last, None) or indices.shape != (*op.shape[:-1], 1) or op.shape[-1] != node.inputs[0].shape[0]:
        return None
    listed = rewriter.reshape(indices, [indices.type.size])
    columns = rewriter.add(packed[0], *(rewriter.take(x, listed, 1) for x in packed[1]))
    return rewriter.reshape(rewriter.transpose(columns, (1, 0)), op.shape)
