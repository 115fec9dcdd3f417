"""Carries an extent that depends on data through the operators that are known to treat it rightly."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.frontend.onnx.node import OnnxNode, unsupported
from tilewright.frontend.onnx.operands import Operand
from tilewright.frontend.onnx.registry import OperatorImporter, Results
from tilewright.graph.builder import Builder


def import_counted(
    function: OperatorImporter, builder: Builder, node: OnnxNode, operands: Sequence[Operand | None], is_custom: bool
) -> Results:
    raise unsupported("an input whose size depends on data")
