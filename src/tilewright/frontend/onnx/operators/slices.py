"""Cutting, joining and padding."""

from __future__ import annotations

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, clamp, select
from tilewright.core.sizes import bound, larger, possibly, smaller, surely
from tilewright.frontend.decompositions import padded
from tilewright.frontend.limits import MAX_ELEMENTS
from tilewright.frontend.onnx.measuring import listed_extents, measure
from tilewright.frontend.onnx.node import NotConstantError, OnnxNode, known_integers, listed, normal_axes, single
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.symbolic import bounds, entries, is_short_list, known_entry
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.index_maps import Slice
from tilewright.graph.ops.indexing import Check


def _place(b: Builder, end: Value, extent: int, lowest: int, highest: int, name: str) -> int:
    """Where an end of a slice lies, counted from the start and kept between `lowest` and `highest`."""
    known = known_entry(entries(b, end)[0])
    if known is None and 0 <= (limits := [int(side.item()) for side in bounds(b, end)])[0] <= limits[1] <= MAX_ELEMENTS:
        known = measure(b, end, name)
    if known is not None and (surely(known < 0) or surely(known >= 0)):
        return smaller(larger(known + extent if known < 0 else known, lowest), highest)
    place = b.map(lambda i: clamp(select(i < 0, i + extent, i), lowest, highest), end)
    return measure(b, place, name, (lowest, bound(highest)))


def _sliced(b: Builder, x: Value, axis: int, start: Value, stop: Value, step: int, name: str) -> tuple[int, int]:
    """The first entry and the length. Unlike in Python, a backward slice that starts too low takes entry 0."""
    expect(step != 0, "a step is 0")
    extent = x.shape[axis]
    highest = extent if step > 0 else extent - 1
    first = _place(b, start, extent, 0, highest, f"{name}_start")
    last = _place(b, stop, extent, 0 if step > 0 else -1, highest, name)
    return first, larger(-((first - last) // step), 0)


@operator("Slice")
def slice_(
    b: Builder,
    node: OnnxNode,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    if starts and ends and starts.known is None and (window := _sliding(b, x, starts, ends, axes, steps)):
        return window
    firsts, lasts = (
        b.cast(given or b.constant(node.integers(name, ()), DType.I64), DType.I64)
        for name, given in (("starts", starts), ("ends", ends))
    )
    if not is_short_list(firsts):
        raise NotConstantError(firsts, "the starts")
    count = firsts.type.size
    which = normal_axes(listed(node, "axes", axes) or range(count), x.rank)
    strides = listed(node, "steps", steps) or (1,) * count
    fits = firsts.rank <= 1 and count == lasts.type.size == len(which) == len(strides)
    expect(fits, "starts, ends, axes and steps differ in length")
    origin, moves, shape = [0] * x.rank, [1] * x.rank, list(x.shape)
    for p, (axis, stride) in enumerate(zip(which, strides, strict=True)):
        start, stop = (b.slice(b.reshape(ends, [count]), 0, p, p + 1) for ends in (firsts, lasts))
        origin[axis], shape[axis] = _sliced(b, x, axis, start, stop, stride, node.outputs[0])
        moves[axis] = stride if possibly(shape[axis] > 1) else 1
    if tuple(shape) == x.shape and set(moves) <= {1}:
        return x
    return b.add(Slice(tuple(origin), tuple(moves), tuple(shape)), x)


def _sliding(b: Builder, x: Value, starts: Value, ends: Value, axes: Value | None, steps: Value | None) -> Value | None:
    """`x[i : i + n]`, whose place is known only at run time but whose size is fixed."""
    if not (is_short_list(starts) and starts.type == ends.type) or (
        steps and set(known_integers(steps, "the steps")) != {1}
    ):
        return None
    pairs = list(zip(entries(b, starts), entries(b, ends), strict=True))
    which = normal_axes(known_integers(axes, "the axes") if axes else range(len(pairs)), x.rank)
    if any(
        (last - first).constant not in range(1, bound(x.shape[p]) + 1)
        for p, (first, last) in zip(which, pairs, strict=True)
        if first.terms or last.terms
    ):
        return None

    def window(x: Value, axis: int, start: Value, size: int) -> Value:
        extent = x.shape[axis]
        whole = b.map(lambda i: select(i < 0, (i >= -extent) & (i < -size), i <= extent - size), start)
        first = b.add(Check(f"a slice of {size} entries reaches outside an axis of {extent}"), start, whole)
        return b.take(x, b.map(lambda i, k: select(i < 0, i + extent, i) + k, first, b.positions(size)), axis)

    for p, (axis, (first, last)) in enumerate(zip(which, pairs, strict=True)):
        if first.terms:
            x = window(x, axis, b.cast(b.slice(starts, 0, p, p + 1), DType.I64), (last - first).offset)
        else:
            x = b.slice(x, axis, first.offset, last.offset)
    return x


@operator("Split")
def split(b: Builder, node: OnnxNode, x: Value, sizes: Value | None = None) -> list[Value]:
    axis, count = node.axis(x.rank), len(node.outputs)
    each = -(-x.shape[axis] // count)
    even = (smaller(each, larger(x.shape[axis] - each * p, 0)) for p in range(count))
    parts = listed_extents(b, node, "split", sizes) or tuple(even)
    expect(len(parts) == count == node.integer("num_outputs", count), f"it has {count} outputs, not one for each part")
    return b.split(x, axis, parts)


@operator("Concat")
def concat(b: Builder, node: OnnxNode, *parts: Value) -> Value:
    axis = node.axis(max(part.rank for part in parts))
    # Exporters start a growing tensor from an empty one, whose other extents need not match.
    return b.concat([x for x in parts if x.shape != (0,) and x.shape[axis : axis + 1] != (0,)] or parts, axis)


@operator("Pad")
def pad(
    b: Builder,
    node: OnnxNode,
    x: Value,
    pads: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
) -> Value:
    amounts = listed_extents(b, node, "pads", pads) or ()
    which = normal_axes(known_integers(axes, "the axes") if axes else range(x.rank), x.rank)
    expect(len(amounts) == 2 * len(which), f"{len(amounts)} pads do not fit {len(which)} axes")
    widths = [(0, 0)] * x.rank
    for axis, before, after in zip(which, amounts, amounts[len(which) :], strict=False):
        extent = x.shape[axis]
        expect(extent + before + after >= 0, f"the pads remove more than all of axis {axis}")
        if surely(before >= 0) and surely(after >= 0):
            widths[axis] = before, after
            continue
        x = b.slice(x, axis, larger(-before, 0), larger(extent + smaller(after, 0), 0))
        # A cut that is longer than the axis goes on into the padding at the other end.
        added = extent + before + after - x.shape[axis]
        widths[axis] = smaller(larger(before, 0), added), added - smaller(larger(before, 0), added)
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode != "constant":
        for axis, width in enumerate(widths):
            x = _extended(b, x, axis, width, mode) if any(width) else x
        return x
    fill = single(b, fill, "the value") if fill and fill.type.size else b.constant(node.number("value", 0), x.dtype)
    return padded(b, x, widths, fill)


def _extended(b: Builder, x: Value, axis: int, width: tuple[int, int], mode: str) -> Value:
    (before, after), extent = width, x.shape[axis]
    expect(extent > 0, f"axis {axis} is empty, so it cannot be padded in the mode {mode!r}")
    # Copies of slices run as vectors, which a gather does not.
    if mode == "reflect" and all(surely(amount < extent) for amount in width):
        return b.concat([b.part(x, axis, before, before, -1), x, b.part(x, axis, extent - 2, after, -1)], axis)
    if mode == "edge" and surely(extent > 0):
        ends = zip((0, extent - 1), width, strict=True)
        shapes = [(b.part(x, axis, end, 1), (*x.shape[:axis], count, *x.shape[axis + 1 :])) for end, count in ends]
        return b.concat([b.broadcast(*shapes[0]), x, b.broadcast(*shapes[1])], axis)
    if mode == "wrap" and all(surely(amount <= extent) for amount in width):
        return b.concat([b.part(x, axis, extent - before, before), x, b.part(x, axis, 0, after)], axis)

    def source(place: Expr) -> Expr:
        if mode != "reflect":
            return clamp(place - before, 0, extent - 1) if mode == "edge" else apply("mod", place - before, extent)
        turn = apply("mod", place - before, larger(2 * extent - 2, 1))
        return apply("min", turn, 2 * extent - 2 - turn)

    return b.take(x, b.map(source, b.positions(extent + before + after, dtype=DType.I32)), axis)
