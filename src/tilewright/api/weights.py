"""Decides whether a model's weights are linked in or given at run time."""

from __future__ import annotations

from tilewright.codegen.interface import Interface
from tilewright.codegen.weights import LINK_LIMIT, WEIGHTS_DOCS, weights_file_bytes
from tilewright.core.diagnostics import Problem, TilewrightError, notice
from tilewright.hardware.units import format_size
from tilewright.tree.nodes import Program

LARGE_WEIGHTS = 32 << 20
"""From this many bytes on, Python keeps the weights out of the library that it builds and caches."""


def has_external_weights(program: Program, interface: Interface, wanted: bool | None) -> bool:
    """Unless the user has chosen, weights are linked in wherever that works."""
    size = weights_file_bytes(program)
    if wanted is False:
        check_linkable(size, "Leave out --link-weights (external_weights=False in Python).")
    if wanted is not None:
        return wanted and size > 0
    # A program's static tensors, as the example has them, count against the same limit.
    others = interface.workspace_bytes + sum(port.bytes for port in interface.ports)
    if size < LARGE_WEIGHTS or size + others <= LINK_LIMIT:
        return False
    what = f"Weights of {size >> 20:,} MiB are too large to link in, so the program is given"
    notice(str(Problem(f"{what} {interface.name}_weights.bin at run time.", docs=WEIGHTS_DOCS)))
    return True


def check_linkable(size: int, remedy: str) -> None:
    if size > LINK_LIMIT:
        what = f"the weights take {size:,} bytes, over the limit of {format_size(LINK_LIMIT)} that can be linked in"
        raise TilewrightError(what, remedy=remedy, docs=WEIGHTS_DOCS)
