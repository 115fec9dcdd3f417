"""A register tile with the loops around it, and the steps that make it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.choose.cpu.estimate import Cut
from tilewright.choose.cpu.roles import LANE, LoopRoles
from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.intervals import interval
from tilewright.core.scalar import Holds, Load
from tilewright.core.sizes import symbols_of
from tilewright.hardware.instructions import INSTRUCTIONS
from tilewright.hardware.machine import Machine
from tilewright.rewrite.input_sums import GROUP
from tilewright.steps.binding import Bind, Parallel, Tensorize, Unroll
from tilewright.steps.guards import SkipPadding
from tilewright.steps.interleave import Interleave, longest_chain
from tilewright.steps.layouts import Relayout
from tilewright.steps.loops import Distribute, Partition, Peel, Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.prefetch import PrefetchPanel
from tilewright.steps.step import Step
from tilewright.steps.storage import ComputeAt
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import CORES, LANES, Loop

_FEW_ROWS = 8
_LIGHT_TERM = 8
"""Instructions."""


@dataclass(frozen=True, slots=True)
class RegisterTiling:
    vector: str
    width: int
    """Elements of the vector axis in one register tile."""
    rows: str = ""
    height: int = 1
    taps: str = ""
    """A loop of the reduction that is unrolled."""
    outer: tuple[str, ...] = ()
    """The loops outside the panels. The last of them runs over blocks."""
    block: int = 1
    inner: tuple[str, ...] = ()
    """The loops between the blocks and the reduction."""
    parallel: str = ""
    instruction: str = ""
    """A dot product, which takes the reduction's loop `GROUP` at once."""
    window: str = ""
    """An instruction that takes the whole reduction at once, for all rows of the tile."""

    def cuts(self, reduction: Sequence[str]) -> list[Cut]:
        sizes = {self.vector: self.width, self.rows: self.height}
        cuts = [Cut(name, sizes.get(name, 1)) for name in self.outer[:-1]]
        cuts += [Cut(name, self.block) for name in self.outer[-1:]]
        cuts += [Cut(name, sizes.get(name, 1)) for name in self.inner]
        shared = next((n for n, cut in enumerate(cuts) if cut.dimension == self.parallel), None)
        cuts = [cut._replace(binding=CORES) if n == shared else cut for n, cut in enumerate(cuts)]
        return cuts + [Cut(name, 1) for name in reduction if name != self.taps]


def follows_size(loop: Loop) -> bool:
    """Whether a run-time size decides what is left for the last tile."""
    return not loop.start.terms and bool(symbols_of([loop.stop]))


def packed_layout(roles: LoopRoles, load: Load, tiling: RegisterTiling, lanes: int, panel: int = 0) -> Layout | None:
    """Panels of the tile's width, or of the width `panel`, each holding its reduction in the order of the loops."""
    shape, order = roles.buffers[load.buffer].shape, [loop.name for loop in roles.steps]
    if not all(isinstance(index, Affine) for index in load.indices):
        return None
    uses = [index.variables for index in load.indices if isinstance(index, Affine)]
    along = [position for position, names in enumerate(uses) if tiling.vector in names]
    reduced = [position for position, names in enumerate(uses) if position not in along and not names.isdisjoint(order)]
    reduced.sort(key=lambda position: max(order.index(name) for name in uses[position] if name in order))
    rest = [position for position in range(len(shape)) if position not in along + reduced]
    group = [axis(reduced.pop())] if tiling.instruction and along and reduced else []
    if len(along) != 1:
        return Layout.ordered(shape, rest + along + reduced)
    (position,), extent = along, roles.extents[tiling.vector]
    index = load.indices[position]
    assert isinstance(index, Affine)
    if index.coefficient(tiling.vector) != 1 or not uses[position].isdisjoint(order):
        return Layout.ordered(shape, rest + reduced + along)
    # In a grouped convolution, each group's filters have panels of their own.
    grouped = extent < shape[position] and all(x == tiling.vector or c % extent == 0 for x, c in index.terms)
    if panel:
        tiling, lanes, grouped = replace(tiling, width=panel), panel, grouped and extent % panel != 0
    grouped = grouped and extent != tiling.width
    groups, member = ([axis(position) // extent], axis(position) % extent) if grouped else ([], axis(position))
    width = min(tiling.width, math.ceil(extent / lanes) * lanes if extent > lanes else 1 << (extent - 1).bit_length())
    # Axes that are walked inside a panel's loop are stored inside the panel, so that prefetches run straight on.
    walked = list(dict.fromkeys(cut.dimension for cut in tiling.cuts(())))
    inside = [p for p in rest if not uses[p].isdisjoint(walked[walked.index(tiling.vector) :])]
    outside = [axis(p) for p in rest if p not in inside]
    layout = Layout.of(
        shape, [*outside, *groups, member // width, *map(axis, inside + reduced), member % width, *group]
    )
    lanes_axis = len(layout.shape) - 1 - len(group)
    return replace(layout, shape=(*layout.shape[:lanes_axis], width, *layout.shape[lanes_axis + 1 :]))


def tiling_steps(roles: LoopRoles, tiling: RegisterTiling, machine: Machine, copies: Sequence[str] = ()) -> list[Step]:
    assert roles.update
    label, sizes, lanes = roles.label, roles.extents, machine.lanes(roles.update.value.dtype)
    steps: list[Step] = []
    loads = roles.tensor_loads(roles.update.value)
    cold = [load for load in loads if is_cold(roles, load, tiling, machine)]
    # Weights that are read once have no other pass to be fetched in. Each vector of the tile then has its own panel,
    # since memory delivers several streams faster than one.
    streamed = [load for load in cold if 1 < lanes < tiling.width and _is_read_once(roles, load, tiling)]
    for load in loads:
        alone = sum(other.buffer == load.buffer for other in loads) == 1
        panels = replace(tiling, width=lanes) if load in streamed else tiling
        is_free = roles.is_constant(load) and not roles.buffers[load.buffer].is_blocked
        if is_free and alone and (layout := packed_layout(roles, load, panels, lanes, machine.panel)):
            steps.append(Relayout.to(roles.buffers[load.buffer], layout))
    order, shared, block = [], "", ""
    final = {tiling.vector: tiling.width, tiling.rows: tiling.height}
    for position, (name, size, binding) in enumerate(tiling.cuts(())):
        if size < sizes[name]:
            loop = name if size == 1 else name + ("o" if size == final.get(name) else "b")
            steps += [Split(name, size, loop, name, label)] if size > 1 else []
            order.append(loop)
            sizes[name] = size
            shared, block = loop if binding else shared, loop if position < len(tiling.outer) else block
    tile = [name for name in (tiling.rows, tiling.vector) if name and name not in order]
    # A loop of at most one iteration, such as that over a line buffer's new row, is a guard. It goes outside the tile.
    guards = [loop.name for loop in roles.loops if loop.name not in (*order, *tile) and roles.extent(loop) <= 1]
    steps.append(Reorder((*guards, *order, *tile), label))
    steps += [ComputeAt(name, block, label) for name in copies if block]
    steps += [Parallel(shared, label)] if shared else []
    if any(isinstance(part, Holds) for part in scalar.walk(roles.update.value)):
        steps.append(SkipPadding(tuple(filter(None, (*tile, tiling.taps))), label))
        tiles = tiling.rows + "o"
        if machine.target.caches and tiles in order and tiles != shared and tiling.rows + "b" not in order:
            steps += [Partition(tiles, edges, label)] if (edges := _padded_tiles(roles, tiling)) else []
    for whole in (x for name in reversed(tile) for x in roles.loops if x.name == name):
        if follows_size(whole):
            halves = tuple(1 << power for power in reversed(range((sizes[whole.name] - 1).bit_length())))
            steps.append(Peel(whole.name, label, (lanes,) if whole.name == tiling.vector else halves or (1,)))
        elif not whole.extent or whole.extent % sizes[whole.name]:
            steps.append(Peel(whole.name, label))
    if lanes > 1:
        steps.append(Split(tiling.vector, lanes, tiling.vector, LANE, label))
    # The operand of the inner loop stays in registers, so that is the one with fewer values.
    if len(tile) == 2 and 1 < tiling.height < tiling.width // lanes and not tiling.taps:
        tile.reverse()
        steps.append(Reorder(tuple(tile), label))
    steps += [Distribute(name, label, jam=True) for name in tile[:1]]
    steps += [Unroll(name, of=label) for name in (*tile, tiling.taps) if name]
    steps += _unrolled_groups(roles, tiling)
    steps += [Bind(LANE, LANES, label)] if lanes > 1 else []
    steps += _tensorized(roles, tiling, tile, lanes)
    # A stream that is read as fast as it comes is left to the processor. One that is unpacked would fall behind.
    fetched = [x for x in cold if x not in streamed or unpacks(roles)]
    fetched += [x for x in loads if is_long_history(roles, x, machine)]
    steps += [PrefetchPanel(name, label) for name in dict.fromkeys(load.buffer for load in fetched)]
    if tile and machine.issue.window and not tiling.instruction and longest_chain(roles.update.value):
        steps.append(Interleave(tile[0], label))
    return steps


def unpacks(roles: LoopRoles) -> bool:
    """Whether each step of the reduction is much more than a multiply-add, as it is for packed weights."""
    return roles.update is not None and scalar.instruction_count(roles.update.value) > _LIGHT_TERM


def _tensorized(roles: LoopRoles, tiling: RegisterTiling, tile: Sequence[str], lanes: int) -> list[Step]:
    """An instruction with scalar accumulators takes all that it can of the tile and of the innermost run of groups."""
    lane, reduction = [LANE] if lanes > 1 else [], [loop.name for loop in roles.steps]
    if tiling.window:
        return [Tensorize(tiling.window, (*reduction, tiling.rows, *lane), roles.label)]
    if tiling.instruction and INSTRUCTIONS[tiling.instruction].scalar_registers:
        assert roles.update
        run = [x.name for x in roles.steps if x.name != GROUP and x.extent != 1][-1:]
        # The rows of a line buffer do not follow each other.
        run = [name for name in run if all(roles.stride(x, name) for x in roles.tensor_loads(roles.update.value))]
        return [Tensorize(tiling.instruction, (*run, *(lane or tile), GROUP), roles.label)]
    return [Tensorize(tiling.instruction, (LANE, GROUP), roles.label)] if tiling.instruction and lane else []


def is_long_history(roles: LoopRoles, load: Load, machine: Machine) -> bool:
    """Whether few rows read a long operand that grows with a size, as one token reads a decoder's cache."""
    buffer = roles.buffers[load.buffer]
    used = scalar.variables(load)
    is_long = any(follows_size(loop) and loop.name in used for loop in roles.loops + roles.steps)
    rows = math.prod(roles.extent(loop) for loop in roles.loops if loop.name not in used)
    is_given = not buffer.constant and buffer in roles.scheduled.function.parameters
    return (
        is_long
        and len(roles.steps) == 1
        and is_given
        and rows <= _FEW_ROWS
        and bool(machine.target.caches)
        and buffer.bytes > machine.private_cache()
    )


def _padded_tiles(roles: LoopRoles, tiling: RegisterTiling) -> tuple[int, ...]:
    """The first tile along the rows that reads no padding, and the first after it that does."""
    assert roles.update
    rows = next(loop for loop in roles.loops if loop.name == tiling.rows)
    if not rows.extent or rows.start != Affine():
        return ()
    tests = [x for part in scalar.walk(roles.update.value) if isinstance(part, Holds) for x in part.constraints]
    tiles = math.ceil(rows.extent / tiling.height)
    first, stop = 0, tiles
    for test in tests:
        if step := test.coefficient(rows.name):
            least = interval(test.substitute({rows.name: Affine()}), roles.ranges)[0]
            if step > 0:
                first = max(first, math.ceil(-least / step / tiling.height))
            elif (last := least // -step) < rows.extent - 1:
                stop = min(stop, (last + 1) // tiling.height)
    return tuple(sorted({edge for edge in (first, stop) if 0 < edge < tiles}))


def _unrolled_groups(roles: LoopRoles, tiling: RegisterTiling) -> list[Step]:
    runs = [loop for loop in roles.steps if loop.name != GROUP]
    if not tiling.instruction or not runs or not (extent := runs[-1].extent):
        return []
    name, label = runs[-1].name, roles.label
    size = max(n for n in range(1, INSTRUCTIONS[tiling.instruction].unroll + 1) if extent % n == 0)
    if size in (1, extent):
        return [Unroll(name, of=label)] if size > 1 else []
    return [Split(name, size, name, f"{name}_group", label), Unroll(f"{name}_group", of=label)]


def _is_read_once(roles: LoopRoles, load: Load, tiling: RegisterTiling) -> bool:
    others = (loop for loop in roles.loops if loop.name not in scalar.variables(load))
    fits = all(roles.extent(loop) <= (tiling.height if loop.name == tiling.rows else 1) for loop in others)
    return fits and roles.repeats == 1


def is_cold(roles: LoopRoles, load: Load, tiling: RegisterTiling, machine: Machine) -> bool:
    """Whether these are weights that stream in, panel by panel, from beyond the core's own caches."""
    if not roles.is_constant(load) or not machine.target.caches or tiling.vector not in scalar.variables(load):
        return False
    far = machine.weights_level() in (memory.name for memory in machine.target.memories if memory.instances == 1)
    streamed = not tiling.rows or tiling.inner[-1] != tiling.vector
    # A stage of a fused group finds its weights in cache from its second block on.
    least = machine.private_cache(inner=True) if roles.repeats == 1 else machine.private_cache() // 4
    return far and streamed and roles.buffers[load.buffer].bytes > least
