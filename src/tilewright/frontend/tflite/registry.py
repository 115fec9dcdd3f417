"""The table of operators. An importer takes a builder, the node and its operands, and returns the results:

    @operator("NEG", types=FLOAT)
    def negate(b: Builder, node: TfliteNode, x: Tensor) -> Value:
        return b.apply("neg", x.value)

An operand that may be left out has the default None. An importer raises `OperandError` (see `expect`) for an invalid
node. Its results get the scales and zero points that the file declares for them.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from tilewright.core.diagnostics import notice
from tilewright.core.dtypes import PORT_TYPES, DType
from tilewright.frontend.limits import BoundedBuilder
from tilewright.frontend.tflite import operators
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.nodes import Value, expect

Rounding = Literal["double", "single"]
Importer = TypeVar("Importer", bound=Callable[..., Value | Tensor | Sequence[Value | Tensor]])

FLOAT = (DType.F32,)
QUANTIZED = (DType.I8, DType.I16)
REAL = FLOAT + QUANTIZED
NUMBERS = (*REAL, DType.I32, DType.I64)


@dataclass(slots=True)
class Frame:
    """The graph that a subgraph is built into, and the variables that it has used so far."""

    builder: BoundedBuilder = field(default_factory=BoundedBuilder)
    before: dict[str, Value] = field(default_factory=dict)
    """For each variable, the input of the graph that holds it."""
    after: dict[str, Value] = field(default_factory=dict)
    """For each variable, what it holds by now."""

    def read(self, variable: str, like: Value) -> Value:
        if variable not in self.after:
            self.before[variable] = self.after[variable] = Value(variable, like.type)
        held = self.after[variable]
        expect(held.type == like.type, f"the variable {variable!r} is used as both {held.type} and {like.type}")
        return held

    def write(self, variable: str, value: Value) -> None:
        self.read(variable, value)
        self.after[variable] = value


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
    types: tuple[DType, ...]
    """The element types that operand number `data` may have."""
    data: int


_TABLE: dict[str, Operator] = {}


def operator(*names: str, types: tuple[DType, ...] = PORT_TYPES, data: int = 0) -> Callable[[Importer], Importer]:
    def register(function: Importer) -> Importer:
        _TABLE.update(dict.fromkeys(names, Operator(function, types, data)))
        return function

    return register


@functools.cache
def built_in_operators() -> Mapping[str, Operator]:
    for module in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{module.name}")
    return _TABLE
