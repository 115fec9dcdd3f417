"""A step that lets a block of results wait in memory while their reduction runs in parts."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.intervals import interval
from tilewright.kernel.directive import Name, ScheduleError
from tilewright.kernel.reads import replaced
from tilewright.steps.loops import first_conflict
from tilewright.steps.step import Step, find_sites, fresh_name
from tilewright.tree.formula import identity
from tilewright.tree.nodes import Assign, Buffer, Function, Loop, Node, Scope, Tile, may_reorder, nest
from tilewright.tree.traversal import read_buffers, rewrite


@dataclass(frozen=True)
class HoistSum(Step):
    """Moves the reduction's `loop` outside the loops `results`, whose unfinished values go in the new array `name`.

        for i:                                      for i: name[i] = 0
            sum = 0                                 for o: for i:
            for o: for c: sum += x[i, o, c]   =>        sum = 0;  for c: sum += x[i, o, c];  name[i] = name[i] + sum
            y[i] = f(sum)                           for i: y[i] = f(name[i])

    The first two nests are labelled `name_start` and `name`. The array has an axis for each of `results`.
    """

    loop: Name
    results: tuple[Name, ...]
    name: Name
    of: Name = ""

    def conflict(self, function: Function) -> str | None:
        for site in find_sites(function, self.loop, self.of):
            update = site.tile.body
            if isinstance(update, Assign) and update.value.dtype.is_float and not may_reorder(update.float_mode):
                return f"the terms of {update.target.buffer} must be added in their order"
        return next(filter(None, (first_conflict(function, name, self.of) for name in self.results)), None)

    def rewrite(self, function: Function) -> Function:
        sites = find_sites(function, self.loop, self.of)
        if any(fresh_name(function, name) != name for name in (self.name, f"{self.name}_start")):
            raise ScheduleError(f"the name {self.name!r} is already in use", remedy="Choose another.")

        def rule(node: Node) -> Node:
            loops, scope = (node.loops, node.body) if isinstance(node, Tile) else ((), node)
            split = len(loops) - len(self.results)
            own = {loop.name: loop for loop in loops[max(split, 0) :]}
            if len(sites) != 1 or split < 0 or own.keys() != set(self.results):
                return node
            match scope:
                case Scope((Assign() as start, steps, Assign() as store), (_,), None) if steps == sites[0].tile:
                    results = [own[name] for name in self.results]
                    shape = tuple(interval(loop.stop, sites[0].ranges)[1] for loop in results)
                    return nest(loops[:split], self._in_parts(scope, start, sites[0].tile, store, results, shape))
            return node

        if (body := rewrite(function.body, rule)) == function.body:
            raise ScheduleError(f"{self.loop} is not the loop of one reduction directly inside those loops")
        return replace(function, body=body)

    def _in_parts(
        self, scope: Scope, start: Assign, steps: Tile, store: Assign, results: list[Loop], shape: tuple[int, ...]
    ) -> Scope:
        update, moved = steps.body, next(loop for loop in steps.loops if loop.name == self.loop)
        names = {loop.name for loop in (*results, *steps.loops)}
        if (
            not isinstance(update, Assign)
            or not (update.combiner and update.target == start.target and isinstance(start.value, scalar.Const))
            or start.value != identity(update.combiner, start.target.dtype)
            or store.target.buffer in read_buffers(steps)
            or any(
                x.start != Affine() or x.step != 1 or x.binding or names & x.stop.variables for x in (*results, moved)
            )
        ):
            raise ScheduleError(f"the loops around {self.loop} are not those of a plain reduction")
        partial = Buffer(self.name, start.target.dtype, shape)
        own = partial.at(*(var(loop.name) for loop in results))
        first = replace(start, target=own, label=f"{self.name}_start", injective=True, instance=())
        statements = (start, update, replace(start, target=own, value=scalar.apply(update.combiner, own, start.target)))
        start, update, added = (replace(x, label=self.name, instance=()) for x in statements)
        part = replace(scope, children=(start, nest((x for x in steps.loops if x != moved), update), added))
        last = replace(store, value=replaced(store.value, start.target, own))
        return Scope((nest(results, first), Tile((moved,), nest(results, part)), nest(results, last)), (partial,))
