"""Lets a layer write its result over the part of an input that it has finished with, which costs no instruction.

A layer walks through both tensors from their start. So its result may begin a little below its input and grow into
it. The least distance between the two starts is the *lead*:

    apart:     [ result ][ input  ]          overlaid:     [ result ]
                                                           lead [ input  ]
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from tilewright.core.affine import Affine
from tilewright.core.intervals import Ranges
from tilewright.core.scalar import Holds
from tilewright.tree.liveness import Lifetime
from tilewright.tree.nodes import CORES, Assign, Buffer, Call, Function, Loop, Node, Program, Scope, Tile, nest
from tilewright.tree.packing import Reservation, extent, live_bytes, lowest_gap
from tilewright.tree.regions import bounds, loop_interval
from tilewright.tree.traversal import children, leaves, reads, size_symbols, walk, writes, written_buffers

PHASES = 48
"""A layer's run is cut into about this many parts, within each of which any order of accesses is assumed."""

Leads = Mapping[tuple[int, int], int]
"""The lead for each pair of an input and a result, by their numbers."""


def find_leads(program: Program, live: Sequence[tuple[Buffer, Lifetime]]) -> Leads:
    """Pairs each input that a layer is the last to read with each result that it is the first to write."""
    if any(size_symbols(function.body) for function in (*program.functions, program.entry)):
        return {}  # Each class of run-time sizes has its own offsets.
    numbers, functions = {x.name: n for n, (x, _) in enumerate(live)}, {x.name: x for x in program.functions}
    found, lead = {}, functools.cache(lambda name, source, result: _lead(functions[name], source, result))
    for time, (call, _) in enumerate(leaves(program.entry.body)):
        if not isinstance(call, Call):
            continue
        function = functions[call.function]
        own = function.parameters[: len(function.parameters) - function.scratch]
        written = written_buffers(function.body)
        given = [(x, numbers[y]) for x, y in zip(own, call.arguments, strict=False) if y in numbers]
        given = [(x, n) for x, n in given if call.arguments.count(live[n][0].name) == 1]
        sources = [(x, n) for x, n in given if x.name not in written and live[n][1].last == time]
        for result, to in ((x, n) for x, n in given if x.name in written and live[n][1].first == time):
            for source, origin in sources:
                # C++ lets a compiler reorder accesses of different types, unless one of them is a byte.
                if source.dtype is result.dtype or 1 in (source.dtype.size, result.dtype.size):
                    found[origin, to] = lead(function.name, source, result)
    return found


def _lead(function: Function, source: Buffer, result: Buffer) -> int:
    """The farthest that the writes to `result` get ahead of the reads of `source` that are still to come."""
    loops = (loop for node in walk(function.body) if isinstance(node, Tile) for loop in node.loops)
    is_plain = all(isinstance(op, Assign) for op, _ in leaves(function.body))
    if not is_plain or any(loop.binding == CORES for loop in loops):
        return result.bytes
    lead, reached = 1, 0
    for part, ranges in _phases(function.body, dict(function.symbols), PHASES):
        reached = max([reached, *(end for _, end in _touched(part, result, ranges))])
        lead = max([lead, *(reached - start for start, _ in _touched(part, source, ranges))])
    return lead


def _phases(node: Node, ranges: Ranges, count: int) -> Iterator[tuple[Node, Ranges]]:
    """Parts of the subtree that run one after another, with the values that the loops around each take in it."""
    if isinstance(node, Scope) and node.guard is None:
        for child in node.children:
            yield from _phases(child, ranges, count)
    elif isinstance(node, Tile) and count > 1 and not node.instruction and _is_ascending(node):
        loop, rest = node.loops[0], nest(node.loops[1:], node.body)
        low, high = loop_interval(loop, ranges)
        size = max(1, math.ceil((high - low + 1) / count))
        for first in range(low, high + 1, size):
            inside = {**ranges, loop.name: (first, min(high, first + size - 1))}
            yield from _phases(rest, inside, count // (high - low + 1)) if size == 1 else [(rest, inside)]
    else:
        yield node, ranges


def _is_ascending(tile: Tile) -> bool:
    return tile.loops[0].step > 0 and not tile.loops[0].binding


def _touched(node: Node, buffer: Buffer, ranges: Ranges, loops: tuple[Loop, ...] = ()) -> Iterator[tuple[int, int]]:
    """The first byte and the end of each access. A subscript that depends on data may be anywhere on its axis."""
    tests = node.guard.constraints if isinstance(node, Scope) and isinstance(node.guard, Holds) else ()
    if any(bounds(test, loops, ranges)[1] < 0 for test in tests):
        return
    for element in (x for x in (*reads(node), *writes(node)) if x.buffer == buffer.name):
        first = last = 0
        for index, size, step in zip(element.indices, buffer.shape, buffer.stored.strides, strict=True):
            low, high = bounds(index, loops, ranges) if isinstance(index, Affine) else (0, size - 1)
            first, last = first + low * step, last + high * step
        yield max(first, 0) * buffer.dtype.size, min((last + 1) * buffer.dtype.size, buffer.bytes)
    for child in children(node):
        yield from _touched(child, buffer, ranges, loops + node.loops if isinstance(node, Tile) else loops)


def pack_overlaid(blocks: Sequence[Reservation], leads: Leads, apart: list[int]) -> list[int]:
    """Offsets that take less memory than `apart`, or else those. Layers far below the peak keep their tensors apart."""
    live, best = live_bytes(blocks), apart
    for least in sorted({live[blocks[result].lifetime.first] for _, result in leads}, reverse=True):
        needed = {pair: lead for pair, lead in leads.items() if live[blocks[pair[1]].lifetime.first] >= least}
        offsets = _place_backwards(blocks, needed)
        best = offsets if extent(blocks, offsets) < extent(blocks, best) else best
    return best


def _place_backwards(blocks: Sequence[Reservation], leads: Leads) -> list[int]:
    """Each tensor lies as low as the results made from it allow. The layers' working memory takes what is left."""

    def rank(number: int) -> tuple[bool, int, int]:
        lifetime = blocks[number].lifetime
        return lifetime.first == lifetime.last, -lifetime.first, -blocks[number].size

    offsets: dict[int, int] = {}
    for number in sorted(range(len(blocks)), key=rank):
        rivals = (n for n in offsets if blocks[n].lifetime.overlaps(blocks[number].lifetime))
        taken = sorted((offsets[n], offsets[n] + leads.get((number, n), blocks[n].size)) for n in rivals)
        offsets[number] = lowest_gap(blocks[number], taken)
    return [offsets[number] for number in range(len(blocks))]
