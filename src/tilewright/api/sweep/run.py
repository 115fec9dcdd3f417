"""Runs a sweep to its end, and marks the points on its Pareto front."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright.api.studies import machine_for
from tilewright.api.sweep.designs import Design, Designs
from tilewright.api.sweep.folder import FIGURES, Folder
from tilewright.api.sweep.inheritance import donors
from tilewright.api.sweep.optimizer import search_designs
from tilewright.api.sweep.points import DOCS, MEASURES, Point, Result
from tilewright.api.sweep.runners import Results, run_locally, run_on_cluster
from tilewright.api.sweep.settings import as_number
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.progress import tracked
from tilewright.kernel.workload import spelled
from tilewright.report.pareto import Dot, draw_fronts, front
from tilewright.report.sweep import render_sweep

Row = dict[str, Any]


def _row(key: str, point: Point, result: Result) -> Row:
    machine = machine_for(point.study.target, point.threads)
    return {
        "workload": point.workload,
        **point.settings,
        "units": machine.units,
        "on_chip_bytes": sum((level.size or 0) * level.instances for level in machine.levels[1:]),
        "area_mm2": machine.area,
        **{name: result.get(name) for name in FIGURES},
        "pareto": False,
        "error": result.get("error", "" if result else "not run yet"),
        "point": key,
    }


def choose_axes(points: Sequence[Point], wanted: Sequence[str] | None) -> tuple[str, str]:
    """By default, the hardware that the sweep changes against the objective."""
    rows, first = [_row("", point, {}) for point in points], points[0]
    numeric = [name for name in first.settings if all(as_number(row[name]) is not None for row in rows)]
    if wanted is None:
        varied = [name for name in ("units", "on_chip_bytes", *numeric) if len({row[name] for row in rows}) > 1]
        return (*varied, "units")[0], MEASURES[first.goal.objective]
    if len(wanted) != 2:
        raise TilewrightError("needs two columns", "--axes", "Write it as --axes cycles,energy_pj.", DOCS)
    figures = (name for name in FIGURES if name not in ("bottleneck", "utilization"))
    known = dict.fromkeys([*numeric, "units", "on_chip_bytes", "area_mm2", *figures])
    x, y = (spelled(name.strip(), known, "column to minimize", "--axes") for name in wanted)
    for machine in (machine_for(point.study.target, point.threads) for point in points):
        needs = {
            "energy figures": (machine.has_energy, {"energy_pj", "edp", "power_w"}),
            "frequency": (machine.target.frequency, {"seconds", "power_w"}),
            "figures for area": (machine.area is not None, {"area_mm2"}),
        }
        if missing := [what for what, (has, columns) in needs.items() if not has and columns & {x, y}]:
            raise TilewrightError(f"{machine.target.name} has no {missing[0]}", "--axes", docs=DOCS)
    return x, y


class _Sweep:
    """The folder is made when the first designs are known, so that a sweep that is refused leaves nothing behind."""

    def __init__(self, designs: Designs, path: Path, jobs: int, scheduler: str | None) -> None:
        self._designs, self._path, self._jobs, self._scheduler = designs, path, jobs, scheduler
        self._keys: dict[Design, list[str]] = {}
        self.points: dict[str, Point] = {}
        self.folder: Folder | None = None

    def _results(self, points: Mapping[str, Point]) -> contextlib.closing[Results]:
        is_remote = self._scheduler and points
        return contextlib.closing(
            run_on_cluster(points, self._scheduler or "") if is_remote else run_locally(points, self._jobs)
        )

    def measure(self, designs: Sequence[Design]) -> list[float]:
        """Maps the designs' points. A design's value is the sum of the logarithms of its workloads' objectives."""
        self._keys |= {design: [point.key() for point in self._designs.points(design)] for design in designs}
        asked = {key: point for x in designs for key, point in zip(self._keys[x], self._designs.points(x), strict=True)}
        self.points |= asked
        self.folder = folder = self.folder or Folder(self._path)
        waiting = {key: point for key, point in asked.items() if key not in folder.results}
        if len(waiting) < len(asked):
            notice(f"{len(asked) - len(waiting)} of {len(asked)} points are already done")
        with self._results(waiting) as results:
            for key, result in tracked(results, f"Mapping points, up to {len(self.points):,}", len(waiting)):
                folder.record(key, waiting[key], result)
        # The values are those of each point's own search, so that a sweep that is run again chooses the same designs.
        values = {key: folder.results[key].get("own", x.value(folder.results[key])) for key, x in asked.items()}
        return [sum(math.log1p(values[key]) for key in self._keys[design]) for design in designs]

    def inherit(self) -> None:
        """Gives a point the mapping of a lesser design, wherever that is better than its own."""
        folder, tried = self.folder, set[tuple[str, str]]()
        while folder and (offered := donors(self.points, folder.results, tried)):
            tried.update(offered.items())
            heirs = {
                key: replace(self.points[key], study=replace(self.points[key].study, mapping=mapping))
                for key, donor in offered.items()
                if (mapping := folder.mapping(donor))
            }
            with self._results(heirs) as results:
                for key, result in tracked(results, "Trying the mappings of lesser designs", len(heirs)):
                    point, old = self.points[key], folder.results[key]
                    if point.value(result) < point.value(old):
                        folder.record(key, point, result | {"own": old.get("own", point.value(old))})

    def table(self) -> list[tuple[str, Point]]:
        """The points and their keys, ordered by target, then by workload, and then by the settings."""
        places = sorted((x[0], p, x[1:]) for x, keys in self._keys.items() for p in range(len(keys)))
        return [(self._keys[x, *rest][p], self._designs.points((x, *rest))[p]) for x, p, rest in places]


def run_sweep(
    designs: Designs, path: Path, wanted: Sequence[str] | None, jobs: int, scheduler: str | None, budget: int | None
) -> tuple[list[Row], tuple[str, str]]:
    """The table and the two columns of its front. What is finished is written out, however the run ends."""
    axes, sweep = choose_axes(designs.sample, wanted), _Sweep(designs, path, jobs, scheduler)
    try:
        if budget is not None and budget < designs.count:
            search_designs(designs, budget, sweep.measure)
        elif fitting := list(filter(designs.fits, designs.every())):
            if len(fitting) < designs.count:
                notice(f"{designs.count - len(fitting):,} of {designs.count:,} designs are over --max-area.")
            sweep.measure(fitting)
        else:
            raise designs.too_large(min(designs.every(), key=designs.area))
        sweep.inherit()
    finally:
        if folder := sweep.folder:
            keys, points = zip(*sweep.table(), strict=True)
            results = [folder.results.get(key, {}) for key in keys]
            rows = list(map(_row, keys, points, results))
            panels, settings = _panels(points, rows, axes), list(points[0].settings)
            page = render_sweep(rows, [x.get("breakdown") for x in results], settings, panels, axes)
            folder.write(rows, draw_fronts(panels, *axes, ", ".join(settings)), page)
    return rows, axes


def _panels(points: Sequence[Point], rows: Sequence[Row], axes: tuple[str, str]) -> dict[str, list[Dot]]:
    """The plot's points for each workload. Also marks the rows that are on its front."""
    placed: dict[str, list[tuple[Dot, Row]]] = {point.workload: [] for point in points}
    for point, row in zip(points, rows, strict=True):
        x, y = (as_number(row[name]) for name in axes)
        if not row["error"] and x is not None and y is not None:
            labels = " ".join(f"{name}={value}" for name, value in point.settings.items())
            placed[point.workload].append((Dot(x, y, ", ".join(point.settings.values()), labels, row["point"]), row))
    for pairs in placed.values():
        best = set(front([dot for dot, _ in pairs]))
        for dot, row in pairs:
            row["pareto"] = dot in best
    return {name: [dot for dot, _ in pairs] for name, pairs in placed.items()}
