"""A model's name, which names its files, its C functions and its namespace, and must not clash with the system's.

What the system declares is read from the C headers that come with the default compiler. Those are pinned, so a model
has the same names on every machine.
"""

from __future__ import annotations

import functools
import importlib.util
import re
from pathlib import Path

from tilewright.codegen.spelling import cpp_name
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.names import identifier

# A project has files of the first two names. The others are headers that the project's own code needs first.
_TAKEN_FILES = (
    "main tilewright alloca endian features limits math pthread sched stdarg stddef stdint stdio stdlib string time"
)
_HEADER_FOLDERS = ("libc/include/generic-musl", "libc/include/generic-glibc", "libc/include/any-darwin-any", "include")
_NOT_IN_MUSL = ("error", "gamma", "main", "std", "timer")


def model_name(given: str | None, stem: str) -> str:
    """The name that the user gave, once it is checked, or else one made from the stem of the source's file."""
    if given is None:
        name = identifier(stem, "model")
        return f"{name}_model" if name.lower() in _TAKEN_FILES.split() else name
    if given != (valid := model_name(None, str(given))):
        remedy = f"Use letters, digits and single underscores, such as {valid!r}."
        raise TilewrightError(f"the name {given!r} cannot name a C++ library", remedy=remedy)
    return given


@functools.cache
def _compilers_library() -> Path:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise TilewrightError("the ziglang package is missing", remedy="Install Tilewright again, with pip.")
    return Path(package.origin).with_name("lib")


def hides_system_header(name: str) -> bool:
    """Whether `#include <NAME.h>` means a header of the system. Some file systems ignore case."""
    return any((_compilers_library() / folder / f"{name.lower()}.h").is_file() for folder in _HEADER_FOLDERS)


@functools.cache
def _c_library() -> str:
    """The standard and POSIX headers of musl, which are short, and name no parameters. Macros lose their bodies."""
    folder = _compilers_library() / _HEADER_FOLDERS[0]
    text = "".join(path.read_text("latin-1") for path in (*folder.glob("*.h"), *folder.glob("sys/*.h")))
    text = re.sub(r"/\*.*?\*/|\\\n", "", text, flags=re.DOTALL)
    return re.sub(r"(?m)^(# *define\s+\w+).*", r"\1", text)


@functools.cache
def namespace_name(name: str) -> str:
    """A namespace may not have the name of a function, type, variable or macro of the C library."""
    declaration = rf"\b{name} ?\(|\b(struct|union|enum|define)\s+{name}\b|^(extern|typedef|}})[^(\n]*\b{name} *[;,\[]"
    lines = (line for line in _c_library().splitlines() if name in line)
    is_declared = name in _NOT_IN_MUSL or any(re.search(declaration, line) for line in lines)
    return f"{name}_" if is_declared else cpp_name(name)
