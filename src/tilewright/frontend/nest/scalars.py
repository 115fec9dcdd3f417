"""Declares each scalar in the smallest scope that its values live in, and drops stores that nothing reads.

    scalar s                         for i:
    for i:                               scalar s
        s = 0            becomes         s = 0
        for j: s += A[i, j]              for j: s += A[i, j]
        y[i] = s                         y[i] = s

Each iteration then has its own `s`, and no dependence ties one to the next.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.frontend.nest.values import negation
from tilewright.tree.nodes import Assign, Block, Buffer, Leave, Node, Scope, Tile, sequence
from tilewright.tree.traversal import can_fail, read_buffers, reads, rewrite, walk, writes, written_buffers
from tilewright.tree.traversal import children as children_of


def declare_scalars(nodes: Sequence[Node], scalars: Sequence[Buffer]) -> Node:
    body: Node = Scope(tuple(nodes))
    while (pruned := _without_dead_stores(body, {buffer.name for buffer in scalars}, set(), {})) != body:
        body = pruned
    declared = rewrite(_declare(body, scalars), _tidy)
    _known_effect.cache_clear()
    return declared


@dataclass(frozen=True, slots=True)
class _Effect:
    exposed: set[str] = field(default_factory=set)
    """What a node may read before it sets it."""
    ends: Mapping[str, set[str]] = field(default_factory=lambda: {"": set()})
    """What it surely sets on each way out: by leaving the block of a label, or for no label by coming to its end."""


def _either(*ways: Mapping[str, set[str]]) -> dict[str, set[str]]:
    labels = dict.fromkeys(label for ends in ways for label in ends)
    return {label: set.intersection(*(ends[label] for ends in ways if label in ends)) for label in labels}


@dataclass(frozen=True, slots=True)
class _Identity:
    """A node as a key that is quick to hash."""

    number: int
    node: Node = field(compare=False)


def _effect(node: Node) -> _Effect:
    return _known_effect(_Identity(id(node), node))


@functools.lru_cache(maxsize=1 << 14)
def _known_effect(key: _Identity) -> _Effect:
    node = key.node
    own = {load.buffer for load in reads(node)}
    if isinstance(node, Assign | Leave):
        return _Effect(own, {"": {node.target.buffer}} if isinstance(node, Assign) else {node.label: set()})
    inner = _in_sequence(children_of(node))
    ends = dict(inner.ends)
    if isinstance(node, Block) and node.label:
        if node.repeats:
            ends.pop("", None)
        ends = _either(ends, {"": ends.pop(node.label)} if node.label in ends else {})
    elif isinstance(node, Tile) or (isinstance(node, Scope) and node.guard is not None):
        ends[""] = set()
    return _Effect(own | inner.exposed, ends)


def _effects(nodes: Sequence[Node]) -> list[_Effect]:
    """The effect of each node. One of an `if` and its `else` runs, so the first counts for both."""
    found: list[_Effect] = []
    sides: list[_Effect] = []
    for node, previous in zip(nodes, (None, *nodes), strict=False):
        if not isinstance(node, Scope) or node.guard is None:
            found.append(_effect(node))
            continue
        inner = _in_sequence(node.children)
        sides.append(_Effect(inner.exposed | {load.buffer for load in reads(node)}, inner.ends))
        if isinstance(previous, Scope) and previous.guard is not None and node.guard == negation(previous.guard):
            found[-1] = _Effect(sides[-2].exposed | sides[-1].exposed, _either(sides[-2].ends, inner.ends))
        found.append(_Effect(sides[-1].exposed, {**inner.ends, "": set()}))
    return found


def _in_sequence(nodes: Sequence[Node]) -> _Effect:
    exposed, ends = set[str](), {"": set[str]()}
    for effect in _effects(nodes):
        if (surely := ends.pop("", None)) is None:
            break
        exposed |= effect.exposed - surely
        ends = _either(ends, {label: surely | setting for label, setting in effect.ends.items()})
    return _Effect(exposed, ends)


def _flow(nodes: Sequence[Node], live: set[str], after: Mapping[str, set[str]]) -> list[set[str]]:
    """What may still be read before each of `nodes`, and last `live`, which is what may be read after them.

    `after` has what may be read after each enclosing block.
    """
    found = [live]
    for effect in reversed(_effects(nodes)):
        later = ((after.get(label, set()) if label else found[-1]) - surely for label, surely in effect.ends.items())
        found.append(effect.exposed.union(*later))
    return found[::-1]


def _matters(node: Node) -> bool:
    return any(isinstance(part, Leave) or writes(part) for part in walk(node)) or can_fail(node)


def _without_dead_stores(node: Node, scalars: set[str], live: set[str], after: Mapping[str, set[str]]) -> Node:
    match node:
        case Assign(target) if target.buffer in scalars and target.buffer not in live and not can_fail(node):
            return Scope(())
        case Tile(body=body) | Block(body=body):
            after = {**after, node.label: live} if isinstance(node, Block) else after
            if isinstance(node, Tile) or node.repeats:
                live = live | _flow([body], live, after)[0]
            return replace(node, body=_without_dead_stores(body, scalars, live, after))
        case Scope(children):
            lives = _flow(children, live, after)[1:]
            kept = (_without_dead_stores(child, scalars, x, after) for child, x in zip(children, lives, strict=True))
            return replace(node, children=tuple(filter(_matters, kept)))
    return node


def _declare(node: Node, scalars: Sequence[Buffer]) -> Node:
    """No value of `scalars` enters or leaves `node`."""
    if isinstance(node, Tile | Block):
        return replace(node, body=_declare(node.body, scalars))
    if not scalars:
        return node
    if not isinstance(node, Scope):
        return Scope((node,), tuple(scalars))
    children = node.children
    uses, live = [read_buffers(child) | written_buffers(child) for child in children], _flow(children, set(), {})
    spans: list[tuple[int, int, Buffer]] = []
    private: list[list[Buffer]] = [[] for _ in children]
    for buffer in scalars:
        users = [position for position, used in enumerate(uses) if buffer.name in used]
        starts = [p for n, p in enumerate(users) if n == 0 or buffer.name not in live[users[n - 1] + 1]]
        for first, following in zip(starts, [*starts[1:], len(children)], strict=False):
            last = max(position for position in users if position < following)
            if first == last and buffer.name not in _effect(children[first]).exposed:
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
