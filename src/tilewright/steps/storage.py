"""Steps that decide where values are kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.core.affine import Affine, maximum, minimum, var
from tilewright.core.diagnostics import suggest
from tilewright.core.intervals import Ranges, simplify
from tilewright.core.names import Namer
from tilewright.hardware.target import Memory, Target
from tilewright.kernel.directive import Count, Extent, Name, ScheduleError
from tilewright.kernel.window import Window, window
from tilewright.steps.independence import is_elementwise
from tilewright.steps.layouts import read_layout
from tilewright.steps.step import Site, Step, change_loops, declared, fresh_name, labels
from tilewright.steps.transfers import padding, transfer
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Function, Loop, Node, Prefetch, Scope, Tile, nest
from tilewright.tree.regions import Span, accesses, ranges_inside
from tilewright.tree.traversal import (
    declarations,
    local_buffers,
    map_own_expressions,
    read_buffers,
    rewrite,
    size_symbols,
    substitute,
    walk,
    writes,
    written_buffers,
)

MAX_STAGED_BYTES = 1 << 31


def _loop_within(loop: Loop, span: Span, origin: Affine, ranges: Ranges) -> Loop:
    """Runs over the loop's values that lie in the span, counted from `origin`."""
    start, stop = maximum(loop.start, span.first) - origin, minimum(loop.stop, span.last + 1) - origin
    return replace(loop, start=simplify(maximum(start), ranges), stop=simplify(minimum(stop), ranges))


def _redirect(node: Node, part: Window, name: str) -> Node:
    return rewrite(node, lambda x: map_own_expressions(x, lambda expr: part.inside(expr, name)))


def _inside(site: Site) -> tuple[Node, Ranges]:
    """What one iteration of the loop runs, and the ranges there."""
    return nest(site.after, site.tile.body), ranges_inside((*site.before, site.loop), site.ranges)


def _prepend(body: Node, first: Sequence[Node], buffers: tuple[Buffer, ...], last: Sequence[Node] = ()) -> Scope:
    if isinstance(body, Scope) and body == Scope(body.children, body.buffers) and len(labels(body)) > 1:
        return replace(body, children=(*first, *body.children, *last), buffers=(*buffers, *body.buffers))
    return Scope((*first, body, *last), buffers)


@dataclass(frozen=True)
class Stage(Step):
    """Copies the part of `array` that an iteration of `loop` touches into the local buffer `name`, and back if changed.

    With no loop, it is done once around the whole function. `memory` is one of the target's, or `registers`. The copies
    are statements labelled `name` and `name_back`, in loops `name_0`, `name_1` and so on, one for each axis.

    With `fill`, the buffer holds the array's padding too, and its readers test no bounds. With `copies`, the copy
    engine fills the buffer, and 2 makes it a double buffer. Without a `layout`, it keeps the order of the array's
    axes, and leaves out the rows that a stride skips.
    """

    array: Name
    loop: Name = ""
    of: Name = ""
    memory: str = ""
    layout: str = ""
    name: Name = ""
    fill: bool = False
    copies: Count | None = None

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        levels = {level.name.lower(): level for level in target.memories}
        registers = Memory(REGISTERS, "registers", target.vector.registers * max(target.vector.bytes, 8))
        memory = {**levels, REGISTERS: registers}.get(self.memory.lower())
        if self.memory and memory is None:
            remedy = suggest(self.memory, [*(level.name for level in target.memories), REGISTERS])
            raise ScheduleError(f"the target {target.name} has no memory {self.memory!r}", remedy=remedy)
        # A cache cannot be addressed: a buffer that is small enough, and in use, stays there.
        level = memory.name if memory and (memory is registers or memory.kind == "scratchpad") else ""
        if self.copies and (self.copies > 2 or level in ("", REGISTERS)):
            raise ScheduleError("the copy engine fills 1 or 2 copies in a scratchpad", remedy="Leave out copies.")
        name, limit = self.name or fresh_name(function, f"{self.array}_staged"), memory and memory.size
        return (_Staging(replace(self, memory=level, name=name), limit or MAX_STAGED_BYTES, target.vector.bytes),)


@dataclass(frozen=True)
class _Staging(Step):
    """A `Stage` with what it needs to know of the target."""

    step: Stage
    limit: int
    vector_bytes: int

    def rewrite(self, function: Function) -> Function:
        step, source = self.step, declared(function, self.step.array)
        loops = {f"{step.name}_{p}" for p in range(len(source.shape))}
        if fresh_name(function, step.name) != step.name or not loops.isdisjoint(declarations(function)):
            raise ScheduleError(f"the name {step.name!r} is already in use", remedy="Choose another.")

        def stage(site: Site) -> Node:
            body, ranges = _inside(site)
            return site.around((*site.before, site.loop), self._staged(body, source, ranges, function))

        if step.loop:
            return change_loops(function, step.loop, step.of, stage)
        return replace(function, body=self._staged(function.body, source, dict(function.symbols), function))

    def _staged(self, body: Node, source: Buffer, ranges: Ranges, function: Function) -> Node:
        step, touched = self.step, [x for x in accesses(body) if x.element.buffer == source.name]
        part = window(touched, source, ranges, fill=step.fill, compact=not step.layout)
        if part is None or source in local_buffers(body):
            where = step.loop or "the function"
            raise ScheduleError(f"{step.array} is {'declared' if part else 'not used'} inside {where}")
        if size_symbols(body) and source in function.parameters and not source.constant:
            # A window may reach past the actual size, and the caller's tensor ends there.
            raise ScheduleError(f"{step.array} cannot be staged in a layer that has run-time sizes")
        layout = source.layout and Layout.ordered(part.shape, source.order)
        local = Buffer(
            step.name, source.dtype, part.shape, layout, step.memory, step.copies or 1, None, source.constant
        )
        if step.layout and not all(isinstance(x.node, Assign | Prefetch) for x in touched):
            raise ScheduleError(f"{step.array} is given to outside code, which needs it row-major")
        local = replace(local, layout=read_layout(step.layout, local)) if step.layout else local
        if not all(local.stored.can_locate(x.element.indices) for x in touched):
            raise ScheduleError(f"an axis of {step.array} is chosen by data, so it cannot be cut into blocks")
        if local.bytes > self.limit:
            what = f"{step.name} takes {local.bytes} bytes, over the limit of {self.limit} for "
            remedy = "Stage it at an inner loop, or make the tiles smaller."
            raise ScheduleError(what + (step.memory or "a staged buffer"), remedy=remedy)
        guarded = (x for x in walk(body) if isinstance(x, Scope) and x.guard is not None)
        overwritten = part.overwritten and not any(source.name in written_buffers(x) for x in guarded)
        body, result, by_engine = _redirect(body, part, local.name), local, bool(step.copies)
        first = padding(part, local, ranges, self.vector_bytes)
        if not overwritten or len(touched) > 1:
            first.append(transfer(part, local, ranges, False, by_engine))
        # An array that is updated in place can arrive and leave at the same time only in separate buffers.
        adds = any(isinstance(x.node, Assign) and x.node.combiner for x in touched)
        if step.copies == 2 and overwritten and len(touched) > 1 and is_elementwise(touched) and not adds:
            result = replace(local, name=fresh_name(function, f"{local.name}_out"))
            body = rewrite(body, lambda x: _with_target(x, local.name, result.name))
        last = [transfer(part, result, ranges, True, by_engine)] if part.written else []
        return _prepend(body, first, tuple(dict.fromkeys([local, result])), last)


def _with_target(node: Node, old: str, new: str) -> Node:
    if isinstance(node, Assign) and node.target.buffer == old:
        return replace(node, target=replace(node.target, buffer=new))
    return node


@dataclass(frozen=True)
class ComputeAt(Step):
    """Moves the nest that makes the local `array` into the `loop` of its readers, for the part that they read.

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
            others = tuple(other for other in node.buffers if other != buffer)
            return replace(node, children=kept, buffers=others, timing=node.timing if len(kept) > 1 else "sequence")

        without = replace(function, body=rewrite(function.body, extract))
        if len(producers) != 1:
            raise ScheduleError(f"{self.array} is not a local array that one loop nest writes")

        def place(site: Site) -> Node:
            body, ranges = _inside(site)
            if (part := window(accesses(body), buffer, ranges, axes=self.axes)) is None:
                raise ScheduleError(f"{self.array} is not read inside {self.loop}")
            layout = buffer.layout and _shrunk(buffer.layout, buffer.shape, part.shape)
            moved = (_redirect(node, part, buffer.name) for node in (body, _restricted(producers[0], part, ranges)))
            local = replace(buffer, shape=part.shape, layout=layout)
            return site.around((*site.before, site.loop), _prepend(next(moved), [next(moved)], (local,)))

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
                # A sum may read the elements that it writes, and no others of its array.
                uses = [x for x in accesses(producer) if x.element.buffer == self.array]
                strays = {x.element for x in uses} - {x.element for x in uses if x.is_write}
                if changed := (read_buffers(producer) - own) & (written_buffers(later) | {x.buffer for x in strays}):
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


def _restricted(producer: Node, part: Window, ranges: Ranges) -> Node:
    """The producer for what is needed of a window, with none of its loops named like those that it moves into."""
    buffer = part.source
    stores = {store.indices for node in walk(producer) for store in writes(node) if store.buffer == buffer.name}
    band = producer.loops if isinstance(producer, Tile) else ()
    own = {loop.name for loop in band}
    limited: dict[str, tuple[Loop, Span, Affine]] = {}
    for position in range(len(buffer.shape)):
        if not part.is_whole(position):
            names = {index.variable if isinstance(index := store[position], Affine) else None for store in stores}
            loop = next((loop for loop in band if {loop.name} == names), None)
            if loop is None or loop.step != 1 or own & (loop.start.variables | loop.stop.variables):
                raise ScheduleError(
                    f"no outer loop of the nest that makes {buffer.name} runs along its axis {position}"
                )
            limited[loop.name] = loop, part.needed[position], part.origin[position]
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
