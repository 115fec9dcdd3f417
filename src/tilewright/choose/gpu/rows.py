"""Gives each row of a reduction a block, which also runs the later stages that work on that row alone.

A softmax, a normalization and a product of a matrix and a vector are then one launch each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from tilewright.choose.gpu.products import joined, weight_layouts
from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.names import Namer
from tilewright.core.scalar import Load
from tilewright.core.sizes import typical
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Directive
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.steps.binding import Bind
from tilewright.steps.gpu_threads import Launch, Spread
from tilewright.steps.ordering import Reorder
from tilewright.steps.scheduled import Scheduled
from tilewright.tree.launches.forms import MAX_THREADS, WARP, spacing
from tilewright.tree.nodes import BLOCKS, Assign, Loop
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import declarations, leaves

USUAL_THREADS = 256
ELEMENTS_OF_A_THREAD = 4

Rows = Mapping[str, tuple[str, ...]]
"""For each stage of a run, by its label: its loops that tell the rows apart."""


def rows_from(stages: Sequence[KernelStage]) -> Rows:
    """The run that starts with a reduction, whose results are the rows, and goes on while stages keep to those."""
    first = stages[0].formula
    rows = [(name, extent) for name, extent in first.axes if extent != 1]
    found, axes = {stages[0].label: tuple(name for name, _ in rows)}, dict[str, list[int]]()
    for stage in stages:
        formula = stage.formula
        if stage.label not in found:
            uses = {tuple(_name(x.indices[p]) for p in axes[x.buffer]) for x in stage.loads() if x.buffer in axes}
            own = uses.pop() if len(uses) == 1 else None
            if own is None or [dict(formula.axes).get(x) for x in own] != [extent for _, extent in rows]:
                break
            if len(set(own)) < len(own) or (
                formula.reduction and any(n != 1 and x not in own for x, n in formula.axes)
            ):
                break
            found[stage.label] = own
        stored = [_name(index) for index in formula.indices]
        if not set(found[stage.label]) <= set(stored):
            break
        axes[stage.output] = [stored.index(name) for name in found[stage.label]]
    return found


def _name(index: object) -> str:
    return (index.variable or "") if isinstance(index, Affine) else ""


def row_length(stage: KernelStage) -> int:
    reduction = stage.formula.reduction
    return math.prod(typical(extent) for _, extent in reduction.axes) if reduction else 1


def threads_for_row(length: int, rows: int, target: Target) -> int:
    """Blocks are larger where there are too few rows to give each multiprocessor one."""
    assert target.gpu
    most = USUAL_THREADS if rows >= target.gpu.multiprocessors else MAX_THREADS
    return min(max(1 << math.ceil(math.log2(max(length / ELEMENTS_OF_A_THREAD, 1))), WARP), most)


def in_rows(start: Scheduled, rows: Rows) -> Scheduled | None:
    stages = [stage for stage in start.kernel.stages if stage.label in rows]
    count = math.prod(typical(extent) for _, extent in stages[0].formula.axes)
    threads = threads_for_row(max(map(row_length, stages)), count, start.target)
    steps = [step for stage in stages for step in _stage_steps(start, stage, rows[stage.label], threads)]
    return start.attempt(*steps, Launch(tuple(rows)))


def _stage_steps(start: Scheduled, stage: KernelStage, rows: tuple[str, ...], threads: int) -> Iterator[Directive]:
    function, of = start.function, stage.label
    own = [(op, loops) for op, loops in leaves(function.body) if isinstance(op, Assign) and op.label == of]
    if not own:
        return
    statement, loops = max(own, key=lambda found: len(found[1]))
    outer, buffers = [loop.name for loop in own[-1][1]], declarations(function)
    ranges, fresh = ranges_inside(loops), Namer([*buffers, *(loop.name for loop in loops)])
    touched = [x for x in (statement.target, *scalar.loads(statement.value)) if x.indices]
    inner = _by_spacing([loop for loop in loops if loop.name not in rows], touched, start.kernel, ranges)
    steps: list[Directive] = []
    if stage.formula.reduction:
        steps += weight_layouts(touched, inner, buffers, True)
    across = [loop.name for loop in inner]
    wanted = [(list(rows), outer), (across, [x.name for x in loops[len(outer) :]])]
    for order, present in wanted if stage.formula.reduction else [([*rows, *across], outer)]:
        if order != present:
            steps.append(Reorder(tuple(order), of))
    steps += [Bind(name, BLOCKS, of) for name in rows]
    if inner:
        first = max((p for p, loop in enumerate(inner) if not loop.extent), default=0)
        name = joined(inner[first:], fresh, of, steps)
        steps.append(Spread(name, threads, of))
    yield from steps


def _by_spacing(
    loops: Sequence[Loop], touched: Sequence[Load], kernel: Kernel, ranges: Mapping[str, tuple[int, int]]
) -> list[Loop]:
    """The loop along which the elements lie closest comes last."""
    buffers = {name: buffer for name, buffer in kernel.buffers.items() if not buffer.constant}
    varying = [x for x in touched if x.buffer in buffers]
    return sorted(loops, key=lambda loop: -sum(spacing(x, buffers[x.buffer], loop.name, ranges) for x in varying))
