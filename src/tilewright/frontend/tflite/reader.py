"""Reads a .tflite file into plain records, and refuses one that is damaged or too large."""

from __future__ import annotations

import functools
import os
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, Shape
from tilewright.frontend.files import read_file, refuse_other_formats
from tilewright.frontend.limits import MAX_RANK, over_limit
from tilewright.frontend.problems import located
from tilewright.graph.nodes import Quantization

DOCS = "docs/tflite.md#errors"
AGAIN = "Convert or download the model again."
MAX_OPERATORS = 20_000
"""This limit holds for the file, and also with each subgraph counted wherever it is called."""
MAX_TABLES = 100_000
"""Tensors, buffers and subgraphs, each."""
_MOST_SHARING = 4
"""Tables may share their lists and names, so what they hold can be larger than the file, but only by this factor."""
_NEWER_TYPES = {19: "INT2"}
"""The element types that are newer than the schema of the `tflite` package."""


@dataclass(frozen=True, slots=True)
class TensorRecord:
    name: str
    element_type: str
    """As the schema names it, such as `INT8`."""
    shape: Shape
    open_axes: tuple[int, ...]
    """The axes whose extent the model lets its user change."""
    quantization: Quantization | None
    data: Array | None
    """The bytes of a constant."""
    is_variable: bool
    is_sparse: bool


@dataclass(frozen=True, slots=True)
class OperatorRecord:
    name: str
    is_custom: bool
    inputs: tuple[int, ...]
    """The numbers of tensors. An operand that is left out is -1."""
    outputs: tuple[int, ...]
    options: Mapping[str, Any]
    """The options of a built-in operator, by their names in the schema."""
    custom_options: bytes


@dataclass(frozen=True, slots=True)
class Subgraph:
    tensors: tuple[TensorRecord, ...]
    operators: tuple[OperatorRecord, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def name_of(self, number: int) -> str:
        return self.tensors[number].name or f"tensor_{number}"


@dataclass(frozen=True, slots=True)
class TfliteFile:
    contents: bytes
    subgraphs: tuple[Subgraph, ...]
    """The first is the model, and the others are bodies of its control flow."""


def read_tflite(path: str | os.PathLike[str]) -> TfliteFile:
    try:
        return read_file(Path(path), ".tflite", _parse, DOCS)
    except TilewrightError as error:
        raise TilewrightError(located(error.problems, path, DOCS)) from None


def _parse(file: BinaryIO, size: int) -> TfliteFile:
    contents = file.read()
    if contents[4:8] != b"TFL3":
        _refuse_other(contents)
    try:
        return TfliteFile(contents, _Parser(contents).subgraphs())
    except (struct.error, IndexError, OverflowError, TypeError, ValueError):
        # The generated reader follows offsets without checking them, and fails in these ways outside the file.
        raise _damaged(f"it refers to data beyond its {size:,} bytes") from None


def _refuse_other(contents: bytes) -> None:
    wanted, convert = "a TensorFlow Lite model", "Convert the model to TensorFlow Lite first."
    refuse_other_formats(contents[:64], wanted, convert, DOCS)
    if re.search(rb"0x54,\s*0x46,\s*0x4c,\s*0x33", contents[:1_000_000], re.IGNORECASE):
        remedy = "Use the .tflite file that the array was made from."
        raise TilewrightError(f"this is {wanted} written as a C array, not the file itself", remedy=remedy)
    if len(contents) < 8:
        raise _damaged(f"it has only {len(contents)} bytes")
    remedy = "If it is an ONNX model, give it a name that ends in .onnx." if contents[0] == 8 else convert
    raise TilewrightError(f"this is not {wanted}: it lacks the mark TFL3", remedy=remedy)


def _damaged(reason: str) -> TilewrightError:
    return TilewrightError(f"the file is truncated or damaged: {reason}", remedy=AGAIN)


@functools.cache
def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


class _Parser:
    def __init__(self, contents: bytes) -> None:
        import tflite

        self.schema, self.contents, self.model = tflite, contents, tflite.Model.GetRootAs(contents)
        self.unread = _MOST_SHARING * len(contents)
        self.counts = dict.fromkeys(("subgraphs", "buffers", "tensors", "operators", "operator codes"), 0)
        self.buffers = self._each("buffers", self.model.BuffersLength(), self.model.Buffers, self._buffer)
        self.codes = self._each(
            "operator codes", self.model.OperatorCodesLength(), self.model.OperatorCodes, self._code
        )

    def subgraphs(self) -> tuple[Subgraph, ...]:
        if (version := self.model.Version()) != 3:
            raise TilewrightError(f"the file has version {version} of the schema, and only 3 is read", remedy=AGAIN)
        if not self.model.SubgraphsLength():
            raise _damaged("it has no subgraph")
        return self._each("subgraphs", self.model.SubgraphsLength(), self.model.Subgraphs, self._subgraph)

    def _each(self, kind: str, count: int, table: Callable[[int], Any], read: Callable[[Any], Any]) -> tuple[Any, ...]:
        if 4 * count > len(self.contents):
            raise _damaged(f"it lists {count:,} {kind} in {len(self.contents):,} bytes")
        self.counts[kind] += count
        if self.counts[kind] > (limit := MAX_OPERATORS if kind.startswith("operator") else MAX_TABLES):
            raise over_limit(f"a model of {self.counts[kind]:,} {kind}", limit, kind, "Compile it in parts.")
        return tuple(read(table(number)) for number in range(count))

    def _spend(self, size: int) -> None:
        self.unread -= size
        if self.unread < 0:
            raise over_limit("the size of its lists and names", _MOST_SHARING * len(self.contents), "bytes", AGAIN)

    def _list(self, values: Array | int) -> tuple[Any, ...]:
        """The generated reader gives 0 for a list that is absent."""
        if isinstance(values, int):
            return ()
        self._spend(values.nbytes)
        return tuple(values.tolist())

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b""))
        return (text or b"").decode(errors="replace")

    def _buffer(self, buffer: Any) -> Array | None:
        if buffer.Offset() > 1:  # The data follows the FlatBuffer.
            return np.frombuffer(self.contents, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer.DataLength() else None

    def _code(self, code: Any) -> tuple[str, bool]:
        from flatbuffers.number_types import Int32Flags

        # A file has the code in an old field, a new one, or both. `BuiltinCode()` ignores the new one below 127.
        number = max(code._tab.GetSlot(10, 0, Int32Flags), code.DeprecatedBuiltinCode())
        name = _names(self.schema.BuiltinOperator).get(number, f"number {number}")
        return (self._text(code.CustomCode()), True) if name == "CUSTOM" else (name, False)

    def _subgraph(self, graph: Any) -> Subgraph:
        tensors = self._each("tensors", graph.TensorsLength(), graph.Tensors, self._tensor)
        operators = self._each("operators", graph.OperatorsLength(), graph.Operators, self._operator)
        inputs, outputs = self._list(graph.InputsAsNumpy()), self._list(graph.OutputsAsNumpy())
        needed = [*inputs, *outputs, *(number for x in operators for number in x.outputs)]
        for number in needed + [number for x in operators for number in x.inputs if number != -1]:
            if not 0 <= number < len(tensors):
                raise _damaged(f"it refers to tensor {number}, but has {len(tensors)}")
        return Subgraph(tensors, operators, inputs, outputs)

    def _tensor(self, tensor: Any) -> TensorRecord:
        name, shape = self._text(tensor.Name()), self._list(tensor.ShapeAsNumpy())
        if len(shape) > MAX_RANK:
            raise over_limit(f"the tensor {name!r} with {len(shape)} axes", MAX_RANK, "axes", AGAIN)
        if min(shape, default=0) < 0:
            raise _damaged(f"the tensor {name!r} has the shape {list(shape)}")
        if (buffer := tensor.Buffer()) and buffer >= len(self.buffers):
            raise _damaged(f"the tensor {name!r} is in buffer {buffer}, but there are {len(self.buffers)}")
        signature = self._list(tensor.ShapeSignatureAsNumpy())[: len(shape)]
        return TensorRecord(
            name,
            (_NEWER_TYPES | _names(self.schema.TensorType)).get(tensor.Type(), f"number {tensor.Type()}"),
            shape,
            tuple(axis for axis, extent in enumerate(signature) if extent < 0),
            self._quantization(tensor.Quantization()),
            self.buffers[buffer] if self.buffers else None,
            tensor.IsVariable(),
            tensor.Sparsity() is not None,
        )

    def _quantization(self, parameters: Any) -> Quantization | None:
        if parameters is None or not (scale := self._list(parameters.ScaleAsNumpy())):
            return None
        zero_point = self._list(parameters.ZeroPointAsNumpy()) or (0,)
        return Quantization(scale, zero_point, parameters.QuantizedDimension() if len(scale) > 1 else None)

    def _operator(self, operator: Any) -> OperatorRecord:
        if (code := operator.OpcodeIndex()) >= len(self.codes):
            raise _damaged(f"it refers to operator code {code}, but has {len(self.codes)}")
        inputs, outputs = self._list(operator.InputsAsNumpy()), self._list(operator.OutputsAsNumpy())
        custom = bytes(self._list(operator.CustomOptionsAsNumpy()))
        name, is_custom = self.codes[code]
        return OperatorRecord(name, is_custom, inputs, outputs, self._options(operator), custom)

    def _options(self, operator: Any) -> dict[str, Any]:
        kind, table = _names(self.schema.BuiltinOptions).get(operator.BuiltinOptionsType()), operator.BuiltinOptions()
        if table is None or kind in (None, "NONE"):
            return {}
        reader = getattr(self.schema, str(kind))
        options = reader()
        options.Init(table.Bytes, table.Pos)
        found = {}
        for key, accessor in _fields(reader).items():
            value = getattr(options, accessor)()
            if accessor.endswith("AsNumpy"):
                value = self._list(value)
            found[key] = self._text(value) if value is None or isinstance(value, bytes) else value
        return found


@functools.cache
def _fields(options: type) -> dict[str, str]:
    """Returns the accessor of each field of a table of options, by the field's name in the schema."""
    methods = [name for name, x in vars(options).items() if callable(x) and x.__code__.co_argcount == 1]
    accessors = [name for name in methods if not name.endswith(("Length", "IsNone"))]
    return {re.sub(r"(?<=.)([A-Z])", r"_\1", x.removesuffix("AsNumpy")).lower(): x for x in accessors}
