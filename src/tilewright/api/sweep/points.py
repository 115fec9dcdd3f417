"""The points of a sweep: each workload on each variant of the target."""

from __future__ import annotations

import copy
import hashlib
import itertools
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tilewright
from tilewright.api.sources import Kind
from tilewright.api.studies import Pins, load_study, machine_for, solve, study_kind
from tilewright.choose.mapper.bounds import lower_bound
from tilewright.choose.mapper.search import Goal
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.documents import as_typed, parse_document, parse_scalar, read_text
from tilewright.core.records import normal
from tilewright.frontend.mapping.file import format_mapping
from tilewright.frontend.study import Study
from tilewright.frontend.timeloop.printed import is_printed
from tilewright.frontend.timeloop.templates import is_template, load_document
from tilewright.hardware.load import builtin_names, target_text
from tilewright.hardware.target import Target
from tilewright.hardware.target_file import describe_target, read_target
from tilewright.hardware.target_schema import TargetFile
from tilewright.hardware.units import SIZES, number_and_unit
from tilewright.kernel.workload import Workload, spelled
from tilewright.report.simulation import describe_simulation

MAX_POINTS = 100_000
DOCS = "docs/sweeps.md"

Result = dict[str, Any]
"""A point's figures and mapping, or its `error`. One that may not fail next time also has `transient`."""


@dataclass(frozen=True, slots=True)
class Point:
    workload: str
    settings: Mapping[str, str]
    study: Study
    """With this point's target."""
    goal: Goal
    threads: int
    fuse: bool
    version: str = tilewright.__version__

    def key(self) -> str:
        """Changes with anything that could change the result."""
        study, goal = self.study, self.goal
        statements = [(x.name, x.axes, x.target, x.value, x.combiner, x.fixed) for x in study.workload.statements]
        work = statements, study.workload.tensors, study.workload.outputs, study.mapping, study.constraints
        how = goal.objective, goal.rules, goal.effort, sorted(goal.unchecked), self.threads, self.fuse, self.version
        text = json.dumps([describe_target(study.target), repr(work), repr(how)])
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def evaluate_point(point: Point) -> Result:
    """Runs on a worker, and never raises."""
    if point.version != tilewright.__version__:
        return {"error": f"a worker has Tilewright {tilewright.__version__}, not {point.version}", "transient": True}
    try:
        study, machine = point.study, machine_for(point.study.target, point.threads)
        mapped = solve(study, machine, point.goal, point.fuse)
        report = describe_simulation(point.workload, mapped.simulation, lower_bound(study.workload, machine))
    except TilewrightError as error:
        return {"error": ": ".join(problem.what for problem in error.problems)}
    except Exception as error:  # one point's fault must not lose the others
        return {"error": f"{type(error).__name__}: {error}", "transient": True}
    figures = ("cycles", "lower_bound_cycles", "seconds", "energy_pj", "utilization", "bottleneck")
    return {
        **{key: report[key] for key in figures},
        "edp": report["energy_pj"] and report["energy_pj"] * report["cycles"],
        "main_memory_bytes": math.ceil(mapped.simulation.levels[0].moved_bytes),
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
    """With its weights as inputs. Their values change no cost, and would be sent to every worker."""
    return replace(workload, inputs=(*workload.inputs, *workload.constants), constants={})


def parse_settings(texts: Sequence[str]) -> dict[str, list[str]]:
    """From `buffer.size=64KiB,128KiB`."""
    settings: dict[str, list[str]] = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        values = [value.strip() for value in listed.split(",")]
        if not name.strip() or not all(values):
            raise TilewrightError(
                f"cannot read {text!r}", "--vary", "Write it as --vary buffer.size=64KiB,128KiB.", DOCS
            )
        if normal(name.strip()) in map(normal, settings):
            raise TilewrightError(f"{name!r} is varied twice", "--vary", "List all its values at once.")
        settings[name.strip()] = list(dict.fromkeys(_with_shared_unit(name, values)))
    return settings


def _with_shared_unit(name: str, values: list[str]) -> list[str]:
    """In `4,8,16GB/s`, every value has the unit of the last."""
    quantities = [quantity for quantity in map(number_and_unit, values) if quantity]
    if len(quantities) < len(values) or len({bool(unit) for _, unit in quantities}) == 1:
        return values
    bare = [number for number, _ in itertools.takewhile(lambda quantity: not quantity[1], quantities)]
    (first, unit), *others = quantities[len(bare) :]
    # In `256,512,1KiB,2KiB` the bare numbers are bytes. `8,4KiB` could be either.
    may_be_bytes = bare and unit.lower() in map(str.lower, SIZES) and bare == sorted(bare) and bare[-1] > first
    if not others and not may_be_bytes:
        return [*(f"{value}{unit}" for value in values[:-1]), values[-1]]
    ascends = all(own and (number > first or own != unit) for number, own in others)
    if others and may_be_bytes and ascends:
        return values
    raise TilewrightError(f"only some of the values of {name} have a unit", "--vary", "Give each its unit.", DOCS)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {normal(key): _plain(part) for key, part in value.items()}
    return [_plain(part) for part in value] if isinstance(value, list | tuple) else value


def variants(
    target: Target, source: str | None, settings: Mapping[str, list[str]]
) -> list[tuple[dict[str, str], Target]]:
    """The target with each combination of the settings. Its other keys stay as `source` writes them."""
    if math.prod(map(len, settings.values())) > MAX_POINTS:
        raise TilewrightError(f"the sweep is over the limit of {MAX_POINTS:,} points", "--vary")
    document = _plain(describe_target(target))
    if source is not None and (source.lower() in builtin_names() or os.path.isfile(source)):
        text = target_text(source) if source.lower() in builtin_names() else read_text(source)
        written = {} if is_template(text) else _plain(parse_document(text, source))
        document = written if "memories" in written else document
    found = []
    for values in itertools.product(*settings.values()):
        chosen, changed = dict(zip(settings, values, strict=True)), copy.deepcopy(document)
        for name, value in chosen.items():
            _assign(changed, name, parse_scalar(value))
        try:
            found.append((chosen, read_target(changed)))
        except TilewrightError as error:
            where = " ".join(f"--vary {name}={value}" for name, value in chosen.items())
            raise TilewrightError([replace(problem, where=where) for problem in error.problems]) from None
    return found


def _assign(document: dict[str, Any], name: str, value: Any) -> None:
    levels = {level["name"]: level for level in document["memories"]}
    keys = [key for key in TargetFile.model_fields if key not in ("version", "name", "description", "memories")]
    table, (first, *rest) = document, name.split(".")
    if rest and (first in levels or normal(first) not in keys):
        table = levels.get(spelled(first, dict.fromkeys([*levels, *keys]), "level or section", "--vary"), document)
    elif normal(first) not in keys:
        remedy = f"Name one of its keys, as in {first}.size." if first in levels else suggest(first, keys)
        raise TilewrightError(f"the target has no parameter {name!r}", "--vary", remedy, DOCS)
    *sections, last = map(normal, (first, *rest) if table is document else rest)
    if len(sections) > 2:
        raise TilewrightError(f"the target has no parameter {name[:80]!r}", "--vary", docs=DOCS)
    for section in sections:
        table[section] = table.get(section) or {}
        if not isinstance(table := table[section], dict):
            raise TilewrightError(f"the target has no parameter {name!r}", "--vary", docs=DOCS)
    table[last] = value
