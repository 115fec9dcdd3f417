"""The matrices of minimal filtering in one dimension, by Toom and Cook's construction.

For integers, the fractions in G are multiplied away, so that the result is the convolution times a known gain. Sums
may wrap on the way: modulo 2^32 the gain's odd part has an inverse, and its power of two costs only the top bits.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core import scalar
from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Expr, Load

_ROOTS = (0, 1, -1, 2, -2)
MAX_POINTS = len(_ROOTS) + 1
"""With the point at infinity. More points lose too many bits in float32."""
LONGEST_PIECE = 4


@dataclass(frozen=True, slots=True)
class Filter:
    """F(outputs, taps): `y = A' ((G g) * (B' d))` gives `outputs` results of a kernel `g` from `points` inputs `d`."""

    outputs: int
    taps: int
    whole: bool = False
    """Whether all three matrices hold whole numbers."""

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def inputs(self) -> int:
        return self.points

    @property
    def stride(self) -> int:
        return 1

    @property
    def gain(self) -> int:
        return math.lcm(*_scales(self.points).astype(int).tolist()) if self.whole else 1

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

    def kernel_matrix(self) -> Array:
        return _matrices(self)[1]


@dataclass(frozen=True, slots=True)
class SplitFilter:
    """A kernel with a stride, or with many taps, as a sum of short kernels of stride 1 that each have their own points.

    With 3 taps and a stride of 2, two outputs take F(2, 2) of the even inputs and F(2, 1) of the odd ones: 5 products
    in place of 6. No piece reads an input outside the window of an output that it adds to.
    """

    outputs: int
    taps: int
    stride: int

    @property
    def pieces(self) -> list[tuple[int, Filter]]:
        """Each with its first tap. Its others follow a stride apart."""
        found = []
        for phase in range(min(self.stride, self.taps)):
            taps = np.arange(phase, self.taps, self.stride)
            runs = np.array_split(taps, math.ceil(len(taps) / LONGEST_PIECE))
            found += [(int(run[0]), Filter(self.outputs, len(run))) for run in runs]
        return found

    @property
    def points(self) -> int:
        return sum(piece.points for _, piece in self.pieces)

    @property
    def inputs(self) -> int:
        return (self.outputs - 1) * self.stride + self.taps

    @property
    def gain(self) -> int:
        return 1

    def transform(self, values: Sequence[Expr], inverse: bool) -> list[Expr]:
        if not inverse:
            parts = (
                piece.transform(values[first :: self.stride][: piece.points], False) for first, piece in self.pieces
            )
            return [row for part in parts for row in part]
        points = iter(values)
        results = [piece.transform(list(itertools.islice(points, piece.points)), True) for _, piece in self.pieces]
        return [sum(rows[1:], rows[0]) for rows in zip(*results, strict=True)]

    def kernel_matrix(self) -> Array:
        taps = np.eye(self.taps)
        return np.vstack(
            [piece.kernel_matrix() @ taps[first :: self.stride][: piece.taps] for first, piece in self.pieces]
        )


AxisFilter = Filter | SplitFilter


@functools.cache
def operations(one: AxisFilter, inverse: bool) -> int:
    """The instructions of one transform, with multiply-adds fused."""
    values = [Load(f"x{n}", (), DType.F32) for n in range(one.points if inverse else one.inputs)]
    parts = {part for row in one.transform(values, inverse) for part in scalar.walk(row)}
    return sum(isinstance(part, scalar.Apply) and part.function != "mul" for part in parts)


def _has_twin(position: int, points: int) -> bool:
    """Whether the root at `position` and its negative are both among the finite points."""
    return 0 < position <= (points - 2) // 2 * 2


def _sum(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """Starts with a term that needs no product, so that each other one is a single multiply-add."""
    assert all(factor == round(factor) for factor, _ in terms)
    first, *rest = sorted((term for term in terms if term[0]), key=lambda term: (term[0] != 1, term[0] < 0))
    result = first[1] if first[0] == 1 else -first[1] if first[0] == -1 else round(first[0]) * first[1]
    for factor, value in rest:
        scaled = value if abs(factor) == 1 else abs(round(factor)) * value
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


def _scales(points: int) -> Array:
    roots = _ROOTS[: points - 1]
    return np.array([*(math.prod(root - other for other in roots if other != root) for root in roots), 1], np.float64)


@functools.cache
def _matrices(one: Filter) -> tuple[Array, Array, Array]:
    """B', G and A'."""
    roots = np.array(_ROOTS[: one.points - 1], np.float64)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(roots, terms, increasing=True), np.eye(terms)[-1]])

    # Scaling the rows of B' to whole numbers moves all fractions into G, which is applied at compile time.
    scales = _scales(one.points)[:, None]
    data = np.rint(np.linalg.inv(evaluation(one.points)).T * scales)
    kernel, result = evaluation(one.taps) * one.gain / scales, evaluation(one.outputs).T
    # The point at infinity gets the whole gain. What would make its row the largest of G moves into A'.
    while one.whole and kernel[-1, -1] % 2 == 0 and kernel[-1, -1] > _growth(kernel[:-1]):
        kernel[-1] /= 2
        result[:, -1] *= 2
    return data, kernel, result


def _growth(matrix: Array) -> int:
    return int(np.abs(matrix).sum(axis=1).max())


def _gain(filters: Sequence[AxisFilter]) -> tuple[int, int]:
    """As an odd number and an exponent of two."""
    gain = math.prod(one.gain for one in filters)
    shift = (gain & -gain).bit_length() - 1
    return gain >> shift, shift


def is_exact(filters: Sequence[Filter], data: DType, kernel: DType, channels: int) -> bool:
    """Whether, for any values of these types, both transforms fit 16 bits and the result survives the gain."""
    sizes = [max(-dtype.lowest, dtype.highest) for dtype in (data, kernel)]
    grown = (size * math.prod(_growth(_matrices(one)[n]) for one in filters) for n, size in enumerate(sizes))
    largest = channels * math.prod(one.taps for one in filters) * math.prod(sizes)
    return max(grown) <= DType.I16.highest and largest * 2 ** _gain(filters)[1] <= DType.I32.highest


def divide_gain(value: Expr, filters: Sequence[AxisFilter]) -> Expr:
    odd, shift = _gain(filters)
    if odd > 1:
        value = value * ((pow(odd, -1, 2**32) + 2**31) % 2**32 - 2**31)
    return scalar.apply("shift_right", value, shift) if shift else value


@functools.cache
def kernel_transform(filters: tuple[AxisFilter, ...], group: int = 0) -> Callable[[Array], Array]:
    """From `[filters, channels, *taps]` to `[points, channels, filters]`.

    With a `group`, to 16-bit integers `[points, channels / group, filters, group]`.
    """
    matrix = functools.reduce(np.kron, (one.kernel_matrix() for one in filters))

    def transform(kernel: Array) -> Array:
        count, channels = kernel.shape[:2]
        columns = kernel.reshape(count, channels, -1).T.reshape(matrix.shape[1], -1).astype(np.float64)
        with np.errstate(all="ignore"):
            points = np.asarray(matrix @ columns, np.int16 if group else np.float32)
        if group:
            return points.reshape(-1, channels // group, group, count).swapaxes(2, 3)
        return points.reshape(-1, channels, count)

    return transform
