"""Says how a layer's operands are stored, for the comment above its function: `input[h: 32][w: 32][c: 3]`."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.core.affine import Affine, var
from tilewright.core.intervals import simplify
from tilewright.core.sizes import bound, largest_shape
from tilewright.kernel.kernel import Kernel
from tilewright.tree.nodes import Buffer, Function
from tilewright.tree.traversal import leaves, reads, writes


def describe_storage(parameters: Iterable[Buffer], *kernels: Kernel) -> str:
    """Covers the operands that have several axes. Each axis is named after a loop of the first kernel that has it."""
    described, nests = [], [kernel.plain() for kernel in dict.fromkeys(kernels)]
    for buffer in parameters:
        stored = [pair for pair in zip(buffer.stored.indices, buffer.stored.shape, strict=True) if pair[1] != 1]
        if len(stored) > 1 and (names := next(filter(None, (_axis_names(buffer, nest) for nest in nests)), None)):
            ranges = {f"d{position}": (0, bound(extent) - 1) for position, extent in enumerate(buffer.shape)}
            axes = (f"[{_spelled(simplify(index, ranges).substitute(names))}: {extent}]" for index, extent in stored)
            described.append(buffer.name + "".join(axes))
    return ", ".join(described)


def _spelled(index: Affine) -> str:
    text = str(index).replace("//", "/")
    return text[1:-1] if len(index.terms) == 1 and text.startswith("(") and text.endswith(")") else text


def _axis_names(buffer: Buffer, nest: Function) -> dict[str, Affine]:
    """For each axis `d0, d1, ...`, the outermost loop in its subscript: `x[c, 2 * h + r]` has the axes `c` and `h`."""
    if not any((x.name, largest_shape(x.shape)) == (buffer.name, largest_shape(buffer.shape)) for x in nest.parameters):
        return {}
    for statement, loops in leaves(nest.body):
        for load in (x for x in (*reads(statement), *writes(statement)) if x.buffer == buffer.name):
            used = (index.variables if isinstance(index, Affine) else () for index in load.indices)
            names = [next((loop.name for loop in loops if loop.name in variables), "") for variables in used]
            # An axis that has no loop to itself is named after its position.
            return {f"d{p}": var(x if x and names.count(x) == 1 else f"axis{p}") for p, x in enumerate(names)}
    return {}
