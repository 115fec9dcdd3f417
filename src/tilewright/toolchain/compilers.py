"""Finds and runs the C++ compiler: Clang from the ziglang package, or the user's own."""

from __future__ import annotations

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilewright.codegen.project import Project
from tilewright.core.diagnostics import TilewrightError
from tilewright.hardware.families import for_any_processor
from tilewright.hardware.target import Toolchain
from tilewright.toolchain.cache import zig_cache_folder

DOCS = "docs/devices.md#your-own-board"
LIBRARY_SUFFIX = ".dll" if sys.platform == "win32" else ".so"


class BuildError(TilewrightError):
    """The compiler ran, and failed."""


@dataclass(frozen=True, slots=True)
class Compiler:
    command: tuple[str, ...]
    is_zig: bool

    @property
    def identity(self) -> str:
        """Changes when the compiler does."""
        status = os.stat(self.command[0])
        return f"{shlex.join(self.command)} {status.st_size} {status.st_mtime_ns}"

    def for_c(self) -> Compiler:
        """Zig's driver for C, which links no C++ library."""
        return Compiler((self.command[0], "cc"), is_zig=True)

    def target_flags(self, toolchain: Toolchain) -> list[str]:
        board = [f"-I{toolchain.copies.folder}"] if toolchain.copies and toolchain.copies.folder else []
        common = [*toolchain.extra_flags, *board, "-Wno-psabi"]
        if not self.is_zig:
            return [*toolchain.flags, *common]
        triple = ["-target", toolchain.triple] if toolchain.triple else []
        # Clang turns strided loops into gathers and scatters, which are slower than scalar code on most x86 cores.
        tuning = "+prefer_no_gather+prefer_no_scatter" if toolchain.cpu.startswith("x86_64_v4") else ""
        return [*triple, f"-mcpu={toolchain.cpu or 'baseline'}{tuning}", *common]

    def is_freestanding(self, toolchain: Toolchain) -> bool:
        """Whether programs go without a C library."""
        if self.is_zig and toolchain.triple:
            return toolchain.triple.endswith("-none") or "-freestanding" in toolchain.triple
        return bool(toolchain.flash) or "-ffreestanding" in (*self.command, *toolchain.flags, *toolchain.extra_flags)

    def link_library(self, flags: Sequence[str], sources: Sequence[str], folder: Path, threaded: bool = True) -> Path:
        """Makes a shared library for this machine, from C++ files and objects in `folder`."""
        result = folder / f"library{LIBRARY_SUFFIX}"
        if sys.platform == "linux":
            # Zig would otherwise spend over a minute building a C++ library that the code does not use.
            alone = ["-nostdlib"] if self.is_zig else []
            libraries = ["-lc", "-lm", "-Wl,-z,defs", *(["-lpthread"] if threaded else [])]
            self.run([*flags, *alone, "-shared", *sources, "-o", result.name, *libraries], folder)
            return result
        objects = [self.compile(flags, x, folder) if x.endswith(".cpp") else x for x in sources]
        exports = ["-Wl,--export-all-symbols"] if sys.platform == "win32" else []
        (self.for_c() if self.is_zig else self).run(
            ["-O2", "-g0", "-shared", *objects, *exports, "-o", result.name], folder
        )
        return result

    def compile(self, flags: Sequence[str], unit: str, folder: Path) -> str:
        """Gives the name of the object."""
        self.run([*flags, "-c", unit, "-o", result := f"{unit}.o"], folder)
        return result

    def run(self, arguments: Sequence[str], folder: Path) -> bytes:
        """Gives what the compiler wrote to standard output."""
        # Zig's cache does not notice a change in a file that is only included as binary, so each build has its own.
        with tempfile.TemporaryDirectory(prefix="tilewright-zig-", ignore_cleanup_errors=True) as cache:
            environment = {**os.environ, "ZIG_LOCAL_CACHE_DIR": cache}
            if self.is_zig:
                environment.setdefault("ZIG_GLOBAL_CACHE_DIR", str(zig_cache_folder()))
            try:
                result = subprocess.run(
                    [*self.command, *arguments], cwd=folder, env=environment, capture_output=True, check=False
                )
            except OSError as error:
                raise TilewrightError(f"the compiler cannot be run: {error.strerror}", self.command[0]) from None
        if result.returncode:
            said = (result.stderr or result.stdout).decode(errors="replace").strip().splitlines()
            raise BuildError(
                "\n".join([f"the C++ compiler failed with status {result.returncode}:", *said[:30]]),
                Path(self.command[0]).name,
                "The code needs GCC 11 or Clang 14, or later. If it is about generated code, please report this.",
            )
        return result.stdout


def unit_toolchain(project: Project, unit: str, toolchain: Toolchain) -> Toolchain:
    """How `toolchain` compiles one unit. Only layers use a target's instructions, so the rest runs on any processor."""
    if unit not in project.target_units:
        return toolchain if unit == project.units[0] and not project.target_units else for_any_processor(toolchain)
    own = project.target_units[unit].toolchain or toolchain
    return replace(toolchain, cpu=own.cpu, flags=own.flags, extra_flags=own.extra_flags)


def compiler_for(toolchain: Toolchain, cxx: str | None = None) -> Compiler:
    """The one that the user asks for now, or else the one in the target file, or else the default."""
    if cxx is not None or not toolchain.compiler:
        return find_compiler(cxx)
    if (program := shutil.which(toolchain.compiler[0])) is None:
        what = f"the target's compiler {toolchain.compiler[0]!r} was not found"
        raise TilewrightError(what, remedy="Install it, or correct 'compiler' in the target file.")
    return Compiler((os.path.abspath(program), *toolchain.compiler[1:]), is_zig=False)


@functools.cache
def find_compiler(cxx: str | None = None) -> Compiler:
    """`cxx` is a program, or a command with flags."""
    if cxx is None:
        package = importlib.util.find_spec("ziglang")
        program = shutil.which("zig", path=str(Path(package.origin).parent)) if package and package.origin else None
        if program is None:
            raise TilewrightError(
                "the default compiler is missing", remedy="Install the ziglang package, or pass --cxx."
            )
        return Compiler((program, "c++"), is_zig=True)
    try:
        words = [cxx] if shutil.which(cxx) else shlex.split(cxx)
    except ValueError:
        words = []
    if not words or (program := shutil.which(words[0])) is None:
        raise TilewrightError(
            f"the compiler {cxx!r} was not found", remedy="Give --cxx a program such as g++ or clang++."
        )
    return Compiler((os.path.abspath(program), *words[1:]), is_zig=False)
