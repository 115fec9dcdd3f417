"""What `reschedule` moves: a statement, or a few that cannot be parted, with their short loops."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from tilewright.core import scalar
from tilewright.core.affine import Affine, Symbol, var
from tilewright.core.scalar import Expr
from tilewright.steps.polyhedral.commuting import needed_dependences, tables_of
from tilewright.steps.polyhedral.dependences import Dependence
from tilewright.steps.polyhedral.expansion import hoist_buffers, is_straight
from tilewright.steps.polyhedral.model import statements_of, union
from tilewright.steps.polyhedral.privatization import privatize_arrays
from tilewright.tree import traversal
from tilewright.tree.blocks import has_blocks, has_data_subscripts, outer_accesses, statements_in
from tilewright.tree.nodes import Assign, Block, Buffer, Function, Loop, Node, Require, Scope, Tile, nest
from tilewright.tree.polyhedra import IslMap, IslSet, Space, axis_range, is_affine
from tilewright.tree.regions import Access, ranges_inside

TYPICAL_SYMBOL = 100
"""What a run-time integer is taken to be, for estimates, if no array bounds it."""
_UNBOUNDED = 1 << 24


@dataclass(frozen=True, eq=False)
class Unit:
    name: str
    node: Node
    loops: tuple[Loop, ...]
    path: tuple[int, ...]
    """Two units have the same path as far as they share loops."""
    space: Space
    domain: IslSet
    box: Mapping[str, tuple[int, int]]
    """The range of each loop, for typical values of the symbols."""
    count: float
    """An estimate of its iterations."""
    slanted: frozenset[str]
    """The loops that bound another, or that another bounds."""

    @functools.cached_property
    def labels(self) -> list[str]:
        return [statement.label for statement in statements_in(self.node)]

    @property
    def label(self) -> str:
        return "+".join(self.labels)

    @functools.cached_property
    def accesses(self) -> list[Access]:
        """Its accesses to arrays that are declared outside it."""
        local = {buffer.name for buffer in traversal.local_buffers(self.node)}
        return [access for access in outer_accesses(self.node) if access.element.buffer not in local]

    def extent(self, loop: str) -> int:
        return self.box[loop][1] - self.box[loop][0] + 1

    def is_open(self, loop: str) -> bool:
        """Whether a run-time size can make the loop longer than it typically is."""
        low, high = ranges_inside(self.loops, dict(self.space.symbols))[loop]
        return any(isinstance(name, Symbol) for name, _ in self.space.symbols) and high - low >= 2 * self.extent(loop)


Row = Mapping[Unit, Affine]
"""One level of a schedule: the value of a new loop's variable for each iteration of each unit."""


@dataclass(frozen=True, slots=True)
class Band:
    """Loops that can be permuted and tiled: no dependence that the loops outside leave goes backwards in any."""

    units: tuple[Unit, ...]
    rows: tuple[Row, ...]
    inner: tuple[Band, ...] = ()
    """The bands inside this one, in order. The innermost bands have no rows."""

    def goes_deeper(self, unit: Unit) -> bool:
        """Whether the unit has loops inside this band's."""
        return any(unit in band.units and (band.rows or band.goes_deeper(unit)) for band in self.inner)

    def with_innermost(self, row: Row) -> Band:
        """The band with one more loop around each statement, which must carry no dependence."""
        if any(map(self.goes_deeper, self.units)):
            return replace(self, inner=tuple(band.with_innermost(row) for band in self.inner))
        return Band(self.units, (*self.rows, row), self.inner or (self,))


@dataclass(frozen=True, slots=True)
class OpenNest:
    """A function as units that are free to move, because the buffers that tied them to their loops are outside."""

    units: list[Unit]
    """The units in program order."""
    dependences: IslMap
    updates: IslMap
    """The pairs of iterations that may run in either order, but not at the same time."""
    direct: list[Dependence]
    """The dependences between statements that those two come from."""
    onto: IslMap
    """It maps the iterations of statements to those of their units."""
    hoisted: tuple[Buffer, ...]
    buffers: Mapping[str, Buffer]
    requirements: tuple[Require, ...]
    freed: tuple[str, ...]
    """The arrays whose updates may come in any order, and those of which iterations now have their own copies."""


def typical_symbols(space: Space) -> dict[str, int]:
    guesses = {name: max(low, TYPICAL_SYMBOL) if high >= _UNBOUNDED else high for name, (low, high) in space.symbols}
    return {name: name.typical if isinstance(name, Symbol) else guess for name, guess in guesses.items()}


def open_nest(function: Function) -> OpenNest:
    """The chooser and then its step ask about the same function, so the last analysis is kept.

    isl reorders a set's constraints in place when it works on it. Each caller gets new sets, so that the code does not
    depend on what was asked before, and a replay gives the same bytes.
    """
    nest, dependences, updates = _analysed(function, id(function))  # equal functions may come from different lines
    units = [replace(unit, domain=unit.space.points(unit.name)) for unit in nest.units]
    return replace(nest, units=units, dependences=isl.UnionMap(dependences), updates=isl.UnionMap(updates))


@functools.lru_cache(maxsize=1)
def _analysed(function: Function, identity: int) -> tuple[OpenNest, str, str]:
    requirements = tuple(node for node in traversal.walk(function.body) if isinstance(node, Require))
    body, hoisted = hoist_buffers(privatize_arrays(function))
    opened = replace(function, parameters=(*function.parameters, *hoisted), body=body)
    units, projections, statements = list[Unit](), list[IslMap](), statements_of(opened)
    remaining = iter(statements)
    for node, loops, space in _split(body, (), Space(function.symbols), ()):
        members = [next(remaining) for _ in statements_in(node)]
        name = f"U{len(units)}"
        if members and not (domain := space.points(name)).is_empty():
            units.append(
                Unit(name, node, loops, members[0].path[: len(loops)], space, domain, *_measure(space, domain))
            )
            outer = [var(loop.name) for loop in loops]
            projections += [member.space.mapping(outer, member.name, name) for member in members]
    onto, (ordered, commuting) = union(projections), needed_dependences(statements)

    def between_units(direct: Sequence[Dependence]) -> IslMap:
        pairs = union(dependence.pairs for dependence in direct).apply_domain(onto).apply_range(onto)
        return pairs.subtract(union(unit.domain.identity() for unit in units)).coalesce()

    pairs, updates = between_units(ordered), between_units(commuting)
    buffers = traversal.declarations(opened)
    freed = (*tables_of(statements), *(x.name for x in hoisted if len(x.shape) > 1))
    found = OpenNest(units, pairs, updates, [*ordered, *commuting], onto, tuple(hoisted), buffers, requirements, freed)
    return found, str(pairs), str(updates)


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
        case Tile() | Scope() | Block() | Assign():
            node = node if has_blocks(node) else traversal.rewrite(node, _unrolled)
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
    if not isinstance(node, Assign) or scalar.guards_in(guard) or has_data_subscripts(node):
        return Scope((node,), guard=guard)
    value = scalar.apply(node.combiner, node.target, node.value) if node.combiner else node.value
    return replace(node, value=scalar.select(guard, value, node.target), combiner="")


def _measure(space: Space, domain: IslSet) -> tuple[dict[str, tuple[int, int]], float, frozenset[str]]:
    typical = domain
    for position, value in enumerate(typical_symbols(space).values()):
        typical = typical.fix_val(isl.dim_type.param, position, value)
    points = domain if typical.is_empty() else typical
    box = {name: axis_range(points, axis) for axis, name in enumerate(space.variables)}
    # Each slanted face cuts off about half.
    faces = space.inequalities(points.remove_divs().simple_hull().remove_redundancies())
    slanted = [loops for face in faces if len(loops := face.variables & box.keys()) > 1]
    count = math.prod(high - low + 1 for low, high in box.values()) / (1 + len(slanted))
    return box, count, frozenset().union(*slanted)


def original_order(units: Sequence[Unit], level: int = 0) -> tuple[Band, ...]:
    """The loops as they were written, each a band of its own."""
    bands = []
    for place, sharing in itertools.groupby(units, lambda unit: unit.path[level : level + 1]):
        members = tuple(sharing)
        if place:
            row = {unit: var(unit.loops[level].name) * (1 if unit.loops[level].step > 0 else -1) for unit in members}
            bands.append(Band(members, (row,), original_order(members, level + 1)))
        else:
            bands.append(Band(members, ()))
    return tuple(bands)
