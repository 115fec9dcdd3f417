"""The loops of a sum along one axis within one tile, with several of its results in registers.

for n: for k:                           sum[v, lane] = y[n + 8 * v + lane]
    y[n] += h[k] * x[n + k]      =>     for k: sum[v, lane] += h[k] * x[n + 8 * v + lane + k]
                                        y[n + 8 * v + lane] = sum[v, lane]
"""

from __future__ import annotations

from tilewright.choose.polyhedral.contraction import Axis, Product
from tilewright.choose.polyhedral.register_tile import (
    Fresh,
    RegisterTile,
    copy_like,
    depth_loop,
    into_sums,
    substituted,
)
from tilewright.choose.polyhedral.steady_state import negated
from tilewright.core.affine import Max, Min, affine, minimum, var
from tilewright.core.scalar import holds
from tilewright.steps.polyhedral.tighten import parts_of
from tilewright.tree import traversal
from tilewright.tree.nodes import LANES, REGISTERS, Buffer, Loop, Node, Scope, Tile


def row_sums(product: Product, shape: RegisterTile, fresh: Fresh) -> Node:
    """Several rows at once, so that no addition waits for the one before. Past the last row, that row is repeated."""
    contraction, statement = product.contraction, product.statement
    axis, first, row, depth = (
        product.axes[contraction.rows],
        fresh(contraction.rows),
        fresh("row"),
        fresh(contraction.depth),
    )
    sums = Buffer(fresh("sum"), statement.target.dtype, (shape.rows,), level=REGISTERS)
    rows, held = Loop(row, affine(0), affine(shape.rows), unroll=True), sums.at(var(row))
    body = Scope(
        (
            Tile((rows,), copy_like(statement, held, statement.target)),
            Tile((depth_loop(product, depth), rows), into_sums(statement, held)),
            Tile((rows,), copy_like(statement, statement.target, held)),
        ),
        (sums,),
    )
    values = {contraction.rows: minimum(var(first) + var(row), axis.stop - 1), contraction.depth: var(depth)}
    return _in_blocks(first, axis, shape.rows, substituted(body, values))


def column_sums(product: Product, shape: RegisterTile, fresh: Fresh) -> Node:
    """Several vectors of neighbouring sums at once. Those that do not fill a last block stay in memory."""
    contraction, statement = product.contraction, product.statement
    axis = product.axes[contraction.columns]
    last, first = fresh(contraction.columns), fresh(f"{contraction.columns}_block")
    vector, lane, depth = map(fresh, ("vector", "lane", contraction.depth))
    sums = Buffer(fresh("sum"), statement.target.dtype, (shape.vectors, shape.lanes), level=REGISTERS)
    registers = Loop(vector, affine(0), affine(shape.vectors), unroll=True), Loop.over(lane, shape.lanes, LANES)
    held, steps = sums.at(var(vector), var(lane)), depth_loop(product, depth)
    children = (
        Tile(registers, copy_like(statement, held, statement.target)),
        Tile((steps, *registers), into_sums(statement, held)),
        Tile(registers, copy_like(statement, statement.target, held)),
    )
    begin = axis.first if axis.size <= shape.columns else var(first)
    is_full = holds(*(end - x - shape.columns for end in parts_of(axis.stop, Min) for x in parts_of(begin, Max)))
    column = (axis.origin if axis.size <= shape.columns else begin) + var(vector) * shape.lanes + var(lane)
    whole = substituted(Scope(children, (sums,), is_full), {contraction.columns: column, contraction.depth: var(depth)})
    plain = Tile((steps, Loop(last, begin, axis.stop)), statement)
    rest = substituted(plain, {contraction.columns: var(last), contraction.depth: var(depth)})
    return _in_blocks(first, axis, shape.columns, Scope((whole, Scope((rest,), guard=negated(is_full)))))


def _in_blocks(first: str, axis: Axis, width: int, body: Node) -> Node:
    note = f"{width} running sums in registers"
    if axis.size <= width:
        return Scope((traversal.substitute(body, {first: axis.first}),), note=note)
    return Tile((Loop(first, axis.first, axis.stop, width),), body, note=note)
