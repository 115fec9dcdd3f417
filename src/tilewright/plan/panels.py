"""Settles the layout of the matrices of weights that are stored once for readers with different schedules.

Such readers are the two versions of a decoder, and the targets of one library.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.core.dtypes import DType
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.control import all_nodes
from tilewright.graph.ops.indexing import Gather
from tilewright.graph.ops.packed import PackedProduct, StagedProduct
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.rounded import RoundedProduct
from tilewright.hardware.target import Target
from tilewright.tree.layout import Layout, axis

LEAST_PANEL = 16
"""Columns. In float32 that is a cache line."""


def common_panel(targets: Sequence[Target]) -> int:
    """The width of the panels that several targets read, which is one of the widest vectors. It is 0 for one target."""
    return max(LEAST_PANEL, *(target.vector.lanes(DType.F32) for target in targets)) if len(targets) > 1 else 0


def shared_panels(graphs: Sequence[Graph], target: Target, common: int = 0) -> dict[Value, Layout]:
    """Panels of two vectors, which suit a tile of many rows, unless there is a `common` width.

    A tile of one row takes several panels at once.
    """
    lanes = target.vector.lanes(DType.F32)
    columns: dict[Value, int] = {}
    tables: set[Value] = set()
    readers: dict[Value, set[object]] = {}
    for node in (node for graph in graphs for node in all_nodes(graph)):
        is_packed = isinstance(node.op, PackedProduct | StagedProduct | RoundedProduct)
        for position, value in enumerate(node.inputs):
            if value.constant is not None and value.rank == 2:
                readers.setdefault(value, set()).add(node.outputs[0].shape)
                readers[value].update([None] if is_packed else [])
                tables.update(
                    [value] if isinstance(node.op, Gather) and node.op.axes == (0, None) and not position else []
                )
                if (along := 1 if is_packed else _own_axis(node, position)) is not None:
                    columns[value] = along
    width = common or max(2 * lanes, LEAST_PANEL)
    # A table that is only looked up in has each column in one piece.
    layouts = {value: Layout.ordered(value.shape, (1, 0)) for value in tables - columns.keys()}
    for value, along in columns.items():
        if len(readers[value]) > 1 and lanes > 1 and value.shape[along] >= width:
            layout = Layout.of(value.shape, (axis(along) // width, axis(1 - along), axis(along) % width))
            layouts[value] = replace(layout, shape=(*layout.shape[:2], width))
    return layouts


def _own_axis(node: Node, position: int) -> int | None:
    """The axis of a product's operand that only the result shares, which its vectors run along."""
    if not isinstance(node.op, Contract):
        return None
    own, other = (node.op.left, node.op.right)[:: 1 if position == 0 else -1]
    found = [p for p, label in enumerate(own) if label in node.op.result and label not in other]
    return found[0] if len(found) == 1 else None
