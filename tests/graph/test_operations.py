"""Each core operation has two definitions, for NumPy and for the tree. These tests hold one against the other."""

import random

import numpy as np
import pytest

from tests.graph.single import interpreted
from tests.optimize.graphs import sample
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Operand, apply, cast, select
from tilewright.graph.nodes import OperandError, TensorType
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from tilewright.graph.ops.indexing import Check, Gather, Scatter
from tilewright.graph.ops.reductions import Accumulate, Contract, Reduce
from tilewright.graph.ops.windows import Conv, Pool, Window


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.dtype = self.choice([DType.F32, DType.F32, DType.F64, DType.F16, DType.I8, DType.U8, DType.I64])

    def shape(self, least=0, most=4):
        return tuple(self.randint(1, 4) for _ in range(self.randint(least, most)))

    def within(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.choice([1, n]) for n in shape[self.randint(0, len(shape)) :])

    def array(self, shape, dtype=None):
        return np.asarray(sample(TensorType(dtype or self.dtype, tuple(shape)), self.numbers))

    def accumulator(self):
        return DType.I32 if self.dtype.size == 1 else None

    def window(self):
        rank = self.choice([1, 2, 2, 3])
        kernel, strides, dilations = (tuple(self.randint(1, top) for _ in range(rank)) for top in (5 - rank, 3, 2))
        window = Window(kernel, strides, dilations, tuple((self.randint(0, 2), self.randint(0, 1)) for _ in kernel))
        return window, [
            max(r - sum(p), 1) + self.randint(0, 3 - rank) for r, p in zip(window.reach(), window.pads, strict=True)
        ]


def elementwise(draw):
    shape, x, y = draw.shape(), Operand(0, draw.dtype), Operand(1, draw.dtype)
    expr = draw.choice([x * y - x, select(x < y, x / y, 3), cast(apply("max", x, y), DType.U16), apply("eq", x, y)])
    return Elementwise(expr), draw.array(draw.within(shape)), draw.array(draw.within(shape))


def reshape(draw):
    shapes = [[1] * draw.randint(1, 4) for _ in range(2)]
    for prime in draw.choices([2, 2, 3, 5], k=draw.randint(0, 4)):
        for shape in shapes:
            shape[draw.randrange(len(shape))] *= prime
    return Reshape(tuple(shapes[0])), draw.array(shapes[1])


def transpose(draw):
    shape = draw.shape()
    return Transpose(tuple(draw.sample(range(len(shape)), len(shape)))), draw.array(shape)


def slicing(draw):
    shape = draw.shape(1)
    taken = [range(n)[draw.randrange(n) :: draw.choice([1, 2, -1, -2])][: draw.randint(1, 4)] for n in shape]
    return Slice(*zip(*((r.start, r.step, len(r)) for r in taken), strict=True)), draw.array(shape)


def broadcast(draw):
    shape = draw.shape()
    return Broadcast(shape), draw.array(draw.within(shape))


def pad(draw):
    shape = tuple(draw.randint(0, 3) for _ in draw.shape(0, 3))
    return Pad(tuple((draw.randint(0, 2), draw.randint(n == 0, 1)) for n in shape), 7), draw.array(shape)


def concat(draw):
    shape = draw.shape(1, 3)
    axis = draw.randrange(len(shape))
    return Concat(axis), *(draw.array((*shape[:axis], n, *shape[axis + 1 :])) for n in draw.sample(range(4), 3))


def _subscripts(draw):
    shape = draw.shape(0, 3)
    axes = tuple(draw.choice([None, *range(len(shape))]) for _ in range(draw.randint(1, 3)))
    data = [draw.randint(1, 4) if axis is None else shape[axis] + draw.randrange(2) for axis in axes]
    chosen = [n for n, axis in zip(data, axes, strict=True) if axis is None]
    return axes, shape, draw.array(data), [np.asarray(draw.numbers.integers(0, n, draw.within(shape))) for n in chosen]


def gather(draw):
    axes, shape, data, indices = _subscripts(draw)
    return Gather(axes, shape), data, *indices


def scatter(draw):
    axes, shape, data, indices = _subscripts(draw)
    return Scatter(axes, draw.choice(["", "", "add", "mul", "max", "min"])), data, draw.array(shape), *indices


def check(draw):
    return Check("unseen"), draw.array(draw.shape()), np.ones(draw.shape(), bool)


def reduce(draw):
    shape = list(draw.shape(1))
    axes = tuple(sorted(draw.sample(range(len(shape)), draw.randint(1, len(shape)))))
    shape[axes[0]] *= draw.random() > 0.15
    return Reduce(draw.choice(["add", "mul", "max", "min"]), axes), draw.array(shape)


def accumulate(draw):
    shape = draw.shape(1)
    return Accumulate(draw.choice(["add", "mul", "max"]), draw.randrange(len(shape))), draw.array(shape)


def contract(draw):
    extents = {label: draw.randint(1, 4) for label in "abcd"}
    left, right = ("".join(draw.choices("abcd", k=draw.randint(0, 3))) for _ in range(2))
    labels = sorted(set(left + right))
    op = Contract(left, right, "".join(draw.sample(labels, draw.randint(0, len(labels)))), draw.accumulator())
    return op, *(draw.array([extents[label] for label in side]) for side in (left, right))


def conv(draw):
    (window, spatial), (batch, groups, depth, filters) = draw.window(), (draw.randint(1, 2) for _ in range(4))
    op = Conv(window, groups, draw.accumulator(), 3 * draw.dtype.is_integer)
    return op, draw.array((batch, groups * depth, *spatial)), draw.array((groups * filters, depth, *window.kernel))


def pool(draw):
    window, spatial = draw.window()
    return Pool(window, draw.choice(["max", "add"])), draw.array((draw.randint(1, 2), 2, *spatial))


MAKERS = [elementwise, reshape, transpose, slicing, broadcast, pad, concat, gather, scatter, check]
MAKERS += [reduce, accumulate, contract, conv, pool]


@pytest.mark.parametrize("make", MAKERS)
def test_evaluation_agrees_with_the_loops(make):
    for seed in range(30):
        op, *arrays = make(Draw(seed))
        (wanted,), found = op.evaluate(*arrays), interpreted(op, arrays)
        assert (wanted.dtype, wanted.shape) == (found.dtype, found.shape), (seed, op)
        if wanted.dtype.kind == "f" and make in (reduce, contract, conv, pool):
            step = 4 * np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(found, wanted, rtol=8 * step, atol=4 * step, err_msg=f"{seed}: {op}")
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=f"{seed}: {op}")


def test_a_failed_check_ends_both_runs():
    arrays = np.zeros(2), np.array([True, False])
    for run in (lambda op: op.evaluate(*arrays), lambda op: interpreted(op, arrays)):
        with pytest.raises(TilewrightError, match="out of range"):
            run(Check("out of range"))


def test_integer_products_are_exact_beyond_float64():
    large = np.array([2**40 + 1, 1], np.int64)
    assert (
        Contract("k", "k", "").evaluate(large, np.array([2**20 + 1, 1], np.int64))[0] == (2**40 + 1) * (2**20 + 1) + 1
    )


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (Elementwise(Operand(0, DType.F32) + Operand(1, DType.F32)), [(2, 3), (2,)]),
        (Reshape((5,)), [(2, 3)]),
        (Transpose((0, 0)), [(2, 2)]),
        (Slice((1,), (2,), (2,)), [(3,)]),
        (Broadcast((3,)), [(2, 3)]),
        (Concat(0), [(2, 3), (2, 4)]),
        (Reduce("add", (2,)), [(2, 3)]),
        (Contract("mk", "kn", "mn"), [(2, 3), (4, 5)]),
        (Conv(Window((3,), (1,), (1,), ((0, 0),)), 2), [(1, 4, 8), (6, 4, 3)]),
        (Pool(Window((3,), (1,), (2,), ((0, 0),)), "max"), [(1, 1, 4)]),
    ],
)
def test_type_rules_refuse_what_does_not_fit(op, shapes):
    with pytest.raises(OperandError):
        op.infer(*(TensorType(DType.F32, shape) for shape in shapes))
