"""What `compile` prints: the main figures of `report.json`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.core.dtypes import DType, format_shape
from tilewright.core.sizes import format_sizes
from tilewright.report.numbers import count, duration, size
from tilewright.report.terminal import format_table, shortened


def _size(value: int) -> str:
    return f"{size(value)} ({value:,} bytes)" if value >= 1024 else size(value)


def port_shape(port: Mapping[str, Any]) -> str:
    """An extent that is a run-time size is given by its name."""
    return " x ".join(port["extents"]) if "extents" in port else format_shape(tuple(port["shape"]))


def _range(dimension: Mapping[str, Any]) -> str:
    text = f"{shortened(dimension['name'])}: {dimension['low']} to {dimension['high']}"
    return f"{text}, from the data" if dimension["depends_on_data"] else text


def _size_table(points: Sequence[Mapping[str, Any]]) -> list[str]:
    names = list(map(shortened, points[0]["sizes"]))
    rows = [
        [
            *map(str, x["sizes"].values()),
            count(x["macs"]),
            size(x["ram_bytes"]),
            duration(seconds) if (seconds := x["predicted"]["seconds"]) else count(x["predicted"]["cycles"]),
        ]
        for x in points
    ]
    heads = [*names, "multiply-adds", "RAM", "predicted" if points[-1]["predicted"]["seconds"] else "predicted cycles"]
    return ["", *(f"  {line}" for line in format_table(heads, rows, range(len(heads))).split("\n"))]


def format_overview(report: Mapping[str, Any]) -> str:
    rows = [
        (kind, f"{shortened(port['name'])}: {port['dtype']} {port_shape(port)}")
        for kind in ("input", "output")
        for port in report[f"{kind}s"]
    ]
    ports = sum(math.prod(x["shape"]) * DType(x["dtype"]).size for x in (*report["inputs"], *report["outputs"]))
    functions = len({layer["function"] for layer in report["layers"]})
    sizes = report.get("sizes") or {"dimensions": [], "points": []}
    rows += [("size", _range(dimension)) for dimension in sizes["dimensions"]]
    if typical := {shortened(x["name"]): x["typical"] for x in sizes["dimensions"]}:
        rows.append(("figures for", f"time at {format_sizes(typical)}, and memory at the largest sizes"))
    rows += [
        ("layers", f"{len(report['layers'])}, in {functions} function{'' if functions == 1 else 's'}"),
        ("multiply-adds", f"{count(report['macs'])} as written, {count(report['executed_macs'])} executed"),
        ("weights", _size(report["weights_bytes"])),
        ("RAM", f"{_size(report['ram_bytes'])}, of which at most {size(report['ram_lower_bound_bytes'])} is live"),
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
        time = f", {duration(predicted['seconds'])}" if predicted["seconds"] else ""
        where = f" on {shortened(target)}" if len(targets) > 1 else ""
        rows.append(("predicted", f"{count(predicted['cycles'])} cycles{time}{where}"))
    threads = f"{report['threads']} threads" if report["threads"] > 1 else "1 thread"
    title = f"{report['name']} for {', '.join(shortened(x['target']) for x in targets)}, {threads}"
    lines = [title, *(f"  {label:<14} {text}" for label, text in rows)]
    return "\n".join([*lines, *(_size_table(sizes["points"]) if sizes["points"] else ())])
