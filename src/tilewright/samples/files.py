"""Opens the arrays in `.npz`, `.npy` and ONNX `.pb` files and in folders of them. Large files are read in pieces."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, Shape

DOCS = "docs/command-line.md#samples"
SUFFIXES = (".npy", ".npz", ".pb")
MAX_WHOLE_BYTES = 2**31 - 1
_READ_ERRORS = (
    *(OSError, ValueError, TypeError, EOFError, RuntimeError, OverflowError, LookupError, MemoryError),
    *(SyntaxError, TokenError, zipfile.BadZipFile, zlib.error, DecodeError),
)
"""What NumPy, zipfile and Protocol Buffers raise on a damaged file."""
_NUMBERED_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


@contextlib.contextmanager
def _reading(where: object, what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise TilewrightError("there is no such file or folder", where, "Check the path.", DOCS) from None
    except PermissionError:
        raise TilewrightError("this cannot be read: permission denied", where, docs=DOCS) from None
    except _READ_ERRORS as error:
        raise TilewrightError(f"{what} ({error})", where, "Save it again with numpy.savez.", DOCS) from None


def _within_limit(size: int, where: str) -> int:
    if size > MAX_WHOLE_BYTES:
        what = f"this array has {size:,} bytes, over the limit of {MAX_WHOLE_BYTES:,} for one that is read whole"
        raise TilewrightError(what, where, "Save it with numpy.save in row-major order, which is read in pieces.", DOCS)
    return size


class Stack:
    """An array that is handed out in consecutive pieces. It is in memory, or in the `.npy` stream of `opener`."""

    def __init__(self, where: str, array: Any = None, opener: Opener | None = None) -> None:
        self.where, self._opener = where, opener
        self.shape: Shape
        with self._reading():
            if opener:
                with opener() as file:
                    self.shape, by_column, self.dtype = _header(file)
                    if by_column and self.dtype.kind in "biuf":
                        size = _within_limit(math.prod(self.shape) * self.dtype.itemsize, where)
                        array, self._opener = np.frombuffer(file.read(size), self.dtype), None
                        array = array.reshape(self.shape, order="F")
            else:
                array = np.asarray(array)
                self.shape, self.dtype = array.shape, array.dtype
        self._array = array

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return _reading(self.where, "this is not a whole NumPy array")

    def pieces(self, shape: Shape, count: int) -> Iterator[Array]:
        """Yields `count` arrays of this shape. If the array ends within the last, that one overlaps the one before."""
        size = math.prod(shape)
        starts = (min(number * size, math.prod(self.shape) - size) for number in range(count))
        if self._opener is None:
            flat = self._array.reshape(-1)
            yield from (flat[start : start + size].reshape(shape) for start in starts)
            return
        with self._reading(), self._opener() as file:
            _header(file)
            origin, width = file.tell(), self.dtype.itemsize
            for start in starts:
                if (position := origin + start * width) != file.tell():
                    file.seek(position)
                yield np.frombuffer(file.read(size * width), self.dtype).reshape(shape)


Arrays = dict[str, Callable[[], Stack]]
"""The arrays that belong together, by name. One is opened only if it is needed."""


def _header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    major = np.lib.format.read_magic(file)[0]
    header = (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(file)
    if any(extent < 0 for extent in header[0]):
        raise ValueError("an extent is negative")
    return header


@contextlib.contextmanager
def _member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as file:
        yield file


def _open_file(path: Path, names: Collection[str]) -> Arrays:
    """Its contents say what a file is. An array without a name of its own has that of the file."""
    where = str(path)
    with _reading(where, "this cannot be read as an .npz, .npy or ONNX .pb file"):
        with path.open("rb") as file:
            start = file.read(6)
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                openers = {x.removesuffix(".npy"): functools.partial(_member, path, x) for x in archive.namelist()}
            return {name: functools.partial(Stack, where, None, opener) for name, opener in openers.items()}
        if start == b"\x93NUMPY" or not start:
            return {path.stem: functools.partial(Stack, where, None, lambda: path.open("rb"))}
        _within_limit(path.stat().st_size, where)
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if not tensor.data_type or tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("it holds no tensor")
        array = onnx.numpy_helper.to_array(tensor)
        return {tensor.name if tensor.name in names else path.stem: functools.partial(Stack, where, array)}


def _listed(folder: Path) -> list[Path]:
    """Lists a folder without its hidden files, with `2.npy` before `10.npy`."""

    def key(path: Path) -> list[str | int]:
        return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]+)", path.name))]

    with _reading(folder, "this folder cannot be read"):
        return sorted((path for path in sorted(folder.iterdir()) if not path.name.startswith(".")), key=key)


def sample_files(path: Path) -> list[Path]:
    """Returns the path itself, or the files of samples in a folder and in its `test_data_set_N` folders."""
    if not path.is_dir():
        return [path]
    listed = _listed(path)
    inner = [file for x in listed if x.name.startswith("test_data_set_") and x.is_dir() for file in _listed(x)]
    return [file for file in (*listed, *inner) if file.suffix.lower() in SUFFIXES and not file.is_dir()]


def open_samples(path: Path, names: Collection[str]) -> Iterator[tuple[str, Arrays]]:
    """Yields each set of arrays with its place. `names` are those of the model's inputs."""
    if not (files := sample_files(path)):
        raise TilewrightError("the folder has no .npz, .npy or .pb files", path, "Put the samples in it.", DOCS)
    for folder in dict.fromkeys(file.parent for file in files):
        own = [file for file in files if file.parent == folder]
        # A folder with a file for each input is one set, and so is a set of ONNX's test data.
        together = [x for x in own if x.stem in names or _NUMBERED_INPUT.fullmatch(x.name)] if path.is_dir() else []
        if together and (len(names) > 1 or len(together) == 1):
            yield str(folder), {name: x for file in together for name, x in _open_file(file, names).items()}
        else:
            yield from ((str(file), _open_file(file, names)) for file in together or own)
