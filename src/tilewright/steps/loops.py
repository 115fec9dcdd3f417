"""Steps that reshape loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, Max, Min, affine, maximum, minimum, var
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.scalar import holds
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Extent, Name, ScheduleError, Size
from tilewright.steps.independence import carried_by
from tilewright.steps.step import Site, Step, change_loops, find_sites
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import Buffer, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.regions import bounds, loop_span, ranges_inside
from tilewright.tree.regions import trip_count as trip_count
from tilewright.tree.traversal import map_loads, substitute, walk


def _is_multiple(value: Affine, factor: int) -> bool:
    match value.terms:
        case ((Min(choices), 1),):
            return all(_is_multiple(choice + value.offset, factor) for choice in choices)
    return value % factor == Affine()


def _check_unused(site: Site, *names: str) -> None:
    inner = (loop.name for node in walk(site.tile) if isinstance(node, Tile) for loop in node.loops)
    if taken := ({*site.ranges, *site.buffers, *inner} - {site.loop.name}) & set(names):
        raise ScheduleError(f"the name {min(taken)!r} is already in use", remedy="Choose another.")


def _replace_variables(site: Site, loops: tuple[Loop, ...], rest: tuple[Loop, ...], values: dict[str, Affine]) -> Tile:
    moved = substitute(Tile(rest, site.tile.body), values)
    assert isinstance(moved, Tile)
    return replace(site.tile, loops=(*site.before, *loops, *moved.loops), body=moved.body)


def first_conflict(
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

    loop: Name
    factor: Size
    outer: Name = ""
    inner: Name = ""
    of: Name = ""

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        return (replace(self, outer=self.outer or f"{self.loop}_outer", inner=self.inner or f"{self.loop}_inner"),)

    def rewrite(self, function: Function) -> Function:
        if self.factor < 1 or self.outer == self.inner:
            raise ScheduleError(f"{self.loop} cannot be split so", remedy="Give a positive factor and two names.")
        return change_loops(function, self.loop, self.of, self._split)

    def _split(self, site: Site) -> Node:
        _check_unused(site, self.outer, self.inner)
        loop, ranges = site.loop, ranges_inside(site.before, site.ranges)
        skipped = affine(0)
        match loop.start.terms:
            # A loop that padding clips is cut as if it started at 0, so that subscripts stay linear.
            case ((Max((Affine((), 0), *_)), 1),) if loop.step == 1 and not loop.start.offset:
                skipped, loop = loop.start, replace(loop, start=affine(0))
        count = trip_count(loop)
        ends = (simplify(end, ranges) for end in (skipped // self.factor, count.ceil_div(self.factor)))
        outer = Loop(self.outer, next(ends), next(ends), binding=loop.binding)
        # Blocks that divide the count are never ragged, which intervals cannot show when the count itself varies.
        divides = _is_multiple(count, self.factor)
        left = affine(self.factor) if divides else minimum(self.factor, count - var(self.outer) * self.factor)
        first = maximum(0, skipped - var(self.outer) * self.factor) if skipped.terms else skipped
        ends = (simplify(end, ranges_inside([outer], ranges)) for end in (first, left))
        inner = Loop(self.inner, next(ends), next(ends))
        value = loop.start + (var(self.outer) * self.factor + var(self.inner)) * loop.step
        return _replace_variables(site, (outer, inner), site.after, {loop.name: value})


@dataclass(frozen=True)
class Collapse(Step):
    """`for h in 0..7: for w in 0..5` gives `for name in 0..35`, with `h = name // 5` and `w = name % 5`."""

    outer: Name
    inner: Name
    name: Name
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.outer, self.of, self._collapse)

    def conflict(self, function: Function) -> str | None:
        """The new loop has the binding of the outer one, so the inner iterations then run at the same time too."""
        is_bound = any(site.loop.binding for site in find_sites(function, self.outer, self.of))
        return first_conflict(function, self.outer, self.of, inward=True) if is_bound else None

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
class Peel(Step):
    """Gives the ragged last tile of a split its own code, so that `loop` has a constant extent in both.

    for i in 0..min(4, 10 - 4 * o)      =>      if o < 2: for i in 0..4      else: for i in 0..2

    What a run-time size leaves has no one extent. It runs in `pieces`, each a multiple of the next, and the first at
    least half a tile. The last repeats, and may be cut short: `(4, 2, 1)` runs 7 rows as three tiles.
    """

    loop: Name
    of: Name = ""
    pieces: tuple[Size, ...] = ()

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._peel)

    def _peel(self, site: Site) -> Node:
        if self.pieces and site.loop.extent is None:
            return self._in_pieces(site)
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

    def _in_pieces(self, site: Site) -> Node:
        loop, ranges = site.loop, ranges_inside(site.before, site.ranges)
        full = interval(loop.stop, ranges)[1]
        steps = itertools.pairwise(self.pieces)
        if loop.start != Affine() or loop.step != 1 or any(size % following for size, following in steps):
            raise ScheduleError(f"{loop.name} must count from 0, and each piece be a multiple of the next")
        if any(loop.name in x.start.variables | x.stop.variables for x in site.after):
            raise ScheduleError(f"a loop inside {loop.name} depends on it")
        if len(self.pieces) > 1 and full > 2 * self.pieces[0]:
            raise ScheduleError(f"the first piece must be at least half of the {full} iterations of {loop.name}")
        left = loop.stop
        match left.terms:
            case ((Min((Affine((), most), *others)), 1),) if most == full and not left.offset:
                left = minimum(*others)
        depth = max((p + 1 for p, x in enumerate(site.before) if x.name in left.variables), default=0)

        def version(first: Affine, count: Affine) -> Node:
            tile = Tile(site.with_loops(replace(loop, stop=count)).loops[depth:], site.tile.body)
            return substitute(tile, {loop.name: var(loop.name) + first})

        parts, done = list[Node](), affine(0)
        for size in (size for size in self.pieces[:-1] if size < full):
            parts.append(Scope((version(done, affine(size)),), guard=holds(left - done - size)))
            done = left // size * size
        if (last := self.pieces[-1]) == 1 and self.pieces[-2:-1] == (2,):
            parts.append(Scope((version(done, affine(1)),), guard=holds(left - done - 1)))
        else:
            _check_unused(site, name := f"{loop.name}_piece")
            count = minimum(last, left - done - var(name) * last) if last > 1 else affine(1)
            parts.append(
                Tile((Loop.over(name, (left - done).ceil_div(last)),), version(done + var(name) * last, count))
            )
        enough = _reduced(left - full)
        rest = Scope(tuple(parts), guard=holds(-1 - enough))
        return site.around(
            site.before[:depth], Scope((Scope((version(affine(0), affine(full)),), guard=holds(enough)), rest))
        )


def _reduced(constraint: Affine) -> Affine:
    """The same constraint with its coefficients' common factor divided out."""
    factor = math.gcd(*(c for _, c in constraint.terms)) or 1
    return (constraint - constraint.offset % factor) // factor


@dataclass(frozen=True)
class PeelLast(Step):
    """Ends the outer `loop` of a split before its ragged tile, so that no other tile counts its iterations.

    for o in 0..ceil(n / 8):                    for o in 0..n // 8: for i in 0..8
        for i in 0..min(8, n - 8 * o)     =>    for o in n // 8..ceil(n / 8): for i in 0..min(8, n - 8 * o)
    """

    loop: Name
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._peel)

    def _peel(self, site: Site) -> Node:
        loop, ranges = site.loop, ranges_inside(site.before, site.ranges)
        match site.after and site.after[0].stop:
            case Affine(((Min((Affine((), full), left)), 1),), 0) if left.coefficient(loop.name) == -full < 0:
                inner, *rest = site.after
            case _:
                raise ScheduleError(f"{loop.name} is not the outer loop of a split whose last tile is ragged")
        if (
            loop != Loop(loop.name, Affine(), loop.stop)
            or loop.name in (left := left + var(loop.name) * full).variables
        ):
            raise ScheduleError(f"{loop.name} must be a plain loop that counts from 0")
        whole = simplify(maximum(minimum(loop.stop, left // full), 0), ranges)
        first = Tile((replace(loop, stop=whole), replace(inner, stop=affine(full)), *rest), site.tile.body)
        return site.around(site.before, Scope((first, Tile((replace(loop, start=whole), *site.after), site.tile.body))))


@dataclass(frozen=True)
class Partition(Step):
    """Runs `loop` as one loop for each stretch between `points`, so that guards on it are decided in each."""

    loop: Name
    points: tuple[Extent, ...]
    of: Name = ""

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

    loop: Name
    of: Name = ""
    jam: bool = False

    def rewrite(self, function: Function) -> Function:
        def distribute(site: Site) -> Node:
            loops = (site.loop, *site.after)
            return site.around(
                site.before, self._push(loops, site.tile.body, ranges_inside(site.tile.loops, site.ranges))
            )

        return change_loops(function, self.loop, self.of, distribute)

    def conflict(self, function: Function) -> str | None:
        return first_conflict(function, self.loop, self.of, inward=True)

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
class Sink(Step):
    """Moves a loop inside all the loops and scopes within it, as far as their bounds and guards allow."""

    loop: Name

    def rewrite(self, function: Function) -> Function:
        def alone(site: Site) -> Node:
            return Tile((*site.before, site.loop), nest(site.after, site.tile.body))

        return Distribute(self.loop, jam=True).rewrite(change_loops(function, self.loop, "", alone))

    def conflict(self, function: Function) -> str | None:
        return first_conflict(function, self.loop, "", reductions=True)
