"""The size of a tile in a sparse format: its nonzeros, and the metadata that says where they are.

A format is a tree with a rank for each loop over the tile. A rank has a fiber for each position of the ranks outside
it, and the fiber has a position for each iteration of the loop:

    for m in 8: for k in 8        offsets       1 fiber of 8       9 pointers
    a quarter is not zero   =>    coordinates   8 fibers of 8      16 coordinates
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.density import Density
from tilewright.cost.dimensions import Factor, Footprint, sizes_of
from tilewright.hardware.sparsity import Format, FormatRank

Tiers = list[list[Factor]]
"""The loops of each rank. The ranks and their loops are innermost first."""


class Metadata(NamedTuple):
    """The entries of one kind in one rank."""

    rank: int
    """The innermost is 0."""
    entries: float
    bits: int


@dataclass(frozen=True, slots=True)
class Stored:
    """One level's tile of a tensor."""

    elements: int
    nonzeros: float
    """The mean."""
    room: int
    """The words that the fullest tile takes."""
    metadata: tuple[Metadata, ...]
    """The mean."""
    metadata_room: float
    """In bytes, for the fullest tile."""
    empty: float
    """The probability that it has only zeros."""
    fragmentation: float
    """How many times the accesses that its nonzeros would fill it takes, since a tile ends in a partial one."""


def tiers_of(form: Format | None, loops: Sequence[Factor], inner: Tiers) -> Tiers:
    """Gives a tile's loops to the ranks of its format. Loops that are left over join the last rank that takes any.

    `inner` is those of the next level in. A compressed tile is stored as a list of that level's tiles, since it could
    not be cut up later.
    """
    if form is None:
        return [list(loops)]
    if not (form.compresses and any(inner) and len(inner) < len(form.ranks)):
        inner = []
    waiting = [x for x in loops if not any(x in tier for tier in inner)]
    ranks, order = form.ranks[: len(form.ranks) - len(inner)], -1 if form.inner_first else 1
    waiting, tiers = waiting[::-order], list[list[Factor]]()
    for rank in ranks[::order]:
        groups = [x for x in rank.dimensions if waiting and any(map(waiting[0].is_over, x))]
        taken = 0 if rank.dimensions else 1
        while groups and taken < len(waiting) and any(map(waiting[taken].is_over, groups[0])):
            taken += 1
        tiers.append(waiting[:taken])
        waiting = waiting[taken:]
    tiers[-1] += waiting
    return [*inner, *(tier[::-order] for tier in tiers[::-order])]


def stored(
    operand: Footprint, form: Format, tiers: Tiers, entry_bits: int | None, access_words: float, as_timeloop: bool
) -> Stored:
    density, tile = operand.density, operand.tile(sizes_of(x for tier in tiers for x in tier))
    elements, chances = math.prod(tile), density.chances(operand.shape, tile)
    nonzeros, most = sum(count * chance for count, chance in chances), density.most(operand.shape, tile)

    def metadata(spread: Density) -> Iterator[Metadata]:
        fibers = 1
        for position, rank in zip(reversed(range(len(tiers))), form.ranks, strict=True):
            whole, part = (operand.tile(sizes_of(x for y in tiers[:n] for x in y)) for n in (position + 1, position))
            length = math.prod(operand.tile(sizes_of(tiers[position])))
            live, filled = (1 - spread.empty(operand.shape, sides) for sides in (whole, part))
            entries, pointers = _entries(rank, fibers, length, live, filled, as_timeloop) if length > 1 else (0, 0)
            needed = (length - 1).bit_length() if entry_bits is None else entry_bits
            needed = 1 if rank.encoding in ("bitmask", "flags") else needed
            yield Metadata(position, entries, _either(rank.bits, needed))
            needed = elements.bit_length() if entry_bits is None else entry_bits
            # The last rank needs no pointers: the words themselves follow.
            yield Metadata(position, pointers if position else 0, _either(rank.pointer_bits, needed))
            fibers *= length

    def evenly(count: float) -> Density:
        return Density(count / elements, "structured")

    cases = [(evenly(count), chance) for count, chance in chances] if density.distribution == "structured" else []
    weighted = [[x._replace(entries=x.entries * p) for x in metadata(case)] for case, p in cases or [(density, 1.0)]]
    accesses = sum(math.ceil(count / access_words) * chance for count, chance in chances)
    is_cut = form.compresses and 0 < nonzeros < elements
    return Stored(
        elements,
        nonzeros,
        most if form.compresses else elements,
        tuple(same[0]._replace(entries=sum(x.entries for x in same)) for same in zip(*weighted, strict=True)),
        sum(math.ceil(x.entries - 1e-9) * x.bits for x in metadata(evenly(most))) / 8,
        density.empty(operand.shape, tile),
        accesses * access_words / nonzeros if is_cut else 1,
    )


def _either(given: int | None, default: int) -> int:
    return default if given is None else given


def _entries(
    rank: FormatRank, fibers: int, length: int, live: float, filled: float, as_timeloop: bool
) -> tuple[float, float]:
    """A rank's entries and pointers, if the share `live` of its fibers and `filled` of its positions has nonzeros."""
    match rank.encoding:
        case "plain":
            return 0, 0
        case "offsets":
            return 0, fibers * (length + 1)
        case "flags":
            return fibers * length, fibers * length
    listed = fibers * length * filled
    if as_timeloop:
        # Timeloop takes the mean over all fibers for those that are not empty, and rounds it up except for runs.
        each = length * filled
        listed = fibers * live * (each if rank.encoding == "run_length" else math.ceil(each - 1e-9))
    return fibers * live * length if rank.encoding == "bitmask" else listed, listed
