"""Pads the tensors of the workspace to whole vectors, so that the allocator starts each at a multiple of one."""

from __future__ import annotations

from dataclasses import replace

from tilewright.core.affine import total
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer, Node, Program, Scope
from tilewright.tree.traversal import rewrite


def align_tensors(program: Program, vector_bytes: int) -> Program:
    def padded(buffer: Buffer) -> Buffer:
        if buffer.bytes < vector_bytes or buffer.bytes % vector_bytes == 0:
            return buffer
        address = total(
            index * stride for index, stride in zip(buffer.stored.indices, buffer.stored.strides, strict=True)
        )
        size = -(-buffer.bytes // vector_bytes) * vector_bytes // buffer.dtype.size
        return replace(buffer, layout=Layout((address,), (size,)))

    def rule(node: Node) -> Node:
        return replace(node, buffers=tuple(map(padded, node.buffers))) if isinstance(node, Scope) else node

    return replace(program, entry=replace(program.entry, body=rewrite(program.entry.body, rule)))
