"""Keeps a quantized model right at run-time sizes that calibration did not see.

A sum over a run-time extent grows with it, as does a size that is used as a number, and a softmax's weights shrink.
Such tensors get no narrow grid. Calibration also runs samples that are cut to the smallest sizes and repeated to the
largest, since a mean of one element ranges further than a mean of many.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.core.scalar import Apply, Cast, Expr, Operand, Select
from tilewright.core.sizes import at_sizes, is_fixed
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Attention, Normalize, Softmax
from tilewright.graph.ops.control import Control, Repeat
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.indexing import Gather
from tilewright.graph.ops.reductions import Accumulate, Contract, Reduce
from tilewright.graph.ops.sizes import Positions, Sizes
from tilewright.graph.valid_sizes import conditions_on, nearest_valid

_BOUNDED = frozenset({"sin", "cos", "tanh", "sigmoid", "erf", "atan", "atan2"})


def growing_tensors(graph: Graph) -> set[Value]:
    """The tensors whose values follow a power of a run-time size."""
    powers: dict[Value, float] = {}
    _follow(graph, powers)
    return {value for value, power in powers.items() if power}


def _follow(graph: Graph, powers: dict[Value, float]) -> None:
    for node in graph.nodes:
        given = [powers.get(value, 0) for value in node.inputs]
        if not isinstance(node.op, Control):
            powers.update(dict.fromkeys(node.outputs, _power(node, given)))
            continue
        for body in node.op.bodies():
            powers.update(zip(reversed(body.inputs), reversed(given[1:]), strict=False))
            if isinstance(node.op, Repeat) and not is_fixed([node.op.bound or 0]):
                powers[body.inputs[0]] = 1
            _follow(body, powers)
            for outer, inner in zip(node.outputs, body.outputs, strict=True):
                powers[outer] = powers.get(outer) or powers.get(inner, 0)


def _power(node: Node, given: Sequence[float]) -> float:
    def counted(axes: Sequence[int]) -> int:
        return 0 if is_fixed(node.inputs[0].shape[axis] for axis in axes) else 1

    match node.op:
        case Sizes() | Positions():
            return 1
        case Elementwise(expr):
            return _of_expression(expr, given)
        case Reduce("add", axes):
            return given[0] + counted(axes)
        case Accumulate("add", axis):
            return given[0] + counted([axis])
        case Contract(left, _, result):
            return sum(given) + counted([axis for axis, label in enumerate(left) if label not in result])
        case Softmax(axis):
            return -counted([axis])
        case Normalize() | Attention():
            return 0
        case Gather():
            return given[0]
    return max(given, key=abs, default=0)


def _of_expression(expr: Expr, given: Sequence[float]) -> float:
    match expr:
        case Operand(position):
            return given[position]
        case Cast(value):
            return _of_expression(value, given)
        case Select(_, then, otherwise):
            return max(_of_expression(then, given), _of_expression(otherwise, given), key=abs)
        case Apply(function, args) if function not in _BOUNDED and expr.dtype is args[0].dtype:
            powers = [_of_expression(arg, given) for arg in args]
            special = {"mul": sum(powers), "div": powers[0] - powers[-1], "sqrt": powers[0] / 2}
            return special.get(function, max(powers, key=abs))
    return 0


def at_either_end(graph: Graph, samples: Sequence[Sequence[Array]]) -> Iterator[tuple[list[Array], bool]]:
    """Each sample at the smallest sizes, and the first at the largest. The flag is true for the smallest."""
    dimensions = graph.dimensions
    ends: list[Mapping[str, int]] = [{x: max(x.low, 1) for x in dimensions}, {x: x.high for x in dimensions}]
    smallest, largest = (nearest_valid(conditions_on(graph, dimensions), end) for end in ends)
    for sample, sizes in [*((x, smallest) for x in samples), *((x, largest) for x in samples[:1])]:
        if sizes and all(array.size for array in sample):
            shapes = (at_sizes(value.shape, sizes) for value in graph.inputs)
            places = (
                np.ix_(*map(np.mod, map(np.arange, shape), x.shape)) for x, shape in zip(sample, shapes, strict=True)
            )
            yield [np.asarray(x[place]) for x, place in zip(sample, places, strict=True)], sizes is smallest
