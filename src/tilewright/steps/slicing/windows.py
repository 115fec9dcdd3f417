"""Cuts a kernel into equal slices. One slice is a smaller kernel, over windows of the original's operands.

    for h in 0..56: y[h] = sum(x[h + r - 1] if 0 <= h + r - 1 < 56 else 0)

cut by 8 gives `for h in 0..8: y[h] = sum(x[h + r])`, where `x` is a window of 10 rows from `8 * h_slice - 1` on.
Padding belongs to the window, so a slice tests no bounds. A ragged last slice is computed whole: its windows reach
past their operands, where they hold zeros, and what it computes there is dropped.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, atom_variables, linear, var
from tilewright.core.dtypes import Shape
from tilewright.core.intervals import Interval, Ranges, interval, simplify
from tilewright.core.names import Namer
from tilewright.core.scalar import Const, Expr, Holds, Load, Position, Select
from tilewright.kernel.directive import ScheduleError
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.kernel.reads import Read, is_padding
from tilewright.tree.formula import Axes, Formula
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer, Loop
from tilewright.tree.regions import ranges_inside

MAX_SLICES = 1 << 15
SMALLEST_CACHED = 16
"""Bytes. A copy of a smaller operand costs more than reading it where it is."""

Cuts = tuple[tuple[str, int], ...]
"""Axes of the last stage with the size of a slice along each, in the order of their loops."""


class Uncuttable(ScheduleError):
    def __init__(self) -> None:
        what = "the slices would not all be the same computation"
        super().__init__(what, remedy="Cut other loops, or choose sizes that divide them.")


@dataclass(frozen=True, slots=True)
class Window:
    """Its element `i` is element `origin + steps * i` of `source`."""

    name: str
    source: Buffer
    origin: tuple[Affine, ...]
    shape: Shape
    steps: Shape
    fill: Const | None = None
    """What it holds outside the source, if that is padding."""
    written: bool = False
    movable: bool = True
    """Whether a copy can stand for it. It cannot if the slice writes only some of its elements."""
    gathered: bool = False
    """Whether a subscript depends on data."""

    @property
    def loops(self) -> frozenset[str]:
        return frozenset().union(*(first.variables for first in self.origin))

    def in_source(self, indices: tuple[Affine | Expr, ...]) -> Load:
        placed = zip(indices, self.origin, self.steps, strict=True)
        return self.source.at(*(first + i * step if isinstance(i, Affine) else i for i, first, step in placed))

    def leaves_source(self, ranges: Ranges) -> bool:
        ends = zip(self.origin, self.shape, self.steps, self.source.shape, strict=True)
        return any(
            interval(first, ranges)[0] < 0 or interval(first + (count - 1) * step, ranges)[1] >= extent
            for first, count, step, extent in ends
        )


@dataclass(frozen=True, slots=True)
class SlicedKernel:
    loops: tuple[Loop, ...]
    """Over the slices."""
    stages: tuple[KernelStage, ...]
    windows: tuple[Window, ...]
    """Those of the kernel's parameters, the written one last."""
    intermediates: tuple[Window, ...]

    @property
    def ranges(self) -> Ranges:
        return ranges_inside(self.loops)


def stored_order(buffer: Buffer) -> list[int]:
    """Its axes, outermost first. A blocked axis counts where its last part is stored."""
    parts = [int(name[1:]) for index in buffer.stored.indices for name in sorted(index.variables)]
    return list(dict.fromkeys(reversed(parts)))[::-1]


def dense_like(source: Buffer, shape: Shape) -> Layout:
    return Layout.ordered(shape, stored_order(source))


def may_be_ragged(kernel: Kernel, name: str) -> bool:
    """Whether results past the end of this axis fall outside the output, and are harmless to compute."""
    last = kernel.stages[-1]
    if any(scalar.children(load) for stage in kernel.stages for load in stage.loads()):
        return False
    extent = dict(last.formula.axes).get(name, 0)
    return (var(name), extent) in zip(last.formula.indices, kernel.buffers[last.output].shape, strict=True)


def cut_kernel(kernel: Kernel, cuts: Cuts, suffix: str = "slice", compact: bool = True) -> SlicedKernel:
    """The loops over slices are called `axis_suffix`. With `compact`, a window skips what a stride skips."""
    last = kernel.stages[-1]
    extents = dict(last.formula.all_axes)
    if any(extents[name] % size and not may_be_ragged(kernel, name) for name, size in cuts):
        raise Uncuttable
    counts = {name: math.ceil(extents[name] / size) for name, size in cuts}
    loops = {name: Loop.over(f"{name}_{suffix}", count) for name, count in counts.items() if count > 1}
    cutter = _Slicer(kernel, frozenset(loop.name for loop in loops.values()))
    parts = {name: (var(loops[name].name) * size if name in loops else Affine(), size) for name, size in cuts}
    stages = [cutter.stage(last, parts)]
    stages += [cutter.stage(stage, cutter.needed_of(stage)) for stage in reversed(kernel.stages[:-1])]
    windows = {use.name: use.window(compact and use.source.name not in cutter.local) for use in cutter.uses.values()}
    outer = sorted((x for x in windows.values() if x.source.name not in cutter.local), key=lambda x: x.written)
    result = outer[-1]
    if any(x.source == result.source and (x.origin, x.shape) != (result.origin, result.shape) for x in outer):
        raise Uncuttable
    inner = tuple(x for x in windows.values() if x.source.name in cutter.local)
    return SlicedKernel(
        tuple(loops.values()), tuple(_rebased(x, windows) for x in reversed(stages)), tuple(outer), inner
    )


@dataclass(slots=True)
class _Use:
    """Accesses to one buffer that move alike from slice to slice."""

    name: str
    source: Buffer
    moves: tuple[Affine, ...]
    fill: Const | None
    written: bool
    subscripts: defaultdict[int, list[tuple[Affine, Interval]]] = field(default_factory=lambda: defaultdict(list))
    whole: set[int] = field(default_factory=set)
    gathered: bool = False
    points: int = 0
    """How many elements are written."""

    def span(self, position: int) -> Interval:
        if position in self.whole:
            return 0, self.source.shape[position] - 1
        lows, highs = zip(*(bounds for _, bounds in self.subscripts[position]), strict=True)
        return min(lows), max(highs)

    def window(self, compact: bool) -> Window:
        spans = [self.span(position) for position in range(len(self.moves))]
        steps = [1] * len(spans)
        # Skipping along the contiguous axis would make a copy of single elements.
        for position in set(stored_order(self.source)[:-1]) - self.whole if compact else ():
            offsets = (index - spans[position][0] for index, _ in self.subscripts[position])
            steps[position] = math.gcd(*(c for x in offsets for c in (x.offset, *dict(x.terms).values()))) or 1
        shape = tuple((high - low) // step + 1 for (low, high), step in zip(spans, steps, strict=True))
        origin = tuple(move + low for move, (low, _) in zip(self.moves, spans, strict=True))
        movable = not self.written or self.points == math.prod(shape)
        return Window(
            self.name, self.source, origin, shape, tuple(steps), self.fill, self.written, movable, self.gathered
        )


class _Slicer:
    """Takes the stages last to first, so that it knows what is needed of each."""

    def __init__(self, kernel: Kernel, loops: frozenset[str]) -> None:
        self.buffers, self.loops = kernel.buffers, loops
        self.local = {buffer.name for buffer in kernel.intermediates}
        self.uses: dict[object, _Use] = {}
        self.namer = Namer(self.buffers)

    def needed_of(self, stage: KernelStage) -> dict[str, tuple[Affine, int]]:
        use = self.uses.get(stage.output)
        if use is None:
            raise Uncuttable
        parts, extents = {}, dict(stage.formula.axes)
        for position, index in enumerate(stage.formula.indices):
            if position not in use.whole:
                if extents.get(index.variable or "") != use.source.shape[position]:
                    raise Uncuttable
                low, high = use.span(position)
                parts[index.variable or ""] = use.moves[position] + low, high - low + 1
        return parts

    def stage(self, stage: KernelStage, parts: Mapping[str, tuple[Affine, int]]) -> KernelStage:
        """`parts` has the first value and the size of each axis that is cut."""
        formula, reduction = stage.formula, stage.formula.reduction

        def resized(axes: Axes) -> Axes:
            return tuple((name, parts[name][1] if name in parts else extent) for name, extent in axes)

        before = formula.ranges
        ranges = {name: (0, extent - 1) for name, extent in resized(formula.all_axes)}
        moved = {name: first + var(name) for name, (first, _) in parts.items()}

        def place(index: Affine) -> Affine:
            return simplify(simplify(index, before).substitute(moved), ranges)

        def access(load: Load, fill: Const | None = None, written: bool = False) -> Load:
            indices = tuple(place(i) if isinstance(i, Affine) else visit(i) for i in load.indices)
            return self._access(replace(load, indices=indices), ranges, fill, written)

        def visit(expr: Expr) -> Expr:
            match expr:
                case Select(Holds() as guard, Load() as load, Const() as fill) if (
                    load.buffer not in self.local
                    and is_padding(Read(expr, load, guard, fill), self.buffers[load.buffer], formula)
                ):
                    return access(load, fill)
                case Load() if expr.buffer in self.buffers:
                    return access(expr)
                case Holds() | Position():
                    placed = scalar.map_indices(expr, place)
                    if scalar.variables(placed) & self.loops:
                        raise Uncuttable
                    return placed
            return scalar.map_children(expr, visit)

        axes = resized(formula.axes)
        target = access(self.buffers[stage.output].at(*formula.indices), written=True)
        next(use for use in self.uses.values() if use.name == target.buffer).points = math.prod(n for _, n in axes)
        indices = tuple(index for index in target.indices if isinstance(index, Affine))
        reduction = reduction and replace(reduction, axes=resized(reduction.axes), term=visit(reduction.term))
        return replace(stage, output=target.buffer, formula=Formula(axes, indices, visit(formula.value), reduction))

    def _access(self, load: Load, ranges: Ranges, fill: Const | None, written: bool) -> Load:
        """The element in the buffer of its use, with the movement of the slices taken out of its subscripts."""
        moves = tuple(self._movement(i) if isinstance(i, Affine) else Affine() for i in load.indices)
        is_local = load.buffer in self.local
        key = load.buffer if is_local else (load.buffer, moves, fill, written)
        if key not in self.uses:
            taken = any(use.name == load.buffer for use in self.uses.values())
            name = self.namer(f"{load.buffer}_read") if taken else load.buffer
            self.uses[key] = _Use(name, self.buffers[load.buffer], moves, fill, written)
        use = self.uses[key]
        if use.moves != moves:
            raise Uncuttable
        indices = tuple(i - move if isinstance(i, Affine) else i for i, move in zip(load.indices, moves, strict=True))
        for position, index in enumerate(indices):
            if isinstance(index, Expr) or (is_local and not moves[position].terms):
                use.whole.add(position)
                use.gathered |= isinstance(index, Expr)
            else:
                use.subscripts[position].append((index, interval(index, ranges)))
        return Load(use.name, indices, load.dtype)

    def _movement(self, index: Affine) -> Affine:
        moving = [(atom, c) for atom, c in index.terms if atom_variables(atom) & self.loops]
        if not all(isinstance(atom, str) for atom, _ in moving):
            raise Uncuttable
        return linear(moving)


def _rebased(stage: KernelStage, windows: Mapping[str, Window]) -> KernelStage:
    """With subscripts that count from the first element of each window."""

    def counted(name: str, indices: tuple[Affine | Expr, ...]) -> tuple[Affine | Expr, ...]:
        placed = zip(indices, windows[name].origin, windows[name].steps, strict=True)
        return tuple((i - first.offset) // step if isinstance(i, Affine) else i for i, first, step in placed)

    def rule(part: Expr) -> Expr:
        if isinstance(part, Load) and part.buffer in windows:
            return replace(part, indices=counted(part.buffer, part.indices))
        return part

    formula = stage.formula
    indices = tuple(i for i in counted(stage.output, formula.indices) if isinstance(i, Affine))
    reduction = formula.reduction and replace(formula.reduction, term=scalar.rewrite(formula.reduction.term, rule))
    return replace(stage, formula=Formula(formula.axes, indices, scalar.rewrite(formula.value, rule), reduction))


def windows_in_place(kernel: Kernel, piece: SlicedKernel) -> set[str]:
    """Those that cannot be copied or are not worth it: tiny operands, and tables of which the layer reads little."""
    points = max(math.prod(extent for _, extent in stage.formula.all_axes) for stage in kernel.stages)
    return {
        window.name
        for window in piece.windows
        if not window.movable
        or window.source.bytes < SMALLEST_CACHED
        or (window.gathered and math.prod(window.source.shape) > points)
    }
