"""Software pipelining: a buffer with two copies is filled an iteration early, or drained an iteration late.

for i in 0..n:                          start a[0] <- x[0]                          the prologue
    buffer a x2, b x2                   for i in 0..n:
    copy a <- x[i]                          wait for reads
    b = f(a)                    =>          if i + 1 < n: start a[(i + 1) % 2] <- x[i + 1]
    copy y[i] <- b                          b[i % 2] = f(a[i % 2])
                                            wait for writes;  start y[i] <- b[i % 2]
                                        wait for writes                             the epilogue

A buffer that cannot be treated so is left with one copy.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tilewright.core.affine import Affine, var
from tilewright.core.intervals import Ranges
from tilewright.core.scalar import holds
from tilewright.lower.descriptors import started
from tilewright.steps.independence import carried_by
from tilewright.tree.copies import has_transfers, is_transfer, pipeline_channels
from tilewright.tree.nodes import Assign, Buffer, Function, Loop, Node, Scope, Tile, WaitForCopies, nest
from tilewright.tree.regions import ranges_inside
from tilewright.tree.simplify import simplify_function
from tilewright.tree.traversal import leaves, map_children, map_loads, read_buffers, substitute, written_buffers


def pipeline_copies(function: Function) -> Function:
    if not has_transfers(function.body):
        return function
    body = _visit(function.body, {buffer.name: buffer for buffer in function.parameters}, dict(function.symbols), 0)
    return simplify_function(replace(function, body=body))


def _visit(node: Node, buffers: Mapping[str, Buffer], ranges: Ranges, depth: int) -> Node:
    """`depth` counts the pipelined loops around the node."""
    if isinstance(node, Scope):
        node = replace(node, buffers=tuple(replace(buffer, copies=1) for buffer in node.buffers))
        buffers = {**buffers, **{buffer.name: buffer for buffer in node.buffers}}
    elif isinstance(node, Tile):
        *outer, loop = node.loops
        if isinstance(node.body, Scope) and (
            shifted := _pipelined(loop, node.body, buffers, ranges_inside(outer, ranges), depth)
        ):
            return nest(outer, shifted)
        ranges = ranges_inside(node.loops, ranges)
    return map_children(node, lambda child: _visit(child, buffers, ranges, depth))


def _pipelined(loop: Loop, scope: Scope, buffers: Mapping[str, Buffer], ranges: Ranges, depth: int) -> Scope | None:
    doubled = [buffer for buffer in scope.buffers if buffer.copies == 2]
    if not doubled or scope.guard is not None or loop.binding or loop.step != 1 or not loop.extent:
        return None
    buffers = {**buffers, **{buffer.name: buffer for buffer in scope.buffers}}
    incoming = {x.name for x in doubled if _is_incoming(x.name, scope)}
    outgoing = {x.name for x in doubled if _is_outgoing(x.name, scope)} - incoming
    early = [child for child in scope.children if written_buffers(child) & incoming]
    late = [child for child in scope.children if read_buffers(child) & outgoing]
    work = [child for child in scope.children if child not in early and child not in late]
    if not (early or late) or not _may_overlap(loop, scope, early, work, late, buffers, ranges):
        return None
    pairs = {name: replace(buffers[name].stacked(2), copies=1) for name in buffers if name in incoming | outgoing}
    buffers, inside, index = {**buffers, **pairs}, ranges_inside([loop], ranges), var(loop.name)
    reads, writes = pipeline_channels(depth)

    def at(nodes: Sequence[Node], iteration: Affine, channel: int) -> list[Node]:
        placed = (substitute(_in_half(node, pairs, index % 2), {loop.name: iteration}) for node in nodes)
        return [started(x, channel, buffers, inside) if isinstance(x, Tile) and is_transfer(x) else x for x in placed]

    ahead = Scope(tuple(at(early, index + 1, reads)), guard=holds(loop.stop - 2 - index))
    steps: list[Node] = [WaitForCopies(reads), ahead] if early else []
    steps += [_visit(_in_half(child, pairs, index % 2), buffers, inside, depth + 1) for child in work]
    steps += [WaitForCopies(writes), *at(late, index, writes)] if late else []
    single = tuple(replace(buffer, copies=1) for buffer in scope.buffers if buffer.name not in pairs)
    body = Tile((loop,), replace(scope, children=tuple(steps), buffers=single))
    epilogue = [WaitForCopies(writes)] if late else []
    return Scope((*at(early, loop.start, reads), body, *epilogue), tuple(pairs.values()))


def _is_incoming(name: str, scope: Scope) -> bool:
    """Whether only copies from outside the scope, and padding, fill the buffer, and all before it is read."""
    own = {buffer.name for buffer in scope.buffers}
    makers = [n for n, child in enumerate(scope.children) if name in written_buffers(child)]
    making = [scope.children[n] for n in makers]
    return (
        any(map(is_transfer, making))
        and name not in read_buffers(Scope(scope.children[: makers[-1]]))
        and all(is_transfer(x) or (not read_buffers(x) and len(list(leaves(x))) == 1) for x in making)
        and all(read_buffers(x).isdisjoint(own) for x in making)
        and all(isinstance(op, Assign) for x in making for op, _ in leaves(x))
        # The copy starts after the padding has been written, so that they never race.
        and not any(map(is_transfer, making[:-1]))
    )


def _is_outgoing(name: str, scope: Scope) -> bool:
    """Whether one copy out of the scope is the only reader of the buffer, and nothing writes it afterwards."""
    readers = [n for n, child in enumerate(scope.children) if name in read_buffers(child)]
    if len(readers) != 1 or not is_transfer(drain := scope.children[readers[0]]):
        return False
    later = written_buffers(Scope(scope.children[readers[0] :]))
    return name not in later and written_buffers(drain).isdisjoint(buffer.name for buffer in scope.buffers)


def _may_overlap(
    loop: Loop,
    scope: Scope,
    early: list[Node],
    work: list[Node],
    late: list[Node],
    buffers: Mapping[str, Buffer],
    ranges: Ranges,
) -> bool:
    """Whether the copies touch nothing that the work, or the copies of other iterations, write."""
    sources, targets = read_buffers(Scope(tuple(early))), written_buffers(Scope(tuple(late)))
    changed, read = written_buffers(Scope(tuple(work))), read_buffers(Scope(tuple(work)))
    if not sources.isdisjoint(changed) or not targets.isdisjoint(changed | read) or len(targets) < len(late):
        return False
    if sources.isdisjoint(targets):
        return True
    # An array that is updated in place: each iteration must read its own part, and then write it.
    in_order = max(map(scope.children.index, early)) < min(map(scope.children.index, late))
    return in_order and not carried_by(loop.name, [loop], Scope((*early, *late), scope.buffers), ranges, buffers)


def _in_half(node: Node, names: Collection[str], half: Affine) -> Node:
    return map_loads(node, lambda load: replace(load, indices=(half, *load.indices)) if load.buffer in names else load)
