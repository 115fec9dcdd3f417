"""A rewrite that stores a result between two stages in float16, so that tensor cores can read it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, Load, cast
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Name, Rewrite, ScheduleError
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.kernel.reads import with_term
from tilewright.tree.nodes import may_reorder


@dataclass(frozen=True)
class StoreHalves(Rewrite):
    """Rounds the local float32 `array` to float16, in a layer whose own result is float16."""

    array: Name

    def apply(self, kernel: Kernel, target: Target) -> Kernel:
        buffer = kernel.buffers.get(self.array)
        if buffer is None or buffer not in kernel.intermediates or buffer.dtype is not DType.F32:
            raise ScheduleError(f"{self.array} is not a local array of float32")
        if kernel.buffers[kernel.stages[-1].output].dtype is not DType.F16 or not may_reorder(kernel.float_mode):
            raise ScheduleError("it rounds, which only a layer of float16 allows, in the float modes from fast on")

        def widened(part: Expr) -> Expr:
            is_read = isinstance(part, Load) and part.buffer == self.array
            return cast(replace(part, dtype=DType.F16), DType.F32) if isinstance(part, Load) and is_read else part

        def changed(stage: KernelStage) -> KernelStage:
            formula, value = stage.formula, scalar.rewrite(stage.formula.value, widened)
            value = cast(value, DType.F16) if stage.output == self.array else value
            stage = replace(stage, formula=replace(formula, value=value))
            return with_term(stage, scalar.rewrite(formula.reduction.term, widened)) if formula.reduction else stage

        narrow = tuple(replace(x, dtype=DType.F16) if x == buffer else x for x in kernel.intermediates)
        return replace(kernel, stages=tuple(map(changed, kernel.stages)), intermediates=narrow)
