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

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import var
from tilewright.core.names import Namer
from tilewright.core.scalar import Load
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv
from tilewright.kernel.kernel import Derived, Kernel, KernelStage
from tilewright.kernel.reads import replaced
from tilewright.steps.describe import describe_schedule
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.slicing import transfers
from tilewright.steps.slicing.constants import stacked
from tilewright.steps.slicing.windows import SlicedKernel, Window, dense_like, stored_order
from tilewright.tree.formula import Formula, identity, subscripts
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import Buffer, Function, Node, Scope, nest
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
    kernel: Kernel,
    piece: SlicedKernel,
    caches: Mapping[str, Cache],
    recipe: Recipe,
    vector_bytes: int = 0,
    level: str = "",
    reduction_loops: int = 0,
) -> Kernel:
    """A window without a cache is used where it is. What only the slice itself needs is kept at `level`.

    The last `reduction_loops` of the slice's loops run over parts of the reduction.
    """
    nester = _Nester(kernel, piece, caches, vector_bytes)
    outer = piece.loops[: len(piece.loops) - reduction_loops]
    if not reduction_loops:
        local = tuple(Buffer(x.name, x.source.dtype, x.shape, _kept_layout(x), level) for x in piece.intermediates)
        body = nester.with_transfers([(piece.stages, local)], recipe)
    else:
        partial, (start, step, finish) = _in_parts(piece, nester.namer("partial"), level)
        nester.given[partial.name] = partial
        inner = nest(piece.loops[len(outer) :], nester.with_transfers([((step,), ())], recipe))
        body = nester.with_transfers([((start,), ()), inner, ((finish,), ())], recipe)
        body = replace(body, buffers=(*body.buffers, partial))
    macs = _macs(piece.stages) * math.prod(loop.extent or 0 for loop in piece.loops)
    sliced = _joined(kernel, nest(outer, body), nester.constants, nester.parts)
    return replace(sliced, executed_macs=None if macs == _macs(kernel.stages) else macs)


def _macs(stages: Sequence[KernelStage]) -> int:
    products = (stage.formula for stage in stages if isinstance(stage.op, Conv | Contract))
    return sum(math.prod(extent for _, extent in formula.all_axes) for formula in products)


def stage_kernel(kernel: Kernel, stage: KernelStage) -> Kernel:
    """One stage by itself, with the intermediates that it uses as parameters."""
    read = dict.fromkeys(load.buffer for load in stage.loads() if load.buffer != stage.output)
    parameters = tuple(kernel.buffers[name] for name in (*read, stage.output))
    return Kernel(parameters, (stage,), (), kernel.float_mode)


def in_turn(kernel: Kernel, build: Recipe) -> Kernel:
    """One stage after the other, each as `build` makes it."""
    nodes, constants = list[Node](), dict[Buffer, Derived]()
    tensors = [buffer for buffer in kernel.parameters if not buffer.constant]
    parts = [build(stage_kernel(kernel, stage)) for stage in kernel.stages]
    shared = {buffer.name for buffer in (*tensors, *kernel.intermediates)}
    namer = Namer(shared | {buffer.name for x in parts for buffer in local_buffers(x.function.body)})
    for part in parts:
        function, derived = part.function, dict(part.kernel.derived)
        hiding = shared.intersection(buffer.name for buffer in local_buffers(function.body))
        own = [buffer for buffer in function.parameters if buffer.constant]
        names = {name: namer(name) for name in (*(buffer.name for buffer in own), *sorted(hiding))}
        for buffer in own:
            constants[replace(buffer, name=names[buffer.name])] = derived.get(
                buffer.name, Derived(buffer.name, np.asarray)
            )
        nodes.append(rename_buffers(function.body, names))
    return _joined(kernel, Scope(tuple(nodes), kernel.intermediates), constants, parts)


def _joined(kernel: Kernel, body: Node, constants: Mapping[Buffer, Derived], parts: Sequence[Scheduled]) -> Kernel:
    *tensors, output = (buffer for buffer in kernel.parameters if not buffer.constant)
    earlier = dict(kernel.derived)
    return replace(
        Kernel.of(Function("layer", (*tensors, *constants, output), body)),
        derived=tuple((buffer.name, how.after(earlier.get(how.source))) for buffer, how in constants.items()),
        notes=tuple(dict.fromkeys(filter(None, map(describe_schedule, parts)))),
    )


def _kept_layout(window: Window) -> Layout:
    return dense_like(window.source, window.shape)


def _in_parts(
    piece: SlicedKernel, name: str, level: str
) -> tuple[Buffer, tuple[KernelStage, KernelStage, KernelStage]]:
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


_Work = tuple[tuple[KernelStage, ...], tuple[Buffer, ...]]
"""Stages and their intermediates."""


class _Nester:
    def __init__(self, kernel: Kernel, piece: SlicedKernel, caches: Mapping[str, Cache], vector_bytes: int) -> None:
        self.kernel, self.piece, self.caches, self.vector_bytes = kernel, piece, caches, vector_bytes
        self.windows = {window.name: window for window in piece.windows}
        self.namer = Namer([*self.windows, *kernel.buffers])
        self.given: dict[str, Buffer] = {}
        self.constants: dict[Buffer, Derived] = {}
        self.parts: list[Scheduled] = []

    def with_transfers(self, steps: Sequence[_Work | Node], recipe: Recipe) -> Scope:
        staging = _Staging({}, [], [], [])
        nodes = [self._embedded(*step, recipe, staging) if isinstance(step, tuple) else step for step in steps]
        return Scope((*staging.fills, *staging.reads, *nodes, *staging.writes), tuple(staging.buffers.values()))

    def _is_constant(self, window: Window) -> bool:
        return window.source.name in self.kernel.constants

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
        recipe: Recipe,
        staging: _Staging,
    ) -> Node:
        used = {name for stage in stages for name in (stage.output, *(load.buffer for load in stage.loads()))}
        windows = [window for window in self.piece.windows if window.name in used]
        buffers = [*map(self._as_seen, windows), *self.given.values()]
        buffers.sort(key=lambda buffer: buffer.name == stages[-1].output)
        constants = frozenset(window.name for window in windows if self._is_constant(window))
        scheduled = recipe(Kernel(tuple(buffers), stages, local, self.kernel.float_mode))
        self.parts.append(scheduled)
        function = scheduled.function
        for name in declarations(function):
            self.namer(name)
        moves: dict[str, Callable[[Load], Load]] = {}
        for parameter in function.parameters:
            derived = dict(scheduled.kernel.derived).get(parameter.name)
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
