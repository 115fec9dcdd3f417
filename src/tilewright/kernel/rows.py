"""The one procedure that belongs to no operation: a loop's iteration adds a row to a result."""

from __future__ import annotations

from tilewright.tree.formula import axes_for, loops_over, subscripts
from tilewright.tree.nodes import Assign, Buffer, Node, nest


def append_row(row: Buffer, stack: Buffer, count: Buffer) -> Node:
    """Copies `row` to `stack[count]`."""
    axes = axes_for(row.shape)
    return nest(loops_over(axes), Assign(stack.at(count.at(), *subscripts(axes)), row.at(*subscripts(axes))))
