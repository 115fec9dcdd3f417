"""Products and exact quotients of affine expressions over run-time sizes. Each monomial is a `Derived` symbol.

(rows + 1) * width   is   (rows * width) + width
"""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.core.affine import Affine, Atom, affine, total
from tilewright.core.symbols import Derived

Monomial = tuple[Affine, ...]
"""Factors in a fixed order, of which the constant term has none."""


def monomials(value: Affine) -> dict[Monomial, int]:
    def factors(atom: Atom) -> Monomial:
        return atom.parts if isinstance(atom, Derived) and not atom.is_quotient else (affine(atom),)

    return {factors(atom): c for atom, c in value.terms} | ({(): value.offset} if value.offset else {})


def _term(factors: Iterable[Affine], coefficient: int) -> Affine:
    ordered = tuple(sorted(factors, key=str))
    return (affine(Derived(ordered)) if len(ordered) > 1 else ordered[0] if ordered else affine(1)) * coefficient


def product(left: Affine, right: Affine) -> Affine:
    return total(_term(a + b, c * d) for a, c in monomials(left).items() for b, d in monomials(right).items())


def exact_quotient(value: Affine, divisor: Affine) -> Affine | None:
    """Long division of polynomials, or None if it leaves a remainder."""

    def leading(polynomial: Affine) -> tuple[Monomial, int]:
        return max(monomials(polynomial).items(), key=lambda term: (len(term[0]), sorted(map(str, term[0]))))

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
        value -= product(part, divisor)
    return result
