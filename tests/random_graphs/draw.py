"""The random choices that the steps share."""

import random

import numpy as np

from tests.random_graphs.case import Case

CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32, 33, 48, 64, 70, 96)
"""Below, at and just past the widths of vectors and register tiles."""


def broadcasts(x, y):
    return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))


class Draw(random.Random):
    """Grows one case."""

    def __init__(self, seed, opset):
        super().__init__(seed)
        self.case = Case(seed, opset)
        self.add, self.constant = self.case.add, self.case.constant
        self._numbers = np.random.default_rng(seed)

    def chance(self, probability):
        return self.random() < probability

    def channels(self):
        return self.choice(CHANNELS)

    def axis(self, x):
        return self.randrange(-x.rank, x.rank)

    def values(self, shape, dtype, scale=1.0):
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            return np.asarray(scale * self._numbers.standard_normal(shape)).astype(dtype)
        low, high = {"b": (0, 2), "u": (0, 20), "i": (-10, 10)}[dtype.kind]
        return self._numbers.integers(low, high, shape).astype(dtype)

    def input(self, shape, dtype, scale=1.0):
        return self.case.tensor(self.values(shape, dtype, scale))

    def weights(self, shape, dtype, scale=1.0):
        """Now and then weights arrive at run time, and so cannot be packed or folded."""
        return self.case.tensor(self.values(shape, dtype, scale), is_constant=self.chance(0.92))

    def positive(self, shape, dtype):
        return self.constant(np.abs(self.values(shape, dtype)) + 1, dtype)

    def earlier(self, accepts):
        """A tensor that is already in the graph, if one is acceptable."""
        found = [x for x in (*self.case.sources(), *self.case.produced()) if not x.is_constant and accepts(x)]
        return self.choice(found) if found else None

    def partner(self, x):
        """What `x` can be combined with: a shared tensor, a new input or a constant, any of which may broadcast."""
        if self.chance(0.5) and (
            shared := self.earlier(lambda y: y is not x and y.dtype == x.dtype and broadcasts(x, y))
        ):
            return shared
        shape = [n if self.chance(0.5) else 1 for n in x.shape][self.randint(0, x.rank) if self.chance(0.5) else 0 :]
        return self.input(shape, x.dtype) if self.chance(0.3) else self.weights(shape, x.dtype)
