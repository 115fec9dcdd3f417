"""What the accesses of a region say about its arrays: their rows, their reach, and the sizes that keep them in bounds.

a[i * n + j - 1]   is read as   a[i][j - 1], with rows of n, provided that 0 <= j - 1 < n
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import islpy as isl

from tilewright.core import scalar
from tilewright.core.affine import Affine, atom_variables, maximum, minimum, var
from tilewright.core.intervals import Interval, Ranges, simplify
from tilewright.core.scalar import holds
from tilewright.frontend.c.values import Monomial, Polynomial
from tilewright.frontend.c.variables import LONG_SIZE, Need, Place, Rows, Touch
from tilewright.steps.polyhedral.scan import extent
from tilewright.tree.polyhedra import IslSet, Space
from tilewright.tree.regions import bounds, span

_ANY: Interval = (-(1 << 24), 1 << 24)
_SHORTEST_ROW = 2


def space_of(place: Place, ranges: Ranges, *values: Affine) -> Space:
    """The iterations of a place, with those sizes as symbols that it and the values name."""
    indices = [*values, *(x for loop in place.loops for x in (loop.start, loop.stop))]
    names = frozenset().union(*(x.variables for x in indices), *map(scalar.variables, place.guards))
    symbols = sorted(names - {loop.name for loop in place.loops})
    space = Space(tuple((name, ranges.get(name, _ANY)) for name in symbols)).inside(*place.loops)
    for guard in place.guards:
        space = space.where(guard)
    return space


def failing_sizes(need: Need, ranges: Ranges) -> tuple[Space, IslSet] | None:
    """The place of the need, and the sizes at which it is not met. None if it always is."""
    if bounds(need.value, need.place.loops, ranges)[0] >= 0:
        return None
    space = space_of(need.place, ranges, need.value)
    fails = space.where(holds(-need.value - 1)).points().params().coalesce()
    return None if fails.is_empty() else (space, fails)


def within_rows(touch: Touch, shape: Sequence[Affine | None]) -> Iterator[Need]:
    """Each affine subscript must be within its extent, where that is given."""
    for axis, (index, length) in enumerate(zip(touch.indices, shape, strict=True)):
        if isinstance(index, Affine) and length is not None:
            what = f"subscript {axis + 1} of {touch.array.text} is"
            yield Need(index, touch.place, touch.node, f"{what} negative")
            yield Need(length - 1 - index, touch.place, touch.node, f"{what} past the end")


def reach(touches: Sequence[Touch], axis: int, ranges: Ranges) -> tuple[Affine, Affine] | None:
    """Bounds on a subscript in terms of the sizes, both included. None if it depends on data.

    Those of a table of rows are tight, since the pointers beyond them may not exist.
    """
    ends, is_table = [], touches[0].array.type.is_table
    for index, place in dict.fromkeys((touch.indices[axis], touch.place) for touch in touches):
        if not isinstance(index, Affine):
            return None
        plain = span(index, place.loops)
        found = None
        if is_table or any(index.variables & scalar.variables(guard) for guard in place.guards):
            space = space_of(place, ranges, index)
            values = space.points().apply(space.mapping([index]))
            if values.is_empty():
                continue
            found = extent(
                Space(space.symbols, ("#index",)),
                values,
                "#index",
                isl.Set.from_params(values.params()).add_dims(isl.dim_type.set, 1),
            )
        ends.append(
            (maximum(plain.first, found[0]), minimum(plain.last, found[1])) if found else (plain.first, plain.last)
        )
    firsts, lasts = zip(*ends or [(Affine(), Affine())], strict=True)
    return simplify(minimum(*firsts), ranges), simplify(maximum(*lasts), ranges)


def sizes_reaching(touches: Sequence[Touch], ends: tuple[Affine, Affine], ranges: Ranges) -> tuple[Space, IslSet]:
    """The sizes at which the first and the last of these rows are both sure to be accessed."""
    symbols, sure = Space(tuple(ranges.items())), dict.fromkeys((x.indices[0], x.place) for x in touches)
    sizes = symbols.context()
    for end in ends:
        reached = isl.Set.empty(sizes.get_space())
        for row, place in sure:
            space = functools.reduce(Space.where, place.guards, symbols.inside(*place.loops))
            if space.exact and isinstance(row, Affine):
                reached |= space.where(holds(row - end, end - row)).points().params()
        sizes &= reached
    return symbols, sizes.coalesce()


def find_rows(touches: Sequence[Touch]) -> Rows | None:
    """The axes of a flattened array, or None if its subscripts show only one."""
    left = {(touch.subscripts[0].index, touch.place) for touch in touches}
    if any(index is None for index, _ in left):
        return None
    quotients = {(index, place): index for index, place in sorted(left, key=str) if index is not None}
    inner: dict[tuple[Polynomial, Place], tuple[Affine, ...]] = dict.fromkeys(quotients, ())
    extents: list[Affine] = []
    while True:
        for pitch in _pitches(quotients):
            parts = {key: _split(index, pitch, key[1]) for key, index in quotients.items()}
            if all(parts.values()):
                break
        else:
            break
        extents.insert(0, pitch)
        quotients = {key: part[0] for key, part in parts.items() if part}
        inner = {key: (part[1], *inner[key]) for key, part in parts.items() if part}
    indices = {key: (first, *inner[key]) for key, index in quotients.items() if (first := index.affine) is not None}
    if not extents or len(indices) < len(quotients):
        return None
    return Rows(tuple(extents), indices)


def _pitches(indices: Mapping[tuple[Polynomial, Place], Polynomial]) -> Iterator[Affine]:
    """The lengths that the innermost rows may have, from the strides of the loops."""
    numbers, sizes, beside_columns = set[int](), dict[Affine, int](), set[Affine]()
    for (_, place), index in indices.items():
        loops = {loop.name for loop in place.loops}
        strides: dict[Monomial, list[tuple[Monomial, int]]] = {}
        for monomial, c in index.terms:
            if moving := tuple(atom for atom in monomial if atom_variables(atom) & loops):
                strides.setdefault(moving, []).append((tuple(atom for atom in monomial if atom not in moving), c))
        for stride in (Polynomial.gather(terms).affine for terms in strides.values()):
            if stride is not None and stride.terms:
                content = math.gcd(stride.offset, *(c for _, c in stride.terms))
                plain = stride.separate(content)[0] * (1 if stride.terms[0][1] > 0 else -1)
                sizes[plain] = math.gcd(sizes.get(plain, 0), content)
                beside_columns |= {plain} if len(strides) > 1 else set()
            elif stride is not None:
                numbers.add(abs(stride.offset))
    if long := [n for n in numbers if n >= LONG_SIZE and n > min(numbers)]:
        yield from (Affine((), n) for n in [math.gcd(*long)] if n >= LONG_SIZE)
    # A subscript that only one loop moves may follow a diagonal, whose stride is one more or less than a row.
    for plain in sorted(sizes, key=lambda x: (x not in beside_columns, abs(x.offset))):
        yield from dict.fromkeys((plain * sizes[plain], plain))


def _split(index: Polynomial, pitch: Affine, place: Place) -> tuple[Polynomial, Affine] | None:
    """The row and the column of a subscript, such that the column is within the row for some sizes."""
    row = Polynomial()
    if pitch.terms:
        lead, factor = pitch.terms[0]
        while found := next(((x, c) for x, c in index.terms if x.count(lead) == 1 and c % factor == 0), None):
            part = Polynomial.gather([((atom for atom in found[0] if atom != lead), found[1] // factor)])
            row, index = row + part, index - part * Polynomial.of(pitch)
    else:
        length = pitch.offset
        row = Polynomial.gather((x, c // length) for x, c in index.terms if c % length == 0 or not x)
        index -= row * Polynomial.of(pitch)
    if (column := index.affine) is None:
        return None
    space = space_of(place, {}, column, pitch)
    lengths = {x for loop in place.loops for x in (loop.stop - loop.start).variables} & dict(space.symbols).keys()
    usual = space.where(holds(pitch - _SHORTEST_ROW, *(var(x) - LONG_SIZE // 2 for x in lengths))).points().params()
    for carry in (0, 1, -1, 2):
        moved = column + pitch * carry
        outside = space.where(holds(-moved - 1)).points() | space.where(holds(moved - pitch)).points()
        if usual.is_empty() or not usual.is_subset(outside.params()):
            return row - Polynomial.of(carry), moved
    return None
