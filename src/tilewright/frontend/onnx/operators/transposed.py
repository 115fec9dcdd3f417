"""ConvTranspose and Col2Im, which spread each input cell over a window.

With a stride of s, the outputs at `s * q + p` read only the taps `s * t + p`. So a transposed convolution is an
ordinary one of stride 1, with a filter for each phase p, followed by a pixel shuffle. No zeros are put in the input.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np

from tilewright.core.dtypes import DType, Shape
from tilewright.core.scalar import select
from tilewright.frontend.onnx.limits import check_shape, check_size
from tilewright.frontend.onnx.node import OnnxNode, known_integers
from tilewright.frontend.onnx.operators.convolution import auto_pad, halved, written_window
from tilewright.frontend.onnx.operators.pooling import window_cells
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import Scatter
from tilewright.graph.ops.windows import Conv, Window


def _output_range(node: OnnxNode, window: Window, extents: Shape) -> list[range]:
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
        return [range(before, n - after) for n, (before, after) in zip(full, pads, strict=True)]
    pads = halved([max(n - size, 0) for n, size in zip(full, wanted, strict=True)], mode == "SAME_UPPER")
    return [range(before, before + size) for (before, _), size in zip(pads, wanted, strict=True)]


def _zero_padded(b: Builder, kernel: Value, axis: int, after: int) -> Value:
    """Weights are folded although they grow, since the convolution needs them constant to pack them."""
    pads = [(0, after * (p == axis)) for p in range(kernel.rank)]
    check_size([n + after for n, (_, after) in zip(kernel.shape, pads, strict=True)])
    return (
        b.pad(kernel, pads) if kernel.constant is None else b.constant(np.pad(kernel.constant, pads), name=kernel.name)
    )


def _resized(shape: Shape, axis: int, *extents: int) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _interleaved(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [n for pair in zip(first, second, strict=True) for n in pair]


def _phase_filters(b: Builder, kernel: Value, window: Window, groups: int) -> Value:
    """`[channels, filters, *window]` as `[groups * filters * phases, channels / groups, *taps]`."""
    rank = len(window.kernel)
    for axis, stride, dilation, reach in zip(
        range(2, 2 + rank), window.strides, window.dilations, window.reach(), strict=True
    ):
        if stride > 1 and dilation > 1:
            shape = kernel.shape
            spaced = _zero_padded(b, b.reshape(kernel, _resized(shape, axis, shape[axis], 1)), axis + 1, dilation - 1)
            kernel = b.slice(b.reshape(spaced, _resized(shape, axis, shape[axis] * dilation)), axis, 0, reach)
        kernel = _zero_padded(b, kernel, axis, -kernel.shape[axis] % stride)
    taps = [n // stride for n, stride in zip(kernel.shape[2:], window.strides, strict=True)]
    depth, filters = kernel.shape[0] // groups, kernel.shape[1]
    split = b.reshape(kernel, (groups, depth, filters, *_interleaved(taps, window.strides)))
    for axis in range(3, split.rank, 2):
        split = b.slice(split, axis, None, None, -1)
    ordered = b.transpose(split, (0, 2, *range(4, split.rank, 2), 1, *range(3, split.rank, 2)))
    return b.reshape(ordered, (groups * filters * math.prod(window.strides), depth, *taps))


@operator("ConvTranspose")
def conv_transpose(b: Builder, node: OnnxNode, x: Value, kernel: Value, bias: Value | None = None) -> Value:
    groups, rank, window = node.integer("group"), x.rank - 2, written_window(node, kernel.shape[2:])
    fits = kernel.rank == x.rank and groups > 0 and x.shape[1] == kernel.shape[0] and x.shape[1] % groups == 0
    expect(fits and node.integers("kernel_shape", ()) in ((), window.kernel), "the kernel does not fit the input")
    wanted, strides, channels = _output_range(node, window, x.shape[2:]), window.strides, kernel.shape[1] * groups
    expect(all(wanted), "the pads leave no output")
    check_shape([x.shape[0], channels, *map(len, wanted)])
    filters = _phase_filters(b, kernel, window, groups)
    dilations = tuple(1 if stride > 1 else d for stride, d in zip(strides, window.dilations, strict=True))
    pads = [(0, 0), (0, 0)]
    for axis, cells, stride, dilation in zip(range(2, x.rank), wanted, strides, dilations, strict=True):
        first, stop = cells.start // stride, -(-cells.stop // stride)
        before, after = (filters.shape[axis] - 1) * dilation - first, stop - x.shape[axis]
        x = b.slice(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
        pads.append(
            (max(before, 0), stop - first + (filters.shape[axis] - 1) * dilation - max(before, 0) - x.shape[axis])
        )
    phases = b.add(Conv(Window(filters.shape[2:], (1,) * rank, dilations, tuple(pads[2:])), groups), x, filters)
    if bias:
        expect(bias.shape == (channels,), f"the bias {bias.type} does not fit {channels} channels")
        repeated = b.broadcast(b.reshape(bias, (channels, 1)), (channels, math.prod(strides)))
        phases = b.apply("add", phases, b.reshape(repeated, (phases.shape[1], *[1] * rank)))
    result, coarse = phases, phases.shape[2:]
    if max(strides) > 1:
        split = b.reshape(phases, (x.shape[0], channels, *strides, *coarse))
        shuffled = b.transpose(split, (0, 1, *_interleaved(range(2 + rank, 2 + 2 * rank), range(2, 2 + rank))))
        result = b.reshape(shuffled, (x.shape[0], channels, *(n * s for n, s in zip(coarse, strides, strict=True))))
    for axis, cells, stride in zip(range(2, x.rank), wanted, strides, strict=True):
        result = b.slice(result, axis, cells.start % stride, cells.start % stride + len(cells))
    return result


@operator("Col2Im")
def col2im(b: Builder, node: OnnxNode, x: Value, image_shape: Value, block_shape: Value) -> Value:
    image, block = known_integers(image_shape, "the image shape"), known_integers(block_shape, "the block shape")
    window, rank = written_window(node, block), len(block)
    expect(x.rank == 3 and x.shape[1] % math.prod(block) == 0, "the input does not hold whole blocks")
    shape = (x.shape[0], x.shape[1] // math.prod(block), *image)
    check_shape(shape)
    updates = b.reshape(x, (*shape[:2], *block, *window.output_shape(shape)))
    coordinates, inside = [], []
    for axis, cells in enumerate(window_cells(window, shape)):
        spread = [1] * 2 * rank
        spread[rank + axis], spread[axis] = cells.shape
        coordinates.append(b.constant(np.clip(cells.T, 0, image[axis] - 1).reshape(spread), DType.I32, "cells"))
        inside.append(b.constant(((cells.T >= 0) & (image[axis] > cells.T)).reshape(spread), name="inside"))
    if any(map(any, window.pads)):
        updates = b.map(
            lambda x, *inside: functools.reduce(lambda x, on: select(on, x, 0), inside, x), updates, *inside
        )
    zeros = b.broadcast(b.constant(0, x.dtype), shape)
    return b.add(
        Scatter((0, 1, *[None] * rank), "max" if x.dtype is DType.BOOL else "add"), zeros, updates, *coordinates
    )
