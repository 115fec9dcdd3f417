"""Makes candidates: all of them for a small space, random ones, and the neighbours of good ones."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from tilewright.choose.mapper.arrays import SpatialLoop, full_arrays, uniform
from tilewright.choose.mapper.space import RANKS, Genes, SearchSpace

Indices = npt.NDArray[np.int64]
_LARGEST_PRIME = 4096


def _orders(space: SearchSpace) -> list[list[int]]:
    tiles: dict[int, list[int]] = {}
    for loop in space.ordered:
        tiles.setdefault(space.slots[loop].tile, []).append(len(space.slots) + loop)
    return [rows for rows in tiles.values() if len(rows) > 1]


def size_of(space: SearchSpace) -> int:
    factors = math.prod(space.slots[loop].most for loop in space.free)
    return factors * math.prod(math.factorial(len(rows)) for rows in _orders(space)) << space.flags


def enumerated(space: SearchSpace, batch: int) -> Iterator[Genes]:
    choices = [([loop], np.arange(1, space.slots[loop].most + 1)[None]) for loop in space.free]
    choices += [(rows, np.array(list(itertools.permutations(range(len(rows))))).T) for rows in _orders(space)]
    choices += [([-1 - flag], np.array([[1, 0]])) for flag in range(space.flags)]
    for start in range(0, size_of(space), batch):
        numbers = np.arange(start, min(start + batch, size_of(space)))
        genes = space.plainest(len(numbers))
        for rows, values in choices:
            numbers, digit = np.divmod(numbers, values.shape[1])
            genes[rows] = values[:, digit]
        yield genes


@functools.lru_cache(maxsize=1024)
def _divisors(extent: int) -> list[int]:
    found, rest = {1}, extent
    for prime in range(2, min(math.isqrt(extent) + 1, _LARGEST_PRIME)):
        while rest % prime == 0:
            found, rest = found | {x * prime for x in found}, rest // prime
    return sorted(found | {x * rest for x in found})


class _Table:
    """For each row, a list to draw from."""

    def __init__(self, lists: Sequence[Sequence[int]]) -> None:
        self._lengths = np.array([len(values) for values in lists])
        self._starts = self._lengths.cumsum() - self._lengths
        self._values = np.array([value for values in lists for value in values], np.int64)

    def draw(self, rows: Indices, uniform: Genes) -> Indices:
        drawn: Indices = self._values[self._starts[rows] + (uniform * self._lengths[rows]).astype(np.int64)]
        return drawn


def _ways_to_spread(space: SearchSpace) -> Iterator[tuple[list[int], Genes]]:
    """For each statement whose own spatial loops are all free: those loops, and good factors for them."""
    for statement in space.workload.statements if space.open_ended else ():
        own = (part for part in space.parts() if part.statements == (statement.name,))
        rows = [loop for part in own for loop in part.slots if space.slots[loop].split.binding]
        if rows and all(loop in space.free for loop in rows):
            slots, names = [space.slots[loop] for loop in rows], list(statement.extents)
            axes = list(dict.fromkeys((x.level, x.split.binding) for x in slots))
            loops = [
                SpatialLoop(names.index(x.split.dimension), axes.index((x.level, x.split.binding)), x.most)
                for x in slots
            ]
            sizes = tuple(space.machine.arrays[level][binding] for level, binding in axes)
            ways = [
                full_arrays(tuple(loops), tuple(statement.extents.values()), part)
                for part in (_parts(sizes, [level for level, _ in axes]) if space.is_concurrent else [sizes])
            ]
            count = min(way.shape[1] for way in ways)
            yield rows, np.stack([way[:, :count] for way in ways], 2).reshape(len(rows), -1)


def _parts(sizes: tuple[int, ...], levels: Sequence[int]) -> list[tuple[int, ...]]:
    """The axes that a statement might get, when others run beside it: some rows of the outermost array."""
    axis = max((p for p, level in enumerate(levels) if level == levels[0]), key=sizes.__getitem__)
    rows = dict.fromkeys(max(1, x) for x in (sizes[axis] - 1, 1, *(sizes[axis] * x // 4 for x in (2, 1, 3))))
    return [(*sizes[:axis], count, *sizes[axis + 1 :]) for count in rows]


class Breeder:
    def __init__(self, space: SearchSpace, seed: int) -> None:
        self._space, self._bits, slots = space, np.random.PCG64(seed), space.slots
        self._count, free = len(slots), set(space.free)
        chain_of = {loop: chain for chain in space.chains.values() for loop in chain}
        self._most = np.array([slot.most for slot in slots], float)
        self._capacity = np.array([space.machine.arrays[x.level].get(x.split.binding, 0) for x in slots], float)
        by_axis: dict[tuple[int, str], list[int]] = {}
        for position, slot in enumerate(slots):
            by_axis.setdefault((slot.tile, slot.split.binding), []).append(position)
        self._peers = [by_axis[slot.tile, slot.split.binding] for slot in slots]
        widest = max(map(len, self._peers), default=0)
        self._axis = np.array([[*peers, *[-1] * (widest - len(peers))] for peers in self._peers], np.int64).T
        """For each loop, a column with the loops that are bound to the same axis. It is padded with -1."""
        self._divisors = _Table([[x for x in _divisors(slot.extent) if x <= max(slot.most, 1)] for slot in slots])
        self._ratios = _Table([[*_divisors(slot.extent)[1:4], 2] for slot in slots])
        self._along = _Table(
            [[x for x in chain_of.get(p, ()) if x in free and x != p] or [p] for p in range(len(slots))]
        )
        self._across = _Table(
            [[x for x in peers if x in free and x != p] or [p] for p, peers in enumerate(self._peers)]
        )
        self._rest = np.array(
            [next((x for x in chain_of.get(p, ()) if slots[x].later is not None), p) for p in range(len(slots))],
            np.int64,
        )
        self._tie = np.arange(len(slots))
        for first, *others in space.ties.values():
            self._tie[others] = first
        ranks = [row for rows in _orders(space) for row in rows]
        self._rows = np.array([*space.free * 3, *ranks, *range(space.rows - space.flags, space.rows)], np.int64)
        self._ranks = ranks
        blocks = np.zeros(space.rows, np.int64)
        names = {statement.name: position for position, statement in enumerate(space.workload.statements, 1)}
        for part in space.parts():
            if len(names) > 1 and len(part.statements) == 1:
                rows = [*part.slots, *(self._count + loop for loop in part.slots), *part.keeps.values()]
                blocks[rows] = names[part.statements[0]]
        if len(names) == 1:
            dimensions = list(space.workload.statements[0].extents)
            blocks[: self._count] = [dimensions.index(slot.split.dimension) + 1 for slot in slots]
        self._arrays = list(_ways_to_spread(space))
        self._blocks = blocks
        """What is inherited as one: a statement's own choices, or with one statement, a dimension's factors."""

    def _uniform(self, *shape: int) -> Genes:
        return uniform(self._bits, *shape)

    def respread(self, genes: Genes, odds: Genes | float) -> None:
        """Gives each statement another way to fill the arrays, with that probability."""
        for rows, ways in self._arrays:
            columns = np.flatnonzero(self._uniform(genes.shape[1]) < odds)
            picks = (self._uniform(len(columns)) ** 2 * ways.shape[1]).astype(np.int64)
            genes[np.array(rows)[:, None], columns] = ways.take(picks, 1)

    def _pick(self, limit: int, count: int) -> Indices:
        return (self._uniform(count) * limit).astype(np.int64)

    def random(self, count: int) -> Genes:
        """Candidates with full arrays and tiles of all sizes. The first is the plainest."""
        space, columns = self._space, np.arange(count)
        genes, boldness = space.plainest(count), self._uniform(count)
        shared = {loop for part in space.parts() if len(part.statements) > 1 for loop in part.slots}
        for loop in (x for x in space.free if not space.slots[x].split.binding):
            drawn = self._divisors.draw(np.full(count, loop), self._uniform(count) ** (1 if loop in shared else 2))
            genes[loop] = np.where(self._uniform(count) < (0.6 if loop in shared else boldness), drawn, 1)
        for peers in dict.fromkeys(tuple(self._peers[x]) for x in space.free if space.slots[x].split.binding):
            own = np.array([loop for loop in peers if loop in space.free])
            for _ in range(3):
                rows = own[self._pick(len(own), count)]
                genes[rows, columns] = np.clip(self._filling(genes, rows, columns), 1, self._most[rows])
        self.respread(genes, 0.9 if space.is_concurrent else 0.5)
        genes[self._ranks] = np.floor(self._uniform(len(self._ranks), count) * RANKS)
        genes[2 * self._count :] = self._uniform(space.flags, count) < 0.8
        genes[:, :1] = space.plainest(1)
        return genes

    def _filling(self, genes: Genes, rows: Indices, columns: Indices) -> Genes:
        """The factor that fills the loop's axis of its array."""
        peers = self._axis.take(rows, 1)
        taken = np.where(peers < 0, 1, genes[peers, columns]).prod(0)
        filling: Genes = np.floor(self._capacity[rows] * genes[rows, columns] / taken)
        return filling

    def offspring(self, parents: Genes, islands: int, count: int) -> Genes:
        """`parents` holds the same number from each island, best first, and so does the result."""
        each = parents.shape[1] // islands
        first = np.repeat(np.arange(islands) * each, count // islands)
        genes: Genes = parents.take(first + (self._uniform(len(first)) ** 2 * each).astype(np.int64), 1)
        is_crossed = self._uniform(len(first)) < 0.2
        crossed = np.flatnonzero(is_crossed)
        inherits = (self._uniform(int(self._blocks.max()) + 1, len(crossed)) < 0.5)[self._blocks]
        mates = parents.take(first[crossed] + self._pick(each, len(crossed)), 1)
        genes[:, crossed] = np.where(inherits, mates, genes.take(crossed, 1))
        self.respread(genes, 0.15 / math.sqrt(len(self._arrays) or 1))
        self.mutate(genes, np.where(is_crossed, 0.5, 1))
        return genes

    def mutate(self, genes: Genes, odds: Genes) -> None:
        """Changes each candidate with the probability in `odds`, and some of them several times."""
        for chance in (1, 0.6, 0.25) if len(self._rows) else ():
            columns = np.flatnonzero(self._uniform(len(odds)) < chance * odds)
            rows = self._rows[self._pick(len(self._rows), len(columns))]
            factors, flags = rows < self._count, rows >= 2 * self._count
            self._change_factors(genes, rows[factors], columns[factors])
            genes[rows[flags], columns[flags]] = 1 - genes[rows[flags], columns[flags]]
            ranks = ~factors & ~flags
            genes[rows[ranks], columns[ranks]] = self._pick(RANKS, int(ranks.sum()))

    def _change_factors(self, genes: Genes, rows: Indices, columns: Indices) -> None:
        count, old = len(rows), genes[rows, columns]
        ratio, rest = self._ratios.draw(rows, self._uniform(count)), genes[self._rest[rows], columns]
        divisor = self._divisors.draw(rows, self._uniform(count))
        filling = np.where(self._capacity[rows] > 0, self._filling(genes, rows, columns), old * rest)
        sparing = np.ceil(old * rest / np.maximum(1, rest + self._pick(2, count) * 2 - 1))
        stepped = old * ratio, old * ratio, np.ceil(old / ratio), old + 1, old - 1
        options = *stepped, np.ones(count), divisor, divisor, filling, sparing
        new = np.array(options)[self._pick(len(options), count), np.arange(count)].clip(1, self._most[rows])
        # What one loop gains, another over the same dimension may lose, and so may another in the same tile.
        for table, rounded in ((self._along, np.ceil), (self._across, np.floor)):
            other = table.draw(rows, self._uniform(count))
            traded = np.clip(rounded(genes[other, columns] * old / new), 1, self._most[other])
            genes[other, columns] = np.where(self._uniform(count) < 0.4, traded, genes[other, columns])
        genes[rows, columns] = genes[self._tie[rows], columns] = new
