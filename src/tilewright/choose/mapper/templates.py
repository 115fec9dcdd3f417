"""What is searched when the user gives no template: every loop that the machine allows, with unknown factors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from tilewright.choose.mapper.constraints import has_no_loop, has_roles, is_product, lists_tensor, may_bind
from tilewright.choose.mapper.fusion import demands, follows_readers
from tilewright.choose.mapper.processor import best_register_tile
from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.hardware.machine import BINDINGS, Machine
from tilewright.kernel.mapping import FREE, Constraint, LoopSpec, OpSpec, ScopeSpec, Spec, TileSpec
from tilewright.kernel.workload import Workload, WorkloadStatement
from tilewright.tree.nodes import CORES, LANES


class Arrangement(NamedTuple):
    """How the statements of a group are put together."""

    timing: Literal["sequence", "parallel", "pipeline"] = "sequence"
    home: int = 0
    """The level of the tensors that pass between them. It is 0 if none does."""
    is_staged: bool = False
    """Whether that level fetches one tile for them all, so that its transfers overlap the work of all."""


def is_fusable(group: Workload) -> bool:
    """Whether only the last statement's result leaves the group, so that loops over that can drive all the others."""
    *producers, _ = group.statements
    return all(x.fixed is None for x in group.statements) and all(follows_readers(x, group) for x in producers)


def is_independent(group: Workload) -> bool:
    """Whether the statements can all run at once."""
    written = {x.target.buffer for x in group.statements}
    is_apart = all(x.fixed is None and written.isdisjoint(y.buffer for y in x.loads) for x in group.statements)
    return is_apart and len(written) == len(group.statements)


def arrangements(
    group: Workload,
    timing: Literal["sequence", "parallel", "pipeline"],
    machine: Machine,
    constraints: Sequence[Constraint],
) -> Iterator[Arrangement]:
    """Statements that depend on each other can be fused at each level that can hold what passes between them."""
    if len(group.statements) == 1 or timing == "parallel":
        yield Arrangement(timing)
        return
    passed = [statement.target.buffer for statement in group.statements[:-1]]
    users = [(tensor, user) for tensor in passed for user in (*group.writers[tensor], *group.readers[tensor])]
    # Shared loops are the last statement's, so they cannot respect a constraint on the roles in an earlier product.
    ruled = [
        machine.level(x.level) for x in constraints if has_roles(x) and any(map(is_product, group.statements[:-1]))
    ]
    homes = [
        home
        for home in range(1, min([len(machine.levels) - 1, *(max(level, 1) for level in ruled)]) + 1)
        if all(may_stay(tensor, user, home, machine, constraints) for tensor, user in users)
    ]
    for home in homes if timing == "sequence" else homes[:1]:
        yield Arrangement(timing, home)
        if home == 1 and timing == "sequence" and not machine.is_processor:
            yield Arrangement(timing, home, is_staged=True)


def may_stay(
    tensor: str, user: WorkloadStatement, level: int, machine: Machine, constraints: Sequence[Constraint]
) -> bool:
    own = (constraint for constraint in constraints if constraint.level == machine.levels[level].name)
    is_barred = any(lists_tensor(constraint.bypass, tensor, user) for constraint in own)
    return not is_barred and machine.can_keep(level, tensor, user.role(tensor))


def template(group: Workload, arrangement: Arrangement, machine: Machine, constraints: Sequence[Constraint]) -> Spec:
    depth, last = len(machine.levels), group.statements[-1]
    is_free = all(machine.level(constraint.level) < depth - 2 for constraint in constraints)
    tiles = _register_tiles(group, machine) if machine.is_processor and is_free else {}

    def own_nest(statement: WorkloadStatement, first: int) -> Spec:
        if first == depth - 1 or not tiles.get(statement.name):
            return _nest(statement, range(first, depth), OpSpec(statement.name), machine, constraints)
        return _processor_nest(statement, first, tiles[statement.name], machine, constraints)

    timing, home, is_staged = arrangement
    if len(group.statements) == 1:
        return own_nest(last, 0)
    if timing == "parallel":
        return ScopeSpec(tuple(own_nest(x, 0) for x in group.statements), timing, "shared")
    name, children = machine.levels[home].name, tuple(own_nest(x, home) for x in group.statements)
    if not is_staged:
        pairs = zip(group.statements, children, strict=True)
        children = tuple(_temporal(x, home - 1, child, machine, constraints) for x, child in pairs)
    holds = tuple((statement.target.buffer, name) for statement in group.statements[:-1])
    scope = ScopeSpec(children, timing, "handed" if timing == "sequence" else "shared", holds=holds)
    return _nest(last, range(home), TileSpec(name, (), scope) if is_staged else scope, machine, constraints)


def _register_tiles(group: Workload, machine: Machine) -> dict[str, dict[str, int]]:
    """For each statement, the sizes of a processor's register tile. Its last dimension is that of the vectors."""
    tiles: dict[str, dict[str, int]] = {}
    for statement in group.statements:
        tile = tiles[statement.name] = {}
        for along in _spreadable(statement, LANES)[:1]:
            if statement.reduced:
                tile |= best_register_tile(group.part((statement,)), along, machine)
                continue
            # Loops that it shares with a producer should not cut that one's tiles.
            for writer in (x for x in group.statements if any(y.buffer == x.target.buffer for y in statement.loads)):
                for name, _, read in demands(writer, group):
                    own = next(index.variable for reader, index in read if reader is statement)
                    if own and name in tiles[writer.name]:
                        tile[own] = tiles[writer.name][name]
            tile[along] = tile.pop(along, machine.arrays[-1].get(LANES, 1))
    return tiles


def _tile_bytes(statement: WorkloadStatement, sizes: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    for load in (statement.target, *statement.loads):
        yield load.buffer, load.dtype.size * math.prod(sizes.get(name, 1) for name in scalar.variables(load))


def _processor_nest(
    statement: WorkloadStatement,
    first: int,
    tile: Mapping[str, int],
    machine: Machine,
    constraints: Sequence[Constraint],
) -> Spec:
    """The loops from the level `first` inward, with those of the reduction directly around the register tile."""
    levels, last, (*rows, along) = machine.levels, len(machine.levels) - 2, tile
    lanes = min(machine.lanes(statement.target.dtype), machine.arrays[-1].get(LANES, 1))
    # An operand that does not fit beside the results is read from the level outside, one vector at a time.
    free, bypass = levels[-1].size or 0, dict[str, None]()
    for tensor, size in _tile_bytes(statement, tile):
        bypass |= {tensor: None} if size > free else {}
        free -= 0 if size > free else size
    spec: Spec = OpSpec(statement.name)
    spec = TileSpec(levels[-1].name, (LoopSpec(along, size=1, binding=LANES),), spec, True) if lanes > 1 else spec
    splits = (*(LoopSpec(name, size=1) for name in rows), LoopSpec(along, size=lanes))
    spec = TileSpec(levels[-1].name, splits, spec, bypass=tuple(bypass))
    summed = {name: extent for name, extent in statement.axes if name in statement.reduced}
    kept = [name for name, extent in statement.axes if extent > 1 and name not in summed]
    spec = TileSpec(levels[last].name, tuple(LoopSpec(name, size=1) for name in summed), spec)
    # Sums leave their registers only once, if one of the two first caches has room for all that they read.
    needed = 2 * sum(size for _, size in _tile_bytes(statement, {**tile, **summed}))
    caches = (x for x in (last, last - 1) if x >= first and levels[x].kind == "cache")
    holder = next((x for x in caches if needed <= (levels[x].size or 0)), None)
    level, dimensions = (last, [*kept, *summed]) if holder is None else (holder, kept)
    if level < last:
        spec = TileSpec(levels[level].name, tuple(LoopSpec(name, FREE) for name in summed), spec)
    spec = TileSpec(levels[level].name, tuple(LoopSpec(name, size=tile.get(name, 1)) for name in kept), spec)
    outer = replace(statement, axes=tuple((name, n if name in dimensions else 1) for name, n in statement.axes))
    return _nest(outer, range(first, level + 1 if machine.arrays[level] else level), spec, machine, constraints)


def _nest(
    statement: WorkloadStatement, levels: range, body: Spec, machine: Machine, constraints: Sequence[Constraint]
) -> Spec:
    for level in reversed(levels):
        name = machine.levels[level].name
        own = [constraint for constraint in constraints if constraint.level == name]
        splits = tuple(
            LoopSpec(dimension, FREE, binding=axis)
            for axis in BINDINGS
            if axis in machine.arrays[level]
            for dimension in _spreadable(statement, axis)
            if all(
                may_bind(x, statement, dimension, axis) and not has_no_loop(x.spatial, statement, dimension)
                for x in own
            )
        )
        body = _temporal(statement, level, TileSpec(name, splits, body, True) if splits else body, machine, constraints)
    return body


def _temporal(
    statement: WorkloadStatement, level: int, body: Spec, machine: Machine, constraints: Sequence[Constraint]
) -> Spec:
    memory = machine.levels[level]
    if memory.keeps == ():
        return body
    own = [constraint for constraint in constraints if constraint.level == memory.name]
    free = (
        name
        for name, extent in statement.axes
        if extent > 1 and not any(has_no_loop(x.temporal, statement, name) for x in own)
    )
    return TileSpec(memory.name, tuple(LoopSpec(name, FREE) for name in free), body)


def _spreadable(statement: WorkloadStatement, axis: str) -> list[str]:
    names = [name for name, extent in statement.axes if extent > 1]
    if axis not in (CORES, LANES):
        return names
    # Cores and lanes cannot add into each other's results, and lanes must be adjacent in memory.
    names = [name for name in names if name not in statement.reduced and name in scalar.variables(statement.target)]
    moving = [x for x in statement.target.indices if isinstance(x, Affine) and not x.variables.isdisjoint(names)]
    return names if axis == CORES else [name for name in names if moving[-1].coefficient(name) == 1]
