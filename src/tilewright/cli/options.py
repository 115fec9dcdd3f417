"""The options that commands share, and how they become a compiled model."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import os
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tilewright.api.sources import Kind, kind_of, refuse_inapplicable
from tilewright.core.diagnostics import TilewrightError

if TYPE_CHECKING:
    from tilewright.api.model import CompiledModel
    from tilewright.api.request import Request
    from tilewright.core.dtypes import Array
    from tilewright.frontend.custom import CustomOp

FilePath = str | os.PathLike[str]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
CalibrationMethod = Annotated[
    str | None, Option(metavar="least-error|percentile|min-max", help="How 8-bit ranges are chosen.")
]
Precisions = Annotated[
    list[str] | None, Option(metavar="LAYER=fx16", help="Another format for a layer; * is any text.")
]
MinSnr = Annotated[float | None, Option(metavar="DB", help="Widen layers until the outputs have this signal to noise.")]
FloatModeName = Annotated[
    str | None,
    Option(
        "--float-mode",
        metavar="exact|fused|fast|fastest",
        help="What may change a float result. fastest also allows large Winograd patches everywhere, "
        "and is never the default.",
    ),
]
InputFiles = Annotated[
    list[str] | None,
    Option("--input", metavar="[NAME=]FILE", help="Inputs as .npz, .npy or ONNX .pb. A file may hold many samples."),
]


def assignments(flag: str, texts: Sequence[str] | None, example: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        try:
            if not name:
                raise ValueError
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError):
            raise TilewrightError(f"cannot read {text!r}", flag, f"Write it as {flag} {example}.") from None
        if found.setdefault(name, parsed) != parsed:
            raise TilewrightError(f"gives {name!r} two different values", flag, "Keep one.")
    return found


def check_destinations(destinations: Iterable[FilePath | None], sources: Iterable[FilePath | None]) -> None:
    """Comes before the long work, and keeps a command from overwriting its own input."""
    # A source may be written NAME=FILE or FILE:function.
    named = [
        x for text in map(str, filter(None, sources)) for x in (text, text.partition("=")[2], text.rpartition(":")[0])
    ]
    inputs, taken = [x for x in named if os.path.isfile(x)], set()
    for path in (x for x in destinations if x is not None):
        if os.path.isdir(path or ".") or not os.path.isdir(os.path.dirname(path) or "."):
            raise TilewrightError("is not a file in an existing folder", path, "Give the name of the file to write.")
        if os.path.exists(path) and any(os.path.samefile(path, source) for source in inputs):
            raise TilewrightError("this is one of the inputs", path, "Choose another name for the output.")
        if os.path.realpath(path) in taken:
            raise TilewrightError("this is named for two outputs", path, "Choose another name for one.")
        taken.add(os.path.realpath(path))


def _shape(text: str) -> tuple[int, ...]:
    bare = text.strip("[]() ").lower()
    extents = () if bare in ("", "scalar") else tuple(map(int, re.split(r"[x,\u00d7]", bare.rstrip(","))))
    if any(extent < 0 for extent in extents):
        raise ValueError
    return extents


def _value(text: str) -> Any:
    return text.lower() == "true" if text.lower() in ("true", "false") else ast.literal_eval(text)


class PinOptions:
    """Parses the options that pin sizes, values and types."""

    shape: list[str] | None
    dim: list[str] | None
    const: list[str] | None
    dtype: list[str] | None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return assignments("--shape", self.shape, "input=1x3x224x224", _shape)

    @property
    def dims(self) -> dict[str, int]:
        return assignments("--dim", self.dim, "batch=1", int)

    @property
    def consts(self) -> dict[str, Any]:
        return assignments("--const", self.const, "sr=16000", _value)

    @property
    def dtypes(self) -> dict[str, str]:
        return assignments("--dtype", self.dtype, "A=float64", str)


@dataclass(frozen=True)
class SourceOptions(PinOptions):
    """What to read."""

    model: Annotated[str, Argument(metavar="MODEL", help="An .onnx file, file.py:function, or a .yaml workload.")]
    shape: Annotated[list[str] | None, Option(metavar="NAME=1x3x224x224", help="Pin an input's shape.")] = None
    dim: Annotated[list[str] | None, Option(metavar="NAME=N", help="Pin a named dimension.")] = None
    const: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Freeze an input to a value.")] = None
    dtype: Annotated[list[str] | None, Option(metavar="NAME=TYPE", help="An argument's type in a loop nest.")] = None
    custom_ops: Annotated[list[str] | None, Option(metavar="FILE.py", help="Run this file for its operators.")] = None

    def __post_init__(self) -> None:
        given = {"shapes": self.shape, "dims": self.dim, "dtypes": self.dtype, "custom_ops": self.custom_ops}
        refuse_inapplicable(self.kind, given)

    @property
    def kind(self) -> Kind:
        return kind_of(self.model)

    @property
    def sources(self) -> list[str | None]:
        """The options that may name a file to read."""
        return [self.model, *(self.custom_ops or ())]

    @functools.cached_property
    def operators(self) -> list[CustomOp]:
        from tilewright.frontend.custom import load_custom_ops

        return [op for path in self.custom_ops or () for op in load_custom_ops(path)]

    def declared_shapes(self) -> dict[str, Sequence[int | None] | None]:
        """Of the inputs that a run takes, as far as the model and the options settle them."""
        from tilewright.api.mapped import file_shapes
        from tilewright.frontend.nest import load_nest
        from tilewright.frontend.onnx.reader import read_model

        declared: dict[str, Sequence[int | None] | None]
        if self.kind is Kind.NEST:
            declared = dict.fromkeys(load_nest(self.model).parameters)
        elif self.kind is Kind.WORKLOAD:
            declared = dict(file_shapes(self.model, self.dims))
        else:
            graph, dims = read_model(self.model)[0].graph, self.dims
            weights = {tensor.name for tensor in graph.initializer}
            declared = {
                x.name: [
                    d.dim_value if d.dim_value > 0 else dims.get(d.dim_param) for d in x.type.tensor_type.shape.dim
                ]
                if x.type.tensor_type.HasField("shape")
                else None
                for x in graph.input
                if x.name not in weights
            }
        return {name: self.shapes.get(name, shape) for name, shape in declared.items() if name not in self.consts}

    def samples(self, files: Sequence[str]) -> tuple[list[dict[str, Array]], str]:
        """The runs that the files hold, and their arrangement. Other arrays, such as labels, are left out."""
        from tilewright.api.samples import read_inputs, split_samples
        from tilewright.core.diagnostics import notice

        declared = self.declared_shapes()
        arrays = read_inputs(files, list(declared))
        if declared.keys() <= arrays.keys() and (unused := arrays.keys() - declared.keys() - self.consts.keys()):
            notice(f"The model has no input named {', '.join(map(repr, sorted(unused)))}, so that is not used.")
            arrays = {name: array for name, array in arrays.items() if name not in unused}
        return split_samples(arrays, declared)


@dataclass(frozen=True)
class ModelOptions(SourceOptions):
    """What to read, and how to compile it."""

    target: Annotated[str, Option(metavar="NAME|FILE", help="See `tilewright targets`.")] = "host"
    threads: Annotated[int, Option(metavar="N", help="Threads for one run.")] = 1
    quantize: Annotated[str | None, Option(metavar="int8|fx8|fx16|fx32", help="Compute in integers.")] = None
    calibration: Annotated[str | None, Option(metavar="FILE", help="Samples for --quantize.")] = None
    calibration_method: CalibrationMethod = None
    precision: Precisions = None
    min_snr: MinSnr = None
    max_ram: Annotated[str | None, Option(metavar="SIZE", help="The most RAM to use, such as 256KiB.")] = None
    schedule: Annotated[
        str,
        Option(
            "--schedule",
            "--mapping",
            metavar="auto|none|blocks|STEPS|FILE",
            help="How to order the loops: steps, or a saved mapping.",
        ),
    ] = "auto"
    float_mode: FloatModeName = None
    tune: Annotated[float | None, Option(metavar="SECONDS", help="Time the best candidates for each layer.")] = None
    tuning: Annotated[str | None, Option(metavar="FILE", help="The record of --tune, if not MODEL.tuning.json.")] = None
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Names the C++ files and functions.")] = None
    cxx: Annotated[str | None, Option(metavar="PROGRAM", help="Build with this compiler, not the bundled one.")] = None
    dump_ir: Annotated[str | None, Option(metavar="DIR", help="Write the result of every pass here.")] = None

    @property
    def sources(self) -> list[str | None]:
        return [*super().sources, self.target, self.calibration, self.schedule, self.tuning]

    @property
    def ram_bytes(self) -> int | None:
        from tilewright.hardware.units import parse_size

        try:
            return None if self.max_ram is None else parse_size(self.max_ram)
        except TilewrightError as error:
            raise TilewrightError([dataclasses.replace(x, where="--max-ram") for x in error.problems]) from None

    def compile(self, inputs: Mapping[str, Any] | None = None) -> CompiledModel:
        from tilewright.api.compiler import compile

        return compile(**self._arguments(inputs))

    def request(self) -> Request:
        """Checks every option as `compile` does, and compiles nothing."""
        from tilewright.api.request import checked_request

        return checked_request(self._arguments(None))

    def _arguments(self, inputs: Mapping[str, Any] | None) -> dict[str, Any]:
        """Returns the arguments of `tilewright.compile`."""
        from tilewright.frontend.nest import example_inputs

        if self.kind is Kind.NEST:
            inputs = {**example_inputs(self.shapes, self.dtypes), **(inputs or {})}
        same = "target consts threads quantize calibration schedule float_mode shapes dims calibration_method"
        return {
            **{name: getattr(self, name) for name in (*same.split(), "tune", "tuning", "name", "cxx", "dump_ir")},
            "source": self.model,
            "inputs": inputs,
            "max_ram": self.ram_bytes,
            "custom_ops": self.operators,
            "precisions": assignments("--precision", self.precision, "conv1=fx16", str),
            "min_snr_db": self.min_snr,
        }


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Makes the fields of a command's first parameter, `SourceOptions` or `ModelOptions`, options of the command."""
    first, *own = inspect.signature(command, eval_str=True).parameters.values()
    shared = inspect.signature(first.annotation, eval_str=True).parameters.values()
    hints = typing.get_type_hints(first.annotation, include_extras=True)
    model, *rest = (parameter.replace(annotation=hints[parameter.name]) for parameter in shared)
    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in (model, *own, *rest)]

    def run(**arguments: Any) -> None:
        options = first.annotation(**{x.name: arguments.pop(x.name) for x in dataclasses.fields(first.annotation)})
        command(options, **arguments)

    run.__doc__, run.__annotations__ = command.__doc__, {x.name: x.annotation for x in parameters}
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    return run
