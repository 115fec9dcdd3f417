"""Asks for the rows ahead of a loop that walks down a narrow strip of columns, which a processor does not foresee.

for j:                                       for j:
    for i in 0..8 unrolled:         =>           prefetch u[j, 0] + 12 rows
        ... u[j, i]                              for i in 0..8 unrolled: ... u[j, i]
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine
from tilewright.core.scalar import Load
from tilewright.core.sizes import typical
from tilewright.hardware.target import Target
from tilewright.tree.nodes import LANES, Assign, Function, Node, Prefetch, Scope, Tile
from tilewright.tree.regions import accesses
from tilewright.tree.traversal import leaves, rewrite, walk

ROWS_AHEAD = 12
_LONG_ROW = 2048
"""A processor follows shorter strides, in bytes, by itself."""
_LINE = 64


def prefetch_columns(function: Function, target: Target) -> Function:
    matrices = {x.name: x for x in function.parameters if len(x.shape) == 2 and x.layout is None}

    def rule(node: Node) -> Node:
        if not isinstance(node, Tile) or not all(isinstance(op, Assign) for op, _ in leaves(node)):
            return node
        rolled = [x for x in node.loops if not x.unroll and x.binding != LANES]
        inner = [x for part in walk(node.body) if isinstance(part, Tile) for x in part.loops]
        if not rolled or any(not x.unroll and x.binding != LANES for x in inner) or rolled[-1].binding:
            return node
        position, wanted = node.loops.index(rolled[-1]) + 1, dict[str, Prefetch]()
        down, rest = rolled[-1], node.loops[position:]
        for access in accesses(node.body, rest):
            element, across = access.element, {x.name: x for x in access.loops}
            if element.buffer not in matrices or scalar.children(element):
                continue
            (row, column), pitch = element.indices, matrices[element.buffer].shape[1]
            assert isinstance(row, Affine) and isinstance(column, Affine)
            spans = [x.stop - x.start for name, x in across.items() if column.coefficient(name) == 1]
            width = max((x.constant or math.inf for x in spans), default=math.inf) * element.dtype.size
            is_column = row.coefficient(down.name) == 1 and down.name not in column.variables
            if (
                is_column
                and not row.variables & across.keys()
                and width <= _LINE
                and typical(pitch) * element.dtype.size >= _LONG_ROW
            ):
                last = scalar.substitute(element, {name: x.stop - abs(x.step) for name, x in across.items()})
                assert isinstance(last, Load)
                wanted[element.buffer] = Prefetch(last, affine(pitch) * (ROWS_AHEAD * down.step))
        body = Scope((*wanted.values(), Tile(rest, node.body) if rest else node.body))
        return replace(node, loops=node.loops[:position], body=body) if wanted else node

    return replace(function, body=rewrite(function.body, rule)) if target.caches else function
