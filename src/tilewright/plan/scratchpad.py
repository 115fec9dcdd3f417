"""Shares a scratchpad between the tensors that stay in it from layer to layer, and the layers' own slices.

A tensor stays if the layers that it lives through are then faster together, with less room for their slices but
without its copies. Layers inside branches and loops run from main memory, so that what is copied never depends on data.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.choose.scratchpad.blocks import activation_layout, image_axes, is_activation
from tilewright.choose.scratchpad.operands import rewritten
from tilewright.choose.scratchpad.options import DOCS, Slicing
from tilewright.choose.scratchpad.pairs import is_pair, schedule_pair
from tilewright.choose.scratchpad.recipe import schedule_routine, schedule_sliced
from tilewright.choose.scratchpad.search import Search
from tilewright.core.diagnostics import TilewrightError
from tilewright.cost.copies import aligned_size, copy_cycles, scratchpad_of
from tilewright.graph.ops.custom import Custom
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Memory, Target
from tilewright.kernel.kernel import Kernel
from tilewright.plan import naming
from tilewright.plan.groups import join, storage_users
from tilewright.plan.kernels import kernel_of
from tilewright.plan.layers import Layer, Plan, View, storage_used
from tilewright.plan.partition import Run, partition
from tilewright.plan.scheduler import Scheduler
from tilewright.steps.scheduled import Scheduled
from tilewright.tree.nodes import Buffer, FloatMode

UNLIMITED = 1 << 40
UNSLICED_CYCLES = 1e15
"""Stands for a layer that runs from main memory, which is worse than any slices."""


@dataclass(frozen=True, slots=True)
class Room:
    """What a limit on RAM leaves of the scratchpad."""

    bytes: int
    holds_all: bool = False
    """Whether every tensor stays there if it fits, so that the model needs no workspace."""
    share: float = 1
    """The part of the free bytes that a layer's slices may take."""


@dataclass(frozen=True, slots=True)
class Placement:
    plan: Plan
    """The plan, with each tensor in its memory and its layout."""
    sliced: Mapping[Layer, Scheduled] = field(default_factory=dict)
    """The layers that compute in the scratchpad. The others run from main memory."""
    scratchpad_bytes: int | None = None
    """How much of the scratchpad the model may use, if that is not all."""


@dataclass(frozen=True, slots=True)
class _Sliced:
    kernel: Kernel
    search: Search
    storage: Mapping[str, str]
    """Of each parameter."""

    def cycles(self, resident: set[str], budget: int) -> float:
        choice = self.search.best(frozenset(name for name, x in self.storage.items() if x in resident), budget)
        return choice.cycles if choice else UNSLICED_CYCLES


def place_in_scratchpad(plan: Plan, scheduler: Scheduler, slicing: Slicing | None, room: Room | None) -> Placement:
    target, float_mode, memory = scheduler.machine.target, scheduler.float_mode, scratchpad_of(scheduler.machine.target)
    if slicing and memory is None:
        what = f"the target {target.name} has no scratchpad to slice for"
        raise TilewrightError(what, remedy="Choose a target that has one, or leave out the slicing.", docs=DOCS)
    if memory is None or scheduler.plain or (room and not room.bytes):
        return Placement(plan)
    capacity = min(memory.size or UNLIMITED, room.bytes if room else UNLIMITED)
    searches: dict[Kernel, Search] = {}

    def examine(layer: Layer) -> _Sliced:
        kernel, views = kernel_of(layer, float_mode)
        if kernel not in searches:
            searches[kernel] = _search(layer, kernel, scheduler.machine, slicing, capacity, room is None)
        return _Sliced(kernel, searches[kernel], {name: view.storage for name, view in views.items()})

    def examine_all(plan: Plan) -> dict[int, _Sliced]:
        layers = ((n, x) for n, x in enumerate(plan.items) if isinstance(x, Layer) and not x.has_sizes)
        return {n: examine(x) for n, x in layers if x.stages and not x.low_memory}

    plan = _blocked(plan, examine_all(plan), memory) if slicing else plan
    layers = examine_all(plan)
    pairs = {n for n, x in layers.items() if slicing and slicing.fuse and is_pair(x.kernel)}
    resident, budgets = _choose_residents(plan, layers, pairs, target, capacity, bool(room and room.holds_all))
    budgets = [int(budget * room.share) for budget in budgets] if room else budgets
    plan = with_changed_storage(plan, resident, lambda buffer: replace(buffer, level=memory.name))
    kernels = {x: kernel_of(x, float_mode)[0] for x in plan.items if isinstance(x, Layer)}
    # Equal kernels share one function, which must suit the tightest of them.
    tightest: dict[Kernel, int] = {}
    for item, budget in zip(plan.items, budgets, strict=True):
        if isinstance(item, Layer):
            tightest[kernels[item]] = min(budget, tightest.get(kernels[item], budget))

    @functools.cache
    def sliced(kernel: Kernel, search: Search | None) -> Scheduled | None:
        if search is None:
            return schedule_routine(kernel, scheduler.machine, tightest[kernel])
        if slicing and slicing.fuse and is_pair(kernel):
            return schedule_pair(kernel, scheduler.machine, slicing, tightest[kernel])
        return schedule_sliced(kernel, search, tightest[kernel])

    chosen: dict[Layer, Scheduled] = {}
    searched = {kernels[x]: layers[n].search for n, x in enumerate(plan.items) if isinstance(x, Layer) and n in layers}
    for layer, kernel in kernels.items():
        is_custom = any(isinstance(node.op, Custom) for node in layer.nodes) and layer.procedure is not None
        if (kernel in searched or is_custom) and (scheduled := sliced(kernel, searched.get(kernel))):
            chosen[layer] = scheduled
    return Placement(plan, chosen, capacity if capacity < (memory.size or UNLIMITED) else None)


def _search(
    layer: Layer, kernel: Kernel, machine: Machine, slicing: Slicing | None, capacity: int, strict: bool
) -> Search:
    if slicing and len(kernel.stages) == 1 and image_axes(kernel.stages[0]):
        search = Search(rewritten(kernel, machine, blocked=True)[0].kernel, machine, slicing)
        if search.best(frozenset(), capacity):
            return search
        if strict and (slicing.h_split or slicing.k_split) and (least := search.least_bytes()):
            what = f"its slices need {least} bytes of scratchpad, over the limit of {capacity}"
            remedy = "Lower h_split or k_split, or leave them out."
            raise TilewrightError(what, f"layer {naming.layer_name(layer)}", remedy, DOCS)
    return Search(rewritten(kernel, machine)[0].kernel, machine)


def chain_for_slicing(plan: Plan, float_mode: FloatMode) -> Plan:
    """Joins each convolution or pool to the next, where the two can be sliced together."""
    users = storage_users(plan)

    def offer(start: int, stop: int, _: float) -> Run | None:
        if stop - start == 1:
            return Run(plan.items[start], 1)
        pair = [x for x in plan.items[start:stop] if isinstance(x, Layer) and len(x.stages) == 1]
        both = join(pair, users) if len(pair) == 2 else None
        return Run(both, 1) if both and is_pair(kernel_of(both, float_mode)[0]) else None

    return replace(plan, items=tuple(run.item for run in partition(len(plan.items), 2, offer) or ()))


def own_tensors(plan: Plan) -> dict[str, list[tuple[int, View]]]:
    """The uses of each storage that is the model's own, and that only layers outside branches and loops touch."""
    excluded = {view.storage for view in plan.callers}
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


def with_changed_storage(plan: Plan, storages: set[str], change: Callable[[Buffer], Buffer]) -> Plan:
    def views(layer: Layer) -> dict[str, View]:
        return {n: replace(x, buffer=change(x.buffer)) if x.storage in storages else x for n, x in layer.views.items()}

    return replace(plan, items=tuple(replace(x, views=views(x)) if isinstance(x, Layer) else x for x in plan.items))


def can_be_blocked(uses: Sequence[tuple[int, View]], plan: Plan, memory: Memory) -> bool:
    """Whether a tensor is an image that formulas use, all in the same way."""
    layers = (plan.items[position] for position, _ in uses)
    is_alike = len({(view.buffer.shape, view.buffer.layout) for _, view in uses}) == 1
    return (
        is_alike and is_activation(uses[0][1].buffer, memory) and all(isinstance(x, Layer) and x.stages for x in layers)
    )


def with_blocks(plan: Plan, storages: set[str], memory: Memory) -> Plan:
    return with_changed_storage(plan, storages, lambda x: replace(x, layout=activation_layout(x.shape, memory)))


def _blocked(plan: Plan, layers: Mapping[int, _Sliced], memory: Memory) -> Plan:
    """Stores the images that only blocked layers use in blocks."""
    storages = {
        storage
        for storage, uses in own_tensors(plan).items()
        if can_be_blocked(uses, plan, memory)
        and all(position in layers and layers[position].search.images for position, _ in uses)
    }
    return with_blocks(plan, storages, memory)


def _choose_residents(
    plan: Plan, layers: Mapping[int, _Sliced], fused: set[int], target: Target, capacity: int, keeps_all: bool
) -> tuple[set[str], Sequence[int]]:
    """The storage that stays in the scratchpad, and what that leaves for each item of the plan."""
    resident, budgets = set[str](), [capacity] * len(plan.items)
    # A tensor that is soon dead stands in the way of few layers, so those come first.
    for storage, uses in sorted(own_tensors(plan).items(), key=lambda item: item[1][-1][0] - item[1][0][0]):
        size = aligned_size(max(view.buffer.bytes for _, view in uses), target)
        span = range(uses[0][0], uses[-1][0] + 1)
        if size > min(budgets[position] for position in span) or not fused.isdisjoint(span):
            continue
        # A layer that is not sliced saves at least one pass over main memory.
        gain = sum(copy_cycles(target.memories[0], size, 1) for position, _ in uses if position not in layers)
        for position in () if keeps_all else layers.keys() & span:
            layer, budget = layers[position], budgets[position]
            gain += layer.cycles(resident, budget) - layer.cycles(resident | {storage}, budget - size)
        if gain >= 0:
            resident.add(storage)
            for position in span:
                budgets[position] -= size
    return resident, budgets
