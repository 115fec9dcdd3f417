"""Graphs with one to three ranges. Each tensor has its values at the largest sizes, the smallest, and two between."""

import math

import numpy as np
from onnx import helper, numpy_helper

from tests.random_graphs.case import Extent, at_trial, require
from tests.random_graphs.draw import Draw
from tests.random_graphs.generator import STEPS, grow, settings_for

TRIALS = 4
MOST_RANGES = 3


class RangeDraw(Draw):
    """The steps that were written for fixed shapes serve as they are. Where they use an `Extent`, it follows them."""

    def __init__(self, seed, opset):
        super().__init__(seed, opset)
        self.case.trials, self.constant, self.extents = TRIALS, self._numbers_or_sizes, set()

    def extent(self, most):
        high = self.randint(2, most)
        low = min(self.choice([0, 1, 1, 1, 1, 2, 3, 5, 8]), high - 1)
        return Extent([high, low, *(self.randint(low, high) for _ in range(TRIALS - 2))])

    def input(self, shape, dtype, scale=1.0):
        extents = self.extents | {n.values for n in shape if isinstance(n, Extent)}
        require(len(extents) <= MOST_RANGES)
        self.extents = extents
        first, *others = (self.values(at_trial(shape, trial), dtype, scale) for trial in range(TRIALS))
        return self.case.tensor(first, others=others)

    def weights(self, shape, dtype, scale=1.0):
        if not any(isinstance(n, Extent) for n in shape):
            return super().weights(shape, dtype, scale)
        require(self.chance(0.4))
        return self.input(shape, dtype, scale)

    def _numbers_or_sizes(self, values, dtype=np.int64):
        if not isinstance(values, list) or not any(isinstance(n, Extent) for n in values):
            return self.case.constant(values, dtype)
        return self.add(
            "Concat", *(self.size(n) if isinstance(n, Extent) else self.constant([n]) for n in values), axis=0
        )

    def size(self, extent):
        """As exporters compute it: from the shape of a tensor."""
        tensors = (*self.case.sources(), *self.case.produced())
        places = [(x, p) for x in tensors for p, n in enumerate(x.shape) if getattr(n, "values", 0) == extent.values]
        require(places)
        x, axis = self.choice(places)
        return self.add("Gather", self.add("Shape", x), self.constant([axis]))

    def open_axis(self, x):
        require(axes := [axis for axis, n in enumerate(x.shape) if isinstance(n, Extent)])
        return self.choice(axes)

    def scalar(self, vector):
        return self.add("Squeeze", vector, self.constant([0]))


def _sized(draw, x):
    axis = draw.open_axis(x)
    return axis, draw.add("Gather", draw.add("Shape", x), draw.constant([axis]))


def positions(draw, x):
    """A position table or a mask that is built from a size."""
    require(x.dtype == np.float32)
    axis, size = _sized(draw, x)
    steps = draw.add("Range", draw.constant(0), draw.scalar(size), draw.constant(1))
    if draw.chance(0.5):
        table = draw.weights([max(x.shape[axis].values) + draw.randrange(3)], x.dtype)
        along = draw.add("Gather", table, steps)
    else:
        along = draw.add("Cast", draw.add("Less", steps, draw.add("Div", size, draw.constant([2]))), to=1)
    if after := list(range(1, x.rank - axis)):
        along = draw.add("Unsqueeze", along, draw.constant(after))
    return draw.add(draw.choice(["Add", "Mul"]), x, along)


def part_of_size(draw, x):
    axis, size = _sized(draw, x)
    end = draw.add(draw.choice(["Div", "Sub"]), size, draw.constant([draw.randint(1, 3)]))
    ends = draw.choice([(draw.constant([0]), end), (end, draw.constant([2**62]))])
    return draw.add("Slice", x, *ends, draw.constant([axis]), draw.constant([draw.choice([1, 1, 2])]))


def from_the_end(draw, x):
    start, stop, step = draw.choice([(-1, 2**62, 1), (-3, 2**62, 1), (1, -1, 1), (0, -1, 2), (-1, -(2**62), -1)])
    return draw.add("Slice", x, *(draw.constant([n]) for n in (start, stop, draw.open_axis(x), step)))


def pad_to_multiple(draw, x):
    require(x.dtype.kind != "b")
    (axis, size), block = _sized(draw, x), draw.constant([draw.choice([2, 4, 8])])
    missing = draw.add("Mod", draw.add("Neg", size), block)
    before, after = draw.constant([0] * (x.rank + axis)), [draw.constant([0])] * (x.rank - axis - 1)
    y = draw.add("Pad", x, draw.add("Concat", before, missing, *after, axis=0))
    shape = [*y.shape[:axis], -1, int(block.array[0]), *y.shape[axis + 1 :]]
    return draw.add("Reshape", y, draw.constant(shape)) if draw.chance(0.5) else y


def filled(draw, x):
    require(x.dtype == np.float32 and x.rank)
    ones = draw.add("ConstantOfShape", draw.add("Shape", x), value=numpy_helper.from_array(np.ones(1, x.dtype)))
    if x.rank > 1 and draw.case.opset >= 14:
        ones = draw.add("Trilu", ones, upper=draw.randrange(2))
    return draw.add("Mul", x, ones)


def divided_by_size(draw, x):
    require(x.dtype == np.float32)
    return draw.add("Div", x, draw.add("Cast", _sized(draw, x)[1], to=helper.np_dtype_to_tensor_dtype(x.dtype)))


def masked(draw, x):
    """Its extent depends on data."""
    require(x.rank >= 1)
    axis = draw.axis(x)
    return draw.add("Compress", x, draw.input([x.shape[axis]], bool), axis=axis)


def cut(draw, x):
    require(x.rank >= 1)
    axis = draw.axis(x)
    first, *others = ([draw.randint(1, n + 1)] for trial in range(TRIALS) for n in at_trial([x.shape[axis]], trial))
    end = draw.case.tensor(np.array(first), others=map(np.array, others))
    return draw.add("Slice", x, draw.constant([0]), end, draw.constant([axis]))


RANGE_STEPS = STEPS | {
    positions: 2,
    part_of_size: 2,
    from_the_end: 2,
    pad_to_multiple: 1.5,
    filled: 1,
    divided_by_size: 1,
    masked: 1.5,
    cut: 1,
}


def generate_with_ranges(seed):
    return grow(RangeDraw(seed, settings_for(seed).opset), RANGE_STEPS, _first_shape)


def _first_shape(draw):
    while True:
        batch = draw.extent(4) if draw.chance(0.3) else draw.choice([1, 1, 2])
        height, width = (draw.extent(most) if draw.chance(0.75) else draw.randint(1, 12) for most in (18, 24))
        shape = draw.choice(
            [
                *[(batch, draw.channels(), height, width)] * 4,
                (batch, draw.channels(), height, height),
                (batch, draw.channels(), draw.extent(70)),
                *[(batch, draw.extent(40), draw.channels())] * 2,
                (draw.extent(70), draw.choice([draw.channels(), draw.extent(200)])),
                tuple(draw.extent(6) if draw.chance(0.5) else draw.randint(1, 6) for _ in range(draw.randint(1, 4))),
            ]
        )
        if math.prod(shape) <= 12_000 and 0 < sum(isinstance(n, Extent) for n in shape) <= MOST_RANGES:
            return shape
