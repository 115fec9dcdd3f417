"""A step that lets two local arrays share their bytes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.scalar import Load
from tilewright.kernel.directive import Name, ScheduleError
from tilewright.steps.step import Step, declared
from tilewright.tree.nodes import Assign, Buffer, Function, Node, Scope, Tile
from tilewright.tree.regions import accesses
from tilewright.tree.traversal import local_buffers, map_loads, rewrite, walk


@dataclass(frozen=True)
class Overlay(Step):
    """Stores the local `array` in the bytes of `over`, which is dead by then. Both become one flat array."""

    array: Name
    over: Name

    def conflict(self, function: Function) -> str | None:
        both = {self.array, self.over}
        used = [x.element.buffer for x in accesses(function.body) if x.element.buffer in both]
        if self.array in used and self.over in used[used.index(self.array) :]:
            return f"{self.over} is still used after {self.array}"
        for tile in (node for node in walk(function.body) if isinstance(node, Tile)):
            inside = {x.element.buffer for x in accesses(tile)}
            if both <= inside and (carried := both - {x.name for x in local_buffers(tile)}):
                return f"{min(carried)} lives through all iterations of a loop that uses both"
            if any(loop.binding for loop in tile.loops) and both & {x.name for x in local_buffers(tile)}:
                return f"each thread has its own {self.array} or {self.over}"
        return None

    def rewrite(self, function: Function) -> Function:
        buffers = {name: declared(function, name) for name in (self.over, self.array)}
        first, locals_ = buffers[self.over], [x for x in local_buffers(function.body) if x.name in buffers]
        touched = [x for x in accesses(function.body) if x.element.buffer in buffers]
        if (
            len(buffers) < 2
            or set(locals_) != set(buffers.values())
            or any((x.dtype, x.level, x.copies) != (first.dtype, first.level, 1) for x in locals_)
            or any(scalar.children(x.element) or not isinstance(x.node, Assign) for x in touched)
        ):
            raise ScheduleError(f"{self.array} and {self.over} are not two plain local arrays of one type and memory")
        flat = Buffer(self.over, first.dtype, (max(x.stored.size for x in locals_),), level=first.level)

        def moved(load: Load) -> Load:
            return flat.at(buffers[load.buffer].stored.address(load.indices)) if load.buffer in buffers else load

        def undeclared(node: Node) -> Node:
            if not isinstance(node, Scope):
                return node
            return replace(node, buffers=tuple(x for x in node.buffers if x.name not in buffers))

        return replace(function, body=Scope((rewrite(map_loads(function.body, moved), undeclared),), (flat,)))
