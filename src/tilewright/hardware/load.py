"""Finds a target by name or by path."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.hardware.host import detect_host
from tilewright.hardware.target import Target

_FOLDER = Path(__file__).parent / "targets"

FAMILIES = {"x86-64-any": ("x86-64-v4", "x86-64-v3", "x86-64"), "aarch64-any": ("aarch64", "aarch64-base")}
"""Names for several targets in one library."""

_OWN_BOARD = "docs/devices.md#your-own-board"


def builtin_names() -> list[str]:
    return ["host", *sorted(path.stem for path in _FOLDER.glob("*.yaml"))]


def plain_name(name: str) -> str:
    return name.lower().replace("_", "-")


def _builtin_name(target: str | os.PathLike[str]) -> str | None:
    name = plain_name(target) if isinstance(target, str) else None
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
    if members := FAMILIES.get(plain_name(path)):
        raise TilewrightError(
            f"{path} is several targets, and one is needed here", remedy=f"Give {' or '.join(members)}."
        )
    if (
        not os.path.lexists(path)
        and not os.path.dirname(path)
        and not path.lower().endswith((".yaml", ".yml", ".json"))
    ):
        # The nearest name may well be another processor, as cortex-m33 is for cortex-m3.
        remedy = f"{suggest(path, [*builtin_names(), *FAMILIES])} `tilewright targets` describes each, and for another"
        remedy += " processor you can edit the nearest."
        raise TilewrightError(f"there is no target or file named {path!r}", "", remedy, _OWN_BOARD)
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
