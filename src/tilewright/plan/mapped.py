"""Makes a program of a workload and a mapping, or of the steps that a mapping was once written as."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.choose.gpu.mapped import bind_mapping
from tilewright.choose.mapper.build import build, groups_of, resident_tensors
from tilewright.choose.mapper.fusion import DOCS, respelled
from tilewright.choose.mapper.processor import ProcessorTranslator
from tilewright.choose.mapper.translate import Translator
from tilewright.core.diagnostics import TilewrightError, merge_origins, notice, suggest
from tilewright.core.dtypes import Array
from tilewright.core.names import Namer, identifier
from tilewright.cost.copies import scratchpad_of
from tilewright.cost.simulate import simulate
from tilewright.cost.traffic import Rules
from tilewright.hardware.keeps import check_keeps
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.kernel.directive import ScheduleError
from tilewright.kernel.mapping import OpSpec, ScopeSpec, Spec, TileSpec, has_unknowns, walk
from tilewright.kernel.workload import Workload
from tilewright.plan.assembly import LayerRecord
from tilewright.plan.wrapping import wrap_function
from tilewright.steps.describe import describe_schedule
from tilewright.steps.levels import Mapped
from tilewright.steps.schedule import Keep, Schedule, Section
from tilewright.steps.scheduled import Scheduled
from tilewright.tree.nodes import Assign, Buffer, Call, FloatMode, Function, Node, Program, Scope, Tile
from tilewright.tree.traversal import rewrite

Groups = Sequence[tuple[Workload, Scheduled]]


@dataclass(frozen=True, slots=True)
class SavedMapping:
    mapping: Spec
    target: Target | None = None
    """The machine that it is for, if its file says."""
    is_checked: bool = False
    """Whether it is already in its plain form, and known to fit the target."""


def is_mapped(schedule: object) -> bool:
    """Whether a schedule is for the statements of a workload, and not for a model's layers or a nest's own loops."""
    sections = schedule.sections if isinstance(schedule, Schedule) else ()
    return isinstance(schedule, SavedMapping) or any(x.steps[:1] == (Mapped(),) for x in sections)


def schedule_groups(
    workload: Workload, given: SavedMapping | Schedule, machine: Machine, float_mode: FloatMode
) -> Groups:
    """Each group of fused statements, with its steps. Statements get names that a schedule can hold."""
    namer, target, groups = Namer(), machine.target, []
    named = (
        replace(x, name=namer(x.name if x.name.isidentifier() else identifier(x.name))) for x in workload.statements
    )
    workload = replace(workload, statements=tuple(named))
    if isinstance(given, Schedule):
        return _replayed(workload, given, target)
    mapping = respelled(given.mapping, workload)
    native = (
        mapping if given.is_checked else _native(workload, replace(given, mapping=mapping), target, machine.threads)
    )
    if native and (scratchpad := scratchpad_of(target)):
        resident = resident_tensors(workload, native, machine)
        workload = workload.holding({name: level for name, level in resident.items() if level == scratchpad.name})
    for group, spec in groups_of(workload, native or mapping):
        is_processor = native and not target.gpu
        levels = machine if native else None
        translator = (
            ProcessorTranslator(group, machine, float_mode) if is_processor else Translator(group, target, levels)
        )
        translator.translate(spec)
        groups.append((group, bind_mapping(translator.scheduled) if target.gpu else translator.scheduled))
    return groups


def _native(workload: Workload, saved: SavedMapping, target: Target, threads: int) -> Spec | None:
    """Checks the mapping on its own machine. Gives its plain form if that is `target`, and otherwise None."""
    if has_unknowns(saved.mapping):
        remedy = "Find them with `tilewright map FILE -o mapping.yaml`, and compile that."
        raise TilewrightError("the mapping has unknown factors", saved.mapping.where, remedy, "docs/search.md")
    meant = saved.target or target
    machine = Machine.of(meant, max(threads, meant.cores))
    if saved.target is None and (level := _foreign_level(saved.mapping, machine)):
        notice(f"{target.name} has no level named {level!r}: the mapping's loops are built without its levels.")
        return None
    check_keeps(meant, workload.tensors)
    built = build(workload, saved.mapping, machine)
    if problems := simulate(built.function, machine, Rules(roofline=True)).problems:
        raise TilewrightError(problems)
    if meant != target:
        notice(f"The mapping is for {meant.name}. Its loops are built for {target.name}, to check their results.")
    return built.mapping if meant == target else None


def _foreign_level(mapping: Spec, machine: Machine) -> str | None:
    """A level that shows the mapping to be for another machine. One that seems mistyped is left to be refused."""
    found = {spec.level: machine.find(spec.level) for spec in walk(mapping) if isinstance(spec, TileSpec)}
    unknown = [name for name, level in found.items() if level is None]
    unused = [x.name.lower() for level, x in enumerate(machine.levels) if level not in found.values()]
    # Machines of all kinds have a main memory and registers of the same names.
    is_own = any(level in found.values() for level in range(1, len(machine.levels) - 1))
    is_near = any(difflib.get_close_matches(name.lower(), unused, cutoff=0.75) for name in unknown)
    return None if len(unknown) == 1 and (is_own or is_near) else next(iter(unknown), None)


def _replayed(workload: Workload, schedule: Schedule, target: Target) -> Groups:
    every = Section(tuple(workload.by_name))
    sections = [replace(x, layers=x.layers or every.layers) for x in schedule.sections or [every]]
    nests = (ScopeSpec(tuple(OpSpec(name, x.where) for name in x.layers), where=x.where) for x in sections)
    order = respelled(ScopeSpec(tuple(nests), where=sections[0].where), workload)
    workload, groups = workload.holding(_kept(workload, sections, target)), []
    for section, (group, _) in zip(sections, groups_of(workload, order), strict=True):
        if section.computes not in ("", found := _dimensions(group)):
            what = f"{' + '.join(section.layers)} has the dimensions ({found}) here, not ({section.computes})"
            raise ScheduleError(what, section.where, "Compile with the mapping to get a new schedule.", DOCS)
        steps = section.steps[1:] if section.steps[:1] == (Mapped(),) else section.steps
        groups.append((group, Scheduled(group.kernel, target).then(*(x for x in steps if not isinstance(x, Keep)))))
    return groups


def _kept(workload: Workload, sections: Sequence[Section], target: Target) -> dict[str, str]:
    """The tensors that stay in the scratchpad between groups."""
    steps, scratchpad = [x for y in sections for x in y.steps if isinstance(x, Keep)], scratchpad_of(target)
    internal = [name for name in workload.tensors if workload.is_internal(name)]
    for step in steps:
        if step.array not in internal:
            raise step.blamed(ScheduleError("names no tensor between statements", remedy=suggest(step.array, internal)))
        if step.blocked or not scratchpad or step.memory != scratchpad.name:
            remedy = f"Write keep({step.array!r}, {scratchpad.name!r})." if scratchpad else "Remove it."
            raise step.blamed(ScheduleError("a mapping's tensor is kept only as it is, in a scratchpad", remedy=remedy))
    return {step.array: step.memory for step in steps}


def _dimensions(group: Workload) -> str:
    return "; ".join(" ".join(f"{group.loop_names[x]}={n}" for x, n in y.axes) or "none" for y in group.statements)


def schedule_of(groups: Groups) -> Schedule:
    def kept(group: Workload) -> list[Keep]:
        return [Keep(name, level) for name in group.outputs if (level := group.tensors[name].level)]

    return Schedule.of(Section(tuple(x.by_name), (Mapped(), *kept(x), *y.steps), _dimensions(x)) for x, y in groups)


def mapped_program(
    workload: Workload,
    groups: Groups,
    parameters: Sequence[Buffer],
    constants: Mapping[str, Array],
    overwritten: Collection[str],
    float_mode: FloatMode,
) -> tuple[Program, tuple[LayerRecord, ...], dict[str, str]]:
    """A function for each group, in the entry that `wrap_function` makes. It also gives that one's updates."""
    whole = replace(workload.kernel.plain(), parameters=tuple(parameters))
    program, updates = wrap_function(whole, constants, overwritten)
    body = program.entry.body
    assert isinstance(body, Scope)
    call = body.children[-1]
    assert isinstance(call, Call)
    arguments = dict(zip((x.name for x in parameters), call.arguments, strict=True))
    namer = Namer(("run", *(x.name for x in program.entry.parameters)))
    placed = {**workload.tensors, **{x: group.tensors[x] for group, _ in groups for x in group.outputs}}
    tensors = {x: replace(buffer, name=namer(x)) for x, buffer in placed.items() if x not in arguments}
    arguments |= {name: buffer.name for name, buffer in tensors.items()}
    weights: dict[Buffer, tuple[Buffer, Array]] = {}

    def argument(parameter: Buffer) -> str:
        if parameter.name not in workload.constants:
            return arguments[parameter.name]
        if parameter not in weights:
            stored = parameter.stored.pack(workload.constants[parameter.name])
            name = namer(parameter.name) if any(x.name == parameter.name for x in weights) else parameter.name
            weights[parameter] = Buffer(name, parameter.dtype, stored.shape), stored
        return weights[parameter][0].name

    names, functions, calls, records = Namer(("run",)), [], [], []
    saving = [(x, Scheduled(x.kernel, groups[0][1].target)) for x in workload.saving()]
    for group, scheduled in (*saving, *groups):
        name, steps = names(identifier(group.statements[0].name)), describe_schedule(scheduled)
        what, origin = ", then ".join(group.by_name), merge_origins(*(x.origin for x in group.statements))
        note = f"{what}, as mapped" + (f"\nSchedule: {steps}." if steps else "")
        function = _for_printing(replace(scheduled.function, name=name, note=note, origin=origin), float_mode)
        functions.append(function)
        calls.append(replace(call, function=name, arguments=tuple(map(argument, function.parameters)), origin=origin))
        macs = sum(x.points for x in group.statements if x.combiner == "add" and len(x.loads) > 1)
        sizes = (sum(x.bytes for x in function.parameters if x.constant or every) for every in (False, True))
        records.append(
            LayerRecord(name, name, what, origin, macs, macs, steps or "as mapped", next(sizes), next(sizes))
        )
    given = (x for x in program.entry.parameters if x.name not in workload.constants)
    used = {name for each in calls for name in each.arguments}
    body = replace(
        body, children=(*body.children[:-1], *calls), buffers=tuple(x for x in tensors.values() if x.name in used)
    )
    entry = replace(program.entry, parameters=(*given, *(buffer for buffer, _ in weights.values())), body=body)
    values = {name: x for name, x in constants.items() if name not in workload.constants}
    values |= {buffer.name: stored for buffer, stored in weights.values()}
    return replace(program, entry=entry, functions=tuple(functions), constants=values), tuple(records), updates


def _for_printing(function: Function, float_mode: FloatMode) -> Function:
    """The steps were free to reorder sums. From here on, statements have the float mode that was asked for."""

    def rule(node: Node) -> Node:
        if isinstance(node, Tile) and node.level and node.loops:
            axes = ", ".join(dict.fromkeys(loop.binding for loop in node.loops if loop.binding))
            return replace(node, note=f"spread over {axes}" if axes else f"walks the tile in {node.level}")
        return replace(node, float_mode=float_mode) if isinstance(node, Assign) else node

    return replace(function, body=rewrite(function.body, rule))
