"""The sections that are pictures: the memory map, the roofline and the timeline."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tilewright.report.html.figures import Record, count, figure, size
from tilewright.report.html.markup import Content, Markup, Section, element
from tilewright.report.html.plot import Axis, Plot, linear, logarithmic, to_layer

COLOURS = 6
LETTER_WIDTH = 7
LINE_HEIGHT = 15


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
    # The largest first, so that a view into a buffer is drawn over it.
    for number, buffer in sorted(enumerate(buffers), key=lambda pair: -pair[1]["bytes"]):
        name, first, last, offset = buffer["name"], buffer["first"], buffer["last"], buffer["offset"]
        top = offset + buffer["bytes"]
        hint = f"{name}\n{size(buffer['bytes'])} at {offset:,}\nlayers {first} to {last}"
        marks.append(to_layer(first, plot.box(first, last + 1, offset, top, hint, f"colour{number % COLOURS}")))
        if (
            plot.x(last + 1) - plot.x(first) > LETTER_WIDTH * (len(name) + 1)
            and plot.y(offset) - plot.y(top) > LINE_HEIGHT
        ):
            marks.append(element("text", name, x=plot.x(first) + 4, y=plot.y(top) + 12, class_="label"))
    return plot.draw(f"Buffers in {memory}, by address and layer", marks)


def roofline(report: Record) -> Section | None:
    peak, bandwidth = figure(report, "roofline", "macs_per_cycle"), figure(report, "roofline", "bytes_per_cycle")
    points = list(_roofline_points(report.get("layers") or []))
    if not points or not peak:
        return None
    ridge = peak / bandwidth if bandwidth else None
    across = logarithmic("multiply-adds for each byte moved", [*(p[1] for p in points), *([ridge] if ridge else [])])
    plot = Plot(across, logarithmic("multiply-adds a cycle", [peak, *(p[2] for p in points)]))
    marks: list[Content] = [
        plot.line((ridge or across.low, peak), (across.high, peak), "roof"),
        element(
            "text",
            f"32-bit peak: {count(peak)} a cycle",
            x=plot.x(across.high) - 4,
            y=plot.y(peak) - 6,
            text_anchor="end",
        ),
    ]
    if bandwidth and ridge:
        start = max(across.low, plot.up.low / bandwidth)
        marks.append(plot.line((start, start * bandwidth), (ridge, peak), "roof"))
    longest = max(point[3] for point in points)
    for index, intensity, rate, cycles in sorted(points, key=lambda point: -point[3]):
        name = report["layers"][index].get("name")
        hint = f"{name}\n{count(rate)} a cycle, {count(intensity)} a byte\n{count(cycles)} cycles"
        radius = 3 + 7 * math.sqrt(cycles / longest)
        dot = element("circle", element("title", hint), cx=plot.x(intensity), cy=plot.y(rate), r=radius, class_="dot")
        marks.append(to_layer(index, dot))
    explanation = (
        "Predicted, for each layer that multiplies; a larger dot takes longer. Narrower types can pass the peak."
    )
    if bandwidth:
        explanation += (
            f" The slope is main memory's {count(bandwidth)} bytes a cycle; a layer beats it only from cache."
        )
    return Section("Roofline", explanation, plot.draw("Each layer against the target's peaks", marks))


def _roofline_points(layers: Sequence[Record]) -> Iterator[tuple[int, float, float, float]]:
    """Each layer's index, multiply-adds a byte, multiply-adds a cycle, and cycles."""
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
    marks = []
    start = 0.0
    for index, (layer, length) in enumerate(zip(layers, lengths, strict=True)):
        for row, (title, key) in enumerate(lanes):
            if busy := min(figure(layer, "predicted", key) or 0, length):
                # Copies begin a layer and its compute ends it; where the two add up to more, they overlap.
                left = start + length - busy if title == "compute" else start
                hint = f"{layer.get('name')}\n{count(busy)} cycles{'' if key == 'cycles' else f' of {title}'}"
                marks.append(
                    to_layer(index, plot.box(left, left + busy, row + 0.1, row + 0.9, hint, f"colour{index % COLOURS}"))
                )
        start += length
    explanation = "Predicted."
    if len(lanes) > 1:
        explanation += " Below each layer are the totals of its compute and its copies, not each tile's."
    return Section("Timeline", explanation, plot.draw("Layers, compute and copies over time", marks))
