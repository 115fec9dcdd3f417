"""Turns a saved mapping into code: the same tree that is simulated, less what only an accelerator could obey."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core.diagnostics import TilewrightError, merge_origins, notice
from tilewright.core.names import Namer, identifier
from tilewright.cost.simulate import Simulation, simulate
from tilewright.frontend.mapping.build import build
from tilewright.frontend.mapping.nodes import OpSpec, ScopeSpec, Spec, Split, TileSpec, has_unknowns, walk
from tilewright.frontend.mapping.workload import Workload
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.plan.assembly import LayerRecord
from tilewright.tree import traversal
from tilewright.tree.formula import axes_for, loops_over, subscripts
from tilewright.tree.nodes import CORES, LANES, Assign, Buffer, Call, Function, Node, Program, Scope, Tile, nest


@dataclass(frozen=True, slots=True)
class SavedMapping:
    mapping: Spec
    target: Target | None = None
    """The machine that it is for, if its file says."""


def plain_mapping(workload: Workload) -> Spec:
    """One loop nest after the other."""
    nests = [
        TileSpec("", tuple(Split(name, size=1) for name, _ in x.axes), OpSpec(x.name)) for x in workload.statements
    ]
    return ScopeSpec(tuple(nests))


def _tree(workload: Workload, saved: SavedMapping, target: Target, threads: int) -> tuple[Function, Simulation | None]:
    """The checked tree, with its cost if the mapping is for `target`."""
    if has_unknowns(saved.mapping):
        remedy = "Find them with `tilewright map FILE -o mapping.yaml`, and compile that."
        raise TilewrightError("the mapping has unknown factors", saved.mapping.where, remedy, "docs/search.md")
    meant = saved.target or target
    machine = Machine.of(meant, max(threads, meant.cores))
    levels = [spec.level for spec in walk(saved.mapping) if isinstance(spec, TileSpec)]
    if foreign := [name for name in levels if machine.find(name) is None and saved.target is None]:
        if foreign[0]:
            notice(
                f"{target.name} has no level named {foreign[0]!r}: the mapping's loops are built without its levels."
            )
        return _portable(build(workload, saved.mapping, None).function, native=False), None
    function = build(workload, saved.mapping, machine).function
    simulation = simulate(function, machine)
    if meant != target:
        notice(f"The mapping is for {meant.name}. Its loops are built for {target.name}, to check their results.")
    if simulation.problems:
        raise TilewrightError(simulation.problems)
    return _portable(function, native=meant == target), simulation if meant == target else None


def _portable(function: Function, native: bool) -> Function:
    """Arrays become plain loops and every tile stays where it is. With `native`, cores and lanes keep their loops."""

    def rule(node: Node) -> Node:
        if isinstance(node, Scope):
            buffers = tuple(replace(buffer, level="", copies=1) for buffer in node.buffers)
            note = {"sequence": "", "parallel": "in parallel", "pipeline": "stages of a pipeline"}[node.timing]
            return Scope(node.children, buffers, node.guard, note=note and f"{note}, run in turn")
        if not isinstance(node, Tile):
            return node
        loops = []
        for loop in node.loops:
            is_vector = loop is node.loops[-1] and isinstance(node.body, Assign) and loop.start.constant == 0
            kept = native and (loop.binding == CORES or (loop.binding == LANES and is_vector))
            loops.append(loop if kept else replace(loop, binding=""))
        axes = ", ".join(dict.fromkeys(loop.binding for loop in node.loops if loop.binding))
        note = f"spread over {axes}" if axes else node.level and f"walks the tile in {node.level}"
        return Tile(tuple(loops), node.body, note=note) if loops else node.body

    return replace(function, body=traversal.rewrite(function.body, rule))


def mapped_function(
    workload: Workload, parameters: tuple[Buffer, ...], saved: SavedMapping, target: Target, threads: int
) -> Function:
    """For a loop nest or a file's workload: one function, which changes its `parameters` in place."""
    function, _ = _tree(workload, saved, target, threads)
    copies = []
    for output, before in workload.updated.items():
        names = Namer(workload.tensors)
        axes = tuple((names(name), extent) for name, extent in axes_for(workload.tensors[output].shape))
        source, copy = (workload.tensors[name].at(*subscripts(axes)) for name in (output, before))
        copies.append(nest(loops_over(axes), Assign(copy, source)))
    earlier = tuple(workload.tensors[name] for name in workload.updated.values())
    return replace(
        function, parameters=parameters, body=Scope((*copies, function.body), earlier) if copies else function.body
    )


def mapped_program(
    workload: Workload, saved: SavedMapping, target: Target, threads: int
) -> tuple[Program, tuple[LayerRecord, ...]]:
    """For a model: a function for each group of fused statements."""
    whole, _ = _tree(workload, saved, target, threads)
    is_list = isinstance(saved.mapping, ScopeSpec) and isinstance(whole.body, Scope)
    root = whole.body if is_list and isinstance(whole.body, Scope) else Scope((whole.body,))
    specs = saved.mapping.children if isinstance(saved.mapping, ScopeSpec) and is_list else (saved.mapping,)
    outer, namer = {buffer.name: buffer for buffer in (*whole.parameters, *root.buffers)}, Namer(("run",))
    functions, calls, records = [], [], []
    for body, spec in zip(root.children, specs, strict=True):
        statements = [workload.statement(x.name, x.where) for x in walk(spec) if isinstance(x, OpSpec)]
        read, written = traversal.read_buffers(body), traversal.written_buffers(body)
        names = sorted((name for name in outer if name in read | written), key=written.__contains__)
        origin, description = merge_origins(*(x.origin for x in statements)), ", then ".join(x.name for x in statements)
        name = namer(identifier(statements[0].name))
        functions.append(
            Function(name, tuple(outer[x] for x in names), body, note=f"{description}, as mapped", origin=origin)
        )
        calls.append(Call(name, tuple(names), origin))
        macs = sum(x.points for x in statements if x.combiner == "add" and len(x.loads) > 1)
        weights = sum(outer[x].bytes for x in names if x in workload.constants)
        records.append(
            LayerRecord(
                name, name, description, origin, macs, macs, "as mapped", weights, sum(outer[x].bytes for x in names)
            )
        )
    entry = Function("run", whole.parameters, Scope(tuple(calls), root.buffers))
    constants = {
        name: values.copy(order="C") if not values.flags.c_contiguous else values
        for name, values in workload.constants.items()
    }
    return Program(entry, tuple(functions), workload.inputs, workload.outputs, constants), tuple(records)
