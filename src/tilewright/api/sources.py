"""The kinds of source that Tilewright reads, and the options that apply to each.

A new kind needs a member of `Kind`, its file names and options here, and a row in the tables of `compiler.py` and
`declared.py`.
"""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Mapping

from tilewright.core.diagnostics import Problem, TilewrightError


class Kind(enum.Enum):
    ONNX = "an ONNX model"
    TFLITE = "a TensorFlow Lite model"
    NEST = "a loop nest"
    C = "a C file"
    WORKLOAD = "a workload file"


MODELS = {Kind.ONNX, Kind.TFLITE}

_FILE_NAMES = {
    Kind.ONNX: r"\.onnx$",
    Kind.TFLITE: r"\.(tflite|tfl|lite)$",
    Kind.NEST: r"\.py(:[^:/\\]*)?$",
    Kind.C: r"\.c(:[^:/\\]*)?$",
    Kind.WORKLOAD: r"\.(ya?ml|json)$",
}

_IN_INTEGERS = "Only a model can be quantized. Give the arrays integer types instead."
_TUNED = "Only a model can be tuned."
_LIMITED_OPTIONS = {
    "shapes": ("--shape", {*MODELS, Kind.NEST, Kind.C}, "Set a file's extents with --dim."),
    "dims": (
        "--dim",
        {Kind.ONNX, Kind.C, Kind.WORKLOAD},
        "Give an array's shape with --shape, and a number with --const.",
    ),
    "typical": ("--typical", {Kind.ONNX, Kind.C}, "Only an ONNX model or a C file can have a range of sizes."),
    "state": (
        "--state",
        {Kind.ONNX},
        "The variables of a .tflite file are state already, and a loop nest updates its arrays in place.",
    ),
    "last_row": ("--last-row", {Kind.ONNX}, "Leave it out."),
    "weights": ("--weights", MODELS, "Only a model has weights to compress."),
    "dtypes": ("--dtype", {Kind.NEST}, "The file itself gives the element types."),
    "defines": ("-D", {Kind.C}, "Only a C file has macros, and only a template has variables."),
    "include_dirs": ("-I", {Kind.C}, "Only a C file has headers."),
    "custom_ops": ("--custom-ops", MODELS, "Leave it out."),
    "quantize": ("--quantize", MODELS, _IN_INTEGERS),
    "samples": ("--samples", {Kind.ONNX}, "Give densities in the file, or with --density."),
    "calibration": ("--calibration", MODELS, _IN_INTEGERS),
    "calibration_method": ("--calibration-method", MODELS, _IN_INTEGERS),
    "precisions": ("--precision", MODELS, _IN_INTEGERS),
    "min_snr_db": ("--min-snr", MODELS, _IN_INTEGERS),
    "integer_io": ("--integer-io", MODELS, _IN_INTEGERS),
    "rounding": ("--rounding", {Kind.TFLITE}, "Leave it out: only TensorFlow Lite rounds twice."),
    "tune": ("--tune", MODELS, _TUNED),
    "tuning": ("--tuning", MODELS, _TUNED),
}
"""By its name in Python: each option's flag, the kinds that it applies to, and the remedy for the others."""


def kind_of(source: object, otherwise: Kind = Kind.ONNX) -> Kind:
    """A path is judged by its name alone. `otherwise` is the kind of whatever is not recognized."""
    if isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        return next((kind for kind, ending in _FILE_NAMES.items() if re.search(ending, name, re.IGNORECASE)), otherwise)
    return Kind.NEST if callable(source) else otherwise


def split_function(source: object) -> tuple[str, str]:
    """The path and the function's name in `file.c:function`. The name may be empty."""
    if not isinstance(source, str | os.PathLike) or kind_of(source) is not Kind.C:
        raise TilewrightError("is not a C file", f"{source!s:.200}", "Give file.c or file.c:function.")
    path, name = re.findall(r"(?s)^(.*?)(?::([^:/\\]*))?$", os.fsdecode(source))[0]
    return path, name


def is_given(value: object) -> bool:
    """An empty list or dict asks for nothing, and neither does False."""
    return (
        value is not None and value is not False and not (isinstance(value, list | tuple | Mapping) and len(value) == 0)
    )


def describe_option(name: str) -> str:
    flag = _LIMITED_OPTIONS[name][0]
    return flag if name == "dtypes" else f"{flag} ({name}= in Python)"


def refuse_inapplicable(kind: Kind, options: Mapping[str, object]) -> None:
    """Raises for each of `options`, by its name in Python, that a source of this kind would not use."""
    problems = [
        Problem(f"{describe_option(name)} does not apply to {kind.value}", remedy=remedy)
        for name, (_, kinds, remedy) in _LIMITED_OPTIONS.items()
        if kind not in kinds and is_given(options.get(name))
    ]
    if problems:
        raise TilewrightError(problems)
