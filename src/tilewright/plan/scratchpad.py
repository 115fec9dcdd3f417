"""Shares a scratchpad between the tensors that stay in it from layer to layer, and the layers' own slices.

A tensor stays if the layers that it lives through are then faster together, with less room for their slices but
without its copies. Layers inside branches and loops run from main memory, so that what is copied never depends on data.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.core.diagnostics import TilewrightError
from tilewright.cost.copies import alignment_for, copy_cycles, scratchpad_of
from tilewright.hardware.target import Target
from tilewright.plan import naming
from tilewright.plan.assembly import group_of
from tilewright.plan.layers import Layer, Plan, View, all_layers, storage_used
from tilewright.schedule.group import Group, Scheduled
from tilewright.schedule.recipes.choice import schedule_group
from tilewright.schedule.slicing.blocks import activation_layout, is_activation
from tilewright.schedule.slicing.options import DOCS, Slicing
from tilewright.schedule.slicing.recipe import inside_scratchpad, schedule_sliced
from tilewright.schedule.slicing.search import Search
from tilewright.tree.nodes import Buffer, FloatMode

UNSLICED_CYCLES = 1e15
"""Stands for a layer that runs from main memory, which is worse than any slices."""


@dataclass(frozen=True, slots=True)
class Placement:
    plan: Plan
    target: Target
    allowances: Mapping[Group, tuple[Search, int]] = field(default_factory=dict)
    """For each group that may be sliced: the ways to, and its bytes of the scratchpad."""

    def sliced(self, group: Group, threads: int) -> Scheduled | None:
        """None for a group that runs from main memory."""
        if group not in self.allowances:
            return None
        inside = inside_scratchpad(self.target)

        def recipe(piece: Group) -> Scheduled:
            return schedule_group(piece, inside, threads, inside.memories[0].name)

        return schedule_sliced(group, *self.allowances[group], recipe)


@dataclass(frozen=True, slots=True)
class _Sliced:
    search: Search
    storage: Mapping[str, str]
    """Of each parameter."""

    def cycles(self, resident: set[str], budget: int) -> float:
        choice = self.search.best(frozenset(name for name, x in self.storage.items() if x in resident), budget)
        return choice.cycles if choice else UNSLICED_CYCLES


def place_in_scratchpad(plan: Plan, target: Target, float_mode: FloatMode, schedule: object = "auto") -> Placement:
    """`schedule` is the user's: `auto`, `none` for nothing in the scratchpad, or a `Slicing`."""
    memory, slicing = scratchpad_of(target), schedule if isinstance(schedule, Slicing) else None
    if memory is None or schedule == "none":
        if slicing:
            what = f"the target {target.name} has no scratchpad to slice for"
            raise TilewrightError(what, remedy="Choose a target that has one, or leave out the slicing.", docs=DOCS)
        return Placement(plan, target)
    capacity = memory.size or 1 << 40
    searches: dict[Group, Search] = {}

    def examine(layer: Layer) -> _Sliced:
        group, views = group_of(layer, float_mode)
        if group not in searches:
            searches[group] = _search(layer, group, target, slicing, capacity)
        return _Sliced(searches[group], {name: view.storage for name, view in views.items()})

    def examine_all(plan: Plan) -> dict[int, _Sliced]:
        return {n: examine(x) for n, x in enumerate(plan.items) if isinstance(x, Layer) and x.procedure is None}

    plan = _blocked(plan, examine_all(plan)) if slicing else plan
    layers = examine_all(plan)
    resident, budgets = _choose_residents(plan, layers, target, capacity)
    plan = _changed(plan, resident, lambda buffer: replace(buffer, level=memory.name))
    allowances: dict[Group, tuple[Search, int]] = {}
    for position, sliced in layers.items():
        layer = plan.items[position]
        assert isinstance(layer, Layer)
        group = group_of(layer, float_mode)[0]
        # Equal groups share one function, which must suit the tightest of them.
        allowances[group] = sliced.search, min(budgets[position], allowances.get(group, (None, capacity))[1])
    for layer in all_layers([item for item in plan.items if not isinstance(item, Layer)]):
        allowances.pop(group_of(layer, float_mode)[0], None)
    return Placement(plan, target, allowances)


def _search(layer: Layer, group: Group, target: Target, slicing: Slicing | None, capacity: int) -> Search:
    search = Search(group, target, slicing)
    if not slicing or not search.images or search.best(frozenset(), capacity):
        return search
    if (slicing.h_split or slicing.k_split) and (least := search.least_bytes()):
        what = f"its slices need {least} bytes of scratchpad, over the limit of {capacity}"
        raise TilewrightError(
            what, f"layer {naming.layer_name(layer)}", "Lower h_split or k_split, or leave them out.", DOCS
        )
    return Search(group, target)


def _tensors(plan: Plan) -> dict[str, list[tuple[int, View]]]:
    """The uses of each storage that is the model's own, and that only layers outside branches and loops touch."""
    excluded = {view.storage for view in plan.inputs + plan.outputs}
    uses = defaultdict(list)
    for position, item in enumerate(plan.items):
        if not isinstance(item, Layer):
            excluded |= storage_used(item)
            continue
        inner = {stage.output for stage in item.stages} - set(item.outputs)
        for name, view in item.views.items():
            if view.constant is None and name not in inner:
                uses[view.storage].append((position, view))
    return {storage: found for storage, found in uses.items() if storage not in excluded}


def _changed(plan: Plan, storages: set[str], change: Callable[[Buffer], Buffer]) -> Plan:
    def views(layer: Layer) -> dict[str, View]:
        return {n: replace(x, buffer=change(x.buffer)) if x.storage in storages else x for n, x in layer.views.items()}

    return replace(plan, items=tuple(replace(x, views=views(x)) if isinstance(x, Layer) else x for x in plan.items))


def _blocked(plan: Plan, layers: Mapping[int, _Sliced]) -> Plan:
    """Stores the images that only blocked layers use in blocks."""
    storages = {
        storage
        for storage, uses in _tensors(plan).items()
        if all(position in layers and layers[position].search.images for position, _ in uses)
        and len({(view.buffer.shape, view.buffer.layout) for _, view in uses}) == 1
        and is_activation(uses[0][1].buffer)
    }
    return _changed(plan, storages, lambda buffer: replace(buffer, layout=activation_layout(buffer.shape)))


def _choose_residents(
    plan: Plan, layers: Mapping[int, _Sliced], target: Target, capacity: int
) -> tuple[set[str], Sequence[int]]:
    """The storage that stays in the scratchpad, and what that leaves for each item of the plan."""
    resident, budgets, alignment = set[str](), [capacity] * len(plan.items), alignment_for(target)
    # A tensor that is soon dead stands in the way of few layers, so those come first.
    for storage, uses in sorted(_tensors(plan).items(), key=lambda item: item[1][-1][0] - item[1][0][0]):
        size = math.ceil(max(view.buffer.bytes for _, view in uses) / alignment) * alignment
        span = range(uses[0][0], uses[-1][0] + 1)
        if size > min(budgets[position] for position in span):
            continue
        # A layer that is not sliced saves at least one pass over main memory.
        gain = sum(copy_cycles(target.memories[0], size, 1) for position, _ in uses if position not in layers)
        for position in layers.keys() & span:
            layer, budget = layers[position], budgets[position]
            gain += layer.cycles(resident, budget) - layer.cycles(resident | {storage}, budget - size)
        if gain >= 0:
            resident.add(storage)
            for position in span:
                budgets[position] -= size
    return resident, budgets
