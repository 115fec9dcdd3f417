"""ConvTranspose and Col2Im, which spread each input cell over a window.

With a stride of s, the outputs at `s * q + p` read only the taps `s * t + p`. So a transposed convolution is an
ordinary one of stride 1, with a filter for each phase p, followed by a pixel shuffle. No zeros are put in the input.

Phases may differ in their taps: of 3 taps at a stride of 2, phase 0 has two and phase 1 has one. Each run of phases
with the same taps gets its own convolution, since a filter padded with zeros would spread a NaN that it must not read.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.core.dtypes import Array, DType, Shape
from tilewright.core.scalar import select
from tilewright.core.sizes import larger, smaller, surely
from tilewright.frontend.onnx.limits import check_node_count, check_shape, check_size, check_table
from tilewright.frontend.onnx.node import OnnxNode, known_integers
from tilewright.frontend.onnx.operators.convolution import add_channel_bias, auto_pad, halved, written_window
from tilewright.frontend.onnx.operators.pooling import window_cells
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import Scatter
from tilewright.graph.ops.quantized import Dequantize
from tilewright.graph.ops.windows import Conv, Window


class Cells(NamedTuple):
    """A range whose ends may be run-time sizes."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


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


@dataclass(frozen=True, slots=True)
class Phases:
    """Neighbouring phases along one axis, whose output q is the sum over `taps` of `x[q - t * spacing] * w[t]`."""

    members: range
    taps: range
    spacing: int

    def cells_read(self, outputs: Cells) -> Cells:
        if not self.taps:
            return Cells(0, 0)
        return Cells(outputs.start - self.taps[-1] * self.spacing, outputs.stop - self.taps[0] * self.spacing)


def _phase_runs(size: int, stride: int, dilation: int) -> list[Phases]:
    if stride == 1:
        return [Phases(range(1), range(size), dilation)]
    check_table(max(stride, size * dilation))
    taps: dict[int, range] = {}
    for t, phase in (divmod(k * dilation, stride) for k in range(size)):
        taps[phase] = range(taps[phase].start if phase in taps else t, t + 1, dilation // math.gcd(stride, dilation))
    runs = [(key, list(run)) for key, run in itertools.groupby(range(stride), lambda p: taps.get(p, range(0)))]
    return [Phases(range(run[0], run[-1] + 1), key, 1) for key, run in runs]


def _taps_by_phase(b: Builder, kernel: Value, window: Window, groups: int) -> Value:
    """`[channels, filters, *window]` as `[groups, channels / groups, filters, t, p, t, p, ...]`, with zeros between."""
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
    return b.reshape(kernel, (groups, kernel.shape[0] // groups, kernel.shape[1], *_interleaved(taps, window.strides)))


def _convolve_phases(
    b: Builder, x: Value, table: Value, bias: Value | None, runs: Sequence[Phases], coarse: Sequence[Cells]
) -> Value:
    """`[batch, channels, *phases, *coarse]`, for one run of phases along each axis."""
    rank, (groups, depth, filters) = len(runs), table.shape[:3]
    shape = (x.shape[0], groups * filters, *(len(run.members) for run in runs), *(cells.length for cells in coarse))
    pads = []
    for axis, (run, cells) in enumerate(zip(runs, coarse, strict=True)):
        read = run.cells_read(cells)
        if surely(larger(read.start, 0) >= smaller(read.stop, x.shape[2 + axis])):
            return b.broadcast(b.reshape(bias, (shape[1], *[1] * 2 * rank)) if bias else b.constant(0, x.dtype), shape)
        pads.append((larger(-read.start, 0), larger(read.stop - x.shape[2 + axis], 0)))
        x = b.slice(x, 2 + axis, larger(read.start, 0), larger(read.stop, 0))
        table = b.slice(table, 3 + 2 * axis, run.taps[-1], run.taps[0] - 1 if run.taps[0] else None, -run.taps.step)
        table = b.slice(table, 4 + 2 * axis, run.members.start, run.members.stop)
    kernel, phases = tuple(len(run.taps) for run in runs), math.prod(shape[2 : 2 + rank])
    ordered = b.transpose(table, (0, 2, *range(4, table.rank, 2), 1, *range(3, table.rank, 2)))
    window = Window(kernel, (1,) * rank, tuple(run.taps.step * run.spacing for run in runs), tuple(pads))
    result = b.add(Conv(window, groups), x, b.reshape(ordered, (shape[1] * phases, depth, *kernel)))
    if bias:
        repeated = b.broadcast(b.reshape(bias, (shape[1], 1)), (shape[1], phases))
        result = b.apply("add", result, b.reshape(repeated, (shape[1] * phases, *[1] * rank)))
    return b.reshape(result, shape)


def _by_phases(
    b: Builder, x: Value, kernel: Value, bias: Value | None, window: Window, groups: int, wanted: Sequence[Cells]
) -> Value:
    rank, strides, table = x.rank - 2, window.strides, _taps_by_phase(b, kernel, window, groups)
    coarse = [Cells(cells.start // s, -(-cells.stop // s)) for cells, s in zip(wanted, strides, strict=True)]
    runs = list(map(_phase_runs, window.kernel, strides, window.dilations))
    check_node_count(math.prod(map(len, runs)))

    def joined(chosen: tuple[Phases, ...]) -> Value:
        if len(chosen) == rank:
            return _convolve_phases(b, x, table, bias, chosen, coarse)
        return b.concat([joined((*chosen, run)) for run in runs[len(chosen)]], 2 + len(chosen))

    result = b.transpose(joined(()), (0, 1, *_interleaved(range(2 + rank, 2 + 2 * rank), range(2, 2 + rank))))
    result = b.reshape(
        result, (*result.shape[:2], *(cells.length * s for cells, s in zip(coarse, strides, strict=True)))
    )
    for axis, cells, stride in zip(range(2, x.rank), wanted, strides, strict=True):
        result = b.part(result, axis, cells.start % stride, cells.length)
    return result


def _by_scattering(b: Builder, x: Value, kernel: Value, window: Window, groups: int, wanted: Sequence[Cells]) -> Value:
    """Adds each product to its output. This is slower, but never multiplies a weight by padding."""
    batch, depth, wide = x.shape[0], x.shape[1] // groups, x.dtype.arithmetic
    products = b.contract(
        "gck,ngcp->ngkp",
        b.reshape(b.cast(kernel, wide), (groups, depth, math.prod(kernel.shape[1:]))),
        b.reshape(b.cast(x, wide), (batch, groups, depth, math.prod(x.shape[2:]))),
    )
    axes = zip(x.shape[2:], window.strides, window.kernel, window.dilations, wanted, strict=True)
    cells = [np.add.outer(np.arange(n) * s - kept.start, np.arange(k) * d) for n, s, k, d, kept in axes]
    updates = b.reshape(products, (batch, groups * kernel.shape[1], *window.kernel, *x.shape[2:]))
    return b.cast(_scattered(b, updates, cells, tuple(cells.length for cells in wanted)), x.dtype)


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
        return _by_phases(b, x, kernel, bias, window, groups, wanted)
    return add_channel_bias(b, _by_scattering(b, x, kernel, window, groups, wanted), bias)


def _scattered(b: Builder, updates: Value, cells: Sequence[Array], image: Shape) -> Value:
    """Sums `[batch, channels, *taps, *windows]` into images. `cells` has `[windows, taps]` for each axis."""
    rank, coordinates, inside = len(image), [], []
    for axis, at in enumerate(cells):
        spread = [1] * 2 * rank
        spread[rank + axis], spread[axis] = at.shape
        coordinates.append(b.constant(np.clip(at.T, 0, image[axis] - 1).reshape(spread), DType.I32, "cells"))
        if not (within := (at >= 0) & (at < image[axis])).all():
            inside.append(b.constant(within.T.reshape(spread), name="inside"))
    updates = b.map(lambda x, *inside: functools.reduce(lambda x, on: select(on, x, 0), inside, x), updates, *inside)
    zeros = b.broadcast(b.constant(0, updates.dtype), (*updates.shape[:2], *image))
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
    return _scattered(b, updates, window_cells(window, shape), image)
