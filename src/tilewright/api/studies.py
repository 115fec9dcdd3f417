"""Reads what `simulate`, `map`, `explore` and `compile` are given: at most one model, and any number of files."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from tilewright.api.densities import measure_densities, with_given_densities
from tilewright.api.sources import Kind, kind_of, refuse_inapplicable
from tilewright.api.values import whole_number
from tilewright.choose.mapper.nearest import ImpossibleConstraints
from tilewright.choose.mapper.search import Goal, Objective
from tilewright.core.choices import choice
from tilewright.core.diagnostics import Problem, TilewrightError, notice
from tilewright.core.documents import format_document, read_text
from tilewright.core.dtypes import Shape
from tilewright.cost.model import call_costs
from tilewright.cost.processor import Cost
from tilewright.cost.traffic import Rules
from tilewright.frontend.densities import with_densities
from tilewright.frontend.mapping.file import describe_mapping
from tilewright.frontend.study import Study, read_study
from tilewright.frontend.timeloop.templates import is_template
from tilewright.hardware.load import load_target
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.kernel.mapping import Spec, has_unknowns
from tilewright.kernel.workload import Workload
from tilewright.plan.mapping import CostedMapping, cost_mapping, find_mapping

OBJECTIVES: tuple[Objective, ...] = ("latency", "energy", "edp")
MAX_EFFORT = 1000
MAX_THREADS = 4096


@dataclass(frozen=True, slots=True)
class Pins:
    """What fixes the sizes, the types and the densities of a workload."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    consts: Mapping[str, Any] = field(default_factory=dict)
    dtypes: Mapping[str, str] = field(default_factory=dict)
    quantize: str | None = None
    calibration: str | None = None
    defines: Mapping[str, object] = field(default_factory=dict)
    include_dirs: Sequence[str] = ()
    samples: str | None = None
    densities: Mapping[str, str] = field(default_factory=dict)


def study_kind(path: str) -> Kind:
    """Timeloop's files and printed mappings may have any name."""
    return kind_of(path, otherwise=Kind.WORKLOAD)


def model_workload(path: str, pins: Pins) -> Workload:
    """The model goes through the same passes as when it is compiled, so that a mapping's names fit both."""
    # Imported here so that a study of YAML files alone does not wait for ONNX.
    from tilewright import pipeline
    from tilewright.api.request import quantize_options
    from tilewright.frontend.mapping.from_nest import nest_workload
    from tilewright.frontend.nest import example_inputs, import_nest, load_nest
    from tilewright.frontend.onnx.importer import import_model
    from tilewright.frontend.tflite.importer import import_tflite
    from tilewright.plan.statements import graph_workload
    from tilewright.quantize.weights import widen_weights

    if study_kind(path) is Kind.C:
        from tilewright.api.c_nests import c_function

        return nest_workload(c_function(path, {}, pins.consts, pins.defines, pins.include_dirs, pins.shapes))
    if study_kind(path) is Kind.NEST:
        examples = example_inputs(pins.shapes, pins.dtypes)
        return nest_workload(import_nest(load_nest(path), examples, pins.consts, "exact"))
    wanted = quantize_options(asdict(pins))
    options = pipeline.Options(load_target("host"), quantize=wanted, calibration=pins.calibration)
    if study_kind(path) is Kind.TFLITE:
        graph = import_tflite(path, shapes=pins.shapes, consts=pins.consts, is_requantized=bool(wanted))
    else:
        graph = import_model(path, shapes=pins.shapes, dims=pins.dims, consts=pins.consts)
    graph = pipeline.optimize(widen_weights(graph), options)
    graph = pipeline.to_integers(graph, options)[0]
    return graph_workload(graph, Path(path).stem, lambda expanded: measure_densities(expanded, pins.samples))


def load_study(
    paths: Sequence[str], target: str | os.PathLike[str] | Target | None, pins: Pins, with_mapping: bool = True
) -> Study:
    models = [path for path in paths if study_kind(path) is not Kind.WORKLOAD]
    files = [path for path in paths if path not in models]
    if len(models) > 1:
        raise TilewrightError(f"there are two models, {models[0]} and {models[1]}", remedy="Give one at a time.")
    for flag, extents in (("--dim", pins.dims.values()), ("--shape", chain(*pins.shapes.values()))):
        if any(isinstance(extent, tuple) for extent in extents):
            raise TilewrightError(
                "a mapping is for one size, not for a range", flag, "Give one size.", "docs/sizes.md#limits"
            )
    has_template = pins.defines and any(is_template(read_text(path)) for path in files)
    options = asdict(replace(pins, defines={}) if has_template else pins)
    refuse_inapplicable(study_kind(models[0]) if models else Kind.WORKLOAD, options)
    if pins.consts and not models:
        raise TilewrightError(
            "a workload file has no values that change its cost", "--const", "Set extents with --dim."
        )
    if small := [name for name, extent in pins.dims.items() if not models and not 1 <= extent <= 2**40]:
        raise TilewrightError(f"{small[0]} must be from 1 up to the limit of 2**40", "--dim")
    workload, dims = (model_workload(models[0], pins), None) if models else (None, pins.dims)
    study = read_study(files, target, workload, dims, with_mapping, defines=pins.defines)
    if (pins.samples or pins.densities) and not study.target.exploits_zeros:
        notice(f"{study.target.name} does not gate, skip or compress, so densities change nothing there.")
    return replace(study, workload=with_given_densities(study.workload, pins.densities))


def machine_for(target: Target, threads: int) -> Machine:
    return Machine(target, whole_number("--threads", threads, 1, MAX_THREADS))


def rules_for(study: Study, counting: Literal["exact", "timeloop"] | None = None) -> Rules:
    """By default, those of the tool that the workload was written for."""
    counting = counting or ("exact" if study.dialect == "tilewright" else "timeloop")
    as_timeloop = study.dialect.startswith("timeloop") or (study.dialect, counting) == ("tilewright", "timeloop")
    fills_zeros = (study.dialect, counting) == ("timeloop-v3", "timeloop")
    return Rules(counting, as_timeloop, fills_zeros, as_timeloop and counting == "timeloop", study.unlinked)


def goal_for(
    study: Study,
    objective: Objective | None = None,
    counting: Literal["exact", "timeloop"] | None = None,
    effort: float = 1,
) -> Goal:
    if not 0 < effort <= MAX_EFFORT:
        raise TilewrightError(f"{effort} is not above 0 and within the limit of {MAX_EFFORT}", "--effort")
    if objective is None:
        asked, where = study.objective if study.objective and needs_search(study) else ("latency", "")
        if asked not in OBJECTIVES:
            raise TilewrightError(f"the search cannot minimize {asked!r}", where, "Choose another with --objective.")
        objective = choice("the objective", asked, OBJECTIVES)
    return Goal(objective, rules_for(study, counting), effort, study.unchecked)


def needs_search(study: Study) -> bool:
    return study.mapping is None or has_unknowns(study.mapping)


def check_search_options(studies: Sequence[Study], objective: str | None, fuse: bool) -> None:
    if (objective is not None or not fuse) and not any(map(needs_search, studies)):
        what = f"the files give a whole mapping, so {'--objective' if objective else '--no-fusion'} changes nothing"
        raise TilewrightError(what, remedy="Pass --from-scratch to search for another mapping, or leave it out.")


def check_threads(targets: Sequence[Target], threads: int) -> None:
    """An array of units is used as the mapping says, whatever the number of threads."""
    if threads > 1 and not any("cores" in array for x in targets for array in machine_for(x, threads).arrays):
        what = f"{targets[0].name} is not a processor, so it has no cores to run {threads} threads"
        raise TilewrightError(what, "--threads", "Leave it out: the mapping says how its arrays are used.")


def _code_costs(workload: Workload, mapping: Spec, machine: Machine) -> list[Cost]:
    from tilewright.pipeline import Options, compile_workload
    from tilewright.plan.mapped import SavedMapping

    options = Options(machine.target, machine.threads, schedule=SavedMapping(mapping, is_checked=True))
    compiled = compile_workload(workload, workload.kernel.parameters, workload.constants, options, workload.outputs)
    return call_costs(compiled.program, machine)


def solve(study: Study, machine: Machine, goal: Goal, fuse: bool = True) -> CostedMapping:
    """Costs the study's mapping, after a search for whatever it leaves open."""
    goal = replace(goal, code_costs=_code_costs)
    if not machine.target.exploits_zeros:
        # Layers that differ only in their densities then share one search.
        sparse = [name for name, tensor in study.workload.tensors.items() if tensor.density]
        study = replace(study, workload=with_densities(study.workload, dict.fromkeys(sparse)))
    if study.mapping is not None and not has_unknowns(study.mapping):
        mapped = cost_mapping(study.workload, study.mapping, machine, goal)
    elif study.search_problems:
        raise TilewrightError(study.search_problems)
    else:
        try:
            mapped = find_mapping(study.workload, machine, goal, study.mapping, study.constraints, fuse)
        except ImpossibleConstraints as error:
            nodes = textwrap.indent(format_document({"mapping": describe_mapping(error.nearest)}).rstrip(), "  ")
            nearest = Problem(f"The nearest mapping is:\n{nodes}", docs="docs/search.md#constraints")
            raise TilewrightError([*error.problems, nearest]) from None
    for problem in mapped.simulation.problems:
        notice(f"The files turn this check off: {problem.where}: {problem.what}")
    return mapped
