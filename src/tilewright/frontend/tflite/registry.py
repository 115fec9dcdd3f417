"""The table of operators. An importer takes a builder, the node and its operands, and returns the results:

    @operator("NEG", types=FLOAT)
    def negate(b: Builder, node: TfliteNode, x: Tensor) -> Value:
        return b.apply("neg", x.value)

An operand that may be left out has the default None. An importer raises `OperandError` (see `expect`) for an invalid
node. Its results get the scales and zero points that the file declares for them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.core.diagnostics import notice
from tilewright.core.dtypes import PORT_TYPES, DType
from tilewright.frontend.registry import OperatorTable
from tilewright.frontend.tflite import operators
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.frontend.tflite.variables import Frame
from tilewright.graph.nodes import Value, expect

Rounding = Literal["double", "single"]

FLOAT = (DType.F32,)
QUANTIZED = (DType.I8, DType.I16)
REAL = FLOAT + QUANTIZED
NUMBERS = (*REAL, DType.I32, DType.I64)


@dataclass(frozen=True, slots=True)
class TfliteNode:
    operator: str
    attributes: Mapping[str, Any]
    outputs: Sequence[Tensor]
    """As the file declares them. With another shape for an input of the model, their shapes no longer hold."""
    rounding: Rounding
    frame: Frame
    call: Callable[[int, Frame, Sequence[Tensor]], list[Tensor]]
    """Builds the subgraph with this number into a frame, and gives its results."""
    is_requantized: bool = False
    """Whether the model's floats will be quantized by calibration, so that a hybrid layer need not do that itself."""

    @property
    def output(self) -> Tensor:
        expect(len(self.outputs) == 1, f"it has {len(self.outputs)} outputs, not one")
        return self.outputs[0]

    def option(self, name: str, default: Any = 0) -> Any:
        """A node without its table of options has them all at zero."""
        return self.attributes.get(name, default)

    def note_departure(self, what: str) -> None:
        """Tells the user of a place where TFLite Micro's bits are not what the operator is meant to give."""
        notice(f"In {self.frame.builder.origin[0]}, TFLite Micro {what}. The generated code does so too.")


@dataclass(frozen=True, slots=True)
class Operator:
    function: Callable[..., Value | Tensor | Sequence[Value | Tensor]]
    types: tuple[DType, ...] = PORT_TYPES
    """The element types that operand number `data` may have."""
    data: int = 0


_TABLE = OperatorTable(operators, Operator)
operator, built_in_operators = _TABLE.register, _TABLE.load
