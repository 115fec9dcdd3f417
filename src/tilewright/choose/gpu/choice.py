"""Chooses each stage's schedule for a GPU: a tiled product, a block for each row, or a thread for each result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.choose.candidate import Candidate
from tilewright.choose.gpu.products import Matrices, find_product, tile_product, tiles_for, weight_layouts
from tilewright.choose.gpu.rows import in_rows, row_length, rows_from
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Cast, Load
from tilewright.cost.gpu import LaunchWork, launch_cost
from tilewright.cost.model import cost
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Directive
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.rewrite.operands import Inline
from tilewright.rewrite.partial_sums import SplitSum
from tilewright.steps.gpu_threads import Grid
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.step import labels
from tilewright.tree.launches.forms import WARP
from tilewright.tree.nodes import Assign, Node, Scope
from tilewright.tree.traversal import declarations, leaves, map_children

PARTS = (2, 3, 4, 6, 8, 12, 16)
LEAST_PART = 32
"""The fewest elements of its last loop that a part of a sum has."""
CLOSE = 1.1
"""Tiles whose estimates are within this of each other are built, and compared by `cost`."""
LARGE_CYCLES = 20_000


def choose_for_gpu(kernel: Kernel, machine: Machine) -> Candidate:
    scheduled = Scheduled(kernel, machine.target)
    if not kernel.stages:
        return Candidate(scheduled.then(Grid()))
    scheduled = _with_parts(_with_halves(scheduled))
    stages, present = list(scheduled.kernel.stages), labels(scheduled.function.body)
    products = {x.label: find_product(scheduled.function, x.label, machine.target) for x in stages}
    while stages:
        stage, done = stages[0], 1
        if (product := products[stage.label]) and (tiled := best_product(scheduled, product)):
            scheduled = tiled
        elif stage.label in present:
            others = next((p for p, x in enumerate(stages) if p and products[x.label]), len(stages))
            scheduled, done = _without_tiles(scheduled, stages[:others])
        stages = stages[done:]
    return Candidate(scheduled)


def best_product(start: Scheduled, product: Matrices) -> Scheduled | None:
    ranked = tiles_for(product, start.target)
    close = [tile for cycles, tile in ranked[:2] if LARGE_CYCLES < cycles <= CLOSE * ranked[0][0]]
    built = [x for tile in close or [tile for _, tile in ranked[:1]] if (x := tile_product(start, product, tile))]
    return cheapest(start, built, [product.label]) if built else None


def cheapest(start: Scheduled, candidates: Sequence[Scheduled], statements: Sequence[str]) -> Scheduled:
    """By the cost of these statements of `start`, and of any that a candidate has added."""
    others = labels(start.function.body) - set(statements)

    def pruned(node: Node) -> Node:
        if isinstance(node, Scope):
            node = replace(node, children=tuple(x for x in node.children if labels(x) - others))
        return map_children(node, pruned)

    def cycles(scheduled: Scheduled) -> int:
        return cost(replace(scheduled.function, body=pruned(scheduled.function.body)), Machine(start.target)).cycles

    return min(candidates, key=cycles) if len(candidates) > 1 else candidates[0]


def _without_tiles(start: Scheduled, stages: Sequence[KernelStage]) -> tuple[Scheduled, int]:
    """Schedules the first stage, and any that can join it. Also gives how many that makes."""
    rows = rows_from(stages) if stages[0].formula.reduction else {}
    is_worthwhile = len(rows) > 1 or row_length(stages[0]) >= WARP
    together = in_rows(start, rows) if is_worthwhile else None
    run, apart, present = stages[: len(rows) if together else 1], start, labels(start.function.body)
    for stage in (x for x in run if x.label in present):
        apart = apart.then(*_for_neighbours(apart, stage), Grid(of=stage.label))
    return cheapest(start, [apart, *([together] if together else [])], [x.label for x in run]), len(run)


def _for_neighbours(scheduled: Scheduled, stage: KernelStage) -> Iterator[Directive]:
    """Stores the constants of a sum so that neighbouring threads, each with a result, read neighbouring elements."""
    own = [
        (op, loops)
        for op, loops in leaves(scheduled.function.body)
        if isinstance(op, Assign) and op.label == stage.label
    ]
    if len(own) == 3:
        loads = [x for x in stage.loads() if x.indices]
        yield from weight_layouts(loads, own[1][1][len(own[0][1]) :], declarations(scheduled.function), False)


def _with_halves(scheduled: Scheduled) -> Scheduled:
    """Widens float16 where it is read, and does not store it again in float32."""
    for stage in scheduled.kernel.stages[:-1]:
        match stage.formula.value:
            case Cast(Load(dtype=DType.F16), DType.F32) if not stage.formula.reduction:
                scheduled = scheduled.attempt(Inline(stage.output)) or scheduled
    return scheduled


def _with_parts(scheduled: Scheduled) -> Scheduled:
    """Cuts the sum of a product that has too few results to fill the device, so that more blocks share it."""
    kernel, target = scheduled.kernel, scheduled.target
    product = find_product(scheduled.function, kernel.stages[0].label, target) if len(kernel.stages) == 1 else None
    if product is None or not (last := product.depth[-1]).extent:
        return scheduled
    counts = [n for n in (1, *PARTS) if n == 1 or (last.extent % (n * LEAST_PART) == 0 and last.extent > n)]
    estimates = {
        n: ranked[0][0] + _adding(product, n, target) for n in counts if (ranked := tiles_for(product, target, n))
    }
    parts = min(estimates, key=estimates.__getitem__, default=1)
    cut = scheduled.attempt(SplitSum(last.name, parts, product.columns[-1].name, product.label)) if parts > 1 else None
    return cut or scheduled


def _adding(product: Matrices, parts: int, target: Target) -> float:
    """The cycles of the launch that adds the parts up."""
    results = math.prod(product.sizes[:3])
    work = LaunchWork(
        math.ceil(results / 128), 128, 32, 0, sector_bytes=results * (parts + 1) * 4, round_trips=parts / 4
    )
    return launch_cost(work, target).cycles if parts > 1 else 0
