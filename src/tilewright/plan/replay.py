"""Makes a program of a model's layers and a schedule, whether the compiler chose that or a user wrote it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.core.diagnostics import suggest
from tilewright.cost.copies import scratchpad_of
from tilewright.kernel.directive import Directive, ScheduleError
from tilewright.kernel.kernel import Kernel
from tilewright.plan import naming
from tilewright.plan.assembly import LayerRecord, assemble
from tilewright.plan.groups import join, storage_users
from tilewright.plan.in_place import update_in_place
from tilewright.plan.kernels import kernel_of
from tilewright.plan.layers import Item, Layer, Plan, all_layers, map_blocks
from tilewright.plan.scheduler import Scheduler
from tilewright.plan.scratchpad import can_be_blocked, own_tensors, with_blocks, with_changed_storage
from tilewright.steps.schedule import DOCS, Automatic, Keep, Schedule, Section
from tilewright.steps.scheduled import Scheduled
from tilewright.tree.nodes import Node, Program, Tile
from tilewright.tree.traversal import children, walk

Trees = dict[tuple[Kernel, tuple[Directive, ...]], Scheduled]
"""What these steps made of this kernel before."""
MAX_STEPS = 500
"""For each stage of a layer."""
MAX_NODES, MAX_UNROLLED_STATEMENTS = 20_000, 100_000
_OTHER_MODEL = "If the schedule is for another model or other options, compile without it to get a new one."


def checked_for(layers: Plan, schedule: Schedule) -> Schedule:
    """The schedule, once every section is seen to name layers of this model that no other section names."""
    known, seen, sections = [layer.names[0] for layer in all_layers(layers.items)], set[str](), []
    names = set(known)
    for section in schedule.sections:
        if not section.layers and section.steps == (Automatic(),):
            continue
        if not section.layers and len(known) != 1:
            remedy = (
                f"Put a line such as `layer {next(iter(known), 'conv')}:` above them, or call Schedule.layer first."
            )
            raise ScheduleError("these steps do not say which layer they are for", section.steps[0].where, remedy, DOCS)
        sections.append(replace(section, layers=section.layers or tuple(known)))
        for name in sections[-1].layers:
            if name not in names:
                remedy = f"{suggest(name, known)} {_OTHER_MODEL}"
                raise ScheduleError(f"the model has no layer {name}", section.where, remedy, DOCS)
            if name in seen:
                raise ScheduleError(f"the layer {name} is scheduled twice", section.where, "Keep one of the two.")
            seen.add(name)
    return Schedule.of(sections, schedule.scratchpad_bytes)


def replay(
    layers: Plan, schedule: Schedule, scheduler: Scheduler, trees: Trees
) -> tuple[Program, tuple[LayerRecord, ...], Schedule]:
    """`schedule` must cover every layer. The one that is returned has the layers in order, and no `automatic()`."""
    target, sections = scheduler.machine.target, {section.layers[0]: section for section in schedule.sections}
    plan, computes = _joined(layers, sections)
    plan = _with_kept_tensors(update_in_place(plan), sections, scheduler)
    recorded = []

    def build(layer: Layer, kernel: Kernel) -> Scheduled:
        given = sections[layer.names[0]].steps
        steps = tuple(step for step in given if not isinstance(step, Keep))
        if (scheduled := trees.get((kernel, steps))) is None:
            is_open = bool(steps) and isinstance(steps[0], Automatic)
            start = scheduler.kernel(kernel).scheduled if is_open else Scheduled(kernel, target)
            try:
                scheduled = trees[kernel, steps] = _after(start, steps[1:] if is_open else steps)
            except ScheduleError as error:
                where = f"in the layer {layer.names[0]}"
                raise ScheduleError([replace(x, where=f"{x.where} {where}") for x in error.problems]) from None
        keeps = (step for step in given if isinstance(step, Keep))
        recorded.append(Section(layer.names, (*keeps, *scheduled.steps), computes[layer.names[0]]))
        return scheduled

    program, records = assemble(plan, build, scheduler.float_mode)
    return program, records, Schedule.of(recorded, schedule.scratchpad_bytes)


def _after(start: Scheduled, steps: Sequence[Directive]) -> Scheduled:
    """From the first step that the quick test does not pass, isl decides, as it does for a loop nest."""
    if len(steps) > (most := MAX_STEPS * max(len(start.kernel.stages), 1)) and steps[most].where:
        raise ScheduleError(f"the layer has more than the limit of {most:,} steps", steps[most].where)
    for position, step in enumerate(steps):
        if (longer := start.attempt(step)) is None:
            from tilewright.steps.polyhedral.directed import settled
            from tilewright.tree.polyhedra import limited_effort

            with limited_effort(f"{step.where}, {step}: checking the steps from here on"):
                return settled(start, steps[position:])
        start = longer
        if step.where and start.tree:
            _check_size(start.tree.body, step)
    return start


def _check_size(body: Node, step: Directive) -> None:
    """A few steps that each copy the loops could make more code than any compiler can take."""
    if sum(1 for _ in walk(body)) > MAX_NODES:
        raise step.blamed(ScheduleError(f"makes more than the limit of {MAX_NODES:,} loops and statements"))
    if _unrolled_statements(body) > MAX_UNROLLED_STATEMENTS:
        what = f"makes more than the limit of {MAX_UNROLLED_STATEMENTS:,} statements, once they are unrolled"
        raise step.blamed(ScheduleError(what, remedy="Unroll fewer loops, or give unroll a factor."))


def _unrolled_statements(node: Node) -> int:
    copies = math.prod(x.extent or 1 for x in node.loops if x.unroll) if isinstance(node, Tile) else 1
    return copies * max(sum(map(_unrolled_statements, children(node))), 1)


def _joined(layers: Plan, sections: Mapping[str, Section]) -> tuple[Plan, dict[str, str]]:
    """The plan with one layer for each section, and what each computes."""
    users, computes = storage_users(layers), {}

    def in_block(items: tuple[Item, ...]) -> tuple[Item, ...]:
        result, position = list[Item](), 0
        while position < len(items):
            item, count = items[position], 1
            if isinstance(item, Layer):
                section = sections.get(item.names[0]) or next(x for x in sections.values() if item.names[0] in x.layers)
                count = len(section.layers)
                item = _one_layer(items[position : position + count], section, users)
                computes[item.names[0]] = found = naming.describe(item)
                if section.computes not in ("", found):
                    what = (
                        f"the layer {' + '.join(section.layers)} is ({found}) in this model, not ({section.computes})"
                    )
                    raise ScheduleError(what, section.where, _OTHER_MODEL, DOCS)
            result.append(item)
            position += count
        return tuple(result)

    return replace(layers, items=map_blocks(layers.items, in_block)), computes


def _one_layer(items: Sequence[Item], section: Section, users: Counter[str]) -> Layer:
    run = [item for item in items if isinstance(item, Layer)]
    if tuple(layer.names[0] for layer in run) == section.layers:
        if len(run) == 1:
            return run[0]
        if all(layer.stages for layer in run) and (joined := join(run, users)):
            return joined
    remedy = "Name neighbours in the order in which they run, of which only the last has a result that others read."
    raise ScheduleError(f"the layers {' + '.join(section.layers)} cannot be joined", section.where, remedy, DOCS)


def _with_kept_tensors(plan: Plan, sections: Mapping[str, Section], scheduler: Scheduler) -> Plan:
    steps = ((x, step) for x in all_layers(plan.items) for step in sections[x.names[0]].steps)
    keeps = [(layer, step) for layer, step in steps if isinstance(step, Keep)]
    if not keeps:
        return plan
    target, tensors, resident, in_blocks = scheduler.machine.target, own_tensors(plan), set(), set()
    memory = scratchpad_of(target)
    for layer, step in keeps:
        view = kernel_of(layer, scheduler.float_mode)[1].get(step.array)
        try:
            if view is None or view.storage not in tensors:
                raise ScheduleError(f"{step.array} does not pass between {layer.names[0]} and another layer alone")
            if memory is None or step.memory not in ("", memory.name):
                raise ScheduleError(f"the target {target.name} has no scratchpad {step.memory!r} for generated code")
            if step.blocked and not can_be_blocked(tensors[view.storage], plan, memory):
                raise ScheduleError(f"{step.array} is not an image that can be stored in blocks")
        except ScheduleError as error:
            raise step.blamed(error) from None
        resident |= {view.storage} if step.memory else set()
        in_blocks |= {view.storage} if step.blocked else set()
    assert memory
    return with_changed_storage(with_blocks(plan, in_blocks, memory), resident, lambda x: replace(x, level=memory.name))
