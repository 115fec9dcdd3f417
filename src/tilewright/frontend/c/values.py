"""The value of a C expression: how to compute it, and for an integer also the polynomial that it equals."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, Atom, Max, Min, affine, atom_variables, linear, maximum, minimum
from tilewright.core.dtypes import DType, Number
from tilewright.core.scalar import Apply, Const, Expr, Holds, Position

MAX_INDEX = 1 << 30
"""A larger constant is never a part of a bound or a subscript."""
_MOST_TERMS = 64

Monomial = tuple[Atom, ...]


@dataclass(frozen=True, slots=True)
class Polynomial:
    """A sum of products of loop variables and sizes, such as the subscript `i * n + j`."""

    terms: tuple[tuple[Monomial, int], ...] = ()

    @staticmethod
    def of(value: Affine | int) -> Polynomial:
        value = affine(value)
        return Polynomial.gather([*(((atom,), c) for atom, c in value.terms), ((), value.offset)])

    @staticmethod
    def gather(terms: Iterable[tuple[Iterable[Atom], int]]) -> Polynomial:
        found: dict[Monomial, int] = {}
        for factors, c in terms:
            monomial = tuple(sorted(factors, key=str))
            found[monomial] = found.get(monomial, 0) + c
        return Polynomial(tuple(sorted((term for term in found.items() if term[1]), key=str)))

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial.gather(self.terms + other.terms)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + other * Polynomial.of(-1)

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial.gather((a + b, c * d) for a, c in self.terms for b, d in other.terms)

    @property
    def affine(self) -> Affine | None:
        if any(len(monomial) > 1 for monomial, _ in self.terms):
            return None
        return linear(((monomial[0], c) for monomial, c in self.terms if monomial), dict(self.terms).get((), 0))

    @property
    def constant(self) -> int | None:
        return None if any(monomial for monomial, _ in self.terms) else dict(self.terms).get((), 0)

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(name for monomial, _ in self.terms for atom in monomial for name in atom_variables(atom))

    @property
    def expr(self) -> Expr:
        def term(monomial: Monomial, c: int) -> Expr:
            factors = [*(Position(affine(atom)) for atom in monomial), *([Const(c, DType.I64)] if c != 1 else [])]
            return functools.reduce(operator.mul, factors or [Const(1, DType.I64)])

        return functools.reduce(operator.add, [term(*x) for x in self.terms] or [Const(0, DType.I64)])


@dataclass(frozen=True, slots=True)
class Value:
    expr: Expr
    index: Polynomial | None = None
    needs: tuple[Polynomial, ...] = ()
    """What must be at least zero for `index` to equal the value: C wraps unsigned numbers, and truncates quotients."""

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def affine(self) -> Affine | None:
        return self.index.affine if self.index is not None else None


def constant(number: Number, dtype: DType) -> Value:
    is_index = dtype.is_integer and abs(number) <= MAX_INDEX
    return Value(Const(number, dtype), Polynomial.of(int(number)) if is_index else None)


def indexed(expr: Expr, index: Polynomial | None, *needs: Polynomial) -> Value:
    """A result, which is folded if its operands are constants."""
    if scalar.children(expr) and all(isinstance(x, Const) for x in scalar.children(expr)) and not expr.dtype.is_float:
        return constant(scalar.evaluate(expr, lambda leaf: None).item(), expr.dtype)
    if isinstance(expr, Const):
        return constant(expr.value, expr.dtype)
    if index is None or len(index.terms) > _MOST_TERMS or any(abs(c) > MAX_INDEX for _, c in index.terms):
        return Value(expr)
    if expr.dtype.kind == "u" and any(c < 0 for _, c in index.terms):
        needs = (*needs, index)
    return Value(expr, index, tuple(dict.fromkeys(needs)))


def converted(value: Value, dtype: DType) -> Value:
    if value.dtype is dtype:
        return value
    if value.index is None or not dtype.is_integer:
        return indexed(scalar.cast(value.expr, dtype), None)
    needs = list(value.needs)
    if dtype.size < 4:
        needs += [value.index - Polynomial.of(int(dtype.lowest)), Polynomial.of(int(dtype.highest)) - value.index]
    elif dtype.kind == "u" and value.dtype.is_signed:
        needs.append(value.index)
    return indexed(scalar.cast(value.expr, dtype), value.index, *needs)


def plus(first: Value, second: Value, sign: int = 1) -> Value:
    """The sum or difference of two offsets of a pointer."""
    if first.index == Polynomial() and sign > 0:
        return second
    a, b = (
        x.index.expr if x.index is not None and not x.needs else scalar.cast(x.expr, DType.I64) for x in (first, second)
    )
    if first.index is None or second.index is None:
        return Value(a + b if sign > 0 else a - b)
    index = first.index + second.index * Polynomial.of(sign)
    return Value(a + b if sign > 0 else a - b, index, first.needs + second.needs)


def chosen(condition: Expr, then: Value, otherwise: Value) -> Value:
    """`condition ? then : otherwise`, as a minimum or a maximum wherever that has the same bits."""
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    result = scalar.select(condition, then.expr, otherwise.expr)
    match condition:
        case Holds((test,)) if (a := then.affine) is not None and (b := otherwise.affine) is not None:
            for gap, pick in ((a - b, maximum), (b - a, minimum)):
                if (test - gap).constant in (0, -1):
                    return Value(result, Polynomial.of(pick(a, b)), then.needs + otherwise.needs)
            # `v < low ? low : min(v, high)` is a clamp wherever `low <= high`.
            for limit, rest, holding in ((a, b, test), (b, a, -test - 1)):
                for kind, sign, pick in ((Min, 1, maximum), (Max, -1, minimum)):
                    values = next((x.values for x, _ in rest.terms if isinstance(x, kind) and affine(x) == rest), ())
                    if own := [x for x in values if (holding - (limit - x) * sign).constant in (0, -1)]:
                        gaps = (Polynomial.of((x - limit) * sign) for x in values if x not in own)
                        return Value(result, Polynomial.of(pick(limit, rest)), (*then.needs, *otherwise.needs, *gaps))
        case Apply("lt" | "le" | "gt" | "ge" as name, operands) if {then.expr, otherwise.expr} == set(operands):
            is_least = (name[0] == "l") == (operands[0] == then.expr)
            if then.dtype.is_integer:
                return Value(scalar.apply("min" if is_least else "max", *operands))
            if name[1] == "t":
                return Value(scalar.apply("lesser" if is_least else "greater", otherwise.expr, then.expr))
    return replace(then, expr=result) if then.index == otherwise.index and not otherwise.needs else Value(result)
