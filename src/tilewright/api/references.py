"""The references that compiled code is compared with. We wrote none of them."""

from __future__ import annotations

import copy
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.dtypes import Array
from tilewright.frontend.custom import CustomOp, reference_operators
from tilewright.frontend.nest import NestSource
from tilewright.frontend.nest.results import named_results
from tilewright.frontend.onnx.maps import without_maps
from tilewright.frontend.onnx.structure import names_read, subgraphs

Reference = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_KEEP_STEPS = (
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Concat Gather Pad Expand Tile MaxPool Cast Relu "
    "Clip Add Sub DepthToSpace SpaceToDepth MatMulInteger ConvInteger"
)
"""The operators whose integer result is a quantized value if their operand is."""


def nest_reference(source: NestSource) -> Reference:
    function = source.reference()

    def run(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        arguments = {name: copy.copy(value) for name, value in inputs.items()}
        try:
            with np.errstate(all="ignore"):
                returned = function(**arguments)
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            what = f"Python raises {type(error).__name__} on these inputs ({error})"
            raise TilewrightError(what, source.name, "Pass inputs that it accepts with --input.") from None
        return arguments | {name: np.asarray(value) for name, value in named_results(returned)}

    return run


def quantized_tensors(graph: onnx.GraphProto) -> tuple[set[str], set[str]]:
    """The tensors that hold the steps of a quantized activation, and all those that are computed from such steps."""
    steps, after = set[str](), set[str]()
    varying = {x.name for x in graph.input} - {x.name for x in graph.initializer}
    size = -1
    # The nodes of a file need not be in order.
    while size < (size := len(steps) + len(after) + len(varying)):
        for node in graph.node:
            if varying.isdisjoint(read := list(names_read(node))):
                continue
            varying.update(node.output)
            rounds = _rounds(node)
            if rounds or _rounds_inside(node) or not after.isdisjoint(read):
                after.update(node.output)
            if rounds or (node.op_type in _KEEP_STEPS.split() and not steps.isdisjoint(read)):
                steps.update(node.output)
    return steps, after


def _rounds_inside(node: onnx.NodeProto) -> bool:
    """Whether it takes and gives floats, and may round its input to 8 bits."""
    is_int8 = any((x.name, x.i) == ("accuracy_level", 4) for x in node.attribute)
    return is_int8 or any(_rounds_inside(inner) for body in subgraphs(node) for inner in body.node)


def _rounds(node: onnx.NodeProto) -> bool:
    kind = node.op_type
    own = kind.startswith(("QLinear", "Quantize", "DynamicQuantize")) or kind in ("QGemm", "QAttention")
    return own or any(_rounds(inner) for body in subgraphs(node) for inner in body.node)


def onnx_reference(
    source: onnx.ModelProto, kind: str = "auto", custom_ops: Sequence[CustomOp] = (), tensors: Sequence[str] = ()
) -> tuple[str, Reference]:
    """The reference's name, and a function that gives the model's outputs and those of `tensors` that it has."""
    installed = importlib.util.find_spec("onnxruntime") is not None
    if kind == "onnxruntime" and not installed:
        raise TilewrightError("ONNX Runtime is not installed", remedy="Install onnxruntime, or pass --reference onnx.")
    model = onnx.ModelProto()
    model.CopyFrom(without_maps(source))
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
                    f"{title} cannot run the model: {error}", remedy="Check the inputs, or try another --reference."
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
