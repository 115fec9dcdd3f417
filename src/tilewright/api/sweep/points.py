"""The points of a sweep: each workload on each variant of the target."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tilewright
from tilewright.api.sources import Kind
from tilewright.api.studies import Pins, load_study, machine_for, solve, study_kind
from tilewright.choose.mapper.bounds import lower_bound
from tilewright.choose.mapper.search import Goal
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.documents import as_typed, read_text
from tilewright.core.records import normal
from tilewright.frontend.mapping.file import format_mapping
from tilewright.frontend.study import Study
from tilewright.frontend.timeloop.printed import is_printed
from tilewright.frontend.timeloop.templates import load_document
from tilewright.hardware.target_file import describe_target
from tilewright.kernel.workload import Workload
from tilewright.report.simulation import describe_simulation
from tilewright.report.sweep import breakdown

DOCS = "docs/sweeps.md"
MEASURES = {"latency": "cycles", "energy": "energy_pj", "edp": "edp"}

Result = dict[str, Any]
"""A point's figures and mapping, or its `error`. One that may not fail next time also has `transient`."""


@dataclass(frozen=True, slots=True)
class Point:
    workload: str
    settings: Mapping[str, str]
    study: Study
    """It has this point's target."""
    goal: Goal
    threads: int
    fuse: bool
    version: str = tilewright.__version__

    def value(self, result: Result) -> float:
        """The objective in one of its results. It is infinite for a failure."""
        return math.inf if "error" in result else float(result[MEASURES[self.goal.objective]])

    def key(self) -> str:
        """Changes with anything that could change the result."""
        study, goal = self.study, self.goal
        statements = [(x.name, x.axes, x.target, x.value, x.combiner, x.fixed) for x in study.workload.statements]
        work = statements, study.workload.tensors, study.workload.outputs, study.mapping, study.constraints
        how = goal.objective, goal.rules, goal.effort, sorted(goal.unchecked), self.threads, self.fuse, self.version
        text = json.dumps([describe_target(study.target), repr(work), repr(how)])
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def transient(cause: str | Exception) -> Result:
    return {"error": cause if isinstance(cause, str) else f"{type(cause).__name__}: {cause}", "transient": True}


def evaluate_point(point: Point) -> Result:
    """Runs on a worker, and never raises."""
    if point.version != tilewright.__version__:
        return transient(f"a worker has Tilewright {tilewright.__version__}, not {point.version}")
    try:
        study, machine = point.study, machine_for(point.study.target, point.threads)
        mapped = solve(study, machine, point.goal, point.fuse)
        report = describe_simulation(point.workload, mapped.simulation, lower_bound(study.workload, machine))
    except TilewrightError as error:
        return {"error": ": ".join(problem.what for problem in error.problems)}
    except Exception as error:  # one point's fault must not lose the others
        return transient(error)
    figures = ("cycles", "lower_bound_cycles", "seconds", "energy_pj", "power_w", "utilization", "bottleneck")
    return {
        **{key: report[key] for key in figures},
        "edp": report["energy_pj"] and report["energy_pj"] * report["cycles"],
        "main_memory_bytes": math.ceil(mapped.simulation.levels[0].moved_bytes),
        "breakdown": breakdown(report),
        "mapping": format_mapping(mapped.mapping, None, study.workload_section),
    }


def load_studies(paths: Sequence[str], target: str | None, pins: Pins, with_mapping: bool) -> dict[str, Study]:
    """One for each file that has a workload, by its path. The other files belong to all of them."""

    def has_workload(path: str) -> bool:
        if study_kind(path) is not Kind.WORKLOAD:
            return True
        if is_printed(as_typed(text := read_text(path))):
            return False
        return any(normal(key) in ("workload", "problem") for key in load_document(text, path, pins.defines))

    workloads = [path for path in dict.fromkeys(paths) if has_workload(path)]
    shared = [path for path in paths if path not in workloads]
    if not workloads:
        raise TilewrightError("none of the files has a workload", remedy="Add a model, or a file with one.", docs=DOCS)
    studies = {path: load_study([path, *shared], target, pins, with_mapping) for path in workloads}
    return {path: replace(study, workload=_without_values(study.workload)) for path, study in studies.items()}


def _without_values(workload: Workload) -> Workload:
    """Makes the weights inputs. Their values change no cost, and would be sent to every worker."""
    return replace(workload, inputs=(*workload.inputs, *workload.constants), constants={})
