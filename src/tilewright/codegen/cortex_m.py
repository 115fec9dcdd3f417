"""Prints the register tiles and the padded copies of microcontrollers as calls of micro-kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.codegen.expressions import Context, element, expression, first_lane
from tilewright.codegen.vectors import Lanes, lanes_of, stride
from tilewright.core import scalar
from tilewright.core.affine import Affine, maximum, minimum
from tilewright.core.intervals import interval, simplify
from tilewright.core.scalar import Holds, Load, Select, holds
from tilewright.hardware.instructions import INSTRUCTIONS
from tilewright.tree.nodes import LANES, Assign, Loop, Node, Scope, Tile
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import walk


def _strides(tile: Tile, loop: Loop, context: Context) -> tuple[int | None, ...]:
    """The steps of the sum, of the inputs and of the weights along the loop."""
    assert isinstance(tile.body, Assign)
    loads = (tile.body.target, *scalar.loads(tile.body.value))
    return tuple(stride(x, context.buffers[x.buffer], loop.name) for x in loads)


def _call(tile: Tile, numbers: Sequence[int | None], context: Context, member: str = "") -> str | None:
    """The call with the first element of each operand. A sum whose lanes are a vector is passed as that."""
    assert isinstance(tile.body, Assign)
    lane = next((x for x in tile.loops if x.binding == LANES), None)
    zero = {loop.name: Affine() for loop in tile.loops if loop is not lane}
    loads = [scalar.substitute(x, zero) for x in (tile.body.target, *scalar.loads(tile.body.value))]
    ranges = ranges_inside(tile.loops, context.ranges)
    lanes = lanes_of(lane, tile.body, context.buffers, ranges) if lane else None
    inside = replace(context, ranges=ranges, lanes=lanes)
    if None in numbers or (lane and not lanes):
        return None
    first, *others = ((first_lane if lane else element)(x, inside) for x in loads if isinstance(x, Load))
    return f"tw::{tile.instruction}<{', '.join(map(str, numbers))}>({first}{member}, {', '.join(others)});"


def dot_call(tile: Tile, context: Context) -> str | None:
    """`for g: for i: for j: for q: sum[i, j] += x[i, g, q] * w[g, j, q]`, of which only the last loop must be there."""
    assert isinstance(tile.body, Assign)
    *loops, group = tile.loops
    found: dict[str, tuple[int | None, ...]] = {}
    for loop in (x for x in loops if x.extent != 1 or x.binding):
        total, x, w = _strides(tile, loop, context)
        role = "groups" if total == 0 else "rows" if w == 0 else "columns"
        if role in found or (role != "groups" and not total) or (role == "columns" and (x, w) != (0, group.extent)):
            return None
        found[role] = loop.extent, total, x, w
    groups, rows, columns = (found.get(role, (1, 0, 0, 0)) for role in ("groups", "rows", "columns"))
    in_lanes, weights = any(x.binding for x in loops), context.buffers[scalar.loads(tile.body.value)[1].buffer]
    if _strides(tile, group, context) != (0, 1, 1) or in_lanes != (tile.body.target.buffer in context.scalar_lanes):
        return None
    # The weights are read as aligned words that never change.
    if weights.shape[-1] % 4 or not weights.constant or (in_lanes and "rows" in found):
        return None
    numbers = groups[0], rows[0], columns[0], groups[2], rows[2], groups[3], rows[1], columns[1]
    return _call(tile, numbers, context, ".lane[0]" if in_lanes else "")


def window_call(tile: Tile, context: Context) -> str | None:
    """`for r: for s: for i: sum[i] += x[r, step * i + s] * w[r, s]`, perhaps on a vector of channels."""
    assert isinstance(tile.body, Assign)
    rows, taps, results, *lane = (_strides(tile, loop, context) for loop in tile.loops)
    held, is_blended = context.vector_arrays.get(tile.body.target.buffer, (None, False))
    if lane and (lane != [(1, 1, 1)] or not held or is_blended or tile.loops[-1].extent != held.width):
        return None
    each = context.buffers[tile.body.target.buffer].shape[-1] if lane else 1
    if (rows[0], taps[0], results[0], results[2]) != (0, 0, each, 0) or bool(held) != bool(lane):
        return None
    if not taps[1] or not results[1] or results[1] % taps[1] or results[1] // taps[1] < 1:
        return None
    extents = (loop.extent for loop in tile.loops[:3])
    return _call(tile, (*extents, rows[1], taps[1], results[1] // taps[1], rows[2], taps[2]), context)


def pad_call(tile: Tile, context: Context) -> str | None:
    """`for i: for c: to[i, c] = from[i, c] if inside else fill`, in which both sides are contiguous."""
    copy, (row, *pixel) = tile.body, tile.loops
    assert isinstance(copy, Assign) and isinstance(copy.value, Select) and isinstance(copy.value.condition, Holds)
    source, size = copy.value.then, (pixel[0].extent or 0) if pixel else 1
    assert isinstance(source, Load)
    steps = ([stride(x, context.buffers[x.buffer], y.name) for y in tile.loops] for x in (copy.target, source))
    if any(own != [size, 1][: len(tile.loops)] for own in steps):
        return None
    first, stop, outside = row.start, row.stop, []
    for test in copy.value.condition.constraints:
        sign, rest = test.coefficient(row.name), test.substitute({row.name: Affine()})
        if sign not in (-1, 0, 1) or any(loop.name in test.variables for loop in pixel):
            return None
        first, stop = maximum(first, -rest) if sign == 1 else first, minimum(stop, rest + 1) if sign == -1 else stop
        outside += [] if sign else [test]

    def at(load: Load, position: Affine) -> str:
        moved = scalar.substitute(load, {row.name: position, **{loop.name: loop.start for loop in pixel}})
        return f"&{expression(moved, context).text}"

    first, stop = simplify(first, context.ranges), simplify(stop, context.ranges)
    tests = [x for x in (*outside, stop - first - 1) if interval(x, context.ranges)[0] < 0]
    start = f"{expression(holds(*tests), context).text} ? {at(source, first)} : nullptr" if tests else at(source, first)
    length, before, count = (context.index(x * size) for x in (row.stop - row.start, first - row.start, stop - first))
    fill = expression(copy.value.otherwise, context).text
    return f"tw::pad_row({at(copy.target, row.start)}, {length}, {start}, {before}, {count}, {fill});"


def saves_flash(body: Node) -> bool:
    """Whether it has a microcontroller's instruction, so that a compiler should not unroll the loops around it."""
    rows = (INSTRUCTIONS.get(x.instruction) for x in walk(body) if isinstance(x, Tile) and x.instruction)
    return any(row and (row.scalar_registers or row.kind == "pad") for row in rows)


def scalar_lanes(scope: Scope, arrays: Mapping[str, tuple[Lanes, bool]]) -> frozenset[str]:
    """The arrays of vectors that an instruction with scalar accumulators adds to."""
    tiles = (x for x in walk(scope) if isinstance(x, Tile) and x.instruction in INSTRUCTIONS)
    summing = (x for x in tiles if (row := INSTRUCTIONS[x.instruction]).scalar_registers and row.kind == "dot")
    targets = {x.body.target.buffer for x in summing if isinstance(x.body, Assign)} if arrays else set()
    return frozenset(name for name, (_, is_blended) in arrays.items() if name in targets and not is_blended)
