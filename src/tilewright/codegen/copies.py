"""Prints the starts of copies, and the waits for them, as calls into `copies.h`."""

from __future__ import annotations

from tilewright.codegen.expressions import Context, element
from tilewright.hardware.target import CopyRoutines
from tilewright.tree.nodes import StartCopy, WaitForCopies

HEADER = "copies.h"


def copy_statement(node: StartCopy | WaitForCopies, context: Context) -> str:
    context.headers.add(HEADER)
    if isinstance(node, WaitForCopies):
        return f"tw::wait_for_copies(context, {node.channel});"
    # The entry function copies whole tensors only, and sees them as handles or as arrays of any rank.
    ends = (
        f"tw::first({context.name(load.buffer)})" if context.handles else f"&{element(load, context)}"
        for load in (node.target, node.source)
    )
    strides = (f"{{{context.index(x.count)}, {x.target}, {x.source}}}" for x in node.strides)
    return f"tw::start_copy(context, {', '.join([str(node.channel), *ends, context.index(node.run), *strides])});"


def board_routines(routines: CopyRoutines | None) -> list[str]:
    """The lines ahead of `copies.h` that make a board's own routines the default."""
    if routines is None:
        return []
    return [
        f'#include "{routines.header}"',
        f"#define TW_COPY_START {routines.start}",
        f"#define TW_COPY_WAIT {routines.wait}",
        "",
    ]
