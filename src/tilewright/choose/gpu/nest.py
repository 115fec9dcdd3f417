"""Chooses the steps for a loop nest on a GPU.

isl finds loops that carry no dependence, as far out as it can, by wavefronts if need be. Those are moved outside the
others of their band and become a launch. The loops around them run on the host.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.choose.gpu.statements import choose_for_statement
from tilewright.choose.polyhedral.automatic import MAX_STATEMENTS
from tilewright.choose.polyhedral.planner import Lines, around, defined, loops_of
from tilewright.choose.polyhedral.solver import solve
from tilewright.choose.polyhedral.tiling import rows_of
from tilewright.core import scalar
from tilewright.core.affine import var
from tilewright.core.diagnostics import notice
from tilewright.core.scalar import Apply
from tilewright.kernel.directive import Directive, ScheduleError
from tilewright.steps.gpu_threads import Grid
from tilewright.steps.pivots import CutAt
from tilewright.steps.polyhedral.directed import settled
from tilewright.steps.polyhedral.subnest import Subnest, slope
from tilewright.steps.polyhedral.units import Band, Row, open_nest, original_order
from tilewright.steps.reschedule import Reschedule
from tilewright.steps.schedule import Automatic
from tilewright.steps.scheduled import Scheduled
from tilewright.tree.nodes import Assign, Node
from tilewright.tree.polyhedra import TooIntricate, limited_effort
from tilewright.tree.traversal import leaves, rewrite

OPERATIONS = 12_000_000


def choose_for_nest(start: Scheduled, how: Automatic) -> Scheduled:
    scheduled, name = start, start.function.name
    try:
        if sum(isinstance(op, Assign) for op, _ in leaves(start.function.body)) <= MAX_STATEMENTS:
            with limited_effort(f"scheduling {name}", OPERATIONS):
                scheduled = _rescheduled(_cut_at_pivots(start), how)
    except TooIntricate as error:
        notice(f"{error.problems[0].what}; keeping the loops' order")
    except ScheduleError as error:
        notice(f"the loops of {name} keep their order: {error}")
    for label in dict.fromkeys(op.label for op, _ in leaves(scheduled.function.body) if isinstance(op, Assign)):
        scheduled = choose_for_statement(scheduled, label)
    return scheduled.then(Grid())


def _cut_at_pivots(start: Scheduled) -> Scheduled:
    """In `a[i, j] = f(a[i, k], a[k, j])`, only the row and the column `k` order the iterations of `i` and `j`."""
    match list(leaves(start.function.body)):
        case [(Assign(target, value), (pivot, *inner))] if pivot.name not in scalar.variables(target):
            reads = [x.indices for x in scalar.loads(value) if x.buffer == target.buffer]
            replaced = {
                own for read in reads for own, x in zip(target.indices, read, strict=True) if x == var(pivot.name)
            }
            cuts = [CutAt(loop.name, pivot.name) for loop in inner if var(loop.name) in replaced]
            return (start.attempt(*cuts) if len(cuts) == 2 else None) or start
    return start


def _rescheduled(start: Scheduled, how: Automatic) -> Scheduled:
    parts = Subnest.of(open_nest(start.function)).components()
    wanted = [part for part in parts if _needs_solver(part)]
    found = dict(zip(wanted, solve(wanted, Automatic(how.algorithm, "parallelism")) if wanted else [], strict=True))
    lines = [line for part in parts for line in _bands(part, found.get(part) or _as_written(part))]
    return start.then(Reschedule(tuple(lines))) if lines else start


def _own_rows(work: Subnest) -> list[Row]:
    bands, rows = original_order(work.units), list[Row]()
    while len(bands) == 1 and bands[0].rows:
        rows, bands = [*rows, *bands[0].rows], bands[0].inner
    return rows


def _needs_solver(work: Subnest) -> bool:
    """A statement that is alone needs none if one of its own loops carries nothing, wherever that is put."""
    if len(work.units) > 1:
        return True
    return bool(rows := _own_rows(work)) and not any(map(work.is_parallel, rows))


def _as_written(work: Subnest) -> Sequence[Band]:
    if _needs_solver(work):
        return original_order(work.units)
    return [Band(tuple(work.units), tuple(_own_rows(work)))]


def _bands(work: Subnest, bands: Sequence[Band]) -> Lines:
    parts = ((work.only(unit for unit in work.units if unit in band.units), band) for band in bands)
    return [line for part, band in parts if part.domains for line in _band(part, band.rows, band.inner)]


def _band(work: Subnest, rows: Sequence[Row], inner: Sequence[Band]) -> Lines:
    """Each cycle of dependences gets loops of its own, the parallel ones first."""
    lines: Lines = []
    for part in work.components():
        unit = part.main
        left = [x for x in rows if len(part.units) > 1 or any(slope(x[unit], move) != 0 for move in part.moves(unit))]
        if not left:
            lines += _bands(part, inner) if any(band.rows for band in inner) else [loops_of(part)]
            continue
        chosen = [row for row in left if part.is_parallel(row)] or left[:1]
        named = rows_of(part, chosen)
        part, definitions = defined(part, named)
        body = _band(part.inside(*chosen), [x for x in left if all(x is not y for y in chosen)], inner)
        lines += [*definitions, around(loops_of(part, ", ".join(x.axis for x in named)), body)]
    return lines


def _as_reduction(node: Node) -> Node:
    """`x = x + y` and `x = y + x` are the same as `x += y`."""
    match node:
        case Assign(target, Apply("add", (first, second)), "") if target in (first, second):
            return replace(node, value=second if first == target else first, combiner="add")
    return node


def with_gpu_steps(start: Scheduled, steps: Sequence[Directive]) -> Scheduled:
    """From the first step that the quick test does not pass, isl decides."""
    scheduled = start = replace(start, tree=replace(start.function, body=rewrite(start.function.body, _as_reduction)))
    for position, step in enumerate(steps):
        if isinstance(step, Automatic) and not position:
            scheduled = choose_for_nest(start, step)
        elif longer := scheduled.attempt(step):
            scheduled = longer
        else:
            with limited_effort(f"checking the schedule of {start.function.name}"):
                return settled(scheduled, steps[position:])
    return scheduled
