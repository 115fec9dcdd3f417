"""What the user's constraints mean for one statement.

A constraint names dimensions and tensors, or the roles that they have in a product or a convolution:

    O[g, k, p] += I[g, c, p + r] * W[g, k, c, r]       summed: c, r   window: r   features: k   positions: p   groups: g
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.diagnostics import TilewrightError
from tilewright.cost.subscripts import linearized
from tilewright.hardware.machine import ROLES, Machine
from tilewright.kernel.mapping import Constraint
from tilewright.kernel.workload import Workload, WorkloadStatement, spelled

DOCS = "docs/search.md#constraints"
_DIMENSION_ROLES = {word: f"the role {word}" for word in ("summed", "window", "features", "positions", "groups")}
"""A checked constraint spells a role in a way that no dimension can be spelled."""


def checked_constraints(
    constraints: Sequence[Constraint], workload: Workload, machine: Machine
) -> tuple[Constraint, ...]:
    """Spells every name as the workload and the machine do. A name in the workload hides a role."""
    own = {name: name for statement in workload.statements for name in statement.extents}
    dimensions = own | {word: role for word, role in _DIMENSION_ROLES.items() if word not in map(str.lower, own)}
    tensors = dict.fromkeys((*workload.tensors, *(x for x in ROLES if x not in map(str.lower, workload.tensors))))

    def check(constraint: Constraint) -> Constraint:
        def dimension(name: str) -> str:
            return dimensions[spelled(name, dimensions, "dimension or role", constraint.where)]

        def tensor(name: str) -> str:
            return spelled(name, tensors, "tensor or role", constraint.where)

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

    checked = [check(constraint) for constraint in constraints]
    for constraint in checked:
        level = machine.level(constraint.level)
        for name in constraint.keep:
            roles = [x.role(name) for x in (*workload.writers.get(name, ()), *workload.readers.get(name, ()))]
            if other := next((x for x in checked if x.level == constraint.level and name in x.bypass), None):
                why = f"the constraint at {other.where} makes it bypass that level"
            elif not any(machine.can_keep(level, name, role) for role in roles or [name]):
                why = f"the target keeps only {', '.join(machine.levels[level].keeps or ['nothing'])} there"
            else:
                continue
            what = f"the constraint that {constraint.level} keeps {name} cannot be met: {why}"
            raise TilewrightError(what, constraint.where, "The nearest mapping lets it bypass that level.", DOCS)
    for constraint in [x for x in checked if x.stationary]:
        inner = range(machine.level(constraint.level) + 1, len(machine.levels))
        holder = next((level for level in inner if machine.can_keep(level, "", constraint.stationary)), None)
        if holder is None:
            what = f"the {constraint.stationary} cannot be stationary: no level inside {constraint.level} holds them"
            raise TilewrightError(what, constraint.where, "Name the level that feeds the one where they stay.", DOCS)
        checked.append(Constraint(machine.levels[holder].name, keep=(constraint.stationary,), where=constraint.where))
    return tuple(checked)


def is_product(statement: WorkloadStatement) -> bool:
    return bool(statement.reduced) and len(statement.loads) > 1


def has_roles(constraint: Constraint) -> bool:
    names = (*constraint.temporal, *constraint.spatial, *constraint.innermost, *sum(constraint.axes.values(), ()))
    return bool(constraint.stationary) or any(map(is_role, names))


def is_role(name: str) -> bool:
    return name in _DIMENSION_ROLES.values()


@functools.lru_cache(maxsize=256)
def _indexing(statement: WorkloadStatement) -> Mapping[str, frozenset[str]]:
    """For each role of a tensor, the dimensions in its subscripts."""
    loads = (*statement.loads, statement.target)
    return {
        role: frozenset().union(*(scalar.variables(x) for x in loads if statement.role(x.buffer) == role))
        for role in ROLES
    }


def dimensions_of(names: Iterable[str], statement: WorkloadStatement) -> list[str]:
    """The statement's dimensions that have these names or roles. Only those of a product have roles."""
    roles: dict[str, frozenset[str]] = {}
    if is_product(statement):
        inputs, weights, summed = _indexing(statement)["inputs"], _indexing(statement)["weights"], statement.reduced
        sums = (x.variables for load in statement.loads for x in linearized(load.indices) if x.variables - summed)
        found = {
            "summed": summed,
            "window": summed & frozenset().union(*sums),
            "features": weights - inputs - summed,
            "positions": inputs - weights - summed,
            "groups": (inputs & weights) - summed,
        }
        roles = {_DIMENSION_ROLES[word]: dimensions for word, dimensions in found.items()}
    return list(dict.fromkeys(x for name in names for x in statement.extents if x in roles.get(name, (name,))))


def may_bind(constraint: Constraint, statement: WorkloadStatement, dimension: str, axis: str) -> bool:
    allowed, applies = constraint.axes.get(axis), is_product(statement)
    if allowed is not None and (applies or not any(map(is_role, allowed))):
        return dimension in dimensions_of(allowed, statement)
    return not (constraint.stationary and applies) or dimension in _indexing(statement)[constraint.stationary]


def has_no_loop(factors: Mapping[str, tuple[int, int]], statement: WorkloadStatement, dimension: str) -> bool:
    return dimension in dimensions_of((name for name, bounds in factors.items() if bounds == (1, 1)), statement)


def innermost_of(constraint: Constraint, statement: WorkloadStatement) -> list[str]:
    """The dimensions of the level's last temporal loops, outermost first."""
    named = dimensions_of(constraint.innermost, statement)
    if not (constraint.stationary and is_product(statement)):
        return named
    moving = _indexing(statement)[constraint.stationary]
    return [*(name for name in statement.extents if name not in moving and name not in named), *named]


def lists_tensor(names: Sequence[str], tensor: str, user: WorkloadStatement) -> bool:
    """Whether `keep` or `bypass` has the tensor, by its name or by its role in a product."""
    return tensor in names or (is_product(user) and user.role(tensor) in names)
