"""A small two-dimensional slice of a nest's iterations, with where a schedule puts each, for drawing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import islpy as isl

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.steps.polyhedral.dependences import direct_dependences
from tilewright.steps.polyhedral.model import Statement, statements_of
from tilewright.steps.polyhedral.units import typical_symbols
from tilewright.tree.nodes import Function
from tilewright.tree.polyhedra import IslSet, axis_range

ROWS, COLUMNS = 10, 24
"""The slice is cut off after so many iterations."""

Key = tuple[str, tuple[int, ...]]
"""A statement's label and one of its iterations."""


@dataclass(frozen=True, slots=True)
class IterationPoint:
    label: str
    before: tuple[int, int]
    after: tuple[int, int]
    """Under the schedule: skewed or shifted, if its loops are."""
    tile: tuple[int, ...]
    """Tiles run in the order of these. Empty if there are none."""


@dataclass(frozen=True, slots=True)
class IterationSlice:
    axes: tuple[str, str]
    fixed: Mapping[str, int]
    """The other loops, and the symbols."""
    points: tuple[IterationPoint, ...]
    arrows: tuple[tuple[str, int, int], ...]
    """The kind of each direct dependence, and its two ends in `points`."""


def take_slice(original: Function, scheduled: Function, axes: Sequence[str], at: Mapping[str, int]) -> IterationSlice:
    """`axes` defaults to the two outer loops of the deepest statement, and `at` to the middle of each other loop."""
    statements = [statement for statement in statements_of(original) if not statement.domain.is_empty()]
    names = list(dict.fromkeys(name for statement in statements for name in statement.space.variables))
    for name in (*axes, *at):
        if name not in names and (name in axes or name not in dict(original.symbols)):
            raise TilewrightError(f"{original.name} has no loop {name!r}", remedy=suggest(name, names))
    axes = axes or max((statement.space.variables for statement in statements), key=len, default=())[:2]
    shown = [statement for statement in statements if set(axes) <= set(statement.space.variables)]
    if len(set(axes)) != 2 or len(axes) != 2 or not shown:
        raise TilewrightError("a picture needs two loops, one inside the other", original.name)
    fixed, windows = _windows(shown, axes, at)
    places = _places(scheduled, shown, windows, axes)
    points: dict[Key, IterationPoint] = {}
    for statement, window in windows.items():
        for values in _enumerate(window):
            row, column = (values[statement.space.variables.index(axis)] for axis in axes)
            if (key := (statement.node.label, values)) in places:
                points[key] = IterationPoint(key[0], (row, column), *places[key])
    if not points:
        raise TilewrightError("no iteration falls in the slice", original.name, "Choose other values to hold fixed.")
    numbers, arrows = {key: number for number, key in enumerate(points)}, []
    for d in direct_dependences(statements):
        if d.source in windows and d.sink in windows:
            depth = len(d.source.loops)
            for values in _enumerate(
                d.pairs.intersect_domain(windows[d.source]).intersect_range(windows[d.sink]).wrap()
            ):
                source, sink = (d.source.node.label, values[:depth]), (d.sink.node.label, values[depth:])
                if source in numbers and sink in numbers:
                    arrows.append((d.kind, numbers[source], numbers[sink]))
    return IterationSlice((axes[0], axes[1]), fixed, tuple(points.values()), tuple(dict.fromkeys(arrows)))


def _windows(
    shown: Sequence[Statement], axes: Sequence[str], at: Mapping[str, int]
) -> tuple[dict[str, int], dict[Statement, IslSet]]:
    kind, windows = isl.dim_type, {statement: statement.domain for statement in shown}
    fixed = {name: at.get(name, value) for name, value in typical_symbols(shown[0].space).items()}
    for position, value in enumerate(fixed.values()):
        windows = {s: window.fix_val(kind.param, position, isl.Val(str(value))) for s, window in windows.items()}
    others = [name for s in shown for name in s.space.variables if name not in axes]
    for name in (*dict.fromkeys(others), *axes):
        holders = {
            s: s.space.variables.index(name)
            for s, x in windows.items()
            if name in s.space.variables and not x.is_empty()
        }
        ends = [end for s, axis in holders.items() for end in axis_range(windows[s], axis)]
        low, high = min(ends, default=0), max(ends, default=0)
        if name in axes:
            low = at.get(name, low)
            high = low + (ROWS if name == axes[0] else COLUMNS) - 1
        else:
            low = high = fixed[name] = at.get(name, (low + high) // 2)
        for s, axis in holders.items():
            windows[s] = windows[s].lower_bound_val(kind.set, axis, isl.Val(str(low)))
            windows[s] = windows[s].upper_bound_val(kind.set, axis, isl.Val(str(high)))
    return fixed, windows


def _places(
    scheduled: Function, shown: Sequence[Statement], windows: Mapping[Statement, IslSet], axes: Sequence[str]
) -> dict[Key, tuple[tuple[int, int], tuple[int, ...]]]:
    by_label, places = {statement.node.label: statement for statement in shown}, {}
    for copy in statements_of(scheduled, "T"):
        if (statement := by_label.get(copy.node.label)) is None:
            continue
        names, instance = copy.space.variables, copy.node.instance
        # Each original loop is stepped by one new loop. Those outside all of these step from tile to tile.
        steppers: dict[str, str] = {}
        for name, index in zip(statement.space.variables, instance, strict=True):
            free = [x for x in names if x in index.variables and x not in steppers.values()]
            steppers |= {name: name if name in free else free[-1]} if free else {}
        first = min((names.index(steppers[axis]) for axis in axes if axis in steppers), default=0)
        tiles = [level for level in range(first) if names[level] not in steppers.values()]
        trace = copy.space.mapping(instance, copy.name, statement.name).intersect_domain(copy.domain)
        for values in _enumerate(trace.intersect_range(windows[statement]).wrap()):
            new, old = dict(zip(names, values, strict=False)), values[len(names) :]
            known = dict(zip(statement.space.variables, old, strict=True))
            row, column = (new[axis] if steppers.get(axis) == axis else known[axis] for axis in axes)
            tile = tuple(values[level] * (1 if copy.loops[level].step > 0 else -1) for level in tiles)
            places[copy.node.label, old] = (row, column), tile
    return places


def _enumerate(points: IslSet) -> list[tuple[int, ...]]:
    found: list[tuple[int, ...]] = []
    flat = points.flatten().project_out(isl.dim_type.param, 0, points.dim(isl.dim_type.param))
    axes = range(flat.dim(isl.dim_type.set))
    flat.foreach_point(
        lambda p: found.append(tuple(p.get_coordinate_val(isl.dim_type.set, x).to_python() for x in axes))
    )
    return sorted(found)
