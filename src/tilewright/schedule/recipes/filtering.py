"""The matrices of minimal filtering in one dimension, by Toom and Cook's construction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core import scalar
from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Expr, Load

_ROOTS = (0, 1, -1, 2, -2)
MAX_POINTS = len(_ROOTS) + 1
"""With the point at infinity. More points lose too many bits in float32."""


@dataclass(frozen=True, slots=True)
class Filter:
    """F(outputs, taps): `y = A' ((G g) * (B' d))` gives `outputs` results of a kernel `g` from `points` inputs `d`."""

    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    def transform(self, values: Sequence[Expr], inverse: bool) -> list[Expr]:
        """`B' values`, or `A' values`, written so that opposite roots share their sums."""
        data, _, result = _matrices(self)
        if not inverse:
            return [_paired(row, values) for row in data]
        rows = []
        for row in result:
            terms = [(row[n], values[n]) for n in range(self.points) if not _has_twin(n, self.points)]
            for n in range(1, self.points - 2, 2):
                terms.append((row[n], values[n] + values[n + 1] if row[n] == row[n + 1] else values[n] - values[n + 1]))
            rows.append(_sum(terms))
        return rows

    def operations(self, inverse: bool) -> int:
        """The instructions of one transform, with multiply-adds fused."""
        values = [Load(f"x{n}", (), DType.F32) for n in range(self.points)]
        parts = {part for row in self.transform(values, inverse) for part in scalar.walk(row)}
        return sum(isinstance(part, scalar.Apply) and part.function != "mul" for part in parts)


def _has_twin(position: int, points: int) -> bool:
    """Whether the root at `position` and its negative are both among the finite points."""
    return 0 < position <= (points - 2) // 2 * 2


def _sum(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """Starts with a term that needs no product, so that each other one is a single multiply-add."""
    first, *rest = sorted((term for term in terms if term[0]), key=lambda term: (term[0] != 1, term[0] < 0))
    result = first[1] if first[0] == 1 else -first[1] if first[0] == -1 else float(first[0]) * first[1]
    for factor, value in rest:
        scaled = value if abs(factor) == 1 else abs(float(factor)) * value
        result = result + scaled if factor > 0 else result - scaled
    return result


def _paired(row: Array, values: Sequence[Expr]) -> Expr:
    """The even terms plus a multiple of the odd ones. Opposite roots differ only in that multiple's sign."""
    halves = []
    for start in (0, 1):
        terms = [(row[n], values[n]) for n in range(start, len(values), 2) if row[n]]
        if terms:
            halves.append((terms[-1][0], _sum([(factor / terms[-1][0], value) for factor, value in terms])))
    return _sum(halves)


@functools.cache
def _matrices(one: Filter) -> tuple[Array, Array, Array]:
    """B', G and A'."""
    roots = np.array(_ROOTS[: one.points - 1], np.float64)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(roots, terms, increasing=True), np.eye(terms)[-1]])

    # Scaling the rows of B' to whole numbers moves all fractions into G, which is applied at compile time.
    scales = np.array([*(np.prod([root - other for other in roots if other != root]) for root in roots), 1.0])
    data = np.rint(np.linalg.inv(evaluation(one.points)).T * scales[:, None])
    return data, evaluation(one.taps) / scales[:, None], evaluation(one.outputs).T


@functools.cache
def kernel_transform(filters: tuple[Filter, ...]) -> Callable[[Array], Array]:
    """From `[filters, channels, *taps]` to `[points, channels, filters]`."""
    matrix = functools.reduce(np.kron, (_matrices(one)[1] for one in filters))

    def transform(kernel: Array) -> Array:
        columns = kernel.reshape(*kernel.shape[:2], -1).T.reshape(matrix.shape[1], -1).astype(np.float64)
        with np.errstate(all="ignore"):
            return np.asarray(matrix @ columns, np.float32).reshape(-1, kernel.shape[1], kernel.shape[0])

    return transform
