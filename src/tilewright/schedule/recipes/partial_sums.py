"""Cuts a deep sum into parts, so that a panel of weights and the next one, which is prefetched, both stay in cache.

    for r, s, c: sum += x[h + r, w + s, c] * kernel[k, c, r, s]

becomes one sum over `s` and `c` for each `partial_sums[r, h, w, k]`, and a stage that adds up the parts.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.names import Namer
from tilewright.schedule.group import Stage
from tilewright.schedule.recipes.anatomy import Machine
from tilewright.schedule.recipes.operands import Rewritten, replaced
from tilewright.tree.formula import Formula, subscripts
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer

PANEL_VECTORS = 2
"""The width of the narrowest panel that keeps the multipliers busy."""
MAX_PARTS = 8
MIN_REUSE = 16
"""With fewer results for each weight, a panel is read only once or twice, and need not stay."""


def split_deep_sum(result: Rewritten, along: str, machine: Machine, namer: Namer) -> None:
    """Replaces the last stage of `result`, if its panels are too large. That changes the order of its additions."""
    stage = result.stages[-1]
    formula, reduction = stage.formula, stage.formula.reduction
    assert reduction
    dtype, extents = reduction.term.dtype, dict(formula.axes)
    weights = [scalar.variables(load) for load in scalar.loads(reduction.term) if load.buffer in machine.constants]
    if reduction.combiner != "add" or not dtype.is_float or len(weights) != 1 or along not in weights[0] & {*extents}:
        return
    width = PANEL_VECTORS * machine.lanes(dtype)
    reuse = math.prod(extent for name, extent in formula.axes if name not in weights[0])
    panel = width * math.prod(extent for _, extent in reduction.axes) * dtype.size
    taps = next((pair for pair in reduction.axes if 1 < pair[1] <= MAX_PARTS), None)
    if not taps or reuse < MIN_REUSE or extents[along] <= width or machine.holds_two_panels(panel):
        return
    axes = (taps, *formula.axes)
    shape, order = tuple(extent for _, extent in axes), sorted(range(len(axes)), key=lambda p: axes[p][0] == along)
    partial = Buffer(namer("partial_sums"), dtype, shape, Layout.ordered(shape, order))
    if partial.bytes > machine.private_cache():
        return
    rest = replace(reduction, axes=tuple(pair for pair in reduction.axes if pair != taps))
    first, *others = (partial.at(n, *subscripts(formula.axes)) for n in range(taps[1]))
    total = replace(formula, value=replaced(formula.value, reduction.result, sum(others, first)), reduction=None)
    result.stages.pop()
    result.add(Stage(partial.name, partial.name, Formula.of(axes, rest.result, rest), feeds=True), partial)
    result.stages.append(replace(stage, formula=total))
