"""Finds the layers of an ONNX model, and the tensors that get a QuantizeLinear and a DequantizeLinear."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto

from tilewright.core.dtypes import Array, DType
from tilewright.frontend.onnx.structure import domain_of, names_read
from tilewright.graph.nodes import Value
from tilewright.quantize.precisions import Precision

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MOVES = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity")
_POOLS = ("AveragePool", "GlobalAveragePool")
_CLAMPS = ("Relu", "Clip")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Where")
_SENSITIVE = ("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization", "Pow")
"""Outliers and masks reach these, and 8 bits cannot span them. A `Pow` marks a normalization that is spelled out."""


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    """A convolution or a product, with the batch normalization or bias after it taken in."""

    nodes: tuple[int, ...]
    """Their places in the graph: the product's, and then those of any that were taken in."""
    name: str
    operands: tuple[str, ...]
    """The activations that it reads."""
    result: str
    finished: str
    """The result after any ReLU or clip."""
    weights: Array | None = None
    axis: int | None = None
    """The axis of the weights that has the output channels."""
    bias: Array | None = None


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((onnx.helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def _kind(node: NodeProto) -> str:
    return node.op_type if not domain_of(node.domain) else ""


def tensors_of_interest(graph: GraphProto) -> list[str]:
    kinds = (*_PRODUCTS, *_MOVES[:-1], *_POOLS, *_CLAMPS, "Add", "BatchNormalization")
    return [name for node in graph.node if _kind(node) in kinds for name in (*node.input, node.output[0]) if name]


def is_activation(value: Value | None) -> bool:
    return value is not None and value.constant is None and value.dtype is DType.F32 and value.type.capacity > 0


def readers_of(graph: GraphProto) -> dict[str, list[int]]:
    """Returns the places of the nodes that read each tensor. An output of the graph has a reader at -1."""
    readers = defaultdict(list, {x.name: [-1] for x in graph.output})
    for place, node in enumerate(graph.node):
        for name in dict.fromkeys(names_read(node)):
            readers[name].append(place)
    return readers


def _with_weights(layer: Layer, node: NodeProto, values: Mapping[str, Value]) -> Layer:
    weights = values[node.input[1]].constant
    bias = values[node.input[2]].constant if any(node.input[2:]) else np.zeros(1)
    assert weights is not None
    axis: int | None = {"Conv": 0, "Gemm": 1 - attribute(node, "transB", 0), "MatMul": 1}.get(node.op_type)
    if axis is None or (node.op_type == "MatMul" and weights.ndim != 2):
        return replace(layer, weights=weights)
    if bias is None or bias.shape not in ((), (1,), (weights.shape[axis],), (1, weights.shape[axis])):
        return replace(layer, weights=weights, axis=axis)
    bias = np.broadcast_to(bias.reshape(-1) * attribute(node, "beta", 1.0), weights.shape[axis])
    return replace(layer, weights=weights * attribute(node, "alpha", 1.0), axis=axis, bias=bias)


def _absorb(layer: Layer, first: NodeProto, node: NodeProto, values: Mapping[str, Value]) -> Layer | None:
    """The layer with `node`, which is the only reader of its result, taken into its weights and bias."""
    others = [values[name].constant for name in node.input if name != layer.result and name in values]
    constants = [x for x in others if x is not None]
    if layer.weights is None or layer.bias is None or not constants or len(constants) != len(node.input) - 1:
        return None
    rank = values[layer.result].rank
    channel_axis = 1 if first.op_type == "Conv" else rank - 1
    if _kind(node) == "Add":
        shape = (1,) * (rank - constants[0].ndim) + constants[0].shape
        fits = len(shape) == rank and all(n == 1 for axis, n in enumerate(shape) if axis != channel_axis)
        if not fits or shape[channel_axis] > layer.bias.size:
            return None
        return replace(layer, bias=layer.bias + constants[0].reshape(-1))
    if _kind(node) != "BatchNormalization" or channel_axis != 1 or attribute(node, "training_mode", 0):
        return None
    scale, shift, mean, variance = constants
    gain = scale / np.sqrt(variance.astype(np.float64) + attribute(node, "epsilon", 1e-5))
    along = gain.reshape([-1 if axis == layer.axis else 1 for axis in range(layer.weights.ndim)])
    return replace(layer, weights=layer.weights * along, bias=(layer.bias - mean) * gain + shift)


def find_layers(graph: GraphProto, values: Mapping[str, Value]) -> list[Layer]:
    readers, layers = readers_of(graph), []

    def only_reader(name: str) -> int | None:
        return readers[name][0] if len(readers[name]) == 1 and readers[name][0] >= 0 else None

    for place, node in enumerate(graph.node):
        if _kind(node) not in _PRODUCTS or not is_activation(values[node.output[0]]):
            continue
        operands = tuple(name for name in node.input[:2] if is_activation(values[name]))
        layer = Layer((place,), node.name, operands, node.output[0], "")
        if values[node.input[1]].constant is not None:
            layer = _with_weights(layer, node, values)
        while (after := only_reader(layer.result)) and (longer := _absorb(layer, node, graph.node[after], values)):
            layer = replace(longer, nodes=(*layer.nodes, after), result=graph.node[after].output[0])
        clamps = after and _kind(graph.node[after]) in _CLAMPS
        layers.append(replace(layer, finished=graph.node[after or 0].output[0] if clamps else layer.result))
    return layers


def _sources(graph: GraphProto, values: Mapping[str, Value]) -> dict[str, str]:
    """For each tensor that only holds the moved elements of another, the first of those others."""
    sources: dict[str, str] = {}
    for node in graph.node:
        if _kind(node) in _MOVES and is_activation(values.get(node.input[0])):
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
    return sources


def moved_together(graph: GraphProto, values: Mapping[str, Value], names: Collection[str]) -> set[str]:
    """These tensors, and all that share a grid with one of them."""
    sources = _sources(graph, values)
    roots = {sources.get(name, name) for name in names}
    return roots | {name for name, source in sources.items() if source in roots}


def shared_tensors(
    graph: GraphProto, values: Mapping[str, Value], precisions: Mapping[Layer, Precision], spared: Collection[str]
) -> dict[str, tuple[str, Precision]]:
    """The tensors that all their readers get quantized, each with its precision and the tensor whose grid it has."""
    sources = _sources(graph, values)
    upstream: dict[str, Precision] = {}
    own = {layer.nodes[0]: precision for layer, precision in precisions.items()}
    for place, node in enumerate(graph.node):
        before = [own[place]] if place in own else [upstream[name] for name in node.input if name in upstream]
        upstream.update(dict.fromkeys(node.output, max(before, key=lambda x: x.rank)) if before else {})
    sensitive: set[str] = set()
    for node in reversed(graph.node):
        passes = _kind(node) in (*_ARITHMETIC, *_MOVES) and node.output[0] in sensitive
        if passes or _kind(node) in _SENSITIVE:
            sensitive.update(node.input)
    sensitive.update(spared)

    asked: dict[str, list[Precision]] = defaultdict(list)
    for layer, precision in precisions.items():
        for name in layer.operands:
            asked[sources.get(name, name)].append(precision)
    pooled = [name for node in graph.node if _kind(node) in _POOLS for name in (node.input[0], node.output[0])]
    for name in (*(layer.finished for layer in precisions), *pooled, *(x.name for x in graph.output)):
        if (source := sources.get(name, name)) not in asked and name in upstream:
            asked[source].append(upstream[name])
    widest = {source: max(found, key=lambda x: x.rank) for source, found in asked.items() if source not in sensitive}
    return {
        name: (source, widest[source])
        for name, value in values.items()
        if (source := sources.get(name, name)) in widest and widest[source].dtype.bits <= 16 and is_activation(value)
    }
