"""The sizes to plan for: from the extents that arrays are declared with, from calls, or else from the loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from tilewright.core.affine import Affine, Mod, atom_variables
from tilewright.core.scalar import Expr
from tilewright.frontend.c.clang import bare, parts
from tilewright.frontend.c.importer import Translation
from tilewright.frontend.c.regions import declared_extents, passed_values
from tilewright.frontend.c.types import extent_value
from tilewright.frontend.c.variables import Touch, Variable
from tilewright.tree.nodes import Loop
from tilewright.tree.regions import span

_BY_RANK = {1: 2000, 2: 1000, 3: 120}
"""The side of an array with so many axes. Other arrays have sides of `_SHORT`."""
_SHORT, _STEPS, _SIGNAL, _TAPS, _RADIUS = 32, 100, 100_000, 9, 4


def extents_of(translation: Translation, array: Variable) -> list[str]:
    """The text of each extent as it was declared, or nothing where it was not."""
    extents = list(array.type.extents)
    if array.declaration["kind"] == "ParmVarDecl":
        extents[0] = next(iter(declared_extents(translation.region, array.declaration)), "")
    return extents


def lengthens(name: str, loop: Loop) -> int:
    """Positive if the loop grows with the size, and negative if it shrinks."""
    length = (loop.stop - loop.start) * loop.step
    ends = (length.evaluate(dict.fromkeys(length.variables, 1000) | {name: n}) for n in (2000, 0))
    return int(next(ends) - next(ends))


def typical_sizes(translation: Translation, names: set[str], given: Mapping[str, int]) -> dict[str, int]:
    variables = translation.notes.scalars
    touches = [touch for own in translation.touches.values() for touch in own]

    def typical(variable: Variable) -> int:
        if variable.factors:
            return math.prod(typical(variables[factor]) for factor in variable.factors)
        if known := given.get(variable.text) or variable.typical:
            return known
        guess, declaration = _guess(variable.name, touches), variable.declaration
        first = bare(parts(declaration)[0]) if "init" in declaration else {}
        values = [int(first["value"])] if first.get("kind") == "IntegerLiteral" else []
        if declaration["kind"] == "ParmVarDecl":
            values += passed_values(translation.region, declaration)
        # A small number in a call may come from a test.
        values = [value for value in values if value >= 2 * _SHORT or guess < _SHORT]
        limits = _limits(translation, variable.name) if guess >= _SHORT else ()
        return max(values, default=0) or min(limits, default=guess)

    return {name: max(typical(variables[name]), 1) for name in sorted(names)}


def _limits(translation: Translation, name: str) -> Iterator[int]:
    """For each declared extent that bounds the size, the most that it allows."""
    for array, touches in translation.touches.items():
        for axis, text in enumerate(() if translation.row_lengths(array) else extents_of(translation, array)):
            for touch in touches if (length := extent_value(text, {})) else ():
                if length and isinstance(index := touch.indices[axis], Affine):
                    last = span(index, touch.place.loops).last
                    if last.variables == {name} and (last.coefficient(name) or 0) > 0:
                        yield (length - 1 - last.offset) // (last.coefficient(name) or 1)


def _moves(index: Affine | Expr) -> frozenset[str]:
    """The variables that can take a subscript far, which `t % 2` cannot."""
    atoms = (atom for atom, _ in index.terms if not isinstance(atom, Mod)) if isinstance(index, Affine) else ()
    return frozenset().union(*map(atom_variables, atoms))


def _rank(touch: Touch) -> int:
    return sum(bool(_moves(index)) for index in touch.indices)


def _guess(name: str, touches: list[Touch]) -> int:
    loops = {loop: lengthens(name, loop) for touch in touches for loop in touch.place.loops}
    if any(change < 0 for change in loops.values()):
        return _RADIUS
    growing = {loop for loop, change in loops.items() if change > 0}
    if not growing:
        return 1
    inside = [(touch, {x.name for x in growing & set(touch.place.loops)}) for touch in touches]
    subscripts = [(t, x) for t, own in inside for x in t.indices if _moves(x) & own]
    rank = max((_rank(touch) for touch, _ in subscripts), default=0)
    if not any(touch.is_write for touch, _ in subscripts):
        if (
            rank < 2
            and all(touch.place.loops[0] in growing for touch, own in inside if own)
            and any(touch.is_write and touch.place.loops[1:] for touch, own in inside if own)
        ):
            return _STEPS
        if any(len(_moves(x) & {loop.name for loop in touch.place.loops}) > 1 for touch, x in subscripts):
            return _TAPS if rank > 1 else _SHORT
    if rank == 1 and all(len(own) < 2 for _, own in inside) and all(_rank(touch) <= 1 for touch in touches):
        return _SIGNAL
    return _BY_RANK.get(rank, _SHORT if rank else _STEPS)
