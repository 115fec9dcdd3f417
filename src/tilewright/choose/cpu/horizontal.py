"""The recipe for a reduction along contiguous memory: a partial result in each lane, combined at the end."""

from __future__ import annotations

import math

from tilewright.choose.candidate import Candidate
from tilewright.choose.cpu.estimate import Cut, Nest
from tilewright.choose.cpu.roles import LANE, LoopRoles, collapsing, masking_last, ordering, storage_order
from tilewright.core import scalar
from tilewright.core.sizes import symbols_of
from tilewright.hardware.machine import Machine
from tilewright.steps.binding import Bind, Parallel, SplitAccumulator, Unroll
from tilewright.steps.loops import Split
from tilewright.tree.nodes import CORES, LANES

CHAINS = 4
"""Independent vectors of partial results, which hide the latency of the arithmetic in long reductions."""


def schedule_horizontal(roles: LoopRoles, machine: Machine, vectorized: bool) -> Candidate:
    """Without `vectorized`, only the threads are assigned."""
    assert roles.update
    label, term = roles.label, roles.update.value
    loads = roles.tensor_loads(term)
    if vectorized:
        main = max(loads, key=lambda load: (not roles.is_constant(load), len(scalar.variables(load))))
        reduced = storage_order(roles, main, roles.steps)
        roles = roles.then(*collapsing(roles, reduced, loads, [term]))
    assert roles.update
    extents, store = roles.extents, roles.store
    inner = roles.steps[-1].name if vectorized else ""
    lanes = machine.lanes(term.dtype) if vectorized else 1
    is_sized = vectorized and symbols_of([roles.steps[-1].stop])
    counts = range(1, CHAINS + 1) if vectorized and not is_sized else ()
    chains = max((count for count in counts if extents[inner] % (count * lanes) == 0), default=1)
    outer = [loop.name for loop in storage_order(roles, store.target, roles.loops)]
    operands = [roles.operand(load, machine) for load in roles.tensor_loads(roles.update.value)]
    operands.append(roles.operand(store.target, machine, written=True))
    ending = scalar.instruction_count(store.value) + 4 * math.log2(lanes)
    nest = Nest(
        machine.target,
        extents,
        operands,
        lanes,
        max(1, scalar.instruction_count(term)),
        ending,
        usual=roles.usual_extents,
    )

    def cuts(shared: str) -> list[Cut]:
        reduction = (Cut(x.name, lanes * chains if x.name == inner else 1) for x in roles.steps)
        return [*(Cut(name, 1, CORES if name == shared else "") for name in outer), *reduction]

    estimates = {name: nest.cycles(cuts(name), inner, machine.threads) for name in ["", *outer]}
    shared = min(estimates, key=estimates.__getitem__)
    steps = ordering(roles, outer)
    if chains > 1:
        steps += [Split(inner, lanes * chains, f"{inner}o", inner, label), Split(inner, lanes, inner, LANE, label)]
        steps += [SplitAccumulator(inner, label), Unroll(inner, of=label), Bind(LANE, LANES, label)]
    elif vectorized and extents[inner] > lanes:
        steps += [Split(inner, lanes, inner, LANE, label), SplitAccumulator(LANE, label), Bind(LANE, LANES, label)]
    elif vectorized:
        steps += [SplitAccumulator(inner, label)] if len(roles.steps) > 1 else []
        steps.append(Bind(inner, LANES, label))
    steps += [Parallel(shared, label)] if shared else []
    scheduled = roles.scheduled.then(*steps)
    if vectorized and chains == 1:
        scheduled = masking_last(scheduled, inner, label, extents[inner] / lanes)
    return Candidate(scheduled, estimates[shared])
