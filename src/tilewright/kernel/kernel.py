"""The unit of scheduling: a group of stages that becomes one function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tilewright.core import scalar
from tilewright.core.dtypes import Array
from tilewright.core.scalar import Load
from tilewright.graph.nodes import Operation
from tilewright.tree.formula import Formula
from tilewright.tree.nodes import Buffer, FloatMode, Function, Scope


@dataclass(frozen=True, slots=True)
class KernelStage:
    label: str
    output: str
    formula: Formula
    op: Operation | None = None
    """The reduction that it was built around, for rewrites that need more than the formula."""
    feeds: bool = False
    """Whether it only stages an operand for a later stage."""

    def loads(self) -> list[Load]:
        """Of tensors, not of the accumulator."""
        reduction = self.formula.reduction
        found = [*(scalar.loads(reduction.term) if reduction else ()), *scalar.loads(self.formula.value)]
        return [load for load in found if not reduction or load != reduction.result]


@dataclass(frozen=True, slots=True)
class Kernel:
    """Stages in order. Equal groups get the same schedule and share a function."""

    parameters: tuple[Buffer, ...]
    stages: tuple[KernelStage, ...]
    intermediates: tuple[Buffer, ...] = ()
    """Results of stages that nothing outside the group reads."""
    float_mode: FloatMode = "fast"
    frugal: bool = False
    """Whether to use the least working memory, even at a cost in time."""

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in (*self.parameters, *self.intermediates)}

    @property
    def constants(self) -> frozenset[str]:
        return frozenset(buffer.name for buffer in self.parameters if buffer.constant)

    def plain(self) -> Function:
        """One loop nest after the other."""
        nests = (stage.formula.nest(self.buffers[stage.output], stage.label, self.float_mode) for stage in self.stages)
        return Function("layer", self.parameters, Scope(tuple(nests), self.intermediates))


@dataclass(frozen=True, slots=True)
class Derived:
    """A constant parameter that is computed at compile time from one of the group's, such as a Winograd kernel."""

    source: str
    compute: Callable[[Array], Array]


@dataclass(frozen=True, slots=True)
class Variant:
    """The choices for a layer that tuning may overrule. The rest of its schedule follows from them."""

    rows: int
    width: int
    """The register tile."""
    winograd: tuple[int, ...] = ()
    """The outputs of a patch along each axis. Empty is the direct form."""


@dataclass(frozen=True, slots=True)
class Scheduled:
    function: Function
    description: str = ""
    cycles: float = 0
    """Predicted."""
    compute_cycles: float = 0
    bottleneck: str = ""
    executed_macs: int | None = None
    """None if they are those of the model."""
    derived: Mapping[str, Derived] = field(default_factory=dict)
    variants: Mapping[Variant, float] = field(default_factory=dict)
    """The best few candidates, with their predicted cycles."""
    key: str = ""
    """Names the computation and the machine in a tuning record."""
