"""Steps that share the iterations of loops among a GPU's blocks and threads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, minimum, var
from tilewright.core.dtypes import format_shape
from tilewright.core.intervals import Interval, Ranges, interval
from tilewright.core.names import Namer
from tilewright.core.scalar import Load, holds
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Name, ScheduleError, Size
from tilewright.steps.independence import carried_by, shared_writes
from tilewright.steps.loops import first_conflict
from tilewright.steps.step import Site, Step, change_loops, fresh_name, labels
from tilewright.tree.formula import identity
from tilewright.tree.launches.forms import (
    ACROSS_THREADS,
    DOCS,
    GPU_BINDINGS,
    MAX_THREADS,
    WARP,
    band_of,
    bounding_box,
    digits,
    guarded,
    has_bindings,
    most_trips,
    on_blocks,
    spacing,
)
from tilewright.tree.launches.threads import THREAD_BYTES
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import (
    BLOCKS,
    REGISTERS,
    THREADS,
    Assign,
    Buffer,
    Call,
    Extern,
    Function,
    Loop,
    Node,
    Require,
    Scope,
    Tile,
    nest,
)
from tilewright.tree.regions import accesses, ranges_inside
from tilewright.tree.traversal import (
    local_buffers,
    map_children,
    map_loads,
    read_buffers,
    size_symbols,
    substitute,
    walk,
    written_buffers,
)

FEWEST_REPEATED = 8
"""A loop on the host launches a kernel only for at least this many iterations. One thread does fewer faster."""
SHORT_EXTENT = 128
"""A run-time extent up to here is taken at its largest, so that a block can span several rows."""
MOST_ITERATIONS = (1 << 31) - MAX_THREADS
KEPT_BYTES = 32 << 10
"""The largest array that `launch` keeps within a block."""


@dataclass(frozen=True)
class GpuStep(Step):
    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        check_gpu(target)
        return (self,)


def check_gpu(target: Target) -> None:
    if not target.gpu:
        remedy = "Replay a schedule on the target that it was made for, or leave the step out."
        raise ScheduleError(f"is for a GPU, and the target {target.name} is not one", remedy=remedy, docs=DOCS)


def _check_threads(threads: int) -> None:
    if threads % WARP or threads > MAX_THREADS:
        raise ScheduleError(f"a block cannot have {threads} threads", remedy=f"Give a multiple of {WARP}, up to 1024.")


@dataclass(frozen=True)
class Grid(GpuStep):
    """Gives a thread to each iteration of the outermost independent loops, in every nest that has no binding yet.

        for h in 0..56: for c in 0..64: S      =>      for block in 0..28 on blocks:
                                                           for index in 128 * block..128 * block + 128 on threads: S

    Neighbouring threads run the loop whose accesses lie closest together. Loops further out run on the host.
    """

    threads: Size = 128
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        _check_threads(self.threads)
        if self.of and self.of not in labels(function.body):
            raise ScheduleError(f"there is no statement {self.of!r}")
        names, symbols = (fresh_name(function, "block"), fresh_name(function, "index")), dict(function.symbols)

        def visit(node: Node, outer: tuple[Loop, ...], buffers: Mapping[str, Buffer]) -> Node:
            if self.of and self.of not in labels(node):
                return node
            loops, body = band_of(node)
            if any(loop.binding in GPU_BINDINGS for loop in loops):
                return node
            for position in range(len(loops)) if not has_bindings(body) else ():
                before, rest = (*outer, *loops[:position]), loops[position:]
                ranges = ranges_inside(before, symbols)
                tests = (
                    _is_independent((*before, *rest[:n]), rest[n:], body, symbols, buffers) for n in range(len(rest))
                )
                count = len(list(itertools.takewhile(bool, tests)))
                inside = ranges_inside(rest, ranges)
                if count and (not before or math.prod(most_trips(x, inside) for x in rest[:count]) >= FEWEST_REPEATED):
                    grid = self._grid(rest[:count], nest(rest[count:], body), ranges, buffers, names)
                    return nest(loops[:position], grid)
            if not isinstance(body, Scope):
                return node
            known = {**buffers, **{buffer.name: buffer for buffer in body.buffers}}
            return nest(loops, map_children(body, lambda child: visit(child, (*outer, *loops), known)))

        return replace(function, body=visit(function.body, (), {x.name: x for x in function.parameters}))

    def _grid(
        self, loops: Sequence[Loop], body: Node, ranges: Ranges, buffers: Mapping[str, Buffer], names: tuple[str, str]
    ) -> Node:
        box = bounding_box(loops, ranges)
        body = box.inside(body)
        *outer, last = coalescing_order(box.loops, body, ranges, buffers)
        joined, extents, tests = [last], list[int](), list[Affine]()
        while outer:
            most = most_trips(joined[0], ranges)
            is_open = bool(joined[0].stop.terms) and most > SHORT_EXTENT
            if is_open or not 0 < most_trips(outer[-1], ranges) * most * math.prod(extents) <= MOST_ITERATIONS:
                break
            tests.append(joined[0].stop - 1 - var(joined[0].name) if joined[0].stop.terms else Affine())
            joined, extents = [outer.pop(), *joined], [most, *extents]
        block, index = names[0], names[1] if extents else last.name
        count = joined[0].stop * math.prod(extents)
        threads = max(min(self.threads, -(-interval(count, ranges)[1] // WARP) * WARP), WARP)
        values = {loop.name: x for loop, x in zip(joined, digits(var(index), [0, *extents]), strict=True)}
        first = var(block) * threads
        is_even = count % threads == Affine()
        within = Loop(index, first, first + threads if is_even else minimum(first + threads, count), binding=THREADS)
        blocks = (*(replace(x, binding=BLOCKS) for x in outer), Loop.over(block, count.ceil_div(threads), BLOCKS))
        return Tile((*blocks, within), substitute(guarded(holds(*tests), body), values))


def coalescing_order(loops: Sequence[Loop], body: Node, ranges: Ranges, buffers: Mapping[str, Buffer]) -> list[Loop]:
    """In the order in which the result is stored, unless another innermost loop touches less memory in a warp."""
    inside, local = ranges_inside(loops, ranges), {buffer.name for buffer in local_buffers(body)}
    touched = [x for x in accesses(body) if x.element.buffer not in local]
    known = [ranges_inside(x.loops, inside) for x in touched]
    gaps = {
        loop: [spacing(x.element, buffers[x.element.buffer], loop.name, y) for x, y in zip(touched, known, strict=True)]
        for loop in loops
    }
    # A constant can be stored to suit the threads.
    counts = [
        0 if buffers[x.element.buffer].constant else math.prod(min(most_trips(loop, y), 1 << 20) for loop in x.loops)
        for x, y in zip(touched, known, strict=True)
    ]

    def stored(loop: Loop) -> int:
        return -max((gap for gap, x in zip(gaps[loop], touched, strict=True) if x.is_write), default=0)

    def sectors(loop: Loop) -> int:
        sizes = (min(max(gap, 1) * x.element.dtype.size, 32) for gap, x in zip(gaps[loop], touched, strict=True))
        return sum(size * count for size, count in zip(sizes, counts, strict=True))

    ordered = sorted(loops, key=stored)
    best = min((x for x in reversed(ordered) if x is ordered[-1] or most_trips(x, inside) >= WARP // 2), key=sectors)
    return [*(x for x in ordered if x is not best), best]


def _is_independent(
    outer: Sequence[Loop], band: Sequence[Loop], body: Node, symbols: Ranges, buffers: Mapping[str, Buffer]
) -> bool:
    """Whether the iterations of the band's first loop can have a thread each, while the outer loops stand still."""
    if any(buffer.bytes > THREAD_BYTES for buffer in local_buffers(body)):
        return False
    if isinstance(body, Require) or not carried_by(band[0].name, band, body, ranges_inside(outer, symbols), buffers):
        return True
    chosen_by_data = any(scalar.children(x.element) for touched in shared_writes(body).values() for x in touched)
    if chosen_by_data or any(isinstance(x, Call | Extern | Require) for x in walk(body)):
        return False
    from tilewright.steps.polyhedral.parallelism import is_parallel

    whole = nest((*outer, *band), body)
    known: dict[str, Interval] = {x: (x.low, x.high) for x in size_symbols(whole)}
    known |= symbols
    return is_parallel(Function("", tuple(buffers.values()), whole, tuple(known.items())), len(outer))


@dataclass(frozen=True)
class Spread(GpuStep):
    """Deals a loop's iterations to the threads of a block in turn. A reduction ends with shuffles.

    for k in 0..n: sum += x[k]      =>      for thread in 0..64 on threads:
                                                for k in thread..n by 64: partial[thread] += x[k]
                                            for thread in 0..64: sum += partial[thread]
    """

    loop: Name
    threads: Size
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        _check_threads(self.threads)
        thread = fresh_name(function, f"{self.loop}_first")
        return change_loops(function, self.loop, self.of, lambda site: self._spread(site, thread))

    def conflict(self, function: Function) -> str | None:
        return first_conflict(function, self.loop, self.of, reductions=True)

    def _spread(self, site: Site, thread: str) -> Node:
        loop, body, every = site.loop, site.tile.body, Loop.over(thread, self.threads, THREADS)
        dealt = replace(loop, start=loop.start + var(thread) * loop.step, step=loop.step * self.threads, binding="")
        ranges = ranges_inside(site.before, site.ranges)
        if not carried_by(loop.name, (loop, *site.after), body, ranges, site.buffers):
            return site.with_loops(every, dealt)
        names = {x.name for x in (loop, *site.after)}
        if not isinstance(body, Assign) or not body.combiner or names & scalar.variables(body.target):
            raise ScheduleError(f"the iterations of {loop.name} are neither independent nor one reduction")
        namer, dtype = Namer([*site.buffers, *site.ranges]), body.target.dtype
        partial = Buffer(namer(f"partial_{body.target.buffer}"), dtype, (self.threads,), level=REGISTERS)
        own, neutral = partial.at(var(thread)), identity(body.combiner, dtype)
        start = replace(body, target=own, value=neutral, combiner="")
        summing = Tile((every,), Scope((start, Tile((dealt, *site.after), replace(body, target=own)))))
        across = Tile((Loop.over(thread, self.threads),), replace(body, value=own), instruction=ACROSS_THREADS)
        if site.buffers[body.target.buffer].level == REGISTERS:
            return site.around(site.before, Scope((summing, across), (partial,)))
        whole = Buffer(namer("total"), dtype, (), level=REGISTERS)
        across = replace(across, body=replace(body, target=whole.at(), value=own))
        parts = (replace(start, target=whole.at()), summing, across, replace(body, value=whole.at()))
        return site.around(site.before, Scope(parts, (partial, whole)))


@dataclass(frozen=True)
class Launch(GpuStep):
    """Runs the neighbouring nests of these statements as one kernel. Their loops on blocks must be alike.

        for i on blocks: peak[i] = ...                     for i on blocks:
        for i on blocks: for j: ... peak[i]       =>           peak = ...
                                                               for j: ... peak

    A local array that only these nests use shrinks to the part of one block, which keeps it on the chip.
    """

    statements: tuple[Name, ...]

    def rewrite(self, function: Function) -> Function:
        top = function.body
        is_list = isinstance(top, Scope) and top.guard is None and len(labels(top)) > 1
        scope = top if isinstance(top, Scope) and is_list else Scope((top,))
        places = [p for p, child in enumerate(scope.children) if labels(child) & set(self.statements)]
        found = labels(Scope(tuple(scope.children[p] for p in places)))
        if not places or not found >= set(self.statements) or places[-1] - places[0] >= len(places):
            raise ScheduleError(f"{', '.join(self.statements)} are not the statements of neighbouring nests")
        blocks, bodies = _common_blocks([scope.children[p] for p in places], function)
        joined, before, after = Scope(tuple(bodies)), scope.children[: places[0]], scope.children[places[-1] + 1 :]
        others = read_buffers(Scope(before + after)) | written_buffers(Scope(before + after))
        kept: dict[str, Buffer] = {}
        for name, touched in shared_writes(joined).items():
            axes = [_axis_of(loop, [x.element for x in touched]) for loop in blocks if loop.extent != 1]
            users = sum(name in read_buffers(x) | written_buffers(x) for x in bodies)
            if None in axes and users > 1:
                raise ScheduleError(f"may break a dependence: {name} passes from one block to another")
            buffer = next((x for x in scope.buffers if x.name == name), None)
            if buffer and None not in axes and name not in others:
                shape = tuple(1 if p in axes else extent for p, extent in enumerate(buffer.shape))
                smaller = replace(buffer, shape=shape, layout=buffer.layout and Layout.ordered(shape, buffer.order))
                if smaller.bytes + sum(x.bytes for x in kept.values()) <= KEPT_BYTES:
                    kept[name] = smaller

        def within(load: Load) -> Load:
            if load.buffer not in kept:
                return load
            pairs = zip(load.indices, kept[load.buffer].shape, strict=True)
            return replace(load, indices=tuple(affine(0) if extent == 1 else index for index, extent in pairs))

        kernel = Tile(tuple(blocks), map_loads(replace(joined, buffers=tuple(kept.values())), within))
        left = tuple(x for x in scope.buffers if x.name not in kept)
        return replace(function, body=replace(scope, children=(*before, kernel, *after), buffers=left))


def _common_blocks(nests: Sequence[Node], function: Function) -> tuple[list[Loop], list[Node]]:
    """The loops on blocks that all nests have, and what each nest does in one block."""
    own, bodies = zip(*map(on_blocks, nests), strict=True)
    if len({tuple(replace(loop, name="") for loop in x) for x in own}) > 1:
        raise ScheduleError("the nests have different loops on blocks", remedy="Bind loops with the same bounds.")
    inner = {loop.name for x in walk(Scope(bodies)) if isinstance(x, Tile) for loop in x.loops}
    blocks = [replace(x, name=fresh_name(function, f"{x.name}_block")) if x.name in inner else x for x in own[0]]
    renamed = [{old.name: var(new.name) for old, new in zip(x, blocks, strict=True)} for x in own]
    inside = [substitute(body, values) for body, values in zip(bodies, renamed, strict=True)]
    return blocks or [Loop.over(fresh_name(function, "block"), 1, BLOCKS)], inside


def _axis_of(loop: Loop, elements: Sequence[Load]) -> int | None:
    """An axis on which all these elements have just the loop's variable."""
    axes = range(len(elements[0].indices))
    return next((p for p in axes if all(x.indices[p] == var(loop.name) for x in elements)), None)


def describe_bindings(function: Function) -> list[str]:
    """What a GPU's steps have made of a function, in a few words for each kind of thing."""
    loops = [loop for node in walk(function.body) if isinstance(node, Tile) for loop in node.loops]
    bound = {kind: ", ".join(dict.fromkeys(x.name for x in loops if x.binding == kind)) for kind in GPU_BINDINGS}
    staged = [x for x in local_buffers(function.body) if x.level not in ("", REGISTERS) and bound[BLOCKS]]
    notes = [f"{names} on {kind}" for kind, names in bound.items() if names]
    for copies, where in ((1, "in"), (2, "in double buffers of")):
        if names := ", ".join(f"{x.name} ({format_shape(x.shape)})" for x in staged if x.copies == copies):
            notes.append(f"{names} {where} shared memory")
    return notes
