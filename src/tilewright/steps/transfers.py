"""The loop nests that move a window between its array and a staged buffer, and that write its padding."""

from __future__ import annotations

from dataclasses import replace

from tilewright.core.affine import Affine, affine, maximum, minimum, var
from tilewright.core.dtypes import DType
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.kernel.window import Window
from tilewright.tree.nodes import COPY, LANES, Assign, Buffer, Loop, Node, Tile, nest


def loops_within(part: Window, name: str, ranges: Ranges) -> list[Loop]:
    """For each axis, a loop over the elements of the window that are needed and lie within the array."""
    loops = []
    for p, (first, step, span, extent) in enumerate(
        zip(part.origin, part.steps, part.needed, part.source.shape, strict=True)
    ):
        start = maximum(*((x - first).ceil_div(step) for x in (affine(0), span.first)))
        stop = minimum(*((x - first).ceil_div(step) for x in (affine(extent), span.last + 1)))
        loops.append(Loop(f"{name}_{p}", simplify(start, ranges), simplify(stop, ranges)))
    return loops


def transfer(part: Window, local: Buffer, ranges: Ranges, back: bool, by_engine: bool) -> Node:
    """Copies the window into `local`, or `back` out of it."""
    loops = loops_within(part, local.name, ranges)
    near = local.at(*(var(loop.name) for loop in loops))
    far = part.source.at(
        *(first + var(loop.name) * step for loop, first, step in zip(loops, part.origin, part.steps, strict=True))
    )
    move = Assign(far, near, label=f"{local.name}_back") if back else Assign(near, far, label=local.name)
    move, ordered = replace(move, injective=not back), tuple(loops[position] for position in local.order)
    return Tile(ordered, move, instruction=COPY) if by_engine and loops else nest(ordered, move)


def padding(part: Window, local: Buffer, ranges: Ranges, vector_bytes: int) -> list[Node]:
    """Sets the part of a window that lies beyond its array, on each side of each axis. No copy touches that part."""
    inside = loops_within(part, local.name, ranges)
    loops = [Loop.over(loop.name, count) for loop, count in zip(inside, part.shape, strict=True)]
    lanes, nests = max(1, vector_bytes // local.dtype.size), list[Node]()
    if part.fill is None:
        return nests
    # A vector must stay within one block of a blocked axis.
    lanes = lanes if local.stored.indices[-1].variable else min(lanes, local.stored.shape[-1])
    store = Assign(local.at(*(var(x.name) for x in loops)), part.fill, label=f"{local.name}_padding", injective=True)
    for p in (p for p in local.order if p in part.padded):
        first, step, count = part.origin[p], part.steps[p], part.shape[p]
        before, after = ((edge - first).ceil_div(step) for edge in (affine(0), affine(part.source.shape[p])))
        for start, stop in ((affine(0), minimum(before, count)), (maximum(after, 0), affine(count))):
            if interval(stop - start, ranges)[1] > 0:
                loops[p] = Loop(inside[p].name, simplify(start, ranges), simplify(stop, ranges))
                nests.append(_by_vectors([loops[q] for q in local.order], store, lanes))
        loops[p] = inside[p]
    return nests


def _by_vectors(loops: list[Loop], store: Assign, lanes: int) -> Node:
    *outer, inner = loops
    if lanes == 1 or store.target.dtype is DType.BOOL:
        return Tile(tuple(loops), store)
    count, lane = inner.stop - inner.start, f"{inner.name}_lane"
    element: Affine = inner.start + var(inner.name) * lanes + var(lane)
    vectors = Loop.over(inner.name, count.ceil_div(lanes))
    within = Loop.over(lane, minimum(lanes, count - var(inner.name) * lanes), LANES)
    indices = tuple(element if index == var(inner.name) else index for index in store.target.indices)
    return Tile((*outer, vectors, within), replace(store, target=replace(store.target, indices=indices)))
