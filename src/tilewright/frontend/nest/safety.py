"""Proves with isl that subscripts stay in bounds and that scalars are set before they are read.

Where that depends on run-time integers, it finds the values for which it holds: the range of each, and a test at the
top of the function for whatever ranges cannot say. A condition on data is taken to go either way.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import islpy as isl

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.core.intervals import Interval
from tilewright.frontend.nest.expressions import Observations, Place
from tilewright.frontend.nest.source import DOCS
from tilewright.frontend.nest.wide_indices import MAX_INDEX, parts_beyond
from tilewright.tree.nodes import Require
from tilewright.tree.polyhedra import IslMap, IslSet, Space, first_point, format_point
from tilewright.tree.regions import ranges_inside

Symbols = tuple[tuple[str, Interval], ...]


@dataclass(frozen=True, slots=True)
class _Hazard:
    place: Place
    runs: IslSet
    fails: IslSet
    what: str
    remedy: str
    index: Affine | None = None


def check_safety(
    seen: Observations, symbols: Symbols, examples: Mapping[str, int | None]
) -> tuple[Symbols, list[Require]]:
    """The narrowed ranges of the symbols, and the tests. Raises if something fails always, or for the examples."""
    outer = Space(symbols)
    given = outer
    for name, value in examples.items():
        if value is not None:
            given = given.where(scalar.holds(var(name) - value, value - var(name)))
    hazards = [
        h
        for h in (*_out_of_bounds(seen, outer), *_long_loops(seen, outer), *_unset(seen, outer))
        if not h.fails.is_empty()
    ]
    problems, valid = [], outer.context()
    for hazard in hazards:
        for context in (given.points().params(), outer.context()):
            runs = hazard.runs.params() & context
            if not runs.is_empty() and runs.is_subset(hazard.fails.params()):
                problems.append(_problem(hazard, hazard.fails.intersect_params(context), outer))
                break
        valid = (valid - hazard.fails.params()).coalesce()
    if not problems and valid.is_empty():
        problems = [_problem(hazard, hazard.fails, outer) for hazard in hazards]
    if problems:
        raise TilewrightError(list({(p.where, p.what.partition(" at ")[0]): p for p in problems}.values()))
    box = isl.Set.from_params(valid).move_dims(isl.dim_type.set, 0, isl.dim_type.param, 0, len(symbols))
    narrowed = tuple(
        (name, (box.dim_min_val(position).to_python(), box.dim_max_val(position).to_python()))
        for position, (name, _) in enumerate(symbols)
    )
    tests, allowed = [], Space(narrowed).context()
    for hazard in hazards:
        if not (failing := hazard.fails.params() & allowed).is_empty():
            condition = outer.guard(isl.Set.from_params((allowed - failing).gist(allowed)))
            tests.append(Require(condition, f"with these arguments, {hazard.what}", (hazard.place.origin,)))
            allowed -= failing
    return narrowed, tests


def _problem(hazard: _Hazard, fails: IslSet, outer: Space) -> Problem:
    names = [*(name for name, _ in outer.symbols), *(loop.name for loop in hazard.place.loops)]
    symbols, coordinates = first_point(fails)
    point = (*symbols, *coordinates)
    what = f"{hazard.what} at {format_point(names, point)}" if names else hazard.what
    if hazard.index is not None:
        what += f", where the subscript is {hazard.index.evaluate(dict(zip(names, point, strict=True)))}"
    return Problem(what, str(hazard.place.origin), hazard.remedy, DOCS)


def _space(place: Place, outer: Space) -> Space:
    space = outer.inside(*place.loops)
    for guard in place.guards:
        space = space.where(guard)
    return space


def _out_of_bounds(seen: Observations, outer: Space) -> Iterator[_Hazard]:
    done = set()
    for place, view, text in seen.accesses:
        space = _space(place, outer)
        for axis, (index, extent) in enumerate(zip(view.indices, view.buffer.shape, strict=False)):
            if (key := (space, index, extent, place.origin)) in done:
                continue
            done.add(key)
            runs = space.points()
            below, above = (space.where(scalar.holds(excess)).points() for excess in (-index - 1, index - extent))
            remedy = "A negative subscript does not count from the end here. Narrow the loop, or guard it with `if`."
            yield _Hazard(place, runs, below, f"{text} is out of bounds (a negative subscript)", remedy, index)
            what = f"{text} is out of bounds (axis {axis} has size {extent})"
            yield _Hazard(place, runs, above, what, "Narrow the loop, or guard the access with `if`.", index)


def _long_loops(seen: Observations, outer: Space) -> Iterator[_Hazard]:
    for place, loop in seen.loops:
        ranges, limit = ranges_inside(place.loops, dict(outer.symbols)), MAX_INDEX + 1 - abs(loop.step)
        for part in (x for bound in (loop.start, loop.stop) for x in parts_beyond(bound, ranges, limit)):
            space = _space(place, outer)
            above, below = (space.where(scalar.holds(side - limit - 1)).points() for side in (part, -part))
            what = f"a bound of the loop over {loop.name} is past the limit of {limit}"
            yield _Hazard(place, space.points(), above | below, what, "Write it as two loops.")


def _unset(seen: Observations, outer: Space) -> Iterator[_Hazard]:
    depth = max((len(place.loops) for place, _ in (*seen.assignments, *seen.doubtful_reads)), default=0)
    for place, name in dict.fromkeys(seen.doubtful_reads):
        space = _space(place, outer)
        fails = runs = space.points()
        for earlier, assigned in seen.assignments:
            if assigned == name:
                writes = outer.inside(*earlier.loops)
                surely = writes.points()
                for guard in earlier.guards:
                    surely -= writes.where(~guard).points()
                before = _times(earlier, writes, depth).lex_lt_map(_times(place, space, depth))
                fails -= before.intersect_domain(surely).range()
        remedy = "Give it a value on every path that leads here."
        yield _Hazard(place, runs, fails, f"{name} can be read before it is set", remedy)


def _times(place: Place, space: Space, depth: int) -> IslMap:
    times = [affine(place.order[0])]
    for loop, number in zip(place.loops, place.order[1:], strict=True):
        times += [var(loop.name) * (1 if loop.step > 0 else -1), affine(number)]
    return space.mapping(times + [affine(0)] * (2 * depth + 1 - len(times)))
