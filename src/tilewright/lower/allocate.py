"""Gives every buffer of the entry function its memory, and its offset there.

The scratchpad holds what the plan put there, and the working buffers of the layers that use it. If gaps make those
overflow, the former are packed first, and the largest at the fullest moment moves to the workspace, which is slower but
always right. The working buffers then take what is left.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.hardware.target import MAX_ALIGNMENT, Memory
from tilewright.lower.overlay import find_leads, pack_overlaid
from tilewright.tree.copies import uses_copies
from tilewright.tree.liveness import Lifetime, lifetimes
from tilewright.tree.nodes import Buffer, Call, Function, Node, Program, Scope
from tilewright.tree.packing import Reservation, extent, first_gap, live_bytes, pack
from tilewright.tree.traversal import local_buffers, rewrite, walk

Placed = tuple[Buffer, Lifetime]


@dataclass(frozen=True, slots=True)
class Workspace:
    bytes: int
    """It includes the scratchpad, which lies at its end unless the caller has another place for it."""
    lower_bound: int
    """The peak of live bytes."""
    buffers: tuple[Placed, ...]
    """A buffer in the scratchpad has its name as their level."""
    scratchpad_bytes: int = 0


def block_of(buffer: Buffer, lifetime: Lifetime, alignment: int) -> Reservation:
    """Small buffers get less than `alignment`, so that tiny models waste nothing."""
    large = buffer.bytes >= (1 if buffer.level else 16) * alignment
    own = alignment if large else max(buffer.dtype.size, buffer.bytes & -buffer.bytes)
    return Reservation(buffer.bytes, lifetime, min(own, alignment))


def live_buffers(program: Program) -> list[Placed]:
    spans = lifetimes(program.entry.body)
    return [(buffer, spans[buffer.name]) for buffer in local_buffers(program.entry.body) if buffer.name in spans]


def allocate(program: Program, scratchpad: Memory | None = None, alignment: int = 64, overlay: bool = False) -> Program:
    """With `overlay`, a layer's result may be written over the part of an input that the layer has finished with."""
    live = live_buffers(program)
    placed = _in_scratchpad(program, live, scratchpad, alignment) if scratchpad else {}
    rest = [(replace(buffer, level=""), lifetime) for buffer, lifetime in live if buffer.name not in placed]
    blocks = [block_of(*entry, alignment) for entry in rest]
    offsets = pack(blocks)
    if overlay:
        offsets = pack_overlaid(blocks, find_leads(program, rest), offsets)
    placed |= {buffer.name: replace(buffer, offset=x) for (buffer, _), x in zip(rest, offsets, strict=True)}
    return with_buffers(program, placed)


def with_buffers(program: Program, placed: Mapping[str, Buffer]) -> Program:
    def rule(node: Node) -> Node:
        if not isinstance(node, Scope):
            return node
        return replace(node, buffers=tuple(placed[buffer.name] for buffer in node.buffers if buffer.name in placed))

    return replace(program, entry=replace(program.entry, body=rewrite(program.entry.body, rule)))


def _in_scratchpad(program: Program, live: Sequence[Placed], memory: Memory, alignment: int) -> dict[str, Buffer]:
    wanted, working = [entry for entry in live if entry[0].level == memory.name], _working_buffers(program)
    together = [(replace(x, level=memory.name), span) for x, span in live if x.level or x.name in working]
    blocks = [block_of(*entry, alignment) for entry in together]
    if memory.size is None or extent(blocks, pack(blocks, memory.size)) <= memory.size:
        wanted = together
    while True:
        blocks = [block_of(*entry, alignment) for entry in wanted]
        offsets = pack(blocks, memory.size)
        if memory.size is None or extent(blocks, offsets) <= memory.size:
            break
        worst = max(zip(blocks, offsets, strict=True), key=lambda pair: pair[1] + pair[0].size)[0].lifetime
        wanted.remove(max((x for x in wanted if x[1].overlaps(worst)), key=lambda entry: entry[0].bytes))
    placed = {x.name: replace(x, offset=offset) for (x, _), offset in zip(wanted, offsets, strict=True)}
    for buffer, lifetime in sorted(live, key=lambda entry: entry[0].bytes):
        if buffer.name in working and buffer.name not in placed:
            block = block_of(replace(buffer, level=memory.name), lifetime, alignment)
            offset = first_gap(block, zip(blocks, offsets, strict=True))
            if memory.size is None or offset + block.size <= memory.size:
                placed[buffer.name] = replace(buffer, level=memory.name, offset=offset)
                blocks.append(block)
                offsets.append(offset)
    return placed


def _uses_scratchpad(function: Function) -> bool:
    return uses_copies(function.body) or any(buffer.level for buffer in function.parameters)


def _working_buffers(program: Program) -> set[str]:
    """The arguments that are only working memory of a layer that computes in the scratchpad."""
    functions = {x.name: x for x in program.functions if x.scratch and _uses_scratchpad(x)}
    calls = (node for node in walk(program.entry.body) if isinstance(node, Call) and node.function in functions)
    return {name for call in calls for name in call.arguments[-functions[call.function].scratch :]}


def workspace_of(program: Program) -> Workspace:
    """What `allocate` has planned."""
    live = live_buffers(program)
    main, near = (
        max(((x.offset or 0) + x.bytes for x, _ in live if bool(x.level) == inside), default=0)
        for inside in (False, True)
    )
    size = -(-main // MAX_ALIGNMENT) * MAX_ALIGNMENT + near if near else main
    peak = max(live_bytes([Reservation(x.bytes, lifetime) for x, lifetime in live]))
    return Workspace(size, min(peak, size), tuple(live), near)
