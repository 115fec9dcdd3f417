"""The recipe for a stage without a reduction: walk the output as it is stored, a vector at a time."""

from __future__ import annotations

from tilewright.choose.cpu.anatomy import LANE, Anatomy, Cost, Outcome, apply, collapsing, storage_order
from tilewright.choose.cpu.transposes import schedule_transpose
from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Holds
from tilewright.cost.nest import Cut, Nest
from tilewright.hardware.machine import Machine
from tilewright.steps.loops import Parallel, Partition, Peel, Split, Vectorize
from tilewright.steps.step import Step, apply_steps
from tilewright.steps.storage import Relayout
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import CORES, Function, Loop

FEW_VECTORS = 4
"""In a ragged block no longer than this, counting the lanes of every vector would cost as much as the work."""


def schedule_pointwise(function: Function, anatomy: Anatomy, machine: Machine) -> Outcome:
    label, store = anatomy.label, anatomy.store
    loops = storage_order(anatomy, store.target, anatomy.loops)
    function, anatomy = apply(function, label, constants_in_order(anatomy, loops, machine))
    loads = [store.target, *anatomy.tensor_loads(store.value)]
    function, anatomy = apply(function, label, collapsing(anatomy, loops, loads, [store.value]))
    if transposed := schedule_transpose(function, anatomy, machine):
        return transposed
    store = anatomy.store
    if not anatomy.loops:
        return Outcome(function, Cost(1 + scalar.instruction_count(store.value), 1))
    inner, extents = anatomy.loops[-1], anatomy.extents
    lanes = min(machine.lanes(part.dtype) for part in (store.target, *scalar.walk(store.value)))
    lanes = 1 if store.target.dtype in (DType.BOOL, DType.F16) else lanes
    operands = [anatomy.operand(load, machine) for load in anatomy.tensor_loads(store.value)]
    operands.append(anatomy.operand(store.target, machine, written=True))
    nest = Nest(machine.target, extents, operands, lanes, max(1, scalar.instruction_count(store.value)))

    def cuts(shared: str) -> list[Cut]:
        return [Cut(x.name, lanes if x is inner else 1, CORES if x.name == shared else "") for x in anatomy.loops]

    estimates = {name: nest.estimate(cuts(name), inner.name, machine.threads) for name in ["", *extents]}
    shared = min(estimates, key=lambda name: estimates[name].cycles)
    steps: list[Step] = []
    if lanes > 1 and (edges := _guard_edges(anatomy, inner)):
        steps.append(Partition(inner.name, edges, label))
    elif lanes > 1 and inner.extent is None and extents[inner.name] <= FEW_VECTORS * lanes:
        steps.append(Peel(inner.name, label))
    if lanes > 1:
        steps += [Split(inner.name, lanes, inner.name, LANE, label), Vectorize(LANE, label)]
    steps += [Parallel(shared, label)] if shared else []
    return Outcome(apply_steps(function, steps), Cost.of(estimates[shared]))


def constants_in_order(anatomy: Anatomy, loops: list[Loop], machine: Machine) -> list[Step]:
    """Stores the constants that the stage's last statement reads in the order of `loops`."""
    depth = {loop.name: position for position, loop in enumerate(loops)}
    steps: list[Step] = []
    for load in anatomy.tensor_loads(anatomy.store.value):
        if anatomy.is_constant(load) and not scalar.children(load) and not anatomy.buffers[load.buffer].layout:
            axes = [scalar.variables(scalar.Load("", (index,), load.dtype)) for index in load.indices]
            order = sorted(range(len(axes)), key=lambda p: max((depth.get(name, -1) for name in axes[p]), default=-1))
            steps.append(Relayout(load.buffer, Layout.ordered(anatomy.buffers[load.buffer].shape, order)))
    return steps


def _guard_edges(anatomy: Anatomy, loop: Loop) -> tuple[int, ...]:
    """Where a guard on this loop alone changes. Between two such points, whole vectors can be moved."""
    edges = set()
    for part in scalar.walk(anatomy.store.value):
        for constraint in part.constraints if isinstance(part, Holds) else ():
            if constraint.variables == {loop.name} and (c := constraint.coefficient(loop.name)):
                edges.add(-(constraint.offset // c) if c > 0 else constraint.offset // -c + 1)
    return tuple(sorted(edges))
