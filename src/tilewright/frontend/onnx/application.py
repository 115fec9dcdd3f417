"""Applies an operator's importer to a node's operands, and tidies its results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tilewright.frontend import limits
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.operands import Nothing, Operand, TensorList, Text, Widened
from tilewright.frontend.onnx.registry import Operator
from tilewright.frontend.onnx.symbolic import known_entries
from tilewright.frontend.onnx.tensors import constant, unsupported_type
from tilewright.frontend.onnx.text import import_text
from tilewright.graph.builder import Builder, is_empty
from tilewright.graph.nodes import Node, Value, checked_at_run_time, expect


def apply_importer(
    entry: Operator, builder: Builder, node: OnnxNode, operands: Sequence[Operand | None]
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
    with checked_at_run_time(builder.require):
        if any(isinstance(operand, Text) for operand in given):
            results = import_text(entry, builder, node, given)
        else:
            results = entry.function(builder, node, *given)
    outputs = list(results) if isinstance(results, Sequence) else [results]
    for position, name in enumerate(node.outputs):
        expect(not name or any(outputs[position : position + 1]), f"it has no result for the output {name!r}")
    return outputs


def folded(builder: Builder, operand: Operand) -> Operand:
    """Makes a constant of a tensor that is empty, or that holds only the known extents of a partly unknown shape."""
    if not isinstance(operand, Value) or operand.known is not None:
        return operand
    if is_empty(operand.type):
        return constant(operand.name, np.zeros(operand.shape, operand.dtype.numpy))
    entries = known_entries(builder, operand)
    if entries is None:
        return operand
    known = builder.constant(entries, operand.dtype, operand.name)
    return builder.named(builder.reshape(known, operand.shape), operand.name)


def name_results(outputs: Sequence[Operand | None], names: Sequence[str], added: Iterable[Node]) -> None:
    fresh = {value for node in added for value in node.outputs}
    for operand, name in zip(outputs, names, strict=False):
        value = operand.value if isinstance(operand, Widened | Text) else operand
        if isinstance(value, Value):
            limits.check_shape(value.shape)
            if name and value in fresh:
                # Values are known by identity, so a renamed copy would have to replace this one in every new node.
                object.__setattr__(value, "name", name)
                fresh.remove(value)
