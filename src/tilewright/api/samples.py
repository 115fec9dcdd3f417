"""Reads inputs from `.npz`, `.npy` and ONNX `.pb` files, and makes up inputs where there are none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tilewright.codegen.interface import Port
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, DType
from tilewright.quantize.samples import READ_ERRORS

Declared = Mapping[str, Sequence[int | None] | None]
"""The shape of each input, with None for a dimension, or a rank, that is free."""


def _read(path: Path) -> dict[str, Array]:
    """The arrays by name. That of an `.npy` file is the empty name."""
    try:
        with path.open("rb") as file:
            is_numpy = file.read(6).startswith((b"\x93NUMPY", b"PK"))
            file.seek(0)
            if not is_numpy:
                tensor = onnx.TensorProto.FromString(file.read())
                if not tensor.data_type or tensor.data_location == onnx.TensorProto.EXTERNAL:
                    raise ValueError("it holds no tensor")
                return {tensor.name: onnx.numpy_helper.to_array(tensor)}
            loaded = np.load(file, allow_pickle=False)
            return (
                {"": loaded}
                if isinstance(loaded, np.ndarray)
                else {name: np.asarray(loaded[name]) for name in loaded.files}
            )
    except OSError as error:
        raise TilewrightError(f"cannot be read: {error.strerror or error}", path, "Check the path.") from None
    except (*READ_ERRORS, DecodeError) as error:
        what = f"is not a readable .npz, .npy or ONNX .pb file ({error})"
        raise TilewrightError(what, path, "Save the inputs with numpy.savez(path, name=array).") from None


def read_inputs(files: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """Each of `files` is a path or `NAME=PATH`. A lone array without a known name is for the next input still open."""
    found: dict[str, Array] = {}
    for text in files:
        name, _, rest = text.partition("=")
        arrays = _read(Path(rest if name in names else text))
        still_open = [other for other in names if other not in found]
        if len(arrays) == 1:
            ((own, array),) = arrays.items()
            if name in names:
                arrays = {name: array}
            elif own not in names and still_open and (own in ("", "arr_0") or text.lower().endswith(".pb")):
                arrays = {still_open[0]: array}
        if twice := sorted(arrays.keys() & found.keys()):
            raise TilewrightError(f"gives the input {twice[0]!r} a second time", text, "Pass each input once.")
        found.update(arrays)
    return found


def split_samples(arrays: Mapping[str, Array], declared: Declared) -> tuple[list[dict[str, Array]], str]:
    """The runs that the arrays hold, and how: `one`, `stacked` on a new axis, or `joined` along a fixed batch axis."""
    shapes = [(array.shape, declared.get(name)) for name, array in arrays.items()]
    known = [(given, wanted) for given, wanted in shapes if wanted is not None]
    # A file with no data can still claim billions of empty samples.
    has_data = any(array.size for array in arrays.values())
    if not has_data or len(known) < len(shapes) or not all(given and given[0] for given, _ in known):
        return [dict(arrays)], "one"
    if all(len(given) == len(wanted) + 1 for given, wanted in known) and len({given[0] for given, _ in known}) == 1:
        return [{name: np.asarray(x[n]) for name, x in arrays.items()} for n in range(known[0][0][0])], "stacked"
    runs = {given[0] / wanted[0] if len(given) == len(wanted) and wanted[0] else 0.0 for given, wanted in known}
    if len(runs) == 1 and (count := runs.pop()) > 1 and count.is_integer():
        parts = {name: np.split(x, int(count)) for name, x in arrays.items()}
        return [{name: parts[name][n] for name in parts} for n in range(int(count))], "joined"
    return [dict(arrays)], "one"


def random_inputs(ports: Sequence[Port], count: int) -> Iterator[dict[str, Array]]:
    """Seeded. Integers other than bytes are 0 or 1, which suits indices and masks."""
    generator = np.random.default_rng(0)

    def values(port: Port) -> Array:
        if port.dtype.is_float:
            return np.asarray(generator.standard_normal(port.shape), port.dtype.numpy)
        low, high = (int(port.dtype.lowest), int(port.dtype.highest)) if port.dtype in (DType.I8, DType.U8) else (0, 1)
        return np.asarray(generator.integers(low, high, port.shape, endpoint=True), port.dtype.numpy)

    return ({port.name: values(port) for port in ports} for _ in range(count))
