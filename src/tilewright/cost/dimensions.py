"""The loops around one statement, as factors of the dimensions that they were split from."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tilewright.core.density import DENSE, Density, Sides
from tilewright.core.names import identifier
from tilewright.cost.outline import Use
from tilewright.cost.tally import extents

Direction = tuple[int, ...]
"""A dimension, known by how one step along it moves every subscript of the statement."""


class Factor(NamedTuple):
    name: str
    dimension: Direction
    trips: int
    level: int
    is_spatial: bool

    def is_over(self, dimension: str) -> bool:
        """The loops over `k` are called `k`, `k1`, `k2` and so on."""
        return re.fullmatch(rf"{identifier(dimension, 'i')}[\d_]*", self.name) is not None


class Footprint(NamedTuple):
    use: Use
    strides: tuple[Mapping[Direction, int], ...]
    """For each subscript, how far one step along each dimension moves it."""

    @property
    def density(self) -> Density:
        return self.use.tensor.density or DENSE

    @property
    def shape(self) -> Sides:
        return tuple(map(int, self.use.tensor.shape))

    def moves_with(self, factor: Factor) -> bool:
        return any(factor.dimension in axis for axis in self.strides)

    def tile(self, sizes: Mapping[Direction, int]) -> Sides:
        """The box that a block of iterations touches."""
        return tuple(1 + sum(step * (sizes.get(x, 1) - 1) for x, step in axis.items()) for axis in self.strides)

    def empty(self, sizes: Mapping[Direction, int]) -> float:
        return self.density.empty(self.shape, self.tile(sizes))


def sizes_of(factors: Iterable[Factor]) -> dict[Direction, int]:
    sizes: dict[Direction, int] = {}
    for factor in factors:
        sizes[factor.dimension] = sizes.get(factor.dimension, 1) * factor.trips
    return sizes


def factored(uses: Sequence[Use]) -> tuple[list[Factor], list[Footprint]]:
    """The loops around the uses of one statement, innermost first, and how each use moves with them."""
    loops, factors = uses[0].loops, []
    ranges, steps = extents(loops), dict[Direction, str]()
    for loop in reversed(loops):
        moves = [index.coefficient(loop.name) or 0 for use in uses for index in use.subscripts]
        direction = tuple(move // (math.gcd(*moves) or 1) for move in moves)
        if (trips := ranges[loop.name][1] - ranges[loop.name][0] + 1) > 1:
            steps.setdefault(direction, loop.name)
            factors.append(Factor(loop.name, direction, trips, loop.level, bool(loop.binding)))

    def strides(use: Use) -> tuple[Mapping[Direction, int], ...]:
        return tuple({x: abs(c) for x, name in steps.items() if (c := at.coefficient(name))} for at in use.subscripts)

    return factors, [Footprint(use, strides(use)) for use in uses]
