"""Puts a barrier between any two parts of a block where one thread may touch what another has written or will write.

for thread: tile[thread] = x[thread]                   for thread: tile[thread] = x[thread]
for thread: y[thread] = tile[31 - thread]     =>       barrier
                                                       for thread: y[thread] = tile[31 - thread]
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.core.affine import Affine, Mod
from tilewright.core.scalar import Expr, Load
from tilewright.tree.launches.forms import ASYNC_COPY, is_thread_nest
from tilewright.tree.nodes import SHARED, Barrier, Buffer, Extern, Node, Scope, Tile, WaitForCopies, nest
from tilewright.tree.traversal import children, free_variables, reads, walk, writes


@dataclass(frozen=True, slots=True)
class _Touch:
    array: str
    is_write: bool
    is_async: bool
    first: Affine | None
    """Its first subscript, if all threads have the same. That tells the two halves of a double buffer apart."""
    owner: Hashable
    """Two touches with the same owner give each element to the same thread. None says nothing."""
    variables: frozenset[str]
    """The loops of the block that `first` and `owner` depend on."""


Touches = frozenset[_Touch]


def insert_barriers(body: Scope, buffers: Mapping[str, Buffer]) -> Node:
    """`buffers` are those in global memory. A barrier also waits for the copies that are under way."""
    if not any(map(is_thread_nest, walk(body))):
        return body
    memory = {*buffers, *(buffer.name for buffer in body.buffers if buffer.level == SHARED)}
    return Scope(tuple(_Placer(memory).visit(body, frozenset())[0]))


def _may_conflict(earlier: _Touch, later: _Touch) -> bool:
    if earlier.array != later.array or not (earlier.is_write or later.is_write):
        return False
    if earlier.first is not None and later.first is not None and _differ(earlier.first, later.first):
        return False
    return earlier.is_async or later.is_async or earlier.owner is None or earlier.owner != later.owner


def _differ(first: Affine, second: Affine) -> bool:
    match first.terms, second.terms:
        case ((Mod(a, divisor), 1),), ((Mod(b, other), 1),) if divisor == other and first.offset == second.offset:
            return bool(((a - b) % divisor).constant)
    return bool((first - second).constant)


def _later(touches: Iterable[_Touch], loop: str) -> Touches:
    """The touches as another iteration of the loop sees them."""
    return frozenset(replace(x, first=None, owner=None) if loop in x.variables else x for x in touches)


class _Placer:
    def __init__(self, memory: set[str]) -> None:
        self.memory = memory

    def visit(self, node: Node, pending: Touches) -> tuple[list[Node], Touches]:
        """The nodes that replace `node`, and the touches after them that no barrier has followed yet."""
        if isinstance(node, Tile) and not is_thread_nest(node):
            return self._loop(node, pending)
        if not isinstance(node, Scope):
            before, pending = self._cleared(pending, own := self._touches(node))
            return [*before, node], pending | own
        # What a guard holds may be skipped, so its barrier stands outside.
        before, pending = self._cleared(pending, self._touches(node)) if node.guard is not None else ([], pending)
        parts, inside = list[Node](), pending | self._touches(Scope((), guard=node.guard))
        for child in node.children:
            nodes, inside = self.visit(child, inside)
            parts += nodes
        return [*before, replace(node, children=tuple(parts))], inside if node.guard is None else inside | pending

    def _loop(self, tile: Tile, pending: Touches) -> tuple[list[Node], Touches]:
        loop, entry = tile.loops[0], pending
        while True:
            nodes, left = self.visit(nest(tile.loops[1:], tile.body), entry)
            if (carried := _later(left, loop.name)) <= entry:
                return [Tile((loop,), Scope(tuple(nodes)))], carried if loop.extent else carried | pending
            entry |= carried

    def _cleared(self, pending: Touches, own: Touches) -> tuple[list[Node], Touches]:
        if not any(_may_conflict(earlier, later) for earlier in pending for later in own):
            return [], pending
        return [WaitForCopies(), Barrier()] if any(x.is_async for x in pending) else [Barrier()], frozenset()

    def _touches(self, node: Node) -> Touches:
        outer = frozenset(free_variables(node))
        return frozenset(self._found(node, (), outer, False))

    def _found(self, node: Node, path: tuple[object, ...], outer: frozenset[str], is_async: bool) -> Iterator[_Touch]:
        """`path` has the loops and guards around the node, within the part whose free variables are `outer`."""
        for is_write, elements in ((False, reads(node)), (True, writes(node))):
            for element in (x for x in elements if x.buffer in self.memory):
                yield _touch(element, is_write, is_async and is_write, () if isinstance(node, Extern) else path, outer)
        if isinstance(node, Tile):
            path, is_async = (*path, node.loops), node.instruction == ASYNC_COPY
        elif isinstance(node, Scope) and node.guard is not None:
            path = (*path, node.guard)
        for child in children(node):
            yield from self._found(child, path, outer, is_async)


def _touch(element: Load, is_write: bool, is_async: bool, path: tuple[object, ...], outer: frozenset[str]) -> _Touch:
    is_affine = not any(isinstance(index, Expr) for index in element.indices)
    in_threads = bool(path) and isinstance(loops := path[0], tuple) and bool(loops[0].binding)
    has_data = any(isinstance(x, Expr) and reads(Scope((), guard=x)) for x in path)
    first = element.indices[0] if path and element.indices else None
    first = first if isinstance(first, Affine) and first.variables <= outer else None
    owner = (element, path) if is_affine and in_threads and not has_data else None
    return _Touch(element.buffer, is_write, is_async, first, owner, outer)
