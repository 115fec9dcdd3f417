"""The affine nests inside blocks, each of which is scheduled as a function of its own.

    while error > limit:                     inside('S1'):
        for i, j: S1              by             reschedule(): ...
        error = ...

A region is a run of neighbours in a block that no `break`, `continue` or `return` leaves. The loops around it, and the
indices that come from data, are its symbols.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import var
from tilewright.core.diagnostics import suggest
from tilewright.core.dtypes import DType
from tilewright.core.intervals import Ranges
from tilewright.kernel.directive import Directive, Name, ScheduleError
from tilewright.tree import traversal
from tilewright.tree.blocks import exits, outline
from tilewright.tree.labels import label_statements
from tilewright.tree.nodes import Assign, Block, Buffer, Function, Node, Scope, Tile, sequence
from tilewright.tree.regions import ranges_inside


@dataclass(frozen=True)
class Inside(Directive):
    """Applies the steps that are indented below it to the nest around one statement, where that is inside a `while`,
    a loop that can end early, or a loop with bounds from data."""

    statement: Name
    body: tuple[Directive, ...] = ()


def region_names(function: Function) -> list[str]:
    """The label of the first statement of each region. A region comes before those that hold it."""
    names: list[str] = []

    def note(region: Function) -> Function:
        names.extend(_labels(region.body)[:1])
        return region

    _map_regions(function, note)
    return list(dict.fromkeys(names))


def change_region(function: Function, label: str, change: Callable[[Function], Function]) -> Function:
    """Replaces the region that has the statement `label`."""
    known: list[str] = []

    def rule(region: Function) -> Function:
        known.extend(own := _labels(region.body))
        return change(label_statements(region)) if label in own else region

    changed = _map_regions(function, rule)
    if label not in known:
        raise ScheduleError(f"no nest under control from data has a statement {label!r}", remedy=suggest(label, known))
    return changed


def _labels(region: Node) -> list[str]:
    return [node.label for node in outline(region) if isinstance(node, Assign)]


def _is_affine(node: Node) -> bool:
    """Whether it can be part of a region. A schedule would test a condition on data again in each iteration."""
    is_branch = isinstance(node, Scope) and node.guard is not None and bool(scalar.loads(node.guard))
    return not exits(node) and not (is_branch and _has_loops(node))


def _has_loops(node: Node) -> bool:
    return any(isinstance(part, Tile) for part in outline(node))


def _map_regions(function: Function, change: Callable[[Function], Function]) -> Function:
    def scheduled(body: Node, ranges: Ranges, buffers: Mapping[str, Buffer], loops: tuple[str, ...]) -> Node:
        symbols = tuple((name, ranges[name]) for name in ranges if name in traversal.free_variables(body))
        parameters = (*buffers.values(), *(Buffer(name, DType.I32, ()) for name in loops))
        region = Function(function.name, parameters, body, symbols, origin=function.origin)
        if (changed := change(region)) is region:
            return body

        def within(node: Node) -> Node:
            return replace(node, instance=(*map(var, loops), *node.instance)) if isinstance(node, Assign) else node

        return traversal.rewrite(changed.body, within)

    def visit(node: Node, ranges: Ranges, buffers: Mapping[str, Buffer], loops: tuple[str, ...], is_open: bool) -> Node:
        """`is_open` says that the node is in a block, and in no region of it."""
        if isinstance(node, Block):
            ranges = {**ranges, **{x.name: (x.name.low, x.name.high) for x in node.indices}}
        elif isinstance(node, Tile):
            ranges, loops = ranges_inside(node.loops, ranges), (*loops, *(loop.name for loop in node.loops))
        elif isinstance(node, Scope):
            buffers = {**buffers, **{buffer.name: buffer for buffer in node.buffers}}
        if not is_open and not isinstance(node, Block):
            return traversal.map_children(node, lambda child: visit(child, ranges, buffers, loops, False))

        def parts() -> Iterator[Node]:
            for is_affine, run in itertools.groupby(traversal.children(node), _is_affine):
                visited = [visit(child, ranges, buffers, loops, not is_affine) for child in run]
                is_region = is_affine and any(map(_has_loops, visited))
                yield from [scheduled(sequence(*visited), ranges, buffers, loops)] if is_region else visited

        if isinstance(node, Scope):
            return replace(node, children=tuple(parts()))
        return traversal.map_children(node, lambda _: next(parts()))

    parameters = {buffer.name: buffer for buffer in function.parameters}
    return replace(function, body=visit(function.body, dict(function.symbols), parameters, (), False))
