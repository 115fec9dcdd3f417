"""How a formula reads its operands."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Cast, Const, Expr, Holds, Load, Position, Select
from tilewright.core.sizes import possibly
from tilewright.kernel.kernel import KernelStage
from tilewright.tree.formula import Formula
from tilewright.tree.nodes import Buffer


@dataclass(frozen=True, slots=True)
class Read:
    """A load in a reduction's term, with the guard and the value that pad it."""

    whole: Expr
    load: Load
    guard: Holds | None = None
    fill: Const | None = None

    @property
    def is_linear(self) -> bool:
        indices = self.load.indices
        return all(isinstance(i, Affine) and all(isinstance(atom, str) for atom, _ in i.terms) for i in indices)


def reads_of(term: Expr) -> list[Read]:
    match term:
        case Select(Holds() as guard, Load() as load, Const() as fill):
            return [Read(term, load, guard, fill)]
        case Load():
            return [Read(term, term)]
    return list(dict.fromkeys(read for part in scalar.children(term) for read in reads_of(part)))


def axis_along(read: Read, name: str) -> int | None:
    """The one axis of the operand that `name` walks in steps of one."""
    moving = [(p, i.coefficient(name)) for p, i in enumerate(read.load.indices) if isinstance(i, Affine)]
    moving = [(p, c) for p, c in moving if c != 0]
    return moving[0][0] if read.is_linear and [c for _, c in moving] == [1] else None


def is_padding(read: Read, buffer: Buffer, formula: Formula) -> bool:
    """Whether the guard says exactly that the load is within its buffer."""
    if read.guard is None:
        return True
    indices = zip(read.load.indices, buffer.shape, strict=True)
    edges = {edge for i, n in indices if isinstance(i, Affine) for edge in (i, n - 1 - i)}
    return {edge for edge in edges if possibly(formula.reach(edge)[0] < 0)} <= set(read.guard.constraints) <= edges


def with_term(stage: KernelStage, term: Expr) -> KernelStage:
    assert stage.formula.reduction
    return replace(stage, formula=replace(stage.formula, reduction=replace(stage.formula.reduction, term=term)))


def replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    return new if expr == old else scalar.map_children(expr, lambda part: replaced(part, old, new))


def position_variables(exprs: Iterable[Expr]) -> frozenset[str]:
    """The loops whose values the expressions test or compute with."""
    parts = (part for expr in exprs for part in scalar.walk(expr) if isinstance(part, Holds | Position))
    return frozenset().union(*map(scalar.variables, parts))


def quantization_of(value: Expr) -> tuple[Load, Const, int] | None:
    """The float, the scale and the zero point, if the value is the byte `round(x / scale) + zero_point`."""
    if not isinstance(value, Cast) or value.dtype not in (DType.I8, DType.U8):
        return None
    steps, zero = value.value, 0.0
    if isinstance(steps, Apply) and steps.function in ("add", "sub") and isinstance(last := steps.args[1], Const):
        zero = float(last.value) * (1 if steps.function == "add" else -1)
        steps = steps.args[0]
    match steps:
        case Apply("round", (Apply("div", (Load(dtype=DType.F32) as x, Const() as scale)),)):
            if 2**-100 < scale.value < 2**100 and zero.is_integer() and abs(zero) < 256:
                return x, scale, int(zero)
    return None
