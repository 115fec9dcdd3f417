"""Reads calibration samples, one at a time, and fits them to a model's inputs."""

from __future__ import annotations

import contextlib
import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.dtypes import Array, Shape, convert, format_shape
from tilewright.graph.nodes import Value

Calibration = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
"""An `.npz` or `.npy` file, a folder of them, a dict of arrays by input name, or any iterable of such dicts."""

DOCS = "docs/quantization.md#calibration-data"
READ_ERRORS = (
    *(OSError, ValueError, TypeError, EOFError, RuntimeError, OverflowError, LookupError, MemoryError),
    *(SyntaxError, TokenError, zipfile.BadZipFile, zlib.error),
)
"""What NumPy and zipfile raise on a damaged file."""


def _refusal(what: str, where: str, remedy: str = "") -> TilewrightError:
    return TilewrightError(what, where, remedy, DOCS)


def read_samples(calibration: Calibration, inputs: Sequence[Value]) -> Iterator[list[Array]]:
    """Each sample as an array for each of `inputs`. Raises `TilewrightError` if there is none."""
    count = 0
    for where, arrays in _groups(calibration, inputs):
        counts = [_count(array.shape, value, where) for array, value in zip(arrays, inputs, strict=True)]
        if len(set(counts)) > 1:
            listed = ", ".join(f"{n} of {value.name!r}" for n, value in zip(counts, inputs, strict=True))
            raise _refusal(f"the inputs have different numbers of samples: {listed}", where, "Give each as many.")
        for _ in range(min(counts, default=1)):
            count += 1
            yield [_checked(array.take(value), value, where) for array, value in zip(arrays, inputs, strict=True)]
    if not count:
        raise _refusal("there are no calibration samples", "", "Give at least one; an iterator can be read only once.")


class _Stack:
    """Samples that follow each other in an array, or in an open `.npy` file that is read as they are taken."""

    def __init__(self, source: Any, where: str, file: IO[bytes] | None = None) -> None:
        self.where, self.file, self.position = where, file, 0
        with self._reading():
            self.shape: Shape
            if file:
                major = np.lib.format.read_magic(file)[0]
                read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
                self.shape, by_column, self.dtype = read(file)
            else:
                source, by_column = np.asarray(source), False
                self.shape, self.dtype = source.shape, source.dtype
            if self.dtype.kind not in "biuf":
                raise _refusal(f"the samples are {self.dtype}, not numbers", where, "Save one array of numbers.")
            if file and by_column:
                source, self.file = np.frombuffer(file.read(), self.dtype).reshape(self.shape, order="F"), None
            self.flat = None if self.file else source.reshape(-1)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except READ_ERRORS as error:
            raise _refusal(f"this is not a whole NumPy array: {error}", self.where, "Save it again.") from None

    def take(self, value: Value) -> Array:
        size = value.type.size
        self.position += size
        if self.flat is not None:
            return np.asarray(self.flat[self.position - size : self.position].reshape(value.shape))
        assert self.file
        with self._reading():
            return np.frombuffer(self.file.read(size * self.dtype.itemsize), self.dtype).reshape(value.shape)


def _count(shape: Shape, value: Value, where: str) -> int:
    """Samples are stacked along a new first axis, or along the model's batch axis."""
    if shape == value.shape or (shape == value.shape[1:] and value.shape[0] == 1):
        return 1
    if shape and shape[1:] == value.shape:
        return shape[0]
    if len(shape) == value.rank > 0 and shape[1:] == value.shape[1:] and 0 < value.shape[0] <= shape[0]:
        if left := shape[0] % value.shape[0]:
            notice(
                f"The last {left} of the samples of {value.name!r} in {where} do not fill a batch, and are not used."
            )
        return shape[0] // value.shape[0]
    wanted = format_shape(value.shape)
    what = f"the samples of {value.name!r} are {format_shape(shape)}, but the model takes {wanted}"
    same_size = shape and math.prod(shape[1:]) == math.prod(value.shape[1:]) > 1
    hint = "Check the order of the axes. " if same_size else ""
    raise _refusal(what, where, f"{hint}Give {wanted}, or many of those along the first axis.")


def _checked(array: Array, value: Value, where: str) -> Array:
    converted = convert(array, value.dtype)
    if not np.isfinite(converted if value.dtype.is_float else array).all():
        raise _refusal(f"a sample of {value.name!r} holds NaN or infinity", where, "Remove or repair that sample.")
    if not value.dtype.is_float and (converted != array).any():
        raise _refusal(f"a sample of {value.name!r} cannot be held in {value.dtype}, the input's type", where)
    return converted


def _keys(names: Iterable[Any], inputs: Sequence[Value], where: str) -> list[Any]:
    """The name under which each input is stored. A model's only input may have any."""
    given = list(names)
    if len(given) == len(inputs) == 1:
        return given
    if missing := [value.name for value in inputs if value.name not in given]:
        found = ", ".join(map(repr, given[:8])) or "nothing"
        what = f"there are no samples of the input {', '.join(map(repr, missing))}; it holds {found}"
        raise _refusal(what, where, "Name each array after its input.")
    return [value.name for value in inputs]


def _groups(calibration: Calibration, inputs: Sequence[Value]) -> Iterator[tuple[str, list[_Stack]]]:
    if isinstance(calibration, str | os.PathLike):
        yield from _stored_groups(Path(calibration), inputs)
        return
    if not isinstance(calibration, Iterable):
        what = f"calibration cannot be {type(calibration).__name__}"
        raise _refusal(what, "", "Give a file, a folder, or an iterable of dicts of arrays.")
    for number, item in enumerate([calibration] if isinstance(calibration, Mapping) else calibration):
        where = f"calibration sample {number}"
        if not isinstance(item, Mapping) and len(inputs) != 1:
            raise _refusal(f"it is {type(item).__name__}, not a dict", where, "Give a dict of arrays by input name.")
        arrays = item if isinstance(item, Mapping) else {"": item}
        yield where, [_Stack(arrays[key], where) for key in _keys(arrays, inputs, where)]


def _stored_groups(path: Path, inputs: Sequence[Value]) -> Iterator[tuple[str, list[_Stack]]]:
    try:
        groups = [[path]]
        if path.is_dir():
            files = sorted(x for x in path.iterdir() if x.suffix.lower() in (".npy", ".npz") and x.name[0] != ".")
            if not files:
                raise _refusal("the folder has no .npy or .npz files", str(path), "Put the samples in it.")
            by_input = {x.stem: x for x in files if x.suffix.lower() == ".npy"}
            groups = [[x] for x in files]
            if by_input and len(inputs) > 1:
                groups = [[by_input[key] for key in _keys(by_input, inputs, str(path))]]
        for group in groups:
            where = str(group[0] if len(group) == 1 else path)
            with contextlib.ExitStack() as stack:
                opened: list[IO[bytes]] = [stack.enter_context(file.open("rb")) for file in group]
                if len(group) == 1 and opened[0].read(2) == b"PK":
                    archive = stack.enter_context(zipfile.ZipFile(opened[0]))
                    members = {name.removesuffix(".npy"): name for name in archive.namelist()}
                    opened = [stack.enter_context(archive.open(members[key])) for key in _keys(members, inputs, where)]
                elif len(opened) != len(inputs):
                    raise _refusal(f"one array cannot feed {len(inputs)} inputs", where, "Use an .npz file.")
                else:
                    opened[0].seek(0)
                yield where, [_Stack(None, where, file) for file in opened]
    except FileNotFoundError:
        raise _refusal("there is no such file or folder", str(path), "Check the path.") from None
    except READ_ERRORS as error:
        raise _refusal(f"the samples cannot be read: {error}", str(path), "Save them again with numpy.savez.") from None
