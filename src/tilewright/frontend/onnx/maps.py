"""Replaces ZipMap, which turns each row of class probabilities into a map from labels, by the tensor that it reads."""

from __future__ import annotations

from copy import deepcopy

import onnx

from tilewright.frontend.onnx.structure import function_key

_ZIP_MAP = ("ai.onnx.ml", "ZipMap", "")


def without_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the outputs that the importer gives it, for a reference to run. The argument is unchanged."""
    if not any(function_key(node) == _ZIP_MAP for node in model.graph.node):
        return model
    copy = deepcopy(model)
    maps: set[str] = set()
    for node in copy.graph.node:
        if function_key(node) == _ZIP_MAP:
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
            maps.update(node.output)
        elif node.op_type == "Identity" and maps.intersection(node.input):
            maps.update(node.output)
    for info in (*copy.graph.output, *copy.graph.value_info):
        if info.name in maps:
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    if not any(entry.domain in ("", "ai.onnx") for entry in copy.opset_import):
        copy.opset_import.append(onnx.helper.make_opsetid("", 13))
    return copy
