"""The unit of scheduling: a few stages that become one function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.dtypes import Array
from tilewright.core.scalar import Load
from tilewright.graph.nodes import Operation
from tilewright.tree.formula import Formula
from tilewright.tree.nodes import Buffer, FloatMode, Function, Scope
from tilewright.tree.simplify import simplify_function
from tilewright.tree.traversal import with_bounded_buffers


@dataclass(frozen=True, slots=True)
class KernelStage:
    label: str
    output: str
    formula: Formula
    op: Operation | None = None
    """The reduction that it was built around, for rewrites that need more than the formula."""
    feeds: bool = False
    """Whether it only prepares an operand for a later stage."""

    def loads(self) -> list[Load]:
        """The elements of tensors that it reads, without its own accumulator."""
        reduction = self.formula.reduction
        found = [*(scalar.loads(reduction.term) if reduction else ()), *scalar.loads(self.formula.value)]
        return [load for load in found if not reduction or load != reduction.result]


@dataclass(frozen=True, slots=True)
class Derived:
    """A constant parameter that is computed at compile time from another, such as a Winograd kernel."""

    source: str
    compute: Callable[[Array], Array]
    recipe: Hashable = None
    """If given, all that decides the result besides the source. Layers with equal recipes share one constant."""

    def after(self, earlier: Derived | None) -> Derived:
        """The same constant from the model's own, if its source is itself derived by `earlier`."""
        return Derived(earlier.source, lambda values: self.compute(earlier.compute(values))) if earlier else self


@dataclass(frozen=True, slots=True)
class Kernel:
    """Stages in order. Equal kernels with equal schedules share a function."""

    parameters: tuple[Buffer, ...]
    stages: tuple[KernelStage, ...]
    intermediates: tuple[Buffer, ...] = ()
    """Results of stages that nothing outside the kernel reads."""
    float_mode: FloatMode = "fast"
    low_memory: int = 0
    """From 1 on, a chooser saves working memory even at a cost in time. At 2, it does so at any cost."""
    written: Function | None = None
    """The loops of a computation that has no formulas, such as a user's nest or a scatter. It has no stages."""
    derived: tuple[tuple[str, Derived], ...] = ()
    """The constant parameters that rewrites have added, by name."""
    notes: tuple[str, ...] = ()
    """What rewrites have done, for the comment above the function."""
    executed_macs: int | None = None
    """The multiply-adds after a rewrite that changes their number."""

    @staticmethod
    def of(function: Function, float_mode: FloatMode = "fast") -> Kernel:
        return Kernel(function.parameters, (), float_mode=float_mode, written=function)

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in (*self.parameters, *self.intermediates)}

    @property
    def constants(self) -> frozenset[str]:
        return frozenset(buffer.name for buffer in self.parameters if buffer.constant)

    def stage(self, label: str) -> KernelStage | None:
        return next((stage for stage in self.stages if stage.label == label), None)

    def replacing(
        self,
        stage: KernelStage,
        stages: Sequence[KernelStage],
        intermediates: Sequence[Buffer] = (),
        constants: Sequence[tuple[Buffer, Derived]] = (),
    ) -> Kernel:
        """The kernel with `stages` in place of one, with their new buffers, and without unused constants."""
        position, known = self.stages.index(stage), dict(self.derived)
        every = (*self.stages[:position], *stages, *self.stages[position + 1 :])
        used = {load.buffer for part in every for load in part.loads()}
        *kept, output = (x for x in self.parameters if x.name in used or not x.constant)
        added = ((buffer.name, how.after(known.get(how.source))) for buffer, how in constants)
        return replace(
            self,
            parameters=(*kept, *(buffer for buffer, _ in constants), output),
            stages=every,
            intermediates=(*self.intermediates, *intermediates),
            derived=(*self.derived, *added),
        )

    def plain(self) -> Function:
        """The tree of an empty schedule: one loop nest after the other, without loops of one iteration."""
        if self.written:
            return with_bounded_buffers(self.written)
        buffers = self.buffers
        nests = (stage.formula.nest(buffers[stage.output], stage.label, self.float_mode) for stage in self.stages)
        function = Function("layer", self.parameters, Scope(tuple(nests), self.intermediates))
        return simplify_function(with_bounded_buffers(function))
