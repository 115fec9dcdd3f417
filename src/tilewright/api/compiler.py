"""`tilewright.compile`: checks its arguments, reads the source, and runs the pipeline."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

import tilewright
from tilewright.api import mapped
from tilewright.api.arrays import as_array
from tilewright.api.model import CompiledModel
from tilewright.api.tuning import record_path, tuned_model
from tilewright.codegen.interface import Interface, Port
from tilewright.codegen.spelling import RESERVED, cpp_name
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import Shape
from tilewright.core.names import Namer, identifier
from tilewright.frontend.custom import CustomOp, custom_importers
from tilewright.frontend.nest import NestSource, import_nest, is_nest_path, load_nest
from tilewright.frontend.onnx.importer import import_model
from tilewright.graph.nodes import Graph
from tilewright.hardware.load import load_target
from tilewright.hardware.target import Target
from tilewright.hardware.units import format_size
from tilewright.lower.allocate import workspace_of
from tilewright.pipeline import Compilation, Options, compile_function, compile_graph
from tilewright.plan.mapped import SavedMapping
from tilewright.quantize.options import QuantizeOptions
from tilewright.quantize.samples import Calibration
from tilewright.schedule.slicing.options import Slicing, parse_slicing
from tilewright.toolchain.files import write_atomically
from tilewright.tree.nodes import FloatMode, Function

MAX_THREADS = 256
# A model of one of these names would hide a file of its own project, or a system header.
_TAKEN_FILES = (
    "main tilewright alloca endian features limits math pthread sched stdarg stddef stdint stdio stdlib string time"
)


def compile(
    source: Any,
    target: str | os.PathLike[str] | Target = "host",
    inputs: Mapping[str, Any] | None = None,
    consts: Mapping[str, Any] | None = None,
    threads: int = 1,
    quantize: str | None = None,
    calibration: Calibration | None = None,
    max_ram: int | None = None,
    schedule: Any = "auto",
    float_mode: FloatMode | None = None,
    *,
    shapes: Mapping[str, Shape] | None = None,
    dims: Mapping[str, int] | None = None,
    custom_ops: Sequence[CustomOp] = (),
    calibration_method: str | None = None,
    precisions: Mapping[str, str] | None = None,
    min_snr_db: float | None = None,
    tune: float | None = None,
    tuning: str | os.PathLike[str] | None = None,
    name: str | None = None,
    cxx: str | None = None,
    dump_ir: str | os.PathLike[str] | None = None,
) -> CompiledModel:
    """Compiles an ONNX model (a path or a `ModelProto`) or a Python function that holds a loop nest.

    `docs/python.md` describes the arguments. Bad input raises `TilewrightError`.
    """
    inputs, consts = _mapping("inputs", inputs), _mapping("consts", consts)
    if isinstance(source, str | os.PathLike) and is_nest_path(os.fspath(source)):
        source = load_nest(os.fspath(source))
    is_nest = callable(source) or isinstance(source, NestSource)
    options = Options(
        _buildable(target),
        _count("threads", threads, MAX_THREADS),
        _choice("float_mode", float_mode or ("exact" if is_nest else "fast"), get_args(FloatMode)),
        _schedule(schedule, is_nest),
        QuantizeOptions.requested(quantize, calibration, calibration_method, precisions, min_snr_db),
        calibration,
        None if max_ram is None else _count("max_ram", max_ram, 1 << 62),
        None if dump_ir is None else _dumper(Path(dump_ir)),
        verify=bool(os.environ.get("TILEWRIGHT_VERIFY")),
    )
    if (tune is not None or tuning is not None) and (is_nest or mapped.is_yaml(source) or options.schedule != "auto"):
        raise TilewrightError("only an ONNX model with the automatic schedule can be tuned", remedy="Leave out --tune.")
    name = _checked_name(name) if name is not None else _default_name(source)
    if mapped.is_yaml(source) or (is_nest and isinstance(options.schedule, SavedMapping)):
        if quantize:
            raise TilewrightError("only an ONNX model can be quantized", remedy="Give the workload integer types.")
        how, overwritten = (options.schedule, options.target, options.threads), set[str]()
        if is_nest:
            function = mapped.nest_function(import_nest(source, inputs, consts, options.float_mode), *how)
        else:
            function, overwritten = mapped.file_function(source, _mapping("dims", dims), *how, options.float_mode)
        return from_function(function, replace(options, schedule="none"), name, cxx, consts, overwritten)
    if is_nest:
        if quantize:
            raise TilewrightError("a loop nest cannot be quantized", remedy="Write it with integer arrays instead.")
        return from_function(import_nest(source, inputs, consts, options.float_mode), options, name, cxx, consts)
    pinned = {key: as_array(key, value).shape for key, value in inputs.items() if key not in consts}
    graph = import_model(
        source,
        shapes={**pinned, **_mapping("shapes", shapes)},
        dims=_mapping("dims", dims),
        consts=consts,
        custom=custom_importers(custom_ops),
    )
    record = record_path(source, tuning, tune)
    if record is None:
        return from_graph(graph, options, name, cxx, consts)
    # Tuning compiles several times, and an iterator of samples can be read only once.
    options = replace(options, calibration=list(calibration) if isinstance(calibration, Iterator) else calibration)
    return tuned_model(lambda x: from_graph(graph, replace(options, tuned=x), name, cxx, consts), record, tune, inputs)


def from_graph(
    graph: Graph, options: Options, name: str = "model", cxx: str | None = None, frozen: Mapping[str, Any] | None = None
) -> CompiledModel:
    compilation = compile_graph(graph, options)
    outputs = graph.output_names or tuple(map(Namer(), (value.name or "output" for value in graph.outputs)))
    interface = _interface(compilation, options, name, [*(value.name for value in graph.inputs), *outputs])
    return CompiledModel(compilation, interface, options, cxx, frozen or {})


def from_function(
    function: Function,
    options: Options,
    name: str = "model",
    cxx: str | None = None,
    frozen: Mapping[str, Any] | None = None,
    overwritten: Collection[str] = (),
) -> CompiledModel:
    declared = {buffer.name: buffer for buffer in function.parameters}
    constants = {key: np.asarray(x, declared[key].dtype.numpy) for key, x in (frozen or {}).items() if key in declared}
    compilation = compile_function(function, constants, options, overwritten)
    program = compilation.program
    names = [*program.inputs, *(compilation.updates.get(output, output) for output in program.outputs)]
    return CompiledModel(compilation, _interface(compilation, options, name, names), options, cxx, frozen or {})


def _interface(compilation: Compilation, options: Options, name: str, port_names: Sequence[str]) -> Interface:
    program = compilation.program
    buffers, namer = {buffer.name: buffer for buffer in program.entry.parameters}, Namer(RESERVED)
    ports = [
        Port(text, x, namer(cpp_name(x)), buffers[x].dtype, buffers[x].shape, compilation.updates.get(x, ""))
        for text, x in zip(port_names, program.inputs + program.outputs, strict=True)
    ]
    workspace = workspace_of(program)
    needed = workspace.bytes
    if options.max_ram is not None and needed > options.max_ram:
        what = (
            f"the model needs {format_size(needed)} of RAM ({needed} bytes), over the limit of {options.max_ram} bytes"
        )
        raise TilewrightError(what, remedy="Raise --max-ram, quantize the model, or give it a smaller input.")
    threads = f"{options.threads} threads" if options.threads > 1 else "one thread"
    banner = f"{name}, compiled by Tilewright {tilewright.__version__} for {options.target.name} and {threads}."
    inputs, outputs = tuple(ports[: len(program.inputs)]), tuple(ports[len(program.inputs) :])
    exact, copies = options.float_mode == "exact", options.target.toolchain.copies if options.target.toolchain else None
    return Interface(name, banner, inputs, outputs, needed, exact, workspace.scratchpad_bytes, copies)


def _schedule(schedule: Any, is_nest: bool) -> Any:
    """A name, slicing options, a saved mapping, or the steps for a loop nest."""
    if isinstance(schedule, str) and not mapped.is_yaml(schedule) and not (is_nest and "(" in schedule):
        return parse_slicing(schedule) or _choice("schedule", schedule, ("auto", "none", "blocks"))
    chosen = mapped.with_saved_mapping(schedule)
    if not (is_nest or isinstance(chosen, SavedMapping | Slicing)):
        what = f"the schedule {chosen!r} is not one for an ONNX model"
        raise TilewrightError(what, remedy="Give auto, none, blocks, or a mapping that `tilewright map` saved.")
    return chosen


def _buildable(target: Any) -> Target:
    if not isinstance(target, str | os.PathLike | Target):
        raise TilewrightError(
            f"target is {type(target).__name__}", remedy="Give a target's name or the path of its file."
        )
    loaded = load_target(target)
    if loaded.toolchain is None:
        what = f"the target {loaded.name} has no toolchain, so it can be simulated but not compiled for"
        raise TilewrightError(what, remedy="Use `tilewright map`, or choose another --target.", docs="docs/targets.md")
    return loaded


def _mapping(argument: str, value: Any) -> Mapping[str, Any]:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise TilewrightError(f"{argument} is not a dict with names as its keys", remedy='Pass {"name": value}.')
    return value or {}


def _count(argument: str, value: Any, limit: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise TilewrightError(f"{argument} is {value!r}", remedy="Give a whole number, 1 or more.")
    if value > limit:
        raise TilewrightError(f"{argument} is {value}, over the limit of {limit}")
    return int(value)


def _choice(argument: str, value: Any, choices: Sequence[str]) -> Any:
    if value not in choices:
        raise TilewrightError(f"{argument} is {value!r}", remedy=suggest(str(value), choices))
    return value


def _default_name(source: Any) -> str:
    stem = Path(source).stem if isinstance(source, str | os.PathLike) else ""
    stem = (
        source.name
        if isinstance(source, NestSource)
        else getattr(source, "__name__", stem)
        if callable(source)
        else stem
    )
    name = identifier(stem, "model")
    return f"{name}_model" if name.lower() in _TAKEN_FILES.split() else name


def _checked_name(name: str) -> str:
    if (
        not isinstance(name, str)
        or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name)
        or name != _default_name(f"{name}.onnx")
    ):
        remedy = (
            f"Use letters, digits and single underscores, such as {_default_name(f'{identifier(str(name))}.onnx')!r}."
        )
        raise TilewrightError(f"the name {name!r} cannot name a C++ library", remedy=remedy)
    return name


def _dumper(folder: Path) -> Callable[[str, str], None]:
    numbers = itertools.count()

    def dump(name: str, text: str) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TilewrightError(f"cannot be made: {error.strerror}", folder, "Give --dump-ir a folder.") from None
        write_atomically(folder / f"{next(numbers):02}-{name}.txt", text.encode(errors="replace"))

    return dump
