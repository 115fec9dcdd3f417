"""Cuts attention with a constant mask into blocks of queries, each of which reads only the keys that it can see.

    %y = Attention(%q, %k, %v, @causal)      =>      %a = Attention(%q[:128], %k[:128], %v[:128], @causal[:128, :128])
                                                     %b = Attention(%q[128:], %k, %v, @causal[128:])
                                                     %y = Concat(%a, %b)

A hidden key has a weight of zero. Zero times a value that is not finite is NaN, which only `fast` may drop.
"""

from __future__ import annotations

import math

import numpy as np

from tilewright.core.sizes import is_fixed
from tilewright.graph.nodes import Node, Value
from tilewright.graph.ops.composites import Attention
from tilewright.optimize.rewriter import Rewriter

HIDDEN = -1e30
"""A bias up to this hides its key. One such as -10000 does not, since a score may make up for it."""
LEAST_QUERIES, MOST_BLOCKS = 48, 4
"""Each block becomes a function of its own."""
LEAST_SAVING = 0.22
WHOLE_TILES = 16


def skip_masked_blocks(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Attention) or len(node.inputs) < 4 or node.inputs[3].constant is None:
        return None
    queries, keys, values, bias = node.inputs
    axis, rows, columns = queries.rank - 2, queries.shape[-2], keys.shape[-2]
    if not is_fixed([rows, columns]) or bias.shape[-2:] != (rows, columns) or rows < 2 * LEAST_QUERIES:
        return None
    assert bias.constant is not None
    hidden = (bias.constant <= HIDDEN).reshape(-1, rows, columns)
    # A query that has no ordinary key to see spreads its weight over the hidden ones.
    if not hidden.size or not (bias.constant > HIDDEN / 1e10).any(-1).all():
        return None
    size = math.ceil(rows / min(MOST_BLOCKS, rows // LEAST_QUERIES) / WHOLE_TILES) * WHOLE_TILES
    blocks = []
    for first in range(0, rows, size):
        seen = np.flatnonzero(~hidden[:, first : first + size].all((0, 1)))
        blocks.append((first, min(first + size, rows), int(seen[0]), int(seen[-1]) + 1))
    if sum((b - a) * (d - c) for a, b, c, d in blocks) > (1 - LEAST_SAVING) * rows * columns:
        return None
    parts = []
    for first, stop, start, end in blocks:
        mask = rewriter.constant(bias.constant[..., first:stop, start:end], name=bias.name)
        visible = (rewriter.slice(x, axis, start, end) for x in (keys, values))
        parts.append(rewriter.add(node.op, rewriter.slice(queries, axis, first, stop), *visible, mask))
    return rewriter.concat(parts, axis)
