"""What the automatic scheduler moves: a statement, or a few that cannot be parted, with their short loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from tilewright.choose.polyhedral.expansion import is_straight
from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.scalar import Expr, Holds
from tilewright.steps.polyhedral.dependences import direct_dependences
from tilewright.steps.polyhedral.model import maps_of, statements_of, union
from tilewright.tree import traversal
from tilewright.tree.nodes import Assign, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.polyhedra import IslMap, IslSet, Space, is_affine
from tilewright.tree.regions import Access, accesses

TYPICAL_SYMBOL = 100
"""What a run-time integer is taken to be, for estimates, if no array bounds it."""
_UNBOUNDED = 1 << 24


@dataclass(frozen=True, slots=True, eq=False)
class Unit:
    name: str
    node: Node
    loops: tuple[Loop, ...]
    path: tuple[int, ...]
    """The same for two units as far as they share loops."""
    space: Space
    domain: IslSet
    box: Mapping[str, tuple[int, int]]
    """The range of each loop, for typical values of the symbols."""
    count: float
    """Roughly, its iterations."""

    @property
    def label(self) -> str:
        return "+".join(node.label for node in traversal.walk(self.node) if isinstance(node, Assign))

    @property
    def accesses(self) -> list[Access]:
        """To arrays outside it."""
        local = {buffer.name for buffer in traversal.local_buffers(self.node)}
        return [access for access in accesses(self.node) if access.element.buffer not in local]

    def extent(self, loop: str) -> int:
        return self.box[loop][1] - self.box[loop][0] + 1


Row = Mapping[Unit, Affine]
"""One level of a schedule: the value of a new loop's variable for each iteration of each unit."""


def typical_symbols(space: Space) -> dict[str, int]:
    return {name: max(low, TYPICAL_SYMBOL) if high >= _UNBOUNDED else high for name, (low, high) in space.symbols}


def units_of(function: Function) -> tuple[list[Unit], IslMap]:
    """The units in program order, and the direct dependences between their iterations."""
    units: list[Unit] = []
    projections = []
    statements = statements_of(function)
    remaining = iter(statements)
    for node, loops, space in _split(function.body, (), Space(function.symbols), ()):
        members = [next(remaining) for part in traversal.walk(node) if isinstance(part, Assign)]
        name = f"U{len(units)}"
        if members and not (domain := space.points(name)).is_empty():
            units.append(
                Unit(name, node, loops, members[0].path[: len(loops)], space, domain, *_measure(space, domain))
            )
            outer = [var(loop.name) for loop in loops]
            projections += [member.space.mapping(outer, member.name, name) for member in members]
    onto = union(projections)
    pairs = union(d.pairs for d in direct_dependences(statements)).apply_domain(onto).apply_range(onto)
    return units, pairs.subtract(union(unit.domain.identity() for unit in units)).coalesce()


def _split(
    node: Node, loops: tuple[Loop, ...], space: Space, guards: tuple[Expr, ...]
) -> Iterator[tuple[Node, tuple[Loop, ...], Space]]:
    match node:
        case Tile((first, *rest), body) if not (loops and is_straight(node)):
            yield from _split(nest(rest, body), (*loops, first), space.inside(first), guards)
        case Scope(children, (), guard) if guard is not None or not _is_recurrence(children, loops):
            if guard is not None:
                space, guards = space.where(guard), guards if is_affine(guard) else (*guards, guard)
            for child in children:
                yield from _split(child, loops, space, guards)
        case Tile() | Scope() | Assign():
            node = traversal.rewrite(node, _unrolled)
            for guard in reversed(guards):
                node = _under(guard, node)
            yield node, loops, space


def _is_recurrence(statements: Sequence[Node], loops: Sequence[Loop]) -> bool:
    """Whether a loop's statements feed each other along it: the first reads what the last wrote a step before."""
    if len(statements) < 2 or not loops or not all(isinstance(node, Assign) for node in statements):
        return False
    first, *_, last = (node for node in statements if isinstance(node, Assign))
    before = scalar.substitute(last.target, {loops[-1].name: var(loops[-1].name) - loops[-1].step})
    return before != last.target and before in scalar.loads(first.value) and first.target in scalar.loads(last.value)


def _unrolled(node: Node) -> Node:
    return replace(node, loops=tuple(replace(x, unroll=True) for x in node.loops)) if isinstance(node, Tile) else node


def _under(guard: Expr, node: Node) -> Node:
    """A condition on data around one store becomes a select, which has vector code."""
    if not isinstance(node, Assign) or any(isinstance(part, Holds) for part in scalar.walk(guard)):
        return Scope((node,), guard=guard)
    value = scalar.apply(node.combiner, node.target, node.value) if node.combiner else node.value
    return replace(node, value=scalar.select(guard, value, node.target), combiner="")


def _measure(space: Space, domain: IslSet) -> tuple[dict[str, tuple[int, int]], float]:
    typical = domain
    for position, value in enumerate(typical_symbols(space).values()):
        typical = typical.fix_val(isl.dim_type.param, position, value)
    points = domain if typical.is_empty() else typical
    box = {
        name: (points.dim_min_val(axis).to_python(), points.dim_max_val(axis).to_python())
        for axis, name in enumerate(space.variables)
    }
    # Each slanted face cuts off about half.
    faces = space.inequalities(points.remove_divs().simple_hull().remove_redundancies())
    slanted = sum(len(face.variables & box.keys()) > 1 for face in faces)
    return box, math.prod(high - low + 1 for low, high in box.values()) / (1 + slanted)


def values_of(row: Row, units: Sequence[Unit]) -> IslMap:
    return union(unit.space.mapping([row[unit]], unit.name) for unit in units)


def between(dependences: IslMap, domains: Mapping[Unit, IslSet]) -> IslMap:
    """The part with both ends in `domains`."""
    points = union(domain.identity() for domain in domains.values()).domain()
    return dependences.intersect_domain(points).intersect_range(points)


def not_carried(dependences: IslMap, row: Row, units: Sequence[Unit]) -> IslMap:
    """The part that is left to loops inside `row`. Both ends of every dependence must be among `units`."""
    values = values_of(row, units)
    return dependences.intersect(values.apply_range(values.reverse()))


def is_parallel(dependences: IslMap, row: Row, units: Sequence[Unit]) -> bool:
    return bool(dependences.is_subset(not_carried(dependences, row, units)))


def components(units: Sequence[Unit], dependences: IslMap) -> list[list[Unit]]:
    """The groups that dependences tie into cycles, in an order in which they can run, and else in program order."""
    reach = {unit.name: {unit.name} for unit in units}
    for source, sink, _ in maps_of(dependences):
        reach[source].add(sink)
    for middle in reach:
        for reached in reach.values():
            if middle in reached:
                reached |= reach[middle]
    ordered: list[list[Unit]] = []
    left = list(units)
    while left:
        head = next(u for u in left if all(v.name in reach[u.name] for v in left if u.name in reach[v.name]))
        ordered.append([unit for unit in left if head.name in reach[unit.name]])
        left = [unit for unit in left if unit not in ordered[-1]]
    return ordered
