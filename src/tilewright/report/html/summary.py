"""The top of the page: the totals, how full each memory is, and the model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.report.html.figures import Record, figure, number_cell, share_cell
from tilewright.report.html.markup import Cell, Markup, Section, element, table
from tilewright.report.html.plot import to_layer
from tilewright.report.numbers import Format, area, count, duration, energy, exact, percent, power, size
from tilewright.report.overview import port_shape


def summary(report: Record) -> Section:
    cards = element("dl", _cards(report), class_="cards")
    return Section("Summary", "", [cards, element("div", _memories(report), _interface(report), class_="pair")])


def _cards(report: Record) -> Iterator[Markup]:
    def written(template: str, write: Format, *path: str) -> str:
        value = figure(report, *path)
        return "" if value is None else template.format(write(value))

    # The figures of `simulate` and `map` stand at the top level.
    cycles = written("{} cycles", count, "predicted", "cycles") or written("{} cycles", count, "cycles")
    has_prediction = figure(report, "predicted", "cycles") != 0
    repeats_work = figure(report, "executed_macs") != figure(report, "macs")
    copies = figure(report, "predicted", "dma_bytes") or figure(report, "measured", "dma_bytes")
    outputs = (report.get("quantization") or {}).get("outputs") or []
    ratios = [ratio for output in outputs if (ratio := figure(output, "snr_db")) is not None]
    cards = {
        "RAM": [written("{}", size, "ram_bytes"), written("{} live at the peak", size, "ram_lower_bound_bytes")],
        "Weights (flash)": [written("{}", size, "weights_bytes"), written("{} with the code", size, "flash_bytes")],
        "Stack": [written("{}", size, "stack_bytes")],
        "Multiply-adds": [
            written("{}", count, "macs") or written("{}", count, "computes"),
            written("{} executed", count, "executed_macs") if repeats_work else "",
            written("{} of the multipliers busy", percent, "utilization"),
            "no floating point" if figure(report, "float_ops") == 0 else "",
        ],
        "Predicted time": [
            written("{}", duration, "predicted", "seconds") if has_prediction else "",
            cycles if has_prediction else "",
            written("lower bound {}", count, "lower_bound_cycles"),
        ],
        "Measured time": [
            written("{}", duration, "measured", "seconds"),
            written("{} packets", count, "measured", "packets"),
        ],
        "Predicted copies": [
            written("{}", size, "predicted", "dma_bytes") if copies else "",
            written("{} measured", size, "measured", "dma_bytes") if copies else "",
        ],
        "Predicted energy": [
            written("{}", energy, "predicted", "energy_pj") or written("{}", energy, "energy_pj"),
            written("{}", power, "power_w"),
        ],
        "Area": [written("{}", area, "area_mm2")],
        "Worst output": [f"{min(ratios):.1f} dB", "signal to noise"] if ratios else [],
        "Bottleneck": [(report.get("predicted") or report).get("bottleneck") or ""],
    }
    for title, lines in cards.items():
        if any(lines):
            yield element("div", element("dt", title), (element("dd", line) for line in lines if line))
    yield from _slowest_layer(report)


def _slowest_layer(report: Record) -> Iterator[Markup]:
    layers = report.get("layers") or []
    for path in (("measured", "seconds"), ("measured", "packets"), ("predicted", "cycles")):
        times = [figure(layer, *path) or 0 for layer in layers]
        if len(times) > 1 and any(times):
            index = times.index(max(times))
            yield element(
                "div",
                element("dt", "Slowest layer"),
                element("dd", to_layer(index, layers[index].get("name")), class_="name"),
                element("dd", f"{percent(times[index] / sum(times))} of the {path[0]} time"),
            )
            return


def _memories(report: Record) -> Markup | None:
    rows = []
    for memory in report.get("memories") or []:
        used, capacity = figure(memory, "used_bytes"), figure(memory, "size")
        rows.append(
            [Cell(memory["name"]), number_cell(used, exact), number_cell(capacity, size), share_cell(used, capacity)]
        )
    return table(["Memory", "Bytes used", "Size", "Full"], rows) if rows else None


def _interface(report: Record) -> Markup | None:
    rows = [
        [Cell(role), Cell(tensor["name"]), Cell(f"{tensor['dtype']}[{port_shape(tensor)}]")]
        for role in ("input", "output")
        for tensor in report.get(f"{role}s") or []
    ]
    return table(["Role", "Tensor", "Type"], rows) if rows else None
