"""Steps that change the coordinates of loops, and those that need new bounds because a nest is not rectangular."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.core.affine import Affine, maximum, minimum, var
from tilewright.core.scalar import Const, Expr, holds
from tilewright.steps.loops import Distribute, Reorder, trip_count
from tilewright.steps.step import ScheduleError, Site, Step, change_loops, find_sites, labels
from tilewright.tree.nodes import Function, Loop, Node, Scope, Tile, nest, sequence
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import local_buffers, rewrite, substitute, walk


def _moved(site: Site, loop: Loop, old: Affine) -> Node:
    """With `loop` in place of the site's, whose variable is `old` in terms of the new one."""
    return site.around((*site.before, loop), substitute(nest(site.after, site.tile.body), {loop.name: old}))


def _offset(site: Site, offset: Affine) -> Node:
    loop = site.loop
    return _moved(site, replace(loop, start=loop.start + offset, stop=loop.stop + offset), var(loop.name) - offset)


def _loop_names(node: Node) -> list[str]:
    return [loop.name for part in walk(node) if isinstance(part, Tile) for loop in part.loops]


@dataclass(frozen=True)
class Shift(Step):
    """`for i in 0..8: a[i]` by 2 gives `for i in 2..10: a[i - 2]`. It matters to a later `Fuse` or tile."""

    loop: str
    offset: int
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, lambda site: _offset(site, Affine((), self.offset)))


@dataclass(frozen=True)
class Skew(Step):
    """`for t: for i in 0..8: a[i]` by `t` gives `for t: for i in t..t + 8: a[i - t]`."""

    loop: str
    by: str
    factor: int = 1
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        def skew(site: Site) -> Node:
            if self.by not in ranges_inside(site.before, site.ranges):
                raise ScheduleError(f"{self.by!r} is not a loop around {self.loop}", remedy="Skew by an outer loop.")
            return _offset(site, var(self.by) * self.factor)

        return change_loops(function, self.loop, self.of, skew)


@dataclass(frozen=True)
class Scale(Step):
    """`for i in 0..4: a[i]` by 2 gives `for i in 0..8 by 2: a[i // 2]`, to fuse with a loop twice as long."""

    loop: str
    factor: int
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        def scale(site: Site) -> Node:
            loop, factor = site.loop, self.factor
            scaled = replace(loop, start=loop.start * factor, stop=loop.stop * factor, step=loop.step * factor)
            return _moved(site, scaled, var(loop.name) // factor)

        return change_loops(function, self.loop, self.of, scale)


@dataclass(frozen=True)
class Reverse(Step):
    """`for i in 0..8` gives `for i in 7..-1 by -1`."""

    loop: str
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        def reverse(site: Site) -> Node:
            loop = site.loop
            last, beyond = loop.start + (trip_count(loop) - 1) * loop.step, loop.start - (1 if loop.step > 0 else -1)
            return site.with_loops(replace(loop, start=last, stop=beyond, step=-loop.step))

        return change_loops(function, self.loop, self.of, reverse)


@dataclass(frozen=True)
class StripMine(Step):
    """`for i in t..10` by 4 gives `for outer in t // 4..3: for i in max(t, 4 * outer)..min(10, 4 * outer + 4)`.

    Unlike those of `Split`, the cuts do not move with the loop's start, so skewed tiles line up.
    """

    loop: str
    size: int
    outer: str
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._cut)

    def _cut(self, site: Site) -> Node:
        if self.outer in (*site.ranges, *site.buffers, *_loop_names(site.tile)):
            raise ScheduleError(
                f"the name {self.outer!r} is already in use", remedy="Tile each loop once, or split it."
            )
        loop, sign = site.loop, 1 if site.loop.step > 0 else -1
        width, origin = self.size * abs(loop.step), loop.start.constant or 0
        first, stop = ((bound - origin) * sign for bound in (loop.start, loop.stop))
        tiles = Loop(self.outer, first // width, stop.ceil_div(width), binding=loop.binding)
        edge = var(self.outer) * width
        low, high = maximum(first, edge + (first - edge) % abs(loop.step)), minimum(stop, edge + width)
        return site.with_loops(tiles, Loop(loop.name, low * sign + origin, high * sign + origin, loop.step))


@dataclass(frozen=True)
class Permute(Step):
    """`Reorder` for any nest: `for i in 0..8: for j in 0..i + 1` becomes `for j in 0..8: for i in j..8`."""

    loops: tuple[str, ...]
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        if len(set(self.loops)) != len(self.loops):
            raise ScheduleError(f"a loop is named twice in {', '.join(self.loops)}")
        for name in self.loops:
            change_loops(function, name, self.of, lambda site: site.tile)
        for name in self.loops:
            if all(set(self.loops) <= set(_loop_names(_from(site))) for site in find_sites(function, name, self.of)):
                return change_loops(function, name, self.of, self._permute)
        remedy = "If other nests use these names too, pick one with of=."
        raise ScheduleError(f"the loops {', '.join(self.loops)} are not inside one another", remedy=remedy)

    def _permute(self, site: Site) -> Node:
        from tilewright.steps.polyhedral.scan import rescan

        band, guards, body = _band(_from(site), self.loops)
        pending = iter(self.loops)
        by_name = {loop.name: loop for loop in band}
        order = [by_name[next(pending)] if loop.name in self.loops else loop for loop in band]
        if not guards and not any((x.start.variables | x.stop.variables) & by_name.keys() for x in band):
            plain = Reorder(self.loops).rewrite(Function("", (), Tile(tuple(band), body)))
            return site.around(site.before, plain.body)
        return site.around(site.before, rescan(ranges_inside(site.before, site.ranges), band, guards, order, body))


def _from(site: Site) -> Node:
    return Tile((site.loop, *site.after), site.tile.body)


def _band(node: Node, names: Sequence[str]) -> tuple[list[Loop], list[Expr], Node]:
    """The loops from `node` down to the last of `names`, the guards between them, and what is inside."""
    loops: list[Loop] = []
    guards: list[Expr] = []
    while missing := [name for name in names if name not in {loop.name for loop in loops}]:
        match node:
            case Tile((first, *rest), body):
                loops, node = [*loops, first], nest(rest, body)
            case Scope((only,), (), guard):
                guards, node = guards if guard is None else [*guards, guard], only
            case _:
                remedy = f"First distribute {loops[-1].name} over its statements, or fuse the loops inside it."
                raise ScheduleError(f"{loops[-1].name} holds more than the loop {missing[0]}", remedy=remedy)
    return loops, guards, node


@dataclass(frozen=True)
class Sink(Step):
    """Moves a loop inside all the loops and scopes within it, as far as their bounds and guards allow."""

    loop: str

    def rewrite(self, function: Function) -> Function:
        def alone(site: Site) -> Node:
            return Tile((*site.before, site.loop), nest(site.after, site.tile.body))

        return Distribute(self.loop, jam=True).rewrite(change_loops(function, self.loop, "", alone))


@dataclass(frozen=True)
class Fuse(Step):
    """Joins the loop `loop` around the statement `first` with its neighbour around `second`.

    for i in 0..8: A; for j in 1..9: B      =>      for i in 0..9: if i < 8: A; if i >= 1: B
    """

    loop: str
    first: str
    second: str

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
            children = (fused if n == min(a, b) else child for n, child in enumerate(node.children) if n != max(a, b))
            return replace(node, children=tuple(children))

        body = rewrite(function.body, rule)
        if not done:
            what = f"no loop around {self.second!r} stands beside the loop {self.loop} around {self.first!r}"
            raise ScheduleError(
                what, remedy=f"Fuse the outer loops first. The statements are {', '.join(sorted(labels(body)))}."
            )
        return replace(function, body=body)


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
    if a.name in (*_loop_names(second.body), *(buffer.name for buffer in local_buffers(second.body))):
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
