"""Builds a project as assembly, and as a whole program that a board or a simulator can start."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from tilewright.codegen.project import Project
from tilewright.core.diagnostics import TilewrightError, progress
from tilewright.hardware.families import for_any_processor
from tilewright.hardware.target import Toolchain
from tilewright.toolchain.cache import cached, digest
from tilewright.toolchain.compilers import DOCS, BuildError, Compiler, unit_toolchain
from tilewright.toolchain.files import write_files
from tilewright.toolchain.keys import build_key, reads_only_its_sources
from tilewright.toolchain.runner import FOLDER, LINK_SCRIPT, NO_ROOM, WASM, platform_units, runner_files, runtime_file

_OVERFLOW = re.compile(r"region .(\w+).:? overflowed by (\d+) byte")
"""Both GNU's linker and LLVM's report a full memory in these words."""


def program_name(name: str, toolchain: Toolchain) -> str:
    is_windows = "windows" in toolchain.triple or (sys.platform == "win32" and not toolchain.triple)
    if "macos" in toolchain.triple or (sys.platform == "darwin" and not toolchain.triple):
        return name
    return name + (".wasm" if toolchain.architecture == WASM else ".exe" if is_windows else ".elf")


def build_assembly(project: Project, unit: str, toolchain: Toolchain, compiler: Compiler) -> bytes:
    flags = unit_flags(project, toolchain, compiler, unit)

    def build(folder: Path) -> Path:
        write_files(folder, project.build_files)
        compiler.run([*flags, "-S", unit, "-o", "model.s"], folder)
        return folder / "model.s"

    key = digest([unit, build_key(project, project.build_files, flags, toolchain, compiler)])
    return cached(key, ".s", build).read_bytes()


def build_program(project: Project, toolchain: Toolchain, compiler: Compiler) -> Path:
    """A program that runs the model once, as `runtime/runner.cpp` describes."""
    freestanding = compiler.is_freestanding(toolchain)
    runner = runner_files(project, toolchain, freestanding)
    files = {**project.build_files, **runner}
    units = [*project.units, *(name for name in runner if name.endswith(".cpp"))]
    platform = [f"{FOLDER}/{name}" for name in platform_units(toolchain, freestanding)]
    flags, result = unit_flags(project, toolchain, compiler), program_name("program", toolchain)

    def build(folder: Path) -> Path:
        project.announce_build()
        write_files(folder, files)
        objects = []
        for unit in units:
            # Or the compiler would turn the loops of memcpy into calls of memcpy.
            own = ["-fno-builtin"] if freestanding and unit.startswith(FOLDER) else []
            own = [*unit_flags(project, toolchain, compiler, unit), *own]
            if unit in platform and reads_only_its_sources(own, compiler):
                objects.append(str(_platform_object(unit, own, compiler)))
            else:
                objects.append(compiler.compile(own, unit, folder))
        link = [*objects, *(["-T", LINK_SCRIPT] if LINK_SCRIPT in files else []), "-o", result]
        try:
            _link(link, for_any_processor(toolchain), compiler, project.threaded, folder)
        except BuildError as error:
            if not (full := _OVERFLOW.search(str(error))):
                raise
            what = f"the program is {int(full[2]):,} bytes or more over the limit that the board's {full[1]} sets"
            raise TilewrightError(what, remedy=NO_ROOM, docs=DOCS) from None
        return folder / result

    return cached(build_key(project, files, flags, toolchain, compiler), Path(result).suffix or ".program", build)


def _platform_object(unit: str, flags: list[str], compiler: Compiler) -> Path:
    """The start-up code and `memcpy` are the same for every model."""
    name = Path(unit).name
    files = {x: runtime_file(x) for x in (name, "platform.h")}

    def build(folder: Path) -> Path:
        write_files(folder, files)
        return folder / compiler.compile(flags, name, folder)

    return cached(digest([compiler.identity, *flags, *files.values()]), ".o", build)


def unit_flags(project: Project, toolchain: Toolchain, compiler: Compiler, unit: str = "") -> list[str]:
    """The default `unit` is the model's own source."""
    own = compiler.target_flags(unit_toolchain(project, unit or project.units[0], toolchain))
    flags = ["-std=c++17", "-O2", "-g0", "-I.", *project.flags, *own]
    if compiler.is_freestanding(toolchain):
        flags += ["-ffreestanding", "-fbuiltin", "-fno-stack-protector", "-fno-unwind-tables", "-fomit-frame-pointer"]
        flags += ["-fno-threadsafe-statics", "-DTW_NO_THREAD_POOL"]
        flags += ["-nostdlib"] if compiler.is_zig else []
    return flags


def _link(arguments: list[str], toolchain: Toolchain, compiler: Compiler, threaded: bool, folder: Path) -> None:
    arguments = [*compiler.target_flags(toolchain), "-O2", *arguments]
    if not compiler.is_freestanding(toolchain):
        # As C, since Zig would otherwise spend over a minute on a C++ library that the code does not use.
        libraries = ["-lm", "-lpthread"] if threaded and not arguments[-1].endswith(".exe") else ["-lm"]
        (compiler.for_c() if compiler.is_zig else compiler).run([*arguments, *libraries], folder)
    elif not compiler.is_zig:
        # In recent versions of newlib, errno brings in the code of stdio, which calls an operating system.
        arguments.append("-Wl,--gc-sections")
        try:
            compiler.run([*arguments, "-static", "-nostartfiles"], folder)
        except BuildError as error:
            # GCC asks for its C++ library, which is a package of its own and which the code does not use.
            if "-lstdc++" not in str(error):
                raise
            compiler.run([*arguments, "-static", "-nostdlib", "-lm", "-lc", "-lgcc"], folder)
    else:
        try:
            compiler.run([*arguments, "-static", "-nostdlib"], folder)
        except BuildError as error:
            if "undefined symbol" not in str(error):
                raise
            _link_with_support(arguments, toolchain, compiler, folder)


def _link_with_support(arguments: list[str], toolchain: Toolchain, compiler: Compiler, folder: Path) -> None:
    """Links in division, soft float and libm, which Zig builds once for each target. Few integer models need them."""
    architecture, _, abi = (*toolchain.triple.split("-"), "none", "none")[:3]
    bare = ["-target", f"{architecture}-freestanding-{abi}", f"-mcpu={toolchain.cpu or 'baseline'}"]
    files = {"maths.zig": runtime_file("maths.zig")}
    command = ["build-obj", *bare, "-OReleaseFast", "-fstrip", "-ffunction-sections", "maths.zig"]

    def build(draft: Path) -> Path:
        progress(f"Building the maths library for {architecture}, which is done once")
        write_files(draft, files)
        Compiler(compiler.command[:1], is_zig=True).run(command, draft)
        return draft / "maths.o"

    maths = cached(digest([compiler.identity, *command, *files.values()]), ".o", build)
    compiler.for_c().run([*arguments, *bare, str(maths), "-static"], folder)
