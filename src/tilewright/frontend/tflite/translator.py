"""Builds the subgraphs of a file, operator by operator, and collects every problem on the way."""

from __future__ import annotations

import functools
import inspect
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.core.diagnostics import Origin, Problem, TilewrightError
from tilewright.core.dtypes import format_shape
from tilewright.frontend.custom import CustomOp, import_custom
from tilewright.frontend.limits import MAX_NESTING, ExhaustedError
from tilewright.frontend.problems import Symptom, located
from tilewright.frontend.tflite.reader import DOCS, MAX_OPERATORS, OperatorRecord, Subgraph, TfliteFile
from tilewright.frontend.tflite.registry import Rounding, TfliteNode, built_in_operators
from tilewright.frontend.tflite.tensors import Tensor, declared
from tilewright.frontend.tflite.variables import Frame
from tilewright.graph.nodes import OperandError, Value, expect

_ACCELERATORS = {
    "ethos-u": "an Arm Ethos-U NPU, by Vela",
    "edgetpu-custom-op": "an Edge TPU",
    "NeutronGraph": "an NXP Neutron NPU",
    "DISPATCH_OP": "an NPU, by LiteRT",
}
"""The custom operators that hold a whole compiled network."""
_MOST_CUSTOM_OPTIONS = 1000
_CHANGE = "Convert the model again, with this changed, or supply the operator with --custom-ops."
_UNTELLING = re.compile(r"(Identity|(Stateful)?PartitionedCall)[\w:]*|tensor_\d+|")
"""The names of any model's outputs, and of tensors that have none. An operator has the name of its first result."""


class Translator:
    def __init__(
        self, file: TfliteFile, custom: Mapping[str, CustomOp], rounding: Rounding, resized: bool, is_requantized: bool
    ) -> None:
        self.file, self.custom, self.rounding, self.resized = file, custom, rounding, resized
        self.is_requantized = is_requantized
        self.problems: list[Problem] = []
        self._callers: list[int] = []
        self._operators = 0

    def subgraph(self, number: int, frame: Frame, arguments: Sequence[Tensor]) -> list[Tensor]:
        expect(0 <= number < len(self.file.subgraphs), f"there is no subgraph {number}")
        expect(number not in self._callers, f"the subgraph {number} calls itself")
        graph = self.file.subgraphs[number]
        expect(len(arguments) == len(graph.inputs), f"subgraph {number} does not take {len(arguments)} inputs")
        self._operators += len(graph.operators) + 1
        if self._operators > MAX_OPERATORS:
            raise ExhaustedError("the model with its calls expanded", MAX_OPERATORS, "operators")
        if len(self._callers) > MAX_NESTING:
            raise ExhaustedError("the nesting of subgraphs", MAX_NESTING, "levels")
        tensors = _Tensors(graph, number, frame)
        for place, argument in zip(graph.inputs, arguments, strict=True):
            tensors.known[place] = replace(tensors.declared(place), value=argument.value, variable=argument.variable)
        self._callers.append(number)
        try:
            for position, record in enumerate(graph.operators):
                self._operator(record, position, tensors)
        finally:
            self._callers.pop()
        return [tensors.read(place) for place in graph.outputs]

    def _operator(self, record: OperatorRecord, position: int, tensors: _Tensors) -> None:
        frame, named = tensors.frame, map(tensors.graph.name_of, record.outputs)
        name = next(named, "")
        origin = Origin(f"{record.name.lower()}_{position}" if _UNTELLING.fullmatch(name) else name, record.name)
        frame.builder.origin, frame.builder.name = (origin,), name or origin.name
        outputs: list[Tensor] = []
        try:
            importer = self._importer(record)
            outputs = [tensors.declared(place) for place in record.outputs]
            if any(place in tensors.lost for place in record.inputs):
                tensors.lost.update(record.outputs)
                return
            operands = [None if place == -1 else tensors.read(place) for place in record.inputs]
            attributes = _custom_options(record.custom_options) if record.is_custom else record.options
            node = TfliteNode(
                record.name, attributes, outputs, self.rounding, frame, self.subgraph, self.is_requantized
            )
            results = importer(node, operands)
            expect(len(results) == len(outputs), f"it has {len(outputs)} outputs, not {len(results)}")
            finished = [self._finished(frame, *pair) for pair in zip(results, outputs, strict=True)]
            for place, tensor in zip(record.outputs, finished, strict=True):
                tensors.write(place, tensor)
            return
        except OperandError as error:
            remedy = "Check the shapes given to the inputs." if self.resized else _CHANGE
            found: Sequence[Problem] = [Problem(str(error), remedy=remedy)]
        except TilewrightError as error:
            found = error.problems
        self.problems += located(found, origin, DOCS)
        tensors.lost.update(record.outputs)

    def _importer(self, record: OperatorRecord) -> Callable[[TfliteNode, Sequence[Tensor | None]], Sequence[Any]]:
        if record.name in self.custom:
            return functools.partial(_import_custom, self.custom[record.name])
        if record.name in built_in_operators():
            return _import_built_in
        raise TilewrightError([_unsupported(record)])

    def _finished(self, frame: Frame, result: Value | Tensor, wanted: Tensor) -> Tensor:
        variable, value = (result.variable, result.value) if isinstance(result, Tensor) else ("", result)
        tensor = replace(wanted.from_stored(frame.builder, value), variable=variable)
        expect(
            tensor.dtype is wanted.dtype, f"its result is {tensor.dtype.value}, not {wanted.dtype.value} as declared"
        )
        # A file has no shape for a tensor of unknown rank, and old converters drop or keep axes of one freely.
        if self.resized or tensor.shape == wanted.shape or (not wanted.shape and tensor.value.type.size != 1):
            return tensor
        shapes = f"{format_shape(tensor.shape)}, not {format_shape(wanted.shape)} as declared"
        expect(tensor.value.type.size == wanted.value.type.size, f"its result is {shapes}")
        return tensor.holding(frame.builder.reshape(tensor.value, wanted.shape))


class _Tensors:
    """What the tensors of a subgraph hold so far, by number."""

    def __init__(self, graph: Subgraph, number: int, frame: Frame) -> None:
        self.graph, self.number, self.frame = graph, number, frame
        self.known: dict[int, Tensor] = {}
        self.lost: set[int] = set()
        """The results of operators that were refused. Of their readers, only the names are checked."""

    def declared(self, place: int) -> Tensor:
        return declared(self.graph.tensors[place], self.graph.name_of(place))

    def _variable(self, place: int) -> str:
        return f"{self.graph.name_of(place)} ({self.number}.{place})" if self.graph.tensors[place].is_variable else ""

    def write(self, place: int, tensor: Tensor) -> None:
        """A variable tensor that was read before carries what an operator gives it into the next run."""
        if (variable := self._variable(place)) in self.frame.after:
            self.frame.write_variable(variable, tensor)
        else:
            self.known[place] = tensor

    def read(self, place: int) -> Tensor:
        if place in self.known:
            return self.known[place]
        tensor = self.declared(place)
        if variable := self._variable(place):
            return replace(tensor, value=self.frame.read_variable(variable, tensor), variable=variable)
        is_there = tensor.value.constant is not None or place in self.lost
        expect(is_there, f"the tensor {tensor.value.name!r} is read, but has no data and nothing computes it first")
        return self.known.setdefault(place, tensor)


def _import_built_in(node: TfliteNode, operands: Sequence[Tensor | None]) -> Sequence[Value | Tensor]:
    entry = built_in_operators()[node.operator]
    parameters = list(inspect.signature(entry.function).parameters.values())[2:]
    named = [x for x in parameters if x.kind is not x.VAR_POSITIONAL]
    needed = sum(x.default is x.empty for x in named)
    is_open = len(named) < len(parameters)
    expect(needed <= len(operands) and (is_open or len(operands) <= len(named)), f"it has {len(operands)} inputs")
    may_lack = needed < len(named) or (is_open and "None" in str(parameters[-1].annotation))
    expect(None not in (operands[:needed] if may_lack else operands), "an input that it needs is left out")
    data = operands[entry.data] if entry.data < len(operands) else None
    if data and data.dtype not in entry.types:
        what = f"{node.operator} does not take {data.dtype.value}, only {', '.join(x.value for x in entry.types)}"
        raise TilewrightError(what, remedy="Leave this operator in float when you convert the model, or supply it.")
    results = entry.function(node.frame.builder, node, *operands)
    return [results] if isinstance(results, Value | Tensor) else results


def _import_custom(op: CustomOp, node: TfliteNode, operands: Sequence[Tensor | None]) -> Sequence[Value]:
    offered: dict[str, Any] = {}
    for side, tensors in (("input", operands), ("output", node.outputs)):
        found = [x.quantization if x else None for x in tensors]
        offered[f"{side}_scales"] = tuple(x.scale[0] if x else 0.0 for x in found)
        zero_points = (x.zero_point + (128 if x.is_flipped else 0) if x else 0 for x in tensors)
        offered[f"{side}_zero_points"] = tuple(zero_points)
    attributes = {**node.attributes, **{name: x for name, x in offered.items() if name in op.attributes}}
    values = [x.as_stored(node.frame.builder) if x else None for x in operands]
    return import_custom(op, node.frame.builder, attributes, values)


def _custom_options(encoded: bytes) -> Mapping[str, Any]:
    """Options are a FlexBuffer map by convention. Anything else is given whole, as `custom_options`."""
    from flatbuffers import flexbuffers

    def plain(item: Any, is_nested: bool = False) -> Any:
        if not (item.IsVector or item.IsTypedVector or item.IsFixedTypedVector):
            return item.Value
        items = (
            item.AsVector if item.IsVector else item.AsTypedVector if item.IsTypedVector else item.AsFixedTypedVector
        )
        if is_nested or len(items) > len(encoded):
            raise ValueError
        return [plain(items[place], True) for place in range(len(items))]

    try:
        root = flexbuffers.GetRoot(encoded).AsMap
        if len(root) > _MOST_CUSTOM_OPTIONS:
            raise ValueError
        return {root.Keys[place].AsKey: plain(root.Values[place]) for place in range(len(root))}
    except (struct.error, AssertionError, LookupError, OverflowError, TypeError, ValueError):
        return {"custom_options": encoded} if encoded else {}


def _unsupported(record: OperatorRecord) -> Problem:
    name, docs = record.name, "docs/tflite.md#custom-operators"
    if accelerator := _ACCELERATORS.get(name):
        what = f"the model is already compiled for {accelerator}: its operator {name!r} holds that NPU's commands"
        return Symptom(what, "", "Use the .tflite file from before that step.", DOCS, name)
    if record.is_custom and name.startswith("Flex"):
        remedy = "Convert the model with built-in operators only, or supply this one with --custom-ops."
        return Symptom(f"the TensorFlow operator {name!r} is not supported", "", remedy, docs, name)
    if record.is_custom:
        return Symptom(f"the custom operator {name!r} is not supplied", "", "Supply it with --custom-ops.", docs, name)
    remedy = "Replace it with operators that `tilewright docs tflite#operators` lists, or supply it with --custom-ops."
    return Symptom(f"the operator {name!r} is not supported, here or in TFLite Micro", "", remedy, docs, name)
