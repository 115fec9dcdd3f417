"""The runs of neighbouring statements that could be mapped as one group."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from tilewright.choose.mapper.constraints import is_product
from tilewright.choose.mapper.templates import is_fusable, is_independent
from tilewright.core import scalar
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import Constraint
from tilewright.kernel.workload import Workload, WorkloadStatement
from tilewright.plan.residence import Piece

MAX_GROUP = 10
MAX_PRODUCTS = 2
"""In a group whose statements run in turn."""
MAX_CONCURRENT = 4
"""Statements that run at once."""


def pieces_of(
    workload: Workload, machine: Machine, constraints: Sequence[Constraint], fuse: bool
) -> dict[int, list[Piece]]:
    """By their first statement. Each list starts with that statement alone."""
    named = {name for level in machine.levels for name in level.keeps or ()}
    named |= {name for constraint in constraints for name in (*constraint.keep, *constraint.bypass)}
    numbers: dict[Hashable, int] = {}

    def kind(statement: WorkloadStatement) -> int:
        """Equal for statements that differ only in names that neither the machine nor a constraint mentions."""
        functions = (x.function for x in scalar.walk(statement.value) if isinstance(x, scalar.Apply))
        loads = tuple(
            (
                replace(workload.tensors[x.buffer], name=x.buffer if {x.buffer, x.buffer.lower()} & named else ""),
                x.indices,
            )
            for x in (*statement.loads, statement.target)
        )
        fixed = statement.name if statement.fixed else ""
        return numbers.setdefault(
            (statement.axes, statement.combiner, machine.cycles_of(functions), loads, fixed), len(numbers)
        )

    kinds, count = list(map(kind, workload.statements)), len(workload.statements)
    pieces: dict[int, list[Piece]] = {first: [] for first in range(count)}
    for first in range(count):
        for stop in range(first + 1, min(first + (MAX_GROUP if fuse else 1), count) + 1):
            statements = workload.statements[first:stop]
            if len(statements) > MAX_CONCURRENT and sum(map(is_product, statements)) > MAX_PRODUCTS:
                break
            group = workload.part(statements)
            order = list(group.tensors)
            wiring = tuple(order.index(load.buffer) for x in statements for load in (*x.loads, x.target))
            own = tuple(kinds[first:stop])
            for timing in _timings(group, machine):
                shape = numbers.setdefault((timing, own, wiring), len(numbers))
                pieces[first].append(Piece(first, group, timing, own, shape))
    return pieces


def _timings(group: Workload, machine: Machine) -> Iterator[Literal["sequence", "parallel", "pipeline"]]:
    count = len(group.statements)
    can_fuse = count > 1 and is_fusable(group)
    if count == 1 or (can_fuse and sum(map(is_product, group.statements)) <= MAX_PRODUCTS):
        yield "sequence"
    # A processor's cores are better spent on the loops of one statement.
    if 1 < count <= MAX_CONCURRENT and machine.units > 1 and not machine.is_processor:
        if can_fuse:
            yield "pipeline"
        elif is_independent(group):
            yield "parallel"
