"""The operators that ONNX and TensorFlow Lite have in common, built from core operations."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.core.dtypes import DType, Shape
from tilewright.core.scalar import Expr, apply, select
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import AxisSources
from tilewright.graph.ops.reductions import Accumulate
from tilewright.graph.ops.windows import Pool, Window


def channels_first(b: Builder, x: Value) -> Value:
    """The transposes between neighbouring layers cancel, and planning stores the channels last again."""
    return b.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def channels_last(b: Builder, x: Value) -> Value:
    return b.transpose(x, (0, *range(2, x.rank), 1))


def pooled(b: Builder, x: Value, window: Window, combiner: str, accumulator: DType | None = None) -> Value:
    """A window that covers the whole image is a plain reduction."""
    if window.kernel == window.reach() == x.shape[2:] and not any(map(any, window.pads)):
        return b.reduce(combiner, x, range(2, x.rank), accumulator=accumulator)
    return b.add(Pool(window, combiner, accumulator), x)


def gates(b: Builder, x: Value, count: int) -> list[Value]:
    """Cuts the last axis into equal parts, one for each gate of a recurrent layer."""
    return b.split(x, x.rank - 1, [x.shape[-1] // count] * count)


def padded(b: Builder, x: Value, pads: Sequence[tuple[int, int]], fill: Value) -> Value:
    """Pads with a scalar that may be known only at run time."""
    if fill.constant is not None:
        return b.pad(x, pads, fill.constant.item())
    return b.map(select, b.pad(b.full(x.shape, True, DType.BOOL), pads, False), b.pad(x, pads), fill)


def cumulative(b: Builder, combiner: str, x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    """Returns the running sums or products. With `exclusive`, each leaves out its own entry."""
    step = -1 if reverse else 1
    terms = b.slice(x, axis, None, None, step)
    if exclusive and x.shape[axis]:
        first = [(int(p == axis), 0) for p in range(x.rank)]
        terms = b.part(b.pad(terms, first, 0 if combiner == "add" else 1), axis, 0, x.shape[axis])
    return b.slice(b.add(Accumulate(combiner, axis), terms), axis, None, None, step)


def place_of_extreme(b: Builder, x: Value, axis: int, combiner: str, last: bool = False) -> Value:
    """The first or last index of the `max` or `min` along `axis`, which stays. NaN is the extreme, as in NumPy."""
    extent = x.shape[axis]
    expect(extent > 0, f"axis {axis} is empty")

    def candidate(x: Expr, extreme: Expr, index: Expr) -> Expr:
        found = apply("eq", x, extreme)
        return select(found | apply("ne", x, x) if x.dtype.is_float else found, index, 0 if last else extent - 1)

    candidates = b.map(candidate, x, b.reduce(combiner, x, [axis]), b.positions(extent, axis, x.rank, DType.I32))
    return b.cast(b.reduce("max" if last else "min", candidates, [axis]), DType.I64)


def coordinates(b: Builder, data: Value, indices: Value, batch: int) -> tuple[AxisSources, Shape, list[Value]]:
    """Returns the `axes`, the shape and the index tensors of a gather at the points along the indices' last axis."""
    fits = 0 <= batch < indices.rank and batch + indices.shape[-1] <= data.rank
    expect(fits, "the indices have more coordinates than the data has axes")
    depth, outer = indices.shape[-1], indices.shape[:-1]
    inner = data.shape[batch + depth :]
    columns = [
        b.checked_indices(b.reshape(b.slice(indices, len(outer), p, p + 1), outer + (1,) * len(inner)), extent)
        for p, extent in enumerate(data.shape[batch : batch + depth])
    ]
    return (*range(batch), *[None] * depth, *range(len(outer), len(outer + inner))), outer + inner, columns
