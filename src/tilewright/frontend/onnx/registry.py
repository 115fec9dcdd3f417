"""The table of operators. An importer takes a builder, the node and its operands, and returns the results:

    @operator("Softsign")
    def softsign(b: Builder, node: OnnxNode, x: Value) -> Value:
        return b.map(lambda x: x / (1 + apply("abs", x)), x)

A name outside the default domain is written `domain::type`. An absent optional operand is None, or left out if it is
the last. An importer raises `OperandError` (see `expect`) for an invalid node, and reads an operand that decides a
shape with `known`. An operator that is not in the table is expanded from the function in its schema, if it has one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.frontend.onnx import operators
from tilewright.frontend.onnx.operands import Operand
from tilewright.frontend.registry import OperatorTable

Results = Operand | Sequence[Operand | None]
OperatorImporter = Callable[..., Results]


@dataclass(frozen=True, slots=True)
class Operator:
    function: OperatorImporter
    widened: bool = False
    """Whether it takes tensors of types such as int4, widened. `OnnxNode.element_types` has their own types."""
    any_operand: bool = False
    """Whether it takes every kind of `Operand` as it is, and not only a `Value`."""


_TABLE = OperatorTable(operators, Operator)
operator, built_in_operators = _TABLE.register, _TABLE.load


def qualified(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type
