"""Prints tensorized subtrees as calls of micro-kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.codegen.expressions import Context, first_lane
from tilewright.codegen.vectors import lanes_of
from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.tree.nodes import Assign, Tile
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import substitute


def _dot(tile: Tile, context: Context) -> str | None:
    """`for lane: for q: sum[lane] += x[q] * w[lane, q]`, in which `q` and then `lane` are contiguous."""
    lane, group = tile.loops
    ranges = ranges_inside(tile.loops, context.ranges)
    update, lanes = substitute(tile.body, {group.name: Affine()}), lanes_of(lane, tile.body, context.buffers, ranges)
    assert isinstance(update, Assign)
    if lanes is None or update.target.buffer not in context.vector_arrays:
        return None
    context.headers.add("dot.h")
    inside = replace(context, ranges=ranges, lanes=lanes)
    operands = ", ".join(first_lane(load, inside) for load in (update.target, *scalar.loads(update.value)))
    return f"tw::{tile.instruction}({operands});"


INSTRUCTIONS: dict[str, Callable[[Tile, Context], str | None]] = {
    "dot_u8_i8": _dot,
    "dot_i8_i8": _dot,
    "dot_i16_i16": _dot,
}
"""Each gives the call, or None where the subtree is to be printed as its loops."""
