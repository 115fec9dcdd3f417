"""The recipe for convolutions, products and pools: a tile of results stays in vector registers through its reduction.

for hb:                  a block of rows, whose staged input stays in cache
    for ko:              a panel of weights, packed in the order in which it is read
        for h, wo:
            sum[w][k] = 0;  for r, s, c: sum[w][k] += input[h + r, w + s, c] * kernel[ko, r, s, c, k];  store
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.choose.candidate import Candidate, Variant
from tilewright.choose.cpu.estimate import Cut, Estimate, Nest, Operand
from tilewright.choose.cpu.pointwise import constants_in_order
from tilewright.choose.cpu.roles import LANE, LoopRoles, collapsing, ordering, storage_order
from tilewright.core import scalar
from tilewright.core.affine import Affine, Min
from tilewright.core.scalar import Holds, Load
from tilewright.core.sizes import symbols_of
from tilewright.hardware.instructions import INSTRUCTIONS
from tilewright.hardware.machine import Machine
from tilewright.rewrite.input_sums import GROUP
from tilewright.steps.binding import Bind, Parallel, Tensorize, Unroll
from tilewright.steps.guards import SkipPadding
from tilewright.steps.layouts import Relayout
from tilewright.steps.loops import Distribute, Peel, Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.prefetch import PrefetchPanel
from tilewright.steps.step import Simplify, Step
from tilewright.steps.storage import ComputeAt
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import CORES, LANES, Loop, may_reorder

MAX_TAPS = 7
"""The widest row of a window that is unrolled, so that neighbouring results share their loads."""
CANDIDATES = 4
MAX_ROWS = 16
RAGGED_PENALTY = 1.01
"""A remainder needs its own copy of the code, which is worth a little time."""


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

    def cuts(self, reduction: Sequence[str]) -> list[Cut]:
        sizes = {self.vector: self.width, self.rows: self.height}
        cuts = [Cut(name, sizes.get(name, 1)) for name in self.outer[:-1]]
        cuts += [Cut(name, self.block) for name in self.outer[-1:]]
        cuts += [Cut(name, sizes.get(name, 1)) for name in self.inner]
        shared = next((n for n, cut in enumerate(cuts) if cut.dimension == self.parallel), None)
        cuts = [cut._replace(binding=CORES) if n == shared else cut for n, cut in enumerate(cuts)]
        return cuts + [Cut(name, 1) for name in reduction if name != self.taps]


def schedule_tiled(
    roles: LoopRoles,
    machine: Machine,
    along: str,
    copies: Sequence[str] = (),
    instruction: str = "",
    variant: Variant | None = None,
) -> Candidate | None:
    """`copies` are the stages that prepare operands, to be computed for one block at a time.

    The tuned `variant` goes first if it is among the candidates. The result is None if the steps of all are refused.
    """
    machine = _with_accumulators_of(instruction, machine)
    roles = prepare(roles, along)
    if copies:
        # The digits of a collapsed loop must cancel, or a block would seem to read whole rows.
        roles = roles.then(Simplify())
    nest = cost_nest(roles, machine, instruction)
    reduction = [loop.name for loop in roles.steps if loop.name != GROUP]
    tiles = register_tiles(roles, machine, along, nest)
    tiles = (x for x in tiles if not instruction or INSTRUCTIONS[instruction].allows(x[0].height, x[0].width))
    # Without caches, the order of the loops around a tile has no bearing on which tile is best.
    best = sorted(tiles, key=lambda pair: pair[1])[: CANDIDATES if machine.target.caches else 1]
    ranked = [replace(tile, instruction=instruction) for tile, _ in best]
    activations = sum(roles.buffers[operand.name].bytes for operand in nest.operands if not operand.packed)

    def cycles(tiling: RegisterTiling) -> float:
        estimate = nest.cycles(tiling.cuts(reduction), along, machine.threads)
        # Layers that all share out rows leave each row with one core. Sharing out channels passes data to and fro.
        crossing = machine.crossing_cycles(activations / machine.threads / 2) if tiling.parallel == along else 0
        staging = sum(_staging_cycles(roles, tiling, name, machine) for name in copies)
        return estimate + crossing + staging + _refetch_cycles(roles, tiling, machine)

    ordered = [min(_loop_orders(roles, tile, machine), key=cycles) for tile in ranked]
    times = {x: cycles(x) * _remainder_penalty(roles, x, nest.lanes) for x in ordered}
    ordered.sort(key=times.__getitem__)
    variants = {Variant(x.height, x.width): times[x] / (times[ordered[0]] or 1) for x in reversed(ordered)}
    ordered.sort(key=lambda x: Variant(x.height, x.width) != variant)
    for tiling, moved in itertools.product(ordered, dict.fromkeys([tuple(copies), ()])):
        if scheduled := roles.scheduled.attempt(*tiling_steps(roles, tiling, machine, moved)):
            return Candidate(scheduled, nest.estimate(tiling.cuts(reduction), along, machine.threads).cycles, variants)
    return None


def _with_accumulators_of(instruction: str, machine: Machine) -> Machine:
    """The machine with the registers that the instruction's accumulators are in."""
    if not instruction or not (registers := INSTRUCTIONS[instruction].scalar_registers):
        return machine
    unit = replace(machine.target.vector, bytes=0, registers=registers)
    return replace(machine, target=replace(machine.target, vector=unit))


def prepare(roles: LoopRoles, along: str) -> LoopRoles:
    """Orders the loops as the data is stored, and joins those that run on contiguously."""
    assert roles.update
    store, term = roles.store, roles.update.value
    is_free = may_reorder(roles.update.float_mode) or not term.dtype.is_float
    loops = sorted(storage_order(roles, store.target, roles.loops), key=lambda loop: loop.name == along)
    roles = roles.then(*ordering(roles, [loop.name for loop in loops]), *constants_in_order(roles, loops))
    operands = roles.tensor_loads(term)
    loads = [store.target, *operands, *roles.tensor_loads(store.value)]
    steps = collapsing(roles, loops[:-1], loads, [term, store.value], ragged=False)
    data = [load for load in operands if not roles.is_constant(load)]
    if data and len(roles.steps) > 1 and is_free:
        steps += ordering(roles, [loop.name for loop in storage_order(roles, data[0], roles.steps)])
    return roles.then(*steps)


def cost_nest(roles: LoopRoles, machine: Machine, instruction: str = "") -> Nest:
    assert roles.update
    term, store = roles.update.value, roles.store
    operands = [roles.operand(load, machine) for load in roles.tensor_loads(term)]
    operands.append(roles.operand(store.target, machine, written=True))
    fused = "fma" in machine.target.vector.instructions and term.dtype.is_float and roles.update.float_mode != "exact"
    instructions = 1 if fused or not isinstance(term, scalar.Apply) else 2
    ending, extents = scalar.instruction_count(store.value), roles.extents
    if instruction:
        # To the cost model, a group is one wide element.
        dot = INSTRUCTIONS[instruction]
        instructions, extents = dot.slots, {name: n for name, n in extents.items() if name != GROUP}
        operands[:-1] = [_by_groups(operand, dot.group) for operand in operands[:-1]]
    return Nest(
        machine.target,
        extents,
        operands,
        machine.lanes(term.dtype),
        instructions,
        ending,
        term.dtype.is_integer,
        roles.usual_extents,
    )


def _by_groups(operand: Operand, group: int) -> Operand:
    axes = (tuple(term for term in subscript if term[0] != GROUP) for subscript in operand.subscripts)
    return replace(operand, subscripts=tuple(filter(None, axes)), element_bytes=operand.element_bytes * group)


def _follows_size(loop: Loop) -> bool:
    """Whether a run-time size decides what is left for the last tile."""
    return not loop.start.terms and bool(symbols_of([loop.stop]))


def _heights(roles: LoopRoles, name: str) -> list[int]:
    loop = next(loop for loop in roles.loops if loop.name == name)
    extent = roles.extent(loop)
    if loop.extent is not None or _follows_size(loop):
        return list(range(1, min(extent, MAX_ROWS) + 1))
    # In a ragged block, only the last tile of the last block may be short.
    clipped = not loop.start.terms and len(loop.stop.terms) == 1 and isinstance(loop.stop.terms[0][0], Min)
    return [height for height in range(1, MAX_ROWS + 1) if extent % height == 0] if clipped else [1]


def register_tiles(
    roles: LoopRoles, machine: Machine, along: str, nest: Nest
) -> Iterator[tuple[RegisterTiling, float]]:
    """Each tile that fits the registers, with its cycles when all data is in the first cache."""
    assert roles.update
    extents, lanes, unit = roles.extents, nest.lanes, machine.target.vector
    others = [loop.name for loop in roles.loops if loop.name != along]
    reduction, vectors = [loop.name for loop in roles.steps if loop.name != GROUP], math.ceil(extents[along] / lanes)
    sliding = [x for x in roles.tensor_loads(roles.update.value) if along in scalar.variables(x)]
    # A ragged last panel is padded, which takes room in a scratchpad. In-order cores need every tile to choose from.
    whole = lanes > 1 and not machine.target.caches and not machine.target.issue and math.gcd(vectors, 6) > 1
    widths = [count for count in range(1, min(vectors, 8) + 1) if not whole or vectors % count == 0]
    for rows in [name for name in others[-2:] if len(_heights(roles, name)) > 1] or [""]:
        overlapping = (i for load in sliding for i in load.indices if isinstance(i, Affine) and rows in i.variables)
        taps = next(
            (name for i in overlapping for name in reduction[-1:] if name in i.variables and extents[name] <= MAX_TAPS),
            "",
        )
        for count, height in itertools.product(widths, _heights(roles, rows) if rows else [1]):
            # The inputs that an unrolled window shares stay in registers beside the accumulators.
            held = count * (2 * height + extents[taps]) if taps else count * height
            if held >= unit.registers and (count, height) != (1, 1):
                continue
            tiling = RegisterTiling(along, count * lanes, rows, height, taps, inner=(along, *others))
            estimate = nest.estimate(tiling.cuts(reduction), along)
            if estimate.registers <= machine.tile_registers or (count, height) == (1, 1):
                yield tiling, _tile_cycles(estimate) * _remainder_penalty(roles, tiling, lanes)


def _remainder_penalty(roles: LoopRoles, tiling: RegisterTiling, lanes: int) -> float:
    extents, others = roles.extents, [loop.name for loop in roles.loops if loop.name != tiling.vector]
    vectors = math.ceil(extents[tiling.vector] / lanes)
    ragged = bool(extents.get(tiling.rows, 1) % tiling.height) + bool(vectors % (tiling.width // lanes))
    ragged += 0 if tiling.rows in others[-1:] else 3  # rows that lie apart touch more cache lines and pages
    return RAGGED_PENALTY**ragged


def _tile_cycles(estimate: Estimate) -> float:
    """Mostly the core's own time. The traffic, which blocking will cut, decides between tiles that are close."""
    return 0.9 * estimate.compute_cycles + 0.1 * estimate.cycles


def block_sizes(extent: int, multiple: int = 1) -> list[int]:
    """Sizes that cut `extent` into about 1, 2, 3, 4, 6, 8... equal blocks."""
    tiles = math.ceil(extent / multiple)
    counts = {count for power in range(tiles.bit_length() + 1) for count in (2**power, 3 * 2**power)}
    return sorted({math.ceil(tiles / count) * multiple for count in counts}, reverse=True)


def _loop_orders(roles: LoopRoles, tile: RegisterTiling, machine: Machine) -> Iterator[RegisterTiling]:
    extents, others = roles.extents, tile.inner[1:]
    constant = {loop.name for loop in roles.loops if loop.extent is not None or _follows_size(loop)}
    shapes = [((), 1, others)]
    for position, name in enumerate(others):
        unit = tile.height if name == tile.rows else 1
        for size in block_sizes(extents[name], unit)[1:] if name in constant else [unit]:
            shapes.append((others[: position + 1], size, others[position + (size == unit) :]))  # type: ignore[arg-type]
    assert roles.update
    data = (load for load in roles.tensor_loads(roles.update.value) if not roles.is_constant(load))
    # Where the data too runs along the vectors, as in a pool, it is best walked as it is stored.
    streams = all(tile.vector in scalar.variables(load) for load in data)
    for outer, block, rest in shapes:
        for inner in dict.fromkeys([(*rest, tile.vector), (tile.vector, *rest)][: 1 if streams else 2]):
            shared = dict.fromkeys([*outer, *inner[:2]]) if machine.threads > 1 else {}
            for parallel in ["", *shared]:
                yield replace(tile, outer=outer, block=block, inner=inner, parallel=parallel)


def _staging_cycles(roles: LoopRoles, tiling: RegisterTiling, name: str, machine: Machine) -> float:
    """The time to copy an operand block by block: small blocks repeat their halos, and large ones leave the cache."""
    assert roles.update
    if not (load := next((load for load in scalar.loads(roles.update.value) if load.buffer == name), None)):
        return 0
    sizes, blocks = roles.extents, 1
    for cut in tiling.cuts(())[: len(tiling.outer)]:
        blocks *= math.ceil(sizes[cut.dimension] / cut.size)
        sizes[cut.dimension] = cut.size
    spans = (
        sum(abs(c) * (sizes.get(str(x), 1) - 1) for x, c in i.terms) + 1 for i in load.indices if isinstance(i, Affine)
    )
    size = math.prod(spans) * load.dtype.size
    memories = machine.target.memories
    level = next((memory for memory in reversed(memories) if 2 * size <= (memory.size or math.inf)), memories[0])
    shared = machine.threads if tiling.parallel in tiling.outer else 1
    # A few channels fill little of a vector.
    rate = min(level.write_bandwidth or 16, roles.buffers[name].stored.shape[-1] * load.dtype.size / 2)
    # Of blocks that cost about the same, the smaller needs less memory.
    return blocks * size / rate / shared + size / 32


def _refetch_cycles(roles: LoopRoles, tiling: RegisterTiling, machine: Machine) -> float:
    """The time to read weights again, where a panel and the prefetched one after it push each other out."""
    assert roles.update
    cycles, depth = 0.0, math.prod(roles.extent(loop) for loop in roles.steps)
    for load in roles.tensor_loads(roles.update.value):
        crowded = not machine.holds_two_panels(depth * tiling.width * load.dtype.size)
        if crowded and tiling.rows and _is_cold(roles, load, tiling, machine):
            size = roles.buffers[load.buffer].bytes / (machine.threads if tiling.parallel == tiling.vector else 1)
            cycles += size / (machine.target.caches[0].read_bandwidth or 16)
    return cycles


def packed_layout(roles: LoopRoles, load: Load, tiling: RegisterTiling, lanes: int) -> Layout | None:
    """Panels of the tile's width, each holding its reduction in the order of the loops."""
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
    for load in loads:
        alone = sum(other.buffer == load.buffer for other in loads) == 1
        if roles.is_constant(load) and alone and (layout := packed_layout(roles, load, tiling, lanes)):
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
    steps.append(Reorder((*order, *tile), label))
    steps += [ComputeAt(name, block, label) for name in copies if block]
    steps += [Parallel(shared, label)] if shared else []
    if any(isinstance(part, Holds) for part in scalar.walk(roles.update.value)):
        steps.append(SkipPadding(tuple(filter(None, (*tile, tiling.taps))), label))
    for own in (x for name in reversed(tile) for x in roles.loops if x.name == name):
        if _follows_size(own):
            halves = tuple(1 << power for power in reversed(range((sizes[own.name] - 1).bit_length())))
            steps.append(Peel(own.name, label, (lanes,) if own.name == tiling.vector else halves or (1,)))
        elif not own.extent or own.extent % sizes[own.name]:
            steps.append(Peel(own.name, label))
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
    if tiling.instruction and (lanes == 1) == bool(INSTRUCTIONS[tiling.instruction].scalar_registers):
        steps.append(Tensorize(tiling.instruction, (LANE, GROUP) if lanes > 1 else (GROUP,), label))
    return steps + [PrefetchPanel(load.buffer, label) for load in loads if _is_cold(roles, load, tiling, machine)]


def _unrolled_groups(roles: LoopRoles, tiling: RegisterTiling) -> list[Step]:
    runs = [loop for loop in roles.steps if loop.name != GROUP]
    if not tiling.instruction or not runs or not (extent := runs[-1].extent):
        return []
    name, label = runs[-1].name, roles.label
    size = max(n for n in range(1, INSTRUCTIONS[tiling.instruction].unroll + 1) if extent % n == 0)
    if size in (1, extent):
        return [Unroll(name, of=label)] if size > 1 else []
    return [Split(name, size, name, f"{name}_group", label), Unroll(f"{name}_group", of=label)]


def _is_cold(roles: LoopRoles, load: Load, tiling: RegisterTiling, machine: Machine) -> bool:
    """Whether these are weights that stream in, panel by panel, from beyond the core's own caches."""
    if not roles.is_constant(load) or not machine.target.caches or tiling.vector not in scalar.variables(load):
        return False
    far = machine.weights_level() in (memory.name for memory in machine.target.memories if memory.instances == 1)
    streamed = not tiling.rows or tiling.inner[-1] != tiling.vector
    # A stage of a fused group finds its weights in cache from its second block on.
    least = machine.private_cache(inner=True) if roles.repeats == 1 else machine.private_cache() // 4
    return far and streamed and roles.buffers[load.buffer].bytes > least
