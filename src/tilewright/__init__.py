"""Tilewright compiles ONNX models and loop nests to readable, dependency-free C++."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.packages import explaining_missing_packages

if TYPE_CHECKING:
    from tilewright.api.compiler import compile
    from tilewright.api.jit import jit
    from tilewright.api.model import CompiledModel
    from tilewright.api.nest import LoopNest
    from tilewright.api.optimize import optimize_c
    from tilewright.choose.scratchpad.options import Slicing
    from tilewright.frontend.custom import CustomOp
    from tilewright.steps.schedule import Schedule

__version__ = "0.1.0"
__all__ = [
    "CompiledModel",
    "CustomOp",
    "LoopNest",
    "Schedule",
    "Slicing",
    "TilewrightError",
    "compile",
    "jit",
    "optimize_c",
]

# Loaded on first use, so that the command line starts without NumPy and ONNX.
_HOMES = {
    "compile": "api.compiler",
    "CompiledModel": "api.model",
    "CustomOp": "frontend.custom",
    "jit": "api.jit",
    "LoopNest": "api.nest",
    "optimize_c": "api.optimize",
    "Schedule": "steps.schedule",
    "Slicing": "choose.scratchpad.options",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    with explaining_missing_packages():
        return getattr(importlib.import_module(f"tilewright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
