"""The steps of classical estimators whose loops depend on data: walking trees, and coupling pairs of classes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.graph.nodes import TensorType, expect
from tilewright.graph.ops.reductions import COMBINERS
from tilewright.graph.ops.routines import LibraryOperation, RoutineCall
from tilewright.tree.formula import identity

KEY_TYPES = {DType.F32: DType.I32, DType.F64: DType.I64}

_KEY_BYTES = 16384
"""The keys of a block of rows take at most this much, unless one row needs more."""
_MOST_SWEEPS = 100


def ordered_keys(values: Array, missing_is_high: Array | bool = False) -> Array:
    """Integers that are ordered like the floats, with neighbours one apart. NaN is above or below all numbers."""
    bits = np.ascontiguousarray(values).view(KEY_TYPES[DType.of(values.dtype)].numpy)
    largest = np.iinfo(bits.dtype).max
    keys = np.where(bits < 0, -(bits & largest), bits)
    return np.where(np.isnan(values), np.where(missing_is_high, largest, -largest), keys).astype(bits.dtype)


@dataclass(frozen=True)
class WalkForest(LibraryOperation):
    """Finds the leaf of each row in each decision tree, and combines the votes of those leaves.

    The first input is the rows, `[rows, features]`. The others are tables, in which a link is the number of a split,
    or `~number` of a leaf:

    columns  `[tested, 2]`: a feature, and whether its NaN is above all numbers
    splits   `[splits, 4]`: a column, one of `ordered_keys`, the link for keys up to it, and the link for higher keys
    roots    `[trees]`: links
    targets  `[leaves, votes]`: the output that each vote goes to
    weights  `[leaves, votes]`
    """

    combiner: str
    outputs: int
    input_names = "rows", "columns", "splits", "roots", "targets", "votes"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        x, columns, splits, roots, targets, weights = inputs
        expect(len(x.shape) == 2 and x.dtype in KEY_TYPES, f"trees take rows of float32 or float64, not {x}")
        types = [table.dtype for table in (columns, splits, roots, targets, weights)]
        fits = types == [DType.I32, KEY_TYPES[x.dtype], DType.I32, DType.I32, x.dtype]
        expect(fits and targets.shape == weights.shape, f"the tables of the trees do not fit {x}")
        return (TensorType(x.dtype, (x.shape[0], self.outputs)),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        x, columns, splits, roots, targets, weights = inputs
        keys = ordered_keys(x[:, columns[:, 0]], columns[:, 1] != 0)
        links = np.tile(roots, (len(x), 1))
        rows, trees = np.nonzero(links >= 0)
        while rows.size:
            column, key, low, high = splits[links[rows, trees]].T
            links[rows, trees] = reached = np.where(keys[rows, column] > key, high, low)
            rows, trees = rows[reached >= 0], trees[reached >= 0]
        scores = np.full((len(x), self.outputs), identity(self.combiner, DType.of(x.dtype)).value, x.dtype)
        with np.errstate(all="ignore"):
            COMBINERS[self.combiner].at(scores, (np.arange(len(x))[:, None, None], targets[~links]), weights[~links])
        return (scores,)

    def call(self, *inputs: TensorType) -> RoutineCall:
        x, columns, splits, roots, targets, _ = inputs
        tested = columns.shape[0]
        block = max(min(x.shape[0], _KEY_BYTES // (tested * splits.dtype.size)), 1)
        # A step takes about 14 instructions, and a group's longest path is about twice that of a balanced tree.
        steps = 2 * roots.size * math.log2(1 + splits.shape[0] / roots.size)
        return RoutineCall(
            f"tw::walk_forest<tw::Vote::{self.combiner}, {targets.shape[1]}>",
            "forest.h",
            (*x.shape, tested, roots.size, self.outputs, block),
            (TensorType(splits.dtype, (block, tested)),),
            x.shape[0] * (8 * tested + 14 * steps + 6 * roots.size * targets.shape[1]),
        )


@dataclass(frozen=True)
class CoupleClasses(LibraryOperation):
    """For each matrix Q of `[rows, classes, classes]`, the probabilities p that minimize p'Qp, as LIBSVM finds them."""

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        shape = inputs[0].shape
        expect(len(shape) == 3 and shape[1] == shape[2] and inputs[0].dtype is DType.F32, "it takes square matrices")
        return (TensorType(DType.F32, shape[:2]),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        q, classes = inputs[0], inputs[0].shape[1]
        p = np.full(q.shape[:2], 1 / classes, np.float32)
        with np.errstate(all="ignore"):
            for _ in range(_MOST_SWEEPS):
                slopes = np.einsum("nij,nj->ni", q, p)
                gaps = slopes - (p * slopes).sum(1, keepdims=True)
                moving = ~(np.abs(gaps) < 0.005 / classes).all(1)
                if not moving.any():
                    break
                for i in range(classes):
                    slopes = np.einsum("nij,nj->ni", q, p)
                    step = np.where(moving, ((p * slopes).sum(1) - slopes[:, i]) / q[:, i, i], 0)
                    p[:, i] += step
                    p /= 1 + step[:, None]
        return (p,)

    def call(self, *inputs: TensorType) -> RoutineCall:
        return RoutineCall("tw::couple_classes", "coupling.h", inputs[0].shape[:2])
