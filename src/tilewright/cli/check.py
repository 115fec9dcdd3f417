"""`tilewright check`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from typer import Exit

from tilewright.cli.options import Json, ModelOptions, with_options
from tilewright.core.diagnostics import Problem, TilewrightError, printable

if TYPE_CHECKING:
    from tilewright.graph.nodes import Value

TRIAL_SAMPLES = 2


def _refuse_bad_usage(options: ModelOptions) -> None:
    """A wrong option, or a file that is no model, is not a problem of the model."""
    from tilewright.frontend.nest import is_nest_path, load_nest
    from tilewright.frontend.onnx.reader import read_model
    from tilewright.hardware.load import load_target
    from tilewright.quantize.options import QuantizeOptions

    load_nest(options.model) if is_nest_path(options.model) else read_model(options.model)
    load_target(options.target)
    _ = options.shapes, options.dims, options.consts, options.operators, options.ram_bytes
    if options.quantize:
        QuantizeOptions.checked(options.quantize.lower())
    if options.calibration and not os.path.exists(options.calibration):
        raise TilewrightError("there is no such file", options.calibration, "Check the path.")


def _described(value: Value) -> str:
    from tilewright.core.dtypes import format_shape

    return f"{value.dtype.value} {format_shape(value.shape)}"


def _examine(options: ModelOptions, facts: dict[str, Any]) -> None:
    """Goes as far through the compiler as problems can still appear, and notes what it learns in `facts`."""
    from tilewright.api.samples import random_inputs
    from tilewright.frontend.custom import custom_importers
    from tilewright.frontend.nest import is_nest_path
    from tilewright.frontend.onnx.importer import import_model
    from tilewright.graph.ops.control import count_macs
    from tilewright.graph.ops.quantized import Conversion

    if is_nest_path(options.model):
        options.compile()
        return
    custom = custom_importers(options.operators)
    graph = import_model(options.model, shapes=options.shapes, dims=options.dims, consts=options.consts, custom=custom)
    facts["inputs"] = {value.name: _described(value) for value in graph.inputs}
    facts["outputs"] = {name: _described(value) for name, value in zip(graph.output_names, graph.outputs, strict=True)}
    facts["macs"] = count_macs(graph)

    plain = dataclasses.replace(options, quantize=None, max_ram=None, schedule="none")
    if options.quantize and not options.calibration:
        # Any samples will do to find the operations that have no integer form.
        samples: Any = list(random_inputs(plain.compile()._interface.inputs, TRIAL_SAMPLES))
        options = dataclasses.replace(options, calibration=samples)
    is_quantized = options.quantize or any(isinstance(node.op, Conversion) for node in graph.nodes)
    if is_quantized or options.max_ram or (options.target, options.schedule) != ("host", "auto"):
        report: Any = options.compile().report
        if is_quantized:
            facts["float_ops"] = report["float_ops"]
            facts["left_in_float"] = report.get("quantization", {}).get("left_in_float", [])


def _lines(problems: list[Problem], facts: dict[str, Any], model: str) -> Iterator[str]:
    from tilewright.report.terminal import format_count

    yield from (f"{problem}\n" for problem in problems)
    for kind in ("input", "output"):
        yield from (f"{kind} {name!r}: {tensor}" for name, tensor in facts.get(f"{kind}s", {}).items())
    if "macs" in facts:
        yield f"multiply-adds: {format_count(facts['macs'])}"
    if "float_ops" in facts:
        yield f"operations left in floating point: {facts['float_ops']}"
        yield from (f"  node {node['name']!r}: {node['reason']}" for node in facts["left_in_float"])
    yield f"{len(problems) or 'No'} problem{'s' * (len(problems) != 1)} found in {model}."


@with_options
def command(options: ModelOptions, as_json: Json = False) -> None:
    """List everything that keeps a model from compiling, each with its place and a remedy."""
    from tilewright.frontend.onnx.inputs import BadPin
    from tilewright.report.terminal import format_json

    _refuse_bad_usage(options)
    problems: list[Problem] = []
    facts: dict[str, Any] = {}
    try:
        _examine(options, facts)
    except TilewrightError as error:
        problems += error.problems
        if any(isinstance(problem, BadPin) for problem in problems):
            raise
    if as_json:
        listed = [{field.name: getattr(x, field.name) for field in dataclasses.fields(Problem)} for x in problems]
        print(format_json({"format_version": 1, "passed": not problems, "problems": listed, **facts}))
    else:
        print(printable("\n".join(_lines(problems, facts, options.model))))
    if problems:
        raise Exit(1)
