"""A step that gives the transposition of an operand a nest of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.kernel.directive import Name, ScheduleError
from tilewright.kernel.reads import replaced
from tilewright.steps.stage_nests import stage_nest
from tilewright.steps.step import Step, labels
from tilewright.tree.nodes import Assign, Function, Node, Scope
from tilewright.tree.traversal import read_buffers, rewrite, walk, written_buffers


@dataclass(frozen=True)
class Preload(Step):
    """Copies what the last statement of the stage `of` reads of `array` into that stage's results, as the nest `name`.

    for m, n: ... s[m, n] = sum + bias[m, n]     =>     for m, n: s[m, n] = bias[m, n]
                                                        for m, n: ... s[m, n] = sum + s[m, n]
    """

    array: Name
    name: Name
    of: Name

    def rewrite(self, function: Function) -> Function:
        if self.name in labels(function.body):
            raise ScheduleError(f"the name {self.name!r} is already in use", remedy="Choose another.")

        everywhere = _count_statements(function.body, self.of)

        def preloaded(node: Node) -> list[Node]:
            stage = stage_nest(node)
            if not stage or _count_statements(node, self.of) != everywhere or stage.label != self.of:
                return [node]
            target, value = stage.store.target, stage.store.value
            loads = {x for x in scalar.loads(value) if x.buffer == self.array and x.dtype is target.dtype}
            # A load under a condition may be out of bounds where that does not hold.
            is_conditional = any(isinstance(x, scalar.Select) for x in scalar.walk(value))
            if (
                len(loads) != 1
                or is_conditional
                or stage.array in read_buffers(node)
                or self.array in written_buffers(node)
            ):
                return [node]
            load = loads.pop()
            reader = replace(stage, store=replace(stage.store, value=replaced(value, load, target)))
            return [stage.each(target, load, self.name), reader.built()]

        def rule(node: Node) -> Node:
            if not isinstance(node, Scope):
                return node
            return replace(node, children=tuple(x for child in node.children for x in preloaded(child)))

        if (body := rewrite(function.body, rule)) == function.body:
            raise ScheduleError(f"{self.of} is not a stage in plain loops that ends by reading {self.array} once")
        return replace(function, body=body)


def _count_statements(node: Node, label: str) -> int:
    return sum(isinstance(part, Assign) and part.label == label for part in walk(node))
