"""Finds the checks in an expression, for the passes that must keep them and the printer that makes them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Checked, Const, Expr, Select

_TRUE = Const(True, DType.BOOL)


def has_checks(expr: Expr) -> bool:
    return any(isinstance(part, Checked) for part in scalar.walk(expr))


def without_checks(expr: Expr) -> Expr:
    return scalar.rewrite(expr, lambda part: part.value if isinstance(part, Checked) else part)


def checks_of(expr: Expr) -> Iterator[Checked]:
    """The checks in the order in which they are made. Each passes wherever its side of a choice is not taken.

    `c ? Checked(x, valid) : y` has one check, whose condition is `c ? valid : true`.
    """
    if isinstance(expr, Checked):
        yield from checks_of(expr.valid)
        yield replace(expr, valid=without_checks(expr.valid))
        yield from checks_of(expr.value)
    elif isinstance(expr, Select):
        yield from checks_of(expr.condition)
        chosen = without_checks(expr.condition)
        yield from (replace(x, valid=scalar.select(chosen, x.valid, _TRUE)) for x in checks_of(expr.then))
        yield from (replace(x, valid=scalar.select(chosen, _TRUE, x.valid)) for x in checks_of(expr.otherwise))
    else:
        for child in scalar.children(expr):
            yield from checks_of(child)
