"""Shares a scratchpad between the tensors that stay in it from layer to layer, and the layers' own slices.

A tensor stays if the layers that it lives through are then faster together, with less room for their slices but
without its copies. Layers inside branches and loops run from main memory, so that what is copied never depends on data.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.choose.scratchpad.blocks import activation_layout, is_activation
from tilewright.choose.scratchpad.chains import is_chain, schedule_chain
from tilewright.choose.scratchpad.options import DOCS, Slicing
from tilewright.choose.scratchpad.recipe import inside_scratchpad, schedule_sliced
from tilewright.choose.scratchpad.routines import provision
from tilewright.choose.scratchpad.search import Search
from tilewright.core.diagnostics import TilewrightError
from tilewright.cost.copies import aligned_size, copy_cycles, scratchpad_of
from tilewright.graph.ops.custom import Custom
from tilewright.hardware.target import Memory, Target
from tilewright.kernel.kernel import Kernel, Scheduled
from tilewright.plan import naming
from tilewright.plan.assembly import group_of
from tilewright.plan.groups import join, storage_users
from tilewright.plan.layers import Item, Layer, Plan, View, all_layers, storage_used
from tilewright.plan.scheduler import Scheduler
from tilewright.tree.nodes import Buffer, FloatMode

UNLIMITED = 1 << 40
UNSLICED_CYCLES = 1e15
"""Stands for a layer that runs from main memory, which is worse than any slices."""


@dataclass(frozen=True, slots=True)
class Placement:
    plan: Plan
    scheduler: Scheduler
    memory: Memory | None = None
    """The scratchpad, as far as the model may use it."""
    allowances: Mapping[Kernel, tuple[Search, int]] = field(default_factory=dict)
    """For each group that may be sliced: the ways to, and its bytes of the scratchpad."""

    def schedule(self, group: Kernel) -> Scheduled:
        """In slices if any fit, and otherwise from main memory."""
        if group in self.allowances:
            inside = self.scheduler.on(inside_scratchpad(self.scheduler.target))
            search, budget = self.allowances[group]
            if _is_fused(search):
                assert search.slicing
                return schedule_chain(group, search.target, search.slicing, budget, inside.group)
            if sliced := schedule_sliced(group, search, budget, inside.group):
                return sliced
        return self.scheduler.group(group)


@dataclass(frozen=True, slots=True)
class _Sliced:
    search: Search
    storage: Mapping[str, str]
    """Of each parameter."""

    def cycles(self, resident: set[str], budget: int) -> float:
        choice = self.search.best(frozenset(name for name, x in self.storage.items() if x in resident), budget)
        return choice.cycles if choice else UNSLICED_CYCLES


def place_in_scratchpad(plan: Plan, scheduler: Scheduler, schedule: object, room: int | None = None) -> Placement:
    """`schedule` is the user's, which may be a `Slicing`. At most `room` bytes of the scratchpad are used."""
    target, float_mode = scheduler.target, scheduler.float_mode
    memory, slicing = scratchpad_of(target), schedule if isinstance(schedule, Slicing) else None
    if slicing and memory is None:
        what = f"the target {target.name} has no scratchpad to slice for"
        raise TilewrightError(what, remedy="Choose a target that has one, or leave out the slicing.", docs=DOCS)
    if memory is None or scheduler.plain or room == 0:
        return Placement(plan, scheduler)
    capacity = min(memory.size or UNLIMITED, room or UNLIMITED)
    searches: dict[Kernel, Search] = {}

    def examine(layer: Layer) -> _Sliced:
        group, views = group_of(layer, float_mode)
        if group not in searches:
            searches[group] = _search(layer, group, target, slicing, capacity, room is None)
        return _Sliced(searches[group], {name: view.storage for name, view in views.items()})

    def examine_all(plan: Plan) -> dict[int, _Sliced]:
        return {n: examine(x) for n, x in enumerate(plan.items) if isinstance(x, Layer) and x.stages and not x.frugal}

    plan = _chained(plan, float_mode) if slicing and slicing.fuse else plan
    plan = _blocked(plan, examine_all(plan)) if slicing else plan
    layers = examine_all(plan)
    resident, budgets = _choose_residents(plan, layers, target, capacity)
    plan = _changed(plan, resident, lambda buffer: replace(buffer, level=memory.name))
    items = (_provisioned(item, target, budget) for item, budget in zip(plan.items, budgets, strict=True))
    plan = replace(plan, items=tuple(items))
    allowances: dict[Kernel, tuple[Search, int]] = {}
    for position, sliced in layers.items():
        layer = plan.items[position]
        assert isinstance(layer, Layer)
        group = group_of(layer, float_mode)[0]
        # Equal groups share one function, which must suit the tightest of them.
        allowances[group] = sliced.search, min(budgets[position], allowances.get(group, (None, capacity))[1])
    for layer in all_layers([item for item in plan.items if not isinstance(item, Layer)]):
        allowances.pop(group_of(layer, float_mode)[0], None)
    return Placement(plan, scheduler, replace(memory, size=capacity), allowances)


def _search(
    layer: Layer, group: Kernel, target: Target, slicing: Slicing | None, capacity: int, strict: bool
) -> Search:
    search = Search(group, target, slicing)
    if not slicing or not search.images or search.best(frozenset(), capacity):
        return search
    if strict and (slicing.h_split or slicing.k_split) and (least := search.least_bytes()):
        what = f"its slices need {least} bytes of scratchpad, over the limit of {capacity}"
        raise TilewrightError(
            what, f"layer {naming.layer_name(layer)}", "Lower h_split or k_split, or leave them out.", DOCS
        )
    return Search(group, target)


def _is_fused(search: Search) -> bool:
    return bool(search.slicing and search.slicing.fuse) and is_chain(search.group)


def _chained(plan: Plan, float_mode: FloatMode) -> Plan:
    """Joins each convolution or pool to the next, where the two can be sliced together."""
    users, items = storage_users(plan), list[Item]()
    for item in plan.items:
        pair = [x for x in (*items[-1:], item) if isinstance(x, Layer) and len(x.stages) == 1]
        both = join(pair, users) if len(pair) == 2 else None
        if both and is_chain(group_of(both, float_mode)[0]):
            items[-1] = both
        else:
            items.append(item)
    return replace(plan, items=tuple(items))


def _provisioned(item: Item, target: Target, budget: int) -> Item:
    if not isinstance(item, Layer) or item.procedure is None or not any(isinstance(x.op, Custom) for x in item.nodes):
        return item
    operands = [view.buffer for view in item.views.values()]
    return replace(item, procedure=provision(item.procedure, operands, item.outputs, target, budget))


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
    resident, budgets = set[str](), [capacity] * len(plan.items)
    fused = {position for position, layer in layers.items() if _is_fused(layer.search)}
    # A tensor that is soon dead stands in the way of few layers, so those come first.
    for storage, uses in sorted(_tensors(plan).items(), key=lambda item: item[1][-1][0] - item[1][0][0]):
        size = aligned_size(max(view.buffer.bytes for _, view in uses), target)
        span = range(uses[0][0], uses[-1][0] + 1)
        if size > min(budgets[position] for position in span) or not fused.isdisjoint(span):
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
