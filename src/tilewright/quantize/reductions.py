"""Sums, softmax and normalization of `Scaled` tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import apply, cast
from tilewright.core.sizes import bound, fixed_part, is_fixed, larger
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Operation, Value
from tilewright.graph.ops.composites import Normalize, Softmax
from tilewright.graph.ops.indexing import Scatter
from tilewright.graph.ops.reductions import Contract, Reduce
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.quantize.arithmetic import add, divide, from_size, multiply, subtract
from tilewright.quantize.functions import exp, log
from tilewright.quantize.products import Product, multiply_accumulate
from tilewright.quantize.requantize import FINE_BITS, centered, fine, integers, narrowed, ordered, requantize
from tilewright.quantize.scaled import Grid, Scaled, binary_grid, compact, reach_of, working_range

_LABELS = "ncdefghi"
_MOST_ONES = 1 << 16
_LEAST_SUMMAND_BITS = 20
"""Where 32 bits would leave each summand fewer than this, the sum takes 64."""


def _sum_as_product(builder: Builder, op: Operation, x: Scaled, grid: Grid) -> Scaled | None:
    """A product with ones reads narrow integers as they are, where a plain sum would need them widened first."""
    product: Conv | Contract
    if isinstance(op, Pool):
        product, shape = Conv(op.window, x.shape[1]), (x.shape[1], 1, *op.window.kernel)
    elif isinstance(op, Reduce) and len(x.shape) <= len(_LABELS):
        labels = _LABELS[: len(x.shape)]
        summed = "".join(labels[axis] for axis in op.axes)
        product = Contract(labels, summed, "".join(label for label in labels if label not in summed))
        shape = tuple(x.shape[axis] for axis in op.axes)
    else:
        return None
    layer = Product(product, (x.shape, shape))
    if not is_fixed(shape) or not layer.takes(0, grid) or math.prod(shape) > _MOST_ONES:
        return None
    ones = Scaled.on(Grid.of(grid.dtype, 1), builder.constant(np.ones(shape), grid.dtype, "ones"))
    total = multiply_accumulate(builder, layer, (x, ones))
    kept = op.infer(integers(x).type)[0].shape

    def reshaped(array: Array) -> Array:
        return compact(np.broadcast_to(array, fixed_part(total.shape)).reshape(fixed_part(kept)))

    (term,) = total.terms
    term = replace(term, value=builder.reshape(term.value, kept), scale=reshaped(term.scale))
    return Scaled(kept, (term,), reshaped(total.offset))


def summed(builder: Builder, op: Operation, x: Scaled, count: int) -> Scaled:
    """Applies `op`, each of whose results is a sum of at most `count` elements."""
    grid, count = x.grid(), max(bound(count), 1)
    if grid and grid.dtype in (DType.I8, DType.I16) and (result := _sum_as_product(builder, op, x, grid)):
        return result
    term = centered(builder, x)
    room = 30 - (count - 1).bit_length()
    if term.reach * count >= 2**31 and room >= _LEAST_SUMMAND_BITS:
        (term,) = fine(builder, x, room).terms
    reach = term.reach * count
    total = builder.add(op, term.value if reach < 2**31 else builder.cast(term.value, DType.I64))
    result = narrowed(builder, total, term.scale, reach)
    return replace(result, terms=(replace(result.terms[0], low=0),)) if term.low >= 0 else result


def scatter_add(builder: Builder, op: Scatter, data: Scaled, updates: Scaled, indices: Sequence[Value]) -> Scaled:
    count = bound(math.prod(updates.shape)) + 1
    known = [index.constant for index in indices if index.constant is not None]
    if is_fixed(data.shape + updates.shape) and len(known) == len(indices):
        count = int(op.evaluate(np.ones(data.shape, np.int64), np.ones(updates.shape, np.int64), *known)[0].max())
    grid = binary_grid(max(reach_of(working_range(x)) for x in (data, updates)), FINE_BITS)
    parts = [requantize(builder, x, grid) for x in (data, updates)]
    reach = count * max(x.terms[0].reach for x in parts)
    wide = (builder.cast(integers(x), DType.I32 if reach < 2**31 else DType.I64) for x in parts)
    return narrowed(builder, builder.add(op, *wide, *indices), grid.scale, reach)


def softmax(builder: Builder, op: Softmax, x: Scaled) -> Scaled:
    x = ordered(builder, x)
    if x.terms[0].high - x.terms[0].low >= 2**31:
        x = fine(builder, x)
    (term,) = x.terms
    with builder.naming("peak"):
        peak = builder.reduce("max", term.value, [op.axis])
    gaps = builder.map(lambda q, peak: cast(q, DType.I32) - cast(peak, DType.I32), term.value, peak)
    below_peak = Scaled.of(gaps, term.scale, term.low - term.high, 0)
    powers = exp(builder, below_peak)
    # The peak itself gives 1.
    total = summed(builder, Reduce("add", (op.axis,)), powers, x.shape[op.axis]).clamped(1, math.inf)
    if op.log:
        return subtract(builder, below_peak, log(builder, total))
    return multiply(builder, powers, divide(builder, Scaled.constant(1.0), total).clamped(0, 1))


def _mean(builder: Builder, x: Scaled, axes: tuple[int, ...]) -> Scaled:
    count = math.prod(x.shape[axis] for axis in axes)
    total = summed(builder, Reduce("add", axes), x, count)
    if is_fixed([count]):
        return total.times(1 / count)
    return divide(builder, total, from_size(builder, larger(count, 1)), x.bounds())


def normalize(builder: Builder, op: Normalize, x: Scaled) -> Scaled:
    """Each row is first multiplied up to a peak near 1, so that quiet rows keep as many bits as loud ones."""
    count, floor = bound(math.prod(x.shape[axis] for axis in op.axes)), math.sqrt(max(op.epsilon, 0))
    grid = binary_grid(max(reach_of(working_range(x)), floor), FINE_BITS)
    span = float(grid.scale) * 2**FINE_BITS
    deviations = integers(x := requantize(builder, x.clamped(-span, span), grid))
    if op.center:
        with builder.naming("mean"):
            mean = integers(requantize(builder, _mean(builder, x, op.axes).clamped(-span, span), grid))
        deviations = builder.apply("sub", deviations, mean)
    least = round(floor / float(grid.scale))
    peak = builder.reduce("max", builder.apply("abs", deviations), op.axes)
    with builder.naming("gain"):
        gain = builder.map(lambda peak: apply("fixed_divide", 1, apply("max", peak, max(least, 1)), 30), peak)
    # The gain is rounded to a whole number, of at least 2.
    limit = 5 * 2**28 + 64
    raised = Scaled.of(builder.apply("mul", deviations, gain), 2.0**-30, -limit, limit)
    variance = _mean(builder, multiply(builder, raised, raised), op.axes)
    if least:
        noise = Scaled.of(gain, floor / float(grid.scale) * 2.0**-30, 0, limit // least)
        variance = add(builder, variance, multiply(builder, noise, noise))
    term = centered(builder, variance)
    # The peak alone brings the variance to (3/4)**2 / count, except in a row of zeros.
    bits = math.floor(math.log2(2.0**30 / math.sqrt(term.scale * count)))
    with builder.naming("scale"):
        inverse = builder.map(lambda q: apply("fixed_rsqrt", q, bits), term.value)
    scale = Scaled.of(inverse, 2.0**-bits / math.sqrt(term.scale), 0, 2**31 - 1)
    return multiply(builder, raised, scale)
