"""Rewrites a sum of products of small integers for the target's dot-product instruction.

Such an instruction multiplies a group of neighbouring inputs with a group of weights in each lane. So the reduction
is cut into groups, padded with zero weights, and both operands are stored with their groups contiguous:

    for c: sum += x[c] * w[k, c]      =>      for c: for q in 0..4: sum += (x[4 * c + q] + 128) * w'[k, c, q]
                                              sum - excess[k]

The offset of 128 is for instructions that take unsigned inputs. What it adds is known at compile time.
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
from tilewright.core.scalar import Apply, Cast, Expr, cast
from tilewright.schedule.group import Derived, Stage
from tilewright.schedule.recipes.anatomy import Machine, stride
from tilewright.schedule.recipes.operands import (
    Read,
    Rewritten,
    axis_along,
    feeder,
    formula_ranges,
    is_padding,
    reads_of,
    replaced,
)
from tilewright.tree.formula import Axes, Formula, Reduction
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import Buffer

GROUP = "part"
"""The loop over one group."""


@dataclass(frozen=True, slots=True)
class Dot:
    name: str
    group: int
    input: DType
    """What the instruction takes as its broadcast operand."""
    takes: tuple[DType, ...]
    """The types from which that is staged."""
    weights: tuple[DType, ...]
    offset: int = 0
    instructions: int = 1


_SMALL = (DType.I8, DType.U8, DType.I16)
DOTS = (
    Dot("dot_i8_i8", 4, DType.I8, (DType.I8,), (DType.I8,)),
    Dot("dot_u8_i8", 4, DType.U8, (DType.U8,), (DType.I8,)),
    Dot("dot_u8_i8", 4, DType.U8, (DType.I8,), (DType.I8,), offset=128),
    Dot("dot_i16_i16", 2, DType.I16, _SMALL, _SMALL, instructions=2),
)
"""The first that fits is used."""


def _factors(term: Expr, along: str) -> tuple[Read, Read] | None:
    """The operand that is the same in all lanes, and the one that is not."""
    if not isinstance(term, Apply) or term.function != "mul" or term.dtype is not DType.I32:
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
    formula: Formula, data: Read, source: Buffer, size: int, joinable: bool
) -> tuple[Axes, dict[str, Affine], int, int] | None:
    """The new reduction axes, the old ones in their terms, the count of real terms, and the grouped axis of `data`."""
    assert formula.reduction
    ranges, indices = formula_ranges(formula), data.load.indices
    runs = [(x, n, p) for x, n in formula.reduction.axes if n > 1 and (p := axis_along(data, x)) is not None]
    if not runs:
        return None
    # A staged copy can make any axis contiguous. Channels are best, as no window slides along them.
    name, extent, position = min(
        runs, key=lambda x: (indices[x[2]] != var(x[0]), stride(data.load, source, x[0], ranges) != 1, -x[1])
    )
    term = var(name) * size + var(GROUP)
    values, count = {name: term}, extent
    # A few channels run on into the next pixel of the window's row, which leaves fewer groups half empty.
    stored = [p for index in source.stored.indices for p in range(len(indices)) if index == axis(p) and p != position]
    row = next((run for run in runs if [run[2]] == stored[-1:]), None)
    if joinable and row and extent % size and indices[position] == var(name) and source.shape[position] == extent:
        values, count = {row[0]: term // extent, name: term % extent}, extent * row[1]
    kept = tuple(pair for pair in formula.reduction.axes if pair[0] not in values)
    return (*kept, (name, math.ceil(count / size)), (GROUP, size)), values, count, position


def _regrouping(weights: Read, axes: Axes, real: Affine) -> Callable[[Array], Array]:
    """From the constant to an array over `axes`, which is zero where `real` is negative."""

    def regroup(constant: Array) -> Array:
        shape = tuple(extent for _, extent in axes)
        grid = dict(zip((name for name, _ in axes), np.indices(shape, sparse=True), strict=True))
        indices = (
            i.evaluate(dict.fromkeys(i.variables, 0) | grid) for i in weights.load.indices if isinstance(i, Affine)
        )
        picked = constant[tuple(np.minimum(i, n - 1) for i, n in zip(indices, constant.shape, strict=True))]
        return np.broadcast_to(picked * (real.evaluate(grid) >= 0), shape)

    return regroup


def rewrite_for_dot(
    stage: Stage, along: str, buffers: Mapping[str, Buffer], machine: Machine, namer: Namer
) -> Rewritten | None:
    formula, reduction = stage.formula, stage.formula.reduction
    assert reduction
    factors = _factors(reduction.term, along) if reduction.combiner == "add" else None
    if factors is None or not is_padding(factors[0], buffers[factors[0].load.buffer], formula_ranges(formula)):
        return None
    data, weights = factors
    source, constant = buffers[data.load.buffer], weights.load.buffer in machine.constants
    offered = (dot for dot in DOTS if dot.name in machine.target.vector.instructions and (constant or not dot.offset))
    dot = next((x for x in offered if data.load.dtype in x.takes and weights.load.dtype in x.weights), None)
    if dot is None or not (grouped := _grouped(formula, data, source, dot.group, constant)):
        return None
    axes, values, count, position = grouped
    run = axes[-2][0]
    weights_run = axis_along(weights, run)
    if not constant and (
        weights_run is None
        or weights.load.indices[weights_run] != var(run)
        or buffers[weights.load.buffer].shape[weights_run] != count
    ):
        return None
    data, weights = (replace(x, load=_substituted(x.load, values)) for x in (data, weights))
    cut = replace(formula, reduction=replace(reduction, axes=axes))
    result, value = Rewritten([], instruction=dot.name), formula.value

    def convert(element: Expr) -> Expr:
        return scalar.apply("bit_xor", cast(element, dot.input), dot.offset) if dot.offset else cast(element, dot.input)

    element = data.load
    in_place = stride(element, source, GROUP, formula_ranges(cut)) == 1 and count % dot.group == 0
    if data.guard or source.dtype is not dot.input or not in_place:
        copy, buffer, element = feeder(
            data, cut, source, namer("padded" if data.guard else "staged"), position, convert
        )
        result.add(copy, buffer)
    if constant:
        used = scalar.variables(weights.load) | {run, GROUP}
        outer, inner = (tuple(pair for pair in some if pair[0] in used) for some in (formula.axes, axes))
        regroup = _regrouping(weights, outer + inner, count - 1 - var(run) * dot.group - var(GROUP))
        packed = result.derive(
            namer(f"{weights.load.buffer}_groups"),
            weights.load.dtype,
            outer + inner,
            Derived(weights.load.buffer, regroup),
        )
        if dot.offset:
            summed, repeats = (
                tuple(range(len(outer), len(outer + inner))),
                math.prod(n for x, n in axes if x not in used),
            )
            excess = Derived(
                weights.load.buffer,
                lambda x: (regroup(x).sum(summed, np.int64) * dot.offset * repeats).astype(np.int32),
            )
            value = replaced(
                value, reduction.result, reduction.result - result.derive(namer("excess"), DType.I32, outer, excess)
            )
    else:
        assert weights_run is not None
        name, lanes_axis = namer(f"{weights.load.buffer}_groups"), axis_along(weights, along) or 0
        copy, buffer, packed = feeder(weights, cut, buffers[weights.load.buffer], name, lanes_axis)
        rest = (axis(p) for p in range(len(buffer.shape)) if p not in (weights_run, lanes_axis))
        layout = Layout.of(
            buffer.shape, [*rest, axis(weights_run) // dot.group, axis(lanes_axis), axis(weights_run) % dot.group]
        )
        lanes = machine.lanes(DType.I32)
        result.add(
            copy,
            replace(
                buffer,
                layout=replace(
                    layout, shape=(*layout.shape[:-2], math.ceil(layout.shape[-2] / lanes) * lanes, dot.group)
                ),
            ),
        )
    term = cast(element, DType.I32) * cast(packed, DType.I32)
    result.stages.append(replace(stage, formula=replace(formula, value=value, reduction=Reduction("add", axes, term))))
    return result


def _substituted(load: scalar.Load, values: Mapping[str, Affine]) -> scalar.Load:
    return replace(load, indices=tuple(i.substitute(values) if isinstance(i, Affine) else i for i in load.indices))


def dot_named(name: str) -> Dot:
    return next(dot for dot in DOTS if dot.name == name)
