"""The compiler, as the list of its passes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tilewright.core.diagnostics import notice, progress
from tilewright.core.dtypes import Array
from tilewright.cost.nest import resident_level
from tilewright.graph.nodes import Graph
from tilewright.graph.ops.control import count_macs
from tilewright.graph.printer import format_graph
from tilewright.graph.verifier import verify_graph
from tilewright.hardware.target import Target
from tilewright.lower.allocate import allocate
from tilewright.lower.assign_cores import assign_cores
from tilewright.lower.flatten_layouts import flatten_layouts
from tilewright.lower.hoist_scratch import hoist_scratch
from tilewright.optimize.passes import PASSES
from tilewright.plan.assembly import LayerRecord, assemble
from tilewright.plan.fusion import fuse_layers
from tilewright.plan.groups import group_composites
from tilewright.plan.in_place import update_in_place
from tilewright.plan.layers import constant_bytes
from tilewright.plan.wrapping import record_of, wrap_function
from tilewright.quantize.options import QuantizeOptions
from tilewright.quantize.passes import float_ops, lower_quantized, quantize
from tilewright.quantize.samples import Calibration
from tilewright.schedule.group import Group, Scheduled
from tilewright.schedule.recipes.choice import schedule_group
from tilewright.schedule.steps import ScheduleError
from tilewright.tree.nodes import FloatMode, Function, Program
from tilewright.tree.printer import format_program
from tilewright.tree.simplify import simplify_function
from tilewright.tree.verifier import verify_program

IR = TypeVar("IR", Graph, Program)

MANY_NODES = 150
"""From here on, compiling takes long enough to say what is going on."""


@dataclass(frozen=True, slots=True)
class Options:
    target: Target
    threads: int = 1
    float_mode: FloatMode = "fast"
    schedule: Any = "auto"
    """`auto`, `none` for the plain loops, or the user's own."""
    quantize: QuantizeOptions | None = None
    calibration: Calibration | None = None
    max_ram: int | None = None
    dump: Callable[[str, str], None] | None = None
    """Is given the name of each pass and the text of its result."""
    verify: bool = False
    """Whether to verify the result of every pass."""

    def after(self, name: str, result: IR) -> IR:
        if self.dump:
            self.dump(name, format_graph(result) if isinstance(result, Graph) else format_program(result))
        if self.verify:
            verify_graph(result) if isinstance(result, Graph) else verify_program(result)
        return result


@dataclass(frozen=True, slots=True)
class Compilation:
    program: Program
    """Lowered, and ready to print."""
    layers: tuple[LayerRecord, ...]
    graph: Graph | None = None
    """What the program computes, after optimization and quantization."""
    findings: Mapping[str, object] = field(default_factory=dict)
    """What passes have to add to the report."""
    updates: Mapping[str, str] = field(default_factory=dict)
    """For each output that is an input changed in place, that input."""


def compile_graph(graph: Graph, options: Options) -> Compilation:
    announce = progress if len(graph.nodes) >= MANY_NODES else lambda message: None
    announce(f"Optimizing {len(graph.nodes):,} operations")
    graph = optimize(options.after("import", graph), options)
    graph, findings = to_integers(graph, options)
    announce("Scheduling the layers")
    program, layers = plan(graph, options)
    return Compilation(lower(program, options), layers, graph, findings)


def compile_function(function: Function, constants: Mapping[str, Array], options: Options) -> Compilation:
    options.after("import", wrap_function(function, constants)[0])
    program, updates = wrap_function(function, constants)
    layer = record_of(function)
    return Compilation(lower(options.after("schedule", program), options), (layer,), updates=updates)


def optimize(graph: Graph, options: Options) -> Graph:
    for run in PASSES:
        graph = options.after(run.__name__, run(graph))
    return graph


def to_integers(graph: Graph, options: Options) -> tuple[Graph, dict[str, object]]:
    """Quantizes as asked, or else only what the model itself did. Also gives what the report says of that."""
    findings: dict[str, object] = {}
    if options.quantize:
        progress("Calibrating and quantizing")
        result, findings["quantization"] = quantize(graph, options.quantize, options.calibration)
    elif (result := lower_quantized(graph)) is graph:
        return graph, findings
    result = optimize(options.after("quantize", result), options)
    return result, findings | {"macs": count_macs(graph), "float_ops": float_ops(result)}


def plan(graph: Graph, options: Options) -> tuple[Program, tuple[LayerRecord, ...]]:
    layers = fuse_layers(graph)
    layers = group_composites(layers)
    layers = update_in_place(layers)
    weights_level = resident_level(options.target, constant_bytes(layers))

    def as_written(group: Group) -> Scheduled:
        return Scheduled(group.plain())

    def schedule(group: Group) -> Scheduled:
        try:
            return schedule_group(group, options.target, options.threads, weights_level)
        except ScheduleError as error:
            if options.verify:
                raise
            notice(f"A layer keeps its plain, slower loops, since a step of its schedule was refused: {error}")
            return as_written(group)

    if options.dump or options.verify:
        options.after("fuse_layers", assemble(layers, as_written, options.float_mode)[0])
    program, records = assemble(layers, as_written if options.schedule == "none" else schedule, options.float_mode)
    return options.after("schedule", program), records


def lower(program: Program, options: Options) -> Program:
    def each(name: str, change: Callable[[Function], Function]) -> Program:
        return options.after(name, replace(program, functions=tuple(map(change, program.functions))))

    program = each("simplify", simplify_function)
    program = each("assign_cores", lambda function: assign_cores(function, options.threads))
    program = each("flatten_layouts", flatten_layouts)
    program = options.after("hoist_scratch", hoist_scratch(program))
    return options.after("allocate", allocate(program))
