"""The families of cases that work on images. Each function draws one layer or a short chain."""

import math

import numpy as np

from benchmarks.agreement import QUANTIZED_TOLERANCE
from benchmarks.cliffs.case import Case, Tensor
from benchmarks.cliffs.pieces import (
    activated,
    conv,
    conv_layer,
    dense,
    image,
    some_channels,
    somewhere,
)


def convolution(c: Case) -> Tensor:
    return conv_layer(c, some_channels(c), some_channels(c), c.pick((1, 1), (3, 3), (3, 3), (5, 5), (1, 7), (7, 1)))


def few_inputs(c: Case) -> Tensor:
    return conv_layer(c, c.pick(1, 1, 2, 3, 3, 4), c.pick(8, 16, 24, 32, 64), c.pick((3, 3), (5, 5), (7, 7), (3, 15)))


def few_outputs(c: Case) -> Tensor:
    kernel, filters = c.pick((1, 1), (3, 3), (3, 3), (5, 5), (7, 3), (9, 9)), c.pick(1, 1, 2, 3, 4, 6)
    channels = c.pick(3, 8, 16, 32, 33, 64)
    x = image(c, channels, channels * 8 * math.prod(kernel))
    return conv(c, c.pick(lambda: x, lambda: c.node("Relu", conv(c, x, channels)))(), filters, kernel)


def convolution_1d(c: Case) -> Tensor:
    return conv_layer(c, c.pick(1, 2, 40, 64, 80, 128), c.pick(1, 16, 48, 64, 128), [c.pick(1, 3, 5, 7, 11, 31, 64)])


def convolution_3d(c: Case) -> Tensor:
    return conv_layer(c, c.pick(1, 3, 16, 32), c.pick(2, 8, 16, 32), c.pick((3, 3, 3), (1, 3, 3), (3, 1, 1)))


def grouped(c: Case) -> Tensor:
    groups = c.pick(2, 3, 4, 8, 32)
    channels, filters = (groups * c.pick(1, 2, 4, 8, 12, 16) for _ in range(2))
    x, kernel = image(c, channels, channels * (filters * 9 // groups + channels)), c.pick((1, 1), (3, 3), (3, 3))
    return somewhere(c, x, lambda x: conv(c, x, filters, kernel, groups))


def depthwise(c: Case) -> Tensor:
    channels, kernel = (
        c.pick(3, some_channels(c), some_channels(c)),
        c.pick((3, 3), (5, 5), (7, 7), (1, 11), (31,), (4,)),
    )
    steps = {c.pick("strides", "dilations"): [c.pick(1, 1, 2)] * len(kernel)}
    x = image(c, channels, channels * channels, len(kernel))
    return somewhere(c, x, lambda x: conv(c, x, channels, kernel, channels, **steps))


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


def pool(c: Case) -> Tensor:
    channels = c.pick(1, 3, some_channels(c), some_channels(c))
    return somewhere(c, image(c, channels, channels * channels), lambda x: _pool(c, x))


def chain(c: Case) -> Tensor:
    channels = c.pick(8, 16, 24, 32)
    x = image(c, c.pick(1, 3, 8), 8 * channels * channels, least=40)
    x = activated(c, conv(c, x, channels, c.pick((3, 3), (3, 9), (1, 1)), dilations=[c.pick(1, 2), 1]))
    x = _pool(c, x) if c.pick(True, False) else conv(c, x, channels, (3, 3), channels)
    return conv(c, x, c.pick(1, 3, 16, channels), c.pick((1, 1), (3, 3)))


def squeeze_and_excite(c: Case) -> Tensor:
    channels = some_channels(c)
    x = c.node("Relu", conv(c, image(c, 16, channels * 300), channels))
    gate = conv(c, c.node("Relu", conv(c, c.node("GlobalAveragePool", x), channels // 4)), channels)
    return conv(c, c.node("Mul", x, c.node(c.pick("Sigmoid", "HardSigmoid"), gate)), 24)


def concat_and_split(c: Case) -> Tensor:
    channels = c.pick(8, 12, 16, 32, 58)
    x = c.node("Relu", conv(c, image(c, 16, channels * 600), 2 * channels))
    first, second = c.results(2, "Split", x, axis=1, num_outputs=2)
    joined = c.node("Concat", first, c.node("Relu", conv(c, second, channels, c.pick((1, 1), (3, 3)))), axis=1)
    if c.pick(True, False):
        halves = c.node("Reshape", joined, [1, 2, channels, *x.shape[2:]])
        joined = c.node("Reshape", c.node("Transpose", halves, perm=[0, 2, 1, 3, 4]), x.shape)
    return conv(c, joined, 16)


def resize(c: Case) -> Tensor:
    channels, scale = c.pick(1, 3, 16, 21, 64), c.pick(0.5, 1.5, 2, 2, 4)
    mode, scales = c.pick("nearest", "nearest", "linear", "linear", "cubic"), np.float32([1, 1, scale, scale])
    x = image(c, channels, int(channels * 200 * max(scale, 1) ** 2))
    return somewhere(c, x, lambda x: c.node("Resize", x, None, scales, mode=mode))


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


def detection_head(c: Case) -> Tensor:
    values, parts = c.pick(4, 6, 25, 85), []
    for side in (c.pick(20, 26, 40), 13):
        x = c.node("Reshape", conv(c, c.input(1, 32, side, side), 3 * values), [1, 3, values, side, side])
        x = c.node("Sigmoid", c.node("Transpose", x, perm=[0, 1, 3, 4, 2]))
        place, rest = c.results(2, "Split", x, [2, values - 2], axis=4)
        moved = c.node("Add", c.node("Mul", place, 2.0), c.weights(1, 1, side, side, 2))
        parts.append(c.node("Reshape", c.node("Concat", moved, rest, axis=4), [1, -1, values]))
    return c.node("Concat", *parts, axis=1)


def batch(c: Case) -> Tensor:
    """Many small images, as in the second stage of a detector."""
    count, side, channels = c.pick(2, 7, 16, 50), c.pick(3, 7, 12), c.pick(3, 16, 40)
    x = c.node("Relu", conv(c, c.input(count, channels, side, side), 32, (3, 3)))
    x = c.pick(lambda: c.node("GlobalAveragePool", x), lambda: _pool(c, x) if side > 3 else x, lambda: x)()
    return dense(c, c.node("Flatten", x), c.pick(2, 10, 64))
