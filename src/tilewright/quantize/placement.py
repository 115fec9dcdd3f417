"""Decides which tensors of a float model are stored in which format.

Operands of convolutions and products take the precision of their layer, from where they are made, so that everything
which only moves them is narrow too. Other tensors that fusion leaves in memory take at least 16 bits. What lies
between, such as a sum on its way through a bias and an activation, or a softmax's scores, stays in 32 bits.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Normalize, Softmax
from tilewright.graph.ops.control import all_graphs
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.reductions import Accumulate, Contract, Reduce
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.quantize.moves import moved_inputs, picks
from tilewright.quantize.precisions import Precision
from tilewright.quantize.products import Product
from tilewright.quantize.ranges import activation_grid, balanced_grid
from tilewright.quantize.scaled import Grid
from tilewright.quantize.statistics import Statistics


@dataclass(frozen=True, slots=True)
class Storage:
    precision: Precision
    follows: Value | None = None
    """The tensor that this one is only moved into, whose grid it takes."""
    axis: int | None = None
    """The axis along which it may have a scale for each channel, which the weights of `readers` take in."""
    readers: tuple[Node, ...] = ()


@dataclass(frozen=True, slots=True)
class Placement:
    stored: Mapping[Value, Storage]
    """The later tensors first."""
    operands: Mapping[Value, Storage]
    """The int8 copies that products read of tensors that are stored wider."""


def product_of(node: Node) -> Product | None:
    if isinstance(node.op, Conv | Contract) and node.output.dtype.is_float:
        return Product(node.op, (node.inputs[0].shape, node.inputs[1].shape))
    return None


def _channel_axis(node: Node, value: Value) -> int | None:
    product, side = product_of(node), node.inputs.index(value)
    return product.channel_axis(side) if product and node.inputs[1 - side].constant is not None else None


def place(graph: Graph, precisions: Mapping[Node, Precision], unfused: Set[Value], growing: Set[Value]) -> Placement:
    """`unfused` are the elementwise results that fusion leaves in memory. `growing` are rounded only for products."""
    storage: dict[Value, Storage] = {}
    operands: dict[Value, Storage] = {}
    for part in all_graphs(graph):
        consumers, producers = part.consumers(), part.producers()
        normalized: set[Value] = set()
        scores: set[Value] = set()
        for value in (*(x for node in reversed(part.nodes) for x in node.outputs), *part.inputs):
            users = [user for user in consumers[value] if precisions[user] is not Precision.FLOAT]
            if not value.dtype.is_float:
                continue
            passing = [user for user in users if isinstance(user.op, Elementwise) or value in moved_inputs(user)]
            if any(isinstance(user.op, Normalize) for user in users) or any(x.output in normalized for x in passing):
                normalized.add(value)
            if users and all(isinstance(x.op, Softmax) or (x in passing and x.output in scores) for x in users):
                scores.add(value)
                continue
            products = [user for user in users if product_of(user)]
            if value in growing and not products:
                continue
            moves = [user for user in users if value in moved_inputs(user) and user.output in storage]
            asked = [precisions[user] for user in products] + [storage[user.output].precision for user in moves]
            others = [user for user in users if user not in products and user not in moves]
            in_memory = value in unfused or value not in producers
            sums = [user for user in others if isinstance(user.op, Pool | Reduce | Accumulate) and not picks(user.op)]
            # A transformer's residual stream has outliers that 8 bits cannot span, so only its products read 8 bits.
            if not asked or value in normalized:
                full_size = [x for x in others if x in passing and x.output.type.capacity <= value.type.capacity]
                kept = sums if not in_memory else [*sums, *(x for x in full_size if isinstance(x.op, Elementwise))]
                asked += [precisions[user].between_layers for user in (others if asked else kept)]
            if not asked:
                continue
            precision = max(asked, key=lambda precision: precision.rank)
            bytewise = [user for user in products if precisions[user] is Precision.INT8]
            axes = {_channel_axis(user, value) for user in bytewise}
            axis = axes.pop() if len(axes) == 1 and _has_channels(producers.get(value)) else None
            if bytewise and precision is not Precision.INT8:
                operands[value] = Storage(Precision.INT8, axis=axis, readers=tuple(bytewise))
            if len(consumers[value]) == 1 and moves and value not in part.outputs:
                storage[value] = Storage(precision, follows=moves[0].output)
            elif precision is Precision.INT8 and bytewise == products and not moves:
                storage[value] = Storage(precision, axis=axis, readers=tuple(products))
            else:
                storage[value] = Storage(precision)
    return Placement(storage, operands)


def _has_channels(producer: Node | None) -> bool:
    """Whether the result can be given a scale for each channel at no cost."""
    return producer is not None and (not moved_inputs(producer) or isinstance(producer.op, Pool))


def _weights_by_channel(node: Node, value: Value) -> Array:
    """The weights that `value` is multiplied by, as `[groups, outputs, channels, taps]`."""
    product, side = product_of(node), node.inputs.index(value)
    weights = node.inputs[1 - side].constant
    assert product and weights is not None
    if isinstance(node.op, Conv):
        return weights.reshape(node.op.groups, len(weights) // node.op.groups, weights.shape[1], -1)
    axis = product.channel_axis(side)
    assert axis is not None
    channels = value.shape[axis]
    spread = product.across(side, np.zeros((channels, *[1] * (value.rank - axis - 1))))
    assert spread is not None
    return np.moveaxis(weights, int(np.argmax(spread.shape or 0)), -1).reshape(1, -1, channels, 1)


def choose_grids(
    storage: Mapping[Value, Storage], statistics: Mapping[Value, Statistics], method: str
) -> dict[Value, Grid]:
    grids: dict[Value, Grid] = {}
    for value, stored in storage.items():
        seen = statistics[value]
        if seen.range is None:
            continue
        if stored.follows in grids:
            grids[value] = grids[stored.follows]
        elif stored.axis is not None and stored.axis == seen.axis and seen.histogram:
            weights = [_weights_by_channel(node, value) for node in stored.readers]
            grids[value] = balanced_grid(seen, value.rank, weights, method)
        else:
            grids[value] = activation_grid(seen, stored.precision, method)
    return grids
