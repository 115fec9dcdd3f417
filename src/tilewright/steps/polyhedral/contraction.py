"""Finds the part of a tile in which a reduction is a plain product, which a register tile can compute.

In LU's `A[i, j] -= A[i, k] * A[k, j]`, with `k < i` and `k < j`, that is the `k` before the tile's first row and
column. The rest of the tile keeps ordinary loops. Each element still takes its terms in their original order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from tilewright.core import scalar
from tilewright.core.affine import Affine, FloorDiv, Max, Min, affine, maximum, minimum, var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, Load, holds
from tilewright.steps.polyhedral.scan import extent, limits, shadow
from tilewright.steps.polyhedral.subnest import Subnest
from tilewright.steps.polyhedral.tighten import parts_of
from tilewright.steps.polyhedral.units import Unit
from tilewright.tree import traversal
from tilewright.tree.blocks import has_data_subscripts
from tilewright.tree.nodes import Assign, Loop
from tilewright.tree.polyhedra import IslMap, IslSet, Space, axis_range
from tilewright.tree.regions import span

MIN_EXTENT = 8
MAX_MARGIN = 2
MAX_OVERSIZE = 4
"""A tile that is this many times as long as its loop counts as no tile, so that its buffers stay small."""


@dataclass(frozen=True, slots=True)
class Contraction:
    """A statement that updates an element along one loop. A matrix product has both rows and columns."""

    unit: Unit
    statement: Assign
    rows: str
    """A loop whose sums have a register each. Empty in a filter, which shares no operand between its rows."""
    columns: str
    """A loop whose sums are the lanes of vectors. Empty if each element of the target reads a row of its own."""
    depth: str

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.rows, self.columns)))

    @property
    def is_matrix(self) -> bool:
        return bool(self.rows and self.columns)

    @property
    def is_transposed(self) -> bool:
        """Whether the loop over columns crosses an operand's rows, so that unpacked it has no vector code."""
        return any(_runs_along(load, self.depth, self.columns) for load in scalar.loads(self.statement.value))


@dataclass(frozen=True, slots=True)
class TileSide:
    """The values of one loop in a tile, in terms of the loops outside."""

    origin: Affine
    size: int
    """`origin..origin + size` is the whole tile, of which the loop takes `first..stop`."""
    first: Affine
    stop: Affine


@dataclass(frozen=True, slots=True)
class TileProduct:
    contraction: Contraction
    space: Space
    """The loops outside the tile."""
    tiles: IslSet
    statement: Assign
    """The statement, written in those loops and in the contraction's own."""
    sides: Mapping[str, TileSide]
    faces: tuple[Affine, ...]
    """What is at least zero for the elements that are updated, whatever the depth."""
    iterations: IslSet
    """The iterations of the unit that the product runs."""
    is_first: bool
    """Whether it runs before the rest of its tile, or after."""


def find_contraction(work: Subnest, unit: Unit) -> Contraction | None:
    if not isinstance(statement := unit.node, Assign) or statement.target.dtype in (DType.BOOL, DType.F16):
        return None
    if has_data_subscripts(statement):
        return None
    moves = work.moves(unit)
    free = [name for name in unit.space.variables if any(move[name] for move in moves) and unit.extent(name) > 1]
    target = statement.target
    along = [
        [name for name in free if name in index.variables] for index in target.indices if isinstance(index, Affine)
    ]
    axes = [names[0] for names in along if len(names) == 1]
    depths = [name for name in free if name not in axes]
    if len(depths) != 1 or len(set(axes)) != len(axes) or len(axes) != sum(map(bool, along)) or not axes:
        return None
    (depth,) = depths
    if any(i.coefficient(x) is None for i in target.indices if isinstance(i, Affine) for x in axes):
        return None
    operands = [load for load in scalar.loads(statement.value) if load != target]
    is_update = statement.combiner or target in scalar.loads(statement.value)
    if not is_update or unit.extent(depth) < MIN_EXTENT or any(load.dtype is DType.F16 for load in operands):
        return None
    last = target.indices[-1]
    wide = [name for name in axes if unit.extent(name) >= MIN_EXTENT]
    if isinstance(last, Affine) and last.coefficient(axes[-1]) == 1 and axes[-1] in wide:
        for rows in reversed(wide[:-1]):
            if _separates(statement.value, target, rows, axes[-1]):
                return Contraction(unit, statement, rows, axes[-1], depth)
        if _is_filter(statement, operands, axes[-1], depth):
            return Contraction(unit, statement, "", axes[-1], depth)
    if wide and target.dtype.is_float and any(_runs_along(load, depth, wide[-1]) for load in operands):
        return Contraction(unit, statement, wide[-1], "", depth)
    return None


def _separates(expr: Expr, target: Load, rows: str, columns: str) -> bool:
    """Whether each operand belongs to a row or to a column, but not to both."""
    if expr == target or not {rows, columns} <= scalar.variables(expr):
        return True
    is_plain = isinstance(expr, scalar.Apply | scalar.Cast | scalar.Select)
    guards = isinstance(expr, scalar.Select) and scalar.guards_in(expr.condition)
    return is_plain and not guards and all(_separates(part, target, rows, columns) for part in scalar.children(expr))


def _is_filter(statement: Assign, operands: Sequence[Load], columns: str, depth: str) -> bool:
    """Whether neighbouring sums read neighbouring elements, and others at each step."""
    moving = [load for load in operands if columns in scalar.variables(load)]
    return (
        all(_is_contiguous(load, columns) for load in moving)
        and any(depth in scalar.variables(load) for load in moving)
        and not scalar.guards_in(statement.value)
    )


def _is_contiguous(load: Load, loop: str) -> bool:
    """Whether the loop walks forwards through the last axis alone."""
    steps = [index.coefficient(loop) if isinstance(index, Affine) else None for index in load.indices]
    return steps[-1] == 1 and all(step == 0 for step in steps[:-1])


def _runs_along(load: Load, depth: str, rows: str) -> bool:
    """Whether the depth walks through the last axis, and each of the rows starts somewhere else."""
    last = load.indices[-1] if load.indices else None
    if not isinstance(last, Affine) or depth not in last.variables:
        return False
    return rows in scalar.variables(load) - last.variables or abs(last.coefficient(rows) or 0) > 1


def find_product(contraction: Contraction, work: Subnest) -> TileProduct | None:
    """`work` is one tile of the units that share a cycle of dependences with the contraction."""
    unit, depth, outer = contraction.unit, contraction.depth, work.outer
    pieces = unit.domain.get_basic_sets()
    if len(pieces) != 1 or pieces[0].dim(isl.dim_type.div) or not work.domains[unit].is_equal(unit.domain):
        return None
    outside = Space(unit.space.symbols, tuple(f"#tile{level}" for level in range(len(outer))))
    space = replace(outside, variables=outside.variables + unit.space.variables)
    in_tile = [side for level, row in enumerate(outer) for side in _equal(var(outside.variables[level]), row[unit])]
    faces = unit.space.inequalities(pieces[0])
    # The rows of wavefronts and of threads' turns say nothing more about a tile's box.
    sides = [side for side in in_tile if all(isinstance(atom, str) for atom, _ in side.terms)]
    tile, points = space.where(holds(*sides)).points(), space.where(holds(*in_tile, *faces)).points()
    context = shadow(points, range(len(outer)))
    fixed: dict[str, Affine] = {}
    axes: dict[str, TileSide] = {}
    for position, name in enumerate(unit.space.variables, len(outer)):
        kept = [*range(len(outer)), position]
        taken = extent(space, shadow(points, kept), name, context)
        whole = extent(space, shadow(tile, kept), name, space.points())
        if taken is None:
            return None
        if whole and (whole[1] - whole[0]).terms:
            # Within a larger tile that it divides, only the smaller one bounds the loop.
            whole = extent(space, shadow(tile, kept), name, shadow(tile, range(len(outer))))
        if name not in (*contraction.axes, depth):
            if taken[0] != taken[1]:
                return None
            fixed[name] = taken[0]
            continue
        longest = math.inf if unit.is_open(name) else MAX_OVERSIZE * unit.extent(name)
        if whole is None or (gap := whole[1] - whole[0]).terms or gap.offset > longest:
            if contraction.is_matrix and unit.is_open(name):
                return None  # Its packed operands would have no bound.
            low, high = axis_range(points, position)
            whole = affine(low), affine(high)
        axes[name] = TileSide(whole[0], (whole[1] - whole[0]).offset + 1, taken[0], taken[1] + 1)
    faces = [face.substitute(fixed) for face in faces]
    box = [Loop(name, axes[name].origin, axes[name].origin + axes[name].size) for name in contraction.axes]
    own = axes[depth]
    for common in _depth_limits(contraction, faces, box):
        clean = points & space.where(holds(*common)).points()
        if (is_first := _runs_first(contraction, clean, len(outer), work.dependences)) is not None:
            break
    lows, highs = limits(common, depth)
    axes[depth] = replace(own, first=maximum(own.origin, *lows), stop=minimum(own.origin + own.size - 1, *highs) + 1)
    if is_first is None or not _reads_only_operands(contraction, space, axes, clean, len(outer)):
        return None
    statement = traversal.substitute(contraction.statement, fixed)
    assert isinstance(statement, Assign)
    tiles = clean.project_out(isl.dim_type.set, len(outer), len(unit.loops)).coalesce()
    edges = [face for face in faces if depth not in face.variables and face.variables & set(contraction.axes)]
    bounds = [side for name in contraction.axes for side in _within(name, axes[name].first, axes[name].stop)]
    block = [side for loop in box for side in _within(loop.name, loop.start, loop.stop)]
    block += [side for name, value in fixed.items() for side in _equal(var(name), value)]
    block += _within(depth, axes[depth].first, axes[depth].stop)
    # A register tile updates all of its box that no edge cuts off. A skewed tile is less than that.
    for cuts in (edges, [*edges, *bounds]) if contraction.is_matrix else (bounds,):
        if (space.where(holds(*block, *cuts)).points() & shadow(clean, range(len(outer)))).is_subset(clean):
            iterations = _iterations(unit, clean, len(outer))
            return TileProduct(contraction, outside, tiles, statement, axes, tuple(cuts), iterations, is_first)
    return None


def _within(name: str, first: Affine, stop: Affine) -> list[Affine]:
    """What is at least zero from `first` up to `stop`."""
    return [*(var(name) - x for x in parts_of(first, Max)), *(x - var(name) - 1 for x in parts_of(stop, Min))]


def _depth_limits(contraction: Contraction, faces: Sequence[Affine], box: Sequence[Loop]) -> Iterator[list[Affine]]:
    """Ranges of the depth that every element of the tile takes, as constraints, widest first.

    Other statements in a tile on the diagonal may write operands, and a schedule may shift them in by a step or two.
    """
    depth, axes = contraction.depth, set(contraction.axes)
    straight = [face for face in faces if depth in face.variables and not face.variables & axes]
    slanted = [face for face in faces if depth in face.variables and face.variables & axes]
    before, after = ([(var(name) - var(depth)) * sign - 1 for name in contraction.axes] for sign in (1, -1))
    for diagonal in ([], before, after) if slanted else ([],):
        for margin in range(MAX_MARGIN + 1 if slanted else 1):
            yield [*straight, *(span(face, box).first - margin for face in (*slanted, *diagonal))]


def _equal(coordinate: Affine, row: Affine) -> tuple[Affine, Affine]:
    """`coordinate == row`, without the division of a tile's row."""
    for atom, c in row.terms:
        if isinstance(atom, FloorDiv) and c == 1:
            start = (coordinate - (row - affine(atom))) * atom.divisor
            return atom.value - start, start + (atom.divisor - 1) - atom.value
    return coordinate - row, row - coordinate


def _iterations(unit: Unit, points: IslSet, levels: int) -> IslSet:
    return points.project_out(isl.dim_type.set, 0, levels).set_tuple_name(unit.name).compute_divs().coalesce()


def _runs_first(contraction: Contraction, clean: IslSet, levels: int, dependences: IslMap) -> bool | None:
    """True if the product can run first in its tile, False if it can run last, and None if neither."""
    unit, statement = contraction.unit, contraction.statement
    iterations = _iterations(unit, clean, levels)
    if iterations.is_empty():
        return None

    def elements(load: Load) -> IslMap:
        indices = [index for index in load.indices if isinstance(index, Affine)]
        return unit.space.mapping(indices, unit.name).intersect_domain(iterations)

    # Operands are read ahead, so the product may not write any of them.
    in_tile = isl.Map.from_range(clean).move_dims(isl.dim_type.in_, 0, isl.dim_type.out, 0, levels)
    in_tile = in_tile.set_tuple_name(isl.dim_type.out, unit.name)
    written = in_tile.apply_range(elements(statement.target))
    for load in scalar.loads(statement.value):
        is_operand = load.buffer == statement.target.buffer and load != statement.target
        if is_operand and not (in_tile.apply_range(elements(load)) & written).is_empty():
            return None
    inside = isl.UnionSet.from_set(iterations)
    if dependences.intersect_range(inside).domain().is_subset(inside):
        return True
    return False if dependences.intersect_domain(inside).range().is_subset(inside) else None


def _reads_only_operands(
    contraction: Contraction, space: Space, axes: Mapping[str, TileSide], clean: IslSet, levels: int
) -> bool:
    """Whether everything within the axes' bounds is read by some iteration, and so lies within its array."""
    tiles = shadow(clean, range(levels))
    for name in contraction.axes:
        names = (name, contraction.depth)
        sides = [side for x in names for side in _within(x, axes[x].first, axes[x].stop)]
        read = shadow(clean, [*range(levels), *map(space.variables.index, names)])
        if not (space.where(holds(*sides)).points() & tiles).is_subset(read):
            return False
    return True
