"""Checks that a graph is in SSA form, in order, and well typed."""

from __future__ import annotations

from tilewright.core.diagnostics import VerificationError
from tilewright.core.sizes import possibly, same
from tilewright.graph.nodes import Graph, OperandError, TensorType, Value
from tilewright.graph.ops.control import Control
from tilewright.graph.printer import format_operation


def verify_graph(graph: Graph) -> None:
    defined = set(graph.inputs)
    if len(defined) != len(graph.inputs):
        raise VerificationError("a value is an input twice")

    def check_use(value: Value) -> None:
        if value.constant is None and value not in defined:
            raise VerificationError(f"{value.name!r} is used before it is defined")
        if value.constant is not None and TensorType.of(value.constant) != value.type:
            raise VerificationError(f"the constant {value.name!r} is not {value.type}")

    for node in graph.nodes:
        for value in node.inputs:
            check_use(value)
        try:
            types = node.op.infer(*(value.type for value in node.inputs))
        except OperandError as error:
            raise VerificationError(f"{format_operation(node.op)}: {error}") from error
        if len(types) != len(node.outputs) or not all(map(_may_agree, types, node.outputs)):
            raise VerificationError(f"{format_operation(node.op)} gives {', '.join(map(str, types))}")
        for value in node.outputs:
            if value in defined or value.constant is not None:
                raise VerificationError(f"{value.name!r} is defined twice")
            defined.add(value)
        for body in node.op.bodies() if isinstance(node.op, Control) else ():
            verify_graph(body)
    for value in graph.outputs:
        check_use(value)
    if graph.output_names and len(graph.output_names) != len(graph.outputs):
        raise VerificationError("the outputs and their names differ in number")


def _may_agree(tensor: TensorType, value: Value) -> bool:
    """Two run-time sizes may be written differently and yet be checked to be equal."""
    alike = tensor.dtype is value.dtype and len(tensor.shape) == value.rank
    return alike and all(possibly(same(*pair)) for pair in zip(tensor.shape, value.shape, strict=True))
