"""`tilewright bench`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from tilewright.cli.files import check_destinations, write
from tilewright.cli.options import InputFiles, Json, ModelOptions, with_options
from tilewright.cli.values import assignments
from tilewright.core.diagnostics import TilewrightError, notice, printable
from tilewright.report.numbers import count, duration
from tilewright.report.terminal import format_json, format_table


@with_options
def command(
    options: ModelOptions,
    files: InputFiles = None,
    size: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="Measure at this size within a range, not the typical one.")
    ] = None,
    layers: Annotated[bool, Option("--layers", help="Measure each layer too.")] = False,
    seconds: Annotated[
        float, Option(min=0, max=3600, metavar="S", help="How long to measure. A simulator runs once.")
    ] = 1.0,
    html: Annotated[str | None, Option(metavar="FILE", help="Write the report, with each layer's time.")] = None,
    as_json: Json = False,
) -> None:
    """Measure a model's latency, or count its packets on a simulator."""
    from tilewright.api.sizes import labelled, named_sizes
    from tilewright.api.trial_inputs import trial_inputs
    from tilewright.core.sizes import format_sizes

    check_destinations([html], [*options.sources, *(files or ())])
    wanted = assignments("--size", size, "tokens=32", int)
    if wanted and files:
        raise TilewrightError("the inputs have sizes of their own", "--size", "Leave out --size or --input.")
    samples = options.runs(files).samples if files else []
    if len(samples) > 1:
        notice(f"The time is that of the first of the {len(samples)} samples.")
    given = samples[0] if samples else None
    model = options.compile(given)
    sizing = model.interface.sizes
    given = given or trial_inputs(model, 1, sizes=[named_sizes(model.interface, wanted, "--size")])[0]
    measured, report = model.profile(given, seconds, layers or bool(html)), model.running.report
    if sizing:
        sizes = model.interface.size_values(model.arguments(given))
        measured["sizes"], report = labelled(sizing, sizes), model.running.report_at(sizes)
    if html:
        write(html, model.running.page(measured, report))
    if as_json:
        for layer, described in zip(measured.get("layers", ()), report["layers"], strict=False):
            layer["predicted"] = described["predicted"]
        print(format_json({**measured, "predicted": report["predicted"]}))
    else:
        at = printable(f"\nMeasured at {format_sizes(measured['sizes'])}.") if sizing else ""
        print((_times if "seconds" in measured else _counts)(measured, report, layers) + at)


def _times(measured: dict[str, Any], report: dict[str, Any], layers: bool) -> str:
    median, fastest = duration(measured["seconds"]), duration(measured["fastest_seconds"])
    summary = f"{median}: the median of {measured['runs']} runs. The fastest took {fastest}."
    if not layers:
        return summary
    rows = [
        (
            layer["name"],
            layer["description"],
            duration(timed["seconds"]),
            count(layer["predicted"]["cycles"]),
            f"{layer['macs'] / max(timed['seconds'], 1e-9) / 1e9:.1f}",
        )
        for layer, timed in zip(report["layers"], measured["layers"], strict=True)
    ]
    table = format_table(("layer", "computes", "measured", "predicted cycles", "GMAC/s"), rows, (2, 3, 4))
    return f"{table}\n\n{summary}"


def _counts(measured: dict[str, Any], report: dict[str, Any], layers: bool) -> str:
    if measured["packets"] is None:
        return (
            f"This simulator counts nothing, and its own time ({duration(measured['simulator_seconds'])}) says "
            f"nothing about the device. The prediction is {report['predicted']['cycles']:,} cycles."
        )

    def row(name: str, counted: dict[str, Any], macs: int, packets: int, copied: int) -> tuple[str, ...]:
        figures = (counted["packets"], packets, counted["dma_bytes"], copied)
        return (name, *(f"{figure:,}" for figure in figures), f"{macs / max(counted['packets'], 1):.1f}")

    rows = [
        row(x["name"], counted, x["macs"], x["predicted"]["compute_cycles"], x["predicted"]["dma_bytes"])
        for x, counted in zip(report["layers"], measured["layers"], strict=True)
    ]
    packets = sum(layer["predicted"]["compute_cycles"] for layer in report["layers"])
    total = row("all", measured, report["macs"], packets, report["predicted"]["dma_bytes"])
    heads = ("layer", "packets", "predicted", "copied bytes", "predicted", "MACs/packet")
    table = format_table(heads, [*rows, total] if layers else [total], (1, 2, 3, 4, 5))
    return f"{table}\n\nCounted on the simulator, without stalls or the time of copies."
