"""ONNX's Attention: heads, caches and masks are settled here, around the core operation."""

from __future__ import annotations

import math

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, apply, select
from tilewright.frontend.onnx.node import OnnxNode, along
from tilewright.frontend.onnx.operators.generators import positions
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.composites import Attention, Softmax
from tilewright.graph.ops.elementwise import broadcast_shapes


def _by_head(b: Builder, node: OnnxNode, x: Value, attribute: str) -> Value:
    if x.rank == 4:
        return x
    heads = node.integer(attribute)
    expect(x.rank == 3 and heads > 0 and x.shape[2] % heads == 0, f"{x.type} does not hold {heads} heads")
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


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
        place = query + (count - rows if valid and not past else past)
        seen = key < count
        seen = seen & (key <= place + ahead) if ahead >= 0 else seen
        return select(seen & (key >= place - behind) if behind >= 0 else seen, bias, -math.inf)

    return b.map(limited, mask or b.constant(0, dtype), positions(b, rows, 0, 2), positions(b, columns), count)


def _without_blind_rows(b: Builder, x: Value, bias: Value | None) -> Value:
    """A query that sees no key gives zeros, where the softmax alone gives NaN."""
    if bias is None:
        return x
    blind = b.map(lambda peak: apply("eq", peak, -math.inf), b.reduce("max", bias, [bias.rank - 1]))
    if blind.constant is not None and not blind.constant.any():
        return x
    return b.map(lambda blind, x: select(blind, 0, x), blind, x)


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
    expect(bool(past_key) == bool(past_value), "past_key and past_value go together")
    if past_key and past_value:
        keys, values = b.concat([past_key, keys], 2), b.concat([past_value, values], 2)
    (batch, heads, rows, depth), (_, groups, columns, width) = queries.shape, values.shape
    expect(groups > 0 and heads % groups == 0, f"{heads} query heads cannot share {groups} key heads")
    wide, scale, cap = q.dtype.arithmetic, node.number("scale", 1 / math.sqrt(depth)), node.number("softcap")
    bias = _bias(b, node, mask, valid, rows, columns, past_key.shape[2] if past_key else 0, wide)
    shape = batch, heads, rows, columns
    expect(bias is None or broadcast_shapes([shape, bias.shape]) == shape, "the mask does not fit the scores")

    def grouped(x: Value) -> Value:
        """The heads that share keys become more rows of one head, so that the keys are not copied."""
        return b.reshape(x, (batch, groups, heads // groups * rows, x.shape[3]))

    operands = [grouped(b.cast(queries, wide)), b.cast(keys, wide), b.cast(values, wide)]
    stages = []
    if cap > 0 or node.wants(3):
        scores = b.map(lambda x: x * scale, b.reshape(b.contract("bhmd,bhnd->bhmn", operands[0], operands[1]), shape))
        capped = b.map(lambda x: cap * apply("tanh", x / cap), scores) if cap > 0 else scores
        biased = b.apply("add", capped, bias) if bias else capped
        stages = [scores, capped, biased, _without_blind_rows(b, b.add(Softmax(3), biased), bias)]
        result = b.reshape(b.matmul(grouped(stages[3]), operands[2]), (batch, heads, rows, width))
    else:
        if bias:
            per_key = all(extent == 1 for extent in bias.shape[-3:-1])
            operands.append(bias if heads == groups or per_key else grouped(b.broadcast(bias, shape)))
        result = _without_blind_rows(
            b, b.reshape(b.add(Attention(scale), *operands), (batch, heads, rows, width)), bias
        )
    if q.rank == 3:
        result = b.reshape(b.transpose(result, (0, 2, 1, 3)), (batch, rows, heads * width))
    shown = b.cast(stages[node.integer("qk_matmul_output_mode")], q.dtype) if node.wants(3) else None
    return [b.cast(result, q.dtype), keys, values, shown]
