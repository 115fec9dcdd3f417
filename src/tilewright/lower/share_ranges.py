"""Gives each thread one contiguous share of a nest's parallel loop whose length is known only at run time.

for i in 0..n on cores:        =>      for share in 0..2 on cores:
    ...                                    i_first, i_end = n * share / 2, n * (share + 1) / 2
                                           for i in i_first..i_end: ...

Neighbouring iterations read the same rows and write the same cache lines, so they are best run by one core.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Symbol, maximum, var
from tilewright.core.dtypes import DType
from tilewright.core.intervals import interval, simplify
from tilewright.core.names import Namer
from tilewright.core.scalar import Const, Position
from tilewright.core.sizes import Dimension
from tilewright.steps.polyhedral.units import typical_symbols
from tilewright.tree.blocks import has_blocks
from tilewright.tree.nodes import CORES, Block, DataIndex, Function, Loop, Node, Tile
from tilewright.tree.polyhedra import Space
from tilewright.tree.traversal import declarations, leaves, map_children


def share_ranges(function: Function, threads: int) -> Function:
    """A loop is left to be dealt out in turn if its bounds move with other loops, or its work depends on data."""
    ranges, typical = dict(function.symbols), typical_symbols(Space(function.symbols))
    loops = (loop.name for _, around in leaves(function.body) for loop in around)
    fresh = Namer([*loops, *declarations(function), *(x.removeprefix(Symbol.MARK) for x in ranges)])
    share = Loop.over(fresh("share"), threads, CORES)

    def visit(node: Node) -> Node:
        if not isinstance(node, Tile) or not (loop := next((x for x in node.loops if x.binding == CORES), None)):
            return map_children(node, visit)
        is_settled = (loop.start.variables | loop.stop.variables) <= ranges.keys() and not has_blocks(node)
        count, position = maximum(loop.stop - loop.start, 0), node.loops.index(loop)
        if loop.extent is not None or loop.step != 1 or not is_settled or interval(count, ranges)[1] <= threads:
            return node
        count, (low, high) = simplify(count, ranges), interval(loop.start, ranges)
        high, ends = max(high, interval(loop.stop, ranges)[1]), list[DataIndex]()
        for later, suffix in enumerate(("first", "end")):
            usual = int((loop.start + count * later // threads).evaluate(typical))
            offset = scalar.apply("div", Position(count) * Position(var(share.name) + later), Const(threads, DType.I64))
            value = offset if loop.start.constant == 0 else Position(loop.start) + offset
            ends.append(DataIndex(Dimension(fresh(f"{loop.name}_{suffix}"), low, high, usual, measured=True), value))
        own = Loop(loop.name, var(ends[0].name), var(ends[1].name))
        body = Block(replace(node, loops=(own, *node.loops[position + 1 :])), indices=tuple(ends))
        return Tile((*node.loops[:position], share), body)

    return replace(function, body=visit(function.body)) if threads > 1 else function
