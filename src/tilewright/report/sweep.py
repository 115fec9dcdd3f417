"""A sweep as one web page: the front, and for each point where its cycles and energy go and what limits it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tilewright.report.html.figures import Record, number_cell, share_cell
from tilewright.report.html.markup import Cell, Content, Markup, Section, element, table
from tilewright.report.html.page import render_sections
from tilewright.report.numbers import Format, area, count, energy, percent, power, size
from tilewright.report.pareto import Dot, draw_panel

MOST_POINTS = 1000
"""The page lists the front, and then the best of the others, up to this many."""
MOST_GROUPS = 12
_COLOURS = ("#d1603d", "#3d7fd1", "#e2b33c", "#49a078", "#9a6fc4", "#4fb8c9", "#d983b0", "#8a939e", "#8c6d46")
_COLUMNS = (
    ("Area", "area_mm2", area),
    ("Cycles", "cycles", count),
    ("Energy", "energy_pj", energy),
    ("Power", "power_w", power),
    ("Units busy", "utilization", percent),
)


def breakdown(report: Record) -> dict[str, Any]:
    """What the page needs of one point's report from `simulate`."""
    parts, limits = {**report["levels"], report["arithmetic"]["name"]: report["arithmetic"]}, Counter[str]()
    for group in report["groups"]:
        limits[group["bottleneck"]] += group["cycles"]
    longest = sorted(report["groups"], key=lambda group: -group["cycles"])[:MOST_GROUPS]
    figures = ("cycles", "energy_pj", "main_memory_bytes", "bottleneck")
    return {
        "limits": dict(limits),
        "energy": {**{name: part["energy_pj"] for name, part in parts.items()}, "leakage": report["leakage_energy_pj"]},
        "busy": {name: part["cycles"] for name, part in parts.items()},
        "area": {name: part["area_mm2"] for name, part in parts.items()},
        "groups": [{"name": " + ".join(x["statements"]), **{key: x[key] for key in figures}} for x in longest],
    }


def render_sweep(
    rows: Sequence[Record],
    breakdowns: Sequence[Record | None],
    settings: Sequence[str],
    panels: Mapping[str, Sequence[Dot]],
    axes: tuple[str, str],
) -> str:
    done = [(row, parts) for row, parts in zip(rows, breakdowns, strict=True) if parts]
    heights = {dot.key: dot.y for dots in panels.values() for dot in dots}
    shown = sorted(done, key=lambda x: (not x[0]["pareto"], heights.get(x[0]["point"], 0)))[:MOST_POINTS]
    keys = {row["point"] for row, _ in shown}
    columns = [*(["workload"] if len(panels) > 1 or not settings else []), *settings]
    plots = [draw_panel(title, dots, *axes, ", ".join(settings), keys) for title, dots in panels.items()]
    left_out = (
        f" Only {len(shown):,} of {len(done):,} are listed: results.csv has all." if len(shown) < len(done) else ""
    )
    sections = [Section("Front", "Predicted. Lower is better on both axes. Click a point for its details.", plots)]
    if shown:
        how = f"The front comes first. A group's cycles count for the resource that limits it.{left_out}"
        sections.append(Section("Points", how, _overview(shown, columns)))
        details = [_details(row, parts, columns) for row, parts in {x[0]["point"]: x for x in shown}.values()]
        sections.append(Section("Details", f"Each point's resources, and its {MOST_GROUPS} longest groups.", details))
    if failed := [row for row in rows if row["error"]][:MOST_POINTS]:
        reasons = [[Cell(row[name]) for name in (*columns, "error")] for row in failed]
        sections.append(Section("Without a result", "", table([*columns, "Reason"], reasons)))
    return render_sections("Sweep", f"{len(rows):,} points", sections)


def _title(row: Record, columns: Iterable[str]) -> str:
    return ", ".join(row[name] if name == "workload" else f"{name} = {row[name]}" for name in columns)


def _bar(parts: Mapping[str, float | None], colours: Mapping[str, str], write: Format) -> Cell | None:
    """Each part's share of the whole."""
    boxes, left, whole = [], 0.0, sum(amount or 0 for amount in parts.values())
    for name, colour in colours.items():
        if amount := parts.get(name):
            hint, share = element("title", f"{name}: {write(amount)}"), amount / whole
            boxes.append(element("rect", hint, x=f"{left:.2%}", width=f"{share:.2%}", height=14, fill=colour))
            left += share
    return Cell(element("svg", boxes, height=14, style="width:10rem")) if boxes else None


def _overview(points: Sequence[tuple[Record, Record]], columns: Collection[str]) -> Content:
    names = dict.fromkeys(name for _, parts in points for name in (*parts["energy"], *parts["limits"]))
    used = [name for name in names if any(x["energy"].get(name) or x["limits"].get(name) for _, x in points)]
    colours = {name: _COLOURS[position % len(_COLOURS)] for position, name in enumerate(used)}
    rows = [
        [
            Cell(element("a", ", ".join(row[name] for name in columns), href=f"#point-{row['point']}")),
            Cell("●", 1) if row["pareto"] else Cell("", 0),
            *(number_cell(row[key], write) for _, key, write in _COLUMNS),
            Cell(row["bottleneck"]),
            _bar(parts["limits"], colours, count),
            _bar(parts["energy"], colours, energy),
        ]
        for row, parts in points
    ]
    headings = [
        ", ".join(columns),
        "Front",
        *(x for x, _, _ in _COLUMNS),
        "Limited by",
        "Cycles by limit",
        "Energy by level",
    ]
    legend = ([element("span", "■ ", style=f"color:{colour}"), f"{name}\u2003"] for name, colour in colours.items())
    return [element("p", legend), table(headings, rows)]


def _details(row: Record, parts: Record, columns: Iterable[str]) -> Markup:
    resources = [
        [
            Cell(name),
            share_cell(parts["busy"].get(name), row["cycles"]),
            number_cell(spent, energy),
            share_cell(spent, row["energy_pj"]),
            number_cell(parts["area"].get(name), area),
        ]
        for name, spent in parts["energy"].items()
        if spent or name in parts["busy"]
    ]
    groups = [
        [
            Cell(group["name"]),
            share_cell(group["cycles"], row["cycles"]),
            share_cell(group["energy_pj"], row["energy_pj"]),
            number_cell(group["main_memory_bytes"], size),
            Cell(group["bottleneck"]),
        ]
        for group in parts["groups"]
    ]
    distance = (
        f"{row['cycles']:,} cycles are {row['cycles'] / max(row['lower_bound_cycles'], 1):.2f} times the lower bound."
    )
    return element(
        "details",
        element("summary", _title(row, columns)),
        element("p", f"{distance} Its target and its mapping are points/{row['point']}.*.yaml."),
        table(["Resource", "Busy", "Energy", "Share of energy", "Area"], resources),
        element("h3", "Groups"),
        table(["Statements", "Share of cycles", "Share of energy", "Main memory", "Limited by"], groups),
        id=f"point-{row['point']}",
    )
