"""Products of matrices and of tensors."""

from __future__ import annotations

import re
import string

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, cast
from tilewright.core.sizes import same
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same
from tilewright.graph.ops.indexing import Gather
from tilewright.graph.ops.routines import Determinant


@operator("MatMul")
def matmul(b: Builder, node: OnnxNode, left: Value, right: Value) -> Value:
    return b.matmul(left, right)


def accumulator_before(factor: float, dtype: DType) -> DType | None:
    """A float16 product that is scaled afterwards stays in float32 until then, since it may not fit before."""
    return DType.F32 if dtype is DType.F16 and factor != 1 else None


@operator("Gemm")
def gemm(b: Builder, node: OnnxNode, left: Value, right: Value, bias: Value | None = None) -> Value:
    expect(right.rank == 2 and (left.rank == 2 or (left.rank > 0 and node.opset >= 29)), "it multiplies matrices")
    rows = "abcdefghijlopqm"[16 - left.rank :]
    first = f"{rows[:-1]}k{rows[-1:]}" if node.flag("transA") else f"{rows}k"
    second = "nk" if node.flag("transB") else "kn"
    depths = left.shape[first.index("k")], right.shape[second.index("k")]
    expect(same(*depths), f"the matrices cannot be multiplied: {depths[0]} is not {depths[1]}")
    alpha, beta = node.number("alpha"), node.number("beta")
    product = b.contract(f"{first},{second}->{rows}n", left, right, accumulator_before(alpha, left.dtype))
    working = product.dtype if product.dtype.is_float or alpha == beta == 1 else DType.F64

    def scaled(x: Expr, factor: float) -> Expr:
        return cast(x, working) if factor == 1 else cast(x, working) * factor

    terms = [b.map(lambda x: scaled(x, beta), bias)] if bias and beta != 0 else []
    result = b.map(lambda x, *terms: cast(sum(terms, scaled(x, alpha)), left.dtype), product, *terms)
    expect_same(result.shape, product.shape, f"the bias does not broadcast to {product.type}")
    return result


@operator("Det")
def determinant(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.cast(b.add(Determinant(), b.cast(x, x.dtype.arithmetic)), x.dtype)


@operator("Einsum")
def einsum(b: Builder, node: OnnxNode, *operands: Value) -> Value:
    terms, result = _einsum_labels(node.text("equation"), [operand.rank for operand in operands])
    dtype, letters = operands[0].dtype, result + "".join("".join(set(term)) for term in terms)
    if len(terms) > 2 or any(letters.count(letter) == 1 for letter in letters):
        # There are sums on the way to the result, which float16 may not hold.
        operands = tuple(b.cast(operand, dtype.arithmetic) for operand in operands)
    pending = [_without_repeats(b, labels, operand) for labels, operand in zip(terms, operands, strict=True)]
    labels, value = pending.pop(0)
    while pending:
        other_labels, other = pending.pop(0)
        later = result + "".join(labels for labels, _ in pending)
        labels, value = _summed(b, labels, value, later + other_labels)
        other_labels, other = _summed(b, other_labels, other, later + labels)
        kept = "".join(label for label in dict.fromkeys(later) if label in labels + other_labels)
        labels, value = kept, b.contract(f"{labels},{other_labels}->{kept}", value, other)
    labels, value = _summed(b, labels, value, result)
    return b.transpose(b.cast(value, dtype), map(labels.index, result))


def _einsum_labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters in place of the ellipses."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms, invalid = left.split(","), f"the equation {equation!r} does not fit the inputs"
    expect(all(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", term) for term in (*terms, result)), invalid)
    expect(len(terms) == len(ranks), invalid)
    spans = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    batch = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(spans)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", batch[len(batch) - span :]) for term, span in zip(terms, spans, strict=True)]
    result = result.replace("...", batch)
    expect(list(map(len, terms)) == ranks and len(set(result)) == len(result), invalid)
    expect(set(result) <= set("".join(terms)), invalid)
    return terms, result


def _without_repeats(b: Builder, labels: str, value: Value) -> tuple[str, Value]:
    """Takes the diagonal wherever a label repeats."""
    extents = dict(zip(labels, value.shape, strict=True))
    expect_same(tuple(extents[x] for x in labels), value.shape, f"the axes {labels!r} do not fit {value.type}")
    distinct = "".join(extents)
    if distinct == labels:
        return labels, value
    return distinct, b.add(Gather(tuple(map(distinct.index, labels)), tuple(extents.values())), value)


def _summed(b: Builder, labels: str, value: Value, needed: str) -> tuple[str, Value]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return "".join(label for label in labels if label in needed), b.reduce("add", value, axes, keep=False)
