"""Chooses the axis that a reduction's vectors run along, and the rewrites that make its operands suit that axis."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.dtypes import DType
from tilewright.core.intervals import interval
from tilewright.core.names import Namer
from tilewright.core.sizes import bound, is_fixed, symbols_of
from tilewright.hardware.instructions import offered
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.kernel.reads import Read, axis_along, is_padding, reads_of
from tilewright.rewrite.dot_products import GroupProducts
from tilewright.rewrite.operands import CopyOperand
from tilewright.rewrite.partial_sums import SplitSum
from tilewright.steps.scheduled import Scheduled
from tilewright.tree.formula import Formula
from tilewright.tree.nodes import Buffer, may_reorder
from tilewright.tree.regions import stride

HORIZONTAL = "<reduction>"
"""In place of an axis: the vectors run along the reduction. The empty name stands for no vectors."""

WASTE = 1.2
"""An axis whose instructions are within this factor of the least possible needs no rival."""
RIVAL_FACTOR = 4
MAX_PARTS = 8
LEAST_COPIED_REUSE = 4
MIN_PANEL_REUSE = 8
"""With fewer results for each weight, a panel is read only once, and need not stay in cache."""


def _reuse(read: Read, formula: Formula) -> float:
    """How many times the term reads each element."""
    ranges = formula.ranges
    box = (high - low + 1 for low, high in (interval(i, ranges) for i in read.load.indices if isinstance(i, Affine)))
    return math.prod(high + 1 for _, high in ranges.values()) / max(1, math.prod(box))


def _gathers(read: Read, name: str, formula: Formula, buffers: Mapping[str, Buffer]) -> bool:
    if read.guard and name in scalar.variables(read.guard):
        return True
    if buffers[read.load.buffer].constant and axis_along(read, name) is not None:
        return False
    return stride(read.load, buffers[read.load.buffer], name, formula.ranges) not in (0, 1)


def vector_axis(stage: KernelStage, buffers: Mapping[str, Buffer], machine: Machine, reassociate: bool) -> str:
    """The axis with the fewest instructions for each result."""
    costs = _instructions(stage, buffers, machine, reassociate)
    return min(costs, key=costs.__getitem__)


def rival_axes(kernel: Kernel, machine: Machine) -> list[str]:
    """Other axes for the vectors of a kernel's only reduction, where the first choice wastes lanes or moves them apart.

    Counting instructions cannot tell which is best then. A loop of the reduction stands for a partial sum in each lane.
    """
    stage, buffers, reassociate = kernel.stages[-1], kernel.buffers, may_reorder(kernel.float_mode)
    formula, reduction = stage.formula, stage.formula.reduction
    if len(kernel.stages) > 1 or not reduction or not reduction.term.dtype.is_float:
        return []
    if not is_fixed(extent for _, extent in formula.all_axes):
        return []
    lanes, costs = machine.lanes(reduction.term.dtype), _instructions(stage, buffers, machine, reassociate)
    best, *others = sorted(costs, key=costs.__getitem__)
    ideal = (math.prod(extent for _, extent in reduction.axes) + 1) / lanes
    scatters = stride(buffers[stage.output].at(*formula.indices), buffers[stage.output], best, formula.ranges) != 1
    moves = scatters or any(_gathers(read, best, formula, buffers) for read in reads_of(reduction.term))
    if costs[best] <= WASTE * ideal and not moves:
        return []
    rivals = [name for name in others if name and costs[name] <= RIVAL_FACTOR * costs[best]][:2]
    data = [read.load for read in reads_of(reduction.term) if read.load.buffer not in kernel.constants]
    if reassociate and reduction.combiner == "add" and len(data) == 1:
        whole = (name for name, extent in reduction.axes if extent % lanes == 0)
        rivals += [name for name in whole if stride(data[0], buffers[data[0].buffer], name, formula.ranges) == 1]
    return rivals


def _instructions(
    stage: KernelStage, buffers: Mapping[str, Buffer], machine: Machine, reassociate: bool
) -> dict[str, float]:
    """Roughly, the instructions for each result, by the axis that the vectors run along."""
    formula, reduction = stage.formula, stage.formula.reduction
    assert reduction
    dtype, ranges, reads = reduction.term.dtype, formula.ranges, reads_of(reduction.term)
    if dtype is DType.BOOL:
        return {"": 0}
    lanes, depth = machine.lanes(dtype), math.prod(bound(extent) for _, extent in reduction.axes)
    target = buffers[stage.output].at(*formula.indices)
    costs = {"": 4.0 * depth + 2}
    for name, extent in formula.extents.items():
        if extent > 1:
            step = 1.0
            for read in reads:
                if _gathers(read, name, formula, buffers):
                    step += 2 * lanes / (max(1, _reuse(read, formula)) if axis_along(read, name) is not None else 1)
            scattered = stride(target, buffers[stage.output], name, ranges) != 1
            costs[name] = (depth * step + 1) * math.ceil(extent / lanes) / extent + 2 * scattered
    if lanes > 1 and (reassociate or not dtype.is_float or reduction.combiner in ("min", "max")):
        for name, extent in ((name, bound(extent)) for name, extent in reduction.axes):
            steps = {stride(read.load, buffers[read.load.buffer], name, ranges) for read in reads}
            if extent > 1 and steps <= {0, 1} and 1 in steps and not any(read.guard for read in reads):
                cost = len(reads) * math.ceil(extent / lanes) * depth / extent + 8
                costs[HORIZONTAL] = min(cost, costs.get(HORIZONTAL, cost))
    return costs


def with_dot_product(scheduled: Scheduled, stage: KernelStage, along: str) -> tuple[Scheduled, GroupProducts] | None:
    """Groups the stage's sum for the first dot product of the target that fits. `along` is the plain vectors' axis."""
    assert stage.formula.reduction
    constants = scheduled.kernel.constants
    own = [scalar.variables(x) for x in scalar.loads(stage.formula.reduction.term) if x.buffer in constants]
    by_weights = [
        name for name, extent in stage.formula.extents.items() if extent > 1 and any(name in names for names in own)
    ]
    for dot in offered(scheduled.target.vector.instructions, "dot"):
        # Scalar accumulators have no lanes to fill, and Hexagon's plain vectors are slow: both want the weights' axis.
        for name in [*by_weights, along] if dot.scalar_registers or dot.aligned else [along]:
            step = GroupProducts(dot.name, name, stage.label)
            if grouped := scheduled.attempt(step):
                return grouped, step
    return None


def operand_copies(kernel: Kernel, stage: KernelStage, along: str, machine: Machine) -> list[CopyOperand]:
    """Copies the operands for which an inner loop would otherwise test a bound, or gather its vector."""
    formula, buffers, namer, steps = stage.formula, kernel.buffers, Namer(kernel.buffers), []
    assert formula.reduction
    # On a scalar core a padded copy is worth its RAM only if whole rows are copied at once.
    copies_fast = machine.lanes(formula.reduction.term.dtype) > 1 or offered(machine.target.vector.instructions, "pad")
    may_pad = not kernel.low_memory and bool(machine.target.caches or copies_fast)
    # A guarded vector shares no packet of a VLIW core, so there a padded line buffer is worth its few rows.
    may_pad = may_pad or (kernel.low_memory == 1 and machine.is_vliw)
    left: Counter[str] = Counter()
    for read in reads_of(formula.reduction.term) if along not in ("", HORIZONTAL) else ():
        source, innermost = buffers[read.load.buffer], axis_along(read, along)
        transposes = innermost is not None and _gathers(read, along, formula, buffers) and _reuse(read, formula) > 2
        # A guard costs little on a whole vector, and much on each scalar that is broadcast.
        broadcast = along not in scalar.variables(read.load)
        # Padding with a zero point cannot be skipped, so its guard would stay in the innermost loop.
        counted = formula.reduction.combiner == "add" and read.fill and read.fill.value
        # A guard on the lanes would have each vector gathered.
        on_lanes = read.guard and along in scalar.variables(read.guard)
        # With run-time sizes, no tile is known to be free of padding.
        is_sized = read.guard and symbols_of(read.guard.constraints) and _reuse(read, formula) > LEAST_COPIED_REUSE
        pays = transposes or (read.guard and (broadcast or ((counted or on_lanes or is_sized) and may_pad)))
        if pays and read.is_linear and is_padding(read, source, formula):
            name = namer("padded" if read.guard else f"{source.name}_transposed")
            steps.append(CopyOperand(source.name, name, stage.label, innermost, left[source.name]))
        else:
            left[source.name] += 1
    return steps


def deep_sum_parts(kernel: Kernel, stage: KernelStage, along: str, machine: Machine) -> SplitSum | None:
    """Cuts a float sum whose panel of weights, with the next one that is prefetched, would crowd the cache."""
    formula, reduction = stage.formula, stage.formula.reduction
    assert reduction
    dtype, extents = reduction.term.dtype, formula.extents
    constants = [load for load in scalar.loads(reduction.term) if load.buffer in kernel.constants]
    if any(kernel.buffers[load.buffer].is_blocked for load in constants):
        return None  # Other layers read these weights as they are stored.
    if not dtype.is_float or len(constants) != 1 or along not in extents or not is_fixed(n for _, n in reduction.axes):
        return None
    used = scalar.variables(constants[0])
    # The narrowest panel whose tiles keep the multipliers busy.
    width = machine.lanes(dtype) * (3 if machine.target.vector.registers >= 32 else 2)
    panel = width * math.prod(extent for _, extent in reduction.axes) * dtype.size
    reuse = math.prod(extent for name, extent in extents.items() if name not in used)
    if along not in used or reuse < MIN_PANEL_REUSE or extents[along] <= width or machine.holds_two_panels(panel):
        return None
    most = min(MAX_PARTS, machine.private_cache() // (math.prod(extents.values()) * dtype.size))
    counts = [count for count in range(2, most + 1) if machine.holds_two_panels(panel // count)]
    longest, depth = max(reduction.axes, key=lambda pair: pair[1])
    # After a cut between whole axes, the order of the weights would follow each target's order of loops.
    whole = [] if machine.panel else [pair for pair in reduction.axes if pair[1] in counts]
    cuts = [*whole, *((longest, n) for n in counts if depth % n == 0)]
    return SplitSum(*cuts[0], along, stage.label) if cuts else None
