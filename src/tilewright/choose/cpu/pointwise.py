"""The recipe for a stage without a reduction: walk the output as it is stored, a vector at a time."""

from __future__ import annotations

import math

from tilewright.choose.candidate import Candidate
from tilewright.choose.cpu.estimate import Cut, Nest
from tilewright.choose.cpu.roles import (
    FEW_VECTORS,
    LANE,
    LoopRoles,
    collapsing,
    masking_last,
    on_lanes,
    ordering,
    storage_order,
)
from tilewright.choose.cpu.transposes import schedule_transpose
from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Holds, Load, Position, Select
from tilewright.hardware.instructions import MOVE_CYCLES, ROW_CYCLES, offered
from tilewright.hardware.machine import Machine
from tilewright.kernel.reads import quantization_of
from tilewright.steps.binding import Parallel, Tensorize
from tilewright.steps.guards import Unswitch
from tilewright.steps.layouts import Relayout
from tilewright.steps.loops import Partition, Peel
from tilewright.steps.step import Step
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import CORES, Loop


def schedule_pointwise(roles: LoopRoles, machine: Machine) -> Candidate:
    label, store = roles.label, roles.store
    loops = storage_order(roles, store.target, roles.loops)
    roles = roles.then(*constants_in_order(roles, loops))
    loads = [store.target, *roles.tensor_loads(store.value)]
    roles = roles.then(*collapsing(roles, loops, loads, [store.value]))
    if padded := _by_padded_rows(roles, machine):
        return padded
    if transposed := schedule_transpose(roles, machine):
        return transposed
    roles = roles.then(*_along_gathered_source(roles, machine))
    store = roles.store
    if not roles.loops:
        return Candidate(roles.scheduled, 1 + scalar.instruction_count(store.value))
    inner, extents = roles.loops[-1], roles.extents
    for row in offered(machine.target.vector.instructions, "quantize"):
        is_run = all(roles.stride(x, inner.name) == 1 for x in (store.target, *roles.tensor_loads(store.value)))
        if (
            is_run
            and quantization_of(store.value)
            and (quantized := roles.scheduled.attempt(Tensorize(row.name, (inner.name,), label)))
        ):
            return Candidate(quantized, math.prod(extents.values()) * row.slots / row.group)
    parts = (x for x in scalar.walk(store.value) if not isinstance(x, Position) or inner.name in scalar.variables(x))
    lanes = min(machine.lanes(part.dtype) for part in (store.target, *parts))
    lanes = 1 if store.target.dtype is DType.BOOL else lanes
    operands = [roles.operand(load, machine) for load in roles.tensor_loads(store.value)]
    operands.append(roles.operand(store.target, machine, written=True))
    nest = Nest(
        machine.target,
        extents,
        operands,
        lanes,
        max(1, scalar.instruction_count(store.value)),
        usual=roles.usual_extents,
    )

    def cuts(shared: str) -> list[Cut]:
        return [Cut(x.name, lanes if x is inner else 1, CORES if x.name == shared else "") for x in roles.loops]

    estimates = {name: nest.cycles(cuts(name), inner.name, machine.threads) for name in ["", *extents]}
    shared = min(estimates, key=estimates.__getitem__)
    steps: list[Step] = []
    if lanes > 1 and (edges := _guard_edges(roles, inner)):
        steps.append(Partition(inner.name, edges, label))
    elif lanes > 1 and len(roles.loops) > 1 and inner.extent is None and extents[inner.name] <= FEW_VECTORS * lanes:
        steps.append(Peel(inner.name, label))
    vectors = on_lanes(inner.name, lanes, label)
    if vectors and _has_moving_edge(roles, inner):
        vectors.insert(1, Unswitch(LANE, label))
    steps += vectors
    steps += [Parallel(shared, label)] if shared else []
    scheduled = roles.scheduled.then(*steps)
    # The rows of a fused group come from the first cache, so a mask on each vector would show.
    group = [stage.label for stage in scheduled.kernel.stages if not stage.feeds]
    if vectors and len(group) > 1 and label in group:
        scheduled = masking_last(scheduled, inner.name, label, extents[inner.name] / lanes)
    return Candidate(scheduled, estimates[shared])


def _along_gathered_source(roles: LoopRoles, machine: Machine) -> list[Step]:
    """Orders the outer loops as a large operand is stored, if each vector takes only a little from each of its lines.

    The rest of those lines is then read while they are still in cache, as a pixel shuffle into planes needs.
    """
    if len(roles.loops) < 3 or not machine.target.caches:
        return []
    *outer, inner = (loop.name for loop in roles.loops)
    for load in roles.tensor_loads(roles.store.value):
        buffer = roles.buffers[load.buffer]
        if buffer.bytes > machine.private_cache() and not scalar.children(load):
            used = [x.variables for x in buffer.stored.locate(load.indices) if isinstance(x, Affine)]
            depth = {name: position for position, names in reversed(list(enumerate(used))) for name in names}
            if inner in depth and any(depth.get(name, -1) > depth[inner] for name in outer):
                return ordering(roles, [*sorted(outer, key=lambda name: depth.get(name, len(used))), inner])
    return []


def _by_padded_rows(roles: LoopRoles, machine: Machine) -> Candidate | None:
    """For a copy with padding: one call for each row, whose pixels lie inside the source or outside it as a whole."""
    store, pad = roles.store, next(iter(offered(machine.target.vector.instructions, "pad")), None)
    if not pad or not isinstance(store.value, Select) or not isinstance(source := store.value.then, Load):
        return None
    tested = scalar.variables(store.value.condition)
    row = roles.loops[-1:] if roles.loops and roles.loops[-1].name in tested else roles.loops[-2:]
    steps = [roles.extent(loop) for loop in row[1:]] + [1]
    if not row or any([roles.stride(x, loop.name) for loop in row] != steps for x in (store.target, source)):
        return None
    if not (copied := roles.scheduled.attempt(Tensorize(pad.name, tuple(loop.name for loop in row), roles.label))):
        return None
    length = math.prod(map(roles.extent, row))
    each = ROW_CYCLES + MOVE_CYCLES * length / max(machine.target.vector.bytes, 4)
    return Candidate(copied, each * math.prod(roles.extents.values()) / max(length, 1))


def constants_in_order(roles: LoopRoles, loops: list[Loop]) -> list[Step]:
    """Stores the constants that the stage's last statement reads in the order of `loops`."""
    depth = {loop.name: position for position, loop in enumerate(loops)}
    steps: list[Step] = []
    for load in roles.tensor_loads(roles.store.value):
        if roles.is_constant(load) and not scalar.children(load) and not roles.buffers[load.buffer].layout:
            axes = [scalar.variables(scalar.Load("", (index,), load.dtype)) for index in load.indices]
            order = sorted(range(len(axes)), key=lambda p: max((depth.get(name, -1) for name in axes[p]), default=-1))
            buffer = roles.buffers[load.buffer]
            if (long := [p for p in order if buffer.shape[p] > 1]) != sorted(long):
                steps.append(Relayout.to(buffer, Layout.ordered(buffer.shape, order)))
    return steps


def _has_moving_edge(roles: LoopRoles, loop: Loop) -> bool:
    """Whether a guard on this loop changes at a point that another variable decides, so that no partition finds it."""
    tests = (x for part in scalar.walk(roles.store.value) if isinstance(part, Holds) for x in part.constraints)
    return any(x.coefficient(loop.name) and len(x.variables) > 1 for x in tests)


def _guard_edges(roles: LoopRoles, loop: Loop) -> tuple[int, ...]:
    """Where a guard on this loop alone changes. Between two such points, whole vectors can be moved."""
    edges = set()
    for part in scalar.walk(roles.store.value):
        for constraint in part.constraints if isinstance(part, Holds) else ():
            if constraint.variables == {loop.name} and (c := constraint.coefficient(loop.name)):
                edges.add(-(constraint.offset // c) if c > 0 else constraint.offset // -c + 1)
    return tuple(sorted(max(edge, 0) for edge in edges))
