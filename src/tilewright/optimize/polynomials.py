"""Float expressions as sums of products, so that a pattern is recognized however an exporter spelled it.

    (x - m) / sqrt(v)      and      x * (1 / sqrt(v)) - m * pow(v, -0.5)

both expand to `x * v^-0.5 - m * v^-0.5`. This is the algebra of real numbers: it decides what an expression means,
and is never used to rewrite one that was not recognized.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable

from tilewright.core.dtypes import DType, Shape
from tilewright.core.scalar import Apply, Const, Expr, apply, children, walk
from tilewright.graph.nodes import Node, Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Reshape
from tilewright.optimize.expressions import MAX_EXPRESSION_SIZE, Operands, keeps_precision, map_operands, size
from tilewright.optimize.rewriter import Rewriter

Monomial = frozenset[tuple[Expr, float]]
"""Factors with their powers. A factor is whatever is no sum or product: an operand, a function, a root's argument."""
Polynomial = dict[Monomial, float]

ONE: Monomial = frozenset()
_MAX_TERMS = 16


def monomial(*factors: Expr) -> Monomial:
    return _times(*(frozenset({(factor, 1.0)}) for factor in factors))


def power(factor: Expr, exponent: float) -> Monomial:
    return frozenset({(factor, exponent)})


def expand(expr: Expr, whole: Container[Expr] = ()) -> Polynomial:
    """`expr` multiplied out, except for the parts that are in `whole`."""
    if expr in whole or not expr.dtype.is_float:
        return {power(expr, 1): 1.0}
    match expr:
        case Const(value):
            return {ONE: float(value)}
        case Apply("neg", (value,)):
            return _product({ONE: -1.0}, expand(value, whole))
        case Apply("add" | "sub" as function, (left, right)):
            sign = 1 if function == "add" else -1
            return _sum([*expand(left, whole).items(), *((m, sign * c) for m, c in expand(right, whole).items())])
        case Apply("mul", (left, right)):
            result = _product(expand(left, whole), expand(right, whole))
        case Apply("div", (left, right)):
            result = _product(expand(left, whole), _raised(right, -1, whole))
        case Apply("sqrt", (value,)):
            return {power(value, 0.5): 1.0}
        case Apply("pow", (value, Const(exponent))):
            result = _raised(value, exponent, whole)
        case _:
            return {power(expr, 1): 1.0}
    return result if len(result) <= _MAX_TERMS else {power(expr, 1): 1.0}


def is_close(found: Polynomial, wanted: Polynomial, dtype: DType) -> bool:
    """Whether they are equal but for the rounding of constants: to 7 digits as in source code, or 15 in float64."""
    tolerance = 1e-14 if dtype is DType.F64 else 1e-6
    return found.keys() == wanted.keys() and all(math.isclose(found[m], wanted[m], rel_tol=tolerance) for m in wanted)


def divide(terms: Polynomial, divisor: Monomial) -> tuple[Polynomial, Polynomial]:
    """The quotient of the terms that hold `divisor`, and the other terms."""
    quotient = {term - divisor: c for term, c in terms.items() if divisor <= term}
    return quotient, {term: c for term, c in terms.items() if not divisor <= term}


def factors(terms: Polynomial) -> list[Expr]:
    """In an order that is the same in every run."""
    return sorted({factor for term in terms for factor, _ in term}, key=str)


def to_expression(terms: Polynomial, dtype: DType) -> Expr | None:
    """None if a factor has a power other than one, or if `dtype` cannot hold a coefficient."""
    parts: list[Expr] = []
    for term, coefficient in terms.items():
        if any(exponent != 1 for _, exponent in term) or not keeps_precision(coefficient, dtype):
            return None
        number = [Const(coefficient, dtype)] if coefficient != 1 or not term else []
        parts.append(functools.reduce(operator.mul, [*factors({term: 1}), *number]))
    return sum(parts[1:], parts[0]) if parts else Const(0, dtype)


def unrelated(expr: Expr, operands: Container[Expr]) -> set[Expr]:
    """The parts of `expr` that hold none of `operands`. Multiplying them out could only lose precision."""
    return {part for part in walk(expr) if children(part) and not any(leaf in operands for leaf in walk(part))}


def spell_out(rewriter: Rewriter, value: Value, operands: Operands, enters: Callable[[Value], bool]) -> Expr:
    """`value` as one expression, looking through the elementwise nodes behind it that `enters` accepts.

    It also looks through axes of one that are dropped and put back, as after a reduction that does not keep its axes.
    """
    budget = MAX_EXPRESSION_SIZE

    def spelled(current: Value, shape: Shape) -> Expr | None:
        """`shape` is how `current` broadcasts within `value`. None if its own shape would broadcast otherwise."""
        nonlocal budget
        node, fits = rewriter.producer(current), _trimmed(current.shape) == _trimmed(shape)
        found = None
        match node:
            case Node(Elementwise(expr), inputs) if budget > 0 and enters(current):
                budget -= size(expr)
                if fits or all(x.shape == current.shape for x in inputs):
                    parts = [spelled(x, x.shape if fits else shape) for x in inputs]
                    if len(known := list(filter(None, parts))) == len(parts):
                        found = map_operands(expr, known.__getitem__)
            case Node(Reshape(), (source,)) if budget > 0 and _only_moves_units(source, current) and enters(current):
                budget -= 1
                found = spelled(source, shape)
        return found or (operands(current) if fits else None)

    return spelled(value, value.shape) or operands(value)


def _only_moves_units(source: Value, result: Value) -> bool:
    return [n for n in source.shape if n != 1] == [n for n in result.shape if n != 1]


def _trimmed(shape: Shape) -> Shape:
    return tuple(itertools.dropwhile(lambda extent: extent == 1, shape))


def _raised(base: Expr, exponent: float, whole: Container[Expr]) -> Polynomial:
    terms = expand(base, whole)
    if exponent in (2, 3):
        square = _product(terms, terms)
        return square if exponent == 2 else _product(square, terms)
    if exponent == -1 and len(terms) == 1 and all(terms.values()):
        return {frozenset((factor, -p) for factor, p in term): 1 / c for term, c in terms.items()}
    if exponent in (-1, -0.5, 0.5):
        return {power(base, exponent): 1.0}
    return {power(apply("pow", base, exponent), 1): 1.0}


def _times(*terms: Monomial) -> Monomial:
    powers: dict[Expr, float] = {}
    for term in terms:
        for factor, exponent in term:
            powers[factor] = powers.get(factor, 0) + exponent
    # A power of zero stays, and so does a coefficient of zero: x / x is not 1, and must not match what 1 would.
    return frozenset(powers.items())


def _sum(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
    result: Polynomial = {}
    for term, coefficient in terms:
        result[term] = result.get(term, 0) + coefficient
    return result


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    return _sum((_times(m, n), a * b) for m, a in left.items() for n, b in right.items())
