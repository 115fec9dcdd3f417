"""Recognizes scaled dot-product attention, so that its scores need never be stored whole.

    %s = Contract<bhmd, bhdn -> bhmn>(%q, %k)
    %t = Elementwise<x0 * 0.125 + x1>(%s, %mask)       ->       %y = Attention<0.125>(%q, Transpose(%k), %v, %mask)
    %p = Softmax<3>(%t)
    %y = Contract<bhmn, bhne -> bhme>(%p, %v)

A scale on the queries or the keys stays there, since it may be what keeps their product from overflowing. A mask that
selects rather than adds also hides NaN and infinite scores, which `Attention` would not, so that form is left alone.
"""

from __future__ import annotations

from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Const, Expr, Operand, Select, apply, select
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Attention, Softmax
from tilewright.graph.ops.elementwise import Elementwise, broadcast_shapes
from tilewright.graph.ops.reductions import Contract
from tilewright.optimize.expressions import Operands, keeps_precision
from tilewright.optimize.polynomials import divide, expand, factors, monomial, spell_out, to_expression, unrelated
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite

_LOOK_BACK = 8


@everywhere
def recognize_attention(graph: Graph) -> Graph:
    return rewrite(graph, _attention)


def _attention(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Contract) or node.output.dtype not in (DType.F32, DType.F64):
        return None
    weights, guard = _unguarded(rewriter, node.inputs[0])
    softmax = rewriter.producer(weights) if guard else rewriter.private_producer(weights)
    if not softmax or softmax.op != Softmax(weights.rank - 1) or weights.rank < 2 or not weights.type.size:
        return None
    # In the second product's labels, the weights are [*heads, m, n] and the values must be [*heads, n, e].
    heads, m, n = node.op.left[:-2], node.op.left[-2], node.op.left[-1]
    e = "".join(label for label in node.op.right if label not in node.op.left)
    if len(e) != 1 or not _same_axes(node.op.right, heads + n + e) or not _same_axes(node.op.result, heads + m + e):
        return None
    scores = _scores(rewriter, softmax.inputs[0])
    if scores is None:
        return None
    product, scale, bias = scores
    if (sides := _queries_and_keys(product)) is None:
        return None
    rewriter.absorb(product, softmax, *guard)
    inputs = [rewriter.transpose(value, order) for value, order in sides]
    values = rewriter.transpose(node.inputs[1], map(node.op.right.index, heads + n + e))
    result = rewriter.add(Attention(scale), *inputs, values, *bias)
    if guard:
        # A row of weights is NaN as a whole. With zeros in its place the result is zero, unless a value is not finite.
        totals = rewriter.reduce("add", rewriter.map(lambda x: x * 0, values), [values.rank - 2])
        result = rewriter.map(lambda y, total: select(apply("ne", y, y), total, y), result, totals)
    return rewriter.transpose(result, map((heads + m + e).index, node.op.result))


def _same_axes(labels: str, wanted: str) -> bool:
    return sorted(labels) == sorted(wanted) and len(set(labels)) == len(labels)


def _unguarded(rewriter: Rewriter, weights: Value) -> tuple[Value, list[Node]]:
    """Looks behind the `where(isnan(p), 0, p)` that PyTorch puts after the softmax for rows that are all masked."""
    operands, nodes = Operands(), list[Node]()

    def enters(value: Value) -> bool:
        if node := rewriter.private_producer(value):
            nodes.append(node)
        return node is not None

    match spell_out(rewriter, weights, operands, enters):
        case Select(Apply("ne", (a, b)), Const(0), Operand(position) as p) if a == b == p:
            before = operands.values[position]
            if before.type == weights.type and rewriter.uses(before) == sum(n.inputs.count(before) for n in nodes):
                return before, nodes
    return weights, []


def _scores(rewriter: Rewriter, scores: Value) -> tuple[Node, float, list[Value]] | None:
    """The product, the scale and the bias, if any, that give `scores`."""
    path = _path_to_product(rewriter, scores, _LOOK_BACK)
    if not path:
        return None
    *steps, product = path
    operands, on_path = Operands([product.output]), {step.output for step in steps}
    expr, raw = spell_out(rewriter, scores, operands, on_path.__contains__), operands(product.output)
    scale, rest = divide(expand(expr, unrelated(expr, [raw])), monomial(raw))
    bias = to_expression(rest, scores.dtype)
    if factors(scale) or not scale or bias is None or raw in scalar.walk(bias):
        return None
    if not keeps_precision(sum(scale.values()), scores.dtype):
        return None
    rewriter.absorb(*reversed(steps))
    mask = _computed(rewriter, bias, operands)
    return product, sum(scale.values()), [mask] if mask.constant is None or mask.constant.any() else []


def _path_to_product(rewriter: Rewriter, value: Value, reach: int) -> list[Node]:
    node = rewriter.private_producer(value)
    if node and isinstance(node.op, Contract):
        return [node]
    if node and isinstance(node.op, Elementwise) and reach:
        for before in node.inputs:
            if before.type == value.type and (path := _path_to_product(rewriter, before, reach - 1)):
                return [node, *path]
    return []


def _computed(rewriter: Rewriter, expr: Expr, operands: Operands) -> Value:
    used = Operands()
    used.adopt(expr, operands.values)
    return rewriter.elementwise(expr, operands.values, broadcast_shapes(value.shape for value in used.values))


def _queries_and_keys(product: Node) -> list[tuple[Value, list[int]]] | None:
    """The two operands, each with the transpose that makes it `[*heads, rows, depth]`."""
    assert isinstance(product.op, Contract)
    heads, rows = product.op.result[:-2], product.op.result[-2:]
    depth = "".join(label for label in product.op.left if label not in product.op.result)
    sides = list(zip(product.inputs, (product.op.left, product.op.right), strict=True))
    if rows[0] not in product.op.left:
        sides.reverse()
    found = []
    for (value, labels), row in zip(sides, rows, strict=True):
        if len(depth) != 1 or not _same_axes(labels, heads + row + depth):
            return None
        found.append((value, [labels.index(label) for label in heads + row + depth]))
    return found
