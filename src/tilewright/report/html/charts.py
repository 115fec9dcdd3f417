"""The sections that are pictures: the memory map, the roofline and the timeline."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tilewright.report.html.figures import Record, figure
from tilewright.report.html.markup import Content, Markup, Section, element
from tilewright.report.html.plot import LETTER_WIDTH, LINE_HEIGHT, WIDTH, Axis, Plot, linear, logarithmic, to_layer
from tilewright.report.numbers import count, size

COLOURS = 6
MOST_NAMED = 8

Point = tuple[int, float, float, float]
"""A layer's index, multiply-adds a byte, multiply-adds a cycle, and cycles."""


def memory_map(report: Record) -> Section | None:
    by_memory: dict[str, list[Record]] = defaultdict(list)
    for buffer in report.get("buffers") or []:
        if buffer["bytes"]:
            by_memory[buffer.get("memory") or "workspace"].append(buffer)
    if not by_memory:
        return None
    layers = len(report.get("layers") or [])
    body = [[element("h3", memory), _memory_chart(memory, buffers, layers)] for memory, buffers in by_memory.items()]
    explanation = "Each box is a buffer: where it lies, and for which layers it lives. Point at one for its name."
    return Section("Memory map", explanation, body)


def _memory_chart(memory: str, buffers: Sequence[Record], layers: int) -> Markup:
    steps = max(layers, *(buffer["last"] + 1 for buffer in buffers))
    end = max(buffer["offset"] + buffer["bytes"] for buffer in buffers)
    plot = Plot(linear("layer", steps), linear("address", end, size, binary=True))
    marks: list[Content] = []
    # A colour for each place, so that a long run of like layers reads as a band.
    places = {offset: number for number, offset in enumerate(sorted({buffer["offset"] for buffer in buffers}))}
    # The largest first, so that a view into a buffer is drawn over it.
    for buffer in sorted(buffers, key=lambda buffer: -buffer["bytes"]):
        name, first, last, offset = buffer["name"], buffer["first"], buffer["last"], buffer["offset"]
        box = first, last + 1, offset, offset + buffer["bytes"]
        hint = f"{name}\n{size(buffer['bytes'])} at {offset:,}\nlayers {first} to {last}"
        marks += [to_layer(first, plot.box(*box, hint, f"colour{places[offset] % COLOURS}")), plot.label(*box, name)]
    return plot.draw(f"Buffers in {memory}, by address and layer", marks)


def _peaks(report: Record) -> dict[str, float]:
    """The peak rates of the types that the model computes in."""
    wide, narrow = (figure(report, "roofline", key) for key in ("macs_per_cycle", "integer_macs_per_cycle"))
    floats = figure(report, "float_ops")
    in_integers = (report.get("quantization") or {}).get("precision", "bf16") != "bf16"
    if narrow and (floats == 0 or (in_integers and narrow != wide)):
        return {"8-bit peak": narrow} | ({"float peak": wide} if wide and floats else {})
    return {"float peak" if floats else "peak": wide} if wide else {}


def roofline(report: Record) -> Section | None:
    peaks, bandwidth = _peaks(report), figure(report, "roofline", "bytes_per_cycle")
    points = sorted(_roofline_points(report.get("layers") or []), key=lambda point: -point[3])
    if not points or not peaks:
        return None
    ridges = [peak / bandwidth for peak in peaks.values() if bandwidth]
    across = logarithmic("multiply-adds for each byte moved", [*(point[1] for point in points), *ridges])
    plot = Plot(across, logarithmic("multiply-adds a cycle", [*peaks.values(), *(point[2] for point in points)]))
    marks: list[Content] = []
    for title, peak in peaks.items():
        marks.append(plot.line((peak / bandwidth if bandwidth else across.low, peak), (across.high, peak), "roof"))
        text = f"{title}: {count(peak)} a cycle"
        marks.append(element("text", text, x=plot.x(across.high) - 4, y=plot.y(peak) - 6, text_anchor="end"))
    if bandwidth:
        start = max(across.low, plot.up.low / bandwidth)
        marks.append(plot.line((start, start * bandwidth), (max(ridges), max(peaks.values())), "roof"))
    marks += _dots(plot, points, report["layers"])
    explanation = "Predicted, for each layer that multiplies; a larger dot takes longer."
    if bandwidth:
        explanation += (
            f" The slope is main memory's {count(bandwidth)} bytes a cycle; a layer beats it only from cache."
        )
    return Section("Roofline", explanation, plot.draw("Each layer against the target's peaks", marks))


def _dots(plot: Plot, points: Sequence[Point], layers: Sequence[Record]) -> Iterator[Markup]:
    """`points` come slowest first. The slowest are named where that covers no other dot or name."""
    taken = [(plot.x(intensity), plot.x(intensity), plot.y(rate)) for _, intensity, rate, _ in points]
    for rank, (index, intensity, rate, cycles) in enumerate(points):
        name, x, y = str(layers[index].get("name")), plot.x(intensity), plot.y(rate)
        hint = f"{name}\n{count(rate)} a cycle, {count(intensity)} a byte\n{count(cycles)} cycles"
        radius = 3 + 7 * math.sqrt(cycles / points[0][3])
        yield to_layer(index, element("circle", element("title", hint), cx=x, cy=y, r=radius, class_="dot"))
        start, end = x + radius + 4, x + radius + 4 + LETTER_WIDTH * len(name)
        is_clear = (right < start or left > end or abs(level - y) > LINE_HEIGHT for left, right, level in taken)
        if rank < MOST_NAMED and end < WIDTH and all(is_clear):
            taken.append((start, end, y))
            yield element("text", name, x=start, y=y + 4)


def _roofline_points(layers: Sequence[Record]) -> Iterator[Point]:
    for index, layer in enumerate(layers):
        work = figure(layer, "executed_macs") or figure(layer, "macs")
        traffic, cycles = figure(layer, "traffic_bytes"), figure(layer, "predicted", "cycles")
        if work and traffic and cycles:
            yield index, work / traffic, work / cycles, cycles


def timeline(report: Record) -> Section | None:
    layers = report.get("layers") or []
    lengths = [figure(layer, "predicted", "cycles") or 0 for layer in layers]
    if not any(lengths):
        return None
    lanes = [
        (title, key)
        for title, key in (("copies", "copy_cycles"), ("compute", "compute_cycles"), ("layers", "cycles"))
        if any(figure(layer, "predicted", key) for layer in layers)
    ]
    up = Axis("", 0, len(lanes), [(row + 0.5, title) for row, (title, _) in enumerate(lanes)])
    plot = Plot(linear("cycles", sum(lengths)), up, height=60 + 40 * len(lanes))
    marks: list[Content] = []
    start, colours = 0.0, dict[object, int]()
    for index, (layer, length) in enumerate(zip(layers, lengths, strict=True)):
        name, kind = str(layer.get("name")), (layer.get("function"), layer.get("description"), length)
        colour = f"colour{colours.setdefault(kind, len(colours)) % COLOURS}"
        for row, (title, key) in enumerate(lanes):
            if busy := min(figure(layer, "predicted", key) or 0, length):
                # Copies begin a layer and its compute ends it; where the two add up to more, they overlap.
                left = start + length - busy if title == "compute" else start
                hint = f"{name}\n{count(busy)} cycles{'' if key == 'cycles' else f' of {title}'}"
                box = left, left + busy, row + 0.1, row + 0.9
                marks.append(
                    [to_layer(index, plot.box(*box, hint, colour)), plot.label(*box, name) if key == "cycles" else None]
                )
        start += length
    explanation = "Predicted. Like layers have one colour."
    if len(lanes) > 1:
        explanation += " Below each layer are the totals of its compute and its copies, not each tile's."
    return Section("Timeline", explanation, plot.draw("Layers, compute and copies over time", marks))
