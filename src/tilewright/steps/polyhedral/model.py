"""A tree as integer sets: the iterations of each statement, their order, and the elements that they touch.

A buffer that is declared inside loops is a new one in each iteration, so those loops lead its subscripts. A subscript
that depends on data touches its whole axis. What a guard reads is counted as read by each statement under it.
A block is one statement, which may read and write whatever it names.
Elements are told apart by where they are stored, since the rows of a line buffer share their places.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.scalar import Expr, Load, Select
from tilewright.kernel.directive import ScheduleError
from tilewright.tree.blocks import first_statement, outer_accesses
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Assign, Block, Call, Extern, Function, Loop, Node, Require, Scope, Tile, may_reorder
from tilewright.tree.polyhedra import IslMap, IslSet, Space
from tilewright.tree.printer import format_tree

_Arrays = Mapping[str, tuple[str, int, Layout | None]]
"""For each buffer: its name in isl, how many loops are outside its declaration, and its layout if it is local."""


@dataclass(frozen=True, slots=True, eq=False)
class AccessRelation:
    element: Load
    is_write: bool
    relation: IslMap
    """It maps iterations to elements."""
    private: int
    """How many loops are outside the buffer's declaration."""

    @property
    def array(self) -> str:
        """The array's name in isl. Two declarations of one name are two arrays."""
        return str(self.relation.get_tuple_name(isl.dim_type.out))


@dataclass(frozen=True, slots=True, eq=False)
class Statement:
    name: str
    """Its name in isl."""
    node: Assign
    loops: tuple[Loop, ...]
    guards: tuple[Expr, ...]
    path: tuple[int, ...]
    """The place of each enclosing loop, and then of the statement, in a numbering of the whole tree."""
    space: Space
    domain: IslSet
    references: tuple[AccessRelation, ...]
    is_block: bool = False
    """Whether it stands for a whole block. Only the label and the origin of `node` then mean anything."""

    @property
    def may_reorder(self) -> bool:
        """Whether this is a step of a reduction whose order is free."""
        node = self.node
        return bool(node.combiner) and (may_reorder(node.float_mode) or not node.target.dtype.is_float)

    @property
    def written(self) -> list[str]:
        return [reference.element.buffer for reference in self.references if reference.is_write]

    def times(self, depth: int) -> IslMap:
        """Maps iterations to times, which run in lexicographic order. `depth` is the most loops around a statement."""
        times = [affine(self.path[0])]
        for loop, number in zip(self.loops, self.path[1:], strict=True):
            times += [var(loop.name) * (1 if loop.step > 0 else -1), affine(number)]
        return self.space.mapping(times + [affine(0)] * (2 * depth + 1 - len(times)), self.name)

    @property
    def text(self) -> str:
        return "a block whose control depends on data" if self.is_block else format_tree(self.node)

    def __str__(self) -> str:
        where = f" at {self.node.origin[0]}" if self.node.origin else ""
        return f"{self.node.label} `{self.text}`{where}"


def statements_of(function: Function, prefix: str = "S") -> list[Statement]:
    """The statements in program order."""
    found: list[Statement] = []
    arrays: _Arrays = {buffer.name: (f"A{position}", 0, None) for position, buffer in enumerate(function.parameters)}
    numbers = iter(range(len(arrays), 1 << 62))

    def visit(
        node: Node,
        loops: tuple[Loop, ...],
        guards: tuple[Expr, ...],
        path: tuple[int, ...],
        space: Space,
        arrays: _Arrays,
    ) -> None:
        match node:
            case Tile(inner, body):
                visit(
                    body, loops + inner, guards, (*path, *(next(numbers) for _ in inner)), space.inside(*inner), arrays
                )
            case Scope(children, buffers, guard):
                arrays = {
                    **arrays,
                    **{buffer.name: (f"A{next(numbers)}", len(loops), buffer.layout) for buffer in buffers},
                }
                if guard is not None:
                    guards, space = (*guards, guard), space.where(guard)
                for child in children:
                    visit(child, loops, guards, path, space, arrays)
            case Assign():
                name = f"{prefix}{len(found)}"
                references = tuple(_references(node, guards, name, space, arrays))
                place = (*path, next(numbers))
                found.append(Statement(name, node, loops, guards, place, space, space.points(name), references))
            case Block() if first := first_statement(node):
                name, unsure = f"{prefix}{len(found)}", replace(space, exact=False)
                touched = [(x.element, space, x.is_write) for x in outer_accesses(node)]
                touched += [(*read, False) for guard in guards for read in _loads(guard, space)]
                references = tuple(_relations(touched, name, space, arrays))
                whole, place = replace(first, value=first.target, combiner=""), (*path, next(numbers))
                found.append(Statement(name, whole, loops, guards, place, unsure, space.points(name), references, True))
            case Call() | Extern() | Require() if loops or not isinstance(node, Require):
                what = "loops around outside code, a call or a check of data cannot be rescheduled"
                raise ScheduleError(what, node.origin[0] if node.origin else function.name)

    visit(function.body, (), (), (), Space(function.symbols), arrays)
    return found


def _references(
    node: Assign, guards: Sequence[Expr], name: str, space: Space, arrays: _Arrays
) -> Iterator[AccessRelation]:
    sources = [node.value, *guards, *((node.target,) if node.combiner else scalar.children(node.target))]
    read = dict.fromkeys(found for source in sources for found in _loads(source, space))
    return _relations([*((*found, False) for found in read), (node.target, space, True)], name, space, arrays)


def _relations(
    touched: Iterable[tuple[Load, Space, bool]], name: str, space: Space, arrays: _Arrays
) -> Iterator[AccessRelation]:
    domains = functools.cache(lambda where: where.points(name))
    for element, where, is_write in touched:
        array, private, layout = arrays[element.buffer]
        indices = [
            *map(var, space.variables[:private]),
            *(layout.locate(element.indices) if layout else element.indices),
        ]
        relation = space.mapping([index if isinstance(index, Affine) else affine(0) for index in indices], name, array)
        for position, index in enumerate(indices):
            if not isinstance(index, Affine):
                relation = relation.eliminate(isl.dim_type.out, position, 1)
        yield AccessRelation(element, is_write, relation.intersect_domain(domains(where)), private)


def _loads(expr: Expr, space: Space) -> Iterator[tuple[Load, Space]]:
    """Each load, with the iterations that may make it."""
    if isinstance(expr, Load):
        yield expr, space
    if isinstance(expr, Select) and any(isinstance(part, scalar.Holds) for part in scalar.walk(expr.condition)):
        yield from _loads(expr.condition, space)
        yield from _loads(expr.then, space.where(expr.condition))
        yield from _loads(expr.otherwise, space.where(~expr.condition))
        return
    for child in scalar.children(expr):
        yield from _loads(child, space)


def shared_loops(a: Statement, b: Statement) -> int:
    pairs = zip(a.path[:-1], b.path[:-1], strict=False)
    return next((level for level, (x, y) in enumerate(pairs) if x != y), min(len(a.loops), len(b.loops)))


def pairs_where(a: Statement, b: Statement, condition: str) -> IslMap:
    """The pairs of an iteration `x0, x1, ...` of `a` and `y0, y1, ...` of `b` that meet a condition in isl's syntax."""
    x, y = (", ".join(f"{letter}{level}" for level in range(len(s.loops))) for letter, s in (("x", a), ("y", b)))
    return isl.Map(f"{{ {a.name}[{x}] -> {b.name}[{y}] : {condition} }}")


def carried_by(a: Statement, b: Statement, level: int) -> IslMap:
    """The pairs in one iteration of the loops outside `level`, where `b`'s comes in a later one of that loop."""
    order = f"x{level} {'<' if a.loops[level].step > 0 else '>'} y{level}"
    return pairs_where(a, b, " and ".join([*(f"x{outer} = y{outer}" for outer in range(level)), order]))


def earlier(a: Statement, b: Statement) -> IslMap:
    """The pairs in which `a`'s iteration runs before `b`'s."""
    shared = shared_loops(a, b)
    same = [f"x{level} = y{level}" for level in range(shared)]
    pairs = pairs_where(a, b, " and ".join([*same, "true" if a.path[-1] < b.path[-1] else "false"]))
    for level in range(shared):
        pairs |= carried_by(a, b, level)
    return pairs


def union(relations: Iterable[IslMap]) -> IslMap:
    """The relations as one `isl.UnionMap`."""
    return functools.reduce(lambda a, b: a.union(b), relations, isl.UnionMap("{ }"))


def maps_of(relations: IslMap) -> list[tuple[str, str, IslMap]]:
    """The parts of an `isl.UnionMap` with the names of their two ends, in an order that does not vary."""
    parts: list[IslMap] = []
    relations.foreach_map(parts.append)
    named = [(p.get_tuple_name(isl.dim_type.in_), p.get_tuple_name(isl.dim_type.out), p) for p in parts]
    return sorted((part for part in named if not part[2].is_empty()), key=lambda part: part[:2])
