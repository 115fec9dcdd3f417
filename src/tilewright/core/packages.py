"""Says what to do about a package that not every installation has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tilewright.core.diagnostics import TilewrightError

_PACKAGES = {
    "islpy": (
        "loop nests, and schedules that need exact dependences, use the islpy package, which is not installed",
        "Run `pip install islpy`. It has no wheel for Windows: there, compile under WSL and build the C++ on Windows.",
    ),
    "wasmtime": (
        "WebAssembly is run by the wasmtime package, which is not installed",
        "Run `pip install tilewright[wasm]`. `compile` does not need it.",
    ),
}


@contextlib.contextmanager
def explaining_missing_packages() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if error.name not in _PACKAGES:
            raise
        what, remedy = _PACKAGES[error.name]
        raise TilewrightError(what, remedy=remedy, docs="docs/shipping.md") from None
