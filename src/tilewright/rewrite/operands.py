"""Rewrites that store a reduction's operands or its result in the order in which its vectors run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.names import Namer
from tilewright.core.scalar import Const, Expr, Load, holds, select
from tilewright.core.sizes import possibly, size
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Extent, Name, Rewrite, ScheduleError, check_axis, reduction_stage
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.kernel.reads import Read, is_padding, reads_of, replaced, with_term
from tilewright.kernel.window import read_window
from tilewright.tree.formula import Formula, subscripts
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer
from tilewright.tree.regions import stride


@dataclass(frozen=True)
class CopyOperand(Rewrite):
    """Adds a stage `name` that copies `array` with its padding, so that no inner loop tests a bound or gathers.

        sum += (x[h + r - 1] if h + r >= 1 else 0) * w[r]      =>      padded[i] = x[i - 1] if i >= 1 else 0
                                                                       sum += padded[h + r] * w[r]

    The copy's axis `innermost` is contiguous. Where the term reads the array in several ways, `read` counts them.
    """

    array: Name
    name: Name
    of: Name = ""
    innermost: Extent | None = None
    read: Extent = 0

    def apply(self, kernel: Kernel, target: Target) -> Kernel:
        stage, buffers = reduction_stage(kernel, self.of), kernel.buffers
        formula, reduction = stage.formula, stage.formula.reduction
        assert reduction
        reads = [read for read in reads_of(reduction.term) if read.load.buffer == self.array][self.read :]
        if not reads or not reads[0].is_linear or not is_padding(reads[0], buffers[self.array], formula):
            raise ScheduleError(f"{self.of} does not read a box of {self.array}")
        if self.name in (*buffers, *formula.ranges, *(x.label for x in kernel.stages), reduction.result.buffer):
            raise ScheduleError(f"the name {self.name!r} is already in use", remedy="Choose another.")
        copy, buffer, element = operand_copy(reads[0], formula, buffers[self.array], self.name, self.innermost)
        reader = with_term(stage, replaced(reduction.term, reads[0].whole, element))
        return kernel.replacing(stage, [copy, reader], [buffer])


def operand_copy(
    read: Read,
    formula: Formula,
    source: Buffer,
    name: str,
    last: int | None = None,
    convert: Callable[[Expr], Expr] = lambda value: value,
) -> tuple[KernelStage, Buffer, Load]:
    """A stage that copies the window that `read` covers, its buffer, and the element of it that stands for `read`.

    The copy keeps the order of the source's axes, except that axis `last` becomes the contiguous one.
    """
    indices = [index for index in read.load.indices if isinstance(index, Affine)]
    part = read_window(formula, read.load, source)
    box, shape = [(size(span.first), size(span.last)) for span in part.needed], part.shape
    order = sorted(source.order, key=lambda position: position == last)
    # The loops are named after the reader's, and so are free of theirs wherever the copy is moved.
    own, namer = dict(formula.axes), Namer()
    axes = tuple(
        (namer(min(i.variables, key=lambda x: (x not in own, x), default="i")), n)
        for i, n in zip(indices, shape, strict=True)
    )
    moved = [index + low for index, (low, _) in zip(subscripts(axes), box, strict=True)]
    inside = [i for i, (low, _) in zip(moved, box, strict=True) if possibly(low < 0)]
    inside += [n - 1 - i for i, (_, high), n in zip(moved, box, source.shape, strict=True) if possibly(high >= n)]
    # Channels that only complete a group meet zero weights. They are zeros, and no part of the padding.
    tested = scalar.variables(read.guard) if read.guard else formula.ranges.keys()
    ends = (source.shape[p] - 1 - moved[p] for p in source.order[-1:] if indices[p].variables.isdisjoint(tested))
    spare = [end for end in ends if end in inside]
    fill, zero = convert(read.fill or Const(0, source.dtype)), convert(Const(0, source.dtype))
    value = select(holds(*(x for x in inside if x not in spare)), convert(source.at(*moved)), fill)
    value = select(holds(*spare), value, zero)
    buffer = Buffer(name, value.dtype, shape, Layout.ordered(shape, order))
    element = buffer.at(*(index - low for index, (low, _) in zip(indices, box, strict=True)))
    return KernelStage(name, name, Formula.of(axes, value), feeds=True), buffer, element


@dataclass(frozen=True)
class Inline(Rewrite):
    """Computes each element of the local `array` where it is read, and drops the stage that stored it."""

    array: Name

    def apply(self, kernel: Kernel, target: Target) -> Kernel:
        makers = [stage for stage in kernel.stages if stage.output == self.array]
        formula = makers[0].formula if len(makers) == 1 else None
        if not formula or formula.reduction or formula.indices != subscripts(formula.axes):
            raise ScheduleError(f"{self.array} is not made by one stage, element by element")
        written = {stage.output for stage in kernel.stages[kernel.stages.index(makers[0]) :]}
        if kernel.buffers[self.array] in kernel.parameters or written & {x.buffer for x in makers[0].loads()}:
            raise ScheduleError(f"{self.array} is a parameter, or is made from an array that changes later")

        def rule(part: Expr) -> Expr:
            if not isinstance(part, Load) or part.buffer != self.array:
                return part
            values = {x: i for (x, _), i in zip(formula.axes, part.indices, strict=True) if isinstance(i, Affine)}
            if len(values) < len(formula.axes):
                raise ScheduleError(f"an element of {self.array} is chosen by data")
            return scalar.substitute(formula.value, values)

        def inlined(stage: KernelStage) -> KernelStage:
            own = stage.formula
            stage = replace(stage, formula=replace(own, value=scalar.rewrite(own.value, rule)))
            return with_term(stage, scalar.rewrite(own.reduction.term, rule)) if own.reduction else stage

        stages = tuple(inlined(stage) for stage in kernel.stages if stage is not makers[0])
        return replace(
            kernel, stages=stages, intermediates=tuple(x for x in kernel.intermediates if x.name != self.array)
        )


@dataclass(frozen=True)
class StoreAlong(Rewrite):
    """Makes `axis` the contiguous one of a result that only passes between stages: `t[m, n]` is stored as `t[n, m]`."""

    array: Name
    axis: Extent

    def apply(self, kernel: Kernel, target: Target) -> Kernel:
        def changed(buffer: Buffer) -> Buffer:
            order = sorted(range(len(buffer.shape)), key=lambda position: position == self.axis)
            return replace(buffer, layout=Layout.ordered(buffer.shape, order)) if buffer.name == self.array else buffer

        if not any(x.name == self.array and self.axis < len(x.shape) for x in kernel.intermediates):
            raise ScheduleError(f"{self.array} is not a local array with an axis {self.axis}")
        return replace(kernel, intermediates=tuple(map(changed, kernel.intermediates)))


@dataclass(frozen=True)
class TransposeOutput(Rewrite):
    """Lets a reduction store its results as its vectors along `loop` hold them, for a further stage to transpose.

    output[k, p] = sum      =>      result[p, k] = sum
                                    output[k, p] = result[p, k]
    """

    loop: Name
    of: Name = ""

    def apply(self, kernel: Kernel, target: Target) -> Kernel:
        stage = reduction_stage(kernel, self.of)
        formula, output, name = stage.formula, kernel.buffers[stage.output], Namer(kernel.buffers)("result")
        check_axis(self.loop, formula.axes)
        element, (names, shape) = output.at(*formula.indices), zip(*formula.axes, strict=True)
        strides = [stride(element, output, x, formula.ranges) or 0 if n != 1 else 0 for x, n in formula.axes]
        order = sorted(range(len(names)), key=lambda p: (names[p] == self.loop, -strides[p]))
        result = Buffer(name, output.dtype, shape, Layout.ordered(shape, order))
        dense = Formula.of(formula.axes, formula.value, formula.reduction)
        copy = KernelStage(stage.label, stage.output, Formula(formula.axes, formula.indices, result.at(*dense.indices)))
        return kernel.replacing(stage, [KernelStage(name, name, dense, stage.op, feeds=True), copy], [result])
