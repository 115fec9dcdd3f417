"""Runs a short loop inside the loop of a sum that follows it, whose additions wait for each other and leave time free.

for k:                                       for k:
    for i: s[k] += r[k - i] * y[i]               for i: z[i] = ...
    for i: z[i] = ...                 =>         for i: y[i] = z[i]; s[k + 1] += r[k + 1 - i] * y[i]
    for i: y[i] = z[i]
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.choose.polyhedral.inner_loop import Estimator
from tilewright.choose.polyhedral.planner import Lines, defined, joined, loops_of
from tilewright.choose.polyhedral.tiling import rows_of
from tilewright.core.affine import var
from tilewright.steps.affine_loops import Loops
from tilewright.steps.polyhedral.subnest import Subnest
from tilewright.steps.polyhedral.units import Unit, original_order


def overlapped(work: Subnest, estimator: Estimator) -> tuple[Lines, float] | None:
    """For one loop around single loops and statements: the lines, and the cycles that they save."""
    band, *others = original_order(work.units)
    if others or not band.rows or any(len(x.units) > 1 for x in band.inner if x.rows):
        return None
    if any(loop.step != 1 for unit in work.units for loop in unit.loops) or max(len(x.loops) for x in work.units) != 2:
        return None

    def cycles(unit: Unit, carried: bool, vector: bool) -> float:
        name = unit.loops[1].name
        return estimator.cycles(unit, {name: 1}, carried, unit.extent(name), vector)

    looped = [unit for unit in work.units if unit.loops[1:]]
    along, across = ({unit: var(unit.loops[n].name) for unit in x} for n, x in enumerate((work.units, looped)))
    sums = [unit for unit in looped if not work.only([unit]).inside(along).is_parallel(across)]
    for host in sums:
        guest = looped[looped.index(host) - 1]
        if guest in sums or cycles(guest, False, False) + cycles(host, False, False) > cycles(host, True, False):
            continue
        # The first loop follows the last one of the iteration before.
        moved = work.units[: work.units.index(host) + 1] if host is looped[0] else []
        order = [*work.units[len(moved) :], *moved]
        row = {unit: value - 1 if unit in moved else value for unit, value in along.items()}
        passed = work.inside(row).only(order[order.index(guest) : order.index(host)])
        pair = work.inside(row).only([guest, host])
        delayed = passed.dependences.intersect_domain(passed.only([guest]).points)
        if not delayed.is_empty() or not pair.reversed_by(across).is_empty():
            continue
        (outer,), (inner,) = rows_of(work, [row]), rows_of(pair, [across])
        work, head = defined(work, [outer])
        both, body = [*defined(pair, [inner])[1], replace(loops_of(pair, inner.axis), peel=True)], Lines()
        for unit in (unit for unit in order if unit is not guest):
            body += both if unit is host else [Loops(of=unit.label)]
        line = Loops(outer.axis, loops_of(work).of, body=tuple(joined(body)))
        return [*head, line], guest.count * cycles(guest, False, True)
    return None
