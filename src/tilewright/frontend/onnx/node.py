"""What an operator's importer sees of its node, and the checks that most importers need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.core.dtypes import Array
from tilewright.core.sizes import Undecided, sizes_in
from tilewright.frontend.onnx.operands import Operand
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import OperandError, Value, expect

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Subgraph:
    """The body of an If, a Loop or a Scan."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    inline: Callable[[Builder, Sequence[Operand]], list[Operand]]
    """Adds the body's nodes to a builder. They may read values of the graphs around it."""


@dataclass(frozen=True, slots=True)
class OnnxNode:
    """A node whose operands and attributes have been checked against its schema, if it has one."""

    name: str
    op_type: str
    domain: str
    opset: int
    """The version of its domain that the model imports."""
    attributes: Mapping[str, Any]
    """Defaults are filled in. Text is `str`, a list is a tuple, a tensor a constant and a graph a `Subgraph`."""
    outputs: tuple[str, ...]
    element_types: tuple[int, ...]
    """The `TensorProto.DataType` of each input as the model has it, or 0 for one that is absent or no tensor."""
    declared_shapes: tuple[Sequence[int | str | None] | None, ...] = ()
    """What the model says of the shape of each output, if anything. It may be stale."""

    def wants(self, position: int) -> bool:
        return position < len(self.outputs) and bool(self.outputs[position])

    def _get(self, name: str, default: Any) -> Any:
        value = self.attributes.get(name, default)
        expect(value is not None, f"the attribute {name!r} is missing")
        return value

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._get(name, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self._get(name, default))

    def number(self, name: str, default: float | None = None) -> float:
        return float(self._get(name, default))

    def text(self, name: str, default: str | None = None) -> str:
        return str(self._get(name, default))

    def integers(self, name: str, default: Iterable[int] | None = None) -> tuple[int, ...]:
        return tuple(self._get(name, default))

    def subgraph(self, name: str) -> Subgraph:
        body: Subgraph = self._get(name, None)
        return body

    def choice(self, name: str, *choices: str) -> str:
        """One of `choices`, of which the first is the default."""
        return self.lookup(name, {choice: choice for choice in choices})

    def lookup(self, name: str, table: Mapping[str, T]) -> T:
        """The entry that a text attribute names, or the first."""
        key = self.text(name, next(iter(table)))
        expect(key in table, f"the attribute {name!r} is {key!r}, not one of {', '.join(map(repr, table))}")
        return table[key]

    def axis(self, rank: int, default: int | None = None) -> int:
        return normal_axis(self.integer("axis", default), rank)


@dataclass(frozen=True, slots=True)
class RunTimeShape(Problem):
    """A shape depends on values that arrive at run time: those of the model's `inputs`, or a loop's state."""

    inputs: tuple[str, ...] = ()

    @property
    def cause(self) -> tuple[str, ...] | None:
        return self.inputs or None


class NotConstantError(Exception):
    """A value that decides a shape is known only at run time. The importer names the inputs that it comes from."""

    def __init__(self, value: Value, role: str, causes: Sequence[Problem] = (), dimension: str = "") -> None:
        """`dimension` names a size whose range would also settle the shape."""
        super().__init__(role)
        self.value, self.role, self.causes, self.dimension = value, role, causes, dimension


def unsupported(what: str, remedy: str = "") -> TilewrightError:
    """Returns the error for a valid use of an operator that cannot be compiled."""
    remedy = remedy or "Change the model, or supply the node as a custom operator."
    return TilewrightError(f"{what} is not supported", remedy=remedy, docs="docs/models.md#unsupported-operators")


def known(value: Value, role: str) -> Array:
    """The contents of an operand that decides a shape."""
    if value.sizes is not None:
        raise Undecided(*(size.affine for size in sizes_in(tuple(value.sizes.flat))))
    if value.constant is None:
        raise NotConstantError(value, role)
    return value.constant


def known_integers(value: Value, role: str) -> tuple[int, ...]:
    expect(value.rank <= 1, f"{role} must be a list, not {value.type}")
    return tuple(map(int, known(value, role).reshape(-1)))


def known_integer(value: Value, role: str) -> int:
    expect(value.type.size == 1, f"{role} must be one number, not {value.type}")
    return int(known(value, role).item())


def listed(node: OnnxNode, name: str, operand: Value | None) -> tuple[int, ...] | None:
    """Integers that early opsets give as the attribute `name`, and later ones as an operand."""
    return node.attributes.get(name) if operand is None else known_integers(operand, f"the {name}")


def single(builder: Builder, value: Value, role: str) -> Value:
    """An operand of one element, as a scalar."""
    expect(value.type.size == 1, f"{role} must be one number, not {value.type}")
    return builder.reshape(value, ())


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise OperandError(f"there is no axis {axis} in a tensor with {rank} axes")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    result = tuple(normal_axis(axis, rank) for axis in axes)
    expect(len(set(result)) == len(result), f"the axes {list(result)} repeat")
    return result


def along(builder: Builder, vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped so that it broadcasts along `axis` of a tensor with `rank` axes."""
    return builder.reshape(vector, (vector.type.size, *[1] * (rank - axis - 1)))
