"""Puts the schedule of one slice into the loops over all slices, between its cache reads and its cache write.

    for k_slice, h_slice:
        buffer input_cache, kernel_cache, output_cache
        copy input_cache <- input[8 * h_slice - 1 ...];  copy kernel_cache <- kernel[k_slice]
        ... whatever the other recipes make of the slice ...
        copy output[8 * h_slice ..., 32 * k_slice ...] <- output_cache

Every copy is in the innermost loop and is finished when it ends. Lowering hoists and overlaps them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.choose.cpu.operands import replaced
from tilewright.choose.scratchpad import transfers
from tilewright.choose.scratchpad.constants import stacked
from tilewright.choose.scratchpad.windows import Slice, Window, all_axes, dense_like, stored_order
from tilewright.core import scalar
from tilewright.core.affine import var
from tilewright.core.names import Namer
from tilewright.core.scalar import Load
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv
from tilewright.kernel.kernel import Derived, Kernel, KernelStage, Scheduled
from tilewright.tree.formula import Formula, identity, subscripts
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import Buffer, Function, Loop, Node, Scope, nest
from tilewright.tree.traversal import declarations, local_buffers, map_loads, rename_buffers

Recipe = Callable[[Kernel], Scheduled]


@dataclass(frozen=True, slots=True)
class Cache:
    """How a window is held in the scratchpad."""

    level: str
    copies: int = 1
    layout: Layout | None = None
    """By default it is dense, with its axes in the operand's order."""
    filled: tuple[int, ...] | None = None
    """The part of the window that is ever needed, if that is not all."""
    over: str = ""
    """For the written window: another, no smaller, that is dead by then and whose cache it takes over."""


def nest_slices(
    group: Kernel,
    piece: Slice,
    caches: Mapping[str, Cache],
    recipe: Recipe,
    vector_bytes: int = 0,
    level: str = "",
    reduction_loops: int = 0,
) -> Scheduled:
    """A window without a cache is used where it is. What only the slice itself needs is kept at `level`.

    The last `reduction_loops` of the slice's loops run over parts of the reduction.
    """
    nester = _Nester(group, piece, caches, vector_bytes)
    outer = piece.loops[: len(piece.loops) - reduction_loops]
    if not reduction_loops:
        local = tuple(Buffer(x.name, x.source.dtype, x.shape, _kept_layout(x), level) for x in piece.intermediates)
        body = nester.with_transfers([(piece.stages, local, outer)], recipe)
    else:
        partial, (start, step, finish) = _in_parts(piece, nester.namer("partial"), level)
        nester.given[partial.name] = partial
        inner = nest(piece.loops[len(outer) :], nester.with_transfers([((step,), (), piece.loops)], recipe))
        body = nester.with_transfers([((start,), (), outer), inner, ((finish,), (), outer)], recipe)
        body = replace(body, buffers=(*body.buffers, partial))
    tensors = [buffer for buffer in group.parameters if buffer.name not in group.constants]
    function = Function("layer", (*tensors[:-1], *nester.constants, *tensors[-1:]), nest(outer, body))
    derived = {buffer.name: how for buffer, how in nester.constants.items()}
    macs = _macs(piece.stages) * math.prod(loop.extent or 0 for loop in piece.loops)
    executed = None if macs == _macs(group.stages) else macs
    return replace(_combined(nester.parts), function=function, derived=derived, executed_macs=executed)


def _macs(stages: Sequence[KernelStage]) -> int:
    products = (stage.formula for stage in stages if isinstance(stage.op, Conv | Contract))
    return sum(math.prod(extent for _, extent in all_axes(formula)) for formula in products)


def stage_group(group: Kernel, stage: KernelStage) -> Kernel:
    """One stage by itself, with the intermediates that it uses as parameters."""
    read = dict.fromkeys(load.buffer for load in stage.loads() if load.buffer != stage.output)
    parameters = tuple(group.buffers[name] for name in (*read, stage.output))
    return Kernel(parameters, (stage,), (), group.float_mode)


def in_turn(group: Kernel, sliced: Callable[[Kernel], Scheduled | None]) -> Scheduled | None:
    """One stage after the other, each as `sliced` makes it. None if that fails for any."""
    parts, nodes, constants = [], list[Node](), dict[Buffer, Derived]()
    tensors = [buffer for buffer in group.parameters if buffer.name not in group.constants]
    schedules = [sliced(stage_group(group, stage)) for stage in group.stages]
    local = {buffer.name for x in schedules if x for buffer in local_buffers(x.function.body)}
    shared = {buffer.name for buffer in (*tensors, *group.intermediates)}
    namer = Namer(local | shared)
    for scheduled in schedules:
        if scheduled is None:
            return None
        function = scheduled.function
        hiding = shared.intersection(buffer.name for buffer in local_buffers(function.body))
        names = {name: namer(name) for name in (*scheduled.derived, *sorted(hiding))}
        for buffer in function.parameters:
            if buffer.name in scheduled.derived:
                constants[replace(buffer, name=names[buffer.name])] = scheduled.derived[buffer.name]
        parts.append((scheduled, 1))
        nodes.append(rename_buffers(function.body, names))
    function = Function("layer", (*tensors[:-1], *constants, *tensors[-1:]), Scope(tuple(nodes), group.intermediates))
    return replace(_combined(parts), function=function, derived={x.name: how for x, how in constants.items()})


def _combined(parts: Sequence[tuple[Scheduled, int]]) -> Scheduled:
    """The figures of these schedules, each run so many times, with the function of the slowest."""
    slowest = max(parts, key=lambda part: part[0].cycles * part[1])[0]
    cycles, compute = (sum(getattr(x, key) * times for x, times in parts) for key in ("cycles", "compute_cycles"))
    return Scheduled(slowest.function, slowest.description, cycles, compute, slowest.bottleneck)


def _kept_layout(window: Window) -> Layout:
    return dense_like(window.source, window.shape)


def _in_parts(piece: Slice, name: str, level: str) -> tuple[Buffer, tuple[KernelStage, KernelStage, KernelStage]]:
    """A buffer of partial results, and the stages that start them, take one part of the reduction, and finish."""
    (stage,) = piece.stages
    formula, reduction = stage.formula, stage.formula.reduction
    assert reduction
    depth = {x: n for n, p in enumerate(stored_order(piece.windows[-1].source)) for x in formula.indices[p].variables}
    order = sorted(range(len(formula.axes)), key=lambda position: depth.get(formula.axes[position][0], -1))
    shape = tuple(extent for _, extent in formula.axes)
    partial = Buffer(name, reduction.term.dtype, shape, Layout.ordered(shape, order), level)
    own = partial.at(*subscripts(formula.axes))
    start = Formula.of(formula.axes, identity(reduction.combiner, partial.dtype))
    step = Formula.of(formula.axes, scalar.apply(reduction.combiner, own, reduction.result), reduction)
    finish = Formula(formula.axes, formula.indices, replaced(formula.value, reduction.result, own))
    return partial, (
        KernelStage("start", name, start),
        KernelStage(name, name, step, stage.op),
        KernelStage(stage.label, stage.output, finish),
    )


_Work = tuple[tuple[KernelStage, ...], tuple[Buffer, ...], tuple[Loop, ...]]
"""Stages, their intermediates, and the loops around them."""


class _Nester:
    def __init__(self, group: Kernel, piece: Slice, caches: Mapping[str, Cache], vector_bytes: int) -> None:
        self.group, self.piece, self.caches, self.vector_bytes = group, piece, caches, vector_bytes
        self.windows = {window.name: window for window in piece.windows}
        self.namer = Namer([*self.windows, *group.buffers])
        self.given: dict[str, Buffer] = {}
        self.constants: dict[Buffer, Derived] = {}
        self.parts: list[tuple[Scheduled, int]] = []

    def with_transfers(self, steps: Sequence[_Work | Node], recipe: Recipe) -> Scope:
        staging = _Staging({}, [], [], [])
        nodes = [self._embedded(*step, recipe, staging) if isinstance(step, tuple) else step for step in steps]
        return Scope((*staging.fills, *staging.reads, *nodes, *staging.writes), tuple(staging.buffers.values()))

    def _is_constant(self, window: Window) -> bool:
        return window.source.name in self.group.constants

    def _as_seen(self, window: Window) -> Buffer:
        """The buffer that the slice is scheduled for. It has the strides of whatever will stand for it."""
        buffer = Buffer(window.name, window.source.dtype, window.shape)
        if self._is_constant(window):
            return replace(buffer, constant=True)
        if cache := self.caches.get(window.name):
            layout = cache.layout or _kept_layout(self.windows[cache.over or window.name])
            return replace(buffer, layout=layout, level=cache.level)
        spread = {f"d{position}": axis(position) * step for position, step in enumerate(window.steps)}
        stored = window.source.stored
        layout = replace(stored, indices=tuple(index.substitute(spread) for index in stored.indices))
        return replace(buffer, layout=layout, level=window.source.level)

    def _embedded(
        self,
        stages: tuple[KernelStage, ...],
        local: tuple[Buffer, ...],
        loops: tuple[Loop, ...],
        recipe: Recipe,
        staging: _Staging,
    ) -> Node:
        used = {name for stage in stages for name in (stage.output, *(load.buffer for load in stage.loads()))}
        windows = [window for window in self.piece.windows if window.name in used]
        buffers = [*map(self._as_seen, windows), *self.given.values()]
        buffers.sort(key=lambda buffer: buffer.name == stages[-1].output)
        constants = frozenset(window.name for window in windows if self._is_constant(window))
        scheduled = recipe(Kernel(tuple(buffers), stages, local, self.group.float_mode))
        self.parts.append((scheduled, math.prod(loop.extent or 0 for loop in loops)))
        function = scheduled.function
        for name in declarations(function):
            self.namer(name)
        moves: dict[str, Callable[[Load], Load]] = {}
        for parameter in function.parameters:
            derived = scheduled.derived.get(parameter.name)
            if derived or parameter.name in constants:
                window = self.windows[derived.source if derived else parameter.name]
                moves[parameter.name] = self._constant(parameter, window, derived, staging)
            elif parameter.name in self.windows:
                moves[parameter.name] = self._tensor(parameter, self.windows[parameter.name], staging)
        return map_loads(function.body, lambda load: moves[load.buffer](load) if load.buffer in moves else load)

    def _tensor(self, parameter: Buffer, window: Window, staging: _Staging) -> Callable[[Load], Load]:
        held = self.caches.get(window.name)
        if held is None:
            return lambda load: window.in_source(load.indices)
        if not held.over:
            name = self.namer(f"{parameter.name}_cache")
            staging.buffers[window.name] = replace(parameter, name=name, copies=held.copies)
        cache = staging.buffers[held.over or window.name]
        needed, ranges = replace(window, shape=held.filled or window.shape), self.piece.ranges
        (staging.writes if window.written else staging.reads).append(transfers.transfer(needed, cache, ranges))
        if not window.written:
            # A vector must stay within one block of a blocked axis.
            run = cache.stored.shape[-1] if cache.shape and not cache.stored.indices[-1].variable else self.vector_bytes
            staging.fills += transfers.fills(needed, cache, ranges, min(run, self.vector_bytes // cache.dtype.size))
        return lambda load: replace(load, buffer=cache.name)

    def _constant(
        self, parameter: Buffer, window: Window, derived: Derived | None, staging: _Staging
    ) -> Callable[[Load], Load]:
        loops = [loop for loop in self.piece.loops if loop.name in window.loops]
        stored, first = parameter.stored, tuple(var(loop.name) for loop in loops)
        is_free = parameter.name not in {buffer.name for buffer in self.constants}
        name = parameter.name if is_free else self.namer(parameter.name)
        stack = Buffer(name, parameter.dtype, tuple(loop.extent or 0 for loop in loops) + stored.shape, constant=True)
        self.constants[stack] = stacked(window, loops, parameter, derived)
        held = self.caches.get(window.name)
        if held is None:
            return lambda load: stack.at(*first, *stored.locate(load.indices))
        cache = Buffer(self.namer(f"{name}_cache"), stack.dtype, stored.shape, level=held.level, copies=held.copies)
        staging.buffers[cache.name] = cache
        staging.reads.append(transfers.whole_transfer(stack, first, cache))
        return lambda load: cache.at(*stored.locate(load.indices))


@dataclass(slots=True)
class _Staging:
    """What goes around the computation in one scope."""

    buffers: dict[str, Buffer]
    fills: list[Node]
    reads: list[Node]
    writes: list[Node]
