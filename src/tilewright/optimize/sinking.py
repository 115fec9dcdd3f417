"""Sinks reshapes and transposes towards the outputs, where they meet and cancel.

    %a = Conv(%x, @w)                                 %a = Conv(%x, @w)
    %b = Transpose<0, 2, 3, 1>(%a)                    %c = Elementwise<max(x0, 0)>(%a)
    %c = Elementwise<max(x0, 0)>(%b)         ->       %y = Conv(%c, @v)
    %d = Transpose<0, 3, 1, 2>(%c)
    %y = Conv(%d, @v)

This also brings elementwise work next to the layer that can do it on the way out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from tilewright.core.dtypes import Shape
from tilewright.core.sizes import is_fixed, largest_shape
from tilewright.graph.nodes import Graph, Node, Operation, Value
from tilewright.graph.ops.composites import Normalize, Softmax
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Concat, Pad, Reshape, Slice, Transpose, reshape_groups
from tilewright.graph.ops.reductions import Reduce
from tilewright.optimize.fusion import takes_epilogue
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite
from tilewright.optimize.views import is_view, merge_run, run_ending_at

T = TypeVar("T")

_LOOK_BACK = 12
"""How many nodes may lie between elementwise work and the layer that it is moved to."""


@everywhere
def sink_views(graph: Graph) -> Graph:
    return rewrite(graph, merge_run, _below_elementwise, _below_axis_operation, _around_composite)


def _undone(permutation: Sequence[int], items: Sequence[T]) -> tuple[T, ...]:
    """`items`, which follow the axes of a transpose's result, in the order of the axes of its input."""
    return tuple(items[permutation.index(axis)] for axis in range(len(items)))


def _below_elementwise(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Elementwise) or not node.output.type.size:
        return None
    view = _leading_view(rewriter, node)
    # Views that merge are never more than three. Others would pile up, and each later node would pass them all.
    if view is None or len(run_ending_at(rewriter, view)) > 3:
        return None
    rewriter.origin = view.origin
    inputs = []
    for value in node.inputs:
        if (moved := _before_view(rewriter, value, view)) is None:
            return None
        inputs.append(moved)
    rewriter.origin = node.origin
    result = rewriter.add(node.op, *inputs)
    rewriter.origin = view.origin
    return rewriter.add(view.op, result)


def _leading_view(rewriter: Rewriter, node: Node) -> Node | None:
    """The view to sink: the one that all large operands share, or else the one on the way to the latest layer."""
    large = [x for x in node.inputs if x.constant is None and x.type.size == node.output.type.size]
    views = {x: view for x in large if (view := rewriter.producer(x)) and is_view(view)}
    if not views:
        return None
    leader = large[0]
    if len(views) < len(large) or len({(view.op, view.inputs[0].shape) for view in views.values()}) > 1:
        layers = {value: _layer_behind(rewriter, value) for value in large}
        leader = max(large, key=layers.__getitem__)
        if layers[leader] < 0:
            return None
    return views.get(leader) if leader.shape == node.output.shape else None


def _layer_behind(rewriter: Rewriter, value: Value) -> int:
    """The place of the latest layer whose result leads to `value` and nowhere else, or -1."""
    pending, latest = [value], -1
    for _ in range(_LOOK_BACK):
        if pending and (node := rewriter.private_producer(pending.pop(0))):
            if takes_epilogue(node):
                latest = max(latest, rewriter.place(node.output))
            elif is_view(node) or isinstance(node.op, Elementwise):
                pending += [x for x in node.inputs if x.constant is None and x.type.size == value.type.size]
    return latest


def _before_view(rewriter: Rewriter, value: Value, view: Node) -> Value | None:
    """What broadcasts against the input of `view` as `value` does against its result."""
    source = view.inputs[0]
    producer = rewriter.producer(value)
    if producer and producer.op == view.op and producer.inputs[0].shape == source.shape:
        return producer.inputs[0]
    if value.type.size == 1 and value.rank <= source.rank:
        return value
    shape = (1,) * (view.output.rank - value.rank) + value.shape
    if isinstance(view.op, Transpose):
        return rewriter.transpose(rewriter.reshape(value, shape), _undone(view.op.permutation, range(source.rank)))
    if (before := _before_reshape(shape, view.output.shape, source.shape)) is not None:
        return rewriter.reshape(value, before)
    if value.constant is None:
        return None
    # A constant can be repeated along the rest of an axis that the reshape splits, if it stays small.
    filled = list(shape)
    for _, targets in reshape_groups(source.shape, view.output.shape):
        if any(shape[axis] != 1 for axis in targets):
            for axis in targets:
                filled[axis] = view.output.shape[axis]
    if not is_fixed(filled) or math.prod(filled) > max(largest_shape(source.shape)):
        return None
    return _before_view(rewriter, rewriter.broadcast(value, filled), view) if tuple(filled) != shape else None


def _before_reshape(shape: Shape, reshaped: Shape, source: Shape) -> Shape | None:
    """The shape that broadcasts to `source` as `shape` does to `reshaped`, if there is one."""
    result = [1] * len(source)
    for sources, targets in reshape_groups(source, reshaped):
        varies = {shape[axis] != 1 for axis in targets}
        if len(varies) > 1:
            return None
        for axis in sources if True in varies else ():
            result[axis] = source[axis]
    return tuple(result)


def _below_axis_operation(rewriter: Rewriter, node: Node) -> Value | None:
    """A transpose passes an operation that treats all axes alike, once its attributes are permuted."""
    if not isinstance(node.op, Reduce | Pad | Slice | Concat):
        return None
    producers = [rewriter.producer(value) for value in node.inputs if value.constant is None]
    view = producers[0] if producers else None
    if not view or not isinstance(view.op, Transpose) or any(not p or p.op != view.op for p in producers):
        return None
    order = view.op.permutation
    op: Operation
    match node.op:
        case Reduce(combiner, axes, accumulator):
            op = Reduce(combiner, tuple(sorted(order[axis] for axis in axes)), accumulator)
        case Pad(pads, fill):
            op = Pad(_undone(order, pads), fill)
        case Slice(starts, steps, shape):
            op = Slice(_undone(order, starts), _undone(order, steps), _undone(order, shape))
        case Concat(axis):
            op = Concat(order[axis])
    back = _undone(order, range(len(order)))
    inputs = [p.inputs[0] if (p := rewriter.producer(x)) else rewriter.transpose(x, back) for x in node.inputs]
    result = rewriter.add(op, *inputs)
    rewriter.origin = view.origin
    return rewriter.add(view.op, result)


def _around_composite(rewriter: Rewriter, node: Node) -> Value | None:
    """Views that undo each other around a softmax or a normalization go. One alone stays, as it may help."""
    middle = rewriter.private_producer(node.inputs[0]) if is_view(node) else None
    if not middle or not isinstance(middle.op, Softmax | Normalize):
        return None
    first = rewriter.producer(middle.inputs[0])
    if not first or not is_view(first) or first.inputs[0].shape != node.output.shape or not node.output.type.size:
        return None
    match first.op, node.op:
        case Transpose(order), Transpose(back) if back == _undone(order, range(len(order))):
            sources = dict(enumerate(order))
        case Reshape(shape), Reshape(original):
            sources = {new[0]: old[0] for old, new in reshape_groups(original, shape) if len(old) == len(new) == 1}
        case _:
            return None
    rewriter.origin = middle.origin
    match middle.op:
        case Softmax(axis) if axis in sources:
            return rewriter.add(replace(middle.op, axis=sources[axis]), *first.inputs)
        case Normalize(axes) if sources.keys() >= set(axes):
            return rewriter.add(replace(middle.op, axes=tuple(sorted(sources[axis] for axis in axes))), *first.inputs)
    return None
