"""`tilewright validate`."""

from __future__ import annotations

import dataclasses
import itertools
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from tilewright.cli.options import InputFiles, Json, ModelOptions, with_options
from tilewright.core.diagnostics import TilewrightError, suggest

if TYPE_CHECKING:
    from tilewright.api.validation import Comparison

REFERENCES = ("auto", "onnx", "onnxruntime")
DEFAULT_SAMPLES = 3
FLOAT_TOLERANCE = 1e-3
HALF_TOLERANCE = 1e-2
QUANTIZED_TOLERANCE = 0.1


def _worst(comparisons: list[Comparison]) -> list[Comparison]:
    worst: dict[str, Comparison] = {}
    for comparison in comparisons:
        worst[comparison.name] = max(worst.get(comparison.name, comparison), comparison, key=lambda x: x.error)
    return list(worst.values())


@with_options
def command(
    options: ModelOptions,
    files: InputFiles = None,
    layers: Annotated[bool, Option("--layers", "--per-layer", help="Compare each layer's result too.")] = False,
    tolerance: Annotated[
        float | None,
        Option(
            metavar="SHARE", help="Of an output's largest magnitude. By default 0.001; float16 0.01; quantized 0.1."
        ),
    ] = None,
    reference: Annotated[
        str, Option(metavar="|".join(REFERENCES), help="auto is ONNX Runtime, if installed.")
    ] = "auto",
    as_json: Json = False,
) -> None:
    """Compare the compiled code with a reference, on your inputs or on random ones."""
    from tilewright.api import mapped, validation
    from tilewright.api.samples import random_inputs
    from tilewright.frontend.nest import is_nest_path, load_nest
    from tilewright.quantize.samples import read_samples
    from tilewright.report.terminal import format_json, format_table

    if reference not in REFERENCES:
        raise TilewrightError(f"{reference!r} is no reference", "--reference", suggest(reference, REFERENCES))
    samples = options.samples(files)[0] if files else []
    model = options.compile(samples[0] if samples else None)
    ports, graph, kind = model._interface.inputs, model._compilation.graph, ""
    if not samples and options.calibration and graph:
        # Random inputs would lie outside the calibrated ranges.
        first = itertools.islice(read_samples(options.calibration, graph.inputs), DEFAULT_SAMPLES)
        samples, kind = (
            [{port.name: x for port, x in zip(ports, sample, strict=True)} for sample in first],
            "calibration ",
        )
    elif not samples:
        samples, kind = list(random_inputs(ports, DEFAULT_SAMPLES)), "random "
    if is_nest_path(options.model):
        title, expect = "Python", validation.nest_reference(load_nest(options.model))
    elif mapped.is_yaml(options.model):
        title, expect = "NumPy", mapped.file_reference(options.model, options.dims)
    else:
        tensors = validation.layer_tensors(model) if layers else []
        title, expect = validation.onnx_reference(options.model, reference, options.operators, tensors)
    if tolerance is None:
        half = any(port["dtype"] == "float16" for port in model.report["outputs"])
        quantized = model._compilation.quantized
        tolerance = QUANTIZED_TOLERANCE if quantized else HALF_TOLERANCE if half else FLOAT_TOLERANCE
    outputs, inner = [], []
    for sample in samples:
        results, expected = model.run(sample), expect({**sample, **options.consts})
        outputs += [validation.compare(name, array, expected[name]) for name, array in results.items()]
        for layer, tensor, array in validation.layer_results(model, sample) if layers else ():
            if tensor in expected and (array.shape, array.dtype) == (expected[tensor].shape, expected[tensor].dtype):
                inner.append(validation.compare(layer, array, expected[tensor]))
    outputs, inner = _worst(outputs), _worst(inner)
    passed = all(output.error <= tolerance for output in outputs)
    if as_json:
        tables = {"outputs": outputs, "layers": inner}
        found = {key: [dataclasses.asdict(row) for row in rows] for key, rows in tables.items()}
        print(
            format_json(
                {"passed": passed, "reference": title, "samples": len(samples), "tolerance": tolerance, **found}
            )
        )
    else:
        for heading, table in (("layer", inner), ("output", outputs)):
            rows = [
                (x.name, f"{x.largest_difference:.3g}", f"{x.error:.3g}", "ok" if x.error <= tolerance else "differs")
                for x in table
            ]
            if rows:
                print(
                    format_table((heading, "largest difference", "share of largest value", ""), rows, (1, 2)),
                    end="\n\n",
                )
        source = f"{len(samples)} {kind}sample{'s' * (len(samples) > 1)}"
        print(f"{'Agrees with' if passed else 'Differs from'} {title} on {source}, at a tolerance of {tolerance:g}.")
    if not passed:
        raise Exit(1)
