"""A step that fetches the next panel of weights from main memory while this one is being used."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, total, var
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.scalar import Load
from tilewright.core.sizes import symbols_of
from tilewright.kernel.directive import Name, Size
from tilewright.steps.loops import trip_count
from tilewright.steps.step import Step, declared
from tilewright.tree.nodes import LANES, Assign, Function, Loop, Node, Prefetch, Scope, Tile, nest
from tilewright.tree.regions import ranges_inside, span
from tilewright.tree.traversal import leaves, map_children

LEAST_DISTANCE = 4096
"""Bytes. About what arrives from main memory within its latency, several times over."""
LONGEST_BLOCK = 8192
"""Bytes. Along a run-time size, a block up to this long counts as a panel."""
FEWEST_PASSES = 2
MOST_LINES = 8
"""A step that needs more cache lines than this is left to the processor's own prefetcher."""


def _pass_number(loop: Loop, is_sized: bool) -> Affine:
    number = var(loop.name) - loop.start
    return number % FEWEST_PASSES if is_sized else number


@dataclass(frozen=True)
class PrefetchPanel(Step):
    """The loops around a register tile that do not move through `buffer` read one panel of it many times.

    The first pass over a panel would wait for memory and the others leave it idle. So each step of every pass asks
    for an equal share of the next panel, which lies straight after it. Along a run-time size, such as the length of a
    cache, there is no next panel, and each step asks for what lies a little ahead.
    """

    buffer: Name
    of: Name = ""
    line: Size = 64

    def rewrite(self, function: Function) -> Function:
        layout = declared(function, self.buffer).stored

        def visit(node: Node, outer: tuple[Loop, ...]) -> Node:
            if not isinstance(node, Tile):
                return map_children(node, lambda child: visit(child, outer))
            (op, inner), *others = leaves(node)
            loads = [x for x in scalar.loads(op.value) if x.buffer == self.buffer] if isinstance(op, Assign) else []
            depth = next(
                (p for p, loop in enumerate(node.loops) if loop.unroll or loop.binding == LANES), len(node.loops)
            )
            if others or not loads or not isinstance(op, Assign) or op.label != self.of or not op.combiner or not depth:
                return replace(node, body=visit(node.body, outer + node.loops))
            ranges = ranges_inside(outer + inner, dict(function.symbols))
            address = simplify(layout.address(loads[0].indices), ranges)
            hints = self._hints(loads[0], address, outer, inner[:depth], inner[depth:], ranges)
            return Tile(node.loops[:depth], Scope((*hints, nest(node.loops[depth:], node.body)))) if hints else node

        return replace(function, body=visit(function.body, ()))

    def _hints(
        self,
        load: Load,
        address: Affine,
        outer: tuple[Loop, ...],
        steps: tuple[Loop, ...],
        tile: tuple[Loop, ...],
        ranges: Ranges,
    ) -> list[Prefetch]:
        trips = {loop.name: interval(trip_count(loop), ranges)[1] for loop in outer + steps}
        moving = max((p + 1 for p, loop in enumerate(outer) if loop.name in address.variables), default=0)
        width = address.coefficient(steps[-1].name)
        if not width or width < 0:
            return []
        if is_sized := bool(symbols_of([steps[-1].stop])):
            # The tiles that share out the rows of a short block each make one pass over it.
            far = (p + 1 for p, loop in enumerate(outer) if abs(address.coefficient(loop.name) or 0) >= width)
            moving = max(far, default=0)
        passes = [loop for loop in outer[moving:] + steps if trips[loop.name] > 1]
        panel = width * math.prod(trips[loop.name] for loop in steps)
        if is_sized and panel * load.dtype.size > LONGEST_BLOCK:
            passes, panel, trips = [steps[-1]], width, {steps[-1].name: 1}
        elif (
            not is_sized
            and moving
            and (symbols_of([outer[moving - 1].stop]) or span(address, tile).size(ranges) > panel)
        ):
            # The tile of a few rows may take several panels, which lie one after the other.
            panel = max(panel, address.coefficient(outer[moving - 1].name) or 0)
        # A small size leaves few passes, so the first few must cover the panel. The later ones go over it again.
        sized = {x.name for x in outer[moving:] if x in passes and symbols_of([x.stop])}
        trips |= dict.fromkeys(sized, FEWEST_PASSES)
        share = math.ceil(panel / math.prod(trips[loop.name] for loop in passes))
        clock = total(
            _pass_number(loop, loop.name in sized) * math.prod(trips[later.name] for later in passes[p + 1 :])
            for p, loop in enumerate(passes)
        )
        fixed = passes if is_sized else steps
        start = scalar.substitute(load, {loop.name: loop.start for loop in (*fixed, *tile)})
        assert isinstance(start, Load)
        distance, line = max(panel, LEAST_DISTANCE // load.dtype.size), max(1, self.line // load.dtype.size)
        streams = [0] if is_sized else _panels_of_tile(address, tile, panel, ranges)
        if len(streams) > 1 and moving:
            distance = max(distance, address.coefficient(outer[moving - 1].name) or 0)
        lines = range(0, share, line) if share <= MOST_LINES * line else ()
        offsets = (stream + offset for stream in streams for offset in lines)
        return [Prefetch(start, clock * share + distance + offset) for offset in offsets]


def _panels_of_tile(address: Affine, tile: tuple[Loop, ...], panel: int, ranges: Ranges) -> list[int]:
    """Where each panel that a tile reads starts, from the first. A tile can be wider than the panels that it shares."""
    found = {0}
    for loop in (x for x in tile if x.binding != LANES and x.name in address.variables):
        first = address.substitute({loop.name: loop.start})
        for count in range(1, interval(trip_count(loop), ranges)[1]):
            apart = simplify(address.substitute({loop.name: loop.start + count}), ranges) - simplify(first, ranges)
            if not apart.terms and apart.offset >= panel and apart.offset % panel == 0:
                found.add(apart.offset)
    return sorted(found)
