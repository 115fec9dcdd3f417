"""Lets products and lookups read packed weights directly, so that the whole matrix is never widened.

%w = Unpack(@q, @scale);  %y = Contract<mk, kn -> mn>(%x, %w)       ->       %y = PackedProduct(%x, @q, @scale)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.core.dtypes import DType
from tilewright.core.sizes import usual
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.control import all_nodes
from tilewright.graph.ops.indexing import Gather
from tilewright.graph.ops.packed import PackedProduct, StagedProduct, Unpack, packed_operands, unpack_nibbles
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.rounded import BLOCK, RoundBlocks, RoundedProduct, UnpackWords, interleave, rounded_operands
from tilewright.hardware.instructions import offered
from tilewright.hardware.target import Target
from tilewright.optimize.common import share_common_subexpressions
from tilewright.optimize.constants import fold_constants
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite
from tilewright.optimize.views import merge_views
from tilewright.quantize.weights import widen_weights
from tilewright.tree.nodes import FloatMode, may_reorder

FEW_ROWS = 4
"""Up to here one register tile takes all rows, so each weight is widened once either way."""
_LABELS = "abcdefghijlm"


class _Packed(NamedTuple):
    op: Unpack
    parts: Sequence[Value]


_Words = dict[Value, Value]
"""For each stored matrix that multiplies rounded rows, its form in words. All of its readers take that."""


def read_packed_weights(graphs: Sequence[Graph], float_mode: FloatMode, target: Target) -> list[Graph]:
    """The graphs are versions of one model, and share their weights."""
    if not any(isinstance(node.op, Unpack) for node in all_nodes(graphs[0])):
        return list(graphs)
    has_dots = may_reorder(float_mode) and target.caches and offered(target.vector.instructions, "dot")
    words = _in_words(graphs[0]) if has_dots else {}
    rules = functools.partial(_product, may_reorder(float_mode), words), functools.partial(_lookup, words)
    read = everywhere(lambda part: rewrite(part, *rules))
    # A reader that has no packed form gets a matrix of float32, rather than one that is widened in every run.
    return [fold_constants(widen_weights(share_common_subexpressions(merge_views(read(x))))) for x in graphs]


def _in_words(graph: Graph) -> _Words:
    makers, words = {node.outputs[0]: node for node in all_nodes(graph)}, _Words()
    for node in all_nodes(graph):
        sources = {type(makers[x].op): makers[x] for x in node.inputs if x in makers}
        if isinstance(node.op, Contract) and sources.keys() == {RoundBlocks, Unpack}:
            op, (stored, *scales) = sources[Unpack].op, sources[Unpack].inputs
            assert isinstance(op, Unpack)
            if scales and op.block % BLOCK == 0 and stored.constant is not None and stored not in words:
                is_bytes = stored.dtype is DType.I8
                values = interleave(stored.constant if is_bytes else unpack_nibbles(stored.constant), _bits(stored))
                words[stored] = Builder().constant(values, name=stored.name)
    return words


def _bits(stored: Value) -> int:
    return 8 if stored.dtype is DType.I8 else 4


def _packed(rewriter: Rewriter, value: Value) -> _Packed | None:
    node = rewriter.producer(value)
    if node and isinstance(node.op, Unpack) and node.inputs[0].constant is not None:
        return _Packed(node.op, node.inputs)
    return None


def _as_words(packed: _Packed, words: _Words) -> tuple[UnpackWords, Sequence[Value]] | None:
    stored, *scales = packed.parts
    return (UnpackWords(packed.op.block, _bits(stored)), (words[stored], *scales)) if stored in words else None


def _product(may_reorder: bool, words: _Words, rewriter: Rewriter, node: Node) -> Value | None:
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
        rounding, in_words = rewriter.producer(data), _as_words(packed, words)
        if in_words and rounding and isinstance(rounding.op, RoundBlocks):
            operands: Sequence[Value] = rounded_operands(rewriter, rounding.inputs[0])
            result = rewriter.add(RoundedProduct(*labels, unpack=in_words[0]), *operands, *in_words[1])
        elif may_reorder and math.prod(map(usual, data.shape[:-1])) <= FEW_ROWS:
            operands = packed_operands(rewriter, data, packed.op, packed.parts)
            result = rewriter.add(PackedProduct(*labels, unpack=packed.op), *operands, *packed.parts)
        else:
            result = rewriter.add(StagedProduct(Contract(*labels), packed.op), data, *packed.parts)
        return rewriter.transpose(result, map((rows + column).index, op.result))
    return None


def _lookup(words: _Words, rewriter: Rewriter, node: Node) -> Value | None:
    """Whole columns are taken as they are stored, and only those are widened."""
    if not isinstance(op := node.op, Gather) or not (packed := _packed(rewriter, node.inputs[0])):
        return None
    indices, last = node.inputs[-1], len(op.shape) - 1
    if op.axes != (last, None) or indices.shape != (*op.shape[:-1], 1) or op.shape[-1] != node.inputs[0].shape[0]:
        return None
    listed, (unpack, parts) = rewriter.reshape(indices, [indices.type.size]), _as_words(packed, words) or packed
    columns = rewriter.add(unpack, *(rewriter.take(x, listed, 1) for x in parts))
    return rewriter.reshape(rewriter.transpose(columns, (1, 0)), op.shape)
