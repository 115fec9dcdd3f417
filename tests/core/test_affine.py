"""Affine expressions and their simplifier, against plain evaluation at every point."""

import operator
import random

import numpy as np
import pytest

from tilewright.core.affine import affine, maximum, minimum, var
from tilewright.core.intervals import interval, simplify

NAMES = "ijk"
i, j, k = map(var, NAMES)


def random_expression(draw, grid, depth):
    """An expression, and its values as NumPy computes them."""
    if depth == 0 or draw.random() < 0.1:
        name, number = draw.choice(NAMES), draw.randint(-9, 9)
        return (var(name), grid[name]) if draw.random() < 0.8 else (affine(number), np.int64(number))
    left, left_values = random_expression(draw, grid, depth - 1)
    kind, divisor = draw.random(), draw.choice([1, 2, 3, 4, 4, 6, 8, 12, 16])
    if kind < 0.45:
        function = draw.choice([operator.mul, operator.floordiv, operator.mod])
        number = -divisor if function is operator.mul and draw.random() < 0.3 else divisor
        return function(left, number), function(left_values, number)
    if kind < 0.55:  # Digits that are put back together, rightly or not.
        top, weight = draw.choice([2, 3, 100]), draw.choice([divisor, divisor, 4])
        return tuple(x // divisor % top * weight + x % divisor for x in (left, left_values))
    right, right_values = random_expression(draw, grid, depth - 1)
    ours, numpy = draw.choice(
        [(operator.add,) * 2] * 3 + [(operator.sub,) * 2, (minimum, np.minimum), (maximum, np.maximum)]
    )
    return ours(left, right), numpy(left_values, right_values)


def cases(seed):
    draw = random.Random(seed)
    for _ in range(150):
        ranges = {name: (low := draw.choice([0, 0, 0, -5, 3]), low + draw.choice([0, 1, 3, 7, 12])) for name in NAMES}
        grid = dict(zip(NAMES, np.meshgrid(*(np.arange(a, b + 1) for a, b in ranges.values())), strict=True))
        yield draw, ranges, grid, *random_expression(draw, grid, 4)


@pytest.mark.parametrize("seed", range(8))
def test_building_simplifying_and_printing_keep_the_value(seed):
    for _, ranges, grid, expr, values in cases(seed):
        assert np.all(expr.evaluate(grid) == values), expr
        assert np.all(simplify(expr, ranges).evaluate(grid) == values), (expr, ranges)
        corner = {name: int(steps.flat[-1]) for name, steps in grid.items()}
        assert eval(str(expr), corner.copy()) == expr.evaluate(corner), expr


@pytest.mark.parametrize("seed", range(8))
def test_intervals_hold_every_value(seed):
    for _, ranges, _, expr, values in cases(seed):
        low, high = interval(expr, ranges)
        assert low <= np.min(values) and np.max(values) <= high, (expr, ranges)


@pytest.mark.parametrize("seed", range(4))
def test_substitution_and_coefficients_agree_with_evaluation(seed):
    for draw, _, grid, expr, values in cases(seed):
        inner, inner_values = random_expression(draw, grid, 2)
        assert np.all(expr.substitute({"i": inner}).evaluate(grid) == expr.evaluate(grid | {"i": inner_values}))
        if (step := expr.coefficient("j")) is not None:
            assert np.all(expr.evaluate(grid | {"j": grid["j"] + 1}) - values == step), expr


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        ((16 * i + j) // 16, i),
        ((16 * i + j) % 16, j),
        ((16 * i + j) // 64, i // 4),
        (i // 8 * 8 + i % 8, i),
        (i // 4 % 3 * 4 + i % 4, i % 12),
        (minimum(j, 20) + k, j + 5),
    ],
)
def test_what_tiling_and_reshaping_leave_behind_is_simplified(expr, expected):
    assert simplify(expr, {"i": (0, 99), "j": (0, 15), "k": (5, 5)}) == expected


def test_equal_sums_compare_equal():
    assert 2 * i + j - 3 + i == j + 3 * (i - 1)
    assert minimum(i, j, i + 1) == minimum(j, i)


def test_a_ragged_tile_is_bounded_exactly():
    assert interval(8 * i + minimum(8, 30 - 8 * i), {"i": (0, 3)}) == (8, 30)
