"""Lists everything that keeps a source from compiling, without building or running anything."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.api.compiler import compile_request, from_graph
from tilewright.api.graphs import import_graph, with_requested_ports
from tilewright.api.request import Request
from tilewright.api.sources import MODELS, Kind
from tilewright.api.trial_inputs import trial_inputs
from tilewright.codegen.interface import Port
from tilewright.core.diagnostics import Problem, TilewrightError, notice
from tilewright.core.dtypes import format_shape
from tilewright.frontend.onnx.reader import read_model
from tilewright.frontend.problems import BadPin
from tilewright.frontend.tflite.reader import read_tflite
from tilewright.graph.nodes import Value
from tilewright.graph.ops.control import count_macs
from tilewright.graph.ops.quantized import Conversion
from tilewright.hardware.load import load_target
from tilewright.quantize.passes import is_quantized
from tilewright.quantize.precisions import Precision

TRIAL_SAMPLES = 2


@dataclass(slots=True)
class Findings:
    problems: list[Problem] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    """What was learned before the problems stopped the compiler, under the keys of `check --json`."""


def check(request: Request) -> Findings:
    """Raises `TilewrightError` only for a wrong option or a file that is no model, which are not problems of one."""
    _refuse_bad_usage(request)
    findings = Findings()
    try:
        (_examine_model if request.kind in MODELS else _examine_loops)(request, findings.facts)
    except TilewrightError as error:
        if any(isinstance(problem, BadPin) for problem in error.problems):
            raise
        findings.problems += error.problems
    return findings


def _refuse_bad_usage(request: Request) -> None:
    if request.tune is not None:
        raise TilewrightError("--tune measures layers, and `check` runs nothing", remedy="Give it to `compile`.")
    if request.kind is Kind.ONNX:
        read_model(request.source)
    if request.kind is Kind.TFLITE:
        read_tflite(request.source)
    for path in (request.source, request.options.calibration):
        if isinstance(path, str | os.PathLike) and not os.path.exists(path):
            raise TilewrightError("there is no such file", path, "Check the path.")


def _described(tensor: Value | Port) -> str:
    return f"{tensor.dtype.value} {format_shape(tensor.shape)}"


def _examine_loops(request: Request, facts: dict[str, Any]) -> None:
    interface = compile_request(request).interface
    facts["inputs"] = {port.name: _described(port) for port in interface.inputs}
    facts["outputs"] = {port.name: _described(port) for port in interface.outputs}


def _examine_model(request: Request, facts: dict[str, Any]) -> None:
    """Goes as far through the compiler as problems can still appear."""
    options, graph = request.options, with_requested_ports(import_graph(request), request)
    inputs, outputs = (values[: len(values) - graph.state] for values in (graph.inputs, graph.outputs))
    facts["inputs"] = {value.name: _described(value) for value in inputs}
    facts["outputs"] = {name: _described(value) for name, value in zip(graph.output_names, outputs, strict=False)}
    if graph.dimensions:
        facts["sizes"] = {x.label: [x.low, x.high] for x in graph.dimensions}
    facts["macs"] = count_macs(graph.nodes)

    needs_samples = options.quantize and options.quantize.precision is not Precision.BF16
    if needs_samples and options.calibration is None and not is_quantized(graph):
        # Any samples will do to find the operations that have no integer form.
        notice("The model is checked on random samples. `compile` needs real ones: pass it --calibration FILE.")
        plain = from_graph(graph, replace(options, quantize=None, max_ram=None, schedule="none", dump=None))
        options = replace(options, calibration=trial_inputs(plain, TRIAL_SAMPLES))
    has_integers = options.quantize or graph.grids or any(isinstance(node.op, Conversion) for node in graph.nodes)
    is_planned = options.max_ram or options.dump or request.tuning or options.schedule != "auto"
    if has_integers or options.weights or is_planned or options.targets != (load_target("host"),):
        report: Any = compile_request(replace(request, options=options)).report
        if has_integers:
            facts["float_ops"] = report["float_ops"]
            facts["left_in_float"] = report.get("quantization", {}).get("left_in_float", [])
