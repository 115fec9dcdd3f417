"""Prints tensorized subtrees as calls of micro-kernels."""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.codegen.cortex_m import dot_call, pad_call, window_call
from tilewright.codegen.expressions import Context, element, expression, first_lane
from tilewright.codegen.spelling import literal
from tilewright.codegen.vectors import lanes_of, stride
from tilewright.core import scalar
from tilewright.core.affine import Affine, total
from tilewright.core.intervals import Ranges, interval
from tilewright.core.scalar import Apply, Load
from tilewright.hardware.instructions import INSTRUCTIONS
from tilewright.kernel.reads import quantization_of
from tilewright.tree.nodes import Assign, Tile
from tilewright.tree.regions import ranges_inside
from tilewright.tree.simplify import narrowed
from tilewright.tree.traversal import substitute

WIDEST_WORD = 8


def instruction_call(tile: Tile, context: Context) -> str | None:
    """The call for a tensorized subtree, or None where its layouts do not suit it and it is printed as its loops."""
    instruction = INSTRUCTIONS[tile.instruction]
    printers = {
        "widening": _widening,
        "transpose": _transpose,
        "quantize": _quantize,
        "window": window_call,
        "pad": pad_call,
    }
    if call := printers.get(instruction.kind, dot_call if instruction.scalar_registers else _grouped)(tile, context):
        context.headers.add(instruction.header)
    return call


def _grouped(tile: Tile, context: Context) -> str | None:
    """`for lane: for q: sum[lane] += x[q] * w[lane, q]`, in which `q` and then `lane` are contiguous.

    A sum of bytes has no loop over lanes.
    """
    *lane, group = tile.loops
    assert isinstance(tile.body, Assign)
    instruction, ranges = INSTRUCTIONS[tile.instruction], ranges_inside(tile.loops, context.ranges)
    sources = scalar.loads(tile.body.value)
    if any(stride(x, context.buffers[x.buffer], group.name) != 1 for x in sources):
        return None
    update = substitute(tile.body, {group.name: Affine()})
    assert isinstance(update, Assign)
    loads, inside = (update.target, *scalar.loads(update.value)), replace(context, ranges=ranges)
    if not lane:
        operands = [element(load, inside) for load in loads]
    else:
        lanes = lanes_of(lane[0], tile.body, context.buffers, ranges)
        steps = [stride(x, context.buffers[x.buffer], lane[0].name) for x in sources]
        if not lanes or update.target.buffer not in context.vector_arrays or steps != [0, group.extent]:
            return None
        # The instruction reads a whole vector of weights, so a ragged panel must be padded.
        stored = context.buffers[loads[2].buffer].stored
        guarded: Ranges = ranges
        for guard in context.guards:
            guarded = narrowed(guarded, guard)
        last = interval(stored.address(loads[2].indices).substitute({lane[0].name: Affine()}), guarded)[1]
        if last + lanes.width * instruction.group > stored.size:
            return None
        operands = [first_lane(load, replace(inside, lanes=lanes)) for load in loads]
    given = [group.extent] if instruction.kind == "sum" else []
    given += [_alignment(loads[1], context)] if instruction.aligned else []
    template = f"<{', '.join(map(str, given))}>" if given else ""
    return f"tw::{tile.instruction}{template}({', '.join(operands)});"


def _widening(tile: Tile, context: Context) -> str | None:
    """`for lane: sum[lane] += a * b`, in which both factors fit 16 bits."""
    update, ranges = tile.body, ranges_inside(tile.loops, context.ranges)
    assert isinstance(update, Assign)
    lanes = lanes_of(tile.loops[0], update, context.buffers, ranges)
    held, blended = context.vector_arrays.get(update.target.buffer, (None, True))
    in_register = lanes and held and held.width == lanes.width and not blended
    if not in_register or not isinstance(update.value, Apply) or update.value.function != "mul":
        return None
    inside = replace(context, ranges=ranges, lanes=lanes)
    factors = ", ".join(expression(factor, inside).text for factor in update.value.args)
    return f"tw::multiply_add_i16({first_lane(update.target, inside)}, {factors});"


def _transpose(tile: Tile, context: Context) -> str | None:
    """`for short: for long: to[...] = from[...]`, in which each side is contiguous along one of the loops."""
    copy, inside = tile.body, replace(context, ranges=ranges_inside(tile.loops, context.ranges))
    if len(tile.loops) != 2 or not isinstance(copy, Assign) or not isinstance(copy.value, Load):
        return None
    target, source = (
        [stride(x, context.buffers[x.buffer], y.name) for y in tile.loops] for x in (copy.target, copy.value)
    )
    rows = 0 if target[0] == 1 else 1  # the loop over the rows of the source
    if None in (*target, *source) or target[rows] != 1 or source[1 - rows] != 1:
        return None
    first = substitute(copy, {loop.name: loop.start for loop in tile.loops})
    assert isinstance(first, Assign) and isinstance(first.value, Load)
    counts = [context.index(loop.stop - loop.start) for loop in (tile.loops[rows], tile.loops[1 - rows])]
    arguments = [element(first.target, context), target[1 - rows], element(first.value, context), source[rows], *counts]
    if copy.value.dtype.size > 1:
        return f"tw::transpose({', '.join(map(str, arguments))});"
    low, high = inside.ranges[tile.loops[0].name]
    name = "deinterleave" if rows else "interleave"
    return f"tw::{name}<{max(2, 1 << (high - low).bit_length())}>({', '.join(map(str, arguments))});"


def _quantize(tile: Tile, context: Context) -> str | None:
    """`for i: to[i] = round(from[i] / scale) + zero_point`, in which both sides are contiguous."""
    loop, first = tile.loops[0], substitute(tile.body, {tile.loops[0].name: tile.loops[0].start})
    assert isinstance(tile.body, Assign) and isinstance(first, Assign)
    ends, found = (tile.body.target, *scalar.loads(tile.body.value)), quantization_of(first.value)
    if not found or any(stride(x, context.buffers[x.buffer], loop.name) != 1 for x in ends):
        return None
    arguments = [element(first.target, context), element(found[0], context), context.index(loop.stop - loop.start)]
    arguments += [literal(found[1]), str(found[2])]
    return f"tw::quantize_run<{INSTRUCTIONS[tile.instruction].group}>({', '.join(map(str, arguments))});"


def _alignment(load: Load, context: Context) -> int:
    """In bytes. Every buffer but an input or output of the model is aligned to the powers of two in its size."""
    buffer = context.buffers[load.buffer]
    pairs = zip(load.indices, buffer.stored.strides, strict=True)
    address = total(index * step * buffer.dtype.size for index, step in pairs if isinstance(index, Affine))
    return math.gcd(WIDEST_WORD, buffer.bytes, address.offset, *(coefficient for _, coefficient in address.terms))
