"""Writes a run's outputs in the format that the file's name asks for."""

from __future__ import annotations

import csv
import io
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.report.terminal import csv_text


def _npy(name: str, array: Array) -> bytes:
    np.save(contents := io.BytesIO(), array)
    return contents.getvalue()


def _pb(name: str, array: Array) -> bytes:
    tensor = onnx.numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name)
    return bytes(tensor.SerializeToString())


def _csv(name: str, array: Array) -> bytes:
    """Writes a row for each index of the first axis, with the shortest digits that read back as the same values."""
    rows = array.reshape(len(array), array[:1].size) if array.ndim else array.reshape(1, 1)
    if array.dtype.kind == "U":
        cells = [list(map(csv_text, row)) for row in rows.tolist()]
    else:
        cells = (rows.astype(np.uint8) if array.dtype == bool else rows).astype(str).tolist()
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(cells)
    return text.getvalue().encode(errors="replace")


_SINGLE: Mapping[str, Callable[[str, Array], bytes]] = {".npy": _npy, ".csv": _csv, ".pb": _pb}
"""The formats that hold one array."""


def check_format(path: str, names: Sequence[str] = ()) -> None:
    """`names` are those of the outputs, once they are known. A name without an ending is an `.npz` file."""
    suffix = Path(path).suffix.lower()
    if suffix not in ("", ".npz", *_SINGLE):
        remedy = "End its name with .npz, .npy, .csv or .pb. --json prints the values."
        raise TilewrightError(f"outputs cannot be saved as {suffix}", path, remedy)
    if suffix in _SINGLE and len(names) > 1:
        what = f"{suffix} holds one array, and the model has {len(names)} outputs: {', '.join(map(repr, names))}"
        raise TilewrightError(what, path, "Save them as .npz.")


def encode_outputs(path: str, outputs: Mapping[str, Array]) -> bytes:
    check_format(path, list(outputs))
    if encode := _SINGLE.get(Path(path).suffix.lower()):
        return encode(*next(iter(outputs.items())))
    # numpy.savez would take an output named `file` or `allow_pickle` for its own keyword.
    with zipfile.ZipFile(contents := io.BytesIO(), "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return contents.getvalue()
