"""The options that commands share, and how they become a compiled model."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import os
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tilewright.api.sources import Kind, kind_of, refuse_inapplicable
from tilewright.core.diagnostics import TilewrightError

if TYPE_CHECKING:
    from tilewright.api.model import CompiledModel
    from tilewright.api.request import Request
    from tilewright.api.samples import Runs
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
IntegerIo = Annotated[bool, Option("--integer-io", help="Take and give integers instead of floats.")]
FloatModeName = Annotated[
    str | None,
    Option(
        "--float-mode",
        metavar="exact|fused|fast|fastest",
        help="What may change a float result. fastest also allows large Winograd patches everywhere, "
        "and is never the default.",
    ),
]
Defines = Annotated[
    list[str] | None,
    Option(
        "--define", "-D", metavar="NAME[=VALUE]", help="A macro for a C file, or a variable of a Timeloop template."
    ),
]
IncludeDirs = Annotated[list[str] | None, Option("--include", "-I", metavar="DIR", help="A folder of C headers.")]
InputFiles = Annotated[
    list[str] | None,
    Option("--input", metavar="[NAME=]FILE", help="Samples: an .npz, .npy or ONNX .pb file, or a folder."),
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


def macro_values(texts: Sequence[str] | None) -> dict[str, str | None]:
    """As for a C compiler, the last `-D` of a name counts."""
    return {name: value if sign else None for name, sign, value in (text.partition("=") for text in texts or ())}


def files_read(sources: Iterable[FilePath | None]) -> Iterator[FilePath]:
    """A source may be written NAME=FILE or FILE:function, be a folder, or have its weights in other files."""
    from tilewright.api.declared import external_files
    from tilewright.samples.files import sample_files

    for text in map(str, filter(None, sources)):
        after_names = (text[sign.end() :] for sign in re.finditer("=", text))
        for path in filter(os.path.exists, (text, *after_names, text.rpartition(":")[0])):
            yield from sample_files(Path(path))
            if os.path.isfile(path) and kind_of(path, otherwise=Kind.WORKLOAD) is Kind.ONNX:
                yield from filter(os.path.exists, [*external_files(path), Path(path).with_suffix(".tuning.json")])


def check_destinations(destinations: Iterable[FilePath | None], sources: Sequence[FilePath | None]) -> None:
    """Comes before the long work, and keeps a command from overwriting a file that it reads."""
    taken = set()
    for path in (x for x in destinations if x is not None):
        if os.path.isdir(path or ".") or not os.path.isdir(os.path.dirname(path) or "."):
            raise TilewrightError("is not a file in an existing folder", path, "Give the name of the file to write.")
        if os.path.exists(path) and any(os.path.samefile(path, source) for source in files_read(sources)):
            raise TilewrightError(
                "this is one of the inputs, or a part of one", path, "Choose another name for the output."
            )
        if os.path.realpath(path) in taken:
            raise TilewrightError("this is named for two outputs", path, "Choose another name for one.")
        taken.add(os.path.realpath(path))


def _pin(text: str) -> Any:
    """A number, or a range such as 1..512 as a pair."""
    ends = tuple(map(int, re.split(r"\.{2,3}|\u2026", text)))
    if len(ends) > 2:
        raise ValueError
    return ends if len(ends) == 2 else ends[0]


def _shape(text: str) -> tuple[Any, ...]:
    bare = text.strip("[]() ").lower()
    if "-" in bare:
        raise ValueError
    return () if bare in ("", "scalar") else tuple(map(_pin, re.split(r"[x,\u00d7]", bare.rstrip(","))))


def _value(text: str) -> Any:
    return text.lower() == "true" if text.lower() in ("true", "false") else ast.literal_eval(text)


class PinOptions:
    """Parses the options that pin sizes, values and types."""

    shape: list[str] | None
    dim: list[str] | None
    const: list[str] | None
    dtype: list[str] | None
    define: list[str] | None
    include: list[str] | None

    @property
    def preprocessor(self) -> dict[str, Any]:
        return {"defines": macro_values(self.define), "include_dirs": self.include or ()}

    @property
    def shapes(self) -> dict[str, tuple[Any, ...]]:
        return assignments("--shape", self.shape, "input=1x3x224x224", _shape)

    @property
    def dims(self) -> dict[str, Any]:
        return assignments("--dim", self.dim, "batch=1 or --dim tokens=1..512", _pin)

    @property
    def consts(self) -> dict[str, Any]:
        return assignments("--const", self.const, "sr=16000", _value)

    @property
    def dtypes(self) -> dict[str, str]:
        return assignments("--dtype", self.dtype, "A=float64", str)


@dataclass(frozen=True)
class SourceOptions(PinOptions):
    """What to read."""

    model: Annotated[
        str, Argument(metavar="MODEL", help="An .onnx or .tflite file, file.py:function, file.c, or a .yaml workload.")
    ]
    shape: Annotated[
        list[str] | None,
        Option(metavar="NAME=1x3x224x224", help="Pin an input's shape. An extent may be a range: 32..960."),
    ] = None
    dim: Annotated[
        list[str] | None, Option(metavar="NAME=N|LOW..HIGH", help="Pin a named dimension, or give it a range.")
    ] = None
    const: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Freeze an input to a value.")] = None
    dtype: Annotated[list[str] | None, Option(metavar="NAME=TYPE", help="An argument's type in a loop nest.")] = None
    custom_ops: Annotated[list[str] | None, Option(metavar="FILE.py", help="Run this file for its operators.")] = None
    define: Defines = None
    include: IncludeDirs = None

    def __post_init__(self) -> None:
        given = {"shapes": self.shape, "dims": self.dim, "dtypes": self.dtype, "custom_ops": self.custom_ops}
        refuse_inapplicable(self.kind, given | self.preprocessor)

    @property
    def kind(self) -> Kind:
        return kind_of(self.model)

    @property
    def sources(self) -> list[str | None]:
        """The options that may name a file to read, and the files that those bring in."""
        from tilewright.api.declared import external_files

        files = [*(self.custom_ops or ()), *(op.source for op in self.operators if not isinstance(op.source, str))]
        # A model need not end in .onnx.
        if os.path.isfile(self.model) and self.kind is not kind_of(self.model, otherwise=Kind.WORKLOAD):
            files += external_files(self.model)
        return [self.model, *map(os.fspath, files)]

    @functools.cached_property
    def operators(self) -> list[CustomOp]:
        from tilewright.frontend.custom import load_custom_ops

        return [op for path in self.custom_ops or () for op in load_custom_ops(path)]

    @property
    def pairs(self) -> dict[str, str] | str:
        """The inputs that are state, with their outputs."""
        return {}

    def runs(self, files: Sequence[str]) -> Runs:
        """Reads the files of `--input`."""
        from tilewright.api.declared import declared_inputs, without_state
        from tilewright.api.samples import read_runs

        declared = declared_inputs(self.model, self.shapes, self.dims, self.consts, **self.preprocessor)
        declared = without_state(declared, self.model, self.pairs if self.kind is Kind.ONNX else {})
        if not files and (needed := declared.required):
            remedy = "Pass --input FILE.npz. `validate` and `bench` can make up random inputs."
            raise TilewrightError(f"there are no values for {', '.join(map(repr, needed))}", remedy=remedy)
        return read_runs(files, declared)


@dataclass(frozen=True)
class ModelOptions(SourceOptions):
    """What to read, and how to compile it."""

    target: Annotated[
        list[str] | None,
        Option(metavar="NAME|FILE", help="See `tilewright targets`. Repeat it for a library that chooses at run time."),
    ] = None
    typical: Annotated[list[str] | None, Option(metavar="NAME=N", help="The size within a range to be fastest at.")] = (
        None
    )
    state: Annotated[
        list[str] | None, Option(metavar="INPUT=OUTPUT|auto", help="Keep this output as that input of the next run.")
    ] = None
    last_row: Annotated[list[str] | None, Option(metavar="OUTPUT", help="Compute only its last row.")] = None
    weights: Annotated[str | None, Option(metavar="f16|bf16|int8|int4", help="Compress the matrices of weights.")] = (
        None
    )
    threads: Annotated[int, Option(metavar="N", help="Threads for one run.")] = 1
    quantize: Annotated[
        str | None, Option(metavar="int8|fx8|fx16|fx32|bf16", help="Compute in integers, or bfloat16.")
    ] = None
    calibration: Annotated[str | None, Option(metavar="FILE", help="Samples for --quantize, as for --input.")] = None
    calibration_method: CalibrationMethod = None
    precision: Precisions = None
    min_snr: MinSnr = None
    integer_io: IntegerIo = False
    rounding: Annotated[
        str | None,
        Option(metavar="double|single", help="double gives TFLite Micro's bits. single is cheaper."),
    ] = None
    max_ram: Annotated[str | None, Option(metavar="SIZE", help="The most RAM to use, such as 256KiB.")] = None
    schedule: Annotated[
        str,
        Option(
            "--schedule",
            "--mapping",
            metavar="auto|none|blocks|FILE|STEPS",
            help="How to order the loops: a .schedule file that compile wrote, a saved mapping, or steps.",
        ),
    ] = "auto"
    float_mode: FloatModeName = None
    tune: Annotated[float | None, Option(metavar="SECONDS", help="Time the best candidates for each layer.")] = None
    tuning: Annotated[str | None, Option(metavar="FILE", help="The record of --tune, if not MODEL.tuning.json.")] = None
    external_weights: Annotated[
        bool | None,
        Option(
            "--external-weights/--link-weights", help="Give the weights at run time. The default near 2 GiB and above."
        ),
    ] = None
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Names the C++ files and functions.")] = None
    cxx: Annotated[str | None, Option(metavar="PROGRAM", help="Build with this compiler, not the bundled one.")] = None
    dump_ir: Annotated[str | None, Option(metavar="DIR", help="Write the result of every pass here.")] = None

    @property
    def sources(self) -> list[str | None]:
        return [*super().sources, *(self.target or ()), self.calibration, self.schedule, self.tuning]

    @property
    def pairs(self) -> dict[str, str] | str:
        return "auto" if self.state == ["auto"] else assignments("--state", self.state, "h=h_out, or --state auto", str)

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

    def _nest_examples(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        from tilewright.frontend.nest import example_inputs

        examples: dict[str, Any] = example_inputs(
            {k: v for k, v in self.shapes.items() if k not in inputs}, self.dtypes
        )
        for name in self.dtypes.keys() & inputs.keys():
            if (given := inputs[name].dtype.name) != examples[name].dtype.name:
                what = f"the values of {name!r} are {given}, not {examples[name].dtype.name}"
                raise TilewrightError(what, "--dtype", "Leave it out, or save them in that type.")
        return {**examples, **inputs}

    def _arguments(self, inputs: Mapping[str, Any] | None) -> dict[str, Any]:
        """Returns the arguments of `tilewright.compile`."""
        if self.kind is Kind.NEST:
            inputs = self._nest_examples(inputs or {})
        same = "consts threads quantize calibration schedule float_mode shapes dims calibration_method"
        return {
            **{name: getattr(self, name) for name in (*same.split(), "tune", "tuning", "name", "cxx", "dump_ir")},
            **self.preprocessor,
            "source": self.model,
            "target": self.target or "host",
            "inputs": inputs,
            "external_weights": self.external_weights,
            "state": self.pairs,
            "last_row": self.last_row,
            "weights": self.weights,
            "typical": assignments("--typical", self.typical, "tokens=32", int),
            "max_ram": self.ram_bytes,
            "custom_ops": self.operators,
            "precisions": assignments("--precision", self.precision, "conv1=fx16", str),
            "min_snr_db": self.min_snr,
            "integer_io": self.integer_io,
            "rounding": self.rounding,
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
