"""Inserts the QuantizeLinear and DequantizeLinear nodes.

y = Relu(BatchNormalization(Conv(x, w)))    ->    y = DQ(Q(Relu(Conv(DQ(Q(x)), DQ(w8), DQ(b32)))))
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from copy import deepcopy

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, numpy_helper

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, DType
from tilewright.core.names import Namer
from tilewright.graph.nodes import Value
from tilewright.qdq.editing import all_names, remove_unused, replace_all
from tilewright.qdq.layers import Layer, attribute, shared_tensors
from tilewright.quantize.precisions import DOCS, Precision
from tilewright.quantize.products import weight_grid
from tilewright.quantize.scaled import Grid, power_of_two_above

Quantized = dict[str, tuple[str, Grid]]
"""For each tensor of the float model that is quantized, the name of its integers and their grid."""


class _Writer:
    def __init__(self, model: ModelProto) -> None:
        self.model, self.namer = model, Namer(all_names(model.graph))
        self.nodes: list[NodeProto] = []
        self.quantized: Quantized = {}

    def constant(self, array: Array, name: str) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), unique := self.namer(name)))
        return unique

    def node(self, op_type: str, inputs: list[str], output: str, axis: int | None = None) -> str:
        name = self.namer(f"{output}_{op_type}")
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [output], name, axis=axis))
        return output

    def parameters(self, grid: Grid, name: str, channels: int | None = None) -> list[str]:
        shape = () if channels is None else (channels,)
        scale, zero_point = (
            np.broadcast_to(x.reshape(-1) if shape else x, shape) for x in (grid.scale, grid.zero_point)
        )
        return [
            self.constant(scale.astype(np.float32), f"{name}_scale"),
            self.constant(zero_point.astype(grid.dtype.numpy), f"{name}_zero_point"),
        ]

    def activation(self, tensor: str, source: str, result: str, grid: Grid) -> str:
        parameters = self.parameters(grid, tensor)
        integers = self.node("QuantizeLinear", [source, *parameters], self.namer(f"{tensor}_quantized"))
        self.quantized.setdefault(tensor, (integers, grid))
        return self.node("DequantizeLinear", [integers, *parameters], result)

    def stored(self, reals: Array, grid: Grid, axis: int | None, name: str) -> str:
        inputs = [self.constant(grid.nearest(reals), f"{name}_quantized")]
        inputs += self.parameters(grid, name, None if axis is None else reals.shape[axis])
        return self.node("DequantizeLinear", inputs, self.namer(name), axis)

    def weights(self, node: NodeProto, layer: Layer, precision: Precision, x: Grid, mean: Array | None) -> None:
        """Gives `node` the layer's weights and bias, and its result."""
        assert layer.weights is not None
        weights, bias = layer.weights, layer.bias
        if not (np.isfinite(weights).all() and (bias is None or np.isfinite(bias).all())):
            raise TilewrightError("its weights are not all finite", f"node {layer.name!r}", "Repair the model.", DOCS)
        others = tuple(axis for axis in range(weights.ndim) if axis != layer.axis)
        scale = weight_grid(weights, others, precision, 2**15).scale
        bytewise = precision.dtype is DType.I8 and x.dtype is DType.I8
        if bias is not None and bytewise:
            # The format holds the bias as int32 at the scale of the products, so tiny weights must give way.
            least = np.expand_dims(np.abs(bias) / (x.scale * 2.0**30), others)
            scale = np.maximum(scale, least)
            scale = scale if precision is Precision.INT8 else power_of_two_above(scale)
        grid = Grid.of(precision.dtype, np.maximum(scale, 1e-30 / min(float(x.scale), 1)).astype(np.float32))
        node.input[1] = self.stored(weights, grid, layer.axis, f"{layer.name}_weights")
        if bias is None:
            self.nodes.append(node)
            return
        if mean is not None and not attribute(node, "transA", 0):
            bias = bias - _mean_shift(node, grid.reals(grid.nearest(weights)) - weights, layer.axis, mean)
        if bytewise:
            steps = Grid.of(DType.I32, (x.scale * grid.scale).astype(np.float32).reshape(-1))
            name = self.stored(bias, steps, 0, f"{layer.name}_bias")
        else:
            name = self.constant(bias.astype(np.float32), f"{layer.name}_bias")
        replace_all(node.attribute, (x for x in node.attribute if x.name not in ("alpha", "beta")))
        self.nodes.append(node)
        if node.op_type != "MatMul":
            replace_all(node.input, [*node.input[:2], name])
            node.output[0] = layer.result
        elif len(layer.nodes) > 1:
            self.node("Add", [node.output[0], name], layer.result)


def _mean_shift(node: NodeProto, error: Array, axis: int | None, mean: Array) -> Array:
    """What an error in the weights adds to each output channel on average."""
    if node.op_type != "Conv":
        return np.asarray(mean.reshape(-1, mean.shape[-1]).mean(0) @ (error.T if axis == 0 else error))
    groups = attribute(node, "group", 1)
    by_channel = np.moveaxis(mean, 1, 0).reshape(groups, 1, error.shape[1], -1).mean(3)
    sums = error.reshape(groups, len(error) // groups, error.shape[1], -1).sum(3)
    return np.asarray((sums * by_channel).sum(2).reshape(-1))


def write_qdq(
    source: ModelProto,
    values: Mapping[str, Value],
    precisions: Mapping[Layer, Precision],
    spared: Collection[str],
    grid_of: Callable[[str, Precision], Grid],
    mean_of: Callable[[str], Array | None],
) -> tuple[ModelProto, Quantized]:
    """QDQ has no 32-bit activations, so a layer that is wider than 16 bits stays in float, like `spared`."""
    model = deepcopy(source)
    writer, shared = _Writer(model), shared_tensors(model.graph, values, precisions, spared)
    layers = {layer.nodes[0]: layer for layer, precision in precisions.items() if precision.dtype.bits <= 16}
    absorbed = {place for layer in layers.values() for place in layer.nodes[1:]}
    renamed: dict[str, str] = {}
    for name in (x.name for x in model.graph.input if x.name in shared):
        renamed[name] = writer.activation(name, name, writer.namer(f"{name}_dequantized"), grid_of(*shared[name]))
    private: dict[tuple[str, Precision], str] = {}
    for place, node in enumerate(model.graph.node):
        if place in absorbed:
            continue
        replace_all(node.input, (renamed.get(name, name) for name in node.input))
        layer = layers.get(place)
        grids = []
        for name in layer.operands if layer else ():
            assert layer
            key = name, precisions[layer]
            grids.append(grid_of(*shared.get(name, key)))
            if name not in shared:
                if key not in private:
                    private[key] = writer.activation(name, name, writer.namer(f"{name}_dequantized"), grids[-1])
                replace_all(node.input, (private[key] if x == name else x for x in node.input))
        if layer and layer.weights is not None:
            writer.weights(node, layer, precisions[layer], grids[0], mean_of(layer.operands[0]))
        else:
            if layer and (left := values[source.graph.node[place].input[0]].constant) is not None:
                grid = weight_grid(left, tuple(range(left.ndim)), precisions[layer], 2**15)
                node.input[0] = writer.stored(left, grid, None, f"{layer.name}_weights")
            writer.nodes.append(node)
        last = writer.nodes[-1]
        for position, name in enumerate(last.output):
            if name in shared:
                last.output[position] = writer.namer(f"{name}_float")
                writer.activation(name, last.output[position], name, grid_of(*shared[name]))
    replace_all(model.graph.node, writer.nodes)
    remove_unused(model.graph)
    made = {name for node in model.graph.node for name in node.output}
    return model, {tensor: found for tensor, found in writer.quantized.items() if found[0] in made}
