"""Composes formulas, and says when that pays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.scalar import Cast, Expr, Load, Position
from tilewright.graph.nodes import Node, Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from tilewright.graph.ops.indexing import Gather
from tilewright.graph.ops.reductions import Contract, Reduce
from tilewright.graph.ops.windows import Pool
from tilewright.tree.formula import Formula
from tilewright.tree.simplify import simplify_expression

MAX_EXPRESSION = 160
"""Expressions are trees, so a formula that is used twice is copied. Beyond this many parts it is stored instead."""


def expression_size(expr: Expr) -> int:
    return sum(1 for _ in scalar.walk(expr))


def is_index_map(formula: Formula) -> bool:
    """Whether it only picks elements, at subscripts that do not depend on data."""
    return not formula.reduction and isinstance(formula.value, Load) and not scalar.children(formula.value)


def _is_position(formula: Formula) -> bool:
    """Whether it is only an index or a run-time size, which costs less to compute than to load."""
    return isinstance(formula.value.value if isinstance(formula.value, Cast) else formula.value, Position)


def is_strided(formula: Formula) -> bool:
    atoms = (atom for index in scalar.indices_of(formula.value) for atom, _ in index.terms)
    return is_index_map(formula) and all(isinstance(atom, str) for atom in atoms)


def can_inline(formula: Formula, value: Value, consumer: Node) -> bool:
    """Whether `consumer` should compute `value` from its formula, rather than read it from memory."""
    op, result = consumer.op, consumer.outputs[0]
    if formula.reduction:
        return isinstance(op, Elementwise) and result.shape == value.shape
    if expression_size(formula.value) > MAX_EXPRESSION:
        return False
    match op:
        case Elementwise() | Broadcast():
            return result.type.size == value.type.size or is_index_map(formula) or _is_position(formula)
        case Reduce() | Transpose() | Slice() | Pad():
            return True
        case Reshape():
            # Joined axes come back as divisions, which have no vector form and are only worth it to save a copy.
            return op.is_affine(value.shape) and (is_index_map(formula) or _is_position(formula))
        case Contract():
            return is_strided(formula)
        case Pool():
            return isinstance(formula.value, Cast) and is_strided(replace(formula, value=formula.value.value))
        case Concat():
            return is_index_map(formula)
        case Gather():
            return value is not consumer.inputs[0] and (is_index_map(formula) or value.shape == result.shape)
    return False


def _simplified(formula: Formula) -> Formula:
    reduction, ranges = formula.reduction, formula.ranges
    if reduction:
        reduction = replace(reduction, term=simplify_expression(reduction.term, ranges))
    return replace(formula, value=simplify_expression(formula.value, ranges), reduction=reduction)


def inline(formula: Formula, producers: Mapping[str, Formula]) -> Formula:
    """Replaces each read of a buffer by the pointwise formula that gives it."""

    def rule(part: Expr) -> Expr:
        if not isinstance(part, Load) or part.buffer not in producers:
            return part
        producer = producers[part.buffer]
        point = {name: i for (name, _), i in zip(producer.axes, part.indices, strict=True) if isinstance(i, Affine)}
        return scalar.substitute(producer.value, point)

    if not producers:
        return formula
    reduction = formula.reduction and replace(formula.reduction, term=scalar.rewrite(formula.reduction.term, rule))
    return _simplified(replace(formula, value=scalar.rewrite(formula.value, rule), reduction=reduction))


def attach_epilogue(producer: Formula, buffer: str, epilogue: Formula) -> Formula:
    """Applies the pointwise `epilogue`, which reads `buffer`, to each result of the reduction that gives `buffer`."""
    point = {name: index for (name, _), index in zip(epilogue.axes, producer.indices, strict=True)}
    moved = scalar.substitute(epilogue.value, point)
    value = scalar.rewrite(moved, lambda x: producer.value if isinstance(x, Load) and x.buffer == buffer else x)
    return _simplified(replace(producer, value=value))
