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

from tilewright.frontend.nest.values import negation
from tilewright.tree.nodes import Assign, Buffer, Node, Scope, Tile, sequence
from tilewright.tree.traversal import read_buffers, reads, rewrite, written_buffers


def declare_scalars(nodes: Sequence[Node], scalars: Sequence[Buffer]) -> Node:
    body: Node = Scope(tuple(nodes))
    while (pruned := _without_dead_stores(body, {buffer.name for buffer in scalars})) != body:
        body = pruned
    return rewrite(_declare(body, scalars), _tidy)


def _flow(nodes: Sequence[Node], live: set[str]) -> list[set[str]]:
    """What may still be read before each of `nodes`, and last `live`, which is what may be read after them."""
    found = [live]
    for position in reversed(range(len(nodes))):
        node, following = nodes[position], nodes[position + 1 : position + 2]
        match node, following:
            case Scope(guard=guard), [Scope() as other] if guard is not None and other.guard == negation(guard):
                # One of the two runs, so what both set is not read from before.
                sides = (_flow(side.children, found[-2])[0] for side in (node, other))
                found.append({load.buffer for load in reads(node)}.union(*sides))
            case _:
                found.append(_live_before(node, found[-1]))
    return found[::-1]


def _live_before(node: Node, live: set[str]) -> set[str]:
    own = {load.buffer for load in reads(node)}
    match node:
        case Assign(target):
            return own | (live - {target.buffer})
        case Tile(body=body):
            return live | _live_before(body, set())
        case Scope(children, guard=guard):
            return own | _flow(children, live)[0] | (set() if guard is None else live)
    return own | live


def _without_dead_stores(node: Node, scalars: set[str], live: frozenset[str] = frozenset()) -> Node:
    match node:
        case Assign(target) if target.buffer in scalars and target.buffer not in live:
            return Scope(())
        case Tile(body=body):
            body = _without_dead_stores(body, scalars, live | _live_before(body, set()))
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
    if not isinstance(node, Scope) or not scalars:
        return node
    children = node.children
    uses, live = [read_buffers(child) | written_buffers(child) for child in children], _flow(children, set())
    spans: list[tuple[int, int, Buffer]] = []
    private: list[list[Buffer]] = [[] for _ in children]
    for buffer in scalars:
        users = [position for position, used in enumerate(uses) if buffer.name in used]
        starts = [p for n, p in enumerate(users) if n == 0 or buffer.name not in live[users[n - 1] + 1]]
        for first, following in zip(starts, [*starts[1:], len(children)], strict=False):
            last = max(position for position in users if position < following)
            if first == last and buffer.name not in _live_before(children[first], set()):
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
