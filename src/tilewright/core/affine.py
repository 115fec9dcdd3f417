"""Quasi-affine integer expressions: subscripts, loop bounds and guards.

An `Affine` is a canonical sum of atoms with integer coefficients, so equal sums compare equal. Division floors and
the remainder is never negative, as in Python.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np


class Symbol(str):
    """The name of a run-time size, which carries its range. No loop or buffer can have the same name."""

    MARK = "$"
    label: str
    """What people and the generated code call it."""
    low: int
    high: int
    typical: int

    def __new__(cls, name: str, label: str, low: int, high: int, typical: int) -> Self:
        self = super().__new__(cls, cls.MARK + name)
        self.label, self.low, self.high, self.typical = label, low, high, typical
        return self


class Symbolic:
    """A number that is an expression over symbols, and can be a term of an `Affine`."""

    affine: Affine


@dataclass(frozen=True, slots=True)
class FloorDiv:
    value: Affine
    divisor: int
    """It may be a run-time size, as it may in `Mod`. The atom is then never simplified."""

    def __str__(self) -> str:
        return f"({_operand(self.value)} // {self.divisor})"


@dataclass(frozen=True, slots=True)
class Mod:
    value: Affine
    divisor: int

    def __str__(self) -> str:
        return f"({_operand(self.value)} % {self.divisor})"


@dataclass(frozen=True, slots=True)
class Min:
    values: tuple[Affine, ...]

    def __str__(self) -> str:
        return f"min({', '.join(map(str, self.values))})"


@dataclass(frozen=True, slots=True)
class Max:
    values: tuple[Affine, ...]

    def __str__(self) -> str:
        return f"max({', '.join(map(str, self.values))})"


Atom = str | FloorDiv | Mod | Min | Max


@dataclass(slots=True)
class Affine:
    """`sum(coefficient * atom) + offset`. Build one with `var`, `affine` and the operators.

    It never changes. It is not declared frozen, because a compile makes millions and that would double their cost.
    """

    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0
    _hash: int | None = field(default=None, init=False)
    _variables: frozenset[str] | None = field(default=None, init=False)
    _text: str | None = field(default=None, init=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self.offset == other.offset and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.terms, self.offset))
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out what is cached, since a hash differs from process to process."""
        return Affine, (self.terms, self.offset)

    def __add__(self, other: Affine | int) -> Affine:
        if not isinstance(other, Affine):
            return self + other.affine if isinstance(other, Symbolic) else Affine(self.terms, self.offset + int(other))
        if not (self.terms and other.terms):
            return Affine(self.terms or other.terms, self.offset + other.offset)
        return linear(self.terms + other.terms, self.offset + other.offset)

    __radd__ = __add__

    def __neg__(self) -> Affine:
        return self * -1

    def __sub__(self, other: Affine | int) -> Affine:
        if isinstance(other, Affine) and not other.terms:
            return Affine(self.terms, self.offset - other.offset)
        return self + -other

    def __rsub__(self, other: int) -> Affine:
        return -self + other

    def __mul__(self, factor: int) -> Affine:
        if factor == 1:
            return self
        if (factor := int(factor)) > 0:
            return Affine(tuple([(atom, c * factor) for atom, c in self.terms]), self.offset * factor)
        return linear(((atom, c * factor) for atom, c in self.terms), self.offset * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Affine:
        if isinstance(divisor, Symbolic):
            return self if self == Affine() else affine(FloorDiv(self, divisor))
        whole, rest = self.separate(divisor)
        if not rest.terms:
            return whole + rest.offset // divisor
        for kind in (Min, Max):
            if parts := _distributed(rest, kind):
                return whole + _extreme(kind, (part // divisor for part in parts))
        match rest.terms:
            case ((FloorDiv(value, inner), 1),):
                return whole + (value + rest.offset * inner) // (inner * divisor)
        return whole + affine(FloorDiv(rest, divisor))

    def __mod__(self, divisor: int) -> Affine:
        if isinstance(divisor, Symbolic):
            return self if self == Affine() else affine(Mod(self, divisor))
        _, rest = self.separate(divisor)
        if not rest.terms:
            return affine(rest.offset % divisor)
        match rest.terms:
            case ((Mod(value, inner), 1),) if inner % divisor == 0:
                return (value + rest.offset) % divisor
        return affine(Mod(rest, divisor))

    def ceil_div(self, divisor: int) -> Affine:
        return (self + (divisor - 1)) // divisor

    def separate(self, divisor: int) -> tuple[Affine, Affine]:
        """`(whole, rest)` such that this is `whole * divisor + rest`, where `whole` takes the terms that divide."""
        if divisor <= 0:
            raise ValueError(f"an index is divided by {divisor}, which is not positive")
        carried = self.offset // divisor if self.offset % divisor == 0 else 0
        whole = linear(((atom, c // divisor) for atom, c in self.terms if c % divisor == 0), carried)
        rest = Affine(tuple(term for term in self.terms if term[1] % divisor), self.offset - carried * divisor)
        return whole, rest

    @property
    def constant(self) -> int | None:
        return None if self.terms else self.offset

    @property
    def variable(self) -> str | None:
        """The name, if this is exactly one variable."""
        match self.terms:
            case ((str(name), 1),) if not self.offset:
                return name
        return None

    @property
    def variables(self) -> frozenset[str]:
        if self._variables is None:
            names: list[str] = []
            for atom, _ in self.terms:
                names += (atom,) if isinstance(atom, str) else atom_variables(atom)
            self._variables = frozenset(names)
        return self._variables

    def coefficient(self, name: str) -> int | None:
        """How much this changes when `name` grows by one, or None if that is not constant."""
        found = 0
        for atom, c in self.terms:
            if atom == name:
                found = c
            elif not isinstance(atom, str) and name in atom_variables(atom):
                return None
        return found

    def map_atoms(self, change: Callable[[Atom, int], Affine]) -> Affine:
        """Replaces each atom by what `change` gives for it and its coefficient. The coefficients stay."""
        terms, offset = [], self.offset
        for atom, c in self.terms:
            value = change(atom, c)
            offset += c * value.offset
            for inner, factor in value.terms:
                terms.append((inner, c * factor))
        return linear(terms, offset)

    def substitute(self, values: Mapping[str, Affine]) -> Affine:
        return self if self.variables.isdisjoint(values) else self.map_atoms(lambda atom, _: _substitute(atom, values))

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value for integers, or for arrays of them."""
        result: Any = self.offset
        for atom, c in self.terms:
            result = result + c * (values[atom] if isinstance(atom, str) else _evaluate(atom, values))
        return result

    def __str__(self) -> str:
        if self._text is None:
            self._text = format_sum([(str(atom), c) for atom, c in self.terms], self.offset)
        return self._text

    def __repr__(self) -> str:
        return f"Affine({self})"


def var(name: str) -> Affine:
    return Affine(((name, 1),))


def affine(value: Affine | Atom | int) -> Affine:
    if isinstance(value, Affine):
        return value
    if isinstance(value, Symbolic):
        return value.affine
    return Affine(((value, 1),)) if isinstance(value, Atom) else Affine((), int(value))


def linear(terms: Iterable[tuple[Atom, int]], offset: int = 0) -> Affine:
    """The canonical sum: like terms gathered, positive before negative, and large strides first."""
    gathered: dict[Atom, int] = {}
    for atom, c in terms:
        gathered[atom] = gathered.get(atom, 0) + c
    kept = [term for term in gathered.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (term[1] < 0, -abs(term[1]), str(term[0])))
    return Affine(tuple(kept), offset)


def total(values: Iterable[Affine]) -> Affine:
    parts = list(values)
    return linear([term for part in parts for term in part.terms], sum([part.offset for part in parts]))


def range_length(start: Affine, stop: Affine, step: int) -> Affine:
    """`len(range(start, stop, step))`, except that it may be negative for an empty range."""
    distance = stop - start if step > 0 else start - stop
    return distance if abs(step) == 1 else distance.ceil_div(abs(step))


def minimum(*values: Affine | int) -> Affine:
    return _extreme(Min, values)


def maximum(*values: Affine | int) -> Affine:
    return _extreme(Max, values)


def _extreme(kind: type[Min] | type[Max], values: Iterable[Affine | int]) -> Affine:
    pick = min if kind is Min else max
    offsets: dict[tuple[tuple[Atom, int], ...], int] = {}
    pending = [affine(value) for value in values]
    while pending:
        value = pending.pop()
        if parts := _distributed(value, kind):
            pending += parts
        else:
            offsets[value.terms] = pick(offsets.get(value.terms, value.offset), value.offset)
    kept = sorted((Affine(*item) for item in offsets.items()), key=lambda value: (len(value.terms), str(value)))
    return kept[0] if len(kept) == 1 else affine(kind(tuple(kept)))


def _distributed(value: Affine, kind: type[Min] | type[Max]) -> list[Affine]:
    """If `value` is `rest + min(a, b)`, then `rest + a` and `rest + b`; likewise for `max`."""
    for position, (atom, c) in enumerate(value.terms):
        if isinstance(atom, Min | Max) and isinstance(atom, kind) == (c > 0):
            rest = Affine(value.terms[:position] + value.terms[position + 1 :], value.offset)
            return [rest + part * c for part in atom.values]
    return []


def atom_variables(atom: Atom) -> frozenset[str]:
    if isinstance(atom, str):
        return frozenset((atom,))
    if isinstance(atom, FloorDiv | Mod):
        return (
            atom.value.variables | atom.divisor.affine.variables
            if isinstance(atom.divisor, Symbolic)
            else atom.value.variables
        )
    return frozenset().union(*(value.variables for value in atom.values))


def _substitute(atom: Atom, values: Mapping[str, Affine]) -> Affine:
    match atom:
        case str():
            return values[atom] if atom in values else var(atom)
        case FloorDiv(value, divisor):
            return value.substitute(values) // divisor
        case Mod(value, divisor):
            return value.substitute(values) % divisor
        case Min(parts) | Max(parts):
            return _extreme(type(atom), (part.substitute(values) for part in parts))


def _evaluate(atom: FloorDiv | Mod | Min | Max, values: Mapping[str, Any]) -> Any:
    match atom:
        case FloorDiv(value, Symbolic() as size) | Mod(value, Symbolic() as size):
            return divmod(value.evaluate(values), np.maximum(size.affine.evaluate(values), 1))[isinstance(atom, Mod)]
        case FloorDiv(value, divisor):
            return value.evaluate(values) // divisor
        case Mod(value, divisor):
            return value.evaluate(values) % divisor
        case Min(parts) | Max(parts):
            results = [part.evaluate(values) for part in parts]
            if all(isinstance(result, int) for result in results):
                return min(results) if isinstance(atom, Min) else max(results)
            return functools.reduce(np.minimum if isinstance(atom, Min) else np.maximum, results)


def _operand(value: Affine) -> str:
    return value.variable or f"({value})"


def format_sum(terms: list[tuple[str, int]], offset: int) -> str:
    """Writes `3 * a - b + 1`, which reads the same in Python and in C++."""
    parts = [(text if abs(c) == 1 else f"{abs(c)} * {text}", c < 0) for text, c in terms]
    if offset > 0 and parts and parts[0][1]:
        parts.insert(0, (str(offset), False))
    elif offset or not parts:
        parts.append((str(abs(offset)), offset < 0))
    head = ("-" if parts[0][1] else "") + parts[0][0]
    return head + "".join(f" {'-' if negative else '+'} {text}" for text, negative in parts[1:])
