"""What is searched when the user gives no template: every loop that the machine allows, with unknown factors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.mapping.fusion import follows_readers
from tilewright.frontend.mapping.nodes import FREE, Constraint, OpSpec, ScopeSpec, Spec, Split, TileSpec
from tilewright.frontend.mapping.workload import Statement, Workload, spelled
from tilewright.hardware.machine import BINDINGS, Machine
from tilewright.tree.nodes import CORES, LANES


def checked_constraints(
    constraints: Sequence[Constraint], workload: Workload, machine: Machine
) -> tuple[Constraint, ...]:
    """With every name spelled as the workload and the machine spell it."""
    dimensions = {name: extent for statement in workload.statements for name, extent in statement.axes}

    def check(constraint: Constraint) -> Constraint:
        def dimension(name: str) -> str:
            return spelled(name, dimensions, "dimension", constraint.where)

        def tensor(name: str) -> str:
            return spelled(name, workload.tensors, "tensor", constraint.where)

        level = machine.level(constraint.level, constraint.where)
        if constraint.bypass and not level:
            raise TilewrightError("main memory cannot be bypassed", constraint.where)
        return replace(
            constraint,
            level=machine.levels[level].name,
            temporal={dimension(name): bounds for name, bounds in constraint.temporal.items()},
            spatial={dimension(name): bounds for name, bounds in constraint.spatial.items()},
            innermost=tuple(map(dimension, constraint.innermost)),
            axes={axis: tuple(map(dimension, names)) for axis, names in constraint.axes.items()},
            keep=tuple(map(tensor, constraint.keep)),
            bypass=tuple(map(tensor, constraint.bypass)),
        )

    return tuple(map(check, constraints))


def is_fusable(group: Workload) -> bool:
    """Whether only the last statement's result leaves the group, so that loops over that can drive all the others."""
    *producers, _ = group.statements
    return all(x.fixed is None for x in group.statements) and all(follows_readers(x, group) for x in producers)


def templates(group: Workload, machine: Machine, constraints: Sequence[Constraint]) -> Iterator[Spec]:
    """For one statement, its nest. For several, a fusion at each level that can hold what passes between them."""
    depth, last = len(machine.levels), group.statements[-1]
    if len(group.statements) == 1:
        yield _nest(last, range(depth), OpSpec(last.name), machine, constraints)
        return
    passed = [statement.target.buffer for statement in group.statements[:-1]]
    for home in range(1, depth):
        name = machine.levels[home].name
        barred = {tensor for constraint in constraints if constraint.level == name for tensor in constraint.bypass}
        users = ((tensor, user) for tensor in passed for user in (*group.writers[tensor], *group.readers[tensor]))
        if barred.isdisjoint(passed) and all(machine.can_keep(home, x, user.role(x)) for x, user in users):
            children = tuple(
                _temporal(
                    x,
                    home - 1,
                    _nest(x, range(home, depth), OpSpec(x.name), machine, constraints),
                    machine,
                    constraints,
                )
                for x in group.statements
            )
            scope = ScopeSpec(children, holds=tuple((tensor, name) for tensor in passed))
            yield _nest(last, range(home), scope, machine, constraints)


def _nest(statement: Statement, levels: range, body: Spec, machine: Machine, constraints: Sequence[Constraint]) -> Spec:
    for level in reversed(levels):
        name = machine.levels[level].name
        own = [constraint for constraint in constraints if constraint.level == name]
        splits = tuple(
            Split(dimension, FREE, binding=axis)
            for axis in BINDINGS
            if axis in machine.arrays[level]
            for dimension in _spreadable(statement, axis)
            if all(dimension in x.axes.get(axis, (dimension,)) and x.spatial.get(dimension) != (1, 1) for x in own)
        )
        body = _temporal(statement, level, TileSpec(name, splits, body, True) if splits else body, machine, constraints)
    return body


def _temporal(
    statement: Statement, level: int, body: Spec, machine: Machine, constraints: Sequence[Constraint]
) -> Spec:
    memory = machine.levels[level]
    if memory.keeps == ():
        return body
    own = [constraint for constraint in constraints if constraint.level == memory.name]
    free = (name for name, extent in statement.axes if extent > 1 and all(x.temporal.get(name) != (1, 1) for x in own))
    return TileSpec(memory.name, tuple(Split(name, FREE) for name in free), body)


def _spreadable(statement: Statement, axis: str) -> list[str]:
    names = [name for name, extent in statement.axes if extent > 1]
    if axis not in (CORES, LANES):
        return names
    # Cores and lanes cannot add into each other's results, and lanes must be adjacent in memory.
    names = [name for name in names if name not in statement.reduced and name in scalar.variables(statement.target)]
    moving = [x for x in statement.target.indices if isinstance(x, Affine) and not x.variables.isdisjoint(names)]
    return names if axis == CORES else [name for name in names if moving[-1].coefficient(name) == 1]
