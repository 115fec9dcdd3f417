"""Takes the short last vector out of a nest's vector loop, and aligns the stores of a stencil.

for j in a..b by 4:                                 out[a + lane] = ...
    for lane in 0..min(4, b - j):          =>       for j in 4 * (a // 4) + 4..b - 4 by 4: out[j + lane] = ...
        out[j + lane] = ...                         out[b - 4 + lane] = ...

The first and the last vector may overlap their neighbours only if the statement does not read what it writes.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, Min, affine, maximum, minimum, var
from tilewright.core.intervals import simplify
from tilewright.core.scalar import holds
from tilewright.steps.polyhedral.steady_state import negated
from tilewright.steps.polyhedral.tighten import flatten_extremes, parts_of
from tilewright.tree.nodes import LANES, Assign, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.traversal import rewrite, substitute


def whole_vectors(function: Function) -> Function:
    return replace(function, body=rewrite(function.body, _split))


def _split(node: Node) -> Node:
    if not isinstance(node, Tile) or len(node.loops) < 2 or not isinstance(node.body, Assign):
        return node
    *outer, loop, lane = node.loops
    if lane.binding != LANES or loop.binding or loop.step < 2 or lane.extent is not None or lane.start != Affine():
        return node
    along = (index for expr in (node.body.target, node.body.value) for index in scalar.indices_of(expr))
    if any(index.coefficient(loop.name) != index.coefficient(lane.name) for index in along):
        return node
    if not _is_rest(lane.stop, loop):
        return node
    parts = _parts(loop, lane, node.body)
    return replace(node, loops=tuple(outer), body=parts) if outer else replace(parts, note=node.note)


def _is_rest(count: Affine, loop: Loop) -> bool:
    """Whether `count` is what is left of the loop, up to a step. It may omit an end that whole steps reach."""
    left = minimum(loop.step, flatten_extremes(loop.stop - var(loop.name)))
    own, ends = set(parts_of(count, Min)), set(parts_of(simplify(left, {}), Min))
    omitted = (end + var(loop.name) - loop.start for end in ends - own)
    return own <= ends and all((length % loop.step).constant == 0 for length in omitted)


def _parts(loop: Loop, lane: Loop, statement: Assign) -> Scope:
    width, start, stop, target = loop.step, loop.start, loop.stop, statement.target
    full = replace(lane, stop=affine(width))

    def vector_at(first: Affine) -> Node:
        return Tile((full,), substitute(statement, {loop.name: first}))

    def vectors(first: Affine, end: Affine) -> Node:
        return Tile((replace(loop, start=first, stop=end), full), statement)

    def elements(first: Affine, end: Affine) -> Node:
        return nest([Loop(loop.name, first, end)], substitute(statement, {lane.name: affine(0)}))

    read = [load.buffer for load in scalar.loads(statement.value)]
    last = target.indices[-1] if target.indices else None
    is_contiguous = isinstance(last, Affine) and last.coefficient(loop.name) == 1
    offset = last - var(loop.name) - var(lane.name) if isinstance(last, Affine) and is_contiguous else affine(0)
    if is_contiguous and not statement.combiner and target.buffer not in read:
        aligned = ((start + offset) // width + 1) * width - offset
        parts = vector_at(start), vectors(aligned, stop - width), vector_at(stop - width)
        is_long = holds(flatten_extremes(stop - start - width))
        return Scope((Scope(parts, guard=is_long), Scope((elements(start, stop),), guard=negated(is_long))))
    others = [name for name in read if name != target.buffer]
    head: list[Node] = []
    if is_contiguous and len(set(others)) < len(others):
        aligned = (start + offset).ceil_div(width) * width - offset
        head, start = [elements(start, minimum(stop, aligned))], aligned
    rest = maximum(start, stop - (stop - start) % width)
    return Scope((*head, vectors(start, stop - (width - 1)), elements(rest, stop)))
