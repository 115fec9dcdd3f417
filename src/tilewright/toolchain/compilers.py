"""Finds and runs the C++ compiler: Clang from the ziglang package, or the user's own."""

from __future__ import annotations

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.codegen.project import library_headers
from tilewright.core.diagnostics import TilewrightError
from tilewright.hardware.target import Toolchain
from tilewright.toolchain.cache import digest, zig_cache_folder
from tilewright.toolchain.files import write_files

DOCS = "docs/devices.md#your-own-board"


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

    def key(self, arguments: Sequence[str], files: Mapping[str, bytes]) -> str:
        """Names a build in the cache."""
        return digest([self.identity, *arguments, *(part for item in files.items() for part in item)])

    def for_c(self) -> Compiler:
        """Zig's driver for C, which links no C++ library."""
        return Compiler((self.command[0], "cc"), is_zig=True)

    def target_flags(self, toolchain: Toolchain) -> list[str]:
        board = [f"-I{toolchain.copies.folder}"] if toolchain.copies and toolchain.copies.folder else []
        common = [*toolchain.extra_flags, *board, "-Wno-psabi"]
        if not self.is_zig:
            return [*toolchain.flags, *common]
        triple = ["-target", toolchain.triple] * bool(toolchain.triple)
        # Clang turns strided loops into gathers and scatters, which are slower than scalar code on most x86 cores.
        tuning = "+prefer_no_gather+prefer_no_scatter" * toolchain.cpu.startswith("x86_64_v4")
        return [*triple, f"-mcpu={toolchain.cpu or 'baseline'}{tuning}", *common]

    def is_freestanding(self, toolchain: Toolchain) -> bool:
        """Whether programs go without a C library."""
        if self.is_zig and toolchain.triple:
            return toolchain.triple.endswith("-none") or "-freestanding" in toolchain.triple
        return bool(toolchain.flash) or "-ffreestanding" in (*self.command, *toolchain.flags, *toolchain.extra_flags)

    def board_sources(self, toolchain: Toolchain) -> dict[str, bytes]:
        """The header of a board's copy routines, with all that it includes. Builds depend on it but do not hold it."""
        if toolchain.copies is None:
            return {}
        with tempfile.TemporaryDirectory(prefix="tilewright-board-") as name:
            folder, header = Path(name), toolchain.copies.header
            write_files(
                folder, {**library_headers(["checked_copies.h"]), "board.cpp": f'#include "{header}"\n'.encode()}
            )
            flags = [*self.target_flags(toolchain), *["-ffreestanding"] * self.is_freestanding(toolchain)]
            try:
                self.run(
                    [*flags, *["-nostdlib"] * self.is_zig, "-I.", "-E", "-P", "board.cpp", "-o", "board.ii"], folder
                )
            except BuildError as error:
                remedy = "Put it beside the target file, or correct 'header' or 'folder' under 'copies'."
                raise TilewrightError(
                    error.problems[0].what, f"the copy routines' header {header}", remedy, DOCS
                ) from None
            return {header: (folder / "board.ii").read_bytes()}

    def run(self, arguments: Sequence[str], folder: Path) -> None:
        # Zig's cache does not notice a change in a file that is only included as binary, so each build has its own.
        with tempfile.TemporaryDirectory(prefix="tilewright-zig-") as cache:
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
