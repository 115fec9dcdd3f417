"""ONNX's Attention: heads, caches and masks are settled here, around the core operation."""

from __future__ import annotations

import math

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, select
from tilewright.frontend.onnx.node import OnnxNode, along
from tilewright.frontend.onnx.operators.heads import (
    after_past,
    attend,
    attend_in_stages,
    by_head,
    joined_heads,
    without_blind_rows,
)
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect


def _by_head(b: Builder, node: OnnxNode, x: Value, attribute: str) -> Value:
    return x if x.rank == 4 else by_head(b, x, node.integer(attribute))


def _bias(
    b: Builder,
    node: OnnxNode,
    mask: Value | None,
    valid: Value | None,
    rows: int,
    columns: int,
    past: int,
    dtype: DType,
) -> Value | None:
    """What is added to the scores: the mask, and minus infinity for each key that a query may not see."""
    if mask:
        expect(mask.rank > 0 and mask.shape[-1] <= columns, "the mask is longer than the keys")
        if mask.dtype is DType.BOOL:
            mask = b.map(lambda seen: select(seen, Const(0, dtype), -math.inf), mask)
        mask = b.pad(b.cast(mask, dtype), [*[(0, 0)] * (mask.rank - 1), (0, columns - mask.shape[-1])], -math.inf)
    behind, ahead = node.integer("left_window_size", -1), node.integer("right_window_size", -1)
    ahead = 0 if node.flag("is_causal") else ahead
    if not valid and max(behind, ahead) < 0:
        return mask
    count = along(b, valid, 0, 4) if valid else b.constant(columns, DType.I64)

    def limited(bias: Expr, query: Expr, key: Expr, count: Expr) -> Expr:
        place = query + (count - rows if valid and past == 0 else past)
        seen = key < count
        seen = seen & (key <= place + ahead) if ahead >= 0 else seen
        return select(seen & (key >= place - behind) if behind >= 0 else seen, bias, -math.inf)

    return b.map(limited, mask or b.constant(0, dtype), b.positions(rows, 0, 2), b.positions(columns), count)


@operator("Attention")
def attention(
    b: Builder,
    node: OnnxNode,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    valid: Value | None = None,
) -> list[Value | None]:
    queries = _by_head(b, node, q, "q_num_heads")
    keys, values = (_by_head(b, node, x, "kv_num_heads") for x in (k, v))
    keys, values = after_past(b, keys, values, past_key, past_value)
    (_, _, rows, depth), columns = queries.shape, values.shape[2]
    scale, cap = node.number("scale", 1 / math.sqrt(depth)), node.number("softcap")
    bias = _bias(b, node, mask, valid, rows, columns, past_key.shape[2] if past_key else 0, q.dtype.arithmetic)
    if cap > 0 or node.wants(3):
        *stages, result = attend_in_stages(b, queries, keys, values, bias, scale, cap)
    else:
        stages, result = [], without_blind_rows(b, attend(b, queries, keys, values, bias, scale), bias)
    shown = b.cast(stages[node.integer("qk_matmul_output_mode")], q.dtype) if node.wants(3) else None
    return [b.cast(joined_heads(b, result) if q.rank == 3 else result, q.dtype), keys, values, shown]
