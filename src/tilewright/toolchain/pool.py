"""The one thread pool of the libraries that this process loads, which `tilewright/pool.h` describes."""

from __future__ import annotations

import ctypes
import functools
import threading

_BYTES, _ALIGNMENT = 1 << 17, 128
_LOCK = threading.Lock()


def share_thread_pool(library: ctypes.CDLL) -> None:
    """Makes a library with threads use the one pool of this process. The loader keeps libraries apart."""
    if hasattr(library, "tw_lent_pool_1"):
        with _LOCK:
            ctypes.c_void_p.in_dll(library, "tw_lent_pool_1").value = _thread_pool()


@functools.cache
def _thread_pool() -> int:
    """The address of the pool's data. It is never freed, since the threads outlive the interpreter."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
        ("PyMem_RawCalloc", ctypes.pythonapi)
    )
    start: int = allocate(1, _BYTES + _ALIGNMENT)
    return start + -start % _ALIGNMENT
