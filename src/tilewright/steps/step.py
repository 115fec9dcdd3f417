"""The base of the steps that shape a tree, and how they find their loops.

A step names loops by their variable. Where several nests use one name, `of` picks those around the statements with
that label. A step that finds several loops of the name, as after `Peel`, changes them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.core.diagnostics import suggest
from tilewright.core.intervals import Ranges
from tilewright.core.names import Namer
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Directive, ScheduleError
from tilewright.tree.nodes import Assign, Block, Buffer, Function, Loop, Node, Scope, Tile
from tilewright.tree.regions import ranges_inside
from tilewright.tree.simplify import narrowed, simplify_function
from tilewright.tree.traversal import children, declarations, map_children, walk


@dataclass(frozen=True)
class Step(Directive):
    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        """The steps that carry this one out. A shorthand gives several, and a step may look up its target here."""
        return (self,)

    def rewrite(self, function: Function) -> Function:
        """Carries the step out, without asking whether dependences allow it."""
        raise NotImplementedError

    def conflict(self, function: Function) -> str | None:
        """None if a quick test on the subscripts shows that the step is legal. Otherwise, the dependence in doubt."""
        return None


@dataclass(frozen=True)
class Simplify(Step):
    """Drops loops of one iteration and guards that are decided, and joins directly nested loops into one tile."""

    def rewrite(self, function: Function) -> Function:
        return simplify_function(function)


def declared(function: Function, name: str) -> Buffer:
    buffers = declarations(function)
    if name not in buffers:
        raise ScheduleError(f"there is no array {name!r}", remedy=suggest(name, buffers))
    return buffers[name]


def fresh_name(function: Function, wanted: str) -> str:
    loops = (loop.name for node in walk(function.body) if isinstance(node, Tile) for loop in node.loops)
    return Namer([*loops, *declarations(function)])(wanted)


@dataclass(frozen=True, slots=True)
class Site:
    """A loop in its place."""

    tile: Tile
    position: int
    ranges: Ranges
    """Of the variables outside the tile."""
    buffers: Mapping[str, Buffer]

    @property
    def loop(self) -> Loop:
        return self.tile.loops[self.position]

    @property
    def before(self) -> tuple[Loop, ...]:
        return self.tile.loops[: self.position]

    @property
    def after(self) -> tuple[Loop, ...]:
        return self.tile.loops[self.position + 1 :]

    def with_loops(self, *loops: Loop) -> Tile:
        """The tile, with `loops` in place of this one."""
        return replace(self.tile, loops=(*self.before, *loops, *self.after))

    def around(self, loops: tuple[Loop, ...], body: Node) -> Node:
        """The tile, with these loops and this body."""
        return replace(self.tile, loops=loops, body=body) if loops else body


def labels(node: Node) -> set[str]:
    return {part.label for part in walk(node) if isinstance(part, Assign)}


def _site_at(node: Node, name: str, of: str, ranges: Ranges, buffers: Mapping[str, Buffer]) -> Site | None:
    if isinstance(node, Tile):
        for position, loop in enumerate(node.loops):
            if loop.name == name and (not of or of in labels(node)):
                return Site(node, position, ranges, buffers)
    return None


def _inside(node: Node, ranges: Ranges, buffers: Mapping[str, Buffer]) -> tuple[Ranges, Mapping[str, Buffer]]:
    if isinstance(node, Tile):
        return ranges_inside(node.loops, ranges), buffers
    if isinstance(node, Scope):
        return narrowed(ranges, node.guard), {**buffers, **{buffer.name: buffer for buffer in node.buffers}}
    return ranges, buffers


def find_sites(function: Function, name: str, of: str = "") -> list[Site]:
    def search(node: Node, ranges: Ranges, buffers: Mapping[str, Buffer]) -> Iterator[Site]:
        if site := _site_at(node, name, of, ranges, buffers):
            yield site
        elif children(node) and not isinstance(node, Block):
            inside = _inside(node, ranges, buffers)
            for child in children(node):
                yield from search(child, *inside)

    return list(search(function.body, dict(function.symbols), {buffer.name: buffer for buffer in function.parameters}))


def change_loops(function: Function, name: str, of: str, change: Callable[[Site], Node]) -> Function:
    """Replaces the tile of each loop called `name`."""
    found = False

    def visit(node: Node, ranges: Ranges, buffers: Mapping[str, Buffer]) -> Node:
        nonlocal found
        if site := _site_at(node, name, of, ranges, buffers):
            found = True
            return change(site)
        if isinstance(node, Block) or not any(isinstance(child, Tile | Scope) for child in children(node)):
            return node
        inside = _inside(node, ranges, buffers)
        return map_children(node, lambda child: visit(child, *inside))

    body = visit(function.body, dict(function.symbols), {buffer.name: buffer for buffer in function.parameters})
    if not found:
        if of and of not in labels(body):
            raise ScheduleError(f"there is no statement {of!r}", remedy=suggest(of, sorted(labels(body))))
        tiles = (node for node in walk(body) if isinstance(node, Tile) and (not of or of in labels(node)))
        known = dict.fromkeys(loop.name for tile in tiles for loop in tile.loops)
        if name in known:
            remedy = "Write the step below inside('S1'):, with the label of a statement in the loop."
            raise ScheduleError(f"the loop {name!r} is under control that depends on data", remedy=remedy)
        around = f" around {of!r}" if of else ""
        raise ScheduleError(f"there is no loop {name!r}{around}", remedy=suggest(name, known))
    return replace(function, body=body)
