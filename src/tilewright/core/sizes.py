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

from tilewright.core.affine import Affine, Atom, FloorDiv, Min, Mod, Symbol, Symbolic, affine, linear, maximum, minimum
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Shape
from tilewright.core.intervals import simplify
from tilewright.core.polynomials import exact_quotient, monomials, product
from tilewright.core.symbols import Derived as Derived
from tilewright.core.symbols import Dimension as Dimension
from tilewright.core.symbols import dimensions_of as dimensions_of
from tilewright.core.symbols import evaluate, extremes
from tilewright.core.symbols import symbols_of as symbols_of

T = TypeVar("T")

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


def size(value: Affine | Symbol | int) -> int:
    """The extent for an expression over symbols."""
    expression = simplify(affine(value), {})
    low, high = extremes(expression)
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
        """Like `holds`, but the values may be arrays."""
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
            return size(product(self.affine, other.affine))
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
        return text if self.affine == affine(self.affine.terms[0][0]) else f"({text})"


def factors_of(extent: int) -> list[int]:
    """A number and sizes whose product it is."""
    if not isinstance(extent, Size):
        return [extent]
    terms = monomials(extent.affine)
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
        number = math.gcd(*monomials(divisor.affine).values())
        exact = exact_quotient(affine(value), affine(divisor // number))
        return size(Derived((affine(value), divisor.affine), True)) if exact is None else size(exact) // number
    dividend = affine(value)
    if divisor < 0:
        return _quotient(-value, -divisor)
    whole, rest = dividend.separate(int(divisor))
    if rest.terms and rest.terms[0][1] < 0:
        return size(whole) - _quotient(size(divisor - 1 - rest), divisor)
    return size(whole + rest.offset // divisor + (rest - rest.offset // divisor * divisor) // int(divisor))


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
    """The largest value of the extent, for which memory is laid out."""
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
    """The extent at the sizes for which schedules are chosen."""
    if not isinstance(extent, Size):
        return extent
    return max(typical_value(extent.affine), 1)


def usual(extent: int | Symbol) -> int:
    """Like `typical`, but a dimension whose typical size is its largest gets the geometric mean of its range."""
    value = affine(extent)
    sizes = {x: x.typical if x.typical < x.high else math.isqrt(max(x.low, 1) * x.high) for x in dimensions_of([value])}
    return max(int(evaluate(value, dict[str, int](sizes.items()))), 1)


def is_fixed(shape: Iterable[int]) -> bool:
    return not any(isinstance(extent, Size) for extent in shape)


def fixed_part(shape: Shape) -> Shape:
    """The shape with an extent of one for each run-time size. No constant varies along such an axis."""
    return tuple(1 if isinstance(extent, Size) else extent for extent in shape)


def open_shape(shape: Shape) -> tuple[int | None, ...]:
    """The shape with None for each run-time size."""
    return tuple(None if isinstance(extent, Size) else extent for extent in shape)


def sizes_in(item: object) -> Iterator[Size]:
    """The run-time sizes in a shape, or in the fields of an operation."""
    if isinstance(item, Size):
        yield item
    elif isinstance(item, tuple):
        yield from (found for part in item for found in sizes_in(part))
    elif getattr(item, "holds_sizes", False) and is_dataclass(item):
        yield from (found for field in fields(item) for found in sizes_in(getattr(item, field.name)))


def with_values(item: T, values: Mapping[str, int]) -> T:
    """Like `at_sizes`, but the dimensions that have no value stay symbolic."""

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
