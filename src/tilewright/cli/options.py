"""The options that commands share, and how they become a compiled model."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tilewright.api.sources import Kind, kind_of, refuse_inapplicable
from tilewright.cli.values import assignments, macro_values, parse_extent, parse_literal, parse_shape, quantity
from tilewright.core.diagnostics import TilewrightError

if TYPE_CHECKING:
    from tilewright.api.model import CompiledModel
    from tilewright.api.request import Request
    from tilewright.api.samples import Runs
    from tilewright.frontend.custom import CustomOp

Repeated = list[str] | None
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
CalibrationMethod = Annotated[
    str | None, Option(metavar="least-error|percentile|min-max", help="How 8-bit ranges are chosen.")
]
Precisions = Annotated[Repeated, Option(metavar="LAYER=fx16", help="Another format for a layer; * is any text.")]
MinSnr = Annotated[float | None, Option(metavar="DB", help="Widen layers until the outputs have this signal to noise.")]
IntegerIo = Annotated[bool, Option("--integer-io", help="Take and give integers instead of floats.")]
Defines = Annotated[
    Repeated,
    Option("--define", "-D", metavar="NAME[=VALUE]", help="A macro for a C file, or a Timeloop template's variable."),
]
IncludeDirs = Annotated[Repeated, Option("--include", "-I", metavar="DIR", help="A folder of C headers.")]
InputFiles = Annotated[
    Repeated, Option("--input", metavar="[NAME=]FILE", help="Samples: an .npz, .npy or ONNX .pb file, or a folder.")
]


class PinOptions:
    """Parses the options that pin sizes, values and types."""

    shape: Repeated
    dim: Repeated
    const: Repeated
    dtype: Repeated
    define: Repeated
    include: Repeated

    @property
    def preprocessor(self) -> dict[str, Any]:
        return {"defines": macro_values(self.define), "include_dirs": self.include or ()}

    @property
    def shapes(self) -> dict[str, tuple[Any, ...]]:
        return assignments("--shape", self.shape, "input=1x3x224x224", parse_shape)

    @property
    def dims(self) -> dict[str, Any]:
        return assignments("--dim", self.dim, "batch=1 or --dim tokens=1..512", parse_extent)

    @property
    def consts(self) -> dict[str, Any]:
        return assignments("--const", self.const, "sr=16000", parse_literal)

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
        Repeated, Option(metavar="NAME=1x3x224x224", help="Pin an input's shape. An extent may be a range: 32..960.")
    ] = None
    dim: Annotated[Repeated, Option(metavar="NAME=N|LOW..HIGH", help="Pin a named dimension, or give it a range.")] = (
        None
    )
    const: Annotated[Repeated, Option(metavar="NAME=VALUE", help="Freeze an input to a value.")] = None
    dtype: Annotated[Repeated, Option(metavar="NAME=TYPE", help="An argument's type in a loop nest.")] = None
    custom_ops: Annotated[Repeated, Option(metavar="FILE.py", help="Run this file for its operators.")] = None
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
        Repeated,
        Option(metavar="NAME|FILE", help="See `tilewright targets`. Repeat it for a library that chooses at run time."),
    ] = None
    typical: Annotated[Repeated, Option(metavar="NAME=N", help="The size within a range to be fastest at.")] = None
    state: Annotated[
        Repeated, Option(metavar="INPUT=OUTPUT|auto", help="Keep this output as that input of the next run.")
    ] = None
    last_row: Annotated[Repeated, Option(metavar="OUTPUT", help="Compute only its last row.")] = None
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
        str | None, Option(metavar="double|single", help="double gives TFLite Micro's bits. single is cheaper.")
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
    float_mode: Annotated[
        str | None,
        Option(
            metavar="exact|fused|fast|fastest",
            help="What may change a float result. fastest also allows large Winograd patches everywhere, "
            "and is never the default.",
        ),
    ] = None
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

    def compile(self, inputs: Mapping[str, Any] | None = None) -> CompiledModel:
        from tilewright.api.compiler import compile

        return compile(**self._arguments(inputs))

    def request(self) -> Request:
        """Checks every option as `compile` does, and compiles nothing."""
        from tilewright.api.request import checked_request

        return checked_request(self._arguments(None))

    def _nest_examples(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        from tilewright.frontend.nest import example_inputs

        without_values = {name: shape for name, shape in self.shapes.items() if name not in inputs}
        examples: dict[str, Any] = example_inputs(without_values, self.dtypes)
        for name in self.dtypes.keys() & inputs.keys():
            if (given := inputs[name].dtype.name) != examples[name].dtype.name:
                what = f"the values of {name!r} are {given}, not {examples[name].dtype.name}"
                raise TilewrightError(what, "--dtype", "Leave it out, or save them in that type.")
        return {**examples, **inputs}

    def _arguments(self, inputs: Mapping[str, Any] | None) -> dict[str, Any]:
        """Returns the arguments of `tilewright.compile`. Most options are passed on under their own names."""
        from tilewright.api.compiler import compile
        from tilewright.hardware.units import parse_size

        return {
            **{name: getattr(self, name, None) for name in inspect.signature(compile).parameters},
            **self.preprocessor,
            "source": self.model,
            "target": self.target or "host",
            "inputs": self._nest_examples(inputs or {}) if self.kind is Kind.NEST else inputs,
            "state": self.pairs,
            "typical": assignments("--typical", self.typical, "tokens=32", int),
            "max_ram": quantity("--max-ram", self.max_ram, parse_size),
            "custom_ops": self.operators,
            "precisions": assignments("--precision", self.precision, "conv1=fx16", str),
            "min_snr_db": self.min_snr,
        }


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Makes the fields of a command's first parameter, which is a dataclass, options of the command."""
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
