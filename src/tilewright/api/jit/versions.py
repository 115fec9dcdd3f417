"""Finds a compiled version of a function in the build cache, and loads it.

The versions for one function and one combination of types are numbered. Each is a library that describes itself.
"""

from __future__ import annotations

import builtins
import ctypes
import functools
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.api.jit.calls import MAY_OVERLAP, OTHER, OVERLAP, Call, Miss, Sharing
from tilewright.api.jit.settings import Settings
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.packages import explaining_missing_packages
from tilewright.toolchain.cache import cached
from tilewright.toolchain.loading import load_library


@dataclass(frozen=True, slots=True)
class Version:
    run: Callable[..., Any]
    """It takes the values of a call's leaves, and gives the function's result or a `Miss`."""
    written: Sequence[int]
    """The numbers of the leaves that it may write."""
    source: str
    is_kept: bool
    """A version that only serves to raise an error, or to go past the usual sizes, is not offered to other calls."""


class _Unusual(Exception):
    """Its argument is the library of a version that is not kept."""


def find_version(call: Call, sharing: Sharing, number: int, settings: Settings) -> tuple[Version, bool]:
    """The version of this number, and whether it had to be built, which is for the sizes of this call."""
    built = []

    def build(folder: Path) -> Path:
        with explaining_missing_packages():
            from tilewright.api.jit.building import build_version

            library, is_usual = build_version(call, sharing, settings)
        built.append(library)
        if not is_usual:
            raise _Unusual(library)
        return Path(shutil.copy(library, folder / "version.so"))

    try:
        path = cached(f"jit {settings.text} {call.key} {sharing} {number}", ".so", build)
    except _Unusual as unusual:
        return _load(unusual.args[0], call, is_kept=False), True
    return _load(path, call, is_kept=True), bool(built)


def _load(path: Path, call: Call, is_kept: bool) -> Version:
    library = load_library(path)
    described = json.loads(ctypes.c_char_p.in_dll(library, "tw_description").value or b"")
    library.tw_call.argtypes = [getattr(ctypes, name) for name in described["parameters"]]
    library.tw_free.argtypes, library.tw_free.restype = [ctypes.c_void_p], None
    members = [(f"r{number}", getattr(ctypes, name)) for number, name in enumerate(described["results"])]
    classes = call.surroundings.classes

    def failed(status: int) -> Miss:
        if status < 0:
            return OVERLAP if status == MAY_OVERLAP else OTHER
        where, message, kinds, words = described["checks"][status - 1]
        raise _error(where, message, kinds, words, classes)

    names: dict[str, Any] = {
        "np": np,
        "empty": np.empty,
        "entry": library.tw_call,
        "Results": type("Results", (ctypes.Structure,), {"_fields_": members}),
        "byref": ctypes.byref,
        "failed": failed,
        "adopt": functools.partial(_adopted, library.tw_free),
        "OTHER": OTHER,
    }
    exec(described["python"], names)
    return Version(names["run"], described["written"], described["source"], is_kept)


class _Owner:
    """Memory that compiled code has allocated for an array, and that goes when the array does."""

    def __init__(self, free: Callable[[int], None], start: int, interface: dict[str, object]) -> None:
        self.free, self.start, self.__array_interface__ = free, start, interface

    def __del__(self) -> None:
        self.free(self.start)


def _adopted(free: Callable[[int], None], address: int, start: int, shape: tuple[int, ...], dtype: str) -> Any:
    interface = {"data": (address, False), "shape": shape, "typestr": np.dtype(dtype).str, "version": 3}
    return np.asarray(_Owner(free, start, interface))


def _error(
    where: str, message: str, kinds: Sequence[str], words: str | None, classes: Mapping[str, type]
) -> BaseException:
    if words is None:
        return failure(tuple(kinds), message, where)
    # It comes from the user's own `raise` or `assert`.
    (kind,) = (classes.get(name) or getattr(builtins, name.partition(" ")[2]) for name in kinds)
    error: BaseException = kind(*([words] if words else []))
    error.add_note(f"Raised at {where}, in compiled code.")
    return error


def failure(kinds: tuple[str, ...], message: str, where: str) -> TilewrightError:
    """An error that is both ours and the one that Python would raise."""
    return _error_class(kinds)(message, where)


@functools.cache
def _error_class(kinds: tuple[str, ...]) -> type[TilewrightError]:
    def reduce(error: TilewrightError) -> object:
        return failure, (kinds, error.problems[0].what, error.problems[0].where)

    bases = TilewrightError, *(getattr(builtins, name) for name in kinds)
    return type(kinds[0], bases, {"__module__": "tilewright", "__reduce__": reduce})
