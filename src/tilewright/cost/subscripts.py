"""Subscripts as the cost model sees them: sums of strides, whose distinct values can be counted in closed form."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.scalar import Expr

Subscript = tuple[tuple[str, int], ...]
"""Variables with their coefficients."""


def linearized(indices: Sequence[Affine | Expr]) -> tuple[Affine, ...]:
    """Replaces subscripts that divide, wrap or depend on data by one axis for each of their variables.

    Each iteration is then taken to touch an element of its own, which is exact for a reshape and the worst case for a
    gather.
    """
    plain: list[Affine] = []
    others: set[str] = set()
    for index in indices:
        if isinstance(index, Affine) and all(isinstance(atom, str) for atom, _ in index.terms):
            plain.append(index)
        else:
            others |= index.variables if isinstance(index, Affine) else scalar.variables(index)
    return (*plain, *map(var, sorted(others.difference(*(index.variables for index in plain)))))


def linear_subscripts(indices: Sequence[Affine | Expr]) -> tuple[Subscript, ...]:
    return tuple(tuple((str(name), c) for name, c in index.terms) for index in linearized(indices))


def extent(subscript: Subscript, sizes: Mapping[str, Any]) -> Any:
    """The length of the range that the subscript spans while each variable takes `sizes` values."""
    return sum(abs(c) * (sizes[name] - 1) for name, c in subscript) + 1


def distinct(subscript: Subscript, sizes: Mapping[str, Any]) -> Any:
    """How many values it takes, for numbers or arrays of them. With three variables or more, an upper bound."""
    match subscript:
        case ((name, _),):
            return sizes[name]
        case ((first, a), (second, b)):
            # Two points coincide when they differ by a multiple of (b, -a), reduced.
            common = math.gcd(a, b)
            along, across = sizes[first] - abs(b) // common, sizes[second] - abs(a) // common
            return sizes[first] * sizes[second] - along * (along > 0) * across * (across > 0)
    spanned, points = extent(subscript, sizes), math.prod(sizes[name] for name, _ in subscript)
    return spanned + (points - spanned) * (points < spanned)
