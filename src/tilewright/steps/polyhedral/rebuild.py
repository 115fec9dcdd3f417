"""Carries out the lines of `reschedule`: checks each against the dependences that are left, and plans its loops."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.core.affine import Affine, Symbol, var
from tilewright.core.diagnostics import suggest
from tilewright.core.intervals import interval
from tilewright.core.names import Namer
from tilewright.core.scalar import Expr, holds
from tilewright.kernel.directive import MAX_UNROLL, Directive, ScheduleError
from tilewright.steps.affine_loops import Loops, Product, Transform
from tilewright.steps.indices import parse_indices
from tilewright.steps.ordering import TileLoops
from tilewright.steps.polyhedral.contraction import find_contraction, find_product
from tilewright.steps.polyhedral.generate import Leaf, LoopPlan, NewLoop, generate
from tilewright.steps.polyhedral.legality import broken
from tilewright.steps.polyhedral.peeling import has_vector_form, without_conditions
from tilewright.steps.polyhedral.products import product_loops
from tilewright.steps.polyhedral.subnest import Subnest
from tilewright.steps.polyhedral.tighten import tighten
from tilewright.steps.polyhedral.units import Band, OpenNest, Unit, open_nest, original_order
from tilewright.steps.schedule import DOCS
from tilewright.tree.nodes import CORES, Assign, Function, Scope
from tilewright.tree.polyhedra import IslMap, Space
from tilewright.tree.regions import ranges_inside

MAX_DEPTH = 48
MAX_SUMS = 4096
_BACKWARDS = "the schedule runs them the other way round"
_COMPARISONS: dict[str, Callable[[Affine], Expr]] = {
    "<": lambda gap: holds(-gap - 1),
    "<=": lambda gap: holds(-gap),
    "==": lambda gap: holds(gap, -gap),
    ">=": holds,
    ">": lambda gap: holds(gap - 1),
}


def rebuild(function: Function, lines: Sequence[Directive]) -> Function:
    nest = open_nest(function)
    plans = _Rebuilder(nest).block(Subnest.of(nest), lines)
    loops = (generate(plan, Space(function.symbols), list(nest.buffers)) for plan in plans)
    return tighten(replace(function, body=Scope((*nest.requirements, *loops), nest.hoisted)))


def meeting(work: Subnest, condition: str) -> Subnest:
    """The iterations that meet a condition on their statements' own loops, such as `j < k`."""
    if len(parts := re.split("([<>=]=|[<>])", condition)) != 3:
        raise ScheduleError(f"cannot read the condition {condition!r}", remedy="Write one comparison, such as 'j < k'.")
    left, compare, right = parts[0], _COMPARISONS[parts[1]], parts[2]
    return work.where(
        lambda unit: compare(_value(left, _own_names(unit), unit) - _value(right, _own_names(unit), unit))
    )


def _own_names(unit: Unit) -> dict[str, Affine]:
    return {name.removeprefix(Symbol.MARK): var(name) for name in (*dict(unit.space.symbols), *unit.space.variables)}


def _value(text: str, names: Mapping[str, Affine], unit: Unit) -> Affine:
    if len(values := parse_indices(text.replace(Symbol.MARK, ""), names, f"for {unit.label}")) != 1:
        raise ScheduleError(f"{text.strip()!r} is not one value")
    (value,) = values
    if max(map(abs, interval(value, ranges_inside(unit.loops, dict(unit.space.symbols))))) >= 1 << 31:
        raise ScheduleError(f"{text.strip()} can pass the limit of 32 bits", remedy="Use smaller factors.")
    return value


def _entries(text: str) -> Iterator[tuple[str, str]]:
    """The name and the value of each entry in a list such as `t, wave = i + j`. A bare name is its own value."""
    for entry in text.split(",") if text.strip() else ():
        name, _, value = (part.strip() for part in entry.partition("="))
        if not name.isidentifier():
            raise ScheduleError(f"cannot read {entry.strip()!r}", remedy="Write a name, or name a sum: wave = i + j.")
        yield name, value or name


@dataclass(frozen=True, slots=True)
class _Rebuilder:
    nest: OpenNest

    def block(self, work: Subnest, lines: Sequence[Directive]) -> tuple[LoopPlan, ...]:
        plans: list[LoopPlan] = []
        for line in lines:
            try:
                work = self._line(work, line, plans)
            except ScheduleError as error:
                raise line.blamed(error) from None
        return (*plans, *map(_rest, work.components()))

    def _line(self, work: Subnest, line: Directive, plans: list[LoopPlan]) -> Subnest:
        """Adds the line's loops to `plans`, and returns what is left for the lines below it."""
        if not isinstance(line, Transform | TileLoops | Loops | Product):
            remedy = "Only transform, tile, loops and product can. Put other steps after it, without indenting them."
            raise ScheduleError("cannot stand inside reschedule()", remedy=remedy, docs=DOCS)
        part = self._selected(work, line.of)
        if isinstance(line, Transform):
            entries = list(_entries(line.axes))
            axes = {(unit, x): _value(text, _own_names(unit), unit) for unit in part.units for x, text in entries}
            return replace(work, axes={**work.axes, **axes})
        if isinstance(line, TileLoops):
            if line.of:
                raise ScheduleError("tile takes no `of` here", remedy="It holds for all the lines below it.")
            known = dict.fromkeys(name for unit in work.units for name in work.names(unit))
            for name in (name for name in line.loops if name not in known):
                raise ScheduleError(f"there is no loop {name!r}", remedy=suggest(name, known))
            return replace(work, sizes={**work.sizes, **dict(zip(line.loops, line.sizes, strict=True))})
        if isinstance(line, Product):
            unit = part.main
            part = next(cycle for cycle in work.components() if unit in cycle.domains)
            plans.append(self._product(part, unit, line))
        else:
            part, loops = meeting(part, line.when) if line.when else part, list(_entries(line.loops))
            _check_options(line, [name for name, _ in loops], part)
            plans.append(self._loops(part, line, loops) if part.domains else ())
        rest = work.without(part.domains)
        if rest.domains:
            self._refuse(work.dependences.intersect_domain(rest.points).intersect_range(part.points), _BACKWARDS)
        return rest

    def _selected(self, work: Subnest, of: str) -> Subnest:
        wanted = re.findall(r"[^\s,+]+", of)
        here = dict.fromkeys(label for unit in work.units for label in unit.labels)
        for label in (label for label in wanted if label not in here):
            raise ScheduleError(f"no iteration of a statement {label!r} is left here", remedy=suggest(label, here))
        if not here:
            raise ScheduleError("the lines above it leave no iteration to run", remedy="Remove it, or give them `of`.")
        return work.only(unit for unit in work.units if not wanted or set(wanted) & set(unit.labels))

    def _loops(self, work: Subnest, line: Loops, loops: Sequence[tuple[str, str]]) -> LoopPlan:
        if not loops:
            return self.block(work, line.body)
        (name, text), *inner = loops
        row = {unit: _value(text, {**_own_names(unit), **work.names(unit)}, unit) for unit in work.units}
        self._refuse(work.reversed_by(row), _BACKWARDS)
        inside, is_shared = work.inside(row), name == line.threads
        separate = not inner and line.peel and len(work.units) > 1
        is_unordered = not inner and (line.lanes > 1 or (line.peel and not separate))
        is_innermost = is_unordered or (not inner and line.unroll)
        if is_shared or (is_unordered and line.lanes > 1):
            self._refuse(
                work.races(row), f"loop {name} runs them at the same time, on {'cores' if is_shared else 'lanes'}"
            )
        elif is_unordered:
            self._refuse(work.dependences.subtract(inside.dependences), f"loop {name} runs them in any order")
        is_new = text != name or (name.endswith("_tile") and name.removesuffix("_tile") in work.sizes)
        loop = NewLoop(row, (), name if is_new else "", CORES if is_shared else "", separate=separate)
        if is_innermost:
            return _innermost(work, replace(loop, unroll=work.sizes[name] if line.unroll else 0), line)
        if line.fronts and not inner:
            self._refuse(inside.conflicts, f"a front of {name} runs them at the same time, on lanes")
        return replace(
            loop,
            inner=self._loops(inside, replace(line, threads="") if is_shared else line, inner),
            fronts=line.fronts and not inner,
        )

    def _product(self, work: Subnest, unit: Unit, line: Product) -> LoopPlan:
        contraction = find_contraction(work, unit)
        if contraction is None or (product := find_product(contraction, work)) is None:
            remedy = "Tile the loops of its rows, its columns and its sum, or write loops(...) in place of this line."
            raise ScheduleError(f"no part of {unit.label} is a plain product inside these loops", remedy=remedy)
        if (line.rows > 1 and not contraction.rows) or (line.vectors * line.lanes > 1 and not contraction.columns):
            raise ScheduleError(f"these sums have only {'rows' if contraction.rows else 'vectors and lanes'}")
        if line.rows * line.vectors > MAX_UNROLL or line.rows * line.vectors * line.lanes > MAX_SUMS:
            raise ScheduleError(f"it passes the limit of {MAX_UNROLL} vectors or {MAX_SUMS} sums in registers")
        fresh = Namer([*self.nest.buffers, *unit.space.variables])
        leaf = Leaf(unit, product.tiles, product_loops(product, line, fresh), product.space)
        rest = self.block(work.without({unit: product.iterations}), line.body)
        return (leaf, rest) if product.is_first else (rest, leaf)

    def _refuse(self, pairs: IslMap, how: str) -> None:
        """Raises an error that names one of these dependences between units, if there is any."""
        if pairs.is_empty():
            return
        found = self.nest.onto.apply_range(pairs).apply_range(self.nest.onto.reverse())
        for dependence in self.nest.direct:
            if not (own := found.extract_map(dependence.pairs.get_space()) & dependence.pairs).is_empty():
                raise ScheduleError(f"is illegal: {broken(dependence, own, how).what}", docs=DOCS)
        raise AssertionError("each dependence between units comes from one between statements")


def _check_options(line: Loops, names: Sequence[str], work: Subnest) -> None:
    if len(work.outer) + len(names) > MAX_DEPTH:
        raise ScheduleError(f"it passes the limit of {MAX_DEPTH} nested loops")
    if line.threads and line.threads not in names:
        raise ScheduleError(f"this line has no loop {line.threads!r}", remedy=suggest(line.threads, names))
    if (line.lanes > 1 or line.unroll or line.peel or line.fronts) and not names:
        raise ScheduleError("lanes, unroll, peel and fronts need a loop")
    if line.unroll and work.sizes.get(names[-1], MAX_UNROLL + 1) > MAX_UNROLL:
        raise ScheduleError(f"{names[-1]} has no tile within the limit of {MAX_UNROLL} for unrolling")


def _innermost(work: Subnest, loop: NewLoop, line: Loops) -> LoopPlan:
    unit = work.main
    move = work.direction(unit, loop.row)
    if move is None or line.body or line.fronts or len(work.units) > 1:
        remedy = "Or put unroll(...) or vectorize(...) after reschedule()."
        raise ScheduleError("lanes, unroll and peel are for the innermost loop of one statement", remedy=remedy)
    if line.lanes > 1 and not isinstance(unit.node, Assign):
        raise ScheduleError(f"{unit.label} is more than one store", remedy="Put vectorize(...) after reschedule().")
    domain = work.domains[unit]
    leaves = without_conditions(unit, domain, move) if line.peel else [Leaf(unit, domain, unit.node)]
    return tuple(replace(loop, inner=x, lanes=line.lanes if has_vector_form(x.node) else 1) for x in leaves)


def _rest(work: Subnest) -> LoopPlan:
    """One cycle of dependences that no line has ordered: as a statement if it needs no loop, and else as written."""

    def written(band: Band) -> LoopPlan:
        if band.rows:
            return NewLoop(band.rows[0], tuple(map(written, band.inner)))
        return tuple(Leaf(unit, work.domains[unit], unit.node) for unit in band.units)

    unit, *others = work.units
    place = unit.space.mapping([row[unit] for row in work.outer], unit.name).intersect_domain(work.domains[unit])
    if not others and (not work.moves(unit) or place.is_injective()):
        return written(Band((unit,), ()))
    return tuple(map(written, original_order(work.units)))
