"""Finds a better mapping for one statement of a nest than a thread for each result, and lets `cost` decide.

| A statement that                                  | May get                                                |
| sums products of two arrays                       | the tiles of a model's product                         |
| updates one element in its innermost loops        | a register for that element                            |
| is a sum whose order is free                      | a block for each result, whose warps end with shuffles |
| reads an array at several neighbouring subscripts | a block for each tile, with its halo in shared memory  |
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tilewright.choose.gpu.choice import best_product, cheapest
from tilewright.choose.gpu.products import find_product
from tilewright.choose.gpu.rows import threads_for_row
from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.checks import has_checks
from tilewright.core.intervals import Ranges, interval
from tilewright.core.sizes import is_fixed
from tilewright.kernel.directive import Directive
from tilewright.steps.binding import Bind
from tilewright.steps.gpu_threads import Grid, Spread
from tilewright.steps.loops import Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.step import fresh_name
from tilewright.steps.storage import Stage
from tilewright.steps.sums import Accumulate
from tilewright.tree.launches.forms import WARP, band_of, most_trips
from tilewright.tree.nodes import BLOCKS, THREADS, Assign, Function, Loop
from tilewright.tree.regions import ranges_inside, trip_count
from tilewright.tree.traversal import declarations, leaves, walk

STENCIL_TILES = {1: (256,), 2: (16, 32), 3: (4, 4, 32)}
"""The results of one block, by the number of loops that are tiled."""
LEAST_READS = 3
"""How many elements of an array each result must read, before a copy in shared memory can pay."""


def choose_for_statement(start: Scheduled, label: str) -> Scheduled:
    """What this leaves unbound is for `grid`."""
    function = start.function
    (statement, loops), *copies = (
        (op, loops) for op, loops in leaves(function.body) if isinstance(op, Assign) and op.label == label
    )
    if copies or any(loop.binding for loop in loops):
        return start
    moving = scalar.variables(statement.target)
    own = next(band for band, body in map(band_of, walk(function.body)) if body == statement)
    outer = own[: max((p + 1 for p, loop in enumerate(own) if loop.name in moving), default=0)]
    summed, ranges = own[len(outer) :], ranges_inside(loops, dict(function.symbols))
    may_hold = summed and _exists(statement, summed, function, ranges)
    held = start.attempt(Accumulate(summed[0].name, label)) if may_hold else None
    product = find_product(held.function, label, start.target) if held and all(x.extent for x in summed) else None
    if held and product and (tiled := best_product(held, product)):
        return tiled
    plain = held or start
    if has_checks(statement.value) or any(map(scalar.children, (statement.target, *scalar.loads(statement.value)))):
        return plain  # A check that fails ends its thread, so no other thread may wait for it.
    in_rows = _in_rows(start, label, outer, summed, ranges) if held else None
    others = [in_rows, _staged(plain, statement, outer, summed, ranges)]
    if not any(others):
        return plain
    candidates = [plain, *filter(None, others)]
    complete = [x.then(Grid(of=label)) for x in candidates]
    return candidates[complete.index(cheapest(start, complete, [label]))]


def _exists(statement: Assign, summed: Sequence[Loop], function: Function, ranges: Ranges) -> bool:
    """Whether the target is an element of its array, even in the iterations where the sum has no terms."""
    shape = declarations(function)[statement.target.buffer].shape
    ends = (interval(x, ranges) if isinstance(x, Affine) else (-1, 0) for x in statement.target.indices)
    is_within = is_fixed(shape) and all(low >= 0 and high < n for (low, high), n in zip(ends, shape, strict=True))
    return is_within or all(interval(trip_count(loop), ranges)[0] > 0 for loop in summed)


def _in_rows(
    start: Scheduled, of: str, outer: Sequence[Loop], summed: Sequence[Loop], ranges: Ranges
) -> Scheduled | None:
    if (length := most_trips(summed[-1], ranges)) < WARP:
        return None
    steps: list[Directive] = [Bind(loop.name, BLOCKS, of) for loop in outer]
    if not outer:  # One block has the whole sum.
        first, block = summed[0], fresh_name(start.function, "block")
        steps += [Split(first.name, most_trips(first, ranges), block, first.name, of), Bind(block, BLOCKS, of)]
    threads = threads_for_row(length, math.prod(most_trips(loop, ranges) for loop in outer), start.target)
    return start.attempt(*steps, Spread(summed[-1].name, threads, of))


def _staged(
    start: Scheduled, statement: Assign, outer: Sequence[Loop], summed: Sequence[Loop], ranges: Ranges
) -> Scheduled | None:
    of, tiled = statement.label, outer[-len(STENCIL_TILES) :]
    arrays = list(_with_halos(statement, tiled, summed, ranges))
    if not tiled or not arrays:
        return None
    blocks, names = [fresh_name(start.function, f"{x.name}_block") for x in tiled], [x.name for x in tiled]
    steps: list[Directive] = [
        Split(name, extent, block, name, of)
        for name, block, extent in zip(names, blocks, STENCIL_TILES[len(tiled)], strict=True)
    ]
    steps += [Reorder((*blocks, *names), of)] if len(tiled) > 1 else []
    steps += [Bind(name, BLOCKS, of) for name in (*(x.name for x in outer[: -len(tiled)]), *blocks)]
    steps += [Bind(name, THREADS, of) for name in names]
    shared = next(x.name for x in start.target.memories if x.kind == "scratchpad")
    steps += [Stage(x, blocks[-1], of, shared, name=fresh_name(start.function, f"{x}_tile")) for x in arrays]
    return start.attempt(*steps)


def _with_halos(statement: Assign, tiled: Sequence[Loop], summed: Sequence[Loop], ranges: Ranges) -> Iterator[str]:
    """The arrays that move with all the loops `tiled`, and whose elements neighbouring results share."""
    loads, names = list(dict.fromkeys(scalar.loads(statement.value))), {loop.name for loop in tiled}
    for array in dict.fromkeys(x.buffer for x in loads if x.buffer != statement.target.buffer):
        own = [x for x in loads if x.buffer == array]
        sliding = {
            name for x in own for index in scalar.indices_of(x) if index.variables & names for name in index.variables
        }
        window = math.prod(most_trips(loop, ranges) for loop in summed if loop.name in sliding)
        if len(own) * window >= LEAST_READS and all(names <= scalar.variables(x) for x in own):
            yield array
