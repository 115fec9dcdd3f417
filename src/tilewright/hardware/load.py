"""Finds a target by name or by path."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.hardware.host import detect_host
from tilewright.hardware.target import Target

_FOLDER = Path(__file__).parent / "targets"


def builtin_names() -> list[str]:
    return ["host", *sorted(path.stem for path in _FOLDER.glob("*.yaml"))]


def _builtin_name(target: str | os.PathLike[str]) -> str | None:
    name = target.lower().replace("_", "-") if isinstance(target, str) else None
    return name if name in builtin_names() else None


def load_target(target: str | os.PathLike[str] | Target = "host") -> Target:
    """A built-in target, or the one in a target file."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str | os.PathLike):
        raise TilewrightError(f"a target is a name or a path, not {type(target).__name__}")
    if name := _builtin_name(target):
        return _builtin(name)
    path = os.fspath(target)
    if not os.path.lexists(path) and os.sep not in path and not path.lower().endswith((".yaml", ".yml", ".json")):
        raise TilewrightError(f"there is no target or file named {path!r}", remedy=suggest(path, builtin_names()))
    return _read(path)


def target_text(target: str | os.PathLike[str] | Target) -> str:
    """The target as a file to edit. A built-in one keeps its comments."""
    from tilewright.core.documents import format_document
    from tilewright.hardware.target_file import describe_target

    name = None if isinstance(target, Target) else _builtin_name(target)
    if name and name != "host":
        return (_FOLDER / f"{name}.yaml").read_text(encoding="utf-8")
    return format_document(describe_target(load_target(target)))


@functools.cache
def _builtin(name: str) -> Target:
    return detect_host() if name == "host" else _read(_FOLDER / f"{name}.yaml")


def _read(path: str | Path) -> Target:
    # Imported here so that compiling for the host does not wait for pydantic.
    from tilewright.core.documents import read_document
    from tilewright.hardware.target_file import read_target

    return read_target(read_document(path))
