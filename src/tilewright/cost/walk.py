"""Timeloop's walk over a loop nest, which decides what it takes a tile to keep, and a unit to get from a neighbour.

It runs two iterations of each loop, and lets the second stand for all the rest. So when a loop advances, the loops
inside it go back by one step and not to their start. It keeps an overlap only while a tile moves by the same distance.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.core.diagnostics import TilewrightError
from tilewright.cost.outline import Use
from tilewright.cost.tally import UnitLoop, UnitLoops, extents
from tilewright.hardware.machine import Machine

MAX_UNITS = 1 << 20
Shift = tuple[int, ...]


class Advance(NamedTuple):
    """What happens to a tile each time that one loop advances."""

    times: int
    shift: Shift
    kept: int


class Links(NamedTuple):
    """What the links within one array do for one tensor."""

    served: float = 1
    """The accesses that are left for the level outside, as a share of those without links."""
    passed: int = 0
    """The words that the units of the array get from their neighbours."""


def is_regular(use: Use) -> bool:
    """Whether all its tiles have one shape, and no scope starts the tensor afresh."""
    return not use.declared and not any(loop.start.terms or loop.stop.terms for loop in use.loops)


def _trips(use: Use) -> dict[str, int]:
    return {name: high - low + 1 for name, (low, high) in extents(use.loops).items()}


def _strides(use: Use, loop: UnitLoop) -> Shift:
    return tuple(index.coefficient(loop.name) or 0 for index in use.subscripts)


def _box(use: Use, inner: UnitLoops) -> Shift:
    trips = _trips(use)
    return tuple(
        1 + sum(abs(at.coefficient(x.name) or 0) * (trips[x.name] - 1) for x in inner) for at in use.subscripts
    )


def advances(use: Use, depth: int) -> list[Advance]:
    """For each temporal loop among the first `depth`, outermost first."""
    trips, box = _trips(use), _box(use, use.loops[depth:])
    loops = [loop for loop in use.loops[:depth] if not loop.binding]
    found, back, steady = [], (0,) * len(box), None
    for position, loop in reversed(list(enumerate(loops))):
        strides = _strides(use, loop)
        shift = tuple(stride - undone for stride, undone in zip(strides, back, strict=True))
        steady = shift if steady is None else steady
        kept = math.prod(max(0, side - abs(x)) for side, x in zip(box, shift, strict=True)) if shift == steady else 0
        times = (trips[loop.name] - 1) * math.prod(trips[x.name] for x in loops[:position])
        found.append(Advance(times, shift, kept))
        back = tuple(stride + undone for stride, undone in zip(strides, back, strict=True))
    return found[::-1]


def links(use: Use, level: int, machine: Machine) -> Links:
    """For the array under `level`. A unit takes from a neighbour just what that neighbour was given a step before."""
    array = [x for x in use.loops if x.level == level and x.binding in ("x", "y")]
    depth = sum(x.level <= level for x in use.loops)
    steps = advances(use, depth) if array else []
    if not steps:
        return Links()
    trips, is_last = _trips(use), level + 1 == len(machine.levels)
    size = math.prod(_box(use, use.loops[depth:]))
    *outer, steady = (x._replace(kept=0) if is_last else x for x in steps)
    # Each entry is a step with the words that the step before it kept. Only the same part of a tile can be passed on.
    repeats = steady.times // (1 + sum(x.times for x in outer))
    pairs = [(Advance(1, steady.shift, 0), -1), *((x, steady.kept) for x in outer)]
    pairs += [(steady._replace(times=times * repeats), kept) for times, _, kept in (Advance(1, (), 0), *outer)]
    array.sort(key=lambda loop: loop.binding == "x")
    row = max(machine.arrays[level].get("x", 1), math.prod(trips[x.name] for x in array if x.binding == "x"))
    mesh = tuple((trips[x.name], _strides(use, x)) for x in array), row, array[0].name in use.shareable
    units = math.prod(trips[x.name] for x in array)
    if units > MAX_UNITS:
        what = f"the array under {machine.levels[level].name} is over the limit of 2**20 units for Timeloop's counting"
        raise TilewrightError(what, remedy="Pass --counting exact.")
    _, distinct = _unserved(*mesh, None)
    plain = accesses = delivered = passed = 0
    for step, before in pairs:
        words = step.times * (size - step.kept)
        wanting, left = _unserved(*mesh, step.shift) if words and step.kept == before else (units, distinct)
        wanting, left = (wanting, left) if left < distinct else (units, distinct)
        plain, accesses = plain + words * distinct, accesses + words * left
        delivered, passed = delivered + words * wanting, passed + words * (units - wanting)
    if not passed:
        return Links()
    if is_last or level + 1 in use.levels:
        return Links(accesses / plain, 0 if is_last else passed)
    # Units that hold nothing pass nothing on. Timeloop still takes from the links how many of them share an access.
    return Links(accesses / delivered * units / distinct)


@functools.lru_cache(maxsize=1024)
def _unserved(loops: Sequence[tuple[int, Shift]], row: int, multicast: bool, shift: Shift | None) -> tuple[int, int]:
    """How many units have no neighbour whose tile was `shift` ahead of theirs, and the accesses that those need.

    The units fill the rows of the array in order.
    """
    corners = np.zeros((1, len(loops[0][1])), np.int64)
    for trips, strides in loops:
        steps = np.arange(trips)[:, None] * np.array(strides, np.int64)
        corners = (corners[:, None] + steps).reshape(len(corners) * trips, len(strides))
    wanting = np.ones(len(corners), bool)
    for distance in (1, row) if shift is not None else ():
        first = np.arange(max(0, len(corners) - distance))
        first = first[(first + 1) % row != 0] if distance < row else first
        gaps = corners[first + distance] - corners[first]
        wanting[first[(gaps == shift).all(1)]] = False
        wanting[first[(-gaps == shift).all(1)] + distance] = False
    count = int(wanting.sum())
    return count, len({*map(tuple, corners[wanting].tolist())}) if multicast else count
