"""Takes local buffers out of the loops that a scheduler should be free to split and reorder.

    for i, j:                                for i, j:
        scalar s = 0              becomes        C[i, j] = 0
        for k: s += A[i, k] * B[k, j]            for k: C[i, j] += A[i, k] * B[k, j]
        C[i, j] = s

Where no array element can stand in for the scalar, it gets an array of its own, with an axis for each loop.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, Symbol, affine, var
from tilewright.core.dtypes import Shape
from tilewright.core.intervals import Ranges
from tilewright.core.names import Namer
from tilewright.core.scalar import Load
from tilewright.core.sizes import bound, size, typical
from tilewright.steps.polyhedral.dependences import conflicts
from tilewright.steps.polyhedral.model import pairs_where, statements_of
from tilewright.tree import traversal
from tilewright.tree.blocks import outline
from tilewright.tree.nodes import Assign, Block, Buffer, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.regions import ranges_inside, span

SHORT_LOOP = 7
"""A loop of at most this many iterations, such as one over a filter's taps, is unrolled and not scheduled."""
MAX_UNROLLED = 160
MAX_COPIES = 1 << 16
"""The elements in all copies of an array that each iteration has for itself. More would leave the cache."""


def unrolled_size(node: Node) -> float:
    """The statements that `node` becomes with its short loops unrolled: infinite if it has another loop."""
    if isinstance(node, Tile):
        extents = [math.inf if x.extent is None or x.extent > SHORT_LOOP else max(x.extent, 1) for x in node.loops]
        return math.prod(extents) * unrolled_size(node.body)
    return 1 if isinstance(node, Block) else max(1, sum(map(unrolled_size, traversal.children(node))))


def is_straight(node: Node) -> bool:
    has_loops = any(isinstance(part, Tile) for part in outline(node))
    return not has_loops or unrolled_size(node) <= MAX_UNROLLED


def hoist_buffers(function: Function) -> tuple[Node, list[Buffer]]:
    """The body without the buffers of scopes that hold real loops, and the buffers that replace them."""
    loops = {loop.name for _, around in traversal.leaves(function.body) for loop in around}
    taken = Namer([*loops, *(buffer.name for buffer in function.parameters)])
    kept = Namer([*loops, *traversal.declarations(function)])
    largest = max((_elements(buffer.shape) for buffer in function.parameters), default=1)
    hoisted: list[Buffer] = []
    names = [buffer.name for buffer in traversal.local_buffers(function.body)]

    def visit(node: Node, outer: tuple[Loop, ...]) -> Node:
        if isinstance(node, Tile):
            return replace(node, body=visit(node.body, outer + node.loops))
        if not isinstance(node, Scope) or (outer and is_straight(node)):
            return node
        for buffer in node.buffers:
            assert isinstance(node, Scope)
            if stand_in := _stand_in(function, outer, node, buffer):
                node = _without_copies(_replaced(node, buffer, stand_in))
                continue
            name = taken(buffer.name) if names.count(buffer.name) == 1 else kept(buffer.name)
            wide, element = _expanded(replace(buffer, name=name), outer, dict(function.symbols), largest)
            hoisted.append(wide)
            node = _replaced(node, buffer, element)
        assert isinstance(node, Scope)
        return replace(node, buffers=(), children=tuple(visit(child, outer) for child in node.children))

    return visit(function.body, ()), hoisted


def _elements(shape: Shape) -> int:
    return math.prod(map(typical, shape))


def _replaced(node: Node, buffer: Buffer, element: Load) -> Node:
    def change(load: Load) -> Load:
        return replace(element, indices=element.indices + load.indices) if load.buffer == buffer.name else load

    return traversal.map_loads(node, change)


def _without_copies(scope: Node) -> Node:
    assert isinstance(scope, Scope)
    kept = (c for c in scope.children if not (isinstance(c, Assign) and not c.combiner and c.value == c.target))
    return replace(scope, children=tuple(kept))


def _stand_in(function: Function, outer: tuple[Loop, ...], scope: Scope, buffer: Buffer) -> Load | None:
    """The element that the scope ends by overwriting, if nothing else there needs what it held."""
    first, last = scope.children[0], scope.children[-1]
    if buffer.shape or scope.guard is not None or not isinstance(last, Assign) or last.target.dtype is not buffer.dtype:
        return None
    if not last.target.indices or last.target.buffer in {declared.name for declared in scope.buffers}:
        return None
    if scalar.children(last.target):
        return None
    # The model needs only the names of the arrays.
    used = traversal.read_buffers(scope) | traversal.written_buffers(scope)
    everything = tuple(replace(buffer, name=name) for name in sorted(used))
    *others, final = statements_of(Function("", everything, nest(outer, scope), function.symbols))
    same = " and ".join(["true", *(f"x{level} = y{level}" for level in range(len(outer)))])
    for statement in (*others, final):
        for conflict in conflicts(statement, final):
            is_start = statement.node is first and statement.node.target.buffer == buffer.name
            is_store = statement is final and conflict.kind != "anti"
            matters = conflict.array == last.target.buffer and not is_start and not is_store
            if matters and not (conflict.pairs & pairs_where(statement, final, same)).is_empty():
                return None
    return last.target


def _expanded(buffer: Buffer, outer: tuple[Loop, ...], symbols: Ranges, limit: int) -> tuple[Buffer, Load]:
    """Adds axes for the innermost loops, while the buffer stays within `limit` elements. Outer ones reuse it."""
    ranges, shape, indices = ranges_inside(outer, symbols), buffer.shape, list[Affine]()
    limit = min(limit, MAX_COPIES) if buffer.shape else limit
    for loop in reversed(outer):
        low, high = map(affine, ranges[loop.name])
        values = span(var(loop.name), outer)
        if (names := values.first.variables | values.last.variables) and all(isinstance(x, Symbol) for x in names):
            low, high = values.first, values.last
        extent = size(high - low + 1)
        if _elements((extent, *shape)) > limit or bound(extent) < 1:
            break
        shape = (extent, *shape)
        indices.insert(0, var(loop.name) - low)
    wide = replace(buffer, shape=shape, level="" if shape else buffer.level)
    return wide, wide.at(*indices)
