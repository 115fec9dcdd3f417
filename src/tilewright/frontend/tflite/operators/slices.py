"""Operators that pick parts of a tensor, at fixed places or at places that are data."""

from __future__ import annotations

from tilewright.core.dtypes import DType
from tilewright.core.scalar import cast, clamp
from tilewright.frontend.decompositions import coordinates
from tilewright.frontend.limits import check_shape
from tilewright.frontend.tflite.operators.conversions import dequantized
from tilewright.frontend.tflite.registry import TfliteNode, operator
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.indexing import Check, Gather, Scatter


@operator("SPLIT", data=1)
def split(b: Builder, node: TfliteNode, axis: Tensor, x: Tensor) -> list[Value]:
    along = x.axis_from(axis)
    return b.split(x.value, along, [x.shape[along] // len(node.outputs) for _ in node.outputs])


@operator("SPLIT_V")
def split_unevenly(b: Builder, node: TfliteNode, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Value]:
    along, listed = x.axis_from(axis), sizes.integers("the sizes", len(node.outputs))
    return b.split(x.value, along, [x.shape[along] - sum(listed) - 1 if size == -1 else size for size in listed])


@operator("UNPACK")
def unpack(b: Builder, node: TfliteNode, x: Tensor) -> list[Value]:
    axis = x.axis(node.option("axis"))
    return [
        b.reshape(part, x.shape[:axis] + x.shape[axis + 1 :])
        for part in b.split(x.value, axis, [1] * len(node.outputs))
    ]


@operator("REVERSE_V2")
def reverse(b: Builder, node: TfliteNode, x: Tensor, axes: Tensor) -> Value:
    result = x.value
    for axis in sorted({x.axis(axis) for axis in axes.integers("the axes")}):
        result = b.slice(result, axis, None, None, -1)
    return result


def _box_at_data(b: Builder, x: Tensor, begin: Tensor, counts: list[int]) -> Value:
    expect(begin.shape == (x.rank,) and begin.dtype.is_integer, "its start does not fit its input")
    result = x.value
    for axis in (axis for axis in range(x.rank) if counts[axis] != x.shape[axis]):
        expect(0 <= counts[axis] < x.shape[axis], f"with a start that is data, axis {axis} needs a size that fits")
        first = b.cast(b.part(begin.value, 0, axis, 1), DType.I64)
        valid = b.map(
            lambda i, last: (i >= 0) & (i <= last), first, b.constant(x.shape[axis] - counts[axis], DType.I64)
        )
        first = b.add(Check("a slice starts outside its input"), first, valid)
        result = b.take(result, b.apply("add", first, b.positions(counts[axis])), axis)
    return result


@operator("SLICE")
def slice_box(b: Builder, node: TfliteNode, x: Tensor, begin: Tensor, size: Tensor) -> Value:
    result, counts = x.value, size.integers("the size", x.rank)
    if begin.value.constant is None:
        return _box_at_data(b, x, begin, counts)
    for axis, (first, count) in enumerate(zip(begin.integers("the start", x.rank), counts, strict=True)):
        count = x.shape[axis] - first if count == -1 else count
        expect(0 <= first <= first + count <= x.shape[axis], f"the slice leaves axis {axis} of {x.value.type}")
        result = b.part(result, axis, first, count)
    return result


@operator("STRIDED_SLICE")
def strided_slice(b: Builder, node: TfliteNode, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Value:
    firsts = begin.integers("the start")
    check_shape([1] * len(firsts))
    lasts, steps = end.integers("the end", len(firsts)), strides.integers("the strides", len(firsts))

    def has(mask: str, entry: int) -> bool:
        return bool(node.option(f"{mask}_mask") >> entry & 1)

    result, axis, shape = x.value, 0, list[int]()
    for entry, (first, last, step) in enumerate(zip(firsts, lasts, steps, strict=True)):
        if has("ellipsis", entry):
            stop = x.rank - sum(not has("new_axis", later) for later in range(entry + 1, len(firsts)))
            shape, axis = [*shape, *x.shape[axis:stop]], max(axis, stop)
            continue
        if has("new_axis", entry):
            shape.append(1)
            continue
        expect(axis < x.rank and step != 0, f"it slices more than {x.rank} axes, or has a stride of 0")
        if has("shrink_axis", entry):
            first = 0 if has("begin", entry) else first
            expect(-x.shape[axis] <= first < x.shape[axis], f"the index {first} is outside axis {axis}")
            result = b.part(result, axis, first % x.shape[axis], 1)
        else:
            last += first if node.option("offset") else 0
            result = b.slice(
                result, axis, None if has("begin", entry) else first, None if has("end", entry) else last, step
            )
            shape.append(result.shape[axis])
        axis += 1
    check_shape(shape := [*shape, *x.shape[axis:]])
    return b.reshape(result, shape)


def _checked(b: Builder, indices: Value, extent: int) -> Value:
    expect(indices.dtype.is_integer, f"the indices must be integers, not {indices.dtype.value}")
    return b.checked_indices(indices, extent)


@operator("GATHER")
def gather(b: Builder, node: TfliteNode, x: Tensor, indices: Tensor) -> Value:
    axis, shared = x.axis(node.option("axis")), node.option("batch_dims")
    shared += indices.rank if shared < 0 else 0
    fits = 0 <= shared <= min(axis, indices.rank) and x.shape[:shared] == indices.shape[:shared]
    expect(fits, f"the indices {indices.value.type} do not share {shared} axes with {x.value.type}")
    after = x.rank - axis - 1
    check_shape(shape := (*x.shape[:axis], *indices.shape[shared:], *x.shape[axis + 1 :]))
    spread = (*x.shape[:shared], *[1] * (axis - shared), *indices.shape[shared:], *[1] * after)
    places = b.reshape(_checked(b, indices.value, x.shape[axis]), spread)
    return b.add(Gather((*range(axis), None, *range(len(shape) - after, len(shape))), shape), x.value, places)


@operator("GATHER_ND")
def gather_points(b: Builder, node: TfliteNode, x: Tensor, indices: Tensor) -> Value:
    expect(indices.dtype.is_integer and indices.shape[-1:] != (0,), f"{indices.value.type} cannot be indices")
    axes, shape, columns = coordinates(b, x.value, indices.value, 0)
    check_shape(shape)
    return b.add(Gather(axes, shape), x.value, *columns)


@operator("EMBEDDING_LOOKUP", data=1)
def embedding_lookup(b: Builder, node: TfliteNode, indices: Tensor, table: Tensor) -> Value:
    indices.expect_rank(1)
    places = _checked(b, indices.value, table.shape[table.axis(0)])
    rows = b.take(table.value, places, 0)
    if not (table.is_quantized and node.output.dtype is DType.F32):
        return rows
    if (scales := table.scales(0)).size == 1:
        return dequantized(b, table.holding(rows))
    factors = b.take(b.constant(scales.reshape(-1, *[1] * (table.rank - 1)), DType.F32, "scale"), places, 0)
    return b.map(lambda x, scale: cast(x, DType.F32) * scale, rows, factors)


@operator("DYNAMIC_UPDATE_SLICE")
def update_slice(b: Builder, node: TfliteNode, x: Tensor, update: Tensor, starts: Tensor) -> Value:
    fits = update.rank == x.rank and all(n <= m for n, m in zip(update.shape, x.shape, strict=True))
    expect(fits and starts.shape == (x.rank,) and starts.dtype.is_integer, "the update or its start does not fit")

    def places(axis: int) -> Value:
        first, room = b.reshape(b.part(starts.value, 0, axis, 1), ()), x.shape[axis] - update.shape[axis]
        offsets = b.positions(update.shape[axis], axis, x.rank)
        return b.map(lambda first, offset: clamp(cast(first, DType.I64), 0, room) + offset, first, offsets)

    axes = tuple(axis if x.shape[axis] == update.shape[axis] else None for axis in range(x.rank))
    moved = [places(axis) for axis in range(x.rank) if axes[axis] is None]
    expect(x.dtype is update.dtype, "the input and the update differ in type")
    return b.add(Scatter(axes), x.value, update.value, *moved) if moved else update.value
