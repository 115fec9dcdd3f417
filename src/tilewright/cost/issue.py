"""The cycles that a core needs to issue each block of a function, if no access waits for memory.

An iteration takes as long as its scarcest resource. On an in-order core those are the slots of its units, and the
result is what a VLIW counts as packets. An out-of-order core is also held up by chains of instructions that each need
the result of the one before, as on an accumulator.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tilewright.core import scalar
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Apply, Expr, Holds, Load, Select
from tilewright.cost.blocks import CodeBlock, Element, Executed
from tilewright.cost.instructions import Mix, Translation, vector_share
from tilewright.hardware.machine import Machine
from tilewright.tree.nodes import Assign, Scope

PREDICTED_TRIPS = 64
"""The branch predictor foresees the end of a loop that always has the same number of iterations, up to this many."""
FORWARDING = 5
"""The cycles from a store to a load of the same element."""


def issue_cycles(block: CodeBlock, machine: Machine) -> dict[str, float]:
    """The cycles of all iterations, without those of inner loops, under the name of what limits them."""
    issue, unit, mix = machine.issue, machine.target.vector, Mix()
    lanes = _automatic_lanes(block, machine)
    for operation in block.operations:
        Translation(operation, block, machine, mix, lanes).add()
    iterations = block.iterations * (vector_share(block, lanes) if lanes > 1 else 1) if block.loops else 0
    overhead = mix.serial + (block.entries * issue.loop if block.loops else issue.call)
    if block.loops and block.loops[-1].most == 1:  # A loop that runs once or not at all needs only a test.
        overhead, iterations = mix.serial + block.entries * issue.branch, iterations if issue.window else 0
    if not issue.window:
        # The multipliers work beside the other vector units, but not perfectly.
        limits = {
            "arithmetic": norm((mix.multiply_adds / unit.multiply_adds, mix.vector / issue.vector), 1.5),
            "loads": max((mix.loads + mix.stores) / unit.loads, mix.vector_accesses / issue.vector_accesses),
            "issue": max(mix.scalar / issue.scalar, mix.total / issue.slots),
        }
        overhead += mix.branches * issue.branch
        cycles = max(*limits.values(), iterations - overhead) + iterations * issue.iteration + overhead
        return {max(limits, key=limits.__getitem__): cycles}
    arithmetic = max(mix.multiply_adds / unit.multiply_adds, (mix.multiply_adds + mix.vector) / issue.vector)
    limits = {
        "arithmetic": arithmetic,
        "loads": max(mix.loads / issue.loads, mix.stores / issue.vector_accesses),
        "issue": max(mix.scalar / issue.scalar, (mix.total + 2 * (iterations + mix.branches)) / issue.slots),
        "latency": _chain_cycles(block, machine, mix.total / block.iterations) * iterations / lanes**0.5,
    }
    if block.loops and ((trips := block.loops[-1]).mean > PREDICTED_TRIPS * lanes or trips.short > 0.5):
        overhead += block.entries * issue.mispredict * min(1, trips.mean / PREDICTED_TRIPS)
    if block.loops and block.loops[-1].loop.extent is None:
        overhead += block.entries  # to compute its bounds
    cycles = norm((*limits.values(), iterations * issue.iteration + mix.branches * issue.branch), 8) + overhead
    return {max(limits, key=limits.__getitem__): cycles}


def norm(limits: Sequence[float], power: float) -> float:
    """The largest limit, and a little for each other one that is nearly reached."""
    return float(sum(limit**power for limit in limits) ** (1 / power))


def _statements(block: CodeBlock) -> list[tuple[Assign, Executed]]:
    return [(x.node, x) for x in block.operations if isinstance(x.node, Assign)]


def _automatic_lanes(block: CodeBlock, machine: Machine) -> int:
    """The lanes of the vectors that the C++ compiler makes of a scalar loop by itself, or 1 if it will not.

    It takes an innermost loop that walks along its arrays, has no recurrence, and calls no library. It never reorders
    a sum of floats.
    """
    statements = _statements(block)
    if not (machine.issue.window and block.loops and statements) or len(block.operations) < len(block.parts):
        return 1
    if any(len(x.loops) > len(block.loops) or not isinstance(x.node, Assign | Scope) for x in block.operations):
        return 1
    name, lanes = block.loops[-1].loop.name, machine.target.vector.bytes
    targets = [executed.element(statement.target) for statement, executed in statements]
    for part in (part for _, executed in statements for part in executed.parts):
        if isinstance(part, Apply) and part.args[0].dtype.numpy.kind not in FUNCTIONS[part.function].vector:
            return 1
        if isinstance(part, Holds) and name in scalar.variables(part):
            return 1
    for element in (element for _, executed in statements for element in executed.elements.values()):
        lanes = min(lanes, machine.lanes(element.load.dtype))
        # It cannot tell whether two rows of one array overlap.
        overlaps = any(x.buffer is element.buffer and x.distance(element) is None for x in targets)
        if overlaps or element.stride(name) not in (-1, 0, 1):
            return 1
    sums = {statement.target for statement, _ in statements if statement.combiner and statement.target.dtype.is_integer}
    if _carried(block).keys() - sums:
        return 1
    return lanes if 1 < lanes <= block.loops[-1].mean and abs(block.loops[-1].loop.step) == 1 else 1


def _carried(block: CodeBlock) -> dict[Load, int]:
    """The elements that an iteration reads from an earlier one, each with the distance in iterations."""
    loop, statements, carried = block.loops[-1].loop, _statements(block), dict[Load, int]()
    targets: dict[str, list[Element]] = {}
    for statement, executed in statements:
        targets.setdefault(statement.target.buffer, []).append(executed.element(statement.target))
    for statement, executed in statements:
        target = executed.element(statement.target)
        for read in (x for x in executed.elements.values() if x is not target or statement.combiner):
            for written in targets.get(read.buffer.name, ()):
                step, gap = written.stride(loop.name), written.distance(read)
                if step == 0 and gap == 0:
                    carried[read.load] = 0
                elif step and gap and gap % (step * loop.step) == 0 and 0 < gap // (step * loop.step) <= 4:
                    carried[read.load] = gap // (step * loop.step)
        if not statement.combiner and loop.name not in target.names:  # Later statements read this iteration's value.
            targets.pop(target.buffer.name, None)
    return carried


def _chain_cycles(block: CodeBlock, machine: Machine, instructions: float) -> float:
    """The cycles that each iteration adds to the longest chain of dependent instructions."""
    if not block.loops or not (carried := _carried(block)):
        return 0
    longest, ready = 0.0, dict[Load, float].fromkeys(carried, 0.0)
    for statement, executed in _statements(block):
        value = statement.value
        if statement.combiner:
            value = Apply(statement.combiner, (statement.target, value), value.dtype)
        if (delay := _delay(value, ready, machine)) < 0:
            continue
        ready[statement.target] = delay
        distances = [distance for x, distance in carried.items() if x.buffer == statement.target.buffer]
        if not distances:
            continue
        moving = executed.element(statement.target).names
        inner, outer = executed.loops[len(block.loops) :], executed.loops[: len(block.loops)]
        delay *= math.prod(x.mean for x in inner if x.kind == "unrolled" and x.loop.name not in moving)
        # The core starts on the next chain before this one ends, if this one is short.
        length = instructions * outer[-1].mean
        for x in reversed(outer[:-1]):
            if x.loop.name in moving or x.kind != "rolled":
                break
            length *= x.mean
        overlap = length / (length + machine.issue.window / 2)
        longest = max(longest, delay / max(1, min(distances)) * overlap * executed.issued / _copies(executed, block))
    return longest


def _copies(executed: Executed, block: CodeBlock) -> float:
    """How often an operation would run if no guard skipped it."""
    return block.iterations * math.prod(x.mean for x in executed.loops[len(block.loops) :] if x.kind == "unrolled")


def _delay(expr: Expr, ready: Mapping[Load, float], machine: Machine) -> float:
    """When `expr` is known, after the start of an iteration. It is negative if no earlier iteration is needed."""
    if isinstance(expr, Load):
        known = [ready.get(expr, -math.inf), *(_delay(x, ready, machine) + FORWARDING for x in scalar.children(expr))]
        return max(known)
    start = max((_delay(child, ready, machine) for child in scalar.children(expr)), default=-math.inf)
    if not isinstance(expr, Apply):
        return start + (2 if isinstance(expr, Select) else 1)
    size = FUNCTIONS[expr.function].cost
    if expr.args[0].dtype.is_float:
        return start + (machine.target.vector.latency if size == 1 else 2 * size)
    return start + (3 if expr.function == "mul" else size)
