"""What the attention operators share: splitting tensors by head, caches, and the core operation over grouped heads."""

from __future__ import annotations

import math

from tilewright.core.scalar import apply, select
from tilewright.frontend.builder import stretched
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.composites import Attention, Softmax
from tilewright.graph.ops.elementwise import expect_broadcast


def by_head(b: Builder, x: Value, heads: int) -> Value:
    """`[batch, tokens, heads * depth]` as `[batch, heads, tokens, depth]`."""
    expect(x.rank == 3 and heads > 0 and x.shape[2] % heads == 0, f"{x.type} does not hold {heads} heads")
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def joined_heads(b: Builder, x: Value) -> Value:
    batch, heads, tokens, depth = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * depth))


def after_past(
    b: Builder, keys: Value, values: Value, past_key: Value | None, past_value: Value | None
) -> tuple[Value, Value]:
    """Each cache with the new entries at its end. As a concatenation, that can be done in place."""
    expect(bool(past_key) == bool(past_value), "past_key and past_value go together")
    if past_key and past_value:
        return b.concat([past_key, keys], 2), b.concat([past_value, values], 2)
    return keys, values


def _by_group(b: Builder, x: Value, groups: int) -> Value:
    """Splits the heads into `groups` and their members. Keys have one member, so the members read them uncopied."""
    if x.rank < 3:
        return x
    heads = (1, 1) if x.shape[-3] == 1 else (groups, x.shape[-3] // groups)
    return b.reshape(x, (*x.shape[:-3], *heads, *x.shape[-2:]))


def _fitted_bias(b: Builder, queries: Value, keys: Value, values: Value, bias: Value | None) -> Value | None:
    """Checks that the operands fit together, and returns the bias in a shape that broadcasts to the scores."""
    expect(queries.rank == keys.rank == values.rank == 4, "the keys and values must have four axes")
    heads, groups = queries.shape[1], keys.shape[1]
    expect(groups > 0 and heads % groups == 0, f"{heads} query heads cannot share {groups} key heads")
    expect(values.shape[1] == groups, f"the keys have {groups} heads, and the values {values.shape[1]}")
    if bias:
        bias = stretched(b, bias, [scores := (*queries.shape[:3], keys.shape[2])])
        expect_broadcast([bias.shape], scores, "the mask does not fit the scores")
    return bias


def attend(b: Builder, queries: Value, keys: Value, values: Value, bias: Value | None, scale: float) -> Value:
    """Attention over `[batch, heads, tokens, depth]`, in the type that is computed with. Heads may share keys."""
    bias = _fitted_bias(b, queries, keys, values, bias)
    operands = [b.cast(x, queries.dtype.arithmetic) for x in (queries, keys, values, bias) if x]
    if keys.shape[1] != queries.shape[1]:
        operands = [_by_group(b, x, keys.shape[1]) for x in operands]
    return b.reshape(b.add(Attention(scale), *operands), (*queries.shape[:3], values.shape[3]))


def attend_in_stages(
    b: Builder,
    queries: Value,
    keys: Value,
    values: Value,
    bias: Value | None,
    scale: float,
    cap: float = 0,
    sinks: Value | None = None,
) -> list[Value]:
    """As `attend`, but gives each stage: the scores, those after the cap, after the bias, the weights and the result.

    A sink is one more score for each head, which takes its share of the softmax and has no value.
    """
    bias = _fitted_bias(b, queries, keys, values, bias)
    wide, groups = queries.dtype.arithmetic, keys.shape[1]

    def product(equation: str, left: Value, right: Value) -> Value:
        result = b.contract(equation, _by_group(b, b.cast(left, wide), groups), b.cast(right, wide))
        return b.reshape(result, (*queries.shape[:3], result.shape[-1]))

    scores = b.map(lambda x: x * scale, product("bghmd,bgnd->bghmn", queries, keys))
    capped = b.map(lambda x: cap * apply("tanh", x / cap), scores) if cap > 0 else scores
    biased = b.apply("add", capped, b.cast(bias, wide)) if bias else capped
    if sinks:
        peak = b.apply("max", b.reduce("max", biased, [3]), sinks)
        powers, rest = (b.map(lambda x, peak: apply("exp", x - peak), x, peak) for x in (biased, sinks))
        weights = b.apply("div", powers, b.apply("add", b.reduce("add", powers, [3]), rest))
    else:
        weights = without_blind_rows(b, b.add(Softmax(3), biased), bias)
    return [scores, capped, biased, weights, product("bghmn,bgne->bghme", weights, values)]


def without_blind_rows(b: Builder, x: Value, bias: Value | None) -> Value:
    """A query that sees no key gives zeros, where the softmax alone gives NaN."""
    if bias is None:
        return x
    blind = b.map(lambda peak: apply("eq", peak, -math.inf), b.reduce("max", bias, [bias.rank - 1]))
    if blind.constant is not None and not blind.constant.any():
        return x
    return b.map(lambda blind, x: select(blind, 0, x), blind, x)
