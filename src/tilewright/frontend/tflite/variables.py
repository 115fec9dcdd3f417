"""Reads and writes variables. State starts as zero bits, so a variable is stored XORed with its first value."""

from __future__ import annotations

from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply
from tilewright.frontend.tflite.registry import Frame
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.nodes import Value, expect


def _toggled(frame: Frame, value: Value, like: Tensor) -> Value:
    """TFLite Micro starts an int8 variable at its zero point, and any other at 0."""
    first = like.zero_point if like.dtype is DType.I8 else 0
    return frame.builder.map(lambda x: apply("bit_xor", x, first), value) if first else value


def read_variable(frame: Frame, variable: str, like: Tensor) -> Value:
    expect(bool(variable), f"{like.value.name!r} is not a variable")
    return _toggled(frame, frame.read(variable, like.value), like)


def write_variable(frame: Frame, variable: str, contents: Tensor) -> None:
    expect(bool(variable), f"{contents.value.name!r} is not a variable")
    frame.write(variable, _toggled(frame, contents.value, contents))
