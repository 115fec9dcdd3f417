"""The loops of a matrix product within one tile, with its running sums in registers.

pack the operands, so that each is read in order
for each panel of columns, for each strip of rows:
    sum[r, v, lane] = C[...]
    for k: sum[r, v, lane] += A_rows[strip, r, k] * B_columns[panel, k, v, lane]
    C[...] = sum[r, v, lane]

A strip that an edge cuts goes through a small buffer, so there is one inner loop whatever the shape of the domain.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from tilewright.choose.polyhedral.contraction import Axis, Product
from tilewright.choose.polyhedral.register_tile import (
    Fresh,
    RegisterTile,
    copy_like,
    depth_loop,
    into_sums,
    substituted,
)
from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, maximum, minimum, var
from tilewright.core.scalar import Const, Expr, Load, holds
from tilewright.steps.polyhedral.scan import limits
from tilewright.tree.nodes import LANES, REGISTERS, Buffer, Loop, Node, Scope, Tile, nest
from tilewright.tree.regions import span


def matrix_product(product: Product, shape: RegisterTile, fresh: Fresh) -> Node:
    contraction, statement = product.contraction, product.statement
    rows, columns, depth = (product.axes[x] for x in (contraction.rows, contraction.columns, contraction.depth))
    strip, panel, row, vector, lane, column, k = map(
        fresh, ("strip", "panel", "row", "vector", "lane", "column", contraction.depth)
    )
    top, left = rows.origin + var(strip) * shape.rows, columns.origin + var(panel) * shape.columns
    strips, panels = _blocks(strip, rows, shape.rows), _blocks(panel, columns, shape.columns)
    in_panel, step = var(vector) * shape.lanes + var(lane), var(k) - depth.origin
    sides = {
        contraction.rows: _Side(strips, row, shape.rows, top, rows, var(row)),
        contraction.columns: _Side(panels, column, shape.columns, left, columns, in_panel),
    }
    packed: dict[Expr, tuple[Buffer, Node, Load]] = {}

    def with_packs(expr: Expr) -> Expr:
        own = scalar.variables(expr) & sides.keys()
        if expr == statement.target or not own:
            return expr
        if len(own) > 1:
            return _map_operands(expr, with_packs)
        if expr not in packed:
            (name,) = own
            packed[expr] = _pack(product, expr, name, sides[name], k, step, fresh)
        return packed[expr][2]

    sums = Buffer(fresh("sum"), statement.target.dtype, (shape.rows, shape.vectors, shape.lanes), level=REGISTERS)
    held = sums.at(var(row), var(vector), var(lane))
    registers = (
        Loop(row, affine(0), affine(shape.rows), unroll=True),
        Loop(vector, affine(0), affine(shape.vectors), unroll=True),
        Loop.over(lane, shape.lanes, LANES),
    )
    values = {contraction.rows: top + var(row), contraction.columns: left + in_panel, contraction.depth: var(k)}
    update = substituted(into_sums(replace(statement, value=with_packs(statement.value)), held), values)
    element = scalar.substitute(statement.target, values)
    assert isinstance(element, Load)
    load: Node = Tile(registers, copy_like(statement, held, element))
    store: Node = Tile(registers, copy_like(statement, element, held))

    corner = {contraction.rows: top + var(row), contraction.columns: left + var(column)}
    # The last block of a tile that it does not divide reaches past that tile.
    ends = [x.axis.origin + (x.axis.size - 1) - var(name) for name, x in sides.items() if x.axis.size % x.width]
    faces = [face.substitute(corner) for face in dict.fromkeys((*product.faces, *ends))]
    inside = (Loop.over(row, shape.rows), Loop.over(column, shape.columns))
    within = product.space.inside(panels, strips)
    known = within.points() & product.tiles.add_dims(isl.dim_type.set, 2)

    def doubtful(constraints: Sequence[Affine]) -> list[Affine]:
        return [c for c in constraints if not known.is_subset(within.where(holds(c)).points())]

    if cutting := [face for face in faces if doubtful([span(face, inside).first])]:
        whole = holds(*(span(face, inside).first for face in cutting))
        edge = Buffer(fresh("edge"), sums.dtype, (shape.rows, shape.columns), level=REGISTERS)
        kept, spilled = edge.at(var(row), var(column)), edge.at(var(row), in_panel)
        actual = scalar.substitute(statement.target, corner)
        assert isinstance(actual, Load)
        loops = (_cut(inside[0], [f for f in cutting if column not in f.variables]), _cut(inside[1], cutting))
        fetch = (Tile(loops, copy_like(statement, kept, actual)), Tile(registers, copy_like(statement, held, spilled)))
        put = (Tile(registers, copy_like(statement, spilled, held)), Tile(loops, copy_like(statement, actual, kept)))
        load = Scope((Scope((load,), guard=whole), Scope(fetch, (edge,), ~whole)))
        store = Scope((Scope((store,), guard=whole), Scope(put, (edge,), ~whole)))
    touched = holds(*doubtful([span(face, inside).last for face in faces]))
    body = Scope((load, Tile((depth_loop(product, k), *registers), update), store), (sums,), touched)
    note = f"{shape.rows}x{shape.columns} elements of {statement.target.buffer} stay in registers"
    children = (*(loops for _, loops, _ in packed.values()), Tile((panels, strips), body, note=note))
    return Scope(children, tuple(buffer for buffer, _, _ in packed.values()))


@dataclass(frozen=True, slots=True)
class _Side:
    """The rows of a product, or its columns, as blocks of the register tile's `width`."""

    blocks: Loop
    within: str
    width: int
    start: Affine
    """Of the present block."""
    axis: Axis
    used: Affine
    """The place in the block that the inner loop reads."""


def _blocks(name: str, axis: Axis, width: int) -> Loop:
    return Loop(name, (axis.first - axis.origin) // width, (axis.stop - axis.origin).ceil_div(width))


def _cut(loop: Loop, constraints: Sequence[Affine]) -> Loop:
    lows, highs = limits(constraints, loop.name)
    return replace(loop, start=maximum(loop.start, *lows), stop=minimum(loop.stop, *(high + 1 for high in highs)))


def _pack(
    product: Product, expr: Expr, name: str, side: _Side, k: str, step: Affine, fresh: Fresh
) -> tuple[Buffer, Node, Load]:
    """The buffer for an operand, the loops that fill it, and how the inner loop reads it."""
    contraction, statement = product.contraction, product.statement
    sources = scalar.loads(expr)
    along_depth = any(contraction.depth in scalar.variables(replace(x, indices=x.indices[-1:])) for x in sources)
    depth_last = along_depth and name == contraction.rows
    depth = product.axes[contraction.depth].size
    count = -(-side.axis.size // side.width)
    title = next((x.buffer for x in sources if name in scalar.variables(x)), name)
    shape = (count, side.width, depth) if depth_last else (count, depth, side.width)
    buffer = Buffer(fresh(f"{title}_{'rows' if name == contraction.rows else 'columns'}"), expr.dtype, shape)

    def at(place: Affine) -> Load:
        return buffer.at(var(side.blocks.name), *((place, step) if depth_last else (step, place)))

    places = Loop(
        side.within,
        maximum(0, side.axis.first - side.start),
        minimum(side.width, side.axis.stop - side.start),
    )
    steps = depth_loop(product, k, ordered=False)
    value = scalar.substitute(expr, {name: side.start + var(side.within), contraction.depth: var(k)})
    fill = nest((places, steps) if along_depth else (steps, places), copy_like(statement, at(var(side.within)), value))
    # What lies past the edge is computed on and thrown away, but junk there could be slow: subnormal, say.
    padding = Loop(side.within, places.stop, affine(side.width))
    clear = Tile((padding, steps), copy_like(statement, at(var(side.within)), Const(0, expr.dtype)))
    return buffer, Tile((side.blocks,), Scope((fill, clear))), at(side.used)


def _map_operands(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    match expr:
        case scalar.Apply(function, args, dtype):
            return scalar.Apply(function, tuple(map(change, args)), dtype)
        case scalar.Cast(value, dtype):
            return scalar.cast(change(value), dtype)
        case scalar.Select(condition, then, otherwise):
            return scalar.select(change(condition), change(then), change(otherwise))
    raise TypeError(f"{expr} belongs to both a row and a column")
