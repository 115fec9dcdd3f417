"""Gathers a workload, a target, a mapping and constraints from any number of files, in any order and any dialect."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tilewright.core.diagnostics import Problem, TilewrightError, notice, suggest
from tilewright.core.documents import Table, as_typed, read_text
from tilewright.core.records import normal
from tilewright.frontend.densities import with_densities
from tilewright.frontend.mapping.file import Contents, read_contents
from tilewright.frontend.timeloop import directives, keys, mapper, unmodelled
from tilewright.frontend.timeloop.architecture import Architecture, read_architecture
from tilewright.frontend.timeloop.printed import is_printed, read_printed
from tilewright.frontend.timeloop.problem import is_tileflow, read_problem
from tilewright.frontend.timeloop.sparse import read_densities, targets_of
from tilewright.frontend.timeloop.tables import read_tables
from tilewright.frontend.timeloop.templates import load_document
from tilewright.frontend.timeloop.tileflow import read_tree
from tilewright.hardware.keeps import check_keeps
from tilewright.hardware.load import builtin_names, load_target
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.hardware.target_file import read_target
from tilewright.hardware.target_schema import TargetFile
from tilewright.kernel.mapping import Constraint, Spec
from tilewright.kernel.workload import Workload

Dialect = Literal["tilewright", "timeloop-v3", "timeloop-v4", "tileflow"]
FilePath = str | os.PathLike[str]

_SINGLE = ("architecture", "problem", "ert", "art")
_CONSTRAINTS = ("architecture_constraints", "mapspace_constraints", "constraints", "mapspace")
_MERGED = ("macro", "variables", "check")
_MAPPERS = ("mapper", "tileflow_mapper")
_WITHOUT_EFFECT = {"model", "output", "verbose", "dumped_by_timeloop_front_end", "ert_summary", "art_summary"}
_WITHOUT_EFFECT |= {"compound_components", "components"}
"""These name the tools' output files, or tell Accelergy how to make its tables."""
_FOREIGN = {*_SINGLE, *_CONSTRAINTS, *_MERGED, *_MAPPERS, *_WITHOUT_EFFECT}
_FOREIGN |= {"mapping", "globals", "sparse_optimizations"}
_FOR_A_PROBLEM = (
    "This constraint was written for a Timeloop problem. For another workload, make a target of the architecture with "
    "`tilewright targets ARCHITECTURE.yaml ERT.yaml > target.yaml`."
)
_MODELS_DOCS = "docs/timeloop.md#a-model-on-your-architecture"


@dataclass(frozen=True, slots=True)
class Study:
    """Everything that `simulate` and `map` start from."""

    workload: Workload
    target: Target
    mapping: Spec | None = None
    constraints: tuple[Constraint, ...] = ()
    dialect: Dialect = "tilewright"
    """The dialect of the workload, which sets the default rules of counting."""
    unchecked: frozenset[str] = frozenset()
    """The checks that a TileFlow file turns off: `mem` or `spatial`."""
    workload_section: Mapping[str, Any] | None = None
    """The workload as a mapping file gave it, to be saved with a new mapping."""
    objective: tuple[str, str] | None = None
    """What a `mapper` section asks the search to minimize, and where it says so."""
    search_problems: tuple[Problem, ...] = ()
    """What the files ask of a search that ours cannot do."""
    unlinked: tuple[tuple[str, str], ...] = ()
    """The levels whose arrays pass a tensor to no neighbour, each with that tensor."""


@dataclass(slots=True)
class _Gathered:
    own: list[tuple[Contents, str]] = field(default_factory=list)
    targets: list[tuple[Target, str]] = field(default_factory=list)
    printed: list[tuple[str, str]] = field(default_factory=list)
    foreign: dict[str, list[tuple[Any, str]]] = field(default_factory=dict)

    def add(self, path: str, dimensions: Mapping[str, int], defines: Mapping[str, object] | None) -> None:
        if is_printed(as_typed(text := read_text(path))):
            self.printed.append((as_typed(text), path))
            return
        document = load_document(text, path, defines)
        found = set(map(normal, document))
        if "memories" in found or len(found & TargetFile.model_fields.keys() - {"version"}) > 1:
            self.targets.append((read_target(document), path))
        elif found & {"version", "workload", "target"} and not found & set(_SINGLE):
            self.own.append((read_contents(document, dimensions), path))
        else:
            # Timeloop gathers constraints from every key that ends in the word.
            more = {key for key in found if key.endswith("_constraints")} - set(_CONSTRAINTS)
            table = keys.section(document, path, "this file", sorted({*_FOREIGN, *more, "version"}))
            for key in (key for key, value in table.items() if value not in ([], {}, "")):
                self.foreign.setdefault("constraints" if key in more else key, []).append((table[key], table.at(key)))

    def single(self, key: str) -> tuple[Any, str]:
        return _only(self.foreign.get(key, []), repr(key)) or (None, "")

    def directives(self, architecture: Architecture | None) -> list[Table]:
        """Timeloop's constraints: those on the architecture's nodes, and those in sections of their own."""
        listed = (x for key in _CONSTRAINTS for entry in self.foreign.get(key, []) for x in directives.listed(*entry))
        return [*(architecture.directives if architecture else ()), *listed]

    def merged(self, key: str) -> Table:
        values = Table()
        for table, where in self.foreign.get(key, []):
            keys.section(table, where, repr(key))
            for name, value in ((name, value) for name, value in table.items() if name != "version"):
                if values.setdefault(name, value) != value:
                    raise TilewrightError(f"{name} is {value} here and {values[name]} in another file", table.at(name))
        return values


def _only(candidates: Sequence[tuple[Any, str]], what: str) -> tuple[Any, str] | None:
    for value, where in candidates[1:]:
        if value != candidates[0][0]:
            raise TilewrightError(f"{what} is given twice, first at {candidates[0][1]}", where, "Leave one out.")
    return candidates[0] if candidates else None


def read_study(
    paths: Sequence[FilePath],
    target: FilePath | Target | None = None,
    workload: Workload | None = None,
    dimensions: Mapping[str, int] | None = None,
    with_mapping: bool = True,
    fallback: Target | None = None,
    defines: Mapping[str, object] | None = None,
) -> Study:
    """`workload` is that of a model, if one was given.

    `dimensions` set extents and TileFlow's macros, and `defines` the variables of templates.
    """
    files, given = _Gathered(), dict(dimensions or {})
    if target is not None and _is_architecture(target, defines):
        paths, target = [*paths, os.fspath(target)], None  # type: ignore[arg-type]
    for path in paths:
        files.add(os.fspath(path), given, defines)
    for entry in files.foreign.get("globals", []):
        unmodelled.refuse_switches(*entry)
    variables = {**files.merged("variables"), **files.merged("macro"), **given}
    problem, architecture = files.single("problem"), files.single("architecture")
    described = _architecture(files, variables)
    targets = files.targets + ([(described.target, architecture[1])] if described else [])
    named = [(contents.target, path) for contents, path in files.own if contents.target]
    chosen = load_target(target) if target is not None else _choose_target(targets, named, fallback)
    if target is not None and targets:
        notice(f"--target is used in place of the architecture at {targets[0][1]}.")
        described = None

    sections = [(contents.workload_section, path) for contents, path in files.own if contents.workload]
    sources = sections + ([problem] if problem[0] else []) + ([(workload, "the model")] if workload else [])
    if _only(sources, "the workload") is None:
        remedy = "Add a model, a file with a 'workload', or a Timeloop or TileFlow 'problem'."
        raise TilewrightError("none of the files has a workload", remedy=remedy, docs="docs/mappings.md")
    dialect: Dialect = "tilewright"
    if problem[0]:
        workload = read_problem(*problem, variables, given)
        workload = with_densities(workload, read_densities(problem[0], workload, variables))
        is_v3 = described is not None and not described.is_v4
        dialect = "tileflow" if is_tileflow(problem[0]) else "timeloop-v3" if is_v3 else "timeloop-v4"
        _check_given(given, files)
    workload = workload or next(contents.workload for contents, _ in files.own if contents.workload)

    target_file = target if isinstance(target, str | os.PathLike) else next((path for _, path in targets), "")
    check_keeps(chosen, workload.tensors, os.fspath(target_file))

    machine = Machine.of(chosen)
    listed = files.directives(described)
    try:
        constraints = directives.read_constraints(listed, workload, machine)
    except TilewrightError as error:
        if problem[0] or not error.problems[0].what.startswith(("there is no data space", "there is no dimension")):
            raise
        raise TilewrightError([replace(error.problems[0], remedy=_FOR_A_PROBLEM, docs=_MODELS_DOCS)]) from None
    flat = [entry for entry in files.foreign.get("mapping", []) if with_mapping and not isinstance(entry[0], Table)]
    mapped = [x for entry in flat for x in directives.listed(*entry)]
    mappers = [entry for key in _MAPPERS for entry in files.foreign.get(key, [])]
    checks = keys.section(files.merged("check"), "", "'check'", ("mem", "loopcount", "spatial"))
    study = Study(
        workload,
        chosen,
        None,
        constraints + tuple(x for contents, _ in files.own for x in contents.constraints),
        dialect,
        frozenset(key for key, value in checks.items() if value is False),
        sections[0][0] if sections else None,
        mapper.read_objective(mappers),
        tuple(mapper.search_problems(mappers, listed)),
        directives.read_unlinked([*listed, *mapped], workload, machine),
    )
    return replace(study, mapping=_mapping(files, study, machine, variables)) if with_mapping else study


def target_from(paths: Sequence[str]) -> FilePath | Target:
    """The target that a Timeloop architecture and the files beside it describe, or else the one name or file given."""
    if len(paths) == 1 and not _is_architecture(paths[0], None):
        return paths[0]
    files = _Gathered()
    for path in paths:
        files.add(path, {}, None)
    described = _architecture(files, {**files.merged("variables"), **files.merged("macro")})
    if not described or files.targets:
        remedy = "Give one target, or a Timeloop architecture with its tables and constraints."
        raise TilewrightError("these files are not one target", remedy=remedy)
    kept = directives.kept_roles(files.directives(described), Machine.of(described.target))
    memories = (x if x.keeps == () else replace(x, keeps=kept.get(x.name, x.keeps)) for x in described.target.memories)
    return replace(described.target, memories=tuple(memories))


def _architecture(files: _Gathered, variables: Mapping[str, Any]) -> Architecture | None:
    architecture, energies, areas = (files.single(key) for key in ("architecture", "ert", "art"))
    optimizations = files.foreign.get("sparse_optimizations", [])
    if architecture[0]:
        return read_architecture(*architecture, read_tables(energies, areas), optimizations, variables)
    parts = [("an energy table", energies[1]), ("an area table", areas[1])]
    parts += [("a sparse optimization", entry.where) for x in optimizations for _, entry in targets_of(*x)]
    for what, where in (part for part in parts if part[1]):
        remedy = "Add the architecture that it is for, or say the same in the target file."
        raise TilewrightError(f"{what} needs an 'architecture'", where, remedy)
    return None


def _is_architecture(target: FilePath | Target, defines: Mapping[str, object] | None) -> bool:
    if isinstance(target, Target) or target in builtin_names() or not os.path.isfile(target):
        return False
    return "architecture" in map(normal, load_document(read_text(target), os.fspath(target), defines))


def builtin_target(name: str, path: str) -> Target:
    """The target that a mapping file names."""
    if name.lower() not in builtin_names():
        remedy = f"{suggest(name, builtin_names())} A target file is passed with --target."
        raise TilewrightError(f"there is no built-in target named {name!r}", path, remedy)
    return load_target(name)


def _choose_target(
    targets: Sequence[tuple[Target, str]], named: Sequence[tuple[str, str]], fallback: Target | None
) -> Target:
    if found := _only(targets, "the target"):
        return load_target(found[0])
    if found := _only(named, "the target"):
        return builtin_target(*found)
    if fallback is None:
        notice("No target is given, so this machine is used.")
    return fallback or load_target("host")


def _check_given(given: Mapping[str, int], files: _Gathered) -> None:
    words = set(re.findall(r"[A-Za-z_]\w*", str({key: [x for x, _ in found] for key, found in files.foreign.items()})))
    for name in given.keys() - words:
        raise TilewrightError(
            f"no file uses a dimension or macro named {name!r}", "--dim", suggest(name, sorted(words))
        )


def _mapping(files: _Gathered, study: Study, machine: Machine, variables: Mapping[str, Any]) -> Spec | None:
    """A finished mapping, ours or as a tool printed it, takes the place of the template that it was found from."""
    found = [(contents.mapping, path) for contents, path in files.own if contents.mapping]
    found += [(read_printed(text, path, study.workload, machine), path) for text, path in files.printed]
    foreign = files.foreign.get("mapping", [])
    if found and foreign:
        notice(f"The mapping in {found[0][1]} is used in place of the one at {foreign[0][1]}.")
    for value, where in () if found else foreign:
        if isinstance(value, Table):
            found.append((read_tree(value, where, study.workload, machine, variables), where))
        else:
            listed = directives.listed(value, where)
            found.append((directives.read_mapping(listed, study.constraints, study.workload, machine, where), where))
    chosen: Spec | None = (_only(found, "'mapping'") or (None, ""))[0]
    return chosen
