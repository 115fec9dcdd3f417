"""Values, nodes and graphs, and the kinds of operation that a node can hold."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from tilewright.core.diagnostics import Origins
from tilewright.core.dtypes import Array, DType, Shape, format_shape
from tilewright.core.sizes import Condition, Dimension, Size, dimensions_of, largest_shape, same, sizes_in
from tilewright.tree import nodes as tree
from tilewright.tree.formula import Formula
from tilewright.tree.nodes import Buffer


class OperandError(ValueError):
    """An operation's type rule refuses its operands. The importer reports it at the user's node."""


_run_time_check: ContextVar[Callable[[Condition, str], None] | None] = ContextVar("run_time_check", default=None)


@contextlib.contextmanager
def checked_at_run_time(check: Callable[[Condition, str], None]) -> Iterator[None]:
    """Lets a front end take each expectation that holds for some sizes only. Later passes can rely on its checks."""
    token = _run_time_check.set(check)
    try:
        yield
    finally:
        _run_time_check.reset(token)


def dimensions_in(item: object) -> list[Dimension]:
    """Returns the dimensions on which shapes or operations depend."""
    return dimensions_of(size.affine for size in sizes_in(item))


def expect(condition: bool | Condition, message: str) -> None:
    if isinstance(condition, Condition):
        if check := _run_time_check.get():
            check(condition, message)
    elif not condition:
        raise OperandError(message)


def expect_same(first: Shape, second: Shape, message: str) -> None:
    expect(len(first) == len(second), message)
    for pair in zip(first, second, strict=True):
        expect(same(*pair), message)


@dataclass(frozen=True, slots=True)
class Quantization:
    """An integer `q` stands for `(q - zero_point) * scale`. Fixed point has a scale of `2 ** -fraction_bits`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int | None = None
    """The axis with a scale for each entry, or None for one scale."""


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape
    """An extent may be a `Size`."""

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(DType.of(array.dtype), array.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def capacity(self) -> int:
        """The number of elements at the largest sizes."""
        return math.prod(largest_shape(self.shape))

    @property
    def bytes(self) -> int:
        return self.capacity * self.dtype.size

    def __str__(self) -> str:
        return f"{self.dtype}[{format_shape(self.shape)}]"


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A tensor, known by its identity. The name is the user's text: it need not be unique or an identifier."""

    name: str
    type: TensorType
    constant: Array | None = field(default=None, repr=False)
    sizes: Array | None = field(default=None, repr=False)
    """The contents as Python objects, if they follow from run-time sizes, as those of a shape do."""

    @property
    def known(self) -> Array | None:
        return self.sizes if self.constant is None else self.constant

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)


@dataclass(frozen=True)
class Operation:
    """A core operation. Its fields are its attributes, so equal operations on equal inputs give equal results."""

    folds: ClassVar[bool] = True
    """Whether it is evaluated at compile time when its inputs are constants."""
    has_effect: ClassVar[bool] = False
    """Whether it must run, and in its place, even if nothing reads its results."""
    holds_sizes: ClassVar[bool] = True
    """Whether a field may be a run-time size, which `evaluate` is given as a number."""
    input_names: ClassVar[tuple[str, ...]] = ("input",)
    """What generated code calls the inputs. The last name also serves for any further ones."""

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        """The types of the results. Raises `OperandError`."""
        raise NotImplementedError

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        raise NotImplementedError

    def macs(self, *inputs: TensorType) -> int:
        """The multiply-adds of its products and convolutions."""
        return 0

    def roles(self, count: int) -> tuple[str, ...]:
        return (self.input_names + self.input_names[-1:] * count)[:count]


@dataclass(frozen=True)
class Formulaic(Operation):
    """An operation with one result, whose elements a formula gives. It can be fused and scheduled."""

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        raise NotImplementedError


@dataclass(frozen=True)
class Procedural(Operation):
    """An operation that is a piece of tree that runs as written."""

    def statements(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> tree.Node:
        raise NotImplementedError

    def needs_row_major(self) -> bool:
        """Whether the statements hand their buffers to outside code."""
        return False


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    op: Operation
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origins = ()

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> tuple[Node, ...]:
    """The nodes on which `outputs` depend, and those that have an effect."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if node.op.has_effect or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))


@dataclass(frozen=True, slots=True)
class Count:
    """Only the first entries of output number `output` along `axis` are valid. Output number `count` says how many."""

    output: int
    axis: int
    count: int


@dataclass(frozen=True, slots=True)
class Labels:
    """The model declares output number `output` as text. The graph computes an int64 index into `names` instead."""

    output: int
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. A nested graph uses no outer value but constants."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    """May repeat a value, or hold an input or a constant."""
    output_names: tuple[str, ...] = ()
    """The user's name for each output of a whole model, counts included."""
    counts: tuple[Count, ...] = ()
    """The int64 scalars that they name follow the model's own outputs."""
    labels: tuple[Labels, ...] = ()
    defaults: tuple[Value, ...] = ()
    """A constant for each input of the model that has a default, under its name, whether it is in `inputs` or not."""
    state: int = 0
    """How many of the last inputs are state. Each is what its output, counted from the end, last was."""
    grids: Mapping[str, Quantization] = field(default_factory=dict)
    """What the integers of the quantized inputs and outputs mean, by name."""

    @property
    def dimensions(self) -> list[Dimension]:
        """The run-time sizes of the inputs, in the order in which their shapes name them."""
        sizes = sizes_in(tuple(value.shape for value in self.inputs))
        return list(dict.fromkeys(x for size in sizes for x in dimensions_of([size.affine])))

    def sizes_of(self, arrays: Sequence[Array]) -> dict[str, int]:
        """Returns the value of each dimension that the first inputs have, given their arrays."""
        shapes = (zip(x.shape, np.shape(array), strict=False) for x, array in zip(self.inputs, arrays, strict=False))
        named = ((extent.affine.variable, n) for pairs in shapes for extent, n in pairs if isinstance(extent, Size))
        return {name: n for name, n in named if isinstance(name, Dimension)}

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def consumers(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, each listed once. Being an output of the graph is not listed."""
        found: dict[Value, list[Node]] = {value: [] for value in (*self.inputs, *self.outputs)}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                found.setdefault(value, []).append(node)
            for value in node.outputs:
                found.setdefault(value, [])
        return found
