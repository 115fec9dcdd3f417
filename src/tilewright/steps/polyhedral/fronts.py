"""Runs an innermost wavefront as vector code, with the fronts before it in registers.

for wave:                                      for wave:
    for i in 0..8:                                 above[0] = D[-1, wave]
        D[i, wave - i] = min(           =>         D[lane, wave - lane] = front[lane] = min(above[lane], left[lane])
            D[i - 1, wave - i],                    left[lane] = front[lane]
            D[i, wave - i - 1])                    above[lane] = front[lane - 1], from lane 1
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.checks import has_checks
from tilewright.core.scalar import Cast, Expr, Load, Select, holds
from tilewright.steps.polyhedral.steady_state import copy_for
from tilewright.tree import traversal
from tilewright.tree.blocks import has_data_subscripts
from tilewright.tree.nodes import LANES, REGISTERS, Assign, Buffer, Loop, Node, Scope, Tile


def as_stores(node: Node) -> list[Assign]:
    """Straight code that tests no index, as one store to each array, without its own scalars. Otherwise nothing."""
    children, local = (node.children, node.buffers) if isinstance(node, Scope) and node.guard is None else ((node,), ())
    known: dict[Expr, Expr] = {}
    stores: dict[str, Assign] = {}
    for child in children:
        if not isinstance(child, Assign) or child.combiner or (array := child.target.buffer) in stores:
            return []
        if has_checks(child.value) or has_data_subscripts(child):
            return []
        value = _replaced(child.value, known)
        if scalar.guards_in(value) or _arrays(value) & {x.name for x in local}:
            return []
        if any(buffer.name == array and not buffer.shape for buffer in local):
            known[child.target] = value
        else:
            stores[array] = replace(child, value=value)
            known = {name: held for name, held in known.items() if array not in _arrays(held)}
    return [] if stores.keys() & {buffer.name for buffer in local} else list(stores.values())


def _arrays(expr: Expr) -> set[str]:
    return {load.buffer for load in scalar.loads(expr)}


def _replaced(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    return scalar.rewrite(expr, lambda part: _narrowed(values.get(part, part)))


def _narrowed(expr: Expr) -> Expr:
    """A choice between Python's integers has 64 bits until it is converted, and would take two vectors."""
    if isinstance(expr, Cast) and isinstance(choice := expr.value, Select):
        return scalar.select(choice.condition, *(scalar.cast(x, expr.dtype) for x in (choice.then, choice.otherwise)))
    return expr


def with_fronts(wave: Loop, body: Node, fresh: Callable[[str], str]) -> Node:
    """`body` is an unrolled loop that carries no dependence. It stays as it is unless it reads the wave before."""
    assert isinstance(body, Tile)
    (rows,), lane = body.loops, fresh("lane")
    width = (rows.stop - rows.start).constant
    stores = as_stores(traversal.substitute(body.body, {rows.name: rows.start + var(lane)}))
    trailing = _trailing(stores, wave.name, lane)
    if not trailing or width is None or wave.name in rows.start.variables:
        return Tile((wave,), body)

    def register(like: Load, role: str) -> Buffer:
        return Buffer(fresh(f"{like.buffer}_{role}"), like.dtype, (width,), level=REGISTERS)

    copy = functools.partial(copy_for, stores[0])
    held = {x.target: register(x.target, "front") for x in stores} | {x: register(x, "behind") for x in trailing}
    lanes, at_hand = Loop.over(lane, width, LANES), dict[Expr, Expr]()
    first, edges, steps, moves = (list[Node]() for _ in range(4))
    for load, (source, shift) in trailing.items():
        own, moved = held[load], Loop(lane, affine(1), affine(width), unroll=True) if shift else lanes
        at_hand[load] = own.at(var(lane))
        first.append(Tile((lanes,), copy(own.at(var(lane)), scalar.substitute(load, {wave.name: wave.start}))))
        if shift:
            edges.append(copy(own.at(affine(0)), scalar.substitute(load, {lane: affine(0)})))
        moves.insert(0, Tile((moved,), copy(own.at(var(lane)), held[source].at(var(lane) - shift))))
    for store in stores:
        front = held[store.target].at(var(lane))
        steps += [copy(front, _replaced(store.value, at_hand)), replace(store, value=front)]
        at_hand[store.target] = front
    waves = Tile((wave,), Scope((*edges, Tile((lanes,), Scope(tuple(steps))), *moves)))
    note = f"a front of {width} elements is one vector, and those before it stay in registers"
    return Scope((*first, waves), tuple(held.values()), holds(wave.stop - wave.start - 1), note=note)


def _trailing(stores: Sequence[Assign], wave: str, lane: str) -> dict[Load, tuple[Load, int]]:
    """The loads that were at hand a wave earlier: each with the access that had it, and how many lanes back."""
    # A register would go stale if its element could be written again.
    targets = [store.target for store in stores if _is_written_once(store.target, wave, lane)]
    loads: dict[Expr, Load] = {load: load for store in stores for load in scalar.loads(store.value)}
    found: dict[Load, tuple[Load, int]] = {}
    while True:
        candidates = (
            (scalar.substitute(source, {wave: var(wave) - 1, lane: var(lane) - shift}), (source, shift))
            for shift in (0, 1)
            for source in (*targets, *found)
        )
        if not (new := [(loads[load], how) for load, how in candidates if load in loads and load not in found]):
            return found
        found |= dict(reversed(new))


def _is_written_once(target: Load, wave: str, lane: str) -> bool:
    slopes = [(x.coefficient(wave), x.coefficient(lane)) for x in target.indices if isinstance(x, Affine)]
    regular = [(a, b) for a, b in slopes if a is not None and b is not None]
    return any(a * d != b * c for (a, b), (c, d) in itertools.combinations(regular, 2))
