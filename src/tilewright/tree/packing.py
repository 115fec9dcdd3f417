"""Packs blocks with lifetimes into one memory, so that blocks that are live together do not overlap."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tilewright.tree.liveness import Lifetime

REPAIR_BUDGET = 60_000
"""How many placements the search may try after the first orders, so that its time does not grow with the model."""


@dataclass(frozen=True, slots=True)
class Reservation:
    size: int
    lifetime: Lifetime
    alignment: int = 1


def live_bytes(blocks: Sequence[Reservation]) -> list[int]:
    """At each step. No packing is smaller than the largest."""
    changes = [0] * (max((block.lifetime.last for block in blocks), default=0) + 2)
    for block in blocks:
        changes[block.lifetime.first] += block.size
        changes[block.lifetime.last + 1] -= block.size
    return list(itertools.accumulate(changes))


def extent(blocks: Sequence[Reservation], offsets: Sequence[int]) -> int:
    return max((offset + block.size for block, offset in zip(blocks, offsets, strict=True)), default=0)


def first_gap(block: Reservation, placed: Iterable[tuple[Reservation, int]]) -> int:
    """The lowest offset at which `block` is clear of those that have theirs."""
    return lowest_gap(block, sorted((at, at + x.size) for x, at in placed if x.lifetime.overlaps(block.lifetime)))


def lowest_gap(block: Reservation, taken: Sequence[tuple[int, int]]) -> int:
    """The lowest offset at which `block` is clear of the sorted ranges in `taken`."""
    offset = 0
    for start, end in taken:
        if offset + block.size <= start:
            break
        offset = max(offset, -(-end // block.alignment) * block.alignment)
    return offset


def pack(blocks: Sequence[Reservation], limit: int | None = None) -> list[int]:
    """An offset for each block: the best of several greedy orders, improved by placing the worst block earlier.

    The search ends when it is close to the least possible, and within `limit`.
    """
    live = live_bytes(blocks)
    bound = max(live)
    neighbours = _neighbours(blocks)
    keys: list[Callable[[Reservation], tuple[int, ...]]] = [
        lambda block: (-block.size, block.lifetime.first),
        lambda block: (-max(live[block.lifetime.first : block.lifetime.last + 1]), -block.size),
        lambda block: (block.lifetime.first, -block.size),
        lambda block: (-block.lifetime.last, -block.size),
    ]
    orders = [sorted(range(len(blocks)), key=lambda number: key(blocks[number])) for key in keys]
    best: list[int] = []
    for attempt in range(len(orders) + REPAIR_BUDGET // (len(blocks) + 100)):
        order = orders[attempt % len(orders)]
        offsets = _place(blocks, order, neighbours, bound if attempt // len(orders) % 2 else None)
        if not best or extent(blocks, offsets) < extent(blocks, best):
            best = offsets
        if extent(blocks, best) <= max(bound, min(bound * 1.01, limit or math.inf)):
            break
        highest = max(order, key=lambda number: offsets[number] + blocks[number].size)
        position = order.index(highest)
        order.insert(position // 2, order.pop(position))
    return best


def _neighbours(blocks: Sequence[Reservation]) -> dict[int, list[int]]:
    found: dict[int, list[int]] = defaultdict(list)
    active: list[int] = []
    for number in sorted(range(len(blocks)), key=lambda number: blocks[number].lifetime.first):
        active = [other for other in active if blocks[other].lifetime.last >= blocks[number].lifetime.first]
        for other in active:
            found[number].append(other)
            found[other].append(number)
        active.append(number)
    return found


def _place(
    blocks: Sequence[Reservation], order: list[int], neighbours: dict[int, list[int]], ceiling: int | None
) -> list[int]:
    """Lowest fit. With a ceiling, a block that cannot lie on the floor hangs from it, which keeps the middle free."""
    offsets = [-1] * len(blocks)
    for number in order:
        block = blocks[number]
        taken = sorted((offsets[n], offsets[n] + blocks[n].size) for n in neighbours[number] if offsets[n] >= 0)
        offset = lowest_gap(block, taken)
        if ceiling is not None and offset:
            top = (ceiling - block.size) // block.alignment * block.alignment
            if top > offset and all(end <= top or start >= top + block.size for start, end in taken):
                offset = top
        offsets[number] = offset
    return offsets
