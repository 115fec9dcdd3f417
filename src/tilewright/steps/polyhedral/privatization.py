"""Gives each iteration of a loop its own copy of an array that it fills before it reads it.

for q:                                       for q:
    for p: sum[p] = ...           =>             buffer sum_own[n]
    for p: A[q, p] = sum[p]                      for p: sum_own[p] = ...
                                                 for p: A[q, p] = sum_own[p]
                                                 if q is the last: for p: sum[p] = sum_own[p]
"""

from __future__ import annotations

import math
from dataclasses import replace

import islpy as isl

from tilewright.core.affine import Affine, Symbol, var
from tilewright.core.names import Namer
from tilewright.core.scalar import Load, holds
from tilewright.core.sizes import bound, size, typical
from tilewright.steps.polyhedral.expansion import MAX_COPIES, is_straight
from tilewright.steps.polyhedral.model import Statement, statements_of, union
from tilewright.steps.polyhedral.steady_state import copy_for
from tilewright.tree import traversal
from tilewright.tree.blocks import has_blocks
from tilewright.tree.nodes import Assign, Buffer, Function, Loop, Node, Scope, Tile
from tilewright.tree.polyhedra import Space
from tilewright.tree.regions import accesses, footprint, loop_span


def privatize_arrays(function: Function) -> Function:
    loops = {loop.name for _, around in traversal.leaves(function.body) for loop in around}
    buffers = traversal.declarations(function)
    fresh = Namer([*loops, *buffers])

    def visit(node: Node, outer: tuple[Loop, ...], visible: frozenset[str]) -> Node:
        if isinstance(node, Scope) and node.guard is None:
            inside = visible if outer else visible | {buffer.name for buffer in node.buffers}
            return traversal.map_children(node, lambda child: visit(child, outer, inside))
        if not isinstance(node, Tile) or is_straight(node.body) or has_blocks(node):
            return node
        around, body = outer + node.loops, node.body
        for name in sorted(traversal.written_buffers(body) & traversal.read_buffers(body) & visible):
            body = _with_own(function, around, body, buffers[name], fresh) or body
        return replace(node, body=body)

    return replace(function, body=visit(function.body, (), frozenset(x.name for x in function.parameters)))


def _with_own(function: Function, loops: tuple[Loop, ...], body: Node, array: Buffer, fresh: Namer) -> Node | None:
    touches = [access for access in accesses(body) if access.element.buffer == array.name]
    names = {loop.name for loop in loops}
    indices = [index for access in touches for index in access.element.indices]
    if not indices or not all(isinstance(x, Affine) and not x.variables & names for x in indices):
        return None
    if any(abs(x.step) > 1 or (x.start.variables | x.stop.variables) & names for x in loops):
        return None
    box = footprint(touches, array, dict(function.symbols)) or ()
    if not all(isinstance(x, Symbol) for span in box for x in span.first.variables | span.last.variables):
        return None
    shape = tuple(size(span.last - span.first + 1) for span in box)
    last = loop_span(loops[-1])
    trips = last.last - last.first + 1
    if not all(isinstance(x, Symbol) for x in trips.variables) or min(map(bound, shape)) < 1:
        return None
    if math.prod(map(typical, (*shape, size(trips)))) > MAX_COPIES:
        return None
    axes = tuple(Loop(fresh(f"{array.name}_{axis}"), span.first, span.last + 1) for axis, span in enumerate(box))
    element = array.at(*(var(axis.name) for axis in axes))
    first = next(access.node for access in touches if access.is_write)
    if not isinstance(first, Assign) or not _is_filled_first(
        function, loops, body, array, Tile(axes, copy_for(first, element, element))
    ):
        return None
    own = Buffer(fresh(f"{array.name}_own"), array.dtype, shape)

    def moved(load: Load) -> Load:
        if load.buffer != array.name:
            return load
        return own.at(*(x - span.first for x, span in zip(load.indices, box, strict=True) if isinstance(x, Affine)))

    is_last = holds(*((var(x.name) + x.step - x.stop) * x.step for x in loops))
    result = Scope((Tile(axes, copy_for(first, element, moved(element))),), guard=is_last)
    return Scope((traversal.map_loads(body, moved), result), (own,))


def _is_filled_first(function: Function, loops: tuple[Loop, ...], body: Node, array: Buffer, final: Node) -> bool:
    """Whether every read, with those of `final`, follows a sure write in the same iteration."""
    others = tuple(x for x in traversal.declarations(function).values() if x.name != array.name)
    tree = Tile(loops, Scope((body, final), (array,)))
    statements = statements_of(Function("", others, tree, function.symbols))
    depth = max(len(statement.loops) for statement in statements)

    def relations(is_write: bool, among: list[Statement]) -> isl.UnionMap:
        found = (x for s in among for x in s.references if x.element.buffer == array.name and x.is_write == is_write)
        return union(x.relation for x in found)

    flow = isl.UnionAccessInfo.from_sink(relations(False, statements))
    flow = flow.set_must_source(relations(True, [x for x in statements if x.space.exact]))
    unset = flow.set_schedule_map(union(x.times(depth) for x in statements)).compute_flow().get_may_no_source()
    return bool(unset.intersect_params(Space(function.symbols).context()).is_empty())
