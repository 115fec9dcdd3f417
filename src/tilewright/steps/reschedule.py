"""The steps that the automatic scheduler writes for a loop nest. They build all its loops anew, from affine rows.

reschedule():                                        for t_tile, i_tile, t:
  transform('i = 2 * t + i', of='S0')                    for i: S0
  transform('i = 2 * t + i + 1', of='S1')      =>        for i: S1
  tile(t=16, i=1024)
  loops('t_tile, i_tile, t'):
    loops('i', of='S0')
    loops('i', of='S1')
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.kernel.directive import Directive
from tilewright.steps.step import Step
from tilewright.tree.nodes import Function


@dataclass(frozen=True)
class Reschedule(Step):
    """Replaces all the loops by those that its lines describe, and checks each line against the dependences.

    A line runs the iterations that it names and that no line before it has run. What is left runs last, as written.
    """

    body: tuple[Directive, ...] = ()

    def rewrite(self, function: Function) -> Function:
        from tilewright.steps.polyhedral.rebuild import rebuild

        return rebuild(function, self.body)


@dataclass(frozen=True)
class HoldSums(Step):
    """Keeps the element that an inner loop updates in a scalar, where a C++ compiler cannot tell that it may."""

    def rewrite(self, function: Function) -> Function:
        from tilewright.steps.polyhedral.accumulators import hold_accumulators

        return hold_accumulators(function)
