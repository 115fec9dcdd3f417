"""Recognizes layer normalization, RMS normalization and softmax where they are written out.

    mean = sum(x) / n;  d = x - mean;  y = d / sqrt(sum(d * d) / n + epsilon)       ->       y = Normalize(x)
    e = exp(x - max(x));  y = e / sum(e)                                            ->       y = Softmax(x)

Keras multiplies the scale into the reciprocal first, and never forms `d / sqrt(...)`. Comparing polynomials finds both.
A softmax that does not subtract the maximum overflows where `Softmax` would not, and is left alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Expr, Operand, apply
from tilewright.core.sizes import is_fixed
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Normalize, Softmax
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Reshape
from tilewright.graph.ops.reductions import Reduce
from tilewright.optimize.expressions import Operands, map_operands
from tilewright.optimize.polynomials import (
    ONE,
    Polynomial,
    divide,
    expand,
    factors,
    is_close,
    monomial,
    power,
    spell_out,
    to_expression,
    unrelated,
)
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite

_REACH = 8
"""The most elementwise nodes between a pattern's last sum and its end."""


@dataclass(frozen=True, slots=True)
class _Candidate:
    """A node and the last sum before it, both written over `x`, the value that they may normalize."""

    x: Value
    axes: tuple[int, ...]
    operands: Operands
    total: Operand
    summand: Expr
    result: Polynomial
    parts: list[Node]


@everywhere
def recognize_normalizations(graph: Graph) -> Graph:
    sums = _last_sums(graph)

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        total = rewriter.producer(sums.pop(node.outputs[0])) if node.outputs[0] in sums else None
        fits = total and total.inputs[0].type == node.output.type and node.output.type.size
        if total and fits and isinstance(node.op, Elementwise):
            for x in _sources(rewriter, total.inputs[0]):
                candidate = _candidate(rewriter, node, total, x)
                if result := _normalize(rewriter, candidate) or _softmax(rewriter, candidate):
                    return result
        return None

    return rewrite(graph, rule)


def _last_sums(graph: Graph) -> dict[Value, Value]:
    """For each result shortly after a sum of floats, the latest such sum."""
    near: dict[Value, tuple[int, int, Value]] = {}
    for place, node in enumerate(graph.nodes):
        match node.op:
            case Reduce("add") if node.output.dtype in (DType.F32, DType.F64):
                near[node.output] = place, _REACH, node.output
            case Elementwise() | Reshape() if before := [near[value] for value in node.inputs if value in near]:
                latest, reach, total = max(before, key=lambda entry: entry[:2])
                if reach:
                    near[node.output] = latest, reach - 1, total
    return {value: total for value, (_, _, total) in near.items() if value is not total}


def _sources(rewriter: Rewriter, summand: Value) -> Iterator[Value]:
    """What the summand may be a function of, the furthest first so that a mean is found to be part of the pattern."""
    found = [summand]
    for _ in range(3):
        node = rewriter.producer(found[-1])
        if node and isinstance(node.op, Elementwise):
            found += [value for value in node.inputs if value.type == summand.type and value.constant is None][:1]
    return reversed(dict.fromkeys(found[1:]))


def _candidate(rewriter: Rewriter, node: Node, total: Node, x: Value) -> _Candidate:
    assert isinstance(node.op, Elementwise) and isinstance(total.op, Reduce)
    operands, parts = Operands([x]), [total]

    def enters(value: Value) -> bool:
        if rewriter.place(value) > rewriter.place(x) and (part := rewriter.producer(value)):
            parts.append(part)
            return True
        return False

    summand = spell_out(rewriter, total.inputs[0], operands, enters)
    result = map_operands(node.op.expr, lambda position: spell_out(rewriter, node.inputs[position], operands, enters))
    related = [operands(y) for y in operands.values if (p := rewriter.producer(y)) and isinstance(p.op, Reduce)]
    terms = expand(result, unrelated(result, [operands(x), *related]))
    return _Candidate(x, total.op.axes, operands, operands(total.output), summand, terms, parts)


def _statistic(rewriter: Rewriter, candidate: _Candidate, combiner: str) -> Operand | None:
    """The operand that reduces `x` along the pattern's axes."""
    for value in candidate.operands.values:
        node = rewriter.producer(value)
        if node and node.op == Reduce(combiner, candidate.axes) and node.inputs == (candidate.x,):
            candidate.parts.append(node)
            return candidate.operands(value)
    return None


def _credit(rewriter: Rewriter, candidate: _Candidate) -> None:
    rewriter.absorb(*sorted(candidate.parts, key=lambda part: rewriter.place(part.output)))


def _normalize(rewriter: Rewriter, candidate: _Candidate) -> Value | None:
    operands, x = candidate.operands, candidate.operands(candidate.x)
    count = math.prod(candidate.x.shape[axis] for axis in candidate.axes)
    if not is_fixed([count]):
        return None  # The divisor is then a tensor, and the stages stay as they are written.
    first = _statistic(rewriter, candidate, "add")
    centered = x - first / count if first else x
    if not is_close(expand(candidate.summand), expand(centered * centered), x.dtype):
        return None
    for variance in factors(candidate.result):
        terms = expand(variance)
        epsilon = terms.pop(ONE, 0.0)
        if not is_close(terms, {monomial(candidate.total): 1 / count}, x.dtype):
            continue
        scaled, shift = divide(candidate.result, power(variance, -0.5))
        gain, remainder = divide(scaled, monomial(x))
        wanted = {term | monomial(first): -c / count for term, c in gain.items()} if first else {}
        others = [part for factor in factors(gain | shift) for part in scalar.walk(factor)]
        if len(gain) != 1 or not is_close(remainder, wanted, x.dtype) or candidate.total in others:
            continue
        gain_expr, shift_expr = to_expression(gain, x.dtype), to_expression(shift, x.dtype)
        if gain_expr and shift_expr:
            _credit(rewriter, candidate)
            axes = tuple(axis for axis in candidate.axes if candidate.x.shape[axis] != 1) or candidate.axes
            normal = operands(rewriter.add(Normalize(axes, epsilon, first is not None), candidate.x))
            expr = normal if gain == {ONE: 1} else normal * gain_expr
            return rewriter.elementwise(expr + shift_expr if shift else expr, operands.values, candidate.x.shape)
    return None


def _softmax(rewriter: Rewriter, candidate: _Candidate) -> Value | None:
    peak = _statistic(rewriter, candidate, "max")
    if peak is None or len(candidate.axes) != 1:
        return None
    shifted = candidate.operands(candidate.x) - peak
    match candidate.summand:
        case Apply("exp", (exponent,)) if expand(exponent) == expand(shifted):
            forms = {False: candidate.summand / candidate.total, True: shifted - apply("log", candidate.total)}
            for log, form in forms.items():
                if candidate.result == expand(form):
                    _credit(rewriter, candidate)
                    return rewriter.add(Softmax(candidate.axes[0], log), candidate.x)
    return None
