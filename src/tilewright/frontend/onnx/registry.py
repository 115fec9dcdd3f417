"""The table of operators. An importer takes a builder, the node and its operands, and returns the results:

    @operator("Softsign")
    def softsign(b: Builder, node: OnnxNode, x: Value) -> Value:
        return b.map(lambda x: x / (1 + apply("abs", x)), x)

An absent optional operand is None, or left out if it is the last. An importer raises `OperandError` (see `expect`)
for an invalid node, and reads an operand that decides a shape with `known`. An operator that is not in the table is
expanded from the function body in its schema, if it has one.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright.frontend.onnx import operators
from tilewright.frontend.onnx.operands import Operand

Results = Operand | Sequence[Operand | None]
OperatorImporter = Callable[..., Results]
Importer = TypeVar("Importer", bound=OperatorImporter)


@dataclass(frozen=True, slots=True)
class Operator:
    function: OperatorImporter
    note: str = ""
    """What it does not do, for the list of operators."""
    widened: bool = False
    """Whether it takes tensors of types such as int4, widened. `OnnxNode.element_types` has their own types."""
    any_operand: bool = False
    """Whether it takes every kind of `Operand` as it is, and not only a `Value`."""


_TABLE: dict[str, Operator] = {}


def qualified(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type


def operator(
    *names: str, note: str = "", widened: bool = False, any_operand: bool = False
) -> Callable[[Importer], Importer]:
    """Registers an importer under operator types, written `domain::type` outside the default domain."""

    def register(function: Importer) -> Importer:
        _TABLE.update(dict.fromkeys(names, Operator(function, note, widened, any_operand)))
        return function

    return register


@functools.cache
def built_in_operators() -> Mapping[str, Operator]:
    for module in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{module.name}")
    return _TABLE
