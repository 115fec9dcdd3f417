"""A kernel plus a schedule gives a tree. Choosers and replays both get theirs from here, so they cannot differ."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from tilewright.core.sizes import Undecided
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Directive, Rewrite, ScheduleError
from tilewright.kernel.kernel import Kernel
from tilewright.steps.step import Step
from tilewright.tree.nodes import Function


@dataclass(frozen=True)
class Scheduled:
    """A kernel after the directives `steps`. Start from `Scheduled(kernel, target)`, and go on with `then`."""

    kernel: Kernel
    """The kernel as the rewrites have left it."""
    target: Target
    steps: tuple[Directive, ...] = ()
    tree: Function | None = None
    """None until the first step that shapes loops."""

    @functools.cached_property
    def function(self) -> Function:
        return self.tree or self.kernel.plain()

    def then(self, *steps: Directive) -> Scheduled:
        """Raises `ScheduleError` unless a quick test shows each step to be legal."""
        scheduled = self
        for step in steps:
            try:
                scheduled = scheduled._after(step)
            except ScheduleError as error:
                raise step.blamed(error) from None
            except Undecided as error:
                raise step.blamed(ScheduleError(f"needs a fixed extent, and {error}")) from None
        return scheduled

    def attempt(self, *steps: Directive) -> Scheduled | None:
        """Like `then`, but gives None where a step is refused."""
        try:
            return self.then(*steps)
        except ScheduleError:
            return None

    def _after(self, step: Directive) -> Scheduled:
        steps = (*self.steps, step)
        if isinstance(step, Rewrite) and self.tree is None and self.kernel.stages:
            return replace(self, kernel=step.apply(self.kernel, self.target), steps=steps)
        if not isinstance(step, Step):
            raise misplaced(step)
        tree = self.function
        for part in step.expand(tree, self.target):
            if conflict := part.conflict(tree):
                raise ScheduleError(f"may break a dependence: {conflict}")
            tree = part.rewrite(tree)
        return replace(self, steps=steps, tree=tree)


def misplaced(step: Directive) -> ScheduleError:
    if isinstance(step, Rewrite):
        what = "rewrites the formulas of a model's layer, and here there are only loops"
        return ScheduleError(what, remedy="Put it before the steps that shape loops, or leave it out.")
    return ScheduleError("cannot stand here", remedy="Put it first among the steps of its layer.")
