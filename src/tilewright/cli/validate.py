"""`tilewright validate`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from tilewright.api.sources import MODELS
from tilewright.cli.options import InputFiles, Json, ModelOptions, with_options
from tilewright.core.diagnostics import printable
from tilewright.report.terminal import format_json, format_table

if TYPE_CHECKING:
    from tilewright.api.comparison import Comparison
    from tilewright.api.validation import Validation

SHOWN_SIZES = 8


@with_options
def command(
    options: ModelOptions,
    files: InputFiles = None,
    layers: Annotated[bool, Option("--layers", help="Compare each layer's result too.")] = False,
    tolerance: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="Of the scale of each part of an output. By default 0.001; float16 0.01; quantized 0.1.",
        ),
    ] = None,
    reference: Annotated[
        str,
        Option(
            metavar="NAME",
            help="onnxruntime or onnx; for .tflite, tflite-micro, litert or numpy. auto takes the first that runs.",
        ),
    ] = "auto",
    as_json: Json = False,
) -> None:
    """Compare the compiled code with a reference, on your inputs or on random ones."""
    from tilewright.api.validation import Settings, validate

    settings, calibration = Settings.checked(options.kind, reference, tolerance, layers), options.calibration
    if not files and not options.quantize and options.kind in MODELS:
        options = dataclasses.replace(options, calibration=None)  # It only gives the samples.
    samples = options.runs(files).samples if files else []
    model = options.compile(samples[0] if samples else None)
    result = validate(options.request(), model, samples, settings, calibration)
    if as_json:
        summary = {"passed": result.passed, "reference": result.reference, "samples": result.samples}
        if result.sizes:
            summary["sizes"] = result.sizes
        tables = {"outputs": result.outputs, "layers": result.layers}
        rows = {key: [dataclasses.asdict(x) | {"passed": x.passed} for x in table] for key, table in tables.items()}
        print(format_json({**summary, "tolerance": result.tolerance, **rows}))
    else:
        tables = {"layer": result.layers, "output": result.outputs}
        print("\n\n".join([*(_table(heading, x, result) for heading, x in tables.items() if x), _verdict(result)]))
    if not result.passed:
        raise Exit(1)


def _table(heading: str, comparisons: Sequence[Comparison], result: Validation) -> str:
    from tilewright.core.sizes import format_sizes

    def status(x: Comparison) -> str:
        if x.is_void or not x.values:
            return "not compared"
        when = f" with {format_sizes(result.sizes[x.sample])}" if result.sizes and x.sample is not None else ""
        return "ok" if x.passed else f"differs at {list(x.where)}{when}" if x.where else f"differs{when}"

    rows = [
        (x.name, f"{x.largest_difference:.3g}", f"{x.error:.3g}", f"{x.tolerance:g}", status(x)) for x in comparisons
    ]
    return format_table((heading, "largest difference", "share of its scale", "tolerance", ""), rows, (1, 2, 3))


def _sizes(result: Validation) -> str:
    from tilewright.core.sizes import format_sizes

    tried = list(dict.fromkeys(map(format_sizes, result.sizes)))
    more = f" and {len(tried) - SHOWN_SIZES} more" if len(tried) > SHOWN_SIZES else ""
    return printable(f"Sizes tried: {'; '.join(tried[:SHOWN_SIZES])}{more}.\n") if tried else ""


def _verdict(result: Validation) -> str:
    noun = "sample" if result.samples == 1 else "samples"
    samples = " ".join(filter(None, (str(result.samples), result.origin, noun)))
    if result.passed or result.differs:
        verb = "Agrees with" if result.passed else "Differs from"
        return f"{_sizes(result)}{verb} {result.reference} on {samples}, at a tolerance of {result.tolerance:g}."
    names = ", ".join(repr(output.name) for output in result.outputs if not output.compared)
    return (
        f"Nothing was compared in {names}: on {samples}, {result.reference} gives no finite value there. "
        "Pass inputs that give numbers with --input."
    )
