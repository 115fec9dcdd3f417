"""A case is a small ONNX graph with random shapes. Several cases make one model, so that they share a build."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.agreement import FLOAT_TOLERANCE

OPSET = 20
IR_VERSION = 9


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]


class Case:
    """A graph under construction. All its names start with `case12_`, which tells its layers from those of others."""

    def __init__(self, seed: int, number: int) -> None:
        self.number, self.family = number, ""
        self.random = np.random.default_rng([seed, number])
        self.feeds: dict[str, np.ndarray] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.outputs: list[str] = []
        self.types: dict[str, onnx.TypeProto] = {}
        self.dtype: type = np.float32
        self.tolerance = FLOAT_TOLERANCE

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def input(self, *shape: int, below: int = 0) -> Tensor:
        """Normal floats, or with `below`, indices."""
        values = self.random.integers(0, below, shape) if below else self._normal(shape)
        tensor = self._declared(values)
        self.feeds[tensor.name] = values
        return tensor

    def constant(self, values: Any) -> Tensor:
        array = np.asarray(values)
        tensor = self._declared(array := array.astype(self.dtype) if array.dtype == np.float64 else array)
        self.constants.append(numpy_helper.from_array(array, tensor.name))
        return tensor

    def weights(self, *shape: int, depth: int = 1) -> Tensor:
        """`depth` is the length of the sums that they take part in, which they keep near 1."""
        return self.constant(self._normal(shape) * self.dtype(depth**-0.5))

    def node(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        return self.results(1, operator, *operands, **attributes)[0]

    def results(self, count: int, operator: str, *operands: Any, **attributes: Any) -> list[Tensor]:
        """An operand is a tensor, None, or the values of a constant."""
        inputs = ["" if x is None else (x if isinstance(x, Tensor) else self.constant(x)).name for x in operands]
        names = [f"{self._name()}_{position}" for position in range(count)]
        self.nodes.append(node := helper.make_node(operator, inputs, names, self._name(), **attributes))
        known = {x.name: x for x in self.constants if x.name in inputs}
        types = {name: self.types[name] for name in inputs if name}
        schema = onnx.defs.get_schema(operator, OPSET)
        self.types |= onnx.shape_inference.infer_node_outputs(schema, node, types, known)
        return [Tensor(name, tuple(x.dim_value for x in self.types[name].tensor_type.shape.dim)) for name in names]

    def __str__(self) -> str:
        shapes = ", ".join("x".join(map(str, values.shape)) for values in self.feeds.values())
        return f"{' '.join(dict.fromkeys(node.op_type for node in self.nodes))} of {shapes}"

    def _normal(self, shape: Sequence[int]) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32).astype(self.dtype)

    def _name(self) -> str:
        return f"case{self.number}_{len(self.types)}"

    def _declared(self, values: np.ndarray) -> Tensor:
        name = self._name()
        self.types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(values.dtype), values.shape)
        return Tensor(name, values.shape)


def number_in(name: str) -> int:
    """The number of the case that a node belongs to."""
    return int(name.removeprefix("case").partition("_")[0])


def model_of(cases: Sequence[Case]) -> onnx.ModelProto:
    graph = helper.make_graph(
        [node for case in cases for node in case.nodes],
        "cases",
        [helper.make_value_info(name, case.types[name]) for case in cases for name in case.feeds],
        [helper.make_value_info(name, case.types[name]) for case in cases for name in case.outputs],
        [constant for case in cases for constant in case.constants],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
