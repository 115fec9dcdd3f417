"""What the walk in `batch.py` knows at a node: the loops around it, and what they leave of each statement."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.choose.mapper.fusion import demands
from tilewright.choose.mapper.space import RANKS, SearchSpace
from tilewright.choose.mapper.tiles import AccessAxes, AccessAxis, Steps, Stretch, Stretches, Values, accesses, spanned
from tilewright.cost.subscripts import linear_subscripts
from tilewright.cost.timing import Stream, largest
from tilewright.kernel.workload import Workload, WorkloadStatement

TILE_POSITIONS = 4 * RANKS * RANKS


class Around(NamedTuple):
    stretches: dict[str, Stretches]
    temporal: tuple[int, ...] = ()
    spatial: tuple[int, ...] = ()
    level: int = 0
    holders: Mapping[int, Holding] = {}
    kept: Mapping[tuple[int, str], Values] = {}
    declared: Mapping[str, tuple[int, Around]] = {}
    """Each local tensor's home, and the place of its scope."""
    reset: Values = 0.0
    """The position of the innermost loop outside a scope that hands the memory on."""
    unshared: frozenset[int] = frozenset()

    def innermost(self, space: SearchSpace) -> float:
        """A position inside every loop around the place, and outside all others."""
        return (space.slots[self.temporal[-1]].tile + 1) * TILE_POSITIONS - 1 if self.temporal else 0


@dataclass(slots=True)
class Holding:
    """A level, at the node that fixes its tiles."""

    place: Around
    steps: Steps
    streams: list[Stream] = field(default_factory=list)
    bytes: Values = 0.0
    restarts: Values = 1.0


@functools.lru_cache(maxsize=1024)
def accesses_of(statement: WorkloadStatement) -> list[tuple[str, AccessAxes, int]]:
    """What it reads, and last what it writes."""
    return accesses(statement.loads, statement.extents) + accesses([statement.target], statement.extents)


@functools.lru_cache(maxsize=256)
def _links(
    statement: WorkloadStatement, workload: Workload
) -> list[tuple[str, list[tuple[WorkloadStatement, AccessAxis]]]]:
    links = []
    for name, _, read in demands(statement, workload):
        offsets = [index.offset for _, index in read]
        terms = dict.fromkeys((reader, linear_subscripts([index])[0]) for reader, index in read)
        links.append((name, [(reader, AccessAxis(own, max(offsets) - min(offsets))) for reader, own in terms]))
    return links


def whole_stretches(statement: WorkloadStatement) -> dict[str, Stretch]:
    return {name: Stretch(float(extent), float(extent), {}) for name, extent in statement.axes}


def stretches_at(statement: WorkloadStatement, workload: Workload, known: dict[str, Stretches]) -> Stretches:
    """What the statement covers at a place where the statements in `known` are settled. It joins them there."""
    if statement.name in known:
        return known[statement.name]
    stretches = known[statement.name] = whole_stretches(statement)
    theirs = {reader: stretches_at(reader, workload, known) for reader in workload.readers[statement.target.buffer]}
    for name, read in _links(statement, workload):
        spans, full = [spanned(axis, theirs[reader]) for reader, axis in read], statement.extents[name]
        if spans[0].moves and all(span.moves.keys() == spans[0].moves.keys() for span in spans):
            length, mean = largest(x.length for x in spans), largest(x.mean for x in spans)
            moving = (length < full) & functools.reduce(np.logical_or, (x != 0 for x in spans[0].moves.values()))
            moves = {loop: move * moving for loop, move in spans[0].moves.items()}
            length, mean = np.where(moving, length, full), np.where(moving, mean, full)
            stretches[name] = Stretch(length, mean, moves, any(x.overlaps for x in spans), spans[0].last * moving)
    return stretches
