"""The lines that each access of a function fetches from each level of a processor's memory, and the stalls for them.

No loop names a level. A cache keeps what one iteration of a loop touches if that fits, and the whole loop then fetches
each of its lines once. The same rule says where a function's operands are when it starts: its tensors are in a cache
that holds all that it touches, and its weights in one that holds those of the whole model.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core import scalar
from tilewright.core.affine import Affine, FloorDiv, Mod
from tilewright.core.sizes import typical
from tilewright.cost.blocks import CodeBlock, Element, Executed
from tilewright.cost.issue import norm
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Memory
from tilewright.tree.nodes import REGISTERS, Extern, Loop, Prefetch
from tilewright.tree.traversal import writes

PAGE = 4096
"""Addresses that are a multiple of this apart compete for the same sets of a cache."""
STREAMS = 32
"""How many runs of lines the prefetchers follow at a time."""
WARM_UP = 2
"""The lines of a run that are fetched on demand, until a prefetcher has seen it."""
COMFORTABLE, OVERFULL = 0.6, 1.5
"""A cache keeps all of a working set up to the first share of its size, and none of one beyond the second."""


class _Term(NamedTuple):
    """How a loop moves an address: by `stride` bytes, in `rate` of its iterations, through up to `most` places."""

    stride: float
    rate: float = 1
    most: float = math.inf


class Extent(NamedTuple):
    """What an access touches during a loop: `runs` pieces of `run` contiguous bytes, within `span` bytes."""

    run: float
    runs: float
    span: float
    pitch: int
    """The largest power of two, up to a page, that divides the distances between the pieces."""

    def bytes(self, line: float) -> float:
        """In whole lines. A piece that does not start with a line may reach into one more."""
        misaligned = self.runs > 1 and self.pitch < line
        run = self.run + line - self.pitch if misaligned else math.ceil(self.run / line - 1e-9) * line
        return min(self.runs * max(run, line), math.ceil(self.span / line) * line)


class MemoryReference:
    """One element of a buffer, as an operation reads or writes it."""

    def __init__(self, element: Element, executed: Executed, blocks: Sequence[CodeBlock], written: bool) -> None:
        self.buffer, self.blocks, self.written = element.buffer, blocks, written
        start, size = element.address, element.load.dtype.size
        loops = {x.loop.name: x.loop for x in executed.loops}
        self.offset, self.moves = start.offset * size, defaultdict(list)
        for name, term in _terms(start, _Term(size), loops):
            self.moves[name].append(term)
        for axis, index in enumerate(element.load.indices):
            if not isinstance(index, Affine):  # It is taken to pick another row each time.
                for name in scalar.variables(index) or list(loops)[-1:]:
                    self.moves[name].append(_Term(math.prod(self.buffer.shape[axis + 1 :]) * size))
        whole = size
        if isinstance(executed.node, Extern):  # It may touch any element, but no more than one an instruction.
            whole = min(self.buffer.bytes, size * executed.node.routine.instructions or self.buffer.bytes)
        # Entry 0 is for one iteration of the innermost block. The others are for the whole loop of each block.
        depths = [len(blocks[-1].loops), *(max(0, len(block.loops) - 1) for block in reversed(blocks))]
        self.extents, self.repeats = list[Extent](), list[float]()
        for previous, depth in itertools.pairwise([None, *depths]):
            inner = executed.loops[depth:]
            if previous is not None and not any(x.loop.name in self.moves for x in executed.loops[depth:previous]):
                self.extents.append(self.extents[-1])
            else:
                steps = [(term, x.mean) for x in inner for term in self.moves.get(x.loop.name, ())]
                self.extents.append(_extent(steps, whole, self.buffer.bytes))
            self.repeats.append(executed.count / math.prod(max(1, x.mean) for x in inner))

    def demand_share(self, line: float) -> float:
        """The share of its lines that no prefetcher foresees."""
        run = self.extents[0].run
        for inner, outer in itertools.pairwise(self.extents):
            if inner.runs > STREAMS:
                break
            run = outer.run
        return min(1, WARM_UP * line / run)


def _terms(index: Affine, outer: _Term, loops: Mapping[str, Loop]) -> Iterator[tuple[str, _Term]]:
    for atom, coefficient in index.terms:
        term = outer._replace(stride=outer.stride * abs(coefficient))
        if isinstance(atom, str) and atom in loops:
            yield atom, term._replace(stride=term.stride * abs(loops[atom].step))
            if loops[atom].start.terms:
                yield from _terms(loops[atom].start, term, {name: x for name, x in loops.items() if name != atom})
        elif isinstance(atom, FloorDiv):
            for name, (step, rate, most) in _terms(atom.value, _Term(1 / typical(atom.divisor)), loops):
                yield name, _Term(term.stride * max(1, step), rate * min(1, step), most)
        elif isinstance(atom, Mod):
            for name, (step, rate, most) in _terms(atom.value, _Term(1), loops):
                common = math.gcd(round(step), divisor := typical(atom.divisor))
                yield name, _Term(term.stride * common, rate, min(most, divisor / common))
        elif not isinstance(atom, str):
            yield from _terms(atom.values[-1], term, loops)


def _extent(steps: Sequence[tuple[_Term, float]], run: float, limit: int) -> Extent:
    """Joins the loops' strides from the shortest up. One that stays within the last axis only lengthens that."""
    axes = [[1.0, run]]
    for (stride, rate, most), trips in sorted(steps):
        if (count := min(most, 1 + (trips - 1) * rate)) <= 1:
            continue
        if stride <= axes[-1][0] * axes[-1][1] or (len(axes) == 1 and stride < axes[0][1] + 64):
            axes[-1][1] += (count - 1) * stride / axes[-1][0]
        else:
            axes.append([stride, count])
    span = min(limit, 1 + sum(stride * (count - 1) for stride, count in axes))
    pitch = math.gcd(PAGE, *(round(stride) for stride, _ in axes[1:]))
    return Extent(min(axes[0][1], span), math.prod(count for _, count in axes[1:]), span, pitch)


@dataclass(frozen=True, slots=True)
class Fetch:
    """The bytes that one access brings from a level into the cache inside it."""

    reference: MemoryReference
    level: Memory
    bytes: float
    cycles: float
    during: float
    """The share of its block's iterations in which they arrive. The others find the lines in the cache."""


def fetches(root: CodeBlock, machine: Machine, constants: Collection[str]) -> list[Fetch]:
    memories, issue = machine.target.memories, machine.issue
    if not machine.target.caches:
        return []
    scratchpads = {memory.name for memory in memories if memory.kind == "scratchpad"}
    references = [x for x in _references(root, ()) if x.buffer.level not in scratchpads]
    line, found = machine.target.caches[-1].access_bytes or 64, []
    lines = _Footprints(references, line)
    prefetched = {x.node.element.buffer for x in root.all_operations() if isinstance(x.node, Prefetch)}
    written = {x.buffer.name for x in references if x.written}
    for reference in references:
        threads, name = max(block.threads for block in reference.blocks), reference.buffer.name
        elsewhere = max(0, machine.weights_bytes - reference.buffer.bytes) if name in constants else 0
        demand = 0 if name in prefetched else reference.demand_share(line)
        most = reference.repeats[1] * lines.sizes[reference][1]
        # A level's figures cover the whole way to the core, so it adds only what it takes beyond the level inside it.
        inner = 0.0
        for level, cache in reversed(list(itertools.pairwise(memories))):
            size = (cache.size or math.inf) * cache.usable / (threads if cache.instances == 1 else 1)
            if cache.kind == "cache" and (moved := lines.missed(reference, size, elsewhere)):
                each = max(inner, _line_cycles(reference, level, cache, demand, machine))
                during = 1 if name in prefetched else moved / most
                found.append(Fetch(reference, level, moved, moved / line * (each - inner), during))
                inner = each
        # Where the threads do not share a tensor out, each reads what the others wrote in the layer before.
        shared_out = any(x.loops[-1].loop.name in reference.moves for x in reference.blocks if x.threads > 1)
        if threads > 1 and not shared_out and name not in constants and name not in written:
            size = lines.own[reference][-1] * (threads - 1) / threads
            found.append(Fetch(reference, machine.target.caches[0], 0, machine.crossing_cycles(size), size / most))
    scattered = [x for x in references if x.demand_share(PAGE / 16) == 1]
    if sum(x.extents[-1].span for x in scattered) > COMFORTABLE * issue.pages * PAGE:
        pages = _Footprints(references, PAGE)
        walks = ((x, pages.missed(x, issue.pages * PAGE, 0) / PAGE) for x in scattered)
        found += [Fetch(x, memories[0], 0, count * issue.page_walk, 1) for x, count in walks if count]
    return found


def _line_cycles(reference: MemoryReference, level: Memory, cache: Memory, demand: float, machine: Machine) -> float:
    """The mean time to bring a line from `level` into `cache`, if a share of them is fetched on `demand`."""
    threads, extent = max(block.threads for block in reference.blocks), reference.extents[1]
    rate = (level.read_bandwidth or level.bandwidth or math.inf) * level.sustained
    if level.instances == 1:
        rate /= max(1, threads / machine.target.saturating_cores)
    streamed, parallel = (cache.access_bytes or 64) / rate, machine.issue.misses
    crowded = cache is machine.target.caches[-1] and extent.runs * extent.pitch > 4 * (cache.size or math.inf)
    if crowded:  # Misses to a few sets of the first cache wait for each other.
        parallel = max(1, parallel * min(1, PAGE / extent.pitch / 6))
    cycles = streamed + demand * max(0, level.latency / parallel - streamed)
    if not reference.written:
        return cycles
    # The line also goes back. Stores commit in order, so one whose line a crowded set has evicted waits alone.
    return 1.5 * cycles + (demand * level.latency if crowded and extent.pitch >= PAGE / 4 else 0)


def _references(block: CodeBlock, outer: tuple[CodeBlock, ...]) -> Iterator[MemoryReference]:
    for part in block.parts:
        if isinstance(part, CodeBlock):
            yield from _references(part, (*outer, block))
        else:
            stored = (
                x for x in part.elements.values() if x.buffer.bytes > (PAGE if x.buffer.level == REGISTERS else 0)
            )
            for load, element in {x.load: x for x in stored}.items():
                yield MemoryReference(element, part, (*outer, block), load in writes(part.node))


class _Footprints:
    """What each block touches in one iteration and in its whole loop, in lines or in pages."""

    def __init__(self, references: Sequence[MemoryReference], line: float) -> None:
        self.line, self.sizes = line, {x: [extent.bytes(line) for extent in x.extents] for x in references}
        self.working: dict[CodeBlock, float] = defaultdict(float)
        self.own = {x: list(sizes) for x, sizes in self.sizes.items()}
        under: dict[tuple[CodeBlock, str], list[tuple[MemoryReference, int]]] = defaultdict(list)
        for reference in references:
            for position, block in enumerate(reversed(reference.blocks)):
                under[block, reference.buffer.name].append((reference, position))
        for (block, _), members in under.items():
            for overlapping in _overlapping(members):
                self.working[block] += max(self.sizes[x][position] for x, position in overlapping)
            # Accesses that touch the same lines fetch them once between them.
            for overlapping in _overlapping([(x, position + 1) for x, position in members]):
                totals = [self.sizes[x][position] * x.repeats[position] for x, position in overlapping]
                for x, position in overlapping:
                    self.own[x][position] *= max(totals) / sum(totals)

    def missed(self, reference: MemoryReference, capacity: float, elsewhere: float) -> float:
        """The bytes that a cache fetches for an access. `elsewhere` are touched between two calls of the function."""
        moved = reference.repeats[0] * self.own[reference][0]
        for position, block in enumerate(reversed(reference.blocks)):
            extent, size = reference.extents[position], self.sizes[reference][position]
            crowding = min(max(1, extent.pitch / max(extent.run, self.line)), extent.runs)
            kept = _kept((self.working[block] + size * (crowding - 1)) / capacity)
            moved -= kept * max(0, moved - reference.repeats[position + 1] * self.own[reference][position + 1])
        return moved * (1 - _kept((self.working[reference.blocks[0]] + elsewhere) / capacity))


def _overlapping(members: Sequence[tuple[MemoryReference, int]]) -> Iterator[list[tuple[MemoryReference, int]]]:
    """Groups the accesses of one buffer whose ranges of addresses meet."""
    group, end = list[tuple[MemoryReference, int]](), -math.inf
    for reference, position in sorted(members, key=lambda member: member[0].offset):
        if group and reference.offset >= end + 64:
            yield group
            group = []
        group.append((reference, position))
        end = max(end, reference.offset + reference.extents[position].span)
    yield group


def _kept(fullness: float) -> float:
    """The share of a working set that a cache keeps. Conflicts begin before it is full, and some lines stay after."""
    return min(1, max(0, (OVERFULL - fullness) / (OVERFULL - COMFORTABLE)))


def stalls(
    found: Sequence[Fetch], busy: Mapping[CodeBlock, float], machine: Machine
) -> dict[CodeBlock, dict[str, float]]:
    """For each block, the cycles that it waits, by level. `busy` has its cycles with those of its inner loops.

    An out-of-order core fetches while it computes, but only in those iterations that miss.
    """
    bursts: dict[tuple[CodeBlock, int], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for fetch in (fetch for fetch in found if fetch.cycles):
        bursts[fetch.reference.blocks[-1], min(0, round(math.log2(fetch.during)))][fetch.level.name] += fetch.cycles
    waits: dict[CodeBlock, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (block, rarity), times in bursts.items():
        beside = busy[block] * 2**rarity if machine.issue.window else 0
        # Prefetch instructions run further ahead than the hardware's prefetchers, so they hide more.
        hinted = any(isinstance(x.node, Prefetch) for x in block.operations)
        stall = norm([beside, sum(times.values())], 6 if hinted else 2.5) - beside
        for name, time in times.items():
            waits[block][name] += stall * time / sum(times.values())
    return waits
