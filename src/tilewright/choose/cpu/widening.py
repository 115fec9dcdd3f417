"""For sums of products that have no groups, as in a depthwise convolution: one multiply-add of narrow operands.

A target offers `widening_i16` if its compiler does not find that instruction by itself. The product of pairs,
`dot_i16_i16`, serves too, with one of each pair zero.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Cast
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import KernelStage
from tilewright.steps.step import Step
from tilewright.tree.nodes import LANES, Assign, Function, Node, Tile, nest
from tilewright.tree.traversal import rewrite

WIDENING = "widening_i16"
_NARROW = (DType.I8, DType.U8, DType.I16)


@dataclass(frozen=True)
class _TensorizeLanes(Step):
    """Prints the vector loop around each step of a statement's reduction as a micro-kernel."""

    instruction: str
    of: str

    def rewrite(self, function: Function) -> Function:
        def rule(node: Node) -> Node:
            match node:
                case Tile((*outer, lane), Assign(combiner="add", label=self.of)) if lane.binding == LANES:
                    return nest(outer, Tile((lane,), node.body, instruction=self.instruction))
            return node

        return replace(function, body=rewrite(function.body, rule))


def widening_steps(stage: KernelStage, machine: Machine) -> list[Step]:
    """To be applied once the stage has been vectorized."""
    reduction, offered = stage.formula.reduction, machine.target.vector.instructions
    if not reduction or reduction.combiner != "add" or offered.isdisjoint((WIDENING, "dot_i16_i16")):
        return []
    match reduction.term:
        case Apply("mul", (Cast(a, DType.I32), Cast(b, DType.I32))) if a.dtype in _NARROW and b.dtype in _NARROW:
            return [_TensorizeLanes(WIDENING, stage.label)]
    return []
