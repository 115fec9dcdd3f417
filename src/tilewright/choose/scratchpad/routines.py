"""Provisions a custom operator: its body cannot be sliced, so its operands are staged whole, as far as they fit.

                        buffer x_cache, y_cache
y = routine(x)    =>    copy x_cache <- x;  y_cache = routine(x_cache);  copy y <- y_cache
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewright.choose.scratchpad.search import SMALLEST_CACHED
from tilewright.choose.scratchpad.transfers import transfer
from tilewright.choose.scratchpad.windows import Window
from tilewright.core.affine import Affine
from tilewright.core.names import Namer
from tilewright.cost.copies import aligned_size, scratchpad_of
from tilewright.hardware.target import Target
from tilewright.tree.nodes import Buffer, Node, Scope
from tilewright.tree.traversal import local_buffers, rename_buffers


def provision(body: Node, operands: Sequence[Buffer], outputs: Collection[str], target: Target, budget: int) -> Node:
    """The body must write all of each output, and need nothing that it held before. Small operands go first."""
    near = scratchpad_of(target)
    assert near
    namer = Namer(buffer.name for buffer in (*operands, *local_buffers(body)))
    caches: dict[str, Buffer] = {}
    reads, writes = list[Node](), list[Node]()
    for buffer in sorted(operands, key=lambda buffer: buffer.bytes):
        size, written = aligned_size(buffer.bytes, target), buffer.name in outputs
        if buffer.level or buffer.bytes < SMALLEST_CACHED or size > budget:
            continue
        budget -= size
        cache = replace(
            buffer, name=namer("result_cache" if written else "operand_cache"), level=near.name, constant=False
        )
        rank = len(buffer.shape)
        window = Window(buffer.name, buffer, (Affine(),) * rank, buffer.shape, (1,) * rank, written=written)
        (writes if written else reads).append(transfer(window, cache, {}))
        caches[buffer.name] = cache
    staged = rename_buffers(body, {name: cache.name for name, cache in caches.items()})
    return Scope((*reads, staged, *writes), tuple(caches.values())) if caches else body
