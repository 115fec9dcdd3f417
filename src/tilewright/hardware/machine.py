"""A target as a mapping sees it: levels, each of which may feed an array of the next.

A processor's cores and vector lanes are arrays like any other, and its registers are its last level.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import DType
from tilewright.hardware.target import Memory, Target

BINDINGS = ("x", "y", "cores", "lanes")
ROLES = ("inputs", "weights", "outputs")
SATURATING_CORES = 4
"""A processor's bandwidths are what one core can draw. This many cores saturate a level that they share."""


@dataclass(frozen=True, slots=True)
class Machine:
    target: Target
    levels: tuple[Memory, ...]
    arrays: tuple[Mapping[str, int], ...]
    """For each level, the extent of every axis that its spatial loops can be bound to."""
    statement_cycles: float

    @staticmethod
    def of(target: Target, threads: int | None = None) -> Machine:
        """`threads` is how many of a processor's cores may be used. The default is all."""
        levels = list(target.memories)
        arrays = [{axis: n for axis, n in zip("xy", level.fanout, strict=True) if n > 1} for level in levels]
        if target.units > 1 or not (target.toolchain or target.vector.bytes or target.cores > 1):
            return Machine(target, tuple(levels), tuple(arrays), target.arithmetic.cycles)
        cores = threads or target.cores
        shared = max(position for position, level in enumerate(levels) if level.instances == 1 or not position)
        if target.cores == 1 and cores > 1:
            shared = max(0, shared - 1)
        for position, level in enumerate(levels):
            drawing = min(cores, SATURATING_CORES) if position <= shared else 1
            read, write, both = (
                x and x * drawing for x in (level.read_bandwidth, level.write_bandwidth, level.bandwidth)
            )
            levels[position] = replace(
                level,
                read_bandwidth=read,
                write_bandwidth=write,
                bandwidth=both,
                instances=1 if position <= shared else cores,
                # Caches prefetch, so that a stream does not wait for each tile.
                latency=0 if target.caches else level.latency,
            )
        if cores > 1:
            arrays[shared], levels[shared] = {"cores": cores}, replace(levels[shared], multicast=False)
        if levels[-1].kind != "registers":
            size = target.vector.registers * max(target.vector.bytes, 8)
            levels.append(Memory("registers", "registers", size, instances=cores, keeps=ROLES))
            arrays.append({})
        if (lanes := target.vector.lanes(DType.F32)) > 1:
            arrays[-1] = {**arrays[-1], "lanes": lanes}
        return Machine(target, tuple(levels), tuple(arrays), target.arithmetic.cycles / target.vector.multiply_adds)

    @property
    def units(self) -> int:
        return math.prod(extent for array in self.arrays for extent in array.values())

    @property
    def has_energy(self) -> bool:
        return self.target.arithmetic.energy is not None or any(x.read_energy is not None for x in self.levels)

    def find(self, name: str) -> int | None:
        names = [level.name for level in self.levels]
        if name in names:
            return names.index(name)
        return next((position for position, known in enumerate(names) if known.lower() == name.lower()), None)

    def level(self, name: str, where: str = "") -> int:
        if (position := self.find(name)) is None:
            remedy = suggest(name, (level.name for level in self.levels))
            raise TilewrightError(f"{self.target.name} has no level named {name!r}", where, remedy)
        return position

    def can_keep(self, level: int, tensor: str, role: str) -> bool:
        keeps = self.levels[level].keeps
        if keeps is None or tensor in keeps:
            return True
        return (tensor.lower() if tensor.lower() in ROLES else role) in map(str.lower, keeps)

    def cycles_of(self, functions: Iterable[str]) -> float:
        """The cycles of a statement that applies these scalar functions."""
        slow = dict(self.target.arithmetic.function_cycles)
        return max([self.statement_cycles, *(slow[name] for name in functions if name in slow)])


def role_of(tensor: str, written: str, read: Iterable[str]) -> str:
    """A statement's first operand is its `inputs`, and any others are its `weights`."""
    return "outputs" if tensor == written else "inputs" if tensor == next(iter(read), None) else "weights"
