"""The sizes and the layers that cases are made of."""

import math
from collections.abc import Callable, Sequence

from benchmarks.cliffs.case import Case, Tensor

MOST_MACS = 60_000_000
MOST_ELEMENTS = 500_000


def some_channels(c: Case) -> int:
    return c.pick(8, 12, 16, 19, 24, 32, 33, 40, 48, 64, 72, 96, 128, 160, 256)


def some_width(c: Case) -> int:
    return c.pick(64, 80, 96, 128, 192, 256, 257, 312, 384, 512, 768)


def some_length(c: Case) -> int:
    return c.pick(7, 16, 33, 49, 64, 77, 100, 128, 197, 257, 300)


def image(c: Case, channels: int, macs: int = 1, rank: int = 2, least: int = 5) -> Tensor:
    """An input that is small enough to time quickly, if each of its pixels takes `macs` multiply-adds."""
    sides = {1: (100, 257, 1000, 3000, 16000), 2: (7, 13, 14, 20, 28, 40, 56, 65, 80, 112, 150, 224), 3: (8, 15, 32)}
    shape = [max(least, c.pick(*sides[rank])) for _ in range(rank)]
    shape = shape[:1] * rank if c.pick(True, False) else shape
    while math.prod(shape) > min(MOST_MACS // macs, MOST_ELEMENTS // channels) and max(shape) >= 2 * least:
        shape[shape.index(max(shape))] //= 2
    return c.input(1, channels, *shape)


def conv(c: Case, x: Tensor, filters: int, kernel: Sequence[int] = (), groups: int = 1, **steps: list[int]) -> Tensor:
    kernel = kernel or [1] * (len(x.shape) - 2)
    pads = [size // 2 * step for size, step in zip(kernel, steps.get("dilations", [1] * len(kernel)), strict=True)]
    shape = (filters, x.shape[1] // groups, *kernel)
    weights = c.weights(*shape, depth=math.prod(shape[1:]))
    return c.node("Conv", x, weights, c.weights(filters), group=groups, pads=pads * 2, **steps)


def activated(c: Case, x: Tensor) -> Tensor:
    name = c.pick("Relu", "Relu", "LeakyRelu", "HardSwish", "Sigmoid", "Tanh", "Elu", "Gelu", "PRelu", "SiLU")
    if name == "SiLU":
        return c.node("Mul", x, c.node("Sigmoid", x))
    return c.node(name, x, *([c.weights(x.shape[1], *[1] * (len(x.shape) - 2))] if name == "PRelu" else []))


def somewhere(c: Case, x: Tensor, layer: Callable[[Tensor], Tensor]) -> Tensor:
    """Half of the time the layer stands between two convolutions, and otherwise between an input and an output."""
    if c.pick(True, False):
        return layer(x)
    return conv(c, layer(c.node("Relu", conv(c, x, x.shape[1]))), 16)


def dense(c: Case, x: Tensor, features: int) -> Tensor:
    return c.node("Add", c.node("MatMul", x, c.weights(x.shape[-1], features, depth=x.shape[-1])), c.weights(features))


def conv_layer(c: Case, channels: int, filters: int, kernel: Sequence[int], groups: int = 1) -> Tensor:
    step = c.pick({}, {}, {}, {"strides": 2}, {"strides": 2}, {"dilations": c.pick(2, 3, 6)})
    x = image(c, channels, max(channels * filters * math.prod(kernel) // groups, filters * 100), len(kernel))
    steps = {name: [size] * len(kernel) for name, size in step.items()}
    return activated(c, conv(c, x, filters, kernel, groups, **steps))
