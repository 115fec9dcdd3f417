"""Applies an operator's importer to a node's operands, and tidies its results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tilewright.frontend.onnx import limits
from tilewright.frontend.onnx.counted import Use, import_counted
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.open_extents import import_open
from tilewright.frontend.onnx.operands import Counted, Nothing, Operand, TensorList, Text, Widened
from tilewright.frontend.onnx.registry import Operator, Results
from tilewright.frontend.onnx.symbolic import constant_entries
from tilewright.frontend.onnx.tensors import constant, unsupported_type
from tilewright.frontend.onnx.text import import_text
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Node, Value, expect


def apply_importer(
    entry: Operator, builder: Builder, node: OnnxNode, operands: Sequence[Operand | None], is_custom: bool
) -> Sequence[Operand | None]:
    given = list(operands)
    while given and given[-1] is None:
        given.pop()
    for position, operand in enumerate([] if entry.any_operand else given):
        expect(not isinstance(operand, TensorList | Nothing), f"input {position} must be a tensor")
        if isinstance(operand, Widened):
            if not entry.widened:
                raise unsupported_type(operand.element_type)
            given[position] = operand.value
    results: Results | None = None
    if any(isinstance(operand, Text) for operand in given):
        results = import_text(entry, builder, node, given)
    elif not entry.any_operand:
        results = _with_counts(Use(builder, node, entry.function), given, is_custom)
    if results is None:
        results = entry.function(builder, node, *given)
    outputs = list(results) if isinstance(results, Sequence) else [results]
    for position, name in enumerate(node.outputs):
        expect(not name or any(outputs[position : position + 1]), f"it has no result for the output {name!r}")
    return outputs


def _with_counts(use: Use, operands: Sequence[Operand | None], is_custom: bool) -> Results | None:
    """The results of a node that meets a size that depends on data, or None for any other."""
    tensors = [operand for operand in operands if isinstance(operand, Value | Counted | None)]
    if not is_custom and (results := import_open(use, tensors)) is not None:
        return results
    return import_counted(use, tensors, is_custom) if any(isinstance(x, Counted) for x in tensors) else None


def settled(builder: Builder, operand: Operand) -> Operand:
    """As a constant, if the tensor is empty or holds only the known extents of a shape that is partly unknown."""
    if isinstance(operand, Counted) and operand.value.shape[operand.axis] == 0:
        operand = operand.value
    if not isinstance(operand, Value) or operand.constant is not None:
        return operand
    empty = operand.type.size == 0
    contents = np.zeros(operand.shape, operand.dtype.numpy) if empty else constant_entries(builder, operand)
    return operand if contents is None else constant(operand.name, contents)


def name_results(outputs: Sequence[Operand | None], names: Sequence[str], added: Iterable[Node]) -> None:
    fresh = {value for node in added for value in node.outputs}
    for operand, name in zip(outputs, names, strict=False):
        value = operand.value if isinstance(operand, Counted | Widened | Text) else operand
        if isinstance(value, Value):
            limits.check_shape(value.shape)
            if name and value in fresh:
                # Values are known by identity, so a renamed copy would have to replace this one in every new node.
                object.__setattr__(value, "name", name)
                fresh.remove(value)
