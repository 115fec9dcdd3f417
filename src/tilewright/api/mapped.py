"""Reads the mapping files that `compile` takes: as its schedule, or as its source when they hold a workload."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Shape
from tilewright.hardware.target import Memory, Target
from tilewright.kernel.workload import Workload
from tilewright.plan.mapped import SavedMapping
from tilewright.steps.schedule import Schedule
from tilewright.tree.nodes import Function

if TYPE_CHECKING:
    from tilewright.frontend.study import Study

DOCS = "docs/mappings.md"
_UNKNOWN = Target("", (Memory("", "main"),))
"""Stands for the target of a file that names none."""


def with_saved_mapping(schedule: Any) -> Any:
    """The mapping, if the file `schedule` holds one, and otherwise `schedule` itself."""
    # Imported here so that other compilations do not wait for pydantic.
    from tilewright.core.documents import read_document
    from tilewright.frontend.mapping.file import read_contents
    from tilewright.frontend.study import builtin_target

    document = read_document(schedule)
    if "mapping" not in map(str.lower, document):
        return schedule
    contents = read_contents(document)
    if contents.mapping is None:
        raise TilewrightError("its mapping is empty", os.fspath(schedule), docs=DOCS)
    return SavedMapping(
        contents.mapping, builtin_target(contents.target, os.fspath(schedule)) if contents.target else None
    )


def read_workload_file(path: str | os.PathLike[str], dims: Mapping[str, int]) -> Study:
    from tilewright.frontend.study import read_study

    return read_study([path], dimensions=dims, fallback=_UNKNOWN)


def file_workload(
    path: str | os.PathLike[str], dims: Mapping[str, int], schedule: Any
) -> tuple[Workload, SavedMapping | Schedule]:
    """The file's workload, and its schedule: the one given, or else the file's own mapping."""
    study = read_workload_file(path, dims)
    if isinstance(schedule, SavedMapping | Schedule):
        return study.workload, schedule
    if schedule not in ("auto", "none"):
        raise TilewrightError("a workload in a file is scheduled by a mapping or by steps", "--schedule", docs=DOCS)
    if study.mapping is None or schedule == "none":
        return study.workload, Schedule()
    return study.workload, SavedMapping(study.mapping, None if study.target is _UNKNOWN else study.target)


def file_signature(workload: Workload) -> Function:
    """The workload as a function of the arrays that its caller passes."""
    names = dict.fromkeys((*_given_inputs(workload), *workload.outputs))
    return replace(workload.kernel.plain(), parameters=tuple(workload.tensors[name] for name in names))


def file_reference(path: str, dims: Mapping[str, int]) -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
    """Computes a file's workload with NumPy."""
    from tilewright.frontend.mapping.evaluate import evaluate_workload

    return functools.partial(evaluate_workload, read_workload_file(path, dims).workload)


def file_shapes(path: str, dims: Mapping[str, int]) -> dict[str, Shape]:
    workload = read_workload_file(path, dims).workload
    return {name: workload.tensors[name].shape for name in _given_inputs(workload)}


def _given_inputs(workload: Workload) -> list[str]:
    """The inputs, under the names by which the caller passes them."""
    names = {before: output for output, before in workload.updated.items()}
    return [names.get(name, name) for name in workload.inputs]
