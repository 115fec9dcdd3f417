"""The variables of a model. State starts as zero bits, so a variable is stored XORed with its first value."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply
from tilewright.frontend.builder import BoundedBuilder
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.nodes import Value, expect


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

    def read_variable(self, variable: str, like: Tensor) -> Value:
        expect(bool(variable), f"{like.value.name!r} is not a variable")
        return self._toggled(self.read(variable, like.value), like)

    def write_variable(self, variable: str, contents: Tensor) -> None:
        expect(bool(variable), f"{contents.value.name!r} is not a variable")
        self.write(variable, self._toggled(contents.value, contents))

    def _toggled(self, value: Value, like: Tensor) -> Value:
        """TFLite Micro starts an int8 variable at its zero point, and any other at 0."""
        first = like.zero_point if like.dtype is DType.I8 else 0
        return self.builder.map(lambda x: apply("bit_xor", x, first), value) if first else value
