"""Loads built code into this process. All of it shares one thread pool, which `tilewright/pool.h` describes."""

from __future__ import annotations

import ctypes
import functools
import threading
from pathlib import Path

from tilewright.core.diagnostics import TilewrightError

_BYTES, _ALIGNMENT = 1 << 17, 128
_LOCK = threading.Lock()


def load_library(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise unloadable(error) from None
    # The loader keeps libraries apart, so each would start threads of its own.
    if hasattr(library, "tw_lent_pool_1"):
        with _LOCK:
            ctypes.c_void_p.in_dll(library, "tw_lent_pool_1").value = _thread_pool()
    return library


def unloadable(error: Exception) -> TilewrightError:
    return TilewrightError(f"the built code cannot be loaded: {error}", remedy="Check --cxx and the target.")


@functools.cache
def _thread_pool() -> int:
    """The address of the pool's data. It is never freed, since the threads outlive the interpreter."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
        ("PyMem_RawCalloc", ctypes.pythonapi)
    )
    start: int = allocate(1, _BYTES + _ALIGNMENT)
    return start + -start % _ALIGNMENT
