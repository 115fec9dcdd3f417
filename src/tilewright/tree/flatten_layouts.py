"""Rewrites subscripts from a buffer's own axes to those of the array that stores it.

Axes of one are dropped, and neighbours that are only used as the digits of one index are joined.

    x: [1, 64, 7, 7] as (d0, d2, d3, d1)        x: [49, 64]
    x[0, c, p // 7, p % 7]                 =>   x[p, c]
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.intervals import divisions, simplify
from tilewright.core.scalar import Expr, Load
from tilewright.core.sizes import is_fixed
from tilewright.tree.nodes import Buffer, Function, Node, Scope
from tilewright.tree.simplify import simplify_function
from tilewright.tree.traversal import expressions, map_loads, map_own_expressions, rewrite, walk

Indices = tuple[Affine | Expr, ...]
Change = Callable[[tuple[Buffer, ...], Node], tuple[tuple[Buffer, ...], Node]]


def flatten_layouts(function: Function) -> Function:
    function = simplify_function(_for_all_buffers(function, _store))
    # Once two digits are joined, the loops' ranges may show that they cancel with a third.
    while (joined := _for_all_buffers(function, _join_digits)) != function:
        function = simplify_function(joined)
    return function


def _for_all_buffers(function: Function, change: Change) -> Function:
    def rule(node: Node) -> Node:
        if not isinstance(node, Scope) or not node.buffers:
            return node
        buffers, changed = change(node.buffers, node)
        assert isinstance(changed, Scope)
        return replace(changed, buffers=buffers)

    parameters, body = change(function.parameters, rewrite(function.body, rule))
    return replace(function, parameters=parameters, body=body)


def _store(buffers: tuple[Buffer, ...], body: Node) -> tuple[tuple[Buffer, ...], Node]:
    layouts = {buffer.name: buffer.stored for buffer in buffers if is_fixed(buffer.shape)}

    def locate(load: Load) -> Load:
        if (layout := layouts.get(load.buffer)) is None:
            return load
        located = zip(layout.locate(load.indices), layout.shape, strict=True)
        return Load(load.buffer, tuple([index for index, extent in located if extent != 1]), load.dtype)

    def flat(buffer: Buffer) -> Buffer:
        return replace(buffer, shape=tuple(n for n in buffer.stored.shape if n != 1), layout=None)

    return tuple(flat(x) if x.name in layouts else x for x in buffers), map_loads(body, locate)


def _joined(indices: Indices, position: int, extent: int) -> tuple[Indices, bool]:
    """Joins subscripts `position - 1` and `position`, and says whether that cancels a quotient with its remainder."""
    upper, lower = indices[position - 1 : position + 1]
    assert isinstance(upper, Affine) and isinstance(lower, Affine)
    joined = simplify(upper * extent + lower, {})
    # Where only one of the two goes, as for the corner of a patch, they read better apart.
    saved = divisions(upper) + divisions(lower) - divisions(joined) > 1
    return (*indices[: position - 1], joined, *indices[position + 1 :]), saved


def _join_digits(buffers: tuple[Buffer, ...], body: Node) -> tuple[tuple[Buffer, ...], Node]:
    used: Mapping[str, set[Load]] = {buffer.name: set() for buffer in buffers}
    for load in (load for node in walk(body) for expr in expressions(node) for load in scalar.loads(expr)):
        if load.buffer in used:
            used[load.buffer].add(load)
    result, moved = [], {}
    for buffer in buffers:
        shape, elements = buffer.shape, {load: load.indices for load in used[buffer.name]}
        has_digits = any(isinstance(x, Affine) and divisions(x) for indices in elements.values() for x in indices)
        for p in reversed(range(1, len(shape))) if has_digits and is_fixed(shape) else ():
            if not all(isinstance(index, Affine) for indices in elements.values() for index in indices[p - 1 : p + 1]):
                continue
            joined = {load: _joined(indices, p, shape[p]) for load, indices in elements.items()}
            if any(saved for _, saved in joined.values()):
                elements = {load: indices for load, (indices, _) in joined.items()}
                shape = (*shape[: p - 1], shape[p - 1] * shape[p], *shape[p + 1 :])
        if shape != buffer.shape:
            moved.update({load: replace(load, indices=indices) for load, indices in elements.items()})
        result.append(replace(buffer, shape=shape))
    return tuple(result), _replace_loads(body, moved) if moved else body


def _replace_loads(body: Node, moved: Mapping[Load, Load]) -> Node:
    def rule(node: Node) -> Node:
        return map_own_expressions(node, swap)

    def swap(expr: Expr) -> Expr:
        # Parents first, since a load's key includes the loads in its subscripts.
        return scalar.map_children(moved.get(expr, expr) if isinstance(expr, Load) else expr, swap)

    return rewrite(body, rule)
