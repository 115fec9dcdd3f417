"""Builds a transposed convolution from ordinary ones.

With a stride of s, the outputs at `s * q + p` read only the taps `s * t + p`. So a transposed convolution is an
ordinary one of stride 1, with a filter for each phase p, followed by a pixel shuffle. No zeros are put in the input.

Phases may differ in their taps: of 3 taps at a stride of 2, phase 0 has two and phase 1 has one. Each run of phases
with the same taps gets its own convolution, since a filter padded with zeros would spread a NaN that it must not read.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.core.dtypes import Shape
from tilewright.core.sizes import larger, smaller, surely
from tilewright.frontend.limits import check_node_count, check_size, check_table
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.windows import Conv, Window

Layer = Callable[[Conv, Value, Value, int], Value]
"""Takes a convolution, its input, its kernel and the phases of each channel, and gives the result with its bias."""


class Cells(NamedTuple):
    """A range whose ends may be run-time sizes."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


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
    b: Builder, x: Value, table: Value, layer: Layer, idle: Value, runs: Sequence[Phases], coarse: Sequence[Cells]
) -> Value:
    """`[batch, channels, *phases, *coarse]`, for one run of phases along each axis."""
    rank, (groups, depth, filters) = len(runs), table.shape[:3]
    shape = (x.shape[0], groups * filters, *(len(run.members) for run in runs), *(cells.length for cells in coarse))
    pads = []
    for axis, (run, cells) in enumerate(zip(runs, coarse, strict=True)):
        read = run.cells_read(cells)
        if surely(larger(read.start, 0) >= smaller(read.stop, x.shape[2 + axis])):
            return b.broadcast(b.reshape(idle, (idle.type.size, *[1] * 2 * rank)), shape)
        pads.append((larger(-read.start, 0), larger(read.stop - x.shape[2 + axis], 0)))
        x = b.slice(x, 2 + axis, larger(read.start, 0), larger(read.stop, 0))
        table = b.slice(table, 3 + 2 * axis, run.taps[-1], run.taps[0] - 1 if run.taps[0] else None, -run.taps.step)
        table = b.slice(table, 4 + 2 * axis, run.members.start, run.members.stop)
    kernel, phases = tuple(len(run.taps) for run in runs), math.prod(shape[2 : 2 + rank])
    ordered = b.transpose(table, (0, 2, *range(4, table.rank, 2), 1, *range(3, table.rank, 2)))
    window = Window(kernel, (1,) * rank, tuple(run.taps.step * run.spacing for run in runs), tuple(pads))
    result = layer(Conv(window, groups), x, b.reshape(ordered, (shape[1] * phases, depth, *kernel)), phases)
    return b.reshape(result, shape)


def by_phases(
    b: Builder, x: Value, kernel: Value, op: Conv, wanted: Sequence[Cells], layer: Layer, idle: Value
) -> Value:
    """Returns the `wanted` cells of the transpose of `op`. `idle` has each channel's result where no tap reaches."""
    window = op.window
    rank, strides, table = x.rank - 2, window.strides, _taps_by_phase(b, kernel, window, op.groups)
    coarse = [Cells(cells.start // s, -(-cells.stop // s)) for cells, s in zip(wanted, strides, strict=True)]
    runs = list(map(_phase_runs, window.kernel, strides, window.dilations))
    check_node_count(math.prod(map(len, runs)))

    def joined(chosen: tuple[Phases, ...]) -> Value:
        if len(chosen) == rank:
            return _convolve_phases(b, x, table, layer, idle, chosen, coarse)
        return b.concat([joined((*chosen, run)) for run in runs[len(chosen)]], 2 + len(chosen))

    result = b.transpose(joined(()), (0, 1, *_interleaved(range(2 + rank, 2 + 2 * rank), range(2, 2 + rank))))
    result = b.reshape(
        result, (*result.shape[:2], *(cells.length * s for cells, s in zip(coarse, strides, strict=True)))
    )
    for axis, cells, stride in zip(range(2, x.rank), wanted, strides, strict=True):
        result = b.part(result, axis, cells.start % stride, cells.length)
    return result


def for_each_phase(b: Builder, by_channel: Value, phases: int, rank: int) -> Value:
    """Returns a vector with an entry for each channel, laid out to broadcast to the result of a `Layer`."""
    repeated = b.broadcast(b.reshape(by_channel, (by_channel.type.size, 1)), (by_channel.type.size, phases))
    return b.reshape(repeated, (repeated.type.size, *[1] * rank))
