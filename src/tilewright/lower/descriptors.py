"""Turns a loop nest that only moves elements into as few started copies as its two layouts allow.

    for h in 0..10, w in 0..56, c in 0..64:      =>      start cache[0, 1, 0] <- x[row, 0, 0],
        cache[h, w + 1, c] = x[row + h, w, c]                3584 x 10 (by 3712 from 3584)

A loop over a blocked axis is first cut where either side passes from one block to the next. Loops that still have
no constant stride, and those beyond rows and planes, stay as loops around the copy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, FloorDiv, Mod, affine, maximum, minimum, var
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.scalar import Load, holds
from tilewright.tree.nodes import (
    COPY_STRIDES,
    Assign,
    Buffer,
    Loop,
    Node,
    Scope,
    StartCopy,
    Stride,
    Tile,
    nest,
    sequence,
)
from tilewright.tree.regions import ranges_inside
from tilewright.tree.simplify import simplify_tree

MAX_PIECES = 8
"""A nest is cut into at most this many pieces, since each is a statement of its own."""


@dataclass(frozen=True, slots=True)
class _Piece:
    loops: tuple[Loop, ...]
    """No bound depends on another of them."""
    ends: tuple[Load, Load]

    def addresses(self, buffers: Mapping[str, Buffer], ranges: Ranges) -> list[Affine]:
        inside = ranges_inside(self.loops, ranges)
        return [simplify(buffers[end.buffer].stored.address(end.indices), inside) for end in self.ends]

    def with_value(self, name: str, value: Affine, *loops: Loop) -> _Piece:
        """Replaces the loop `name` by `loops`."""
        target, source = (scalar.substitute(end, {name: value}) for end in self.ends)
        assert isinstance(target, Load) and isinstance(source, Load)
        return _Piece((*(loop for loop in self.loops if loop.name != name), *loops), (target, source))


def started(transfer: Tile, channel: int, buffers: Mapping[str, Buffer], ranges: Ranges) -> Node:
    statement = transfer.body
    assert isinstance(statement, Assign) and isinstance(statement.value, Load)
    pieces = [_Piece(transfer.loops, (statement.target, statement.value))]
    for loop in reversed(transfer.loops):
        cut = [part for piece in pieces for part in _straightened(piece, loop, buffers, ranges)]
        pieces = cut if len(cut) <= MAX_PIECES else pieces
    return simplify_tree(sequence(*(_described(piece, channel, buffers, ranges) for piece in pieces)), ranges)


def _divisions(addresses: list[Affine], name: str) -> list[FloorDiv | Mod]:
    atoms = (atom for address in addresses for atom, _ in address.terms)
    return [atom for atom in atoms if isinstance(atom, FloorDiv | Mod) and name in atom.value.variables]


def _straightened(piece: _Piece, loop: Loop, buffers: Mapping[str, Buffer], ranges: Ranges) -> Iterator[_Piece]:
    """Pieces in which the loop crosses no edge of a block: one loop over whole periods, and one within a stretch."""
    divisions = _divisions(piece.addresses(buffers, ranges), loop.name)
    start, stop = loop.start.constant, loop.stop.constant
    if not divisions or start is None or any(x.value.coefficient(loop.name) != 1 for x in divisions):
        yield piece
        return
    period = math.lcm(*(x.divisor for x in divisions))
    edges = {n for n in range(period) for x in divisions if (start + n + x.value.offset) % x.divisor == 0}
    edges = edges | {0, period}
    block = f"{loop.name}o"
    if stop is None:
        yield from _ragged(piece, loop, period, ranges) if len(edges) == 2 else [piece]
        return
    whole, rest = divmod(stop - start, period)
    for low, high in zip(sorted(edges), sorted(edges)[1:], strict=False):
        value = var(block) * period + var(loop.name) + start + low
        # The last, partial period may hold all of this stretch, a part of it, or none.
        if count := whole + (rest >= high):
            yield piece.with_value(loop.name, value, Loop.over(block, count), Loop.over(loop.name, high - low))
        if low < rest < high:
            yield piece.with_value(
                loop.name, value.substitute({block: affine(whole)}), Loop.over(loop.name, rest - low)
            )


def _ragged(piece: _Piece, loop: Loop, period: int, ranges: Ranges) -> Iterator[_Piece]:
    """Cuts a loop whose count varies, as in a ragged last slice, into its whole periods and the rest."""
    count, block = maximum(loop.stop - loop.start, 0), f"{loop.name}o"
    whole, rest = simplify(count // period, ranges), simplify(count % period, ranges)
    value = var(block) * period + var(loop.name) + loop.start
    yield piece.with_value(loop.name, value, Loop.over(block, whole), Loop.over(loop.name, period))
    yield piece.with_value(loop.name, value.substitute({block: whole}), Loop.over(loop.name, minimum(rest, period - 1)))


def _described(piece: _Piece, channel: int, buffers: Mapping[str, Buffer], ranges: Ranges) -> Node:
    addresses = piece.addresses(buffers, ranges)
    axes: list[tuple[Stride, tuple[Loop, ...]]] = []
    around = []
    for loop in piece.loops:
        target, source = (address.coefficient(loop.name) for address in addresses)
        if loop.extent == 1 or target is None or source is None:
            around.append(loop)
        else:
            axes.append((Stride(simplify(loop.stop - loop.start, ranges), target, source), (loop,)))
    counts = [stride.count for stride, _ in axes]
    (run, inside), *others = _joined(axes)
    others.sort(key=lambda axis: -interval(axis[0].count, ranges)[1])
    kept = sorted(others[:COPY_STRIDES], key=lambda axis: abs(axis[0].target))
    around += [loop for _, loops in others[COPY_STRIDES:] for loop in loops]
    for loop in (*inside, *(loop for _, loops in kept for loop in loops)):
        piece = piece.with_value(loop.name, loop.start)
    copy = StartCopy(*piece.ends, run.count, tuple(stride for stride, _ in kept), channel)
    return Scope((nest(around, copy),), guard=holds(*(count - 1 for count in counts)))


def _joined(axes: list[tuple[Stride, tuple[Loop, ...]]]) -> list[tuple[Stride, tuple[Loop, ...]]]:
    """Joins each axis to one that it continues on both sides. The first of the result is the contiguous run."""
    joined = [(Stride(affine(1), 1, 1), tuple[Loop, ...]())]
    for stride, loops in sorted(axes, key=lambda axis: abs(axis[0].target)):
        for position, (inner, inside) in enumerate(joined):
            count = inner.count.constant
            if count and (stride.target, stride.source) == (count * inner.target, count * inner.source):
                joined[position] = replace(inner, count=stride.count * count), loops + inside
                break
        else:
            joined.append((stride, loops))
    return joined
