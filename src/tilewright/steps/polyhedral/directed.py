"""Carries out a user's schedule and checks it. If it is illegal, finds the step to blame and what would mend it.

Only the result has to be legal, so a step may pass through an order that a later one repairs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.core.diagnostics import Problem
from tilewright.hardware.target import Target
from tilewright.steps.directives import CHANGE_STORAGE, steps_of
from tilewright.steps.polyhedral.legality import Original
from tilewright.steps.polyhedral.model import pairs_where, shared_loops
from tilewright.steps.polyhedral.tighten import tighten
from tilewright.steps.schedule import DOCS, Directive
from tilewright.steps.step import ScheduleError
from tilewright.tree import traversal
from tilewright.tree.labels import label_statements
from tilewright.tree.nodes import Function, Node, Scope, Tile

MAX_SUGGESTED = 4
"""The largest factor of a skew, or offset of a shift, that is tried."""
MAX_LOOP_DEPTH = 24
MAX_STATEMENTS = 4000


def apply_directives(function: Function, directives: Sequence[Directive], target: Target) -> Function:
    numbered = list(enumerate(directives, 1))
    for changes_storage, group in itertools.groupby(numbered, lambda item: item[1].method in CHANGE_STORAGE):
        steps = list(group)
        if not changes_storage:
            function = _checked(function, steps, target)
            continue
        for number, directive in steps:
            function = label_statements(carry_out(function, directive, target, number))
            if violation := Original(function).race():
                raise ScheduleError([Problem(f"is illegal: {violation.what}", _where(number, directive), docs=DOCS)])
    return replace(tighten(function), note="\n".join(["Schedule:", *(f"  {directive}" for directive in directives)]))


def _where(number: int, directive: Directive) -> str:
    return f"step {number}, {directive}"


def carry_out(function: Function, directive: Directive, target: Target, number: int = 0) -> Function:
    try:
        for step in steps_of(directive, function, target):
            function = step.rewrite(function)
            function = replace(function, body=traversal.rewrite(function.body, _joined))
        depths = [len(loops) for _, loops in traversal.leaves(function.body)]
        if max(depths, default=0) > MAX_LOOP_DEPTH or len(depths) > MAX_STATEMENTS:
            raise ScheduleError(f"it passes the limit of {MAX_LOOP_DEPTH} nested loops or {MAX_STATEMENTS} statements")
    except ScheduleError as error:
        raise ScheduleError([replace(problem, where=_where(number, directive)) for problem in error.problems]) from None
    return function


def _joined(node: Node) -> Node:
    """Steps see directly nested loops as one tile, and the parts of a distributed loop as its neighbours."""
    if isinstance(node, Tile) and isinstance(node.body, Tile):
        return replace(node, loops=node.loops + node.body.loops, body=node.body.body)
    if not isinstance(node, Scope):
        return node
    parts = (
        child.children if isinstance(child, Scope) and child == Scope(child.children) else (child,)
        for child in node.children
    )
    node = replace(node, children=tuple(itertools.chain(*parts)))
    return node.children[0] if len(node.children) == 1 and node == Scope(node.children) else node


def _checked(function: Function, steps: Sequence[tuple[int, Directive]], target: Target) -> Function:
    original, history = Original(function), [function]
    for number, directive in steps:
        history.append(carry_out(history[-1], directive, target, number))
    if (violation := original.violation(history[-1])) is None:
        return history[-1]
    blamed = len(steps) - 1
    while blamed and (sooner := original.violation(history[blamed])):
        blamed, violation = blamed - 1, sooner
    (number, directive), before, remedy = steps[blamed], history[blamed], ""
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
    raise ScheduleError([Problem(f"is illegal: {violation.what}", _where(number, directive), remedy, DOCS)])


def _repairs(original: Original, function: Function, directive: Directive) -> Iterator[list[Directive]]:
    """Steps that might make the directive legal if they came before it."""
    options = dict(directive.options)
    of = options.pop("of", "")
    scoped = (("of", of),) if of else ()
    nests = [loops for op, loops in traversal.leaves(function.body) if not of or getattr(op, "label", "") == of]
    match directive.method, directive.arguments:
        case "fuse", (loop, first, second):
            around = {getattr(op, "label", ""): loops for op, loops in traversal.leaves(function.body)}
            level = [x.name for x in around[first]].index(loop)
            later = max((first, second), key=list(around).index)
            moved = around[later][level]
            for offset in range(1, 2 * MAX_SUGGESTED + 1):
                yield [Directive("shift", (moved.name, offset if moved.step > 0 else -offset), (("of", later),))]
        case (("tile" | "reorder"), given):
            named = set((given[0] if given else options) if directive.method == "tile" else given)
            for loops in nests:
                if len(levels := [level for level, loop in enumerate(loops) if loop.name in named]) == len(named):
                    yield from _skews(original, function, [x.name for x in loops], levels[0], levels[-1], scoped)
                    break
        case (("parallel" | "vectorize"), (name, *_)):
            # A wavefront: skewed until the inner loop carries every dependence, and then moved outside.
            pairs = {(a.name, b.name): None for loops in nests for a, b in itertools.pairwise(loops) if a.name == name}
            for (outer, inner), factor in itertools.product(pairs, (1, 2, 3, 4, -1, -2)):
                yield [Directive("skew", (inner, outer, factor), scoped), Directive("reorder", (inner, outer), scoped)]


def _skews(
    original: Original,
    function: Function,
    names: Sequence[str],
    first: int,
    last: int,
    scoped: tuple[tuple[str, str], ...],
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
        skews[:0] = [Directive("skew", (names[level], names[n], c), scoped) for n, c in enumerate(factors, first) if c]
    if skews:
        yield skews
