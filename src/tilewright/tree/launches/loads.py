"""Says how often a thread's statement reads each element. The printer follows this, and `cost` counts by it.

    y[i] = x[i] > 0 ? x[i] : x[i] * slope[i]      =>      x_value = x[i];  slope_value = slope[i]
                                                          y[i] = x_value > 0 ? x_value : x_value * slope_value

Both sides of a choice that data make are loaded ahead, so that no load waits for another and the threads of a warp
stay together. What a guard keeps within its array is loaded only where the guard holds.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.checks import checks_of, has_checks, without_checks
from tilewright.core.scalar import Apply, Expr, Load, Position, Select
from tilewright.tree.nodes import Assign

Conditions = tuple[Expr, ...]


def written_out(update: Assign) -> Assign:
    """Without its combiner, unless `+=` or `*=` does the same and reads the target no more often."""
    target = update.target
    is_plain = update.combiner in ("add", "mul") and target.dtype is target.dtype.arithmetic
    if not update.combiner or (is_plain and target.dtype.kind != "i" and target not in scalar.loads(update.value)):
        return update
    return replace(update, value=scalar.apply(update.combiner, target, update.value), combiner="")


def evaluated(value: Expr, *targets: Expr) -> list[Expr]:
    """What a statement computes, in order: the conditions of its checks, its value, and its target's subscripts."""
    exprs = [value, *(index for target in targets for index in scalar.children(target))]
    if not any(map(has_checks, exprs)):
        return exprs
    checks = dict.fromkeys(check for expr in exprs for check in checks_of(expr))
    return [*(check.valid for check in checks), *map(without_checks, exprs)]


def loaded_ahead(memory: Container[str], value: Expr, *targets: Expr) -> list[Load]:
    """The elements of the arrays `memory` that get a variable before the statement, each after those that it needs."""
    exprs, is_checked = evaluated(value, *targets), any(map(has_checks, (value, *targets)))
    uses = Counter(load for expr in exprs for load in scalar.loads(expr))

    def is_ahead(load: Load, conditions: Conditions) -> bool:
        if not conditions:  # No variable may load an element before its subscript is checked.
            return uses[load] > 1 and not (is_checked and scalar.children(load))
        return not is_checked and not scalar.children(load) and all(map(_is_on_data, conditions))

    found = (load for load, conditions in each_load(exprs) if load.buffer in memory and is_ahead(load, conditions))
    return list(dict.fromkeys(found))


def _is_on_data(condition: Expr) -> bool:
    """Whether data alone decide it, so that it keeps no access within its array."""
    return not scalar.guards_in(condition) and not any(isinstance(x, Position) for x in scalar.walk(condition))


def each_load(exprs: Sequence[Expr], known: Container[Expr] = ()) -> Iterator[tuple[Load, Conditions]]:
    """Each occurrence of a load outside the parts that are `known`, with the conditions under which it is made."""

    def visit(expr: Expr, conditions: Conditions) -> Iterator[tuple[Load, Conditions]]:
        for child, own in () if expr in known else _operands(expr):
            yield from visit(child, conditions + own)
        if isinstance(expr, Load) and expr not in known:
            yield expr, conditions

    return (found for expr in exprs for found in visit(expr, ()))


def repeated_parts(value: Expr) -> list[Expr]:
    """The parts that are computed under no condition and occur again, which the printer computes once."""
    uses, always, pending = Counter(scalar.walk(value)), dict[Expr, None](), [value]
    while pending:
        if (part := pending.pop()) not in always:
            always[part] = None
            pending += (part.condition,) if isinstance(part, Select) else scalar.children(part)
    return [part for part in always if uses[part] > 1 and scalar.children(part) and not isinstance(part, Load)]


def _operands(expr: Expr) -> list[tuple[Expr, Conditions]]:
    match expr:
        case Select(condition, then, otherwise):
            return [(condition, ()), (then, (condition,)), (otherwise, (~condition,))]
        case Apply("and" | "or" as function, (first, second)):
            return [(first, ()), (second, (first if function == "and" else ~first,))]
    return [(child, ()) for child in scalar.children(expr)]
