"""Opens the file of a model, and says what a file is that holds something else."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.limits import MAX_FILE_BYTES, over_limit

T = TypeVar("T")

LFS_POINTER = b"version https://git-lfs"
LFS_REMEDY = "Run `git lfs pull`, or download the file itself."
_C_ARRAY_REMEDY = "For an array from xxd, give the model that it was made from. A file of C loops must end in .c."

_SIGNATURES = (
    (0, LFS_POINTER, "a Git LFS pointer", LFS_REMEDY),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint", ""),
    (0, b"\x89HDF", "an HDF5 file", ""),
    (0, b"GGUF", "a GGUF file", ""),
    (0, b"\x1f\x8b", "a gzip archive", "Unpack it first."),
    (0, b"<!doctype html", "a web page", "Download the file itself, not the page that shows it."),
    (0, b"<html", "a web page", "Download the file itself, not the page that shows it."),
    (4, b"TFL3", "a TensorFlow Lite model", "Give the file a name that ends in .tflite."),
    (4, b"ORTM", "an ONNX Runtime (.ort) model", "Use the .onnx file that it was made from."),
    *(
        (0, start, "C or C++ text", _C_ARRAY_REMEDY)
        for start in (b"unsigned char ", b"const unsigned char ", b"#include")
    ),
    (8, b'{"', "a safetensors file", ""),
)


def read_file(path: Path, ending: str, parse: Callable[[BinaryIO, int], T], docs: str) -> T:
    """Returns what `parse` makes of the open file and its size."""
    try:
        if path.is_dir():
            raise TilewrightError("this is a folder", remedy=f"Name the {ending} file in it.", docs=docs)
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise over_limit(f"a file of {size:,} bytes", MAX_FILE_BYTES, "bytes", "Save it with external data.")
        if not path.is_file():
            raise TilewrightError("this is not a regular file", remedy="Save the model to a file.", docs=docs)
        if not size:
            raise TilewrightError("the file is empty", remedy="Export or download the model again.", docs=docs)
        with path.open("rb") as file:
            return parse(file, size)
    except FileNotFoundError:
        raise TilewrightError("there is no such file", remedy="Check the path.", docs=docs) from None
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise TilewrightError(f"the file cannot be read: {reason}", docs=docs) from None


def refuse_other_formats(head: bytes, wanted: str, export: str, docs: str) -> None:
    """Raises if a file starts as one of a known format does. `export` is the remedy for another kind of model."""
    for offset, signature, kind, remedy in _SIGNATURES:
        if head.removeprefix(b"\xef\xbb\xbf").lower().startswith(signature.lower(), offset):
            raise TilewrightError(f"this is {kind}, not {wanted}", remedy=remedy or export, docs=docs)
