"""Proves that the first axis of a graph's inputs is a batch: that running it in parts gives the parts of the result.

The axis is followed through the graph, whose composite operations must have been expanded. Each operation must treat
its entries separately and alike. A sum over it, a shift along it, or a constant that varies along it shows that it is
no batch.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.dtypes import Array
from tilewright.graph.nodes import Formulaic, Graph, Node, Value
from tilewright.graph.ops.control import Repeat
from tilewright.graph.ops.index_maps import Concat, Reshape
from tilewright.graph.ops.indexing import Check
from tilewright.graph.ops.reductions import Accumulate
from tilewright.graph.ops.selection import Rank
from tilewright.tree.nodes import Buffer


@dataclass(frozen=True, slots=True)
class Place:
    """Index `i` along `axis` belongs to the batch's entry `i // step % size`, as after merging a batch with heads."""

    axis: int
    step: int = 1


class NotABatchError(Exception):
    """`is_certain` is false where the analysis only lacks a rule."""

    def __init__(self, node: Node, is_certain: bool = True) -> None:
        super().__init__(node)
        self.node, self.is_certain = node, is_certain


def batch_places(graph: Graph, batched: Collection[str], size: int) -> list[Place | None]:
    """Returns where the batch is in each output, or None for one that does not depend on the `batched` inputs."""
    places = [Place(0) if value.name in batched else None for value in graph.inputs]
    return _Follower(size).follow(graph, places, [None] * len(places))


class _Follower:
    def __init__(self, size: int, trusts_constants: bool = False) -> None:
        self._size, self._trusts_constants = size, trusts_constants
        self._places: dict[Value, Place] = {}
        self._producers: dict[Value, Node] = {}
        self._known: dict[Value, Array | None] = {}

    def follow(self, graph: Graph, places: Sequence[Place | None], known: Sequence[Array | None]) -> list[Place | None]:
        self._places = {value: place for value, place in zip(graph.inputs, places, strict=True) if place}
        self._producers, self._known = graph.producers(), dict(zip(graph.inputs, known, strict=True))
        for node in graph.nodes:
            if any(value in self._places for value in node.inputs):
                self._places |= {x: place for x, place in zip(node.outputs, self._after(node), strict=True) if place}
        return [self._places.get(value) for value in graph.outputs]

    def _after(self, node: Node) -> Sequence[Place | None]:
        first = self._places.get(node.inputs[0])
        match node.op:
            case Reshape() if first:
                return [self._reshaped(node, first)]
            case Formulaic():
                return [self._computed(node, node.op)]
            case Concat(axis) | Accumulate(_, axis):
                place = next(self._places[x] for x in node.inputs if x in self._places)
                if place.axis == axis:
                    raise NotABatchError(node)
                for value in node.inputs:
                    self._expect(node, value, place)
                return [place]
            case Check():
                return [first]
            case Rank() if first:
                if first.axis != 0:
                    raise NotABatchError(node)
                return [first]
            case Repeat():
                return self._repeated(node, node.op)
        raise NotABatchError(node, is_certain=False)

    def _reshaped(self, node: Node, place: Place) -> Place:
        stride, shape = place.step * math.prod(node.inputs[0].shape[place.axis + 1 :]), node.output.shape
        for axis, extent in enumerate(shape):
            step, rest = divmod(stride, math.prod(shape[axis + 1 :]) or 1)
            if step and not rest and extent % (step * self._size) == 0:
                return Place(axis, step)
        raise NotABatchError(node, is_certain=False)

    def _computed(self, node: Node, op: Formulaic) -> Place:
        """One loop of the formula must walk the batch, in the result and in every operand that it subscripts."""
        values = {f"input {number}": value for number, value in enumerate(node.inputs)}
        formula = op.formula([Buffer(name, x.dtype, x.shape) for name, x in values.items()], node.output.type)
        expressions = [formula.value, *([formula.reduction.term] if formula.reduction else [])]
        loads = [x for expr in expressions for x in scalar.loads(expr) if x.buffer in values]
        walked = [(x, place) for x in loads if (place := self._places.get(values[x.buffer]))]
        if not walked:
            raise NotABatchError(node, is_certain=False)
        load, place = walked[0]
        index = load.indices[place.axis]
        loop = index.variable if isinstance(index, Affine) else None
        axes = [axis for axis, x in enumerate(formula.indices) if loop in x.variables]
        if loop is None or len(axes) != 1 or formula.indices[axes[0]] != index:
            raise NotABatchError(node)
        if any(x.indices[own.axis] != index for x, own in walked):
            raise NotABatchError(node)
        for load in loads:
            for axis, subscript in enumerate(load.indices):
                if isinstance(subscript, Affine) and loop in subscript.variables:
                    if subscript != index or values[load.buffer].shape[axis] != node.output.shape[axes[0]]:
                        raise NotABatchError(node)
                    self._expect(node, values[load.buffer], Place(axis, place.step))
        return Place(axes[0], place.step)

    def _repeated(self, node: Node, op: Repeat) -> list[Place | None]:
        """A carried value that starts as a constant, such as a state of zeros, takes on the batch in the loop."""
        if node.inputs[0] in self._places:
            raise NotABatchError(node)
        given, end = node.inputs[1:], 1 + op.carried
        places = [None, *(self._places.get(value) for value in given)]
        known = [None] * end + [self._constant(value) for value in given[op.carried :]]
        for _ in range(op.carried):
            after = _Follower(self._size, trusts_constants=True).follow(op.body, places, known)
            places[1:end] = [old or new for old, new in zip(places[1:end], after[1:end], strict=True)]
        after = _Follower(self._size, self._trusts_constants).follow(op.body, places, known)
        if after[:end] != places[:end]:
            raise NotABatchError(node, is_certain=False)
        for value, place in zip(given[: op.carried], places[1:end], strict=True):
            if place:
                self._expect(node, value, place)
        return [*places[:end], *(place and Place(place.axis + 1, place.step) for place in after[end:])]

    def _expect(self, node: Node, value: Value, place: Place) -> None:
        """The value must hold the batch at `place`, or be the same for each of its entries there."""
        if value in self._places:
            if self._places[value] != place:
                raise NotABatchError(node)
        elif not self._trusts_constants:
            if (array := self._constant(value)) is None:
                raise NotABatchError(node, is_certain=False)
            entries = array.reshape(-1, self._size, place.step * math.prod(value.shape[place.axis + 1 :]) or 1)
            if not np.array_equal(entries, np.broadcast_to(entries[:, :1], entries.shape), equal_nan=True):
                raise NotABatchError(node)

    def _constant(self, value: Value) -> Array | None:
        """Returns the contents of a constant, or of a broadcast or a conversion of one."""
        if value.constant is not None or value in self._known or value in self._places:
            return self._known.get(value, value.constant)
        node = self._producers[value]
        operands = [self._known.get(x, x.constant) for x in node.inputs]
        if not isinstance(node.op, Formulaic) or any(x is None for x in operands):
            return None
        return np.asarray(node.op.evaluate(*(x for x in operands if x is not None))[0])
