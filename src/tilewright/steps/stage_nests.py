"""The plain nest of a stage, taken apart for the steps that rearrange whole stages."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core.affine import Affine
from tilewright.core.intervals import Ranges
from tilewright.core.scalar import Expr, Load
from tilewright.steps.step import declared
from tilewright.tree.formula import identity
from tilewright.tree.nodes import Assign, Buffer, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import children


@dataclass(frozen=True, slots=True)
class StageNest:
    """`for loops: sum = 0; for steps: update; store`, or only `for loops: store`."""

    node: Node
    loops: tuple[Loop, ...]
    store: Assign
    steps: tuple[Loop, ...] = ()
    update: Assign | None = None
    register: Buffer | None = None

    @property
    def array(self) -> str:
        return self.store.target.buffer

    @property
    def label(self) -> str:
        return self.store.label

    def each(self, target: Load, value: Expr, label: str) -> Node:
        """Another statement in loops like the stage's own."""
        return nest(self.loops, replace(self.store, target=target, value=value, label=label, instance=()))

    def storing(self, target: Load, value: Expr) -> StageNest:
        """The stage with a store that may run more than once for an element."""
        return replace(self, store=replace(self.store, target=target, value=value, injective=False))

    def built(self) -> Node:
        if not self.update or not self.register:
            return nest(self.loops, self.store)
        start = replace(self.update, value=identity(self.update.combiner, self.register.dtype), combiner="")
        return nest(self.loops, Scope((start, nest(self.steps, self.update), self.store), (self.register,)))


def stage_nest(node: Node) -> StageNest | None:
    """None unless the loops are rectangular, count from 0, and are as no step has shaped them."""
    loops, body = (node.loops, node.body) if isinstance(node, Tile) else ((), node)
    match body:
        case Assign(combiner=""):
            found = StageNest(node, loops, body)
        case Scope((_, Tile(steps, Assign() as update), Assign(combiner="") as store), (register,)) if update.combiner:
            found = StageNest(node, loops, store, steps, update, register)
        case _:
            return None
    every = (*loops, *found.steps)
    names = {loop.name for loop in every}
    is_plain = all(x == Loop(x.name, Affine(), x.stop) and names.isdisjoint(x.stop.variables) for x in every)
    return found if is_plain and found.store.injective and found.built() == node else None


def find_scope(function: Function, array: str) -> tuple[Scope, Ranges]:
    """The scope that declares a local array, and the ranges there. A parameter's is an empty one."""
    buffer = declared(function, array)
    pending: list[tuple[Node, Ranges]] = [(function.body, dict(function.symbols))]
    for node, ranges in pending:
        if isinstance(node, Scope) and buffer in node.buffers:
            return node, ranges
        inside = ranges_inside(node.loops, ranges) if isinstance(node, Tile) else ranges
        pending += [(child, inside) for child in children(node)]
    return Scope(()), {}
