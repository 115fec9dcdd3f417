"""Gives every buffer of the entry function its offset in the one workspace."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.tree.liveness import Lifetime, lifetimes
from tilewright.tree.nodes import Buffer, Node, Program, Scope
from tilewright.tree.packing import Block, live_bytes, pack
from tilewright.tree.traversal import local_buffers, rewrite

ALIGNMENT = 64
"""A cache line, and the widest vector. Smaller buffers get less, so that tiny models waste nothing."""


@dataclass(frozen=True, slots=True)
class Workspace:
    bytes: int
    lower_bound: int
    """The peak of live bytes."""
    buffers: tuple[tuple[Buffer, Lifetime], ...]


def _block(buffer: Buffer, lifetime: Lifetime) -> Block:
    alignment = ALIGNMENT if buffer.bytes >= 16 * ALIGNMENT else max(buffer.dtype.size, buffer.bytes & -buffer.bytes)
    return Block(buffer.bytes, lifetime, min(alignment, ALIGNMENT))


def _live_buffers(program: Program) -> list[tuple[Buffer, Lifetime]]:
    spans = lifetimes(program.entry.body)
    return [(buffer, spans[buffer.name]) for buffer in local_buffers(program.entry.body) if buffer.name in spans]


def allocate(program: Program) -> Program:
    live = _live_buffers(program)
    offsets = pack([_block(*entry) for entry in live])
    placed = {buffer.name: replace(buffer, offset=x, level="") for (buffer, _), x in zip(live, offsets, strict=True)}

    def rule(node: Node) -> Node:
        if not isinstance(node, Scope):
            return node
        return replace(node, buffers=tuple(placed[buffer.name] for buffer in node.buffers if buffer.name in placed))

    return replace(program, entry=replace(program.entry, body=rewrite(program.entry.body, rule)))


def workspace_of(program: Program) -> Workspace:
    """What `allocate` has planned."""
    live = _live_buffers(program)
    size = max(((buffer.offset or 0) + buffer.bytes for buffer, _ in live), default=0)
    return Workspace(size, max(live_bytes([_block(*entry) for entry in live])), tuple(live))
