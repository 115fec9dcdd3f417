"""Cuts a sum into parts: so that a deep panel of weights stays in cache, or so that each lane of a vector has one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import var
from tilewright.core.names import Namer
from tilewright.core.scalar import Load
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Count, Name, Rewrite, ScheduleError, check_axis, reduction_stage
from tilewright.kernel.kernel import Derived, Kernel, KernelStage
from tilewright.kernel.reads import replaced
from tilewright.tree.formula import Formula, Reduction, subscripts
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer, may_reorder


@dataclass(frozen=True)
class SplitSum(Rewrite):
    """Sums `parts` equal parts of `loop` into a buffer that is contiguous `along` a loop. A further stage adds them up.

    for k in 0..3072: sum += x[m, k] * w[k, n]     =>     for k in 0..1024: sum += x[m, 1024 * kp + k] * w'[kp, k, n]
                                                          partial_sums[kp, m, n] = sum

    Without `along`, the parts are interleaved, as in `x[m, 3 * k + kp]`, and the buffer is contiguous along them.
    """

    loop: Name
    parts: Count
    along: Name = ""
    of: Name = ""

    def apply(self, kernel: Kernel, target: Target) -> Kernel:
        stage, namer = reduction_stage(kernel, self.of), Namer(kernel.buffers)
        formula, reduction = stage.formula, stage.formula.reduction
        assert reduction
        check_axis(self.loop, reduction.axes)
        if reduction.combiner != "add" or (reduction.term.dtype.is_float and not may_reorder(kernel.float_mode)):
            raise ScheduleError("it changes the order of a sum, which only the float modes from fast on allow")
        parts, constants = (self.loop, self.parts), []
        if parts in reduction.axes:
            one = replace(reduction, axes=tuple(pair for pair in reduction.axes if pair != parts))
        else:
            parts = Namer(formula.ranges)(f"{self.loop}p"), self.parts
            one, weights = self._one_part(kernel, reduction, parts[0], namer)
            constants.append(weights)
        axes = (parts, *formula.axes)
        shape = tuple(extent for _, extent in axes)
        order = sorted(range(len(axes)), key=lambda position: axes[position][0] == (self.along or parts[0]))
        partial = Buffer(namer("partial_sums"), one.term.dtype, shape, Layout.ordered(shape, order))
        first, *others = (partial.at(n, *subscripts(formula.axes)) for n in range(self.parts))
        total = replace(formula, value=replaced(formula.value, one.result, sum(others, first)), reduction=None)
        summing = KernelStage(partial.name, partial.name, Formula.of(axes, one.result, one), feeds=True)
        return kernel.replacing(stage, [summing, replace(stage, formula=total)], [partial], constants)

    def _one_part(
        self, kernel: Kernel, reduction: Reduction, part: str, namer: Namer
    ) -> tuple[Reduction, tuple[Buffer, Derived]]:
        """The sum over one part. The weights gain an axis for the parts, to be packed part by part."""
        name, count, depth = self.loop, self.parts, dict(reduction.axes)[self.loop]
        loads = [x for x in scalar.loads(reduction.term) if x.buffer in kernel.constants and var(name) in x.indices]
        if depth % count or len(loads) != 1:
            raise ScheduleError(f"{name} is not an axis of the weights that {count} equal parts make up")
        source, position, size = kernel.buffers[loads[0].buffer], loads[0].indices.index(var(name)), depth // count
        digits = [(part, count), (name, size)] if self.along else [(name, size), (part, count)]
        (high, _), (low, base) = digits
        shape = (*source.shape[:position], *(extent for _, extent in digits), *source.shape[position + 1 :])
        cut = Buffer(namer(f"{source.name}_parts"), source.dtype, shape, constant=True)
        values = {name: var(high) * base + var(low)}
        moved = scalar.substitute(loads[0], values)
        assert isinstance(moved, Load)
        element = cut.at(*moved.indices[:position], var(high), var(low), *moved.indices[position + 1 :])
        term = replaced(scalar.substitute(reduction.term, values), moved, element)
        one = Reduction("add", tuple((x, size if x == name else n) for x, n in reduction.axes), term)
        return one, (cut, Derived(source.name, lambda x: x.take(range(depth), position).reshape(shape)))
