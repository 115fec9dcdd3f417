"""The recipe for convolutions, products and pools: a tile of results stays in vector registers through its reduction.

for hb:                  a block of rows, whose staged input stays in cache
    for ko:              a panel of weights, packed in the order in which it is read
        for h, wo:
            sum[w][k] = 0;  for r, s, c: sum[w][k] += input[h + r, w + s, c] * kernel[ko, r, s, c, k];  store
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.choose.candidate import Candidate, Variant
from tilewright.choose.cpu.estimate import Estimate, Nest, Operand
from tilewright.choose.cpu.finalists import LEAST_CYCLES, cheapest
from tilewright.choose.cpu.pointwise import constants_in_order
from tilewright.choose.cpu.roles import LoopRoles, collapsing, ordering, storage_order
from tilewright.choose.cpu.tiling import RegisterTiling, follows_size, is_cold, tiling_steps, unpacks
from tilewright.choose.cpu.windows import window_tile
from tilewright.core import scalar
from tilewright.core.affine import Affine, FloorDiv, Min, Mod
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Load
from tilewright.hardware.instructions import INSTRUCTIONS, MOVE_CYCLES, ROW_CYCLES
from tilewright.hardware.machine import Machine
from tilewright.rewrite.input_sums import GROUP
from tilewright.steps.interleave import longest_chain
from tilewright.steps.step import Simplify
from tilewright.tree.nodes import may_reorder

MAX_TAPS = 7
"""The widest row of a window that is unrolled, so that neighbouring results share their loads."""
CANDIDATES = 4
STREAMING_WIDTHS = (1, 2, 4)
"""In vectors."""
WIDEST, WIDEST_UNPACKING = 8, 4
"""In vectors."""
WEIGHT_UNPACKING = 0.5
"""In a term with packed weights, the work on the weights alone over the rest."""
MAX_ROWS = 16
RAGGED_PENALTY = 1.01
"""A remainder needs its own copy of the code, which is worth a little time."""
FLASH_WEIGHT = 16
"""How many times more that copy is worth on a microcontroller."""
CODE_CYCLES = 16
"""On a microcontroller, the cycles that a layer may spend to do without one instruction in flash."""
BYTE_CYCLES = 2
"""On a microcontroller, the cycles that a layer may spend to do without one byte of RAM."""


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
    best = sorted(tiles, key=lambda pair: pair[1] * _unpacking(roles, pair[0], instruction))
    if not instruction and (window := window_tile(roles, machine, along)):
        best = [(window, 0)]
    # Tiles that load a vector for each operation all reach about the same estimate. What tells them apart is whether
    # their rows share cache sets, which only the cost of their trees shows. So the best of a few widths are built.
    is_open = _only_streams(roles, machine) and any(cycles >= LEAST_CYCLES for _, cycles in best[:1])
    if is_open:
        by_shape = {(tile.rows, tile.width): (tile, cycles) for tile, cycles in reversed(best)}
        best = [pair for (_, width), pair in by_shape.items() if width // nest.lanes in STREAMING_WIDTHS]
    else:
        best = best[: CANDIDATES if machine.target.caches else 1]
    ranked = [replace(tile, instruction=instruction) for tile, _ in best]
    activations = sum(roles.buffers[operand.name].bytes for operand in nest.operands if not operand.packed)

    def cycles(tiling: RegisterTiling) -> float:
        estimate = nest.cycles(tiling.cuts(reduction), along, machine.threads)
        # Layers that all share out rows leave each row with one core. Sharing out channels passes data to and fro.
        crossing = machine.crossing_cycles(activations / machine.threads / 2) if tiling.parallel == along else 0
        staging = sum(_staging_cycles(roles, tiling, name, machine) for name in copies)
        estimate *= _unpacking(roles, tiling, "")
        return estimate + crossing + staging + _refetch_cycles(roles, tiling, machine)

    ordered = [min(_loop_orders(roles, tile, machine), key=cycles) for tile in ranked]
    times = {x: cycles(x) * _remainder_penalty(roles, x, nest.lanes) for x in ordered}
    ordered.sort(key=times.__getitem__)
    variants = {Variant(x.height, x.width): times[x] / (times[ordered[0]] or 1) for x in reversed(ordered)}
    ordered.sort(key=lambda x: Variant(x.height, x.width) != variant)

    def built(tiling: RegisterTiling) -> Candidate | None:
        for moved in dict.fromkeys([tuple(copies), ()]):
            if done := roles.scheduled.attempt(*tiling_steps(roles, tiling, machine, moved)):
                return Candidate(done, nest.cycles(tiling.cuts(reduction), along, machine.threads), variants)
        return None

    count = None if is_open and variant not in variants else 1
    finalists = list(itertools.islice(filter(None, map(built, ordered)), count))
    return cheapest(finalists, machine) if finalists else None


def _unpacking(roles: LoopRoles, tiling: RegisterTiling, instruction: str) -> float:
    """How many times slower a tile is for unpacking its operands. Rows share the weights, and columns the inputs."""
    if instruction:
        return 1 + INSTRUCTIONS[instruction].unpacks * (1 / tiling.height + 1 / tiling.width)
    return 1 + WEIGHT_UNPACKING / tiling.height if unpacks(roles) else 1


def _only_streams(roles: LoopRoles, machine: Machine) -> bool:
    """Whether every loop over the results moves through the data, as in a pool or a depthwise convolution."""
    assert roles.update
    data = [load for load in roles.tensor_loads(roles.update.value) if not roles.is_constant(load)]
    loops = {loop.name for loop in roles.loops}
    is_alone = bool(machine.target.caches) and roles.repeats == 1 and roles.update.value.dtype.is_float
    return is_alone and len(data) == 1 and loops <= scalar.variables(data[0])


def _with_accumulators_of(instruction: str, machine: Machine) -> Machine:
    """The machine with the registers that the instruction's accumulators are in."""
    if not instruction or not (registers := INSTRUCTIONS[instruction].scalar_registers):
        return machine
    # The lanes of a vector of results can be summed in scalars, if the instruction has that many accumulators.
    dot, lanes = INSTRUCTIONS[instruction], machine.lanes(DType.I32)
    if 1 < lanes <= dot.accumulators and not dot.unpacks:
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
    loads = roles.tensor_loads(term)
    if longest_chain(term):  # Its links are interleaved, so each array has one element in registers at a time.
        loads = list({load.buffer: load for load in loads}.values())
    operands = [roles.operand(load, machine) for load in loads]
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


def _heights(roles: LoopRoles, name: str) -> list[int]:
    loop = next(loop for loop in roles.loops if loop.name == name)
    extent = roles.extent(loop)
    if loop.extent is not None or follows_size(loop):
        return list(range(1, min(extent, MAX_ROWS) + 1))
    # In a ragged block, only the last tile of the last block may be short.
    clipped = not loop.start.terms and len(loop.stop.terms) == 1 and isinstance(loop.stop.terms[0][0], Min)
    return [height for height in range(1, MAX_ROWS + 1) if extent % height == 0] if clipped else [1]


def _row_loops(roles: LoopRoles, others: Sequence[str], vectors: Sequence[Load], machine: Machine) -> list[str]:
    """The last two loops, and one further out if its iterations share their vectors of data, as filters do."""
    if not machine.target.caches or all(map(roles.is_constant, vectors)):
        return list(others[-2:])
    sharing = [name for name in others[:-2] if all(name not in scalar.variables(load) for load in vectors)]
    return [*sharing[-1:], *others[-2:]]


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
    may_roll = _only_streams(roles, machine)
    whole = lanes > 1 and not machine.target.caches and not machine.target.issue and math.gcd(vectors, 6) > 1
    # A long term has work enough in few vectors, and needs registers for its own values.
    widest = WIDEST_UNPACKING if unpacks(roles) else WIDEST
    widths = [count for count in range(1, min(vectors, widest) + 1) if not whole or vectors % count == 0]
    if machine.panel and any(map(roles.is_constant, sliding)):
        widths = [
            n for n in widths if machine.suits_panels(n * lanes, extents[along]) or machine.panel % (n * lanes) == 0
        ]
    for rows in [name for name in _row_loops(roles, others, sliding, machine) if len(_heights(roles, name)) > 1] or [
        ""
    ]:
        overlapping = (i for load in sliding for i in load.indices if isinstance(i, Affine) and rows in i.variables)
        taps = next(
            (name for i in overlapping for name in reduction[-1:] if name in i.variables and extents[name] <= MAX_TAPS),
            "",
        )
        for count, height in itertools.product(widths, _heights(roles, rows) if rows else [1]):
            # The inputs that an unrolled window shares stay in registers beside the accumulators.
            fits = not taps or count * (2 * height + extents[taps]) < unit.registers
            if (count * height >= unit.registers or not (fits or may_roll)) and (count, height) != (1, 1):
                continue
            unrolled = taps if fits or not may_roll else ""
            tiling = RegisterTiling(along, count * lanes, rows, height, unrolled, inner=(along, *others))
            estimate = nest.estimate(tiling.cuts(reduction), along)
            if estimate.registers <= machine.tile_registers or (count, height) == (1, 1):
                code = count * height * (nest.instructions + nest.epilogue) if machine.is_microcontroller else 0
                yield tiling, _tile_cycles(estimate) * _remainder_penalty(roles, tiling, lanes) + code * CODE_CYCLES


def _remainder_penalty(roles: LoopRoles, tiling: RegisterTiling, lanes: int) -> float:
    extents, others = roles.extents, [loop.name for loop in roles.loops if loop.name != tiling.vector]
    vectors = math.ceil(extents[tiling.vector] / lanes)
    ragged = bool(extents.get(tiling.rows, 1) % tiling.height) + bool(vectors % (tiling.width // lanes))
    ragged *= FLASH_WEIGHT if Machine(roles.scheduled.target).is_microcontroller else 1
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
    constant = {loop.name for loop in roles.loops if loop.extent is not None or follows_size(loop)}
    shapes = [((), 1, others)]
    for position, name in enumerate(others):
        unit = tile.height if name == tile.rows else 1
        for size in block_sizes(extents[name], unit)[1:] if name in constant else [unit]:
            shapes.append((others[: position + 1], size, others[position + (size == unit) :]))  # type: ignore[arg-type]
    assert roles.update
    data = (load for load in roles.tensor_loads(roles.update.value) if not roles.is_constant(load))
    # Where the data too runs along the vectors and every other loop, as in a pool, it is best walked as it is stored.
    walked = {tile.vector, *(name for name in others if extents[name] > (tile.height if name == tile.rows else 1))}
    streams = all(walked <= scalar.variables(load) for load in data)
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
    spans = [_span(index, sizes, roles) if isinstance(index, Affine) else 1 for index in load.indices]
    size = math.prod(spans) * load.dtype.size
    memories = machine.target.memories
    level = next((memory for memory in reversed(memories) if 2 * size <= (memory.size or math.inf)), memories[0])
    shared = machine.threads if tiling.parallel in tiling.outer else 1
    # A few channels fill little of a vector.
    rate = min(level.write_bandwidth or 16, roles.buffers[name].stored.shape[-1] * load.dtype.size / 2)
    if machine.is_microcontroller:
        rows = math.prod(spans[axis] for axis in roles.buffers[name].order[:-2])
        moves = size / max(machine.target.vector.bytes, 4)
        return blocks * (moves * MOVE_CYCLES + rows * ROW_CYCLES) + size * BYTE_CYCLES
    # Of blocks that cost about the same, the smaller needs less memory.
    return blocks * size / rate / shared + size / 32


def _span(index: Affine, sizes: Mapping[str, int], roles: LoopRoles) -> int:
    """How far a block of `sizes` reaches along a subscript. It covers every value of a collapsed loop's lower digit."""
    span = 1
    for atom, factor in index.terms:
        if isinstance(atom, str):
            span += abs(factor) * (sizes.get(atom, 1) - 1)
        elif isinstance(atom, FloorDiv):
            span += abs(factor) * math.ceil((_span(atom.value, sizes, roles) - 1) / atom.divisor)
        elif isinstance(atom, Mod) and _span(atom.value, sizes, roles) > 1:
            span += abs(factor) * (atom.divisor - 1)
    return span


def _refetch_cycles(roles: LoopRoles, tiling: RegisterTiling, machine: Machine) -> float:
    """The time to read weights again, where a panel and the prefetched one after it push each other out."""
    assert roles.update
    cycles, depth = 0.0, math.prod(roles.extent(loop) for loop in roles.steps)
    for load in roles.tensor_loads(roles.update.value):
        crowded = not machine.holds_two_panels(depth * tiling.width * load.dtype.size)
        if crowded and tiling.rows and is_cold(roles, load, tiling, machine):
            size = roles.buffers[load.buffer].bytes / (machine.threads if tiling.parallel == tiling.vector else 1)
            cycles += size / (machine.target.caches[0].read_bandwidth or 16)
    return cycles
