"""What each kind of source says of itself before it is compiled: its inputs, and the files that it is made of."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message

from tilewright.api.mapped import file_shapes
from tilewright.api.sources import Kind, kind_of
from tilewright.frontend.nest import load_nest
from tilewright.frontend.onnx.inputs import declared_shape
from tilewright.frontend.onnx.reader import read_model
from tilewright.frontend.tflite.importer import port_records
from tilewright.frontend.tflite.reader import read_tflite
from tilewright.graph.state import automatic_pairs
from tilewright.samples.columns import Declared


def _onnx_inputs(path: str, dims: Mapping[str, int]) -> Declared:
    graph = read_model(path)[0].graph
    stored = {tensor.name for tensor in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
    shapes = {
        info.name: None if shape is None else [dims.get(x) if isinstance(x, str) else x for x in shape]
        for info, shape in zip(graph.input, map(declared_shape, graph.input), strict=True)
    }
    return Declared(shapes, stored & shapes.keys())


def _tflite_inputs(path: str, dims: Mapping[str, int]) -> Declared:
    """An open batch keeps the extent that the file gives it, so that more samples are more runs."""
    return Declared({name: list(record.shape) for name, record in port_records(read_tflite(path))[0].items()})


def _c_inputs(path: str, defines: Mapping[str, object] | None = None, include_dirs: Sequence[str] = ()) -> Declared:
    """Which variables a run needs is known only once the sizes are, so none is required here."""
    from tilewright.api.c_nests import load_c  # These import islpy.
    from tilewright.frontend.c.fixed import parameter_names

    names = parameter_names(load_c(path, defines, include_dirs))
    return Declared(dict.fromkeys(names), set(names))


_INPUTS: Mapping[Kind, Callable[[str, Mapping[str, int]], Declared]] = {
    Kind.ONNX: _onnx_inputs,
    Kind.TFLITE: _tflite_inputs,
    Kind.NEST: lambda path, dims: Declared(dict.fromkeys(load_nest(path).parameters)),
    Kind.WORKLOAD: lambda path, dims: Declared(file_shapes(path, dims)),
}


def declared_inputs(
    path: str,
    shapes: Mapping[str, Sequence[Any]],
    dims: Mapping[str, Any],
    frozen: Collection[str],
    **preprocessor: Any,
) -> Declared:
    """Returns the inputs that a run takes, with their shapes as far as the source and the options settle them."""
    declared = _c_inputs(path, **preprocessor) if kind_of(path) is Kind.C else _INPUTS[kind_of(path)](path, dims)
    pinned = {name: None if name in frozen else shapes.get(name, shape) for name, shape in declared.shapes.items()}
    pinned = {name: shape and [None if isinstance(n, tuple) else n for n in shape] for name, shape in pinned.items()}
    return Declared(pinned, {*declared.optional, *(name for name in frozen if name in pinned)})


def without_state(declared: Declared, path: str, state: Mapping[str, str] | str) -> Declared:
    """A session holds these inputs, so no file gives them."""
    if isinstance(state, str):
        state = automatic_pairs(declared.shapes, [x.name for x in read_model(path)[0].graph.output])
    return replace(declared, shapes={name: shape for name, shape in declared.shapes.items() if name not in state})


def external_files(path: str) -> set[Path]:
    """Returns the files in which an ONNX model keeps weights: beside it, or beside the file that it links to."""
    locations = {
        entry.value.replace("\\", "/")
        for tensor in _tensors(read_model(path)[0])
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return {folder / location for folder in (Path(path).parent, Path(path).resolve().parent) for location in locations}


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors(part)
