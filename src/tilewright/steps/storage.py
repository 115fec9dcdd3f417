"""Steps that decide where values are kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.core.affine import Affine, affine, maximum, minimum, var
from tilewright.core.diagnostics import suggest
from tilewright.core.intervals import Ranges, simplify
from tilewright.core.names import Namer
from tilewright.core.scalar import Load
from tilewright.hardware.target import Memory, Target
from tilewright.kernel.directive import Extent, Name, ScheduleError
from tilewright.steps.layouts import read_layout
from tilewright.steps.step import Site, Step, change_loops, declared, fresh_name, labels
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.regions import Access, Region, Span, accesses, footprint, ranges_inside
from tilewright.tree.traversal import (
    declarations,
    local_buffers,
    map_loads,
    read_buffers,
    rewrite,
    substitute,
    walk,
    writes,
    written_buffers,
)

MAX_STAGED_BYTES = 1 << 31


def _window(
    region: Region, buffer: Buffer, ranges: Ranges, axes: Sequence[int] | None = None
) -> tuple[Region, tuple[int, ...]]:
    """The part to keep and its largest shape. An axis is kept whole unless it is in `axes` and a part is smaller."""
    spans = tuple(
        span if span.size(ranges) < extent and (axes is None or p in axes) else Span(affine(0), affine(extent - 1))
        for p, (span, extent) in enumerate(zip(region, buffer.shape, strict=True))
    )
    return spans, tuple(span.size(ranges) for span in spans)


def _loop_within(loop: Loop, span: Span, origin: Affine, ranges: Ranges) -> Loop:
    """Runs over the loop's values that lie in the span, counted from `origin`."""
    start, stop = maximum(loop.start, span.first) - origin, minimum(loop.stop, span.last + 1) - origin
    return replace(loop, start=simplify(maximum(start), ranges), stop=simplify(minimum(stop), ranges))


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


def _redirect(node: Node, source: str, target: str, region: Region) -> Node:
    def shifted(load: Load) -> Load:
        if load.buffer != source:
            return load
        indices = (i - span.first if isinstance(i, Affine) else i for i, span in zip(load.indices, region, strict=True))
        return Load(target, tuple(indices), load.dtype)

    return map_loads(node, shifted)


def _inside(site: Site) -> tuple[Node, Ranges]:
    """What one iteration of the loop runs, and the ranges there."""
    return nest(site.after, site.tile.body), ranges_inside((*site.before, site.loop), site.ranges)


def _prepend(body: Node, first: Sequence[Node], buffer: Buffer, last: Sequence[Node] = ()) -> Scope:
    if isinstance(body, Scope) and body == Scope(body.children, body.buffers) and len(labels(body)) > 1:
        return replace(body, children=(*first, *body.children, *last), buffers=(buffer, *body.buffers))
    return Scope((*first, body, *last), (buffer,))


@dataclass(frozen=True)
class Stage(Step):
    """Copies the part of `array` that an iteration of `loop` touches into the local buffer `name`, and back if changed.

    With no loop, it is done once around the whole function. `memory` is one of the target's, or `registers`. The copies
    are statements labelled `name` and `name_back`, in loops `name_0`, `name_1` and so on, one for each axis.
    """

    array: Name
    loop: Name = ""
    of: Name = ""
    memory: str = ""
    layout: str = ""
    name: Name = ""

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        levels = {level.name.lower(): level for level in target.memories}
        registers = Memory(REGISTERS, "registers", target.vector.registers * max(target.vector.bytes, 8))
        memory = {**levels, REGISTERS: registers}.get(self.memory.lower())
        if self.memory and memory is None:
            remedy = suggest(self.memory, [*(level.name for level in target.memories), REGISTERS])
            raise ScheduleError(f"the target {target.name} has no memory {self.memory!r}", remedy=remedy)
        # A cache cannot be addressed: a buffer that is small enough, and in use, stays there.
        level = memory.name if memory and (memory is registers or memory.kind == "scratchpad") else ""
        step = replace(self, memory=level, name=self.name or fresh_name(function, f"{self.array}_staged"))
        size = max(x.bytes for x in local_buffers(step.rewrite(function).body) if x.name == step.name)
        if size > (limit := (memory and memory.size) or MAX_STAGED_BYTES):
            what = f"{step.name} takes {size} bytes, over the limit of {limit} for {self.memory or 'a staged buffer'}"
            raise ScheduleError(what, remedy="Stage it at an inner loop, or make the tiles smaller.")
        return (step,)

    def rewrite(self, function: Function) -> Function:
        source = declared(function, self.array)
        if self.name in declarations(function):
            raise ScheduleError(f"the name {self.name!r} is already in use", remedy="Choose another.")
        if not self.loop:
            return replace(function, body=self._staged(function.body, source, dict(function.symbols)))

        def stage(site: Site) -> Node:
            body, ranges = _inside(site)
            return site.around((*site.before, site.loop), self._staged(body, source, ranges))

        return change_loops(function, self.loop, self.of, stage)

    def _staged(self, body: Node, source: Buffer, ranges: Ranges) -> Node:
        touched = footprint(accesses(body), source, ranges)
        if touched is None:
            raise ScheduleError(f"{self.array} is not used inside {self.loop or 'the function'}")
        region, shape = _window(touched, source, ranges)
        local = Buffer(self.name, source.dtype, shape, level=self.memory)
        local = replace(local, layout=read_layout(self.layout, local)) if self.layout else local
        whole = (Loop.over(f"{self.name}_{p}", extent) for p, extent in enumerate(source.shape))
        loops = [_loop_within(loop, span, span.first, ranges) for loop, span in zip(whole, region, strict=True)]
        near = local.at(*(var(loop.name) for loop in loops))
        far = source.at(*(var(loop.name) + span.first for loop, span in zip(loops, region, strict=True)))
        fill = nest(loops, Assign(near, far, label=self.name, injective=True))
        drain = (
            [nest(loops, Assign(far, near, label=f"{self.name}_back"))] if source.name in written_buffers(body) else []
        )
        return _prepend(_redirect(body, source.name, self.name, region), [fill], local, drain)


@dataclass(frozen=True)
class ComputeAt(Step):
    """Moves the nest that makes the local `buffer` into the loop `at` of its readers, for the part that they read.

        for h in 0..8: t[h] = ...                 for o in 0..2:
        for o in 0..2:                    =>          for h in 0..4: t[h] = ... (at 4 * o + h)
            for i in 0..4: ... t[4 * o + i]           for i in 0..4: ... t[i]

    The buffer shrinks to that part, along all axes or only `axes`. What iterations share is computed again.
    """

    array: Name
    loop: Name
    of: Name = ""
    axes: tuple[Extent, ...] | None = None

    def rewrite(self, function: Function) -> Function:
        buffer, producers = declared(function, self.array), list[Node]()
        if buffer in function.parameters:
            remedy = "Make it local, with np.empty inside the function, or use fuse."
            raise ScheduleError(f"{self.array} is a parameter, so all of it must be stored", remedy=remedy)

        def extract(node: Node) -> Node:
            if not isinstance(node, Scope) or buffer not in node.buffers:
                return node
            producers.extend(child for child in node.children if buffer.name in written_buffers(child))
            kept = tuple(child for child in node.children if buffer.name not in written_buffers(child))
            return replace(node, children=kept, buffers=tuple(other for other in node.buffers if other != buffer))

        without = replace(function, body=rewrite(function.body, extract))
        if len(producers) != 1:
            raise ScheduleError(f"{self.array} is not a local array that one loop nest writes")

        def place(site: Site) -> Node:
            body, ranges = _inside(site)
            touched = [access for access in accesses(body) if access.element.buffer == buffer.name]
            needed = footprint(touched, buffer, ranges)
            if needed is None:
                raise ScheduleError(f"{self.array} is not read inside {self.loop}")
            region, shape = _window(_unclipped(needed, touched, buffer, ranges), buffer, ranges, self.axes)
            layout = buffer.layout and _shrunk(buffer.layout, buffer.shape, shape)
            producer = _restricted(producers[0], buffer, region, needed, ranges)
            moved = (_redirect(node, buffer.name, buffer.name, region) for node in (body, producer))
            local = replace(buffer, shape=shape, layout=layout)
            return site.around((*site.before, site.loop), _prepend(next(moved), [next(moved)], local))

        result = change_loops(without, self.loop, self.of, place)
        if _read_outside(result.body, buffer.name):
            raise ScheduleError(f"{self.array} is also read outside {self.loop}")
        return result

    def conflict(self, function: Function) -> str | None:
        """The producer may run later and more than once, if nothing else that it touches is written meanwhile."""
        for scope in walk(function.body):
            if isinstance(scope, Scope) and any(buffer.name == self.array for buffer in scope.buffers):
                makers = [n for n, child in enumerate(scope.children) if self.array in written_buffers(child)]
                if not makers:
                    continue
                producer, later = scope.children[makers[0]], Scope(scope.children[makers[0] + 1 :])
                own = {x.name for node in walk(producer) if isinstance(node, Scope) for x in node.buffers}
                if others := written_buffers(producer) - own - {self.array}:
                    return f"the nest that makes {self.array} also writes {min(others)}"
                if changed := (read_buffers(producer) - own) & (written_buffers(later) | {self.array}):
                    return f"{min(changed)} is read in making {self.array}, and written meanwhile"
        return None


def _shrunk(layout: Layout, old: tuple[int, ...], new: tuple[int, ...]) -> Layout:
    """For a smaller buffer. An axis that does not shrink keeps any padding."""
    before, after = Layout.of(old, layout.indices).shape, Layout.of(new, layout.indices).shape
    return replace(layout, shape=tuple(n if a == b else b for n, a, b in zip(layout.shape, before, after, strict=True)))


def _read_outside(node: Node, name: str) -> bool:
    def without_owners(part: Node) -> Node:
        return Scope(()) if isinstance(part, Scope) and any(x.name == name for x in part.buffers) else part

    return name in read_buffers(rewrite(node, without_owners))


def _restricted(producer: Node, buffer: Buffer, region: Region, needed: Region, ranges: Ranges) -> Node:
    """The producer for the `needed` part of a region, with none of its loops named like those that it moves into."""
    stores = {store.indices for node in walk(producer) for store in writes(node) if store.buffer == buffer.name}
    band = producer.loops if isinstance(producer, Tile) else ()
    own = {loop.name for loop in band}
    limited: dict[str, tuple[Loop, Span, Affine]] = {}
    for position, (span, extent) in enumerate(zip(region, buffer.shape, strict=True)):
        if span != Span(affine(0), affine(extent - 1)):
            names = {index.variable if isinstance(index := store[position], Affine) else None for store in stores}
            loop = next((loop for loop in band if {loop.name} == names), None)
            if loop is None or loop.step != 1 or own & (loop.start.variables | loop.stop.variables):
                raise ScheduleError(
                    f"no outer loop of the nest that makes {buffer.name} runs along its axis {position}"
                )
            limited[loop.name] = loop, needed[position], span.first
    inner = [loop.name for node in walk(producer) if isinstance(node, Tile) for loop in node.loops]
    namer = Namer([*ranges, *inner])
    names_now = {name: namer(name) if name in ranges else name for name in dict.fromkeys(inner)}
    values = {old: var(new) + (limited[old][2] if old in limited else 0) for old, new in names_now.items()}

    def renamed(node: Node) -> Node:
        if not isinstance(node, Tile):
            return node
        loops = (_loop_within(*limited[x.name], ranges) if x.name in limited else x for x in node.loops)
        return replace(node, loops=tuple(replace(x, name=names_now[x.name]) for x in loops))

    return rewrite(substitute(producer, values), renamed)
