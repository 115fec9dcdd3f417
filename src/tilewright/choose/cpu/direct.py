"""Schedules a group as its formulas stand: stage operands, share the outer loops, then tile each stage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.choose.cpu.anatomy import Cost, Outcome, dissect
from tilewright.choose.cpu.fusion import choose_sharing, intermediate_bytes, sharing_steps
from tilewright.choose.cpu.horizontal import schedule_horizontal
from tilewright.choose.cpu.integer import rewrite_for_dot
from tilewright.choose.cpu.operands import HORIZONTAL, formula_ranges, stage_operands, vector_axis
from tilewright.choose.cpu.partial_sums import split_deep_sum
from tilewright.choose.cpu.pixels import with_joined_pixels
from tilewright.choose.cpu.pointwise import schedule_pointwise
from tilewright.choose.cpu.register_tile import schedule_tiled
from tilewright.choose.cpu.transposes import with_transposed_output
from tilewright.choose.cpu.widening import widening_steps
from tilewright.core import scalar
from tilewright.core.names import Namer
from tilewright.cost.nest import FORK_CYCLES
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Derived, Kernel, KernelStage, Scheduled, Variant
from tilewright.steps.step import Step, apply_steps, labels
from tilewright.tree.nodes import CORES, Buffer, Function, Tile, may_reorder
from tilewright.tree.simplify import simplify_function
from tilewright.tree.traversal import walk


class _Kernel(NamedTuple):
    along: str = ""
    instruction: str = ""
    last_steps: Sequence[Step] = ()


def _rewritten(group: Kernel, machine: Machine) -> tuple[Kernel, dict[str, _Kernel], dict[str, Derived]]:
    """The group with its staged operands, each reduction's vector axis and instruction, and the new constants."""
    stages, buffers, constants, kernels = list[KernelStage](), list(group.intermediates), dict[Buffer, Derived](), {}
    namer = Namer(group.buffers)
    for stage in group.stages:
        if stage.formula.reduction is None:
            stages.append(stage)
            continue
        along = vector_axis(stage, group.buffers, machine, may_reorder(group.float_mode))
        arguments = stage, along, group.buffers, machine, namer
        result = rewrite_for_dot(*arguments) or stage_operands(*arguments, group.frugal)
        last_steps = [] if result.instruction else widening_steps(stage, machine)
        if len(group.stages) == 1 and may_reorder(group.float_mode) and machine.target.caches and not group.frugal:
            split_deep_sum(result, along, group.buffers, machine, namer)
        summing = next(x for x in reversed(result.stages) if x.formula.reduction)
        kernels[summing.label] = _Kernel(result.along or along, result.instruction, last_steps)
        kernels.update({label: _Kernel(last_steps=steps) for label, steps in result.steps.items()})
        stages += result.stages
        buffers += result.intermediates
        constants.update(result.constants)
    used = {load.buffer for stage in stages for load in stage.loads()}
    kept = [x for x in group.parameters if x.name in used or x.name not in group.constants]
    derived = {buffer.name: how for buffer, how in constants.items()}
    parameters = (*kept[:-1], *constants, *kept[-1:])
    changes = replace(group, parameters=parameters, stages=tuple(stages), intermediates=tuple(buffers))
    return changes, kernels, derived


def _work(stage: KernelStage, machine: Machine) -> float:
    formula = stage.formula
    each = formula.reduction.term if formula.reduction else formula.value
    points = math.prod(high + 1 for _, high in formula_ranges(formula).values())
    return (
        points
        * max(1, scalar.instruction_count(each))
        / machine.lanes(each.dtype)
        / machine.target.vector.multiply_adds
    )


def _is_threaded(function: Function, label: str) -> bool:
    tiles = (node for node in walk(function.body) if isinstance(node, Tile))
    return any(any(loop.binding == CORES for loop in tile.loops) and label in labels(tile) for tile in tiles)


def _is_fused(group: Kernel) -> bool:
    """Whether the stages share their outer loops. Otherwise a staged operand goes with the blocks of its one reader."""
    counted = [stage for stage in group.stages if group.frugal or not stage.feeds]
    return len(counted) > 1 and len(group.intermediates) == len(group.stages) - 1


def frugal_scratch(group: Kernel, machine: Machine) -> float:
    """The bytes of working memory that `schedule_direct` gives a frugal group, found without building its tree."""
    group, _, _ = _rewritten(group, machine)
    if not _is_fused(group):
        return math.inf if group.intermediates else 0
    sharing = choose_sharing(group, machine, sum(_work(stage, machine) for stage in group.stages))
    return intermediate_bytes(group, sharing) * (machine.threads if sharing.parallel else 1)


def schedule_direct(group: Kernel, machine: Machine, variant: Variant | None = None) -> Scheduled:
    whole, (group, kernels, derived) = group, _rewritten(group, machine)
    along = kernels.get(group.stages[-1].label, _Kernel()).along
    if scheduled := with_transposed_output(whole, along, machine, lambda part: schedule_direct(part, machine, variant)):
        return scheduled
    fused = _is_fused(group)
    if not fused and machine.target.caches:
        group = with_joined_pixels(group)
    function = simplify_function(group.plain())
    notes, total, tiles = [], Cost(), dict[Variant, float]()
    if fused:
        sharing = choose_sharing(group, machine, sum(_work(stage, machine) for stage in group.stages))
        if steps := sharing_steps(group, sharing):
            function = simplify_function(apply_steps(function, steps))
            notes.append(str(sharing))
            total += Cost(FORK_CYCLES * bool(sharing.parallel))
    for stage in reversed(group.stages):
        if not (anatomy := dissect(function, stage.label)):
            continue
        threaded = _is_threaded(function, stage.label)
        local = replace(machine, threads=1) if threaded else machine
        along, instruction, last_steps = kernels.get(stage.label, _Kernel())
        outcome: Outcome
        if anatomy.update is None:
            outcome = schedule_pointwise(function, anatomy, local)
        elif any(loop.name == along for loop in anatomy.loops):
            earlier = group.stages[: group.stages.index(stage)]
            feeders = [] if fused else [other.output for other in reversed(earlier) if other.feeds]
            outcome = schedule_tiled(function, anatomy, local, along, feeders, instruction, variant)
        else:
            outcome = schedule_horizontal(function, anatomy, local, along == HORIZONTAL and bool(anatomy.steps))
        function = apply_steps(outcome.function, last_steps)
        function = simplify_function(function) if stage is not group.stages[0] else function
        total += outcome.cost * (anatomy.repeats / (machine.threads if threaded else 1))
        tiles.update({} if fused else outcome.variants)
        if outcome.description:
            notes.insert(fused, f"{stage.label} in " * (fused or stage.feeds) + outcome.description)
    description = f"Schedule: {'; '.join(notes)}." if notes else ""
    variants = {variant: ratio * total.cycles for variant, ratio in tiles.items()}
    return Scheduled(function, description, total.cycles, total.compute, total.bottleneck, None, derived, variants)
