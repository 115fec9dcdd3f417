"""The families of cases. Each function draws one layer or a short chain, and gives its result."""

import math
from collections.abc import Callable

import numpy as np
import onnx

from benchmarks.agreement import QUANTIZED_TOLERANCE
from benchmarks.cliffs.case import Case, Tensor
from benchmarks.cliffs.pieces import (
    MOST_MACS,
    activated,
    conv,
    conv_layer,
    dense,
    image,
    some_channels,
    some_length,
    some_width,
    somewhere,
)

HALF_TOLERANCE = 1e-2
FAMILIES: dict[str, Callable[[Case], Tensor | list[Tensor]]] = {}


def family(function: Callable[[Case], Tensor | list[Tensor]]) -> Callable[[Case], Tensor | list[Tensor]]:
    FAMILIES[function.__name__] = function
    return function


def draw(seed: int, number: int) -> Case:
    """The families take turns, and a case depends only on the seed and its number."""
    case = Case(seed, number)
    case.family = list(FAMILIES)[number % len(FAMILIES)]
    results = FAMILIES[case.family](case)
    case.outputs = [x.name for x in (results if isinstance(results, list) else [results])]
    return case


@family
def convolution(c: Case) -> Tensor:
    return conv_layer(c, some_channels(c), some_channels(c), c.pick((1, 1), (3, 3), (3, 3), (5, 5), (1, 7), (7, 1)))


@family
def few_inputs(c: Case) -> Tensor:
    return conv_layer(c, c.pick(1, 1, 2, 3, 3, 4), c.pick(8, 16, 24, 32, 64), c.pick((3, 3), (5, 5), (7, 7), (3, 15)))


@family
def few_outputs(c: Case) -> Tensor:
    kernel, filters = c.pick((1, 1), (3, 3), (3, 3), (5, 5), (7, 3), (9, 9)), c.pick(1, 1, 2, 3, 4, 6)
    channels = c.pick(3, 8, 16, 32, 33, 64)
    x = image(c, channels, channels * 8 * math.prod(kernel))
    return conv(c, c.pick(lambda: x, lambda: c.node("Relu", conv(c, x, channels)))(), filters, kernel)


@family
def convolution_1d(c: Case) -> Tensor:
    return conv_layer(c, c.pick(1, 2, 40, 64, 80, 128), c.pick(1, 16, 48, 64, 128), [c.pick(1, 3, 5, 7, 11, 31, 64)])


@family
def convolution_3d(c: Case) -> Tensor:
    return conv_layer(c, c.pick(1, 3, 16, 32), c.pick(2, 8, 16, 32), c.pick((3, 3, 3), (1, 3, 3), (3, 1, 1)))


@family
def grouped(c: Case) -> Tensor:
    groups = c.pick(2, 3, 4, 8, 32)
    channels, filters = (groups * c.pick(1, 2, 4, 8, 12, 16) for _ in range(2))
    x, kernel = image(c, channels, channels * (filters * 9 // groups + channels)), c.pick((1, 1), (3, 3), (3, 3))
    return somewhere(c, x, lambda x: conv(c, x, filters, kernel, groups))


@family
def depthwise(c: Case) -> Tensor:
    channels, kernel = (
        c.pick(3, some_channels(c), some_channels(c)),
        c.pick((3, 3), (5, 5), (7, 7), (1, 11), (31,), (4,)),
    )
    steps = {c.pick("strides", "dilations"): [c.pick(1, 1, 2)] * len(kernel)}
    x = image(c, channels, channels * channels, len(kernel))
    return somewhere(c, x, lambda x: conv(c, x, channels, kernel, channels, **steps))


@family
def transposed_convolution(c: Case) -> Tensor:
    channels, filters = c.pick(16, 32, 64, 128), c.pick(1, 3, 16, 32, 64)
    size, stride, rank = c.pick((2, 2, 2), (3, 2, 2), (4, 2, 2), (3, 1, 2), (16, 8, 1), (4, 2, 1))
    x = image(c, channels, channels * max(filters, 8) * size**rank, rank)
    weights = c.weights(channels, filters, *[size] * rank, depth=channels)
    pads = [(size - stride) // 2] * 2 * rank
    return c.node("ConvTranspose", x, weights, c.weights(filters), strides=[stride] * rank, pads=pads)


def _pool(c: Case, x: Tensor) -> Tensor:
    kernel, strides = c.pick(([2, 2], [2, 2]), ([3, 3], [2, 2]), ([3, 3], [1, 1]), ([5, 5], [1, 1]), ([1, 4], [1, 4]))
    pads = [size // 2 * (size % 2) for size in kernel] * 2
    return c.node(c.pick("MaxPool", "AveragePool"), x, kernel_shape=kernel, strides=strides, pads=pads)


@family
def pool(c: Case) -> Tensor:
    channels = c.pick(1, 3, some_channels(c), some_channels(c))
    return somewhere(c, image(c, channels, channels * channels), lambda x: _pool(c, x))


@family
def chain(c: Case) -> Tensor:
    channels = c.pick(8, 16, 24, 32)
    x = image(c, c.pick(1, 3, 8), 8 * channels * channels, least=40)
    x = activated(c, conv(c, x, channels, c.pick((3, 3), (3, 9), (1, 1)), dilations=[c.pick(1, 2), 1]))
    x = _pool(c, x) if c.pick(True, False) else conv(c, x, channels, (3, 3), channels)
    return conv(c, x, c.pick(1, 3, 16, channels), c.pick((1, 1), (3, 3)))


@family
def squeeze_and_excite(c: Case) -> Tensor:
    channels = some_channels(c)
    x = c.node("Relu", conv(c, image(c, 16, channels * 300), channels))
    gate = conv(c, c.node("Relu", conv(c, c.node("GlobalAveragePool", x), channels // 4)), channels)
    return conv(c, c.node("Mul", x, c.node(c.pick("Sigmoid", "HardSigmoid"), gate)), 24)


@family
def concat_and_split(c: Case) -> Tensor:
    channels = c.pick(8, 12, 16, 32, 58)
    x = c.node("Relu", conv(c, image(c, 16, channels * 600), 2 * channels))
    first, second = c.results(2, "Split", x, axis=1, num_outputs=2)
    joined = c.node("Concat", first, c.node("Relu", conv(c, second, channels, c.pick((1, 1), (3, 3)))), axis=1)
    if c.pick(True, False):
        halves = c.node("Reshape", joined, [1, 2, channels, *x.shape[2:]])
        joined = c.node("Reshape", c.node("Transpose", halves, perm=[0, 2, 1, 3, 4]), x.shape)
    return conv(c, joined, 16)


@family
def resize(c: Case) -> Tensor:
    channels, scale = c.pick(1, 3, 16, 21, 64), c.pick(0.5, 1.5, 2, 2, 4)
    mode, scales = c.pick("nearest", "nearest", "linear", "linear", "cubic"), np.float32([1, 1, scale, scale])
    x = image(c, channels, int(channels * 200 * max(scale, 1) ** 2))
    return somewhere(c, x, lambda x: c.node("Resize", x, None, scales, mode=mode))


@family
def movement(c: Case) -> Tensor:
    def moved(x: Tensor) -> Tensor:
        return c.pick(
            lambda: c.node("Pad", x, [0, 0, 2, 2] * 2, mode=c.pick("constant", "reflect", "edge")),
            lambda: c.node("DepthToSpace", x, blocksize=2, mode=c.pick("DCR", "CRD")),
            lambda: c.node(
                "SpaceToDepth", c.node("Slice", x, [0, 0], [n // 2 * 2 for n in x.shape[2:]], [2, 3]), blocksize=2
            ),
            lambda: c.node("Slice", x, [1, 0], x.shape[2:], [2, 3], [2, 2]),
            lambda: c.node("Transpose", x, perm=c.pick([0, 2, 3, 1], [0, 1, 3, 2], [0, 2, 1, 3])),
            lambda: c.node("Tile", x, c.pick([1, 2, 1, 1], [1, 1, 1, 2])),
            lambda: c.node("Concat", x, c.node("Neg", x), axis=c.pick(1, 2, 3)),
        )()

    channels = c.pick(4, 12, 32, 64)
    return somewhere(c, image(c, channels, channels * 200), moved)


@family
def linear(c: Case) -> Tensor:
    depth, features = some_width(c), c.pick(1, 2, 10, some_width(c), some_width(c), 1000)
    x = c.input(1, min(c.pick(some_length(c), 1000), MOST_MACS // depth // features), depth)
    return activated(c, dense(c, x, features))


@family
def few_rows(c: Case) -> Tensor:
    depth, features = c.pick(256, 577, 1024, 2048), c.pick(100, 512, 1000, 2048)
    x = c.input(c.pick(1, 1, 2, 4), depth)
    return c.node("Gemm", x, c.weights(features, depth, depth=depth), c.weights(features), transB=1)


@family
def product_of_inputs(c: Case) -> Tensor:
    batch, depth = c.pick(1, 1, 4, 12), c.pick(3, 16, 26, 64, 200)
    left, columns = (
        c.input(batch, c.pick(1, some_length(c), some_length(c)), depth),
        c.pick(1, some_length(c), some_length(c)),
    )
    if c.pick(True, False):
        return c.node("MatMul", left, c.input(batch, depth, columns))
    return c.node("MatMul", left, c.node("Transpose", c.input(batch, columns, depth), perm=[0, 2, 1]))


@family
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


@family
def recurrent(c: Case) -> Tensor:
    operator, gates = c.pick(("LSTM", 4), ("GRU", 3))
    units, depth, directions = c.pick(32, 64, 100, 128, 256), c.pick(13, 40, 128), c.pick(1, 2)
    x = c.input(c.pick(1, 20, 50), c.pick(1, 1, 3), depth)
    weights = (c.weights(directions, gates * units, size, depth=size) for size in (depth, units))
    settings = {"hidden_size": units, "direction": "forward" if directions == 1 else "bidirectional"}
    return c.node(operator, x, *weights, c.weights(directions, 2 * gates * units), **settings)


@family
def row_normalization(c: Case) -> Tensor:
    x = c.input(1, c.pick(some_length(c), 600), c.pick(3, 10, 21, some_width(c), some_width(c)))
    return c.pick(
        lambda: c.node("LayerNormalization", x, c.weights(x.shape[2]), c.weights(x.shape[2])),
        lambda: c.node(c.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=c.pick(1, 2, 2)),
        lambda: c.node("Div", x, c.node("ReduceL2", x, [2])),
    )()


@family
def image_normalization(c: Case) -> Tensor:
    channels = c.pick(4, 16, 24, 32, 64)

    def normalized(x: Tensor) -> Tensor:
        def by_groups() -> Tensor:
            groups = c.node("InstanceNormalization", c.node("Reshape", x, [1, 4, -1]), [1.0] * 4, [0.0] * 4)
            return c.node("Mul", c.node("Reshape", groups, x.shape), c.weights(channels, 1, 1))

        return c.pick(
            lambda: c.node("InstanceNormalization", x, c.weights(channels), c.weights(channels)),
            by_groups,
            lambda: c.node("Softmax", x, axis=1),
            lambda: c.node("LRN", x, size=5),
        )()

    return somewhere(c, image(c, channels, channels * 200), normalized)


@family
def reduction(c: Case) -> Tensor:
    x, axes = image(c, c.pick(3, 21, some_channels(c))), c.pick([1], [2], [3], [2, 3], [1, 2, 3])
    operator = c.pick("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2", "ReduceLogSumExp", "ArgMax", "CumSum")
    if operator == "ArgMax":
        return c.node(operator, x, axis=axes[0])
    return c.node(operator, x, axes[0] if operator == "CumSum" else axes)


@family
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


@family
def indexing(c: Case) -> Tensor | list[Tensor]:
    rows, width = c.pick(100, 1000), c.pick(4, 85, 256)
    return c.pick(
        lambda: c.node("Gather", c.weights(rows, width), c.input(1, 1000, below=rows)),
        lambda: c.node("Gather", c.input(rows, width), c.input(width // 2, below=width), axis=1),
        lambda: c.node("GatherElements", c.input(rows, width), c.input(rows, width, below=width), axis=1),
        lambda: c.results(2, "TopK", c.input(c.pick(1, 8), rows * 30), [c.pick(1, 5, 100)]),
        lambda: c.node("GridSample", c.input(1, c.pick(3, 32), 48, 48), c.input(1, 48, 48, 2)),
    )()


@family
def float16(c: Case) -> Tensor:
    c.dtype, c.tolerance = np.float16, HALF_TOLERANCE
    return c.pick(convolution, linear, depthwise, row_normalization)(c)


@family
def quantized(c: Case) -> Tensor:
    """As ONNX Runtime's static quantizer writes a chain."""
    c.tolerance = QUANTIZED_TOLERANCE

    def rounded(x: Tensor) -> Tensor:
        steps = c.constant(np.float32(0.04)), c.constant(np.uint8(128))
        return c.node("DequantizeLinear", c.node("QuantizeLinear", x, *steps), *steps)

    def weights(*shape: int, depth: int) -> Tensor:
        values = c.random.integers(-63, 64, shape, np.int8)
        return c.node("DequantizeLinear", values, np.float32(depth**-0.5 / 36), np.int8(0))

    def layer(x: Tensor, filters: int, size: int = 1, groups: int = 1, stride: int = 1) -> Tensor:
        depth = x.shape[1] // groups
        kernel = weights(filters, depth, size, size, depth=depth * size * size)
        return rounded(c.node("Conv", x, kernel, group=groups, pads=[size // 2] * 4, strides=[stride] * 2))

    channels, size, stride = some_channels(c), c.pick(1, 3, 3, 5), c.pick(1, 1, 2)
    x = layer(rounded(image(c, c.pick(1, 3, 16), channels * 600)), channels)
    if c.pick(True, False):
        return layer(layer(x, channels, max(size, 3), channels, stride), 16)
    return layer(x, c.pick(2, 21, 32, 64), size, stride=stride)


@family
def dynamically_quantized(c: Case) -> Tensor:
    c.tolerance = QUANTIZED_TOLERANCE
    depth, features = some_width(c), c.pick(10, some_width(c), some_width(c))
    x, scale, zero = c.results(3, "DynamicQuantizeLinear", c.input(1, c.pick(1, some_length(c), some_length(c)), depth))
    sums = c.node("MatMulInteger", x, c.random.integers(-63, 64, (depth, features), np.int8), zero, np.int8(0))
    scaled = c.node("Mul", c.node("Cast", sums, to=onnx.TensorProto.FLOAT), c.node("Mul", scale, 0.001))
    return c.node("Add", scaled, c.weights(features))


@family
def detection_head(c: Case) -> Tensor:
    values, parts = c.pick(4, 6, 25, 85), []
    for side in (c.pick(20, 26, 40), 13):
        x = c.node("Reshape", conv(c, c.input(1, 32, side, side), 3 * values), [1, 3, values, side, side])
        x = c.node("Sigmoid", c.node("Transpose", x, perm=[0, 1, 3, 4, 2]))
        place, rest = c.results(2, "Split", x, [2, values - 2], axis=4)
        moved = c.node("Add", c.node("Mul", place, 2.0), c.weights(1, 1, side, side, 2))
        parts.append(c.node("Reshape", c.node("Concat", moved, rest, axis=4), [1, -1, values]))
    return c.node("Concat", *parts, axis=1)


@family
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


@family
def batch(c: Case) -> Tensor:
    """Many small images, as in the second stage of a detector."""
    count, side, channels = c.pick(2, 7, 16, 50), c.pick(3, 7, 12), c.pick(3, 16, 40)
    x = c.node("Relu", conv(c, c.input(count, channels, side, side), 32, (3, 3)))
    x = c.pick(lambda: c.node("GlobalAveragePool", x), lambda: _pool(c, x) if side > 3 else x, lambda: x)()
    return dense(c, c.node("Flatten", x), c.pick(2, 10, 64))


@family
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
