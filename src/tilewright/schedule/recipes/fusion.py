"""The recipe for several stages: they share their outer loops, so that what passes between them stays in cache."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.cost.nest import FORK_CYCLES
from tilewright.schedule.group import Group, Stage
from tilewright.schedule.loops import Parallel, Reorder, Split
from tilewright.schedule.recipes.anatomy import Machine, stride
from tilewright.schedule.recipes.operands import formula_ranges
from tilewright.schedule.steps import Step
from tilewright.schedule.storage import ComputeAt

PRODUCT_ROWS = 24
"""A block of a product needs about this many rows to fill a few register tiles."""


@dataclass(frozen=True, slots=True)
class Reach:
    """How far a block of `n` iterations of a shared loop reaches along one axis of an intermediate."""

    axis: int
    step: int = 1
    halo: int = 0

    def size(self, block: int) -> int:
        return (block - 1) * self.step + 1 + self.halo


@dataclass(frozen=True, slots=True)
class Sharing:
    loops: tuple[str, ...]
    """Of the last stage. The last of them runs over blocks."""
    block: int
    reaches: Mapping[str, Mapping[str, Reach]]
    """By loop, and then by intermediate."""
    parallel: str = ""


def reaches_of(group: Group, name: str) -> dict[str, Reach] | None:
    """None if a part of the last stage's loop `name` needs all of some intermediate, other than a staged operand."""
    found: dict[str, Reach] = {}
    whole: set[str] = set()
    local = {stage.output: stage for stage in group.stages[:-1]}
    for stage in reversed(group.stages):
        if stage is group.stages[-1]:
            own, reach = name, Reach(0)
        elif stage.output in whole or stage.output not in found:
            if not stage.feeds or any(load.buffer in local for load in stage.loads()):
                return None
            found.pop(stage.output, None)
            continue
        else:
            reach = found[stage.output]
            own = stage.formula.indices[reach.axis].variable or ""
            if not own:
                return None
        ranges = formula_ranges(stage.formula)
        for load in stage.loads():
            if load.buffer in local:
                moving = [(p, i) for p, i in enumerate(load.indices) if isinstance(i, Affine) and own in i.variables]
                step = moving[0][1].coefficient(own) if len(moving) == 1 and not scalar.children(load) else None
                others = moving[0][1].terms if step else ()
                if not step or step < 0 or not all(isinstance(atom, str) for atom, _ in others):
                    whole.add(load.buffer)
                    continue
                halo = sum(abs(c) * ranges[str(atom)][1] for atom, c in others if atom != own)
                new = Reach(moving[0][0], reach.step * step, reach.halo * step + halo)
                if found.setdefault(load.buffer, new) != new:
                    whole.add(load.buffer)
    return found


def intermediate_bytes(group: Group, sharing: Sharing) -> int:
    total = 0
    for buffer in group.intermediates:
        shape = list(buffer.shape)
        for loop in sharing.loops:
            if reach := sharing.reaches[loop].get(buffer.name):
                shape[reach.axis] = min(
                    shape[reach.axis], reach.size(sharing.block if loop == sharing.loops[-1] else 1)
                )
        total += math.prod(shape) * buffer.dtype.size
    return total


def _has_product(stage: Stage) -> bool:
    return stage.op is not None and type(stage.op).__name__ in ("Contract", "Conv", "Pool")


def choose_sharing(group: Group, machine: Machine, work: float) -> Sharing:
    """Cuts the shared loops, outermost first, until the intermediates fit. `work` is roughly the group's cycles."""
    last = group.stages[-1]
    output, ranges = group.buffers[last.output], formula_ranges(last.formula)
    strides = {
        x: stride(output.at(*last.formula.indices), output, x, ranges) or 0 for x, n in last.formula.axes if n > 1
    }
    reaches = {name: found for name in strides if (found := reaches_of(group, name)) is not None}
    # Loops that cut the staged operands too go outside, so that those are staged once for all that is inside.
    loops = sorted(reaches, key=lambda name: (strides[name] == 1, -len(reaches[name]), -strides[name]))
    extents = dict(last.formula.axes)
    halos = any(reach.halo for found in reaches.values() for reach in found.values())
    heavy = any(map(_has_product, group.stages))
    budget = machine.private_cache(inner=not halos) // 2
    # Rows that several stages read should still be in cache for the last of them.
    streamed = 0 if heavy else 2 * output.bytes
    threaded = machine.threads > 1 and work > 4 * FORK_CYCLES
    sharing = Sharing((), 1, reaches)
    for depth, name in enumerate(loops, 1):
        unit = machine.lanes(output.dtype) if strides[name] == 1 else 1
        least = 4 * unit if unit > 1 else 2 if halos else PRODUCT_ROWS if heavy and depth == len(loops) else 1
        outer_tasks = math.prod(extents[x] for x in loops[: depth - 1])
        whole = Sharing(tuple(loops[:depth]), extents[name], reaches)
        for size in range(extents[name], 0, -1):
            candidate = Sharing(whole.loops, size, reaches)
            blocks = math.ceil(extents[name] / size)
            fits = intermediate_bytes(group, candidate) + streamed / outer_tasks / blocks <= budget
            balanced = not threaded or outer_tasks > 1 or blocks % machine.threads == 0
            if size % unit == 0 and ((fits and balanced) or size <= least):
                sharing = Sharing(
                    whole.loops, _even(extents[name], size, unit, machine.threads if threaded else 1), reaches
                )
                break
        else:
            sharing = whole
        if sharing.block > 1:
            break
    trips = {x: math.ceil(extents[x] / (sharing.block if x == sharing.loops[-1] else 1)) for x in sharing.loops}
    if not threaded or max(trips.values(), default=1) == 1:
        return sharing
    waste = {name: round(math.ceil(n / machine.threads) * machine.threads / n, 1) for name, n in trips.items()}
    return Sharing(sharing.loops, sharing.block, reaches, min(waste, key=waste.__getitem__))


def _even(extent: int, size: int, unit: int, threads: int) -> int:
    """A block size near `size` that divides the extent, if there is one."""
    near = (x for x in range(size, 2 * size // 3 - 1, -1) if x and x % unit == 0 and extent % x == 0)
    return min(near, key=lambda x: extent // x % threads != 0, default=size)


def sharing_steps(group: Group, sharing: Sharing) -> list[Step]:
    last = group.stages[-1]
    extents, names = dict(last.formula.axes), {name: name for name in sharing.loops}
    steps: list[Step] = []
    if sharing.loops and sharing.block > 1:
        blocked = sharing.loops[-1]
        if sharing.block < extents[blocked]:
            names[blocked] = f"{blocked}s"
            steps.append(Split(blocked, sharing.block, names[blocked], blocked, last.label))
        else:
            del names[blocked]
    if not names:
        return []
    rest = [name for name, extent in last.formula.axes if extent > 1 and name not in names.values()]
    steps.append(Reorder((*names.values(), *rest), last.label))
    for stage in reversed(group.stages[:-1]):
        cutting = [name for name in names if stage.output in sharing.reaches[name]]
        steps += [ComputeAt(stage.output, names[name], last.label) for name in cutting[-1:]]
    return steps + [Parallel(names[name], last.label) for name in names if name == sharing.parallel]
