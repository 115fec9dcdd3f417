"""Chooses the schedule of a whole model: which layers are joined, where tensors stay, and each layer's steps."""

from __future__ import annotations

from dataclasses import replace

from tilewright.choose.scratchpad.options import Slicing
from tilewright.plan.in_place import update_in_place
from tilewright.plan.kernels import kernel_of
from tilewright.plan.layers import Plan, all_layers
from tilewright.plan.replay import Trees
from tilewright.plan.scheduler import Scheduler
from tilewright.plan.scratchpad import Room, chain_for_slicing, place_in_scratchpad
from tilewright.steps.schedule import Automatic, Keep, Schedule, Section


def choose_schedule(
    layers: Plan, scheduler: Scheduler, slicing: Slicing | None, room: Room | None, trees: Trees
) -> Schedule:
    """For layers that have been joined. The trees that were built on the way are left in `trees`, for the replay."""
    layers = chain_for_slicing(layers, scheduler.float_mode) if slicing and slicing.fuse else layers
    placement = place_in_scratchpad(update_in_place(layers), scheduler, slicing, room)
    sections, kept = [], set[str]()
    for layer in all_layers(placement.plan.items):
        kernel, views = kernel_of(layer, scheduler.float_mode)
        scheduled = placement.sliced.get(layer) or scheduler.kernel(kernel).scheduled
        trees[replace(kernel, low_memory=0), scheduled.steps] = scheduled
        keeps = []
        for name, view in views.items():
            is_blocked = view.buffer.is_blocked and view.constant is None
            if (view.buffer.level or is_blocked) and view.storage not in kept:
                kept.add(view.storage)
                keeps.append(Keep(name, view.buffer.level, is_blocked))
        sections.append(Section(layer.names, (*keeps, *scheduled.steps)))
    return Schedule.of(sections, placement.scratchpad_bytes)


def leaves_choices(schedule: Schedule, layers: Plan) -> bool:
    """Whether a user's schedule leaves out a layer, or asks for the automatic steps of one."""
    named = {name for section in schedule.sections for name in section.layers}
    is_open = any(isinstance(step, Automatic) for section in schedule.sections for step in section.steps)
    return is_open or any(layer.names[0] not in named for layer in all_layers(layers.items))


def completed(given: Schedule, automatic: Schedule) -> Schedule:
    """The user's sections with the automatic steps filled in, and the automatic sections for all other layers."""
    chosen = {name: section for section in automatic.sections for name in section.layers}
    named = [name for section in given.sections for name in section.layers]
    sections = []
    for section in given.sections:
        own = chosen[section.layers[0]]
        # A function goes by the first of the layers that it joins, so one name may stand for them all.
        is_same = own.layers == section.layers or (len(section.layers) == 1 == sum(x in named for x in own.layers))
        if is_same and section.steps and isinstance(section.steps[0], Automatic):
            computes = section.computes if own.layers == section.layers else ""
            section = replace(section, layers=own.layers, steps=(*own.steps, *section.steps[1:]), computes=computes)
        sections.append(section)
    taken = {name for section in sections for name in section.layers}
    for section in automatic.sections:
        rest = tuple(name for name in section.layers if name not in taken)
        sections += [section] if rest == section.layers else [Section((name,), (Automatic(),)) for name in rest]
    return Schedule.of(
        sections, automatic.scratchpad_bytes if given.scratchpad_bytes is None else given.scratchpad_bytes
    )
