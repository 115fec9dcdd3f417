"""`tilewright check`."""

from __future__ import annotations

import dataclasses
from typing import Any

from typer import Exit

from tilewright.cli import printable
from tilewright.cli.options import Json, ModelOptions, with_options
from tilewright.core.diagnostics import Problem, TilewrightError

TRIAL_SAMPLES = 2


def _import_problems(options: ModelOptions) -> tuple[list[Problem], dict[str, Any]]:
    """The problems, and what is known of a model that has none. A file that is no model is bad input instead."""
    from tilewright.frontend.custom import custom_importers
    from tilewright.frontend.onnx.importer import import_model
    from tilewright.frontend.onnx.inputs import BadPin
    from tilewright.frontend.onnx.reader import read_model
    from tilewright.graph.ops.control import count_macs

    read_model(options.model)
    shapes, dims, consts, custom = options.shapes, options.dims, options.consts, custom_importers(options.operators)
    try:
        graph = import_model(options.model, shapes=shapes, dims=dims, consts=consts, custom=custom)
    except TilewrightError as error:
        if any(isinstance(problem, BadPin) for problem in error.problems):
            raise
        return list(error.problems), {}
    outputs = zip(graph.output_names, graph.outputs, strict=True)
    return [], {
        "inputs": {value.name: str(value.type) for value in graph.inputs},
        "outputs": {name: str(value.type) for name, value in outputs},
        "macs": count_macs(graph),
    }


def _compile_problems(options: ModelOptions) -> list[Problem]:
    """What shows only in the later passes: quantization, the RAM budget, and faults in a loop nest."""
    from tilewright.api.samples import random_inputs

    if options.quantize and not options.calibration:
        # Any samples will do to find the operations that have no integer form.
        ports = dataclasses.replace(options, quantize=None, max_ram=None, schedule="none").compile()._interface.inputs
        samples: Any = list(random_inputs(ports, TRIAL_SAMPLES))
        options = dataclasses.replace(options, calibration=samples)
    try:
        options.compile()
    except TilewrightError as error:
        return list(error.problems)
    return []


@with_options
def command(options: ModelOptions, as_json: Json = False) -> None:
    """List everything that keeps a model from compiling, each with its place and a remedy."""
    from tilewright.frontend.nest import is_nest_path, load_nest
    from tilewright.hardware.load import load_target
    from tilewright.report.terminal import format_count, format_json

    load_target(options.target)
    if is_nest := is_nest_path(options.model):
        load_nest(options.model)
    problems, facts = (list[Problem](), dict[str, Any]()) if is_nest else _import_problems(options)
    if not problems and (is_nest or options.quantize or options.max_ram or options.target != "host"):
        problems = _compile_problems(options)
    if as_json:
        listed = [{field.name: getattr(x, field.name) for field in dataclasses.fields(Problem)} for x in problems]
        print(format_json({"format_version": 1, "passed": not problems, "problems": listed, **facts}))
    else:
        lines = [f"{problem}\n" for problem in problems]
        for kind in ("input", "output"):
            lines += [f"{kind} {name!r}: {tensor}" for name, tensor in facts.get(f"{kind}s", {}).items()]
        lines += [f"multiply-adds: {format_count(facts['macs'])}"] if facts else []
        lines.append(f"{len(problems) or 'No'} problem{'s' * (len(problems) != 1)} found in {options.model}.")
        print(printable("\n".join(lines)))
    if problems:
        raise Exit(1)
