"""Measures the flash and the stack that a model's library takes on a microcontroller, by compiling it."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any

from tilewright.codegen.project import Project
from tilewright.hardware.target import Toolchain
from tilewright.toolchain.cache import cached
from tilewright.toolchain.compilers import Compiler
from tilewright.toolchain.files import write_files
from tilewright.toolchain.keys import build_key
from tilewright.toolchain.programs import unit_flags

_SAVED = re.compile(r"\.v?save\s*\{(.*?)\}")
_CALLED = re.compile(r"^\s+b(?:l|[a-z]{2})?(?:\.[nw])?\s+([A-Za-z_][\w.$]*)\s*(?:@.*)?$", re.M)
_ALLOCATED = 2
"""The flag of an ELF section that is loaded."""


def measure_footprint(project: Project, toolchain: Toolchain, compiler: Compiler) -> dict[str, Any]:
    """Gives the keys of the report. Routines of the C library are named, and are not counted."""
    # The tables for unwinding say how large each function's frame is. They are not counted as flash.
    flags = [*unit_flags(project, toolchain, compiler), "-funwind-tables"]

    def build(folder: Path) -> Path:
        write_files(folder, project.build_files)
        compiler.run([*flags, "-S", project.units[0], "-o", "model.s"], folder)
        compiler.run([*compiler.target_flags(toolchain), "-c", "model.s", "-o", "model.o"], folder)
        stack, outside = stack_depth((folder / "model.s").read_text(errors="replace"))
        figures = {"code_bytes": _loaded_bytes(folder / "model.o"), "stack_bytes": stack, "library_calls": outside}
        (folder / "figures").write_text(json.dumps(figures))
        return folder / "figures"

    key = build_key(project, project.build_files, flags, toolchain, compiler)
    figures = json.loads(cached(key, ".json", build).read_text())
    name = "the default compiler" if compiler.is_zig else Path(compiler.command[0]).name
    return {"flash_bytes": figures["code_bytes"] + project.weights_bytes, **figures, "measured_with": name}


def _loaded_bytes(path: Path) -> int:
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as file:
        sections = (x for x in ELFFile(file).iter_sections() if not x.name.startswith(".ARM.ex"))
        return sum(x["sh_size"] for x in sections if x["sh_flags"] & _ALLOCATED and x["sh_type"] != "SHT_NOBITS")


def stack_depth(assembly: str) -> tuple[int | None, list[str]]:
    """The bytes of the deepest chain of calls, or None if it has no bound. Also names the outside routines."""
    bodies = dict(_functions(assembly))
    calls = {name: set(_CALLED.findall(body)) for name, body in bodies.items()}

    @functools.cache
    def depth(name: str, callers: frozenset[str]) -> float:
        if name in callers:
            return float("inf")
        return _frame(bodies[name]) + max((depth(x, callers | {name}) for x in calls[name] if x in bodies), default=0)

    deepest = max((depth(name, frozenset()) for name in bodies), default=float("inf"))
    outside = {x for called in calls.values() for x in called if x not in bodies and "has_weights_for" not in x}
    return None if deepest == float("inf") else int(deepest), sorted(outside)


def _functions(assembly: str) -> list[tuple[str, str]]:
    """Each function's name and text. Its name is the last that is declared as a function before it starts."""
    pieces = (piece.partition(".fnstart") for piece in assembly.split(".fnend"))
    return [(re.findall(r"\.type\s+([^,\s]+),\s*%function", head)[-1], body) for head, start, body in pieces if start]


def _frame(body: str) -> int:
    registers = (part.strip() for saved in _SAVED.findall(body) for part in saved.split(","))
    saved = 0
    for register in registers:
        first, last = (re.findall(r"\d+", register) * 2)[:2] or (0, 0)
        saved += (int(last) - int(first) + 1) * (8 if register.startswith("d") else 4)
    return saved + sum(map(int, re.findall(r"\.pad\s+#(\d+)", body)))
