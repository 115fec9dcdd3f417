"""Builds small graphs, runs passes on them, and checks each result against the graph as it was written."""

import numpy as np

from tilewright.core.diagnostics import Origin
from tilewright.core.dtypes import DType
from tilewright.graph.builder import Builder
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, TensorType, Value
from tilewright.graph.ops.windows import Conv, Window
from tilewright.graph.verifier import verify_graph
from tilewright.optimize.passes import PASSES


class Sketch(Builder):
    """A builder that keeps its inputs, and gives each node an origin of its own."""

    def __init__(self, seed=0):
        super().__init__()
        self.inputs = []
        self.random = np.random.default_rng(seed)

    def add_many(self, op, *inputs):
        self.name = f"n{len(self.nodes)}"
        self.origin = (Origin(self.name, type(op).__name__),)
        return super().add_many(op, *inputs)

    def input(self, *shape, dtype=DType.F32):
        self.inputs.append(Value(f"input{len(self.inputs)}", TensorType(dtype, shape)))
        return self.inputs[-1]

    def weights(self, *shape, dtype=DType.F32):
        return self.constant(sample(TensorType(dtype, shape), self.random))

    def conv(self, x, filters, size=1, pads=0, **attributes):
        kernel = self.weights(filters, x.shape[1] // attributes.get("groups", 1), size, size, dtype=x.dtype)
        return self.add(Conv(window(size, pads), **attributes), x, kernel)

    def finish(self, *outputs):
        return Graph(tuple(self.inputs), tuple(self.nodes), outputs, tuple(f"y{p}" for p in range(len(outputs))))


def window(size, pads=0, stride=1):
    return Window((size, size), (stride, stride), (1, 1), ((pads, pads),) * 2)


def sample(tensor, random):
    if tensor.dtype.is_float:
        return np.asarray(random.standard_normal(tensor.shape)).astype(tensor.dtype.numpy)
    return random.integers(-9 * tensor.dtype.is_signed, 2 if tensor.dtype is DType.BOOL else 10, tensor.shape).astype(
        tensor.dtype.numpy
    )


def run(graph, *passes, inputs=None):
    """The graph after `passes` (by default all), each of which must keep it valid and keep its results."""
    random = np.random.default_rng(1)
    inputs = inputs or [sample(value.type, random) for value in graph.inputs]
    expected, names = evaluate(graph, inputs), graph.output_names
    for change in passes or PASSES:
        graph = change(graph)
        verify_graph(graph)
        assert graph.output_names == names
        for found, wanted in zip(evaluate(graph, inputs), expected, strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), change.__name__
            if wanted.dtype.kind == "f":
                tolerance = 2e-5 * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
                np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance, err_msg=change.__name__)
            else:
                np.testing.assert_array_equal(found, wanted, err_msg=change.__name__)
    return graph


def kinds(graph):
    return " ".join(type(node.op).__name__ for node in graph.nodes)


def formula(graph):
    """The expression of the last node."""
    return str(graph.nodes[-1].op.expr)


def declines(graph, change):
    return [node.op for node in run(graph, change).nodes] == [node.op for node in graph.nodes]
