"""A step for nests that update a whole array from one of its rows or columns."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core.affine import var
from tilewright.core.intervals import interval
from tilewright.kernel.directive import Name, ScheduleError
from tilewright.steps.step import Site, Step, change_loops
from tilewright.tree.nodes import Assign, Function, Node, Scope, nest
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import rewrite


@dataclass(frozen=True)
class CutAt(Step):
    """Runs the iterations of `loop` before, at and after the value of the outer loop `pivot` as three loops.

        for i in 0..n: S      =>      for i in 0..k: S_lt;  for i in k..k + 1: S_eq;  for i in k + 1..n: S_gt

    The order stays as it was. Each part may then be parallel, though the whole loop was not.
    """

    loop: Name
    pivot: Name
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._cut)

    def _cut(self, site: Site) -> Node:
        loop, at, ranges = site.loop, var(self.pivot), ranges_inside(site.before, site.ranges)
        is_around = self.pivot in ranges and loop.step == 1
        if not is_around or interval(at - loop.start, ranges)[0] < 0 or interval(loop.stop - at, ranges)[0] < 1:
            raise ScheduleError(f"{self.pivot} is not an outer loop whose every value {self.loop} counts up through")

        def part(suffix: str) -> Node:
            def rule(node: Node) -> Node:
                return replace(node, label=f"{node.label}_{suffix}") if isinstance(node, Assign) else node

            return rewrite(nest(site.after, site.tile.body), rule)

        ends = {"lt": (loop.start, at), "eq": (at, at + 1), "gt": (at + 1, loop.stop)}
        parts = (nest([replace(loop, start=start, stop=stop)], part(suffix)) for suffix, (start, stop) in ends.items())
        return site.around(site.before, Scope(tuple(parts)))
