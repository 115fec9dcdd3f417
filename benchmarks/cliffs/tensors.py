"""The families of cases that work on rows, sequences and other tensors."""

import numpy as np
import onnx

from benchmarks.agreement import QUANTIZED_TOLERANCE
from benchmarks.cliffs.case import Case, Tensor
from benchmarks.cliffs.images import convolution, depthwise
from benchmarks.cliffs.pieces import (
    MOST_MACS,
    activated,
    conv,
    dense,
    image,
    some_channels,
    some_length,
    some_width,
)

HALF_TOLERANCE = 1e-2


def linear(c: Case) -> Tensor:
    depth, features = some_width(c), c.pick(1, 2, 10, some_width(c), some_width(c), 1000)
    x = c.input(1, min(c.pick(some_length(c), 1000), MOST_MACS // depth // features), depth)
    return activated(c, dense(c, x, features))


def few_rows(c: Case) -> Tensor:
    depth, features = c.pick(256, 577, 1024, 2048), c.pick(100, 512, 1000, 2048)
    x = c.input(c.pick(1, 1, 2, 4), depth)
    return c.node("Gemm", x, c.weights(features, depth, depth=depth), c.weights(features), transB=1)


def product_of_inputs(c: Case) -> Tensor:
    batch, depth = c.pick(1, 1, 4, 12), c.pick(3, 16, 26, 64, 200)
    left, columns = (
        c.input(batch, c.pick(1, some_length(c), some_length(c)), depth),
        c.pick(1, some_length(c), some_length(c)),
    )
    if c.pick(True, False):
        return c.node("MatMul", left, c.input(batch, depth, columns))
    return c.node("MatMul", left, c.node("Transpose", c.input(batch, columns, depth), perm=[0, 2, 1]))


def attention(c: Case) -> Tensor:
    heads, depth, length = c.pick(1, 2, 4, 6), c.pick(16, 26, 32, 64), c.pick(some_length(c), 400)
    x = c.input(1, length, 64)
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    parts = (c.node("Reshape", dense(c, x, heads * depth), [1, length, heads, depth]) for _ in orders)
    queries, keys, values = (c.node("Transpose", x, perm=order) for x, order in zip(parts, orders, strict=True))
    scores = c.node("Mul", c.node("MatMul", queries, keys), depth**-0.5)
    causal = np.triu(np.full((length, length), -np.inf), 1)
    masked = c.pick(
        lambda: scores,
        lambda: c.node("Add", scores, causal),
        lambda: c.node("Add", scores, c.input(1, 1, 1, length)),
        lambda: c.node("Where", causal == 0, scores, -1e9),
    )()
    mixed = c.node("Transpose", c.node("MatMul", c.node("Softmax", masked), values), perm=orders[0])
    return c.node("Reshape", mixed, [1, length, heads * depth])


def recurrent(c: Case) -> Tensor:
    operator, gates = c.pick(("LSTM", 4), ("GRU", 3))
    units, depth, directions = c.pick(32, 64, 100, 128, 256), c.pick(13, 40, 128), c.pick(1, 2)
    x = c.input(c.pick(1, 20, 50), c.pick(1, 1, 3), depth)
    weights = (c.weights(directions, gates * units, size, depth=size) for size in (depth, units))
    settings = {"hidden_size": units, "direction": "forward" if directions == 1 else "bidirectional"}
    return c.node(operator, x, *weights, c.weights(directions, 2 * gates * units), **settings)


def row_normalization(c: Case) -> Tensor:
    x = c.input(1, c.pick(some_length(c), 600), c.pick(3, 10, 21, some_width(c), some_width(c)))
    return c.pick(
        lambda: c.node("LayerNormalization", x, c.weights(x.shape[2]), c.weights(x.shape[2])),
        lambda: c.node(c.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=c.pick(1, 2, 2)),
        lambda: c.node("Div", x, c.node("ReduceL2", x, [2])),
    )()


def reduction(c: Case) -> Tensor:
    x, axes = image(c, c.pick(3, 21, some_channels(c))), c.pick([1], [2], [3], [2, 3], [1, 2, 3])
    operator = c.pick("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2", "ReduceLogSumExp", "ArgMax", "CumSum")
    if operator == "ArgMax":
        return c.node(operator, x, axis=axes[0])
    return c.node(operator, x, axes[0] if operator == "CumSum" else axes)


def elementwise(c: Case) -> Tensor:
    x = c.input(*c.pick((1, 64, 56, 56), (1, 197, 384), (8400, 4), (3, 100, 257), (60000, 2), (1, 3, 224, 224)))
    other = c.input(*(c.pick(n, 1) for n in x.shape))
    y = c.node(c.pick("Add", "Mul", "Sub", "Max"), x, other)
    return c.pick(
        lambda: y,
        lambda: c.node(c.pick("Exp", "Erf", "Softplus", "Mish", "Sin", "Cos", "Atan", "Round", "Sign"), y),
        lambda: c.node(c.pick("Log", "Sqrt", "Reciprocal"), c.node("Add", c.node("Abs", y), 0.5)),
        lambda: c.node("Pow", c.node("Abs", y), c.pick(2.0, 0.3, 1.5)),
        lambda: c.node("Where", c.node("Greater", x, other), x, y),
        lambda: c.node("Less", y, 0.5),
    )()


def indexing(c: Case) -> Tensor | list[Tensor]:
    rows, width = c.pick(100, 1000), c.pick(4, 85, 256)
    return c.pick(
        lambda: c.node("Gather", c.weights(rows, width), c.input(1, 1000, below=rows)),
        lambda: c.node("Gather", c.input(rows, width), c.input(width // 2, below=width), axis=1),
        lambda: c.node("GatherElements", c.input(rows, width), c.input(rows, width, below=width), axis=1),
        lambda: c.results(2, "TopK", c.input(c.pick(1, 8), rows * 30), [c.pick(1, 5, 100)]),
        lambda: c.node("GridSample", c.input(1, c.pick(3, 32), 48, 48), c.input(1, 48, 48, 2)),
    )()


def float16(c: Case) -> Tensor:
    c.dtype, c.tolerance = np.float16, HALF_TOLERANCE
    return c.pick(convolution, linear, depthwise, row_normalization)(c)


def dynamically_quantized(c: Case) -> Tensor:
    c.tolerance = QUANTIZED_TOLERANCE
    depth, features = some_width(c), c.pick(10, some_width(c), some_width(c))
    x, scale, zero = c.results(3, "DynamicQuantizeLinear", c.input(1, c.pick(1, some_length(c), some_length(c)), depth))
    sums = c.node("MatMulInteger", x, c.random.integers(-63, 64, (depth, features), np.int8), zero, np.int8(0))
    scaled = c.node("Mul", c.node("Cast", sums, to=onnx.TensorProto.FLOAT), c.node("Mul", scale, 0.001))
    return c.node("Add", scaled, c.weights(features))


def tokens(c: Case) -> Tensor:
    """What stands between the products of a transformer."""
    side, width = c.pick(14, 21, 28), c.pick(64, 96, 192)
    x = dense(c, c.input(1, side * side, 32), width)

    def rotated() -> Tensor:
        heads = c.node("Transpose", c.node("Reshape", x, [1, -1, 2, width // 2]), perm=[0, 2, 1, 3])
        first, second = c.results(2, "Split", heads, axis=3, num_outputs=2)
        turned = c.node("Concat", c.node("Neg", second), first, axis=3)
        return c.node("Add", *(c.node("Mul", y, c.weights(*heads.shape[2:])) for y in (heads, turned)))

    def gated() -> Tensor:
        first, second = c.results(2, "Split", x, axis=2, num_outputs=2)
        return c.node("Mul", first, c.node("Sigmoid", second))

    def in_windows() -> Tensor:
        cut = c.node("Reshape", x, [1, side // 7, 7, side // 7, 7, width])
        return c.node("Reshape", c.node("Transpose", cut, perm=[0, 1, 3, 2, 4, 5]), [-1, 49, width])

    def mixed() -> Tensor:
        planes = c.node("Reshape", c.node("Transpose", x, perm=[0, 2, 1]), [1, width, side, side])
        filtered = c.node("Reshape", conv(c, planes, width, (3, 3), width), [1, width, -1])
        return c.node("Transpose", filtered, perm=[0, 2, 1])

    return dense(c, c.pick(rotated, gated, in_windows, mixed)(), 32)


def signal(c: Case) -> Tensor:
    """A spectrogram, by a transform or by a convolution with long filters, or the pooling of a waveform."""
    size, samples = c.pick(128, 256, 400, 512), c.pick(4000, 16000)
    return c.pick(
        lambda: c.node("ReduceSumSquare", c.node("STFT", c.input(1, samples, 1), size // 2, c.weights(size)), [3]),
        lambda: c.node("Conv", c.input(1, 1, samples), c.weights(size + 2, 1, size, depth=size), strides=[size // 4]),
        lambda: c.node(
            c.pick("MaxPool", "AveragePool"),
            c.input(1, c.pick(1, 16), samples),
            kernel_shape=[c.pick(3, 10)],
            strides=[3],
        ),
    )()
