"""Carries an extent that depends on data through the operators that are known to treat it rightly.

A counted tensor has room for the most entries that it can have. A rule runs the operator's usual importer on all of
that room, after filling the unused part with whatever keeps it out of the result, and says where the count goes. An
operator without a rule is refused, and so is a use that its rule does not cover.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import DType, Number
from tilewright.core.scalar import apply, cast, clamp, select
from tilewright.frontend.onnx.node import OnnxNode, known_integer, known_integers, listed, normal_axes
from tilewright.frontend.onnx.operands import Counted
from tilewright.frontend.onnx.operators.activations import ACTIVATIONS
from tilewright.frontend.onnx.operators.arithmetic import FUNCTIONS
from tilewright.frontend.onnx.operators.generators import positions
from tilewright.frontend.onnx.operators.reductions import REDUCTIONS, reduced_axes
from tilewright.frontend.onnx.registry import OperatorImporter, Results
from tilewright.frontend.onnx.symbolic import entries
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.indexing import Check

Tensor = Value | Counted


@dataclass(frozen=True, slots=True)
class Use:
    """A node with a counted operand or an open extent."""

    b: Builder
    node: OnnxNode
    importer: OperatorImporter

    def run(self, *operands: Tensor | None) -> list[Value]:
        results = self.importer(self.b, self.node, *(x and room(x) for x in operands))
        return [x for x in (results if isinstance(results, Sequence) else [results]) if isinstance(x, Value)]

    def counted(self, operands: Sequence[Tensor | None], axis: int, count: Value) -> list[Counted]:
        return [Counted(result, axis, count) for result in self.run(*operands)]

    def require(self, condition: bool) -> None:
        if not condition:
            raise _refusal(self.node)

    def first(self, x: Tensor, *others: Tensor | None) -> Counted:
        """`x`, which must be the only counted operand."""
        if not isinstance(x, Counted) or any(isinstance(other, Counted) for other in others):
            raise _refusal(self.node)
        return x

    def common_count(self, operands: Sequence[Tensor | None]) -> Value:
        counted = [x for x in operands if isinstance(x, Counted)]
        self.require(len({x.value.shape[x.axis] for x in counted}) == 1)
        count, *others = dict.fromkeys(x.count for x in counted)
        for other in others:
            count = self.b.add(Check("two tensors differ in size"), count, self.b.apply("eq", count, other))
        return count


_RULES: dict[str, Callable[..., Results]] = {}


def _rule(*op_types: str) -> Callable[[Callable[..., Results]], Callable[..., Results]]:
    def register(function: Callable[..., Results]) -> Callable[..., Results]:
        _RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def counted_operators() -> list[str]:
    return sorted(_RULES)


def import_counted(use: Use, operands: Sequence[Tensor | None], is_custom: bool) -> Results:
    use.require(not is_custom and not use.node.domain and use.node.op_type in _RULES)
    return _RULES[use.node.op_type](use, *operands)


def _refusal(node: OnnxNode) -> TilewrightError:
    return TilewrightError(
        f"the size of an input depends on data, which this use of {node.op_type} does not support",
        remedy="End the model before this node, or use a mask or a fixed number of results.",
        docs="docs/models.md#results-whose-size-depends-on-data",
    )


def room(x: Tensor) -> Value:
    return x.value if isinstance(x, Counted) else x


def filled(b: Builder, x: Tensor, fill: Number) -> Value:
    """With `fill` past the count."""
    if isinstance(x, Value):
        return x
    index = positions(b, x.value.shape[x.axis], x.axis, x.value.rank, DType.I32)
    return b.map(lambda x, i, count: select(i < count, x, fill), x.value, index, b.cast(x.count, DType.I32))


@_rule(*FUNCTIONS, *ACTIVATIONS, "Sum", "Max", "Min", "Mean", "Erf", "Reciprocal", "Sign", "Mod", "Pow", "BitShift")
@_rule("IsNaN", "IsInf", "Where", "Clip", "Cast", "Gelu", "PRelu", "Shrink")
def _elementwise(use: Use, *operands: Tensor | None) -> Results:
    from_end = {x.axis - x.value.rank for x in operands if isinstance(x, Counted)}
    axis = min(from_end)
    use.require(len(from_end) == 1)
    use.require(all(x.rank < -axis or x.shape[axis] == 1 for x in operands if isinstance(x, Value)))
    (result,) = use.run(*operands)
    return Counted(result, result.rank + axis, use.common_count(operands))


@_rule("CastLike")
def _cast_like(use: Use, x: Tensor, like: Tensor) -> Results:
    return use.counted([x, like], x.axis, x.count) if isinstance(x, Counted) else use.run(x, like)


@_rule("Shape")
def _shape(use: Use, x: Counted) -> Results:
    b, shape = use.b, x.value.shape
    before, after = b.constant(shape[: x.axis], DType.I64), b.constant(shape[x.axis + 1 :], DType.I64)
    whole = b.concat([before, b.reshape(x.count, [1]), after], 0)
    return b.slice(whole, 0, use.node.integer("start", 0), use.node.integer("end", len(shape)))


@_rule("Size")
def _size(use: Use, x: Counted) -> Results:
    return use.b.map(lambda count: count * math.prod(n for p, n in enumerate(x.value.shape) if p != x.axis), x.count)


@_rule("Transpose")
def _transpose(use: Use, x: Counted) -> Results:
    (result,) = use.run(x)
    return Counted(result, use.node.integers("perm", reversed(range(result.rank))).index(x.axis), x.count)


@_rule("Squeeze", "Unsqueeze")
def _squeeze(use: Use, data: Tensor, axes: Tensor | None = None) -> Results:
    x, given = use.first(data, axes), listed(use.node, "axes", room(axes) if axes else None) or ()
    (result,) = use.run(x, axes)
    if use.node.op_type == "Unsqueeze":
        added = normal_axes(given, result.rank)
        return Counted(result, [p for p in range(result.rank) if p not in added][x.axis], x.count)
    # Without axes, the rank of the result would depend on whether the count is 1.
    dropped = normal_axes(given, x.value.rank)
    use.require(bool(dropped) and x.axis not in dropped)
    return Counted(result, x.axis - sum(p < x.axis for p in dropped), x.count)


def _regrouped(use: Use, x: Counted, result: Value, axis: int) -> Counted:
    """`result` is a reshape of `x` whose `axis` starts where the counted one did, and holds whole entries of it."""
    old, new = math.prod(x.value.shape[x.axis + 1 :]), math.prod(result.shape[axis + 1 :])
    use.require(math.prod(x.value.shape[: x.axis]) == math.prod(result.shape[:axis]) and new > 0 and old % new == 0)
    return Counted(result, axis, x.count if old == new else use.b.map(lambda count: count * (old // new), x.count))


@_rule("Flatten")
def _flatten(use: Use, x: Counted) -> Results:
    return _regrouped(use, x, use.run(x)[0], int(x.axis not in range(x.value.rank)[: use.node.integer("axis")]))


@_rule("Reshape")
def _reshape(use: Use, data: Tensor, shape: Tensor) -> Results:
    x = use.first(data, shape)
    use.require(room(shape).type.size <= 64)
    (count,), wanted = entries(use.b, x.count), entries(use.b, room(shape))
    copied = x.axis if not use.node.flag("allowzero") else None
    exact = [p for p, entry in enumerate(wanted) if entry == count or (p == copied and entry.constant == 0)]
    axes = exact or [p for p, entry in enumerate(wanted) if entry.constant == -1]
    use.require(len(axes) == 1 and all(p in exact or not entry.terms for p, entry in enumerate(wanted)))
    extents = [x.value.shape[x.axis] if p in exact else entry.offset for p, entry in enumerate(wanted)]
    return _regrouped(use, x, use.run(x, use.b.constant(extents, DType.I64))[0], axes[0])


@_rule("Slice")
def _slice(use: Use, data: Tensor, *bounds: Tensor | None) -> Results:
    x, given = use.first(data, *bounds), [*bounds, None, None, None, None]
    names = "starts", "ends", "axes", "steps"
    starts, ends, axes, steps = (
        listed(use.node, name, room(v) if v else None) or () for name, v in zip(names, given, strict=False)
    )
    (result,), which, count = use.run(x, *bounds), normal_axes(axes or range(len(starts)), x.value.rank), x.count
    if x.axis in which:
        p, taken = which.index(x.axis), result.shape[x.axis]
        use.require(starts[p] >= 0 and ends[p] >= 0 and steps[p : p + 1] in ((), (1,)))
        count = use.b.map(lambda count: clamp(count - starts[p], 0, taken), count)
    return Counted(result, x.axis, count)


@_rule("Split", "Softmax", "LogSoftmax", "Hardmax")
def _along_another_axis(use: Use, data: Tensor, *others: Tensor) -> Results:
    x = use.first(data, *others)
    axis = use.node.axis(x.value.rank)
    use.require(axis > x.axis or (axis < x.axis and (use.node.op_type == "Split" or use.node.opset >= 13)))
    return use.counted([x, *others], x.axis, x.count)


@_rule("Concat")
def _concat(use: Use, *parts: Tensor) -> Results:
    b, axis = use.b, use.node.axis(room(parts[0]).rank)
    axes = {part.axis if isinstance(part, Counted) else axis for part in parts}
    use.require(len(axes) == 1)
    if axes != {axis}:
        return use.counted(parts, axes.pop(), use.common_count(parts))
    # Each position moves past the unused room of the parts that end at or before it.
    (joined,), total = use.run(*parts), b.constant(0, DType.I64)
    sources = index = positions(b, joined.shape[axis])
    for part in parts:
        extent = room(part).shape[axis]
        count = part.count if isinstance(part, Counted) else b.constant(extent, DType.I64)
        total, unused = b.apply("add", total, count), b.apply("sub", b.constant(extent, DType.I64), count)
        sources = b.map(lambda source, i, end, gap: source + select(i >= end, gap, 0), sources, index, total, unused)
    return Counted(b.take(joined, b.map(lambda i: apply("min", i, joined.shape[axis] - 1), sources), axis), axis, total)


def _safe_indices(b: Builder, data: Tensor, indices: Tensor) -> Value:
    """Indices into the counted axis of `data`, if it has one, count from its count and must stay below it."""
    safe = filled(b, indices, 0)
    if isinstance(data, Value):
        return safe
    wrapped = b.map(lambda i, count: select(i < 0, i + count, i), b.cast(safe, DType.I64), data.count)
    valid = b.map(lambda i, count: (i >= 0) & (i < count), wrapped, data.count)
    if isinstance(indices, Counted):
        valid = filled(b, Counted(valid, indices.axis, indices.count), True)
    return b.add(Check("an index is past the end of a result whose size depends on data"), wrapped, valid)


@_rule("Gather")
def _gather(use: Use, data: Tensor, indices: Tensor) -> Results:
    axis = use.node.axis(room(data).rank)
    if isinstance(data, Counted) and data.axis != axis:
        use.first(data, indices)
        return use.counted([data, indices], data.axis + (room(indices).rank - 1) * (data.axis > axis), data.count)
    operands = data, _safe_indices(use.b, data, indices)
    return (
        use.counted(operands, axis + indices.axis, indices.count)
        if isinstance(indices, Counted)
        else use.run(*operands)
    )


@_rule("GatherND")
def _gather_nd(use: Use, data: Tensor, indices: Tensor) -> Results:
    batch, shape = use.node.integer("batch_dims", 0), room(indices).shape
    use.require(isinstance(data, Value) or (data.axis == batch == 0 and shape[-1] == 1))
    operands = data, _safe_indices(use.b, data, indices)
    if isinstance(indices, Value):
        return use.run(*operands)
    use.require(batch <= indices.axis < len(shape) - 1)
    return use.counted(operands, indices.axis, indices.count)


@_rule("ScatterND")
def _scatter_nd(use: Use, data: Tensor, indices: Tensor, updates: Tensor) -> Results:
    b, x, shape = use.b, use.first(indices, data), room(data).shape
    use.require(isinstance(updates, Counted) and updates.axis == x.axis < x.value.rank - 1 and x.value.shape[-1] > 0)
    count, last = use.common_count([x, updates]), x.value.rank - 1
    # The unused updates go to a spare row, which is then cut off.
    leading = b.checked_indices(b.slice(filled(b, x, 0), last, 0, 1), shape[0])
    rows = filled(b, Counted(leading, x.axis, count), shape[0])
    places = b.concat([rows, b.slice(filled(b, x, 0), last, 1, None)], last)
    (result,) = use.run(b.pad(room(data), [(0, int(p == 0)) for p in range(len(shape))]), places, updates)
    return b.slice(result, 0, 0, shape[0])


@_rule(*REDUCTIONS, "ArgMax", "ArgMin")
def _reduction(use: Use, data: Tensor, *axes: Tensor) -> Results:
    x, name, b = use.first(data, *axes), use.node.op_type, use.b
    rank, dtype = x.value.rank, x.value.dtype
    which = (
        reduced_axes(use.node, rank, room(axes[0]) if axes else None) if name in REDUCTIONS else [use.node.axis(rank)]
    )
    if x.axis not in which:
        return use.counted(
            [x, *axes], x.axis - sum(p < x.axis for p in which) * (not use.node.flag("keepdims")), x.count
        )
    use.require(
        not use.node.flag("select_last_index") and (dtype.is_float or name not in ("ReduceMean", "ReduceLogSumExp"))
    )
    neutral = {"Max": dtype.lowest, "Exp": dtype.lowest, "Min": dtype.highest, "rod": 1}.get(name[-3:], 0)
    (result,) = use.run(filled(b, x, neutral), *axes)
    if name == "ReduceMean":
        wide, extent = dtype.arithmetic, x.value.shape[x.axis]
        return b.map(lambda mean, count: cast(cast(mean, wide) * extent / cast(count, wide), dtype), result, x.count)
    return result


def losing_keys(use: Use, x: Tensor) -> Value:
    """With keys past the count that a TopK takes last. NaN is the greatest key, and ties go to the earlier entry."""
    dtype = room(x).dtype
    greatest = math.nan if dtype.is_float else dtype.highest
    return filled(use.b, x, dtype.lowest if use.node.flag("largest", True) else greatest)


@_rule("Expand")
def _expand(use: Use, data: Tensor, shape: Tensor) -> Results:
    x = use.first(data, shape)
    wanted, axis = known_integers(room(shape), "the new shape"), x.axis - x.value.rank
    use.require(len(wanted) < -axis or wanted[axis] == 1)
    (result,) = use.run(x, shape)
    return Counted(result, result.rank + axis, x.count)


@_rule("TopK")
def _top_k(use: Use, data: Tensor, *k: Tensor) -> Results:
    x, b = use.first(data, *k), use.b
    if use.node.axis(x.value.rank) != x.axis:
        return use.counted([x, *k], x.axis, x.count)
    wanted = known_integer(room(k[0]), "k") if k else use.node.integer("k")
    keys = losing_keys(use, x)
    return use.run(
        b.add(Check(f"there are fewer than {wanted} entries"), keys, b.map(lambda n: n >= wanted, x.count)), *k
    )


@_rule("NonZero")
def _non_zero(use: Use, x: Counted) -> Results:
    return use.importer(use.b, use.node, filled(use.b, x, 0))


@_rule("NonMaxSuppression")
def _non_max_suppression(use: Use, boxes: Tensor, scores: Tensor, *limits: Tensor | None) -> Results:
    x = use.first(scores, *limits)
    use.require(x.axis == 2 and isinstance(boxes, Counted) and boxes.axis == 1)
    padded = filled(use.b, Counted(x.value, 2, use.common_count([boxes, x])), -math.inf)
    return use.importer(use.b, use.node, room(boxes), padded, *limits)


@_rule("RoiAlign")
def _roi_align(use: Use, images: Tensor, regions: Tensor, owners: Tensor) -> Results:
    use.require(isinstance(images, Value) and all(isinstance(x, Counted) and x.axis == 0 for x in (regions, owners)))
    safe = [filled(use.b, x, 0) for x in (regions, owners)]
    return use.counted([images, *safe], 0, use.common_count([regions, owners]))


@_rule("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "BatchNormalization")
@_rule("InstanceNormalization", "Gemm", "MatMul")
def _batch(use: Use, data: Tensor, *weights: Tensor | None) -> Results:
    x, node = use.first(data, *weights), use.node
    use.require(x.axis == 0 and x.value.rank >= 2 and not node.flag("training_mode") and not node.flag("transA"))
    if node.op_type in ("Gemm", "MatMul"):
        use.require(all(room(w).rank <= rank for w, rank in zip(weights, (2, 1), strict=False) if w))
    return use.counted([x, *weights], 0, x.count)
