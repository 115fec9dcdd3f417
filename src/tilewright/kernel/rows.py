"""The procedures that belong to no operation: they add a row to a loop's result, and pack or unpack a tensor."""

from __future__ import annotations

from tilewright.core.dtypes import DType, Shape
from tilewright.core.scalar import Expr, Position, number
from tilewright.core.sizes import is_fixed
from tilewright.tree.formula import axes_for, loops_over, subscripts
from tilewright.tree.nodes import Assign, Buffer, Node, nest


def append_row(row: Buffer, stack: Buffer, count: Buffer) -> Node:
    """Copies `row` to `stack[count]`."""
    axes = axes_for(row.shape)
    return nest(loops_over(axes), Assign(stack.at(count.at(), *subscripts(axes)), row.at(*subscripts(axes))))


def is_dense(shape: Shape) -> bool:
    """Whether a row-major array for the largest sizes has no gaps at any size."""
    return 0 in shape or is_fixed([extent for extent in shape if extent != 1][1:])


def _dense_place(shape: Shape) -> Expr:
    """It multiplies by run-time sizes, so it is not affine."""
    first, *others = ((Position(i), n) for i, n in zip(subscripts(axes_for(shape)), shape, strict=True) if n != 1)
    place: Expr = first[0]
    for index, extent in others:
        place = place * number(extent, DType.I64) + index
    return place


def pack(source: Buffer, flat: Buffer) -> Node:
    """Copies the elements of `source`, in row-major order, to the start of the vector `flat`."""
    axes = axes_for(source.shape)
    return nest(
        loops_over(axes), Assign(flat.at(_dense_place(source.shape)), source.at(*subscripts(axes)), injective=True)
    )


def unpack(flat: Buffer, target: Buffer) -> Node:
    axes = axes_for(target.shape)
    return nest(loops_over(axes), Assign(target.at(*subscripts(axes)), flat.at(_dense_place(target.shape))))
