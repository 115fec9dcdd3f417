"""What an ONNX name can stand for while a model is imported: a plain `Value`, or one of these."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.graph.nodes import Value


@dataclass(frozen=True, slots=True)
class Widened:
    """A tensor of a type that the graph lacks, such as int4 or bfloat16, held exactly in a wider one."""

    value: Value
    element_type: int
    """A `TensorProto.DataType`."""


@dataclass(frozen=True, slots=True)
class Text:
    """A tensor of strings that all come from the model, such as class labels. `value` has their int64 indices."""

    value: Value
    names: tuple[str, ...]
    """No name repeats."""


@dataclass(frozen=True, slots=True)
class TensorList:
    """An ONNX sequence, whose length is known at compile time."""

    items: tuple[Value, ...]


@dataclass(frozen=True, slots=True)
class Nothing:
    """An ONNX optional without a value. One with a value is that value."""


@dataclass(frozen=True, slots=True)
class Unknown:
    """The result of a node that was refused. Nodes that read it are checked as far as they can be without it."""


Operand = Value | Widened | Text | TensorList | Nothing | Unknown
