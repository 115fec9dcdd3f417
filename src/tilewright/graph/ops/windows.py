"""Convolution and pooling, over any number of spatial axes. Shapes are `[batch, channels, *spatial]`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tilewright.core.affine import Affine, affine, var
from tilewright.core.dtypes import Array, DType, Number, Shape, format_shape
from tilewright.core.scalar import Expr, cast
from tilewright.core.sizes import larger, possibly
from tilewright.graph.nodes import Formulaic, TensorType, expect
from tilewright.graph.ops.index_maps import Pads, padded_load
from tilewright.graph.ops.reductions import COMBINERS, product_type, sum_of_products
from tilewright.tree.formula import Axes, Formula, Reduction, identity, subscripts
from tilewright.tree.nodes import Buffer


def _named(letters: str, extents: Shape) -> Axes:
    rank = len(extents)
    names = letters[-rank:] if rank <= len(letters) else [f"{letters[0]}{p}" for p in range(rank)]
    return tuple(zip(names, extents, strict=True))


def halved(totals: list[int], odd_after: bool) -> Pads:
    return tuple((n // 2, n - n // 2) if odd_after else (n - n // 2, n // 2) for n in totals)


@dataclass(frozen=True, slots=True)
class Window:
    """How a kernel slides over the spatial axes."""

    holds_sizes: ClassVar[bool] = True
    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Pads

    def reach(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def with_same_pads(self, extents: Shape, odd_after: bool = True) -> Window:
        """Pads an image of these spatial extents so that there is a window for each whole or partial stride."""
        axes = zip(extents, self.strides, self.reach(), strict=True)
        totals = [larger((-(-extent // stride) - 1) * stride + reach - extent, 0) for extent, stride, reach in axes]
        return replace(self, pads=halved(totals, odd_after))

    def output_shape(self, shape: Shape) -> Shape:
        """The spatial extents of the result, for an input of `shape`."""
        ranks = {len(shape) - 2, len(self.kernel), len(self.strides), len(self.dilations), len(self.pads)}
        expect(len(ranks) == 1 and len(shape) > 2, f"the kernel, strides or pads do not fit {format_shape(shape)}")
        expect(min(self.kernel + self.strides + self.dilations) > 0, "kernel, strides and dilations must be positive")
        expect(all(possibly(amount >= 0) for pair in self.pads for amount in pair), "a pad is negative")
        room = [n + sum(pad) - reach for n, pad, reach in zip(shape[2:], self.pads, self.reach(), strict=True)]
        for spare in room:
            expect(spare >= 0, f"a {format_shape(self.reach())} window is larger than {format_shape(shape[2:])}")
        return tuple(n // stride + 1 for n, stride in zip(room, self.strides, strict=True))

    def patches(self, values: Array, fill: Number) -> Array:
        """A view of shape `[batch, channels, *output, *kernel]`."""
        padded = np.pad(values, ((0, 0), (0, 0), *self.pads), constant_values=fill)
        views = np.lib.stride_tricks.sliding_window_view(padded, self.reach(), tuple(range(2, values.ndim)))
        return views[tuple(slice(None, None, step) for step in (1, 1, *self.strides, *self.dilations))]

    def axes(self, shape: Shape) -> tuple[Axes, Axes]:
        """The loops over the output's spatial axes, and those over the kernel."""
        return _named("dhw", self.output_shape(shape)), _named("qrs", self.kernel)

    def load(self, buffer: Buffer, channel: Affine, fill: Number) -> Expr:
        index, edges = [var("n"), channel], [(False, False)] * 2
        for p, ((position, count), (tap, _)) in enumerate(zip(*self.axes(buffer.shape), strict=True)):
            before = self.pads[p][0]
            index.append(var(position) * self.strides[p] + var(tap) * self.dilations[p] - before)
            end = (count - 1) * self.strides[p] + self.reach()[p] - before
            edges.append((before != 0, possibly(end > buffer.shape[2 + p])))
        return padded_load(buffer, index, edges, fill)

    def __str__(self) -> str:
        stride = f" stride {format_shape(self.strides)}" if max(self.strides) > 1 else ""
        dilation = f" dilation {format_shape(self.dilations)}" if max(self.dilations) > 1 else ""
        pads = f" pads {' '.join(f'{a},{b}' for a, b in self.pads)}" if any(map(any, self.pads)) else ""
        return f"{format_shape(self.kernel)}{stride}{dilation}{pads}"


@dataclass(frozen=True)
class Conv(Formulaic):
    """Takes the input and a kernel of shape `[outputs, channels / groups, *window]`. A bias is a separate sum."""

    window: Window
    groups: int = 1
    accumulator: DType | None = None
    pad_value: Number = 0
    """The zero point, for a quantized input."""
    input_names = "input", "kernel"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        data, kernel = inputs
        spatial = self.window.output_shape(data.shape)
        expect(kernel.shape[2:] == self.window.kernel, f"the kernel {kernel} is not {format_shape(self.window.kernel)}")
        expect(
            self.groups > 0 and data.shape[1] == kernel.shape[1] * self.groups and kernel.shape[0] % self.groups == 0,
            f"the kernel {kernel} in {self.groups} group(s) does not fit the {data.shape[1]} channels of {data}",
        )
        return (TensorType(product_type(data, kernel, self.accumulator), (data.shape[0], kernel.shape[0], *spatial)),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        data, kernel = inputs
        (result,) = self.infer(TensorType.of(data), TensorType.of(kernel))
        patches = self.window.patches(data, self.pad_value)
        rank, depth = data.ndim - 2, math.prod(kernel.shape[1:])
        columns = np.moveaxis(patches, range(2 + rank, 2 + 2 * rank), range(2, 2 + rank))
        columns = columns.reshape(data.shape[0], self.groups, depth, math.prod(result.shape[2:]))
        filters = kernel.reshape(self.groups, kernel.shape[0] // self.groups, depth)
        return (sum_of_products("gkc,ngcp->ngkp", filters, columns, result.dtype).reshape(result.shape),)

    def macs(self, *inputs: TensorType) -> int:
        return self.infer(*inputs)[0].size * math.prod(inputs[1].shape[1:])

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        data, kernel = inputs
        positions, taps = self.window.axes(data.shape)
        filters, depth = kernel.shape[0] // self.groups, kernel.shape[1]
        # Only loops that iterate are kept, so that a depthwise layer reads as one loop over its channels.
        group = var("g") if self.groups > 1 else affine(0)
        member = var("k") if filters > 1 or self.groups == 1 else affine(0)
        channels = tuple(axis for axis in (("g", self.groups), ("k", filters)) if axis[0] in (group + member).variables)
        produced = group * filters + member
        working = output.dtype.arithmetic
        pixel = cast(self.window.load(data, group * depth + var("c"), self.pad_value), working)
        weight = cast(kernel.at(produced, var("c"), *subscripts(taps)), working)
        reduction = Reduction("add", (*taps, ("c", depth)), pixel * weight)
        axes = (("n", data.shape[0]), *channels, *positions)
        indices = (var("n"), produced, *subscripts(positions))
        return Formula(axes, indices, cast(reduction.result, output.dtype), reduction)


@dataclass(frozen=True)
class Pool(Formulaic):
    """The `max` or the `add` of each window. Padding takes no part. An average is a sum and a product."""

    window: Window
    combiner: str
    accumulator: DType | None = None
    """A wider integer type for a sum."""

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        shape = inputs[0].shape[:2] + self.window.output_shape(inputs[0].shape)
        return (TensorType(self.accumulator or inputs[0].dtype, shape),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        dtype = self.accumulator or DType.of(inputs[0].dtype)
        patches = self.window.patches(inputs[0], identity(self.combiner, dtype).value)
        taps = (patches[(..., *tap)].astype(dtype.arithmetic.numpy) for tap in np.ndindex(self.window.kernel))
        result = next(taps)
        with np.errstate(all="ignore"):
            for tap in taps:
                result = COMBINERS[self.combiner](result, tap)
            return (result.astype(dtype.numpy),)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        positions, taps = self.window.axes(inputs[0].shape)
        term = self.window.load(inputs[0], var("c"), identity(self.combiner, output.dtype).value)
        reduction = Reduction(self.combiner, taps, cast(term, output.dtype.arithmetic))
        axes = (("n", output.shape[0]), ("c", output.shape[1]), *positions)
        return Formula.of(axes, cast(reduction.result, output.dtype), reduction)
