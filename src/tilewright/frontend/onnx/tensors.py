"""ONNX's element types and stored tensors, including those in external files."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import PORT_TYPES, Array, DType
from tilewright.core.sizes import is_fixed
from tilewright.frontend.files import LFS_POINTER, LFS_REMEDY
from tilewright.frontend.limits import check_shape, check_table
from tilewright.frontend.onnx.operands import Operand, TensorList, Text, Widened
from tilewright.frontend.onnx.outline import OWN_FILE
from tilewright.graph.nodes import TensorType, Value

ELEMENT_TYPES = {dtype: int(onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy)) for dtype in PORT_TYPES}
_DTYPES = {code: dtype for dtype, code in ELEMENT_TYPES.items()}
_NAMES: dict[int, str] = {code: name.lower() for name, code in TensorProto.DataType.items()}
_WIDER = {"int": DType.I8, "uint": DType.U8, "float": DType.F32, "bfloat": DType.F32}

_EXTERNAL_DOCS = "docs/models.md#external-data"


def type_name(element_type: int) -> str:
    """As operator schemas spell it."""
    return _NAMES.get(element_type, f"number {element_type}")


def unsupported_type(element_type: int) -> TilewrightError:
    if element_type == TensorProto.STRING:
        return TilewrightError(
            "the element type string is not supported, except for class labels",
            remedy="Turn the text into numbers outside the model, and export the part that takes those numbers.",
            docs="docs/models.md#text",
        )
    return TilewrightError(
        f"the element type {type_name(element_type)} is not supported",
        remedy="Export the model with bool, 8 to 64-bit integers, float16, float32 or float64.",
        docs="docs/models.md#element-types",
    )


def dtype_of(element_type: int) -> DType:
    if element_type not in _DTYPES:
        raise unsupported_type(element_type)
    return _DTYPES[element_type]


def constant(name: str, array: Array) -> Value:
    return Value(name, TensorType.of(array), array)


def text_constant(name: str, words: Iterable[str], shape: Sequence[int] = (-1,)) -> Text:
    numbers: dict[str, int] = {}
    indices = np.array([numbers.setdefault(word, len(numbers)) for word in words], np.int64).reshape(shape)
    return Text(constant(name, indices), tuple(numbers))


def read_operand(tensor: TensorProto | onnx.SparseTensorProto, model_path: Path | None, name: str) -> Operand:
    """As `read_tensor`, for a tensor that may also hold text."""
    if not isinstance(tensor, TensorProto) or tensor.data_type != TensorProto.STRING:
        return read_tensor(tensor, model_path, name)
    check_shape(tensor.dims)
    if len(tensor.string_data) != math.prod(tensor.dims):
        raise _misfit(tensor.dims, tensor.data_type)
    return text_constant(name, (word.decode(errors="replace") for word in tensor.string_data), tensor.dims)


def _misfit(shape: Sequence[int], element_type: int) -> TilewrightError:
    return TilewrightError(
        f"the stored data does not fit its shape {list(shape)} and type {type_name(element_type)}",
        remedy="Export or download the model again.",
        docs="docs/models.md#files",
    )


def read_tensor(tensor: TensorProto | onnx.SparseTensorProto, model_path: Path | None, name: str) -> Value | Widened:
    element_type = (tensor if isinstance(tensor, TensorProto) else tensor.values).data_type
    wider = (dtype for prefix, dtype in _WIDER.items() if type_name(element_type).startswith(prefix))
    dtype = _DTYPES.get(element_type) or next(wider, None) or dtype_of(element_type)
    check_shape(tensor.dims)
    try:
        stored = _dense(tensor, model_path) if isinstance(tensor, TensorProto) else _sparse(tensor, model_path)
        # C++ allows only 0 and 1 in a bool.
        array = stored.view(np.uint8) != 0 if dtype is DType.BOOL else stored.astype(dtype.numpy, copy=False)
    except (ValueError, TypeError, IndexError, OverflowError):
        raise _misfit(tensor.dims, element_type) from None
    value = constant(name, np.asarray(array))
    return value if element_type in _DTYPES else Widened(value, element_type)


def _dense(tensor: TensorProto, model_path: Path | None) -> Array:
    if tensor.data_location == TensorProto.EXTERNAL:
        contents = _external_bytes(tensor, model_path)
        if tensor.data_type in _DTYPES:
            return np.frombuffer(contents, _DTYPES[tensor.data_type].numpy.newbyteorder("<")).reshape(tensor.dims)
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=contents.tobytes())
    return numpy_helper.to_array(tensor)


def _sparse(tensor: onnx.SparseTensorProto, model_path: Path | None) -> Array:
    check_table(math.prod(tensor.dims))
    values, indices = _dense(tensor.values, model_path), _dense(tensor.indices, model_path)
    flat = np.zeros(math.prod(tensor.dims), values.dtype)
    flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), tuple(tensor.dims))] = values
    return flat.reshape(tensor.dims)


def _blob_stores(model_path: Path) -> Iterator[Path]:
    """Where a download cache that links to the model keeps its files.

    Hugging Face links a snapshot to `CACHE/REPOSITORY/blobs/FILE`, and large files from there to `CACHE/blobs/XX/FILE`.
    """
    while model_path.is_symlink():
        target = model_path.parent / model_path.readlink()
        model_path = target.parent.resolve() / target.name
        if model_path.parent.name == "blobs":
            yield from (model_path.parent, model_path.parent.parent.parent / "blobs")
        elif model_path.parent.parent.name == "blobs":
            yield model_path.parent.parent


def _external_bytes(tensor: TensorProto, model_path: Path | None) -> Array:
    """The data is read and not mapped: a compiled model must stay as it is when its file is exported again."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    is_own = OWN_FILE in entries and model_path is not None
    location = model_path.name if model_path and is_own else entries.get("location", "")

    def refusal(what: str, remedy: str) -> TilewrightError:
        return TilewrightError(f"the external data file {location!r} {what}", remedy=remedy, docs=_EXTERNAL_DOCS)

    if model_path is None:
        raise refusal("was not loaded with the model", "Pass the model's path, or load it with its external data.")
    try:
        relative = Path(location if is_own else location.replace("\\", "/"))
        path = (model_path.parent / relative).resolve()
        is_linked = (
            (model_path.parent / relative).is_symlink() and not relative.is_absolute() and ".." not in relative.parts
        )
        folders = [model_path.parent.resolve(), model_path.resolve().parent]
        if not any(map(path.is_relative_to, [*folders, *(_blob_stores(model_path) if is_linked else ())])):
            remedy = "Save the model again with its data beside it."
            raise refusal("is outside the model's folder", "Replace the link by a copy." if is_linked else remedy)
        if not path.is_file():
            raise refusal("is missing", f"Put it at {path}.")
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise refusal("is a Git LFS pointer", LFS_REMEDY)
            offset, size = int(entries.get("offset", 0)), path.stat().st_size
            natural = math.prod(tensor.dims) * _DTYPES[tensor.data_type].size if tensor.data_type in _DTYPES else None
            length = int(entries.get("length", 0)) or (size - offset if natural is None else natural)
            if min(offset, length) < 0 or offset + length > size:
                raise refusal(f"has {size:,} bytes, and {offset + length:,} are needed", "Download it again.")
            contents = np.fromfile(path, np.uint8, length, offset=offset)
            contents.flags.writeable = False
            return contents
    except (OSError, RuntimeError) as error:
        raise refusal(f"cannot be read: {error}", "Check the file's permissions and links.") from None


def element_type_of(operand: Operand | None) -> int:
    match operand:
        case Value():
            return ELEMENT_TYPES[operand.dtype]
        case Widened(_, element_type):
            return element_type
        case Text():
            return onnx.TensorProto.STRING
    return 0


def type_proto_of(operand: Operand | None) -> onnx.TypeProto:
    if isinstance(operand, TensorList):
        item = onnx.helper.make_tensor_type_proto(element_type_of(next(iter(operand.items), None)) or 1, None)
        return onnx.helper.make_sequence_type_proto(item)
    if element_type := element_type_of(operand):
        shape = [n if is_fixed([n]) else str(n) for n in operand.shape] if isinstance(operand, Value) else None
        return onnx.helper.make_tensor_type_proto(element_type, shape)
    return onnx.TypeProto()
