"""Questions about the uses of tensors in an outline: which share a tile, and how often and where they run."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.cost.outline import Outline, Use
from tilewright.cost.tally import Swept, UnitLoops, extents, iterations, tally
from tilewright.tree.nodes import Scope


def by_tensor(uses: Sequence[Use]) -> dict[str, list[Use]]:
    found: dict[str, list[Use]] = {}
    for use in uses:
        found.setdefault(use.tensor.name, []).append(use)
    return found


def slots(site: Outline, level: int) -> list[list[Use]]:
    """The uses that share each tile: those of one tensor that move alike with the outer loops."""
    found: dict[object, list[Use]] = {}
    for use in site.uses:
        if level in use.levels[1:]:
            strides = tuple(tuple(index.coefficient(loop.name) for loop in site.loops) for index in use.subscripts)
            found.setdefault((use.tensor.name, use.levels[: use.levels.index(level)], strides), []).append(use)
    return list(found.values())


def spatial_names(loops: UnitLoops) -> frozenset[str]:
    return frozenset(loop.name for loop in loops if loop.binding)


def sharing_names(use: Use, outer: UnitLoops, parent: int) -> frozenset[str]:
    return use.shareable.intersection(loop.name for loop in outer if loop.level >= parent)


def step_count(loops: UnitLoops) -> int:
    return max(1, iterations(loops, True).total)


def instance_count(loops: UnitLoops, level: int) -> int:
    """How many instances of `level` the loops keep busy."""
    last = max((p + 1 for p, loop in enumerate(loops) if loop.binding and loop.level < level), default=0)
    return max(1, iterations(loops[:last]).instances)


def empties(scope: Outline, tensor: str) -> bool:
    """Whether a tile under `scope` is lost between its iterations: handed on, or out of date."""
    assert isinstance(scope.node, Scope)
    if len(scope.children) > 1 and scope.node.storage == "handed":
        return True
    users = [child for child in scope.children if any(use.tensor.name == tensor for use in child.uses)]
    return len(users) > 1 and any(use.written and use.tensor.name == tensor for use in scope.uses)


def first_touches(use: Use, level: int) -> int:
    """The distinct elements that each instance of `level` touches, summed over the instances."""
    outer, inner = use.loops[: use.declared], use.loops[use.declared :]
    spread = {loop.name for loop in use.loops if loop.binding and (loop.level < level or loop in outer)}
    if _is_injective(use, inner):
        # Counting the iterations gives the same, and does not have to list the gaps that other instances fill.
        moving = {name for index in use.subscripts for name in index.variables}
        counted = tuple(loop for loop in inner if loop.name in moving)
        if all(x.start.variables | x.stop.variables <= moving | {y.name for y in outer} for x in counted):
            rest = tuple(loop for loop in inner if loop.name not in moving)
            return tally((*outer, *counted), [Swept((), rest)], spread).total
    return tally(outer, [Swept(use.subscripts, inner)], spread).total


def _is_injective(use: Use, inner: UnitLoops) -> bool:
    ranges, names = extents(use.loops), {loop.name for loop in inner}
    for index in use.subscripts:
        spanned = 1
        for stride, name in sorted((abs(c), str(name)) for name, c in index.terms if name in names):
            if stride < spanned:
                return False
            spanned += stride * (ranges[name][1] - ranges[name][0])
    return True


def crosses(reader: Use, uses: Sequence[Use], divided: int) -> bool:
    """Whether a tensor that stays at one level is read on other instances of it than those that wrote it."""
    home = reader.levels[0]

    def placement(use: Use) -> list[object]:
        ranges = extents(use.loops)
        return [
            (loop.level, loop.binding, ranges[loop.name], [index.coefficient(loop.name) for index in use.subscripts])
            for loop in use.loops[use.declared :]
            if loop.binding and loop.level < home
        ]

    if home >= divided:
        return True
    return any(
        placement(use) != placement(reader)
        or bool(placement(use) and first_touches(use, home) != first_touches(reader, home))
        for use in uses
        if use.written
    )
