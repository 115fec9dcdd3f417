"""Names a build in the cache by all that it reads: the compiler, its flags, the project, and the user's own files."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tilewright.codegen.project import Project
from tilewright.core.contents import Contents, fingerprint
from tilewright.core.diagnostics import TilewrightError
from tilewright.hardware.target import Toolchain
from tilewright.toolchain.cache import digest
from tilewright.toolchain.compilers import DOCS, BuildError, Compiler
from tilewright.toolchain.files import write_files

_SETTINGS = (
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "LD_RUN_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
    "CCC_OVERRIDE_OPTIONS",
    "SDKROOT",
    "NIX_CFLAGS_COMPILE",
    "NIX_LDFLAGS",
    "ZIG_LIBC",
)
"""The environment variables that change where GCC, Clang or Zig look for files, or that give them flags."""

_ASSEMBLER_INPUT = re.compile(rb'\.(?:incbin|include)[\s"]*\\"[\s"]*([^"\\]+)')


def build_key(
    project: Project, files: Mapping[str, Contents], flags: Sequence[str], toolchain: Toolchain, compiler: Compiler
) -> str:
    """`files` are all that is written for the build, and `flags` those with which the project's units are compiled."""
    settings = [f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ]
    processors = [repr(target.toolchain) for target in project.target_units.values()]
    parts: list[str | bytes] = [*processors, compiler.identity, *flags, *settings]
    parts += [*files, *map(fingerprint, files.values())]
    # The default compiler is pinned, so with our own code and flags it reads nothing that can change.
    if not compiler.is_zig or project.has_users_code or toolchain.copies or toolchain.extra_flags or settings:
        text = _preprocessed(project, files, flags, toolchain, compiler)
        named = [*_named_files([*compiler.command[1:], *flags]), *map(os.fsdecode, _ASSEMBLER_INPUT.findall(text))]
        parts += [text, *map(_contents, named)]
    return digest(parts)


def reads_only_its_sources(flags: Sequence[str], compiler: Compiler) -> bool:
    """Whether no file or setting of the user's can change what the compiler makes of our own code."""
    return compiler.is_zig and not any(_named_files(flags)) and not any(name in os.environ for name in _SETTINGS)


def _preprocessed(
    project: Project, files: Mapping[str, Contents], flags: Sequence[str], toolchain: Toolchain, compiler: Compiler
) -> bytes:
    """The model's source with every header and macro. The macros tell which compiler is behind a wrapper script."""
    with tempfile.TemporaryDirectory(prefix="tilewright-key-") as name:
        write_files(Path(name), {path: text for path, text in files.items() if not path.endswith(".bin")})
        try:
            return compiler.run([*flags, "-w", "-E", "-P", "-dD", project.units[0]], Path(name))
        except BuildError as error:
            if not toolchain.copies or toolchain.copies.header not in str(error):
                raise
            where = f"the copy routines' header {toolchain.copies.header}"
            remedy = "Put it beside the target file, or correct 'header' or 'folder' under 'copies'."
            raise TilewrightError(error.problems[0].what, where, remedy, DOCS) from None


def _named_files(words: Sequence[str]) -> Iterator[str]:
    """The libraries, objects, link scripts and files of flags that a command may read. Not all of them exist."""
    pieces = [piece for word in words for piece in re.split(r"[,=]", word)]
    for piece in list(pieces):
        if piece.startswith("@"):
            pieces += re.split(r"[\s,=]+", os.fsdecode(_contents(piece[1:])))
    paths = [
        match[1] for piece in pieces if (match := re.fullmatch(r"(?:@|-[A-Za-z]+?)??((?:[A-Za-z]:)?[/\\].*)", piece))
    ]
    yield from paths
    for library in (piece[2:] for piece in pieces if piece.startswith("-l")):
        name = library[1:] if library.startswith(":") else f"lib{library}.a"
        yield from (f"{folder}/{name}" for folder in [*paths, *os.environ.get("LIBRARY_PATH", "").split(os.pathsep)])


def _contents(path: str) -> bytes:
    """A build runs in a folder of its own, so only an absolute path can name a file of the user's."""
    is_readable = os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.R_OK)
    return Path(path).read_bytes() if is_readable else b""
