"""Lets the query heads of one group read their keys and values, where exporters repeat those for each head.

%k = Reshape<1x9xNx64>(Broadcast<1x3x3xNx64>(%keys: 1x3x1xNx64))         %g = Reshape<1x3x3xMx64>(%q)
%y = Attention(%q: 1x9xMx64, %k, %v)                                ->   %y = Reshape(Attention(%g, %keys, %values))
"""

from __future__ import annotations

from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Attention
from tilewright.graph.ops.index_maps import Broadcast, Reshape
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite


@everywhere
def share_grouped_heads(graph: Graph) -> Graph:
    return rewrite(graph, _grouped)


def _before_repeats(rewriter: Rewriter, value: Value) -> Value | None:
    """The `[..., groups, 1, n, d]` that `value` repeats to `[..., heads, n, d]`."""
    joined = rewriter.producer(value)
    if joined and isinstance(joined.op, Broadcast) and joined.inputs[0].rank == value.rank:
        source = joined.inputs[0]
        is_one_group = source.shape == (*value.shape[:-3], 1, *value.shape[-2:])
        return rewriter.reshape(source, (*value.shape[:-3], 1, 1, *value.shape[-2:])) if is_one_group else None
    repeated = joined and isinstance(joined.op, Reshape) and rewriter.producer(joined.inputs[0])
    if not repeated or not isinstance(repeated.op, Broadcast) or repeated.output.rank != value.rank + 1:
        return None
    *batch, groups, members, rows, depth = repeated.output.shape
    fits = value.shape == (*batch, groups * members, rows, depth)
    return repeated.inputs[0] if fits and repeated.inputs[0].shape == (*batch, groups, 1, rows, depth) else None


def _grouped(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Attention) or node.output.rank < 3:
        return None
    queries, *shared = node.inputs[:3]
    keys, values = (_before_repeats(rewriter, x) for x in shared)
    if keys is None or values is None or keys.shape[:-2] != values.shape[:-2]:
        return None
    groups = keys.shape[-4]

    def by_group(x: Value) -> Value:
        if x.rank < 3:
            return x
        heads = (1, 1) if x.shape[-3] == 1 else (groups, x.shape[-3] // groups)
        return rewriter.reshape(x, (*x.shape[:-3], *heads, *x.shape[-2:]))

    result = rewriter.add(node.op, by_group(queries), keys, values, *map(by_group, node.inputs[3:]))
    return rewriter.reshape(result, node.output.shape)
