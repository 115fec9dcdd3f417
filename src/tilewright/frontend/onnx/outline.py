"""Reads a model file without the data of its large tensors, of which Protocol Buffers would make several copies.

Such a tensor becomes one with external data, whose place is in the model's own file. The wire format is a list of
fields. Each starts with a varint of its number and wire type. A message or a string has its length next.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import TensorProto

from tilewright.frontend.limits import MAX_NESTING

OWN_FILE = "in_model_file"
"""The key in `external_data` that stands in place of `location`."""
LARGE_BYTES = 1 << 14

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_LEADS_TO = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
"""For each kind of message, the fields of onnx.proto through which it holds tensors."""


def read_outline(file: BinaryIO, size: int) -> bytes:
    """The serialized model without its large tensors. Raises `DecodeError`."""
    return _message(file, size, "model", 0)


def _message(file: BinaryIO, end: int, kind: str, depth: int) -> bytes:
    parts, data = [], None
    for number, start, body, stop in _fields(file, end):
        is_large = body is not None and stop - body >= LARGE_BYTES and depth <= 3 * MAX_NESTING
        if kind == "tensor" and number == _RAW_DATA:
            data = None
        if body is not None and is_large and kind == "tensor" and number == _RAW_DATA:
            data = {OWN_FILE: "", "offset": str(body), "length": str(stop - body)}
        elif is_large and number in _LEADS_TO[kind]:
            inner = _message(file, stop, _LEADS_TO[kind][number], depth + 1)
            parts += [_encoded(number << 3 | _DELIMITED), _encoded(len(inner)), inner]
        else:
            file.seek(start)
            parts.append(file.read(stop - start))
    if data is None:
        return b"".join(parts)
    tensor = TensorProto.FromString(b"".join(parts))
    if tensor.data_location != TensorProto.EXTERNAL:
        tensor.ClearField("external_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in data.items():
            tensor.external_data.add(key=key, value=value)
    return bytes(tensor.SerializeToString())


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int, int | None, int]]:
    """Each field's number, its start, the start of its contents if it has a length, and its end."""
    while (start := file.tell()) < end:
        number, wire_type = divmod(_varint(file), 8)
        length = _varint(file) if wire_type in (_VARINT, _DELIMITED) else _FIXED_BYTES.get(wire_type)
        if length is None or number == 0:
            raise DecodeError
        stop = file.tell() + (0 if wire_type == _VARINT else length)
        if stop > end:
            raise DecodeError
        yield number, start, file.tell() if wire_type == _DELIMITED else None, stop
        file.seek(stop)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
