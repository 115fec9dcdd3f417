"""Removes what only fills local buffers that nothing reads, those buffers, and waits on channels without copies.

buffer a, b
copy a <- x;  copy b <- y       =>      buffer a
z = f(a)                                copy a <- x;  z = f(a)
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.core.checks import has_checks
from tilewright.tree.nodes import Assign, Call, Extern, Function, Node, Prefetch, Scope, StartCopy, WaitForCopies
from tilewright.tree.simplify import NOTHING, simplify_function
from tilewright.tree.traversal import local_buffers, reads, rewrite, walk


def remove_dead_statements(function: Function) -> Function:
    needed, channels = set[str](), set[int]()
    for node in walk(function.body):
        # A step of a reduction reads its own target, which alone does not keep that alive.
        own = node.target.buffer if isinstance(node, Assign) else ""
        needed.update(load.buffer for load in reads(node) if load.buffer != own)
        match node:
            case Assign() if has_checks(node.value) or has_checks(node.target):
                needed.add(own)
            case Extern():
                needed.update(load.buffer for load in node.writes)
            case Call():
                needed.update(node.arguments)
            case Prefetch():
                needed.add(node.element.buffer)
            case StartCopy():
                channels.add(node.channel)
    dead = {buffer.name for buffer in local_buffers(function.body)} - needed

    def is_dead(node: Node) -> bool:
        if isinstance(node, WaitForCopies):
            return node.channel not in channels
        return isinstance(node, Assign | StartCopy) and node.target.buffer in dead

    def rule(node: Node) -> Node:
        if isinstance(node, Scope):
            return replace(node, buffers=tuple(buffer for buffer in node.buffers if buffer.name not in dead))
        return NOTHING if is_dead(node) else node

    if not dead and not any(map(is_dead, walk(function.body))):
        return function
    return remove_dead_statements(simplify_function(replace(function, body=rewrite(function.body, rule))))
