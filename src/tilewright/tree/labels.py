"""Gives every statement a name and records its iteration, so that a rescheduled tree can be traced to this one."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilewright.core.affine import var
from tilewright.core.names import Namer
from tilewright.tree.nodes import Assign, Function, Node, Tile
from tilewright.tree.traversal import map_children, walk


def label_statements(function: Function) -> Function:
    """Sets each `instance` to the loops around it. Labels are kept where distinct; the rest become `S0, S1, ...`."""
    given = {node.label for node in walk(function.body) if isinstance(node, Assign)}
    unused = (label for number in itertools.count() if (label := f"S{number}") not in given)
    distinct = Namer()

    def visit(node: Node, loops: tuple[str, ...]) -> Node:
        if isinstance(node, Assign):
            return replace(node, label=distinct(node.label or next(unused)), instance=tuple(map(var, loops)))
        inside = (*loops, *(loop.name for loop in node.loops)) if isinstance(node, Tile) else loops
        return map_children(node, lambda child: visit(child, inside))

    return replace(function, body=visit(function.body, ()))
