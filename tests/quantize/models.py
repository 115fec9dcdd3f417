"""Builds small ONNX models, and random quantized ones."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tilewright.frontend.onnx.importer import import_model
from tilewright.pipeline import optimize


def parse(text, opset=21, **weights):
    """ONNX text from the graph's inputs on, with arrays as further weights."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> model {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def optimized(model):
    return optimize(import_model(model))


def reference(model, inputs):
    return ReferenceEvaluator(model).run(None, inputs)


def onnx_runtime(model, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def steps_apart(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    return int(np.abs(a.astype(np.int64) - b).max())


def snr_db(exact, approximate):
    exact = np.asarray(exact, np.float64)
    return 10 * np.log10(np.sum(exact**2) / max(np.sum((exact - approximate) ** 2), 1e-100))


def cut_at_quantizers(model, inputs):
    """The model as separate layers, the reference's own integers to feed each, and the reference's results."""
    made = {name for node in model.graph.node for name in node.output}
    names = [node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear"]
    results = dict(zip(names, ReferenceEvaluator(model).run(names, inputs), strict=True))
    feeds = {**inputs, **{f"{name}_given": results[name] for name in names}}
    cut = onnx.ModelProto()
    cut.CopyFrom(model)
    for node in cut.graph.node:
        node.input[:] = [f"{name}_given" if name in results and name in made else name for name in node.input]
    for field, arrays in ((cut.graph.input, feeds), (cut.graph.output, results)):
        del field[:]
        field.extend(_info(name, array) for name, array in arrays.items())
    return cut, feeds, results


def _info(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


class RandomQdq:
    """A chain of quantized layers with ragged sizes, both signs, and scales for tensors and for channels."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights, self.arrays = [], [], {}
        dtype = self.pick(np.int8, np.uint8)
        self.inputs = {
            "x": self.integers(dtype, self.pick(1, 2), self.pick(3, 4, 6, 17), *self.random.integers(5, 12, 2))
        }
        self.arrays.update(self.inputs)
        self.history = [self.node("DequantizeLinear", "x", np.float32(0.04), self.integers(dtype))]
        kinds = [self.conv] * 5 + [
            self.matmul,
            self.pool,
            self.unary,
            self.unary,
            self.join,
            self.join,
            self.rows,
            self.move,
        ]
        for _ in range(5):
            self.quantize(self.pick(*kinds)(self.history[-1]))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def integers(self, dtype, *shape):
        return self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def node(self, op_type, *inputs, **attributes):
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"w{len(self.weights)}")
            if not isinstance(value, str):
                self.arrays[names[-1]] = np.asarray(value)
                self.weights.append(numpy_helper.from_array(np.asarray(value), names[-1]))
        self.nodes.append(helper.make_node(op_type, names, [result := f"t{len(self.nodes)}"], **attributes))
        feeds = {name: self.arrays[name] for name in names if name}
        graph = helper.make_graph(
            self.nodes[-1:], "one", [_info(*x) for x in feeds.items()], [onnx.ValueInfoProto(name=result)]
        )
        (self.arrays[result],) = reference(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), feeds)
        return result

    def quantize(self, x):
        dtype = self.pick(np.int8, np.int8, np.uint8, np.uint8, np.int16)
        low, high, limits = min(self.arrays[x].min(), 0), max(self.arrays[x].max(), 0.01), np.iinfo(dtype)
        scale = np.float32((high - low) / (limits.max - limits.min) * self.random.uniform(0.7, 1.2))
        zero_point = dtype(min(limits.min + round(-low / scale), limits.max))
        self.result = self.node("QuantizeLinear", x, scale, zero_point)
        self.history.append(self.node("DequantizeLinear", self.result, scale, zero_point))

    def stored(self, axis, *shape):
        dtype, each = self.pick(np.int8, np.int8, np.uint8), self.pick((), (shape[axis],))
        scale = self.random.uniform(0.001, 0.01, each).astype(np.float32)
        zero_point = self.pick(np.full(each, 128 * (dtype is np.uint8), dtype), self.integers(dtype, *each))
        return self.node("DequantizeLinear", self.integers(dtype, *shape), scale, zero_point, axis=axis)

    def conv(self, x):
        _, channels, *size = self.arrays[x].shape
        groups = self.pick(1, 1, channels, 2 - channels % 2)
        filters, kernel = groups * self.pick(1, 2) * (1 if groups > 2 else self.pick(2, 5, 8)), self.pick(1, 3)
        kernel, stride = min(kernel, *size), self.pick(1, 1, 2)
        weights = self.stored(0, filters, channels // groups, kernel, kernel)
        bias = self.node("DequantizeLinear", self.random.integers(-9000, 9000, filters, np.int32), np.float32(1e-4))
        pads = self.random.integers(0, kernel, 4).tolist()
        y = self.node("Conv", x, weights, bias, group=groups, pads=pads, strides=[stride, stride])
        return self.pick(
            lambda: y, lambda: self.node("Relu", y), lambda: self.node("Clip", y, np.float32(0), np.float32(6))
        )()

    def matmul(self, x):
        if self.pick(True, False):
            return self.node("MatMul", x, self.node("Transpose", x, perm=[0, 1, 3, 2]))
        return self.node("MatMul", x, self.stored(1, self.arrays[x].shape[3], self.pick(5, 16)))

    def pool(self, x):
        kernel = [min(3, extent) for extent in self.arrays[x].shape[2:]]
        pads = [k // 2 for k in kernel] * 2
        if self.pick(True, False):
            return self.node("MaxPool", x, kernel_shape=kernel, pads=pads, strides=[2, 2])
        return self.node("AveragePool", x, kernel_shape=kernel, pads=pads, count_include_pad=self.pick(0, 1))

    def unary(self, x):
        return self.node(self.pick("Sigmoid", "Tanh", "LeakyRelu", "HardSwish", "Gelu", "Abs", "Elu", "Softsign"), x)

    def join(self, x):
        other = self.pick(*(y for y in self.history if self.arrays[y].shape == self.arrays[x].shape))
        kind = self.pick("Add", "Sub", "Mul", "Max", "Concat", "gate")
        if kind == "gate":
            return self.node("Mul", x, self.node("Sigmoid", self.node("GlobalAveragePool", other)))
        return self.node(kind, x, other, **({"axis": 1} if kind == "Concat" else {}))

    def rows(self, x):
        if self.pick(True, False):
            return self.node(self.pick("Softmax", "LogSoftmax"), x, axis=self.pick(1, -1))
        gains = self.random.uniform(0.5, 2, self.arrays[x].shape[1:]).astype(np.float32)
        return self.node("LayerNormalization", x, gains, axis=1)

    def move(self, x):
        if self.pick(True, False):
            return self.node("Pad", x, np.array([0, 0, 1, 0, 0, 0, 0, 2]), np.float32(self.pick(0, 0.3)))
        return self.node("Resize", x, "", np.array([1, 1, 1, 2], np.float32), mode=self.pick("nearest", "linear"))

    def model(self):
        inputs, outputs = [_info("x", self.inputs["x"])], [_info(self.result, self.arrays[self.result])]
        graph = helper.make_graph(self.nodes[:-1], "random", inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def transformer():
    return parse(
        """(int64[1,12] ids, int64[1,12] mask) => (float[1,12,32] y) <float one = {1}, float hidden = {-3.4e38}> {
            x = Gather(table, ids)
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            kt = Transpose<perm = [0, 2, 1]>(k)
            products = MatMul(q, kt)
            kept = Cast<to = 1>(mask)  dropped = Sub(one, kept)  penalty = Mul(dropped, hidden)
            scores = Add(products, penalty)
            weights = Softmax(scores)
            mixed = MatMul(weights, v)
            sum = Add(mixed, x)
            normalized = LayerNormalization(sum, gain)
            wide = MatMul(normalized, up)  active = Gelu(wide)  narrow = MatMul(active, down)
            again = Add(narrow, normalized)
            y = LayerNormalization(again, gain)
        }""",
        table=normal(0, 50, 32),
        gain=1 + normal(1, 32, scale=0.2),
        **{name: normal(seed, 32, 32, scale=0.1) for seed, name in enumerate(("wq", "wk", "wv", "up", "down"), 2)},
    )


def sentence(seed, length):
    return {"ids": np.random.default_rng(seed).integers(0, 50, (1, 12)), "mask": 1 * (np.arange(12)[None] < length)}
