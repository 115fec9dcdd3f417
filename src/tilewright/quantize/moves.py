"""Operations that move or pick elements without changing them. They run on the integers as they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.core.sizes import at_sizes, bound, fixed_part, is_fixed
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Node, Operation, Value, dimensions_in
from tilewright.graph.ops.index_maps import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from tilewright.graph.ops.indexing import Check, Gather, Scatter
from tilewright.graph.ops.reductions import Accumulate, Reduce
from tilewright.graph.ops.windows import Pool
from tilewright.quantize.requantize import integers, ordered, settled, together
from tilewright.quantize.scaled import Grid, Scaled, compact, ranked

VIEWS = (Reshape, Transpose, Slice, Broadcast)


def picks(op: Operation) -> bool:
    """Whether each result is the least or the greatest of some inputs."""
    return isinstance(op, Pool | Reduce | Accumulate | Scatter) and op.combiner in ("min", "max")


def moved_inputs(node: Node) -> tuple[Value, ...]:
    """The leading inputs whose elements the result is made of, if that is all that the node does."""
    match node.op:
        case Concat():
            return node.inputs
        case Scatter(combiner="" | "min" | "max"):
            return node.inputs[:2]
        case Reshape() | Transpose() | Slice() | Broadcast() | Pad() | Gather() | Check():
            return node.inputs[:1]
    return node.inputs[:1] if picks(node.op) else ()


def _follow(op: Operation, array: Array, x: Scaled, others: Sequence[Value]) -> Array | None:
    """Where `op` takes a scale or zero point of `x`, if that does not depend on data."""
    full = ranked(array, len(x.shape))
    if array.ndim == 0 or isinstance(op, Check):
        return array
    if isinstance(op, VIEWS):
        moves_with_sizes = isinstance(op, Slice) and any(
            n > 1 and not is_fixed([start]) for n, start in zip(full.shape, op.starts, strict=True)
        )
        return None if moves_with_sizes else _applied(op, array, x, others)
    if isinstance(op, Pool) and all(extent == 1 for extent in full.shape[2:]):
        return array
    if isinstance(op, Gather) and all(n == 1 for n, axis in zip(full.shape, op.axes, strict=True) if axis is None):
        return _applied(op, array, x, others)
    return None


def _applied(op: Operation, array: Array, x: Scaled, others: Sequence[Value]) -> Array | None:
    """It is tried at the largest sizes, and must then not vary along an axis whose extent is a run-time size."""
    shape = op.infer(*(value.type for value in (integers(x), *others)))[0].shape
    largest: dict[str, int] = {name: name.high for name in dimensions_in((op, x.shape))}
    try:
        given = np.broadcast_to(array, at_sizes(x.shape, largest))
        result = compact(at_sizes(op, largest).evaluate(given, *(np.zeros((), np.int64) for _ in others))[0])
    except (ValueError, IndexError):
        return None  # The model does not take all of its largest sizes at once.
    pairs = zip(ranked(result, len(shape)).shape, fixed_part(shape), strict=True)
    return result if all(own in (1, extent) for own, extent in pairs) else None


def move(
    builder: Builder, op: Operation, parts: Sequence[Scaled], others: Sequence[Value], wanted: Grid | None
) -> Scaled:
    """Applies `op` to `parts` and then `others`. Parts on different grids are first put on `wanted`."""
    if len(parts) == 1 and not isinstance(op, Pad):
        x = settled(builder, parts[0])
        grid = x.own_grid
        scale, zero_point = _follow(op, grid.scale, x, others), _follow(op, grid.zero_point, x, others)
        if scale is None or zero_point is None or (picks(op) and (grid.scale <= 0).any()):
            return move(builder, op, [ordered(builder, x)], others, wanted)
        # A window that holds only padding gives the lowest integer.
        bare = isinstance(op, Pool) and any(
            max(map(bound, p)) >= k for p, k in zip(op.window.pads, op.window.kernel, strict=True)
        )
        result = builder.add(op, integers(x), *others)
        return Scaled.on(Grid.of(grid.dtype, scale, zero_point), result, None if bare else x.limits)
    fill = [Scaled.constant(op.value)] if isinstance(op, Pad) else []
    usable = wanted if wanted and wanted.is_uniform and wanted.scale > 0 else None
    placed, grid = together(builder, [*parts, *fill], usable)
    if isinstance(op, Pad):
        op = replace(op, value=placed[-1].terms[0].low)
    lows, highs = zip(*(x.limits for x in placed), strict=True)
    return Scaled.on(grid, builder.add(op, *map(integers, placed[: len(parts)]), *others), (min(lows), max(highs)))
