"""The recipe for a reduction along contiguous memory: a partial result in each lane, combined at the end."""

from __future__ import annotations

import math

from tilewright.choose.cpu.anatomy import LANE, Anatomy, Cost, Outcome, apply, collapsing, storage_order
from tilewright.core import scalar
from tilewright.cost.nest import Cut, Nest
from tilewright.hardware.machine import Machine
from tilewright.steps.loops import Parallel, Reorder, Split, SplitAccumulator, Unroll, Vectorize
from tilewright.steps.step import Step, apply_steps
from tilewright.tree.nodes import CORES, Function

CHAINS = 4
"""Independent vectors of partial results, which hide the latency of the arithmetic in long reductions."""


def schedule_horizontal(function: Function, anatomy: Anatomy, machine: Machine, vectorized: bool) -> Outcome:
    """Without `vectorized`, only the threads are assigned."""
    assert anatomy.update
    label, term = anatomy.label, anatomy.update.value
    loads = anatomy.tensor_loads(term)
    if vectorized:
        main = max(loads, key=lambda load: (not anatomy.is_constant(load), len(scalar.variables(load))))
        reduced = storage_order(anatomy, main, anatomy.steps)
        function, anatomy = apply(function, label, collapsing(anatomy, reduced, loads, [term]))
    assert anatomy.update
    extents, store = anatomy.extents, anatomy.store
    inner = anatomy.steps[-1].name if vectorized else ""
    lanes = machine.lanes(term.dtype) if vectorized else 1
    chains = CHAINS if vectorized and extents[inner] % (CHAINS * lanes) == 0 else 1
    outer = [loop.name for loop in storage_order(anatomy, store.target, anatomy.loops)]
    operands = [anatomy.operand(load, machine) for load in anatomy.tensor_loads(anatomy.update.value)]
    operands.append(anatomy.operand(store.target, machine, written=True))
    ending = scalar.instruction_count(store.value) + 4 * math.log2(lanes)
    nest = Nest(machine.target, extents, operands, lanes, max(1, scalar.instruction_count(term)), ending)

    def cuts(shared: str) -> list[Cut]:
        reduction = (Cut(x.name, lanes * chains if x.name == inner else 1) for x in anatomy.steps)
        return [*(Cut(name, 1, CORES if name == shared else "") for name in outer), *reduction]

    estimates = {name: nest.estimate(cuts(name), inner, machine.threads) for name in ["", *outer]}
    shared = min(estimates, key=lambda name: estimates[name].cycles)
    steps: list[Step] = [Reorder(tuple(outer), label)] if len(outer) > 1 else []
    if chains > 1:
        steps += [Split(inner, lanes * chains, f"{inner}o", inner, label), Split(inner, lanes, inner, LANE, label)]
        steps += [SplitAccumulator(inner, label), Unroll(inner, label), Vectorize(LANE, label)]
    elif vectorized and extents[inner] > lanes:
        steps += [Split(inner, lanes, inner, LANE, label), SplitAccumulator(LANE, label), Vectorize(LANE, label)]
    elif vectorized:
        steps += [SplitAccumulator(inner, label)] * (len(anatomy.steps) > 1) + [Vectorize(inner, label)]
    steps += [Parallel(shared, label)] if shared else []
    return Outcome(apply_steps(function, steps), Cost.of(estimates[shared]))
