"""Rewrites a sum of products of small integers or of bfloat16 for the target's dot-product instruction.

Such an instruction multiplies a group of neighbouring inputs with a group of weights in each lane. So the reduction
is cut into groups, padded with zero weights, and both operands are stored with their groups contiguous:

    for c: sum += x[c] * w[k, c]      =>      for c: for q in 0..4: sum += (x[4 * c + q] + 128) * w'[k, c, q]
                                              sum - excess[k]

The offset of 128 is for instructions that take unsigned inputs. What it adds is known at compile time. Where it is
the weights that must be unsigned, it adds 128 times the sum of the inputs, which further stages compute.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.dtypes import Array, DType
from tilewright.core.names import Namer
from tilewright.core.scalar import Apply, Cast, Expr, Load, cast
from tilewright.core.sizes import bound, is_fixed
from tilewright.hardware.instructions import NARROW, Instruction
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Name, Rewrite, ScheduleError, reduction_stage, target_instruction
from tilewright.kernel.kernel import Derived, Kernel, KernelStage
from tilewright.kernel.reads import Read, axis_along, is_padding, reads_of, replaced
from tilewright.rewrite.input_sums import GROUP, Additions, sum_inputs
from tilewright.rewrite.operands import operand_copy
from tilewright.tree.formula import Axes, Formula, Reduction
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import Buffer, may_reorder
from tilewright.tree.regions import stride

MIN_REUSE = 4
"""Weights that must be regrouped in each run have to be used this many times for that to pay."""
MAX_PADDING = 2
"""Groups are refused if they would make the weights this many times as large."""


def _staged_from(dtype: DType) -> tuple[DType, ...]:
    """The types from which an operand of this type can be made, by widening or with an offset."""
    return {DType.I16: NARROW, DType.U8: (DType.U8, DType.I8)}.get(dtype, (dtype,))


def _factors(term: Expr, along: str, dtype: DType) -> tuple[Read, Read] | None:
    """The operand that is the same in all lanes, and the one that is not."""
    if not isinstance(term, Apply) or term.function != "mul" or term.dtype is not dtype:
        return None
    reads = [
        x
        for arg in term.args
        if isinstance(arg, Cast)
        for x in reads_of(arg.value)
        if x.whole == arg.value and x.is_linear
    ]
    reads.sort(key=lambda read: along in scalar.variables(read.whole))
    if [along in scalar.variables(read.whole) for read in reads] != [False, True] or reads[1].guard:
        return None
    return (reads[0], reads[1]) if axis_along(reads[1], along) is not None else None


def _grouped(
    formula: Formula, data: Read, source: Buffer, dot: Instruction, joinable: bool
) -> tuple[Axes, dict[str, Affine], int, int] | None:
    """The new reduction axes, the old ones in their terms, the count of real terms, and the grouped axis of `data`."""
    assert formula.reduction
    ranges, indices, size = formula.ranges, data.load.indices, dot.group
    runs = [(x, n, p) for x, n in formula.reduction.axes if n != 1 and (p := axis_along(data, x)) is not None]
    if not runs:
        return None
    # A staged copy can make any axis contiguous. Channels are best, as no window slides along them.
    name, extent, position = min(
        runs, key=lambda x: (indices[x[2]] != var(x[0]), stride(data.load, source, x[0], ranges) != 1, -bound(x[1]))
    )
    term = var(name) * size + var(GROUP)
    values, count = {name: term}, extent
    # A few channels run on into the next pixel of the window's row, which leaves fewer groups half empty.
    # Where each instruction counts, as with scalar accumulators, it also saves a loop.
    stored = [p for index in source.stored.indices for p in range(len(indices)) if index == axis(p) and p != position]
    row = next((run for run in runs if [run[2]] == stored[-1:]), None)
    pays = extent % size or dot.scalar_registers
    if joinable and row and pays and indices[position] == var(name) and source.shape[position] == extent:
        values, count = {row[0]: term // extent, name: term % extent}, extent * row[1]
    kept = tuple(pair for pair in formula.reduction.axes if pair[0] not in values)
    return (*kept, (name, -(-count // size)), (GROUP, size)), values, count, position


def _regrouping(weights: Read, axes: Axes, real: Affine) -> Callable[[Array], Array]:
    """From the constant to an array over `axes`, which is zero where `real` is negative."""

    def regroup(constant: Array) -> Array:
        shape = tuple(extent for _, extent in axes)
        grid = dict(zip((name for name, _ in axes), np.indices(shape, sparse=True), strict=True))
        indices = (
            i.evaluate(dict.fromkeys(i.variables, 0) | grid) for i in weights.load.indices if isinstance(i, Affine)
        )
        picked = constant[tuple(np.minimum(i, n - 1) for i, n in zip(indices, constant.shape, strict=True))]
        return np.broadcast_to(np.where(real.evaluate(grid) >= 0, picked, picked.dtype.type(0)), shape)

    return regroup


@dataclass(frozen=True)
class GroupProducts(Rewrite):
    """Cuts a sum into the groups that `instruction` takes at once, for vectors along `loop`. A group is loop `part`."""

    instruction: Name
    loop: Name
    of: Name = ""

    def apply(self, kernel: Kernel, target: Target) -> Kernel:
        stage, dot = reduction_stage(kernel, self.of), target_instruction(self.instruction, target)
        product = _match(stage.formula, self.loop, dot, kernel.buffers) if dot.kind == "dot" else None
        if product is None or (dot.accumulator.is_float and not may_reorder(kernel.float_mode)):
            raise ScheduleError(f"{self.of} is not a sum of products that suits {dot.name} along {self.loop}")
        return _rewrite(kernel, stage, product, target)


@dataclass(frozen=True, slots=True)
class _Product:
    """A formula whose reduction has been cut into groups."""

    dot: Instruction
    along: str
    formula: Formula
    axes: Axes
    """Of the reduction. The last two run over the groups and inside one."""
    data: Read
    weights: Read
    count: int
    """How many of the terms in the groups are real."""
    position: int
    """The axis of the data that the groups run along."""

    @property
    def offset(self) -> int:
        """What is added to the inputs, to make them unsigned."""
        return 128 if (self.data.load.dtype, self.dot.input) == (DType.I8, DType.U8) else 0

    @property
    def weights_offset(self) -> int:
        return 0 if self.weights.load.dtype in self.dot.weights else 128


def _match(formula: Formula, along: str, dot: Instruction, buffers: Mapping[str, Buffer]) -> _Product | None:
    assert formula.reduction
    factors = _factors(formula.reduction.term, along, dot.accumulator) if formula.reduction.combiner == "add" else None
    if factors is None or not is_padding(factors[0], buffers[factors[0].load.buffer], formula):
        return None
    data, weights = factors
    constant = buffers[weights.load.buffer].constant
    if data.load.dtype not in _staged_from(dot.input) or not any(
        weights.load.dtype in _staged_from(x) for x in dot.weights
    ):
        return None
    is_offset = dot.input is DType.U8 and data.load.dtype is DType.I8
    if not constant and (is_offset or dot.aligned or dot.scalar_registers):
        return None
    if constant and not is_fixed(extent for _, extent in formula.reduction.axes):
        return None
    reuse = math.prod(extent for name, extent in formula.extents.items() if name not in scalar.variables(weights.load))
    if not constant and reuse < MIN_REUSE:
        return None
    if not (grouped := _grouped(formula, data, buffers[data.load.buffer], dot, constant and not dot.aligned)):
        return None
    axes, values, count, position = grouped
    run, runs = axes[-2]
    if dot.accumulator.is_float and count % dot.group:  # A weight of zero does not cancel an infinite neighbour.
        return None
    if dot.scalar_registers and runs * dot.group >= MAX_PADDING * count:
        return None
    if not constant:
        place = axis_along(weights, run)
        extent = None if place is None else buffers[weights.load.buffer].shape[place]
        if place is None or weights.load.indices[place] != var(run) or extent != count:
            return None
    data, weights = (replace(x, load=_substituted(x.load, values)) for x in (data, weights))
    cut = replace(formula, reduction=replace(formula.reduction, axes=axes))
    return _Product(dot, along, cut, axes, data, weights, count, position)


def _rewrite(kernel: Kernel, stage: KernelStage, product: _Product, target: Target) -> Kernel:
    formula, buffers, result = product.formula, kernel.buffers, Additions(Namer(kernel.buffers))
    assert formula.reduction
    source = buffers[product.data.load.buffer]
    source, element = _staged_data(product, source, source in kernel.intermediates, result)
    total = formula.reduction.result
    corrected: Expr = total
    if (weights := buffers[product.weights.load.buffer]).constant:
        packed, excess = _packed_constant(product, result)
        corrected = total if excess is None else total - excess
        if weights.is_blocked and len(packed.indices) == 3:
            # Panels that were settled for several readers keep their width.
            (groups, derived), width = result.constants[0], weights.stored.shape[-1]
            panels = Layout.of(groups.shape, (axis(0) // width, axis(1), axis(0) % width, axis(2)))
            result.constants[0] = replace(groups, layout=panels), derived
    else:
        packed = _staged_weights(product, weights, target, result)
    if product.weights_offset:
        corrected -= sum_inputs(element, source, formula, result) * product.weights_offset
    reduction = Reduction("add", product.axes, cast(element, total.dtype) * cast(packed, total.dtype))
    grouped = replace(
        stage, formula=replace(formula, value=replaced(formula.value, total, corrected), reduction=reduction)
    )
    return kernel.replacing(stage, [*result.stages, grouped], result.intermediates, result.constants)


def _staged_data(product: _Product, source: Buffer, is_local: bool, result: Additions) -> tuple[Buffer, Load]:
    dot, data = product.dot, product.data

    def convert(element: Expr) -> Expr:
        return (
            scalar.apply("bit_xor", cast(element, dot.input), product.offset)
            if product.offset
            else cast(element, dot.input)
        )

    contiguous = stride(data.load, source, GROUP, product.formula.ranges) == 1
    # A tensor in main memory may be an input of the model, which has no alignment.
    usable = source.dtype is dot.input and (source.level or is_local or not dot.aligned)
    if usable and contiguous and product.count % dot.group == 0 and not data.guard:
        return source, data.load
    name = result.namer("padded" if data.guard else "staged")
    copy, buffer, element = operand_copy(data, product.formula, source, name, product.position, convert)
    result.add(copy, buffer)
    return buffer, element


def _packed_constant(product: _Product, result: Additions) -> tuple[Load, Load | None]:
    """The weights in groups, and what an offset of the inputs adds to each sum."""
    dot, weights, run = product.dot, product.weights.load, product.axes[-2][0]
    used = scalar.variables(weights) | {run, GROUP}
    outer, inner = (tuple(pair for pair in some if pair[0] in used) for some in (product.formula.axes, product.axes))
    regroup = _regrouping(product.weights, outer + inner, product.count - 1 - var(run) * dot.group - var(GROUP))
    dtype = DType.U8 if product.weights_offset else weights.dtype

    def stored(constant: Array) -> Array:
        groups = regroup(constant)
        return groups.astype(np.uint8) ^ np.uint8(product.weights_offset) if product.weights_offset else groups

    def excess(constant: Array) -> Array:
        sums: Array = regroup(constant).sum(tuple(range(len(outer), len(outer + inner))), np.int64)
        return np.asarray(sums * product.offset * math.prod(n for x, n in product.axes if x not in used)).astype(
            np.int32
        )

    recipe = weights.indices, outer + inner, product.count, dtype
    packed = result.derive(f"{weights.buffer}_groups", dtype, outer + inner, Derived(weights.buffer, stored, recipe))
    if not product.offset:
        return packed, None
    return packed, result.derive("excess", DType.I32, outer, Derived(weights.buffer, excess))


def _staged_weights(product: _Product, source: Buffer, target: Target, result: Additions) -> Load:
    """For weights that are computed in the run, as in attention."""
    size, lanes = product.dot.group, target.vector.lanes(DType.I32)
    indices = product.weights.load.indices
    grouped = next(p for p, index in enumerate(indices) if isinstance(index, Affine) and GROUP in index.variables)
    across = axis_along(product.weights, product.along) or 0
    copy, buffer, element = operand_copy(
        product.weights, product.formula, source, result.namer(f"{source.name}_groups"), across
    )
    rest = (axis(p) for p in range(len(buffer.shape)) if p not in (grouped, across))
    layout = Layout.of(buffer.shape, [*rest, axis(grouped) // size, axis(across), axis(grouped) % size])
    whole = (*layout.shape[:-2], math.ceil(layout.shape[-2] / lanes) * lanes, size)
    result.add(copy, replace(buffer, layout=replace(layout, shape=whole)))
    return element


def _substituted(load: Load, values: Mapping[str, Affine]) -> Load:
    return replace(load, indices=tuple(i.substitute(values) if isinstance(i, Affine) else i for i in load.indices))
