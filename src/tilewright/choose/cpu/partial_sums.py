"""Cuts a deep sum into parts, so that a panel of weights and the next one, which is prefetched, both stay in cache.

    for k in 0..3072: sum += x[m, k] * w[k, n]     =>     for k in 0..1024: sum += x[m, 1024 * kp + k] * w'[kp, k, n]
                                                          partial_sums[kp, m, n] = sum

A further stage adds up the parts. Those of a convolution are the rows of its window.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from tilewright.choose.cpu.operands import Rewritten, replaced
from tilewright.core import scalar
from tilewright.core.affine import var
from tilewright.core.names import Namer
from tilewright.core.scalar import Load
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Derived, KernelStage
from tilewright.tree.formula import Formula, Reduction, subscripts
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer

MAX_PARTS = 8
MIN_REUSE = 8
"""With fewer results for each weight, a panel is read only once, and need not stay."""


def split_deep_sum(
    result: Rewritten, along: str, buffers: Mapping[str, Buffer], machine: Machine, namer: Namer
) -> None:
    """Replaces the last stage of `result`, if its panels are too large. That changes the order of its additions."""
    stage = result.stages[-1]
    formula, reduction = stage.formula, stage.formula.reduction
    assert reduction
    dtype, extents = reduction.term.dtype, dict(formula.axes)
    constants = [
        load for load in scalar.loads(reduction.term) if load.buffer in buffers and buffers[load.buffer].constant
    ]
    if reduction.combiner != "add" or not dtype.is_float or len(constants) != 1 or along not in extents:
        return
    (weights,) = constants
    used = scalar.variables(weights)
    # The narrowest panel whose tiles keep the multipliers busy.
    width = machine.lanes(dtype) * (3 if machine.target.vector.registers >= 32 else 2)
    panel = width * math.prod(extent for _, extent in reduction.axes) * dtype.size
    reuse = math.prod(extent for name, extent in formula.axes if name not in used)
    if along not in used or reuse < MIN_REUSE or extents[along] <= width or machine.holds_two_panels(panel):
        return
    most = min(MAX_PARTS, machine.private_cache() // (math.prod(extents.values()) * dtype.size))
    counts = [count for count in range(2, most + 1) if machine.holds_two_panels(panel // count)]
    if taps := next((pair for pair in reduction.axes if pair[1] in counts), None):
        rest = replace(reduction, axes=tuple(pair for pair in reduction.axes if pair != taps))
        return _add_parts(result, taps, rest, along, namer)
    name, depth = max(reduction.axes, key=lambda pair: pair[1])
    count = next((count for count in counts if depth % count == 0), None)
    if count and var(name) in weights.indices:
        parts = Namer([*extents, *dict(reduction.axes)])(f"{name}p"), count
        rest = _in_parts(result, reduction, weights, buffers[weights.buffer], name, parts, namer)
        _add_parts(result, parts, rest, along, namer)


def _in_parts(
    result: Rewritten,
    reduction: Reduction,
    weights: Load,
    source: Buffer,
    name: str,
    parts: tuple[str, int],
    namer: Namer,
) -> Reduction:
    """The sum over one part of the axis `name`. The weights gain an axis for the parts, to be packed part by part."""
    (part, count), position = parts, weights.indices.index(var(name))
    size = dict(reduction.axes)[name] // count
    shape = (*source.shape[:position], count, size, *source.shape[position + 1 :])
    cut = Buffer(namer(f"{source.name}_parts"), source.dtype, shape, constant=True)
    result.constants[cut] = Derived(source.name, lambda x: x.take(range(count * size), position).reshape(shape))
    values = {name: var(part) * size + var(name)}
    moved = scalar.substitute(weights, values)
    assert isinstance(moved, Load)
    element = cut.at(*moved.indices[:position], var(part), var(name), *moved.indices[position + 1 :])
    term = replaced(scalar.substitute(reduction.term, values), moved, element)
    return Reduction("add", tuple((x, size if x == name else n) for x, n in reduction.axes), term)


def _add_parts(result: Rewritten, parts: tuple[str, int], one: Reduction, along: str, namer: Namer) -> None:
    """In place of the last stage: one that sums each of the `parts`, and one that adds those up."""
    stage = result.stages.pop()
    formula, axes = stage.formula, (parts, *stage.formula.axes)
    shape, order = tuple(extent for _, extent in axes), sorted(range(len(axes)), key=lambda p: axes[p][0] == along)
    partial = Buffer(namer("partial_sums"), one.term.dtype, shape, Layout.ordered(shape, order))
    result.add(KernelStage(partial.name, partial.name, Formula.of(axes, one.result, one), feeds=True), partial)
    first, *others = (partial.at(n, *subscripts(formula.axes)) for n in range(parts[1]))
    total = replaced(formula.value, one.result, sum(others, first))
    result.stages.append(replace(stage, formula=replace(formula, value=total, reduction=None)))
