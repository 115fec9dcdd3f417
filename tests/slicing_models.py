"""Small chains of convolutions, as ONNX models."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper, shape_inference


@dataclass(frozen=True)
class Conv:
    channels: int
    kernel: int = 1
    stride: int = 1
    pads: int = 0
    dilation: int = 1
    groups: int = 1


def convolutions(shape, layers, quantized=False):
    """From `x` to `y`, both channels-last. `shape` is given channels-first."""
    random, constants = np.random.default_rng(0), {}
    nodes, depth = [helper.make_node("Transpose", ["x"], ["t0"], perm=[0, 3, 1, 2])], shape[1]
    for n, layer in enumerate(layers):
        size = (layer.channels, depth // layer.groups, layer.kernel, layer.kernel)
        window = {"strides": [layer.stride] * 2, "pads": [layer.pads] * 4, "dilations": [layer.dilation] * 2}
        if quantized:
            constants |= {f"w{n}": random.integers(-127, 128, size, np.int8), "one": np.float32(1)}
            constants |= {f"s{n}": np.float32(1 / 90 / np.prod(size[1:]) ** 0.5), "zero": np.int8(0), "z": np.int8(-3)}
            operator, inputs = "QLinearConv", [f"t{n}", "one", "z", f"w{n}", f"s{n}", "zero", "one", "z"]
        else:
            constants[f"w{n}"] = random.normal(0, np.prod(size[1:]) ** -0.5, size).astype(np.float32)
            operator, inputs = "Conv", [f"t{n}", f"w{n}"]
        nodes.append(helper.make_node(operator, inputs, [f"t{n + 1}"], f"conv{n}", group=layer.groups, **window))
        depth = layer.channels
    nodes.append(helper.make_node("Transpose", [f"t{len(layers)}"], ["y"], perm=[0, 2, 3, 1]))
    kind = TensorProto.INT8 if quantized else TensorProto.FLOAT
    x = helper.make_tensor_value_info("x", kind, [shape[0], *shape[2:], shape[1]])
    weights = [numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "convolutions", [x], [helper.make_tensor_value_info("y", kind, None)], weights)
    return shape_inference.infer_shapes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    )


def feeds(model):
    """Seeded inputs for a compiled model."""
    random = np.random.default_rng(1)
    return {
        x.name: (random.integers(-128, 128, x.shape) if x.dtype.is_integer else random.normal(size=x.shape)).astype(
            x.dtype.numpy
        )
        for x in model.interface.inputs
    }
