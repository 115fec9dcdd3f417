"""Turns a TensorFlow Lite model into a graph, or lists everything that stands in the way."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from tilewright.core.axis_order import axis_order_remedy, matches
from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.core.dtypes import DType, format_shape
from tilewright.core.names import Namer
from tilewright.frontend.custom import CustomOp, by_name
from tilewright.frontend.frozen import frozen_input
from tilewright.frontend.limits import ExhaustedError, check_shape
from tilewright.frontend.problems import BadPin, by_cause, located, unknown_inputs
from tilewright.frontend.tflite.reader import AGAIN, DOCS, TensorRecord, TfliteFile, read_tflite
from tilewright.frontend.tflite.registry import Rounding
from tilewright.frontend.tflite.tensors import Tensor, declared
from tilewright.frontend.tflite.translator import Translator
from tilewright.frontend.tflite.variables import Frame
from tilewright.graph.nodes import Graph, OperandError, TensorType, Value, live_nodes
from tilewright.quantize.passes import expand_conversions

_NONE: Mapping[str, Any] = MappingProxyType({})
_SHAPE_DOCS = "docs/tflite.md#inputs-and-outputs"


def port_records(file: TfliteFile) -> tuple[dict[str, TensorRecord], dict[str, TensorRecord]]:
    """Returns the inputs and the outputs by their names, which are made up where the file has none or repeats one."""
    graph = file.subgraphs[0]

    def named(kind: str, places: Sequence[int]) -> dict[str, TensorRecord]:
        namer, records = Namer(), [graph.tensors[place] for place in places]
        return {namer(record.name or f"{kind}_{number}"): record for number, record in enumerate(records)}

    return named("input", graph.inputs), named("output", graph.outputs)


def import_tflite(
    path: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Sequence[int]] = _NONE,
    consts: Mapping[str, Any] = _NONE,
    custom_ops: Sequence[CustomOp] = (),
    rounding: Rounding = "double",
    is_requantized: bool = False,
) -> Graph:
    """Returns the graph, whose state is the model's variables. Raises one `TilewrightError` with every problem."""
    file, frame = read_tflite(path), Frame()
    given, wanted = port_records(file)
    if unknown := unknown_inputs([*shapes, *consts], given, DOCS):
        raise TilewrightError(unknown)
    if not wanted:
        raise TilewrightError("the model has no outputs", path, AGAIN, DOCS)
    inputs = {name: _input(name, record, shapes, consts) for name, record in given.items()}
    resized = any(inputs[name][1].shape != record.shape for name, record in given.items())
    translator = Translator(file, by_name(custom_ops), rounding, resized, is_requantized)
    try:
        results = translator.subgraph(0, frame, [x.from_stored(frame.builder, value) for x, value in inputs.values()])
    except OperandError as error:
        raise TilewrightError(by_cause(translator.problems or [Problem(str(error), str(path), AGAIN, DOCS)])) from None
    except ExhaustedError as error:
        raise TilewrightError(error.problems) from None
    if translator.problems:
        raise TilewrightError(by_cause(translator.problems))
    values = (*(x.as_stored(frame.builder) for x in results), *frame.after.values())
    ports = [value for _, value in inputs.values() if value.constant is None]
    namer, tensors = Namer([*given, *wanted]), [*(x for x, _ in inputs.values()), *results]
    pairs = zip((*given.items(), *wanted.items()), tensors, strict=True)
    graph = Graph(
        (*ports, *frame.before.values()),
        live_nodes(frame.builder.nodes, values),
        values,
        (*wanted, *(namer(f"next {variable}") for variable in frame.after)),
        state=len(frame.after),
        grids={name: x.quantization for (name, x), tensor in pairs if x.quantization and _has_grid(tensor)},
    )
    # Float work between two conversions stays in float, as in TFLite Micro, so quantization must not see them.
    return expand_conversions(graph)


def _has_grid(tensor: Tensor) -> bool:
    try:
        return tensor.scale > 0 and tensor.zero_point is not None
    except OperandError:
        return False


def _input(
    name: str, record: TensorRecord, shapes: Mapping[str, Sequence[int]], consts: Mapping[str, Any]
) -> tuple[Tensor, Value]:
    """Returns the input as the file declares it, and the value that the caller gives for it."""
    pattern = ["?" if axis in record.open_axes else extent for axis, extent in enumerate(record.shape)]
    try:
        tensor = declared(replace(record, data=None), name)
        dtype = DType.U8 if tensor.is_flipped else tensor.dtype
        array = frozen_input(consts[name], dtype, pattern) if name in consts else None
        shape = tuple(shapes.get(name, record.shape)) if array is None else array.shape
        check_shape(shape)
    except OperandError as error:
        raise TilewrightError(str(error), f"input {name!r}", AGAIN, DOCS) from None
    except TilewrightError as error:
        raise TilewrightError(located(error.problems, f"input {name!r}")) from None
    if not matches(shape, pattern):
        takes = "x".join(map(str, pattern)) or "scalar"
        what = f"it is given the shape {format_shape(shape)}, but the model declares {takes}"
        remedy = axis_order_remedy(shape, pattern) or "Keep the fixed dimensions, or convert the model with others."
        raise TilewrightError([BadPin(what, f"input {name!r}", remedy, _SHAPE_DOCS)])
    return tensor, Value(name, TensorType(dtype, shape), array)
