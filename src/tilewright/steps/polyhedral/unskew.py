"""Once a schedule is complete, moves its skews and shifts out of the subscripts and into the bounds.

for i in max(t + 1, 8 * i_tile)..:        =>      for i in max(1, 8 * i_tile - t)..:
    u[i - t] = u[i - t - 1] + ...                     u[i] = u[i - 1] + ...
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.core.affine import var
from tilewright.steps.polyhedral.tighten import flatten_extremes
from tilewright.tree import traversal
from tilewright.tree.nodes import Assign, Function, Node, Tile, nest
from tilewright.tree.simplify import simplify_tree


def unskew(scheduled: Function, original: Function) -> Function:
    names = {
        op.label: [x.name for x in loops] for op, loops in traversal.leaves(original.body) if isinstance(op, Assign)
    }
    body = traversal.rewrite(scheduled.body, lambda node: _unskewed(node, names))
    return replace(scheduled, body=simplify_tree(body, dict(scheduled.symbols), keep_units=True))


def _unskewed(node: Node, names: Mapping[str, Sequence[str]]) -> Node:
    if not isinstance(node, Tile):
        return node
    loop, body = node.loops[0], _unskewed(nest(node.loops[1:], node.body), names) if node.loops[1:] else node.body
    inner = {x.name for _, loops in traversal.leaves(body) for x in loops}
    offsets = (
        index - var(name)
        for statement in traversal.walk(body)
        if isinstance(statement, Assign)
        for name, index in zip(names.get(statement.label, ()), statement.instance, strict=False)
        if name == loop.name and index.coefficient(name) == 1 and not index.variables & inner
    )
    offset = next(offsets, None)
    if offset is not None and all(isinstance(atom, str) for atom, _ in offset.terms):
        start, stop = (flatten_extremes(bound + offset) for bound in (loop.start, loop.stop))
        loop, body = (
            replace(loop, start=start, stop=stop),
            traversal.substitute(body, {loop.name: var(loop.name) - offset}),
        )
    return replace(node, loops=(loop,), body=body)
