"""Steps that change the order of nested loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tilewright.core.affine import maximum, minimum, var
from tilewright.core.scalar import Expr
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Name, ScheduleError, Size, checked
from tilewright.steps.independence import carried_by
from tilewright.steps.step import Site, Step, change_loops, find_sites
from tilewright.steps.transforms import loop_names
from tilewright.tree.nodes import CONCURRENT, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.regions import ranges_inside


@dataclass(frozen=True)
class Reorder(Step):
    """Puts nested loops in this order, outermost first, in the places that they held.

    Bounds follow: `for i in 0..8: for j in 0..i + 1` becomes `for j in 0..8: for i in j..8`.
    """

    loops: tuple[Name, ...]
    of: Name = ""

    @classmethod
    def called(cls, /, *arguments: Any, **keywords: Any) -> Self:
        if not arguments:
            raise ScheduleError("reorder needs the names of loops", remedy='Write it as reorder("j", "i").')
        return super().called(arguments, **keywords)

    def __str__(self) -> str:
        return f"reorder({', '.join([*map(repr, self.loops), *([f'of={self.of!r}'] if self.of else [])])})"

    def rewrite(self, function: Function) -> Function:
        if len(set(self.loops)) != len(self.loops):
            raise ScheduleError(f"a loop is named twice in {', '.join(self.loops)}")
        if all(self._in_one_tile(site.tile.loops) for site in find_sites(function, self.loops[0], self.of)):
            return change_loops(
                function, self.loops[0], self.of, lambda site: replace(site.tile, loops=self._order(site.tile.loops))
            )
        for name in self.loops:
            change_loops(function, name, self.of, lambda site: site.tile)
        for name in self.loops:
            if all(set(self.loops) <= set(loop_names(_from(site))) for site in find_sites(function, name, self.of)):
                return change_loops(function, name, self.of, self._across_tiles)
        remedy = "If other nests use these names too, pick one with of=."
        raise ScheduleError(f"the loops {', '.join(self.loops)} are not inside one another", remedy=remedy)

    def conflict(self, function: Function) -> str | None:
        """Loops that carry nothing can go anywhere. The others must keep their order."""
        for site in find_sites(function, self.loops[0], self.of):
            old = site.tile.loops
            if len(set(self.loops)) < len(self.loops) or not self._in_one_tile(old):
                self.rewrite(function)
                return f"{', '.join(self.loops)} are not loops of one nest whose bounds allow that order"
            if old != (new := self._order(old)):
                fixed = next(p for p, (a, b) in enumerate(zip(old, new, strict=True)) if a != b)
                ranges, old, new = ranges_inside(old[:fixed], site.ranges), old[fixed:], new[fixed:]
                sums = all(loop.binding not in CONCURRENT for loop in old)  # threads cannot add into one element
                carried = {x.name: carried_by(x.name, old, site.tile.body, ranges, site.buffers, sums) for x in old}
                before, after = ([loop.name for loop in loops if carried[loop.name]] for loops in (old, new))
                if before != after:
                    return carried[next(a for a, b in zip(before, after, strict=True) if a != b)]
        return None

    def _order(self, loops: Sequence[Loop]) -> tuple[Loop, ...]:
        by_name, pending = {loop.name: loop for loop in loops}, iter(self.loops)
        return tuple(by_name[next(pending)] if loop.name in self.loops else loop for loop in loops)

    def _in_one_tile(self, loops: Sequence[Loop]) -> bool:
        """Whether these hold all the named loops, and each bound stays inside the loops that it depends on."""
        if not set(self.loops) <= {loop.name for loop in loops}:
            return False
        ordered = self._order(loops)
        return all(
            (loop.start.variables | loop.stop.variables).isdisjoint(other.name for other in ordered[position:])
            for position, loop in enumerate(ordered)
        )

    def _across_tiles(self, site: Site) -> Node:
        band, guards, body = _band(_from(site), self.loops)
        if not guards and self._in_one_tile(band):
            return site.around(site.before, Tile(self._order(band), body))
        from tilewright.steps.polyhedral.scan import rescan

        ranges = ranges_inside(site.before, site.ranges)
        return site.around(site.before, rescan(ranges, band, guards, self._order(band), body))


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
class StripMine(Step):
    """`for i in t..10` by 4 gives `for outer in t // 4..3: for i in max(t, 4 * outer)..min(10, 4 * outer + 4)`.

    Unlike those of `Split`, the cuts do not move with the loop's start, so skewed tiles line up.
    """

    loop: Name
    size: Size
    outer: Name
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._cut)

    def _cut(self, site: Site) -> Node:
        if self.outer in (*site.ranges, *site.buffers, *loop_names(site.tile)):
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
class TileLoops(Step):
    """`tile(i=32, j=64)` puts loops `i_tile` and `j_tile`, in that order, around those two."""

    loops: tuple[Name, ...]
    sizes: tuple[Size, ...]
    of: Name = ""

    @classmethod
    def word(cls) -> str:
        return "tile"

    @classmethod
    def called(cls, /, *arguments: Any, **keywords: Any) -> Self:
        """A loop that is named `of` goes in a dict, as in `tile({"of": 4})`."""
        of = keywords.pop("of", "")
        if len(arguments) > 1 or not all(isinstance(x, dict) for x in arguments) or not any((*arguments, keywords)):
            raise ScheduleError("tile needs a size for each loop", remedy="Write it as tile(i=32, j=64).")
        sizes = {**dict(*arguments), **keywords}
        return super().called(tuple(sizes), [checked(f"the size of {x}", "Size", n) for x, n in sizes.items()], of)

    def __str__(self) -> str:
        sizes = dict(zip(self.loops, self.sizes, strict=True))
        parts = [repr(sizes)] if "of" in sizes else [f"{loop}={size}" for loop, size in sizes.items()]
        return f"tile({', '.join([*parts, *([f'of={self.of!r}'] if self.of else [])])})"

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        steps = [StripMine(x, n, f"{x}_tile", self.of) for x, n in zip(self.loops, self.sizes, strict=True)]
        return steps if len(steps) == 1 else [*steps, Reorder((*(x.outer for x in steps), *self.loops), self.of)]
