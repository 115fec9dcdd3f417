"""Edits of an ONNX model that keep what it computes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
import onnx.version_converter
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.onnx.operands import Widened
from tilewright.frontend.onnx.structure import given_names, names_read, opsets_of, running_order, subgraphs
from tilewright.frontend.onnx.tensors import read_tensor
from tilewright.quantize.precisions import DOCS


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for body in subgraphs(node):
            yield from _graphs(body)


def all_names(graph: GraphProto) -> set[str]:
    of_nodes = {name for part in _graphs(graph) for node in part.node for name in (node.name, *node.output)}
    return of_nodes.union(*map(given_names, _graphs(graph)))


def replace_all(field: Any, items: Iterable[Any]) -> None:
    """Replaces the contents of a repeated field of a message."""
    kept = list(items)
    del field[:]
    field.extend(kept)


def _in_order(graph: GraphProto) -> list[NodeProto]:
    """The nodes that the outputs need."""
    return running_order(graph.node, given_names(graph), (x.name for x in graph.output))[0]


def self_contained(source: ModelProto, path: Path | None, opset: int) -> ModelProto:
    """A copy of a valid model with its nodes in order and named, its weights inside it, and at least `opset`."""
    model = deepcopy(source)
    for graph in _graphs(model.graph):
        tensors = [*graph.initializer, *(x.t for node in graph.node for x in node.attribute if x.HasField("t"))]
        for tensor in (x for x in tensors if x.data_location == TensorProto.EXTERNAL):
            read = read_tensor(tensor, path, tensor.name)
            array = (read.value if isinstance(read, Widened) else read).constant
            assert array is not None
            own = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.CopyFrom(numpy_helper.from_array(array.astype(own), tensor.name))
    replace_all(model.graph.node, _in_order(model.graph))
    if (current := opsets_of(model).get("", opset)) < opset:
        try:
            model = onnx.version_converter.convert_version(model, opset)
        except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            what = f"these QDQ nodes need opset {opset}, and the model cannot be converted from {current}: {error}"
            raise TilewrightError(what, remedy=f"Export it with opset {opset} or later.", docs=DOCS) from None
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for(model.opset_import, True))
    weights = {tensor.name for tensor in model.graph.initializer}
    replace_all(model.graph.input, (x for x in model.graph.input if x.name not in weights))
    for node in model.graph.node:
        node.name = node.name or next(filter(None, node.output), "")
    return model


def with_outputs(model: ModelProto, names: Iterable[str]) -> ModelProto:
    """A copy that also gives these tensors."""
    copy = deepcopy(model)
    own = {x.name for x in model.graph.output}
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in own)
    return copy


def remove_unused(graph: GraphProto) -> None:
    replace_all(graph.node, _in_order(graph))
    needed = {*(x.name for x in graph.output), *(name for node in graph.node for name in names_read(node))}
    replace_all(graph.initializer, (x for x in graph.initializer if x.name in needed))
    replace_all(graph.value_info, (x for x in graph.value_info if x.name in needed))
