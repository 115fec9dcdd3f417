"""The shapes of a region's arrays, from the caller's examples, from their declarations, or from what it touches."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping

from tilewright.core.affine import Affine, affine, var
from tilewright.core.dtypes import Number, Shape, format_shape
from tilewright.frontend.c.clang import Unsupported
from tilewright.frontend.c.extents import reach
from tilewright.frontend.c.importer import Translation
from tilewright.frontend.c.sized import local_extents
from tilewright.frontend.c.types import extent_value
from tilewright.frontend.c.typical import extents_of
from tilewright.frontend.c.variables import Variable

MAX_ELEMENTS = (1 << 31) - 1


def extents_for(
    translation: Translation, array: Variable, pins: Mapping[str, Number], ranged: Collection[str], given: Shape | None
) -> list[Affine]:
    """The extents of an array. They may name the integers in `ranged`, which for a parameter is all that one can be."""
    if translation.is_local(array):
        extents = local_extents(translation, array, {})
        if unknown := sorted({name for extent in extents for name in extent.variables} - set(ranged)):
            raise Unsupported(
                array.declaration, f"the shape of {array.text} is not known", f"Pass --const {unknown[0]}=N."
            )
        return extents
    known = {name: int(value) for name, value in pins.items() if math.isfinite(value)}
    declared = [_declared(text, known, ranged) for text in extents_of(translation, array)]
    ends, rows = reach(translation.touches[array], 0, {}), translation.row_lengths(array)
    first = ends[1] + 1 if ends and (rows or declared[0] is None) else declared[0]
    found = [first, *rows, *declared[1:]]
    if not any(x is not None and x.variables & set(ranged) for x in found):
        return list(map(affine, _shape(translation, array, pins, given)))
    if not all(x is not None and (x.constant is not None or x.variable in ranged) for x in found):
        what = f"an extent of {array.text} is neither a number nor just one of the sizes that have a range"
        raise Unsupported(array.declaration, what, "Give its sizes with --const, or use `tilewright optimize`.")
    return [x for x in found if x is not None]


def _declared(text: str, known: Mapping[str, int], ranged: Collection[str]) -> Affine | None:
    if (value := extent_value(text, known)) is not None:
        return affine(value)
    for name in ranged:
        first, second = (extent_value(text, {**known, name: n}) for n in (1, 2))
        if first is not None and second is not None:
            return (var(name) - 1) * (second - first) + first
    return None


def sized_by(translation: Translation, name: str) -> Iterator[tuple[Variable, int]]:
    """The axes whose extent is just this integer."""
    for array in translation.touches:
        for axis, text in enumerate(extents_of(translation, array)):
            if [extent_value(text, {name: n}) for n in (1, 2)] == [1, 2]:
                yield array, axis


def _shape(translation: Translation, array: Variable, pins: Mapping[str, Number], given: Shape | None) -> Shape:
    """The shape of an array's parameter, from the caller's, from its declaration, or from what the region touches."""
    known = {name: int(value) for name, value in pins.items() if math.isfinite(value)}
    declared, rows = (
        [extent_value(text, known) for text in extents_of(translation, array)],
        translation.row_lengths(array),
    )
    inner = [*(x.constant for x in rows), *declared[1:]]
    ends = reach(translation.touches[array], 0, {})
    if given is not None and not rows and len(declared) > 1 and len(given) == len(declared):
        inner = [own if own is not None else x for own, x in zip(inner, given[1:], strict=True)]
    row = math.prod(x or 0 for x in inner)
    count = math.prod(given) if given is not None else declared[0] and declared[0] * (1 if rows else row)
    if count is None and ends and not ends[1].terms:
        count = max(ends[1].offset + 1, 0) * row
    if count is None or None in inner:
        names = sorted({x for value in (*rows, *(ends or ())) for x in value.variables} - pins.keys())
        remedy = f"Give its sizes, as in --const {names[0]}=1000, " if names else ""
        remedy = f"{remedy}{'or pass' if remedy else 'Pass'} an example, or --shape {array.name}=ROWSxCOLUMNS."
        raise Unsupported(array.declaration, f"the shape of {array.text} is not known", remedy)
    shape = (count // row if row else 0, *(x or 0 for x in inner))
    if given is not None and len(declared) > 1 and tuple(given[1:]) != shape[1:]:
        what = f"{array.text} has rows of {format_shape(shape[1:])}, and is given the shape {format_shape(given)}"
        raise Unsupported(array.declaration, what, "Correct the shape or the sizes.")
    if not 0 <= math.prod(shape) <= MAX_ELEMENTS or min(shape) < 0:
        raise Unsupported(array.declaration, f"{array.text} is not within the limit of {MAX_ELEMENTS} elements")
    return shape
