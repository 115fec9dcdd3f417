"""Merges each run of reshapes and transposes into the fewest that move the elements in the same way.

    %a = Reshape<12x64x32>(%k: f32[1x12x64x32])
    %b = Transpose<0, 2, 1>(%a)                        ->       %y = Transpose<0, 1, 3, 2>(%k)
    %y = Reshape<1x12x32x64>(%b)

A transpose that only moves axes of one becomes a reshape. Slices that are joined again in their order become one slice.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile
from operator import mul

from tilewright.core.dtypes import Shape
from tilewright.core.sizes import Size, Undecided, factors_of
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.index_maps import Concat, Reshape, Slice, Transpose
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite

Walk = list[tuple[int, int]]
"""Loops as `(extent, stride)`, outermost first, that read a row-major source in the order of a view's elements."""

_LONGEST_RUN = 6
_PRIMES = tuple(2**32 + n for n in (15, 61, 75, 81, 91, 93, 163, 181))
"""Each is larger than any extent."""


@everywhere
def merge_views(graph: Graph) -> Graph:
    return rewrite(graph, merge_run, _rejoin_slices)


def is_view(node: Node) -> bool:
    return isinstance(node.op, Reshape | Transpose)


def run_ending_at(rewriter: Rewriter, view: Node) -> list[Node]:
    """The view and the few that directly precede it, last first."""
    run = [view]
    while len(run) < _LONGEST_RUN and (before := rewriter.producer(run[-1].inputs[0])) and is_view(before):
        run.append(before)
    return run


def merge_run(rewriter: Rewriter, node: Node) -> Value | None:
    if not is_view(node) or not node.output.type.size:
        return None
    run = run_ending_at(rewriter, node)
    freed = 1 + sum(1 for _ in takewhile(lambda view: rewriter.is_private(view.output), run[1:]))
    for length in range(len(run), 0, -1):
        source, code = run[length - 1].inputs[0], _SizeCode()
        if (walk := _walk(run[:length][::-1], code)) is None:
            continue
        steps = _shortest(code.encode(source.shape), walk, code.encode(node.output.shape))
        only_units = len(walk) < 2 and isinstance(node.op, Transpose)
        if (len(steps) < length or only_units) and len(steps) <= freed:
            rewriter.absorb(*run[: min(length, freed)][::-1])
            for step in steps:
                source = rewriter.add(Reshape(code.decode(step.shape)) if isinstance(step, Reshape) else step, source)
            return source
    return None


def _rejoin_slices(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Concat):
        return None
    axis, runs = node.op.axis, list[tuple[Value, int, int]]()
    parts: list[Value | None] = []
    for value in node.inputs:
        source, start, stop = _slice_along(rewriter, value, axis)
        if runs and runs[-1][0] is source and runs[-1][2] == start:
            runs[-1], parts[-1] = (source, runs[-1][1], stop), None
        else:
            runs.append((source, start, stop))
            parts.append(value)
    if len(runs) == len(node.inputs):
        return None
    joined = [x or rewriter.slice(source, axis, *ends) for x, (source, *ends) in zip(parts, runs, strict=True)]
    return rewriter.concat(joined, axis)


def _slice_along(rewriter: Rewriter, value: Value, axis: int) -> tuple[Value, int, int]:
    """The tensor and the stretch of `axis` that `value` is. If it is no such slice, that is all of itself."""
    node = rewriter.producer(value)
    if node and isinstance(node.op, Slice) and set(node.op.steps) == {1}:
        source, start = node.inputs[0], node.op.starts[axis]
        if all(p == axis or a == b for p, (a, b) in enumerate(zip(source.shape, value.shape, strict=True))):
            return source, start, start + value.shape[axis]
    return value, 0, value.shape[axis]


class _SizeCode:
    """Stands a large prime in for each factor of a run-time size. What holds for the primes holds for any sizes."""

    def __init__(self) -> None:
        self.primes: dict[int, int] = {}

    def encode(self, shape: Shape) -> Shape:
        return tuple(math.prod(map(self._prime, factors_of(extent))) for extent in shape)

    def _prime(self, factor: int) -> int:
        if not isinstance(factor, Size):
            return factor
        if factor not in self.primes and len(self.primes) == len(_PRIMES):
            raise Undecided(factor.affine)
        return self.primes.setdefault(factor, _PRIMES[len(self.primes) % len(_PRIMES)])

    def decode(self, shape: Shape) -> Shape:
        def decoded(number: int) -> int:
            found = ((factor, prime) for factor, prime in self.primes.items() if number % prime == 0)
            factor, prime = next(found, (1, 1))
            return number if prime == 1 else factor * decoded(number // prime)

        return tuple(map(decoded, shape))


def _walk(views: Sequence[Node], code: _SizeCode) -> Walk | None:
    """None if a transpose cuts across the axes that an earlier one made."""
    elements, *others = {math.prod(code.encode(x.shape)) for view in views for x in (*view.inputs, view.output)}
    if others:
        return None  # The shapes agree only through a check at run time.
    walk = _coalesced([(elements, 1)])
    for view in views:
        if isinstance(view.op, Transpose):
            axes = _by_axis(walk, code.encode(view.inputs[0].shape))
            if axes is None:
                return None
            walk = _coalesced([loop for axis in view.op.permutation for loop in axes[axis]])
    return walk


def _coalesced(walk: Walk) -> Walk:
    merged: Walk = []
    for extent, stride in walk:
        if merged and merged[-1][1] == extent * stride:
            merged[-1] = merged[-1][0] * extent, stride
        elif extent > 1:
            merged.append((extent, stride))
    return merged


def _by_axis(walk: Walk, shape: Shape) -> list[Walk] | None:
    """The loops that each axis of `shape` covers, split where an axis ends within one."""
    pending, axes = walk[::-1], []
    for left in shape:
        loops: Walk = []
        while left > 1:
            extent, stride = pending.pop()
            taken = min(extent, left)
            if max(extent, left) % taken:
                return None
            loops.append((taken, stride * extent // taken))
            pending += [(extent // taken, stride)] * (extent > taken)
            left //= taken
        axes.append(loops)
    return axes


def _shortest(source: Shape, walk: Walk, target: Shape) -> list[Reshape | Transpose]:
    if len(walk) < 2:
        return [] if source == target else [Reshape(target)]
    # Best is one transpose, with axes that are those of the source or of the target.
    axes = _by_axis(walk, target)
    into_target = [loops[0] for loops in axes if loops] if axes and max(map(len, axes)) == 1 else None
    if into_target and sorted(source) == sorted(target) and (order := _permutation(source, into_target, target)):
        return [Transpose(order)]
    if into_target:
        split = (1,) * target.count(1) + _source_shape(into_target)
        return [Reshape(split), Transpose(_permutation(split, into_target, target))]
    if from_source := _split_at_axes(walk, source):
        moved = (1,) * source.count(1) + tuple(extent for extent, _ in from_source)
        if len(moved) == len(source):
            return [Transpose(_permutation(source, from_source, moved)), Reshape(target)]
    split, moved = _source_shape(walk), tuple(extent for extent, _ in walk)
    return [Reshape(split), Transpose(_permutation(split, walk, moved)), Reshape(target)]


def _source_shape(walk: Walk) -> Shape:
    return tuple(extent for extent, _ in sorted(walk, key=lambda loop: -loop[1]))


def _split_at_axes(walk: Walk, source: Shape) -> Walk | None:
    """The same walk, with no loop that covers more than one axis of the source."""
    strides = set(accumulate(reversed(source), mul))
    split: Walk = []
    for extent, stride in walk:
        cuts = sorted({stride, extent * stride, *(s for s in strides if stride < s < extent * stride)}, reverse=True)
        if any(outer % inner for outer, inner in pairwise(cuts)):
            return None
        split += [(outer // inner, inner) for outer, inner in pairwise(cuts)]
    return split


def _permutation(source: Shape, walk: Walk, target: Shape) -> tuple[int, ...]:
    """The transpose with one loop of `walk` for each axis of `target` that is not one, or () if there is none."""
    positions = {(extent, math.prod(source[p + 1 :])): p for p, extent in enumerate(source) if extent > 1}
    if positions.keys() != set(walk):
        return ()
    units, loops = (p for p, extent in enumerate(source) if extent == 1), iter(walk)
    return tuple(next(units) if extent == 1 else positions[next(loops)] for extent in target)
