"""Steps for results that are summed in their own array, as those of a mapped statement are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, total, var
from tilewright.core.intervals import interval
from tilewright.core.scalar import Const, Load, holds
from tilewright.kernel.directive import Name, ScheduleError
from tilewright.kernel.workload import START
from tilewright.steps.independence import carried_by
from tilewright.steps.step import Site, Step, change_loops, fresh_name, labels
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.regions import Access, accesses, ranges_inside
from tilewright.tree.traversal import declarations, free_variables, map_loads, rewrite, walk


@dataclass(frozen=True)
class Accumulate(Step):
    """Keeps a sum in a register while `loop` and the loops inside it run.

    for k: C[m, n] += A[m, k] * B[k, n]      =>      sum = C[m, n];  for k: sum += A[m, k] * B[k, n];  C[m, n] = sum
    """

    loop: Name
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        name = fresh_name(function, "sum")

        def in_register(site: Site) -> Node:
            update, loops = site.tile.body, (site.loop, *site.after)
            if not isinstance(update, Assign) or site.tile.instruction or not _updates_one_element(update, loops):
                raise ScheduleError(f"{self.loop} is not a loop of a reduction into one element")
            register, target = Buffer(name, update.target.dtype, (), level=REGISTERS), update.target
            load = replace(update, target=register.at(), value=target, combiner="")
            store = replace(update, value=register.at(), combiner="")
            steps = Tile(loops, map_loads(update, lambda x: register.at() if x == target else x))
            return site.around(site.before, Scope((load, steps, store), (register,)))

        def started_there(node: Node) -> Node:
            match node:
                case Scope((Assign(target, Const() as zero, ""), Scope((Assign() as load, *rest), (own,))), (), None):
                    if own.name == name and load.value == target:
                        return Scope((replace(load, value=zero), *rest), (own,))
            return node

        function = change_loops(function, self.loop, self.of, in_register)
        return replace(function, body=rewrite(function.body, started_there))


def _updates_one_element(update: Assign, loops: Sequence[Loop]) -> bool:
    target = update.target
    is_still = scalar.variables(target).isdisjoint(loop.name for loop in loops) and not scalar.children(target)
    return is_still and all(x.buffer != target.buffer or x == target for x in scalar.loads(update.value))


@dataclass(frozen=True)
class SkipFill(Step):
    """Leaves out the copy into the staged `array` where its old contents are not needed.

    That is always if it is overwritten. If it holds sums, it is when the loops of their reduction are at their start:

        C = 0                                        for k, m:
        for k, m:                           =>           if k == 0: staged = 0  else: staged = C[m]
            staged = C[m];  staged += ...                staged += ...
    """

    array: Name

    def rewrite(self, function: Function) -> Function:
        touched = [x for x in accesses(function.body) if x.element.buffer == self.array]
        fills = [x for x in walk(function.body) if isinstance(x, Tile) and getattr(x.body, "label", "") == self.array]
        if len(fills) != 1 or len(touched) < 2 or touched[0].node is not fills[0].body:
            raise ScheduleError(f"{self.array} is not an array that is staged and filled in one place")
        fill, first = fills[0], touched[1].node
        outer = touched[0].loops[: -len(fill.loops)]
        changes: dict[Node, Node | None] | None = None
        if isinstance(first, Assign) and _covers(first, touched, len(outer)) and _is_unguarded(first, function):
            changes = _first_visits(fill, first, outer, function) if first.combiner else {fill: None}
        if changes is None:
            raise ScheduleError(f"what {self.array} is filled with may be needed")

        def rule(node: Node) -> Node:
            if not isinstance(node, Scope):
                return node
            return replace(node, children=tuple(filter(None, (changes.get(x, x) for x in node.children))))

        return replace(function, body=rewrite(function.body, rule))


def _is_unguarded(statement: Assign, function: Function) -> bool:
    scopes = (node for node in walk(function.body) if isinstance(node, Scope) and node.guard is not None)
    return all(statement.label not in labels(scope) for scope in scopes)


def _covers(first: Assign, touched: Sequence[Access], depth: int) -> bool:
    """Whether `first` reaches every element that is filled, and nothing reads one of them before it does."""
    inner, ranges = {loop.name: loop for loop in touched[1].loops[depth:]}, ranges_inside(touched[1].loops)
    if first.target != touched[1].element or not (first.combiner or touched[1].is_write):
        return False
    sweeping, box = [], {var(loop.name): loop for loop in touched[0].loops[depth:]}
    for index, filled in zip(first.target.indices, touched[0].element.indices, strict=True):
        if not isinstance(filled, Affine) or (wanted := box.get(filled)) is None:
            return False
        loop = inner.pop(getattr(index, "variable", ""), None) or Loop.over("", 1 if index == Affine() else 0)
        margins = (wanted.start - loop.start, loop.stop - wanted.stop)
        if loop.step != 1 or any(interval(margin, ranges)[0] < 0 for margin in margins):
            return False
        sweeping.append(loop)
    alongside = (x for x in touched[1:] if any(loop is other for loop in sweeping for other in x.loops))
    always_runs = first.combiner or all(loop.extent for loop in inner.values())
    return bool(always_runs) and all(x.element == first.target for x in alongside)


def _first_visits(
    copy: Tile, update: Assign, outer: Sequence[Loop], function: Function
) -> dict[Node, Node | None] | None:
    """The changes that move the start of a sum into the copy, if each tile is first met with its reduction's start."""
    fill, box = copy.body, copy.loops
    assert isinstance(fill, Assign)
    if not isinstance(fill.value, Load):
        return None
    uses = [x for x in accesses(function.body) if x.element.buffer == fill.value.buffer]
    start = uses[0].node
    if not isinstance(start, Assign) or start.label != update.label + START or not start.injective:
        return None
    shared = sum(a is b for a, b in zip(uses[0].loops, outer, strict=False))
    loops, moving = outer[shared:], free_variables(copy)
    if not loops or uses[1].node is not fill or any(loops[0] is loop for x in uses[3:] for loop in x.loops):
        return None
    reduction, ranges = [loop for loop in loops if loop.name not in moving], ranges_inside(outer[:shared])
    drain, buffers = nest(box, Assign(fill.value, fill.target)), declarations(function)
    if any(loop.start.terms or loop.step != 1 for loop in reduction) or any(
        carried_by(loop.name, loops, drain, ranges, buffers) for loop in loops if loop.name in moving
    ):
        return None
    passed = total(var(loop.name) - loop.start for loop in reduction)
    zeros = Scope((nest(box, replace(fill, value=start.value)),), guard=holds(-passed))
    sums = Scope((copy,), guard=holds(passed - 1))
    return {copy: Scope((zeros, sums)), nest(uses[0].loops[shared:], start): None}
