"""The rounding routines: NumPy against exact arithmetic, and the C++ of each target against NumPy."""

from fractions import Fraction

import numpy as np
import pytest

from tests.devices import DEVICES, needs
from tests.harness import build
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.rounding import ROUTINES
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import TensorType, Value


def operands(count):
    """Numbers of every magnitude, multipliers of which many give ties, and shifts."""
    rng = np.random.default_rng(0)
    x = np.append([0, -1, 2**31 - 1, -(2**31)], rng.integers(-(2**31), 2**31, count) >> rng.integers(0, 32, count))
    multipliers = np.where(rng.random(x.size) < 0.5, 2**30, rng.integers(1 - 2**31, 2**31, x.size))
    shifts = np.where(rng.random(x.size) < 0.5, rng.integers(0, 3, x.size), rng.integers(0, 32, x.size))
    return [values.astype(np.int32) for values in (x, multipliers, shifts)]


def test_rescale_rounds_ties_up_and_then_away_from_zero():
    def exact(x, multiplier, shift):
        half = Fraction(1, 2)
        product = (Fraction(x * multiplier, 2**31) + half) // 1
        return (Fraction(abs(product), 2**shift) + half) // 1 * (-1 if product < 0 else 1)

    arrays = operands(2000)
    assert FUNCTIONS["rescale"].evaluate(*arrays).tolist() == list(map(exact, *(x.tolist() for x in arrays)))


@pytest.mark.parametrize(
    "target",
    ["host", *(pytest.param(x, marks=[needs(x), pytest.mark.tools]) for x in sorted({*DEVICES, "cortex-m0plus"}))],
)
def test_the_code_gives_the_bits_of_numpy(target):
    b, arrays = Builder(), dict(zip("xms", operands(999), strict=True))
    inputs = [Value(name, TensorType(DType.I32, x.shape)) for name, x in arrays.items()]
    results = [b.named(b.apply(name, *inputs[:arity]), name) for name, arity, _, _ in ROUTINES]
    model = build(b.graph(inputs, results), target)
    expected = model.evaluate(arrays)
    for name, result in model.run(arrays).items():
        np.testing.assert_array_equal(result, expected[name], name)
