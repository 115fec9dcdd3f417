"""Sequences and optionals inside a model. They exist only at compile time, as lists of tensors."""

from __future__ import annotations

from tilewright.core.dtypes import DType
from tilewright.frontend.limits import MAX_SEQUENCE, over_limit
from tilewright.frontend.onnx.node import OnnxNode, known_integer, known_integers
from tilewright.frontend.onnx.operands import Nothing, Operand, TensorList
from tilewright.frontend.onnx.operators.control import tensors
from tilewright.frontend.onnx.operators.gathers import take
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import OperandError, Value, expect


def _items(sequence: Operand) -> list[Value]:
    if not isinstance(sequence, TensorList):
        raise OperandError("its first input must be a sequence")
    return list(sequence.items)


def _position(operand: Operand, length: int, room: int) -> int:
    position = known_integer(tensors([operand], "a position")[0], "the position in the sequence")
    expect(-length <= position < room, f"there is no position {position} in a sequence of {length}")
    return position + length if position < 0 else position


@operator("SequenceEmpty", "SequenceConstruct")
def construct(b: Builder, node: OnnxNode, *items: Value) -> TensorList:
    return TensorList(items)


@operator("SequenceLength", any_operand=True)
def length(b: Builder, node: OnnxNode, sequence: Operand) -> Value:
    return b.constant(len(_items(sequence)), DType.I64)


@operator("SequenceAt", any_operand=True)
def at(b: Builder, node: OnnxNode, sequence: Operand, position: Operand) -> Value:
    items = _items(sequence)
    if isinstance(position, Value) and position.constant is None and len({x.type for x in items}) == 1:
        return take(b, b.stack(items, 0), b.reshape(position, ()), 0)
    return items[_position(position, len(items), len(items))]


@operator("SequenceInsert", any_operand=True)
def insert(b: Builder, node: OnnxNode, sequence: Operand, item: Operand, position: Operand | None = None) -> TensorList:
    items = _items(sequence)
    place = _position(position, len(items), len(items) + 1) if position else len(items)
    return TensorList((*items[:place], *tensors([item], "an item"), *items[place:]))


@operator("SequenceErase", any_operand=True)
def erase(b: Builder, node: OnnxNode, sequence: Operand, position: Operand | None = None) -> TensorList:
    items = _items(sequence)
    del items[_position(position or b.constant(-1), len(items), len(items))]
    return TensorList(tuple(items))


@operator("SplitToSequence")
def split_to_sequence(b: Builder, node: OnnxNode, x: Value, split: Value | None = None) -> TensorList:
    axis = node.axis(x.rank)
    sizes, extent = known_integers(split, "the split") if split else (1,), x.shape[axis]
    if split is None or split.rank == 0:
        expect(sizes[0] > 0, "the parts must have a positive size")
        if extent // sizes[0] > MAX_SEQUENCE:
            raise over_limit("the sequence", MAX_SEQUENCE, "tensors")
        sizes = tuple(min(sizes[0], extent - start) for start in range(0, extent, sizes[0]))
    parts = b.split(x, axis, sizes)
    if split is None and not node.flag("keepdims"):
        parts = [b.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    return TensorList(tuple(parts))


@operator("ConcatFromSequence", any_operand=True)
def concat_from_sequence(b: Builder, node: OnnxNode, sequence: Operand) -> Value:
    items = _items(sequence)
    expect(bool(items), "the sequence is empty")
    if node.flag("new_axis"):
        return b.stack(items, node.axis(items[0].rank + 1))
    return b.concat(items, node.axis(items[0].rank))


@operator("Optional", any_operand=True)
def optional(b: Builder, node: OnnxNode, element: Operand | None = None) -> Operand:
    return element or Nothing()


@operator("OptionalHasElement", any_operand=True)
def has_element(b: Builder, node: OnnxNode, element: Operand | None = None) -> Value:
    return b.constant(not isinstance(element, Nothing | None))


@operator("OptionalGetElement", any_operand=True)
def get_element(b: Builder, node: OnnxNode, element: Operand) -> Operand:
    expect(not isinstance(element, Nothing), "the optional is empty")
    return element
