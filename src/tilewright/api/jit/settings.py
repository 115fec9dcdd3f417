"""The options of `tw.jit`, and all else outside the function that decides what is compiled."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

import tilewright
from tilewright.api.jit.calls import DOCS
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.hardware.load import load_target
from tilewright.hardware.target import Target, Toolchain
from tilewright.toolchain.cache import digest
from tilewright.toolchain.compilers import compiler_for


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    float_mode: str = "exact"
    schedule: Any = "auto"
    target: str | os.PathLike[str] | Target = "host"
    cxx: str | None = None

    @staticmethod
    def checked(given: Mapping[str, Any]) -> Settings:
        names = [field.name for field in fields(Settings)]
        for name in given.keys() - names:
            raise TilewrightError(f"tw.jit has no option {name!r}", remedy=suggest(name, names), docs=DOCS)
        return Settings(**given)

    @functools.cached_property
    def text(self) -> str:
        """It changes when anything does that is not the function or its arguments."""
        target = load_target(self.target)
        compiler = compiler_for(target.toolchain or Toolchain(), self.cxx)
        machine = repr(target).translate(str.maketrans("{}(),", "     ")).split()  # Sets print in any order.
        own = self.threads, self.float_mode, str(self.schedule), sorted(machine), compiler.identity
        return repr((own, _our_files(), sys.version, np.__version__))


@functools.cache
def _our_files() -> str:
    root = Path(tilewright.__file__).parent
    files = sorted(path for ending in ("*.py", "*.h") for path in root.rglob(ending))
    return digest(f"{path.relative_to(root)} {(status := path.stat()).st_size} {status.st_mtime_ns}" for path in files)
