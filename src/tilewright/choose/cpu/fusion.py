"""The recipe for several stages: they share their outer loops, so that what passes between them stays small.

Stages whose windows overlap along the rows of an image slide down it together, through line buffers. Others run block
by block, and compute again what neighbouring blocks share.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.sizes import is_fixed, largest_shape, usual
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Kernel
from tilewright.steps.binding import Parallel
from tilewright.steps.loops import Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.sliding import Slide
from tilewright.steps.step import Step
from tilewright.steps.storage import ComputeAt
from tilewright.tree.layout import axis
from tilewright.tree.regions import stride

PRODUCT_ROWS = 24
"""A block of a product needs about this many rows to fill a few register tiles."""
LOW_MEMORY_ROWS = 4
LEAST_SLIDE = 16
"""Threads take turns at blocks of a run-time number of rows. A shorter block would mostly compute its halo."""
CHANNELS = ("g", "k", "c")
"""What convolutions and pools call their loops over channels."""


@dataclass(frozen=True, slots=True)
class BlockReach:
    """How far a block of iterations of a shared loop reaches along one axis of an intermediate."""

    axis: int
    step: int = 1
    halo: int = 0
    window: int = 1
    """The rows that its readers need at once, when all slide by one iteration."""

    def size(self, block: int) -> int:
        return (block - 1) * self.step + 1 + self.halo


@dataclass(frozen=True, slots=True)
class Sharing:
    loops: tuple[str, ...]
    """The loops of the last stage that all stages share. The last of them runs over blocks."""
    block: int
    reaches: Mapping[str, Mapping[str, BlockReach]]
    """The reach of each of those loops in each intermediate."""
    parallel: str = ""
    slides: bool = False
    """Whether each block is run one iteration at a time, through line buffers."""


def reaches_of(kernel: Kernel, name: str) -> dict[str, BlockReach] | None:
    """None if a part of the last stage's loop `name` needs all of some intermediate, other than a staged operand."""
    found: dict[str, BlockReach] = {}
    whole: set[str] = set()
    local = {stage.output: stage for stage in kernel.stages[:-1]}
    for stage in reversed(kernel.stages):
        if stage is kernel.stages[-1]:
            own, reach = name, BlockReach(0)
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
        ranges = stage.formula.ranges
        for load in (load for load in stage.loads() if load.buffer in local):
            moving = [(p, i) for p, i in enumerate(load.indices) if isinstance(i, Affine) and own in i.variables]
            step = moving[0][1].coefficient(own) if len(moving) == 1 and not scalar.children(load) else None
            terms = moving[0][1].terms if step else ()
            if not step or step < 0 or not all(isinstance(atom, str) for atom, _ in terms):
                whole.add(load.buffer)
                continue
            halo = sum(abs(c) * ranges[str(atom)][1] for atom, c in terms if atom != own)
            new = BlockReach(
                moving[0][0], reach.step * step, reach.halo * step + halo, (reach.step - 1) * step + halo + 1
            )
            old = found.get(load.buffer, new)
            if (old.axis, old.step) != (new.axis, new.step):
                whole.add(load.buffer)
            # Readers that lag behind each other, as around a residual, keep the rows between them.
            window = max(old.window, new.window) + abs(old.halo - new.halo)
            found[load.buffer] = replace(new, halo=max(old.halo, new.halo), window=window)
    return found


def intermediate_bytes(kernel: Kernel, sharing: Sharing) -> int:
    """For one thread."""
    total = 0
    for buffer in kernel.intermediates:
        shape = list(largest_shape(buffer.shape))
        for loop in sharing.loops:
            if reach := sharing.reaches[loop].get(buffer.name):
                last = loop == sharing.loops[-1]
                size = reach.window if last and sharing.slides else reach.size(sharing.block if last else 1)
                shape[reach.axis] = min(shape[reach.axis], size)
        total += math.prod(shape) * buffer.dtype.size
    return total


def choose_sharing(kernel: Kernel, machine: Machine, work: float) -> Sharing:
    """Cuts the shared loops, outermost first, until the intermediates fit. `work` is roughly the kernel's cycles."""
    last = kernel.stages[-1]
    output, ranges, extents = kernel.buffers[last.output], last.formula.ranges, last.formula.extents
    strides = {x: stride(output.at(*last.formula.indices), output, x, ranges) or 0 for x in extents if extents[x] > 1}
    reaches = {name: found for name in strides if (found := reaches_of(kernel, name)) is not None}
    # Loops that cut the staged operands too go outside, so that those are staged once for all that is inside.
    loops = sorted(reaches, key=lambda name: (strides[name] == 1, -len(reaches[name]), -strides[name]))
    loops.sort(key=lambda name: _runs_along(kernel, reaches[name]))
    threads = machine.threads if work > 4 * machine.target.fork else 1
    if any(isinstance(stage.op, Conv | Pool) for stage in kernel.stages):
        loops = [name for name in loops if name not in CHANNELS] or loops
    rows = next((name for name in loops if any(reach.halo for reach in reaches[name].values())), "")
    # Sliding takes one row at a time, so there must be a row to fill register tiles with.
    wide = rows and any(name not in CHANNELS and step < strides[rows] for name, step in strides.items())
    if wide and len(reaches[rows]) == len(kernel.intermediates):
        outer = tuple(loops[: loops.index(rows)])
        actual = dict(last.formula.axes)
        chunks = 1 if any(actual[name] % threads == 0 for name in outer) else threads
        block = math.ceil(extents[rows] / chunks)
        if chunks > 1 and not is_fixed([actual[rows]]):
            block = min(block, max(usual(actual[rows]) // (2 * chunks), LEAST_SLIDE))
        sharing = Sharing((*outer, rows), block, reaches, slides=block > 1)
    else:
        sharing = _blocks(kernel, machine, Sharing((), 1, reaches), loops, strides, threads)
    extents = {name: usual(extent) for name, extent in last.formula.axes}
    trips = {x: math.ceil(extents[x] / (sharing.block if x == sharing.loops[-1] else 1)) for x in sharing.loops}
    waste = {name: round(math.ceil(n / threads) * threads / n, 1) for name, n in trips.items() if n > 1}
    return replace(sharing, parallel=min(waste, key=waste.__getitem__, default="")) if threads > 1 else sharing


def _blocks(
    kernel: Kernel, machine: Machine, sharing: Sharing, loops: list[str], strides: Mapping[str, int], threads: int
) -> Sharing:
    last = kernel.stages[-1]
    output, extents = kernel.buffers[last.output], last.formula.extents
    windows = any(isinstance(stage.op, Conv | Pool) for stage in kernel.stages)
    heavy = windows or any(isinstance(stage.op, Contract) for stage in kernel.stages)
    budget = 0 if kernel.low_memory else machine.private_cache(inner=not windows) // 2
    # Rows that several stages read should still be in cache for the last of them.
    streamed = 0 if heavy else 2 * output.bytes
    for depth, name in enumerate(loops, 1):
        unit = machine.lanes(output.dtype) if strides[name] == 1 else 1
        least = 4 * unit if unit > 1 else PRODUCT_ROWS if heavy and depth == len(loops) else 1
        if _runs_along(kernel, sharing.reaches[name]):
            unit = least = 2 * machine.lanes(output.dtype)
        least = min(least, max(unit, LOW_MEMORY_ROWS)) if kernel.low_memory else least
        outer_tasks = math.prod(extents[x] for x in loops[: depth - 1])
        sharing = replace(sharing, loops=tuple(loops[:depth]), block=extents[name])
        counts = range(1, extents[name] + 1)
        for size in dict.fromkeys(math.ceil(extents[name] / count / unit) * unit for count in counts):
            blocks = math.ceil(extents[name] / size)
            fits = intermediate_bytes(kernel, replace(sharing, block=size)) + streamed / outer_tasks / blocks <= budget
            if (fits and (outer_tasks > 1 or blocks % threads == 0)) or size <= least:
                size = max(size, least) if not fits else size
                sharing = replace(sharing, block=min(extents[name], _even(extents[name], size, unit, threads)))
                break
        if sharing.block > 1:
            break
    return sharing


def _runs_along(kernel: Kernel, reaches: Mapping[str, BlockReach]) -> bool:
    """Whether the first stage is a product whose results are contiguous along the shared loop."""
    first = next(stage for stage in kernel.stages if not stage.feeds)
    if not isinstance(first.op, Contract) or not (reach := reaches.get(first.output)):
        return False
    return kernel.buffers[first.output].stored.indices[-1] == axis(reach.axis)


def _even(extent: int, size: int, unit: int, threads: int) -> int:
    """A block size near `size` that divides the extent, if there is one, and best in whole register tiles."""
    near = (x for x in range(size, 2 * size // 3 - 1, -1) if x and x % unit == 0 and extent % x == 0)
    return min(
        near, key=lambda x: (x % 4 != 0, extent // x % threads != 0), default=size if size < 8 else size // 4 * 4
    )


def sharing_steps(kernel: Kernel, sharing: Sharing) -> list[Step]:
    last = kernel.stages[-1]
    extents, names = last.formula.extents, {name: name for name in sharing.loops}
    blocked = sharing.loops[-1] if sharing.loops else ""
    steps: list[Step] = []
    if blocked and (sharing.block > 1 or sharing.slides):
        if sharing.block < extents[blocked]:
            names[blocked] = f"{blocked}s"
            steps.append(Split(blocked, sharing.block, names[blocked], blocked, last.label))
        else:
            del names[blocked]
    if not names and not sharing.slides:
        return []
    rest = [name for name, extent in last.formula.axes if extent != 1 and name not in names.values()]
    steps.append(Reorder((*names.values(), *sorted(rest, key=lambda name: name != blocked)), last.label))
    for stage in reversed(kernel.stages[:-1]):
        cutting = [name for name in names if stage.output in sharing.reaches[name]]
        steps += [ComputeAt(stage.output, names[name], last.label) for name in cutting[-1:]]
    steps += [Parallel(names[name], last.label) for name in names if name == sharing.parallel]
    if sharing.slides:
        steps.append(Split(blocked, 1, "row", blocked, last.label))
        steps.append(Slide(tuple(stage.output for stage in kernel.stages[:-1]), "row", last.label))
    return steps
