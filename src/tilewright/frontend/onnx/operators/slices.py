"""Cutting, joining and padding."""

from __future__ import annotations

import itertools

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import select
from tilewright.frontend.onnx.limits import check_table
from tilewright.frontend.onnx.node import OnnxNode, known_integers, listed, normal_axes, single
from tilewright.frontend.onnx.operators.generators import positions
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.symbolic import entries, is_short_list
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.index_maps import Slice
from tilewright.graph.ops.indexing import Check


def sliced_range(extent: int, start: int, stop: int, step: int) -> range:
    """The entries that ONNX's Slice takes. Unlike in Python, a backward slice that starts too low takes entry 0."""
    expect(step != 0, "a step is 0")
    start, stop = (bound + extent if bound < 0 else bound for bound in (start, stop))
    if step > 0:
        return range(min(max(start, 0), extent), min(max(stop, 0), extent), step)
    return range(min(max(start, 0), extent - 1), min(max(stop, -1), extent - 1), step)


@operator("Slice", note="Starts that arrive at run time need ends at a fixed distance from them, and steps of 1.")
def slice_(
    b: Builder,
    node: OnnxNode,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    if starts and ends and starts.constant is None and (window := _sliding(b, x, starts, ends, axes, steps)):
        return window
    firsts, lasts = listed(node, "starts", starts) or (), listed(node, "ends", ends) or ()
    which = normal_axes(listed(node, "axes", axes) or range(len(firsts)), x.rank)
    strides = listed(node, "steps", steps) or (1,) * len(firsts)
    expect(len(firsts) == len(lasts) == len(which) == len(strides), "starts, ends, axes and steps differ in length")
    whole = [range(extent) for extent in x.shape]
    taken = list(whole)
    for axis, first, last, stride in zip(which, firsts, lasts, strides, strict=True):
        taken[axis] = sliced_range(x.shape[axis], first, last, stride)
    if taken == whole:
        return x
    moves = tuple(part.step if len(part) > 1 else 1 for part in taken)
    return b.add(Slice(tuple(part.start for part in taken), moves, tuple(map(len, taken))), x)


def _sliding(b: Builder, x: Value, starts: Value, ends: Value, axes: Value | None, steps: Value | None) -> Value | None:
    """`x[i : i + n]`, whose place is known only at run time but whose size is fixed."""
    if not (is_short_list(starts) and starts.type == ends.type) or (
        steps and set(known_integers(steps, "the steps")) != {1}
    ):
        return None
    bounds = list(zip(entries(b, starts), entries(b, ends), strict=True))
    which = normal_axes(known_integers(axes, "the axes") if axes else range(len(bounds)), x.rank)
    if any(
        (last - first).constant not in range(1, x.shape[p] + 1)
        for p, (first, last) in zip(which, bounds, strict=True)
        if first.terms or last.terms
    ):
        return None

    def window(x: Value, axis: int, start: Value, size: int) -> Value:
        extent = x.shape[axis]
        whole = b.map(lambda i: select(i < 0, (i >= -extent) & (i < -size), i <= extent - size), start)
        first = b.add(Check(f"a slice of {size} entries reaches outside an axis of {extent}"), start, whole)
        return b.take(x, b.map(lambda i, k: select(i < 0, i + extent, i) + k, first, positions(b, size)), axis)

    for p, (axis, (first, last)) in enumerate(zip(which, bounds, strict=True)):
        if first.terms:
            x = window(x, axis, b.cast(b.slice(starts, 0, p, p + 1), DType.I64), (last - first).offset)
        else:
            x = b.slice(x, axis, first.offset, last.offset)
    return x


def split_by(b: Builder, x: Value, axis: int, sizes: tuple[int, ...]) -> list[Value]:
    fits = sum(sizes) == x.shape[axis] and min(sizes, default=0) >= 0
    expect(fits, f"the parts {list(sizes)} do not add up to {x.shape[axis]}")
    return [b.slice(x, axis, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@operator("Split")
def split(b: Builder, node: OnnxNode, x: Value, sizes: Value | None = None) -> list[Value]:
    axis, count = node.axis(x.rank), len(node.outputs)
    each = -(-x.shape[axis] // count)
    parts = listed(node, "split", sizes) or tuple(min(each, max(x.shape[axis] - each * p, 0)) for p in range(count))
    expect(len(parts) == count == node.integer("num_outputs", count), f"it has {count} outputs, not one for each part")
    return split_by(b, x, axis, parts)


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
    amounts = listed(node, "pads", pads) or ()
    which = normal_axes(known_integers(axes, "the axes") if axes else range(x.rank), x.rank)
    expect(len(amounts) == 2 * len(which), f"{len(amounts)} pads do not fit {len(which)} axes")
    widths = [(0, 0)] * x.rank
    for axis, before, after in zip(which, amounts, amounts[len(which) :], strict=False):
        extent = x.shape[axis]
        expect(extent + before + after >= 0, f"the pads remove more than all of axis {axis}")
        x = b.slice(x, axis, max(-before, 0), max(extent + min(after, 0), 0))
        # A cut that is longer than the axis goes on into the padding at the other end.
        added = extent + before + after - x.shape[axis]
        widths[axis] = min(max(before, 0), added), added - min(max(before, 0), added)
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode != "constant":
        for axis, width in enumerate(widths):
            x = _extended(b, x, axis, width, mode) if any(width) else x
        return x
    fill = single(b, fill, "the value") if fill and fill.type.size else b.constant(node.number("value", 0), x.dtype)
    if fill.constant is not None:
        return b.pad(x, widths, fill.constant.item())
    inside = b.pad(b.broadcast(b.constant(True), x.shape), widths, False)
    return b.map(select, inside, b.pad(x, widths), fill)


def _extended(b: Builder, x: Value, axis: int, width: tuple[int, int], mode: str) -> Value:
    (before, after), extent = width, x.shape[axis]
    expect(extent > 0, f"axis {axis} is empty, so it cannot be padded in the mode {mode!r}")
    # Copies of slices run as vectors, which a gather does not.
    if mode == "reflect" and max(width) < extent:
        backward = b.slice(b.slice(x, axis, extent - 1 - after, extent - 1), axis, None, None, -1)
        return b.concat([b.slice(x, axis, before, 0, -1), x, backward], axis)
    if mode == "wrap" and max(width) <= extent:
        return b.concat([b.slice(x, axis, extent - before, None), x, b.slice(x, axis, 0, after)], axis)
    check_table(extent + before + after)
    sources = np.pad(np.arange(extent), width, mode)  # type: ignore[call-overload]
    return b.take(x, b.constant(sources, DType.I32, "sources"), axis)
