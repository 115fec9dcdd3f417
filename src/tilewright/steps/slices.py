"""Steps that run a kernel one slice at a time, with the slice's operands in a scratchpad.

One slice is itself a kernel, and the `body` of such a step is its schedule. Where there are several kernels, such as
the start, the steps and the end of a sum that is cut, the body has a `part` for each.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilewright.core.affine import Affine
from tilewright.core.dtypes import DType
from tilewright.core.names import Namer
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Directive, Extent, Name, Rewrite, ScheduleError, Size, check_axis
from tilewright.kernel.kernel import Kernel
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.slicing import blocks
from tilewright.steps.slicing.nesting import Cache, Recipe, in_turn, nest_slices, stage_kernel
from tilewright.steps.slicing.transfers import transfer
from tilewright.steps.slicing.windows import (
    MAX_SLICES,
    Cuts,
    SlicedKernel,
    Uncuttable,
    Window,
    cut_kernel,
    stored_order,
    windows_in_place,
)
from tilewright.steps.step import Step, declared
from tilewright.tree.nodes import REGISTERS, Buffer, Function, Node, Scope, may_reorder
from tilewright.tree.traversal import declarations, local_buffers, rename_buffers, written_buffers


@dataclass(frozen=True)
class Part(Directive):
    """The steps for one of several kernels inside a slice."""

    body: tuple[Directive, ...] = ()


@dataclass(frozen=True)
class Nesting(Rewrite):
    """A rewrite that builds its tree around the trees of smaller kernels."""

    body: tuple[Directive, ...] = field(default=(), kw_only=True)

    def around(self, kernel: Kernel, target: Target, build: Recipe) -> Kernel:
        """Calls `build` for each of the smaller kernels."""
        raise NotImplementedError

    def apply(self, kernel: Kernel, target: Target) -> Kernel:
        parts = [x.body for x in self.body if isinstance(x, Part)]
        pending = parts if len(parts) == len(self.body) else [self.body]
        result = self.around(kernel, target, lambda x: Scheduled(x, target).then(*(pending.pop(0) if pending else ())))
        if pending:
            raise ScheduleError(f"it holds {len(pending)} more parts than it has kernels", remedy="Remove them.")
        return result

    def chosen(self, kernel: Kernel, target: Target, choose: Recipe) -> Scheduled:
        """Applies this step with the body that `choose` finds."""
        found: list[Scheduled] = []

        def build(inner: Kernel) -> Scheduled:
            found.append(choose(inner))
            return found[-1]

        result = self.around(kernel, target, build)
        body = found[0].steps if len(found) == 1 else tuple(Part(x.steps) for x in found)
        return Scheduled(result, target, (replace(self, body=body),))


def scratchpad_named(name: str, target: Target) -> str:
    if not any(memory.name == name and memory.kind == "scratchpad" for memory in target.memories[1:]):
        raise ScheduleError(f"the target {target.name} has no scratchpad {name!r}")
    return name


@dataclass(frozen=True)
class InSlices(Nesting):
    """Cuts `loops` to `sizes`, outermost first. The innermost `doubled` of them have double buffers.

    With `blocked`, images are held and computed in blocks of 8 x 8 pixels and 32 channels.
    """

    loops: tuple[Name, ...]
    sizes: tuple[Size, ...]
    memory: str
    doubled: Extent = 0
    blocked: bool = False

    def around(self, kernel: Kernel, target: Target, build: Recipe) -> Kernel:
        level, cuts = scratchpad_named(self.memory, target), self._cuts(kernel)
        formula = kernel.stages[-1].formula
        extents, piece = dict(formula.all_axes), cut_kernel(kernel, cuts, compact=not self.blocked)
        if (count := math.prod(loop.extent or 0 for loop in piece.loops)) > MAX_SLICES:
            raise ScheduleError(f"{count} slices are over the limit of {MAX_SLICES}")
        if self.blocked:
            build = functools.partial(
                blocks.block_by_block, names=blocks.image_axes(kernel) or (), target=target, recipe=build
            )
        parts = sum(size < extents[name] and name not in dict(formula.axes) for name, size in cuts)
        sliced = nest_slices(kernel, piece, self._caches(kernel, piece), build, target.vector.bytes, level, parts)
        sizes = " x ".join(f"{size} {name}" for name, size in cuts if size < extents[name])
        notes = [f"{count} slices of {sizes} in {level}" if count > 1 else f"one slice in {level}"]
        notes += ["in blocks of 8 x 8 x 32"] if self.blocked else []
        notes += ["with double buffers"] if self.doubled else []
        return replace(sliced, notes=(", ".join(notes), *sliced.notes))

    def _cuts(self, kernel: Kernel) -> Cuts:
        formula = kernel.stages[-1].formula
        if not len(self.sizes) == len(self.loops) == len(set(self.loops)):
            raise ScheduleError("it needs distinct loops, and one size for each")
        for name in self.loops:
            check_axis(name, formula.all_axes)
        reduces = [name not in dict(formula.axes) for name in self.loops]
        if any(reduces) and not (may_cut_reduction(kernel) and reduces == sorted(reduces)):
            raise ScheduleError("a sum can be cut only last, in a layer of one stage, and where its order may change")
        cuts, units = (
            tuple(zip(self.loops, self.sizes, strict=True)),
            dict(zip(blocks.image_axes(kernel) or (), blocks.BLOCK, strict=False)),
        )
        if self.blocked and (
            len(kernel.stages) > 1 or not units or units.keys() != set(self.loops) or any(n % units[x] for x, n in cuts)
        ):
            raise ScheduleError("blocked slices must cut each axis of an image into whole blocks")
        extents = dict(formula.all_axes)
        if any(size >= extents[name] + (units[name] if self.blocked else 1) for name, size in cuts):
            raise ScheduleError("a slice is larger than the loop that it cuts")
        return cuts

    def _caches(self, kernel: Kernel, piece: SlicedKernel) -> dict[str, Cache]:
        in_place, caches = windows_in_place(kernel, piece), {}
        doubled = {loop.name for loop in piece.loops[max(0, len(piece.loops) - self.doubled) :]}
        rows = cut_kernel(kernel, self._cuts(kernel)[:-1], compact=False) if self.blocked else piece
        for window, needed in zip(piece.windows, rows.windows, strict=True):
            constant = window.source.constant
            blocked = self.blocked and not constant and blocks.is_activation(window.source)
            usable = window.source.level and not (blocked and blocks.must_be_blocked(window.source))
            if (window.name in in_place or usable) and (constant or not window.leaves_source(piece.ranges)):
                continue
            layout, filled = blocks.cache_layout(window.shape, needed.shape) if blocked else (None, None)
            caches[window.name] = Cache(self.memory, 2 if window.loops & doubled else 1, layout, filled)
        return caches


def may_cut_reduction(kernel: Kernel) -> bool:
    reduction = kernel.stages[-1].formula.reduction
    if not reduction or len(kernel.stages) > 1 or reduction.term.dtype is DType.BOOL:
        return False
    return may_reorder(kernel.float_mode) or not reduction.term.dtype.is_float


@dataclass(frozen=True)
class InTurn(Nesting):
    """Runs each stage by itself. With `shared`, the equal caches of two stages have one place."""

    shared: bool = False

    def around(self, kernel: Kernel, target: Target, build: Recipe) -> Kernel:
        if len(kernel.intermediates) != len(kernel.stages) - 1 and len({x.output for x in kernel.stages}) > 1:
            raise Uncuttable
        result = in_turn(kernel, build)
        return (
            replace(result, written=_sharing_caches(result.plain()))
            if self.shared and len(kernel.stages) == 2
            else result
        )


def _sharing_caches(function: Function) -> Function:
    """Gives the equal caches of the two stages one name, and so one place."""
    assert isinstance(function.body, Scope)
    first, second = function.body.children
    own = {buffer.name for buffer in local_buffers(second)}
    free = [buffer for buffer in local_buffers(first) if buffer.level != REGISTERS and buffer.name not in own]
    names = {}
    for buffer in local_buffers(second):
        if twin := next((x for x in free if replace(x, name=buffer.name) == buffer), None):
            names[buffer.name] = twin.name
            free.remove(twin)
    return replace(function, body=replace(function.body, children=(first, rename_buffers(second, names))))


@dataclass(frozen=True)
class InRows(Nesting):
    """Slices two convolutions together, so that the tensor between them exists only `rows` rows at a time."""

    rows: Size
    memory: str

    def around(self, kernel: Kernel, target: Target, build: Recipe) -> Kernel:
        level = scratchpad_named(self.memory, target)
        piece, caches = self.cut(kernel)
        sliced = nest_slices(kernel, piece, caches, build, target.vector.bytes, level)
        return replace(sliced, notes=(f"stages fused for each {self.rows} rows", *sliced.notes))

    def cut(self, kernel: Kernel) -> tuple[SlicedKernel, dict[str, Cache]]:
        if len(kernel.stages) != 2 or not all(blocks.image_axes(stage_kernel(kernel, x)) for x in kernel.stages):
            raise Uncuttable
        batch, _, height, _ = blocks.image_axes(kernel) or ("",) * 4
        piece = cut_kernel(kernel, ((batch, 1), (height, self.rows)))
        *sources, result = (window for window in piece.windows if not window.source.constant)
        caches = {window.name: Cache(self.memory) for window in sources}
        return piece, {**caches, result.name: Cache(self.memory, over=_dead_cache(piece, sources, result))}


def _dead_cache(piece: SlicedKernel, sources: Sequence[Window], result: Window) -> str:
    """A window that the last stage does not read, and in which its results fit."""
    needed = {load.buffer for load in piece.stages[-1].loads()}
    for window in sources:
        alike = window.source.dtype is result.source.dtype and stored_order(window.source) == stored_order(
            result.source
        )
        if window.name not in needed and alike and all(map(operator.ge, window.shape, result.shape)):
            return window.name
    return ""


@dataclass(frozen=True)
class StageOperands(Step):
    """Stages whole operands of a custom operator, whose body cannot be sliced. It must write all of each output.

                            buffer x_cache, y_cache
    y = routine(x)    =>    copy x_cache <- x;  y_cache = routine(x_cache);  copy y <- y_cache
    """

    arrays: tuple[Name, ...]
    memory: str

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        scratchpad_named(self.memory, target)
        return (self,)

    def rewrite(self, function: Function) -> Function:
        namer, outputs = Namer(declarations(function)), written_buffers(function.body)
        caches: dict[str, Buffer] = {}
        reads, writes = list[Node](), list[Node]()
        for buffer in (declared(function, name) for name in dict.fromkeys(self.arrays)):
            written, rank = buffer.name in outputs, len(buffer.shape)
            name = namer("result_cache" if written else "operand_cache")
            caches[buffer.name] = replace(buffer, name=name, level=self.memory, constant=False)
            window = Window(buffer.name, buffer, (Affine(),) * rank, buffer.shape, (1,) * rank, written=written)
            (writes if written else reads).append(transfer(window, caches[buffer.name], {}))
        staged = rename_buffers(function.body, {name: cache.name for name, cache in caches.items()})
        return replace(function, body=Scope((*reads, staged, *writes), tuple(caches.values())))
