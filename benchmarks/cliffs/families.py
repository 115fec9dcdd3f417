"""The families of cases. Each function draws one layer or a short chain, and gives its result."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.cliffs.case import Case, Tensor

MOST_MACS = 60_000_000
MOST_ELEMENTS = 500_000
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


def _channels(c: Case) -> int:
    return c.pick(8, 12, 16, 19, 24, 32, 33, 40, 48, 64, 72, 96, 128, 160, 256)


def _width(c: Case) -> int:
    return c.pick(64, 80, 96, 128, 192, 256, 257, 312, 384, 512, 768)


def _length(c: Case) -> int:
    return c.pick(7, 16, 33, 49, 64, 77, 100, 128, 197, 257, 300)


def _image(c: Case, channels: int, macs: int = 1, rank: int = 2, least: int = 5) -> Tensor:
    """An input that is small enough to time quickly, if each of its pixels takes `macs` multiply-adds."""
    sides = {1: (100, 257, 1000, 3000, 16000), 2: (7, 13, 14, 20, 28, 40, 56, 65, 80, 112, 150, 224), 3: (8, 15, 32)}
    shape = [max(least, c.pick(*sides[rank])) for _ in range(rank)]
    shape = shape[:1] * rank if c.pick(True, False) else shape
    while math.prod(shape) > min(MOST_MACS // macs, MOST_ELEMENTS // channels) and max(shape) >= 2 * least:
        shape[shape.index(max(shape))] //= 2
    return c.input(1, channels, *shape)


def _conv(c: Case, x: Tensor, filters: int, kernel: Sequence[int] = (), groups: int = 1, **steps: list[int]) -> Tensor:
    kernel = kernel or [1] * (len(x.shape) - 2)
    pads = [size // 2 * step for size, step in zip(kernel, steps.get("dilations", [1] * len(kernel)), strict=True)]
    shape = (filters, x.shape[1] // groups, *kernel)
    weights = c.weights(*shape, depth=math.prod(shape[1:]))
    return c.node("Conv", x, weights, c.weights(filters), group=groups, pads=pads * 2, **steps)


def _activation(c: Case, x: Tensor) -> Tensor:
    name = c.pick("Relu", "Relu", "LeakyRelu", "HardSwish", "Sigmoid", "Tanh", "Elu", "Gelu", "PRelu", "SiLU")
    if name == "SiLU":
        return c.node("Mul", x, c.node("Sigmoid", x))
    return c.node(name, x, *([c.weights(x.shape[1], *[1] * (len(x.shape) - 2))] if name == "PRelu" else []))


def _inside(c: Case, x: Tensor, layer: Callable[[Tensor], Tensor]) -> Tensor:
    """Half of the time the layer stands between two convolutions, and otherwise between an input and an output."""
    if c.pick(True, False):
        return layer(x)
    return _conv(c, layer(c.node("Relu", _conv(c, x, x.shape[1]))), 16)


def _linear(c: Case, x: Tensor, features: int) -> Tensor:
    return c.node("Add", c.node("MatMul", x, c.weights(x.shape[-1], features, depth=x.shape[-1])), c.weights(features))


def _dense(c: Case, channels: int, filters: int, kernel: Sequence[int], groups: int = 1) -> Tensor:
    step = c.pick({}, {}, {}, {"strides": 2}, {"strides": 2}, {"dilations": c.pick(2, 3, 6)})
    x = _image(c, channels, max(channels * filters * math.prod(kernel) // groups, filters * 100), len(kernel))
    steps = {name: [size] * len(kernel) for name, size in step.items()}
    return _activation(c, _conv(c, x, filters, kernel, groups, **steps))


@family
def convolution(c: Case) -> Tensor:
    return _dense(c, _channels(c), _channels(c), c.pick((1, 1), (3, 3), (3, 3), (5, 5), (1, 7), (7, 1)))


@family
def few_inputs(c: Case) -> Tensor:
    return _dense(c, c.pick(1, 1, 2, 3, 3, 4), c.pick(8, 16, 24, 32, 64), c.pick((3, 3), (5, 5), (7, 7), (3, 15)))


@family
def few_outputs(c: Case) -> Tensor:
    kernel, filters = c.pick((1, 1), (3, 3), (3, 3), (5, 5), (7, 3), (9, 9)), c.pick(1, 1, 2, 3, 4, 6)
    channels = c.pick(3, 8, 16, 32, 33, 64)
    x = _image(c, channels, channels * 8 * math.prod(kernel))
    return _conv(c, c.pick(lambda: x, lambda: c.node("Relu", _conv(c, x, channels)))(), filters, kernel)


@family
def convolution_1d(c: Case) -> Tensor:
    return _dense(c, c.pick(1, 2, 40, 64, 80, 128), c.pick(1, 16, 48, 64, 128), [c.pick(1, 3, 5, 7, 11, 31, 64)])


@family
def convolution_3d(c: Case) -> Tensor:
    return _dense(c, c.pick(1, 3, 16, 32), c.pick(2, 8, 16, 32), c.pick((3, 3, 3), (1, 3, 3), (3, 1, 1)))


@family
def grouped(c: Case) -> Tensor:
    groups = c.pick(2, 3, 4, 8, 32)
    channels, filters = (groups * c.pick(1, 2, 4, 8, 12, 16) for _ in range(2))
    x, kernel = _image(c, channels, channels * (filters * 9 // groups + channels)), c.pick((1, 1), (3, 3), (3, 3))
    return _inside(c, x, lambda x: _conv(c, x, filters, kernel, groups))


@family
def depthwise(c: Case) -> Tensor:
    channels, kernel = c.pick(3, _channels(c), _channels(c)), c.pick((3, 3), (5, 5), (7, 7), (1, 11), (31,), (4,))
    steps = {c.pick("strides", "dilations"): [c.pick(1, 1, 2)] * len(kernel)}
    x = _image(c, channels, channels * channels, len(kernel))
    return _inside(c, x, lambda x: _conv(c, x, channels, kernel, channels, **steps))


@family
def transposed_convolution(c: Case) -> Tensor:
    channels, filters = c.pick(16, 32, 64, 128), c.pick(1, 3, 16, 32, 64)
    size, stride, rank = c.pick((2, 2, 2), (3, 2, 2), (4, 2, 2), (3, 1, 2), (16, 8, 1), (4, 2, 1))
    x = _image(c, channels, channels * max(filters, 8) * size**rank, rank)
    weights = c.weights(channels, filters, *[size] * rank, depth=channels)
    pads = [(size - stride) // 2] * 2 * rank
    return c.node("ConvTranspose", x, weights, c.weights(filters), strides=[stride] * rank, pads=pads)


def _pool(c: Case, x: Tensor) -> Tensor:
    kernel, strides = c.pick(([2, 2], [2, 2]), ([3, 3], [2, 2]), ([3, 3], [1, 1]), ([5, 5], [1, 1]), ([1, 4], [1, 4]))
    pads = [size // 2 * (size % 2) for size in kernel] * 2
    return c.node(c.pick("MaxPool", "AveragePool"), x, kernel_shape=kernel, strides=strides, pads=pads)


@family
def pool(c: Case) -> Tensor:
    channels = c.pick(1, 3, _channels(c), _channels(c))
    return _inside(c, _image(c, channels, channels * channels), lambda x: _pool(c, x))


@family
def chain(c: Case) -> Tensor:
    channels = c.pick(8, 16, 24, 32)
    x = _image(c, c.pick(1, 3, 8), 8 * channels * channels, least=40)
    x = _activation(c, _conv(c, x, channels, c.pick((3, 3), (3, 9), (1, 1)), dilations=[c.pick(1, 2), 1]))
    x = _pool(c, x) if c.pick(True, False) else _conv(c, x, channels, (3, 3), channels)
    return _conv(c, x, c.pick(1, 3, 16, channels), c.pick((1, 1), (3, 3)))


@family
def squeeze_and_excite(c: Case) -> Tensor:
    channels = _channels(c)
    x = c.node("Relu", _conv(c, _image(c, 16, channels * 300), channels))
    gate = _conv(c, c.node("Relu", _conv(c, c.node("GlobalAveragePool", x), channels // 4)), channels)
    return _conv(c, c.node("Mul", x, c.node(c.pick("Sigmoid", "HardSigmoid"), gate)), 24)


@family
def concat_and_split(c: Case) -> Tensor:
    channels = c.pick(8, 12, 16, 32, 58)
    x = c.node("Relu", _conv(c, _image(c, 16, channels * 600), 2 * channels))
    first, second = c.results(2, "Split", x, axis=1, num_outputs=2)
    joined = c.node("Concat", first, c.node("Relu", _conv(c, second, channels, c.pick((1, 1), (3, 3)))), axis=1)
    if c.pick(True, False):
        halves = c.node("Reshape", joined, [1, 2, channels, *x.shape[2:]])
        joined = c.node("Reshape", c.node("Transpose", halves, perm=[0, 2, 1, 3, 4]), x.shape)
    return _conv(c, joined, 16)


@family
def resize(c: Case) -> Tensor:
    channels, scale = c.pick(1, 3, 16, 21, 64), c.pick(0.5, 1.5, 2, 2, 4)
    mode, scales = c.pick("nearest", "nearest", "linear", "linear", "cubic"), np.float32([1, 1, scale, scale])
    x = _image(c, channels, int(channels * 200 * max(scale, 1) ** 2))
    return _inside(c, x, lambda x: c.node("Resize", x, None, scales, mode=mode))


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
    return _inside(c, _image(c, channels, channels * 200), moved)


@family
def linear(c: Case) -> Tensor:
    depth, features = _width(c), c.pick(1, 2, 10, _width(c), _width(c), 1000)
    x = c.input(1, min(c.pick(_length(c), 1000), MOST_MACS // depth // features), depth)
    return _activation(c, _linear(c, x, features))


@family
def few_rows(c: Case) -> Tensor:
    depth, features = c.pick(256, 577, 1024, 2048), c.pick(100, 512, 1000, 2048)
    x = c.input(c.pick(1, 1, 2, 4), depth)
    return c.node("Gemm", x, c.weights(features, depth, depth=depth), c.weights(features), transB=1)


@family
def product_of_inputs(c: Case) -> Tensor:
    batch, depth = c.pick(1, 1, 4, 12), c.pick(3, 16, 26, 64, 200)
    left, columns = c.input(batch, c.pick(1, _length(c), _length(c)), depth), c.pick(1, _length(c), _length(c))
    if c.pick(True, False):
        return c.node("MatMul", left, c.input(batch, depth, columns))
    return c.node("MatMul", left, c.node("Transpose", c.input(batch, columns, depth), perm=[0, 2, 1]))


@family
def attention(c: Case) -> Tensor:
    heads, depth, length = c.pick(1, 2, 4, 6), c.pick(16, 26, 32, 64), c.pick(_length(c), 400)
    x = c.input(1, length, 64)
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    parts = (c.node("Reshape", _linear(c, x, heads * depth), [1, length, heads, depth]) for _ in orders)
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
    x = c.input(1, c.pick(_length(c), 600), c.pick(3, 10, 21, _width(c), _width(c)))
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

    return _inside(c, _image(c, channels, channels * 200), normalized)


@family
def reduction(c: Case) -> Tensor:
    x, axes = _image(c, c.pick(3, 21, _channels(c))), c.pick([1], [2], [3], [2, 3], [1, 2, 3])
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
    c.dtype = np.float16
    return c.pick(convolution, linear, depthwise, row_normalization)(c)
