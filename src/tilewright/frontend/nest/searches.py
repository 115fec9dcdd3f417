"""NumPy's functions that sort, search and count. Parameters have NumPy's names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.affine import affine
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr
from tilewright.frontend.nest import complexes, library, values
from tilewright.frontend.nest.arithmetic import as_number, as_real, operation
from tilewright.frontend.nest.array_calls import raveled
from tilewright.frontend.nest.array_makers import FUNCTIONS as MAKERS
from tilewright.frontend.nest.array_makers import NONE, Handler, as_array, as_floats, as_vector, converted
from tilewright.frontend.nest.arrays import Array, axes
from tilewright.frontend.nest.broadcasting import nonempty, same_extent
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.reductions import along, filled
from tilewright.frontend.nest.storage import fill, materialized
from tilewright.frontend.nest.variables import Meaning, Static


def _argsort(emitter: Emitter, a: Meaning, *, kind: Meaning = NONE) -> Meaning:
    return emitter.inline(library.sorted_order, [materialized(emitter, as_vector(emitter, a))])


def _sort(emitter: Emitter, a: Meaning) -> Array:
    array = as_array(emitter, materialized(emitter, as_vector(emitter, a)))
    return replace(array.at(as_array(emitter, _argsort(emitter, array)).parts, array.shape), is_stored=False)


def _sort_in_place(emitter: Emitter, a: Meaning) -> Meaning:
    if (array := as_vector(emitter, a)).is_stored:
        fill(emitter, array, _sort(emitter, array))
    return NONE


def _median(emitter: Emitter, a: Meaning) -> Meaning:
    ordered = _sort(emitter, filled(emitter, raveled(emitter, as_floats(emitter, a)), NONE))
    (count,) = ordered.shape
    low, high, last = (ordered.row(x).element for x in ((count - 1) // 2, count // 2, count - 1))
    middle = as_number(emitter, operation(emitter, "div", operation(emitter, "add", low, high), values.number(2)))

    def equal(a: Meaning, b: Meaning) -> Expr:
        return values.truth(as_real(emitter, operation(emitter, "eq", a, b)))

    # NaN is sorted last. One middle element is not added to itself, which could overflow.
    return complexes.conditional(equal(last, last), complexes.conditional(equal(low, high), low, middle), last)


def _for_each(emitter: Emitter, wanted: Array, dtype: type, look_up: Callable[[Meaning], Meaning]) -> Meaning:
    lines = wanted.at(axes(len(wanted.shape)), [*wanted.shape, affine(1)])
    return along(emitter, lines, values.number(-1), np.dtype(dtype), lambda row, _: look_up(row.row(affine(0)).element))


def _searchsorted(emitter: Emitter, a: Meaning, v: Meaning, side: Meaning = NONE) -> Meaning:
    if side not in (NONE, Static("left"), Static("right")):
        raise emitter.refusal("needs a side of 'left' or 'right'")
    array, is_right = as_vector(emitter, a), values.number(side == Static("right"))
    wanted = as_array(emitter, v)
    return _for_each(emitter, wanted, np.int64, lambda x: emitter.inline(library.insertion_point, [array, x, is_right]))


def _interp(emitter: Emitter, x: Meaning, xp: Meaning, fp: Meaning) -> Meaning:
    given = as_array(emitter, x), as_vector(emitter, xp), as_vector(emitter, fp)
    wanted, *tables = (converted(array, np.dtype(float)) for array in given)
    shape = (nonempty(emitter, same_extent(emitter, tables[0].shape[0], tables[1].shape[0]), "filled"),)
    xs, ys = (replace(table, shape=shape) for table in tables)
    return _for_each(emitter, wanted, float, lambda point: emitter.inline(library.interpolated, [point, xs, ys]))


def _bincount(emitter: Emitter, x: Meaning, /, weights: Meaning = NONE, minlength: Meaning = NONE) -> Meaning:
    bins = as_array(emitter, materialized(emitter, as_vector(emitter, x)))
    if bins.dtype.kind not in "biu":
        raise emitter.refusal("needs integers")
    ones = Array((Const(1, DType.I64),), bins.shape)
    terms = ones if weights == NONE else converted(as_vector(emitter, weights), np.dtype(float))
    bins = replace(bins, shape=(same_extent(emitter, bins.shape[0], terms.shape[0]),))
    least = values.number(0) if minlength == NONE else minlength
    out = MAKERS[np.zeros](emitter, emitter.inline(library.bin_count, [bins, least]), Static(terms.dtype))
    return emitter.inline(library.bin_totals, [bins, terms, out])


METHODS: dict[str, Handler] = {"argsort": _argsort, "searchsorted": _searchsorted, "sort": _sort_in_place}
FUNCTIONS: dict[Any, Handler] = {
    np.argsort: _argsort,
    np.bincount: _bincount,
    np.interp: _interp,
    np.median: _median,
    np.searchsorted: _searchsorted,
    np.sort: _sort,
}
