"""A step that runs a whole nest inside the loops of a later one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.kernel.directive import Name, ScheduleError
from tilewright.steps.independence import carried_by
from tilewright.steps.step import Step, find_sites, labels
from tilewright.tree.nodes import Function, Node, Scope, Tile, nest
from tilewright.tree.traversal import local_buffers, read_buffers, rewrite, written_buffers


@dataclass(frozen=True)
class ShareLoops(Step):
    """Moves the statement `first` into the later nest of `second`. Both nests must start with the same `loops`.

    for i: for j: A;  for i: for k: B      =>      for i: { for j: A;  for k: B }

    Unlike `compute_at`, it keeps all of the statement's result and computes nothing twice.
    """

    loops: tuple[Name, ...]
    first: Name
    second: Name

    def rewrite(self, function: Function) -> Function:
        body = rewrite(function.body, self._joined)
        if body == function.body:
            what = f"{self.first} and then {self.second} are not in nests that start with {', '.join(self.loops)}"
            raise ScheduleError(what, remedy="Give the loops of both the same names and bounds.")
        result = replace(function, body=body)
        for site in find_sites(result, self.loops[0], self.second):
            tile = site.tile
            for name in self.loops:
                if conflict := carried_by(name, tile.loops, tile.body, site.ranges, site.buffers, reductions=True):
                    raise ScheduleError(f"may break a dependence: {conflict}")
        return result

    def _joined(self, node: Node) -> Node:
        nests, count = list(_nests(node)) if isinstance(node, Scope) else [], len(self.loops)
        a, b = (next((p for p, x in enumerate(nests) if name in labels(x)), -1) for name in (self.first, self.second))
        if not 0 <= a < b or not isinstance(first := nests[a], Tile) or not isinstance(second := nests[b], Tile):
            return node
        loops = second.loops[:count]
        if not loops or first.loops[:count] != loops or tuple(loop.name for loop in loops) != self.loops:
            return node
        if shared := shared_buffers(first, Scope(tuple(nests[a + 1 : b]))):
            raise ScheduleError(f"may break a dependence: a nest between the two also uses {min(shared)}")
        assert isinstance(node, Scope)
        moved, rest = (nest(tile.loops[count:], tile.body) for tile in (first, second))
        is_open = isinstance(rest, Scope) and rest == Scope(rest.children, rest.buffers)
        inside = rest if isinstance(rest, Scope) and is_open else Scope((rest,))
        nests[b] = Tile(loops, replace(inside, children=(moved, *inside.children)), second.level)
        return replace(node, children=(*nests[:a], *nests[a + 1 :]))


def shared_buffers(first: Node, second: Node) -> set[str]:
    """The arrays that one of the two writes and the other uses, so that their order matters."""
    written = written_buffers(first), written_buffers(second)
    shared = (written[0] & (written[1] | read_buffers(second))) | (written[1] & read_buffers(first))
    return shared - {buffer.name for buffer in local_buffers(first)}


def _nests(scope: Scope) -> Iterator[Node]:
    for child in scope.children:
        is_plain = isinstance(child, Scope) and child == Scope(child.children) and len(labels(child)) > 1
        yield from _nests(child) if isinstance(child, Scope) and is_plain else [child]
