"""The steps that make a processor do what a mapping's levels say, which an accelerator does by itself.

    for m1, n1:                             for m1, n1:
        level SRAM: for m2, n2, k:              stage A, B and C in SRAM
            level registers: for m, n:    =>    for m2, n2:
                C += A * B                          sum[m][n] = 0;  for k: sum[m][n] += A * B;  C = sum[m][n]

The register tile is the CPU chooser's, which also packs the constants in the order in which the loops read them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.choose.candidate import Variant
from tilewright.choose.cpu.register_tile import cost_nest, register_tiles, schedule_tiled
from tilewright.choose.cpu.roles import LoopRoles
from tilewright.choose.cpu.tiling import RegisterTiling, tiling_steps
from tilewright.choose.mapper.translate import Placed, Surroundings, Translator
from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.scalar import Load
from tilewright.cost.copies import scratchpad_of
from tilewright.hardware.machine import Machine
from tilewright.kernel.directive import ScheduleError
from tilewright.kernel.mapping import LoopSpec, OpSpec, Spec, TileSpec, operations, tiles_to
from tilewright.kernel.workload import Workload, WorkloadStatement
from tilewright.steps.binding import Vectorize
from tilewright.steps.guards import SkipPadding
from tilewright.steps.layouts import Relayout
from tilewright.steps.loops import Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.step import Step, declared, fresh_name
from tilewright.steps.storage import Stage
from tilewright.steps.sums import Accumulate, SkipFill
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import CORES, LANES, Assign, FloatMode, may_reorder
from tilewright.tree.regions import accesses, ranges_inside
from tilewright.tree.traversal import declarations, leaves

PACKING_REUSE = 8
"""An operand is copied into panels if each element of the copy is read at least this often."""


class ProcessorTranslator(Translator):
    """Takes a plain mapping that `Translator` has accepted."""

    machine: Machine

    def __init__(self, workload: Workload, machine: Machine, float_mode: FloatMode) -> None:
        super().__init__(workload, machine.target, machine)
        scratchpad, self._float_mode = scratchpad_of(machine.target), float_mode
        self._scratchpad = machine.level(scratchpad.name) if scratchpad else 0
        self._left: dict[str, list[LoopSpec]] = {name: [] for name in workload.by_name}
        """For each statement, the innermost loops, which `operation` makes."""

    def translate(self, mapping: Spec) -> Spec:
        self._mapping = mapping
        for statement in self.workload.statements:
            splits = (split for tile in tiles_to(mapping, statement.name) for split in tile.splits)
            self._order_constants(statement, {split.dimension for split in splits if split.binding == LANES})
        return super().translate(mapping)

    def _order_constants(self, statement: WorkloadStatement, vectors: set[str]) -> None:
        """Makes the axis along which vectors read a constant its contiguous one."""
        for load in (load for load in statement.loads if load.buffer in self.workload.constants):
            is_along = [isinstance(x, Affine) and not vectors.isdisjoint(x.variables) for x in load.indices]
            if is_along != sorted(is_along):
                buffer = self.workload.tensors[load.buffer]
                order = sorted(range(len(is_along)), key=is_along.__getitem__)
                self._attempt(Relayout.to(buffer, Layout.ordered(buffer.shape, order)))

    def note(self, spec: Spec) -> str:
        return ""

    def tile(self, spec: TileSpec, around: Surroundings) -> Spec:
        if self.machine.level(spec.level) >= self._scratchpad > 0:
            self._stage(spec, around)
        return super().tile(spec, around)

    def cut(self, spec: TileSpec, index: int, leaders: Sequence[str], around: Sequence[Placed]) -> Placed | None:
        """Leaves the loops at the registers, and those of the reduction that lie directly around them."""
        (name, *others), registers = operations(spec), len(self.machine.levels) - 1
        tiles = [replace(spec, splits=spec.splits[index:]), *tiles_to(spec.body, name)]
        outer = (split for x in tiles if self.machine.level(x.level) < registers for split in x.splits)
        is_inner = all(x.dimension in self.workload.by_name[name].reduced and not x.binding for x in outer)
        if others or not is_inner or self.machine.level(spec.level) < self._scratchpad:
            return super().cut(spec, index, leaders, around)
        self._left[name].append(spec.splits[index])
        return None

    def operation(self, spec: OpSpec, around: Surroundings) -> Spec:
        label, names = spec.name, self.workload.loop_names
        if self._scratchpad:
            self._stage(spec, around)
        order = {names[x.dimension]: position for position, x in enumerate(self._left[label])}
        own, summed = (sorted(self.loops_of(label, x), key=lambda name: order.get(name, -1)) for x in (False, True))
        lanes = [names[x.dimension] for x in self._left[label] if x.binding == LANES]
        tile = [name for name in own if name in order and name not in lanes[-1:]] + lanes[-1:]
        own = [name for name in own if name not in tile] + tile
        for loops in [own + summed] if label in self.started else [own, summed]:
            if loops != [x for x in self.loops_of(label, False) + self.loops_of(label, True) if x in loops]:
                self._attempt(Reorder(tuple(loops), label))
        if not summed or not self._attempt(Accumulate(summed[0], label)):
            self._attempt(*(Vectorize(name, of=label) for name in lanes[-1:]))
        elif tile:
            self._in_registers(label, tile[-2:], summed, around.own, self.machine if lanes else _scalar(self.machine))
        return spec

    def _attempt(self, *steps: Step) -> bool:
        """Applies steps that only make the code faster, and says whether they were accepted."""
        scheduled = self.scheduled.attempt(*steps)
        self.scheduled = scheduled or self.scheduled
        return scheduled is not None

    def _stage(self, spec: Spec, around: Surroundings) -> None:
        """Stages each tensor that the scratchpad holds, outside the loops that leave its tile as it is."""
        level, inside = self.machine.levels[self._scratchpad].name, operations(spec)
        group = self.workload.part(tuple(self.workload.by_name[name] for name in inside))
        for tensor in (*group.inputs, *group.outputs) if len(inside) == 1 or around.own else ():
            users = [*group.writers.get(tensor, ()), *group.readers[tensor]]
            tiles = (tile for user in users for tile in tiles_to(self._mapping, user.name) if tile.level == level)
            is_held = all(self.machine.can_keep(self._scratchpad, tensor, user.role(tensor)) for user in users)
            touched = [
                x.element
                for x in accesses(self.scheduled.function.body)
                if x.element.buffer == tensor and getattr(x.node, "label", "") in inside
            ]
            home = declared(self.scheduled.function, tensor).level
            is_outside = touched and (not home or self.machine.level(home) < self._scratchpad)
            if is_held and is_outside and all(tensor not in tile.bypass for tile in tiles):
                moving = frozenset().union(*map(scalar.variables, touched))
                depth = max((p + 1 for p, x in enumerate(around.own) if x.name in moving or x.binding), default=0)
                if name := self._copy(tensor, around.own, depth, inside[-1], self._scratchpad):
                    self._attempt(SkipFill(name))

    def _copy(self, tensor: str, loops: Sequence[Placed], depth: int, label: str, level: int = 0) -> str | None:
        """Stages the tensor inside the first `depth` of the statement's loops, and gives the name of the copy."""
        name, steps = fresh_name(self.scheduled.function, f"{tensor}_staged"), list[Step]()
        at = loops[depth - 1].name if depth else fresh_name(self.scheduled.function, "once")
        if not depth:
            # A loop of one iteration marks the place outside the statement's nest.
            nests = (x for op, x in leaves(self.scheduled.function.body) if getattr(op, "label", "") == label)
            own = {*(x.name for x in loops), *self.loops_of(label, False), *self.loops_of(label, True)}
            ranges = ranges_inside(next(nests))
            for outermost in [x for x in ranges if x in own][:1]:
                steps.append(Split(outermost, ranges[outermost][1] + 1, at, outermost, label))
        step, memory = Stage(tensor, at, label, name=name), self.machine.levels[level]
        step = replace(step, memory=memory.name, copies=2 if memory.double_buffered else 1) if level else step
        return name if self._attempt(*steps, step) else None

    def _in_registers(
        self, label: str, tile: Sequence[str], summed: Sequence[str], around: Sequence[Placed], machine: Machine
    ) -> None:
        *rows, vector = tile
        roles = _roles(self.scheduled, label, tile, summed)
        assert roles.update
        width, height = roles.extents[vector], math.prod(roles.extents[name] for name in rows)
        packed = set[str | None]()
        for load in roles.tensor_loads(roles.update.value):
            indices = [x for x in load.indices if isinstance(x, Affine)]
            along = [p for p, x in enumerate(indices) if vector in x.variables]
            # A panel is read whole only if every tile starts at the edge of one.
            is_aligned = all(x == vector or not c % width for p in along for x, c in indices[p].terms)
            if not is_aligned or roles.buffers[load.buffer].level:
                continue
            if roles.is_constant(load):
                packed.add(load.buffer)
            elif len(along) == 1 and scalar.variables(load).isdisjoint(rows) and self.machine.target.caches:
                packed.add(self._pack(load, along[0], around, label))
        roles = _roles(self.scheduled, label, tile, summed)
        roles = replace(roles, buffers={x: replace(y, constant=x in packed) for x, y in roles.buffers.items()})
        tiling = RegisterTiling(vector, width, "".join(rows), height, inner=tuple(tile))
        steps = tiling_steps(roles, tiling, machine)
        # Zero times an infinite weight is NaN, which only a fast float mode may drop.
        keeps_padding = roles.store.target.dtype.is_float and not may_reorder(self._float_mode)
        self._attempt(*(step for step in steps if not (keeps_padding and isinstance(step, SkipPadding))))

    def _pack(self, load: Load, axis: int, around: Sequence[Placed], label: str) -> str | None:
        """Copies an operand whose rows lie far apart, outside the loops that read the same panels again."""
        buffer, moving = declared(self.scheduled.function, load.buffer), scalar.variables(load)
        if buffer.bytes <= self.machine.private_cache(inner=True):
            return None
        reuse, depth = 1, len(around)
        for position, loop in reversed(list(enumerate(around))):
            if loop.binding == CORES or reuse >= PACKING_REUSE * PACKING_REUSE:
                break
            if loop.name not in moving:
                reuse, depth = reuse * -(-loop.length // loop.size), position
        name = self._copy(load.buffer, around, depth, label) if reuse >= PACKING_REUSE else None
        if name and axis == len(buffer.shape) - 1:
            self._attempt(Vectorize(f"{name}_{axis}"))
        return name


def _scalar(machine: Machine) -> Machine:
    return replace(machine, target=replace(machine.target, vector=replace(machine.target.vector, bytes=0)))


def _roles(scheduled: Scheduled, label: str, tile: Sequence[str], summed: Sequence[str]) -> LoopRoles:
    """The roles of a statement whose sum is in a register, as if the loops `tile` were all of its own."""
    own = [(op, loops) for op, loops in leaves(scheduled.function.body) if isinstance(op, Assign) and op.label == label]
    (update, loops), store = own[-2], own[-1][0]
    inner, steps = (tuple(loop for loop in loops if loop.name in names) for names in (tile, summed))
    return LoopRoles(
        scheduled, label, inner, steps, update, store, ranges_inside(loops), declarations(scheduled.function), 1
    )


def best_register_tile(single: Workload, along: str, machine: Machine) -> dict[str, int]:
    """The CPU chooser's tile for one reduction with vectors `along` a dimension, as a size for each dimension."""
    machine = machine if LANES in machine.arrays[-1] else _scalar(machine)
    translator, label = Translator(single, machine.target, machine), single.statements[0].name
    own, summed = (translator.loops_of(label, reduced) for reduced in (False, True))
    scheduled = translator.scheduled.attempt(Accumulate(summed[0], label))
    if scheduled is None:
        return {}
    roles, dimensions = _roles(scheduled, label, own, summed), {x: name for name, x in single.loop_names.items()}
    vector, ranks = single.loop_names[along], dict[Variant, float]()
    # The chooser ranks its best tiles again once it has ordered the loops around them.
    with contextlib.suppress(ScheduleError):
        ranks |= chosen.variants if (chosen := schedule_tiled(roles, machine, vector)) else {}
    tiles = register_tiles(roles, machine, vector, cost_nest(roles, machine))
    tile = min(tiles, key=lambda pair: (ranks.get(Variant(pair[0].height, pair[0].width), math.inf), pair[1]))[0]
    return {dimensions[tile.rows]: tile.height, along: tile.width} if tile.rows else {along: tile.width}
