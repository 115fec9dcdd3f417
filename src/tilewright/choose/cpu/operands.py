"""Chooses the axis that a reduction's vectors run along, and stages the operands that are not stored to suit it.

Staging adds a stage that copies the operand, with its padding, so that no inner loop tests a bound or gathers:

    sum += (x[h + r - 1] if h + r >= 1 else 0) * w[r]      =>      padded[i] = x[i - 1] if i >= 1 else 0
                                                                   sum += padded[h + r] * w[r]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tilewright.choose.cpu.anatomy import stride
from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.dtypes import DType
from tilewright.core.intervals import Ranges, interval
from tilewright.core.names import Namer
from tilewright.core.scalar import Const, Expr, Holds, Load, Select, holds, select
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Derived, KernelStage
from tilewright.steps.step import Step
from tilewright.tree.formula import Axes, Formula, subscripts
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer

HORIZONTAL = "<reduction>"
"""In place of an axis: the vectors run along the reduction. The empty name stands for no vectors."""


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


@dataclass(slots=True)
class Rewritten:
    """What takes the place of one stage."""

    stages: list[KernelStage]
    intermediates: list[Buffer] = field(default_factory=list)
    constants: dict[Buffer, Derived] = field(default_factory=dict)
    instruction: str = ""
    along: str = ""
    """The vector axis, if the instruction has chosen it."""
    steps: dict[str, list[Step]] = field(default_factory=dict)
    """By label, what completes the schedule of a stage that was added."""

    def add(self, stage: KernelStage, output: Buffer) -> None:
        self.stages.append(stage)
        self.intermediates.append(output)

    def derive(self, name: str, dtype: DType, axes: Axes, derived: Derived) -> Load:
        buffer = Buffer(name, dtype, tuple(extent for _, extent in axes), constant=True)
        self.constants[buffer] = derived
        return buffer.at(*subscripts(axes))


def reads_of(term: Expr) -> list[Read]:
    match term:
        case Select(Holds() as guard, Load() as load, Const() as fill):
            return [Read(term, load, guard, fill)]
        case Load():
            return [Read(term, term)]
    return list(dict.fromkeys(read for part in scalar.children(term) for read in reads_of(part)))


def formula_ranges(formula: Formula) -> Ranges:
    return {name: (0, n - 1) for name, n in formula.axes + (formula.reduction.axes if formula.reduction else ())}


def _reuse(read: Read, formula: Formula) -> float:
    """How many times the term reads each element."""
    ranges = formula_ranges(formula)
    box = (high - low + 1 for low, high in (interval(i, ranges) for i in read.load.indices if isinstance(i, Affine)))
    return math.prod(high + 1 for _, high in ranges.values()) / max(1, math.prod(box))


def axis_along(read: Read, name: str) -> int | None:
    """The one axis of the operand that `name` walks in steps of one."""
    moving = [(p, i.coefficient(name)) for p, i in enumerate(read.load.indices) if isinstance(i, Affine)]
    moving = [(p, c) for p, c in moving if c != 0]
    return moving[0][0] if read.is_linear and [c for _, c in moving] == [1] else None


def _gathers(read: Read, name: str, formula: Formula, buffers: Mapping[str, Buffer], machine: Machine) -> bool:
    if read.guard and name in scalar.variables(read.guard):
        return True
    if buffers[read.load.buffer].constant and axis_along(read, name) is not None:
        return False
    return stride(read.load, buffers[read.load.buffer], name, formula_ranges(formula)) not in (0, 1)


def vector_axis(stage: KernelStage, buffers: Mapping[str, Buffer], machine: Machine, reassociate: bool) -> str:
    """The axis with the fewest instructions for each result."""
    formula, reduction = stage.formula, stage.formula.reduction
    assert reduction
    dtype, ranges, reads = reduction.term.dtype, formula_ranges(formula), reads_of(reduction.term)
    if dtype is DType.BOOL:
        return ""
    lanes, depth = machine.lanes(dtype), math.prod(extent for _, extent in reduction.axes)
    target = buffers[stage.output].at(*formula.indices)
    costs = {"": 4.0 * depth + 2}
    for name, extent in formula.axes:
        if extent > 1:
            step = 1.0
            for read in reads:
                if _gathers(read, name, formula, buffers, machine):
                    step += 2 * lanes / (max(1, _reuse(read, formula)) if axis_along(read, name) is not None else 1)
            scattered = stride(target, buffers[stage.output], name, ranges) != 1
            costs[name] = (depth * step + 1) * math.ceil(extent / lanes) / extent + 2 * scattered
    if lanes > 1 and (reassociate or not dtype.is_float or reduction.combiner in ("min", "max")):
        for name, extent in reduction.axes:
            steps = {stride(read.load, buffers[read.load.buffer], name, ranges) for read in reads}
            if extent > 1 and steps <= {0, 1} and 1 in steps and not any(read.guard for read in reads):
                cost = len(reads) * math.ceil(extent / lanes) * depth / extent + 8
                costs[HORIZONTAL] = min(cost, costs.get(HORIZONTAL, cost))
    return min(costs, key=costs.__getitem__)


def feeder(
    read: Read,
    formula: Formula,
    source: Buffer,
    name: str,
    last: int | None = None,
    convert: Callable[[Expr], Expr] = lambda value: value,
) -> tuple[KernelStage, Buffer, Load]:
    """A stage that copies the box that `read` covers, its buffer, and the element of it that stands for `read`.

    The copy keeps the order of the source's axes, except that axis `last` becomes the contiguous one.
    """
    indices = [index for index in read.load.indices if isinstance(index, Affine)]
    box = [interval(index, formula_ranges(formula)) for index in indices]
    stored = [int(variable[1:]) for index in source.stored.indices for variable in index.variables]
    order = sorted(dict.fromkeys(stored), key=lambda position: position == last)
    shape = tuple(high - low + 1 for low, high in box)
    # The loops are named after the reader's, and so are free of theirs wherever the copy is moved.
    own, namer = dict(formula.axes), Namer()
    axes = tuple(
        (namer(min(i.variables, key=lambda x: (x not in own, x), default="i")), n)
        for i, n in zip(indices, shape, strict=True)
    )
    moved = [index + low for index, (low, _) in zip(subscripts(axes), box, strict=True)]
    inside = [i for i, (low, _) in zip(moved, box, strict=True) if low < 0]
    inside += [n - 1 - i for i, (_, high), n in zip(moved, box, source.shape, strict=True) if high >= n]
    value = select(holds(*inside), convert(source.at(*moved)), convert(read.fill or Const(0, source.dtype)))
    buffer = Buffer(name, value.dtype, shape, Layout.ordered(shape, order))
    element = buffer.at(*(index - low for index, (low, _) in zip(indices, box, strict=True)))
    return KernelStage(name, name, Formula.of(axes, value), feeds=True), buffer, element


def is_padding(read: Read, buffer: Buffer, ranges: Ranges) -> bool:
    """Whether the guard says exactly that the load is within its buffer."""
    edges = [
        edge
        for i, n in zip(read.load.indices, buffer.shape, strict=True)
        if isinstance(i, Affine)
        for edge in (i, n - 1 - i)
    ]
    return read.guard is None or set(read.guard.constraints) == {
        edge for edge in edges if interval(edge, ranges)[0] < 0
    }


def with_term(stage: KernelStage, term: Expr) -> KernelStage:
    assert stage.formula.reduction
    return replace(stage, formula=replace(stage.formula, reduction=replace(stage.formula.reduction, term=term)))


def replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    return new if expr == old else scalar.map_children(expr, lambda part: replaced(part, old, new))


def stage_operands(
    stage: KernelStage, along: str, buffers: Mapping[str, Buffer], machine: Machine, namer: Namer, frugal: bool
) -> Rewritten:
    formula = stage.formula
    assert formula.reduction
    result, term = Rewritten([]), formula.reduction.term
    # On a scalar core a padded copy gains a few percent, which is not worth its RAM.
    may_pad = not frugal and (machine.target.caches or machine.lanes(term.dtype) > 1)
    for read in reads_of(term) if along not in ("", HORIZONTAL) else ():
        source = buffers[read.load.buffer]
        if not read.is_linear or not is_padding(read, source, formula_ranges(formula)):
            continue
        gathers = _gathers(read, along, formula, buffers, machine)
        transposes = gathers and axis_along(read, along) is not None and _reuse(read, formula) > 2
        # A guard costs little on a whole vector, and much on each scalar that is broadcast.
        broadcast = along not in scalar.variables(read.load)
        # Padding with a zero point cannot be skipped, so its guard would stay in the innermost loop.
        counted = formula.reduction.combiner == "add" and read.fill and read.fill.value
        if transposes or (read.guard and (broadcast or (counted and may_pad))):
            name = namer("padded" if read.guard else f"{source.name}_transposed")
            copy, buffer, element = feeder(read, formula, source, name, axis_along(read, along))
            result.add(copy, buffer)
            term = replaced(term, read.whole, element)
    result.stages.append(with_term(stage, term))
    return result
