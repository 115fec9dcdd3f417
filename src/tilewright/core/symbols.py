"""The symbols that run-time sizes are made of, and the values that an expression over them can take."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tilewright.core.affine import Affine, Symbol
from tilewright.core.intervals import Interval, interval

_MOST_POINTS = 1 << 18
"""Where intervals are not exact, up to this many combinations of sizes are tried one by one."""


class Dimension(Symbol):
    """A size that the caller gives, or, if it is `measured`, one that the model finds from its data."""

    measured: bool

    def __new__(cls, name: str, low: int, high: int, typical: int | None = None, measured: bool = False) -> Dimension:
        self = super().__new__(cls, name, name, low, high, high if typical is None else typical)
        self.measured = measured
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.label, self.low, self.high, self.typical, self.measured


class Derived(Symbol):
    """What no affine expression can hold: the product of `parts`, or the quotient of two."""

    parts: tuple[Affine, ...]
    is_quotient: bool

    def __new__(cls, parts: tuple[Affine, ...], is_quotient: bool = False) -> Derived:
        lows, highs = zip(*map(extremes, parts), strict=True)
        if is_quotient:
            low, high = max(lows[0], 0) // max(highs[1], 1), max(highs[0], 0) // max(lows[1], 1)
        else:
            low, high = functools.reduce(_product_range, zip(lows, highs, strict=True))
        text = (" // " if is_quotient else " * ").join(part.variable or f"({part})" for part in parts)
        label = ("_per_" if is_quotient else "_x_").join(x.label for x in dimensions_of(parts))
        self = super().__new__(cls, f"({text.replace(Symbol.MARK, '')})", label, low, high, high)
        self.parts, self.is_quotient = parts, is_quotient
        self.typical = int(self.evaluate({x: x.typical for x in dimensions_of(parts)}))
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.parts, self.is_quotient

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        numbers = [evaluate(part, values) for part in self.parts]
        return numbers[0] // np.maximum(numbers[1], 1) if self.is_quotient else math.prod(numbers)


def _product_range(first: Interval, second: Interval) -> Interval:
    corners = [a * b for a in first for b in second]
    return min(corners), max(corners)


def symbols_of(values: Iterable[Affine]) -> list[Symbol]:
    """The symbols that the expressions name, in a fixed order."""
    return sorted({name for value in values for name in value.variables if isinstance(name, Symbol)})


def dimensions_of(values: Iterable[Affine]) -> list[Dimension]:
    """The dimensions that the expressions depend on, also through products."""
    found: set[Dimension] = set()
    for symbol in symbols_of(values):
        found.update([symbol] if isinstance(symbol, Dimension) else [])
        found.update(dimensions_of(symbol.parts) if isinstance(symbol, Derived) else [])
    return sorted(found)


def evaluate(value: Affine, values: Mapping[str, Any]) -> Any:
    """The value of the expression, given the values of its dimensions. They may be arrays."""
    derived: dict[str, Any] = {x: x.evaluate(values) for x in value.variables if isinstance(x, Derived)}
    return value.evaluate({**values, **derived} if derived else values)


def extremes(value: Affine) -> Interval:
    """The least and the greatest value."""
    low, high = interval(value, {})
    if len({c > 0 for _, c in value.terms}) < 2:
        return low, high
    dimensions = dimensions_of([value])
    if len(dimensions) == len(value.terms) == len(value.variables) and all(x in dimensions for x, _ in value.terms):
        return low, high
    if math.prod(x.high - x.low + 1 for x in dimensions) > _MOST_POINTS:
        return low, high
    low, high = _tried_range(value - value.offset, tuple((x, x.low, x.high) for x in dimensions))
    return low + value.offset, high + value.offset


@functools.lru_cache(maxsize=1024)
def _tried_range(value: Affine, ranges: tuple[tuple[str, int, int], ...]) -> Interval:
    grid = np.ix_(*(np.arange(low, high + 1) for _, low, high in ranges))
    found = np.asarray(evaluate(value, {name: steps for (name, _, _), steps in zip(ranges, grid, strict=True)}))
    return int(found.min()), int(found.max())
