"""Finds and runs the C++ compiler: Clang from the ziglang package, or the user's own."""

from __future__ import annotations

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.core.diagnostics import TilewrightError
from tilewright.hardware.target import Toolchain


@dataclass(frozen=True, slots=True)
class Compiler:
    command: tuple[str, ...]
    is_zig: bool

    @property
    def identity(self) -> str:
        """Changes when the compiler does."""
        status = os.stat(self.command[0])
        return f"{shlex.join(self.command)} {status.st_size} {status.st_mtime_ns}"

    def target_flags(self, toolchain: Toolchain) -> list[str]:
        if not self.is_zig:
            return [*toolchain.flags, "-Wno-psabi"]
        return [f"-mcpu={toolchain.cpu or 'baseline'}", "-Wno-psabi"]

    def run(self, arguments: Sequence[str], folder: Path) -> None:
        # Zig's cache does not notice a change in a file that is only included as binary, so each build has its own.
        with tempfile.TemporaryDirectory(prefix="tilewright-zig-") as cache:
            environment = {**os.environ, "ZIG_LOCAL_CACHE_DIR": cache}
            try:
                result = subprocess.run(
                    [*self.command, *arguments], cwd=folder, env=environment, capture_output=True, check=False
                )
            except OSError as error:
                raise TilewrightError(f"the compiler cannot be run: {error.strerror}", self.command[0]) from None
        if result.returncode:
            said = (result.stderr or result.stdout).decode(errors="replace").strip().splitlines()
            raise TilewrightError(
                "\n".join([f"the C++ compiler failed with status {result.returncode}:", *said[:30]]),
                Path(self.command[0]).name,
                "The code needs GCC 11 or Clang 14, or later. If it is about generated code, please report this.",
            )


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
