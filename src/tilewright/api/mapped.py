"""Reads the mapping files that `compile` takes: as its schedule, or as its source when they hold a workload."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Shape
from tilewright.frontend.mapping.workload import Workload
from tilewright.hardware.target import Memory, Target
from tilewright.plan.mapped import SavedMapping, mapped_function, plain_mapping
from tilewright.tree.nodes import FloatMode, Function

if TYPE_CHECKING:
    from tilewright.frontend.study import Study

DOCS = "docs/mappings.md"
_UNKNOWN = Target("", (Memory("", "main"),))
"""Stands for the target of a file that names none."""


def is_yaml(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith((".yaml", ".yml"))


def with_saved_mapping(schedule: Any) -> Any:
    """The mapping, if `schedule` is the path of a mapping file, and otherwise `schedule` itself."""
    if not is_yaml(schedule):
        return schedule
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


def file_function(
    path: str | os.PathLike[str], dims: Mapping[str, int], schedule: Any, target: Target, threads: int, mode: FloatMode
) -> tuple[Function, set[str]]:
    """The function for a file's workload, and the parameters whose earlier contents do not matter."""
    study = read_workload_file(path, dims)
    workload = study.workload.with_float_mode(mode)
    if isinstance(schedule, SavedMapping):
        saved = schedule
    elif schedule not in ("auto", "none"):
        raise TilewrightError("a workload in a file is scheduled by a mapping", "--schedule", docs=DOCS)
    elif study.mapping is None or schedule == "none":
        saved = SavedMapping(plain_mapping(workload))
    else:
        saved = SavedMapping(study.mapping, None if study.target is _UNKNOWN else study.target)
    parameters = tuple(workload.tensors[name] for name in (*_given_inputs(workload), *workload.outputs))
    function = mapped_function(workload, tuple(dict.fromkeys(parameters)), saved, target, threads)
    return function, set(workload.outputs) - workload.updated.keys()


def file_reference(path: str, dims: Mapping[str, int]) -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
    """Computes a file's workload with NumPy."""
    from tilewright.frontend.mapping.evaluate import evaluate_workload

    return functools.partial(evaluate_workload, read_workload_file(path, dims).workload)


def file_shapes(path: str, dims: Mapping[str, int]) -> dict[str, Shape]:
    workload = read_workload_file(path, dims).workload
    return {name: workload.tensors[name].shape for name in _given_inputs(workload)}


def _given_inputs(workload: Workload) -> list[str]:
    """By the names under which the caller passes them."""
    names = {before: output for output, before in workload.updated.items()}
    return [names.get(name, name) for name in workload.inputs]


def nest_function(function: Function, saved: SavedMapping, target: Target, threads: int) -> Function:
    from tilewright.frontend.mapping.from_nest import nest_workload

    return mapped_function(nest_workload(function), function.parameters, saved, target, threads)
