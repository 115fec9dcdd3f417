"""In a sliced layer, moves the filling of a buffer out of the loops that it does not depend on.

for k, h:                                    for k:
    buffer kernel_cache                          buffer kernel_cache
    copy kernel_cache <- kernel[k]     =>        copy kernel_cache <- kernel[k]
    ...                                          for h: ...
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.tree.copies import has_transfers
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.traversal import free_variables, leaves, local_buffers, read_buffers, rewrite, written_buffers


def hoist_copies(function: Function) -> Function:
    return replace(function, body=rewrite(function.body, _hoist)) if has_transfers(function.body) else function


def _hoist(node: Node) -> Node:
    if isinstance(node, Scope):
        return _merged(node)
    if not isinstance(node, Tile) or not isinstance(scope := node.body, Scope):
        return node
    *outer, loop = node.loops
    if loop.binding or node.instruction or not loop.extent or scope.guard is not None:
        return node
    moved: list[Buffer] = []
    names = set[str]()
    # What is made of hoisted buffers only can follow them.
    while more := [x for x in scope.buffers if x.name not in names and _is_invariant(x, scope, loop, names)]:
        moved += more
        names |= {buffer.name for buffer in more}
    if not moved:
        return node
    makers = [child for child in scope.children if written_buffers(child) & names]
    kept = tuple(child for child in scope.children if not written_buffers(child) & names)
    inside = replace(scope, children=kept, buffers=tuple(x for x in scope.buffers if x.name not in names))
    hoisted = Scope((*makers, replace(node, loops=(loop,), body=inside)), tuple(moved))
    return _hoist(nest(outer, hoisted)) if outer else hoisted


def _merged(scope: Scope) -> Scope:
    """Dissolves the plain scopes inside this one, so that their buffers and children can move on too."""
    for position, child in enumerate(scope.children):
        if (
            isinstance(child, Scope)
            and child == Scope(child.children, child.buffers)
            and any(x.level != REGISTERS for x in child.buffers)
        ):
            others = Scope(scope.children[:position] + scope.children[position + 1 :])
            if {x.name for x in child.buffers}.isdisjoint(x.name for x in local_buffers(others)):
                children = (*scope.children[:position], *child.children, *scope.children[position + 1 :])
                return _merged(replace(scope, children=children, buffers=scope.buffers + child.buffers))
    return scope


def _is_invariant(buffer: Buffer, scope: Scope, loop: Loop, hoisted: set[str]) -> bool:
    """Whether every iteration gives it the same contents before anything reads it."""
    makers = [n for n, child in enumerate(scope.children) if buffer.name in written_buffers(child)]
    if buffer.level == REGISTERS or not makers or buffer.name in read_buffers(Scope(scope.children[: makers[-1] + 1])):
        return False
    making = Scope(tuple(scope.children[n] for n in makers))
    own = {x.name for x in local_buffers(making)}
    return (
        loop.name not in free_variables(making)
        and all(isinstance(op, Assign) for op, _ in leaves(making))
        and written_buffers(making) - own == {buffer.name}
        and (read_buffers(making) - own - hoisted).isdisjoint(written_buffers(scope))
    )
