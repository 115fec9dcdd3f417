"""Joins the axes of a staged operand that its reader walks straight through, as in a 1x1 convolution.

    staged[h, w, c] = x[h, w, c]                 staged[hw, c] = x[hw // 56, hw % 56, c]
    sum += staged[h, w, c] * kernel[k, c]   =>   sum += staged[56 * h + w, c] * kernel[k, c]

The reader's loops over them become one, and any block of that loop is then a box of the copy, to be staged by itself.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.intervals import simplify
from tilewright.core.scalar import Load
from tilewright.core.sizes import is_fixed
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Rewrite, ScheduleError
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.kernel.reads import position_variables, replaced, with_term
from tilewright.tree.formula import Formula
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer
from tilewright.tree.regions import stride


@dataclass(frozen=True)
class JoinPixels(Rewrite):
    """Applies to a kernel of one reduction and one copy of an operand."""

    def apply(self, kernel: Kernel, target: Target) -> Kernel:
        if (joined := _with_joined_pixels(kernel)) is kernel:
            raise ScheduleError("no reduction here walks straight through two axes of an operand's copy")
        return joined


def _with_joined_pixels(kernel: Kernel) -> Kernel:
    *copies, reader = kernel.stages
    if len(copies) != 1 or copies[0].formula.reduction or not copies[0].feeds or not reader.formula.reduction:
        return kernel
    (copy,) = copies
    buffer, loads = kernel.buffers[copy.output], {load for load in reader.loads() if load.buffer == copy.output}
    order = [int(name[1:]) for index in buffer.stored.indices if (name := index.variable)]
    if len(loads) != 1 or len(order) != len(buffer.stored.indices):
        return kernel
    (load,) = loads
    ranges = reader.formula.ranges
    walked = [simplify(i, ranges).variable or "" if isinstance(i, Affine) else "" for i in load.indices]
    for outer, inner in itertools.pairwise(p for p in order[:-1] if buffer.shape[p] != 1):
        own = copy.formula.axes[outer][0], copy.formula.axes[inner][0]
        if _runs_on(kernel, copy, *own) and _runs_on(kernel, reader, walked[outer], walked[inner]):
            copy, buffer, element = _joined(copy, buffer, load, order, outer, inner)
            reader = with_term(reader, replaced(reader.formula.reduction.term, load, element))
            return _with_joined_pixels(replace(kernel, stages=(copy, reader), intermediates=(buffer,)))
    return kernel


def _runs_on(kernel: Kernel, stage: KernelStage, outer: str, inner: str) -> bool:
    """Whether every access of the stage goes on from the end of its loop `inner` into the next `outer`."""
    formula, extents, ranges = stage.formula, dict(stage.formula.axes), stage.formula.ranges
    exprs = [formula.value, *([formula.reduction.term] if formula.reduction else [])]
    if (
        not {outer, inner} <= extents.keys()
        or not is_fixed([extents[inner]])
        or {outer, inner} & position_variables(exprs)
    ):
        return False
    accesses = [kernel.buffers[stage.output].at(*formula.indices), *stage.loads()]
    steps = ([stride(x, kernel.buffers[x.buffer], name, ranges) for name in (outer, inner)] for x in accesses)
    return all(near is not None and far == near * extents[inner] for far, near in steps)


def _joined(
    copy: KernelStage, buffer: Buffer, load: Load, order: list[int], outer: int, inner: int
) -> tuple[KernelStage, Buffer, Load]:
    axes, indices = list(copy.formula.axes), list(load.indices)
    (upper, rows), (lower, width) = axes[outer], axes[inner]
    both, row, column = var(upper + lower), indices[outer], indices[inner]
    assert isinstance(row, Affine) and isinstance(column, Affine)
    axes[outer], indices[outer] = (upper + lower, rows * width), row * width + column
    del axes[inner], indices[inner]
    shape = tuple(extent for _, extent in axes)
    joined = replace(buffer, shape=shape, layout=Layout.ordered(shape, [p - (p > inner) for p in order if p != inner]))
    value = scalar.substitute(copy.formula.value, {upper: both // width, lower: both % width})
    return replace(copy, formula=Formula.of(axes, value)), joined, replace(load, indices=tuple(indices))
