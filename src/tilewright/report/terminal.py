"""Reports as plain text."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilewright.core.diagnostics import printable
from tilewright.core.dtypes import DType, format_shape
from tilewright.core.sizes import format_sizes

CELL_WIDTH = 60


def format_json(value: Any) -> str:
    """Strict JSON: a figure that is not finite becomes null."""

    def finite(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: finite(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [finite(item) for item in part]
        return None if isinstance(part, float) and not math.isfinite(part) else part

    return json.dumps(finite(value), indent=1)


def format_seconds(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.{2 if seconds * scale < 100 else 0}f} {unit}"


def format_scaled(value: float, step: int, units: Sequence[str]) -> str:
    """Three digits and a unit."""
    power = 0
    while abs(value) >= step - 0.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{digits} {units[power]}".rstrip()


def format_count(count: float) -> str:
    return format_scaled(count, 1000, ("", "k", "M", "G", "T", "P"))


def format_bytes(size: float) -> str:
    return format_scaled(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def _cell(text: str) -> str:
    shown = printable(text).replace("\n", "\\n")
    return shown if len(shown) <= CELL_WIDTH else f"{shown[: CELL_WIDTH - 3]}..."


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: Iterable[int] = ()) -> str:
    """The columns in `numbers` are aligned right."""
    cells, right = [list(header), *([_cell(text) for text in row] for row in rows)], set(numbers)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        (text.rjust(widths[n]) if n in right else text.ljust(widths[n]) for n, text in enumerate(row)) for row in cells
    )
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _size(size: int) -> str:
    return f"{format_bytes(size)} ({size:,} bytes)" if size >= 1024 else format_bytes(size)


def port_shape(port: Mapping[str, Any]) -> str:
    """With the names of any run-time sizes."""
    return " x ".join(port["extents"]) if "extents" in port else format_shape(tuple(port["shape"]))


def _range(dimension: Mapping[str, Any]) -> str:
    text = f"{_cell(dimension['name'])}: {dimension['low']} to {dimension['high']}"
    return f"{text}, from the data" if dimension["depends_on_data"] else text


def _size_table(points: Sequence[Mapping[str, Any]]) -> list[str]:
    names = list(map(_cell, points[0]["sizes"]))
    rows = [
        [
            *map(str, x["sizes"].values()),
            format_count(x["macs"]),
            format_bytes(x["ram_bytes"]),
            format_seconds(seconds)
            if (seconds := x["predicted"]["seconds"])
            else format_count(x["predicted"]["cycles"]),
        ]
        for x in points
    ]
    heads = [*names, "multiply-adds", "RAM", "predicted" if points[-1]["predicted"]["seconds"] else "predicted cycles"]
    return ["", *(f"  {line}" for line in format_table(heads, rows, range(len(heads))).split("\n"))]


def format_summary(report: Mapping[str, Any]) -> str:
    rows = [
        (kind, f"{_cell(port['name'])}: {port['dtype']} {port_shape(port)}")
        for kind in ("input", "output")
        for port in report[f"{kind}s"]
    ]
    ports = sum(math.prod(x["shape"]) * DType(x["dtype"]).size for x in (*report["inputs"], *report["outputs"]))
    functions = len({layer["function"] for layer in report["layers"]})
    sizes = report.get("sizes") or {"dimensions": [], "points": []}
    rows += [("size", _range(dimension)) for dimension in sizes["dimensions"]]
    if typical := {_cell(x["name"]): x["typical"] for x in sizes["dimensions"]}:
        rows.append(("figures for", f"time at {format_sizes(typical)}, and memory at the largest sizes"))
    rows += [
        ("layers", f"{len(report['layers'])}, in {functions} function{'' if functions == 1 else 's'}"),
        (
            "multiply-adds",
            f"{format_count(report['macs'])} as written, {format_count(report['executed_macs'])} executed",
        ),
        ("weights", _size(report["weights_bytes"])),
        (
            "RAM",
            f"{_size(report['ram_bytes'])}, of which at most {format_bytes(report['ram_lower_bound_bytes'])} is live",
        ),
        ("caller's RAM", f"{_size(ports)} of inputs and outputs"),
    ]
    if report.get("flash_bytes"):
        code, stack = f"{report['code_bytes']:,} bytes of code from {report['measured_with']}", report["stack_bytes"]
        outside = ", ".join(report["library_calls"][:4]) + (" and others" if report["library_calls"][4:] else "")
        rows.append(("flash", f"{_size(report['flash_bytes'])}: the weights, and {code}"))
        rows.append(("stack", "not known" if stack is None else _size(stack)))
        rows += [("not counted", f"the library's {outside}")] if outside else []
    if "state_bytes" in report:
        rows.append(("state", f"{_size(report['state_bytes'])} for each session"))
    targets = report.get("targets", [report])
    for target, predicted in ((x["target"], x["predicted"]) for x in targets if x["predicted"]["cycles"]):
        time = f", {format_seconds(predicted['seconds'])}" if predicted["seconds"] else ""
        where = f" on {_cell(target)}" if len(targets) > 1 else ""
        rows.append(("predicted", f"{format_count(predicted['cycles'])} cycles{time}{where}"))
    threads = f"{report['threads']} threads" if report["threads"] > 1 else "1 thread"
    title = f"{report['name']} for {', '.join(_cell(x['target']) for x in targets)}, {threads}"
    lines = [title, *(f"  {label:<14} {text}" for label, text in rows)]
    return "\n".join([*lines, *(_size_table(sizes["points"]) if sizes["points"] else ())])
