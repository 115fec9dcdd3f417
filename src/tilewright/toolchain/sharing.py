"""Which files an output folder has when it holds several models.

Some files of a project have the same name for every model. A model that shares its folder has those under its own name
too, as `net.report.json` and `net.cmake`. The plain names are then those of the model that was compiled last, and
`CMakeLists.txt` includes every model's script. The models share the compute library.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from tilewright.codegen.cmake import cmake_targets, shared_cmake_lists
from tilewright.core.contents import Contents
from tilewright.core.diagnostics import TilewrightError

CMAKE_LISTS = "CMakeLists.txt"
LIBRARY = "tilewright/"


def name_of(paths: Iterable[str]) -> str:
    """The model that a project's files are for, which is the stem of its header."""
    return next((path[:-2] for path in paths if re.fullmatch(r"\w+\.h", path)), "")


def is_common(path: str) -> bool:
    """Whether every model has a file of this name. Any other file is named after its model, or is in the library."""
    return path in (CMAKE_LISTS, "main.cpp", "report.json", "report.html")


def own_path(model: str, path: str) -> str:
    """Where a model keeps a common file. No model's name has a dot, so this is no file of another."""
    return f"{model}.cmake" if path == CMAKE_LISTS else f"{model}.{path}"


def own_copy(model: str, path: str, contents: bytes) -> bytes:
    example = own_path(model, "main.cpp").encode()
    return re.sub(rb"(?<=[ /])main\.cpp", example, contents) if path == CMAKE_LISTS else contents


def shared_files(model: str, files: Mapping[str, Contents], built: Iterable[str]) -> dict[str, Contents]:
    """The files of `model` in a folder where CMake also builds the models in `built`."""
    common = {path: text for path, text in files.items() if is_common(path) and isinstance(text, bytes)}
    own = {own_path(model, path): own_copy(model, path, text) for path, text in common.items()}
    scripts = [own_path(name, CMAKE_LISTS) for name in sorted([model, *built])]
    return {**files, **own, CMAKE_LISTS: shared_cmake_lists(scripts).encode()}


def is_source(model: str, path: str) -> bool:
    """Whether this is the model's source, or that for one of its targets."""
    return bool(re.fullmatch(rf"{model}(\.[\w-]+)?\.(cpp|cu)", path)) and path != own_path(model, "main.cpp")


def can_be_built(model: str, paths: Collection[str]) -> bool:
    return own_path(model, CMAKE_LISTS) in paths and (f"{model}.cpp" in paths or f"{model}.cu" in paths)


def with_own_library(model: str, source: bytes) -> bytes:
    """The source of a model whose version of the compute library has moved to `tilewright/MODEL/`."""
    return re.sub(rb'(#include "tilewright/)(\w+\.h")', rb"\g<1>%s/\2" % model.encode(), source)


def check_distinct(folder: Path, model: str, files: Iterable[str], other: str, others_files: Iterable[str]) -> None:
    """Refuses names such as `net` and `net_weights`, or `net` and `Net`, whose files, targets or macros clash."""

    def claims(name: str, paths: Iterable[str]) -> set[str]:
        own = (path for path in paths if not is_common(path) and not path.startswith(LIBRARY))
        return {claim.lower() for claim in (*own, *cmake_targets(name))}

    if both := claims(model, files) & claims(other, others_files):
        what = f"holds the model {other}, which has the name {min(both)} in common with {model}"
        raise TilewrightError(what, folder, "Pass another --name, or choose another output folder.")
