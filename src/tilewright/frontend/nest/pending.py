"""Gathers the checks of one statement while its expressions are evaluated, and puts them ahead of its effects."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.core.diagnostics import Origin
from tilewright.core.scalar import Checked, Expr, select
from tilewright.frontend.nest.failures import OVERFLOW, Demand
from tilewright.frontend.nest.proofs import CheckName
from tilewright.frontend.nest.values import TRUE

_KEEP_LOW_BITS = (ast.Add, ast.Sub, ast.Mult, ast.BitAnd, ast.BitOr, ast.BitXor)


@dataclass(frozen=True, slots=True)
class _Entry:
    node: ast.AST
    demand: Demand
    guards: tuple[Expr, ...]
    origin: Origin
    message: str


@dataclass(slots=True)
class PendingChecks:
    wanted: Collection[CheckName] | None
    """The checks to make. None asks for all of them."""
    outer_guards: int = 0
    """How many guards are around the statement. Any others are inside its expressions."""
    entries: list[_Entry] = field(default_factory=list)

    def add(self, node: ast.AST, message: str, demand: Demand, guards: Sequence[Expr], origin: Origin) -> None:
        own = tuple(guards[self.outer_guards :])
        is_known = any(x.demand == demand and x.guards == own[: len(x.guards)] for x in self.entries)
        if not is_known and (self.wanted is None or (origin, message) in self.wanted):
            self.entries.append(_Entry(node, demand, own, origin, message))

    def allow_wrapping(self, node: ast.expr) -> None:
        """For a Python integer of which only the low bits are used, as in `(state * a + c) & mask`."""
        wrapping = set(_low_bits_from(node))
        self.entries = [x for x in self.entries if x.node not in wrapping or x.demand.otherwise != OVERFLOW]

    def around(self, value: Expr) -> Expr:
        """`value` with the checks, which are then no longer pending."""
        entries, self.entries = self.entries, []
        for entry in reversed(entries):
            valid = entry.demand.valid
            for guard in reversed(entry.guards):
                valid = select(guard, valid, TRUE)
            value = Checked(valid, value, value.dtype, entry.message, entry.origin)
        return value


def _low_bits_from(node: ast.expr) -> Iterator[ast.expr]:
    """The operations in `node` whose higher bits do not reach the low 64 bits of the result."""
    match node:
        case ast.BinOp(left, op, right) if isinstance(op, _KEEP_LOW_BITS):
            yield from (node, *_low_bits_from(left), *_low_bits_from(right))
        case ast.BinOp(left, ast.LShift()) | ast.UnaryOp(ast.USub() | ast.Invert(), left):
            yield from (node, *_low_bits_from(left))
