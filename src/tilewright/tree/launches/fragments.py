"""Checks that a product for the tensor cores gives each thread the sums that the instruction leaves in it.

Of each 16 x 8 sums, the thread `4 * group + member` of a warp has the rows `group` and `group + 8`, and the columns
`2 * member` and `2 * member + 1`. The product's loops must say just that:

    for group in 0..8 on threads: for member in 0..4 on threads:
        for i, half, j, pair, k:
            sum[2 * i + half, 2 * j + pair] += left[16 * i + 8 * half + group, k] * right[k, 8 * j + 2 * member + pair]
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.scalar import Load
from tilewright.tree.launches.forms import TENSOR_CORES, VECTOR_BYTES, address_of
from tilewright.tree.nodes import PRIVATE, SHARED, Assign, Buffer, Loop, Node, Scope, Tile
from tilewright.tree.traversal import map_children, substitute


def factors_of(tile: Tile) -> tuple[Load, Load]:
    """The operand that moves with the rows of a product on tensor cores, and the one that moves with its columns."""
    assert isinstance(tile.body, Assign)
    first, second = scalar.loads(tile.body.value)
    return (first, second) if tile.loops[1].name in scalar.variables(first) else (second, first)


def on_tensor_cores(
    body: Node, run: Sequence[Loop], values: Mapping[str, Affine], buffers: Mapping[str, Buffer]
) -> Node:
    """The body of the threads' loops `run`, in whose products the last two of those have their `values`."""
    lanes = [loop.name for loop in run[-2:]]

    def visit(node: Node, is_whole: bool) -> Node:
        if isinstance(node, Tile) and node.instruction in TENSOR_CORES:
            if not is_whole or not _has_fragments(node, lanes, buffers):
                what = f"the loops and arrays of {node.instruction} are not those of the instruction"
                raise TilewrightError(what, remedy="Leave out tensorize, or undo the change to the steps before it.")
            return replace(node, body=substitute(node.body, {name: values[name] for name in lanes}))
        if isinstance(node, Tile):
            is_whole = is_whole and all((x.start.variables | x.stop.variables).isdisjoint(lanes) for x in node.loops)
        elif isinstance(node, Scope) and node.guard is not None:
            is_whole = is_whole and not scalar.loads(node.guard) and scalar.variables(node.guard).isdisjoint(lanes)
        return map_children(node, lambda child: visit(child, is_whole))

    return visit(body, [loop.extent for loop in run[-2:]] == [8, 4] and all(loop.extent for loop in run))


def _has_fragments(tile: Tile, lanes: Sequence[str], buffers: Mapping[str, Buffer]) -> bool:
    assert isinstance(tile.body, Assign)
    (group, member), (i, half, j, pair, k) = lanes, (loop.name for loop in tile.loops)
    rows, halves, columns, pairs, depth = (loop.extent or 0 for loop in tile.loops)
    target, sums = tile.body.target, buffers.get(tile.body.target.buffer)
    if (halves, pairs) != (2, 2) or columns % 2 or depth % TENSOR_CORES[tile.instruction]:
        return False
    if not sums or sums.level != PRIVATE or sums.shape[1:] != (2 * rows, 2 * columns):
        return False
    if target.indices[1:] != (var(i) * 2 + var(half), var(j) * 2 + var(pair)):
        return False
    left, right = factors_of(tile)
    wanted = {left: {group: 1, half: 8, i: 16}, right: {pair: 1, member: 2, j: 8}}
    for element, steps in wanted.items():
        buffer = buffers.get(element.buffer)
        address = address_of(element, buffer, {}) if buffer else None
        if not buffer or address is None or buffer.level != SHARED:
            return False
        across, along = address.coefficient(next(iter(steps))) or 0, address.coefficient(k) or 0
        if any(address.coefficient(x) != steps.get(x, 0) * across for x in (group, member, i, half, j, pair)):
            return False
        # Halves are loaded as rows of 16 bytes.
        origin = address.substitute(dict.fromkeys((group, member, i, half, j, pair, k), Affine()))
        run = VECTOR_BYTES // element.dtype.size
        has_rows = min(across, along) == 1 and max(across, along) % run == 0 and origin % run == Affine()
        if min(across, along) < 1 or (element.dtype.size == 2 and not has_rows):
            return False
    return len(wanted) == 2
