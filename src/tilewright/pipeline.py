"""The compiler, as the list of its passes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tilewright.choose.candidate import Variant
from tilewright.choose.nest import schedule_nest
from tilewright.choose.scratchpad.options import Slicing
from tilewright.core.affine import affine
from tilewright.core.diagnostics import TilewrightError, VerificationError, notice, progress
from tilewright.core.dtypes import Array
from tilewright.core.sizes import Condition
from tilewright.cost.copies import alignment_for, scratchpad_of
from tilewright.graph.nodes import Graph
from tilewright.graph.ops.control import count_macs
from tilewright.graph.ops.quantized import Quantize
from tilewright.graph.printer import format_graph
from tilewright.graph.verifier import verify_graph
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import MAX_ALIGNMENT, Gpu, Memory, Target
from tilewright.kernel.workload import Workload
from tilewright.lower.align_tensors import align_tensors
from tilewright.lower.allocate import allocate, workspace_of
from tilewright.lower.assign_cores import assign_cores
from tilewright.lower.dead_code import remove_dead_statements
from tilewright.lower.find_transfers import find_transfers
from tilewright.lower.hide_powers import hide_powers
from tilewright.lower.hoist_copies import hoist_copies
from tilewright.lower.hoist_scratch import hoist_scratch, with_scratch_parameters
from tilewright.lower.join_clamps import join_clamps
from tilewright.lower.overlap_stages import overlap_stages
from tilewright.lower.pipeline_copies import pipeline_copies
from tilewright.lower.prefetch_columns import prefetch_columns
from tilewright.lower.prefetch_weights import prefetch_weights
from tilewright.lower.share_weights import share_weights
from tilewright.lower.start_copies import start_copies
from tilewright.optimize.passes import PASSES
from tilewright.optimize.versions import specialized, step_dimension
from tilewright.plan.assembly import LayerRecord, assemble
from tilewright.plan.chains import fuse_chains
from tilewright.plan.choosing import choose_schedule, completed, leaves_choices
from tilewright.plan.forms import choose_forms
from tilewright.plan.groups import group_composites
from tilewright.plan.half_attention import narrow_attention
from tilewright.plan.layers import Plan, constant_bytes
from tilewright.plan.mapped import is_mapped, mapped_program, schedule_groups, schedule_of
from tilewright.plan.naming import name_layers
from tilewright.plan.packed import read_packed_weights
from tilewright.plan.panels import common_panel, shared_panels
from tilewright.plan.pooling import mark_pooled
from tilewright.plan.ports import fuse_layers
from tilewright.plan.ram import fit_in_ram, share_ram
from tilewright.plan.replay import Trees, checked_for, replay
from tilewright.plan.scheduler import Scheduler, Tunable
from tilewright.plan.scratchpad import Room
from tilewright.plan.settings import share_settings
from tilewright.plan.statements import graph_workload
from tilewright.plan.wrapping import record_of, wrap_function
from tilewright.quantize.options import QuantizeOptions
from tilewright.quantize.passes import float_ops, lower_quantized, quantize
from tilewright.quantize.ports import with_grids
from tilewright.quantize.samples import Calibration
from tilewright.quantize.weights import WeightFormat, compress_weights, packing_steps, widen_weights
from tilewright.steps.schedule import Schedule, Section
from tilewright.steps.scheduled import Scheduled
from tilewright.tree.flatten_layouts import flatten_layouts
from tilewright.tree.launches.forms import VECTOR_BYTES
from tilewright.tree.launches.lowering import lower_launches
from tilewright.tree.nodes import Buffer, FloatMode, Function, Program, Scope, may_reorder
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
    external_weights: bool | None = None
    """Whether the weights are given at run time. None links them in wherever that works."""
    dump: Callable[[str, str], None] | None = None
    """Is given the name of each pass and the text of its result."""
    verify: bool = False
    """Whether to verify the result of every pass."""
    tuned: Mapping[str, Variant] | None = None
    """The variants of a tuning record, by key."""
    weights: WeightFormat | None = None
    rounds_rows: bool = False
    """Whether the activations that multiply compressed weights are rounded to 8 bits as the model runs."""
    lesser_targets: tuple[Target, ...] = ()
    """The further targets of a library that chooses at run time, with the best first."""

    @property
    def targets(self) -> tuple[Target, ...]:
        return (self.target, *self.lesser_targets)

    def describe(self) -> str:
        """The targets and the threads, for the first line of a generated file."""
        threads = f"{self.threads} threads" if self.threads > 1 else "one thread"
        return f"{', '.join(target.name for target in self.targets)} and {threads}"

    def alone(self, target: Target) -> Options:
        return replace(self, target=target, lesser_targets=())

    def after(self, name: str, result: IR) -> IR:
        if self.dump:
            self.dump(name, format_graph(result) if isinstance(result, Graph) else format_program(result))
        if self.verify:
            try:
                verify_graph(result) if isinstance(result, Graph) else verify_program(result)
            except VerificationError as error:
                error.add_note(f"This is the result of the pass {name}.")
                raise
        return result


@dataclass(frozen=True, slots=True)
class Compilation:
    program: Program
    """It is lowered, and ready to print."""
    layers: tuple[LayerRecord, ...]
    schedule: Schedule
    """The schedule that gives this program again."""
    graph: Graph | None = None
    """What the program computes, after optimization and quantization."""
    findings: Mapping[str, object] = field(default_factory=dict)
    """What passes have to add to the report."""
    updates: Mapping[str, str] = field(default_factory=dict)
    """For each output that is an input changed in place, that input."""
    quantized: bool = False
    """Whether it rounds activations to integers, on request or because the model does."""
    tunable: Mapping[str, Tunable] = field(default_factory=dict)
    """What tuning may choose from, by layer. It is filled only if there is a tuning record."""
    lesser: tuple[Compilation, ...] = ()
    """The program, layers and schedule for each of the lesser targets. All programs have the same constants."""


def compile_graph(graph: Graph, options: Options) -> Compilation:
    announce = progress if len(graph.nodes) >= MANY_NODES else lambda message: None
    announce(f"Optimizing {len(graph.nodes):,} operations")
    macs = count_macs(graph.nodes)
    graph = options.after("import", graph)
    graph = narrow_attention(graph) if options.target.gpu and may_reorder(options.float_mode) else graph
    # Integer code, mappings and GPUs work on plain matrices.
    is_plain = bool(options.quantize or options.target.gpu) or is_mapped(options.schedule)
    graph = optimize(widen_weights(graph) if is_plain else graph, options)
    rounding = None
    if options.weights:
        graph, rounding = compress_weights(graph, options.weights, options.calibration, options.rounds_rows)
        graph = widen_weights(graph) if is_plain else graph
    elif not is_plain:
        for packed in packing_steps(graph, bool(options.target.caches)):
            graph = packed
    quantized = bool(options.quantize or graph.grids) or any(isinstance(node.op, Quantize) for node in graph.nodes)
    graph, findings = to_integers(graph, options)
    announce("Scheduling the layers")
    compilation = plan_and_lower(graph, options)
    findings |= {"macs": macs, "float_ops": float_ops(graph), **({"quantization": rounding} if rounding else {})}
    return replace(compilation, graph=graph, findings=findings, quantized=quantized)


def compile_function(
    function: Function, constants: Mapping[str, Array], options: Options, overwritten: Collection[str] = ()
) -> Compilation:
    if options.lesser_targets:
        return in_one_library(
            [compile_function(function, constants, options.alone(x), overwritten) for x in options.targets]
        )
    options.after("import", wrap_function(function, constants)[0])
    scheduled = schedule_nest(function, options.target, options.threads, options.schedule, options.float_mode)
    schedule = Schedule.of([Section((function.name,), scheduled.steps)])
    program, updates = wrap_function(_with_inner_loops(scheduled.function, options), constants, overwritten)
    program = lower(options.after("schedule", program), options, scratchpad_of(options.target))
    return Compilation(program, (record_of(function),), schedule, updates=updates)


def _with_inner_loops(nest: Function, options: Options) -> Function:
    """The passes that only nests need. They come after the schedule, whose checks they would slow down."""
    # These import islpy, which models do without.
    from tilewright.lower.share_ranges import share_ranges
    from tilewright.lower.whole_vectors import whole_vectors

    if options.target.gpu:
        return nest
    return share_ranges(prefetch_columns(whole_vectors(nest), options.target), options.threads)


def lower_nest(function: Function, options: Options) -> Function:
    """Schedules and lowers a nest for a caller that provides its working memory, as the last parameters.

    Its arrays may have run-time extents without a useful bound, so no workspace can be planned for them.
    """
    if options.target.gpu:
        what = f"a nest that takes arrays of any size cannot be compiled for {options.target.name}"
        raise TilewrightError(what, remedy="Use `compile`, which fixes their shapes.", docs="docs/gpu.md")
    scheduled = schedule_nest(function, options.target, options.threads, options.schedule, options.float_mode)
    program = Program(Function("run", (), Scope(())), (_with_inner_loops(scheduled.function, options),), (), (), {})
    return with_scratch_parameters(lower_functions(options.after("schedule", program), options).functions[0])


def compile_workload(
    workload: Workload,
    parameters: Sequence[Buffer],
    constants: Mapping[str, Array],
    options: Options,
    overwritten: Collection[str] = (),
) -> Compilation:
    """Compiles a model, a nest or a workload file whose schedule is a mapping, or the steps that one was written as."""
    fixed = {name: values for name, values in constants.items() if name not in workload.writers}
    workload = replace(workload, constants=fixed)
    groups = schedule_groups(workload, options.schedule, Machine(options.target, options.threads), options.float_mode)
    program, records, updates = mapped_program(workload, groups, parameters, constants, overwritten, options.float_mode)
    program = lower(options.after("schedule", program), options, scratchpad_of(options.target))
    return Compilation(program, records, schedule_of(groups), updates=updates)


def optimize(graph: Graph, options: Options | None = None) -> Graph:
    for run in PASSES:
        graph = run(graph)
        if options:
            options.after(run.__name__, graph)
    return graph


def to_integers(graph: Graph, options: Options) -> tuple[Graph, dict[str, object]]:
    """Quantizes as asked, or else only what the model itself did. Also gives what the report says of that."""
    findings, graph = dict[str, object](), with_grids(graph)
    if options.quantize:
        progress("Calibrating and quantizing")
        result, findings["quantization"] = quantize(graph, options.quantize, options.calibration)
    elif (result := lower_quantized(graph)) is graph:
        return graph, findings
    return optimize(options.after("quantize", result), options), findings


def plan_and_lower(graph: Graph, options: Options) -> Compilation:
    """Every build is a replay: the planner only writes the schedule, unless the user has."""
    target, given = options.target, options.schedule
    if is_mapped(given):
        workload = graph_workload(graph)
        return compile_workload(workload, workload.kernel.parameters, workload.constants, options, workload.outputs)
    # Arrays that several layers fill live longer, and cannot be sliced or kept in a scratchpad one by one.
    is_roomy = bool(target.caches) and not (scratchpad_of(target) or target.gpu) and options.max_ram is None
    graph = options.after("choose_forms", choose_forms(graph, options.float_mode)) if is_roomy else graph
    if Machine(target).is_microcontroller and not target.vector.bytes:  # Vectors have no registers to spare for it.
        graph = options.after("share_settings", share_settings(graph))
    step = step_dimension(graph) if is_roomy else None
    graphs = [graph, specialized(graph, {step: 1})] if step else [graph]
    graphs = read_packed_weights(graphs, options.float_mode, target)
    version = (Condition(1 - affine(step)), graphs[1]) if step else None
    panel = common_panel(options.targets)
    layers = fuse_layers(graphs[0], is_roomy, version, shared_panels(graphs, target, panel))
    layers = group_composites(layers)
    layers = name_layers(layers if target.gpu else mark_pooled(layers, graphs[0]))
    machine, trees = Machine(target, options.threads, constant_bytes(layers), panel), Trees()
    scheduler = Scheduler(machine, options.float_mode, given == "none", options.tuned)
    if options.dump or options.verify:
        options.after("fuse_layers", assemble(layers, lambda _, x: Scheduled(x, target), options.float_mode)[0])

    def build(schedule: Schedule, scheduler: Scheduler, trees: Trees) -> Compilation:
        program, records, schedule = replay(layers, schedule, scheduler, trees)
        memory = scratchpad_of(target)
        if memory and schedule.scratchpad_bytes is not None:
            memory = replace(memory, size=min(schedule.scratchpad_bytes, memory.size or schedule.scratchpad_bytes))
        own = options.alone(scheduler.machine.target)
        return Compilation(lower(options.after("schedule", program), own, memory), records, schedule)

    if isinstance(given, Schedule) and not leaves_choices(given := checked_for(layers, given), layers):
        return build(given, scheduler, trees)
    scheduler = scheduler.for_plan(layers)
    # The targets of one library have the same layers, joined in the same way.
    builders = [(scheduler, trees), *((scheduler.follower(x), Trees()) for x in options.lesser_targets)]

    def choose(joined: Plan, room: Room | None = None) -> tuple[Compilation, int]:
        slicing = given if isinstance(given, Slicing) else None
        built = [build(choose_schedule(joined, x, slicing, room, known), x, known) for x, known in builders]
        result = replace(built[0], tunable=scheduler.tunable(joined), lesser=tuple(built[1:]))
        return result, max(workspace_of(x.program).bytes for x in built)

    result, ram = choose(layers if target.gpu else fuse_chains(layers, scheduler))
    if (limit := options.max_ram) is not None and ram > limit:
        result = fit_in_ram(layers, limit, scheduler, lambda plan: share_ram(plan, target, limit, choose))
    if isinstance(given, Schedule):
        return build(completed(given, result.schedule), scheduler, trees)
    return in_one_library([result, *result.lesser]) if result.lesser else result


def in_one_library(built: Sequence[Compilation]) -> Compilation:
    """Joins the compilations for several targets, which come with the best first."""
    programs = share_weights([x.program for x in built])
    first, *lesser = (replace(x, program=program) for x, program in zip(built, programs, strict=True))
    alone, together = (
        sum(x.bytes for x in p.entry.parameters if x.name in p.constants) for p in (built[0].program, first.program)
    )
    if together > 1.1 * alone + 4096:
        notice(f"These targets read some weights in different forms, which adds {together - alone:,} bytes.")
    return replace(first, lesser=tuple(lesser))


def lower_functions(program: Program, options: Options, scratchpad: Memory | None = None) -> Program:
    def each(name: str, change: Callable[[Function], Function]) -> Program:
        return options.after(name, replace(program, functions=tuple(map(change, program.functions))))

    program = each("simplify", simplify_function)
    program = each("overlap_stages", lambda function: overlap_stages(function, options.threads))
    program = each("find_transfers", lambda function: find_transfers(function, scratchpad))
    program = each("hoist_copies", hoist_copies)
    program = each("pipeline_copies", pipeline_copies)
    program = each("start_copies", start_copies)
    program = each("remove_dead_statements", remove_dead_statements)
    program = each("assign_cores", lambda function: assign_cores(function, options.threads))
    program = each("flatten_layouts", flatten_layouts)
    program = each("join_clamps", join_clamps) if Machine(options.target).is_microcontroller else program
    return each("hide_powers", lambda function: hide_powers(function, options.target))


def lower_for_gpu(program: Program, options: Options, gpu: Gpu) -> Program:
    functions = (lower_launches(remove_dead_statements(x), gpu) for x in program.functions)
    program = options.after("lower_launches", replace(program, functions=tuple(functions)))
    program = options.after("hoist_scratch", hoist_scratch(program))
    return options.after("allocate", allocate(align_tensors(program, VECTOR_BYTES), None, MAX_ALIGNMENT))


def lower(program: Program, options: Options, scratchpad: Memory | None = None) -> Program:
    if options.target.gpu:
        return lower_for_gpu(program, options, options.target.gpu)
    program = lower_functions(program, options, scratchpad)
    program = options.after("hoist_scratch", hoist_scratch(program))
    alignment, is_small = alignment_for(options.target), Machine(options.target).is_microcontroller
    program = replace(program, alignment=8) if is_small else program  # Gaps between weights would take flash.
    program = options.after("allocate", allocate(program, scratchpad, alignment, overlay=is_small))
    return options.after("prefetch_weights", prefetch_weights(program, scratchpad, alignment))
