"""Sums the inputs that each result of a product reads, to undo an offset that was added to its weights.

Neighbouring windows overlap, so each pixel's channels are summed once, and then the pixels of each window:

    for r, s, c: sum += x[h + r, w + s, c]      =>      for c: pixel_sum[i, j] += x[i, j, c]
                                                        for r, s: window_sum[h, w] += pixel_sum[h + r, w + s]
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.dtypes import DType
from tilewright.core.intervals import simplify
from tilewright.core.names import Namer
from tilewright.core.scalar import Load, cast
from tilewright.kernel.kernel import Derived, KernelStage
from tilewright.tree.formula import Axes, Formula, Reduction, subscripts
from tilewright.tree.nodes import Buffer

GROUP = "part"
"""The loop over one group of a sum."""
LONGEST_GROUP = 64
SMALL_WINDOW = 9


@dataclass(slots=True)
class Additions:
    """The stages, buffers and constants that a rewrite puts before a stage."""

    namer: Namer
    stages: list[KernelStage] = field(default_factory=list)
    intermediates: list[Buffer] = field(default_factory=list)
    constants: list[tuple[Buffer, Derived]] = field(default_factory=list)

    def add(self, stage: KernelStage, output: Buffer) -> None:
        self.stages.append(stage)
        self.intermediates.append(output)

    def derive(self, name: str, dtype: DType, axes: Axes, derived: Derived) -> Load:
        buffer = Buffer(self.namer(name), dtype, tuple(extent for _, extent in axes), constant=True)
        self.constants.append((buffer, derived))
        return buffer.at(*subscripts(axes))


def sum_inputs(element: Load, source: Buffer, formula: Formula, result: Additions) -> Load:
    """Adds the stages to `result`. `formula` has been cut into groups, and `element` is the input of its term."""
    assert formula.reduction
    *taps, (run, runs), (_, group) = formula.reduction.axes
    along = var(run) * group + var(GROUP)
    # Only a dense run of groups can be summed at once.
    joined = source.stored.indices[-1].variable is not None
    size = math.gcd(runs * group, LONGEST_GROUP if joined else group * 8)
    names, axes = Namer([run, GROUP]), list[tuple[str, int]]()
    inside, outside = list[Affine](), list[Affine]()
    for index in element.indices:
        assert isinstance(index, Affine)
        rest = simplify(index - along if GROUP in index.variables else index, formula.ranges)
        low, high = formula.reach(rest)
        step = math.gcd(*(coefficient for _, coefficient in rest.terms))
        inside.append(var(run) * size + var(GROUP) + low if GROUP in index.variables else affine(low))
        if high != low:
            axes.append((names(min(rest.variables, key=lambda x: (x in dict(taps), x))), (high - low) // step + 1))
            inside[-1] += var(axes[-1][0]) * step
            outside.append(Affine(tuple((x, c // step) for x, c in rest.terms), (rest.offset - low) // step))
    pieces = ((run, runs * group // size), (GROUP, size))
    pixel = _add_sum(result, "pixel_sum", tuple(axes), pieces, source.at(*inside))
    if not (taps := [(x, n) for x, n in taps if n > 1]):
        return pixel.at(*outside)
    # In a large window, neighbours share most of their columns, so each column is summed once.
    rows = [p for p, index in enumerate(outside) if taps[0][0] in index.variables]
    if len(taps) == 2 and taps[0][1] * taps[1][1] > SMALL_WINDOW and len(rows) == 1:
        (name, _), moving = axes[rows[0]], outside[rows[0]].variables - {taps[0][0]}
        if moving == {name} and name in dict(formula.axes):
            axes[rows[0]] = name, dict(formula.axes)[name]
            indices = [outside[p] if p in rows else index for p, index in enumerate(subscripts(tuple(axes)))]
            pixel = _add_sum(result, "column_sum", tuple(axes), (taps.pop(0),), pixel.at(*indices))
            outside[rows[0]] = var(name)
    own = tuple(pair for pair in formula.axes if pair[0] in scalar.variables(element))
    return _add_sum(result, "window_sum", own, tuple(taps), pixel.at(*outside)).at(*(var(x) for x, _ in own))


def _add_sum(result: Additions, name: str, axes: Axes, summed: Axes, element: Load) -> Buffer:
    name = result.namer(name)
    reduction = Reduction("add", summed, cast(element, DType.I32))
    buffer = Buffer(name, DType.I32, tuple(extent for _, extent in axes))
    result.add(KernelStage(name, name, Formula.of(axes, reduction.result, reduction), feeds=True), buffer)
    return buffer
