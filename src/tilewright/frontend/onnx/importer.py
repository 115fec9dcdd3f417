"""Turns an ONNX model into a graph, or lists everything that stands in the way."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import onnx

from tilewright.core.diagnostics import Problem, TilewrightError, notice, sample
from tilewright.core.dtypes import format_shape
from tilewright.core.names import Namer
from tilewright.core.sizes import bound, is_fixed
from tilewright.frontend.builder import SizeNames
from tilewright.frontend.limits import ExhaustedError
from tilewright.frontend.onnx import structure
from tilewright.frontend.onnx.inputs import (
    Pin,
    bind_inputs,
    declared_shape,
    fits,
    format_declared,
    is_range,
    unused_sizes,
)
from tilewright.frontend.onnx.measuring import is_measured, with_counts
from tilewright.frontend.onnx.operands import Operand, Text, Unknown, Widened
from tilewright.frontend.onnx.reader import Source, read_model
from tilewright.frontend.onnx.registry import Operator, OperatorImporter
from tilewright.frontend.onnx.schemas import NEWEST_OPSET, unsupported_opset
from tilewright.frontend.onnx.structure import opsets_of
from tilewright.frontend.onnx.tensors import ELEMENT_TYPES, type_name, unsupported_type
from tilewright.frontend.onnx.translator import Frame, Translator
from tilewright.frontend.problems import by_cause, located
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Count, Graph, Labels, Value, live_nodes

_NONE: Mapping[str, Any] = MappingProxyType({})


def import_model(
    source: Source,
    *,
    shapes: Mapping[str, Sequence[Pin]] = _NONE,
    dims: Mapping[str, Pin] = _NONE,
    typical: Mapping[str, int] = _NONE,
    consts: Mapping[str, Any] = _NONE,
    custom: Mapping[str, OperatorImporter] = _NONE,
) -> Graph:
    """The graph, whose inputs are the model's own without its weights and `consts`.

    `shapes` pins inputs and `dims` named dimensions, each extent to a number or a range. `custom` has importers by
    `op_type` or `domain::op_type`, which go before the built-in ones. Raises one `TilewrightError` with every problem.
    """
    model, path = read_model(source)
    names = SizeNames({name: pin for name, pin in dims.items() if is_range(pin)}, typical)
    translator = Translator(model, path, {name: Operator(function) for name, function in custom.items()}, names)
    structure.check_expansion(model.graph, translator.functions)
    opsets = opsets_of(model)
    problems = _opset_problems(opsets)
    if problems:
        opsets[""] = min(max(opsets.get("", NEWEST_OPSET), 1), NEWEST_OPSET)
    frame = Frame(translator.builder, ChainMap(), opsets, blind=bool(problems))
    if not model.graph.output:
        problems.append(Problem("the model has no outputs", "", "Export the model again.", structure.DOCS))
    inputs, unpinned = bind_inputs(model.graph, shapes, dims, consts, names)
    problems += unpinned
    translator.inputs = [value for value in inputs.values() if isinstance(value, Value) and value.constant is None]
    try:
        results = translator.graph(model.graph, frame, inputs)
    except ExhaustedError as error:
        raise _refusal(model, [*problems, *error.problems]) from None
    except TilewrightError as error:
        mistyped = unused_sizes(model.graph, names) if problems else []
        raise _refusal(model, [*mistyped, *problems, *error.problems]) from None
    for info, result in zip(model.graph.output, results, strict=True):
        problems += _output_problems(info, result)
    problems += unused_sizes(model.graph, names)
    if problems:
        raise _refusal(model, problems)
    graph = _assemble(frame.builder, translator.inputs, [info.name for info in model.graph.output], results)
    return replace(graph, defaults=tuple(translator.defaults))


def _refusal(model: onnx.ModelProto, problems: Sequence[Problem]) -> TilewrightError:
    takes_doubles = any(info.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for info in model.graph.input)
    if model.producer_name == "skl2onnx" and takes_doubles:
        # Most operators of ai.onnx.ml give float32 whatever they read, and this exporter often forgets that.
        remedy = "Export the model from float32 rows, as in to_onnx(estimator, X[:1].astype(numpy.float32))."
        problems = [replace(x, remedy=remedy) if "double" in x.what else x for x in problems]
    return TilewrightError(by_cause(problems))


def _opset_problems(opsets: Mapping[str, int]) -> list[Problem]:
    opset, docs = opsets.get(""), "docs/models.md#opsets"
    if not opsets:
        return [Problem("the model does not say which opset it uses", "", "Export or download it again.", docs)]
    return [] if opset is None or 1 <= opset <= onnx.defs.onnx_opset_version() else [unsupported_opset(opset)]


def _output_problems(info: onnx.ValueInfoProto, result: Operand) -> list[Problem]:
    where, value = f"output {info.name!r}", result.value if isinstance(result, Text) else result
    if isinstance(value, Unknown):
        return []
    if isinstance(value, Widened):
        return located(unsupported_type(value.element_type).problems, where)
    if not isinstance(value, Value):
        remedy = "Export the model with tensors as outputs."
        return [Problem("a sequence or an optional cannot be an output", where, remedy, "docs/models.md#sequences")]
    wanted = info.type.tensor_type.elem_type
    given = onnx.TensorProto.STRING if isinstance(result, Text) else ELEMENT_TYPES[value.dtype]
    if wanted and wanted != given:
        what = f"it is declared as {type_name(wanted)}, but computed as {type_name(given)}"
        return [Problem(what, where, "Correct the declaration, or add a Cast.", structure.DOCS)]
    # Edited models often keep a stale declaration, which runtimes accept.
    declared = declared_shape(info)
    if declared and value is result and is_fixed(value.shape) and not fits(declared, value.shape):
        notice(f"The {where} is declared as {format_declared(declared)}, but is {format_shape(value.shape)}.")
    return []


def _assemble(builder: Builder, inputs: Sequence[Value], names: list[str], results: Sequence[Operand]) -> Graph:
    outputs = list(results)
    namer, counts, labels = Namer([*names, *(value.name for value in inputs)]), [], []
    for position, result in enumerate(results):
        outputs[position] = value = result.value if isinstance(result, Text) else result
        if isinstance(value, Value) and any(map(is_measured, value.shape)):
            builder.name = names[position]
            capacities = {(0, axis): bound(n) for axis, n in enumerate(value.shape) if is_measured(n)}
            outputs[position], *extents = with_counts(builder, [value], capacities)
            for (_, axis), count in zip(capacities, extents, strict=True):
                counts.append(Count(position, axis, len(outputs)))
                names.append(namer(f"{names[position]}_count"))
                outputs.append(builder.named(count, names[-1]))
        if isinstance(result, Text):
            labels.append(Labels(position, result.names))
            notice(f"The output {names[position]!r} is text. In C++ it is an int64 index into {sample(result.names)}.")
    values = tuple(value for value in outputs if isinstance(value, Value))
    nodes = live_nodes(builder.nodes, values)
    return Graph(tuple(inputs), nodes, values, tuple(names), tuple(counts), tuple(labels))
