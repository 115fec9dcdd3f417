"""Chooses the slices of a kernel: their sizes, the order of their loops, and which caches are doubled.

A window grows linearly with its slice, so one cut at the smallest sizes gives the size of every other.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.choose.cpu.operands import vector_axis
from tilewright.choose.cpu.register_tile import block_sizes
from tilewright.choose.scratchpad.options import Slicing
from tilewright.core import scalar
from tilewright.core.affine import FloorDiv, Mod
from tilewright.core.dtypes import Shape
from tilewright.cost.copies import aligned_size, copy_cycles, scratchpad_of
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.steps.slices import may_cut_reduction
from tilewright.steps.slicing import blocks
from tilewright.steps.slicing.windows import (
    MAX_SLICES,
    Cuts,
    SlicedKernel,
    Uncuttable,
    Window,
    cut_kernel,
    may_be_ragged,
    stored_order,
    windows_in_place,
)
from tilewright.tree.nodes import may_reorder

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
    """Of the scratchpad."""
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
    """How many loops are around its copy, once that is hoisted."""
    leaves_source: bool


@dataclass(frozen=True, slots=True)
class _Cutting:
    cuts: Cuts
    counts: tuple[int, ...]
    windows: tuple[_Held, ...]
    own_bytes: int
    compute: float


class Search:
    """The ways to slice one kernel. With `slicing` they are blocked and have its splits; with `only`, those cuts."""

    def __init__(
        self, kernel: Kernel, target: Target, slicing: Slicing | None = None, only: Cuts | None = None
    ) -> None:
        self.kernel, self.target, self.slicing, self.only = kernel, target, slicing, only
        self.stage = kernel.stages[-1]
        self.extents = dict(self.stage.formula.all_axes)
        self.images = blocks.image_axes(kernel) if slicing and len(kernel.stages) == 1 else None
        self._chosen: dict[tuple[frozenset[str], int], SliceChoice | None] = {}

    def best(self, resident: frozenset[str], budget: int) -> SliceChoice | None:
        """The fastest that fits in `budget` bytes. The parameters in `resident` are in the scratchpad already."""
        if (resident, budget) not in self._chosen:
            found = self._fastest(self._plain, resident, budget)
            # Partial results cost passes of their own, so they are only tried where copies would not overlap.
            if not (self.images or self.only) and (found is None or found.doubled < len(found.cuts)):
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
        main, near, loops = self.target.memories[0], scratchpad_of(self.target), len(candidate.counts)
        assert near
        sizes, times, compute = [0] * (loops + 1), [0.0] * (loops + 1), candidate.compute
        for window in candidate.windows:
            if window.leaves_source or window.source not in resident:
                moves = math.prod(candidate.counts[: window.depth])
                memory = near if window.source in resident else main
                sizes[window.depth] += window.bytes
                times[window.depth] += moves * copy_cycles(memory, window.bytes, window.runs)
                compute += moves * self.target.copy_start
        for doubled in range(loops + 1):
            depths = range(loops + 1 - doubled, loops + 1)
            # The first copy of each run of a loop has nothing to overlap with.
            hidden = sum(times[depth] * (1 - 1 / candidate.counts[depth - 1]) for depth in depths)
            size = candidate.own_bytes + sum(sizes) + sum(sizes[depth] for depth in depths)
            yield SliceChoice(candidate.cuts, doubled, bool(self.images), size, compute, hidden, sum(times) - hidden)

    @functools.cached_property
    def _units(self) -> dict[str, int]:
        """The axes that can be cut, each with the size that its slices must be a multiple of."""
        if self.images:
            return dict(zip(self.images[:3], blocks.BLOCK, strict=False))
        formula = self.stage.formula
        indices = (i for stage in self.kernel.stages for x in stage.loads() for i in scalar.indices_of(x))
        divisors = {atom.divisor for index in indices for atom, _ in index.terms if isinstance(atom, FloorDiv | Mod)}
        sizes = sorted({1, *divisors, math.lcm(*divisors)})
        units: dict[str, int] = {}
        for name, extent in formula.all_axes if may_cut_reduction(self.kernel) else formula.axes:
            possible = (n for n in sizes if n < extent and self._cut((*units.items(), (name, n))))
            if unit := next(possible, 0):
                units[name] = unit
        return units

    def _cut(self, cuts: Cuts) -> SlicedKernel | None:
        try:
            return cut_kernel(self.kernel, cuts, compact=not self.images)
        except Uncuttable:
            return None

    @functools.cached_property
    def _smallest(self) -> SlicedKernel | None:
        return self._cut(tuple(self._units.items()))

    @functools.cached_property
    def _classes(self) -> tuple[list[str], list[str]]:
        """The output's axes, outermost first: those that select weights or lanes, and those that select pixels."""
        formula, buffers = self.stage.formula, self.kernel.buffers
        order = stored_order(buffers[self.stage.output])
        subscripts = [sorted(formula.indices[p].variables & {x for x, n in formula.axes if n > 1}) for p in order]
        subscripts = [names for names in subscripts if names]
        machine = Machine(self.target)
        along = (
            vector_axis(self.stage, buffers, machine, may_reorder(self.kernel.float_mode)) if formula.reduction else ""
        )
        channels = next((names for names in subscripts if along in names), subscripts[-1] if subscripts else [])
        return channels, list(dict.fromkeys(name for names in subscripts for name in names if name not in channels))

    @functools.cached_property
    def _lanes(self) -> int:
        reduction = self.stage.formula.reduction
        parts = scalar.walk(reduction.term if reduction else self.stage.formula.value)
        return min(self.target.vector.lanes(part.dtype) for part in parts)

    def _sizes(self, name: str, multiple: int = 1) -> list[int]:
        """Largest first, and short of the whole axis."""
        extent, unit = self.extents[name], self._units[name]
        sizes = set(block_sizes(extent, math.lcm(unit, multiple))) | {
            n for n in block_sizes(extent, unit) if n < multiple
        }
        if not may_be_ragged(self.kernel, name):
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
        batch, depth, height, width = self.images

        def splits(name: str, given: int | None, block: int) -> list[tuple[str, int]]:
            sizes = block_sizes(self.extents[name], block)
            return [(name, size) for size in ([min(given * block, sizes[0])] if given else sizes)]

        rows, whole = splits(height, self.slicing.h_split, 8), (width, math.ceil(self.extents[width] / 8) * 8)
        for k, h in itertools.product(splits(depth, self.slicing.k_split, 32), rows):
            yield (batch, 1), k, h, whole
            if not (self.slicing.h_split and self.slicing.k_split):
                yield (batch, 1), h, k, whole

    @functools.cached_property
    def _plain(self) -> list[_Cutting]:
        return self._candidates([self.only] if self.only else self._output_cuts())

    @functools.cached_property
    def _with_reductions(self) -> list[_Cutting]:
        reduction = self.stage.formula.reduction
        names = [name for name, _ in reduction.axes if name in self._units] if reduction else []
        # Only the longest axis is cut, into few parts, unless the scratchpad is very small for the layer.
        names.sort(key=lambda name: -self.extents[name])
        parts = self._nested_cuts(names, 4)[1:]
        outputs = [x.cuts for x in self._plain[:: math.ceil(len(self._plain) * len(parts) / 1500) or 1]]
        return self._candidates(
            cuts + part for cuts in {*outputs, *(x.cuts for x in self._plain[-1:])} for part in parts
        )

    def _candidates(self, all_cuts: Iterable[Cuts]) -> list[_Cutting]:
        """Those with the least computation first."""
        found = filter(None, map(self._candidate, all_cuts)) if self._smallest else ()
        return sorted(found, key=lambda candidate: (candidate.compute, candidate.cuts))

    @functools.cached_property
    def _growth(self) -> dict[str, list[tuple[int, dict[str, int], int, int]]]:
        """For each axis of each window: its least size, how far it moves with a unit of each cut, and its ends."""
        piece = self._smallest
        assert piece
        loops = {f"{name}_slice": name for name in self._units}
        return {
            window.name: [
                (count, {loops[str(x)]: c for x, c in first.terms}, first.offset, extent)
                for count, first, extent in zip(window.shape, window.origin, window.source.shape, strict=True)
            ]
            for window in (*piece.windows, *piece.intermediates)
        }

    def _grown(self, window: Window, sizes: Mapping[str, int], reached: Mapping[str, int]) -> tuple[Shape, bool]:
        """Its shape for slices of these sizes, and whether it ever leaves its source."""
        shape, leaves = [], False
        for (count, moves, low, extent), step in zip(self._growth[window.name], window.steps, strict=True):
            high = low + (count - 1) * step
            for name, move in moves.items():
                count += -(-abs(move) * (-(-sizes[name] // self._units[name]) - 1) // step)
                far = move * (-(-reached[name] // self._units[name]) - 1)
                low, high = low + min(far, 0), high + max(far, 0)
            shape.append(count)
            leaves |= low < 0 or high >= extent
        return tuple(shape), leaves

    def _candidate(self, cuts: Cuts) -> _Cutting | None:
        piece, sizes = self._smallest, self.extents | dict(cuts)
        assert piece
        counts = {name: -(-self.extents[name] // size) for name, size in cuts if size < self.extents[name]}
        if math.prod(counts.values()) > MAX_SLICES:
            return None
        reached = {name: size * counts.get(name, 1) for name, size in sizes.items()}
        depths, held = {f"{name}_slice": depth for depth, name in enumerate(counts, 1)}, []
        for window in piece.windows:
            shape, leaves = self._grown(window, sizes, reached)
            constant = window.source.name in self.kernel.constants
            if self.images and not constant:
                leaves |= bool(self.extents[self.images[3]] % 8) or blocks.must_be_blocked(window.source)
            if window.name in self._in_place and (constant or not leaves):
                continue
            if not window.movable:
                return None
            depth = max((depths.get(name, 0) for name in window.loops), default=0)
            runs = 1 if constant else _runs(window, shape)
            if self.images and not constant and blocks.is_activation(window.source):
                shape = blocks.activation_layout(shape).shape
            size = self._aligned(math.prod(shape) * window.source.dtype.size)
            held.append(_Held(window.source.name, size, runs, depth, leaves))
        shapes = {x.name: self._grown(x, sizes, reached)[0] for x in piece.intermediates}
        own = sum(self._aligned(math.prod(shapes[x.name]) * x.source.dtype.size) for x in piece.intermediates)
        results = {name: math.prod(shape) for name, shape in shapes.items()}
        each = self._slice_cycles(sizes) + sum(results[x.output] * self._rates[x.label] for x in piece.stages[:-1])
        formula = self.stage.formula
        if formula.reduction and counts.keys() & dict(formula.reduction.axes).keys():
            points = math.prod(sizes[name] for name, _ in formula.axes)
            own += self._aligned(points * formula.reduction.term.dtype.size)
            each += 4 * points / self._lanes
        return _Cutting(cuts, tuple(counts.values()), tuple(held), own, each * math.prod(counts.values()))

    @functools.cached_property
    def _in_place(self) -> Collection[str]:
        return windows_in_place(self.kernel, self._smallest) if self._smallest else ()

    def _aligned(self, size: int) -> int:
        return aligned_size(size, self.target)

    @functools.cached_property
    def _rates(self) -> dict[str, float]:
        """Roughly, the cycles for one result of each stage."""
        return {stage.label: _result_cycles(stage, self.target) for stage in self.kernel.stages}

    def _slice_cycles(self, sizes: Mapping[str, int]) -> float:
        channels, pixels = self._classes
        formula, across = self.stage.formula, math.prod(sizes[name] for name in pixels)
        vectors = math.prod(-(-sizes[x] // self._lanes) if x == channels[-1] else sizes[x] for x in channels)
        cycles = across * vectors * self._lanes * self._rates[self.stage.label]
        if formula.reduction:
            cycles *= math.prod(sizes[name] / extent for name, extent in formula.reduction.axes if extent)
            cycles *= 1 + PIXEL_REUSE / across + CHANNEL_REUSE / min(vectors, 4)
        return cycles + SLICE_CYCLES


def _runs(window: Window, shape: Shape) -> int:
    order = stored_order(window.source)
    while order and window.steps[order[-1]] == 1 and shape[order[-1]] == window.source.shape[order[-1]]:
        order.pop()
    joins = bool(order) and window.steps[order[-1]] == 1
    return math.prod(shape[position] for position in order[: len(order) - joins])


def _result_cycles(stage: KernelStage, target: Target) -> float:
    formula, unit = stage.formula, target.vector
    lanes = min(unit.lanes(part.dtype) for part in scalar.walk(formula.value))
    cycles = (1 + scalar.instruction_count(formula.value)) / lanes
    if reduction := formula.reduction:
        widest = max((load.dtype.size for load in scalar.loads(reduction.term)), default=4)
        dots = isinstance(reduction.term, scalar.Apply) and any(name.startswith("dot") for name in unit.instructions)
        kernel = 4 // widest if dots and widest < 4 else 1
        cycles += math.prod(extent for _, extent in reduction.axes) / unit.lanes(reduction.term.dtype) / kernel
    return cycles / unit.multiply_adds
