"""Chooses the slices of a kernel: their sizes, the order of their loops, and which caches are doubled.

A window grows linearly with its slice, so one cut at the smallest sizes gives the size of every other.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.choose.cpu.operands import vector_axis
from tilewright.choose.cpu.register_tile import block_sizes
from tilewright.choose.scratchpad import blocks
from tilewright.choose.scratchpad.operands import near_memory, stays_in_place
from tilewright.choose.scratchpad.options import Slicing
from tilewright.core import scalar
from tilewright.core.affine import FloorDiv, Mod
from tilewright.core.dtypes import DType, Shape
from tilewright.cost.copies import aligned_size, copy_cycles
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.kernel.window import Window, block_windows
from tilewright.rewrite.input_sums import GROUP
from tilewright.tree.nodes import may_reorder

Cuts = tuple[tuple[str, int], ...]
"""Axes of the last stage with the size of a slice along each, in the order of their loops."""

MAX_SLICES = 1 << 15
SLICE_CYCLES = 40
"""To enter a slice's loops and leave them."""
CONTENTION = 0.1
"""The share of its time that a copy costs even beside the core, with which it shares the scratchpad's ports."""
PIXEL_REUSE, CHANNEL_REUSE = 1.0, 0.2
"""What a reduction loses, as a share of its time, if a weight serves one pixel only, or an input one vector."""


@dataclass(frozen=True, slots=True)
class SliceChoice:
    cuts: Cuts
    doubled: int
    """How many of the loops, from the innermost, have double buffers."""
    blocked: bool
    bytes: int
    """What it takes of the scratchpad."""
    compute: float
    """Rough cycles of the core."""
    hidden: float
    """Cycles of the copies that run beside the core."""
    exposed: float
    """Cycles of those that it waits for."""

    @property
    def cycles(self) -> float:
        return self.exposed + max(self.compute, self.hidden) + CONTENTION * self.hidden


@dataclass(frozen=True, slots=True)
class _Held:
    """One window under one set of cuts."""

    source: str
    bytes: int
    runs: int
    depth: int
    """How many loops are around its copy."""
    always: bool
    """Whether it is copied even from the scratchpad, for its padding or its layout."""
    directions: int
    """2 for an array that is updated in place."""


@dataclass(frozen=True, slots=True)
class _Cutting:
    cuts: Cuts
    counts: tuple[int, ...]
    windows: tuple[_Held, ...]
    own_bytes: int
    compute: float


def slice_windows(kernel: Kernel, cuts: Cuts, compact: bool = True) -> dict[str, Window] | None:
    """The windows of one slice, in terms of the loops `axis_slice`. None unless all move steadily with those."""
    windows = block_windows(kernel, dict(cuts), fill=True, compact=compact)
    origins = (first for part in (windows or {}).values() for first in part.origin)
    return windows if all(isinstance(atom, str) for first in origins for atom, _ in first.terms) else None


class Search:
    """The ways to slice one kernel that has been rewritten. With `slicing`, they are blocked and have its splits."""

    def __init__(self, kernel: Kernel, machine: Machine, slicing: Slicing | None = None) -> None:
        self.kernel, self.machine, self.target, self.slicing = kernel, machine, machine.target, slicing
        self.stage, self.near = kernel.stages[-1], near_memory(machine)
        self.extents = dict(self.stage.formula.all_axes)
        self.images = blocks.image_axes(self.stage) if slicing else None
        # Where the last stage only transposes a reduction's results, it is the reduction that wants large slices.
        same = (x for x in kernel.stages[-2:] if x.feeds and x.op and x.formula.axes == self.stage.formula.axes)
        self.main = next(same, self.stage)
        self._chosen: dict[tuple[frozenset[str], int], SliceChoice | None] = {}
        self._windows: dict[Cuts, dict[str, Window] | None] = {}

    def best(self, resident: frozenset[str], budget: int) -> SliceChoice | None:
        """The fastest that fits in `budget` bytes. The parameters in `resident` are in the scratchpad already."""
        if (resident, budget) not in self._chosen:
            found = self._fastest(self._plain, resident, budget)
            # Partial results cost passes of their own, so they are only tried where copies would not overlap.
            if not self.images and (found is None or found.doubled < len(found.cuts)):
                found = self._fastest(self._with_reductions, resident, budget, found)
            self._chosen[resident, budget] = found
        return self._chosen[resident, budget]

    def least_bytes(self) -> int | None:
        return min((x.bytes for candidate in self._plain for x in self._choices(candidate, frozenset())), default=None)

    def _fastest(
        self, candidates: Sequence[_Cutting], resident: frozenset[str], budget: int, best: SliceChoice | None = None
    ) -> SliceChoice | None:
        for candidate in candidates:
            if best and candidate.compute >= best.cycles:
                break
            for choice in self._choices(candidate, resident):
                if choice.bytes <= budget and (best is None or choice.cycles < best.cycles):
                    best = choice
        return best

    def _choices(self, candidate: _Cutting, resident: frozenset[str]) -> Iterator[SliceChoice]:
        main, near, loops = self.target.memories[0], self.near, len(candidate.counts)
        sizes, more, times, compute = [0] * (loops + 1), [0] * (loops + 1), [0.0] * (loops + 1), candidate.compute
        for window in candidate.windows:
            if window.always or window.source not in resident:
                moves = math.prod(candidate.counts[: window.depth]) * window.directions
                memory = near if window.source in resident else main
                sizes[window.depth] += window.bytes
                more[window.depth] += window.bytes * (2 * window.directions - 1)
                times[window.depth] += moves * copy_cycles(memory, window.bytes, window.runs)
                compute += moves * self.target.copy_start
        for doubled in range(loops + 1):
            depths = range(loops + 1 - doubled, loops + 1)
            # The first copy of each run of a loop has nothing to overlap with.
            hidden = sum(times[depth] * (1 - 1 / candidate.counts[depth - 1]) for depth in depths)
            size = candidate.own_bytes + sum(sizes) + sum(more[depth] for depth in depths)
            yield SliceChoice(candidate.cuts, doubled, bool(self.images), size, compute, hidden, sum(times) - hidden)

    @functools.cached_property
    def _units(self) -> dict[str, int]:
        """The axes that can be cut, each with the size that its slices must be a multiple of."""
        formula, reduction = self.stage.formula, self.stage.formula.reduction
        if self.images:
            return {name: 1 for name in self.images[:3] if self.extents[name] > 1}
        indices = (i for stage in self.kernel.stages for x in stage.loads() for i in scalar.indices_of(x))
        divisors = {atom.divisor for index in indices for atom, _ in index.terms if isinstance(atom, FloorDiv | Mod)}
        is_free = reduction and (may_reorder(self.kernel.float_mode) or not reduction.term.dtype.is_float)
        axes = formula.all_axes if reduction and is_free and reduction.term.dtype is not DType.BOOL else formula.axes
        units = {name: 1 for name, extent in axes if extent > 1 and name != GROUP}
        if not self._cut(tuple(units.items())):
            names, units, sizes = list(units), {}, sorted({1, *divisors, math.lcm(*divisors)})
            for name in names:
                possible = (n for n in sizes if n < self.extents[name] and self._cut((*units.items(), (name, n))))
                units |= {name: unit} if (unit := next(possible, 0)) else {}
        return units

    def _cut(self, cuts: Cuts) -> dict[str, Window] | None:
        if cuts not in self._windows:
            self._windows[cuts] = slice_windows(self.kernel, cuts, compact=not self.images)
        return self._windows[cuts]

    @functools.cached_property
    def _smallest(self) -> dict[str, Window]:
        return self._cut(tuple(self._units.items())) or {}

    @functools.cached_property
    def _classes(self) -> tuple[list[str], list[str]]:
        """The output's axes, outermost first: those that select weights or lanes, and those that select pixels."""
        formula, buffers = self.main.formula, self.kernel.buffers
        order = buffers[self.main.output].order
        subscripts = [sorted(formula.indices[p].variables & {x for x, n in formula.axes if n > 1}) for p in order]
        subscripts = [names for names in subscripts if names]
        reorders = may_reorder(self.kernel.float_mode)
        along = vector_axis(self.main, buffers, self.machine, reorders) if formula.reduction else ""
        channels = next((names for names in subscripts if along in names), subscripts[-1] if subscripts else [])
        return channels, list(dict.fromkeys(name for names in subscripts for name in names if name not in channels))

    @functools.cached_property
    def _lanes(self) -> int:
        reduction = self.main.formula.reduction
        parts = scalar.walk(reduction.term if reduction else self.main.formula.value)
        return min(self.target.vector.lanes(part.dtype) for part in parts)

    def _sizes(self, name: str, multiple: int = 1) -> list[int]:
        """Largest first, and short of the whole axis."""
        extent, unit = self.extents[name], self._units[name]
        sizes = {n for n in block_sizes(extent, unit) if n < multiple}
        sizes.update(block_sizes(extent, math.lcm(unit, multiple)))
        if name not in dict(self.stage.formula.axes):
            small = [n for n in range(1, math.isqrt(extent) + 1) if extent % n == 0]
            divisors = [n for n in (*small, *(extent // n for n in small)) if n % unit == 0]
            sizes = {max((n for n in divisors if n <= size), default=unit) for size in sizes}
        return sorted((size for size in sizes if size < extent), reverse=True)

    def _nested_cuts(self, names: Sequence[str], multiple: int = 1) -> list[Cuts]:
        """Each cuts one axis to some size, and the axes outside it as far as they go."""
        names = [name for name in names if name in self._units]
        found: list[Cuts] = [()]
        for position, name in enumerate(names):
            outer = tuple((other, self._units[other]) for other in names[:position])
            found += [(*outer, (name, size)) for size in self._sizes(name, multiple if name == names[-1] else 1)]
        return found

    def _output_cuts(self) -> Iterator[Cuts]:
        if not self.images:
            channels, pixels = self._classes
            pairs = itertools.product(self._nested_cuts(channels, self._lanes), self._nested_cuts(pixels))
            yield from dict.fromkeys(cuts for a, b in pairs for cuts in (a + b, b + a))
            return
        assert self.slicing
        batch, depth, height, _ = self.images

        def splits(name: str, given: int | None, block: int) -> list[tuple[str, int]]:
            sizes = block_sizes(self.extents[name], block)
            return [(name, min(size, self.extents[name])) for size in ([given * block] if given else sizes)]

        rows = splits(height, self.slicing.h_split, self.near.block[0])
        for k, h in itertools.product(splits(depth, self.slicing.k_split, self.near.block[2]), rows):
            yield (batch, 1), k, h
            if not (self.slicing.h_split and self.slicing.k_split):
                yield (batch, 1), h, k

    @functools.cached_property
    def _plain(self) -> list[_Cutting]:
        return self._candidates(self._output_cuts())

    @functools.cached_property
    def _with_reductions(self) -> list[_Cutting]:
        reduction = self.stage.formula.reduction
        names = [name for name, _ in reduction.axes if name in self._units] if reduction else []
        # Only the longest axis is cut.
        parts = self._nested_cuts(sorted(names, key=lambda name: -self.extents[name])[:1], 4)[1:]
        outputs = [x.cuts for x in self._plain[:: math.ceil(len(self._plain) * len(parts) / 1500) or 1]]
        return self._candidates(
            cuts + part for cuts in {*outputs, *(x.cuts for x in self._plain[-1:])} for part in parts
        )

    def _candidates(self, all_cuts: Iterable[Cuts]) -> list[_Cutting]:
        """The possible cuttings, with the least computation first."""
        found = filter(None, map(self._candidate, all_cuts)) if self._smallest else ()
        return sorted(found, key=lambda candidate: (candidate.compute, candidate.cuts))

    @functools.cached_property
    def _growth(self) -> dict[str, list[list[tuple[str, int]]]]:
        """For each axis of each window: how far it moves with a unit of each cut."""
        loops = {f"{name}_slice": name for name in self._units}
        return {
            name: [[(loops[str(x)], abs(c)) for x, c in first.terms] for first in part.origin]
            for name, part in self._smallest.items()
        }

    def _grown(self, part: Window, sizes: Mapping[str, int]) -> Shape:
        """Its shape for slices of these sizes."""
        shape = list(part.shape)
        for p, moves in enumerate(self._growth[part.source.name]):
            for name, move in moves:
                shape[p] += -(-move * (-(-sizes[name] // self._units[name]) - 1) // part.steps[p])
            shape[p] = shape[p] if p in part.padded else min(shape[p], part.source.shape[p])
        return tuple(shape)

    def _candidate(self, cuts: Cuts) -> _Cutting | None:
        sizes = self.extents | dict(cuts)
        counts = {name: -(-self.extents[name] // size) for name, size in cuts if size < self.extents[name]}
        if math.prod(counts.values()) > MAX_SLICES:
            return None
        depths, trips = {f"{name}_slice": depth for depth, name in enumerate(counts, 1)}, tuple(counts.values())
        held, own, compute = [], 0, self._slice_cycles(sizes) * math.prod(trips)
        for part, loops, order, directions, rate in self._arrays:
            source, shape = part.source, self._grown(part, sizes)
            depth = max((depths.get(name, 0) for name in loops), default=0)
            runs, always = 1 if source.constant else _runs(part, order, shape), part.fill is not None
            if self.images and directions and blocks.is_activation(source, self.near):
                layout = blocks.activation_layout(shape, self.near)
                shape, always = layout.shape, always or source.stored.indices != layout.indices
            size = aligned_size(math.prod(shape) * source.dtype.size, self.target)
            if directions:
                held.append(_Held(source.name, size, runs, depth, always, directions))
            else:
                own, compute = own + size, compute + math.prod(shape) * rate * math.prod(trips[:depth])
        formula = self.stage.formula
        if formula.reduction and counts.keys() & dict(formula.reduction.axes).keys():
            points = math.prod(sizes[name] for name, _ in formula.axes)
            own += aligned_size(points * formula.reduction.term.dtype.size, self.target)
            compute += 4 * points / self._lanes * math.prod(trips)
        return _Cutting(cuts, trips, tuple(held), own, compute)

    @functools.cached_property
    def _arrays(self) -> list[tuple[Window, frozenset[str], list[int], int, float]]:
        """The windows that take room, with their loops, order of axes, copies in a slice, and cycles for an element."""
        makers = {stage.output: stage for stage in self.kernel.stages[:-1]}
        read = {load.buffer for stage in self.kernel.stages for load in stage.loads()}
        found = []
        for name, part in self._smallest.items():
            if name in makers:
                rate = 0 if makers[name] is self.main else _result_cycles(makers[name], self.target)
                found.append((part, part.loops, part.source.order, 0, rate))
            elif not stays_in_place(part, self.kernel):
                found.append((part, part.loops, part.source.order, part.written + (name in read), 0))
        return found

    @functools.cached_property
    def _rate(self) -> float:
        return _result_cycles(self.main, self.target)

    def _slice_cycles(self, sizes: Mapping[str, int]) -> float:
        channels, pixels = self._classes
        formula, across = self.main.formula, math.prod(sizes[name] for name in pixels)
        vectors = math.prod(-(-sizes[x] // self._lanes) if x == channels[-1] else sizes[x] for x in channels)
        cycles = across * vectors * self._lanes * self._rate
        if formula.reduction:
            cycles *= math.prod(sizes.get(name, extent) / extent for name, extent in formula.reduction.axes if extent)
            cycles *= 1 + PIXEL_REUSE / across + CHANNEL_REUSE / min(vectors, 4)
        return cycles + SLICE_CYCLES


def _runs(window: Window, axes: Sequence[int], shape: Shape) -> int:
    order = list(axes)
    while order and window.steps[order[-1]] == 1 and shape[order[-1]] == window.source.shape[order[-1]]:
        order.pop()
    joins = bool(order) and window.steps[order[-1]] == 1
    return math.prod(shape[position] for position in order[: len(order) - joins])


def _result_cycles(stage: KernelStage, target: Target) -> float:
    """Roughly, the cycles for one result of the stage."""
    formula, unit = stage.formula, target.vector
    lanes = min(unit.lanes(part.dtype) for part in scalar.walk(formula.value))
    cycles = (1 + scalar.instruction_count(formula.value)) / lanes
    if reduction := formula.reduction:
        widest = max((load.dtype.size for load in scalar.loads(reduction.term)), default=4)
        dots = isinstance(reduction.term, scalar.Apply) and any(name.startswith("dot") for name in unit.instructions)
        per_lane = 4 // widest if dots and widest < 4 else 1
        cycles += math.prod(extent for _, extent in reduction.axes) / unit.lanes(reduction.term.dtype) / per_lane
    return cycles / unit.multiply_adds
