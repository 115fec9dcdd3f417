"""Finds the convolutions whose results are pooled over the whole image, as in a classifier.

Large Winograd patches let the rounding error of one pixel, or its NaN, reach pixels nearby that do not read it. That
cannot be seen in outputs that read every pixel anyway, provided that nothing on the way magnifies a small error, as a
comparison, a root or a logarithm does. So only these layers may use such patches without `fastest`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.scalar import Apply, Const, Expr, Operand, Select
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Softmax
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Concat, Reshape, Transpose, reshape_groups
from tilewright.graph.ops.reductions import Contract, Reduce
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.plan.layers import Layer, Plan, map_layers

_BOUNDED = ("sigmoid", "tanh", "erf")
_GENTLE = (
    *_BOUNDED,
    "add",
    "sub",
    "neg",
    "abs",
    "min",
    "max",
    "lesser",
    "greater",
    "silu",
    "gelu",
    "gelu_tanh",
    "hard_swish",
)
"""The functions whose slope is bounded."""


def mark_pooled(plan: Plan, graph: Graph) -> Plan:
    pooled = _pooled_axes(graph)

    def marked(layer: Layer) -> Layer:
        results = [node.output for node in layer.nodes if isinstance(node.op, Conv)]
        is_pooled = bool(results) and all(pooled.get(x, set()) >= set(range(2, x.rank)) for x in results)
        return replace(layer, pooled=True) if is_pooled else layer

    return map_layers(plan, marked)


def _pooled_axes(graph: Graph) -> dict[Value, set[int]]:
    """For each value after which every slope is bounded, the axes that are pooled whole on every path to an output."""
    pooled = {value: _units(value) for value in graph.outputs}
    steep: set[Value] = set()
    covered = set(graph.outputs)
    # The other values are constants, or follow from sizes, as the count of a mean does.
    data = set(graph.inputs)
    for node in graph.nodes:
        data.update(() if data.isdisjoint(node.inputs) else node.outputs)
    for node in reversed(graph.nodes):
        result = node.outputs[0] if len(node.outputs) == 1 else None
        for value in (value for value in node.inputs if value in data):
            axes = (
                _before(node, value, pooled[result], data)
                if result in pooled and result in covered and result not in steep
                else None
            )
            if axes is None:
                steep.add(value)
                continue
            pooled[value] = (axes | _units(value)) & pooled.get(value, set(range(value.rank)))
            if not _skips_pixels(node):
                covered.add(value)
    return {value: axes for value, axes in pooled.items() if value in covered and value not in steep}


def _units(value: Value) -> set[int]:
    return {position for position, extent in enumerate(value.shape) if extent == 1}


def _skips_pixels(node: Node) -> bool:
    """Whether it is like the strided shortcut of a residual block, beside which another path must read every pixel."""
    if not isinstance(node.op, Conv | Pool):
        return False
    window = node.op.window
    return any(
        step > 1 and (step > taps or gap > 1)
        for step, taps, gap in zip(window.strides, window.kernel, window.dilations, strict=True)
    )


def _before(node: Node, value: Value, after: set[int], data: set[Value]) -> set[int] | None:
    """The pooled axes of an input, given those of the result. None if the slope may be unbounded."""
    result, varying = node.output, [x for x in node.inputs if x in data]
    match node.op:
        case Conv() | Pool(combiner="add" | "max" | "min") if varying == [node.inputs[0]]:
            return after - {0, 1}
        case Reduce("add" | "max" | "min", axes):
            return after | set(axes)
        case Elementwise(expr) if value.dtype.is_float and _is_gentle(expr, [x in data for x in node.inputs]):
            return {axis - result.rank + value.rank for axis in after}
        case Transpose(permutation):
            return {permutation[axis] for axis in after}
        case Reshape(shape):
            return {axis for old, new in reshape_groups(value.shape, shape) if after >= set(new) for axis in old}
        case Concat():
            return after
        case Contract() | Softmax() if len(varying) == 1:
            return set()
    return None


def _is_gentle(expr: Expr, varies: Sequence[bool]) -> bool:
    """`varies` says for each operand whether it depends on the model's inputs."""

    def is_fixed(part: Expr) -> bool:
        return not any(varies[x.position] for x in scalar.walk(part) if isinstance(x, Operand))

    match expr:
        case Apply("mul", (left, right)):
            has_bound = any(is_fixed(x) or (isinstance(x, Apply) and x.function in _BOUNDED) for x in (left, right))
            return has_bound and _is_gentle(left, varies) and _is_gentle(right, varies)
        case Apply("div", (left, right)):
            return is_fixed(right) and _is_gentle(left, varies)
        case Apply(function, args) if function in _GENTLE:
            return all(_is_gentle(arg, varies) for arg in args)
        case Select(Apply("lt" | "le" | "gt" | "ge", (x, Const(value=0))), then, otherwise):
            # Both sides of a leaky ReLU are multiples of what it tests, so they meet at zero.
            sides = (
                y == x or (isinstance(y, Apply) and y.function == "mul" and x in y.args) for y in (then, otherwise)
            )
            return all(sides) and _is_gentle(then, varies) and _is_gentle(otherwise, varies)
    return isinstance(expr, Operand) or is_fixed(expr)
