"""Reads a model file, and says what the file is when it is not a model."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.files import read_file, refuse_other_formats
from tilewright.frontend.limits import MAX_NESTING, check_node_count, over_limit
from tilewright.frontend.onnx.outline import read_outline
from tilewright.frontend.problems import located


class ModelFile(NamedTuple):
    """A model that has been read. Its large tensors are still in the file at `path`, or in files beside that."""

    model: onnx.ModelProto
    path: Path | None


Source = str | os.PathLike[str] | onnx.ModelProto | ModelFile

DOCS = "docs/models.md#files"
_EXPORT = "Export the model to ONNX first."


def read_model(source: Source) -> ModelFile:
    if isinstance(source, ModelFile):
        return source
    if not isinstance(source, str | os.PathLike | onnx.ModelProto):
        raise TilewrightError(f"a model is a path or an onnx.ModelProto, not {type(source).__name__}", docs=DOCS)
    path = None if isinstance(source, onnx.ModelProto) else Path(source)
    try:
        model = source if isinstance(source, onnx.ModelProto) else read_file(Path(source), ".onnx", _parse, DOCS)
        if not model.HasField("graph"):
            raise TilewrightError("this is not an ONNX model: it has no graph", remedy=_EXPORT, docs=DOCS)
        check_node_count(len(model.graph.node))
        _check_message(model, 0)
    except TilewrightError as error:
        raise TilewrightError(located(error.problems, path or "")) from None
    return ModelFile(model, path)


def _parse(file: BinaryIO, size: int) -> onnx.ModelProto:
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(read_outline(file, size))
        if model.HasField("graph"):
            return model
    except (DecodeError, UnicodeDecodeError) as error:
        if "depth" in str(error).lower():
            raise over_limit("the nesting of graphs", MAX_NESTING, "levels") from None
    file.seek(0)
    refuse_other_formats(head := file.read(64), "an ONNX model", _EXPORT, DOCS)
    if head.startswith(b"\x08"):  # Every writer starts with the field ir_version.
        what = "the file starts like an ONNX model, but is truncated or damaged"
        raise TilewrightError(what, remedy="Export or download the model again.", docs=DOCS)
    raise TilewrightError("this is not an ONNX model", remedy=_EXPORT, docs=DOCS)


@functools.cache
def _fields(descriptor: Any) -> tuple[tuple[str, bool, bool], ...]:
    """The name of each field that holds text or messages, whether it repeats, and whether it is text."""
    return tuple(
        (field.name, field.is_repeated, field.type == field.TYPE_STRING)
        for field in descriptor.fields
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name not in ("doc_string", "metadata_props")
    )


def _check_message(message: Any, depth: int) -> None:
    """Protocol Buffers hands over a name that is not UTF-8 as bytes, which nothing later expects."""
    if depth > 3 * MAX_NESTING + 8:  # A graph holds a node, which holds an attribute, which holds a graph.
        raise over_limit("the nesting of graphs", MAX_NESTING, "levels")
    for name, repeats, is_text in _fields(message.DESCRIPTOR):
        for item in getattr(message, name) if repeats else [getattr(message, name)] if message.HasField(name) else ():
            if not is_text:
                _check_message(item, depth + 1)
            elif isinstance(item, bytes):
                what = f"the model is damaged: the name {item[:40]!r} is not UTF-8"
                raise TilewrightError(what, remedy="Export or download the model again.", docs=DOCS)
