"""What zeros save in a statement whatever its mapping, for the search's estimates and for the lower bound.

The simulator also counts what depends on the tiles: the metadata itself, and whole tiles that are skipped.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.density import DENSE
from tilewright.cost.sparsity import is_called, multiplied
from tilewright.cost.timing import word_bytes
from tilewright.hardware.machine import Machine
from tilewright.hardware.sparsity import COMPRESSING, Format, Sparsity
from tilewright.hardware.target import Memory
from tilewright.kernel.workload import Workload, WorkloadStatement
from tilewright.tree.nodes import Buffer


class Packing(NamedTuple):
    """A tensor in one level's format, for each of its elements."""

    moved: float = 1
    """The words that move."""
    energy: float = 1
    """The accesses, with the metadata of the innermost rank as accesses of equal energy."""
    occupied: float = 1
    """The most words that it takes, with any metadata that shares their memory."""
    crowding: float = 0
    """The most that it takes of its share of a separate store of metadata."""


@dataclass(frozen=True, slots=True)
class Shares:
    """Each is a share of the dense figure."""

    computes: float = 1
    cycles: float = 1
    unskipped: Mapping[tuple[str, int], float] = field(default_factory=dict)
    """For a tensor and a level, the accesses by the arithmetic that the level does not skip."""
    needed: Mapping[str, float] = field(default_factory=dict)
    """For each tensor, the accesses that no level skips or gates."""
    packings: Mapping[tuple[str, int], Packing] = field(default_factory=dict)
    savers: tuple[tuple[int, str], ...] = ()
    """The levels that gate or skip an operand, each with that operand. Further out, little of it is saved."""
    unsaved: Shares | None = None
    """The shares if one of those is bypassed."""

    def work(self, kept: Mapping[tuple[int, str], Any]) -> tuple[Any, Any]:
        """The shares of the computes and of the cycles, for candidates that keep these tensors at these levels."""
        if self.unsaved is None:
            return self.computes, self.cycles
        saves, other = math.prod(kept.get(saver, 1) for saver in self.savers), self.unsaved
        return np.where(saves, self.computes, other.computes), np.where(saves, self.cycles, other.cycles)

    def packing(self, tensor: str, level: int) -> Packing:
        return self.packings.get((tensor, level), _PLAIN)


_PLAIN, _DENSE = Packing(), Shares()


def shares_of(statement: WorkloadStatement, workload: Workload, machine: Machine) -> Shares:
    return _shares(statement, workload, machine) if machine.target.exploits_zeros else _DENSE


def whole_bytes(tensor: str, level: int, workload: Workload, machine: Machine) -> float:
    """The most bytes that all of a tensor takes in a level, in the format of any statement that uses it."""
    buffer, users = workload.tensors[tensor], (*workload.writers.get(tensor, ()), *workload.readers[tensor])
    occupied = max((shares_of(x, workload, machine).packing(tensor, level).occupied for x in users), default=1)
    return math.ceil(math.prod(buffer.shape) * occupied) * word_bytes(machine.levels[level], buffer)


@functools.lru_cache(maxsize=256)
def _shares(statement: WorkloadStatement, workload: Workload, machine: Machine, saves: bool = True) -> Shares:
    roles = {x.buffer: statement.role(x.buffer) for x in (*statement.loads, statement.target)}
    product = multiplied(statement.value) if statement.combiner == "add" else set()
    unit, sparse = machine.target.arithmetic, [(p, x, x.sparsity) for p, x in enumerate(machine.levels) if x.sparsity]

    def nonzero(tensors: set[str]) -> float:
        return math.prod((workload.tensors[name].density or DENSE).fraction for name in sorted(tensors))

    def conditions(tensor: str, skips: bool, at: int | None = None) -> set[str]:
        # An outer level saves as much as the one that is bypassed, unless an array shares its accesses.
        levels = (x for p, _, x in sparse if at is None or p == at or (p > at and machine.units == 1))
        savings = (x for level in levels for x in level.savings if product and saves)
        names = [
            name for x in savings if x.skips == skips and is_called(x.tensor, tensor, roles) for name in x.conditions
        ]
        return {other for other in roles if other != tensor and any(is_called(name, other, roles) for name in names)}

    packings = {
        (tensor, position): _packing(workload.tensors[tensor], form, memory, level)
        for position, memory, level in sparse
        for form in reversed(level.formats)
        for tensor in roles
        if is_called(form.tensor, tensor, roles)
    }
    skipped, gated = ({tensor: conditions(tensor, skips) for tensor in roles} for skips in (True, False))
    absent, idle = (set[str]().union(*(found[x] for x in product)) & product for found in (skipped, gated))
    marked = {tensor for tensor, _ in packings} & product
    absent |= marked if unit.skips or (marked == product and len(product) > 1) else set()
    offered = ((position, x.tensor) for position, _, level in sparse for x in level.savings if saves)
    savers = dict.fromkeys((p, x) for p, name in offered for x in sorted(product) if is_called(name, x, roles))
    return Shares(
        nonzero(product if unit.gates else absent | idle),
        nonzero(absent if unit.gates else absent | idle),
        {(tensor, p): nonzero(conditions(tensor, True, p)) for tensor in roles for p, _, _ in sparse},
        {tensor: nonzero(skipped[tensor] | gated[tensor]) for tensor in roles},
        packings,
        tuple(savers),
        _shares(statement, workload, machine, False) if savers else None,
    )


def _packing(tensor: Buffer, form: Format, memory: Memory, level: Sparsity) -> Packing:
    density = tensor.density or DENSE
    full = density.fraction if form.compresses and density.distribution == "structured" else 1
    usual = math.ceil(math.log2(memory.size or 2**32)) if level.metadata_bits is None else level.metadata_bits
    bits = 0.0
    # A rank that has metadata at all has at least two positions for each of the rank outside it.
    for depth, rank in enumerate(reversed(form.ranks)):
        positions = 0.5**depth
        listed = min(positions, full) if rank.encoding in COMPRESSING else positions
        if rank.encoding in ("bitmask", "flags"):
            bits += positions * (1 if rank.bits is None else rank.bits)
        elif rank.encoding in COMPRESSING:
            bits += listed * (usual if rank.bits is None else rank.bits)
        if depth and rank.encoding != "plain":
            bits += listed * (usual if rank.pointer_bits is None else rank.pointer_bits)
    last, word, price = form.ranks[-1], word_bytes(memory, tensor), 1.0
    if level.metadata_access_bits and memory.read_energy:
        each = dict(level.energies).get("metadata_reads", 0) / level.metadata_access_bits
        price = each * 8 * (memory.access_bytes or word) / memory.read_energy
    entries = 1 if last.encoding in ("bitmask", "flags") else density.fraction * (last.bits or usual)
    energy = density.fraction + price * entries / 8 / word
    if level.metadata_size is None:
        return Packing(density.fraction, energy, full + bits / 8 / word)
    return Packing(density.fraction, energy, full, bits / 8 * len(level.formats) / level.metadata_size)
