"""Steps that change the coordinates of loops, or join two of them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from tilewright.core.affine import Affine, maximum, minimum, var
from tilewright.core.scalar import Const, holds
from tilewright.kernel.directive import Factor, Multiple, Name, Offset, ScheduleError
from tilewright.steps.loops import first_conflict, trip_count
from tilewright.steps.step import Site, Step, change_loops, labels
from tilewright.tree.nodes import Function, Loop, Node, Scope, Tile, nest, sequence
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import children, local_buffers, read_buffers, rewrite, substitute, walk, written_buffers


def _moved(site: Site, loop: Loop, old: Affine) -> Node:
    """With `loop` in place of the site's, whose variable is `old` in terms of the new one."""
    return site.around((*site.before, loop), substitute(nest(site.after, site.tile.body), {loop.name: old}))


def _offset(site: Site, offset: Affine) -> Node:
    loop = site.loop
    return _moved(site, replace(loop, start=loop.start + offset, stop=loop.stop + offset), var(loop.name) - offset)


def loop_names(node: Node) -> list[str]:
    return [loop.name for part in walk(node) if isinstance(part, Tile) for loop in part.loops]


@dataclass(frozen=True)
class Shift(Step):
    """`for i in 0..8: a[i]` by 2 gives `for i in 2..10: a[i - 2]`. It matters to a later `Fuse` or tile."""

    loop: Name
    offset: Offset
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, lambda site: _offset(site, Affine((), self.offset)))


@dataclass(frozen=True)
class Skew(Step):
    """`for t: for i in 0..8: a[i]` by `t` gives `for t: for i in t..t + 8: a[i - t]`."""

    loop: Name
    by: Name
    factor: Factor = 1
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        def skew(site: Site) -> Node:
            if self.by not in ranges_inside(site.before, site.ranges):
                raise ScheduleError(f"{self.by!r} is not a loop around {self.loop}", remedy="Skew by an outer loop.")
            return _offset(site, var(self.by) * self.factor)

        return change_loops(function, self.loop, self.of, skew)


@dataclass(frozen=True)
class Scale(Step):
    """`for i in 0..4: a[i]` by 2 gives `for i in 0..8 by 2: a[i // 2]`, to fuse with a loop twice as long."""

    loop: Name
    factor: Multiple
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        def scale(site: Site) -> Node:
            loop, factor = site.loop, self.factor
            scaled = replace(loop, start=loop.start * factor, stop=loop.stop * factor, step=loop.step * factor)
            return _moved(site, scaled, var(loop.name) // factor)

        return change_loops(function, self.loop, self.of, scale)


@dataclass(frozen=True)
class Reverse(Step):
    """`for i in 0..8` gives `for i in 7..-1 by -1`."""

    loop: Name
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        def reverse(site: Site) -> Node:
            loop = site.loop
            last, beyond = loop.start + (trip_count(loop) - 1) * loop.step, loop.start - (1 if loop.step > 0 else -1)
            return site.with_loops(replace(loop, start=last, stop=beyond, step=-loop.step))

        return change_loops(function, self.loop, self.of, reverse)

    def conflict(self, function: Function) -> str | None:
        return first_conflict(function, self.loop, self.of, reductions=True)


@dataclass(frozen=True)
class Fuse(Step):
    """Joins the loop `loop` around the statement `first` with its neighbour around `second`.

    for i in 0..8: A; for j in 1..9: B      =>      for i in 0..9: if i < 8: A; if i >= 1: B
    """

    loop: Name
    first: Name
    second: Name

    def rewrite(self, function: Function) -> Function:
        change_loops(function, self.loop, self.first, lambda site: site.tile)
        done = False

        def rule(node: Node) -> Node:
            nonlocal done
            if not isinstance(node, Scope):
                return node
            found = [
                next(((n, x) for n, child in enumerate(node.children) if (x := _opened(child, label))), None)
                for label in (self.first, self.second)
            ]
            if not found[0] or not found[1] or found[0][0] == found[1][0] or found[0][1].loops[0].name != self.loop:
                return node
            done, (a, first), (b, second) = True, found[0], found[1]
            fused = _fused(first, second, a < b)
            kept = (fused if n == min(a, b) else child for n, child in enumerate(node.children) if n != max(a, b))
            return replace(node, children=tuple(kept))

        body = rewrite(function.body, rule)
        if not done:
            what = f"no loop around {self.second!r} stands beside the loop {self.loop} around {self.first!r}"
            raise ScheduleError(
                what, remedy=f"Fuse the outer loops first. The statements are {', '.join(sorted(labels(body)))}."
            )
        return replace(function, body=body)

    def conflict(self, function: Function) -> str | None:
        """Fusing may move the second nest past those between them, so it must be independent of its neighbours."""
        for scope in walk(function.body):
            for a, b in itertools.permutations(children(scope), 2):
                is_moved = any(x in labels(a) and x not in labels(b) for x in (self.first, self.second))
                touched = read_buffers(b) | written_buffers(b)
                shared = (written_buffers(a) & touched) | (read_buffers(a) & written_buffers(b))
                if is_moved and (shared := shared - {x.name for x in local_buffers(a)}):
                    return f"{min(shared)} passes between the nests, which only compute_at and slide can join"
        return None


def _opened(node: Node, label: str) -> Tile | None:
    """The node as one loop around the statement, with any guard moved inside."""
    if isinstance(node, Tile) and label in labels(node):
        return Tile(node.loops[:1], nest(node.loops[1:], node.body))
    if isinstance(node, Scope) and len(node.children) == 1 and not node.buffers:
        inner = _opened(node.children[0], label)
        return inner and replace(inner, body=replace(node, children=(inner.body,)))
    return None


def _fused(first: Tile, second: Tile, in_order: bool) -> Node:
    (a,), (b,) = first.loops, second.loops
    if (a.step > 0) != (b.step > 0):
        raise ScheduleError(f"the loops {a.name} and {b.name} run in opposite directions", remedy="Reverse one.")
    if a.name in (*loop_names(second.body), *(buffer.name for buffer in local_buffers(second.body))):
        raise ScheduleError(
            f"the name {a.name!r} is in use inside {b.name}", remedy="Rename it, or fuse the other way."
        )
    sign, here = 1 if a.step > 0 else -1, var(a.name)
    aligned = a.step == b.step and ((a.start - b.start) % abs(a.step)).constant == 0
    earliest, latest = (minimum, maximum) if sign > 0 else (maximum, minimum)
    loop = Loop(a.name, earliest(a.start, b.start), latest(a.stop, b.stop), a.step if aligned else sign)

    def guarded(own: Loop, body: Node) -> Node:
        tests = [(here - own.start) * sign] * (own.start != loop.start)
        tests += [(own.stop - here) * sign - 1] * (own.stop != loop.stop)
        guard = holds(*tests, *[-((here - own.start) % abs(own.step))] * (not aligned))
        return body if guard == Const(True, guard.dtype) else Scope((body,), guard=guard)

    parts = [guarded(a, first.body), guarded(b, substitute(second.body, {b.name: here}))]
    return Tile((loop,), sequence(*(parts if in_order else reversed(parts))))
