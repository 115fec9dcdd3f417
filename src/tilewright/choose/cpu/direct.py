"""Schedules a kernel as its formulas stand: prepare the operands, share the outer loops, then tile each stage."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.choose.candidate import Candidate, Variant
from tilewright.choose.cpu.attention import in_one_pass
from tilewright.choose.cpu.fusion import choose_sharing, intermediate_bytes, sharing_steps
from tilewright.choose.cpu.horizontal import schedule_horizontal
from tilewright.choose.cpu.operands import HORIZONTAL, deep_sum_parts, operand_copies, vector_axis, with_dot_product
from tilewright.choose.cpu.pointwise import schedule_pointwise
from tilewright.choose.cpu.register_tile import schedule_tiled
from tilewright.choose.cpu.roles import LoopRoles, classify
from tilewright.choose.cpu.tiling import follows_size, is_long_history
from tilewright.choose.cpu.transposes import scatters_bytes
from tilewright.core import scalar
from tilewright.core.sizes import typical
from tilewright.hardware.instructions import offered
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Kernel
from tilewright.rewrite.input_sums import GROUP
from tilewright.rewrite.operands import TransposeOutput
from tilewright.rewrite.partial_sums import SplitSum
from tilewright.rewrite.pixels import JoinPixels
from tilewright.steps.binding import Tensorize, Unroll
from tilewright.steps.hoist_sum import HoistSum
from tilewright.steps.loops import Split
from tilewright.steps.prefetch import LONGEST_BLOCK
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.step import Simplify, Step, fresh_name, labels
from tilewright.tree.nodes import CORES, LANES, Assign, Function, Tile, may_reorder
from tilewright.tree.traversal import leaves, walk

UNROLLED_TAPS = 49
LEAST_BLOCK = 8
"""Entries of a cache. With fewer, adding up the blocks' sums would take much of the time."""


class Vectors(NamedTuple):
    """How a reduction uses the vector unit."""

    along: str = ""
    instruction: str = ""


def with_operands(start: Scheduled, machine: Machine, axis: str = "") -> tuple[Scheduled, dict[str, Vectors]]:
    """Applies the rewrites that suit each reduction. Also gives each one's vectors, by its label.

    `axis` overrules the choice of the loop that the vectors run along.
    """
    kernel, scheduled, vectors = start.kernel, start, {}
    reassociate = may_reorder(kernel.float_mode)
    may_split = len(kernel.stages) == 1 and machine.target.caches and not kernel.low_memory
    for stage in kernel.stages:
        if not stage.formula.reduction:
            continue
        # The vectors' axis and the parts of a sum decide how weights are stored, so a library's targets share them.
        has_weights = any(x.buffer in kernel.constants for x in scalar.loads(stage.formula.reduction.term))
        deciding = replace(machine, target=machine.lead) if machine.lead and has_weights else machine
        along, label = axis or vector_axis(stage, kernel.buffers, deciding, reassociate), stage.label
        if grouped := with_dot_product(scheduled, stage, along):
            scheduled, vectors[label] = grouped[0], Vectors(grouped[1].loop, grouped[1].instruction)
            continue
        scheduled = scheduled.then(*operand_copies(scheduled.kernel, stage, along, machine))
        parts = may_split and deep_sum_parts(scheduled.kernel, scheduled.kernel.stages[-1], along, deciding)
        if parts and (split := scheduled.attempt(parts)):
            scheduled, label = split, split.kernel.stages[-2].label
        vectors[label] = Vectors(along)
    return scheduled, vectors


def _work(kernel: Kernel, machine: Machine) -> float:
    """Roughly, the cycles of all stages on one thread."""
    total = 0.0
    for formula in (stage.formula for stage in kernel.stages):
        each = formula.reduction.term if formula.reduction else formula.value
        points = math.prod(typical(extent) for _, extent in formula.all_axes)
        total += points * max(1, scalar.instruction_count(each)) / machine.lanes(each.dtype)
    return total / machine.target.vector.multiply_adds


def _is_threaded(function: Function, label: str) -> bool:
    tiles = (node for node in walk(function.body) if isinstance(node, Tile))
    return any(any(loop.binding == CORES for loop in tile.loops) and label in labels(tile) for tile in tiles)


def _is_fused(kernel: Kernel) -> bool:
    """Whether the stages share their outer loops. Otherwise an operand's copy goes with its reader's blocks."""
    counted = [stage for stage in kernel.stages if kernel.low_memory or not stage.feeds]
    return len(counted) > 1 and len(kernel.intermediates) == len(kernel.stages) - 1


def least_scratch(kernel: Kernel, machine: Machine) -> float:
    """The working memory that a `low_memory` kernel gets, found without building its tree.

    It is infinite if the stages cannot be fused.
    """
    kernel = with_operands(Scheduled(kernel, machine.target), machine)[0].kernel
    if not _is_fused(kernel):
        return math.inf if kernel.intermediates else 0
    sharing = choose_sharing(kernel, machine, _work(kernel, machine))
    return intermediate_bytes(kernel, sharing) * (machine.threads if sharing.parallel else 1)


def schedule_direct(start: Scheduled, machine: Machine, variant: Variant | None = None, axis: str = "") -> Candidate:
    """`axis` is one of `rival_axes`, in place of the usual choice."""
    last = start.kernel.stages[-1]
    if last.formula.reduction and axis in dict(last.formula.reduction.axes):
        lanes = (machine.lead or machine.target).vector.lanes(last.formula.reduction.term.dtype)
        if split := start.attempt(SplitSum(axis, lanes, of=last.label)):
            start, axis = split, split.kernel.stages[0].formula.axes[0][0]
        else:
            axis = ""
    scheduled, vectors = with_operands(start, machine, axis)
    label = last.label
    if label in vectors and scatters_bytes(start.kernel, vectors[label].along, machine):
        scheduled, vectors = with_operands(start.then(TransposeOutput(vectors[label].along, label)), machine, axis)
    cycles = 0.0
    if fused := _is_fused(scheduled.kernel):
        scheduled, cycles = _with_shared_loops(scheduled, machine)
        scheduled = in_one_pass(scheduled, machine)
    elif machine.target.caches:
        scheduled = scheduled.attempt(JoinPixels()) or scheduled
    added = sorted(labels(scheduled.function.body) - {stage.label for stage in scheduled.kernel.stages})
    found = schedule_stages(Candidate(scheduled, cycles), machine, vectors, fused, variant)
    found = _with_added_nests(found, machine, added)
    return replace(found, cycles=math.hypot(found.cycles, _streaming_cycles(start.kernel, machine))) if fused else found


def _streaming_cycles(kernel: Kernel, machine: Machine) -> float:
    """The time for the tensors that come from main memory. Each stage's own estimate sees only one block of them."""
    main, tensors = machine.target.memories[0], (x.bytes for x in kernel.parameters if not x.constant)
    far = sum(size for size in tensors if machine.target.caches and machine.resident_level(size) == main.name)
    return far / (main.read_bandwidth or math.inf)


def schedule_stages(
    start: Candidate,
    machine: Machine,
    vectors: Mapping[str, Vectors],
    fused: bool = True,
    variant: Variant | None = None,
    fixed: tuple[str, ...] = (),
) -> Candidate:
    """Tiles each stage where it stands, inside the loops `fixed`. Unless `fused`, operands are copied by blocks."""
    scheduled, kernel, cycles, tiles = start.scheduled, start.scheduled.kernel, start.cycles, dict[Variant, float]()
    for position, stage in reversed(list(enumerate(kernel.stages))):
        if not (roles := classify(scheduled, stage.label, fixed)):
            continue
        threaded = _is_threaded(scheduled.function, stage.label)
        local = replace(machine, threads=1) if threaded else machine
        copies = [] if fused else [other.output for other in reversed(kernel.stages[:position]) if other.feeds]
        found = _schedule_stage(roles, local, vectors.get(stage.label), copies, variant)
        scheduled = found.scheduled.then(Simplify()) if position else found.scheduled
        cycles += found.cycles * roles.repeats / (machine.threads if threaded else 1)
        tiles.update({} if fused else found.variants)
    return Candidate(scheduled, cycles, {tile: ratio * cycles for tile, ratio in tiles.items()})


def _with_added_nests(found: Candidate, machine: Machine, added: Sequence[str]) -> Candidate:
    """Puts the small nests that a step has added between the stages on lanes."""
    for roles in (roles for label in added if (roles := classify(found.scheduled, label))):
        alone = replace(machine, threads=1)
        own = schedule_horizontal(roles, alone, bool(roles.steps)) if roles.update else schedule_pointwise(roles, alone)
        cycles = (
            own.cycles * roles.repeats / (machine.threads if _is_threaded(own.scheduled.function, roles.label) else 1)
        )
        found = replace(found, scheduled=own.scheduled, cycles=found.cycles + cycles)
    return found


def _with_shared_loops(scheduled: Scheduled, machine: Machine) -> tuple[Scheduled, float]:
    """Also gives the cycles of the threads' fork. Stages that cannot slide run in blocks, or else in turn."""
    kernel = scheduled.kernel
    best = choose_sharing(kernel, machine, _work(kernel, machine))
    for sharing in (best, replace(best, slides=False)):
        if (steps := sharing_steps(kernel, sharing)) and (shared := scheduled.attempt(*steps, Simplify())):
            return shared, machine.target.fork if sharing.parallel else 0
    return scheduled, 0


def _schedule_stage(
    roles: LoopRoles, machine: Machine, vectors: Vectors | None, copies: Sequence[str], variant: Variant | None
) -> Candidate:
    """Tries the recipes that suit the stage in turn. `vectors` is None for a reduction that a rewrite has added."""
    along, instruction = vectors or Vectors()
    if roles.update is None:
        return schedule_pointwise(roles, machine)
    if not instruction and (blocked := _in_blocks_of_history(roles, machine, along)):
        return blocked
    found = None
    if any(loop.name == along for loop in roles.loops):
        found = schedule_tiled(roles, machine, along, copies, instruction, variant)
    found = found or schedule_horizontal(roles, machine, along == HORIZONTAL and bool(roles.steps))
    steps = _narrow_products(found.scheduled, roles.label) if vectors else _input_sums(roles)
    return found if instruction else replace(found, scheduled=found.scheduled.attempt(*steps) or found.scheduled)


def _in_blocks_of_history(roles: LoopRoles, machine: Machine, along: str) -> Candidate | None:
    """For a sum along a decoder's cache whose results need several tiles: all of them read one block, then the next.

    Memory then streams all the time, and not only during the first tile.
    """
    assert roles.update
    histories = [x for x in roles.tensor_loads(roles.update.value) if is_long_history(roles, x, machine)]
    results, lanes = {loop.name: roles.extent(loop) for loop in roles.loops}, machine.lanes(roles.update.value.dtype)
    if not histories or not follows_size(entries := roles.steps[0]) or along not in results:
        return None
    block = LONGEST_BLOCK // (abs(roles.stride(histories[0], entries.name) or 1) * histories[0].dtype.size)
    if block < LEAST_BLOCK or math.prod(results.values()) <= lanes * machine.target.vector.registers * 3 // 4:
        return None
    name, blocks = fresh_name(roles.scheduled.function, "unfinished"), f"{entries.name}b"
    split = Split(entries.name, block, blocks, entries.name, roles.label)
    hoisted = roles.scheduled.attempt(split, HoistSum(blocks, tuple(results), name, roles.label), Simplify())
    sums = hoisted and classify(hoisted, name, (*roles.fixed, blocks))
    if not sums or not (found := schedule_tiled(sums, machine, along)):
        return None
    scheduled = found.scheduled
    for label in (f"{name}_start", roles.label):
        if rest := classify(scheduled, label, roles.fixed):
            scheduled = schedule_pointwise(rest, replace(machine, threads=1)).scheduled
    return Candidate(scheduled, found.cycles * sums.repeats / roles.repeats)


def _narrow_products(scheduled: Scheduled, label: str) -> list[Step]:
    """For a sum of products without groups, as in a depthwise convolution: one multiply-add of narrow operands."""
    updates = (x for op, x in leaves(scheduled.function.body) if isinstance(op, Assign) and op.label == label)
    lanes = next((loops[-1].name for loops in updates if loops and loops[-1].binding == LANES), "")
    instructions = offered(scheduled.target.vector.instructions, "widening")
    is_free = not any(isinstance(step, Tensorize) and step.of == label for step in scheduled.steps)
    return [Tensorize(instruction.name, (lanes,), label) for instruction in instructions if lanes and is_free]


def _input_sums(roles: LoopRoles) -> list[Step]:
    """For the sums that undo an offset of the weights: over a pixel's bytes, and then over the pixels of a window."""
    if any(loop.name == GROUP for loop in roles.steps):
        return [
            Tensorize(x.name, (GROUP,), roles.label) for x in offered(roles.scheduled.target.vector.instructions, "sum")
        ]
    is_short = math.prod(map(roles.extent, roles.steps)) <= UNROLLED_TAPS
    return [Unroll(loop.name, of=roles.label) for loop in roles.steps if is_short]
