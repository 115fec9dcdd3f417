"""Extents that are known only at run time, such as `tokens` or `(height + 1) // 2`.

A `Size` stands in a shape wherever an `int` can, and has its arithmetic. A result that is constant is an `int`.

- `==` compares the expressions, so `size == 1` asks whether it is known to be 1. `same` compares the values.
- `<` and the like give a bool if the ranges decide them, and otherwise a `Condition`.
- Whatever needs one number or one truth value, such as `range(size)` or `if condition`, raises `Undecided`. So code
  that was written for fixed shapes either works for all sizes or stops: it cannot compute with the bound by mistake.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from tilewright.core.affine import (
    Affine,
    Atom,
    FloorDiv,
    Min,
    Mod,
    Symbol,
    Symbolic,
    affine,
    linear,
    maximum,
    minimum,
    total,
)
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Shape
from tilewright.core.intervals import Interval, interval, simplify

T = TypeVar("T")

_MOST_POINTS = 1 << 18
"""Where intervals are not exact, up to this many combinations of sizes are tried one by one."""

if TYPE_CHECKING:
    # Shapes are annotated as tuples of `int`. At run time a size is no `int`, so nothing reads it as its bound.
    _Number = int
else:
    _Number = object


class Undecided(TilewrightError):
    """The answer depends on `symbols`. The importer reports it at a node; elsewhere it is a refusal as it stands."""

    def __init__(self, *values: Affine) -> None:
        self.symbols = dimensions_of(values)
        self.names = " and ".join(x.label for x in self.symbols)
        what = f"this needs a fixed extent, and it depends on {self.names}"
        super().__init__(what, remedy=f"Give {self.names} one size.", docs="docs/sizes.md#limits")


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
        lows, highs = zip(*map(_range, parts), strict=True)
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
    """Those that the expressions name, in a fixed order."""
    return sorted({name for value in values for name in value.variables if isinstance(name, Symbol)})


def dimensions_of(values: Iterable[Affine]) -> list[Dimension]:
    """Those that the expressions depend on, also through products."""
    found: set[Dimension] = set()
    for symbol in symbols_of(values):
        found.update([symbol] if isinstance(symbol, Dimension) else [])
        found.update(dimensions_of(symbol.parts) if isinstance(symbol, Derived) else [])
    return sorted(found)


def evaluate(value: Affine, values: Mapping[str, Any]) -> Any:
    """The value for those of the dimensions, which may be arrays."""
    derived: dict[str, Any] = {x: x.evaluate(values) for x in value.variables if isinstance(x, Derived)}
    return value.evaluate({**values, **derived} if derived else values)


def _range(value: Affine) -> Interval:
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


def size(value: Affine | Symbol | int) -> int:
    """The extent for an expression over symbols."""
    expression = simplify(affine(value), {})
    low, high = _range(expression)
    return low if low == high else Size(expression, low, high)


def _is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer | Size)


@dataclass(frozen=True, slots=True)
class Condition:
    """That `value` is at least zero, or with `is_equality` exactly zero, which holds for some sizes only."""

    value: Affine
    is_equality: bool = False

    def __bool__(self) -> NoReturn:
        raise Undecided(self.value)

    def holds(self, values: Mapping[str, int]) -> bool:
        return bool(self.holds_for(values))

    def holds_for(self, values: Mapping[str, Any]) -> Any:
        """For arrays of sizes as well."""
        found = evaluate(self.value, values)
        return found == 0 if self.is_equality else found >= 0

    def sides(self) -> tuple[Affine, Affine]:
        """The left and the right of the comparison, with no term that is subtracted."""
        left = linear(((atom, c) for atom, c in self.value.terms if c > 0), max(self.value.offset, 0))
        return left, left - self.value

    def __str__(self) -> str:
        return f" {'==' if self.is_equality else '>='} ".join(map(str, self.sides())).replace(Symbol.MARK, "")


def _at_least_zero(value: int) -> Any:
    if not isinstance(value, Size):
        return value >= 0
    return True if value.low >= 0 else False if value.high < 0 else Condition(value.affine)


class Size(Symbolic, _Number):
    """Make one with `size`, or by arithmetic."""

    __array_priority__ = 1  # A NumPy integer on the left leaves the operation to the size.

    def __init__(self, expression: Affine, low: int, high: int) -> None:
        self.affine, self.low, self.high = expression, low, high

    def __add__(self, other: Any) -> Any:
        return size(self.affine + other) if _is_whole(other) else self._not_whole(other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return size(self.affine - other) if _is_whole(other) else self._not_whole(other)

    def __rsub__(self, other: Any) -> Any:
        return size(affine(other) - self.affine) if _is_whole(other) else self._not_whole(other)

    def __neg__(self) -> Any:
        return Size(-self.affine, -self.high, -self.low)

    def __abs__(self) -> Any:
        return larger(self, -self)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float | Affine):
            self._refuse()
        if isinstance(other, Size):
            return size(_product(self.affine, other.affine))
        return size(self.affine * other) if _is_whole(other) else NotImplemented

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self, other) if _is_whole(other) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self) if _is_whole(other) else self._refuse()

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __truediv__(self, other: Any) -> Any:
        return self._refuse() if _is_whole(other) or isinstance(other, float) else NotImplemented

    __rtruediv__ = __truediv__

    def __ge__(self, other: Any) -> Any:
        return _at_least_zero(self - other) if _is_whole(other) else self._against(other, lambda n: n >= other)

    def __gt__(self, other: Any) -> Any:
        return _at_least_zero(self - other - 1) if _is_whole(other) else self._against(other, lambda n: n > other)

    def __le__(self, other: Any) -> Any:
        return _at_least_zero(other - self) if _is_whole(other) else self._against(other, lambda n: n <= other)

    def __lt__(self, other: Any) -> Any:
        return _at_least_zero(other - self - 1) if _is_whole(other) else self._against(other, lambda n: n < other)

    def _against(self, other: object, test: Callable[[int], bool]) -> Any:
        if not isinstance(other, float):
            return NotImplemented
        return test(self.low) if test(self.low) == test(self.high) else self._refuse()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.affine == other.affine

    def __hash__(self) -> int:
        return hash(self.affine)

    def _not_whole(self, other: object) -> Any:
        return self._refuse() if isinstance(other, float) else NotImplemented

    def _refuse(self) -> NoReturn:
        raise Undecided(self.affine)

    __index__ = __int__ = __float__ = _refuse

    def __repr__(self) -> str:
        text = str(self.affine).replace(Symbol.MARK, "")
        return (
            text
            if len(self.affine.terms) == 1 and self.affine.terms[0][1] == 1 > abs(self.affine.offset)
            else f"({text})"
        )


Monomial = tuple[Affine, ...]
"""Factors in a fixed order, of which the constant term has none."""


def _monomials(value: Affine) -> dict[Monomial, int]:
    def factors(atom: Atom) -> Monomial:
        return atom.parts if isinstance(atom, Derived) and not atom.is_quotient else (affine(atom),)

    return {factors(atom): c for atom, c in value.terms} | ({(): value.offset} if value.offset else {})


def _term(factors: Iterable[Affine], coefficient: int) -> Affine:
    ordered = tuple(sorted(factors, key=str))
    return (affine(Derived(ordered)) if len(ordered) > 1 else ordered[0] if ordered else affine(1)) * coefficient


def _product(left: Affine, right: Affine) -> Affine:
    return total(_term(a + b, c * d) for a, c in _monomials(left).items() for b, d in _monomials(right).items())


def factors_of(extent: int) -> list[int]:
    """A number and sizes whose product it is."""
    if not isinstance(extent, Size):
        return [extent]
    terms = _monomials(extent.affine)
    if len(terms) == 1:
        ((factors, coefficient),) = terms.items()
        first, *others = map(size, factors)
        return [abs(coefficient), first if coefficient > 0 else -first, *others]
    common = math.gcd(*terms.values())
    return [common, extent // common]


def _quotient(value: int, divisor: int) -> int:
    """The floor, in one form for all ways to write it: `(n - 1) // 2 + 1` and `-(-n // 2)` are `(n + 1) // 2`."""
    if isinstance(divisor, Size):
        # A Reshape's -1 gives `rows * width // (4 * rows)`, which is `width // 4`.
        number = math.gcd(*_monomials(divisor.affine).values())
        exact = _exact_quotient(affine(value), affine(divisor // number))
        return size(Derived((affine(value), divisor.affine), True)) if exact is None else size(exact) // number
    dividend = affine(value)
    if divisor < 0:
        return _quotient(-value, -divisor)
    whole, rest = dividend.separate(int(divisor))
    if rest.terms and rest.terms[0][1] < 0:
        return size(whole) - _quotient(size(divisor - 1 - rest), divisor)
    return size(whole + rest.offset // divisor + (rest - rest.offset // divisor * divisor) // int(divisor))


def _exact_quotient(value: Affine, divisor: Affine) -> Affine | None:
    """Long division of polynomials, or None if it leaves a remainder."""

    def leading(polynomial: Affine) -> tuple[Monomial, int]:
        return max(_monomials(polynomial).items(), key=lambda term: (len(term[0]), sorted(map(str, term[0]))))

    result, (factors, coefficient) = Affine(), leading(divisor)
    while value != Affine():
        own, c = leading(value)
        left = list(own)
        for factor in factors:
            if factor not in left:
                return None
            left.remove(factor)
        if c % coefficient:
            return None
        result += (part := _term(left, c // coefficient))
        value -= _product(part, divisor)
    return result


def same(first: int, second: int) -> Any:
    """Whether two extents have the same value: a bool, or a `Condition`."""
    difference = first - second
    if not isinstance(difference, Size):
        return difference == 0
    sign = 1 if difference.affine.terms[0][1] > 0 else -1
    return difference.low <= 0 <= difference.high and Condition(difference.affine * sign, is_equality=True)


def possibly(condition: bool | Condition) -> bool:
    return isinstance(condition, Condition) or condition


def surely(condition: bool | Condition) -> bool:
    return not isinstance(condition, Condition) and condition


def larger(first: int, second: int) -> int:
    return first if surely(first >= second) else second if surely(second >= first) else size(maximum(first, second))


def smaller(first: int, second: int) -> int:
    return first if surely(first <= second) else second if surely(second <= first) else size(minimum(first, second))


def whole(number: Any) -> int:
    """`int(number)`, which lets a size through."""
    return number if isinstance(number, Size) else int(number)


def bound(extent: int) -> int:
    """The most that it can be, for which memory is laid out."""
    return max(extent.high, 0) if isinstance(extent, Size) else extent


def largest_shape(shape: Shape) -> Shape:
    return tuple(map(bound, shape))


_assumed: ContextVar[Mapping[str, int]] = ContextVar("assumed_sizes")


@contextlib.contextmanager
def assuming(sizes: Mapping[str, int]) -> Iterator[None]:
    """Makes these the typical sizes, so that a cost can be predicted for them."""
    token = _assumed.set(sizes)
    try:
        yield
    finally:
        _assumed.reset(token)


def typical_value(value: Affine) -> int:
    assumed = _assumed.get({})
    return int(evaluate(value, {x: assumed.get(x, x.typical) for x in dimensions_of([value])}))


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())


def typical(extent: int) -> int:
    """What it is at the sizes for which schedules are chosen."""
    if not isinstance(extent, Size):
        return extent
    return max(typical_value(extent.affine), 1)


def usual(extent: int | Symbol) -> int:
    """What it is at the typical sizes, or, for those whose typical size is the largest, well within their ranges."""
    value = affine(extent)
    sizes = {x: x.typical if x.typical < x.high else math.isqrt(max(x.low, 1) * x.high) for x in dimensions_of([value])}
    return max(int(evaluate(value, dict[str, int](sizes.items()))), 1)


def is_fixed(shape: Iterable[int]) -> bool:
    return not any(isinstance(extent, Size) for extent in shape)


def fixed_part(shape: Shape) -> Shape:
    """With an extent of one for each run-time size. No constant varies along such an axis."""
    return tuple(1 if isinstance(extent, Size) else extent for extent in shape)


def open_shape(shape: Shape) -> tuple[int | None, ...]:
    """With None for each run-time size."""
    return tuple(None if isinstance(extent, Size) else extent for extent in shape)


def sizes_in(item: object) -> Iterator[Size]:
    """Those in a shape, or in the fields of an operation."""
    if isinstance(item, Size):
        yield item
    elif isinstance(item, tuple):
        yield from (found for part in item for found in sizes_in(part))
    elif getattr(item, "holds_sizes", False) and is_dataclass(item):
        yield from (found for field in fields(item) for found in sizes_in(getattr(item, field.name)))


def with_values(item: T, values: Mapping[str, int]) -> T:
    """As `at_sizes`, for some of the dimensions. The others stay."""

    def atom_value(atom: Atom) -> int:
        match atom:
            case Derived():
                parts = list(map(value_of, atom.parts))
                return parts[0] // larger(parts[1], 1) if atom.is_quotient else math.prod(parts)
            case str():
                return values[atom] if atom in values else size(affine(atom))
            case FloorDiv(value, divisor) | Mod(value, divisor):
                return value_of(value) // divisor if isinstance(atom, FloorDiv) else value_of(value) % divisor
        return functools.reduce(smaller if isinstance(atom, Min) else larger, map(value_of, atom.values))

    def value_of(value: Affine) -> int:
        return sum((atom_value(atom) * c for atom, c in value.terms), value.offset)

    return _map_sizes(item, value_of)


def at_sizes(item: T, values: Mapping[str, int]) -> T:
    """An extent, a shape or an operation, for these values of the dimensions."""
    return _map_sizes(item, lambda value: int(evaluate(value, values)))


def _map_sizes(item: T, change: Callable[[Affine], int]) -> T:
    result: Any = item
    if isinstance(item, Size):
        result = change(item.affine)
    elif any(sizes_in(item)):
        if isinstance(item, tuple):
            result = tuple(_map_sizes(part, change) for part in item)
        else:
            result = replace(result, **{x.name: _map_sizes(getattr(item, x.name), change) for x in fields(result)})
    return result  # type: ignore[no-any-return]
