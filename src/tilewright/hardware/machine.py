"""A target as one build uses it: with so many threads, and with the weights of one model.

A mapping sees it as levels, each of which may feed an array of the next. A processor's cores and vector lanes are
arrays like any other, and its registers are its last level.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.hardware.target import OUT_OF_ORDER, Issue, Memory, Target

BINDINGS = ("x", "y", "cores", "lanes")
ROLES = ("inputs", "weights", "outputs")


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int = 1
    weights_bytes: float = 0
    """The size of the whole model's weights, which decides in which level they are when a layer starts."""
    panel: int = 0
    """In a library for several targets, the width of every panel of weights. Otherwise each tile has its own."""
    lead: Target | None = None
    """The best target of such a library, if it is another. Its choices settle how the weights are stored."""

    @staticmethod
    def of(target: Target, threads: int | None = None) -> Machine:
        """`threads` is how many of a processor's cores may be used. The default is all."""
        return Machine(target, threads or target.cores)

    @property
    def is_processor(self) -> bool:
        """Whether it runs instructions. Otherwise it is an array of arithmetic units."""
        target = self.target
        return target.units == 1 and bool(target.toolchain or target.vector.bytes or target.cores > 1)

    @property
    def is_microcontroller(self) -> bool:
        """Whether its program runs from flash, with one level of RAM. Plans for it weigh RAM as well as time."""
        return bool(self.target.toolchain and self.target.toolchain.flash) and len(self.target.memories) == 1

    @property
    def issue(self) -> Issue:
        return self.target.issue or (OUT_OF_ORDER if self.target.caches else Issue())

    @property
    def is_vliw(self) -> bool:
        """Whether the compiler packs several instructions into a cycle, so that a branch leaves the others idle."""
        return self.issue.slots > 1 and not self.issue.window

    @property
    def levels(self) -> tuple[Memory, ...]:
        return self._hierarchy[0]

    @property
    def arrays(self) -> tuple[Mapping[str, int], ...]:
        """For each level, the extent of every axis that its spatial loops can be bound to."""
        return self._hierarchy[1]

    @functools.cached_property
    def statement_cycles(self) -> float:
        return self.target.arithmetic.cycles / (self.target.vector.multiply_adds if self.is_processor else 1)

    @functools.cached_property
    def _hierarchy(self) -> tuple[tuple[Memory, ...], tuple[Mapping[str, int], ...]]:
        target, cores = self.target, self.threads
        levels = list(target.memories)
        arrays = [{axis: n for axis, n in zip("xy", level.fanout, strict=True) if n > 1} for level in levels]
        if not self.is_processor:
            return tuple(levels), tuple(arrays)
        shared = max(position for position, level in enumerate(levels) if level.instances == 1 or not position)
        if target.cores == 1 and cores > 1:
            shared = max(0, shared - 1)
        for position, level in enumerate(levels):
            drawing = min(cores, target.saturating_cores) if position <= shared else 1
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
        return tuple(levels), tuple(arrays)

    def lanes(self, dtype: DType) -> int:
        return self.target.vector.lanes(dtype)

    @property
    def tile_registers(self) -> int:
        """Compilers for cores with caches start a load ahead of its use, and spill a sum if no register is free."""
        return self.target.vector.registers - bool(self.target.caches)

    def suits_panels(self, width: int, extent: int) -> bool:
        """Whether a tile of this width, along an axis of this extent, reads whole panels."""
        return not self.panel or width % self.panel == 0 or width >= extent

    def resident_level(self, size: float) -> str:
        """The level where `size` bytes are found when they are used again, with room for as much again beside them."""
        fitting = [cache for cache in self.target.caches if 2 * size <= (cache.size or 0)]
        return (fitting[-1] if fitting else self.target.memories[0]).name

    def weights_level(self, added: int = 0) -> str:
        """Where the weights are when a layer starts, if its schedule makes them `added` bytes larger."""
        return self.resident_level(self.weights_bytes + added)

    def crossing_cycles(self, size: float) -> float:
        """The time to read bytes that another core has just written, which is slower than a shared cache."""
        shared = next(iter(self.target.caches or self.target.memories))
        return size * self.target.crossing_slowdown / (shared.read_bandwidth or 16)

    def private_cache(self, inner: bool = False) -> int:
        """The size of the last cache that each core has to itself, or with `inner`, of the first."""
        caches = self.target.caches
        own = [cache for cache in caches if cache.instances >= self.target.cores] or caches[-1:]
        own = own[1:] if len(own) > 2 else own
        return (own[-1 if inner else 0].size or 0) if own else 32 * 1024

    def holds_two_panels(self, size: int) -> bool:
        """Whether the weights in use and those being prefetched leave a third of the core's own cache to the data."""
        return 3 * size <= self.private_cache()

    @property
    def units(self) -> int:
        return math.prod(extent for array in self.arrays for extent in array.values())

    @property
    def has_energy(self) -> bool:
        return self.target.arithmetic.energy is not None or any(x.read_energy is not None for x in self.levels)

    @property
    def areas(self) -> tuple[float | None, ...]:
        """Square millimetres for all instances of each level, and last for all arithmetic units."""
        parts = (*((x.area, x.instances) for x in self.levels), (self.target.arithmetic.area, self.units))
        return tuple(None if area is None else area * count for area, count in parts)

    @property
    def area(self) -> float | None:
        """The sum of the areas that the target gives, or None if it gives none."""
        known = [area for area in self.areas if area is not None]
        return math.fsum(known) if known else None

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
        names = (FUNCTIONS[name].case_of or name for name in functions)
        return max([self.statement_cycles, *(slow[name] for name in names if name in slow)])


def role_of(tensor: str, written: str, read: Iterable[str]) -> str:
    """A statement's first operand is its `inputs`, and any others are its `weights`."""
    return "outputs" if tensor == written else "inputs" if tensor == next(iter(read), None) else "weights"
