"""Small graphs of layers, and targets that make the recipes take each of their paths."""

from dataclasses import replace

import numpy as np

from tests.harness import assert_close, build, run_guarded
from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply
from tilewright.graph.builder import Builder
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import TensorType, Value
from tilewright.graph.ops.windows import Conv, Pool, Window
from tilewright.hardware.load import load_target


class Net(Builder):
    def __init__(self, seed=0):
        super().__init__()
        self.random, self.inputs = np.random.default_rng(seed), []

    def input(self, *shape, dtype=DType.F32):
        self.inputs.append(Value(f"x{len(self.inputs)}", TensorType(dtype, shape)))
        return self.inputs[-1]

    def values(self, shape, dtype=DType.F32):
        if dtype.is_float:
            return self.random.standard_normal(shape).astype(dtype.numpy)
        return self.random.integers(dtype.lowest, dtype.highest, shape, dtype.numpy, endpoint=True)

    def weights(self, *shape, dtype=DType.F32):
        return self.constant(self.values(shape, dtype))

    def conv(self, x, filters, kernel=3, stride=1, groups=1, pad=None, dilation=1):
        rank, pad = x.rank - 2, dilation * (kernel // 2) if pad is None else pad
        window = Window((kernel,) * rank, (stride,) * rank, (dilation,) * rank, ((pad, pad),) * rank)
        weights = self.weights(filters, x.shape[1] // groups, *window.kernel, dtype=x.dtype)
        if x.dtype.is_integer:
            return self.add(Conv(window, groups, DType.I32, -7), x, weights)
        scaled = self.constant(weights.constant / np.float32(np.sqrt(weights.constant[0].size)))
        bias = self.weights(filters, *[1] * rank)
        return self.map(lambda y, b: apply("max", y + b, -1.0), self.add(Conv(window, groups), x, scaled), bias)

    def pool(self, x, combiner="max"):
        return self.add(Pool(Window((3, 3), (2, 2), (1, 1), ((1, 1), (1, 1))), combiner), x)

    def check(self, *outputs, target="host", **options):
        """Compiles, compares the C++ with NumPy, and gives the model."""
        graph = self.graph(self.inputs, outputs)
        feeds = {value.name: self.values(value.shape, value.dtype) for value in self.inputs}
        model = build(graph, target, **options)
        for actual, expected in zip(
            run_guarded(model, feeds).values(), evaluate(graph, list(feeds.values())), strict=True
        ):
            assert_close(actual, expected)
        return model


def host_with(cache=None, like="host", **vector):
    """This machine with smaller caches, or described as having another vector unit. The code still runs here.

    `like` names the target whose description to start from, for a test that needs the same schedule on every machine.
    """
    host = replace(load_target(like), toolchain=load_target("host").toolchain)
    sizes = {memory.name: cache >> 3 * n for n, memory in enumerate(host.caches[-2:])} if cache else {}
    memories = tuple(replace(memory, size=sizes.get(memory.name, memory.size)) for memory in host.memories)
    return replace(
        host,
        memories=memories,
        vector=replace(host.vector, **vector),
        toolchain=replace(host.toolchain, architecture=""),
    )


def schedules(model):
    return [layer["schedule"] for layer in model.report["layers"]]
