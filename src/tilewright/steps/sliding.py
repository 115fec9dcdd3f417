"""A step that runs a chain of stages row by row, keeping only the last few rows of each in a line buffer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.core.affine import Affine, affine, maximum, minimum, var
from tilewright.core.intervals import Ranges, interval
from tilewright.core.names import Namer
from tilewright.core.scalar import holds
from tilewright.kernel.directive import Name, ScheduleError
from tilewright.kernel.window import window
from tilewright.steps.step import Step, find_sites
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import Buffer, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.regions import Span, accesses, ranges_inside
from tilewright.tree.traversal import declarations, read_buffers, rewrite, substitute, walk, writes, written_buffers


@dataclass(frozen=True)
class Slide(Step):
    """Moves the nests that make `buffers` into the loop `at`, where each makes only the rows that are new.

        for h in 0..8: t[h] = ...                       for o in -2..6:
        for o in 0..6:                          =>          t[(o + 2) % 3] = ...
            y[o] = t[o] + t[o + 1] + t[o + 2]               if o >= 0: y[o] = t[o % 3] + ...

    Nothing is computed twice. The loop starts early, to fill the buffers, and must then run in order.
    """

    buffers: tuple[Name, ...]
    """In the order in which they are made."""
    at: Name
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        sites = find_sites(function, self.at, self.of)
        if len(sites) != 1 or sites[0].before or sites[0].loop.start != Affine() or sites[0].loop.step != 1:
            raise ScheduleError(f"{self.at} is not the outermost loop of one nest, counting from 0")
        (site,) = sites

        def slide(node: Node) -> Node:
            if not isinstance(node, Scope) or site.tile not in node.children:
                return node
            makers = {name: child for child in node.children for name in written_buffers(child) if name in self.buffers}
            if makers.keys() != set(self.buffers) or not makers.keys() <= {buffer.name for buffer in node.buffers}:
                raise ScheduleError(f"{', '.join(self.buffers)} are not all made beside the loop {self.at}")
            moved, folded = self._slid(site.tile, makers, declarations(function), site.ranges)
            kept = (moved if child == site.tile else child for child in node.children if child not in makers.values())
            return replace(node, children=tuple(kept), buffers=tuple(folded.get(x.name, x) for x in node.buffers))

        return replace(function, body=rewrite(function.body, slide))

    def conflict(self, function: Function) -> str | None:
        for site in find_sites(function, self.at, self.of):
            makers = (x for x in walk(function.body) if isinstance(x, Tile) and written_buffers(x) & set(self.buffers))
            sources = set[str]().union(*(read_buffers(x) for x in makers if site.tile not in walk(x)))
            outputs = written_buffers(site.tile) & {buffer.name for buffer in function.parameters}
            if shared := sources & outputs:
                return f"{min(shared)} is read by an earlier stage, and written inside {self.at}"
        return None

    def _slid(
        self, reader: Tile, makers: Mapping[str, Node], buffers: Mapping[str, Buffer], ranges: Ranges
    ) -> tuple[Tile, dict[str, Buffer]]:
        loop, last_stage = reader.loops[0], nest(reader.loops[1:], reader.body)
        inside = ranges_inside([loop], ranges)
        # The rows that each stage reads are found from unclipped loops, which keeps them linear.
        unclipped, clipped, folded, lead = [last_stage], list[Node](), {}, 0
        for name in reversed(self.buffers):
            read = window(accesses(Scope(tuple(unclipped))), buffers[name], inside)
            region = read.needed if read else ()
            moving = [p for p, span in enumerate(region) if self.at in span.last.variables]
            step = region[moving[0]].last.coefficient(self.at) if len(moving) == 1 else None
            if not step or step < 0:
                raise ScheduleError(f"the part of {name} that is read does not advance steadily with {self.at}")
            needed = region[moving[0]]
            maker, rows = _row_loop(makers[name], buffers[name], moving[0], self.at)
            new = Span(needed.last + 1 - step, needed.last)
            unclipped.append(_with_bounds(maker, rows, new.first, new.last + 1))
            clipped.insert(
                0, _with_bounds(maker, rows, maximum(rows.start, new.first), minimum(rows.stop, new.last + 1))
            )
            folded[name] = _folded(buffers[name], moving[0], max(step, needed.size(inside)))
            lead = max(lead, -(-interval(new.first.substitute({self.at: Affine()}), ranges)[1] // step))
        body = Scope((*clipped, Scope((last_stage,), guard=holds(var(self.at)))))
        return replace(reader, loops=(replace(loop, start=affine(-lead)),), body=body), folded


def _row_loop(maker: Node, buffer: Buffer, position: int, enclosing: str) -> tuple[Tile, Loop]:
    """The nest, with no loop named like the enclosing one, and its loop over the rows."""
    tiles = [node for node in walk(maker) if isinstance(node, Tile)]
    fresh = Namer([enclosing, *(loop.name for tile in tiles for loop in tile.loops)])(enclosing)

    def renamed(node: Node) -> Node:
        if not isinstance(node, Tile):
            return node
        return replace(node, loops=tuple(replace(x, name=fresh) if x.name == enclosing else x for x in node.loops))

    maker = rewrite(substitute(maker, {enclosing: var(fresh)}), renamed)
    rows = {store.indices[position] for node in walk(maker) for store in writes(node) if store.buffer == buffer.name}
    for loop in maker.loops if isinstance(maker, Tile) else ():
        if rows == {var(loop.name)} and loop.step == 1:
            assert isinstance(maker, Tile)
            return maker, loop
    raise ScheduleError(f"no outer loop of the nest that makes {buffer.name} runs along its axis {position}")


def _with_bounds(tile: Tile, rows: Loop, start: Affine, stop: Affine) -> Tile:
    others = (loop for loop in tile.loops if loop != rows)
    return replace(tile, loops=(replace(rows, start=start, stop=stop), *others))


def _folded(buffer: Buffer, position: int, rows: int) -> Buffer:
    if rows >= buffer.shape[position]:
        return buffer
    stored, name = buffer.stored, f"d{position}"
    indices = tuple(index.substitute({name: axis(position) % rows}) for index in stored.indices)
    least = Layout.of(buffer.shape, indices).shape
    shape = (
        new if name in index.variables else old
        for index, old, new in zip(stored.indices, stored.shape, least, strict=True)
    )
    return replace(buffer, layout=Layout(indices, tuple(shape)))
