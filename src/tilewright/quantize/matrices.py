"""Finds the matrices of weights that products and lookups read, and replaces them with other forms.

A matrix that a product reads and that a lookup reads transposed, as a language model's embedding is, is stored once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.control import all_nodes
from tilewright.graph.ops.indexing import Gather
from tilewright.graph.ops.reductions import Contract
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite

SAMPLE = (slice(None, None, 37), slice(None, None, 41))
"""A few scattered entries of a matrix, which most comparisons and tests already fail on."""


@dataclass(eq=False)
class Matrix:
    """Its rows are along the axis that a product sums over, or that a lookup takes whole."""

    values: Array
    name: str
    sources: set[Value] = field(default_factory=set)
    is_table: bool = False
    form: Value | None = None
    """What replaces it."""


Uses = dict[tuple[Value, int], Matrix]
"""The matrix for each constant, and the axis of it that is read as the rows."""


def matrix_inputs(node: Node) -> Iterator[tuple[int, int]]:
    """The inputs that the node reads as matrices of weights, each with the axis that becomes its rows."""
    match node.op:
        case Gather((None, int())) if node.inputs[0].rank == 2:
            yield 0, 1
        case Contract(left, right, result):
            for position, (own, other) in enumerate([(left, right), (right, left)]):
                summed = [p for p, label in enumerate(own) if label in other and label not in result]
                if len(own) == 2 and len(summed) == 1 and own[1 - summed[0]] not in other:
                    yield position, summed[0]


def with_matrix(rewriter: Rewriter, node: Node, position: int, axis: int, matrix: Value) -> Value:
    """The node with `matrix` in place of that input, whose `axis` it has as its rows."""
    op = node.op
    if axis and isinstance(op, Gather):
        op = replace(op, axes=op.axes[::-1])
    elif axis and isinstance(op, Contract):
        op = replace(op, right=op.right[::-1]) if position else replace(op, left=op.left[::-1])
    return rewriter.add(op, *node.inputs[:position], matrix, *node.inputs[position + 1 :])


def find_matrices(graph: Graph, least: int) -> Uses:
    uses: Uses = {}
    alike: dict[object, list[Matrix]] = {}
    for node in all_nodes(graph):
        for position, axis in matrix_inputs(node):
            value = node.inputs[position]
            if value.constant is None or value.dtype is not DType.F32 or value.type.size < least:
                continue
            if (value, axis) not in uses:
                values = value.constant.T if axis else value.constant
                others = alike.setdefault((values.shape, values[SAMPLE].tobytes()), [])
                if not (matrix := next((x for x in others if np.array_equal(x.values, values)), None)):
                    others.append(matrix := Matrix(values, value.name))
                uses[value, axis] = matrix
            uses[value, axis].sources.add(value)
            if isinstance(node.op, Gather):
                uses[value, axis].is_table = True
    return uses


def replace_matrices(graph: Graph, uses: Uses, form: Callable[[Builder, Matrix], Value | None]) -> Graph:
    """`form` builds a constant or one `Unpack` for a matrix, or gives None to leave the matrix as it is."""
    builder = Builder()
    for matrix in dict.fromkeys(uses.values()):
        matrix.form = form(builder, matrix)
    unpacks = {node.output: node for node in builder.nodes}

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        for position, axis in matrix_inputs(node):
            if (matrix := uses.get((node.inputs[position], axis))) and (value := matrix.form):
                if unpack := unpacks.get(value):
                    value = rewriter.add(unpack.op, *unpack.inputs)
                return with_matrix(rewriter, node, position, axis, value)
        return None

    return everywhere(lambda part: rewrite(part, rule))(graph) if any(x.form for x in uses.values()) else graph
