"""Tiles a matrix product, or a convolution as one, for a GPU: a block has a tile of sums, and each thread a part of it.

for m_block, n_block on blocks:
    for k_tile:
        copy a tile of each operand to shared memory, one iteration ahead
        for each thread: for k: sum[i, j] += left[i] * right[j]       (or for each warp, on tensor cores)
    for each thread: output = ... sum[i, j]
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.dtypes import DType
from tilewright.core.names import Namer
from tilewright.core.scalar import Load
from tilewright.core.sizes import size, typical
from tilewright.cost.gpu import OTHER_REGISTERS, LaunchWork, launch_cost, resident_blocks
from tilewright.hardware.instructions import offered
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Directive
from tilewright.kernel.reads import reads_of
from tilewright.steps.binding import Bind, Tensorize, Unroll, suits_tensor_cores
from tilewright.steps.gpu_tiles import DropGuards, PadLoop, StageOperand
from tilewright.steps.layouts import Relayout
from tilewright.steps.loops import Collapse, Distribute, Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.scheduled import Scheduled
from tilewright.tree.launches.forms import TENSOR_CORES, VECTOR_BYTES, WARP, spacing
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import BLOCKS, REGISTERS, THREADS, WARPS, Assign, Buffer, Function, Loop, Tile
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import declarations, leaves, walk

LEAST_SIDE = 4
LEAST_DEPTH = 8
LEAST_MACS = 1 << 14
MOST_SUM_BYTES = 256
"""The sums of one thread, which must leave it registers for its operands and addresses."""

# The rows and the columns of a block, and then those of a thread or of a warp.
_THREAD_TILES = (
    (128, 128, 8, 8), (128, 64, 8, 4), (64, 128, 4, 8), (64, 64, 4, 4), (64, 32, 4, 4), (32, 64, 4, 4), (128, 16, 4, 4),
    (32, 32, 2, 4), (16, 32, 2, 2), (32, 16, 2, 2),
)  # fmt: skip
_WARP_TILES = (
    (128, 128, 64, 32), (128, 64, 32, 32), (64, 128, 32, 32), (64, 64, 32, 32), (64, 32, 32, 16), (32, 64, 16, 32),
    (32, 32, 16, 16), (16, 64, 16, 16), (64, 16, 16, 16),
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Matrices:
    """The loops of a product by their roles, each group outermost first. Each of the last three becomes one loop."""

    label: str
    outer: tuple[Loop, ...]
    """The loops over results, in their present order."""
    batch: tuple[Loop, ...]
    rows: tuple[Loop, ...]
    columns: tuple[Loop, ...]
    depth: tuple[Loop, ...]
    left: Load
    right: Load
    update: Assign
    instruction: str
    """The instruction of the tensor cores that may compute it, if one does."""

    @property
    def sizes(self) -> tuple[int, ...]:
        groups = (self.batch, self.rows, self.columns, self.depth)
        return tuple(math.prod(typical(size(loop.stop - loop.start)) for loop in group) for group in groups)


@dataclass(frozen=True, slots=True)
class BlockTile:
    rows: int
    columns: int
    own_rows: int
    own_columns: int
    depth: int


def find_product(function: Function, label: str, target: Target) -> Matrices | None:
    """For a statement that sums into a register, and then stores that."""
    found = [(op, loops) for op, loops in leaves(function.body) if isinstance(op, Assign) and op.label == label]
    if len(found) != 3:
        return None
    (_, outer), (update, every), (store, _) = found
    buffers, names, ranges = (
        declarations(function),
        {x.name for x in every},
        ranges_inside(every, dict(function.symbols)),
    )
    reads = [
        x.load for x in reads_of(update.value) if x.load.buffer != update.target.buffer and scalar.variables(x.load)
    ]
    if len(reads) != 2 or any(x.step != 1 or names & (x.start.variables | x.stop.variables) for x in every):
        return None
    ordered = sorted(outer, key=lambda loop: -spacing(store.target, buffers[store.target.buffer], loop.name, ranges))
    uses = [scalar.variables(load) for load in reads]
    groups = [_joinable([x for x in ordered if x.name in own - other]) for own, other in (uses, uses[::-1])]
    depth = every[len(outer) :]
    if not all(groups) or not depth or _joinable(depth) != depth or any(map(scalar.children, reads)):
        return None
    side = int(ordered.index(groups[0][-1]) > ordered.index(groups[1][-1]))
    batch = tuple(loop for loop in ordered if loop not in (*groups[0], *groups[1]))
    fitting = (x.name for x in offered(target.vector.instructions, "mma") if suits_tensor_cores(x, update))
    rows, columns, left, right = groups[side], groups[1 - side], reads[side], reads[1 - side]
    product = Matrices(label, outer, batch, rows, columns, depth, left, right, update, next(fitting, ""))
    _, m, n, k = product.sizes
    return product if min(m, n) >= LEAST_SIDE and k >= LEAST_DEPTH and math.prod(product.sizes) >= LEAST_MACS else None


def _joinable(loops: Sequence[Loop]) -> tuple[Loop, ...]:
    """The last few, of which only the first may have a run-time extent."""
    first = max((p for p, loop in enumerate(loops) if not loop.extent), default=0)
    return tuple(loops[first:])


def tiles_for(product: Matrices, target: Target, parts: int = 1) -> list[tuple[float, BlockTile]]:
    """The tiles that fit the device, best first, each with its estimated cycles. `parts` cuts the sum."""
    batch, m, n, k = product.sizes
    size, k = max(product.left.dtype.size, product.right.dtype.size), k // parts
    depth = 16 if not product.instruction or k <= 16 else (128 if k >= 256 else 64) // size
    ranked = []
    for tile in (BlockTile(*x, depth) for x in (_WARP_TILES if product.instruction else _THREAD_TILES)):
        work = _work(product, tile, batch * parts * math.ceil(m / tile.rows) * math.ceil(n / tile.columns), k)
        work.distinct_bytes = batch * size * ((m + n) * k + m * n) * parts
        sums = tile.rows * tile.columns // work.threads * product.update.target.dtype.size
        if sums <= MOST_SUM_BYTES and resident_blocks(work, target):
            ranked.append((launch_cost(work, target).cycles, work.sector_bytes, tile))
    return [(cycles, tile) for cycles, _, tile in sorted(ranked, key=lambda entry: entry[:2])]


def _work(product: Matrices, tile: BlockTile, blocks: int, depth: int) -> LaunchWork:
    """In closed form, what `cost` finds in the tree."""
    size, steps = max(product.left.dtype.size, product.right.dtype.size), math.ceil(depth / tile.depth)
    owners = tile.rows * tile.columns // (tile.own_rows * tile.own_columns)
    threads = owners * WARP if product.instruction else owners
    macs = blocks * steps * tile.depth * tile.rows * tile.columns
    staged = (tile.rows + tile.columns) * tile.depth * size
    registers = OTHER_REGISTERS + tile.rows * tile.columns // threads * product.update.target.dtype.size // 4
    work = LaunchWork(blocks, threads, registers, 2 * (staged + (tile.rows + tile.columns) * VECTOR_BYTES))
    copied, loaded = blocks * steps * staged, macs * size * (1 / tile.own_rows + 1 / tile.own_columns)
    work.sector_bytes, work.round_trips = copied + blocks * tile.rows * tile.columns * size, 1 + steps
    work.instructions = (5 * copied + loaded) / VECTOR_BYTES / WARP
    if product.instruction:
        work.tensor_macs, work.shared_traffic = macs * size / 2, copied + loaded
        work.instructions += macs / (16 * 8 * TENSOR_CORES[product.instruction])
    else:
        work.operations = macs * (2 if product.update.target.dtype is DType.F64 else 1)
        work.shared_traffic = copied + loaded / 2
        work.instructions += macs / WARP
    return work


def tile_product(start: Scheduled, product: Matrices, tile: BlockTile) -> Scheduled | None:
    function, of = start.function, product.label
    loops = (loop.name for node in walk(function.body) if isinstance(node, Tile) for loop in node.loops)
    own = {loop.name for loop in (*product.outer, *product.depth)}
    buffers = declarations(function)
    # Loops of one name may stand beside each other, so only this nest's own and the arrays are in the way.
    fresh = Namer([*own, *buffers, *dict(function.symbols)])
    steps: list[Directive] = list(weight_layouts((product.left, product.right), product.depth, buffers, False))
    order = (*product.batch, *product.rows, *product.columns)
    if order != product.outer:
        steps.append(Reorder(tuple(loop.name for loop in order), of))
    m, n, k = (joined(group, fresh, of, steps) for group in (product.rows, product.columns, product.depth))
    m_block, n_block, k_tile = fresh(f"{m}_block"), fresh(f"{n}_block"), fresh(f"{k}_tile")
    cuts = ((m, tile.rows, m_block), (n, tile.columns, n_block), (k, tile.depth, k_tile))
    steps += [Split(name, extent, outer, name, of) for name, extent, outer in cuts]
    steps.append(Reorder((m_block, n_block, m, n), of))
    steps += [Bind(name, BLOCKS, of) for name in (*(loop.name for loop in product.batch), m_block, n_block)]
    lengths = (
        math.prod(loop.extent or 1 for loop in x) if x[0].extent else 1
        for x in (product.rows, product.columns, product.depth)
    )
    pads = [
        PadLoop(name, extent, of) for (name, extent, _), length in zip(cuts, lengths, strict=True) if length % extent
    ]
    steps += [*pads, Distribute(m, of), Reorder((k_tile, m, n, k), of)]
    if (scheduled := start.attempt(*steps)) is None:
        return None
    assert start.target.gpu
    shared = next(x.name for x in start.target.memories if x.kind == "scratchpad")
    names, along_depth, fresh_array = [], [], Namer([*buffers, *loops, m, n, k])
    for load, axis in ((product.left, m), (product.right, n)):
        names.append(fresh_array(f"{load.buffer}_tile"))
        along_depth.append(_runs_along(scheduled.function, of, load.buffer, k, axis))
        # Rows that are 16 bytes longer start in other banks. Fragments of float32 are read four rows at a time.
        padding = VECTOR_BYTES // load.dtype.size if along_depth[-1] else 8 if product.instruction else 0
        if (
            scheduled := scheduled.attempt(StageOperand(load.buffer, k_tile, names[-1], of, shared, 2, padding))
        ) is None:
            return None
    steps = [DropGuards(of)] if pads else []
    if product.instruction:
        steps += _on_warps(product, tile, (m, n, k), fresh)
    else:
        steps += _on_threads(product, tile, (m, n, k), along_depth, fresh)
        parts = (fresh_array(f"{load.buffer}_part") for load in (product.left, product.right))
        steps += [StageOperand(name, k, part, of, REGISTERS) for name, part in zip(names, parts, strict=True)]
    return scheduled.attempt(*steps)


def joined(loops: Sequence[Loop], fresh: Namer, of: str, steps: list[Directive]) -> str:
    """The name of the one loop that these become, by the steps that are added to `steps`."""
    name = loops[-1].name
    for loop in reversed(loops[:-1]):
        steps.append(Collapse(loop.name, name, both := fresh(loop.name + name), of))
        name = both
    return name


def weight_layouts(
    loads: Sequence[Load], depth: Sequence[Loop], buffers: Mapping[str, Buffer], depth_last: bool
) -> Iterator[Relayout]:
    """Stores each constant with the axes of the sum together and in its order: last, or else before the others."""
    names = [loop.name for loop in depth]

    def place(index: object) -> int:
        summed = [names.index(x) for x in index.variables if x in names] if isinstance(index, Affine) else []
        return max(summed, default=-1 if depth_last else len(names))

    for load in loads:
        buffer = buffers[load.buffer]
        order = sorted(range(len(buffer.shape)), key=lambda p: (buffer.shape[p] != 1, place(load.indices[p])))
        is_read_once = sum(other.buffer == load.buffer for other in loads) == 1
        long = [[p for p in axes if buffer.shape[p] != 1] for axes in (order, buffer.order)]
        if buffer.constant and is_read_once and long[0] != long[1]:
            yield Relayout.to(buffer, Layout.ordered(buffer.shape, order))


def _runs_along(function: Function, of: str, array: str, depth: str, axis: str) -> bool:
    """Whether the array's elements lie closer along the loop `depth` than along `axis`."""
    updates = ((op, loops) for op, loops in leaves(function.body) if isinstance(op, Assign) and op.label == of)
    update, loops = next((op, loops) for op, loops in updates if loops[-1].name == depth)
    load = next(x for x in scalar.loads(update.value) if x.buffer == array)
    ranges, buffer = ranges_inside(loops, dict(function.symbols)), declarations(function)[array]
    return spacing(load, buffer, depth, ranges) <= spacing(load, buffer, axis, ranges)


def _on_threads(
    product: Matrices, tile: BlockTile, names: tuple[str, str, str], along_depth: Sequence[bool], fresh: Namer
) -> list[Directive]:
    """Neighbouring threads take neighbouring runs of a tile, as long as one read of shared memory."""
    of, steps, threads, inner = product.label, list[Directive](), [], []
    sides = ((tile.rows, tile.own_rows, product.left), (tile.columns, tile.own_columns, product.right))
    for name, (whole, own, load), is_across in zip(names, sides, along_depth, strict=False):
        run = 1 if is_across else min(own, VECTOR_BYTES // load.dtype.size)
        threads.append(fresh(f"{name}_thread"))
        if run == own:
            steps.append(Split(name, run, threads[-1], name, of))
            inner.append(name)
            continue
        within = [fresh(f"{name}_run")] if run > 1 else []
        steps += [Split(name, run, name, x, of) for x in within]
        steps.append(Split(name, whole // own, name, threads[-1], of))
        inner += [name, *within]
    steps += [Reorder((*threads, *inner), of), Reorder((names[2], *inner), of)]
    return [*steps, *(Bind(x, THREADS, of) for x in threads), *(Unroll(x, of=of) for x in (names[2], *inner))]


def _on_warps(product: Matrices, tile: BlockTile, names: tuple[str, str, str], fresh: Namer) -> list[Directive]:
    """Gives each thread the sums that the instruction leaves in it."""
    (m, n, k), of = names, product.label
    m_warp, n_warp = fresh(f"{m}_warp"), fresh(f"{n}_warp")
    half, group, member, pair = map(fresh, ("half", "group", "member", "pair"))
    inner = (m, half, n, pair)
    return [
        Split(m, tile.own_rows, m_warp, m, of),
        Split(m, 16, m, half, of),
        Split(half, 8, half, group, of),
        Split(n, tile.own_columns, n_warp, n, of),
        Split(n, 8, n, member, of),
        Split(member, 2, member, pair, of),
        Reorder((m_warp, n_warp, group, member, *inner), of),
        *(Bind(x, WARPS, of) for x in (m_warp, n_warp)),
        *(Bind(x, THREADS, of) for x in (group, member)),
        *(Unroll(x, of=of) for x in inner),
        Tensorize(product.instruction, (*inner, k), of),
    ]
