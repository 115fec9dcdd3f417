"""The state of planning at one depth: the iterations still to be ordered, and the dependences still to be kept."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.choose.polyhedral.inner_loop import Direction, direction
from tilewright.choose.polyhedral.units import Row, Unit, between, components, is_parallel, not_carried
from tilewright.tree.polyhedra import IslMap, IslSet


@dataclass(frozen=True, slots=True)
class Work:
    """Some iterations of some units, inside the loops that have been decided so far."""

    domains: Mapping[Unit, IslSet]
    dependences: IslMap
    """Those that the outer loops do not carry."""
    outer: tuple[Row, ...] = ()
    threads: int = 1
    """That are still to be given work."""

    @property
    def units(self) -> list[Unit]:
        return list(self.domains)

    @property
    def main(self) -> Unit:
        return max(self.domains, key=lambda unit: unit.count)

    def only(self, domains: Mapping[Unit, IslSet]) -> Work:
        kept = {unit: domain for unit, domain in domains.items() if not domain.is_empty()}
        return replace(self, domains=kept, dependences=between(self.dependences, kept))

    def inside(self, *rows: Row) -> Work:
        dependences = self.dependences
        for row in rows:
            dependences = not_carried(dependences, row, self.units)
        return replace(self, dependences=dependences, outer=self.outer + rows)

    def is_parallel(self, row: Row) -> bool:
        return is_parallel(self.dependences, row, self.units)

    def components(self) -> list[Work]:
        return [self.only({u: self.domains[u] for u in group}) for group in components(self.units, self.dependences)]

    def direction(self, unit: Unit, row: Row) -> Direction | None:
        """Of a loop over `row` that is the unit's last."""
        return direction(row[unit], [outer[unit] for outer in self.outer], unit.space.variables)
