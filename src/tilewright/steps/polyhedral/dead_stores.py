"""Drops the clearing of a local array whose elements are all written before they are read."""

from __future__ import annotations

from dataclasses import replace

from tilewright.core.scalar import Const
from tilewright.steps.polyhedral.dependences import direct_dependences
from tilewright.steps.polyhedral.model import statements_of
from tilewright.tree.nodes import Assign, Function
from tilewright.tree.simplify import NOTHING, simplify_tree
from tilewright.tree.traversal import local_buffers, rewrite


def without_dead_clearing(function: Function) -> Function:
    arrays = {buffer.name for buffer in local_buffers(function.body) if buffer.shape}
    statements = statements_of(function) if arrays else []
    dead = {s.node.label for s in statements if s.node.target.buffer in arrays and isinstance(s.node.value, Const)}
    if dead:
        dead -= {d.source.node.label for d in direct_dependences(statements) if d.kind == "flow"}
    if not dead:
        return function
    body = rewrite(function.body, lambda node: NOTHING if isinstance(node, Assign) and node.label in dead else node)
    return replace(function, body=simplify_tree(body, dict(function.symbols), keep_units=True))
