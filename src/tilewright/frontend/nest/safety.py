"""Checks with isl what the translation assumed: that subscripts are in bounds, and scalars set before they are read.

Where that depends on run-time integers, it finds the values for which it holds: the range of each, and a test at the
top of the function for whatever ranges cannot say. A condition on data is taken to go either way. An assumption that
cannot be kept is either refused, or named so that its site gets the general form.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import islpy as isl

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.core.intervals import Interval
from tilewright.frontend.nest.facts import Assumption, Observations, Place, Site
from tilewright.frontend.nest.source import DOCS
from tilewright.frontend.nest.values import TRUE, negation
from tilewright.tree.nodes import Require
from tilewright.tree.polyhedra import IslMap, IslSet, Space, axis_range, first_point, format_point

Symbols = tuple[tuple[str, Interval], ...]
OTHER_SIZES = "the code is for other sizes"
"""The message of a test at the top of a function with open sizes."""


@dataclass(slots=True)
class Verdict:
    symbols: Symbols
    tests: list[Require] = field(default_factory=list)
    general: set[Site] = field(default_factory=set)
    """If there are any, the function must be translated again."""
    merged: dict[str, Affine] = field(default_factory=dict)
    """The symbols that the tests find equal to others. Each one that goes makes the scheduler faster."""
    will_fail: bool = False
    """Whether Python raises an error for the examples, unless the function ends sooner."""


@dataclass(frozen=True, slots=True)
class _Hazard:
    assumption: Assumption
    space: Space
    runs: IslSet
    fails: IslSet

    def is_certain(self, context: IslSet) -> bool:
        """Whether it fails for all values of the symbols in `context` for which it runs."""
        runs = self.runs.params() & context
        return not runs.is_empty() and bool(runs.is_subset(self.fails.params()))


def check_open(seen: Observations, symbols: Symbols, examples: Mapping[str, int]) -> Verdict:
    """Checks a version under `tw.jit`. It need only be right where its tests pass, which they do for the examples."""
    outer, verdict = Space(symbols), Verdict(symbols)
    for a, b in seen.alike:
        match (a - b).substitute(verdict.merged):
            case Affine(((str(kept), 1), (str(gone), -1)), 0) if examples.get(kept, -1) == examples.get(gone):
                verdict.merged = {x: y.substitute({gone: var(kept)}) for x, y in verdict.merged.items()}
                verdict.merged[gone] = var(kept)
    equalities = [scalar.holds(var(gone) - kept, kept - var(gone)) for gone, kept in verdict.merged.items()]
    verdict.tests += [Require(equality, OTHER_SIZES) for equality in equalities]
    given, everything = _given(outer, examples), functools.reduce(Space.where, equalities, outer).points().params()
    for hazard in _hazards(seen, outer):
        assumption, failing = hazard.assumption, hazard.fails.params()
        fails_now = not (failing & given).is_empty()
        if fails_now or hazard.is_certain(everything):
            verdict.general.add(assumption.site)
            is_exact = hazard.space.exact and not assumption.place.is_irregular
            verdict.will_fail |= fails_now and is_exact and assumption.is_error
        elif not (failing & everything).is_empty():
            test = Require(negation(outer.guard(isl.Set.from_params(failing.gist(everything)))), OTHER_SIZES)
            verdict.tests += [] if test in verdict.tests else [test]
    return verdict


def check_fixed(seen: Observations, symbols: Symbols, examples: Mapping[str, int]) -> Verdict:
    """Checks a compiled model. Raises if something in plain affine loops fails always, or for the examples."""
    outer = Space(symbols)
    hazards = list(_hazards(seen, outer))
    if general := {x.assumption.site for x in hazards if not x.assumption.what or x.assumption.place.is_irregular}:
        return Verdict(symbols, general=general)
    problems, valid, contexts = [], outer.context(), (_given(outer, examples), outer.context())
    for hazard in hazards:
        if context := next(([x] for x in contexts if hazard.is_certain(x)), None):
            problems.append(_problem(hazard, hazard.fails.intersect_params(*context), outer))
        valid = (valid - hazard.fails.params()).coalesce()
    if not problems and valid.is_empty():
        problems = [_problem(hazard, hazard.fails, outer) for hazard in hazards]
    if problems:
        raise TilewrightError(list({(p.where, p.what.partition(" at ")[0]): p for p in problems}.values()))
    box = isl.Set.from_params(valid).move_dims(isl.dim_type.set, 0, isl.dim_type.param, 0, len(symbols))
    narrowed = tuple((name, axis_range(box, position)) for position, (name, _) in enumerate(symbols))
    tests, allowed = [], Space(narrowed).context()
    for hazard in hazards:
        if not (failing := hazard.fails.params() & allowed).is_empty():
            condition, own = outer.guard(isl.Set.from_params((allowed - failing).gist(allowed))), hazard.assumption
            tests.append(Require(condition, f"with these arguments, {own.what}", (own.place.origin,)))
            allowed -= failing
    return Verdict(narrowed, tests)


def _given(outer: Space, examples: Mapping[str, int]) -> IslSet:
    for name, value in examples.items():
        outer = outer.where(scalar.holds(var(name) - value, value - var(name)))
    return outer.points().params()


def _problem(hazard: _Hazard, fails: IslSet, outer: Space) -> Problem:
    own = hazard.assumption
    names = [*(name for name, _ in outer.symbols), *(loop.name for loop in own.place.loops)]
    symbols, coordinates = first_point(fails)
    point = (*symbols, *coordinates)
    what = f"{own.what} at {format_point(names, point)}" if names else own.what
    if own.index is not None:
        what += f", where the subscript is {own.index.evaluate(dict(zip(names, point, strict=True)))}"
    return Problem(what, str(own.place.origin), own.remedy, DOCS)


def _space(place: Place, outer: Space) -> Space:
    return functools.reduce(Space.where, place.guards, outer.inside(*place.loops))


def _hazards(seen: Observations, outer: Space) -> Iterator[_Hazard]:
    """The assumptions that fail for some values of the symbols."""
    failing: dict[Space, IslSet] = {}
    for assumption in seen.assumptions:
        space = _space(assumption.place, outer)
        if (broken := space.where(negation(assumption.condition))) not in failing:
            failing[broken] = broken.points()
        if not failing[broken].is_empty():
            yield _Hazard(assumption, space, space.points(), failing[broken])
    yield from (hazard for hazard in _unset(seen, outer) if not hazard.fails.is_empty())


def _unset(seen: Observations, outer: Space) -> Iterator[_Hazard]:
    places = (*(place for place, _ in seen.assignments), *(place for _, place, _ in seen.doubtful_reads))
    depth = max((len(place.loops) for place in places), default=0)
    for site, place, name in seen.doubtful_reads:
        space, writes = _space(place, outer), [earlier for earlier, assigned in seen.assignments if assigned == name]
        fails = runs = space.points()
        for earlier in (x for x in writes if not x.is_irregular):
            around = outer.inside(*earlier.loops)
            surely = around.points()
            for guard in earlier.guards:
                surely -= around.where(~guard).points()
            before = _times(earlier, around, depth).lex_lt_map(_times(place, space, depth))
            fails -= before.intersect_domain(surely).range()
        what = "" if any(x.is_irregular for x in writes) else f"{name.partition('@')[0]} can be read before it is set"
        remedy = "Give it a value on every path that leads here."
        yield _Hazard(Assumption(site, place, TRUE, what, remedy), space, runs, fails)


def _times(place: Place, space: Space, depth: int) -> IslMap:
    times = [affine(place.order[0])]
    for loop, number in zip(place.loops, place.order[1:], strict=True):
        times += [var(loop.name) * (1 if loop.step > 0 else -1), affine(number)]
    return space.mapping(times + [affine(0)] * (2 * depth + 1 - len(times)))
