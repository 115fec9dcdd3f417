"""ConvTranspose and Col2Im, which spread each input cell over a window."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from tilewright.core.dtypes import DType, Shape
from tilewright.core.scalar import select
from tilewright.core.sizes import larger
from tilewright.frontend.limits import check_shape, check_table
from tilewright.frontend.onnx.node import OnnxNode, known_integers
from tilewright.frontend.onnx.operators.convolution import add_channel_bias, auto_pad, written_window
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.transposed import Cells, by_phases, for_each_phase
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import Scatter
from tilewright.graph.ops.quantized import Dequantize
from tilewright.graph.ops.windows import Conv, Window, halved


def _output_range(node: OnnxNode, window: Window, extents: Shape) -> list[Cells]:
    """For each axis, the cells of the full result that are wanted. They may reach past it."""
    extra = node.integers("output_padding", ()) or (0,) * len(extents)
    full = [
        (n - 1) * s + reach + e for n, s, reach, e in zip(extents, window.strides, window.reach(), extra, strict=True)
    ]
    mode, wanted = auto_pad(node), node.integers("output_shape", ())[-len(extents) :]
    if not wanted and mode.startswith("SAME"):
        wanted = tuple(n * stride for n, stride in zip(extents, window.strides, strict=True))
    if not wanted:
        pads = window.pads if mode == "NOTSET" else ((0, 0),) * len(extents)
        return [Cells(before, n - after) for n, (before, after) in zip(full, pads, strict=True)]
    pads = halved([larger(n - size, 0) for n, size in zip(full, wanted, strict=True)], mode == "SAME_UPPER")
    return [Cells(before, before + size) for (before, _), size in zip(pads, wanted, strict=True)]


def _by_scattering(b: Builder, x: Value, kernel: Value, window: Window, groups: int, wanted: Sequence[Cells]) -> Value:
    """Adds each product to its output. This is slower, but never multiplies a weight by padding."""
    batch, depth, wide = x.shape[0], x.shape[1] // groups, x.dtype.arithmetic
    products = b.contract(
        "gck,ngcp->ngkp",
        b.reshape(b.cast(kernel, wide), (groups, depth, math.prod(kernel.shape[1:]))),
        b.reshape(b.cast(x, wide), (batch, groups, depth, math.prod(x.shape[2:]))),
    )
    updates = b.reshape(products, (batch, groups * kernel.shape[1], *window.kernel, *x.shape[2:]))
    return b.cast(_scattered(b, updates, window, wanted), x.dtype)


def _is_finite(b: Builder, kernel: Value) -> bool:
    if kernel.constant is not None:
        return bool(np.isfinite(kernel.constant).all())
    producer = next((node for node in reversed(b.nodes) if kernel in node.outputs), None)
    return producer is not None and isinstance(producer.op, Dequantize)


@operator("ConvTranspose")
def conv_transpose(b: Builder, node: OnnxNode, x: Value, kernel: Value, bias: Value | None = None) -> Value:
    groups, window = node.integer("group"), written_window(node, kernel.shape[2:])
    fits = kernel.rank == x.rank and groups > 0 and x.shape[1] == kernel.shape[0] and x.shape[1] % groups == 0
    expect(fits and node.integers("kernel_shape", ()) in ((), window.kernel), "the kernel does not fit the input")
    wanted, channels = _output_range(node, window, x.shape[2:]), kernel.shape[1] * groups
    for cells in wanted:
        expect(cells.length > 0, "the pads leave no output")
    expect(not bias or bias.shape == (channels,), f"the bias {bias and bias.type} does not fit {channels} channels")
    check_shape([x.shape[0], channels, *(cells.length for cells in wanted)])
    if _is_finite(b, kernel):

        def layer(op: Conv, part: Value, taps: Value, phases: int) -> Value:
            sums = b.add(op, part, taps)
            return b.apply("add", sums, for_each_phase(b, bias, phases, x.rank - 2)) if bias else sums

        return by_phases(b, x, kernel, Conv(window, groups), wanted, layer, bias or b.constant(0, x.dtype))
    return add_channel_bias(b, _by_scattering(b, x, kernel, window, groups, wanted), bias)


def _scattered(b: Builder, updates: Value, window: Window, wanted: Sequence[Cells]) -> Value:
    """Sums `[batch, channels, *taps, *windows]` into the `wanted` cells of images. The first window starts at 0."""
    rank, image, coordinates, inside = len(wanted), [cells.length for cells in wanted], [], []
    for axis, (count, taps) in enumerate(zip(updates.shape[-rank:], window.kernel, strict=True)):
        check_table(count * taps)
        starts = np.arange(count) * window.strides[axis] - wanted[axis].start
        at = np.add.outer(starts, np.arange(taps) * window.dilations[axis])
        spread = [1] * 2 * rank
        spread[rank + axis], spread[axis] = at.shape
        coordinates.append(b.constant(np.clip(at.T, 0, image[axis] - 1).reshape(spread), DType.I32, "cells"))
        if not (within := (at >= 0) & (at < image[axis])).all():
            inside.append(b.constant(within.T.reshape(spread), name="inside"))
    updates = b.map(lambda x, *inside: functools.reduce(lambda x, on: select(on, x, 0), inside, x), updates, *inside)
    zeros = b.full((*updates.shape[:2], *image), 0, updates.dtype)
    combiner = "max" if updates.dtype is DType.BOOL else "add"
    return b.add(Scatter((0, 1, *[None] * rank), combiner), zeros, updates, *coordinates)


@operator("Col2Im")
def col2im(b: Builder, node: OnnxNode, x: Value, image_shape: Value, block_shape: Value) -> Value:
    image, block = known_integers(image_shape, "the image shape"), known_integers(block_shape, "the block shape")
    window = written_window(node, block)
    expect(x.rank == 3 and x.shape[1] % math.prod(block) == 0, "the input does not hold whole blocks")
    shape = (x.shape[0], x.shape[1] // math.prod(block), *image)
    check_shape(shape)
    updates = b.reshape(x, (*shape[:2], *block, *window.output_shape(shape)))
    wanted = [Cells(before, before + extent) for (before, _), extent in zip(window.pads, image, strict=True)]
    return _scattered(b, updates, window, wanted)
