"""Bounds of affine expressions, and the simplifications that the bounds allow.

(16 * ko + ki) // 16   with 0 <= ki <= 15   becomes   ko
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from tilewright.core.affine import (
    Affine,
    Atom,
    FloorDiv,
    Max,
    Min,
    Mod,
    Symbol,
    Symbolic,
    affine,
    maximum,
    minimum,
    var,
)

Interval = tuple[int, int]
"""The least and the greatest value, both included."""
Ranges = Mapping[str, Interval]

UNBOUNDED = 1 << 100
"""Stands for infinity. It stays beyond every real index after any division that an index can hold."""


def interval(value: Affine, ranges: Ranges) -> Interval:
    """Bounds on `value`. They hold always, and are exact when no variable appears twice."""
    low = high = value.offset
    for position, (atom, c) in enumerate(value.terms):
        if isinstance(atom, (Min, Max)):
            # Taking the other terms inside lets them cancel, as in `8 * i + min(8, n - 8 * i)`.
            rest = Affine(value.terms[:position] + value.terms[position + 1 :], value.offset)
            lows, highs = zip(*(interval(rest + part * c, ranges) for part in atom.values), strict=True)
            pick = min if isinstance(atom, Min) == (c > 0) else max
            return pick(lows), pick(highs)
        least, greatest = _atom_interval(atom, ranges)
        low += c * (least if c > 0 else greatest)
        high += c * (greatest if c > 0 else least)
    return low, high


def _atom_interval(atom: str | FloorDiv | Mod, ranges: Ranges) -> Interval:
    if isinstance(atom, str):
        return ranges.get(atom) or ((atom.low, atom.high) if isinstance(atom, Symbol) else (-UNBOUNDED, UNBOUNDED))
    low, high = interval(atom.value, ranges)
    if isinstance(atom.divisor, Symbolic):
        least, most = (max(end, 1) for end in interval(atom.divisor.affine, ranges))
        quotients = [end // divisor for end in (low, high) for divisor in (least, most)]
        return (min(quotients), max(quotients)) if isinstance(atom, FloorDiv) else (0, most - 1)
    if isinstance(atom, FloorDiv):
        return low // atom.divisor, high // atom.divisor
    if low // atom.divisor == high // atom.divisor:
        return low % atom.divisor, high % atom.divisor
    return 0, atom.divisor - 1


def simplify(value: Affine, ranges: Ranges) -> Affine:
    """An expression that equals `value` wherever the variables are within `ranges`."""
    for atom, _ in value.terms:
        if not isinstance(atom, str) or _is_fixed(atom, ranges):
            # Symbols of different models may have one name, so each is told apart by its identity.
            known = tuple([(x, ranges.get(x), isinstance(x, Symbol) and id(x)) for x in value.variables])
            return _simplified(value, known)
    return value


@functools.lru_cache(maxsize=1 << 14)
def _simplified(value: Affine, known: tuple[tuple[str, Interval | None, int], ...]) -> Affine:
    ranges = {name: ends for name, ends, _ in known if ends is not None}
    result = _recombine(value.map_atoms(lambda atom, _: _simplify_atom(atom, ranges)))
    if divisions(result) < 2:
        return result
    # Digits that were simplified apart no longer look alike, but cancel once all are written as quotients.
    return min(result, _without_remainders(result), key=divisions)


def divisions(value: Affine) -> int:
    """How many divisions and remainders it takes."""
    return sum([1 + divisions(atom.value) for atom, _ in value.terms if isinstance(atom, (FloorDiv, Mod))])


def _without_remainders(value: Affine) -> Affine:
    def rewritten(atom: Atom, _: int) -> Affine:
        if not isinstance(atom, FloorDiv | Mod) or isinstance(atom.divisor, Symbolic):
            return affine(atom)
        inner = _without_remainders(atom.value)
        return inner // atom.divisor if isinstance(atom, FloorDiv) else inner - inner // atom.divisor * atom.divisor

    return value.map_atoms(rewritten)


def _is_fixed(name: str, ranges: Ranges) -> bool:
    return name in ranges and ranges[name][0] == ranges[name][1]


def _simplify_atom(atom: Atom, ranges: Ranges) -> Affine:
    match atom:
        case str():
            return affine(ranges[atom][0]) if _is_fixed(atom, ranges) else var(atom)
        case FloorDiv(value, divisor):
            return _divide(simplify(value, ranges), divisor, ranges)[0]
        case Mod(value, divisor):
            return _divide(simplify(value, ranges), divisor, ranges)[1]
        case Min(values) | Max(values):
            sign = 1 if isinstance(atom, Min) else -1
            kept = [simplify(value, ranges) for value in values]
            for candidate in list(kept):
                others = list(kept)
                others.remove(candidate)
                if any(interval((candidate - other) * sign, ranges)[0] >= 0 for other in others):
                    kept = others
            return minimum(*kept) if isinstance(atom, Min) else maximum(*kept)


def _divide(value: Affine, divisor: int, ranges: Ranges) -> tuple[Affine, Affine]:
    """The quotient and the remainder."""
    if isinstance(divisor, Symbolic):
        return value // divisor, value % divisor
    whole, rest = value.separate(divisor)
    low, high = interval(rest, ranges)
    if low // divisor == high // divisor:
        return whole + low // divisor, rest - low // divisor * divisor
    # Digits below a common factor cannot carry: (8 * a + b) // 32 is a // 4 when b < 8.
    for factor in sorted({math.gcd(c, divisor) for _, c in rest.terms} - {1}, reverse=True):
        upper, lower = rest.separate(factor)
        low, high = interval(lower, ranges)
        if low // factor == high // factor:
            quotient, remainder = _divide(upper + low // factor, divisor // factor, ranges)
            return whole + quotient, remainder * factor + lower - low // factor * factor
    return whole + rest // divisor, rest % divisor


def _recombine(value: Affine) -> Affine:
    """Puts `n * (x // n) + x % n` back together as `x`."""
    coefficients = dict(value.terms)
    for atom, c in value.terms:
        if isinstance(atom, Mod):
            quotient = atom.value // atom.divisor
            # The quotient may itself have been cut to a digit: n * (x // n % m) + x % n is x % (n * m).
            for other, other_c in coefficients.items():
                if other_c != c * atom.divisor:
                    continue
                pair = affine(atom) * c + affine(other) * other_c
                if affine(other) == quotient:
                    return _recombine(value - pair + atom.value * c)
                if isinstance(other, Mod) and other.value == quotient:
                    return _recombine(value - pair + atom.value % (atom.divisor * other.divisor) * c)
    return value
