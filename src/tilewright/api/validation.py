"""Compares compiled code with a reference that we did not write."""

from __future__ import annotations

import copy
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from tilewright.api.model import CompiledModel
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.dtypes import Array
from tilewright.frontend.custom import CustomOp, reference_operators
from tilewright.frontend.nest import NestSource
from tilewright.toolchain.native import aligned_bytes
from tilewright.toolchain.simulator import Dump

Reference = Callable[[Mapping[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Comparison:
    name: str
    error: float
    """The largest difference, as a share of the reference's largest magnitude. Infinite if shapes or NaNs differ."""
    largest_difference: float


def compare(name: str, actual: Array, expected: Any) -> Comparison:
    got, wanted = np.asarray(actual), np.asarray(expected)
    if got.shape != wanted.shape:
        return Comparison(name, np.inf, np.inf)
    if np.array_equal(got, wanted):
        return Comparison(name, 0.0, 0.0)
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return Comparison(name, np.inf, np.inf)
    difference = float(np.abs(got[finite] - wanted[finite]).max(initial=0))
    return Comparison(name, difference / max(float(np.abs(wanted[finite]).max(initial=0)), 1e-30), difference)


def nest_reference(source: NestSource) -> Reference:
    function = source.reference()

    def run(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        arguments = {
            name: x.item() if np.ndim(x) == 0 and hasattr(x, "item") else copy.copy(x) for name, x in inputs.items()
        }
        function(**arguments)
        return arguments

    return run


def onnx_reference(
    path: str, kind: str = "auto", custom_ops: Sequence[CustomOp] = (), tensors: Sequence[str] = ()
) -> tuple[str, Reference]:
    """The reference's name, and a function that gives the model's outputs and those of `tensors` that it has."""
    installed = importlib.util.find_spec("onnxruntime") is not None
    if kind == "onnxruntime" and not installed:
        raise TilewrightError("ONNX Runtime is not installed", remedy="Install onnxruntime, or pass --reference onnx.")
    model = onnx.load(path, format="protobuf")
    inner = {name for node in model.graph.node for name in node.output} - {x.name for x in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(tensors) if name in inner)
    names = [output.name for output in model.graph.output]
    types = {x.name: x.type.tensor_type for x in model.graph.input}

    def typed(name: str, value: Any) -> Array:
        array = np.asarray(value, onnx.helper.tensor_dtype_to_np_dtype(types[name].elem_type))
        shape = [dim.dim_value or -1 for dim in types[name].shape.dim]
        return array.reshape(shape) if array.ndim != len(shape) and types[name].HasField("shape") else array

    def wrapped(title: str, session: Any) -> tuple[str, Reference]:
        def run(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
            try:
                return dict(zip(names, session.run(None, {k: typed(k, v) for k, v in inputs.items()}), strict=True))
            except Exception as error:  # a reference may raise anything
                raise TilewrightError(
                    f"{title} cannot run the model: {error}", remedy="Try another --reference."
                ) from None

        return title, run

    try:
        if kind == "onnxruntime" or (kind == "auto" and installed and not custom_ops):
            return wrapped("ONNX Runtime", _onnxruntime_session(model))
    except Exception as error:
        if kind != "auto":
            raise TilewrightError(
                f"ONNX Runtime cannot load the model: {error}", remedy="Pass --reference onnx."
            ) from None
        notice("ONNX Runtime cannot load this model, so the reference is onnx.reference.")
    from onnx.reference import ReferenceEvaluator

    try:
        return wrapped("onnx.reference", ReferenceEvaluator(model, new_ops=reference_operators(custom_ops)))
    except TilewrightError:
        raise
    except Exception as error:
        raise TilewrightError(f"onnx.reference cannot load the model: {error}", remedy="Install onnxruntime.") from None


def _onnxruntime_session(model: onnx.ModelProto) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its fused kernels round quantized models differently from the specification.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def layer_tensors(model: CompiledModel) -> list[str]:
    return [view.tensor for layer in model._compilation.layers for view in layer.results]


def layer_results(model: CompiledModel, inputs: Mapping[str, Any]) -> list[tuple[str, str, Array]]:
    """Each layer's name, its tensor's name and its values, as the running code left them in memory."""
    views = [(number, layer, view) for number, layer in enumerate(model._compilation.layers) for view in layer.results]
    ports = model._interface.ports
    places = {port.buffer: (number, 0) for number, port in enumerate(ports)}
    for entry in model.report["buffers"]:
        places[entry["name"]] = len(ports) + (entry["memory"] != "workspace"), entry["offset"]
    dumps = [Dump(number, *places[view.storage], view.buffer.bytes) for number, _, view in views]
    arrays = model._arguments(inputs)
    contents = model._simulated.simulate(arrays, dumps).dumps if model._simulated else _dump(model, arrays, dumps)
    return [
        (layer.name, view.tensor, x.stored.unpack(np.frombuffer(contents[dump], x.dtype.numpy), x.shape))
        for (_, layer, view), dump in zip(views, dumps, strict=True)
        if dump in contents and (x := view.buffer)
    ]


def _dump(model: CompiledModel, arrays: list[Array], dumps: Sequence[Dump]) -> dict[Dump, bytes]:
    outputs = [np.empty(port.shape, port.dtype.numpy) for port in model._interface.outputs]
    workspace = aligned_bytes(model._interface.workspace_bytes)
    memories, found = [x.reshape(-1).view(np.uint8) for x in (*arrays, *outputs, workspace)], {}

    def inspect(number: int) -> None:
        for dump in dumps:
            if dump.layer == number and dump.memory < len(memories):
                found[dump] = memories[dump.memory][dump.offset : dump.offset + dump.bytes].tobytes()

    with model._lock:
        native = model._load(probes=True)
        native.probe(inspect=inspect)
        native.run_into(arrays, outputs, workspace.ctypes.data)
    return found
