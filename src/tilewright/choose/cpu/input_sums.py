"""Sums the inputs that each result of a product reads, to undo an offset that was added to its weights.

Neighbouring windows overlap, so each pixel's channels are summed once, and then the pixels of each window:

    for r, s, c: sum += x[h + r, w + s, c]      =>      for c: pixel_sum[i, j] += x[i, j, c]
                                                        for r, s: window_sum[h, w] += pixel_sum[h + r, w + s]
"""

from __future__ import annotations

import math

from tilewright.choose.cpu.dots import GROUP
from tilewright.choose.cpu.operands import Rewritten, formula_ranges
from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.dtypes import DType
from tilewright.core.intervals import interval
from tilewright.core.names import Namer
from tilewright.core.scalar import Load, cast
from tilewright.kernel.kernel import KernelStage
from tilewright.steps.loops import Tensorize, Unroll
from tilewright.steps.step import Step
from tilewright.tree.formula import Axes, Formula, Reduction
from tilewright.tree.nodes import Buffer

SUM_BYTES = "sum_bytes"
LONGEST_GROUP = 64
UNROLLED_TAPS = 49


def sum_inputs(element: Load, source: Buffer, formula: Formula, result: Rewritten, namer: Namer) -> Load:
    """Adds the stages to `result`. `formula` has been cut into groups, and `element` is the input of its term."""
    assert formula.reduction
    *taps, (run, runs), (_, group) = formula.reduction.axes
    ranges, along = formula_ranges(formula), var(run) * group + var(GROUP)
    # Only a dense run of groups can be summed at once.
    joined = source.stored.indices[-1].variable is not None
    size = math.gcd(runs * group, LONGEST_GROUP if joined else group * 8)
    names, axes = Namer([run, GROUP]), list[tuple[str, int]]()
    inside, outside = list[Affine](), list[Affine]()
    for index in element.indices:
        assert isinstance(index, Affine)
        rest = index - along if GROUP in index.variables else index
        low, high = interval(rest, ranges)
        step = math.gcd(*(coefficient for _, coefficient in rest.terms))
        inside.append(Affine((), low) + (var(run) * size + var(GROUP)) * int(GROUP in index.variables))
        if high > low:
            axes.append((names(min(rest.variables, key=lambda x: (x in dict(taps), x))), (high - low) // step + 1))
            inside[-1] += var(axes[-1][0]) * step
            outside.append(Affine(tuple((x, c // step) for x, c in rest.terms), (rest.offset - low) // step))
    name = namer("pixel_sum")
    pieces = ((run, runs * group // size), (GROUP, size))
    pixel = _add_sum(result, name, tuple(axes), pieces, source.at(*inside), [Tensorize("", GROUP, SUM_BYTES, name)])
    if not (taps := [(x, n) for x, n in taps if n > 1]):
        return pixel.at(*outside)
    own = tuple(pair for pair in formula.axes if pair[0] in scalar.variables(element))
    name = namer("window_sum")
    unrolled: list[Step] = [Unroll(x, name) for x, _ in taps if math.prod(n for _, n in taps) <= UNROLLED_TAPS]
    return _add_sum(result, name, own, tuple(taps), pixel.at(*outside), unrolled).at(*(var(x) for x, _ in own))


def _add_sum(result: Rewritten, name: str, axes: Axes, summed: Axes, element: Load, steps: list[Step]) -> Buffer:
    reduction = Reduction("add", summed, cast(element, DType.I32))
    buffer = Buffer(name, DType.I32, tuple(extent for _, extent in axes))
    result.add(KernelStage(name, name, Formula.of(axes, reduction.result, reduction), feeds=True), buffer)
    result.steps[name] = steps
    return buffer
