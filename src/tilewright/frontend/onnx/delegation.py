"""Lets the importer of a fused operator call those of the standard operators that it is made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx

from tilewright.frontend.decompositions import channels_first, channels_last
from tilewright.frontend.onnx.node import OnnxNode, unsupported
from tilewright.frontend.onnx.registry import built_in_operators
from tilewright.frontend.onnx.schemas import signature_of
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import OperandError, Value, expect


def standard(
    b: Builder, node: OnnxNode, op_type: str, *operands: Value | None, opset: int = 17, **attributes: Any
) -> Value:
    """The first result of a standard operator. It has `attributes`, then those of `node`, then its own defaults."""
    signature = signature_of("", op_type, opset)
    if signature is None:
        raise OperandError(f"{op_type} is not in opset {opset}")
    defaults = {name: onnx.helper.get_attribute_value(value) for name, value in signature.defaults.items()}
    defaults = {name: value.decode() if isinstance(value, bytes) else value for name, value in defaults.items()}
    given = {**defaults, **node.attributes, **attributes}
    inner = replace(node, op_type=op_type, domain="", opset=opset, attributes=given, outputs=node.outputs[:1])
    result = built_in_operators()[op_type].function(b, inner, *operands)
    first = result[0] if isinstance(result, list | tuple) else result
    assert isinstance(first, Value)
    return first


def on_channels_first(b: Builder, is_last: bool, function: Callable[..., Value], *images: Value) -> Value:
    """Applies a function of `[batch, channels, *spatial]` images to ones whose channels may be last."""
    if not is_last:
        return function(*images)
    expect(all(x.rank >= 3 for x in images), "an image has a batch, at least one spatial axis and channels")
    return channels_last(b, function(*(channels_first(b, x) for x in images)))


def refuse_attributes(node: OnnxNode, *names: str) -> None:
    """Refuses attributes that are not modelled, unless they are zero, which switches them off."""
    for name in names:
        if node.attributes.get(name):
            raise unsupported(f"the attribute {name!r}", _REMEDY)


def refuse_operands(**operands: Value | None) -> None:
    for name, operand in operands.items():
        if operand is not None:
            raise unsupported(f"the input {name!r}", _REMEDY)


_REMEDY = "Use the model from before ONNX Runtime optimized it, or supply the node as a custom operator."
