"""Shapes with one extent that is computed from a count, as exporters write `x[mask] = 0` or a sort of kept boxes.

Such an extent has an upper bound. The node is imported for that bound, and its result is counted.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply, clamp, select
from tilewright.frontend.onnx.counted import Tensor, Use, losing_keys, room
from tilewright.frontend.onnx.limits import MAX_ELEMENTS
from tilewright.frontend.onnx.node import known_integer, known_integers, normal_axes, normal_axis, single
from tilewright.frontend.onnx.operands import Counted
from tilewright.frontend.onnx.operators.generators import positions
from tilewright.frontend.onnx.registry import Results
from tilewright.frontend.onnx.symbolic import bounds, entries, is_short_list
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.indexing import Check


@dataclass(frozen=True, slots=True)
class OpenList:
    """Integers of which only the one at `position` is not known."""

    largest: Value
    """The list with that entry at its upper bound."""
    position: int
    entry: Value
    """An int64 scalar, checked to be no less than 0."""

    @property
    def bound(self) -> int:
        return known_integers(self.largest, "the bound")[self.position]


def open_list(b: Builder, value: Value) -> OpenList | None:
    if value.constant is not None or not is_short_list(value) or value.rank > 1:
        return None
    low, high = (np.reshape(side, -1) for side in bounds(b, value))
    unknown = np.flatnonzero(low != high)
    if len(unknown) != 1 or low[unknown[0]] < -MAX_ELEMENTS or not 0 <= high[unknown[0]] <= MAX_ELEMENTS:
        return None
    position = int(unknown[0])
    entry = b.cast(b.reshape(b.slice(b.reshape(value, [len(low)]), 0, position, position + 1), ()), DType.I64)
    if low[position] < 0:
        entry = b.add(Check("an extent that depends on data is negative"), entry, b.map(lambda n: n >= 0, entry))
    return OpenList(b.constant(high.reshape(value.shape).tolist(), value.dtype), position, entry)


def _constant_of_shape(use: Use, shape: OpenList) -> Results:
    return use.counted([shape.largest], shape.position, shape.entry)


def _expand(use: Use, x: Tensor, shape: OpenList) -> Results:
    axis, count = shape.position - shape.largest.type.size, shape.entry
    if isinstance(x, Counted):
        use.require(x.axis - x.value.rank == axis and x.value.shape[axis] == shape.bound)
        count = use.common_count([x, Counted(x.value, x.axis, count)])
    else:
        use.require(x.rank < -axis or x.shape[axis] == 1)
    (result,) = use.run(x, shape.largest)
    return Counted(result, result.rank + axis, count)


def _range(use: Use, start: Value, limit: OpenList, delta: Value) -> Results:
    first = known_integer(start, "the start of the range")
    use.require(known_integer(delta, "the step of the range") == 1)
    return use.counted([start, limit.largest, delta], 0, use.b.map(lambda n: apply("max", n - first, 0), limit.entry))


def _slice(
    use: Use, x: Tensor, starts: Value, ends: OpenList, axes: Value | None = None, steps: Value | None = None
) -> Results:
    b, firsts = use.b, known_integers(starts, "the starts")
    which = normal_axes(known_integers(axes, "the axes") if axes else range(len(firsts)), room(x).rank)
    axis, first, end = which[ends.position], firsts[ends.position], ends.entry
    use.require(first >= 0 and (not steps or known_integers(steps, "the steps")[ends.position] == 1))
    if isinstance(x, Counted):
        use.require(x.axis == axis)
        end = b.apply("min", end, x.count)
    (result,) = use.run(x, starts, ends.largest, axes, steps)
    return Counted(result, axis, b.map(lambda end: clamp(end - first, 0, result.shape[axis]), end))


def _top_k(use: Use, x: Tensor, k: OpenList) -> Results:
    b, axis = use.b, use.node.axis(room(x).rank)
    use.require(isinstance(x, Value) or x.axis == axis)
    extent = room(x).shape[axis]
    available = x.count if isinstance(x, Counted) else b.constant(extent, DType.I64)
    count = b.add(Check("k is more than the number of entries"), k.entry, b.apply("le", k.entry, available))
    return use.counted([losing_keys(use, x), b.constant([min(k.bound, extent)], DType.I64)], axis, count)


def _pad(use: Use, data: Tensor, pads: OpenList, fill: Value | None = None, axes: Value | None = None) -> Results:
    """Padding after the counted entries, most often up to a fixed size."""
    b, x, amounts = use.b, use.first(data), known_integers(pads.largest, "the pads")
    which = known_integers(axes, "the axes") if axes else range(x.value.rank)
    slot = pads.position - len(which)
    use.require(use.node.text("mode") == "constant" and slot >= 0 and normal_axis(which[slot], x.value.rank) == x.axis)
    use.require(amounts[slot] == 0)
    index = positions(b, x.value.shape[x.axis], x.axis, x.value.rank)
    value = single(b, fill, "the value") if fill else b.constant(0, x.value.dtype)
    inner = b.map(lambda x, i, count, value: select(i < count, x, value), x.value, index, x.count, value)
    (result,), count = use.run(inner, pads.largest, fill, axes), b.apply("add", x.count, pads.entry)
    fixed = entries(b, count)[0].constant
    return Counted(result, x.axis, count) if fixed is None else b.slice(result, x.axis, 0, fixed)


RULES: dict[str, tuple[int, Callable[..., Results]]] = {
    "ConstantOfShape": (0, _constant_of_shape),
    "Expand": (1, _expand),
    "Pad": (1, _pad),
    "Range": (1, _range),
    "Slice": (2, _slice),
    "TopK": (1, _top_k),
}
"""The operand that may have an open entry, and the rule."""


def import_open(use: Use, operands: list[Tensor | None]) -> Results | None:
    """The results, or None if the node has no open extent."""
    if use.node.domain or use.node.op_type not in RULES:
        return None
    position, rule = RULES[use.node.op_type]
    given = operands[position] if position < len(operands) else None
    others = [x for x in operands[1:] if x is not given and x is not None]
    if not isinstance(given, Value) or any(isinstance(x, Counted) for x in others):
        return None
    # A slice that also starts at run time may have a fixed size, which its own importer finds.
    if use.node.op_type == "Slice" and any(room(x).constant is None for x in others):
        return None
    listed = open_list(use.b, given)
    return rule(use, *operands[:position], listed, *operands[position + 1 :]) if listed else None
