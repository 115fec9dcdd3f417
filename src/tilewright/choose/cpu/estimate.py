"""A quick estimate for one perfect loop nest on cores with caches and a vector unit, without building its tree.

It only ranks candidates. Reports show `cost` of the tree that was built.

Each loop cuts what is left of a dimension into tiles, which need not divide it. What is left after the last loop is
the register tile. A product in panels of 32 columns, with 6 x 32 accumulators, is

    loops = [Cut("n", 32, CORES), Cut("m", 6), Cut("k", 1)], vector = "n"

No loop names its level: a cache keeps what an iteration touches if that fits in it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.affine import Affine
from tilewright.cost.subscripts import Subscript, distinct, linear_subscripts
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Memory, Target, Vector
from tilewright.tree.nodes import CORES


@dataclass(frozen=True, slots=True)
class Operand:
    """A tensor as the nest's statement accesses it. Its last subscript is the one that is contiguous in memory."""

    name: str
    subscripts: tuple[Subscript, ...]
    element_bytes: int
    written: bool = False
    packed: bool = False
    """Laid out to suit the loops, as weights are: its vectors are contiguous, and it wastes no part of a line."""
    level: str = ""
    """Where it is when the nest starts. By default, in the innermost cache that holds it easily."""

    @staticmethod
    def of(
        name: str,
        indices: Iterable[Affine],
        element_bytes: int,
        written: bool = False,
        packed: bool = False,
        level: str = "",
    ) -> Operand:
        return Operand(name, linear_subscripts(tuple(indices)), element_bytes, written, packed, level)


class Cut(NamedTuple):
    """A loop over tiles of `size` along `dimension`."""

    dimension: str
    size: int
    binding: str = ""


@dataclass(frozen=True, slots=True)
class Estimate:
    cycles: float
    compute_cycles: float
    """Of the busiest core, if every load hit in the first cache."""
    traffic: Mapping[str, float]
    """By level, the bytes that one core moves between it and the level inside it."""
    registers: int
    """How many the register tile needs. Those that the target lacks are costed as spills."""
    bottleneck: str
    """`arithmetic`, `loads`, `latency`, `issue`, or the name of a level."""


class Nest:
    """A statement over a box of iterations. Make one for a layer, and call `estimate` for each candidate.

    `lanes` is the number of accumulators in a vector. `instructions` is what one vector of the statement takes, such
    as 1 for a multiply-add, and `epilogue` what each vector of results takes once it is complete. A dot-product
    instruction consumes several steps of a reduction at once: divide that extent, and widen the elements to match.
    With `integers`, a product and its sum that are two instructions share their units with the broadcast or widening
    of each load, and have half as many again of them as floats have.
    Where extents follow run-time sizes, `extents` has the largest and `usual` those that most runs have.
    """

    def __init__(
        self,
        target: Target,
        extents: Mapping[str, int],
        operands: Sequence[Operand],
        lanes: int = 1,
        instructions: float = 1,
        epilogue: float = 0,
        integers: bool = False,
        usual: Mapping[str, int] | None = None,
    ) -> None:
        smaller = {name: min((usual or extents).get(name, extent), extent) for name, extent in extents.items()}
        self._usual = (
            Nest(target, smaller, operands, lanes, instructions, epilogue, integers) if smaller != extents else None
        )
        self.target, self.operands = target, tuple(operands)
        self.extents = {name: max(extent, 1) for name, extent in extents.items()}
        self.lanes, self.instructions, self.epilogue = lanes, instructions, epilogue
        self._shares_units = integers and instructions > 1 and bool(target.caches)
        self._uses = [frozenset(name for axis in x.subscripts for name, _ in axis) for x in self.operands]
        self._users = {name: [p for p, uses in enumerate(self._uses) if name in uses] for name in extents}
        self._kept = frozenset().union(*(uses for x, uses in zip(operands, self._uses, strict=True) if x.written))
        self._line = target.memories[-1].access_bytes or 1
        # A vector that starts anywhere takes a second load where it crosses into the next cache line.
        self._unaligned = 1 + min(1, target.vector.bytes / self._line) if target.caches else 1
        self._ordered = [sorted(uses) for uses in self._uses]
        self._known: dict[tuple[float, ...], float] = {}
        self._steps: dict[tuple[object, ...], tuple[float, float, int, str]] = {}
        self._whole = [self._footprint(p, self.extents) for p in range(len(self.operands))]
        names = [memory.name for memory in target.memories]
        self._homes = [
            names.index(operand.level or Machine(target).resident_level(size))
            for operand, size in zip(self.operands, self._whole, strict=True)
        ]

    def cycles(self, cuts: Sequence[Cut], along: str, threads: int = 1, share: float = 0) -> float:
        """At the largest extents. The time for the same work at the usual extents counts as much as it does there.

        `share` is the usual work over the largest, if the iterations do not measure it.
        """
        cycles = self.estimate(cuts, along, threads).cycles
        if (usual := self._usual) is None:
            return cycles
        clipped = [cut._replace(size=min(cut.size, usual.extents[cut.dimension])) for cut in cuts]
        share = share or math.prod(usual.extents.values()) / math.prod(self.extents.values())
        return (cycles + usual.estimate(clipped, along, threads).cycles / share) / 2

    def estimate(self, loops: Sequence[Cut], vector: str = "", threads: int = 1) -> Estimate:
        """`loops` is outermost first. `vector` is the dimension along the lanes; `threads` share the `CORES` loops."""
        sizes, counts = dict(self.extents), dict.fromkeys(self.extents, 1)
        pieces = {name: {extent: 1} for name, extent in sizes.items()}
        footprints, repeats = [self._whole], [1.0]
        parallel: list[str] = []
        tasks, forks, visits, fullest = 1.0, 0.0, 1.0, 1.0
        for name, size, binding in loops:
            if size >= sizes[name]:
                continue
            pieces[name] = cut = _cut(pieces[name], size)
            count = sum(cut.values())
            trips, counts[name], sizes[name] = count / counts[name], count, size
            if binding == CORES and threads > 1:
                tasks, forks = tasks * trips, forks or repeats[-1]
                fullest *= count * size / self.extents[name]
                parallel.append(name)
            inner = list(footprints[-1])
            for position in self._users[name]:
                inner[position] = self._footprint(position, sizes)
            footprints.append(inner)
            repeats.append(repeats[-1] * trips)
            if name in self._kept:
                visits = repeats[-1]
        # The busiest thread has only full tiles, which are larger than the average if they do not divide the extent.
        share = min(1, math.ceil(tasks / threads - 1e-9) / tasks * fullest)
        compute, registers, bottleneck = self._compute(pieces, sizes, counts, visits, vector)
        compute *= share
        # What does not vary with the threads' loops is fetched whole by every one of them.
        least = [
            whole * (1 if uses.isdisjoint(parallel) else share)
            for whole, uses in zip(self._whole, self._uses, strict=True)
        ]
        cores = min(threads, tasks)
        traffic, times = {}, {bottleneck: compute}
        for level, (outer, cache) in enumerate(itertools.pairwise(self.target.memories)):
            capacity = (cache.size or math.inf) / (cores if cache.instances == 1 else 1)
            read = written = 0.0
            for position, moved in enumerate(_misses(footprints, repeats, capacity)):
                moved = max(moved * share, least[position])
                if level < self._homes[position]:
                    moved -= least[position]
                read += moved
                written += moved if self.operands[position].written else 0
            traffic[outer.name] = read + written
            crowding = max(1, cores / self.target.saturating_cores) if outer.instances == 1 else 1
            times[outer.name] = _transfer_cycles(outer, read, written) * crowding
        # Prefetching hides a transfer only while it is well short of the work beside it, and hides main memory worst.
        main = self.target.memories[0].name
        on_chip = sum(time**4 for name, time in times.items() if name != main) ** (1 / 4)
        cycles = math.hypot(on_chip, times.get(main, 0)) + forks * self.target.fork
        return Estimate(cycles, compute, traffic, registers, max(times, key=times.__getitem__))

    def _footprint(self, position: int, sizes: Mapping[str, int]) -> float:
        """Bytes of the cache lines that a tile of the operand lies in."""
        key = (position, *[sizes[name] for name in self._ordered[position]])
        if (known := self._known.get(key)) is not None:
            return known
        operand = self.operands[position]
        run, runs, contiguous = float(operand.element_bytes), 1.0, True
        for axis in reversed(operand.subscripts):
            count = distinct(axis, sizes)
            run, runs = (run * count, runs) if contiguous else (run, runs * count)
            contiguous = contiguous and (operand.packed or count == distinct(axis, self.extents))
        # Pieces of rows that do not start with a line each reach into one more.
        row = distinct(operand.subscripts[-1], self.extents) * operand.element_bytes if operand.subscripts else 0
        lines = math.ceil(run / self._line) + (1 if runs > 1 and run < row and row % self._line else 0)
        self._known[key] = runs * (run if operand.packed else lines * self._line)
        return self._known[key]

    def _compute(
        self,
        pieces: Mapping[str, Mapping[int, int]],
        sizes: Mapping[str, int],
        counts: Mapping[str, int],
        visits: float,
        vector: str,
    ) -> tuple[float, int, str]:
        """The cycles of all register tiles, with the registers and the bottleneck of a full one."""
        tiled = [name for name, size in sizes.items() if size > 1]
        plain = math.prod(count for name, count in counts.items() if sizes[name] == 1)
        passes = visits / math.prod(counts[name] for name in self._kept)
        reduction_steps = math.prod(count for name, count in counts.items() if name not in self._kept)
        unit = self.target.vector
        # An accumulator is loaded or set, and stored, on each pass over the reduction.
        moves = passes * (1 / unit.loads + 1) + self.epilogue / unit.multiply_adds if reduction_steps > 1 else 1
        drain = passes * 2 * unit.latency if reduction_steps > 1 else 0
        cycles, full = 0.0, (0, "")
        for shape in itertools.product(*(pieces[name].items() for name in tiled)):
            key = (vector, *tiled, *[size for size, _ in shape])
            if key not in self._steps:
                self._steps[key] = self._step({n: size for n, (size, _) in zip(tiled, shape, strict=True)}, vector)
            step, accumulators, registers, bottleneck = self._steps[key]
            if reduction_steps > 1:
                step += (accumulators * moves + drain) / reduction_steps
            else:
                step = max(step + accumulators * self.epilogue / unit.multiply_adds, accumulators * moves)
            cycles += step * plain * math.prod(count for _, count in shape)
            full = max(full, (registers, bottleneck))
        return cycles, *full

    def _slides(self, subscript: Subscript, vector: str) -> bool:
        """Whether a loop of the reduction moves the vectors along it by less than a whole one."""
        return any(name not in self._kept and name != vector and step % self.lanes for name, step in subscript)

    def _step(self, tile: Mapping[str, int], vector: str) -> tuple[float, float, int, str]:
        """The cycles, accumulators, registers and bottleneck of one execution of a register tile."""
        unit: Vector = self.target.vector
        sizes = {name: tile.get(name, 1) for name in self.extents}
        width = sizes.get(vector, 1)
        vectors = {**sizes, vector: -(-width // self.lanes)} if vector else sizes
        statements = math.prod(vectors.values())
        accumulators = math.prod(vectors[name] for name in self._kept)
        loads, broadcasts = 0.0, 0
        held: dict[frozenset[str], dict[str, int]] = {}
        for operand, uses in zip(self.operands, self._uses, strict=True):
            if not operand.written:
                count = math.prod(distinct(axis, vectors) for axis in operand.subscripts)
                is_run = vector in uses and (vector, 1) in operand.subscripts[-1]
                gathered = vector in uses and not operand.packed and not is_run
                slides = is_run and self._slides(operand.subscripts[-1], vector)
                loads += count * (min(width, self.lanes) if gathered else self._unaligned if slides else 1)
                if count < statements:
                    # Several elements of one array are used in turn.
                    held.setdefault(uses.intersection(tile), {})[operand.name] = count
                elif vector not in uses and self.target.caches:
                    broadcasts = 1
        # The operands that are used more than once go by the loops that they follow. The largest set is streamed.
        sets = [sum(counts.values()) for counts in held.values()]
        reduces = self._kept != {name for name, extent in self.extents.items() if extent > 1 or name in self._kept}
        registers = (accumulators if reduces else 1) + sum(sets) - max(sets, default=0) + 1
        # A scalar that is used once still needs a register to be broadcast into.
        registers += max(broadcasts, self.instructions > 1)
        spills = max(0, registers - unit.registers)
        arithmetic = statements * self.instructions
        limits = {
            "arithmetic": ((arithmetic + loads) / 1.5 if self._shares_units else arithmetic) / unit.multiply_adds,
            "loads": (loads + spills) / unit.loads,
            "latency": unit.latency * statements / accumulators if reduces else 0,
            "issue": (arithmetic + loads + 1) / (unit.multiply_adds + unit.loads + 1),
        }
        bottleneck = max(limits, key=limits.__getitem__)
        # No schedule is perfect: a limit that is nearly reached costs a little, too.
        cycles = sum(limit**6 for limit in limits.values()) ** (1 / 6) + 2 * spills
        return cycles, accumulators, registers, bottleneck


def _cut(pieces: Mapping[int, int], size: int) -> dict[int, int]:
    """How many tiles there are of each length, once those of `pieces` are cut to `size`."""
    cut: dict[int, int] = {}
    for length, count in pieces.items():
        whole, rest = divmod(length, size)
        if whole:
            cut[size] = cut.get(size, 0) + whole * count
        if rest:
            cut[rest] = cut.get(rest, 0) + count
    return cut


def _misses(footprints: Sequence[Sequence[float]], repeats: Sequence[float], capacity: float) -> list[float]:
    """The bytes of each operand that a cache fetches. A loop reuses data if one of its iterations fits.

    Conflicts begin well before a cache is full, so the reuse fades between half of the capacity and all of it.
    """
    moved, missed = [0.0] * len(footprints[0]), 1.0
    for depth, sizes in enumerate(footprints):
        fits = min(1, 2 - 2 * sum(footprints[depth + 1]) / capacity) if depth + 1 < len(footprints) else 1
        if fits > 0:
            weight = missed * fits * repeats[depth]
            moved = [before + weight * size for before, size in zip(moved, sizes, strict=True)]
            if fits == 1:
                break
            missed *= 1 - fits
    return moved


def _transfer_cycles(memory: Memory, read: float, written: float) -> float:
    ports = (read, memory.read_bandwidth), (written, memory.write_bandwidth), (read + written, memory.bandwidth)
    return max((amount / rate for amount, rate in ports if rate), default=0)
