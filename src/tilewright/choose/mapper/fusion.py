"""What fusing statements under one scope implies: which tensors stay inside it, where, and who sets whose range."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.affine import Affine
from tilewright.core.diagnostics import TilewrightError
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import OpSpec, ScopeSpec, Spec, TileSpec, operations, tiles_to
from tilewright.kernel.workload import Workload, WorkloadStatement, spelled

DOCS = "docs/mappings.md"


def respelled(root: Spec, workload: Workload) -> Spec:
    """The mapping with the workload's own spelling of every name. Each statement must be in it once, and in order."""
    seen: dict[str, str] = {}

    def visit(spec: Spec) -> Spec:
        match spec:
            case OpSpec():
                name = workload.statement(spec.name, spec.where).name
                if name in seen:
                    raise TilewrightError(f"{name} is mapped twice, first at {seen[name]}", spec.where, docs=DOCS)
                seen[name] = spec.where
                return replace(spec, name=name)
            case ScopeSpec():
                holds = tuple((spelled(name, workload.tensors, "tensor", spec.where), x) for name, x in spec.holds)
                return _in_order(replace(spec, children=tuple(map(visit, spec.children)), holds=holds), workload)
        body = visit(spec.body)
        known = {name: n for below in operations(body) for name, n in workload.by_name[below].axes}
        splits = tuple(
            replace(x, dimension=spelled(x.dimension, known, "dimension under this tile", spec.where))
            for x in spec.splits
        )
        bypass = tuple(spelled(name, workload.tensors, "tensor", spec.where) for name in spec.bypass)
        return replace(spec, splits=splits, body=body, bypass=bypass)

    result = visit(root)
    if missing := [statement.name for statement in workload.statements if statement.name not in seen]:
        listed = ", ".join(missing[:6]) + (", ..." if len(missing) > 6 else "")
        raise TilewrightError(f"the mapping does not cover {listed}", root.where, "Give each an op node.", DOCS)
    return result


def _in_order(scope: ScopeSpec, workload: Workload) -> ScopeSpec:
    child_of = {name: position for position, child in enumerate(scope.children) for name in operations(child)}
    for name, position in child_of.items():
        tensor = workload.by_name[name].target.buffer
        for reader in (x.name for x in workload.readers[tensor] if child_of.get(x.name, position) != position):
            broken = f"this scope breaks the dependence of {reader} on {tensor}"
            if scope.timing == "parallel":
                what = f"{broken}: it runs at the same time as {name}, which writes that"
                raise TilewrightError(what, scope.where, "Make the scope sequential or pipelined.", DOCS)
            if child_of[reader] < position:
                what = f"{broken}: it runs before {name}, which writes that"
                raise TilewrightError(what, scope.where, f"Put {name} first.", DOCS)
    return scope


def declared_tensors(scope: ScopeSpec, workload: Workload) -> list[str]:
    """The tensors for which this is the innermost scope around all their uses."""
    child_of = {name: position for position, child in enumerate(scope.children) for name in operations(child)}
    found = []
    for tensor in dict.fromkeys(workload.by_name[name].target.buffer for name in child_of):
        places = {child_of.get(user.name) for user in (*workload.writers[tensor], *workload.readers[tensor])}
        if workload.is_internal(tensor) and None not in places and len(places) > 1:
            found.append(tensor)
    return found


def follows_readers(statement: WorkloadStatement, workload: Workload) -> bool:
    """Whether it computes just what the readers of its target need, inside the loops that it shares with them."""
    tensor = statement.target.buffer
    return workload.is_internal(tensor) and len(workload.writers[tensor]) == 1 and bool(workload.readers[tensor])


def leaders_of(workload: Workload) -> frozenset[str]:
    """The statements that loops outside every scope cut. The others follow their readers."""
    return frozenset(x.name for x in workload.statements if not follows_readers(x, workload))


def demands(
    statement: WorkloadStatement, workload: Workload
) -> Iterator[tuple[str, int, list[tuple[WorkloadStatement, Affine]]]]:
    """Each dimension that is an axis of the target, with the axis and the linear subscripts at which it is read."""
    tensor, indices = statement.target.buffer, statement.target.indices
    users = workload.readers[tensor]
    for axis, index in enumerate(indices):
        name = index.variable if isinstance(index, Affine) else None
        if name and sum(isinstance(other, Affine) and name in other.variables for other in indices) == 1:
            read = [(user, load.indices[axis]) for user in users for load in user.loads if load.buffer == tensor]
            linear = [
                (user, at)
                for user, at in read
                if isinstance(at, Affine) and user.fixed is None and all(isinstance(atom, str) for atom, _ in at.terms)
            ]
            if len(linear) == len(read):
                yield name, axis, linear


def home_level(scope: ScopeSpec, tensor: str, outer: int | None, workload: Workload, machine: Machine) -> int:
    """Where a declared tensor stays. `outer` is the level of the tile around the scope, if there is one."""
    users = (*workload.writers[tensor], *workload.readers[tensor])

    def fits(level: int) -> bool:
        return all(machine.can_keep(level, tensor, user.role(tensor)) for user in users)

    if named := dict(scope.holds).get(tensor):
        home = machine.level(named, scope.where)
    elif outer is None:
        home = 0
    else:
        firsts = [_first_holder(tiles_to(scope, user.name), tensor, machine) for user in users]
        home = outer if None in firsts else min(level for level in firsts if level is not None)
        home = next((level for level in range(home, outer, -1) if fits(level)), outer)
    if home < (outer or 0) or not fits(home):
        why = "cannot hold it" if home >= (outer or 0) else "is outside the tile around this scope"
        remedy = "Move the scope further out, or name another level under 'holds'."
        raise TilewrightError(f"{tensor} would stay in {machine.levels[home].name}, which {why}", scope.where, remedy)
    return home


def held_tensors(scope: ScopeSpec, outer: int | None, workload: Workload, machine: Machine) -> dict[str, str]:
    """The level of each tensor that the scope declares. With no tile around it, main memory goes without saying."""
    tensors = declared_tensors(scope, workload)
    if stray := [name for name, _ in scope.holds if name not in tensors]:
        what = f"this scope cannot hold {stray[0]}, which does not pass between its children alone"
        raise TilewrightError(what, scope.where, docs=DOCS)
    homes = {tensor: home_level(scope, tensor, outer, workload, machine) for tensor in tensors}
    return {tensor: machine.levels[home].name for tensor, home in homes.items() if home or outer is not None}


def _first_holder(tiles: list[TileSpec], tensor: str, machine: Machine) -> int | None:
    levels = (machine.level(x.level, x.where) for x in tiles if not x.spatial and tensor not in x.bypass)
    return next(levels, None)
