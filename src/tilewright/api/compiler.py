"""`tilewright.compile`: reads each kind of source, and runs the pipeline on it."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

import tilewright
from tilewright.api import mapped
from tilewright.api.arrays import as_array, conform
from tilewright.api.defaults import Defaults
from tilewright.api.gpu import GpuModel
from tilewright.api.graphs import import_graph, with_requested_ports
from tilewright.api.model import CompiledModel
from tilewright.api.nest_arguments import NestArguments
from tilewright.api.request import Request, checked_request
from tilewright.api.session import state_memory
from tilewright.api.sizes import outside_range, sizing_of
from tilewright.api.sources import MODELS, Kind
from tilewright.api.tuning import record_path, tuned_model
from tilewright.api.weights import has_external_weights
from tilewright.codegen.cuda.project import cuda_interface
from tilewright.codegen.interface import STATE_NAMES, Interface, Port
from tilewright.codegen.sizes import OWN_NAMES, Sizing
from tilewright.codegen.spelling import RESERVED, cpp_name
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import Array, format_shape
from tilewright.core.names import Namer
from tilewright.core.packages import explaining_missing_packages
from tilewright.frontend.custom import CustomOp
from tilewright.frontend.mapping.from_nest import nest_workload
from tilewright.frontend.nest import example_inputs, import_with_ports
from tilewright.frontend.onnx.inputs import Pin, declared_shape, format_pins, is_range
from tilewright.frontend.onnx.node import RunTimeShape
from tilewright.frontend.onnx.reader import read_model
from tilewright.frontend.tflite.registry import Rounding
from tilewright.graph.nodes import Graph
from tilewright.hardware.families import Named
from tilewright.hardware.units import format_size
from tilewright.kernel.workload import Workload
from tilewright.lower.allocate import workspace_of
from tilewright.lower.size_classes import size_classes
from tilewright.pipeline import Compilation, Options, compile_function, compile_graph, compile_workload
from tilewright.plan.mapped import is_mapped
from tilewright.quantize.samples import Calibration
from tilewright.quantize.weights import WeightFormat
from tilewright.tree.nodes import FloatMode, Function


def compile(
    source: Any,
    target: Named | Sequence[Named] = "host",
    inputs: Mapping[str, Any] | None = None,
    consts: Mapping[str, Any] | None = None,
    threads: int = 1,
    quantize: str | None = None,
    calibration: Calibration | None = None,
    max_ram: int | None = None,
    schedule: Any = "auto",
    float_mode: FloatMode | None = None,
    *,
    shapes: Mapping[str, Sequence[Pin]] | None = None,
    dims: Mapping[str, Pin] | None = None,
    typical: Mapping[str, int] | None = None,
    state: Mapping[str, str] | Literal["auto"] | None = None,
    last_row: str | Sequence[str] | None = None,
    weights: WeightFormat | None = None,
    custom_ops: Sequence[CustomOp] = (),
    calibration_method: str | None = None,
    precisions: Mapping[str, str] | None = None,
    min_snr_db: float | None = None,
    integer_io: bool | None = None,
    rounding: Rounding | None = None,
    tune: float | None = None,
    tuning: str | os.PathLike[str] | None = None,
    external_weights: bool | None = None,
    defines: Mapping[str, object] | None = None,
    include_dirs: Sequence[str | os.PathLike[str]] = (),
    name: str | None = None,
    cxx: str | None = None,
    dump_ir: str | os.PathLike[str] | None = None,
) -> CompiledModel:
    """Compiles an ONNX model (a path or a `ModelProto`), a .tflite file, a loop nest in Python or C, or a workload.

    Bad input raises `TilewrightError`, and so does an argument that does not apply to the source.
    """
    return compile_request(checked_request(dict(locals())))


@explaining_missing_packages()
def compile_request(request: Request) -> CompiledModel:
    return _COMPILERS[request.kind](request)


def _compile_model(request: Request) -> CompiledModel:
    graph, frozen = _import(request)
    graph = with_requested_ports(graph, request)
    options, record = request.options, record_path(request.source, request.tuning, request.tune)
    if record is not None and isinstance(options.calibration, Iterator):
        # Tuning compiles several times, and an iterator of samples can be read only once.
        options = replace(options, calibration=list(options.calibration))

    def build(tuned: Mapping[str, Any] | None) -> CompiledModel:
        chosen = replace(options, tuned=tuned)
        # Only tuning needs the graph again.
        return from_graph(whole[0] if record else whole.pop(), chosen, request.name, request.cxx, request.consts)

    def recompile(given: Mapping[str, Array]) -> CompiledModel:
        if options.quantize:
            what = "was frozen to its default when the model was quantized"
            remedy = "To keep it an input, give it in `inputs` and in the calibration samples."
            raise TilewrightError(what, f"input {next(iter(given), '')!r}", remedy)
        inputs = {name: value for name, value in request.inputs.items() if name not in defaults}
        shapes = {name: shape for name, shape in request.shapes.items() if name not in defaults}
        plain = replace(options, dump=None)
        return _compile_model(replace(request, inputs={**inputs, **given}, shapes=shapes, options=plain, tune=None))

    defaults = {x.name: x.constant for x in graph.defaults if x.constant is not None and x.name not in request.consts}
    examples = {name: value for name, value in request.inputs.items() if name not in frozen}
    whole, graph = [graph], _ports_of(graph)
    model = build(None) if record is None else tuned_model(build, record, request.tune, examples)
    if defaults:
        kept = {value.name: value.shape for value in graph.inputs if value.name in defaults}
        model.defaults = Defaults(defaults, frozen, kept, recompile)
    return model


def _import(request: Request) -> tuple[Graph, dict[str, Array]]:
    """Also returns the examples that were frozen: those of inputs that have a default and decide a shape."""
    request = replace(request, source=read_model(request.source)) if request.kind is Kind.ONNX else request
    request = replace(request, shapes=_pinned_shapes(request))
    frozen: dict[str, Array] = {}
    while True:
        try:
            return import_graph(replace(request, consts={**request.consts, **frozen})), frozen
        except TilewrightError as error:
            names = {name for problem in error.problems if isinstance(problem, RunTimeShape) for name in problem.inputs}
            if names := (names & request.inputs.keys()) - frozen.keys():
                names &= {tensor.name for tensor in read_model(request.source)[0].graph.initializer}
            if not names:
                raise
            frozen |= {name: as_array(name, request.inputs[name]).copy() for name in names}


def _compile_nest(request: Request) -> CompiledModel:
    options = request.options
    without_example = {name: shape for name, shape in _pinned_shapes(request).items() if name not in request.inputs}
    examples = {**example_inputs(without_example), **request.inputs}
    found = import_with_ports(request.source, examples, request.consts, options.float_mode)
    workload = nest_workload(found.function) if is_mapped(options.schedule) else None
    nest = NestArguments(request.source, examples, request.consts, options.float_mode, found.complex_ports)
    frozen = {**nest.as_ports(request.consts), **found.tables}
    return from_function(found.function, options, request.name, request.cxx, frozen, found.results, nest, workload)


def _compile_c(request: Request) -> CompiledModel:
    from tilewright.api.c_nests import CArguments, c_sizes  # These import islpy.
    from tilewright.frontend.c.fixed import fixed_nest

    pins, ranged = c_sizes(request.dims, request.typical)
    if ranged and is_mapped(request.options.schedule):
        raise TilewrightError("a mapping is for one size, not for a range", "--dim", "Give one size.")
    consts, options = {**pins, **request.consts}, request.options
    nest = fixed_nest(request.source, request.inputs, consts, _pinned_shapes(request), ranged)
    workload = nest_workload(nest.function) if is_mapped(options.schedule) else None
    frozen, arguments = {**nest.pins, **consts}, CArguments(nest)
    model = from_function(nest.function, options, request.name, request.cxx, frozen, nest.results, arguments, workload)
    inputs, outputs = (
        tuple(replace(port, shape=nest.shapes.get(port.name, port.shape)) for port in ports)
        for ports in (model.interface.inputs, model.interface.outputs)
    )
    sizing = Sizing(nest.sizes, (), size_classes(model.compilation.program, ())) if nest.sizes else Sizing()
    interface = replace(model.interface, inputs=inputs, outputs=outputs, sizes=sizing)
    return type(model)(model.compilation, interface, options, request.cxx, frozen, arguments)


def _compile_workload(request: Request) -> CompiledModel:
    workload, schedule = mapped.file_workload(request.source, request.dims, request.options.schedule)
    function, overwritten = mapped.file_signature(workload), set(workload.outputs) - workload.updated.keys()
    # The file settles every shape and type, so the arrays that are given must agree with it.
    ports = {
        x.name: Port(x.name, x.name, x.name, x.dtype, x.shape, "")
        for x in function.parameters
        if x.name not in overwritten
    }
    for name, value in (*request.inputs.items(), *request.consts.items()):
        if name not in ports:
            raise TilewrightError(f"the workload has no input {name!r}", remedy=suggest(name, ports))
        conform(ports[name], value)
    options = replace(request.options, schedule=schedule)
    return from_function(function, options, request.name, request.cxx, request.consts, overwritten, workload=workload)


_COMPILERS: Mapping[Kind, Callable[[Request], CompiledModel]] = {
    Kind.ONNX: _compile_model,
    Kind.TFLITE: _compile_model,
    Kind.NEST: _compile_nest,
    Kind.C: _compile_c,
    Kind.WORKLOAD: _compile_workload,
}


def _pinned_shapes(request: Request) -> dict[str, tuple[Any, ...]]:
    """Gathers the shapes from `shapes` and from the example inputs, which must not contradict each other.

    An example leaves open the axes that have a range.
    """
    shapes, declared = dict(request.shapes), {}
    if request.kind is Kind.ONNX and request.inputs and any(map(is_range, request.dims.values())):
        declared = {info.name: declared_shape(info) for info in read_model(request.source)[0].graph.input}
    for name, value in {**request.inputs, **request.consts}.items():
        is_pinned_by_example = request.kind in MODELS and name not in request.consts
        if name not in shapes and not is_pinned_by_example:
            continue
        is_complex = request.kind is Kind.NEST and isinstance(value, np.ndarray) and value.dtype.kind == "c"
        shape, axes = as_array(name, value.real if is_complex else value).shape, declared.get(name) or ()
        ranges = {axis: pin for axis, x in enumerate(axes) if is_range(pin := request.dims.get(str(x)))}
        pins = shapes.setdefault(name, tuple(ranges.get(axis, extent) for axis, extent in enumerate(shape)))
        limits = [pin if is_range(pin) else (pin, pin) for pin in pins]
        for axis, (low, high) in ranges.items() if len(axes) == len(shape) and name not in request.shapes else ():
            if not low <= shape[axis] <= high:
                raise outside_range(name, str(axes[axis]), shape[axis], low, high)
        if len(pins) != len(shape) or not all(low <= n <= high for n, (low, high) in zip(shape, limits, strict=True)):
            what = f"has the shape {format_shape(shape)}, but is pinned to {format_pins(pins)}"
            raise TilewrightError(what, f"input {name!r}", "Leave out --shape or --dim, or give values of that shape.")
    return shapes


def _ports_of(graph: Graph) -> Graph:
    """What a caller keeps while it hands a graph on. Weights that a pass replaces can then be freed."""
    return replace(graph, nodes=(), defaults=())


def from_graph(
    graph: Graph, options: Options, name: str = "model", cxx: str | None = None, frozen: Mapping[str, Any] | None = None
) -> CompiledModel:
    whole, graph = [graph], _ports_of(graph)
    compilation = compile_graph(whole.pop(), options)
    outputs = graph.output_names or tuple(map(Namer(), (value.name or "output" for value in graph.outputs)))
    inputs, results = (values[: len(values) - graph.state] for values in (graph.inputs, graph.outputs))
    interface = _interface(compilation, options, name, [*(value.name for value in inputs), *outputs[: len(results)]])
    assert compilation.graph
    labels, grids = {x.output: x.names for x in graph.labels}, compilation.graph.grids
    interface = replace(
        interface,
        inputs=tuple(
            replace(port, shape=x.shape, grid=grids.get(port.name))
            for port, x in zip(interface.inputs, inputs, strict=True)
        ),
        outputs=tuple(
            replace(port, shape=x.shape, labels=labels.get(number, ()), grid=grids.get(port.name))
            for number, (port, x) in enumerate(zip(interface.outputs, results, strict=True))
        ),
        state=state_memory(compilation.graph, compilation.program),
        sizes=sizing_of(compilation.graph, compilation.program),
    )
    return _model(compilation, interface, options, cxx, frozen or {})


def from_function(
    function: Function,
    options: Options,
    name: str = "model",
    cxx: str | None = None,
    frozen: Mapping[str, Any] | None = None,
    overwritten: Collection[str] = (),
    nest: NestArguments | None = None,
    workload: Workload | None = None,
) -> CompiledModel:
    """With a `workload`, that is compiled, and `function` only gives the parameters."""
    declared = {buffer.name: buffer for buffer in function.parameters}
    constants = {key: np.asarray(x, declared[key].dtype.numpy) for key, x in (frozen or {}).items() if key in declared}
    if workload:
        compilation = compile_workload(workload, function.parameters, constants, options, overwritten)
    else:
        compilation = compile_function(function, constants, options, overwritten)
    program = compilation.program
    names = [*program.inputs, *(compilation.updates.get(output, output) for output in program.outputs)]
    return _model(compilation, _interface(compilation, options, name, names), options, cxx, frozen or {}, nest)


def _model(compilation: Compilation, interface: Interface, options: Options, *rest: Any) -> CompiledModel:
    if options.target.gpu:
        return GpuModel(compilation, cuda_interface(interface, compilation.program), options, *rest)
    return CompiledModel(compilation, interface, options, *rest)


def _interface(compilation: Compilation, options: Options, name: str, port_names: Sequence[str]) -> Interface:
    program = compilation.program
    buffers, namer = {buffer.name: buffer for buffer in program.entry.parameters}, Namer([*RESERVED, *OWN_NAMES])
    for reserved in STATE_NAMES if program.state else ():
        namer(reserved)
    ports = [
        Port(text, x, namer(cpp_name(x)), buffers[x].dtype, buffers[x].shape, compilation.updates.get(x, ""))
        for text, x in zip(port_names, program.inputs + program.outputs, strict=True)
    ]
    workspace = workspace_of(program)
    needed = workspace.bytes
    if options.max_ram is not None and needed > options.max_ram:
        what = f"the model needs {format_size(needed)} of RAM ({needed} bytes)"
        what += f", over the limit of {options.max_ram} bytes"
        raise TilewrightError(what, remedy="Raise --max-ram, quantize the model, or give it a smaller input.")
    banner = f"{name}, compiled by Tilewright {tilewright.__version__} for {options.describe()}."
    inputs, outputs = tuple(ports[: len(program.inputs)]), tuple(ports[len(program.inputs) :])
    exact, copies = options.float_mode == "exact", options.target.toolchain.copies if options.target.toolchain else None
    interface = Interface(name, banner, inputs, outputs, needed, exact, workspace.scratchpad_bytes, copies)
    if options.target.gpu:
        return interface
    return replace(interface, external_weights=has_external_weights(program, interface, options.external_weights))
