"""`tilewright bench`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from tilewright.cli.options import InputFiles, Json, ModelOptions, with_options


@with_options
def command(
    options: ModelOptions,
    files: InputFiles = None,
    layers: Annotated[bool, Option("--layers", "--per-layer", help="Time each layer too.")] = False,
    seconds: Annotated[float, Option(min=0, max=3600, metavar="S", help="How long to measure.")] = 1.0,
    as_json: Json = False,
) -> None:
    """Measure a model's latency."""
    from tilewright.api.samples import random_inputs
    from tilewright.report.terminal import format_count, format_json, format_seconds, format_table

    given = options.samples(files)[0][0] if files else None
    model = options.compile(given)
    measured = model.profile(given or next(random_inputs(model._interface.inputs, 1)), seconds, layers)
    if as_json:
        print(format_json({**measured, "predicted": model.report["predicted"]}))
        return
    if layers:
        rows = [
            (
                layer["name"],
                layer["description"],
                format_seconds(timed["seconds"]),
                format_count(layer["predicted"]["cycles"]),
                f"{layer['macs'] / max(timed['seconds'], 1e-9) / 1e9:.1f}",
            )
            for layer, timed in zip(model.report["layers"], measured["layers"], strict=True)
        ]
        print(
            format_table(("layer", "computes", "measured", "predicted cycles", "GMAC/s"), rows, (2, 3, 4)), end="\n\n"
        )
    fastest = format_seconds(measured["fastest_seconds"])
    print(f"{format_seconds(measured['seconds'])}: the median of {measured['runs']} runs. The fastest took {fastest}.")
