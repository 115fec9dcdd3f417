"""Runs a sweep to its end, and marks the points on its Pareto front."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.api.studies import machine_for
from tilewright.api.sweep.folder import FIGURES, Folder
from tilewright.api.sweep.points import DOCS, Point, Result
from tilewright.api.sweep.runners import run_locally, run_on_cluster
from tilewright.core.diagnostics import TilewrightError, progress
from tilewright.hardware import units
from tilewright.kernel.workload import spelled
from tilewright.report.pareto import Dot, draw_fronts, front

Row = dict[str, Any]
_MEASURES = {"latency": "cycles", "energy": "energy_pj", "edp": "edp"}


def _row(key: str, point: Point, result: Result) -> Row:
    machine = machine_for(point.study.target, point.threads)
    return {
        "workload": point.workload,
        **point.settings,
        "units": machine.units,
        "on_chip_bytes": sum((level.size or 0) * level.instances for level in machine.levels[1:]),
        **{name: result.get(name) for name in FIGURES},
        "pareto": False,
        "error": result.get("error", "" if result else "not run yet"),
        "point": key,
    }


def _number(value: Any) -> float | None:
    if not isinstance(value, str):
        return None if value is None else float(value)
    for parse in (units.parse_energy, units.parse_size, units.parse_frequency, lambda x: units.parse_bandwidth(x)[0]):
        with contextlib.suppress(TilewrightError):
            return parse(value)
    return {"false": 0, "true": 1}.get(value.lower())


def choose_axes(points: Mapping[str, Point], wanted: Sequence[str] | None) -> tuple[str, str]:
    """By default, the hardware that the sweep changes against the objective."""
    rows, first = [_row(key, point, {}) for key, point in points.items()], next(iter(points.values()))
    numeric = [name for name in first.settings if all(_number(row[name]) is not None for row in rows)]
    if wanted is None:
        varied = [name for name in ("units", "on_chip_bytes", *numeric) if len({row[name] for row in rows}) > 1]
        return (*varied, "units")[0], _MEASURES[first.goal.objective]
    if len(wanted) != 2:
        raise TilewrightError("needs two columns", "--axes", "Write it as --axes cycles,energy_pj.", DOCS)
    known = dict.fromkeys(
        [*numeric, "units", "on_chip_bytes", *(x for x in FIGURES if x not in ("bottleneck", "utilization"))]
    )
    x, y = (spelled(name.strip(), known, "column to minimize", "--axes") for name in wanted)
    for point in points.values() if {x, y} & {"energy_pj", "edp"} else ():
        if not machine_for(point.study.target, point.threads).has_energy:
            raise TilewrightError(f"{point.study.target.name} has no energy figures", "--axes", docs=DOCS)
    return x, y


def run_sweep(
    points: Sequence[Point], path: Path, wanted: Sequence[str] | None, jobs: int, scheduler: str | None
) -> tuple[list[Row], tuple[str, str]]:
    """The table and the two columns of its front. What is finished is written out, however the run ends."""
    keys = [point.key() for point in points]
    by_key = dict(zip(keys, points, strict=True))
    axes, folder = choose_axes(by_key, wanted), Folder(path)
    waiting = {key: point for key, point in by_key.items() if key not in folder.results}
    if len(waiting) < len(by_key):
        progress(f"{len(by_key) - len(waiting)} of {len(by_key)} points are already done")
    try:
        runner = run_on_cluster(waiting, scheduler) if scheduler and waiting else run_locally(waiting, jobs)
        with contextlib.closing(runner):
            for done, (key, result) in enumerate(runner, len(by_key) - len(waiting) + 1):
                folder.record(key, point := by_key[key], result)
                outcome = f"failed: {result['error']}" if "error" in result else f"{result['cycles']:,} cycles"
                progress(f"[{done}/{len(by_key)}] {' '.join([point.workload, *_labels(point)])}: {outcome}")
    finally:
        rows = [_row(key, point, folder.results.get(key, {})) for key, point in zip(keys, points, strict=True)]
        folder.write(rows, draw_fronts(_panels(points, rows, axes), *axes, ", ".join(points[0].settings)))
    return rows, axes


def _labels(point: Point) -> list[str]:
    return [f"{name}={value}" for name, value in point.settings.items()]


def _panels(points: Sequence[Point], rows: Sequence[Row], axes: tuple[str, str]) -> dict[str, list[Dot]]:
    """The plot's points for each workload. Also marks the rows that are on its front."""
    placed: dict[str, list[tuple[Dot, Row]]] = {point.workload: [] for point in points}
    for point, row in zip(points, rows, strict=True):
        x, y = (_number(row[name]) for name in axes)
        if not row["error"] and x is not None and y is not None:
            dot = Dot(x, y, ", ".join(point.settings.values()), " ".join(_labels(point)))
            placed[point.workload].append((dot, row))
    for pairs in placed.values():
        best = set(front([dot for dot, _ in pairs]))
        for dot, row in pairs:
            row["pareto"] = dot in best
    return {name: [dot for dot, _ in pairs] for name, pairs in placed.items()}
