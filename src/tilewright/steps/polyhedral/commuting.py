"""Frees the order of a dynamic program's updates, such as `best[i, j] = max(best[i, j], ...)` on integers.

Their order does not change the result, so only the other reads of the table have to wait for them. Two updates of one
element still cannot run at the same time.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tilewright.core import scalar
from tilewright.core.checks import has_checks
from tilewright.core.scalar import Apply, Expr
from tilewright.steps.polyhedral.dependences import Dependence, Kind, direct_dependences
from tilewright.steps.polyhedral.model import Statement, earlier

MAX_STATEMENTS = 12
"""Every pair of statements is compared, so a table that more of them touch keeps the order of its updates."""


def _combiner(statement: Statement) -> str:
    """`min` or `max`, if the statement only combines its target with a value that it computes apart."""
    node, target = statement.node, statement.node.target
    if not target.dtype.is_integer or not statement.space.exact or scalar.children(target) or has_checks(node.value):
        return ""
    name, terms = node.combiner, [target, node.value]
    if not name and isinstance(node.value, Apply):
        name, terms = node.value.function, operands_of(node.value, node.value.function)
    is_update = target in terms and sum(scalar.loads(term).count(target) for term in terms) == 1
    return name if name in ("min", "max") and is_update else ""


def operands_of(expr: Expr, function: str) -> list[Expr]:
    """The operands of nested applications of one function."""
    if not isinstance(expr, Apply) or expr.function != function:
        return [expr]
    return [operand for argument in expr.args for operand in operands_of(argument, function)]


def tables_of(statements: Sequence[Statement]) -> list[str]:
    """The arrays that a loop updates an element of, from other elements of the same array."""
    found = {
        target.buffer: None
        for x in statements
        if _combiner(x) and x.loops and x.loops[-1].name not in scalar.variables(target := x.node.target)
        if any(load.buffer == target.buffer and load != target for load in scalar.loads(x.node.value))
    }
    return [name for name in found if len(_touching(statements, name)) <= MAX_STATEMENTS]


def _touching(statements: Sequence[Statement], array: str) -> list[Statement]:
    return [x for x in statements if any(reference.element.buffer == array for reference in x.references)]


def needed_dependences(statements: Sequence[Statement]) -> tuple[list[Dependence], list[Dependence]]:
    """The dependences whose order counts, and those between a table's updates, which only cannot run at once."""
    if not (tables := tables_of(statements)):
        return direct_dependences(statements), []
    written = dict.fromkeys(x.element.buffer for s in statements for x in s.references if x.is_write)
    others = [name for name in written if name not in tables]
    found = direct_dependences(statements, others) if others else []
    conflicts = [x for table in tables for x in _conflicts(_touching(statements, table), table)]
    return [*found, *(x for x, commutes in conflicts if not commutes)], [x for x, commutes in conflicts if commutes]


def _conflicts(statements: Sequence[Statement], table: str) -> Iterator[tuple[Dependence, bool]]:
    """Each dependence through the table, and whether both of its ends are updates that commute."""
    for a, b in itertools.product(statements, repeat=2):
        commute = _combiner(a) and _combiner(a) == _combiner(b)
        for first, second in itertools.product(a.references, b.references):
            is_update = commute and first.element == a.node.target and second.element == b.node.target
            conflicts = (
                first.array == second.array
                and (first.is_write or second.is_write)
                and (first.is_write or not is_update)
            )
            if conflicts and first.element.buffer == table:
                pairs = first.relation.apply_range(second.relation.reverse()) & earlier(a, b)
                kind: Kind = "anti" if not first.is_write else "output" if second.is_write else "flow"
                yield from (
                    () if pairs.is_empty() else [(Dependence(kind, a, b, table, pairs.coalesce()), bool(is_update))]
                )
