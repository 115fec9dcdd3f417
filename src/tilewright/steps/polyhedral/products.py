"""The loops of a product within one tile, with its running sums in registers. Each sum keeps the order of its terms.

pack the panels of columns, so that each is read in order
for each strip of rows:
    pack the strip
    for each panel:
        sum[r, v, lane] = C[...]
        for k: sum[r, v, lane] += A_rows[r, k] * B_columns[panel, k, v, lane]
        C[...] = sum[r, v, lane]

A strip that an edge cuts goes through a small buffer, so there is one inner loop whatever the shape of the domain.
Sums that have only rows, or only columns, use each operand once, so they pack nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from tilewright.core import scalar
from tilewright.core.affine import Affine, Max, Min, affine, maximum, minimum, var
from tilewright.core.scalar import Const, Expr, Load, holds
from tilewright.steps.affine_loops import Product
from tilewright.steps.polyhedral.contraction import TileProduct, TileSide
from tilewright.steps.polyhedral.scan import limits
from tilewright.steps.polyhedral.steady_state import copy_for, negated
from tilewright.steps.polyhedral.tighten import parts_of
from tilewright.tree import traversal
from tilewright.tree.nodes import LANES, REGISTERS, Assign, Buffer, Loop, Node, Prefetch, Scope, Tile, nest
from tilewright.tree.regions import span

Fresh = Callable[[str], str]

CACHE_LINE = 64
_MOST_HINTS = 32
"""More prefetches than this at once wait for each other."""


def product_loops(product: TileProduct, shape: Product, fresh: Fresh) -> Node:
    contraction = product.contraction
    row, vector, lane = map(fresh, ("row", "vector", "lane"))
    loops = [Loop(row, affine(0), affine(shape.rows), unroll=True)] if contraction.rows else []
    if contraction.columns:
        loops += [Loop(vector, affine(0), affine(shape.vectors), unroll=True), Loop.over(lane, shape.lanes, LANES)]
    buffer = Buffer(fresh("sum"), product.statement.target.dtype, tuple(x.stop.offset for x in loops), level=REGISTERS)
    sums = _HeldSums(product, buffer, tuple(loops), var(vector) * shape.lanes + var(lane))
    if contraction.is_matrix:
        return _matrix(sums, shape, fresh)
    return _rows(sums, shape.rows) if contraction.rows else _columns(sums, shape.vectors * shape.lanes, fresh)


@dataclass(frozen=True, slots=True)
class _HeldSums:
    """A register tile, and the loops that work on it."""

    product: TileProduct
    buffer: Buffer
    loops: tuple[Loop, ...]
    column: Affine

    @property
    def held(self) -> Load:
        return self.buffer.at(*(var(loop.name) for loop in self.loops))

    def steps(self, in_order: bool = True) -> Loop:
        contraction = self.product.contraction
        side = self.product.sides[contraction.depth]
        if in_order and any(loop.name == contraction.depth and loop.step < 0 for loop in contraction.unit.loops):
            return Loop(contraction.depth, side.stop - 1, side.first - 1, -1)
        return Loop(contraction.depth, side.first, side.stop)

    def statement(self, values: Mapping[str, Affine]) -> Assign:
        """The product's statement at a row and a column."""
        moved = traversal.substitute(self.product.statement, values)
        assert isinstance(moved, Assign)
        return moved

    def copy(self, loops: Sequence[Loop], target: Load, value: Expr) -> Node:
        return nest(loops, copy_for(self.product.statement, target, value))

    def load(self, element: Load) -> Node:
        return self.copy(self.loops, self.held, element)

    def store(self, element: Load) -> Node:
        return self.copy(self.loops, element, self.held)

    def update(self, statement: Assign, target: Load) -> Node:
        """The loop over the terms, with the sums in place of `target`."""
        return Tile(
            (self.steps(), *self.loops), traversal.map_loads(statement, lambda x: self.held if x == target else x)
        )

    def whole(self, values: Mapping[str, Affine], guard: Expr | None = None) -> Node:
        statement = self.statement(values)
        target = statement.target
        return Scope((self.load(target), self.update(statement, target), self.store(target)), (self.buffer,), guard)


def _rows(sums: _HeldSums, height: int) -> Node:
    """Several rows at once, so that no addition waits for the one before. Past the last row, that row is repeated."""
    name = sums.product.contraction.rows
    side = sums.product.sides[name]
    row = minimum(var(name) + var(sums.loops[0].name), side.stop - 1)
    return _in_blocks(name, side, height, sums.whole({name: row}))


def _columns(sums: _HeldSums, width: int, fresh: Fresh) -> Node:
    """Several vectors of neighbouring sums at once. The sums that do not fill a last block stay in memory."""
    name = sums.product.contraction.columns
    side, first = sums.product.sides[name], fresh(f"{name}_block")
    begin, origin = (side.first, side.origin) if side.size <= width else (var(first), var(first))
    is_full = holds(*(end - x - width for end in parts_of(side.stop, Min) for x in parts_of(begin, Max)))
    rest = Tile((sums.steps(), Loop(name, begin, side.stop)), sums.product.statement)
    body = Scope((sums.whole({name: origin + sums.column}, is_full), Scope((rest,), guard=negated(is_full))))
    return _in_blocks(first, side, width, body)


def _in_blocks(first: str, side: TileSide, width: int, body: Node) -> Node:
    note = f"{width} running sums in registers"
    if side.size <= width:
        return Scope((traversal.substitute(body, {first: side.first}),), note=note)
    return Tile((Loop(first, side.first, side.stop, width),), body, note=note)


@dataclass(frozen=True, slots=True)
class _Panels:
    """The rows of a product, or its columns, cut into blocks of the register tile's `width`."""

    name: str
    within: str
    width: int
    side: TileSide
    used: Affine
    """The place in the block that the inner loop reads."""

    @property
    def loop(self) -> Loop:
        side = self.side
        return Loop(self.name, (side.first - side.origin) // self.width, (side.stop - side.origin).ceil_div(self.width))

    @property
    def start(self) -> Affine:
        return self.side.origin + var(self.name) * self.width


def _matrix(sums: _HeldSums, shape: Product, fresh: Fresh) -> Node:
    height, width = shape.rows, shape.vectors * shape.lanes
    product, contraction, row, column = sums.product, sums.product.contraction, sums.loops[0].name, fresh("column")
    strips = _Panels(fresh("strip"), row, height, product.sides[contraction.rows], var(row))
    panels = _Panels(fresh("panel"), column, width, product.sides[contraction.columns], sums.column)
    cut = {contraction.rows: strips, contraction.columns: panels}
    packed: dict[Expr, tuple[Buffer, Node, Load]] = {}
    fills: dict[str, list[Node]] = {name: [] for name in cut}

    def with_packs(expr: Expr) -> Expr:
        own = scalar.variables(expr) & cut.keys()
        if expr == product.statement.target or not own:
            return expr
        if len(own) > 1:
            return scalar.map_children(expr, with_packs)
        if expr not in packed:
            (name,) = own
            packed[expr] = _pack(sums, expr, name, cut[name], fresh)
            fills[name].append(packed[expr][1])
        return packed[expr][2]

    from_packs = replace(product, statement=replace(product.statement, value=with_packs(product.statement.value)))
    statement = replace(sums, product=from_packs).statement({name: x.start + x.used for name, x in cut.items()})
    load, store = sums.load(statement.target), sums.store(statement.target)

    corner = {name: x.start + var(x.within) for name, x in cut.items()}
    # The last block of a tile that it does not divide reaches past that tile.
    ends = [x.side.origin + (x.side.size - 1) - var(name) for name, x in cut.items() if x.side.size % x.width]
    faces = [face.substitute(corner) for face in dict.fromkeys((*product.faces, *ends))]
    inside, within = (Loop.over(row, height), Loop.over(column, width)), product.space.inside(panels.loop, strips.loop)
    known = within.points() & product.tiles.add_dims(isl.dim_type.set, 2)

    def doubtful(constraints: Sequence[Affine]) -> list[Affine]:
        return [c for c in constraints if not known.is_subset(within.where(holds(c)).points())]

    if cutting := [face for face in faces if doubtful([span(face, inside).first])]:
        whole = holds(*(span(face, inside).first for face in cutting))
        edge = Buffer(fresh("edge"), sums.buffer.dtype, (height, width), level=REGISTERS)
        kept, spilled, actual = edge.at(var(row), var(column)), edge.at(var(row), sums.column), sums.statement(corner)
        loops = (_clipped(inside[0], [f for f in cutting if column not in f.variables]), _clipped(inside[1], cutting))
        fetch = Scope((sums.copy(loops, kept, actual.target), sums.load(spilled)), (edge,), ~whole)
        put = Scope((sums.store(spilled), sums.copy(loops, actual.target, kept)), (edge,), ~whole)
        load, store = Scope((Scope((load,), guard=whole), fetch)), Scope((Scope((store,), guard=whole), put))
    touched = holds(*doubtful([span(face, inside).last for face in faces]))
    hints = _next_strip(product, strips, panels, fresh) if shape.prefetch else ()
    body = Scope((load, *hints, sums.update(statement, statement.target), store), (sums.buffer,), touched)
    note = f"{height}x{width} elements of {statement.target.buffer} stay in registers"
    strip = Scope((*fills[contraction.rows], Tile((panels.loop,), body, note=note)))
    children = (*fills[contraction.columns], Tile((strips.loop,), strip))
    return Scope(children, tuple(buffer for buffer, _, _ in packed.values()))


def _next_strip(product: TileProduct, strips: _Panels, panels: _Panels, fresh: Fresh) -> Iterator[Node]:
    """Asks for the next strip's sums in this panel, and for this panel's share of the operands of its rows."""
    rows, columns, depth = product.contraction.rows, product.contraction.columns, product.contraction.depth
    row, line = replace(Loop.over(strips.within, strips.width), unroll=True), fresh("line")
    below = minimum(strips.start + strips.width + var(row.name), strips.side.stop - 1)
    right = minimum(panels.start + (panels.width - 1), panels.side.stop - 1)

    def hint(loops: Sequence[Loop], element: Load, values: Mapping[str, Affine]) -> Node:
        return traversal.substitute(nest(loops, Prefetch(element)), values)

    yield hint([row], product.statement.target, {rows: below, columns: right})
    side, count = product.sides[depth], -(-panels.side.size // panels.width)
    for load in dict.fromkeys(scalar.loads(product.statement.value)):
        if scalar.variables(load) & {rows, columns, depth} == {rows, depth} and not scalar.children(load):
            is_along = _runs_along([load], depth)
            step = CACHE_LINE // load.dtype.size if is_along else 1
            lines = replace(Loop.over(line, -(-side.size // (step * count))), unroll=True)
            term = maximum(side.origin + (var(panels.name) * lines.stop.offset + var(line)) * step, side.first)
            last = below if is_along else below.substitute({row.name: affine(strips.width - 1)})
            if lines.stop.offset * (strips.width if is_along else 1) <= _MOST_HINTS:
                yield hint(
                    [row, lines] if is_along else [lines], load, {rows: last, depth: minimum(term, side.stop - 1)}
                )


def _runs_along(loads: Sequence[Load], depth: str) -> bool:
    return any(depth in scalar.variables(replace(x, indices=x.indices[-1:])) for x in loads)


def _clipped(loop: Loop, constraints: Sequence[Affine]) -> Loop:
    lows, highs = limits(constraints, loop.name)
    return replace(loop, start=maximum(loop.start, *lows), stop=minimum(loop.stop, *(high + 1 for high in highs)))


def _pack(sums: _HeldSums, expr: Expr, name: str, panels: _Panels, fresh: Fresh) -> tuple[Buffer, Node, Load]:
    """The buffer for an operand that the loop `name` moves, the loops that fill it, and its element."""
    contraction, sources, side = sums.product.contraction, scalar.loads(expr), panels.side
    along_depth = _runs_along(sources, contraction.depth)
    order = -1 if along_depth and name == contraction.rows else 1
    depth = sums.product.sides[contraction.depth]
    title = next((x.buffer for x in sources if name in scalar.variables(x)), name)
    blocks = {} if name == contraction.rows else {var(panels.name): -(-side.size // panels.width)}
    shape = (*blocks.values(), *(depth.size, panels.width)[::order])
    buffer = Buffer(fresh(f"{title}_{'rows' if name == contraction.rows else 'columns'}"), expr.dtype, shape)

    def at(place: Affine) -> Load:
        return buffer.at(*blocks, *(var(contraction.depth) - depth.origin, place)[::order])

    place, steps = var(panels.within), sums.steps(in_order=False)
    places = Loop(panels.within, maximum(0, side.first - panels.start), minimum(panels.width, side.stop - panels.start))
    value = scalar.substitute(expr, {name: panels.start + place})
    fill = sums.copy((places, steps) if along_depth else (steps, places), at(place), value)
    # What lies past the edge is computed on and thrown away, but junk there could be slow: subnormal, say.
    clear = sums.copy((Loop(panels.within, places.stop, affine(panels.width)), steps), at(place), Const(0, expr.dtype))
    blocks_loop = (panels.loop,) if blocks else ()
    if along_depth:
        return buffer, nest(blocks_loop, Scope((fill, clear))), at(panels.used)
    is_whole = holds(
        *(panels.start - x for x in parts_of(side.first, Max)),
        *(x - panels.start - panels.width for x in parts_of(side.stop, Min)),
    )
    whole = sums.copy((replace(Loop.over(panels.within, panels.width), unroll=True),), at(place), value)
    # All the whole blocks take a row in turn, so that it is read in one go.
    wholes = Tile((steps, *blocks_loop), Scope((whole,), guard=is_whole))
    return buffer, Scope((wholes, nest(blocks_loop, Scope((fill, clear), guard=negated(is_whole))))), at(panels.used)
