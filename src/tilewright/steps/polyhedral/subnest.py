"""The state of scheduling at one depth: the iterations still to be ordered, and the dependences still to be kept."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from tilewright.core.affine import Affine, Max, Min, var
from tilewright.core.scalar import Expr
from tilewright.steps.polyhedral.model import maps_of, union
from tilewright.steps.polyhedral.units import OpenNest, Row, Unit
from tilewright.tree.polyhedra import IslMap, IslSet

Direction = Mapping[str, int]
"""How far each of a unit's own loops moves in one iteration of a new loop."""


@dataclass(frozen=True, eq=False)
class Subnest:
    """Some iterations of some units, inside the loops that have been decided so far."""

    domains: Mapping[Unit, IslSet]
    dependences: IslMap
    """The dependences among these iterations that the outer loops do not carry."""
    updates: IslMap
    """The pairs of the whole nest that may run in either order, but not at the same time."""
    outer: tuple[Row, ...] = ()
    axes: Mapping[tuple[Unit, str], Affine] = field(default_factory=dict)
    """The values that `transform` has given to names."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The sizes that `tile` has given to names."""
    threads: int = 1
    """The threads that a chooser has still to give work to."""

    @staticmethod
    def of(nest: OpenNest) -> Subnest:
        return Subnest({unit: unit.domain for unit in nest.units}, nest.dependences, nest.updates)

    @property
    def units(self) -> list[Unit]:
        return list(self.domains)

    @property
    def main(self) -> Unit:
        return max(self.domains, key=lambda unit: unit.count)

    @functools.cached_property
    def points(self) -> IslSet:
        return union(domain.identity() for domain in self.domains.values()).domain()

    def names(self, unit: Unit) -> dict[str, Affine]:
        """The value of each name that a new loop may be written in."""
        known = {name: var(name) for name in unit.space.variables}
        known |= {name: value for (owner, name), value in self.axes.items() if owner is unit}
        return known | {f"{name}_tile": known[name] // size for name, size in self.sizes.items() if name in known}

    def restricted(self, domains: Mapping[Unit, IslSet]) -> Subnest:
        """The part in `domains`, which are subsets of this one's."""
        if len(domains) == len(self.domains) and all(domain is self.domains[u] for u, domain in domains.items()):
            return self
        part = replace(self, domains={unit: domain for unit, domain in domains.items() if not domain.is_empty()})
        return replace(part, dependences=self.dependences.intersect_domain(part.points).intersect_range(part.points))

    def only(self, units: Iterable[Unit]) -> Subnest:
        return self.restricted({unit: self.domains[unit] for unit in units if unit in self.domains})

    def without(self, domains: Mapping[Unit, IslSet]) -> Subnest:
        left = {u: x for u, x in self.domains.items() if domains.get(u) is not x}
        return self.restricted({u: (x - domains[u]).coalesce() if u in domains else x for u, x in left.items()})

    def where(self, condition: Callable[[Unit], Expr]) -> Subnest:
        return self.restricted({u: x & u.space.where(condition(u)).points(u.name) for u, x in self.domains.items()})

    def inside(self, *rows: Row) -> Subnest:
        return replace(self, dependences=functools.reduce(self._tied, rows, self.dependences), outer=self.outer + rows)

    def _values(self, row: Row) -> IslMap:
        return union(unit.space.mapping([row[unit]], unit.name) for unit in self.domains)

    def _tied(self, dependences: IslMap, row: Row) -> IslMap:
        """The dependences whose two ends fall in one iteration of a loop over `row`."""
        values = self._values(row)
        return dependences.intersect(values.apply_range(values.reverse()))

    def reversed_by(self, row: Row) -> IslMap:
        """The dependences that a loop over `row` would run the wrong way round."""
        values = self._values(row)
        return self.dependences.intersect(values.lex_gt_union_map(values))

    @functools.cached_property
    def conflicts(self) -> IslMap:
        """The pairs in one iteration of the outer loops that cannot run at the same time."""
        if self.updates.is_empty():
            return self.dependences
        own = self.updates.intersect_domain(self.points).intersect_range(self.points)
        return self.dependences.union(functools.reduce(self._tied, self.outer, own))

    def races(self, row: Row) -> IslMap:
        """The conflicts between different iterations of a loop over `row`."""
        return self.conflicts.subtract(self._tied(self.conflicts, row))

    def is_parallel(self, row: Row) -> bool:
        return bool(self.conflicts.is_subset(self._tied(self.conflicts, row)))

    def components(self) -> list[Subnest]:
        """The parts that dependences tie into cycles, in an order in which they can run, and else in program order."""
        if len(self.domains) == 1:
            return [self]
        reach = {unit.name: {unit.name} for unit in self.domains}
        for source, sink, _ in maps_of(self.dependences):
            reach[source].add(sink)
        for middle in reach:
            for reached in reach.values():
                if middle in reached:
                    reached |= reach[middle]
        parts, left = list[Subnest](), self.units
        while left:
            head = next(u for u in left if all(v.name in reach[u.name] for v in left if u.name in reach[v.name]))
            parts.append(self.only(unit for unit in left if head.name in reach[unit.name]))
            left = [unit for unit in left if unit not in parts[-1].domains]
        return parts

    def moves(self, unit: Unit) -> list[Direction]:
        """A basis of the moves that change no outer loop. Rows that divide, such as those of tiles, are ignored."""
        names = unit.space.variables
        basis = [{other: int(other == name) for other in names} for name in names]
        for row in (row[unit] for row in self.outer if all(isinstance(atom, str) for atom, _ in row[unit].terms)):
            slopes = [slope(row, move) or 0 for move in basis]
            if (pivot := next((n for n, value in enumerate(slopes) if value), None)) is not None:
                chosen, scale = basis.pop(pivot), slopes.pop(pivot)
                basis = [
                    {x: move[x] * scale - chosen[x] * s for x in names} for move, s in zip(basis, slopes, strict=True)
                ]
        return [{name: step // math.gcd(*move.values()) for name, step in move.items()} for move in basis]

    def direction(self, unit: Unit, row: Row) -> Direction | None:
        """The unit's move in a loop over `row`. None if that loop runs once, or has more loops inside."""
        match self.moves(unit):
            case [move] if step := slope(row[unit], move):
                return {name: value if step > 0 else -value for name, value in move.items()}
        return None


def slope(index: Affine, move: Direction) -> int | None:
    """How much an index changes, or None if that is not constant. A clamped index is taken away from its limits."""
    found = 0
    for atom, c in index.terms:
        if isinstance(atom, str):
            found += c * move.get(atom, 0)
        elif isinstance(atom, Min | Max):
            found += c * max((slope(part, move) or 0 for part in atom.values), key=abs)
        elif any(move.get(name) for name in atom.value.variables):
            return None
    return found
