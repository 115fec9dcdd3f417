"""A builder of ONNX graphs, layer by layer, with the names and forms that PyTorch's exporter writes.

Every node is run on sample inputs as it is added. That gives each layer the shape of its input, and lets a network
without trained weights take its BatchNorm statistics from real activations, so that they neither die nor blow up.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17
IR_VERSION = 8


@dataclass(frozen=True)
class Tensor:
    name: str
    sample: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sample.shape


class Network:
    """A graph under construction. Layers are named by their module path, such as `layer1.0.conv1`."""

    def __init__(self, name: str, sample: np.ndarray, trained: Mapping[str, np.ndarray] | None = None) -> None:
        self.name = name
        self.input = Tensor("input", sample)
        self.random = np.random.default_rng(0)
        self._trained = trained
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []
        self._names: Counter[str] = Counter()

    def finish(self, result: Tensor) -> onnx.ModelProto:
        """The model whose output is the last node's, with a symbolic batch."""
        assert self._nodes[-1].output[0] == result.name
        self._nodes[-1].output[0] = "output"
        ends = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(tensor.sample.dtype), ["batch", *tensor.shape[1:]]
            )
            for name, tensor in (("input", self.input), ("output", result))
        ]
        model = _model(helper.make_graph(self._nodes, self.name, ends[:1], ends[1:], self._initializers))
        onnx.checker.check_model(model, full_check=True)
        return model

    def node(
        self, path: str, operator: str, *operands: Tensor | float | Sequence[int] | None, **attributes: Any
    ) -> Tensor:
        """Add one operator. A number or a list among its operands becomes a constant, and None is left out."""
        name = self._unique("/".join(["", *filter(None, path.split(".")), operator]))
        inputs = [x if x is None or isinstance(x, Tensor) else self._constant(name, x) for x in operands]
        node = helper.make_node(
            operator, [x.name if x else "" for x in inputs], [f"{name}_output_0"], name, **attributes
        )
        self._nodes.append(node)
        return Tensor(node.output[0], _evaluate(node, {x.name: x.sample for x in inputs if x}))

    def parameter(self, name: str, untrained: np.ndarray) -> Tensor:
        """The trained tensor of this name, or the given one in a network that has none."""
        value = (untrained if self._trained is None else self._trained[name]).astype(np.float32)
        assert value.shape == untrained.shape, name
        self._initializers.append(numpy_helper.from_array(value, name))
        return Tensor(name, value)

    def convolution(
        self,
        path: str,
        x: Tensor,
        channels: int,
        size: int,
        *,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        padding: int | None = None,
        bias: bool = False,
    ) -> Tensor:
        rank = len(x.shape) - 2
        shape = (channels, x.shape[1] // groups, *[size] * rank)
        operands = [x, self._weight(path, shape, fan_in=int(np.prod(shape[1:])))]
        if bias:
            operands.append(self._bias(path, channels))
        padding = dilation * (size // 2) if padding is None else padding
        return self.node(
            path,
            "Conv",
            *operands,
            dilations=[dilation] * rank,
            group=groups,
            kernel_shape=[size] * rank,
            pads=[padding] * 2 * rank,
            strides=[stride] * rank,
        )

    def transposed_convolution(self, path: str, x: Tensor, channels: int, size: int) -> Tensor:
        """Twice the height and width."""
        weight = self._weight(path, (x.shape[1], channels, size, size), fan_in=x.shape[1] * (size // 2) ** 2)
        return self.node(
            path,
            "ConvTranspose",
            x,
            weight,
            self._bias(path, channels),
            kernel_shape=[size] * 2,
            pads=[size // 2 - 1] * 4,
            strides=[2, 2],
        )

    def batch_norm(self, path: str, x: Tensor, gain: float = 1.0) -> Tensor:
        channels = x.shape[1]
        axes = (0, *range(2, len(x.shape)))
        # Most units are switched on. Centred on zero, a deep untrained network is chaotic and amplifies rounding.
        untrained = {
            "weight": gain * self.random.uniform(0.5, 1.0, channels),
            "bias": gain * self.random.uniform(0.0, 1.5, channels),
            "running_mean": x.sample.mean(axes),
            "running_var": x.sample.var(axes) + 0.01,
        }
        parameters = [self.parameter(f"{path}.{name}", value) for name, value in untrained.items()]
        return self.node(path, "BatchNormalization", x, *parameters, epsilon=1e-5)

    def layer_norm(self, path: str, x: Tensor) -> Tensor:
        weight = self.parameter(f"{path}.weight", self.random.uniform(0.8, 1.2, x.shape[-1]))
        return self.node(path, "LayerNormalization", x, weight, self._bias(path, x.shape[-1]), axis=-1, epsilon=1e-5)

    def linear(self, path: str, x: Tensor, features: int) -> Tensor:
        """Gemm on a matrix, and MatMul with Add on anything larger."""
        width = x.shape[-1]
        if len(x.shape) == 2:
            weight = self._weight(path, (features, width), fan_in=width)
            return self.node(path, "Gemm", x, weight, self._bias(path, features), transB=1)
        product = self.node(path, "MatMul", x, self._weight(path, (width, features), fan_in=width))
        return self.node(path, "Add", self._bias(path, features), product)

    def gelu(self, path: str, x: Tensor) -> Tensor:
        error_function = self.node(path, "Erf", self.node(path, "Div", x, 2**0.5))
        return self.node(path, "Mul", self.node(path, "Mul", x, self.node(path, "Add", error_function, 1.0)), 0.5)

    def _weight(self, path: str, shape: tuple[int, ...], fan_in: int) -> Tensor:
        return self.parameter(f"{path}.weight", self.random.standard_normal(shape, np.float32) / fan_in**0.5)

    def _bias(self, path: str, size: int) -> Tensor:
        return self.parameter(f"{path}.bias", self.random.normal(0.0, 0.1, size))

    def _constant(self, node: str, value: float | Sequence[int]) -> Tensor:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        name = self._unique(f"{node}/Constant")
        self._initializers.append(numpy_helper.from_array(array, name))
        return Tensor(name, array)

    def _unique(self, name: str) -> str:
        earlier = self._names[name]
        self._names[name] += 1
        return f"{name}_{earlier}" if earlier else name


def _model(graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def _evaluate(node: onnx.NodeProto, inputs: dict[str, np.ndarray]) -> np.ndarray:
    import onnxruntime

    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in inputs.items()
    ]
    graph = helper.make_graph([node], "node", declared, [helper.make_empty_tensor_value_info(node.output[0])])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(_model(graph).SerializeToString(), options).run(None, inputs)[0]
