"""From a seed to a valid graph, and to the options that it is compiled with."""

import math
from dataclasses import dataclass

from tests.random_graphs import layers, movement, pointwise
from tests.random_graphs.case import Unsuitable
from tests.random_graphs.draw import Draw

BATCH = 10
"""This many seeds in a row share their settings, so that they can be compiled as one model."""

STEPS = {
    layers.convolution: 14,
    layers.residual_block: 4,
    layers.squeeze_and_excite: 1,
    layers.transposed_convolution: 2,
    layers.pooling: 6,
    layers.product: 7,
    layers.einsum: 1,
    layers.integer_layer: 8,
    layers.batch_normalization: 1,
    layers.normalization: 2,
    layers.softmax: 2,
    layers.attention: 1,
    layers.reduction: 4,
    layers.ranking: 1,
    pointwise.activation: 3,
    pointwise.function: 2,
    pointwise.arithmetic: 8,
    pointwise.selection: 2,
    pointwise.conversion: 2,
    pointwise.quantization: 1,
    pointwise.branch: 0.5,
    pointwise.loop: 0.5,
    movement.transpose: 5,
    movement.reshape: 5,
    movement.slicing: 2,
    movement.concatenation: 3,
    movement.split: 1,
    movement.padding: 2,
    movement.gather: 1,
    movement.repetition: 1,
    movement.resampling: 2,
}
"""How often each is tried. Many apply only to some ranks and types."""


@dataclass(frozen=True)
class Settings:
    opset: int
    target: str
    threads: int
    memory: str
    """Small caches and a tight limit on RAM bring small graphs to the tiling and fusion that large ones get."""


def settings_for(seed):
    # The periods share no factor, so that every combination comes up.
    batch = seed // BATCH
    opset, target = (13, 17, 18, 21, 21)[batch % 5], ("host", "x86-64-v3", "generic")[batch % 3]
    memory = {1: "small caches", 2: "least RAM", 4: "small caches", 5: "least RAM"}.get(batch % 7, "ample")
    return Settings(opset, target, 1 + batch % 2, memory)


def generate(seed):
    draw = Draw(seed, settings_for(seed).opset)
    return grow(draw, STEPS, _first_shape)


def grow(draw, steps, first_shape):
    case = draw.case
    dtype = "float32" if draw.chance(0.8) else draw.choice([*pointwise.NUMERIC, "uint8", "bool"])
    x = draw.input(first_shape(draw), dtype)
    remaining = draw.randint(2, 6)
    while remaining or not case.nodes:
        (step,) = draw.choices(list(steps), list(steps.values()))
        source = draw.earlier(lambda _: True) if case.nodes and draw.chance(0.2) else x
        before = len(case.nodes)
        try:
            x = step(draw, source)
            remaining = max(remaining - 1, 0)
        except Unsuitable:
            del case.nodes[before:]
    case.also_returned = [y.name for y in case.produced() if draw.chance(0.06)]
    return case


def _first_shape(draw):
    while True:
        batch = draw.choice([1, 1, 1, 2, 3])
        shape = draw.choice(
            [
                *[(batch, draw.channels(), draw.randint(1, 20), draw.randint(1, 24))] * 5,
                (1, draw.choice([32, 48, 64, 96]), draw.randint(8, 20), draw.randint(8, 20)),
                (batch, draw.channels(), draw.randint(1, 70)),
                (batch, draw.randint(1, 40), draw.channels()),
                (draw.choice([1, draw.randint(1, 70)]), draw.choice([draw.channels(), draw.randint(100, 400)])),
                tuple(draw.randint(1, 6) for _ in range(draw.randint(0, 5))),
            ]
        )
        if math.prod(shape) <= 25_000:
            return shape
