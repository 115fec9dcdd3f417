"""Which part of a buffer a subtree touches. Halos, staged buffers, copies and traffic all come from here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.core import scalar
from tilewright.core.affine import (
    Affine,
    Atom,
    FloorDiv,
    Min,
    Mod,
    affine,
    atom_variables,
    maximum,
    minimum,
    range_length,
)
from tilewright.core.intervals import Interval, Ranges, interval, simplify
from tilewright.core.scalar import Load
from tilewright.tree.nodes import Buffer, Extern, Loop, Node, StartCopy, Tile
from tilewright.tree.traversal import children, reads, writes


@dataclass(frozen=True, slots=True)
class Span:
    """The subscripts `first..last` of one axis, both included, in terms of the loops outside a subtree."""

    first: Affine
    last: Affine

    def size(self, ranges: Ranges) -> int:
        """The most elements that it ever holds."""
        return max(0, interval(simplify(self.last - self.first, ranges), ranges)[1] + 1)


Region = tuple[Span, ...]


@dataclass(frozen=True, slots=True)
class Access:
    element: Load
    is_write: bool
    node: Node
    loops: tuple[Loop, ...]


def trip_count(loop: Loop) -> Affine:
    return range_length(loop.start, loop.stop, loop.step)


def loop_span(loop: Loop) -> Span:
    """The least and the greatest value of the loop's variable."""
    extent = loop.extent
    end = loop.stop - (1 if loop.step > 0 else -1) if extent is None else loop.start + (extent - 1) * loop.step
    return Span(loop.start, end) if loop.step > 0 else Span(end, loop.start)


def loop_interval(loop: Loop, ranges: Ranges) -> Interval:
    if loop.step == 1 and not loop.start.terms and not loop.stop.terms and loop.start.offset < loop.stop.offset:
        return loop.start.offset, loop.stop.offset - 1
    values = loop_span(loop)
    return interval(values.first, ranges)[0], interval(values.last, ranges)[1]


def ranges_inside(loops: Iterable[Loop], ranges: Ranges | None = None) -> dict[str, Interval]:
    inside = dict(ranges or {})
    for loop in loops:
        inside[loop.name] = loop_interval(loop, inside)
    return inside


def span(index: Affine, loops: Sequence[Loop]) -> Span:
    """Bounds on `index` while `loops` run, in terms of the other variables."""
    first = last = index
    names = index.variables
    for loop in reversed(loops):
        if loop.name in names:
            values = loop_span(loop)
            first, last = _extreme(first, loop.name, values, False), _extreme(last, loop.name, values, True)
            names = first.variables | last.variables
    return Span(first, last)


def _extreme(index: Affine, name: str, values: Span, greatest: bool) -> Affine:
    if name not in index.variables:
        return index
    return index.map_atoms(lambda atom, c: _extreme_atom(atom, name, values, greatest == (c > 0)))


def _extreme_atom(atom: Atom, name: str, values: Span, greatest: bool) -> Affine:
    if name not in atom_variables(atom):
        return affine(atom)
    match atom:
        case str():
            return values.last if greatest else values.first
        case FloorDiv(value, divisor):
            return _extreme(value, name, values, greatest) // divisor
        case Mod(_, divisor):
            return affine(divisor - 1 if greatest else 0)
    parts = (_extreme(part, name, values, greatest) for part in atom.values)
    return minimum(*parts) if isinstance(atom, Min) else maximum(*parts)


def bounds(index: Affine, loops: Sequence[Loop], symbols: Ranges | None = None) -> Interval:
    """Constant bounds on `index` inside `loops`. Unlike `interval`, this follows ragged and triangular loops."""
    plain = interval(index, ranges_inside(loops, symbols))
    if all(not loop.start.terms and not loop.stop.terms for loop in loops):
        return plain
    values = span(index, loops)
    low, high = interval(values.first, symbols or {})[0], interval(values.last, symbols or {})[1]
    return max(low, plain[0]), min(high, plain[1])


def accesses(node: Node, loops: tuple[Loop, ...] = ()) -> Iterator[Access]:
    """Every read and write in the subtree, in program order."""
    pending = [(node, loops)]
    while pending:
        node, loops = pending.pop()
        if isinstance(node, Tile):
            pending.append((node.body, loops + node.loops))
            continue
        yield from [Access(element, False, node, loops) for element in reads(node)]
        yield from [Access(element, True, node, loops) for element in writes(node)]
        pending += [(child, loops) for child in children(node)[::-1]]


def footprint(touched: Iterable[Access], buffer: Buffer, ranges: Ranges) -> Region | None:
    """The box of `buffer` around the accesses, or None if none is to it. `ranges` has the outer variables.

    Guards are not read, so the box of a padded read includes the padding. A subscript that depends on data,
    outside code and a started copy touch the whole axis.
    """
    boxes = [
        [
            span(index, access.loops)
            if isinstance(index, Affine) and not isinstance(access.node, Extern | StartCopy)
            else Span(affine(0), affine(extent - 1))
            for index, extent in zip(access.element.indices, buffer.shape, strict=True)
        ]
        for access in touched
        if access.element.buffer == buffer.name
    ]
    if not boxes:
        return None
    return tuple(
        Span(simplify(minimum(*(s.first for s in spans)), ranges), simplify(maximum(*(s.last for s in spans)), ranges))
        for spans in zip(*boxes, strict=True)
    )


def stride(load: Load, buffer: Buffer, name: str, ranges: Ranges) -> int | None:
    """The elements between the accesses of neighbouring iterations of `name`, or None if that is not constant."""
    if any(name in scalar.variables(index) for index in scalar.children(load)):
        return None
    return simplify(buffer.stored.address(load.indices), ranges).coefficient(name)
