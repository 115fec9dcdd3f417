"""Text that comes from the model itself, such as class labels. It is held as indices into a table of names."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import DType
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.operands import Operand, Text
from tilewright.frontend.onnx.registry import Operator, Results
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value

DOCS = "docs/models.md#text"

_MOVES = (
    "ArrayFeatureExtractor Concat Expand Flatten Gather GatherElements GatherND Reshape Slice Split Squeeze Tile "
    "Transpose Unsqueeze Where"
)
"""The operators that only move elements, so that they can move indices instead."""
_INSPECTIONS = frozenset(["Equal", "Shape", "Size"])
_TAKE_TEXT = frozenset(["CategoryMapper", "Identity", "LabelEncoder", "OneHotEncoder"])


def recoded(b: Builder, indices: Value, table: Value) -> Value:
    """Replaces each index by the entry that a constant table has for it."""
    is_identity = table.dtype is DType.I64 and np.array_equal(np.asarray(table.constant), np.arange(table.type.size))
    return indices if is_identity else b.take(table, indices, 0)


def import_text(entry: Operator, b: Builder, node: OnnxNode, operands: Sequence[Operand | None]) -> Results:
    """The results of a node that reads text. Most importers know only numbers."""
    if node.op_type in _TAKE_TEXT:
        return entry.function(b, node, *operands)
    texts = [x for x in operands if isinstance(x, Text)]
    if node.op_type == "Cast" and node.integer("to") == TensorProto.STRING:
        return texts[0]
    is_plain = all(isinstance(x, Text | Value | None) for x in operands)
    if node.op_type not in (*_MOVES.split(), *_INSPECTIONS) or not is_plain:
        raise TilewrightError(
            "computing with text is not supported", remedy="End the model before this node, or use numbers.", docs=DOCS
        )
    numbers = {name: number for number, name in enumerate(dict.fromkeys(name for x in texts for name in x.names))}
    indices = [
        recoded(b, x.value, b.constant([numbers[name] for name in x.names], DType.I64)) if isinstance(x, Text) else x
        for x in operands
    ]
    results = entry.function(b, node, *indices)
    if node.op_type in _INSPECTIONS:
        return results
    moved = results if isinstance(results, Sequence) else [results]
    return [Text(x, tuple(numbers)) if isinstance(x, Value) else None for x in moved]
