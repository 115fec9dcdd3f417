"""Computes in 64 bits the index expressions that may not fit the 32 bits of the generated code's loop variables.

for i in 0..100000:                        for i in 0..100000:
    y[i] = i64(50000 * i % 99991)    =>        y[i] = mod(50000 * i64(i), 99991)
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from tilewright.core import scalar
from tilewright.core.affine import Affine, Atom, FloorDiv, Max, Min, Mod, var
from tilewright.core.dtypes import DType
from tilewright.core.intervals import Ranges
from tilewright.core.scalar import Const, Expr, Holds, Load, Position, apply
from tilewright.frontend.nest.values import both
from tilewright.tree import traversal
from tilewright.tree.nodes import Loop, Node, Tile
from tilewright.tree.regions import bounds

MAX_INDEX = (1 << 31) - 1


def parts_beyond(
    index: Affine, symbols: Ranges, loops: Sequence[Loop] = (), limit: int = MAX_INDEX
) -> Iterator[Affine]:
    """The index and the sums inside it, as far as their magnitude may be over the limit."""
    if max(map(abs, bounds(index, loops, symbols))) > limit:
        yield index
    for atom, _ in index.terms:
        for inner in () if isinstance(atom, str) else atom.values if isinstance(atom, Min | Max) else (atom.value,):
            yield from parts_beyond(inner, symbols, loops, limit)


def widen_indices(node: Node, symbols: Ranges, loops: tuple[Loop, ...] = ()) -> Node:
    def is_wide(index: Affine | Expr) -> bool:
        return isinstance(index, Affine) and any(True for _ in parts_beyond(index, symbols, loops))

    def rule(part: Expr) -> Expr:
        match part:
            case Position(index, dtype) if is_wide(index):
                return scalar.cast(in_64_bits(index), dtype)
            case Holds(constraints) if any(map(is_wide, constraints)):
                narrow = scalar.holds(*(x for x in constraints if not is_wide(x)))
                return functools.reduce(both, (in_64_bits(x) >= 0 for x in constraints if is_wide(x)), narrow)
            case Load(buffer, indices, dtype):
                # A subscript itself is in bounds wherever it is used, so only the sums inside it can overflow.
                return Load(buffer, tuple(_subscript(x, symbols, loops) for x in indices), dtype)
        return part

    node = traversal.map_own_expressions(node, lambda expr: scalar.rewrite(expr, rule))
    inside = loops + node.loops if isinstance(node, Tile) else loops
    return traversal.map_children(node, lambda child: widen_indices(child, symbols, inside))


def _subscript(index: Affine | Expr, symbols: Ranges, loops: Sequence[Loop]) -> Affine | Expr:
    if isinstance(index, Affine) and any(part is not index for part in parts_beyond(index, symbols, loops)):
        return in_64_bits(index)
    return index


def in_64_bits(index: Affine) -> Expr:
    terms = [_atom(atom) if c == 1 else _atom(atom) * c for atom, c in index.terms]
    if index.offset or not terms:
        terms.append(Const(index.offset, DType.I64))
    return functools.reduce(lambda a, b: a + b, terms)


def _atom(atom: Atom) -> Expr:
    match atom:
        case str():
            return Position(var(atom))
        case FloorDiv(value, divisor) | Mod(value, divisor):
            return apply("floor_div" if isinstance(atom, FloorDiv) else "mod", in_64_bits(value), divisor)
        case Min(values) | Max(values):
            function = "min" if isinstance(atom, Min) else "max"
            return functools.reduce(lambda a, b: apply(function, a, b), map(in_64_bits, values))
