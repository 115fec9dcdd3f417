"""Which iterations must stay in order, because they touch one element and at least one of them writes it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import islpy as isl

from tilewright.core import scalar
from tilewright.steps.polyhedral.model import Statement, earlier, maps_of, union
from tilewright.tree.polyhedra import IslMap, IslSet, axis_range

Kind = Literal["flow", "anti", "output"]
"""A write and then a read, a read and then a write, or two writes."""

MAX_LISTED_DISTANCES = 32

_KINDS: dict[tuple[bool, bool], Kind] = {(True, False): "flow", (False, True): "anti", (True, True): "output"}


@dataclass(frozen=True, slots=True, eq=False)
class Dependence:
    kind: Kind
    source: Statement
    sink: Statement
    array: str
    pairs: IslMap

    @property
    def loops(self) -> tuple[str, ...]:
        """What distances are measured in: the outer loops that have the same names around both statements."""
        pairs = zip(self.source.loops, self.sink.loops, strict=False)
        return tuple(a.name for a, _ in itertools.takewhile(lambda pair: pair[0].name == pair[1].name, pairs))

    def differences(self) -> IslSet:
        """The sink's iteration less the source's, for any value of the symbols."""
        kind, count, pairs = isl.dim_type, len(self.loops), self.pairs
        for side in (kind.in_, kind.out):
            pairs = pairs.project_out(side, count, pairs.dim(side) - count).reset_tuple_id(side)
        return pairs.deltas().project_out(kind.param, 0, pairs.dim(kind.param)).coalesce()

    def distances(self) -> list[tuple[int | str, ...]]:
        """The distance vectors. If there are many, an entry is a direction: `+`, `0+`, `-`, `0-` or `*`."""
        left, found = self.differences(), list[IslSet]()
        while not left.is_empty() and len(found) <= MAX_LISTED_DISTANCES:
            found.append(point := left.lexmin())
            left -= point
        if not left.is_empty():
            found = [isl.Set.from_basic_set(piece) for piece in self.differences().get_basic_sets()]
        return list(dict.fromkeys(tuple(_direction(x, axis) for axis in range(len(self.loops))) for x in found))


def _direction(differences: IslSet, axis: int) -> int | str:
    low, high = axis_range(differences, axis)
    if low == high:
        return low
    return "+" if low > 0 else "0+" if low == 0 else "-" if high < 0 else "0-" if high == 0 else "*"


def conflicts(a: Statement, b: Statement) -> Iterator[Dependence]:
    """The pairs of iterations that would be a dependence if `a`'s ran first, for each kind and array."""
    found: dict[tuple[Kind, str], IslMap] = {}
    for first, second in itertools.product(a.references, b.references):
        if (first.is_write or second.is_write) and first.array == second.array:
            key = _KINDS[first.is_write, second.is_write], first.element.buffer
            pairs = first.relation.apply_range(second.relation.reverse())
            found[key] = found[key] | pairs if key in found else pairs
    for kind in _KINDS.values():
        yield from (Dependence(kind, a, b, key[1], pairs) for key, pairs in found.items() if key[0] == kind)


def is_free_reduction(dependence: Dependence) -> bool:
    """Whether it only orders the steps of a reduction that may be reordered."""
    statement = dependence.source
    if statement is not dependence.sink or not statement.may_reorder:
        return False
    # A step that also reads the array through another subscript, or in its guard, sees the partial results.
    others = (load for expr in (statement.node.value, *statement.guards) for load in scalar.loads(expr))
    return all(load.buffer != dependence.array for load in others)


def all_dependences(statements: Sequence[Statement]) -> Iterator[Dependence]:
    """The dependences between every two accesses to an element, however many others come between."""
    for a, b in itertools.product(statements, repeat=2):
        for conflict in conflicts(a, b):
            if not (pairs := conflict.pairs & earlier(a, b)).is_empty():
                yield Dependence(conflict.kind, a, b, conflict.array, pairs)


def direct_dependences(statements: Sequence[Statement], arrays: Sequence[str] = ()) -> list[Dependence]:
    """The dependences that imply all others: from the last write to each access, and from a read to the next write."""
    depth = max((len(statement.loops) for statement in statements), default=0)
    times = union(statement.times(depth) for statement in statements)
    by_name = {statement.name: statement for statement in statements}
    found = []
    for array in arrays or dict.fromkeys(name for statement in statements for name in statement.written):
        touches = [(s, r) for s in statements for r in s.references if r.element.buffer == array]
        reads = union(r.relation for _, r in touches if not r.is_write)
        writes = union(r.relation for _, r in touches if r.is_write)
        sure = union(r.relation for s, r in touches if r.is_write and _surely_writes(s))
        for (from_write, to_write), kind in _KINDS.items():
            flow = isl.UnionAccessInfo.from_sink(writes if to_write else reads).set_schedule_map(times)
            if from_write:
                flow = flow.set_must_source(sure).set_may_source(writes.subtract(sure))
            else:
                flow = flow.set_may_source(reads.subtract(sure)).set_kill(sure)
            for source, sink, pairs in maps_of(flow.compute_flow().get_may_dependence()):
                found.append(Dependence(kind, by_name[source], by_name[sink], array, pairs.coalesce()))
    order = list(_KINDS.values())
    return sorted(found, key=lambda d: (order.index(d.kind), d.source.path[-1], d.sink.path[-1]))


def _surely_writes(statement: Statement) -> bool:
    return statement.space.exact and not scalar.children(statement.node.target)
