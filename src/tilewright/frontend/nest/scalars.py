"""Declares each scalar in the smallest scope that its values live in, and drops stores that nothing reads.

    scalar s                         for i:
    for i:                               scalar s
        s = 0            becomes         s = 0
        for j: s += A[i, j]              for j: s += A[i, j]
        y[i] = s                         y[i] = s

Each iteration then has its own `s`, and no dependence ties one to the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.core.checks import has_checks
from tilewright.frontend.nest.values import negation
from tilewright.tree.nodes import Assign, Buffer, Node, Scope, Tile, sequence
from tilewright.tree.traversal import children as children_of
from tilewright.tree.traversal import read_buffers, reads, rewrite, written_buffers


def declare_scalars(nodes: Sequence[Node], scalars: Sequence[Buffer]) -> Node:
    body: Node = Scope(tuple(nodes))
    while (pruned := _without_dead_stores(body, {buffer.name for buffer in scalars})) != body:
        body = pruned
    return rewrite(_declare(body, scalars), _tidy)


Effect = tuple[set[str], set[str]]
"""What a node may read before it sets it, and what it surely sets."""


def _effect(node: Node) -> Effect:
    own = {load.buffer for load in reads(node)}
    if isinstance(node, Assign):
        return own, {node.target.buffer}
    exposed, surely = _in_sequence(children_of(node))
    return own | exposed, surely if isinstance(node, Scope) and node.guard is None else set()


def _effects(nodes: Sequence[Node]) -> list[Effect]:
    """Of each node. One of an `if` and its `else` runs, so what both set counts as set by the first."""
    found: list[Effect] = []
    sides: list[Effect] = []
    for node, previous in zip(nodes, (None, *nodes), strict=False):
        if not isinstance(node, Scope) or node.guard is None:
            found.append(_effect(node))
            continue
        exposed, surely = _in_sequence(node.children)
        sides.append((exposed | {load.buffer for load in reads(node)}, surely))
        if isinstance(previous, Scope) and previous.guard is not None and node.guard == negation(previous.guard):
            found[-1] = sides[-2][0] | sides[-1][0], sides[-2][1] & surely
        found.append((sides[-1][0], set()))
    return found


def _in_sequence(nodes: Sequence[Node]) -> Effect:
    exposed, surely = set[str](), set[str]()
    for reading, setting in _effects(nodes):
        exposed, surely = exposed | (reading - surely), surely | setting
    return exposed, surely


def _flow(nodes: Sequence[Node], live: set[str]) -> list[set[str]]:
    """What may still be read before each of `nodes`, and last `live`, which is what may be read after them."""
    found = [live]
    for exposed, surely in reversed(_effects(nodes)):
        found.append(exposed | (found[-1] - surely))
    return found[::-1]


def _without_dead_stores(node: Node, scalars: set[str], live: frozenset[str] = frozenset()) -> Node:
    match node:
        case Assign(target, value) if target.buffer in scalars and target.buffer not in live and not has_checks(value):
            return Scope(())
        case Tile(body=body):
            body = _without_dead_stores(body, scalars, live | _effect(body)[0])
            return replace(node, body=body) if written_buffers(body) else Scope(())
        case Scope(children):
            after = _flow(children, set(live))[1:]
            kept = (_without_dead_stores(c, scalars, frozenset(a)) for c, a in zip(children, after, strict=True))
            return replace(node, children=tuple(child for child in kept if written_buffers(child)))
    return node


def _declare(node: Node, scalars: Sequence[Buffer]) -> Node:
    """No value of `scalars` enters or leaves `node`."""
    if isinstance(node, Tile):
        return replace(node, body=_declare(node.body, scalars))
    if not scalars:
        return node
    if not isinstance(node, Scope):
        return Scope((node,), tuple(scalars))
    children = node.children
    uses, live = [read_buffers(child) | written_buffers(child) for child in children], _flow(children, set())
    spans: list[tuple[int, int, Buffer]] = []
    private: list[list[Buffer]] = [[] for _ in children]
    for buffer in scalars:
        users = [position for position, used in enumerate(uses) if buffer.name in used]
        starts = [p for n, p in enumerate(users) if n == 0 or buffer.name not in live[users[n - 1] + 1]]
        for first, following in zip(starts, [*starts[1:], len(children)], strict=False):
            last = max(position for position in users if position < following)
            if first == last and buffer.name not in _effect(children[first])[0]:
                private[first].append(buffer)
            else:
                spans.append((first, last + 1, buffer))
    groups: list[tuple[int, int, list[Buffer]]] = []
    for first, stop, buffer in sorted(spans, key=lambda span: span[0]):
        if groups and first < groups[-1][1]:
            groups[-1] = (groups[-1][0], max(stop, groups[-1][1]), [*groups[-1][2], buffer])
        else:
            groups.append((first, stop, [buffer]))
    for first, stop, buffers in groups:
        private[first:stop] = [[b for b in inner if b not in buffers] for inner in private[first:stop]]
    placed = [_declare(child, inner) for child, inner in zip(children, private, strict=True)]
    for first, stop, buffers in reversed(groups):
        placed[first:stop] = [Scope(tuple(placed[first:stop]), tuple(dict.fromkeys(buffers)))]
    return replace(node, children=tuple(placed))


def _tidy(node: Node) -> Node:
    if isinstance(node, Scope) and node.guard is None and not node.buffers:
        return sequence(*node.children)
    if isinstance(node, Tile) and isinstance(node.body, Tile):
        return Tile(node.loops + node.body.loops, node.body.body)
    return node
