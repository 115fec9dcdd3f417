"""Runs an innermost wavefront as vector code, with the fronts before it in registers.

for wave:                                      for wave:
    for i in 0..8:                                 above[0] = D[-1, wave]
        D[i, wave - i] = min(           =>         D[lane, wave - lane] = front[lane] = min(above[lane], left[lane])
            D[i - 1, wave - i],                    left[lane] = front[lane]
            D[i, wave - i - 1])                    above[lane] = front[lane - 1], from lane 1
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.scalar import Expr, Holds, Load, holds
from tilewright.tree import traversal
from tilewright.tree.nodes import LANES, REGISTERS, Assign, Buffer, Loop, Node, Scope, Tile


def as_one_store(node: Node) -> Assign | None:
    """Straight code that sets scalars of its own and then one element, as one statement. It may test no index."""
    children, local = (node.children, node.buffers) if isinstance(node, Scope) and node.guard is None else ((node,), ())
    known: dict[Expr, Expr] = {}
    for child in children:
        if (
            not isinstance(child, Assign)
            or child.combiner
            or any(isinstance(x, Holds) for x in scalar.walk(child.value))
        ):
            return None
        value = scalar.rewrite(child.value, lambda part: known.get(part, part))
        if not any(buffer.name == child.target.buffer and not buffer.shape for buffer in local):
            is_closed = not {load.buffer for load in scalar.loads(value)} & {buffer.name for buffer in local}
            return replace(child, value=value) if child is children[-1] and is_closed else None
        known[child.target] = value
    return None


def with_fronts(wave: Loop, body: Node, fresh: Callable[[str], str]) -> Node:
    """`body` is an unrolled loop that carries no dependence. It stays as it is unless it reads the wave before."""
    assert isinstance(body, Tile)
    (rows,), store = body.loops, as_one_store(body.body)
    width = (rows.stop - rows.start).constant
    if store is None or width is None or wave.name in rows.start.variables:
        return Tile((wave,), body)
    lane = fresh("lane")
    statement = traversal.substitute(store, {rows.name: rows.start + var(lane)})
    assert isinstance(statement, Assign)
    target, lanes = statement.target, Loop.over(lane, width, LANES)
    if not (trailing := _trailing(statement, wave.name, lane)):
        return Tile((wave,), body)

    def copy(into: Load, value: Expr) -> Assign:
        return Assign(into, value, float_mode=statement.float_mode, origin=statement.origin)

    front = Buffer(fresh("front"), target.dtype, (width,), level=REGISTERS)
    held = {load: replace(front, name=fresh(f"{target.buffer}_behind")) for load in trailing}
    first: list[Node] = []
    edges: list[Node] = []
    moves: list[Node] = []
    for load, (source, shift) in trailing.items():
        own, moved = held[load], Loop(lane, affine(1), affine(width), unroll=True) if shift else lanes
        first.append(Tile((lanes,), copy(own.at(var(lane)), scalar.substitute(load, {wave.name: wave.start}))))
        edges += [copy(own.at(affine(0)), scalar.substitute(load, {lane: affine(0)}))] * shift
        moves.insert(0, Tile((moved,), copy(own.at(var(lane)), held.get(source, front).at(var(lane) - shift))))
    value = scalar.rewrite(statement.value, lambda part: held[part].at(var(lane)) if part in held else part)
    step = Scope((copy(front.at(var(lane)), value), replace(statement, value=front.at(var(lane)))))
    waves = Tile((wave,), Scope((*edges, Tile((lanes,), step), *moves)))
    note = f"a front of {width} elements is one vector, and those before it stay in registers"
    return Scope((*first, waves), (front, *held.values()), holds(wave.stop - wave.start - 1), note=note)


def _trailing(statement: Assign, wave: str, lane: str) -> dict[Expr, tuple[Expr, int]]:
    """The loads that were at hand a wave earlier: each with the access that had it, and how many lanes back."""
    target, loads = statement.target, scalar.loads(statement.value)
    slopes = [(x.coefficient(wave), x.coefficient(lane)) for x in target.indices if isinstance(x, Affine)]
    regular = [(a, b) for a, b in slopes if a is not None and b is not None]
    # A register would go stale if its element could be written again.
    if not any(a * d != b * c for (a, b), (c, d) in itertools.combinations(regular, 2)):
        return {}
    found: dict[Expr, tuple[Expr, int]] = {}
    while True:
        candidates = (
            (scalar.substitute(source, {wave: var(wave) - 1, lane: var(lane) - shift}), (source, shift))
            for shift in (0, 1)
            for source in (target, *found)
        )
        if not (new := [(load, how) for load, how in candidates if load in loads and load not in found]):
            return found
        found |= dict(reversed(new))
