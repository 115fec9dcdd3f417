"""Steps that reshape loops."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, Min, affine, maximum, minimum, var
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.names import Namer
from tilewright.core.scalar import Load, holds
from tilewright.steps.independence import carried_by
from tilewright.steps.step import ScheduleError, Site, Step, change_loops, find_sites
from tilewright.tree.formula import identity
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import CORES, LANES, REGISTERS, Assign, Buffer, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.regions import bounds, loop_span, ranges_inside
from tilewright.tree.traversal import map_loads, substitute, walk


def trip_count(loop: Loop) -> Affine:
    return ((loop.stop - loop.start) * (1 if loop.step > 0 else -1)).ceil_div(abs(loop.step))


def _check_unused(site: Site, *names: str) -> None:
    inner = (loop.name for node in walk(site.tile) if isinstance(node, Tile) for loop in node.loops)
    if taken := ({*site.ranges, *site.buffers, *inner} - {site.loop.name}) & set(names):
        raise ScheduleError(f"the name {min(taken)!r} is already in use", remedy="Choose another.")


def _replace_variables(site: Site, loops: tuple[Loop, ...], rest: tuple[Loop, ...], values: dict[str, Affine]) -> Tile:
    moved = substitute(Tile(rest, site.tile.body), values)
    assert isinstance(moved, Tile)
    return replace(site.tile, loops=(*site.before, *loops, *moved.loops), body=moved.body)


def _first_conflict(
    function: Function, name: str, of: str, reductions: bool = False, inward: bool = False
) -> str | None:
    """What the loop may carry. With `inward`, also what the loops inside it in the same tile may."""
    for site in find_sites(function, name, of):
        ranges, band = ranges_inside(site.before, site.ranges), (site.loop, *site.after)
        for loop in band if inward else band[:1]:
            if conflict := carried_by(loop.name, band, site.tile.body, ranges, site.buffers, reductions):
                return conflict
    return None


@dataclass(frozen=True)
class Split(Step):
    """`for i in 0..10` by 4 gives `for outer in 0..3: for inner in 0..min(4, 10 - 4 * outer)`."""

    loop: str
    factor: int
    outer: str
    inner: str
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        if self.factor < 1 or self.outer == self.inner:
            raise ScheduleError(f"{self.loop} cannot be split so", remedy="Give a positive factor and two names.")
        return change_loops(function, self.loop, self.of, self._split)

    def _split(self, site: Site) -> Node:
        _check_unused(site, self.outer, self.inner)
        loop, ranges = site.loop, ranges_inside(site.before, site.ranges)
        count = trip_count(loop)
        outer = Loop.over(self.outer, simplify(count.ceil_div(self.factor), ranges), loop.binding)
        # Blocks that divide the count are never ragged, which intervals cannot show when the count itself varies.
        divides = count % self.factor == Affine()
        left = affine(self.factor) if divides else minimum(self.factor, count - var(self.outer) * self.factor)
        inner = Loop.over(self.inner, simplify(left, ranges_inside([outer], ranges)))
        value = loop.start + (var(self.outer) * self.factor + var(self.inner)) * loop.step
        return _replace_variables(site, (outer, inner), site.after, {loop.name: value})


@dataclass(frozen=True)
class Collapse(Step):
    """`for h in 0..7: for w in 0..5` gives `for name in 0..35`, with `h = name // 5` and `w = name % 5`."""

    outer: str
    inner: str
    name: str
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.outer, self.of, self._collapse)

    def _collapse(self, site: Site) -> Node:
        outer, inner = site.loop, next(iter(site.after), None)
        if inner is None or inner.name != self.inner or not inner.extent or self.outer in inner.start.variables:
            raise ScheduleError(f"{self.inner} is not a loop of constant extent directly inside {self.outer}")
        _check_unused(site, *{self.name} - {self.inner})
        both = var(self.name)
        values = {
            outer.name: outer.start + both // inner.extent * outer.step,
            inner.name: inner.start + both % inner.extent * inner.step,
        }
        loop = Loop.over(self.name, trip_count(outer) * inner.extent, outer.binding)
        return _replace_variables(site, (loop,), site.after[1:], values)


@dataclass(frozen=True)
class Reorder(Step):
    """Puts perfectly nested loops in this order, outermost first, in the places that they held."""

    loops: tuple[str, ...]
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loops[0], self.of, lambda site: replace(site.tile, loops=self._order(site)))

    def _order(self, site: Site) -> tuple[Loop, ...]:
        by_name = {loop.name: loop for loop in site.tile.loops}
        if len(set(self.loops)) != len(self.loops) or not by_name.keys() >= set(self.loops):
            raise ScheduleError(f"{', '.join(self.loops)} are not distinct loops of one perfect nest")
        pending = iter(self.loops)
        ordered = tuple(by_name[next(pending)] if loop.name in self.loops else loop for loop in site.tile.loops)
        for position, loop in enumerate(ordered):
            if later := (loop.start.variables | loop.stop.variables) & {other.name for other in ordered[position:]}:
                raise ScheduleError(f"the bounds of {loop.name} depend on {min(later)}, which must stay outside it")
        return ordered

    def conflict(self, function: Function) -> str | None:
        """Loops that carry nothing can go anywhere. The others must keep their order."""
        for site in find_sites(function, self.loops[0], self.of):
            old, new = site.tile.loops, self._order(site)
            if old != new:
                carried = {
                    x.name: carried_by(x.name, old, site.tile.body, site.ranges, site.buffers, True) for x in old
                }
                before, after = ([loop.name for loop in loops if carried[loop.name]] for loops in (old, new))
                if before != after:
                    return carried[next(a for a, b in zip(before, after, strict=True) if a != b)]
        return None


@dataclass(frozen=True)
class Peel(Step):
    """Gives the ragged last tile of a split its own code, so that `loop` has a constant extent in both.

    for i in 0..min(4, 10 - 4 * o)      =>      if o < 2: for i in 0..4      else: for i in 0..2
    """

    loop: str
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._peel)

    def _peel(self, site: Site) -> Node:
        match site.loop.stop.terms:
            case ((Min((Affine((), full), left)), 1),) if not site.loop.stop.offset and site.loop.start == Affine():
                pass
            case _:
                return site.tile
        # What is left falls by whole tiles, so if it is short of one it is the remainder.
        remainder = left % full if not (left % full).terms else left
        if remainder == Affine() and bounds(left, site.before, site.ranges)[0] > 0:
            return site.with_loops(replace(site.loop, stop=affine(full)))
        depth = max((p + 1 for p, loop in enumerate(site.before) if loop.name in left.variables), default=0)

        def version(stop: Affine, constraint: Affine) -> Scope:
            loops = site.with_loops(replace(site.loop, stop=stop)).loops[depth:]
            return Scope((Tile(loops, site.tile.body),), guard=holds(constraint))

        enough = _reduced(left - full)
        return site.around(site.before[:depth], Scope((version(affine(full), enough), version(remainder, -1 - enough))))


def _reduced(constraint: Affine) -> Affine:
    """The same constraint with its coefficients' common factor divided out."""
    factor = math.gcd(*(c for _, c in constraint.terms)) or 1
    return (constraint - constraint.offset % factor) // factor


@dataclass(frozen=True)
class Partition(Step):
    """Runs `loop` as one loop for each stretch between `points`, so that guards on it are decided in each."""

    loop: str
    points: tuple[int, ...]
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._partition)

    def _partition(self, site: Site) -> Node:
        loop, points = site.loop, sorted(self.points)
        if loop.step != 1:
            raise ScheduleError(f"{loop.name} has a step of {loop.step}, and only a step of 1 can be partitioned")
        starts = [loop.start, *(maximum(loop.start, point) for point in points)]
        stops = [*(minimum(loop.stop, point) for point in points), loop.stop]
        stretches = (replace(loop, start=start, stop=stop) for start, stop in zip(starts, stops, strict=True))
        return site.around(site.before, Scope(tuple(Tile((x, *site.after), site.tile.body) for x in stretches)))


@dataclass(frozen=True)
class Distribute(Step):
    """Gives each statement of the body its own copy of `loop` and of the loops inside it in the same tile.

    The body's own buffers gain an axis for each loop. With `jam`, the loops go on down to become the innermost:

        for w:                          sum[w]:  for w: sum[w] = 0
            sum = 0             =>               for c: for w: sum[w] += x[w, c]
            for c: sum += x[w, c]
    """

    loop: str
    of: str = ""
    jam: bool = False

    def rewrite(self, function: Function) -> Function:
        def distribute(site: Site) -> Node:
            loops = (site.loop, *site.after)
            return site.around(
                site.before, self._push(loops, site.tile.body, ranges_inside(site.tile.loops, site.ranges))
            )

        return change_loops(function, self.loop, self.of, distribute)

    def conflict(self, function: Function) -> str | None:
        return _first_conflict(function, self.loop, self.of, inward=True)

    def _push(self, loops: tuple[Loop, ...], body: Node, ranges: Ranges) -> Node:
        names = {loop.name for loop in loops}
        if isinstance(body, Tile):
            if not self.jam or any(names & (loop.start.variables | loop.stop.variables) for loop in body.loops):
                return replace(body, loops=loops + body.loops)
            inner = self._push(loops, body.body, ranges_inside(body.loops, ranges))
            if isinstance(inner, Tile) and not inner.note:
                return replace(body, loops=body.loops + inner.loops, body=inner.body)
            return replace(body, body=inner)
        if not isinstance(body, Scope) or (body.guard is not None and names & scalar.variables(body.guard)):
            return Tile(loops, body)
        scope = _expanded(body, loops, ranges)
        below = self._push if self.jam else lambda loops, child, ranges: _enclosed(loops, child)
        return replace(scope, children=tuple(below(loops, child, ranges) for child in scope.children))


def _enclosed(loops: tuple[Loop, ...], body: Node) -> Tile:
    return replace(body, loops=loops + body.loops) if isinstance(body, Tile) else Tile(loops, body)


def _expanded(scope: Scope, loops: tuple[Loop, ...], ranges: Ranges) -> Scope:
    """The scope with a separate element of its buffers for each iteration of `loops`."""
    if not scope.buffers:
        return scope
    offsets = [(var(loop.name) - loop_span(loop).first) // abs(loop.step) for loop in loops]
    extents = tuple(interval(trip_count(loop), ranges)[1] for loop in loops)
    if max(extents) >= 1 << 40:
        raise ScheduleError(f"{scope.buffers[0].name} would need an element for each of unboundedly many iterations")
    own = {buffer.name for buffer in scope.buffers}

    def widened(buffer: Buffer) -> Buffer:
        added = (axis(len(buffer.shape) + position) for position in range(len(loops)))
        layout = buffer.layout and Layout((*buffer.layout.indices, *added), buffer.layout.shape + extents)
        return replace(buffer, shape=buffer.shape + extents, layout=layout)

    moved = map_loads(scope, lambda x: replace(x, indices=(*x.indices, *offsets)) if x.buffer in own else x)
    assert isinstance(moved, Scope)
    return replace(moved, buffers=tuple(map(widened, scope.buffers)))


@dataclass(frozen=True)
class Unroll(Step):
    loop: str
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, lambda site: site.with_loops(replace(site.loop, unroll=True)))


@dataclass(frozen=True)
class Vectorize(Step):
    """Binds a short innermost loop to the lanes of a vector."""

    loop: str
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(
            function, self.loop, self.of, lambda site: site.with_loops(replace(site.loop, binding=LANES))
        )

    def conflict(self, function: Function) -> str | None:
        return _first_conflict(function, self.loop, self.of, reductions=True)


@dataclass(frozen=True)
class Parallel(Step):
    """Shares a loop's iterations among the threads."""

    loop: str
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(
            function, self.loop, self.of, lambda site: site.with_loops(replace(site.loop, binding=CORES))
        )

    def conflict(self, function: Function) -> str | None:
        return _first_conflict(function, self.loop, self.of)


@dataclass(frozen=True)
class Tensorize(Step):
    """Moves the loop `group` of an integer sum inside the innermost `loop`, and prints the two as one micro-kernel.

    Without `loop`, the micro-kernel is `group` alone.
    """

    loop: str
    group: str
    instruction: str
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        def tensorize(site: Site) -> Node:
            others = tuple(loop for loop in site.tile.loops if loop is not site.loop)
            outer, inner = (others[:-1], others[-1:]) if self.loop else (others, ())
            if "".join(loop.name for loop in inner) != self.loop or not isinstance(site.tile.body, Assign):
                raise ScheduleError(f"{self.loop or self.group} is not the innermost loop around one statement")
            return site.around(outer, Tile((*inner, site.loop), site.tile.body, instruction=self.instruction))

        return change_loops(function, self.group, self.of, tensorize)

    def conflict(self, function: Function) -> str | None:
        return _first_conflict(function, self.group, self.of, reductions=True)


@dataclass(frozen=True)
class SplitAccumulator(Step):
    """Gives each iteration of the innermost loops of a reduction, from `loop` inward, an accumulator of its own.

    for o: for l: sum += x[16 * o + l]      =>      for o: for l: partial[l] += x[16 * o + l]
                                                    for l: sum += partial[l]
    """

    loop: str
    of: str = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._split)

    def conflict(self, function: Function) -> str | None:
        return _first_conflict(function, self.loop, self.of, reductions=True)

    def _split(self, site: Site) -> Node:
        update, spread = site.tile.body, (site.loop, *site.after)
        names = {loop.name for loop in site.tile.loops}
        if not isinstance(update, Assign) or not update.combiner or names & scalar.variables(update.target):
            raise ScheduleError(f"the loops around {self.loop} are not those of a reduction into one element")
        ranges = ranges_inside(site.tile.loops, site.ranges)
        loops = [Loop.over(loop.name, ranges[loop.name][1] + 1) for loop in spread]
        name = Namer(site.buffers)(f"partial_{update.target.buffer}")
        partial = Buffer(name, update.target.dtype, tuple(loop.extent or 0 for loop in loops), level=REGISTERS)
        own, first = (
            partial.at(*(var(loop.name) for loop in loops)),
            partial.at(*[0] * (len(loops) - 1), var(loops[-1].name)),
        )

        def step(target: Load, value: scalar.Expr, combiner: str = update.combiner) -> Assign:
            return replace(update, target=target, value=value, combiner=combiner, instance=())

        nodes = [nest(loops, step(own, identity(update.combiner, own.dtype), ""))]
        nodes.append(replace(site.tile, body=replace(update, target=own)))
        if len(loops) > 2:
            raise ScheduleError(f"at most one loop may be inside {self.loop}")
        if len(loops) == 2:
            nodes.append(Tile((replace(loops[0], start=affine(1)), loops[1]), step(first, own)))
        return Scope((*nodes, Tile((loops[-1],), step(update.target, first))), (partial,))
