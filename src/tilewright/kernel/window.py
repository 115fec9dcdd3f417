"""Which part of an operand a block of results reads. Staged buffers, halos, line buffers and slices come from here.

    for h in 8 * o..8 * o + 8: for r in 0..3: ... x[h + r - 1] if 0 <= h + r - 1 < 56 else 0

reads a window of `x` whose origin is `8 * o - 1`, whose size is 10, whose step is 1 and whose fill is 0.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.dtypes import Shape
from tilewright.core.intervals import Ranges, simplify
from tilewright.core.scalar import Const, Expr, Holds, Load, Select
from tilewright.core.sizes import size
from tilewright.kernel.kernel import Kernel
from tilewright.kernel.reads import Read, reads_of
from tilewright.tree.formula import Formula, loops_over
from tilewright.tree.nodes import Assign, Buffer, Extern, Loop
from tilewright.tree.regions import Access, Region, accesses, footprint, ranges_inside

SHORTEST_PADDED_RUN = 16
"""Bytes. Padding a shorter contiguous axis would cut a copy into many tiny runs."""


@dataclass(frozen=True, slots=True)
class Window:
    """Its element `i` is element `origin + steps * i` of `source`. It may reach beyond the source."""

    source: Buffer
    origin: tuple[Affine, ...]
    """The first element, in terms of the loops and symbols outside the block."""
    shape: Shape
    """The largest that the window ever gets."""
    steps: Shape
    needed: Region
    """The part of the source that one block touches. A ragged last block needs less than `shape`."""
    fill: Const | None = None
    """What the reads take for the elements beyond the source, along the axes `padded`."""
    padded: frozenset[int] = frozenset()
    written: bool = False
    overwritten: bool = False
    """Whether one statement writes every element of `needed`, provided that no guard skips it."""

    @property
    def loops(self) -> frozenset[str]:
        """The variables that it moves with."""
        return frozenset().union(*(first.variables for first in self.origin))

    def is_whole(self, position: int) -> bool:
        return self.origin[position] == Affine() and self.shape[position] == self.source.shape[position]

    def inside(self, expr: Expr, name: str) -> Expr:
        """The expression with the buffer `name`, which holds this window and its padding, in place of the source."""
        match expr:
            case Select(Holds() as guard, Load() as load, Const() as fill) if (
                load.buffer == self.source.name and fill == self.fill
            ):
                edges = _guarded_edges(Read(expr, load, guard, fill), self.source)
                kept = (x for x in guard.constraints if edges.get(x) not in self.padded)
                return scalar.select(scalar.holds(*kept), self.inside(load, name), fill)
        expr = scalar.map_children(expr, lambda part: self.inside(part, name))
        if not isinstance(expr, Load) or expr.buffer != self.source.name:
            return expr
        placed = zip(expr.indices, self.origin, self.steps, strict=True)
        return Load(name, tuple((i - x) // step if isinstance(i, Affine) else i for i, x, step in placed), expr.dtype)


def window(
    touched: Iterable[Access],
    buffer: Buffer,
    ranges: Ranges,
    *,
    fill: bool = False,
    compact: bool = False,
    axes: Collection[int] | None = None,
) -> Window | None:
    """The window of `buffer` around the accesses, or None if none is to it. `ranges` has the outer variables.

    With `fill` it takes in the padding that the reads test for, and with `compact` it skips what a stride skips. An
    axis is kept whole unless it is padded, or it is in `axes` and a part of it is smaller.
    """
    own = [access for access in touched if access.element.buffer == buffer.name]
    if (needed := footprint(own, buffer, ranges)) is None:
        return None
    writes = [access for access in own if access.is_write]
    value, padded = _padding(own, buffer) if fill and not writes else (None, frozenset[int]())
    # Skipping along the contiguous axis would make a copy of single elements.
    sparse = buffer.order[:-1] if compact and all(isinstance(x.node, Assign) for x in own) else []
    origin, shape, steps = [], [], []
    for p, (span, extent) in enumerate(zip(_unclipped(needed, own, buffer, ranges), buffer.shape, strict=True)):
        first, length, step = span.first, span.size(ranges), 1
        if p not in padded and (length >= extent or (axes is not None and p not in axes)):
            first, length = Affine(), extent
        if length > 1 and p in sparse:
            step = math.gcd(*(_grain(access.element.indices[p], first) for access in own)) or 1
        origin.append(first)
        shape.append((length - 1) // step + 1)
        steps.append(step)
    overwritten = len(writes) == 1 and _covers(writes[0], steps)
    overwritten = overwritten and (len(own) == 1 or footprint(writes, buffer, ranges) == needed)
    return Window(buffer, tuple(origin), tuple(shape), tuple(steps), needed, value, padded, bool(writes), overwritten)


def read_window(formula: Formula, load: Load, source: Buffer) -> Window:
    """All that a load of the formula covers, with its padding. Its shape follows run-time sizes."""
    needed = footprint(accesses(Assign(load, load), loops_over(formula.all_axes)), source, formula.ranges)
    assert needed is not None
    shape = tuple(size(span.last - span.first + 1) for span in needed)
    return Window(source, tuple(span.first for span in needed), shape, (1,) * len(shape), needed)


def block_windows(
    kernel: Kernel, sizes: Mapping[str, int], *, fill: bool = False, compact: bool = False
) -> dict[str, Window] | None:
    """The window of each array for one block of the last stage, which has `sizes` along some of its axes.

    The origins count the blocks along an axis `h` by the variable `h_slice`. Each earlier stage computes just the
    window that the later ones read, and the result is None where one cannot.
    """
    extents = dict(kernel.stages[-1].formula.all_axes)
    ranges = {f"{name}_slice": (0, (extents[name] - 1) // size) for name, size in sizes.items()}
    block = [Loop(x, var(f"{x}_slice") * size, var(f"{x}_slice") * size + size) for x, size in sizes.items()]
    buffers, touched, found = kernel.buffers, dict[str, list[Access]](), dict[str, Window]()
    for stage in reversed(kernel.stages):
        formula, loops = stage.formula, {loop.name: loop for loop in block}
        if stage is not kernel.stages[-1]:
            made = window(touched.pop(stage.output, ()), buffers[stage.output], ranges)
            if made is None or made.source not in kernel.intermediates:
                return None
            found[stage.output], loops = made, {}
            for p in (p for p in range(len(made.shape)) if not made.is_whole(p)):
                if not (name := formula.indices[p].variable):
                    return None
                loops[name] = Loop(name, made.origin[p], made.origin[p] + made.shape[p])
        every = tuple(loops.get(name) or Loop.over(name, extent) for name, extent in formula.all_axes)
        store = Assign(buffers[stage.output].at(*formula.indices), formula.value, injective=True)
        own = list(accesses(store, every[: len(formula.axes)]))
        if formula.reduction:
            own += accesses(Assign(formula.reduction.result, formula.reduction.term), every)
        for access in own:
            if access.element.buffer in buffers and access.element.buffer not in found:
                touched.setdefault(access.element.buffer, []).append(access)
    others = ((name, window(x, buffers[name], ranges, fill=fill, compact=compact)) for name, x in touched.items())
    return found | {name: x for name, x in others if x}


def _unclipped(region: Region, touched: Sequence[Access], buffer: Buffer, ranges: Ranges) -> Region:
    """Where clipped loops make the start of an axis a `max`, a span of the same size with a linear start."""
    if all(isinstance(atom, str) for span in region for atom, _ in span.first.terms):
        return region

    def widest(access: Access) -> Access:
        inside = ranges_inside(access.loops, ranges)
        loops = (Loop(x.name, affine(inside[x.name][0]), affine(inside[x.name][1] + 1)) for x in access.loops)
        return replace(access, loops=tuple(loops))

    spans = zip(footprint(map(widest, touched), buffer, ranges) or region, region, strict=True)
    return tuple(wide if wide.first != x.first and wide.size(ranges) <= x.size(ranges) else x for wide, x in spans)


def _grain(index: Affine | Expr, first: Affine) -> int:
    """What the subscript's distance from `first` is always a multiple of."""
    if not isinstance(index, Affine):
        return 1
    distance = index - first
    return math.gcd(distance.offset, *(c for _, c in distance.terms))


def _guarded_edges(read: Read, buffer: Buffer) -> dict[Affine, int]:
    """The constraints of the read's guard that keep a subscript within the buffer, each with its axis."""
    ends = enumerate(zip(read.load.indices, buffer.shape, strict=True))
    edges = {edge: p for p, (i, extent) in ends if isinstance(i, Affine) for edge in (i, extent - 1 - i)}
    return {x: edges[x] for x in (read.guard.constraints if read.guard else ()) if x in edges}


def _padding(touched: Sequence[Access], buffer: Buffer) -> tuple[Const | None, frozenset[int]]:
    """The first value that a guard gives in place of an element beyond the buffer, and the axes where it does."""
    values = (access.node.value for access in touched if isinstance(access.node, Assign))
    reads = [x for value in values for x in reads_of(value) if x.guard and x.load.buffer == buffer.name]
    axes = {p for x in reads if x.fill == reads[0].fill for p in _guarded_edges(x, buffer).values()}
    axes -= {p for p in buffer.order[-1:] if buffer.shape[p] * buffer.dtype.size < SHORTEST_PADDED_RUN}
    return reads[0].fill if axes else None, frozenset(axes)


def _covers(write: Access, steps: Sequence[int]) -> bool:
    """Whether the loops of the write walk a box without gaps. Outside code writes all of its outputs."""
    if isinstance(write.node, Extern):
        return bool(write.node.routine.source)
    names = {loop.name for loop in write.loops}
    if any(x.step != 1 or names & (x.start.variables | x.stop.variables) for x in write.loops):
        return False
    left = {loop.name: loop for loop in write.loops if loop.extent != 1}
    moving = set(left)
    for index, step in zip(write.element.indices, steps, strict=True):
        if not isinstance(index, Affine):
            return False
        index = simplify(index, {})
        for name in sorted(index.variables & moving, key=lambda x: abs(index.coefficient(x) or 0)):
            if not step or name not in left or index.coefficient(name) != step:
                return False
            step *= left.pop(name).extent or 0
    return not left
