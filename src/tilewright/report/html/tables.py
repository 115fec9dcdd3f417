"""The sections that are tables: layers, memory levels and the accesses to them, and quantization error."""

from __future__ import annotations

from tilewright.report.html.figures import Record, figure, number_cell, share_cell, text_cell
from tilewright.report.html.markup import Cell, Markup, Section, element, meter, table
from tilewright.report.html.plot import to_layer
from tilewright.report.numbers import Format, area, count, duration, energy, exact, percent, power, size

_LAYER_COLUMNS = (
    ("Multiply-adds", count, ("macs",)),
    ("Weights", size, ("weights_bytes",)),
    ("Predicted cycles", count, ("predicted", "cycles")),
    ("Predicted time", duration, ("predicted", "seconds")),
    ("Energy", energy, ("predicted", "energy_pj")),
    ("Power", power, ("predicted", "power_w")),
    ("Measured time", duration, ("measured", "seconds")),
    ("Measured packets", count, ("measured", "packets")),
    ("Predicted copies", size, ("predicted", "dma_bytes")),
    ("Measured copies", size, ("measured", "dma_bytes")),
)

_FILTER = Markup('<input type="search" placeholder="Filter by name or operator" aria-label="Filter the rows">')


def layer_table(report: Record) -> Section | None:
    layers = report.get("layers")
    if not layers:
        return None
    layers = [_with_predicted_seconds(layer, report) for layer in layers]
    columns = [column for column in _LAYER_COLUMNS if any(figure(layer, *column[2]) for layer in layers)]
    cycles = [figure(layer, "predicted", "cycles") or 0 for layer in layers]
    total, most = sum(cycles), max(cycles)
    rows = [
        [
            Cell(str(index), index),
            Cell([to_layer(index, layer.get("name")), element("small", _operators(layer))]),
            *(number_cell(figure(layer, *path), write) for _, write, path in columns),
            Cell([percent(cycles[index] / total), meter(cycles[index] / most)], cycles[index]) if total else None,
            text_cell((layer.get("predicted") or {}).get("bottleneck")),
        ]
        for index, layer in enumerate(layers)
    ]
    headings = ["#", "Layer", *(heading for heading, _, _ in columns), "Share of cycles", "Bound by"]
    explanation = "In the order that they run. Click a heading to sort, or a name for its code."
    return Section("Layers", explanation, [_FILTER, table(headings, rows)])


def _with_predicted_seconds(layer: Record, report: Record) -> Record:
    """In the unit of the measurement, at the clock that the total was predicted for."""
    seconds, cycles = figure(report, "predicted", "seconds"), figure(report, "predicted", "cycles")
    own = figure(layer, "predicted", "cycles")
    if not seconds or not cycles or own is None:
        return layer
    return {**layer, "predicted": {**layer["predicted"], "seconds": own * seconds / cycles}}


def _operators(layer: Record) -> str:
    return ", ".join(dict.fromkeys(node["operator"] for node in layer.get("nodes") or [] if node.get("operator")))


def size_table(report: Record) -> Section | None:
    if not (sizes := report.get("sizes")):
        return None
    ranges = [
        [
            Cell(x["name"]),
            Cell("the data" if x["depends_on_data"] else "the caller"),
            *(number_cell(x[key], exact) for key in ("low", "high", "typical")),
        ]
        for x in sizes["dimensions"]
    ]
    points = sizes["points"]

    def metered(point: Record, write: Format, *path: str) -> Cell | None:
        value, most = figure(point, *path), max(figure(x, *path) or 0 for x in points)
        return Cell([write(value), meter(value / most)], value) if value is not None and most else None

    rows = [
        [
            *(number_cell(value, exact) for value in point["sizes"].values()),
            number_cell(figure(point, "macs"), count),
            number_cell(figure(point, "predicted", "seconds"), duration),
            metered(point, count, "predicted", "cycles"),
            metered(point, size, "ram_bytes"),
            number_cell(figure(point, "tensor_bytes"), size),
        ]
        for point in points
    ]
    headings = ["Multiply-adds", "Predicted time", "Predicted cycles", "RAM", "Inputs and outputs"]
    explanation = "The rest of this page gives time at the typical sizes, and memory at the largest."
    if sizes["conditions"]:
        explanation += f" The model also needs {' and '.join(sizes['conditions'])}."
    limits = table(["Size", "Given by", "Least", "Most", "Typical"], ranges)
    curve = [element("h3", "As the sizes change"), table([*points[0]["sizes"], *headings], rows)] if rows else None
    return Section("Sizes", explanation, [limits, curve])


def level_table(report: Record) -> Section | None:
    parts = dict(report.get("levels") or {})
    if arithmetic := report.get("arithmetic"):
        parts[f"{arithmetic['name']} units"] = {**arithmetic, "instances": arithmetic["units"]}
    rows = [
        [
            Cell(name),
            number_cell(figure(part, "instances"), exact),
            number_cell(figure(part, "size_bytes"), size),
            share_cell(figure(part, "occupied_bytes"), figure(part, "size_bytes")),
            number_cell(figure(part, "moved_bytes"), size),
            share_cell(figure(part, "cycles"), figure(report, "cycles")),
            number_cell(figure(part, "energy_pj"), energy),
            share_cell(figure(part, "energy_pj"), figure(report, "energy_pj")),
            number_cell(figure(part, "area_mm2"), area),
        ]
        for name, part in parts.items()
    ]
    headings = ["Level", "Instances", "Size", "Full", "Moved", "Busy", "Energy", "Share of energy", "Area"]
    return Section("Levels", "Predicted. The busiest is the bottleneck.", table(headings, rows)) if rows else None


def access_table(report: Record) -> Section | None:
    counts = ("reads", "fills", "updates", "utilized_capacity")
    rows = [
        [Cell(level), Cell(tensor), *(number_cell(figure(accesses, key), exact) for key in counts)]
        for level, contents in (report.get("levels") or {}).items()
        for tensor, accesses in contents["tensors"].items()
    ]
    headings = ["Level", "Tensor", "Reads", "Fills", "Updates", "Capacity used"]
    explanation = "Predicted, in words for each instance of a level."
    return Section("Accesses", explanation, table(headings, rows)) if rows else None


def quantization_table(report: Record) -> Section | None:
    findings = report.get("quantization") or {}
    outputs = [{**output, "name": f"{output['name']} (output)"} for output in findings.get("outputs") or []]
    layers = [*(findings.get("layers") or []), *outputs]
    floats = [[Cell(node["name"]), Cell(node["reason"])] for node in findings.get("left_in_float") or []]
    if not layers and not floats:
        return None
    ratios = [figure(layer, "snr_db") for layer in layers]
    best = max([1.0, *(ratio or 0 for ratio in ratios)])
    rows = [
        [
            Cell(str(index), index),
            Cell(layer["name"]),
            text_cell(layer.get("format")),
            None if ratio is None else Cell([f"{ratio:.1f} dB", meter(ratio / best)], ratio),
            number_cell(figure(layer, "rounding_snr_db"), "{:.1f} dB".format),
            number_cell(figure(layer, "saturated"), percent),
        ]
        for index, (layer, ratio) in enumerate(zip(layers, ratios, strict=True))
    ]
    explanation = "Each layer's result against the float model's. A shorter bar is a noisier layer; 6 dB is one bit."
    headings = ["#", "Layer", "Format", "Signal to noise", "Its rounding alone", "Saturated"]
    left = [element("h3", "Left in floating point"), table(["Node", "Reason"], floats)] if floats else None
    if not rows:
        return Section("Quantization", "", left)
    return Section("Quantization", explanation, [_FILTER, table(headings, rows), left])
