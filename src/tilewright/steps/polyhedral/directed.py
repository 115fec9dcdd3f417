"""Carries out a user's schedule and checks it. If it is illegal, finds the step to blame and what would mend it.

Only the result has to be legal, so a step may pass through an order that a later one repairs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.hardware.target import Target
from tilewright.kernel.directive import Directive, Rewrite, ScheduleError
from tilewright.kernel.kernel import Kernel
from tilewright.steps.affine_loops import Loops, Product, Transform
from tilewright.steps.binding import Bind, Parallel, Unroll, Vectorize
from tilewright.steps.loops import Collapse, Distribute, Partition, Peel, Sink, Split
from tilewright.steps.ordering import Reorder, StripMine, TileLoops
from tilewright.steps.polyhedral.legality import Original
from tilewright.steps.polyhedral.model import pairs_where, shared_loops
from tilewright.steps.regions import Inside, change_region
from tilewright.steps.reschedule import HoldSums, Reschedule
from tilewright.steps.schedule import DOCS
from tilewright.steps.scheduled import Scheduled, misplaced
from tilewright.steps.step import Simplify, Step
from tilewright.steps.transforms import Fuse, Reverse, Scale, Shift, Skew
from tilewright.tree import traversal
from tilewright.tree.blocks import has_blocks
from tilewright.tree.nodes import Function, Node, Scope, Tile

MAX_SUGGESTED = 4
"""The largest factor of a skew, or offset of a shift, that is tried."""
MAX_LOOP_DEPTH = 24
MAX_STATEMENTS = 4000
_KEEP_ORDER = (Partition, Peel, Scale, Shift, Simplify, Skew, Split, StripMine, Unroll)
_CHANGE_ORDER = (Bind, Collapse, Distribute, Fuse, Parallel, Reorder, Reverse, Sink, TileLoops, Vectorize)


def settled(start: Scheduled, directives: Sequence[Directive]) -> Scheduled:
    """Like `start.then`, but with isl's exact test, which also names two iterations if it refuses a step."""
    scheduled = start.then(*itertools.takewhile(lambda directive: isinstance(directive, Rewrite), directives))
    function, target = scheduled.function, start.target
    for only_reorders, group in itertools.groupby(
        directives[len(scheduled.steps) - len(start.steps) :], keeps_statements
    ):
        if only_reorders:
            function = _checked(function, list(group), target)
            continue
        for directive in group:
            function = carry_out(function, directive, target)
            if not isinstance(directive, Reschedule | HoldSums | Inside) and (violation := Original(function).race()):
                raise directive.blamed(ScheduleError(f"is illegal: {violation.what}", docs=DOCS))
    return replace(scheduled, steps=(*start.steps, *directives), tree=function)


def keeps_statements(directive: Directive) -> bool:
    """Whether it only reorders iterations. After any other, later steps are checked against its result instead."""
    return isinstance(directive, _KEEP_ORDER + _CHANGE_ORDER)


def carry_out(function: Function, directive: Directive, target: Target) -> Function:
    try:
        if isinstance(directive, Transform | Loops | Product):
            raise ScheduleError("can only stand inside reschedule()", remedy="Indent it under a line `reschedule():`.")
        if isinstance(directive, Inside):
            steps = directive.body
            return change_region(
                function, directive.statement, lambda x: settled(Scheduled(Kernel.of(x), target), steps).function
            )
        if not isinstance(directive, Step):
            raise misplaced(directive)
        if has_blocks(function.body) and not (
            keeps_statements(directive) or isinstance(directive, Reschedule | HoldSums)
        ):
            remedy = "Use steps that only reorder loops, or write it below inside(...) for a nest without such control."
            raise ScheduleError("does not apply to loops with control that depends on data", remedy=remedy)
        for step in directive.expand(function, target):
            conflict = None if keeps_statements(step) else step.conflict(function)
            function = step.rewrite(function)
            if conflict:
                raise ScheduleError(f"is illegal: {conflict}")
            function = replace(function, body=traversal.rewrite(function.body, _joined))
        depths = [len(loops) for _, loops in traversal.leaves(function.body)]
        if max(depths, default=0) > MAX_LOOP_DEPTH or len(depths) > MAX_STATEMENTS:
            raise ScheduleError(f"it passes the limit of {MAX_LOOP_DEPTH} nested loops or {MAX_STATEMENTS} statements")
    except ScheduleError as error:
        raise directive.blamed(error) from None
    return function


def _joined(node: Node) -> Node:
    """Steps see directly nested loops as one tile, and the parts of a distributed loop as its neighbours."""
    if isinstance(node, Tile) and isinstance(node.body, Tile) and not (node.body.instruction or node.body.note):
        return replace(node, loops=node.loops + node.body.loops, body=node.body.body)
    if not isinstance(node, Scope):
        return node
    parts = (
        child.children if isinstance(child, Scope) and child == Scope(child.children) else (child,)
        for child in node.children
    )
    node = replace(node, children=tuple(itertools.chain(*parts)))
    return node.children[0] if len(node.children) == 1 and node == Scope(node.children) else node


def _checked(function: Function, steps: Sequence[Directive], target: Target) -> Function:
    if all(isinstance(directive, _KEEP_ORDER) for directive in steps):
        return functools.reduce(lambda tree, directive: carry_out(tree, directive, target), steps, function)
    original = Original(function)
    history = [original.marked]
    for directive in steps:
        history.append(carry_out(history[-1], directive, target))
    if (violation := original.violation(history[-1])) is None:
        return original.unmarked(history[-1])
    blamed = len(steps) - 1
    while blamed and (sooner := original.violation(history[blamed])):
        blamed, violation = blamed - 1, sooner
    directive, before, remedy = steps[blamed], history[blamed], ""
    for repair in _repairs(original, before, directive):
        try:
            mended = before
            for step in (*repair, directive):
                mended = carry_out(mended, step, target)
        except ScheduleError:
            continue
        if original.violation(mended) is None:
            remedy = f"It is legal after {'.'.join(map(str, repair))}."
            break
    raise directive.blamed(ScheduleError(f"is illegal: {violation.what}", remedy=remedy, docs=DOCS))


def _repairs(original: Original, function: Function, directive: Directive) -> Iterator[list[Directive]]:
    """Steps that might make the directive legal if they came before it."""
    of = getattr(directive, "of", "")
    nests = [loops for op, loops in traversal.leaves(function.body) if not of or getattr(op, "label", "") == of]
    match directive:
        case Fuse(loop, first, second):
            around = {getattr(op, "label", ""): loops for op, loops in traversal.leaves(function.body)}
            level = [x.name for x in around[first]].index(loop)
            later = max((first, second), key=list(around).index)
            moved = around[later][level]
            for offset in range(1, 2 * MAX_SUGGESTED + 1):
                yield [Shift(moved.name, offset if moved.step > 0 else -offset, later)]
        case TileLoops(named) | Reorder(named):
            for loops in nests:
                if len(levels := [level for level, loop in enumerate(loops) if loop.name in named]) == len(named):
                    yield from _skews(original, function, [x.name for x in loops], levels[0], levels[-1], of)
                    break
        case Parallel(name) | Vectorize(name):
            # A wavefront: skewed until the inner loop carries every dependence, and then moved outside.
            pairs = {(a.name, b.name): None for loops in nests for a, b in itertools.pairwise(loops) if a.name == name}
            for (outer, inner), factor in itertools.product(pairs, (1, 2, 3, 4, -1, -2)):
                yield [Skew(inner, outer, factor, of), Reorder((inner, outer), of)]


def _skews(
    original: Original, function: Function, names: Sequence[str], first: int, last: int, of: str
) -> Iterator[list[Directive]]:
    """The least skews after which no dependence goes backwards in any of the loops from `first` to `last`."""
    inside = [
        d
        for d in original.moved(function)
        if shared_loops(d.source, d.sink) > last and [x.name for x in d.source.loops[: last + 1]] == names[: last + 1]
    ]
    same = [f"x{level} = y{level}" for level in range(first)]

    def goes_back(level: int, factors: Sequence[int]) -> bool:
        terms = [f"{c} * (y{outer} - x{outer})" for outer, c in enumerate([*factors, 1], first)]
        for d in inside:
            backwards = f"{' + '.join(terms)} {'<' if d.source.loops[level].step > 0 else '>'} 0"
            if not (d.pairs & pairs_where(d.source, d.sink, " and ".join([*same, backwards]))).is_empty():
                return True
        return False

    skews: list[Directive] = []
    for level in range(first + 1, min(last, first + 3) + 1):
        choices = itertools.product(range(-MAX_SUGGESTED, MAX_SUGGESTED + 1), repeat=level - first)
        ordered = sorted(choices, key=lambda factors: (sum(map(abs, factors)), [-c for c in factors]))
        if (factors := next((x for x in ordered if not goes_back(level, x)), None)) is None:
            return
        # Inner loops are skewed first, while the outer ones still have the values that the factors refer to.
        skews[:0] = [Skew(names[level], names[n], c, of) for n, c in enumerate(factors, first) if c]
    if skews:
        yield skews
