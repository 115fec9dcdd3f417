"""Turns numbers that depend on data into run-time sizes, so that they can be the extents of other tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.intervals import Interval
from tilewright.core.sizes import Size, bound, dimensions_of, size, whole
from tilewright.frontend.builder import BoundedBuilder
from tilewright.frontend.limits import MAX_ELEMENTS
from tilewright.frontend.onnx.node import NotConstantError, OnnxNode
from tilewright.frontend.onnx.symbolic import bounds, entries, is_short_list, known_entry
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, checked_at_run_time, expect
from tilewright.graph.ops.sizes import Measure
from tilewright.graph.shape_arithmetic import Ratio


def given_range(b: Builder, name: str) -> Interval | None:
    """What the user has said of the size with this name."""
    assert isinstance(b, BoundedBuilder)
    b.names.used.add(name)
    return b.names.ranges.get(name)


def measure(b: Builder, count: Value, name: str, limits: Interval | None = None, role: str = "the size") -> int:
    """The value of one integer, as an extent. Its range is the narrowest of `limits`, the graph's and the user's."""
    assert isinstance(b, BoundedBuilder)
    scalar = b.reshape(b.cast(count, DType.I64), ())
    (entry,) = entries(b, scalar)
    if (known := known_entry(entry)) is not None:
        return known
    if entry in b.measured:
        return b.measured[entry]
    lows, highs = zip(tuple(map(int, bounds(b, scalar))), *filter(None, [limits, given_range(b, name)]), strict=True)
    low, high = max(lows), min(highs)
    if low < -MAX_ELEMENTS or high > MAX_ELEMENTS:
        raise NotConstantError(count, role, dimension=name)
    dimension = b.names.new(name, min(low, high), high, measured=True)
    b.add(Measure(dimension), scalar)
    b.measured = {**b.measured, entry: size(dimension)}
    return b.measured[entry]


def extents(b: Builder, value: Value, role: str) -> tuple[int, ...]:
    """A list of numbers that may be run-time sizes, as the shape of a Reshape is."""
    expect(value.rank <= 1, f"{role} must be a list, not {value.type}")
    if value.known is not None:
        numbers = np.ravel(value.known).tolist()
        return tuple(x.floor if isinstance(x, Ratio) else whole(x) for x in numbers)
    if not is_short_list(value):
        raise NotConstantError(value, role)
    listed, found = b.reshape(value, [value.type.size]), []
    for position in range(value.type.size):
        name = value.name if value.type.size == 1 else f"{value.name}[{position}]"
        try:
            found.append(measure(b, b.slice(listed, 0, position, position + 1), name))
        except NotConstantError:
            raise NotConstantError(value, role, dimension=name) from None
    return tuple(found)


def one_extent(b: Builder, value: Value, role: str) -> int:
    expect(value.type.size == 1, f"{role} must be one number, not {value.type}")
    return extents(b, b.reshape(value, ()) if value.rank > 1 else value, role)[0]


def listed_extents(b: Builder, node: OnnxNode, name: str, operand: Value | None) -> tuple[int, ...] | None:
    """Extents that early opsets give as the attribute `name`, and later ones as an operand."""
    return node.attributes.get(name) if operand is None else extents(b, operand, f"the {name}")


def trimmed(b: Builder, value: Value, axis: int, count: Value, name: str) -> Value:
    """The first `count` entries along `axis`, which has at least as many."""
    return b.part(value, axis, 0, measure(b, count, name, (0, bound(value.shape[axis]))))


def is_measured(extent: int) -> bool:
    return isinstance(extent, Size) and any(x.measured for x in dimensions_of([extent.affine]))


Capacities = Mapping[tuple[int, int], int]
"""The most that each varying extent can be, by the place of its tensor in a list and by its axis."""


def with_counts(b: Builder, values: Sequence[Value], capacities: Capacities) -> list[Value]:
    """The values with those axes padded to their capacity, and then the extent that each of the axes had.

    That is how a size passes into or out of a branch or a loop, and out of the model.
    """
    padded = list(values)
    for (slot, axis), capacity in capacities.items():
        used, message = values[slot].shape[axis], f"a result outgrows its bound of {capacity} entries"
        with checked_at_run_time(b.require):
            expect(used <= capacity, message)
        padded[slot] = b.pad(padded[slot], [(0, capacity - used if p == axis else 0) for p in range(values[slot].rank)])
    return [*padded, *(b.constant(values[slot].shape[axis], DType.I64) for slot, axis in capacities)]


def without_counts(b: Builder, values: Sequence[Value], capacities: Capacities, names: Sequence[str]) -> list[Value]:
    """The inverse of `with_counts`. `names` has one for each tensor."""
    cut = list(values[: len(values) - len(capacities)])
    for (slot, axis), count in zip(capacities, values[len(cut) :], strict=True):
        cut[slot] = trimmed(b, cut[slot], axis, count, names[slot])
    return cut
